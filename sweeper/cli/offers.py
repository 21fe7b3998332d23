"""Ranked offers, for people and as JSON."""

import math
from collections import Counter
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from sweeper.offer import Fleet, Offer
from sweeper.offers.clouds import TERMS
from sweeper.offers.ranking import Ranked, shortlist

_REASONS_SHOWN = 6
_FIGURES = ("GiB", "$/h", "Hours", "Total", "Range")
_TITLES = ("Cloud", "Region", "Machine", *_FIGURES, "Basis", "")
_ROUGH = ("spec", "guessed")
_BASES = {
    "spec": "~ is rough: worked out from tflop and min_seconds (spec).",
    "guessed": "~ is a guess from timed runs of other sizes (guessed). `sweeper bench` times the whole range.",
    "takes": "Figures marked takes are scaled from sweeper.takes.",
    "scaled": "Scaled figures were measured on another GPU or cloud, or with another resources.sharing.",
    "budget": "Figures marked budget spend all of sweeper.search.time or usd. The most FLOPs a dollar come first.",
}
_ESTIMATES = ("est_hours", "est_hours_low", "est_hours_high", "est_usd", "est_usd_low", "est_usd_high")


def offers_json(ranked: Ranked) -> dict[str, Any]:
    return {
        "offers": [_record(offer, ranked) for offer in ranked.offers],
        "rejected": [_record(item.offer, ranked) | {"reason": item.reason} for item in ranked.rejected],
    }


def _record(offer: Offer, ranked: Ranked) -> dict[str, Any]:
    return {
        "cloud": offer.cloud,
        "region": offer.region,
        "instance": offer.instance,
        "card": offer.card,
        "gpus": offer.gpus,
        "machines": offer.machines,
        "gpu_memory_gib": offer.gpu_memory_gib,
        "spot": offer.spot,
        "usd_per_hour": round(offer.usd_per_hour, 6),
        **{name: (figure := getattr(offer, name)) and round(figure, 6) for name in _ESTIMATES},
        "basis": offer.basis,
        "set_up": offer.clouds <= ranked.set_up,
        "price_age_s": round(max(ranked.price_age_s[cloud] for cloud in offer.clouds)),
        **({"leases": [_record(one, ranked) for one in offer.leases]} if isinstance(offer, Fleet) else {}),
    }


def show_offers(console: Console, ranked: Ranked) -> None:
    shown = shortlist(ranked.offers)
    shown += [offer for offer in ranked.rentable[:1] if offer not in shown]
    lines = []
    if shown:
        console.print(Text(f"Offers, best first ({len(shown)} of {len(ranked.offers):,})", style="bold"))
        without: list[str] = []
        table = _table(shown, ranked, without)
        for spare in ("Region", "GiB", "$/h"):  # so that no figure or name is broken
            if console.measure(table, options=console.options.update_width(1000)).maximum > console.width:
                table = _table(shown, ranked, without := [*without, spare])
        console.print(table)
        lines += [text for basis, text in _BASES.items() if any(offer.basis == basis for offer in shown)]
        if any(offer.est_usd is not None for offer in shown):
            lines.append("The budget must cover the high end of the range.")
        lines.append("* is a cloud that is set up here." if ranked.set_up else "No cloud is set up here.")
    elif ranked.rejected:
        console.print(Text("No offer qualifies.", style="bold"))
    if ranked.price_age_s:
        lines.append(f"Age of prices: {_ages(ranked)}.")
    if reasons := Counter(item.reason for item in ranked.rejected).most_common():
        lines.append("Rejected:")
        lines += [f"{count:>6,}  {reason}" for reason, count in reasons[:_REASONS_SHOWN]]
        if rest := sum(count for _, count in reasons[_REASONS_SHOWN:]):
            lines.append(f"{rest:>6,}  for other reasons, which --json lists")
    for line in lines:
        console.print(Text(line, style="dim" if shown else ""))
    for note in ranked.notes:
        console.print(Text(note))


def _table(shown: list[Offer], ranked: Ranked, without: list[str]) -> Table:
    table = Table(box=None, pad_edge=False, padding=(0, 1, 0, 0))
    for title in (title for title in _TITLES if title not in without):
        folds = title in ("Region", "Machine")
        table.add_column(
            title, justify="right" if title in _FIGURES else "left", no_wrap=not folds, overflow="fold"
        )
    totals = [offer for offer in shown if offer.est_usd is not None]
    cheapest = min(totals, key=lambda offer: offer.est_usd or 0, default=None)
    fastest = min(totals, key=lambda offer: offer.est_hours or 0, default=None)
    for offer in shown:
        rough = "~" if offer.basis in _ROUGH else ""
        cells = (
            _cloud(offer, ranked),
            _region([offer]),
            offer.shape + (" spot" if offer.spot and not isinstance(offer, Fleet) else ""),
            f"{offer.gpu_memory_gib or offer.memory_gib:.0f}",
            f"{offer.usd_per_hour:.2f}",
            _range("", offer.est_hours_low, offer.est_hours_high),
            "-" if offer.est_usd is None else f"{rough}${offer.est_usd:,.2f}",
            _range("$", offer.est_usd_low, offer.est_usd_high),
            offer.basis,
            "cheapest" if offer is cheapest else "fastest" if offer is fastest else "",
        )
        parts = [_part(part, ranked) for part in offer.parts] if isinstance(offer, Fleet) else []
        for row in (cells, *parts):
            kept = (Text(cell) for title, cell in zip(_TITLES, row, strict=True) if title not in without)
            table.add_row(*kept, style=None if row is cells else "dim")
    return table


def _part(part: list[Offer], ranked: Ranked) -> tuple[str, ...]:
    """Return the row, under a fleet's own, of those of its machines that are alike."""
    first = part[0]
    return (
        f" {_cloud(first, ranked)}",
        _region(part),
        f" {_part_name(part)}",
        f"{first.gpu_memory_gib or first.memory_gib:.0f}",
        f"{sum(one.usd_per_hour for one in part):.2f}",
        *[""] * 5,
    )


def _part_name(part: list[Offer]) -> str:
    """Return `3 × 1×A10 spot` for machines of a fleet that are alike."""
    return f"{len(part)} × {part[0].shape}{' spot' * part[0].spot}".removeprefix("1 × ")


def _cloud(offer: Offer, ranked: Ranked) -> str:
    name = TERMS[offer.cloud].title if offer.cloud in TERMS else "Mixed"
    return name + ("*" if offer.clouds <= ranked.set_up else "")


def _region(offers: list[Offer]) -> str:
    names = {
        one.region.split(",")[1].strip() if one.cloud == "vast" and "," in one.region else one.region
        for one in offers
    }
    return names.pop() if len(names) == 1 else "several"


def _range(unit: str, low: float | None, high: float | None) -> str:
    """Return a range such as `14-31` or `$3.8-8.2`. Its ends are rounded outwards, so that it still holds."""
    if low is None or high is None:
        return "-"
    decimals = 0 if low >= 10 else 1 if low >= 1 else 2
    scale = 10**decimals
    return f"{unit}{math.floor(low * scale) / scale:,.{decimals}f}-{math.ceil(high * scale) / scale:,.{decimals}f}"


def _ages(ranked: Ranked) -> str:
    by_age: dict[str, list[str]] = {}
    for cloud, seconds in sorted(ranked.price_age_s.items(), key=lambda item: item[1]):
        hours = seconds / 3600
        age = "under an hour" if hours < 1 else f"{hours:.0f} h" if hours < 48 else f"{hours / 24:.0f} days"
        by_age.setdefault(age, []).append(TERMS[cloud].title)
    return "; ".join(f"{age} for {', '.join(titles)}" for age, titles in by_age.items())
