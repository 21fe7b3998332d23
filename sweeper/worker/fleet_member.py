"""Makes a controller one of a fleet's workers, which meet in the bucket and have a disk each."""

import math
import time
from collections.abc import Callable, Collection

from sweeper.engine.claiming import Member, Roster
from sweeper.engine.ledger import Ledger
from sweeper.model import Outcome, Run
from sweeper.schedule.membership import Membership
from sweeper.store import leases
from sweeper.store.journal import History
from sweeper.store.remote.lease import Lease
from sweeper.store.results import Results
from sweeper.store.sharing.presence import FleetPresence
from sweeper.sync import fleet, mirror
from sweeper.worker.fleet_view import FleetView

_REVIEW_S, _REST_PER_WORK = 2.0, 20
_STALE_IN_TIMEOUT = 12


class FleetMember:
    """`stopping` says that there is no time to wait for a bucket that is away."""

    def __init__(self, lease: Lease, ledger: Ledger, stopping: Callable[[], bool]) -> None:
        assert lease.fleet
        self._lease, self._terms, self._ledger = lease, lease.fleet, ledger
        self._meeting, timeout_s = fleet.FleetBucket.of(lease), fleet.timeout_s(lease.folder)
        # The machine's job finds an outage sooner, and stops the controller.
        self._storage = self._meeting.storage(
            patience_s=2 * timeout_s, stale_s=timeout_s / _STALE_IN_TIMEOUT, gives_up=stopping
        )
        presence = FleetPresence(self._storage, ledger.history, self._terms.start)
        self.member = Member(
            ledger.session, self._storage, ledger.history, presence, ledger.record, self._fetch
        )
        self._roster, self._membership = Roster(self._storage, ledger.session, lease.id), Membership(lease.id)
        self._results: Results | None = None
        self._view: FleetView | None = None
        self._running: set[str] = set()
        self._due_at, self._warned = -math.inf, False
        self.doing: str | None = None
        self.money_until: float | None = None

    def _fetch(self, run_id: str) -> None:
        history = History(self._lease.folder)
        self._storage.patiently(
            lambda: self._meeting.pull(history, self._lease.id, lambda name: mirror.run_of(name) == run_id)
        )

    def review(self, running: Collection[str]) -> None:
        if time.monotonic() < self._due_at and self._running == set(running):
            return
        self._running = set(running)
        with self._ledger.noting_errors():
            self._review()

    def _review(self) -> None:
        gone, began = self._roster.gone(), time.monotonic()
        results = self._results = Results(self._lease.folder, since=self._results)
        view = self._view = FleetView(results, self._terms, time.time(), since=self._view)
        peers = [peer for peer in view.peers if peer.id not in gone]
        # While a search is still drawing, nobody knows what is left.
        are_known = view.times.are_known and results.remaining().undrawn == 0
        self._membership.review(began, peers, view.waiting, are_known, view.is_unsettled(gone))
        self.doing = self._membership.doing
        if usd_per_hour := sum(peer.usd_per_hour for peer in peers):
            self.money_until = time.time() + max(view.left_usd / usd_per_hour * 3600, 1.0)
        outlook = self._membership.outlook
        if outlook and view.times.are_measured and outlook.usd > view.left_usd and not self._warned:
            self._warned = True
            text = "At the measured speed the fleet will run out of money before the sweep is over."
            self._ledger.write("note", text=text, level="warning", kind="budget")
        self._due_at = time.monotonic() + max(_REVIEW_S, _REST_PER_WORK * (time.monotonic() - began))

    def wants(self, run: Run) -> bool:
        return self._membership.wants(run.id)

    def may_leave(self, waiting: Collection[Run]) -> bool:
        if self.doing:
            return False
        with self._ledger.noting_errors():
            self._review()  # with every machine that has left so far
            return self._membership.may_leave([run.id for run in waiting]) and self._roster.leave()
        return False

    def explain(self, outcome: Outcome, message: str) -> tuple[Outcome, str]:
        """Return how the session really ended, if the machine's job or the bucket ended it."""
        lease = leases.reread(self._lease)
        if outcome in (Outcome.STOPPED, Outcome.DISK_FULL) and lease.machine.halting:
            return Outcome(lease.machine.halting_as), f"{lease.title}: {lease.machine.halting}"
        if outcome is Outcome.DISK_FULL and self._storage.trouble:
            return Outcome.STALLED, f"{lease.title} could not use {lease.results}: {self._storage.trouble}"
        return outcome, message
