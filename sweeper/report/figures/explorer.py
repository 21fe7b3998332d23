"""Gives the zoomable plot its data: an index of the runs, and their curves, thinned. assets/curves.js draws it."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

import numpy as np

from sweeper.metrics.names import is_counter
from sweeper.model import short_names
from sweeper.report.figures.plots import numbers
from sweeper.report.figures.scales import shades
from sweeper.report.figures.series import (
    DOLLARS,
    STEP,
    TIME,
    Array,
    Curve,
    Curves,
    drawable,
    over_label,
    thin,
)
from sweeper.report.figures.view import PlotSpec
from sweeper.report.ranking.source import Source
from sweeper.report.values import distinct, is_number, key, shorten, show
from sweeper.store.results import RunResult

HINT = "Drag to zoom in, double-click to zoom out. Long curves are thinned to their highs and lows."
_MAX_RUNS = 1000
_MAX_METRICS = 12
_MAX_COUNTERS = 3
_NUMBERS = 800_000  # at most 4 MB once compressed. The ranked metric gets half


def index(
    results: Source, runs: Sequence[RunResult], metrics: list[str], counters: Sequence[str]
) -> dict[str, Any]:
    """Return what the controls offer, and a column for each thing that is known of these runs."""
    overs = dict.fromkeys([STEP, TIME, *[DOLLARS] * bool(results.cost.bill), *counters])
    names = zip(results.axes, short_names(tuple(results.axes)), strict=True)
    return {
        "metrics": metrics,
        "overs": [[over, over_label(over)] for over in overs],
        "axes": [_axis(name, short, results, runs) for name, short in names],
        "ids": [run.id for run in runs],
        "states": [run.state.value for run in runs],
    }


def _axis(name: str, short: str, results: Source, runs: Sequence[RunResult]) -> dict[str, Any]:
    """Return an axis's values and colours, and which of them each run has. In a search, a run may have none."""
    own = [key(run.run.params[name]) if name in run.run.params else None for run in runs]
    used, every = set(own), distinct(run.run.params[name] for run in results.runs if name in run.run.params)
    values = [value for value in every if key(value) in used]
    places = {key(value): place for place, value in enumerate(values)}
    return {
        "name": name,
        "short": short,
        "values": [shorten(show(value), 80) for value in values],
        "colours": shades(len(values), all(map(is_number, values))),
        "at": [one and places[one] for one in own],
    }


def series(
    curve: Curve, metric: str, overs: Sequence[str], most_points: int, window: Sequence[float] = ()
) -> dict[str, Any]:
    """Return a metric's values, and their places along each of `overs`. A `window` on the first gets more points.

    Smoothing the highs and lows of a thinned curve would misplace it. So each point that is kept also has the
    mean and the count of the finite values since the one before.
    """
    steps, values = curve.numbers(metric)
    kept = thin(values, most_points)
    if window:
        along = curve.at(overs[0], steps)
        within = np.flatnonzero((min(window) <= along) & (along <= max(window)))
        kept = np.union1d(kept, within[thin(values[within], most_points)])
    digits = _digits(drawable(values[kept]))
    places = {over: numbers(curve.at(over, steps[kept]).tolist(), 7) for over in overs if over != STEP}
    found = {"values": numbers(values[kept].tolist(), digits), "at": {STEP: steps[kept].tolist(), **places}}
    if len(kept) == len(values):
        return found
    starts, is_finite = np.append(0, kept[:-1] + 1), np.abs(values) < 1e150
    counts = np.add.reduceat(is_finite, starts)
    means = np.add.reduceat(np.where(is_finite, values, 0), starts) / np.maximum(counts, 1)
    return found | {"means": numbers(means.tolist(), digits), "counts": counts.tolist()}


def _digits(values: Array) -> int:
    """Return how many significant digits show a curve's shape: more, if it moves little for its size."""
    finite = values[np.isfinite(values)]
    moves = np.ptp(finite) if finite.size else 0
    return min(15, 5 + max(0, int(np.log10(np.abs(finite).max() / moves)))) if moves else 5


def embedded(results: Source, view: PlotSpec, curves: Curves) -> dict[str, Any] | None:
    """Return the index with the curves in it, for a page that has no server and must stay small."""
    logged = [run for config in view.ranking.configs for run in config.runs if len(curves[run.id].steps) > 1]
    runs = logged[:_MAX_RUNS]
    names = dict.fromkeys(name for run in runs for name in curves[run.id].columns)
    numeric = [name for name in names if any(len(curves[run.id].numbers(name)[0]) > 1 for run in runs)]
    metrics = sorted(numeric, key=lambda name: name != view.ranking.metric)[:_MAX_METRICS]
    if not metrics:
        return None
    counters = (
        name for name in numeric if is_counter(name) and all(curves[run.id].counts_up(name) for run in runs)
    )
    found = index(results, runs, metrics, [*islice(counters, _MAX_COUNTERS), view.over])
    overs = [over for over, _ in found["overs"]]
    points = _NUMBERS / (2 + len(overs)) / len(runs)
    shares = [1 / 2, *(1 / 2 / (len(metrics) - 1) for _ in metrics[1:])]
    notes = [HINT]
    if len(logged) > len(runs):
        notes.append(f"The page holds the best {len(runs):,} of {len(logged):,} runs.")
    if len(numeric) > len(metrics):
        notes.append(f"It holds {len(metrics)} of {len(numeric):,} metrics; --y picks another.")
    return found | {
        "series": [
            [series(curves[run.id], metric, overs, int(points * share)) for run in runs]
            for metric, share in zip(metrics, shares, strict=True)
        ],
        "over": view.over,
        "colour": view.along,
        "caption": " ".join([*notes, "curves.csv has every step."]),
    }
