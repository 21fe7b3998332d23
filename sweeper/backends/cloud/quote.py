"""Works out what the user is asked to agree to: the offers that fit what is left of the budget."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from sweeper.backends.cloud.pricing import rank
from sweeper.backends.cloud.providers import accounts
from sweeper.backends.cloud.rent import affordable
from sweeper.backends.remote.preflight import Upload
from sweeper.errors import SweeperError, Unfinished
from sweeper.formatting import count, dollars, duration, size, span
from sweeper.model import Sweep
from sweeper.offer import BASES, Fleet, Offer
from sweeper.offers import budget
from sweeper.offers.clouds import TERMS, Tier, gets_account_key, is_datacenter
from sweeper.offers.ranking import Ranked
from sweeper.store import leases
from sweeper.store.folder import Folder
from sweeper.store.remote.job import LAPTOP

_NO_ESTIMATE = "none, so the whole cap may be spent before the sweep is finished"


@dataclass(frozen=True)
class Quote:
    offers: list[Offer]  # to be tried in this order
    budget_usd: float
    spent_usd: float
    notes: list[str]
    spares: list[Offer] = field(default_factory=list)  # to take the place of a fleet's machines

    @property
    def left_usd(self) -> float:
        return self.budget_usd - self.spent_usd


def budget_usd(sweep: Sweep) -> float:
    if not (sweep.settings.cloud and sweep.settings.cloud.budget_usd):
        raise SweeperError(
            f"{sweep.source}: a cloud sweep needs a cap on its spending. Set it, as in: sweeper.cloud.budget_usd=10"
        )
    return sweep.settings.cloud.budget_usd


def need_an_account() -> None:
    if not accounts.set_up_clouds():
        ways = "\n".join(
            f"  {TERMS[name].title}: {accounts.how_to_set_up(name)}" for name in ("lambda", "runpod", "vast")
        )
        raise SweeperError(f"No cloud account is set up here. For example:\n{ways}")


TrialCost = Callable[[Iterable[Offer]], float]  # the most that the trials cost which these offers need


def quote(
    sweep: Sweep,
    folder: Folder,
    retry_failed: bool,
    partial: bool,
    trial_usd: TrialCost = lambda _: 0.0,
    fleets: bool = False,
) -> Quote:
    budget_usd(sweep)
    need_an_account()
    return within_budget(
        sweep, folder, rank(sweep, folder, retry_failed, to_rent=True, fleets=fleets), partial, trial_usd
    )


def within_budget(
    sweep: Sweep, folder: Folder, ranked: Ranked, partial: bool, trial_usd: TrialCost = lambda _: 0.0
) -> Quote:
    """Return the offers whose estimate fits the budget at its high end, or raise the reason that there are none."""
    cap, spent = budget_usd(sweep), leases.spent_usd(folder, time.time())
    if not ranked.rentable:
        reasons = list(
            dict.fromkeys(one.reason for one in ranked.rejected if one.offer.cloud in ranked.set_up)
        )
        said = "".join(f"\n  {text}" for text in (*reasons[:3], *ranked.notes))
        raise SweeperError(
            f"No offer of {', '.join(sorted(ranked.set_up))} qualifies. `sweeper plan` says more.{said}"
        )
    left = max(0.0, cap - spent)
    tiers = {Tier.of(offer): offer for offer in ranked.rentable}
    kept_usd = {tier: trial_usd([offer]) for tier, offer in tiers.items()}

    def fitting(partial: bool) -> list[Offer]:
        return [
            offer for offer in ranked.rentable if affordable(offer, left - kept_usd[Tier.of(offer)], partial)
        ]

    if offers := fitting(partial):
        return Quote(offers, cap, spent, ranked.notes, ranked.spares)
    money = f"${left:.2f} is left of the budget of ${cap:.2f}" if spent else f"the budget is ${cap:.2f}"
    if kept := max(kept_usd.values()):
        money += f", of which a first trial rental may take ${kept:.2f}"
    error = Unfinished if spent else SweeperError
    if possible := fitting(partial=True):
        best = min(possible, key=lambda offer: offer.cautious_usd or 0.0)
        usd, most = best.est_usd or 0.0, best.cautious_usd or 0.0
        high = f" and may reach ${most:.2f}" if most > usd else ""
        measure = "narrow the estimate with `sweeper bench`, " * (usd <= left and best.basis != "measured")
        raise error(
            f"{sweep.source}: the estimate is ${usd:.2f}{high}, and {money}. Raise sweeper.cloud.budget_usd, "
            f"{measure}or add --partial to finish as many runs as it pays for."
        )
    least = min(offer.usd_per_hour for offer in ranked.rentable) * budget.LEAST_S / 3600
    raise error(
        f"{sweep.source}: {money}, and just booting and releasing a machine takes ${least:.2f}. "
        "Raise sweeper.cloud.budget_usd."
    )


def terms(upload: Upload, quoted: Quote, estimate: str = _NO_ESTIMATE) -> list[tuple[str, str]]:
    """Return what the user is shown before agreeing, as labels and their texts."""
    offer = quoted.offers[0]
    others = quoted.spares if isinstance(offer, Fleet) else quoted.offers[1:]
    if offer.est_usd is not None and offer.est_hours is not None:
        estimate = f"{dollars(offer.est_usd)} for {duration(offer.est_hours * 3600)} ({BASES[offer.basis]})"
        if offer.est_usd_low and offer.est_usd_high:
            estimate += f"; its range is {span(dollars(offer.est_usd_low), dollars(offer.est_usd_high))}"
        if (offer.cautious_usd or 0.0) > quoted.left_usd:
            estimate += f". The budget {'will' if offer.est_usd > quoted.left_usd else 'may'} run short"
    spent = f"{dollars(quoted.left_usd)}, what is left of " if quoted.spent_usd else ""
    lasts = duration(budget.seconds(quoted.left_usd, offer.usd_per_hour))
    results = upload.results
    if results == LAPTOP:
        results += ": the machine waits, billing, until you pull or the budget ends"
    dearest = max((one.usd_per_hour for one in others), default=0.0)
    fallback = f"{count(len(others), 'more offer')}, at up to ${dearest:.2f} an hour, under the same cap"
    if isinstance(offer, Fleet):
        offers = [("Offer", f"a {offer.shape}, ${offer.usd_per_hour:.2f} an hour")]
        offers += [("", offer_line(one)) for one in offer.leases]
    else:
        offers = [("Offer", offer_line(offer))]
    return [
        *offers,
        ("Fallback", fallback if others else ""),
        ("Estimate", estimate),
        ("Cap", f"{spent}{dollars(quoted.budget_usd)}, which pays for {lasts}"),
        ("Upload", f"{count(len(upload.files), 'file')}, {size(upload.upload_bytes)}"),
        ("Results", results),
        *exposure(upload, [*quoted.offers, *quoted.spares]),
    ]


def exposure(upload: Upload, offers: Iterable[Offer]) -> list[tuple[str, str]]:
    """Return the terms that say which secrets go, and to whose machine, if any of these offers may be rented."""
    machines = machines_of(offers)
    keyed = sorted({TERMS[one.cloud].title for one in machines if gets_account_key(one)})
    secrets = [
        *(f"your {title} key (to {title}'s own machines only)" for title in keyed),
        *upload.credentials,
    ]
    strangers = sorted({TERMS[one.cloud].title for one in machines if not is_datacenter(one)})
    place = "a data centre"
    if strangers:
        place = (
            f"{'a data centre, or ' * any(map(is_datacenter, machines))}a stranger's machine on "
            f"{' or '.join(strangers)}, whose owner can read all of it. "
            "To avoid that: sweeper.cloud.datacenter_only=true"
        )
    return [("Credentials", ", ".join(secrets) or "none"), ("Goes to", place)]


def machines_of(offers: Iterable[Offer]) -> list[Offer]:
    return [one for offer in offers for one in (offer.leases if isinstance(offer, Fleet) else [offer])]


def offer_line(offer: Offer) -> str:
    place = f"{TERMS[offer.cloud].title} in {offer.region}"
    return f"{offer.shape}{' (spot)' * offer.spot} on {place}, ${offer.usd_per_hour:.2f} an hour"
