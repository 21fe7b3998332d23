"""Reads curves into arrays, averages them over repeats, and thins them for drawing."""

from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sweeper.errors import SweeperError
from sweeper.model import State
from sweeper.report.values import measure
from sweeper.store.cost import PICO, Cost, cost
from sweeper.store.results import Results, RunResult
from sweeper.store.series.columns import Table
from sweeper.store.series.curves import plain_name

Array = NDArray[Any]

# A curve can be drawn over these, besides the counters that it logs.
STEP, TIME, DOLLARS = "step", "sweeper.time", "sweeper.dollars"
_LABELS = {TIME: "seconds of running", DOLLARS: "dollars spent on the run"}


def over_label(over: str) -> str:
    return _LABELS.get(over, over)


@dataclass(frozen=True)
class Curve:
    steps: Array
    columns: dict[str, Array]  # floats, or else objects with None where a step lacks the metric
    spent: dict[str, Array] = field(default_factory=dict)  # TIME and DOLLARS, by the end of each step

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

    def at(self, over: str, steps: Array) -> Array:
        """Return the value that a counter last had by each of these steps, or NaN before its first."""
        if over == STEP:
            return steps
        known, values = (self.steps, self.spent[over]) if over in self.spent else self.numbers(over)
        return drawable(np.append(values, np.nan)[np.searchsorted(known, steps, "right") - 1])

    def counts_up(self, metric: str) -> bool:
        values = self.numbers(metric)[1]
        return bool((values[1:] >= values[:-1]).all())


Curves = Mapping[str, Curve]  # by run id


def read_curves(results: Results) -> Curves:
    bill = cost(results.history, results.billed, pieces=True)
    return {run.id: curve_of(run, results.table(run), bill) for run in results.runs}


def check_counter(curves: Curves, over: str) -> None:
    """Refuse to draw curves over a metric that falls, or that no run logs as it goes."""
    if over in (STEP, TIME, DOLLARS):
        return
    falls = next((run_id for run_id, curve in curves.items() if not curve.counts_up(over)), None)
    if falls or all(len(curve.numbers(over)[0]) < 2 for curve in curves.values()):
        why = f"it falls or is NaN in run {falls}" if falls else "no run has logged it twice"
        raise SweeperError(
            f"--over {over} is no counter: {why}. For the final values against it, use --x {over}."
        )


def curve_of(run: RunResult, table: Table, bill: Cost | None) -> Curve:
    """Return a copy of a run's table as arrays. With a bill that has its pieces, it has TIME and DOLLARS too."""
    steps, columns = np.array(table.steps), {}
    for name, column in table.columns.items():
        if len(column.steps) == len(steps) and isinstance(column.values, array):
            columns[name] = np.array(column.values)
        else:
            columns[name] = np.full(len(steps), None, object)
            columns[name][np.searchsorted(steps, column.steps)] = np.fromiter(column.values, object)
    return Curve(steps, columns, _spent(run, table, bill) if bill else {})


def _spent(run: RunResult, table: Table, bill: Cost) -> dict[str, Array]:
    """Return the seconds and dollars by each step. An attempt counts up to the last of its steps that was kept."""
    started = {attempt.name: attempt.started for attempt in run.attempts}
    own, names = np.asarray(table.seconds.values), np.asarray(table.attempts.values, object)
    seconds, dollars = np.zeros(len(own)), np.zeros(len(own))
    seconds_before = dollars_before = 0.0
    # Sources count their steps differently, so one attempt's steps need not all come before the next one's.
    for name in sorted(set(table.attempts.values), key=lambda name: started.get(name, 0)):
        part, pieces = names == name, (bill.pieces or {}).get((run.id, name), [])
        seconds[part] = seconds_before + own[part]
        dollars[part] = dollars_before + _billed(np.array(pieces, float), started.get(name, 0), own[part])
        seconds_before, dollars_before = seconds[part].max(), dollars[part].max()
    return {TIME: seconds, DOLLARS: dollars}


def _billed(pieces: Array, started: float, seconds: Array) -> Array:
    """Return an attempt's dollars by each of these times. Its pieces overlap if it has several GPUs."""
    if not pieces.size:
        return np.zeros(len(seconds))
    starts, ends, amounts = pieces[:, 0] - started, pieces[:, 1] - started, pieces[:, 2] / PICO
    edges, index = np.unique(np.concatenate([starts, ends]), return_inverse=True)
    rates = amounts / (ends - starts)
    rate_after = np.cumsum(np.bincount(index, np.concatenate([rates, -rates])))[:-1].clip(0)
    billed: Array = np.interp(seconds, edges, np.append(0, np.cumsum(rate_after * np.diff(edges))))
    return billed


@dataclass(frozen=True)
class MeanCurve:
    steps: Array  # or the values of what it is drawn over
    mean: Array  # NaN where any of the runs logged NaN or infinity
    spread: Array  # NaN where only one run logged


def mean_curve(runs: Sequence[RunResult], curves: Curves, metric: str, over: str = STEP) -> MeanCurve:
    """Average the finished runs. With none, take the furthest run, as a mean would jump where each ends.

    Over time or dollars, each step is placed at its mean. Over a counter, the runs are averaged at equal counts.
    """
    finished = [run for run in runs if run.state is State.DONE]
    chosen = finished or [max(runs, key=lambda run: len(curves[run.id].steps))]
    each = [curves[run.id].numbers(metric) for run in chosen]
    places = [curves[run.id].at(over, steps) for run, (steps, _) in zip(chosen, each, strict=True)]
    if over not in (STEP, TIME, DOLLARS):
        each = _at_equal_counts(places, [values for _, values in each])
    logged, values = map(np.concatenate, zip(*each, strict=True))
    steps, index, counts = np.unique(logged, return_inverse=True, return_counts=True)
    with np.errstate(all="ignore"):
        mean = np.bincount(index, values) / counts
        spread = np.sqrt(np.bincount(index, (values - mean[index]) ** 2) / (counts - 1))
    if over in (TIME, DOLLARS):
        steps = np.bincount(index, np.concatenate(places)) / counts
    return MeanCurve(steps, drawable(mean), drawable(spread))


def _at_equal_counts(counters: list[Array], values: list[Array]) -> list[tuple[Array, Array]]:
    """Interpolate each run at all the runs' counts within its own range. Of several values at one count, the last."""
    lasts = [np.isfinite(one) & (one != np.append(one[1:], np.inf)) for one in counters]
    shared = np.unique(np.concatenate([one[last] for one, last in zip(counters, lasts, strict=True)]))
    found = [(shared[:0], np.empty(0))]
    for counter, own, last in zip(counters, values, lasts, strict=True):
        if last.any():
            within = shared[(counter[last][0] <= shared) & (shared <= counter[last][-1])]
            found.append((within, np.interp(within, counter[last], own[last])))
    return found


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
