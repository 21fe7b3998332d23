"""Rents a sweep's machines and attends to them, renting again if spot machines are lost."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial

from sweeper.backends.base import Job, Launch, Listener, Phase, Proposal
from sweeper.backends.cloud import checks, fleet, lease_guard, quote, rent
from sweeper.backends.cloud.fleet import FleetManager
from sweeper.backends.cloud.machines import Machines
from sweeper.backends.cloud.pricing import spot_warning
from sweeper.backends.cloud.rental import Rental
from sweeper.backends.cloud.trial import Trials
from sweeper.backends.remote import follow
from sweeper.backends.remote.backend import RemoteBackend, are_over
from sweeper.backends.remote.readiness import give_up
from sweeper.formatting import count, dollars
from sweeper.model import Outcome
from sweeper.offer import Fleet
from sweeper.store import grids, leases, sources
from sweeper.store.journal import History
from sweeper.store.remote.job import LAPTOP, ReleaseReason
from sweeper.store.remote.lease import Lease
from sweeper.store.results import Results
from sweeper.store.sharing import starts
from sweeper.sync.fleet import FleetBucket
from sweeper.worker import workers

TICK_S = 0.25
OWNED_PATIENCE_S = 300.0  # for a machine that cannot be reached, where none may outlast the command


class Renting:
    """Holds what one command has rented or taken up."""

    def __init__(self, backend: RemoteBackend[Lease], listener: Listener) -> None:
        self._backend, self._folder, self._listener = backend, backend.folder, listener
        self._machines = self._no_machines()
        self._fleet: FleetManager | None = None
        self._trials: Trials | None = None
        self._checked = cache(lambda: checks.check(self._launch.sweep))  # a replacement gets the same upload
        self._guard = ExitStack()
        self.may_rent = self._is_announced = False
        self._step_at, self._job = 0.0, Job(Phase.STARTING)

    def _no_machines(self) -> Machines:
        return Machines(
            self._folder, self._backend.provider(), self._listener, self._backend.announce_release
        )

    def propose(self, launch: Launch, lost: Lease | None = None) -> Proposal:
        self._launch = launch
        quote.budget_usd(launch.sweep)
        upload, task = self._checked()
        trials = self._trials = self._trials or Trials(launch.sweep, self._folder)
        ask = partial(
            quote.quote, launch.sweep, self._folder, launch.retry_failed, launch.partial, trials.usd
        )
        quoted = ask(fleets=True)
        if isinstance(quoted.offers[0], Fleet) and (why := checks.why_no_fleet(upload)):
            self._listener.warn(why)
            quoted = ask()
        if not (is_fleet := isinstance(quoted.offers[0], Fleet)):
            singles = [one for one in quoted.offers if not isinstance(one, Fleet)]
            # Where a machine has just been taken away, the next one would be too.
            singles.sort(key=lambda one: bool(lost and one.place == lost.offer.place))
            quoted = replace(quoted, offers=singles)
        rental = Rental(
            upload, task, self._folder, quoted.offers, quoted.budget_usd, launch.partial, quoted.spares
        )
        without = " without an estimate" * (quoted.offers[0].est_usd is None)
        return Proposal(
            partial(self.start, rental, trials),
            [*upload.warnings, *quoted.notes],
            [
                *trials.terms(quoted.offers[:1], [*quoted.offers, *quoted.spares]),
                *quote.terms(upload, quoted),
            ],
            f"Rent {'them' if is_fleet else 'it'}{without}, and spend at most {dollars(quoted.left_usd)}?",
        )

    def start(self, rental: Rental, trials: Trials, launch: Launch) -> None:
        """Save the sweep, and begin to rent."""
        self._launch, self._machines.trials, code = launch, trials, launch.code
        self.may_rent, self._is_announced = not launch.owned, launch.owned
        if launch.owned:
            self._guard.enter_context(lease_guard.guarding([self._folder]))
            self._machines.follows = partial(follow.follow, patience_s=OWNED_PATIENCE_S)
        self._machines.lock()
        rental.save()
        for lease in leases.of_trials(self._folder):
            if not lease.released:  # an earlier command's, which the cap has no room for
                give_up(lease, self._backend.provider(), ReleaseReason.ABANDONED)
        if isinstance(offer := rental.offers[0], Fleet):
            self._listener.say(
                "Keep this computer on until the machines are set up. Ctrl-C gives back those that are not."
            )
            terms = fleet.new_terms(self._folder, offer, rental.budget_usd, code)
            bucket = FleetBucket(rental.upload.results, self._folder, terms)
            self._manage(bucket, lambda: rental.order(self._machines.new_archive(), code)).rent(
                offer, rental.spares
            )
            return
        if not launch.owned:
            self._listener.say(
                "Keep this computer on until the machine is set up. Until then, Ctrl-C gives it back."
            )
        rental.try_wandb()
        self._machines.rent(rental.offers, rental.order(self._machines.new_archive(), code))

    def attach(self, launch: Launch, may_start: bool) -> None:
        self._launch, self._is_announced, sweep = launch, True, launch.sweep
        self._trials = self._machines.trials = Trials(sweep, self._folder)
        unsettled, saved = self._backend.unsettled(), grids.load(self._folder)
        is_agreed = (saved.runs, saved.settings.cloud) == (sweep.runs, sweep.settings.cloud)
        self.may_rent = may_start and is_agreed and not are_over(unsettled)
        if self.may_rent:
            _ = launch.code  # as it is now, for a replacement
        for lease in unsettled:
            self._machines.adopt(lease)
        if not (unsettled and (terms := unsettled[-1].fleet)):
            return
        code = (start := starts.read(self._folder, terms.start)) and start.code

        def order() -> rent.Order:
            sources.copy_in(self._folder, sweep)
            rental = Rental(*self._checked(), self._folder, [], quote.budget_usd(sweep), launch.partial)
            return rental.order(self._machines.new_archive(), code or launch.code)

        self._manage(FleetBucket.of(unsettled[-1]), order if self.may_rent and start else None)

    def _manage(self, bucket: FleetBucket, order: Callable[[], rent.Order] | None) -> FleetManager:
        self._fleet = FleetManager(self._launch.sweep, bucket, self._machines, self._listener, order)
        return self._fleet

    def poll(self, results: Results) -> Job | None:
        if time.monotonic() < self._step_at:
            return self._job
        ended = self._machines.step()
        if self._fleet:
            self._fleet.step(ended)
        if not (is_renting := self._machines.is_renting):
            self._announce()
        if self._machines.is_over and self._fleet:  # another command may have added to it
            for lease in self._backend.unsettled():
                if not lease.released:
                    self._machines.adopt(lease)
        if self._machines.is_over:
            return self._job if self._rent_again() else None
        is_working = not is_renting and results.running and results.live.get("attempts")
        self._job = Job(Phase.WORKING if is_working else Phase.STARTING)
        self._step_at = time.monotonic() + TICK_S
        return self._job

    def _announce(self) -> None:
        """Say whether the laptop may sleep, once every launch has ended one way or another."""
        if self._is_announced:
            return
        self._is_announced, slots = True, self._machines.slots
        rented = [slot.lease for slot in slots if slot.lease]
        unproven = [lease for lease in rented if not (lease.ready or lease.machine.heard)]
        for lease in unproven:
            self._listener.alarm(
                f"{lease.id} cannot be reached, and has not shown that it can release itself. Keep this computer on. "
                f"To release it: sweeper down {self._folder.name} --discard"
            )
        if unproven or not any(lease.ready for lease in rented):
            return
        where, then = "the machine", "It saves its results and releases itself."
        if self._fleet:
            where = f"{len(rented)} of " * (len(rented) < len(slots)) + count(len(slots), "machine")
            then = "Each saves its results and releases itself."
        elif rented[0].results == LAPTOP:
            then = "When it is done it waits, billing, until you pull."
        if len(rented) < len(slots):
            then += " With fewer machines than planned, it takes longer."
        if spot := [lease.offer for lease in rented if lease.offer.spot]:
            then += f" {spot_warning(spot)}"
        self._listener.reassure(f"The sweep is on {where}, and this computer may sleep. {then}")

    def last_lease(self) -> Lease | None:
        """Return the lease that stands for all: an open one, or else a lost one, or else the last to work."""
        ours = [lease for slot in self._machines.slots for lease in slot.leases()]
        if ours and (terms := ours[-1].fleet):
            ours = leases.of_fleet(self._folder, terms)
        return max(
            ours,
            key=lambda one: (
                not one.released,
                bool(one.machine.heard),
                one.vanished,
                one.machine.heard or one.ordered,
            ),
            default=None,
        )

    def _rent_again(self) -> bool:
        """Wind up the machines that are all over, and return whether others are taking their place."""
        if self._launch.owned or not (last := self.last_lease()) or not last.released:
            return False
        if last.fleet:
            for lease in self._backend.unsettled():
                follow.collect(lease)
        if last.machine.heard:
            self._backend.write_report()
        cloud = self._launch.sweep.settings.cloud
        if not (self.may_rent and cloud and cloud.spot and self.was_only_lost(last)):
            return False
        if self._launch.remaining().is_over:
            return False
        self._machines.close(everything=False)
        self._machines, self._fleet, self._job = self._no_machines(), None, Job(Phase.STARTING)
        self.propose(self._launch, last).start(self._launch)
        return True

    def was_only_lost(self, last: Lease) -> bool:
        """Say whether the work has ended for no other reason than that machines were taken away."""
        if last.fleet:
            own = (one for one in History(self._folder).sessions.values() if one.start == last.fleet.start)
            has_halted = any(one.outcome not in (None, Outcome.FINISHED) for one in own)
            if has_halted or workers.is_stopped(self._folder, last.fleet.start):
                return False
        return last.vanished and bool(last.machine.heard)

    def close(self) -> None:
        """Give back what is not set up yet, or everything if it is owned."""
        with self._guard:
            self._machines.close(everything=self._launch.owned)
        if self._fleet:
            self._fleet.settle(self._machines.slots)
