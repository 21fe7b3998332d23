"""Builds the page's parallel coordinates: a line for each config, through its axes' values to its result.

It is drawn from plain lines, because plotly's own kind needs WebGL and tells nothing on hovering.
"""

from typing import Any

import numpy as np

from sweeper.report.figures.plots import Plot, numbers, text
from sweeper.report.figures.scales import Scale, scale, shades, spans_decades
from sweeper.report.figures.series import Array
from sweeper.report.ranking.leaderboard import Ranking
from sweeper.report.values import distinct, is_number, shorten, show_number

_MOST_LINES = 300
_MOST_AXES = 12
_MOST_TICKS = 12


def parallel_plot(ranking: Ranking) -> Plot | None:
    """Return the plot, with its caption, or None unless at least two axes vary among the ranked configs."""
    ranked = [one for one in ranking.configs if not one.not_finite and is_number(one.mean)]
    varied = ranked[0].params if ranked else ()
    shared = [axis for axis in varied if all(config.has(axis) for config in ranked)]
    axes = [axis for axis in shared if len(distinct(one.params[axis] for one in ranked)) > 1]
    if len(axes) < 2:
        return None
    chosen = np.unique(np.linspace(0, len(ranked) - 1, min(len(ranked), _MOST_LINES)).round().astype(int))
    configs = [ranked[at] for at in chosen]
    values: list[list[Any]] = [[one.params[axis] for one in configs] for axis in axes[:_MOST_AXES]]
    scales = [scale(axis, column) for axis, column in zip(axes, values, strict=False)]
    values.append([one.mean for one in configs])
    scales.append(Scale(ranking.title, spans_decades(np.array(values[-1]))))
    heights, ticks = zip(*map(_column, scales, values), strict=True)
    colours = shades(max(len(configs), 5), ordered=True)
    lines = [
        {
            "x": list(range(len(scales))),
            "y": numbers(column[at] for column in heights),
            "text": f"{text(config.label)}<br>{config.summary}",
            "hoverinfo": "text",
            "mode": "lines+markers",
            "marker": {"size": 4},
            "line": {"color": colours[at], "width": 1.2 if at else 3.5},
        }
        for at, config in enumerate(configs)
    ]
    label = {"showarrow": False, "xanchor": "left", "xshift": 5, "bgcolor": "rgba(255,255,255,0.8)"}
    layout = {
        "height": 380,
        "margin": {"l": 10, "r": 10, "t": 8, "b": 44},
        "xaxis": {
            "tickvals": list(range(len(scales))),
            "ticktext": [text(shorten(one.label, 28)) for one in scales],
            "range": [-0.15, len(scales) - 0.7],
            "gridcolor": "#9aa3b1",
            "showline": False,
        },
        "yaxis": {"visible": False, "range": [-0.05, 1.05]},
        "annotations": [
            label | {"x": x, "y": y, "text": text(name)} for x, own in enumerate(ticks) for y, name in own
        ],
    }
    caption = "A line is one config. The best is thick, and darker is better."
    if len(configs) < len(ranked):
        caption += f" Drawn: {len(configs)} of {len(ranked):,} configs, spread evenly over the ranking."
    if axes[_MOST_AXES:]:
        caption += f" Only the first {_MOST_AXES} axes are drawn."
    return {"data": lines[::-1], "layout": layout, "caption": caption}


def _column(own: Scale, values: list[Any]) -> tuple[Array, list[tuple[float, str]]]:
    """Return each value's height between 0 and 1, and the heights and texts of the ticks."""
    spaced, back = (np.log, np.exp) if own.log else (np.asarray, np.asarray)
    places = spaced(np.array([own.place(value) for value in values]))
    low, span = places.min(), np.ptp(places)
    if not span:
        return np.full(len(values), 0.5), [(0.5, own.ticks[0][1] if own.ticks else show_number(values[0]))]
    ticks = [(float((spaced(at) - low) / span), name) for at, name in own.ticks]
    even = [(float(at), show_number(float(back(low + at * span)), 3)) for at in np.linspace(0, 1, 5)]
    return (places - low) / span, ticks[:: -(-len(ticks) // _MOST_TICKS)] if ticks else even
