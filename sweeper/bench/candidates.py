"""Chooses the machines that a bench rents, and each one's part of its budget."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import chain

from sweeper.errors import SweeperError
from sweeper.offer import Offer
from sweeper.offers import budget, gpu_specs
from sweeper.offers.ranking import SETUP_S, Ranked
from sweeper.store.folder import Folder

BUDGET_USD = 2.0
LEAST_S = SETUP_S + 300.0 + budget.SAVE_S + budget.RELEASE_S  # five minutes of it are for the runs
_FEW = 3
_DEARER = 1.25  # the most that a fallback may cost, over the first choice


@dataclass(frozen=True)
class Candidate:
    offers: list[Offer]  # one GPU on one cloud, to be tried in this order
    budget_usd: float = 0.0


@dataclass(frozen=True)
class Choice:
    candidates: list[Candidate]
    missing: dict[str, str]  # the GPUs that were named and cannot be had, and why
    notes: list[str]


def choose(
    ranked: Ranked,
    named: list[str],
    budget_usd: float,
    trial_usd: Callable[[Iterable[Offer]], float] = lambda _: 0.0,
) -> Choice:
    """Choose the machines, and split what their clouds' trials leave so that each may be rented equally long."""
    kinds, missing, notes = _kinds(ranked), {}, []
    chosen: list[list[Offer]] = []
    for name in named:
        forms = {spec.name for spec in gpu_specs.named(name)}
        if kind := next((kind for kind in kinds if kind[0].card in forms), None):
            if kind not in chosen:
                chosen.append(kind)
        else:
            missing[name] = _why_not(ranked, forms)
    if not named:
        for kind in kinds:
            if (
                len(chosen) < _FEW
                and _least_usd([*chosen, kind]) + trial_usd(chain(*chosen, kind)) <= budget_usd
            ):
                chosen.append(kind)
        chosen = chosen or sorted(kinds, key=lambda kind: _least_usd([kind]))[:1]
        if left_out := [kind[0].shape for kind in kinds[:_FEW] if kind not in chosen]:
            notes.append(f"The bench's budget leaves out {', '.join(left_out)}. --budget raises it.")
    if not chosen:
        reasons = [f"{name}: {why}" for name, why in missing.items()] or [_why_not(ranked, None)]
        lines = "".join(f"\n  {text}" for text in (*reasons, *ranked.notes))
        raise SweeperError(f"There is no offer to bench. `sweeper plan` says more.{lines}")
    kept_usd = trial_usd(chain(*chosen))
    if (least := _least_usd(chosen) + kept_usd) > budget_usd:
        raise SweeperError(
            f"The bench's budget is ${budget_usd:.2f}, and setting up and timing "
            f"{', '.join(kind[0].shape for kind in chosen)} takes about ${least:.2f}"
            f"{' with a first trial rental' * bool(kept_usd)}. "
            f"Add --budget {least + 0.005:.2f}, or name fewer or cheaper GPUs with --cards."
        )
    hours = (budget_usd - kept_usd - sum(kind[0].usd_to_start for kind in chosen)) / sum(
        kind[0].usd_per_hour for kind in chosen
    )
    shares = [Candidate(kind, kind[0].usd_to_start + hours * kind[0].usd_per_hour) for kind in chosen]
    return Choice(shares, missing, notes)


def _kinds(ranked: Ranked) -> list[list[Offer]]:
    """Return the smallest machines of each GPU model on each cloud, best first. One GPU tells as much as eight."""
    groups: dict[tuple[str, str | None], list[Offer]] = {}
    for offer in ranked.rentable:
        group = groups.setdefault((offer.cloud, offer.card), [])
        if offer.machines == 1:
            group.append(replace(offer, est_hours=None, est_usd=None, basis="unknown"))
    kinds = []
    for group in filter(None, groups.values()):
        first, *rest = sorted(group, key=lambda offer: offer.gpus)
        kinds.append([first, *(one for one in rest if one.usd_per_hour <= first.usd_per_hour * _DEARER)])
    return kinds


def _least_usd(kinds: list[list[Offer]]) -> float:
    return sum(kind[0].usd_to_start + kind[0].usd_per_hour * LEAST_S / 3600 for kind in kinds)


def _why_not(ranked: Ranked, forms: set[str] | None) -> str:
    reasons = (
        one.reason
        for one in ranked.rejected
        if one.offer.cloud in ranked.set_up and (forms is None or one.offer.card in forms)
    )
    return next(reasons, f"no offer on {', '.join(sorted(ranked.set_up))}")


@dataclass
class MachineBench:
    """Holds the state of the bench on one machine."""

    folder: Folder
    candidate: Candidate | None = None  # None: this machine
    trouble: str = ""  # why it came to nothing, where its journal cannot say
    stopped: bool = False  # the bench ended before it did
    alarm: str = ""  # its machine may still be billing
