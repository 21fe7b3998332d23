"""Turns values into positions and colours, for the page and the files alike."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np

from sweeper.report.figures.series import Array
from sweeper.report.values import Key, distinct, is_number, key, shorten, show

# Colour-blind readers can tell these colours apart too. They follow the Okabe-Ito palette.
PALETTE = ("#0072b2", "#e69f00", "#c1272d", "#009e73", "#cc79a7", "#56b4e9", "#5d3a9b", "#555555")
_SHADES = 64  # lines of one shade are drawn as one, which keeps thousands of them quick
_MAX_TICKS = 14


@dataclass(frozen=True)
class Scale:
    label: str
    log: bool = False
    ticks: list[tuple[float, str]] = field(default_factory=list)  # empty: the plotting library's own
    slots: dict[Key, int] = field(default_factory=dict)  # for values that are spaced evenly
    ordered: bool = True  # a line may join neighbours

    def place(self, value: Any) -> float:
        return float(self.slots[key(value)] if self.slots else value)


def scale(label: str, values: Sequence[Any]) -> Scale:
    """Return a linear or log scale, whichever spreads the values more evenly.

    Text, and 0 among powers of ten, get evenly spaced slots.
    """
    found = distinct(values)
    if not all(map(is_number, found)):
        return slotted(label, found)
    positive = [value for value in found if value > 0]
    log = _suits_log(np.array(positive, dtype=float))
    if log and len(positive) < len(found) <= _MAX_TICKS:
        return slotted(label, found)
    log = log and len(positive) == len(found)
    ticks = [(float(value), show(value)) for value in found]
    places = np.log(np.array(found, dtype=float)) if log else np.array(found, dtype=float)
    # The grid's own values are the best ticks, if each has room for its text.
    room = np.diff(places).min() / np.ptp(places) if len(found) > 1 and np.ptp(places) else 1
    roomy = len(found) <= _MAX_TICKS and room > 0.015 * max((len(text) for _, text in ticks), default=0)
    return Scale(label, log, ticks if roomy else [])


def slotted(label: str, found: list[Any]) -> Scale:
    stride = -(-len(found) // (_MAX_TICKS if all(map(is_number, found)) else 30))
    ticks = [(float(slot), _tick(value)) for slot, value in enumerate(found)][::stride]
    slots = {key(value): slot for slot, value in enumerate(found)}
    return Scale(label, False, ticks, slots, all(map(is_number, found)))


def _tick(value: Any) -> str:
    return shorten(show(value), 28)


def _suits_log(values: Array) -> bool:
    if len(values) < 3 or values[-1] / 8 < values[0]:
        return False
    even = np.linspace(0, 1, len(values))
    log, linear = (np.abs((v - v[0]) / (v[-1] - v[0]) - even).sum() for v in (np.log(values), values))
    return bool(log < linear)


def spans_decades(values: Array) -> bool:
    """Return whether a linear axis would flatten most of a metric's values."""
    finite = values[np.isfinite(values)]
    return bool(len(finite) and finite.min() > 0 and finite.max() > 20 * np.median(finite))


def shades(count: int, ordered: bool) -> list[str]:
    if count <= (4 if ordered else len(PALETTE)):
        return list(PALETTE[:count])
    ramp = _ramp("viridis" if ordered else "turbo")
    return [ramp[round(at)] for at in np.linspace(0, _SHADES, count).tolist()]


@cache
def _ramp(name: str) -> list[str]:
    from matplotlib import colormaps, colors  # It is slow to import, and a few shades do without it.

    return list(map(colors.to_hex, colormaps[name](np.linspace(0, 0.92, _SHADES + 1))))
