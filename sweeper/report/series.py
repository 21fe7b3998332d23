"""Reads curves into arrays, averages them over repeats, and thins them for drawing."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sweeper.model import State
from sweeper.report.values import measure
from sweeper.store.curves import plain_name
from sweeper.store.results import Results, RunResult

Array = NDArray[Any]


@dataclass(frozen=True)
class Curve:
    steps: Array
    columns: dict[str, Array]  # floats, or else objects with None where a step lacks the metric

    def numbers(self, metric: str) -> tuple[Array, Array]:
        """Return the steps at which the metric was a number, and its values there."""
        column = self.columns.get(metric, self.columns.get(plain_name(metric)))
        if column is None:
            return self.steps[:0], np.empty(0)
        if column.dtype != object:
            return self.steps, column
        measured = [measure(value) for value in column]
        present = np.array([value is not None for value in measured])
        return self.steps[present], np.array(measured, dtype=float)[present]


Curves = dict[str, Curve]  # by run id


def read_curves(results: Results) -> Curves:
    return {run.id: _read(results, run) for run in results.runs}


def _read(results: Results, run: RunResult) -> Curve:
    rows = results.curve(run)
    columns = {}
    for name in dict.fromkeys(name for row in rows.values() for name in row):
        values = [row.get(name) for row in rows.values()]
        columns[name] = np.fromiter(values, float if set(map(type, values)) == {float} else object)
    return Curve(np.array(list(rows), dtype=np.int64), columns)


@dataclass(frozen=True)
class MeanCurve:
    steps: Array
    mean: Array  # NaN where any of the runs logged NaN or infinity
    spread: Array  # NaN where only one run logged


def mean_curve(runs: Sequence[RunResult], curves: Curves, metric: str) -> MeanCurve:
    """Average the finished runs. With none, take the furthest run, as a mean would jump where each ends."""
    finished = [run for run in runs if run.state is State.DONE]
    chosen = finished or [max(runs, key=lambda run: len(curves[run.id].steps))]
    logged, values = map(
        np.concatenate, zip(*(curves[run.id].numbers(metric) for run in chosen), strict=True)
    )
    steps, index, counts = np.unique(logged, return_inverse=True, return_counts=True)
    with np.errstate(all="ignore"):
        mean = np.bincount(index, values) / counts
        spread = np.sqrt(np.bincount(index, (values - mean[index]) ** 2) / (counts - 1))
    return MeanCurve(steps, drawable(mean), drawable(spread))


def drawable(values: Array) -> Array:
    """Put NaN for infinities, and for values so large that an axis around them would overflow."""
    return np.where(np.abs(values) < 1e150, values, np.nan)


def thin(values: Array, limit: int) -> Array:
    """Return the indices of at most `limit` points that keep the ends, and each stretch's extremes and gap."""
    if len(values) <= limit:
        return np.arange(len(values))
    gaps = ~np.isfinite(values)
    stretches = max(1, (limit - 2) // (3 if gaps.any() else 2))
    # A quarter of the cuts are geometric, so that early steps keep their shape on a log axis.
    early = np.geomspace(1, len(values), stretches // 4, endpoint=False)
    even = np.linspace(0, len(values), stretches - len(early), endpoint=False)
    starts = np.unique(np.concatenate([early, even]).astype(int))
    stretch = np.repeat(np.arange(len(starts)), np.diff(starts, append=len(values)))
    finite = np.where(gaps, np.nan, values)
    kept = [np.array([0, len(values) - 1])]
    for wanted in (*(finite == pick.reduceat(finite, starts)[stretch] for pick in (np.fmin, np.fmax)), gaps):
        found = np.flatnonzero(wanted)
        kept.append(found[np.unique(stretch[found], return_index=True)[1]])
    return np.unique(np.concatenate(kept))
