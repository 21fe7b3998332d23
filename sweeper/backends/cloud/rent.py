"""Goes from ranked offers to one machine that is ready. A machine that fails on the way is released first."""

import os
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, field
from typing import Any, Protocol

from sweeper.backends.remote.provider import (
    CloudUnusable,
    NotLaunched,
    Provider,
    Unsuitable,
)
from sweeper.backends.remote.readiness import Say, blame, give_up, wait_until_ready
from sweeper.backends.remote.release import StillBilling, release
from sweeper.errors import Unfinished
from sweeper.offer import Offer
from sweeper.offers import bad_hosts, budget
from sweeper.offers.clouds import TERMS, Tier
from sweeper.store import leases
from sweeper.store.folder import Folder, shown
from sweeper.store.funds import Funds
from sweeper.store.remote.job import ReleaseReason
from sweeper.store.remote.lease import Lease

_MOST_TRIES = 30
_MOST_PAID_FAILURES = 3
_MOST_PAID_FOR_A_TYPE = 2


class Funding(Protocol):
    """Gives each lease of a fleet its money, where a lone lease has all that is left of the budget."""

    planned: list[Offer]  # the fleet's agreed machines that have yet to be tried

    def pass_over(self, offer: Offer) -> None:
        """Keep no more room for this offer, if it is planned."""

    def funds(self) -> AbstractContextManager[Funds]: ...

    def write_down(self, offer: Offer, order: "Order") -> Lease | None:
        """Return a new lease, or None if the fleet has no room or no money for this offer."""

    def settle(self, lease: Lease) -> None: ...


@dataclass(frozen=True)
class Order:
    folder: Folder
    budget_usd: float  # for all of the folder's leases together
    partial: bool  # an offer may be taken although its estimate is above what is left
    results: str
    boot_s: float
    setup_s: float
    checkpoints_every_s: float
    task: Callable[[Lease], dict[str, Any]]  # what SkyPilot is to launch
    collect: Callable[[Lease], Lease]  # fetches what a released lease left at its destination
    funding: Funding | None = None
    allows_slow_boots: bool = False  # the user has left `boot_timeout` as it is
    failed: list[Lease] = field(default_factory=list)  # of all the machines that are rented with this order

    def left_usd(self) -> float:
        return self.budget_usd - leases.spent_usd(self.folder, time.time())

    def boot_limit_s(self, offer: Offer) -> float:
        return self.boot_s + (TERMS[offer.cloud].more_boot_s if self.allows_slow_boots else 0.0)


def affordable(offer: Offer, left_usd: float, partial: bool) -> bool:
    lasts = budget.seconds(left_usd - offer.usd_to_start, offer.usd_per_hour) >= budget.LEAST_S
    return lasts and (partial or (offer.cautious_usd or 0.0) <= left_usd)


def rent(
    offers: Sequence[Offer],
    order: Order,
    provider: Provider[Lease],
    say: Say,
    why_not: Callable[[Offer], str] = lambda _: "",
) -> Lease:
    """Try the offers until one machine is set up, and return its lease. On any exception, no lease is open.

    `why_not` has the last word on each offer, and may spend some of the budget to find it.
    """
    waiting, tried, barred = list(offers), list[Lease](), dict[Tier, str]()
    while len(tried) < _MOST_TRIES:
        offer = _next(waiting, tried, order)
        if order.funding and offer is not offers[0]:
            order.funding.pass_over(offers[0])
        if offer is None:
            break
        if why := why_not(offer):
            say(barred.setdefault(Tier.of(offer), why))
            waiting = [one for one in waiting if Tier.of(one) not in barred]
            continue
        waiting.remove(offer)
        if not affordable(offer, left_usd := order.left_usd(), order.partial):
            continue
        if order.funding is None:
            lease = write_down(new_id(), offer, left_usd, order)
        elif written := order.funding.write_down(offer, order):
            lease = written
        else:
            continue
        try:
            try:
                say(f"Renting {lease.title}, at ${offer.usd_per_hour:.2f} an hour.")
                provider.launch(lease, order.task(lease))
                return wait_until_ready(leases.reread(lease), provider, say)
            except NotLaunched as error:
                if leases.reread(lease).cancelled:
                    raise Unfinished(f"{lease.id} was released by another command.") from None
                lease = release(lease, provider, str(error))
                # If the laptop slept, a machine that is gone may have done the whole sweep meanwhile.
                tried.append(leases.write(lease, "collected") if lease.exact else order.collect(lease))
                if tried[-1].machine.heard:
                    return tried[-1]
                blame(lease, error)
                order.failed.append(tried[-1])
                if order.funding:
                    order.funding.settle(tried[-1])
                say(f"Gave up on {lease.title}: {str(error).rstrip('.')}.")
                waiting = [other for other in waiting if not _rules_out(error, offer, other)]
        except StillBilling:
            raise
        except BaseException as error:
            if not leases.reread(lease).released:
                give_up(
                    lease,
                    provider,
                    ReleaseReason.SETUP_FAILED if isinstance(error, Exception) else ReleaseReason.INTERRUPTED,
                )
            raise
    logs = f" The logs are in {shown(order.folder.leases)}." if tried else ""
    if barred and not tried:
        raise Unfinished("Nothing more is rented, as no cloud with an offer has passed its trial.")
    if order.funding:
        raise Unfinished(f"No machine could be had in place of {offers[0].shape} on {offers[0].cloud}.{logs}")
    raise Unfinished(
        f"No machine could be had within the budget, after trying {len(tried)} of {len(offers)} offers. "
        f"Nothing is billing.{logs}\n"
        "Try again later, allow more clouds, regions or GPUs, or raise sweeper.cloud.budget_usd."
    )


def _next(waiting: list[Offer], tried: list[Lease], order: Order) -> Offer | None:
    """Return the best offer that is still worth a try.

    A type that is sold out in one region usually is in the others. So where the stock is not known, the other
    types come before its next region. The limits on paid failures are for a whole fleet, whose agreed machines are
    each tried once all the same.
    """
    paid = Counter(lease.offer.kind for lease in list(order.failed) if lease.start)
    refused = Counter(lease.offer.kind for lease in tried if not lease.start)
    avoided, left_usd = bad_hosts.avoided(), order.left_usd()
    agreed = set(map(id, list(order.funding.planned))) if order.funding else set()
    worth_a_try = (
        offer
        for offer in waiting
        if affordable(offer, left_usd, order.partial)
        and (
            id(offer) in agreed
            or (paid.total() < _MOST_PAID_FAILURES and paid[offer.kind] < _MOST_PAID_FOR_A_TYPE)
        )
        and not (offer.host and offer.host.machine_id in avoided)
    )
    return min(worth_a_try, key=lambda offer: 0 if offer.in_stock else refused[offer.kind], default=None)


def _rules_out(error: NotLaunched, failed: Offer, other: Offer) -> bool:
    if isinstance(error, CloudUnusable):
        return other.cloud == failed.cloud
    return isinstance(error, Unsuitable) and error.alike(other)


def new_id() -> str:
    return f"sweeper-{os.urandom(4).hex()}"


def write_down(lease_id: str, offer: Offer, left_usd: float, order: Order, **fleet: Any) -> Lease:
    """Order a lease that may spend `left_usd`. That of a fleet also has the terms `fleet` and `paid_until`."""
    now = time.time()
    limit = now + budget.seconds(left_usd - offer.usd_to_start, offer.usd_per_hour)
    return leases.order(
        lease_id,
        order.folder,
        offer=asdict(offer),
        limit=limit,
        boot_by=min(
            now + order.boot_limit_s(offer), budget.cutoff(fleet.get("paid_until", limit), offer.usd_per_hour)
        ),
        setup_s=order.setup_s,
        results=order.results,
        checkpoints_every_s=order.checkpoints_every_s,
        **fleet,
    )
