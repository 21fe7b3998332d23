"""Decides which checkpoint files count. One counts only when its file and its commit line both exist and agree."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sweeper.store import jsonl
from sweeper.store.folder import AttemptDir

# Two are kept, because the newest may be damaged, and a copy in flight may still be reading the older one.
KEPT = 2


@dataclass(frozen=True)
class Checkpoint:
    attempt: AttemptDir
    step: int  # the first step that is not in it
    offset: int  # how much of the attempt's metrics log came before it
    crc32: int
    latest: dict[str, Any]
    base: int | None = None  # the run's step at which its loop began
    end: int | None = None  # and the one before which that loop was to end

    @property
    def path(self) -> Path:
        return self.attempt.checkpoint(self.step)

    def is_whole(self) -> bool:
        try:
            return checksum(self.path) == self.crc32
        except FileNotFoundError:  # any other error may pass, and a damaged file is deleted
            return False


def checksum(path: Path) -> int:
    crc = 0
    with open(path, "rb") as file:
        while block := file.read(1 << 22):
            crc = zlib.crc32(block, crc)
    return crc


def committed(attempts: Sequence[AttemptDir]) -> list[Checkpoint]:
    """Return the run's checkpoints whose files exist, newest first. `attempts` are oldest first."""
    found = [one for attempt in attempts if attempt.checkpoints.is_dir() for one in _committed_by(attempt)]
    return [one for one in reversed(found) if one.path.exists()]


def _committed_by(attempt: AttemptDir) -> list[Checkpoint]:
    found: list[tuple[Checkpoint, bool]] = []
    base = end = None
    resumed = returned = False
    for lines in jsonl.Follower(attempt.metrics).batches():
        for line in lines:
            if "checkpoint" in line:
                fields = line["checkpoint"], line["offset"], line["crc32"], line["latest"]
                found.append((Checkpoint(attempt, *fields, line.get("base", base), end), line["last"]))
            elif "loop" in line and line["resumable"]:
                base, end = None if resumed else line["first"], line["loop"]
            resumed, returned = resumed or "resume" in line, returned or "returned" in line
    return [checkpoint for checkpoint, last in found if returned or not last]


def prune(attempts: Sequence[AttemptDir], keep: int = KEPT) -> None:
    """Delete superseded checkpoints. A file whose commit line has not arrived yet is left alone."""
    for checkpoint in committed(attempts)[keep:]:
        checkpoint.path.unlink(missing_ok=True)
