"""Records the files that `clean` deleted, so that no pull brings them back and no run resumes from the rest."""

import os
from collections.abc import Sequence
from contextlib import suppress

from sweeper.store.folder import AttemptDir, Folder
from sweeper.store.jsonl import read_json, write_json

# These are each file's size and time of change in ms, by its path within the folder.
Stamps = dict[str, tuple[int, int]]


def record(last: AttemptDir, files: Stamps) -> None:
    """Add to the list that the run's last attempt holds. Call it before deleting."""
    write_json(last.cleaned, {"files": _read(last) | files}, durable=True)


def deleted(folder: Folder) -> Stamps:
    return {name: stamp for attempt in folder.cleaned_attempts() for name, stamp in _read(attempt).items()}


def own_files(last: AttemptDir) -> list[str]:
    """Return what was deleted from a run's `run_dir` after this attempt, by the files' paths within that."""
    parts = (name.split("/", 3) for name in _read(last))
    return sorted(one[3] for one in parts if one[2] == "files")


def was_cleaned(folder: Folder, run_id: str, attempts: Sequence[str]) -> bool:
    """Say whether a run's state was deleted after the last of these attempts."""
    return bool(attempts) and folder.attempt(run_id, attempts[-1]).cleaned.exists()


def start_afresh(folder: Folder, run_id: str, attempts: Sequence[str]) -> None:
    """Move what `clean` left in a run's own folder out of its next attempt's way.

    The run's code, or `resume_args`, would take those files for a state that is whole.
    """
    if was_cleaned(folder, run_id, attempts):
        kept = folder.attempt(run_id, attempts[-1]).left_files
        with suppress(FileNotFoundError):
            os.rename(folder.run_dir(run_id), f"{kept}-{os.urandom(3).hex()}" if kept.exists() else kept)


def _read(attempt: AttemptDir) -> Stamps:
    files = (read_json(attempt.cleaned) or {}).get("files", {})
    return {name: (size, changed_ms) for name, (size, changed_ms) in files.items()}
