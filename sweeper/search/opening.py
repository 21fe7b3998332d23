"""Chooses the first runs of a search that knows something, with a small Gaussian process.

TPE needs tens of results before it closes in, and cannot weigh those of another sweep. Results count by their order
alone, so their scale does not matter, and the process has no setting to fit.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from scipy.special import ndtri

from sweeper.settings.search import BRANCH

Draw = dict[str, Any]
Array = NDArray[np.float64]

_CANDIDATES = 200
_MOST_POINTS = 150  # of the results, and of the hints
_LENGTH = 0.3  # over which results stay alike, in shares of the axes: of all together, and of each alone
_LENGTH_ALONE = 0.4
_NOISE = 0.05  # as a share of the scores' variance
_LIKENESS = 0.8  # the correlation of a hint with the search's own result at that point
_DARING = 1.0  # how many deviations of doubt count in a point's favour
_GLOOM = 0.5  # how many deviations worse than the average result an unknown region is taken to be
_PULL = 3.0  # how many deviations better a starting point is taken to be, before the search has made a run
_SPACING, _HALVED_AFTER = (
    0.2,
    15,
)  # the least step on some axis, as its share, and after how many runs it is half
_REACH = 0.2  # how far from a centre its candidates lie, in shares of an axis


class Opening:
    """Ranks candidates by how good they may be. `hints` are in order, best first."""

    def __init__(self, space: Mapping[str, BaseDistribution], starts: Sequence[Draw], hints: Sequence[Draw]):
        self._space = space
        self._is_choice = np.array([isinstance(dist, CategoricalDistribution) for dist in space.values()])
        self._starts = self._placed(starts)
        self._hints, self._hint_scores = self._scored(hints)

    def draws(self, ended: Sequence[Draw], running: Sequence[Draw], made: int, seed: int) -> Iterator[Draw]:
        """Yield points, the most promising first. `ended` is in order, and the search has `made` so many itself."""
        own, scores = self._scored(ended)
        busy = self._placed(running[-_MOST_POINTS:])
        centres = np.vstack([own[:3], self._hints[:3], self._starts])
        points = self._candidates(centres if len(centres) else busy, np.random.default_rng(seed))
        known = np.vstack([self._hints, own, busy])
        is_own = np.arange(len(known)) >= len(self._hints)
        same_sweep = is_own[:, None] == is_own
        among = self._alike(known, known) * np.where(same_sweep, 1, _LIKENESS) + _NOISE * np.eye(len(known))
        across = self._alike(points, known) * np.where(is_own, 1, _LIKENESS)
        if len(self._hints):  # each sweep's scores are centred on its own runs
            among += is_own[:, None] & is_own
        # A running point has no score, and only lessens the doubt near it, which spreads parallel proposals.
        scored = len(known) - len(busy)
        surprises = np.concatenate([self._hint_scores, scores]) - _GLOOM
        expected = across[:, :scored] @ np.linalg.solve(among[:scored, :scored], surprises)
        doubt = np.sqrt(1 - np.einsum("ij,ij->i", across @ np.linalg.inv(among), across))
        hope = expected - _DARING * doubt
        if len(self._starts):
            hope -= _PULL / (1 + made) * self._alike(points, self._starts).max(axis=1)
        # Ranks make a cluster of tiny steps look like steady progress, so points near those of the search come last.
        gaps = np.abs(points[:, None] - known[is_own])
        is_near = (np.fmax.reduce(gaps, axis=2) < _SPACING / (1 + made / _HALVED_AFTER)).any(axis=1)
        best_first = points[np.lexsort((hope, is_near))]
        for numbers in zip(*map(_number, self._space.values(), best_first.T), strict=True):
            axes = zip(self._space.items(), map(float, numbers), strict=True)
            yield {
                name: number if isinstance(dist, FloatDistribution) else int(number)
                for (name, dist), number in axes
                if not math.isnan(number)
            }

    def _scored(self, draws: Sequence[Draw]) -> tuple[Array, Array]:
        """Return ordered draws as points, with normal scores. Of many, the best are kept and the rest thinned."""
        count = min(len(draws), _MOST_POINTS)
        ranks = np.unique(
            np.r_[: count // 2, np.linspace(count // 2, len(draws) - 1, count - count // 2)].astype(int)
        )
        return self._placed([draws[rank] for rank in ranks]), ndtri((ranks + 0.5) / max(1, len(draws)))

    def _placed(self, draws: Sequence[Draw]) -> Array:
        """Return a row for each draw: a choice's position, a number's share of its range, or NaN for neither."""
        columns = [
            _share(dist, np.array([draw.get(name, np.nan) for draw in draws], float))
            for name, dist in self._space.items()
        ]
        return np.array(columns).T

    def _candidates(self, centres: Array, chance: np.random.Generator) -> Array:
        """Return points from all over the space, and more from around the centres."""
        shape = _CANDIDATES, len(self._space)
        points = chance.random(shape)
        for column, dist in enumerate(self._space.values()):
            if isinstance(dist, CategoricalDistribution):
                points[:, column] = chance.integers(len(dist.choices), size=_CANDIDATES)
        near = centres[chance.integers(len(centres), size=_CANDIDATES)]
        moved = np.clip(
            near + chance.normal(size=shape) * chance.uniform(0, 2 * _REACH, (_CANDIDATES, 1)), 0, 1
        )
        near = np.where(self._is_choice, np.where(chance.random(shape) < _REACH, np.nan, near), moved)
        points = np.where(np.isnan(near) | (chance.random((_CANDIDATES, 1)) < 0.25), points, near)
        for column, (name, dist) in enumerate(self._space.items()):
            if isinstance(dist, IntDistribution):
                points[:, column] = _share(dist, _number(dist, points[:, column]))
            if BRANCH in self._space and name != BRANCH:  # which is the first column
                points[points[:, 0] != int(name.partition(":")[0]), column] = np.nan
        return points[np.unique(np.nan_to_num(points), axis=0, return_index=True)[1]]

    def _alike(self, points: Array, others: Array) -> Array:
        """Return the correlation of each pair. Half is axis by axis, as few axes matter. Two branches have none."""
        gaps = np.abs(points.T[:, :, None] - others.T[:, None, :])
        gaps[self._is_choice] = np.sign(gaps[self._is_choice]) / 2
        axes = np.isfinite(points).sum(axis=1, keepdims=True)
        together = _matern(np.sqrt(np.fmax(gaps**2, 0).sum(axis=0) / axes) / _LENGTH)
        singly = np.fmax(_matern(gaps / _LENGTH_ALONE), 0).sum(axis=0) / axes
        same_branch = points[:, :1] == others[:, 0] if BRANCH in self._space else True
        return np.asarray((singly + together) / 2 * same_branch)


def _matern(distances: Array) -> Array:
    return (1 + math.sqrt(3) * distances) * np.exp(-math.sqrt(3) * distances)


def _share(dist: BaseDistribution, numbers: Array) -> Array:
    if not isinstance(dist, FloatDistribution | IntDistribution):
        return numbers
    low, high = _ends(dist)
    return ((np.log(numbers) if dist.log else numbers) - low) / (high - low or 1)


def _number(dist: BaseDistribution, shares: Array) -> Array:
    if not isinstance(dist, FloatDistribution | IntDistribution):
        return shares
    low, high = _ends(dist)
    numbers = low + shares * (high - low)
    numbers = np.clip(np.exp(numbers) if dist.log else numbers, dist.low, dist.high)
    return np.round(numbers) if isinstance(dist, IntDistribution) else numbers


def _ends(dist: FloatDistribution | IntDistribution) -> tuple[float, float]:
    margin = 0.5 if isinstance(dist, IntDistribution) else 0.0
    low, high = dist.low - margin, dist.high + margin
    return (np.log(low), np.log(high)) if dist.log else (low, high)
