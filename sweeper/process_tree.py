"""Says whether a process is alive, and ends processes with their descendants."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress

import psutil

from sweeper.waiting import wait_until

_DYING_S = 1.0


def is_alive(process: psutil.Process) -> bool:
    """Say whether a process is running. One that has ended, and has yet to be waited for, is not."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def descendants(*parents: psutil.Process) -> list[psutil.Process]:
    """Return the descendants of these processes. List them first: a parent's end leaves no way to find them."""
    found = []
    for parent in parents:
        with suppress(psutil.Error):
            found += parent.children(recursive=True)
    return found


def kill(processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.kill()  # psutil checks that the id has not been reused


def end(processes: Sequence[psutil.Process], grace_s: float = 1.0) -> None:
    """Kill the processes and wait for them. Those outside our session first get `grace_s` to clean up and exit."""
    for process in processes:
        with suppress(OSError):
            if os.getsid(process.pid) == os.getsid(0):
                kill([process])
    for wait_s in (grace_s, _DYING_S):
        if not wait_until(lambda: not any(map(is_alive, processes)), wait_s, every_s=0.01):
            kill(processes)
