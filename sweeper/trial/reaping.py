"""Ends every process of an attempt that is over, even one that left the attempt's process group.

Linux hands orphans to the server, which is exact. Elsewhere the server notes each attempt's descendants
twice a second, and so can miss a daemon that detaches between two scans.
"""

import ctypes
import os
import signal
import sys
from collections.abc import Container, Iterator
from contextlib import suppress

import psutil

from sweeper import process_tree

_SET_PDEATHSIG, _SET_CHILD_SUBREAPER = 1, 36


def _prctl(option: int, value: int) -> bool:
    return sys.platform == "linux" and not ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def adopt_orphans() -> bool:
    return _prctl(_SET_CHILD_SUBREAPER, 1)


def die_with_parent() -> None:
    _prctl(_SET_PDEATHSIG, signal.SIGKILL)


class ProcessTrees:
    """Tracks the processes of each running attempt."""

    def __init__(self) -> None:
        self._adopts = adopt_orphans()
        self._seen: dict[int, set[psutil.Process]] = {}  # by attempt
        self._scanned_at = 0.0

    def add(self, pid: int) -> None:
        self._seen[pid] = set()

    def scan(self, now: float) -> None:
        if not self._adopts and now - self._scanned_at >= 0.4:
            self._scanned_at = now
            for pid in self._seen:
                self._note(pid)

    def reap(self) -> Iterator[tuple[int, tuple[int, float, int]]]:
        """Yield each attempt that has ended, with its status, after ending its descendants."""
        while self._seen:
            pid, status, used = os.wait4(-1, os.WNOHANG)
            if not pid:
                return
            if pid in self._seen:
                self._end_tree(pid)
                peak_bytes = used.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
                yield pid, (os.waitstatus_to_exitcode(status), used.ru_utime + used.ru_stime, peak_bytes)

    def end_all(self) -> None:
        for pid in list(self._seen):
            self._note(pid)
            _kill(pid)
            self._end_tree(pid)

    def _note(self, pid: int) -> None:
        with suppress(psutil.Error):
            alive = set(filter(process_tree.is_alive, self._seen[pid]))
            self._seen[pid] = alive | set(psutil.Process(pid).children(recursive=True))

    def _end_tree(self, pid: int) -> None:
        _kill(-pid)
        process_tree.kill(self._seen.pop(pid))
        if self._adopts:
            end_orphans(spare=self._seen)


def end_orphans(spare: Container[int]) -> None:
    while orphans := [child for child in _children() if child not in spare]:
        for orphan in orphans:
            _kill(orphan)
            os.waitpid(orphan, 0)  # its own children then become ours


def _children() -> list[int]:
    try:
        with open(f"/proc/self/task/{os.getpid()}/children") as file:
            return [int(pid) for pid in file.read().split()]
    except OSError:
        return [child.pid for child in psutil.Process().children()]


def _kill(pid: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.kill(pid, signal.SIGKILL)
