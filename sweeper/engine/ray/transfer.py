"""Moves files to and from Ray machines that share no disk with the controller, in the order of `sync/mirror.py`.

Only the controller writes to the sweep folder, and only by pulling from attempts that it believes alive,
so a machine that comes back cannot overwrite a result.
"""

import io
import json
import os
import shutil
import tarfile
import threading
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from sweeper.engine.ray.cluster import without_ray
from sweeper.errors import SweeperError
from sweeper.model import Sweep
from sweeper.project.packing import add_project, add_secrets
from sweeper.project.selection import select
from sweeper.store import checkpoints, holding
from sweeper.store.folder import Folder
from sweeper.sync import mirror, stray_files
from sweeper.sync.mirror import Index, Stamp

PLACES = (
    "SWEEPER_PLACES"  # a variable: JSON with the `root`, `python` and `scratch` of a machine that has its own
)
_CHUNK_BYTES = 8 << 20
_MOST_CODE_BYTES = 1 << 30
_SENDING_SOURCES = threading.Lock()


class RemoteDisk:
    """Reads and writes a remote machine's files. Its methods run in that machine's actor."""

    stamps = staticmethod(mirror.stamps)

    def new_scratch(self, name: str) -> Path:
        env = without_ray(os.environ)
        cache = env.get("XDG_CACHE_HOME") or Path(env.get("HOME", "/tmp"), ".cache")
        self.remove(scratch := Path(self.places().get("scratch") or Path(cache, "sweeper", "machines", name)))
        return scratch

    def places(self) -> dict[str, str]:
        found: dict[str, str] = json.loads(os.environ.get(PLACES, "{}"))
        return found

    def secret_files(self, root: Path) -> frozenset[str]:
        return holding.manifest(root, "secrets")

    def unpack(self, archive: bytes, into: Path) -> None:
        into.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
            tar.extraction_filter = getattr(tarfile, "data_filter", None)  # Debian 12's Python has none
            tar.extractall(into)

    def read(self, folder: Folder, name: str, stamp: Stamp, offset: int) -> bytes | None:
        """Return the next chunk of a file, or None if the file has changed since it was stamped."""
        end = min(stamp.size, offset + _CHUNK_BYTES)
        try:
            return b"".join(mirror.read(folder, name, stamp._replace(size=end), offset))
        except mirror.Changed:
            return None

    def write(self, path: Path, offset: int, data: bytes) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path, "ab" if offset else "wb") as file:
            file.write(data)

    def remove(self, path: Path) -> None:
        shutil.rmtree(path, ignore_errors=True)


def pack(sweep: Sweep) -> bytes:
    """Return the project as a tar archive, with the secret files that its runs need."""
    root, project = sweep.root, select(sweep)
    files = [*project.files, *project.secrets]
    if (size := sum((root / file).stat().st_size for file in files)) > _MOST_CODE_BYTES:
        raise SweeperError(
            f"{root} holds {size / 2**30:.1f} GiB, too much to send to each machine. "
            "List its data in .skyignore, and fetch that in sweeper.prepare."
        )
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", dereference=True) as tar:
        add_project(tar, root, project.files)
        add_secrets(tar, root, project)
    return buffer.getvalue()


def _chunks(disk: RemoteDisk, folder: Folder, name: str, stamp: Stamp, offset: int = 0) -> Iterator[bytes]:
    for start in range(offset, stamp.size, _CHUNK_BYTES):
        if (chunk := disk.read(folder, name, stamp, start)) is None:
            raise mirror.Changed(name)
        yield chunk


class RunFiles:
    """Copies one run's files between the sweep folder and a remote machine. The last of `names` runs there."""

    def __init__(self, disk: RemoteDisk, here: Folder, there: Folder, run_id: str, names: list[str]) -> None:
        self._disk, self._here, self._there, self._run_id = disk, here, there, run_id
        self._lineage = [here.attempt(run_id, name) for name in names]
        attempt = self._lineage[-1]
        self._own = self._names(here.run_dir(run_id), attempt.script_files, attempt.script_artifacts)
        self._have: Index = {}

    def _names(self, *paths: Path) -> list[str]:
        return [path.relative_to(self._here.path).as_posix() for path in paths]

    def push(self) -> None:
        """Send what the run needs to resume: its own files, its checkpoints and its earlier logs."""
        self.clear()
        saved = [checkpoint.path for checkpoint in checkpoints.committed(self._lineage)]
        needed = self._names(*(log for attempt in self._lineage[:-1] for log in attempt.row_logs), *saved)
        self._send(mirror.stamps(self._here.path, *self._own, *needed))
        self._have = self._disk.stamps(self._there.path, *self._own)

    def push_sources(self, sources: Sequence[str]) -> None:
        """Send what the run takes from another sweep. A file that is there already may be in use, and is left."""
        if names := self._names(*(self._here.sources / name for name in sources)):
            with _SENDING_SOURCES:
                sizes = {name: one.size for name, one in self._disk.stamps(self._there.path, *names).items()}
                here = mirror.stamps(self._here.path, *names)
                self._send({name: stamp for name, stamp in here.items() if sizes.get(name) != stamp.size})

    def _send(self, files: Index) -> None:
        for name, stamp in files.items():
            with open(self._here.path / name, "rb") as file:
                for offset in range(0, stamp.size or 1, _CHUNK_BYTES):
                    self._disk.write(self._there.path / name, offset, file.read(_CHUNK_BYTES))

    def pull(self) -> None:
        """Bring home what the attempt has written since the last call."""
        # The metrics are measured first, so that every checkpoint which they commit is in the listing.
        attempt = self._names(self._lineage[-1].metrics, self._lineage[-1].path)
        present = self._disk.stamps(self._there.path, *attempt, *self._own)
        due = {name: stamp for name, stamp in present.items() if mirror.differs(name, stamp, self._have)}
        own = tuple(f"{folder}/" for folder in self._own)
        gone = [name for name in self._have if name not in present and name.startswith(own)]
        changes = mirror.Changes(mirror.journals_last(due), gone)
        mirror.apply(self._here, changes, partial(_chunks, self._disk, self._there), self._have)
        checkpoints.prune(self._lineage)

    def clear(self) -> None:
        self._disk.remove(self._there.run(self._run_id))


def collect_strays(disk: RemoteDisk, root: Path, before: Index, folder: Folder, machine: str) -> str | None:
    """Bring home what runs wrote into a remote machine's project, and return what to tell the user."""
    new = {name: stamp for name, stamp in disk.stamps(root).items() if before.get(name) != stamp}
    return stray_files.collect(
        new, partial(_chunks, disk, Folder(root)), folder, machine, disk.secret_files(root)
    )
