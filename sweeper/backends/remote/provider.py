"""Defines what renting, following and releasing need from a provider, and how it can fail."""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from sweeper.backends.remote.connection import Remote
from sweeper.offer import Offer
from sweeper.store.remote.job import RemoteJob

J = TypeVar("J", bound=RemoteJob)
J_contra = TypeVar("J_contra", bound=RemoteJob, contravariant=True)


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


class Provider(Protocol[J_contra]):
    def launch(self, lease: J_contra, task: dict[str, Any]) -> None:
        """Return once the task is submitted. Writes `rented` first, and rents nothing for a cancelled lease."""

    def is_alive(self, lease: J_contra) -> bool:
        """Return whether the head machine is still there and has not stopped."""

    def is_deleted(self, lease: J_contra) -> bool:
        """Return whether the head machine is gone with its disk, which a stopped machine still bills for."""

    def terminate(self, lease: J_contra) -> bool:
        """End a cancelled lease's machines, and see them gone. Return whether its head was still there."""

    def remote(self, lease: J_contra) -> Remote:
        """Return the SSH connection to a launched lease's machines."""
