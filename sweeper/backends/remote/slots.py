"""Rents and follows several machines side by side, for a fleet and for a bench.

Each has a thread, which prints nothing, so that a stuck terminal cannot hold up a release.
"""

import queue
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from sweeper.backends.cloud.rent import Say
from sweeper.backends.remote import follow
from sweeper.backends.remote.connection import Remote
from sweeper.backends.remote.provider import Provider
from sweeper.errors import SweeperError, Unfinished
from sweeper.store import leases
from sweeper.store.leases import Lease

_T = TypeVar("_T")
Rent = Callable[[Provider, Say], Lease]


class _Gate:
    """Is a provider that launches nothing once it is closed.

    A lease is noted before `is_closed` is read, so each one is either refused here or found by whoever closes it.
    """

    def __init__(self, provider: Provider) -> None:
        self._provider = provider
        self.tried: list[Lease] = []
        self.is_closed = False

    def launch(self, lease: Lease, task: dict[str, Any]) -> None:
        self.tried.append(lease)
        if self.is_closed:
            raise Unfinished("interrupted")
        self._provider.launch(lease, task)

    def is_alive(self, lease: Lease) -> bool:
        return self._provider.is_alive(lease)

    def is_deleted(self, lease: Lease) -> bool:
        return self._provider.is_deleted(lease)

    def terminate(self, lease: Lease) -> bool:
        return self._provider.terminate(lease)

    def remote(self, lease: Lease) -> Remote:
        return self._provider.remote(lease)


class Slot(threading.Thread):
    """Is one machine's place. `rent` fills it, with other offers if need be, and its lease is then followed."""

    def __init__(self, rent: Rent, provider: Provider, cloud: str, patience_s: float) -> None:
        super().__init__(daemon=True)  # to detach is just to leave it behind
        self.cloud, self._rent, self.gate, self._patience_s = cloud, rent, _Gate(provider), patience_s
        self.lease: Lease | None = None  # once it is set up
        self.error: Exception | None = None
        self.alarm = ""
        self._messages: queue.SimpleQueue[str] = queue.SimpleQueue()

    def run(self) -> None:
        try:
            self.lease = self._rent(self.gate, self.say)
            self.lease = follow.follow(self.lease, self.gate, self.say, self._patience_s)
        except Exception as error:
            self.error = error

    def say(self, text: str) -> None:
        self._messages.put(text)

    def take_messages(self) -> list[str]:
        return [self._messages.get() for _ in range(self._messages.qsize())]

    @property
    def is_over(self) -> bool:
        return not self.is_alive() and (self.ident is not None or self.gate.is_closed)

    @property
    def is_renting(self) -> bool:
        return not self.is_over and self.lease is None

    def has_asked(self) -> bool:
        return not self.is_renting or any(leases.get(one.id, one.folder).rented for one in self.gate.tried)

    def open_leases(self) -> list[Lease]:
        found = (leases.get(one.id, one.folder) for one in [*self.gate.tried, *filter(None, [self.lease])])
        return list({one.id: one for one in found if not (one.released and one.collected)}.values())


class Driver:
    def __init__(self, provider: Provider, patience_s: float = float("inf")) -> None:
        """`patience_s` is how long a machine that cannot be reached is followed."""
        self._provider, self._patience_s = provider, patience_s
        self.slots: list[Slot] = []

    def add(self, rent: Rent, cloud: str) -> Slot:
        self.slots.append(Slot(rent, self._provider, cloud, self._patience_s))
        return self.slots[-1]

    def step(self) -> bool:
        """Start the slots whose turn has come, and return whether any is still at work.

        The first launch starts SkyPilot's server, and the first on a cloud registers an SSH key. The others wait until
        that one has asked for its machine.
        """
        for slot in self.slots:
            first_here = next(one for one in self.slots if one.cloud == slot.cloud)
            ahead = {self.slots[0], first_here} - {slot}
            if slot.ident is None and not slot.gate.is_closed and all(one.has_asked() for one in ahead):
                slot.start()
        return not all(slot.is_over for slot in self.slots)

    def close(self, slots: Iterable[Slot], end: Callable[[Lease], object]) -> None:
        """Have these slots launch nothing more, and `end` their leases side by side. A failure sets `alarm`."""

        def close_one(slot: Slot) -> None:
            for lease in slot.open_leases():
                try:
                    end(lease)
                except (SweeperError, OSError) as error:
                    slot.alarm = str(error)

        chosen = list(slots)
        for slot in chosen:
            slot.gate.is_closed = True
        side_by_side(close_one, chosen)


def side_by_side(call: Callable[[Any], _T], items: list[Any]) -> list[_T]:
    """Make a call for each item at once, so that one machine's trouble holds up no other."""
    if len(items) < 2:
        return [call(item) for item in items]
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(call, items))
