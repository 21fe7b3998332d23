"""Manages a fleet from the laptop, which replaces lost or slow machines for as long as it is there.

The machines need none of this once they are set up.
"""

import math
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from functools import cache

from sweeper.backends.base import Listener
from sweeper.backends.cloud import instalments, rent
from sweeper.backends.cloud.machines import Machines
from sweeper.backends.cloud.pricing import rank
from sweeper.backends.remote.connection import Unreachable
from sweeper.backends.remote.slots import Slot
from sweeper.errors import SweeperError, Unfinished
from sweeper.model import Outcome, Sweep
from sweeper.offer import Fleet, Offer
from sweeper.offers.fleets import fits
from sweeper.schedule.fleet import Outlook, Peer, best_change
from sweeper.settings.cloud import Cloud
from sweeper.store import leases, lock
from sweeper.store.folder import Folder
from sweeper.store.funds import Funds
from sweeper.store.placeholders import error_text
from sweeper.store.remote.job import ReleaseReason
from sweeper.store.remote.lease import FleetTerms, Lease
from sweeper.store.results import Results
from sweeper.store.sharing import starts
from sweeper.store.sharing.starts import SweepStart
from sweeper.store.steering import Steering
from sweeper.sync.fleet import FleetBucket
from sweeper.worker.fleet_view import FleetView

REVIEW_S = 30.0
_PRICES_S = 900.0  # how long a list of offers is used for
_CANDIDATES = 8  # of each kind, on demand and spot, besides one of each shape that the fleet has
_MOST_FAILURES = 3  # of replacements, after which none is tried
_PATIENCE_S = 20.0


def new_terms(folder: Folder, fleet: Fleet, budget_usd: float, code: str) -> FleetTerms:
    """Save the start that a new fleet's workers share, and return the fleet's terms."""
    starts.save(folder, start := SweepStart(os.urandom(6).hex(), code, sorted(Steering(folder).names)))
    left_usd = budget_usd - leases.spent_usd(folder, now := time.time())
    return FleetTerms(
        start.name, left_usd, fleet.usd_per_hour, now, fleet.est_hours, fleet.est_usd, fleet.basis
    )


class Laptop:
    """Gives a fleet's manager its clock, the sweep folder and the market. tests/fleet/simulator.py has another."""

    now, monotonic = staticmethod(time.time), staticmethod(time.monotonic)
    new_id, write_down = staticmethod(rent.new_id), staticmethod(rent.write_down)

    def __init__(self, sweep: Sweep, bucket: FleetBucket) -> None:
        self._sweep, self._folder, self._fleet = sweep, bucket.folder, bucket.fleet
        self._results: Results | None = None

    def fleet_leases(self) -> list[Lease]:
        return leases.of_fleet(self._folder, self._fleet)

    def results(self) -> Results:
        self._results = Results(self._folder, since=self._results)
        return self._results

    def is_stopped(self, results: Results) -> bool:
        start = starts.read(self._folder, self._fleet.start)
        return not start or start.is_stopped(results.history.steering)

    def spares(self) -> Sequence[Offer]:
        return rank(self._sweep, self._folder, to_rent=True, fleets=True).spares


class _FleetFunding:
    """Writes a fleet's leases down, one at a time, within its money and the config's limits."""

    def __init__(self, bucket: FleetBucket, limits: Cloud, laptop: Laptop) -> None:
        self._bucket, self._limits, self._laptop = bucket, limits, laptop
        self._funds, self._lock = bucket.funds(_PATIENCE_S), threading.Lock()
        self.planned: list[Offer] = []  # those whose own slots have yet to try them

    def pass_over(self, offer: Offer) -> None:
        with self._lock:
            self.planned = [one for one in self.planned if one is not offer]

    @contextmanager
    def funds(self) -> Iterator[Funds]:
        try:
            with self._lock:
                yield self._funds
        except OSError as error:
            raise Unfinished(
                f"{self._bucket.url} cannot be reached, so no more is rented: {error.strerror}"
            ) from None

    def write_down(self, offer: Offer, order: rent.Order) -> Lease | None:
        fleet, lease_id = self._bucket.fleet, self._laptop.new_id()
        with self.funds() as funds:
            if (at := next((at for at, one in enumerate(self.planned) if one is offer), None)) is not None:
                del self.planned[at]
            billing = [one.offer for one in self._laptop.fleet_leases() if not one.released]
            if not fits([*billing, *self.planned, offer], self._limits):
                return None
            seconds = instalments.first(
                funds, fleet, lease_id, offer, order.boot_limit_s(offer) + order.setup_s
            )
            terms = {"fleet": asdict(fleet), "paid_until": self._laptop.now() + seconds}
            return self._laptop.write_down(lease_id, offer, fleet.usd, order, **terms) if seconds else None

    def settle(self, lease: Lease) -> None:
        with self._lock, suppress(OSError):  # it then holds more than it needs, which is safe
            instalments.settle(self._funds, lease)


class FleetManager:
    """Decides which machines a fleet needs. `order` returns what a new one gets, if any may be rented."""

    def __init__(
        self,
        sweep: Sweep,
        bucket: FleetBucket,
        machines: Machines,
        listener: Listener,
        order: Callable[[], rent.Order] | None,
        laptop: Laptop | None = None,
    ) -> None:
        self._bucket, self._machines, self._listener = bucket, machines, listener
        self._laptop, self._fleet = laptop or Laptop(sweep, bucket), bucket.fleet
        self._limits = sweep.settings.cloud or Cloud()
        self._funding = _FleetFunding(bucket, self._limits, self._laptop)
        self._order = order and cache(lambda: replace(order(), funding=self._funding))
        self._spares: Sequence[Offer] = []
        self._priced_at = self._reviewed_at = self._publish_at = -math.inf
        self._planned: list[Slot[Lease]] = []
        self._replacing: tuple[str, Offer] | None = None  # a lease that is stopping, and its successor
        self._failures = 0
        self._published: object = None
        self._has_warned = False
        self._view: FleetView | None = None

    def rent(self, fleet: Fleet, spares: Sequence[Offer]) -> None:
        self._spares, self._priced_at = spares, self._laptop.monotonic()
        self._funding.planned = list(fleet.leases)
        self._planned = [self._rent(offer) for offer in fleet.leases]

    def _rent(self, offer: Offer) -> Slot[Lease]:
        assert self._order
        # A catalog's type may have sold out meanwhile, and a live offer is gone.
        others = [one for one in self._spares if (offer.spot or not one.spot) and one.place != offer.place]
        # The plan's time holds only with a like machine, so those come first.
        others.sort(key=lambda one: (one.card != offer.card, one.shape != offer.shape))
        return self._machines.rent([offer, *others], self._order())

    def step(self, ended: Sequence[Slot[Lease]]) -> None:
        """Settle the slots that have just ended, tell the machines what is new, and now and then review the fleet."""
        self.settle(ended)
        for slot in ended:
            has_failed = slot.error is not None and not slot.provider.is_cancelled
            self._failures += has_failed and slot not in self._planned
        self._publish()
        if ended or self._laptop.monotonic() > self._reviewed_at + REVIEW_S:
            self._review()
            self._reviewed_at = self._laptop.monotonic()

    def settle(self, slots: Sequence[Slot[Lease]]) -> None:
        """Give the fleet back the money that these slots' released leases have not spent."""
        for lease in (lease for slot in slots for lease in slot.leases() if lease.released):
            self._funding.settle(lease)

    def _publish(self) -> None:
        """Let the machines know of leases that have been ordered or released."""
        state = [(one.id, one.rented, one.released) for one in self._laptop.fleet_leases()]
        if state == self._published or self._laptop.monotonic() < self._publish_at:
            return
        try:
            self._bucket.publish()
            self._published = state
        except Exception as error:  # each kind of bucket has its own
            self._publish_at = self._laptop.monotonic() + _PATIENCE_S
            if not self._has_warned:
                self._listener.warn(f"{self._bucket.url} cannot be reached from here: {error_text(error)}")
            self._has_warned = True

    def _review(self) -> None:
        results = self._laptop.results()
        halted = any(
            one.start == self._fleet.start and one.outcome in (Outcome.HALTED, Outcome.ERROR)
            for one in results.history.sessions.values()
        )
        if results.remaining().is_over:
            self._machines.give_back(ReleaseReason.NOT_NEEDED)
        elif halted or self._laptop.is_stopped(results):
            self._machines.give_back(ReleaseReason.STOPPED)
        elif self._order and not self._machines.is_renting and self._failures < _MOST_FAILURES:
            try:
                self._view = FleetView(results, self._fleet, self._laptop.now(), since=self._view)
                self._reinforce(self._view)
            except lock.AlreadyRunning:
                pass  # another command is at it
            except SweeperError as error:
                self._failures = _MOST_FAILURES
                self._listener.warn(f"No machine can be added to the fleet. {error}")

    def _reinforce(self, view: FleetView) -> None:
        if self._replacing:
            if view.leases[self._replacing[0]].released:
                offer, self._replacing = self._replacing[1], None
                self._rent(offer)
            return
        if (
            not view.peers
            or not view.times.are_known
            or any(one.machine.halting for one in view.leases.values() if not one.released)
        ):
            return
        if self._laptop.monotonic() > self._priced_at + _PRICES_S:
            self._priced_at = self._laptop.monotonic()
            self._spares = self._laptop.spares()
        # Where a machine has been taken away or was slow, the next one would be too.
        tried = [one.offer for one in view.leases.values() if one.vanished or one.offer.host or not one.ready]
        used = {one.place for one in tried}
        fresh = [one for one in self._spares if one.place not in used]
        offers = {name: lease.offer for name, lease in view.leases.items()}
        shapes = {one.shape for one in offers.values()}
        for spot in (False, True):
            alike = [one for one in fresh if one.spot == spot]
            # Those that are cheapest for the work may be too slow for the longest run.
            of_shape = {one.shape: one for one in reversed(alike) if one.shape in shapes}
            alike = list(dict.fromkeys([*alike[:_CANDIDATES], *of_shape.values()]))
            offers |= {f"spare {spot} {at}": one for at, one in enumerate(alike)}
        billing = [name for name, lease in view.leases.items() if not lease.released]

        def fit(peers: Sequence[Peer]) -> bool:
            names = {peer.id for peer in peers}
            retired = {peer.id for peer in view.peers} - names
            return fits([offers[name] for name in {*names, *billing} - retired], self._limits)

        within_s = (self._limits.finish_within or math.inf) - (self._laptop.now() - self._fleet.began)
        candidates = [
            view.candidate(name, offer) for name, offer in offers.items() if name not in view.leases
        ]
        if not (
            change := best_change(Outlook(view.peers, view.waiting), candidates, fit, view.left_usd, within_s)
        ):
            return
        if self._order and not rent.affordable(offers[change.add.id], view.left_usd, self._order().partial):
            return
        reason = "to meet finish_within" if change.is_for_deadline else "since that makes the rest cheaper"
        if not change.retire:
            self._rent(offers[change.add.id])
            self._listener.say(f"Adding a machine to the fleet, {reason}.")
            return
        with suppress(Unreachable):  # it goes first, since the limits may have no room for one more
            self._machines.provider.remote(old := view.leases[change.retire.id]).ask_to_stop()
            self._replacing = old.id, offers[change.add.id]
            self._listener.say(f"Replacing {old.title}, which is slow, {reason}.")
