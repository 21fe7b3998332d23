"""Works out which disk is at fault when a write fails, and says what to do about it."""

import errno
import os
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

from sweeper.engine.messages import Ending
from sweeper.model import Reason
from sweeper.store.folder import Folder
from sweeper.store.jsonl import is_disk_full

_PROBE_BYTES = 1 << 20
_NEARLY_FULL_BYTES = 64 << 20  # the write that failed may have been undone since
_UNWRITABLE = (errno.EROFS, errno.EACCES, errno.EPERM, errno.EIO, errno.ESTALE)


def is_unwritable(error: OSError) -> bool:
    return is_disk_full(error) or error.errno in _UNWRITABLE


def probe(directory: Path, size: int = _PROBE_BYTES) -> OSError | None:
    """Return why so many bytes cannot be written in a directory, if they cannot. It finds quotas too."""
    try:
        with tempfile.TemporaryFile(dir=directory) as file:
            file.write(bytes(size))
            file.flush()
    except OSError as error:
        return error
    return None


def blamed(ending: Ending, folder: Folder) -> Ending:
    """Make a full disk the run's own failure, unless it is the disk of the sweep folder."""
    if ending.reason is not Reason.DISK_FULL or not ending.message or str(folder.path) in ending.message:
        return ending
    if probe(folder.path) or shutil.disk_usage(folder.path).free < _NEARLY_FULL_BYTES:
        return ending
    message = f"a disk that it writes to is full, and the sweep folder's has room. {ending.message}"
    return replace(ending, reason=Reason.CRASHED, message=message)


def lost_folder(folder: Folder) -> str | None:
    """Return what to tell the user if the folder of a running sweep is gone or read-only."""
    if not folder.exists():
        return (
            f"{folder.path} was deleted or moved while the sweep ran, so the sweep stopped. Put it back to "
            "resume, or delete what is left there to start afresh."
        )
    if not all(os.access(path, os.W_OK) for path in (folder.path, folder.journals) if path.exists()):
        return f"{folder.path} has become read-only. Make it writable, and the same command resumes."
    return None


def explain(folder: Folder, error: str) -> str:
    """Return what to tell the user after a write to the sweep folder has failed with `error`."""
    if any(os.strerror(number) in error for number in _UNWRITABLE):
        problem = f"Cannot write to {folder.path} ({error}). Mend that, and the same command resumes."
    else:
        problem = (
            f"The disk is full{error and f' ({error})'}. Finished runs and checkpoints are safe in "
            f"{folder.path}. Free some space, and the same command resumes."
        )
    return lost_folder(folder) or problem
