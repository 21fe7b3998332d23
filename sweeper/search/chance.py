"""Draws the point that Optuna's `RandomSampler` would, without the cost of a study and a trial for each."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution


class Chance:
    """Draws points at random. Run ids depend on them, so a seed must always give the same point."""

    def __init__(self, space: Mapping[str, BaseDistribution]) -> None:
        self._space, self._random = space, np.random.RandomState(0)

    def draw(self, seed: int) -> dict[str, Any]:
        self._random.seed(seed)
        return {name: self._one(dist) for name, dist in self._space.items()}

    def _one(self, dist: BaseDistribution) -> Any:
        if isinstance(dist, CategoricalDistribution):
            count = len(dist.choices)
            return dist.choices[self._random.random_sample(count).argmax() if count > 1 else 0]
        assert isinstance(dist, FloatDistribution | IntDistribution)
        if dist.low == dist.high:
            return dist.low
        margin = 0.5 if isinstance(dist, IntDistribution) else 0.0
        low, high = dist.low - margin, dist.high + margin
        if dist.log:
            drawn = math.exp(self._random.uniform(math.log(low), math.log(high)))
        else:
            drawn = self._random.uniform(low, high)
        if isinstance(dist, FloatDistribution):
            return min(max(drawn, low), math.nextafter(high, high - 1))
        whole = round(drawn) if dist.log else dist.low + math.floor(drawn - dist.low + 0.5)
        return min(max(whole, dist.low), dist.high)
