"""Rents a fleet and attends to it from the laptop, which replaces lost or slow machines for as long as it is there.

The machines need none of this once they are set up.
"""

import math
import os
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Protocol

from sweeper.app import rented
from sweeper.backends.cloud import instalments, rent
from sweeper.backends.cloud.pricing import rank
from sweeper.backends.cloud.rental import Rental
from sweeper.backends.remote import follow
from sweeper.backends.remote.connection import Unreachable
from sweeper.backends.remote.release import StillBilling
from sweeper.backends.remote.slots import Driver, Slot
from sweeper.errors import SweeperError, Unfinished
from sweeper.model import Outcome, Sweep
from sweeper.offer import Fleet, Offer
from sweeper.offers.fleets import fits
from sweeper.schedule.fleet import Outlook, Peer, best_change
from sweeper.settings.cloud import Cloud
from sweeper.store import leases, lock, sources
from sweeper.store.folder import Folder
from sweeper.store.leases import Ending, FleetTerms, Lease
from sweeper.store.placeholders import error_text
from sweeper.store.results import Results
from sweeper.store.sharing import starts
from sweeper.store.sharing.starts import Start
from sweeper.sync.fleet import Meeting
from sweeper.worker import workers
from sweeper.worker.fleet_view import FleetView

TICK_S = 0.25
REVIEW_S = 30.0
_PRICES_S = 900.0  # how long a list of offers is used for
_CANDIDATES = 8  # of each kind, on demand and spot
_MOST_FAILURES = 3  # of replacements, after which none is tried
_PATIENCE_S = 20.0


class View(rented.Listener, Protocol):
    def fleet_set_up(self, ready: Sequence[Lease], planned: int) -> None:
        """Say whether the laptop may sleep now."""

    def watch_fleet(self, folder: Folder, is_set_up: Callable[[], bool], going: Callable[[], bool]) -> None:
        """Show the sweep while it is `going`, or until the user detaches, which must wait until it `is_set_up`."""


class _Purse:
    """Writes a fleet's leases down, one at a time, within its money and the config's limits."""

    def __init__(self, meeting: Meeting, limits: Cloud) -> None:
        self._meeting, self._limits = meeting, limits
        self._funds, self._lock = meeting.funds(_PATIENCE_S), threading.Lock()
        self.planned: list[Offer] = []  # those whose own slots have yet to try them

    def write_down(self, offer: Offer, order: rent.Order) -> Lease | None:
        fleet, lease_id = self._meeting.fleet, rent.new_id()
        with self._lock:
            if (at := next((at for at, one in enumerate(self.planned) if one is offer), None)) is not None:
                del self.planned[at]
            billing = [one.offer for one in leases.of_fleet(order.folder, fleet) if not one.released]
            if not fits([*billing, *self.planned, offer], self._limits):
                return None
            try:
                seconds = instalments.first(self._funds, fleet, lease_id, offer, order.boot_s + order.setup_s)
            except OSError as error:
                raise Unfinished(
                    f"{self._meeting.url} cannot be reached, so no more is rented: {error.strerror}"
                ) from None
            terms = {"fleet": asdict(fleet), "paid_until": time.time() + seconds}
            return rent.write_down(lease_id, offer, fleet.usd, order, **terms) if seconds else None

    def settle(self, lease: Lease) -> None:
        with self._lock, suppress(OSError):  # it then holds more than it needs, which is safe
            instalments.settle(self._funds, lease)


class Keeper:
    """Drives a fleet's slots from a thread. `rental` returns what a new machine gets, if any may be rented."""

    def __init__(
        self, sweep: Sweep, meeting: Meeting, view: View, rental: Callable[[], Rental] | None
    ) -> None:
        self._sweep, self._meeting, self._view, self._rental = sweep, meeting, view, rental
        self._folder, self._fleet, self._limits = (
            meeting.folder,
            meeting.fleet,
            sweep.settings.cloud or Cloud(),
        )
        self._driver, self._purse = Driver(rented.provider), _Purse(meeting, self._limits)
        self.launching = ExitStack()  # holds the folder's lock, by which other commands know of a launch
        self._scratch = ExitStack()
        self._order: rent.Order | None = None
        self._spares: list[Offer] = []
        self._priced_at = self._reviewed_at = -math.inf
        self._planned: list[Slot] = []
        self._ended: set[Slot] = set()
        self._replacing: tuple[str, Offer] | None = (
            None  # a lease that is stopping, and the offer to take its place
        )
        self._told: set[str] = set()
        self._failures = 0
        self._published: object = None
        self._results: Results | None = None
        self._is_set_up, self._leave = threading.Event(), threading.Event()
        self._error: Exception | None = None

    def rent(self, fleet: Fleet, spares: list[Offer]) -> None:
        self._spares, self._priced_at = spares, time.monotonic()
        self._purse.planned = list(fleet.leases)
        self._planned = [self._add(offer) for offer in fleet.leases]

    def attach(self, rented_before: Sequence[Lease]) -> None:
        for lease in rented_before:
            self._driver.add(partial(lambda lease, *_: lease, lease), lease.offer.cloud).lease = lease

    def _add(self, offer: Offer) -> Slot:
        assert self._rental
        if self._order is None:
            scratch = self._scratch.enter_context(tempfile.TemporaryDirectory(prefix="sweeper-"))
            self._order = replace(
                self._rental().order(Path(scratch, "sweep.tar")), purse=self._purse, partial=True
            )
        others = [one for one in self._spares if offer.spot or not one.spot]
        # A catalog's type may have sold out meanwhile, and a live offer is gone.
        others = [
            one
            for one in others
            if (one.kind, one.region, one.zone) != (offer.kind, offer.region, offer.zone)
        ]
        return self._driver.add(partial(rent.rent, [offer, *others], self._order), offer.cloud)

    def attend(self) -> None:
        """Return once every lease is released, or the user detaches. No launch outlasts the call."""
        thread = threading.Thread(target=self._keep, daemon=True)
        try:
            thread.start()
            self._view.watch_fleet(self._folder, self._is_set_up.is_set, thread.is_alive)
        finally:
            self._leave.set()
            self._give_back(Ending.INTERRUPTED)
            thread.join(_PATIENCE_S)
            self._give_back(Ending.INTERRUPTED)  # any that it added meanwhile
            self._report()
            self.launching.close()
            self._scratch.close()
        if self._error:
            raise self._error

    def _keep(self) -> None:
        try:
            while not self._leave.is_set():
                self._driver.step()
                self._report()
                self._publish()
                if not self._is_renting():
                    self.launching.close()
                    self._announce()
                if time.monotonic() > self._reviewed_at + REVIEW_S:
                    self._review()
                    self._reviewed_at = time.monotonic()
                if len(self._ended) == len(self._driver.slots):
                    break
                time.sleep(TICK_S)
        except Exception as error:
            self._error = error

    def _announce(self) -> None:
        if not self._is_set_up.is_set():
            ready = [slot.lease for slot in self._planned if slot.lease]
            if ready:
                self._view.fleet_set_up(ready, len(self._planned))
            elif self._planned:
                raise self._planned[0].error or Unfinished("No machine could be had.")
            self._is_set_up.set()

    def _report(self) -> None:
        """Pass on what the slots have to say, and wind up those that are over."""
        for slot in list(self._driver.slots):
            is_over = slot.is_over
            for text in slot.take_messages():
                # The stages of the set-up are the same on all machines, so each is told once.
                if text not in self._told or text.startswith(("Renting", "Gave up")):
                    self._view.say(text)
                self._told.add(text)
            if is_over and slot not in self._ended:
                self._ended.add(slot)
                self._wind_up(slot)
            if slot.alarm:
                self._view.alarm(slot.alarm)
                slot.alarm = ""

    def _wind_up(self, slot: Slot) -> None:
        self._reviewed_at = -math.inf
        for one in [*slot.gate.tried, *filter(None, [slot.lease])]:
            if (lease := leases.get(one.id, self._folder)).released:
                self._purse.settle(lease)
        if slot.lease and (lease := leases.get(slot.lease.id, self._folder)).released:
            self._view.released(lease)
        if slot.error is None or (slot.gate.is_closed and not isinstance(slot.error, StillBilling)):
            return
        self._failures += slot not in self._planned
        if isinstance(slot.error, StillBilling) or (slot.lease and isinstance(slot.error, Unfinished)):
            self._view.alarm(str(slot.error))
        elif (isinstance(slot.error, SweeperError) and any(other.lease for other in self._driver.slots)) or (
            isinstance(slot.error, Unfinished) and self._is_renting()
        ):
            self._view.warn(str(slot.error))
        elif not self._leave.is_set():  # if the project is at fault, it would fail on the others too
            raise slot.error

    def _publish(self) -> None:
        """Let the machines know of leases that have been ordered or released."""
        state = [(one.id, one.rented, one.released) for one in leases.of_fleet(self._folder, self._fleet)]
        if state != self._published:
            self._published = state
            try:
                self._meeting.publish()
            except (
                Exception
            ) as error:  # each kind of bucket raises errors of its own. The next change tries again
                self._warn_once(f"{self._meeting.url} cannot be reached from here: {error_text(error)}")

    def _warn_once(self, text: str) -> None:
        if text not in self._told:
            self._told.add(text)
            self._view.warn(text)

    def _give_back(self, reason: Ending) -> None:
        """Release the machines that are not set up yet."""
        renting = [slot for slot in list(self._driver.slots) if slot.is_renting and not slot.gate.is_closed]

        def give_up(lease: Lease) -> None:
            if not lease.ready:
                follow.close(lease, rented.provider, reason)

        if launched := sum(bool(slot.open_leases()) for slot in renting):
            with suppress(OSError, SystemExit):  # as Rich raises when a pipe is broken
                self._view.say(f"Releasing the machines that are not set up yet ({launched}).")
        self._driver.close(renting, give_up)

    def _review(self) -> None:
        results = self._results = Results(self._folder, since=self._results)
        start, sessions = starts.read(self._folder, self._fleet.start), results.history.sessions.values()
        halted = any(
            one.start == self._fleet.start and one.outcome in (Outcome.HALTED, Outcome.ERROR)
            for one in sessions
        )
        if results.remaining().is_over:
            self._give_back(Ending.NOT_NEEDED)
        elif halted or not start or start.is_stopped(results.history.steering):
            self._give_back(Ending.STOPPED)
        elif self._rental and not self._is_renting() and self._failures < _MOST_FAILURES:
            try:
                self._reinforce(FleetView(results, self._fleet, time.time()))
            except lock.AlreadyRunning:
                pass  # another command is at it
            except SweeperError as error:
                self._failures = _MOST_FAILURES
                self._view.warn(f"No machine can be added to the fleet. {error}")

    def _is_renting(self) -> bool:
        return any(slot.is_renting for slot in self._driver.slots)

    def _reinforce(self, view: FleetView) -> None:
        if self._replacing:
            if view.leases[self._replacing[0]].released:
                offer, self._replacing = self._replacing[1], None
                self._launch(offer)
            return
        if (
            not view.peers
            or not view.times.are_known
            or any(one.halting for one in view.leases.values() if not one.released)
        ):
            return
        if time.monotonic() > self._priced_at + _PRICES_S:
            self._priced_at = time.monotonic()
            self._spares = rank(self._sweep, self._folder, to_rent=True, fleets=True).spares
        # Where a machine has been taken away or was slow, the next one would be too.
        tried = [one.offer for one in view.leases.values() if one.vanished or one.offer.host or not one.ready]
        used = {(one.kind, one.region, one.zone) for one in tried}
        fresh = [one for one in self._spares if (one.kind, one.region, one.zone) not in used]
        offers = {name: lease.offer for name, lease in view.leases.items()}
        for spot in (False, True):
            alike = [one for one in fresh if one.spot == spot][:_CANDIDATES]
            offers |= {f"spare {spot} {at}": one for at, one in enumerate(alike)}
        billing = [name for name, lease in view.leases.items() if not lease.released]

        def fit(peers: Sequence[Peer]) -> bool:
            names = {peer.id for peer in peers}
            retired = {peer.id for peer in view.peers} - names
            return fits([offers[name] for name in {*names, *billing} - retired], self._limits)

        within_s = (self._limits.finish_within or math.inf) - (time.time() - self._fleet.began)
        candidates = [
            view.candidate(name, offer) for name, offer in offers.items() if name not in view.leases
        ]
        if not (
            change := best_change(Outlook(view.peers, view.waiting), candidates, fit, view.left_usd, within_s)
        ):
            return
        reason = "to meet finish_within" if change.is_for_deadline else "since that makes the rest cheaper"
        if not change.retire:
            self._launch(offers[change.add.id])
            self._view.say(f"Adding a machine to the fleet, {reason}.")
            return
        with suppress(Unreachable):  # it goes first, since the limits may have no room for one more
            rented.provider.remote(old := view.leases[change.retire.id]).ask_to_stop()
            self._replacing = old.id, offers[change.add.id]
            self._view.say(f"Replacing {old.title}, which is slow, {reason}.")

    def _launch(self, offer: Offer) -> None:
        self.launching.enter_context(lock.held(self._folder))
        self._add(offer)


def start(rental: Rental, fleet: Fleet, spares: list[Offer], view: View) -> FleetTerms:
    """Save the sweep, rent the fleet and attend to it."""
    folder, sweep = rental.folder, rental.upload.sweep
    folder.create(sweep.root)
    with ExitStack() as stack:
        stack.enter_context(lock.held(folder))
        rental.save()
        results = Results(folder)
        retry = workers.failed_attempts(results) if rental.retry_failed else {}
        shared = Start(os.urandom(6).hex(), rental.code, sorted(results.history.steering.names), retry)
        starts.save(folder, shared)
        left_usd = rental.budget_usd - leases.spent_usd(folder, time.time())
        terms = FleetTerms(
            shared.name,
            left_usd,
            fleet.usd_per_hour,
            time.time(),
            fleet.est_hours,
            fleet.est_usd,
            fleet.basis,
        )
        keeper = Keeper(sweep, Meeting(rental.upload.results, folder, terms), view, lambda: rental)
        keeper.rent(fleet, spares)
        keeper.launching = stack.pop_all()
    keeper.attend()
    return terms


def attach(
    sweep: Sweep, unsettled: list[Lease], view: View, rental: Callable[[Start], Rental] | None
) -> None:
    """Attend to a fleet that an earlier command rented. Without `rental` no machine is added to it."""
    meeting = Meeting.of(unsettled[-1])
    shared = starts.read(meeting.folder, meeting.fleet.start)

    def for_new_machine() -> Rental:
        assert rental and shared
        sources.copy_in(meeting.folder, sweep)
        return rental(shared)

    keeper = Keeper(sweep, meeting, view, for_new_machine if rental and shared else None)
    keeper.attach(unsettled)
    keeper.attend()
