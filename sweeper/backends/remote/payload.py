"""What goes to a rented machine, as two archives: one for the sweep, and a small one for each lease.

They are archives because SkyPilot would filter a folder by its own reading of the ignore files.
"""

import json
import os
import secrets
import tarfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Literal

import sweeper
from sweeper.backends.remote import node_paths
from sweeper.backends.remote.release import keep_urls
from sweeper.project.packing import add_content, add_project, add_secrets
from sweeper.project.requirements import Requirements
from sweeper.project.selection import Selection
from sweeper.store import leases, sources
from sweeper.store.folder import Folder, start_name
from sweeper.store.remote.lease import Lease
from sweeper.store.results import Results
from sweeper.sync import mirror

_SECRET_FILES = f"{node_paths.BASE}/secret-files"  # host.sh deletes the paths in it, each ended by a NUL


def sweep_files(results: Results) -> list[str]:
    """List the folder's files to send: none that only finished runs need, and one checkpoint of each other run."""
    folder = results.folder
    to_do = results.remaining().to_do
    state = set(state_files(results, {run.id for run in to_do}))
    left_out = (
        folder.report,
        folder.leases,
        folder.strays("x").parent,
        *(one.path for one in folder.benches()),
    )

    def is_needed(name: str) -> bool:
        if mirror.state_of(name):
            return name in state
        if folder.path / name == folder.snapshot(Path(name).stem):
            return False  # the machine gets the project itself
        return not any((folder.path / name).is_relative_to(path) for path in left_out)

    taken = {name for run in to_do for name in run.run.sources or ()}
    return [*filter(is_needed, mirror.index(folder)), *sources.files(folder, taken)]


def state_files(results: Results, run_ids: Iterable[str]) -> list[str]:
    """List the files that these runs resume from: their own, and one checkpoint of each."""
    folder, names = results.folder, []
    for run_id in results.history.attempts.keys() & run_ids:
        names += [
            *mirror.index(folder, folder.run_dir(run_id)),
            *mirror.newest_checkpoint(results.history, run_id),
        ]
    return names


def pack_sweep(
    path: Path,
    root: Path,
    project: list[Path],
    results: Results | None,
    needs: Requirements,
    setup: str,
    frozen: Mapping[str, bytes],
) -> None:
    """Write the sweep's archive. The files in `frozen` are sent with those contents, whatever the project holds now.

    Without `results` it is for every SSH host: it lacks the sweep folder, and has the token that they share.
    """
    package, ours = Path(sweeper.__file__).parent, metadata.distribution("sweeper")
    with _archive(path) as tar:
        add_project(tar, root, project, node_paths.PROJECT, frozen)
        if results:
            _add_folder(tar, results)
        else:
            add_content(tar, node_paths.RAY_TOKEN, secrets.token_hex(32))
        for file in package.rglob("*"):
            inside = file.relative_to(package)
            if file.is_file() and inside.parts[0] != "bundle" and "__pycache__" not in inside.parts:
                tar.add(file, f"{node_paths.LIBRARY}/sweeper/{inside}")
        about = f"Metadata-Version: 2.1\nName: sweeper\nVersion: {ours.version}\n"
        add_content(tar, f"{node_paths.LIBRARY}/sweeper-{ours.version}.dist-info/METADATA", about)
        add_content(tar, f"{node_paths.BASE}/requirements.txt", "\n".join(needs.lines))
        add_content(tar, f"{node_paths.BASE}/constraints.txt", "\n".join(needs.constraints))
        if own := needs.project:
            add_content(tar, f"{node_paths.PROJECT_ENV}/python", own.python)
            add_content(tar, f"{node_paths.PROJECT_ENV}/requirements.txt", "\n".join(own.needs.lines))
            add_content(tar, f"{node_paths.PROJECT_ENV}/constraints.txt", "\n".join(own.needs.constraints))
            if own.sync is not None:
                add_content(tar, f"{node_paths.PROJECT_ENV}/sync.json", json.dumps(own.sync))
        if setup.strip():
            add_content(tar, f"{node_paths.BASE}/user-setup.sh", setup)


def pack_lease(lease: Lease, variables: Mapping[str, str]) -> Path:
    path, offer = leases.private_dir(lease.id) / "lease.tar", lease.offer
    keep_urls(lease, variables)
    with _archive(path) as tar:
        _add_leases(tar, lease.folder)
        if lease.fleet:
            start = start_name(lease.fleet.start)
            tar.add(lease.folder.path / start, f"{node_paths.SWEEP}/{start}")
            add_content(tar, f"{node_paths.SWEEP}/claims/.keep", "")  # its folder is shared from the first
        files = {name: value for name, value in variables.items() if names_a_key_file(name, value)}
        for name, value in files.items():
            add_content(tar, f"{node_paths.KEYS}/{name}", Path(value).read_bytes())
        add_content(
            tar,
            node_paths.SECRETS,
            json.dumps({name: variables[name] for name in variables.keys() - files.keys()}),
        )
        add_content(tar, node_paths.RAY_TOKEN, secrets.token_hex(32))
        if offer.card:
            promised = {key: asdict(offer)[key] for key in ("card", "gpus", "gpu_memory_gib", "host")}
            add_content(tar, f"{node_paths.BASE}/promised.json", json.dumps(promised))
    return path


def add_secret_files(path: Path, root: Path, project: Selection) -> None:
    """Add the held-back files that the runs need to an archive that `pack_lease` or `pack_sweep` wrote."""
    with _archive(path, "a") as tar:
        add_secrets(tar, root, project, node_paths.PROJECT)
        names = b"".join(os.fsencode(f"{node_paths.PROJECT}/{file}\0") for file in project.secrets)
        add_content(tar, _SECRET_FILES, names)


def pack_for_head(path: Path, results: Results, variables: Mapping[str, str]) -> None:
    """Write what only the SSH host that runs the controller gets: the sweep folder and the secrets."""
    with _archive(path) as tar:
        _add_folder(tar, results)
        _add_leases(tar, results.folder)
        add_content(tar, node_paths.SECRETS, json.dumps(variables))


def _add_folder(tar: tarfile.TarFile, results: Results) -> None:
    for name in sweep_files(results):
        tar.add(results.folder.path / name, f"{node_paths.SWEEP}/{name}")


def _add_leases(tar: tarfile.TarFile, folder: Folder) -> None:
    for journal in folder.leases.glob("*.jsonl"):
        tar.add(journal, f"{node_paths.SWEEP}/{journal.relative_to(folder.path)}")


def names_a_key_file(name: str, value: str) -> bool:
    """Return whether a variable names a key file, as GOOGLE_APPLICATION_CREDENTIALS does. The file goes too."""
    return name.endswith(("_CREDENTIALS", "_FILE", "_BUNDLE")) and os.path.isfile(value)


@contextmanager
def _archive(path: Path, mode: Literal["w", "a"] = "w") -> Iterator[tarfile.TarFile]:
    path.touch(mode=0o600)
    with tarfile.open(path, mode, dereference=True) as tar:
        yield tar
