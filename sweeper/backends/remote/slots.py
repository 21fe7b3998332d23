"""Follows machines from the laptop, each in a thread that prints nothing, so a stuck terminal holds up no release."""

import queue
import threading
from collections.abc import Callable
from typing import Any, Generic

from sweeper.backends.remote import follow
from sweeper.backends.remote.connection import Remote
from sweeper.backends.remote.provider import J, Provider
from sweeper.backends.remote.readiness import Say
from sweeper.errors import Unfinished
from sweeper.store import leases

Follow = Callable[[J, Provider[J], Say], J]


class CancellableProvider(Generic[J]):
    """Is a provider that launches nothing once it is cancelled.

    A lease is noted before `is_cancelled` is read, so each one is either refused here or found by whoever cancels.
    """

    def __init__(self, provider: Provider[J]) -> None:
        self._provider = provider
        self.tried: list[J] = []
        self.is_cancelled = self.has_launched = False

    def launch(self, lease: J, task: dict[str, Any]) -> None:
        self.tried.append(lease)
        if self.is_cancelled:
            raise Unfinished("interrupted")
        self._provider.launch(lease, task)
        self.has_launched = True

    def is_alive(self, lease: J) -> bool:
        return self._provider.is_alive(lease)

    def is_deleted(self, lease: J) -> bool:
        return self._provider.is_deleted(lease)

    def terminate(self, lease: J) -> bool:
        return self._provider.terminate(lease)

    def remote(self, lease: J) -> Remote:
        return self._provider.remote(lease)


class Slot(threading.Thread, Generic[J]):
    """Is one machine's place. It is given a lease, or a call that rents one, and follows that to its release."""

    def __init__(
        self, provider: Provider[J], source: "J | Callable[[Slot[J]], J]", follows: Follow[J] | None = None
    ) -> None:
        super().__init__(daemon=True)  # to detach is just to leave it behind
        self.provider, self._source, self._follow = CancellableProvider(provider), source, follows
        self.lease: J | None = None if callable(source) else source  # once it is set up
        self.error: Exception | None = None
        self._messages: queue.SimpleQueue[str] = queue.SimpleQueue()

    def run(self) -> None:
        try:
            self.lease = self._source(self) if callable(self._source) else self._source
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

    def leases(self) -> list[J]:
        """Return every lease that it has tried or followed, as they now stand."""
        ours = {one.id: one for one in [*self.provider.tried, *filter(None, [self.lease])]}
        return list(map(leases.reread, ours.values()))
