"""Fits a floor plus work over a rate to the times measured on one GPU model.

Work is in TFLOP and times are in seconds.

The floor is what no GPU shortens: data loading, Python, and kernels too small to fill one. It is taken to be
proportional to `min_seconds`, or else to an axis named like `epochs`. Only the work is scaled to another GPU. Where
no measurement tells, the constants below are assumed, and a floor that is neither seen nor declared may be anything
up to the whole time of the smallest timed run.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

# The shares of a GPU's peak throughput that work is taken to reach, where no measurement tells.
ACHIEVED = 0.5
_FASTEST, _SLOWEST = 0.9, 0.05

_NOISE = 0.05  # of one measured time
_SURE = 3.0  # a rate counts as seen when it stands this many standard errors above zero
_RATE_DOUBT = 1.25
_FLOOR_DOUBT = 1.5  # of a floor that is declared and not yet seen
_NEAR = 1.25  # work within this factor of what was measured is no extrapolation
_LEVELS_PER_E = 20  # runs whose work is within 5% are averaged
_MOST_SCATTER = 0.5
_LEAST_POWER = 0.5


class Range(NamedTuple):
    low: float
    mid: float
    high: float


@dataclass(frozen=True)
class _Fit:
    works: list[float]  # the measured levels, in order
    times: list[float]
    floor: float
    slope: float  # seconds for each TFLOP
    error: float  # the slope's standard error
    scatter: float  # how far the levels lie off the line, as a share

    @property
    def seen(self) -> bool:
        return self.slope > _SURE * self.error


class TimeCurve:
    """Gives a time for any amount of work. `tflops` is the GPU's peak, which may be off by the factor `doubt`."""

    def __init__(self, tflops: float, doubt: float = 1.0) -> None:
        self._slopes = Range(
            1 / (tflops * doubt * _FASTEST), 1 / (tflops * ACHIEVED), doubt / (tflops * _SLOWEST)
        )
        self._levels: dict[int, tuple[int, float, float]] = {}  # the count, and the sums of work and time
        self._points: dict[str, tuple[float, float]] = {}
        self._fitted: _Fit | None = None

    def put(self, run_id: str, work: float, seconds: float) -> None:
        if old := self._points.get(run_id):
            self._add(*old, -1)
        self._points[run_id] = work, seconds
        self._add(work, seconds, 1)
        self._fitted = None

    def _add(self, work: float, seconds: float, sign: int) -> None:
        level = round(math.log(work) * _LEVELS_PER_E)
        count, works, times = self._levels.pop(level, (0, 0.0, 0.0))
        if count + sign:
            self._levels[level] = count + sign, works + sign * work, times + sign * seconds

    @property
    def _fit(self) -> _Fit:
        if self._fitted is None:
            levels = [self._levels[level] for level in sorted(self._levels)]
            self._fitted = _fit([x / n for n, x, _ in levels], [max(y / n, 1e-9) for n, _, y in levels])
        return self._fitted

    def covers(self, work: float) -> bool:
        return self._fit.works[0] / _NEAR <= work <= self._fit.works[-1] * _NEAR

    def at(self, work: float, floor: float = 0.0, declared: bool = False) -> Range:
        """Return the time of this much work. `floor` is what is known of the floor, or all of it if `declared`."""
        fit = self._fit
        above = bisect_left(fit.works, work)
        if above == len(fit.works):
            low, mid, high = self._above(work)
        elif above == 0:
            low, mid, high = self._below(work, floor, declared)
        else:
            low, mid, high = self._between(work, above)
        return Range(min(low, mid) / (1 + fit.scatter), mid, max(high, mid) * (1 + fit.scatter))

    def _between(self, work: float, above: int) -> Range:
        """Return the line between two levels. It bends if a third shows that larger runs work at a higher rate."""
        works, times, power = self._fit.works, self._fit.times, 1.0
        if len(works) > 2:
            three = slice(max(above - 2, 0), max(above - 2, 0) + 3)
            first, middle, last = times[three]
            if first * (1 + _NOISE) < middle < last:
                logs = [math.log(one) for one in works[three]]
                power = power_through(logs, (first * (1 + _NOISE), middle, last), _LEAST_POWER, 1.0)
        (x0, x1), (y0, y1) = works[above - 1 : above + 1], times[above - 1 : above + 1]
        line = y0 + (y1 - y0) * (math.pow(work / x0, power) - 1) / (math.pow(x1 / x0, power) - 1)
        no_floor = y0 * math.pow(y1 / y0, math.log(work / x0) / math.log(x1 / x0))
        # At the low end the floor hides the work, as when the host and the GPU work at the same time.
        return Range(max(min(y0, y1), y1 * work / x1), line, math.sqrt(line * no_floor))

    def _above(self, work: float) -> Range:
        """Return the time of more work than was measured. It rises no faster than the work does."""
        fit, usual = self._fit, self._slopes
        x, y = fit.works[-1], fit.times[-1]
        slope = min(fit.slope if fit.seen else min(usual.mid, fit.slope + _SURE * fit.error), y / x)
        slopes = min(slope / _RATE_DOUBT, usual.low), slope, min(max(slope * _RATE_DOUBT, usual.high), y / x)
        return Range(*(y + one * (work - x) for one in slopes))

    def _below(self, work: float, floor: float, declared: bool) -> Range:
        """Return the time of less work than was measured. A floor that has not shown may lie just below."""
        fit = self._fit
        x, y = fit.works[0], fit.times[0]

        def on(floor: float) -> float:
            return y - max(y - floor, 0.0) * (1 - work / x)

        usual = y - self._slopes.mid * x  # the floor, if the work goes at the usual rate
        likely = on(max(y - fit.slope * x if fit.seen else usual, floor))
        mid = likely if fit.seen else math.sqrt(on(floor) * likely)  # a guess keeps the runs in order of work
        return Range(on(floor / _FLOOR_DOUBT), mid, on(max(floor * _FLOOR_DOUBT, usual)) if declared else y)

    def floor_share(self, work: float, seconds: float, floor: float = 0.0) -> Range:
        """Return the share of a run's time that a faster GPU would not shorten."""
        fit = self._fit
        if fit.seen:
            slopes = fit.slope * _RATE_DOUBT, fit.slope, fit.slope / _RATE_DOUBT
            return Range(*(fit.floor / (fit.floor + slope * work) for slope in slopes))
        floors = (max(seconds - slope * work, floor) for slope in reversed(self._slopes))
        return Range(*(min(one / seconds, 1.0) for one in floors))


def power_through(logs: Sequence[float], figures: Sequence[float], least: float, most: float) -> float:
    """Return the p, within limits, for which a floor plus a multiple of x^p meets three points. `logs` are of x."""
    (a, b, c), (first, middle, last) = logs, figures
    for _ in range(16):
        power = (least + most) / 2
        after, before = abs(math.expm1(power * (c - b))), abs(math.expm1(power * (a - b)))
        too_steep = after * abs(middle - first) > before * abs(last - middle)
        least, most = (least, power) if too_steep else (power, most)
    return (least + most) / 2


def _fit(works: list[float], times: list[float]) -> _Fit:
    """Fit a line by least squares of the relative errors, with neither the floor nor the slope below zero."""
    points = [(x, y, y**-2) for x, y in zip(works, times, strict=True)]
    weight = sum(w for _, _, w in points)
    mean_x, mean_y = sum(w * x for x, _, w in points) / weight, sum(w * y for _, y, w in points) / weight
    if len(points) == 1:
        return _Fit(works, times, mean_y, 0.0, math.inf, 0.0)
    spread = sum(w * (x - mean_x) ** 2 for x, _, w in points)
    slope = max(sum(w * (x - mean_x) * (y - mean_y) for x, y, w in points) / spread, 0.0)
    floor = mean_y - slope * mean_x
    if floor < 0:
        floor, slope = 0.0, sum(x / y for x, y, _ in points) / sum((x / y) ** 2 for x, y, _ in points)
    scatter = math.sqrt(sum(((floor + slope * x) / y - 1) ** 2 for x, y, _ in points) / len(points))
    return _Fit(works, times, floor, slope, _NOISE / math.sqrt(spread), min(scatter, _MOST_SCATTER))
