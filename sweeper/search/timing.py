"""Predicts how long a point of a search would take, from the runs that have finished."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from sweeper.settings.search import Distribution

_SHRINK = 0.1  # keeps a fit to a few runs close to their average


class Timing:
    """Fits the logarithm of a run's seconds as a sum of one term for each axis."""

    def __init__(self, distributions: Mapping[str, Distribution]) -> None:
        self._distributions = distributions
        self._rows: list[list[float]] = []
        self._logs: list[float] = []
        self._weights: Any = None

    def tell(self, draw: Mapping[str, Any], seconds: float) -> None:
        self._rows.append(self._features(draw))
        self._logs.append(math.log(max(seconds, 1e-3)))
        self._weights = None

    def relative(self, draw: Mapping[str, Any]) -> float:
        """Return a point's time as a multiple of a typical finished run's. It is 1 while there are none."""
        if not self._rows:
            return 1.0
        centre = np.mean(self._rows, axis=0)
        if self._weights is None:
            rows = np.array(self._rows) - centre
            self._weights = np.linalg.solve(
                rows.T @ rows + _SHRINK * np.eye(len(centre)),
                rows.T @ (np.array(self._logs) - np.mean(self._logs)),
            )
        return math.exp((self._features(draw) - centre) @ self._weights)

    def _features(self, draw: Mapping[str, Any]) -> list[float]:
        return [
            feature * (name in draw)  # a branch lacks the axes of the others
            for name, dist in self._distributions.items()
            for feature in _encoded(dist, draw.get(name, dist.b))
        ]


def _encoded(dist: Distribution, drawn: float) -> list[float]:
    """Return what was drawn as numbers from 0 to 1."""
    if dist.kind == "choice" and not dist.weights:
        return [float(drawn == position) for position in range(int(dist.b))]
    if dist.kind == "ordered":
        return [drawn / dist.b]
    if dist.kind in ("int", "uniform"):
        return [(drawn - dist.a) / (dist.b - dist.a or 1)]
    if dist.kind in ("log_int", "log_uniform"):
        return [math.log(drawn / dist.a) / (math.log(dist.b / dist.a) or 1)]
    return [drawn]  # a quantile
