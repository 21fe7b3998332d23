"""Draws charts and heat maps as PNG and PDF, at the width of a paper's text."""

import io
import math
import textwrap
import warnings
from collections.abc import Sequence
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from sweeper.report.figures.chart import Chart, Panel, Polyline
from sweeper.report.figures.heatmap import HeatMap
from sweeper.report.figures.scales import Scale
from sweeper.report.values import shorten

_DPI = 200
_MARKERS = "osD^vP"  # They tell lines apart in greyscale.
_STYLE: dict[str, Any] = {
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.labelsize": 10,
    "axes.linewidth": 0.7,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e6e6e6",
    "grid.linewidth": 0.6,
    "legend.edgecolor": "none",
    "legend.framealpha": 0.9,
    "pdf.fonttype": 42,  # journals refuse Type 3 fonts
    "text.parse_math": False,  # A $ in a name must not begin a formula.
}


def draw(picture: Chart | HeatMap, footnote: str) -> dict[str, bytes]:
    """Return the contents of the picture's files, by suffix."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # No user can act on warnings of missing glyphs and tight layouts.
        count = len(picture.panels)
        columns = 2 if count == 4 else min(count, 3 if count <= 9 else 4)
        rows = math.ceil(count / columns)
        width, height = (6.0, 3.7) if count == 1 else (2.0 + 2.3 * columns, 0.7 + 2.3 * rows)
        lines = textwrap.wrap(shorten(f"{picture.caption} {footnote}".strip(), 900), int(width * 17))
        foot = 0.13 * len(lines) + 0.05
        figure = Figure((width, height + foot), dpi=_DPI, layout="constrained")
        FigureCanvasAgg(figure)
        figure.text(0.01, 0.05 / (height + foot), "\n".join(lines), size=7, color="#666666", va="bottom")
        axes = [figure.add_subplot(rows, columns, number + 1) for number in range(count)]
        for index, panel in enumerate(axes):
            if index:
                panel.sharey(axes[0])
            panel.tick_params(which="both", labelleft=index % columns == 0)
        if isinstance(picture, Chart):
            _chart(figure, axes, picture)
        else:
            _heat_map(figure, axes, picture)
        for panel in axes[::columns]:
            panel.set_ylabel(shorten(picture.y.label, 40))
        # Lay out once, not once for each file: it is most of the time.
        engine: Any = figure.get_layout_engine()
        engine.set(rect=(0, foot / (height + foot), 1, height / (height + foot)))
        engine.execute(figure)
        figure.set_layout_engine(None)
        png, pdf = io.BytesIO(), io.BytesIO()
        figure.savefig(png, format="png", pil_kwargs={"compress_level": 3})
        figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
    return {"png": png.getvalue(), "pdf": pdf.getvalue()}


def _chart(figure: Figure, axes: Sequence[Axes], chart: Chart) -> None:
    few = not chart.over_steps and len(chart.legend) <= len(_MARKERS)
    markers = {colour: _MARKERS[index] for index, (_, colour) in enumerate(chart.legend) if few}
    if chart.y.log:
        axes[0].set_yscale("log")
    for ax, panel in zip(axes, chart.panels, strict=True):
        ax.grid(True)
        ax.set_title(shorten(panel.title, 36))
        for line in panel.lines:
            _line(ax, chart, panel, line, markers.get(line.colour, "o"))
        _x_axis(ax, panel.x, len(axes))
    _plain_ticks(axes[0].yaxis, chart.y)
    if chart.legend:
        marker = None if chart.over_steps else "o"
        handles = [Line2D([], [], color=c, marker=markers.get(c, marker), ms=4) for _, c in chart.legend]
        options: dict[str, Any] = {"title": textwrap.fill(shorten(chart.legend_title, 70), 24)}
        texts = [shorten(text, 36) for text, _ in chart.legend]
        if len(axes) == 1 and len(texts) <= 5 and max(map(len, texts)) <= 16:
            axes[0].legend(handles, texts, loc="best", **options)
        else:
            figure.legend(handles, texts, loc="outside right upper", fontsize=8, labelspacing=0.25, **options)


def _line(ax: Axes, chart: Chart, panel: Panel, line: Polyline, marker: str) -> None:
    x, y, spread = np.array(line.x), np.array(line.y), np.array(line.spread)
    crowded = sum(len(other.x) for other in panel.lines) > 120 * len(chart.panels) ** -0.5
    if panel.joined:
        ax.fill_between(x, y - spread, y + spread, color=line.colour, alpha=0.16, linewidth=0)
        ax.plot(x, y, color=line.colour, linewidth=1.0 if crowded else 1.6)
    if chart.over_steps:
        return
    alone = np.isfinite(spread) & ~line.banded(panel.joined)
    if alone.any():
        ax.vlines(x[alone], (y - spread)[alone], (y + spread)[alone], color=line.colour, linewidth=1.1)
    hollow = np.array([bool(config and config.caveat) for config in line.configs])
    size = (2.4 if crowded else 4) + (0 if panel.joined else 1.2)
    for chosen, face in ((~hollow, line.colour), (hollow, "white")):
        if chosen.any():
            ax.plot(x[chosen], y[chosen], marker, color=line.colour, markerfacecolor=face, ms=size, mew=0.9)


def _heat_map(figure: Figure, axes: Sequence[Axes], heat: HeatMap) -> None:
    columns = np.arange(len(heat.columns) + 1) - 0.5
    colours = matplotlib.colormaps["viridis" if heat.minimize else "viridis_r"]
    low, high = heat.limits
    if heat.y.log:
        axes[0].set_yscale("log")
    for ax, (title, cells) in zip(axes, heat.panels, strict=True):
        mesh = ax.pcolormesh(columns, heat.edges, cells, cmap=colours, vmin=low, vmax=high, rasterized=True)
        ax.set_title(shorten(title, 36))
        _x_axis(ax, heat.x, len(axes))
    _plain_ticks(axes[0].yaxis, heat.y)
    extend = "max" if heat.minimize else "min"
    figure.colorbar(mesh, ax=axes, label=shorten(heat.metric, 40), extend=extend, pad=0.02, aspect=25)


def _x_axis(ax: Axes, scale: Scale, panels: int) -> None:
    if scale.log:
        ax.set_xscale("log")
    ax.set_xlabel(shorten(scale.label, 36))
    _plain_ticks(ax.xaxis, scale)
    if scale.slots:
        ax.set_xlim(-0.5, len(scale.slots) - 0.5)
    if scale.ticks:
        room = 70 if panels == 1 else 34  # letters across a panel
        needed = len(scale.ticks) * (max(len(text) for _, text in scale.ticks) + 1)
        ticks = scale.ticks[:: math.ceil(needed / room)] if scale.ordered else scale.ticks
        slant: dict[str, Any] = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"}
        places, texts = zip(*ticks, strict=True)
        ax.set_xticks(places, texts, **(slant if needed > room and not scale.ordered else {}))


def _plain_ticks(axis: Axis, scale: Scale) -> None:
    """Label a log axis with ordinary numbers, as matplotlib's own labels are TeX."""
    if scale.log:
        low, high = axis.get_data_interval()
        narrow = low > 0 and high < 50 * low
        axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if narrow else (1,), numticks=8))
        axis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
        axis.set_minor_locator(ticker.NullLocator())
