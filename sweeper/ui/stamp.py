"""Tells, for a few system calls, whether a sweep's folder has news."""

import hashlib
import os
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from sweeper.store.folder import Folder, heartbeat_name
from sweeper.store.jsonl import read_json

_HEARTBEAT = heartbeat_name("").rpartition("/")[2]


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


def news(folder: Folder, logs: Iterable[Path]) -> list[object]:
    """Return something that changes when a run starts, logs or ends, the sweep is steered, or these logs grow."""
    paths = list(map(str, logs))
    for directory in (folder.journals, folder.grids, folder.requests, folder.leases, folder.slurm):
        with suppress(OSError):
            paths += [f"{directory}/{name}" for name in os.listdir(directory) if not name.startswith(".")]
    found: list[object] = []
    for path in sorted(paths):
        with suppress(OSError):
            stat = os.stat(path)
            written = stat.st_size, stat.st_mtime_ns
            found.append((path, _progress(path, written) if path.endswith(_HEARTBEAT) else written))
    return found


@lru_cache(4096)
def _progress(heartbeat: str, written: object) -> str:
    """Return a digest of what a heartbeat says of the runs. Its time and the GPUs' readings change with every beat."""
    beat = read_json(Path(heartbeat)) or {}
    runs = [(one.get("step"), one.get("metrics")) for one in beat.get("attempts", {}).values()]
    return digest(repr((beat.get("doing"), runs)))
