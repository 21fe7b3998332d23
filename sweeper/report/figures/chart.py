"""Describes the figure and the mean curves as plain data, which matplotlib and the page both draw.

Every point is one config. An axis that is not on x becomes a colour, a panel or more lines, never a mean.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sweeper.formatting import count
from sweeper.model import State
from sweeper.report.figures.scales import Scale, scale, shades, spans_decades
from sweeper.report.figures.series import DOLLARS, TIME, Array, Curves, drawable, mean_curve, over_label, thin
from sweeper.report.figures.view import PlotSpec
from sweeper.report.ranking.comparable import is_extended
from sweeper.report.ranking.leaderboard import Config, summarize
from sweeper.report.values import Key, distinct, is_number, key, shorten, show, show_params
from sweeper.store.series.curves import plain_name

MAX_PANELS = 12
_MAX_LEGEND = 16
_MAX_CURVES = 500
_CURVE_POINTS = 60_000


@dataclass
class Polyline:
    """Holds all the lines of one colour in one panel, with NaN between them."""

    colour: str
    x: list[float] = field(default_factory=list)
    y: list[float] = field(default_factory=list)
    spread: list[float] = field(default_factory=list)
    configs: list[Config | None] = field(default_factory=list)

    def add(self, x: Array, y: Array, spread: Array, configs: Sequence[Config]) -> None:
        self.x += [*x.tolist(), math.nan]
        self.y += [*y.tolist(), math.nan]
        self.spread += [*spread.tolist(), math.nan]
        self.configs += [*configs, None]

    def banded(self, joined: bool) -> Array:
        """Return which points show their spread as a band. That takes a neighbour, and the others get a bar."""
        known: Array = np.isfinite(np.array([self.x, self.y, self.spread])).all(axis=0) & joined
        return known & (np.roll(known, 1) | np.roll(known, -1))


@dataclass(frozen=True)
class Panel:
    title: str
    x: Scale
    lines: list[Polyline]
    joined: bool


@dataclass(frozen=True)
class Chart:
    y: Scale
    panels: list[Panel]
    legend_title: str
    legend: list[tuple[str, str]]  # text and colour
    caption: str
    over_steps: bool


def split(configs: Sequence[Config], axes: Sequence[str]) -> list[list[Config]]:
    """Group the configs that agree on these axes, in the order of the axes' values."""
    order = {a: {key(v): i for i, v in enumerate(distinct(c.params[a] for c in configs))} for a in axes}
    groups: dict[tuple[int, ...], list[Config]] = {}
    for config in configs:
        groups.setdefault(tuple(order[a][key(config.params[a])] for a in axes), []).append(config)
    return [groups[place] for place in sorted(groups)]


def title(config: Config, axes: Sequence[str]) -> str:
    return shorten(show_params({axis: config.params[axis] for axis in axes}), 60)


def other_axes(view: PlotSpec) -> list[str]:
    """Return the axes that vary at one value of x, which leaves out those that are zipped with x."""
    if view.along is None:
        return view.axes
    along = len(split(view.configs, [view.along]))
    return [a for a in view.axes if a in view.group_by or len(split(view.configs, [view.along, a])) > along]


class Colours:
    def __init__(self, configs: Sequence[Config], axes: Sequence[str], others: Sequence[str]) -> None:
        firsts = [group[0] for group in split(configs, axes)]
        ordered = len(axes) == 1 and all(is_number(config.params[axes[0]]) for config in firsts)
        # An axis that is zipped with these needs no panel of its own.
        zipped = [a for a in others if a not in axes and len(split(configs, [*axes, a])) == len(firsts)]
        self.axes = axes = [*axes, *zipped]
        self._shades = dict(zip(map(self._key, firsts), shades(len(firsts), ordered), strict=True))
        if len(firsts) > _MAX_LEGEND:  # A few entries can stand for a ramp of numbers, but not for text.
            firsts = [firsts[round(at)] for at in np.linspace(0, len(firsts) - 1, 8)] if ordered else []
        texts = [", ".join(shorten(show(c.params[axis]), 28) for axis in axes) for c in firsts]
        self.legend = list(zip(texts, map(self.of, firsts), strict=True)) if axes else []

    def of(self, config: Config) -> str:
        return self._shades[self._key(config)]

    def _key(self, config: Config) -> tuple[Key, ...]:
        return tuple(key(config.params[axis]) for axis in self.axes)


def figure(view: PlotSpec, curves: Curves) -> Chart | None:
    """Return the chart of the final metric against x, or None until some run has finished with a value."""
    if view.x is None:
        return over_steps(view, curves) or _final(view, [""])
    return _final(view, view.scattered or [view.x])


def _final(view: PlotSpec, xs: list[str]) -> Chart | None:
    others = [] if view.scattered else other_axes(view)
    few = len(split(view.configs, others)) <= 6
    colours = Colours(view.configs, view.group_by or (others if few else others[:1]), others)
    panel_axes, rest = _panel_axes(view.configs, [axis for axis in others if axis not in colours.axes])
    panels = []
    for x in xs[:MAX_PANELS]:
        x_scale, place = _x_scale(view, x)
        joined = x_scale.ordered and not view.scattered
        for configs in split(_with_axis(view, x), panel_axes):
            lines: dict[str, Polyline] = {}
            members = _lines(configs, [*colours.axes, *rest])
            for number, group in enumerate(members):
                group.sort(key=lambda config: (math.isnan(at := place(config)), at))
                # Lines are set side by side, so that the error bars of one category do not cover each other.
                dodge = 0 if x_scale.ordered else (number - (len(members) - 1) / 2) * 0.5 / (len(members) + 1)
                points = drawable(
                    np.array([(place(c) + dodge, c.mean, c.spread) for c in group], dtype=float)
                )
                colour = colours.of(group[0])
                lines.setdefault(colour, Polyline(colour)).add(
                    points[:, 0], points[:, 1], points[:, 2], group
                )
            panels.append(Panel(title(configs[0], panel_axes), x_scale, list(lines.values()), joined))
    notes = [_averaging(view)]
    if not view.scattered and (along := [a for a in view.axes if a not in others and a not in xs]):
        notes.append(f"Also changing along each line: {', '.join(along)}.")
    if view.scattered:
        notes.append("Each point is one config of a search, so the other axes vary too.")
    if any(config.count and config.caveat for config in view.configs):
        notes.append("Hollow points leave out runs that are unfinished, failed or NaN.")
    if missing := sum(not config.count for config in view.configs):
        notes.append(f"Not drawn: {count(missing, 'config')} with no finite final value.")
    return _chart(view, panels, colours, rest, notes, over_steps=False)


def _with_axis(view: PlotSpec, x: str) -> list[Config]:
    return [config for config in view.configs if x not in view.axes or config.has(x)]


def _x_scale(view: PlotSpec, x: str) -> tuple[Scale, Callable[[Config], float]]:
    if not x:
        return Scale("", ticks=[(0, "")], ordered=False), lambda config: 0.0
    if x in view.axes:
        found = scale(x, [config.params[x] for config in _with_axis(view, x)])
        return found, lambda config: found.place(config.params[x])
    means = {id(config): summarize(config.params, config.runs, x).mean for config in view.configs}
    measured = scale(x, [mean for mean in means.values() if is_number(mean)])
    return measured, lambda c: measured.place(means[id(c)]) if is_number(means[id(c)]) else math.nan


def _lines(configs: Sequence[Config], axes: Sequence[str]) -> list[list[Config]]:
    return [
        [config for config in group if config.older == older]
        for group in split(configs, axes)
        for older in sorted({config.older for config in group})
    ]


def over_steps(view: PlotSpec, curves: Curves) -> Chart | None:
    """Return the chart of the metric over the step or the view's counter, with a line for each config."""
    metric = view.ranking.metric
    if metric is None:
        return None
    place = {run.id: rank for rank, config in enumerate(view.ranking.configs) for run in config.runs}
    logged = [c for c in view.configs if any(len(curves[run.id].steps) > 1 for run in c.runs)]
    shown = sorted(logged, key=lambda config: place[config.runs[0].id])[:_MAX_CURVES]
    means = {id(config): mean_curve(config.runs, curves, metric, view.over) for config in shown}
    shown = [config for config in logged if id(config) in means and len(means[id(config)].steps) > 1]
    if not shown:
        return None
    others: list[str] = []
    if not view.scattered:
        others = view.axes if view.x is None else other_axes(view)
    coloured = [view.along] if view.along and view.x else view.group_by or view.axes[:1]
    colours = Colours(shown, coloured, others)
    panel_axes, rest = _panel_axes(shown, [axis for axis in others if axis not in colours.axes])
    panels = []
    for configs in split(shown, panel_axes):
        lines: dict[str, Polyline] = {}
        for config in configs:
            curve, colour = means[id(config)], colours.of(config)
            kept = thin(curve.mean, min(2000, _CURVE_POINTS // len(shown)))
            line = lines.setdefault(colour, Polyline(colour))
            line.add(curve.steps[kept], curve.mean[kept], curve.spread[kept], [config] * len(kept))
        panels.append(
            Panel(title(configs[0], panel_axes), Scale(over_label(view.over)), list(lines.values()), True)
        )
    notes = [_averaging(view)]
    if view.over in (TIME, DOLLARS) and notes[0]:
        notes.append(f"Each step is drawn at its mean {'time' if view.over == TIME else 'cost'}.")
    if any(run.state is not State.DONE for config in shown for run in config.runs):
        notes.append("Means are of finished runs; a config with none shows its furthest run.")
    if len(logged) > _MAX_CURVES:
        notes.append(f"The best {_MAX_CURVES} of {len(logged):,} configs.")
    return _chart(view, panels, colours, rest, notes, over_steps=True)


def _panel_axes(configs: Sequence[Config], axes: list[str]) -> tuple[list[str], list[str]]:
    """Split the axes into those that get panels, as many as fit, and those that get more lines."""
    taken: list[str] = []
    for axis in axes:
        if len(split(configs, [*taken, axis])) <= min(MAX_PANELS, len(configs) // 2):
            taken.append(axis)
    return taken, [axis for axis in axes if axis not in taken]


def _averaging(view: PlotSpec) -> str:
    most = max((len(config.runs) for config in view.configs), default=0)
    if most < 2:
        return ""
    bound = "up to " if any(config.count < most for config in view.configs) else ""
    values = "seeds" if view.repeat == "seed" else f"values of {view.repeat}"
    return f"Mean ± standard deviation over {bound}{most} {values}."


def _chart(
    view: PlotSpec, panels: list[Panel], colours: Colours, rest: list[str], notes: list[str], over_steps: bool
) -> Chart | None:
    lines = [line for panel in panels for line in panel.lines]
    points: list[Any] = [y for line in lines for x, y in zip(line.x, line.y, strict=True) if x + y == x + y]
    if not points:
        return None
    if rest:
        notes.append(f"Each value of {', '.join(rest)} is drawn apart, in the same colour.")
    if colours.axes and not colours.legend:
        notes.append(f"Colours stand for {', '.join(colours.axes)}.")
    if extended := sum(map(is_extended, (run for config in view.configs for run in config.done))):
        notes.append(f"Includes {count(extended, 'run')} extended from a shorter length.")
    if any(config.older for config in view.configs):
        notes.append("Older runs of the same config are drawn apart, in the same colour.")
    y = Scale(
        plain_name(view.ranking.metric or "") if over_steps else view.ranking.title,
        spans_decades(np.array(points)),
    )
    return Chart(
        y, panels, ", ".join(colours.axes), colours.legend, " ".join(filter(None, notes)), over_steps
    )
