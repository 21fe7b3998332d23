"""Builds the page's plotly.js figures. Each panel is a figure of its own, so that the page can wrap them."""

import html
import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from sweeper.report.figures.chart import Chart, Panel, Polyline
from sweeper.report.figures.heatmap import HeatMap
from sweeper.report.figures.scales import Scale, shades
from sweeper.report.figures.series import Array
from sweeper.report.figures.timeline import GanttChart
from sweeper.report.values import shorten, show, show_number

Plot = dict[str, Any]

_OUTCOME_COLOURS = {"done": "#0072b2", "running": "#56b4e9", "pruned": "#999999", "failed": "#c1272d"}
_INTERRUPTED = "#e69f00"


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
        "customdata": [config and config.runs[0].id for config in line.configs],  # what a click opens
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
