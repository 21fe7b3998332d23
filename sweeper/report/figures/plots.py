"""Builds the page's plotly.js figures. Each panel is a figure of its own, so that the page can wrap them."""

import html
import math
from collections.abc import Iterable
from itertools import islice
from typing import Any

import numpy as np

from sweeper.metrics.names import is_counter
from sweeper.report.figures.chart import Chart, Panel, Polyline
from sweeper.report.figures.heatmap import HeatMap
from sweeper.report.figures.scales import Scale, shades
from sweeper.report.figures.series import DOLLARS, STEP, TIME, Array, Curves, over_label, thin
from sweeper.report.figures.timeline import GanttChart
from sweeper.report.figures.view import PlotSpec
from sweeper.report.ranking.source import Source
from sweeper.report.values import distinct, is_number, key, shorten, show, show_number, show_params

Plot = dict[str, Any]

_OUTCOME_COLOURS = {"done": "#0072b2", "running": "#56b4e9", "pruned": "#999999", "failed": "#c1272d"}
_INTERRUPTED = "#e69f00"
_MAX_RUNS = 1000
_MAX_METRICS = 12
_MAX_COUNTERS = 3
_NUMBERS = 800_000  # at most 4 MB once compressed. The ranked metric gets half


def text(value: str) -> str:
    """Escape a string for plotly.js, which reads tags and links in every string that it shows."""
    return html.escape(shorten(value, 160), quote=False)


def numbers(values: Iterable[float], digits: int = 5) -> list[float | None]:
    return [float(f"{value:.{digits}g}") if abs(value) < 1e150 else None for value in values]


def chart_plots(chart: Chart) -> list[Plot]:
    x_range, y_axis = {}, _axis(chart.y)
    if len(chart.panels) > 1:
        lines = [line for panel in chart.panels for line in panel.lines]
        y = np.concatenate([line.y for line in lines])
        spread = np.nan_to_num(np.concatenate([line.spread for line in lines]))
        y_axis["range"] = _range(np.concatenate([y, y - spread, y + spread]), chart.y)
        if len({panel.x.label for panel in chart.panels}) == 1:  # a search has a panel for each axis
            x_range = {"range": _range(np.concatenate([line.x for line in lines]), chart.panels[0].x)}
    return [
        {
            "data": [trace for line in panel.lines for trace in _traces(chart, panel, line)],
            "layout": {"xaxis": x_range | _axis(panel.x, len(chart.panels)), "yaxis": y_axis},
        }
        for panel in chart.panels
    ]


def _axis(scale: Scale, panels: int = 1) -> Plot:
    axis: Plot = {"title": {"text": text(shorten(scale.label, 40))}, "type": "log" if scale.log else "linear"}
    if scale.ticks:
        ticks = scale.ticks[:: 2 if panels > 1 and scale.ordered and len(scale.ticks) > 8 else 1]
        axis |= {"tickvals": [at for at, _ in ticks], "ticktext": [text(label) for _, label in ticks]}
    elif scale.log and panels > 1:
        axis["nticks"] = 4  # more would run into one another
    if scale.slots:
        axis["range"] = [-0.5, len(scale.slots) - 0.5]
    return axis


def _range(reach: Array, scale: Scale) -> list[float] | None:
    """Return the ends of an axis that shows all these values, as plotly.js counts them."""
    reach = np.log10(reach[reach > 0]) if scale.log else reach[np.isfinite(reach)]
    margin = 0.05 * np.ptp(reach) if reach.size else 0
    return [reach.min() - margin, reach.max() + margin] if margin else None


def _traces(chart: Chart, panel: Panel, line: Polyline) -> list[Plot]:
    hover = [
        f"{text(config.label)}<br>{config.summary}"
        + (f"<br>leaves out {config.caveat}" if config.caveat else "")
        if config and not chart.over_steps
        else text(config.label if config else "")
        for config in line.configs
    ]
    trace: Plot = {
        "x": numbers(line.x, 12),
        "y": numbers(line.y),
        "text": hover,
        "hoverinfo": "x+y+text" if chart.over_steps else "text",
        "mode": "lines" if chart.over_steps else "lines+markers" if panel.joined else "markers",
        "line": {"color": line.colour, "width": 2},
    }
    if not chart.over_steps:
        faces = ["#fff" if config and config.caveat else line.colour for config in line.configs]
        trace["marker"] = {"color": faces, "size": 6, "line": {"color": line.colour, "width": 1.2}}
        bars = numbers(np.where(line.banded(panel.joined), np.nan, line.spread))
        trace["error_y"] = {"array": bars, "color": line.colour, "thickness": 1.2, "width": 0}
    return [_band(line, chart.y.log), trace] if panel.joined else [trace]


def _band(line: Polyline, log: bool) -> Plot:
    """Return the band of a line's spread, as a closed shape for each unbroken stretch."""
    x, y, spread = np.array(line.x), np.array(line.y), np.array(line.spread)
    low = np.where(log & (y <= spread), y, y - spread)
    banded = np.flatnonzero(line.banded(True))
    xs: list[float] = []
    ys: list[float] = []
    for part in np.split(banded, np.flatnonzero(np.diff(banded) > 1) + 1):
        xs += [*x[part], *x[part[::-1]], math.nan]
        ys += [*(y + spread)[part], *low[part[::-1]], math.nan]
    shape = {"mode": "none", "fill": "toself", "fillcolor": line.colour + "29", "hoverinfo": "skip"}
    return {"x": numbers(xs, 12), "y": numbers(ys), **shape}


def heat_colours(heat: HeatMap) -> list[str]:
    return shades(9, ordered=True)[:: 1 if heat.minimize else -1]


def heat_plots(heat: HeatMap) -> list[Plot]:
    rows = [f"step {first}" if first == last else f"steps {first} to {last}" for first, last in heat.rows]
    return [
        {
            "data": [
                {
                    "type": "heatmap",
                    "x": list(range(len(heat.columns))),
                    "y": heat.edges.tolist(),
                    "z": [numbers(row, 4) for row in cells.tolist()],
                    "zmin": heat.limits[0],
                    "zmax": heat.limits[1],
                    "colorscale": [[at / 8, colour] for at, colour in enumerate(heat_colours(heat))],
                    "showscale": False,
                    "hoverinfo": "text",
                    "hoverongaps": False,
                }
            ],
            "layout": {
                "xaxis": _axis(heat.x, len(heat.panels)) | {"showgrid": False},
                "yaxis": _axis(heat.y) | {"showgrid": False},
            },
            # The page joins these into each cell's text, which would be large if it were stored.
            "cells": {"rows": rows, "columns": [text(f"{heat.x.label}={show(v)}") for v in heat.columns]},
        }
        for _, cells in heat.panels
    ]


def timeline_legend(timeline: GanttChart) -> list[tuple[str, str]]:
    outcomes = dict.fromkeys(bar.outcome for bar in timeline.bars)
    return [(outcome, _OUTCOME_COLOURS.get(outcome, _INTERRUPTED)) for outcome in outcomes]


def timeline_plot(timeline: GanttChart) -> Plot:
    longest = max(bar.end for bar in timeline.bars)
    unit, seconds = (
        ("hours", 3600) if longest > 7200 else ("minutes", 60) if longest > 180 else ("seconds", 1)
    )
    traces = []
    for outcome, colour in timeline_legend(timeline):
        bars = [bar for bar in timeline.bars if bar.outcome == outcome]
        spans: Array = np.array([(bar.start, bar.end - bar.start) for bar in bars]) / seconds
        traces.append(
            {
                "type": "bar",
                "orientation": "h",
                "base": numbers(spans[:, 0], 7),
                "x": numbers(spans[:, 1]),
                "y": numbers(bar.middle for bar in bars),
                "width": numbers(bar.height for bar in bars),
                "hovertext": [
                    f"{text(bar.label)}<br>{bar.reason}, {show_number(length, 3)} {unit}"
                    for bar, length in zip(bars, spans[:, 1], strict=True)
                ],
                "hoverinfo": "text",
                "marker": {"color": colour, "line": {"color": "#fff", "width": 0.6 * (len(bars) < 500)}},
            }
        )
    lanes = timeline.lanes
    dotted = {"type": "line", "yref": "paper", "y0": 0, "y1": 1, "line": {"dash": "dot", "width": 1}}
    layout = {
        "barmode": "overlay",
        "height": 70 + len(lanes) * (90 if len(lanes) < 5 else 40),
        "xaxis": {"title": {"text": f"{unit} of running"}},
        "yaxis": {
            "tickvals": [lane + 0.5 for lane in range(len(lanes))],
            "ticktext": [f"{text(shorten(name, 18))}<br>{text(shorten(kind, 24))}" for name, kind in lanes],
            "range": [len(lanes), 0],
            "showgrid": False,
            "fixedrange": True,
        },
        "shapes": [dotted | {"x0": at / seconds, "x1": at / seconds} for at in timeline.restarts],
    }
    return {"data": traces, "layout": layout}


def explorer(results: Source, view: PlotSpec, curves: Curves) -> dict[str, Any] | None:
    """Return every run's curves for the zoomable plot, thinned so that the page stays small."""
    logged = [run for config in view.ranking.configs for run in config.runs if len(curves[run.id].steps) > 1]
    runs = logged[:_MAX_RUNS]
    names = dict.fromkeys(name for run in runs for name in curves[run.id].columns)
    numeric = [name for name in names if any(len(curves[run.id].numbers(name)[0]) > 1 for run in runs)]
    metrics = sorted(numeric, key=lambda name: name != view.ranking.metric)[:_MAX_METRICS]
    if not metrics:
        return None
    shares = [1 / 2, *(1 / 2 / (len(metrics) - 1) for _ in metrics[1:])]
    logged_counters = (
        name for name in numeric if is_counter(name) and all(curves[run.id].counts_up(name) for run in runs)
    )
    offered = [STEP, TIME, *[DOLLARS] * bool(results.cost.bill), *islice(logged_counters, _MAX_COUNTERS)]
    overs = list(dict.fromkeys([*offered, view.over]))
    points = _NUMBERS / (1 + len(overs)) / len(runs)
    records: list[dict[str, Any]] = []
    for run in runs:
        series = []
        for metric, share in zip(metrics, shares, strict=True):
            steps, values = curves[run.id].numbers(metric)
            kept = thin(values, int(points * share))
            others = [numbers(curves[run.id].at(over, steps[kept]).tolist(), 7) for over in overs[1:]]
            series.append([numbers(values[kept].tolist()), steps[kept].tolist(), *others])
        label = shorten(show_params(run.run.params), 160) or run.id
        records.append({"id": run.id, "state": run.state.value, "label": label, "series": series, "at": []})
    axes = []
    for axis in results.axes:
        values_of_axis = distinct(run.run.params.get(axis) for run in results.runs)
        index = {key(value): number for number, value in enumerate(values_of_axis)}
        places = [index[key(run.run.params.get(axis))] for run in runs]
        used = {place: number for number, place in enumerate(sorted(set(places)))}
        for record, place in zip(records, places, strict=True):
            record["at"].append(used[place])
        texts = [shorten(show(values_of_axis[place]), 80) for place in used]
        axes.append(
            {"name": axis, "values": texts, "colours": shades(len(used), all(map(is_number, values_of_axis)))}
        )
    notes = ["Drag to zoom in, double-click to zoom out. Long curves are thinned to their highs and lows."]
    if len(logged) > len(runs):
        notes.append(f"The page holds the best {len(runs):,} of {len(logged):,} runs.")
    if len(numeric) > len(metrics):
        notes.append(f"It holds {len(metrics)} of {len(numeric):,} metrics; --y picks another.")
    colour_by = results.axes.index(view.along) if view.along else 0
    caption = " ".join([*notes, "curves.csv has every step."])
    shown = {"overs": list(map(over_label, overs)), "over": overs.index(view.over), "colour_by": colour_by}
    return {"metrics": metrics, "axes": axes, "runs": records, "caption": caption} | shown
