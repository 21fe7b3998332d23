"""Follows machines from the laptop, each in a thread that prints nothing, so a stuck terminal holds up no release."""

import queue
import threading
from collections.abc import Callable
from typing import Any

from sweeper.backends.remote import follow
from sweeper.backends.remote.connection import Remote
from sweeper.backends.remote.provider import Provider
from sweeper.backends.remote.readiness import Say
from sweeper.errors import Unfinished
from sweeper.store import leases
from sweeper.store.leases import Lease

Rent = Callable[["Slot"], Lease]
Follow = Callable[[Lease, Provider, Say], Lease]


class CancellableProvider:
    """Is a provider that launches nothing once it is cancelled.

    A lease is noted before `is_cancelled` is read, so each one is either refused here or found by whoever cancels.
    """

    def __init__(self, provider: Provider) -> None:
        self._provider = provider
        self.tried: list[Lease] = []
        self.is_cancelled = False

    def launch(self, lease: Lease, task: dict[str, Any]) -> None:
        self.tried.append(lease)
        if self.is_cancelled:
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
    """Is one machine's place. It is given a lease, or a call that rents one, and follows that to its release."""

    def __init__(self, provider: Provider, source: Lease | Rent, follows: Follow | None = None) -> None:
        super().__init__(daemon=True)  # to detach is just to leave it behind
        self.provider, self._source, self._follow = CancellableProvider(provider), source, follows
        self.lease = source if isinstance(source, Lease) else None  # once it is set up
        self.error: Exception | None = None
        self._messages: queue.SimpleQueue[str] = queue.SimpleQueue()

    def run(self) -> None:
        try:
            self.lease = self._source if isinstance(self._source, Lease) else self._source(self)
            self.lease = (self._follow or follow.follow)(self.lease, self.provider, self.say)
        except Exception as error:
            self.error = error

    def say(self, text: str) -> None:
        self._messages.put(text)

    def take_messages(self) -> list[str]:
        return [self._messages.get() for _ in range(self._messages.qsize())]

    @property
    def is_over(self) -> bool:
        return self.ident is not None and not self.is_alive()

    @property
    def is_renting(self) -> bool:
        return not self.is_over and self.lease is None

    def leases(self) -> list[Lease]:
        """Return every lease that it has tried or followed, as they now stand."""
        ours = {one.id: one.folder for one in [*self.provider.tried, *filter(None, [self.lease])]}
        return [leases.get(*one) for one in ours.items()]
