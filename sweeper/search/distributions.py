"""Converts between an axis's values and the numbers that Optuna draws for it."""

import itertools
import math
from collections.abc import Sequence
from decimal import Decimal
from statistics import NormalDist

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from sweeper.settings.search import Distribution

_EDGE = 1e-9  # a quantile of 0 or 1 is infinite


def for_optuna(dist: Distribution) -> BaseDistribution:
    if dist.kind == "choice" and not dist.weights:
        return CategoricalDistribution(range(int(dist.b)))
    if dist.kind == "ordered":
        return IntDistribution(0, int(dist.b) - 1)
    if dist.kind in ("int", "log_int"):
        return IntDistribution(int(dist.a), int(dist.b), log=dist.kind == "log_int")
    if dist.kind in ("uniform", "log_uniform"):
        return FloatDistribution(dist.a, dist.b, log=dist.kind == "log_uniform")
    return FloatDistribution(_EDGE, 1 - _EDGE)  # a quantile of the distribution


def _multiples(dist: Distribution) -> range | None:
    """Return the values of a distribution that has finitely many, in multiples of its `q` if it has one."""
    if dist.kind in ("choice", "ordered"):
        return range(int(dist.b))
    if dist.q and "normal" not in dist.kind:
        low, high = (0, 1) if dist.kind == "beta" else (dist.a, dist.b)
        return range(_nearest(dist.q, low), _nearest(dist.q, high) + 1)
    return range(int(dist.a), int(dist.b) + 1) if dist.kind in ("int", "log_int") else None


def _nearest(q: float, value: float) -> int:
    return round(Decimal(value) / Decimal(repr(q)))


def _multiple(q: float, count: int) -> float:
    return type(q)(count * Decimal(repr(q)))


def _shortened(dist: Distribution, drawn: float) -> float:
    """Round to six digits, which keeps labels readable. A narrow range far from zero gets more."""
    width = dist.b - dist.a if "uniform" in dist.kind else dist.b if dist.kind == "normal" else 1
    far = 0 if dist.kind == "log_normal" else abs(drawn) / width
    short = float(f"{drawn:.{6 + int(math.log10(max(1, far)))}g}")
    return min(max(short, dist.a), dist.b) if "uniform" in dist.kind else short


def value_of(dist: Distribution, drawn: float) -> float:
    if dist.weights:
        sums = itertools.accumulate(dist.weights)
        return next(index for index, total in enumerate(sums) if drawn * sum(dist.weights) < total)
    if dist.kind == "beta":
        from scipy.special import betaincinv

        drawn = float(betaincinv(dist.a, dist.b, drawn))
    elif dist.kind in ("normal", "log_normal"):
        drawn = NormalDist(dist.a, dist.b).inv_cdf(drawn)
        drawn = math.exp(min(drawn, 700)) if dist.kind == "log_normal" else drawn
    if dist.q is None:
        return drawn if isinstance(drawn, int) else _shortened(dist, drawn)
    return _multiple(dist.q, _nearest(dist.q, drawn))


def all_values(dist: Distribution) -> Sequence[float] | None:
    """Return a distribution's values, or None if there are infinitely many or over a million."""
    numbers = _multiples(dist)
    if numbers is None or numbers.stop - numbers.start > 10**6:
        return None
    return [_multiple(dist.q, number) for number in numbers] if dist.q else numbers


def drawn_for(dist: Distribution, value: float) -> float:
    """Return the draw whose value is nearest to this one."""
    if dist.weights:
        return (sum(dist.weights[: int(value)]) + dist.weights[int(value)] / 2) / sum(dist.weights)
    if dist.kind == "beta":
        from scipy.special import betainc

        value = float(betainc(dist.a, dist.b, min(max(value, 0), 1)))
    elif dist.kind in ("normal", "log_normal"):
        value = math.log(max(value, 1e-300)) if dist.kind == "log_normal" else value
        value = NormalDist(dist.a, dist.b).cdf(value)
    space = for_optuna(dist)
    return _within(space, value) if isinstance(space, FloatDistribution | IntDistribution) else value


def _within(space: FloatDistribution | IntDistribution, value: float) -> float:
    value = min(max(value, space.low), space.high)
    return round(value) if isinstance(space, IntDistribution) else float(value)
