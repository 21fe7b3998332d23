"""Finds the files that runs wrote anywhere in a rented machine's home folder."""

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from sweeper.backends.remote import node_paths
from sweeper.store import holding
from sweeper.store.folder import Folder
from sweeper.sync import stray_files
from sweeper.sync.mirror import Stamp
from sweeper.sync.stray_files import MOST_BYTES

_NOT_THE_USERS = ("sky_logs", "skypilot-runtime", "sky_templates", "sky-user-env", "miniconda3")


def collect(home: Path, since: float, folder: Folder, name: str) -> str | None:
    """Copy what is new under `home` into the sweep folder, and return what to tell the user."""
    project, paths, files = home / node_paths.PROJECT, {}, {}
    for path, stamp in _written(home, since):
        inside = path.relative_to(project if path.is_relative_to(project) else home.parent).as_posix()
        paths[inside], files[inside] = path, stamp

    def read(inside: str, _: Stamp) -> Iterator[bytes]:
        with open(paths[inside], "rb") as file:
            yield from iter(partial(file.read, 1 << 20), b"")

    return stray_files.collect(files, read, folder, name, holding.manifest(project, "secrets"), MOST_BYTES)


def _written(home: Path, since: float) -> Iterator[tuple[Path, Stamp]]:
    for directory, folders, files in os.walk(home):
        # Hidden ones at the top are caches and keys, and a mounted bucket keeps its files anyway.
        top = directory == str(home)
        folders[:] = [
            name
            for name in folders
            if name not in _NOT_THE_USERS
            and not (top and name[0] == ".")
            and not os.path.ismount(Path(directory, name))
        ]
        for path in (Path(directory, name) for name in files if not (top and name[0] == ".")):
            with suppress(OSError):
                if path.is_file() and not path.is_symlink() and (stat := path.stat()).st_ctime >= since:
                    yield path, Stamp.of(stat)
