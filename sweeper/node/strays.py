"""Files that runs wrote outside their `run_dir()`, which would go down with the machine."""

import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from sweeper.lease import node_paths
from sweeper.store.folder import Folder

MOST_BYTES = 1 << 30
_NOT_THE_USERS = (
    "sky_logs",
    "skypilot-runtime",
    "sky_templates",
    "sky-user-env",
    "miniconda3",
    "__pycache__",
)
_NAMED = 5


def collect(home: Path, since: float, folder: Folder, name: str) -> str | None:
    """Copy what is new under `home` into the sweep folder, smallest first. Returns what to tell the user."""
    into, room = folder.strays(name), MOST_BYTES
    kept, left = [], []
    for size, changed_ns, path in sorted(_written(home, since)):
        inside = path.relative_to(
            home / node_paths.PROJECT if path.is_relative_to(home / node_paths.PROJECT) else home.parent
        )
        try:
            if size > room:
                raise OSError
            if not (into / inside).exists() or (into / inside).stat().st_mtime_ns != changed_ns:
                (into / inside).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(path, into / inside)
        except OSError:
            left.append(f"{inside} ({size / 1e6:,.0f} MB)")
        else:
            kept.append(str(inside))
            room -= size
    said = [f"Collected in {into.relative_to(folder.path)}/: {_listed(kept)}."] if kept else []
    said += [f"NOT collected, for lack of room: {_listed(left[::-1])}."] if left else []
    return " ".join(["Runs wrote files outside sweeper.run_dir().", *said]) if said else None


def _listed(names: list[str]) -> str:
    return ", ".join(names[:_NAMED]) + (f" and {len(names) - _NAMED:,} more" if len(names) > _NAMED else "")


def _written(home: Path, since: float) -> Iterator[tuple[int, int, Path]]:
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
                    yield stat.st_size, stat.st_mtime_ns, path
