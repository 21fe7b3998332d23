"""Finds what a damaged or missing journal has lost, and notices a metrics log that has been damaged."""

import os
import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from sweeper.errors import SweeperError
from sweeper.nested import flatten
from sweeper.store import grids
from sweeper.store.folder import AttemptDir, Folder
from sweeper.store.jsonl import read_json

_ATTEMPT = re.compile(r"\d+-[0-9a-f]{6}")


def attempts_on_disk(folder: Folder) -> Iterator[tuple[str, str]]:
    """Yield the run id and the name of each attempt that has a folder."""
    with suppress(OSError):
        for run_id in os.listdir(folder.runs):
            with suppress(OSError):
                names = os.listdir(os.path.join(folder.runs, run_id))
                yield from ((run_id, name) for name in names if _ATTEMPT.fullmatch(name))


def extend_key(folder: Folder) -> str | None:
    with suppress(SweeperError):
        return grids.newest(folder)["settings"]["identity"]["extend"]  # type: ignore[no-any-return]
    return None


def extent(attempt: AttemptDir, key: str | None) -> float | None:
    """Return the length that an attempt was asked for, from its own config."""
    value = flatten(read_json(attempt.config) or {}).get(key) if key else None
    return value if isinstance(value, int | float) else None


def fingerprint(path: Path, most_bytes: int | None = None) -> list[int]:
    """Return the size and CRC-32 of a file, or of its beginning. A file that cannot be read counts as empty."""
    size = crc = 0
    with suppress(OSError), open(path, "rb") as file:
        end = os.fstat(file.fileno()).st_size if most_bytes is None else most_bytes
        while block := file.read(min(1 << 22, end - size)):
            size, crc = size + len(block), zlib.crc32(block, crc)
    return [size, crc]
