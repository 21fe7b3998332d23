"""Decides what becomes of the files that a run's earlier attempts left. Nothing here deletes one.

A resume that fails falls back on the checkpoint before, and then on a fresh start. What a fresh start has made
useless moves out of `run_dir`, so that it cannot pass for the result's.
"""

import os
import re
import shutil
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

from sweeper.store import checkpoints
from sweeper.store.folder import AttemptDir
from sweeper.store.jsonl import read_json, write_json

FALLBACKS = 2  # after so many failed resumes in a row, a run starts afresh
_OPEN_S = 60  # a file that was written this shortly before an attempt's last may still be open in it
Stamps = dict[Path, tuple[int, int]]


def stamps(run_dir: Path) -> Stamps:
    """Return the size and the time of last change of each file in a run's own folder."""
    found = {}
    for path in (Path(directory, name) for directory, _, names in os.walk(run_dir) for name in names):
        with suppress(OSError):
            found[path] = (stat := path.lstat()).st_size, stat.st_mtime_ns
    return found


def failed_resumes(attempts: Sequence[AttemptDir]) -> list[AttemptDir]:
    """Return the last of these attempts that in a row could not resume, newest first."""
    return list(takewhile(lambda one: one.resume_failed.exists(), reversed(attempts)))


def blame(attempt: AttemptDir, checkpoint: Path | None) -> None:
    """Record that an attempt could not resume, and from which file if that is known."""
    name = checkpoint and os.path.relpath(checkpoint, attempt.path.parent)
    write_json(attempt.resume_failed, {"file": name}, durable=True)


def has_twin(path: Path, among: Iterable[Path]) -> bool:
    """Say whether another file has the same name but for its numbers, as the checkpoints of two epochs do."""
    shape = re.sub(r"\d+", "0", str(path))
    return any(other != path and re.sub(r"\d+", "0", str(other)) == shape for other in among)


def fall_back(earlier: Sequence[AttemptDir], run_dir: Path, resume_if: str | None) -> str | None:
    """Move aside what the last attempt could not resume from, and return what the next will do instead."""
    if not (failed := failed_resumes(earlier)):
        return None
    last, own, saved = failed[0], list(stamps(run_dir)), [one.path for one in checkpoints.committed(earlier)]
    if len(failed) >= FALLBACKS:
        _move([*own, *saved], run_dir.parent, last.unusable)
        for directory, _, _ in list(os.walk(run_dir))[:0:-1]:  # a script may go by a folder's name alone
            with suppress(OSError):
                os.rmdir(directory)
        return "starts afresh"
    name = (read_json(last.resume_failed) or {}).get("file")
    suspect = run_dir.parent / (name or "")
    rivals = saved if suspect in saved else list(run_dir.glob(resume_if)) if resume_if else []
    if suspect not in (*own, *saved) or not (set(rivals) - {suspect} or has_twin(suspect, own)):
        return None  # it has no other, and the failure may be one that passes
    _move([suspect], run_dir.parent, last.unusable)
    return f"tries the checkpoint before {suspect.name}"


def put_back(earlier: Sequence[AttemptDir]) -> None:
    """Undo `fall_back`, once a fresh start has failed too and so shown that the files were not at fault."""
    for attempt in failed_resumes(earlier):
        _move(stamps(attempt.unusable), attempt.unusable, attempt.path.parent)


def set_aside(files: Iterable[Path], run_dir: Path, attempt: AttemptDir) -> None:
    """Move the files that an attempt which started over has not touched."""
    files = list(files)
    _move(files, run_dir, attempt.left_files)
    for folder in sorted(
        {one for path in files for one in path.parents if run_dir in one.parents}, reverse=True
    ):
        with suppress(OSError):
            folder.rmdir()


def supersede(attempt: AttemptDir, run_dir: Path) -> None:
    """Shut out an attempt that was taken for dead, in case it wakes.

    `store/fence.py` refuses what it would open. The files that it may hold open already are swapped for copies.
    """
    if not attempt.path.is_dir():
        return
    attempt.superseded.touch()
    own = {path: changed for path, (_, changed) in stamps(run_dir).items() if not path.is_symlink()}
    since_ns = max(own.values(), default=0) - _OPEN_S * 10**9
    for path in (one for one, changed in own.items() if changed >= since_ns):
        with suppress(FileNotFoundError):
            os.replace(shutil.copy2(path, path.with_name(f".{path.name[:200]}.partial")), path)


def _move(files: Iterable[Path], base: Path, to: Path) -> None:
    for path in files:
        target = to / path.relative_to(base)
        target.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileNotFoundError):
            os.replace(path, target)
