"""Rank what could be rented for the rest of a sweep."""

import math
from collections.abc import Sequence
from dataclasses import replace

from sweeper.backends.cloud.providers import accounts, market
from sweeper.formatting import decimal_duration, dollars
from sweeper.model import GIB, Sweep
from sweeper.offer import Fleet, Offer
from sweeper.offers import ranking
from sweeper.offers.clouds import TERMS
from sweeper.offers.fleets import Planner, beside_fleets
from sweeper.offers.needs import Needs
from sweeper.offers.ranking import Ranked
from sweeper.offers.torch_builds import node_build
from sweeper.offers.work import Work, work_left
from sweeper.project import interpreter
from sweeper.settings.cloud import Cloud
from sweeper.store.checkpoints import KEPT
from sweeper.store.folder import Folder
from sweeper.store.remote.job import LAPTOP, WANDB

_DISK_GIB = 64
_SYSTEM_GIB = 45  # an image with its drivers, and the install
_SOME_LEASES = 8  # the size of the fleet that is tried for a config that allows none
_CLEARLY, _MUCH_FASTER, _WORTH_HOURS = 0.85, 0.5, 1.0


def rank(
    sweep: Sweep,
    folder: Folder,
    retry_failed: bool = False,
    whole: bool = False,
    to_rent: bool = False,
    fleets: bool = False,
) -> Ranked:
    """Rank the offers. This writes only SkyPilot's cache of prices, and unless `to_rent` waits only for seconds."""
    work = work_left(sweep, folder, retry_failed, whole)
    torch = interpreter.of(work.sweep).packages().get("torch") if work.sweep.settings.python else None
    needs = Needs.of(work, node_build(torch), _disk_gib(work))
    set_up = frozenset(accounts.set_up_clouds())
    if work.is_over:
        return Ranked(notes=["No run is left to do, so there is nothing to rent."], set_up=set_up)
    listed = market.gather(needs, set_up, to_rent)
    live = any(offer.host for offer in listed.offers)
    pricer = ranking.pricer(work, live)
    offers, rejected = ranking.rank(listed.offers, needs, pricer)
    ranked = Ranked(
        offers, [*rejected, *listed.rejected], [], set_up, listed.price_age_s, frozenset(listed.unusable)
    )
    ranked = _with_fleets(ranked, needs, pricer) if fleets and offers else ranked
    return replace(ranked, notes=[*listed.notes, *_notes(ranked.offers, needs, work, set_up), *ranked.notes])


def _with_fleets(ranked: Ranked, needs: Needs, pricer: ranking.Pricer) -> Ranked:
    """Add the fleets that the config allows, or a line on what one would gain. They use the accounts that there are."""
    limits, singles = needs.limits, ranked.rentable or ranked.offers
    if singles[0].basis == "budget":
        note = "A search that its time or dollars will end is offered only single leases."
        return replace(ranked, notes=[note] * (limits.max_leases > 1))
    if singles[0].est_hours is None:
        note = "A fleet is sized by the estimate, so without one only single leases are offered."
        return replace(ranked, notes=[note] * (limits.max_leases > 1))
    if limits.max_leases == 1:
        planner = Planner(singles, limits.model_copy(update={"max_leases": _SOME_LEASES}), pricer)
        return replace(ranked, notes=_what_a_fleet_would_gain(planner.fleets(), singles, limits))
    planner = Planner(singles, limits, pricer)
    found = planner.fleets()
    if found and limits.results in (None, LAPTOP, WANDB):
        best = ranking.in_order([*found, singles[0]], needs, pricer.work)[0]
        gain = f" With one, {_figures(best)}." if isinstance(best, Fleet) else ""
        note = f"A fleet needs a bucket in sweeper.cloud.results, so only single leases are offered.{gain}"
        return replace(ranked, notes=[note])
    rivals = beside_fleets(ranked.offers, limits) if found else ranked.offers
    offers = ranking.in_order([*rivals, *found], needs, pricer.work)
    return replace(ranked, offers=offers, spares=planner.spares)


def _what_a_fleet_would_gain(found: list[Fleet], singles: list[Offer], limits: Cloud) -> list[str]:
    def is_clearly_better(fleet: Fleet, best: Offer = singles[0]) -> bool:
        usd, hours = (
            (fleet.est_usd or 0.0) / (best.est_usd or 1.0),
            (fleet.est_hours or 0.0) / (best.est_hours or 1.0),
        )
        if ranking.is_late(best, limits.finish_within):
            return hours <= _CLEARLY
        is_faster = hours <= _MUCH_FASTER and usd <= 1 / _CLEARLY and (best.est_hours or 0.0) > _WORTH_HOURS
        return not ranking.is_late(fleet, limits.finish_within) and (usd <= _CLEARLY or is_faster)

    def has_a_match(fleet: Fleet) -> bool:
        """Say whether some single lease is about as cheap and as fast."""
        usd, hours = (fleet.est_usd or 0.0) / _CLEARLY, (fleet.est_hours or 0.0) / _CLEARLY
        return any((one.est_usd or 0.0) < usd and (one.est_hours or math.inf) < hours for one in singles)

    better = [fleet for fleet in found if is_clearly_better(fleet) and not has_a_match(fleet)]
    if not better:
        return []
    fleet = better[0] if limits.finish_within else better[-1]
    within = (
        ""
        if limits.finish_within
        else f" and finish_within={math.ceil((fleet.est_hours or 0.0) * 10) / 10:g}h"
    )
    bucket = ", with a bucket in results" if limits.results in (None, LAPTOP, WANDB) else ""
    return [f"With sweeper.cloud.max_leases={len(fleet.leases)}{within}{bucket}, {_figures(fleet)}."]


def _figures(fleet: Fleet) -> str:
    time, usd = decimal_duration((fleet.est_hours or 0.0) * 3600), dollars(fleet.est_usd or 0.0)
    return f"a {fleet.shape} would take about {time} for {usd}"


def how_to_estimate(sweep: Sweep) -> str:
    """Return a line on how to get an estimate, for a sweep that has none."""
    if sweep.settings.takes:
        kind = "a GPU" if sweep.takes_gpus else "cpu"
        return f"For an estimate, name {kind} in sweeper.takes.gpu, or measure with: sweeper bench"
    takes = f"sweeper.takes: {{gpu: {'A100' if sweep.takes_gpus else 'cpu'}, time: 40m}}"
    declared = all(run.tflop is not None for run in sweep.runs)
    return f"For an estimate, set {'' if declared else 'sweeper.tflop or '}{takes}, or measure with: sweeper bench"


def _disk_gib(work: Work) -> int:
    if work.sweep.settings.cloud and work.sweep.settings.cloud.disk_gib:
        return work.sweep.settings.cloud.disk_gib
    checkpoints_gib = KEPT * len(work.runs) * work.checkpoint_bytes / GIB
    return max(_DISK_GIB, math.ceil(_SYSTEM_GIB + checkpoints_gib))


def spot_warning(machines: Sequence[Offer]) -> str:
    """Return what the user must know of these spot machines before turning the laptop off."""
    text = (
        "Only this computer replaces a lost spot machine. While it is off, what no other machine takes up "
        "waits for your next `sweeper run`"
    )
    if usd := max(one.outbid_usd_per_hour for one in machines):
        text += f", and an outbid machine's disk bills up to {dollars(24 * usd)} a day"
    return f"{text}."


def _risks(offer: Offer, within_s: float | None) -> list[str]:
    """Return what could keep an offer from ending as estimated once the laptop is off."""
    notes = [spot_warning(offer.leases if isinstance(offer, Fleet) else [offer])] if offer.spot else []
    if within_s and offer.est_hours and not ranking.is_late(offer, within_s):
        tenths = round(10 * ranking.chance(offer, within_s))
        bench = " `sweeper bench` narrows the estimate." * (offer.basis != "measured")
        if tenths < 9:
            notes.append(f"With this computer off, finish_within is met about {tenths} times in 10.{bench}")
    return notes


def _notes(offers: list[Offer], needs: Needs, work: Work, set_up: frozenset[str]) -> list[str]:
    if not offers:
        return []
    notes, best = [], offers[0]
    if needs.gpus and not needs.build.known:
        notes.append(
            f"sweeper does not know which builds torch {needs.build.torch} has. A machine finds that out, "
            "and is given back if its driver can run none of them."
        )
    if best.basis == "unknown":
        unit = "unit of GPU throughput" if needs.gpus else "core"
        notes.append(f"There is no total, so offers are ranked by price per {unit}.")
        notes.append(how_to_estimate(work.sweep))
        if needs.limits.finish_within:
            notes.append("Until then, finish_within cannot be taken into account.")
    if ranking.is_late(best, needs.limits.finish_within):
        notes.append("No offer meets finish_within, so the fastest come first.")
    rented = next((offer for offer in offers if offer.clouds <= set_up), best)
    if (best.spot or rented.spot) and not work.resumable:
        notes.append(
            "The runs keep no checkpoints, so each interruption of a spot machine starts them again."
        )
    notes += _risks(rented, needs.limits.finish_within)
    for cloud in sorted(best.clouds - set_up):
        notes.append(f"To rent from {TERMS[cloud].title}: {accounts.how_to_set_up(cloud)}")
    for cloud in needs.limits.clouds or TERMS:
        if cloud not in best.clouds and accounts.has_key(cloud) and cloud not in set_up:
            notes.append(
                f"You have a key for {TERMS[cloud].title}. To rent there: {accounts.how_to_set_up(cloud)}"
            )
    return notes
