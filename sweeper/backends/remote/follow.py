"""Follows a launched lease from the laptop: mirrors it, and at its end releases it and fetches its results.

The machine needs none of this, unless its results wait for the laptop.
"""

import math
import threading
import time
from contextlib import suppress
from typing import Any

from sweeper.backends.remote import node_paths
from sweeper.backends.remote.connection import Unreachable
from sweeper.backends.remote.provider import J, NoAnswer, NotLaunched, Provider
from sweeper.backends.remote.readiness import Say, blame, give_up, wait_until_ready
from sweeper.backends.remote.release import release
from sweeper.errors import SweeperError, Unfinished
from sweeper.store import leases, lock
from sweeper.store.placeholders import error_text
from sweeper.store.remote.job import LAPTOP, ReleaseReason
from sweeper.store.remote.lease import Lease
from sweeper.sync import destination
from sweeper.waiting import wait_until

ROUND_S = 2.0
RECONNECT_S = 10.0
PATIENCE_S = 90.0  # for a machine that is there and cannot be reached, when the user is waiting to end it
_SAVE_S = 900.0
_FETCHING = threading.Lock()


class CannotPull(Unfinished):
    """A machine that is there has not been reached for too long."""


def follow(lease: J, provider: Provider[J], say: Say, patience_s: float = math.inf) -> J:
    """Mirror a lease until it is released and its results are home."""
    lost_at = None
    while not (lease := _settled(lease, provider)).released:
        if not lease.launched:
            time.sleep(ROUND_S)  # another command is launching it
            continue
        heard = lease.machine.heard
        try:
            if heard or lease.ready or not isinstance(lease, Lease) or _is_set_up(lease, provider, say):
                _mirror(lease, provider, once=False)
            continue
        except EOFError:
            lease = leases.reread(lease)
        if _is_gone(lease, provider):
            return close(lease, provider, ReleaseReason.GONE)
        if lost_at is None or lease.machine.heard != heard:
            lost_at = time.monotonic()
            say(f"{lease.name} cannot be reached. Unless it is down, it goes on by itself; trying again.")
        if time.monotonic() - lost_at > patience_s:
            raise _cannot_pull(lease)
        time.sleep(RECONNECT_S)
    return lease


def refresh(lease: J, provider: Provider[J], pull: bool = False) -> tuple[J, bool]:
    """Mirror once, and return the lease and whether the folder is up to date. `pull` brings checkpoints too."""
    if (lease := _settled(lease, provider)).released or not lease.launched:
        return lease, True
    try:
        _mirror(lease, provider, once=True, pull=pull)
        return _settled(lease, provider), True
    except EOFError:
        with suppress(Unreachable):
            if provider.remote(lease).read(node_paths.STAGE).strip() != "ready":
                return lease, True  # there is nothing to mirror yet
    return (close(lease, provider, ReleaseReason.GONE), True) if _is_gone(lease, provider) else (lease, False)


def end(lease: J, provider: Provider[J], say: Say, discard: bool = False) -> J:
    """Have it save and stop, pull, and release it. With `discard`, release it at once."""
    if discard:
        lease = release(lease, provider, ReleaseReason.DISCARDED)
        with suppress(Unfinished):
            return collect(lease)
        return leases.write(lease, "collected")
    if not lease.launched:
        return close(lease, provider, ReleaseReason.STOPPED)
    give_up_at = time.monotonic() + PATIENCE_S
    while not (lease := _settled(lease, provider)).released:
        try:
            remote = provider.remote(lease)
            remote.ask_to_stop()
            if remote.read(node_paths.STAGE).strip() != "ready":
                return give_up(lease, provider, ReleaseReason.STOPPED)
            return _follow_to_its_end(lease, provider, say)
        except Unreachable:
            if _is_gone(lease, provider):
                return close(lease, provider, ReleaseReason.GONE)
            if time.monotonic() > give_up_at:
                raise _cannot_pull(lease) from None
            time.sleep(RECONNECT_S)
    return lease


def _follow_to_its_end(lease: J, provider: Provider[J], say: Say) -> J:
    """Follow a machine that has been asked to stop. A folder that cannot be written must not keep it billing."""
    try:
        return follow(lease, provider, say, PATIENCE_S)
    except OSError:
        if lease.results == LAPTOP:  # it holds the only copy
            raise
        # It releases itself once it has uploaded its results.
        if not wait_until(lambda: _is_gone(lease, provider), _SAVE_S, RECONNECT_S):
            raise
        return close(lease, provider, ReleaseReason.STOPPED)


def _cannot_pull(lease: J) -> CannotPull:
    then = " It is still billing.\nTo release it" if isinstance(lease, Lease) else "\nTo go on"
    return CannotPull(
        f"{lease.name} cannot be reached, so its newest results cannot be pulled."
        f"{then} without them: sweeper down {lease.folder.name} --discard"
    )


def close(lease: J, provider: Provider[J], reason: str) -> J:
    return collect(release(lease, provider, reason))


def collect(lease: J) -> J:
    fetch(lease)
    return lease if lease.collected else leases.write(lease, "collected")


def fetch(lease: J) -> None:
    """Download what the machine has uploaded to its destination."""
    if isinstance(lease, Lease) and lease.start and lease.folder.exists():
        try:
            if place := destination.of(lease):
                with _FETCHING:  # each lease of a fleet fetches what all of them have uploaded
                    place.pull()
        except Exception as error:  # each kind of bucket raises errors of its own
            why = error_text(error, most=None)
            raise Unfinished(
                f"The results of {lease.id} could not be fetched from {lease.results}: {why}\n"
                f"Try again: sweeper pull {lease.folder.name}\n"
                f"Do without them: sweeper down {lease.folder.name} --discard"
            ) from None


def _settled(lease: J, provider: Provider[J]) -> J:
    """Finish whatever ending another command began, or the machine has announced."""
    lease = leases.reread(lease)
    if lease.released:
        return lease if lease.collected else collect(lease)
    if lease.machine.left:
        return close(lease, provider, ReleaseReason.FINISHED)
    if lease.cancelled or not leases.is_ours(lease):
        return close(lease, provider, ReleaseReason.OVERDUE)
    if lease.is_past_limit(time.time()):
        if lease.launched:  # if it failed to release itself, it may hold the only copy of its results
            with suppress(EOFError, OSError), provider.remote(lease).mirror(lease) as receiver:
                receiver.pull(True)
        return close(lease, provider, ReleaseReason.OVERDUE)
    if not lease.launched and (lease.is_past_boot_time(time.time()) or lock.holder(lease.folder) is None):
        return close(lease, provider, ReleaseReason.CUT_SHORT)
    return lease


def _is_set_up(lease: Lease, provider: Provider[Any], say: Say) -> bool:
    try:
        wait_until_ready(lease, provider, say)
    except NotLaunched as error:
        close(lease, provider, str(error))
        blame(lease, error)
        return False
    except SweeperError:
        give_up(lease, provider, ReleaseReason.SETUP_FAILED)
        raise
    return True


def _mirror(lease: J, provider: Provider[J], once: bool, pull: bool = True) -> None:
    """Mirror until the lease is over, or for one round if `once`. Raises EOFError if it is cut off."""
    heavy_at = 0.0 if once else time.time() + lease.checkpoints_every_s
    with provider.remote(lease).mirror(lease) as receiver:
        while True:
            began, waiting = time.time(), bool(lease.machine.waiting)
            due = began >= heavy_at and (lease.results == LAPTOP or once)
            receiver.pull(heavy := pull and (waiting or due))
            heavy_at = began + lease.checkpoints_every_s if heavy else heavy_at
            lease = leases.reread(lease)
            if waiting and heavy:  # nothing has changed there since before this round
                leases.write(lease, "collected")
                release(lease, provider, ReleaseReason.FINISHED)
                return
            if pull and lease.machine.waiting:
                continue
            if lease.machine.left or lease.cancelled or once:
                return
            time.sleep(max(ROUND_S, min(30.0, 3 * (time.time() - began))))


def _is_gone(lease: J, provider: Provider[J]) -> bool:
    try:
        return bool(lease.released or lease.machine.left) or not provider.is_alive(lease)
    except NoAnswer:
        return False
