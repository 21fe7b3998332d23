"""Runs a program with a time limit, and notices that a parent process has ended. It needs only the standard library."""

import os
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any


class Failed(Exception):
    """A program failed or ran out of time. The message is the last line that it wrote to standard error."""

    def __init__(self, message: str, stderr: str = "", timed_out: bool = False) -> None:
        super().__init__(message)
        self.stderr, self.timed_out = stderr, timed_out


def output(argv: Sequence[str], timeout_s: float | None, input: str = "", **options: Any) -> str:
    """Run a program to its end and return its standard output. `options` are those of `subprocess.run`."""
    try:
        done = subprocess.run(
            argv, input=input, capture_output=True, text=True, errors="replace", timeout=timeout_s, **options
        )
    except subprocess.TimeoutExpired:
        raise Failed(f"no answer came within {timeout_s:g} s", timed_out=True) from None
    if done.returncode:
        last_line = done.stderr.strip().rpartition("\n")[2]
        raise Failed(last_line or f"it ended with status {done.returncode}", done.stderr)
    return str(done.stdout)


def wait_for_parent() -> None:
    """Block until standard input closes. The parent holds its other end, which closes however the parent ends."""
    while os.read(0, 4096):
        pass


def when_parent_ends(action: Callable[[], object]) -> None:
    """Call `action` from a background thread once `wait_for_parent` returns."""

    def watch() -> None:
        wait_for_parent()
        action()

    threading.Thread(target=watch, daemon=True).start()


def when_orphaned(action: Callable[[], object]) -> None:
    """Do as `when_parent_ends` does, in a process whose parent is not ours and so gave it no pipe."""
    parent = os.getppid()

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        action()

    threading.Thread(target=watch, daemon=True).start()
