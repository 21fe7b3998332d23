"""Keeps a fleet's machine in touch with the others: it beats, draws money, and downloads their journals."""

import math
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from sweeper.backends.cloud import budget
from sweeper.backends.cloud.instalments import Allowance
from sweeper.backends.cloud.machine.uploader import Uploader
from sweeper.backends.remote import node_paths
from sweeper.store.folder import GONE, heartbeat_name
from sweeper.store.journal import History, Session
from sweeper.store.leases import Lease
from sweeper.store.placeholders import error_text
from sweeper.sync import fleet, mirror

_BEATS_IN_TIMEOUT, _PULLS_IN_TIMEOUT = 12, 8
_LEAVE_S = 10.0


class Watchdog:
    """Keeps the limit in the watchdog's own file, where a job that starts again finds it."""

    def __init__(self, home: Path) -> None:
        self._path = home / node_paths.CUTOFF

    @property
    def limit(self) -> float:
        return self._path.stat().st_mtime + budget.RELEASE_S

    @limit.setter
    def limit(self, t: float) -> None:
        os.utime(self._path, (t - budget.RELEASE_S,) * 2)


class Exchange:
    """Does each job in a thread of its own, so that a long transfer cannot make the machine seem dead.

    `ahead_s` returns how long the runs could go on with the money that the machine holds.
    """

    def __init__(self, lease: Lease, home: Path, uploader: Uploader, ahead_s: Callable[[], float]) -> None:
        self._lease, self._uploader, self._ahead_s = lease, uploader, ahead_s
        self.timeout_s, self.watchdog = fleet.timeout_s(lease.folder), Watchdog(home)
        self._meeting = fleet.FleetBucket.of(lease)
        self._storage = self._meeting.storage()
        self._allowance = Allowance(lease, self._meeting.funds(), self.watchdog)
        self._history = History(lease.folder)
        self._beat_at, self._pull_failing_since = time.monotonic(), math.inf
        self._leaving, self._hurry = threading.Event(), False
        self._beating = threading.Thread(target=self._keep_beating, daemon=True)
        self.has_pulled, self.trouble = False, ""

    def start(self) -> None:
        self._beating.start()
        threading.Thread(target=self._keep_pulling, daemon=True).start()

    @property
    def is_cut_off(self) -> bool:
        """Say whether the others may have taken this machine for dead, or would do well to."""
        return self._cannot_copy() or time.monotonic() - self._beat_at > self.timeout_s

    def _cannot_copy(self) -> bool:
        since = min(self._uploader.failing_since, self._pull_failing_since)
        return time.monotonic() - since > self.timeout_s

    def session(self) -> Session | None:
        """Return this machine's newest session, as of its last heartbeat."""
        own = [one for one in list(self._history.sessions.values()) if one.lease == self._lease.id]
        return max(own, key=lambda one: one.name, default=None)

    def leave(self) -> None:
        """Tell the others that all has been uploaded, and give back the rest of the money, unless that takes long."""
        self._leaving.set()
        self._beating.join(_LEAVE_S)

    def _keep_beating(self) -> None:
        while True:
            with suppress(OSError):
                if not self._cannot_copy():  # or it would keep its runs from the others, and bill for nothing
                    self._beat()
            if self._leaving.wait(self.timeout_s / _BEATS_IN_TIMEOUT):
                break
        with suppress(OSError):
            if session := self.session():
                self._storage.replace(f"{GONE}/{session.name}", {"t": time.time()})
            self._allowance.give_back(self._ahead_s())

    def _beat(self) -> None:
        began = time.monotonic()
        self._history.refresh()
        session = self.session()
        self._hurry = bool(session and (session.outcome or not session.live.get("attempts")))
        stopping = bool(session and (session.outcome or session.live.get("stopping")))
        name = heartbeat_name(session.name if session else self._lease.id)
        try:
            self._storage.replace(name, {"t": time.time(), "stopping": stopping})
        finally:
            self.trouble = self._storage.trouble or self.trouble
        self._beat_at = began
        self._allowance.renew(self._ahead_s())

    def _keep_pulling(self) -> None:
        history, funds = History(self._lease.folder), self._meeting.funds()
        while not self._leaving.is_set():
            began = time.monotonic()
            try:
                self._meeting.pull(history, self._lease.id, _is_for_all)
                self._meeting.note_funds(funds)
            except Exception as error:  # each kind of bucket raises errors of its own
                self._pull_failing_since, self.trouble = (
                    min(self._pull_failing_since, began),
                    error_text(error),
                )
            else:
                self._pull_failing_since, self.has_pulled = math.inf, True
            # A machine that has no run is billing while it waits to hear from the others.
            self._leaving.wait(self.timeout_s / _PULLS_IN_TIMEOUT / (3 if self._hurry else 1))


def _is_for_all(name: str) -> bool:
    """Say whether every machine needs a file, for searches, W&B and the report. The rest is fetched with its run."""
    return not (mirror.state_of(name) or name.endswith((".log", ".zip")) or name.startswith("strays/"))
