"""Keeps the files that runs on another machine wrote outside their `run_dir()`, which would go down with it."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePath

from sweeper.formatting import listed
from sweeper.store import holding, key_names
from sweeper.store.folder import Folder
from sweeper.sync import mirror
from sweeper.sync.mirror import Index, Stamp

MOST_BYTES = 1 << 30
_MOST_NAMED = 5
_NOT_THE_USERS = ("sky_logs", "skypilot-runtime", "sky_templates", "sky-user-env", "miniconda3")


def collect(
    files: Index,
    read: Callable[[str, Stamp], Iterable[bytes]],
    folder: Folder,
    machine: str,
    secret_files: Collection[str],
) -> str | None:
    """Copy `files` into the sweep folder, smallest first, and return what to tell the user. Key files stay."""
    into, room_bytes = folder.strays(machine), MOST_BYTES
    have = mirror.stamps(into)
    kept, left, keys = [], [], []
    for name, stamp in sorted(files.items(), key=lambda item: (item[1], item[0])):
        if "__pycache__" in name or name == holding.MANIFEST:
            continue
        if name in secret_files or key_names.is_key_path(PurePath(name)):
            keys.append(name)
            continue
        try:
            if stamp.size > room_bytes:
                raise OSError
            if have.get(name) != stamp:
                mirror.replace(into / name, stamp, read(name, stamp))
        except (OSError, mirror.Changed):
            left.append(f"{name} ({stamp.size / 1e6:,.0f} MB)")
        else:
            kept.append(name)
            room_bytes -= stamp.size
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

    return collect(files, read, folder, machine, holding.manifest(project, "secrets"))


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
