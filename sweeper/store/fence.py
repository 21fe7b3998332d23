"""Keeps a process from writing to a sweep folder that is no longer its to write to.

It stops what Python itself writes, before each file is opened, renamed or deleted.
Every Python process of a run loads this file, whatever its version: keep it light and plain.
"""

from __future__ import annotations

import errno
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_TARGETS = {"open": 0, "os.rename": 1, "os.link": 1, "os.symlink": 1}  # which argument is the changed path
_TARGETS.update(dict.fromkeys(("os.remove", "os.mkdir", "os.rmdir", "os.truncate", "shutil.rmtree"), 0))


def changed_path(event: str, args: tuple[Any, ...]) -> str | None:
    """Return the absolute path that an audit event is about to change, if there is one."""
    if event not in _TARGETS or (event == "open" and not args[2] & (os.O_WRONLY | os.O_RDWR)):
        return None
    path = args[_TARGETS[event]]
    is_within_descriptor = event not in ("open", "os.truncate") and args[1:] and args[-1] not in (-1, None)
    if is_within_descriptor or not isinstance(path, (str, bytes, os.PathLike)):
        return None
    try:
        return os.path.abspath(os.fsdecode(path))
    except OSError:  # the working directory is gone, and the call will say so itself
        return None


def guard(folder: str, may_write: Callable[[], bool]) -> None:
    """Refuse, for the rest of this process's life, every change under a folder while `may_write` says no."""
    spellings = tuple(os.path.join(one(folder), "") for one in (os.path.abspath, os.path.realpath))

    def hook(event: str, args: tuple[Any, ...]) -> None:
        path = changed_path(event, args) if event in _TARGETS else None
        if path and os.path.join(path, "").startswith(spellings) and not may_write():
            raise OSError(errno.ESTALE, "the sweep was deleted, or another worker has taken over", path)

    sys.addaudithook(hook)


def guard_sweep(folder: str) -> None:
    """Tie this process to the sweep that is in a folder now, so that it leaves a new one of that name alone."""
    held = os.open(folder, os.O_RDONLY)  # or a new folder could get the same inode

    def is_there() -> bool:
        try:
            os.stat(os.path.join(folder, "sweep.json"))
            return os.path.samestat(os.fstat(held), os.stat(folder))
        except OSError:
            return False

    guard(folder, is_there)


def guard_attempt(folder: str, attempt: str) -> None:
    """Tie this process to an attempt, which may write until its folder is gone or is marked as superseded."""
    config, superseded = os.path.join(attempt, "config.json"), os.path.join(attempt, "superseded")
    guard(folder, lambda: os.path.exists(config) and not os.path.exists(superseded))
