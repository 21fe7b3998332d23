"""Rents and follows one command's machines side by side. A lone lease is a fleet of one."""

import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from sweeper.backends.base import Listener
from sweeper.backends.cloud import rent
from sweeper.backends.cloud.awake import keeping_awake
from sweeper.backends.cloud.providers import skypilot
from sweeper.backends.cloud.trial import Trials
from sweeper.backends.remote import follow
from sweeper.backends.remote.provider import Provider
from sweeper.backends.remote.release import StillBilling
from sweeper.backends.remote.slots import Follow, Slot
from sweeper.errors import SweeperError, Unfinished
from sweeper.offer import Offer
from sweeper.store import lock
from sweeper.store.folder import Folder
from sweeper.store.remote.job import ReleaseReason
from sweeper.store.remote.lease import Lease
from sweeper.waiting import side_by_side, wait_until

_PATIENCE_S = 20.0  # for a launch to notice that its lease is released
_launches: list[tuple[Slot[Lease], str]] = []  # of this process, each with its cloud


class Machines:
    """`released` is told of each machine that was set up, once it is gone."""

    def __init__(
        self, folder: Folder, provider: Provider[Lease], listener: Listener, released: Callable[[Lease], None]
    ) -> None:
        self._folder, self.provider, self._listener, self._released = folder, provider, listener, released
        self.slots: list[Slot[Lease]] = []
        self.follows: Follow[Lease] | None = None  # in place of following a lease to its release
        self.trials: Trials | None = None  # needed to rent
        self._ended: set[Slot[Lease]] = set()
        self._said: set[str] = set()
        self._lock: ExitStack | None = None
        self._scratch = ExitStack()

    @property
    def is_renting(self) -> bool:
        return any(slot.is_renting for slot in self.slots)

    @property
    def is_over(self) -> bool:
        return len(self._ended) == len(self.slots)

    def lock(self) -> None:
        """Hold the folder's lock until nothing is being rented. By it, other commands know of a launch."""
        if not self._lock:
            stack = ExitStack()
            stack.enter_context(lock.held(self._folder))
            stack.enter_context(keeping_awake())
            self._lock = stack

    def new_archive(self) -> Path:
        """Return a path for the upload, which lasts until `close`."""
        return Path(self._scratch.enter_context(tempfile.TemporaryDirectory(prefix="sweeper-")), "sweep.tar")

    def rent(self, offers: Sequence[Offer], order: rent.Order) -> Slot[Lease]:
        """Begin to rent the first of these offers that works, once there is room among this process's launches."""
        self.lock()
        cloud, trials = offers[0].cloud, self.trials
        assert trials
        earlier = [slot for slot, _ in _launches]
        first = [slot for slot, on in _launches if on == cloud][:1]  # it may register an SSH key

        def has_room() -> bool:
            launching = sum(one.is_renting and not one.provider.has_launched for one in earlier)
            return launching < skypilot.most_launches(cloud) and all(map(_has_asked, first))

        def in_turn(slot: Slot[Lease]) -> Lease:
            wait_until(lambda: slot.provider.is_cancelled or has_room())
            if slot.provider.is_cancelled:
                raise Unfinished("interrupted")
            return rent.rent(
                offers,
                order,
                slot.provider,
                slot.say,
                lambda offer: trials.why_not(offer, order, self.provider, slot),
            )

        _launches.append((slot := Slot(self.provider, in_turn, self.follows), cloud))
        return self._add(slot)

    def adopt(self, lease: Lease) -> None:
        """Follow a lease that another command rented, unless a slot has had it."""
        if all(one.id != lease.id for slot in self.slots for one in slot.leases()):
            self._add(Slot(self.provider, lease))

    def _add(self, slot: Slot[Lease]) -> Slot[Lease]:
        self.slots.append(slot)
        slot.start()
        return slot

    def step(self) -> list[Slot[Lease]]:
        """Pass on what the slots have to say, and return those that have just ended. Raise if the sweep must."""
        ended = self._report()
        if self._lock and not self.is_renting:
            self._lock.close()
            self._lock = None
        for slot in ended:
            if slot.error and (isinstance(slot.error, StillBilling) or not slot.provider.is_cancelled):
                self._fail(slot, slot.error)
        return ended

    def _report(self) -> list[Slot[Lease]]:
        ended = [slot for slot in self.slots if slot.is_over and slot not in self._ended]
        for slot in self.slots:
            for text in slot.take_messages():
                # The stages of the set-up are the same on all machines, so each is told once.
                if text not in self._said or text.startswith(("Renting", "Gave up")) or not self.slots[1:]:
                    self._listener.say(text)
                self._said.add(text)
        for slot in ended:
            self._ended.add(slot)
            for lease in slot.leases():
                if lease.released and slot.lease and lease.id == slot.lease.id:
                    self._released(lease)
        return ended

    def _fail(self, slot: Slot[Lease], error: Exception) -> None:
        """Raise a slot's error, unless other machines can go on."""
        others = [other for other in self.slots if other is not slot]
        is_capacity = isinstance(error, Unfinished)  # a fault of the project's would fail the others too
        if not isinstance(error, SweeperError) or not any(
            other.lease or (is_capacity and other.is_renting) for other in others
        ):
            raise error
        may_bill = isinstance(error, StillBilling) or (slot.lease and is_capacity)
        (self._listener.alarm if may_bill else self._listener.warn)(str(error))

    def give_back(self, reason: ReleaseReason) -> None:
        """Release the machines that are not set up yet, and launch nothing in their place."""
        self._release([slot for slot in self.slots if slot.is_renting], reason, everything=False)

    def _release(self, chosen: list[Slot[Lease]], reason: ReleaseReason, everything: bool) -> None:
        for slot in chosen:
            slot.provider.is_cancelled = True
        unsettled = [one for slot in chosen for one in slot.leases() if not (one.released and one.collected)]
        unwanted = [lease for lease in unsettled if everything or not lease.ready]

        def release(lease: Lease) -> str:
            try:
                follow.close(lease, self.provider, reason)
            except (SweeperError, OSError) as error:
                return str(error)
            return ""

        with suppress(OSError, SystemExit):  # as Rich raises when a pipe is broken
            for lease in unwanted:
                self._listener.say(f"Releasing {lease.title}.")
        for trouble in filter(None, side_by_side(release, unwanted)):
            self._listener.alarm(trouble)
        wait_until(
            lambda: all(slot.is_over or (slot.lease and not everything) for slot in chosen), _PATIENCE_S
        )

    def close(self, everything: bool) -> None:
        """Leave no launch under way."""
        try:
            chosen = [slot for slot in self.slots if everything or not slot.lease]
            self._release(
                chosen, ReleaseReason.DISCARDED if everything else ReleaseReason.INTERRUPTED, everything
            )
            if self.trials:
                self.trials.wait()
        finally:
            if self._lock:
                self._lock.close()
            self._scratch.close()


def _has_asked(slot: Slot[Lease]) -> bool:
    return not slot.is_renting or any(lease.rented for lease in slot.leases())
