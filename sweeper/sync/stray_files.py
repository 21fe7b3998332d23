"""Keeps the files that runs on another machine wrote outside their `run_dir()`, which would go down with it."""

from collections.abc import Callable, Collection, Iterable
from pathlib import PurePath

from sweeper.formatting import listed
from sweeper.store import holding, key_names
from sweeper.store.folder import Folder
from sweeper.sync import mirror
from sweeper.sync.mirror import Index, Stamp

MOST_BYTES = 1 << 30
_MOST_NAMED = 5


def collect(
    files: Index,
    read: Callable[[str, Stamp], Iterable[bytes]],
    folder: Folder,
    machine: str,
    secret_files: Collection[str],
    room_bytes: int = MOST_BYTES,
) -> str | None:
    """Copy `files` into the sweep folder, smallest first, and return what to tell the user. Key files stay."""
    into = folder.strays(machine)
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


def _listed(names: list[str]) -> str:
    return listed(names, _MOST_NAMED)
