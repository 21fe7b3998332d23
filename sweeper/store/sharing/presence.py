"""Says which of a folder's sessions are alive, with no lock and without comparing two machines' clocks."""

import hashlib
import math
import os
import socket
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from sweeper.store.folder import GONE, Folder, heartbeat_name
from sweeper.store.journal import History, Session
from sweeper.store.jsonl import Record
from sweeper.store.storage import Disk, Storage

DEFAULT_TIMEOUT_S = 120.0
_ASK_AFTER_S, _ASK_EVERY_S = 5.0, 10.0
_READ_EVERY_S = 0.1


@dataclass
class _Watch:
    """Follows one heartbeat. Its times are on the observer's clock."""

    heartbeat: Record | None
    still_since: float
    read_at: float
    changed_at: float = -math.inf
    asked_at: float = -math.inf
    is_gone: bool = False

    @property
    def beat(self) -> float:
        return _beat(self.heartbeat)


class Presence:
    """Times the other workers' heartbeats on this worker's clock.

    One that only seems dead comes to life with its next heartbeat. Taking it for dead costs work and never a result.
    `ask` may know sooner that a session is gone, as Slurm does.
    """

    _reads_in_timeout = 4

    def __init__(
        self,
        storage: Storage,
        history: History,
        ask: Callable[[Session], bool] = lambda session: False,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._storage, self._history, self._ask, self._clock = storage, history, ask, clock
        self._watches: dict[str, _Watch] = {}

    def is_alive(self, name: str) -> bool:
        session = self._history.sessions.get(name)
        if session and self._has_exited(session):
            return False
        timeout_s = (session and session.timeout_s) or DEFAULT_TIMEOUT_S
        watch = self._look(name, 0 if session and session.outcome else timeout_s / self._reads_in_timeout)
        if session and session.outcome and watch.heartbeat is None:  # it beats while it writes the report
            return False
        return watch.read_at - watch.still_since <= timeout_s and not self._is_gone(name, session, watch)

    def carries_on(self, name: str, since: float) -> bool:
        """Say whether a worker has been seen to beat after this time, and is not stopping."""
        watch = self._look(name)
        return watch.changed_at > since and bool(watch.heartbeat and not watch.heartbeat.get("stopping"))

    def _look(self, name: str, trust_s: float = 0) -> _Watch:
        """Read a heartbeat, unless that was just done, or it was seen to move within `trust_s`."""
        watch, before = self._watches.get(name), self._clock()
        if watch and (before - watch.read_at < _READ_EVERY_S or before - watch.changed_at < trust_s):
            return watch
        heartbeat = self._storage.read(heartbeat_name(name))
        after = self._clock()  # this process may have been paused during the read
        if watch is None:
            watch = self._watches[name] = _Watch(heartbeat, after - self._age(name), before)
        elif _beat(heartbeat) > watch.beat:
            watch = self._watches[name] = _Watch(heartbeat, after, before, changed_at=before)
        elif heartbeat is None and (session := self._history.sessions.get(name)) and session.outcome:
            watch.heartbeat = None
        watch.read_at = before
        return watch

    def _age(self, name: str) -> float:
        """Return how long a heartbeat had stood still before it was first seen."""
        return 0.0

    def _is_gone(self, name: str, session: Session | None, watch: _Watch) -> bool:
        is_due = watch.read_at - watch.asked_at >= _ASK_EVERY_S
        if is_due and not watch.is_gone and watch.read_at - watch.still_since >= _ASK_AFTER_S:
            watch.asked_at, watch.is_gone = watch.read_at, self._is_marked(name, watch)
            if not watch.is_gone and session and self._ask(session):
                watch.is_gone = True
                self._storage.replace(f"{GONE}/{name}", {"t": watch.beat})
        return watch.is_gone

    def _is_marked(self, name: str, watch: _Watch) -> bool:
        mark = self._storage.read(f"{GONE}/{name}")
        return mark is not None and _beat(mark) >= watch.beat

    def _has_exited(self, session: Session) -> bool:
        """Say whether a session is over for certain. One that names no process is of an earlier release."""
        if session.pid is None or session.lease:
            return (session.start is None or bool(session.lease)) and session.name in self._history.begun
        if session.name in self._history.replaced:
            return True
        return has_exited_here(session)


class FleetPresence(Presence):
    """Goes by the heartbeats that a fleet's machines write to the bucket, which go on until their last upload."""

    _reads_in_timeout = 2  # each is a request, by every machine for every other

    def __init__(
        self, storage: Storage, history: History, start: str, clock: Callable[[], float] = time.monotonic
    ) -> None:
        super().__init__(storage, history, clock=clock)
        self._start = start

    def _has_exited(self, session: Session) -> bool:
        is_earlier = session.name in self._history.begun and session.start != self._start
        return is_earlier or session.name in self._history.replaced


class ReaderPresence(Presence):
    """Judges at first sight, as `status` must. A heartbeat's age is then read off the clock of the disk."""

    def __init__(self, history: History) -> None:
        super().__init__(Disk(history.folder.path), history)
        self._marked: list[str] | None = None

    def alive(self, locked: bool) -> list[Session]:
        """Return the sessions that have not left, oldest first. `locked` says that the folder's lock is held."""
        sessions, self._marked = self._history.sessions, None
        with_lock = max((name for name, one in sessions.items() if not one.joined), default=None)
        return [
            session
            for name, session in sorted(sessions.items())
            if (locked and name == with_lock) or (_may_outlive_lock(session) and self.is_alive(name))
        ]

    def _look(self, name: str, trust_s: float = 0) -> _Watch:
        if watch := self._watches.get(name):
            watch.read_at = -math.inf  # a reader sets its own pace
        return super()._look(name)

    def _age(self, name: str) -> float:
        folder, written = self._history.folder, []
        for path in (folder.live(name), folder.journal(name)):
            with suppress(OSError), open(path, "rb") as file:  # NFS asks its server again only on an open
                written.append(os.fstat(file.fileno()).st_mtime)
        is_over = self._history.sessions[name].outcome and len(written) < 2
        return max(0.0, _disk_time(folder) - max(written)) if written and not is_over else math.inf

    def _is_gone(self, name: str, session: Session | None, watch: _Watch) -> bool:
        if self._marked is None:
            self._marked = self._storage.list(GONE)
        return name in self._marked and self._is_marked(name, watch)


def _may_outlive_lock(session: Session) -> bool:
    """Say whether a session can be alive while the lock is free, as it may be on another machine or disk."""
    if session.start:
        return True
    in_container = session.host == socket.gethostname() and session.pid_space != pid_space()
    return session.pid is not None and session.outcome is None and not in_container


def has_exited_here(session: Session) -> bool:
    """Say whether a session's process was on this machine, and has ended."""
    return session.pid is not None and session.pid_space == pid_space() and not _is_running(session.pid)


def mark_gone(folder: Folder, session: str) -> None:
    """Tell every reader that a session is dead. The mark lapses if its heartbeat moves again."""
    disk = Disk(folder.path)
    disk.replace(f"{GONE}/{session}", {"t": _beat(disk.read(heartbeat_name(session)))})


def this_process() -> Record:
    """Return the fields of a `start` event that say where its session runs."""
    return {"host": socket.gethostname(), "pid": os.getpid(), "pid_space": pid_space()}


@cache
def pid_space() -> str:
    """Return a name that two processes share only if a process id means the same to both."""
    where = socket.gethostname()
    with suppress(OSError):
        where += Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/pid")
    return hashlib.sha256(where.encode()).hexdigest()[:12]


def _is_running(pid: int) -> bool:
    try:
        os.kill(pid, 0)
        with open(f"/proc/{pid}/stat", "rb") as file:
            return not file.read().rpartition(b")")[2].startswith(b" Z")
    except (ProcessLookupError, OverflowError):
        return False
    except OSError:  # it is another user's, or this is not Linux
        return True


def _beat(heartbeat: Record | None) -> float:
    t = heartbeat and heartbeat.get("t")
    return t if isinstance(t, int | float) else 0.0


def _disk_time(folder: Folder) -> float:
    """Return the time by the clock that stamps the folder's files, or by ours if we may not write there."""
    with suppress(OSError), tempfile.TemporaryFile(dir=folder.path, prefix=".") as file:
        return os.fstat(file.fileno()).st_mtime
    return time.time()
