"""Defines what renting, following and releasing need from a provider, and how it can fail."""

from collections.abc import Callable
from typing import Any, Protocol

from sweeper.backends.remote.connection import Remote
from sweeper.offer import Offer
from sweeper.store.leases import Lease


class NotLaunched(Exception):
    """A launch failed, and there may be a machine all the same. The message completes "Gave up on OFFER: …"."""


class BadHost(NotLaunched):
    """The machine itself is at fault, and is worth avoiding."""


class Unsuitable(BadHost):
    """No offer for which `alike` is true would fare better."""

    def __init__(self, message: str, alike: Callable[[Offer], bool]) -> None:
        super().__init__(message)
        self.alike = alike


class CloudUnusable(NotLaunched):
    """No offer of this cloud would fare better."""


class NoAnswer(Exception):
    """The provider could not be asked, or has not confirmed."""


class Provider(Protocol):
    def launch(self, lease: Lease, task: dict[str, Any]) -> None:
        """Return once the task is submitted. Writes `rented` first, and rents nothing for a cancelled lease."""

    def is_alive(self, lease: Lease) -> bool:
        """Return whether the head machine is still there and has not stopped."""

    def is_deleted(self, lease: Lease) -> bool:
        """Return whether the head machine is gone with its disk, which a stopped machine still bills for."""

    def terminate(self, lease: Lease) -> bool:
        """End a cancelled lease's machines, and see them gone. Return whether its head was still there."""

    def remote(self, lease: Lease) -> Remote:
        """Return the SSH connection to a launched lease's machines."""
