"""Draws points from a sweep's axes with Optuna's ask and tell."""

import hashlib
import itertools
import math
import random
import warnings
from collections.abc import Callable, Iterator, Mapping
from decimal import Decimal
from statistics import NormalDist
from typing import Any, TypeVar

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.study import StudyDirection
from optuna.trial import TrialState

from sweeper.search.chance import Chance
from sweeper.settings.search import Distribution, Search

Draw = dict[str, Any]  # a number for each distribution, in Optuna's terms
Made = TypeVar("Made")

_TPE_TRIES = 4  # then chance takes over: in a small space TPE keeps naming points that have been run
_CANDIDATES = 8  # a search that weighs cost chooses among this many draws
_EDGE = 1e-9  # a quantile of 0 or 1 is infinite


class Study:
    """Proposes points. Each depends only on the seed and on what was told, so a resumed search goes on unchanged."""

    def __init__(
        self, distributions: Mapping[str, Distribution], search: Search, goal: str = "minimize"
    ) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._distributions, self._search = distributions, search
        self._space = {name: _for_optuna(dist) for name, dist in distributions.items()}
        self._chance = Chance(self._space)
        self._direction = StudyDirection[goal.upper()]
        self._study = self._new_study()
        self._trials: dict[str, optuna.Trial] = {}
        self._draws: dict[str, Draw] = {}
        self._results: dict[str, tuple[float | None, int | None]] = {}
        self._is_stale = (
            True  # TPE has not needed the trials yet, or a result has changed, and it takes none back
        )
        self._taken: set[tuple[Any, ...]] = set()
        self._any_value = False  # with none, TPE would take the failures for the best there is

    def __len__(self) -> int:
        return len(self._draws)

    def ask(
        self, make: Callable[[Draw], Made | None], cost: Callable[[Made, Draw], float] | None = None
    ) -> tuple[Made, Draw] | None:
        """Return what `make` builds from a new point, and its draw, or None if none is left. `make` may refuse one.

        With `cost`, a point's chance among those that the sampler names is divided by its cost.
        """
        informed = self._search.method == "tpe" and len(self) >= self._search.startup_runs and self._any_value
        if informed and self._is_stale:
            self._rebuild()
        if cost and (found := self._candidates(make, informed)):
            weights = [1 / max(cost(*one), 1e-12) for one in found]
            return random.Random(self._seed("cost")).choices(found, weights)[0]
        # With one point of n left, 10n draws miss it once in 20,000 times.
        for attempt in range(200 + 10 * len(self._taken)):
            draw = self._draw(attempt, informed and attempt < _TPE_TRIES)
            values = self.values(draw)
            if (key := tuple(values.values())) not in self._taken:
                self._taken.add(key)
                if (made := make(values)) is not None:
                    return made, draw
        return None

    def _candidates(self, make: Callable[[Draw], Made | None], informed: bool) -> list[tuple[Made, Draw]]:
        """Return several new points. If the sampler names only points that have run, chance names them."""
        found: list[tuple[Made, Draw]] = []
        for attempt in range(2 * _CANDIDATES):
            if attempt == _CANDIDATES and found:
                break
            draw = self._draw(attempt, informed and attempt < _CANDIDATES)
            values = self.values(draw)
            if tuple(values.values()) not in self._taken and (made := make(values)) is not None:
                found.append((made, draw))
        return found

    def values(self, draw: Draw) -> Draw:
        return {name: _value(dist, draw[name]) for name, dist in self._distributions.items()}

    def points(self, most: int) -> Iterator[Draw] | None:
        """Return every point that can be drawn, or None if there may be more than `most` of them."""
        values = [_all_values(dist) for dist in self._distributions.values()]
        ranges = [one for one in values if one is not None]
        if len(ranges) < len(values) or math.prod(one.stop - one.start for one in ranges) > most:
            return None
        columns = [
            [_multiple(dist.q, number) for number in numbers] if dist.q else numbers
            for dist, numbers in zip(self._distributions.values(), ranges, strict=True)
        ]
        return (dict(zip(self._distributions, point, strict=True)) for point in itertools.product(*columns))

    def started(self, key: str, draw: Draw) -> None:
        """Record a started run. Until its result is told, TPE takes it for bad, which spreads parallel proposals."""
        self._taken.add(tuple(self.values(draw).values()))
        self._draws[key] = draw
        if not self._is_stale:
            self._study.enqueue_trial(draw)
            self._trials[key] = self._study.ask(self._space)

    def tell(self, key: str, value: float | None, pruned_at: int | None = None) -> None:
        """Record a point's result, in place of any earlier one. With no finite value, TPE steers away from it."""
        earlier, self._results[key] = self._results.get(key), (value, pruned_at)
        self._any_value |= value is not None and math.isfinite(value)
        if earlier is None and not self._is_stale:
            self._finish(self._trials[key], value, pruned_at)
        else:
            self._is_stale |= earlier != self._results[key]

    def _new_study(self) -> optuna.Study:
        return optuna.create_study(direction=self._direction, sampler=optuna.samplers.RandomSampler(0))

    def _rebuild(self) -> None:
        self._study, self._is_stale = self._new_study(), False
        for key, draw in self._draws.items():
            self.started(key, draw)
            if key in self._results:
                self._finish(self._trials[key], *self._results[key])

    def _finish(self, trial: optuna.Trial, value: float | None, pruned_at: int | None) -> None:
        if value is not None and math.isfinite(value):
            if pruned_at is None:
                self._study.tell(trial, value, skip_if_finished=True)
                return
            trial.report(value, pruned_at)
        self._study.tell(trial, state=TrialState.PRUNED, skip_if_finished=True)

    def _seed(self, use: int | str) -> int:
        name = f"{self._search.seed} {len(self)} {use}"
        return int.from_bytes(hashlib.sha256(name.encode()).digest()[:4])

    def _draw(self, attempt: int, informed: bool) -> Draw:
        seed = self._seed(attempt)
        if not informed:
            return self._chance.draw(seed)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # older versions call these options experimental
            self._study.sampler = optuna.samplers.TPESampler(
                seed=seed, n_startup_trials=1, constant_liar=True, multivariate=True
            )
            trial = self._study.ask(self._space)
        self._study.tell(trial, state=TrialState.FAIL)  # TPE ignores it; `started` enters the ones that run
        return trial.params


def _for_optuna(dist: Distribution) -> BaseDistribution:
    if dist.kind == "choice" and not dist.weights:
        return CategoricalDistribution(range(int(dist.b)))
    if dist.kind == "ordered":
        return IntDistribution(0, int(dist.b) - 1)
    if dist.kind in ("int", "log_int"):
        return IntDistribution(int(dist.a), int(dist.b), log=dist.kind == "log_int")
    if dist.kind in ("uniform", "log_uniform"):
        return FloatDistribution(dist.a, dist.b, log=dist.kind == "log_uniform")
    return FloatDistribution(_EDGE, 1 - _EDGE)  # a quantile of the distribution


def _all_values(dist: Distribution) -> range | None:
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


def _value(dist: Distribution, drawn: float) -> float:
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
