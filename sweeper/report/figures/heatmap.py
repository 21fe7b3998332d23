"""Describes the metric over axis × step, with a column per config and a panel per value of the other axes."""

from dataclasses import dataclass

import numpy as np

from sweeper.model import State
from sweeper.report.figures.chart import MAX_PANELS, other_axes, split, title
from sweeper.report.figures.scales import Scale, slotted
from sweeper.report.figures.series import Array, Curves, MeanCurve, mean_curve
from sweeper.report.figures.view import PlotSpec
from sweeper.report.values import distinct

_MAX_ROWS = 150
_MAX_COLUMNS = 256


@dataclass(frozen=True)
class HeatMap:
    metric: str
    x: Scale
    columns: list[object]  # the axis's values
    y: Scale
    rows: list[tuple[int, int]]  # the first and last step of each
    edges: Array  # around the rows, in steps finished: a log axis has no place for step 0
    panels: list[tuple[str, Array]]  # title, and values by row and column
    limits: tuple[float, float]  # of the colours
    minimize: bool
    caption: str


def heat_map(view: PlotSpec, curves: Curves) -> HeatMap | None:
    metric, along = view.ranking.metric, view.along
    configs = [config for config in view.configs if not config.older]
    if metric is None or along is None or view.scattered or not configs:
        return None
    columns = distinct(config.params[along] for config in configs)
    if not 2 <= len(columns) <= _MAX_COLUMNS:
        return None
    x, others = slotted(along, columns), other_axes(view)
    groups = [g for g in split(configs, others) if any(len(curves[r.id].steps) for c in g for r in c.runs)]
    shown = groups[:MAX_PANELS]
    means = [[(config, mean_curve(config.runs, curves, metric)) for config in group] for group in shown]
    steps = np.unique(np.concatenate([np.empty(0, int), *(c.steps for group in means for _, c in group)]))
    if len(steps) < 2:
        return None
    log = bool(steps[0] >= 0 and steps[-1] + 1 >= 50 * (steps[0] + 1))
    starts = steps
    if len(steps) > _MAX_ROWS:
        wanted = (np.geomspace if log else np.linspace)(
            steps[0] + 1, steps[-1] + 1, _MAX_ROWS, endpoint=False
        )
        starts = np.unique(steps[np.searchsorted(steps, wanted.round() - 1)])
    minimize = view.ranking.goal == "minimize"
    panels = []
    for group in means:
        cells = np.full((len(starts), len(columns)), np.nan)
        for config, curve in group:
            cells[:, int(x.place(config.params[along]))] = _column(curve, starts, minimize)
        panels.append((title(group[0][0], others), cells))
    if not any(np.isfinite(cells).any() for _, cells in panels):
        return None
    notes = []
    if any(len(config.runs) > 1 for config in configs):
        notes.append(f"Mean over {view.repeat}.")
    if any(run.state is not State.DONE for config in configs for run in config.runs):
        notes.append("A config with no finished run shows its furthest one.")
    if len(starts) < len(steps):
        notes.append(f"A cell that spans several steps shows the {'highest' if minimize else 'lowest'}.")
    if len(groups) > len(shown):
        notes.append(f"The first {len(shown)} of {len(groups):,} panels.")
    ends = np.append(steps[np.searchsorted(steps, starts[1:]) - 1], steps[-1])
    rows, edges = (
        list(zip(starts.tolist(), ends.tolist(), strict=True)),
        _edges(starts + 1.0, ends + 1.0, log),
    )
    limits = _limits([cells for _, cells in panels], minimize)
    y = Scale("steps finished", log)
    return HeatMap(metric, x, columns, y, rows, edges, panels, limits, minimize, " ".join(notes))


def _edges(firsts: Array, lasts: Array, log: bool) -> Array:
    """Return edges halfway between the rows, so that a run which logs rarely is drawn where it logged."""
    between = np.sqrt(lasts[:-1] * firsts[1:]) if log else (lasts[:-1] + firsts[1:]) / 2
    bottom = firsts[0] * lasts[0] / between[0] if log else firsts[0] + lasts[0] - between[0]
    return np.concatenate([[bottom], between, [lasts[-1] + firsts[-1] - between[-1]]])


def _limits(panels: list[Array], minimize: bool) -> tuple[float, float]:
    """Return the colour range, set by where the runs end. Untrained first steps would use up most colours."""
    sign = 1 if minimize else -1
    columns = [found for column in sign * np.hstack(panels).T if len(found := column[np.isfinite(column)])]
    values = np.concatenate(columns)
    worst = max(np.percentile([column[-1] for column in columns], 90), np.median(values))
    low, high = sorted(
        float(sign * end) for end in (values.min(), worst if worst > values.min() else values.max())
    )
    return low, high


def _column(curve: MeanCurve, starts: Array, minimize: bool) -> Array:
    """Return the worst value in each row, so that no spike is lost. A row with no step repeats the last."""
    column = np.full(len(starts), np.nan)
    if len(curve.steps):
        rows, firsts = np.unique(np.searchsorted(starts, curve.steps, "right") - 1, return_index=True)
        worst = (np.maximum if minimize else np.minimum).reduceat(curve.mean, firsts)
        column[rows[0] : rows[-1] + 1] = np.repeat(worst, np.diff(rows, append=rows[-1] + 1))
    return column
