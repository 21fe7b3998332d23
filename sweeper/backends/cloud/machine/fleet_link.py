"""Keeps a fleet's machine in touch with the others: it sends heartbeats, draws money, and downloads journals."""

import math
from collections.abc import Callable
from contextlib import suppress

from sweeper.backends.cloud.instalments import Allowance
from sweeper.backends.cloud.machine.rented_machine import RentedMachine
from sweeper.backends.cloud.machine.uploader import Uploader
from sweeper.backends.remote.lease_home import sessions_of
from sweeper.store.folder import GONE, heartbeat_name
from sweeper.store.journal import Session
from sweeper.store.placeholders import error_text
from sweeper.sync import mirror

_BEATS_IN_TIMEOUT, _PULLS_IN_TIMEOUT, _IDLE_PULLS_IN_TIMEOUT = 6, 4, 24
_LEAVE_S = 10.0


class FleetLink:
    """Does each job with a thread and a client of its own, so that a long transfer cannot make the machine seem dead.

    `ahead_s` returns how long the runs could go on with the money that the machine holds.
    """

    def __init__(self, machine: RentedMachine, uploader: Uploader, ahead_s: Callable[[], float]) -> None:
        self._machine, self._lease, self._uploader, self._ahead_s = machine, machine.lease, uploader, ahead_s
        self._timeout_s, self._history = machine.settings.heartbeat_timeout, machine.new_history()
        self._bucket, for_beats = machine.fleet_bucket(), machine.fleet_bucket()
        self._storage = for_beats.storage()
        self._allowance = Allowance(self._lease, for_beats.funds(), machine)
        self._beat_at, self._pull_failing_since = machine.monotonic(), math.inf
        self._is_leaving = self._has_left = self.has_pulled = False
        self.trouble = ""

    def start(self) -> None:
        self._machine.in_background(self._keep_beating)
        self._machine.in_background(self._keep_pulling)

    @property
    def is_cut_off(self) -> bool:
        """Say whether the others may have taken this machine for dead, or would do well to."""
        return self._cannot_copy() or self._machine.monotonic() - self._beat_at > self._timeout_s

    def _cannot_copy(self) -> bool:
        since = min(self._uploader.failing_since, self._pull_failing_since)
        return self._machine.monotonic() - since > self._timeout_s

    def _session(self) -> Session | None:
        """Return this machine's newest session, as of its last heartbeat."""
        return next(reversed(sessions_of(self._history, self._lease.id)), None)

    def leave(self) -> None:
        """Tell the others that all has been uploaded, and give back the rest of the money, unless that takes long."""
        self._is_leaving = True
        self._machine.wait_until(lambda: self._has_left, _LEAVE_S)

    def _keep_beating(self) -> None:
        # This gives up what is left of the set-up's money, which it would otherwise spend waiting for the bucket.
        with suppress(OSError):
            self._allowance.renew(self._ahead_s())
        while True:
            with suppress(OSError):
                if not self._cannot_copy():  # or it would keep its runs from the others, and bill for nothing
                    self._beat()
            if self._machine.wait_until(lambda: self._is_leaving, self._timeout_s / _BEATS_IN_TIMEOUT):
                break
        with suppress(OSError):
            if (session := self._session()) and session.outcome:
                # The others heed this only once they have its whole journal, and so take no finished run for lost.
                self._storage.replace(heartbeat_name(session.name), None)
            elif session:
                self._storage.replace(f"{GONE}/{session.name}", {"t": self._machine.now()})
            self._allowance.give_back(self._ahead_s())
        self._has_left = True

    def _beat(self) -> None:
        began = self._machine.monotonic()
        self._history.refresh()
        session = self._session()
        stopping = bool(session and (session.outcome or session.live.get("stopping")))
        name = heartbeat_name(session.name if session else self._lease.id)
        try:
            self._storage.replace(name, {"t": self._machine.now(), "stopping": stopping})
        finally:
            self.trouble = self._storage.trouble or self.trouble
        self._beat_at = began
        self._allowance.renew(self._ahead_s())

    def _keep_pulling(self) -> None:
        history, funds = self._machine.new_history(), self._bucket.funds()
        while not self._is_leaving:
            began = self._machine.monotonic()
            try:
                self._bucket.pull(history, self._lease.id, _is_for_all)
                self._bucket.note_funds(funds)
            except Exception as error:  # each kind of bucket raises errors of its own
                self._pull_failing_since = min(self._pull_failing_since, began)
                self.trouble = error_text(error)
            else:
                self._pull_failing_since, self.has_pulled = math.inf, True
            # A machine that has no run is billing while it waits to hear from the others.
            due_at = began + self._timeout_s / _PULLS_IN_TIMEOUT
            while True:
                self._machine.sleep(self._timeout_s / _IDLE_PULLS_IN_TIMEOUT)
                with suppress(OSError):
                    history.refresh(heartbeats=False)
                if self._machine.monotonic() >= due_at or not mirror.running(history, self._lease.id):
                    break


def _is_for_all(name: str) -> bool:
    """Say whether every machine needs a file, for searches, W&B and the report. The rest is fetched with its run."""
    return not (mirror.state_of(name) or name.endswith((".log", ".zip")) or name.startswith("strays/"))
