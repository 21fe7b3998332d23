"""Works out who besides its owner may read a project, so that no copy of it is more readable."""

import os
import stat
from contextlib import suppress
from pathlib import Path

from sweeper.store import key_names

_READERS = (stat.S_IRGRP, stat.S_IROTH)


def readers(mode: int) -> int:
    """Return the group's and the others' read bits. A folder that they can pass through counts as readable."""
    bits = (mode << 2 if stat.S_ISDIR(mode) else mode) & (stat.S_IRGRP | stat.S_IROTH)
    return bits | stat.S_IRGRP if bits else 0


def usual_readers(root: Path) -> int:
    """Return the read bits that at least half of the entries at the top of a project have, key files aside.

    Deeper files have no say, or a folder of data would outvote the code.
    """
    found = []
    with suppress(OSError):
        for entry in list(os.scandir(root)):
            with suppress(OSError):
                is_ours = entry.name in ("sweeps", "__pycache__")
                if not (is_ours or entry.is_symlink() or key_names.is_key_name(entry.name, entry.is_dir())):
                    found.append(readers(entry.stat().st_mode))
    return sum(bit for bit in _READERS if 2 * sum(bool(bits & bit) for bits in found) >= len(found))


def restrict(copy: Path, root: Path) -> None:
    """Close the folder `copy` to the group and the others, as far as they cannot read the project at `root`."""
    copy, root = copy.resolve(), root.resolve()
    now, usual = copy.stat(), usual_readers(root)
    # A folder that holds both shields both.
    gates = [folder.stat() for folder in (root, *root.parents) if folder not in copy.parents]
    grants = [(usual, root.stat().st_gid), *((readers(gate.st_mode), gate.st_gid) for gate in gates)]
    if all(bits & stat.S_IROTH for bits, _ in grants):
        return
    group_reads = all(bits & stat.S_IROTH or (bits and group == now.st_gid) for bits, group in grants)
    closed = stat.S_IRWXO if group_reads else stat.S_IRWXO | stat.S_IRWXG
    if now.st_mode & closed:
        with suppress(OSError):  # some file systems have no modes, and someone else's folder is theirs to set
            copy.chmod(stat.S_IMODE(now.st_mode) & ~closed)
