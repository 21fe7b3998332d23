"""Releases a lease. Every way out of a lease goes through here, and releasing twice is harmless."""

import time
from contextlib import suppress

from sweeper.errors import Unfinished
from sweeper.lease.provider import NoAnswer, Provider
from sweeper.store import leases
from sweeper.store.leases import Ending, Lease

PAUSES_S = (2.0, 5.0, 15.0, 30.0)  # between tries


class StillBilling(Unfinished):
    pass


def release(lease: Lease, provider: Provider, reason: str) -> Lease:
    """End the lease's machines, and return only once the provider has confirmed that they are gone."""
    if (lease := leases.get(lease.id, lease.folder)).released:
        return lease
    if not leases.is_ours(lease):
        if time.time() < lease.limit:
            raise StillBilling(
                f"{lease.id} was rented from another computer or by another user. Release it there: sweeper down --all"
            )
        return leases.write(lease, "released", exact=False, reason=Ending.FOREIGN)
    with suppress(OSError):  # a full disk must not keep the machine
        lease = leases.write(lease, "cancelled")
    pauses, failed = list(PAUSES_S), False
    while True:
        try:
            found = provider.terminate(lease)
        except NoAnswer as error:
            if not pauses:
                raise StillBilling(_alarm(lease, error)) from None
            failed = True
            time.sleep(pauses.pop(0))
        else:
            # A try that failed may be the one that ended it.
            return leases.write(
                lease, "released", exact=found or (failed and time.time() < lease.limit), reason=reason
            )


def _alarm(lease: Lease, error: NoAnswer) -> str:
    return (
        f"A MACHINE MAY STILL BE BILLING, at ${lease.usd_per_hour:.2f} an hour: {lease.title}.\n"
        f"Its release could not be confirmed: {error}\n"
        f"Try again with `sweeper down --all`, or end {lease.id} in the provider's console."
    )
