"""Keeps the files that runs on another machine wrote outside their `run_dir()`, which would go down with it."""

import os
import re
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePath

from sweeper.formatting import listed
from sweeper.store import holding, key_names
from sweeper.store.folder import Folder
from sweeper.sync import mirror
from sweeper.sync.mirror import Index, Stamp

MOST_DATA_BYTES = 1 << 30  # of what runs download, which can be had again
_DATA_FOLDER = re.compile(r"(^|/)(data|datasets?|downloads?|([^/]*[._-])?cache)/", re.IGNORECASE)
_MODEL = re.compile(r"\.(pth?|ckpt|safetensors)$")
LINKED_BYTES = 256 << 20
_MOST_NAMED = 5
_NOT_THE_USERS = ("sky_logs", "skypilot-runtime", "sky_templates", "sky-user-env", "miniconda3")


def collect(
    files: Index,
    read: Callable[[str, Stamp], Iterable[bytes]],
    folder: Folder,
    machine: str,
    secret_files: Collection[str],
    here: Mapping[str, Path] | None = None,
) -> str | None:
    """Copy `files` into the sweep folder, smallest first, and return what to tell the user. Key files stay.

    `here` has their paths, if they are on this machine.
    """
    into, data_bytes = folder.strays(machine), 0
    have = mirror.stamps(into)
    kept, left, keys = [], [], []
    for name, stamp in sorted(files.items(), key=lambda item: (item[1], item[0])):
        if "__pycache__" in name or name == holding.MANIFEST:
            continue
        if name in secret_files or key_names.is_key_path(PurePath(name)):
            keys.append(name)
            continue
        is_data = _DATA_FOLDER.search(name) and not _MODEL.search(name)
        data_bytes += stamp.size if is_data else 0
        try:
            if is_data and data_bytes > MOST_DATA_BYTES:
                raise OSError
            if have.get(name) != stamp and not (here and _link(here[name], into / name)):
                into.mkdir(parents=True, exist_ok=True)
                if 2 * stamp.size > shutil.disk_usage(into).free:  # the runs need room too
                    raise OSError
                mirror.replace(into / name, stamp, read(name, stamp))
        except (OSError, mirror.Changed):
            left.append(f"{name} ({stamp.size / 1e6:,.0f} MB)")
        else:
            kept.append(name)
    said = [f"Collected in {into.relative_to(folder.path)}/: {_listed(kept)}."] if kept else []
    said += [f"NOT collected, for lack of room: {_listed(left[::-1])}."] if left else []
    said += [f"Not collected, as they are secret: {_listed(keys)}."] if keys else []
    return " ".join(["Runs wrote files outside sweeper.run_dir().", *said]) if said else None


def collect_here(
    project: Path, since: float, folder: Folder, machine: str, home: Path | None = None
) -> str | None:
    """Do as `collect` does with what was written after `since` in this machine's project, or anywhere in `home`."""
    paths, files = {}, {}
    for path, stamp in _written(home or project, since, home):
        name = path.relative_to(
            home.parent if home and not path.is_relative_to(project) else project
        ).as_posix()
        paths[name], files[name] = path, stamp

    def read(name: str, _: Stamp) -> Iterator[bytes]:
        with open(paths[name], "rb") as file:
            yield from iter(partial(file.read, 1 << 20), b"")

    return collect(files, read, folder, machine, holding.manifest(project, "secrets"), paths)


def _link(source: Path, target: Path) -> bool:
    """Try to put a large file in place with a hard link, which takes no room on a rented machine's small disk."""
    with suppress(OSError):
        if source.stat().st_size >= LINKED_BYTES:
            target.parent.mkdir(parents=True, exist_ok=True)
            target.unlink(missing_ok=True)
            os.link(source, target)
            return True
    return False


def _written(top: Path, since: float, home: Path | None) -> Iterator[tuple[Path, Stamp]]:
    for directory, folders, files in os.walk(top):
        if Path(directory) == home:  # its hidden ones are caches and keys
            folders[:], files[:] = ([name for name in names if name[0] != "."] for names in (folders, files))
        # A mounted bucket keeps its files anyway.
        folders[:] = [
            name
            for name in folders
            if name not in _NOT_THE_USERS and not os.path.ismount(Path(directory, name))
        ]
        for path in (Path(directory, name) for name in files):
            with suppress(OSError):
                if path.is_file() and not path.is_symlink() and (stat := path.stat()).st_ctime >= since:
                    yield path, Stamp.of(stat)


def _listed(names: list[str]) -> str:
    return listed(names, _MOST_NAMED)
