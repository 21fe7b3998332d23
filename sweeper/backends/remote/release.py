"""Releases a lease. Every way out of a lease goes through here, and releasing twice is harmless."""

import json
import time
from collections.abc import Mapping
from contextlib import suppress

from sweeper import notify
from sweeper.backends.remote.provider import J, NoAnswer, Provider
from sweeper.errors import Unfinished
from sweeper.store import leases
from sweeper.store.placeholders import Redactor
from sweeper.store.remote.job import ReleaseReason
from sweeper.store.remote.lease import Lease
from sweeper.waiting import retry

PAUSES_S = (2.0, 5.0, 15.0, 30.0)  # between tries
_URLS = "notify.json"  # in a lease's private folder, as the command that releases it may have no config


class StillBilling(Unfinished):
    pass


def release(lease: J, provider: Provider[J], reason: str) -> J:
    """End the lease's machines, and return only once the provider has confirmed that they are gone."""
    if (lease := leases.reread(lease)).released:
        return lease
    if not leases.is_ours(lease):
        if not isinstance(lease, Lease) and reason != ReleaseReason.DISCARDED:
            raise Unfinished(
                f"{lease.folder.name} was started on {lease.title} from another computer or by another user. Stop it "
                f"there, or go on without its newest results: sweeper down {lease.folder.name} --discard"
            )
        if isinstance(lease, Lease) and time.time() < lease.limit:
            raise StillBilling(
                f"{lease.id} was rented from another computer or by another user. Release it there: sweeper down --all"
            )
        return leases.write(lease, "released", exact=False, reason=ReleaseReason.FOREIGN)
    with suppress(OSError):  # a full disk must not keep the machine
        lease = leases.write(lease, "cancelled")
    tries = 0

    def terminate() -> bool:
        nonlocal tries
        tries += 1
        return provider.terminate(lease)

    try:
        found = retry(terminate, NoAnswer, PAUSES_S)
    except NoAnswer as error:
        _tell_once(lease, _alarm(lease, error))
        raise StillBilling(_alarm(lease, error)) from None
    # A try that failed may be the one that ended it.
    return leases.write(
        lease, "released", exact=found or (tries > 1 and not lease.is_past_limit(time.time())), reason=reason
    )


def keep_urls(lease: J, variables: Mapping[str, str]) -> None:
    """Keep the URLs of `sweeper.notify` until the lease is released, for the message that it could not be."""
    if urls := notify.among(variables):
        path = leases.private_dir(lease.id) / _URLS
        path.touch(mode=0o600)
        path.write_text(json.dumps(urls))


def _tell_once(lease: J, alarm: str) -> None:
    with suppress(OSError, ValueError):
        path = leases.private_dir(lease.id) / _URLS
        env = notify.environment(json.loads(path.read_text()))
        title = f"{lease.folder.path.name}: a machine may still be billing"
        notify.insist(title, Redactor((), env).text(alarm), env, unsent=path)


def _alarm(lease: J, error: NoAnswer) -> str:
    price = f", at ${lease.usd_per_hour:.2f} an hour" if isinstance(lease, Lease) else ""
    return (
        f"A MACHINE MAY STILL BE BILLING{price}: {lease.title}.\n"
        f"Its release could not be confirmed: {error}\n"
        f"Try again with `sweeper down --all`, or end {lease.id} in the provider's console."
    )
