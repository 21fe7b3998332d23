"""Reads runs' output."""

import codecs
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from sweeper.model import State
from sweeper.store.results import Results

_TAIL_BYTES = 4096  # of each run, when several are shown
_PIECE_BYTES = 1 << 20


def output(results: Results, ids: Collection[str], follow: bool) -> Iterator[tuple[str | None, str]]:
    """Yield pieces of output, with a heading when the source changes. With no ids, yield the end of each run's."""
    offsets: dict[Path, int] = {}
    decoders: dict[Path, codecs.IncrementalDecoder] = {}
    last, first_look = None, True
    while True:
        runs = [one for one in results.runs if not ids or one.id in ids]
        for one in runs:
            attempts = list(enumerate(one.attempts, 1))
            for number, attempt in attempts if ids else attempts[-1:]:
                path = results.attempt_dir(attempt).output
                for data in _read(path, offsets, tail=first_look and not ids):
                    heading = f"{one.label} [{one.id}], attempt {number}"
                    named = path != last and (len(ids) != 1 or len(attempts) > 1)
                    decoder = decoders.setdefault(path, codecs.getincrementaldecoder("utf-8")("replace"))
                    yield heading if named else None, decoder.decode(data)
                    last = path
        if not (
            follow and results.running and any(one.state in (State.WAITING, State.RUNNING) for one in runs)
        ):
            return
        time.sleep(0.3)
        results, first_look = Results(results.folder, all=bool(ids), since=results), False


def _read(path: Path, offsets: dict[Path, int], tail: bool) -> Iterator[bytes]:
    """Yield what the file has gained, a piece at a time."""
    with suppress(FileNotFoundError), open(path, "rb") as file:
        end = file.seek(0, 2)
        skip = max(0, end - _TAIL_BYTES) if tail else 0
        file.seek(offsets.get(path, skip))
        while data := file.read(max(0, min(_PIECE_BYTES, end - file.tell()))):
            offsets[path] = file.tell()
            yield (skip and data.partition(b"\n")[2]) or data
