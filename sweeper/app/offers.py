"""Rank what could be rented for the rest of a sweep."""

import math

from sweeper.model import GIB, Sweep
from sweeper.offer import Offer
from sweeper.offers import ranking
from sweeper.offers.clouds import TERMS
from sweeper.offers.needs import Needs
from sweeper.offers.ranking import Ranked
from sweeper.offers.torch_builds import node_build
from sweeper.offers.work import Work, work_left
from sweeper.project import interpreter
from sweeper.providers import accounts, market
from sweeper.store.checkpoints import KEPT
from sweeper.store.folder import Folder

_DISK_GIB = 64
_SYSTEM_GIB = 45  # an image with its drivers, and the install


def rank(
    sweep: Sweep, folder: Folder, retry_failed: bool = False, whole: bool = False, to_rent: bool = False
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
    offers, rejected = ranking.rank(listed.offers, needs, ranking.pricer(work, live))
    notes = [*listed.notes, *_notes(offers, needs, work, set_up)]
    return Ranked(
        offers, [*rejected, *listed.rejected], notes, set_up, listed.price_age_s, frozenset(listed.unusable)
    )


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


def _notes(offers: list[Offer], needs: Needs, work: Work, set_up: frozenset[str]) -> list[str]:
    if not offers:
        return []
    notes, best = [], offers[0]
    if needs.gpus and not needs.build.known:
        notes.append(
            f"sweeper does not know which builds torch {needs.build.torch} has. A machine finds that out, "
            "and installs an older torch if its driver can run none of them."
        )
    if best.basis == "unknown":
        unit = "unit of GPU throughput" if needs.gpus else "core"
        notes.append(f"There is no total, so offers are ranked by price per {unit}.")
        notes.append(how_to_estimate(work.sweep))
        if needs.limits.finish_within:
            notes.append("Until then, finish_within cannot be taken into account.")
    if ranking.is_late(best, needs.limits.finish_within):
        notes.append("No offer meets finish_within, so the fastest come first.")
    rented = next((offer for offer in offers if offer.cloud in set_up), best)
    if (best.spot or rented.spot) and not work.resumable:
        notes.append(
            "The runs keep no checkpoints, so each interruption of a spot machine starts them again."
        )
    if best.cloud not in set_up:
        notes.append(f"To rent from {TERMS[best.cloud].title}: {accounts.how_to_set_up(best.cloud)}")
    for cloud in needs.limits.clouds or TERMS:
        if cloud != best.cloud and accounts.has_key(cloud) and cloud not in set_up:
            notes.append(
                f"You have a key for {TERMS[cloud].title}. To rent there: {accounts.how_to_set_up(cloud)}"
            )
    return notes
