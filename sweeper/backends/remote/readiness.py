"""Waits for a launched machine's set-up, and says who is at fault if that fails."""

import time
from collections.abc import Callable
from contextlib import suppress

from sweeper.backends.remote import node_paths
from sweeper.backends.remote.connection import Unreachable
from sweeper.backends.remote.provider import (
    BadHost,
    CloudUnusable,
    J,
    NoAnswer,
    NotLaunched,
    Provider,
    Unsuitable,
)
from sweeper.backends.remote.release import release
from sweeper.errors import SweeperError
from sweeper.offers import bad_hosts
from sweeper.offers.clouds import is_marketplace
from sweeper.store import leases
from sweeper.store.folder import shown
from sweeper.store.remote.lease import Lease

POLL_S = 2.0
_MOST_CLOCK_ERROR_S = 30
_WATCHDOG_LATE_S = 120
UNSEEN = "it could not see itself at its provider, so it could not have released itself"
_STAGES = {
    "release": "Checking that it can release itself",
    "check": "Checking the GPU",
    "install": "Installing packages",
    "setup": "Running the task's setup",
    "torch": "Trying torch on the GPU",
}

Say = Callable[[str], None]


def blame(lease: Lease, error: NotLaunched) -> None:
    """Avoid a faulty host from now on. Only a marketplace says which host is behind an offer."""
    if isinstance(error, BadHost) and (host := lease.offer.host):
        bad_hosts.remember(host.machine_id, str(error))


def give_up(lease: J, provider: Provider[J], reason: str) -> J:
    """Release a lease that has no results yet."""
    return leases.write(release(lease, provider, reason), "collected")


def wait_until_ready(lease: Lease, provider: Provider[Lease], say: Say) -> Lease:
    """Wait for a launched lease's set-up, in which each machine proves that it can release itself.

    Raises NotLaunched if another machine may do better, and SweeperError if the fault is the project's. The lease
    that it returns is not `ready` if the machine outlived its set-up while it could not be reached.
    """
    assert lease.launched
    remote, said, clock_checked = provider.remote(lease), None, False
    while not leases.reread(lease).cancelled:
        try:
            if not clock_checked and (error_s := remote.clock_error_s()) > _MOST_CLOCK_ERROR_S:
                raise NotLaunched(
                    f"its clock and this computer's differ by {error_s:.0f} s, and clocks keep the budget"
                )
            clock_checked = True
            stages = [remote.read(node_paths.STAGE, machine).strip() for machine in range(len(remote.hosts))]
            for machine, stage in enumerate(stages):
                if stage.startswith("failed"):
                    raise _failure(
                        lease, stage.removeprefix("failed "), remote.read(node_paths.SETUP_LOG, machine)
                    )
            if set(stages) == {"ready"}:
                if note := remote.read(node_paths.NOTE):
                    say(note)
                return leases.write(lease, "ready", note=remote.read(node_paths.PROOF).strip())
            if stages[0] != said and stages[0] in _STAGES:
                say(f"{_STAGES[stages[0]]}.")
            said = stages[0]
        except Unreachable:
            with suppress(NoAnswer):
                if not provider.is_alive(lease):
                    raise NotLaunched("it vanished during its set-up") from None
            if time.time() > lease.launched + lease.setup_s + _WATCHDOG_LATE_S:
                return lease  # it may be training, and releasing it would lose that work
            time.sleep(POLL_S)
            continue
        if time.time() > min(lease.launched + lease.setup_s, lease.limit):
            raise BadHost("its set-up did not end within sweeper.cloud.setup_timeout")
        time.sleep(POLL_S)
    raise NotLaunched("it was released")


def _failure(lease: Lease, stage: str, log: str) -> Exception:
    path = lease.folder.lease_log(lease.id, "setup")
    path.write_text(log)
    lines = log.strip().splitlines() or ["no output"]
    if stage == "setup" or (stage == "install" and ("No solution found" in log or "Failed to build" in log)):
        what = "The task file's setup" if stage == "setup" else "Installing the project's requirements"
        return SweeperError(
            "\n".join([*lines[-15:], f"{what} failed on the machine, which was released. Log: {shown(path)}"])
        )
    if stage == "release":
        why = f"{UNSEEN} ({lines[-1].strip()})"
        # On a marketplace it may be one host's network. Elsewhere it is the key or the role.
        if lease.offer.host:
            return BadHost(why)
        if is_marketplace(lease.offer):  # RunPod's own data centres have the account's key to fall back on
            return Unsuitable(why, lambda offer: offer.cloud == lease.offer.cloud and is_marketplace(offer))
        return CloudUnusable(why)
    if stage == "driver":  # it comes with the type's image
        return Unsuitable(lines[-1], lambda offer: offer.kind == lease.offer.kind)
    return BadHost(lines[-1] if stage == "check" else f"its {stage} step failed ({lines[-1].strip()})")
