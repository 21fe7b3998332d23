"""What the life of a lease asks of a provider."""

from typing import Any, Protocol

from sweeper.lease.remote import Remote
from sweeper.store.leases import Lease


class NotLaunched(Exception):
    """There may be a machine all the same. The message completes "Gave up on OFFER: …"."""


class BadHost(NotLaunched):
    """The machine itself is at fault, and is worth avoiding."""


class CloudUnusable(NotLaunched):
    """No offer of this cloud would fare better."""


class NoAnswer(Exception):
    """The provider could not be asked, or has not confirmed."""


class Provider(Protocol):
    def launch(self, lease: Lease, task: dict[str, Any]) -> None:
        """Return once the task is submitted. Writes `rented` first, and rents nothing for a cancelled lease."""

    def is_alive(self, lease: Lease) -> bool:
        """Whether the head machine is still there."""

    def terminate(self, lease: Lease) -> bool:
        """End a cancelled lease's machines, and see that they are gone. False if its head was gone already."""

    def remote(self, lease: Lease) -> Remote:
        """The way to a launched lease's machines."""
