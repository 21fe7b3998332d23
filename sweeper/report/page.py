"""Renders index.html from assets/, as one file with plotly.js and the data inside it."""

import base64
import gzip
import json
import time
from importlib import resources

import jinja2

from sweeper.formatting import count
from sweeper.report import advice, listings
from sweeper.report.environment import Environments
from sweeper.report.estimates import comparisons
from sweeper.report.figures import plots
from sweeper.report.figures.chart import Chart
from sweeper.report.figures.heatmap import HeatMap
from sweeper.report.figures.parallel import parallel_plot
from sweeper.report.figures.progress import best_so_far, front_plot
from sweeper.report.figures.series import Curves
from sweeper.report.figures.timeline import timeline
from sweeper.report.figures.view import PlotSpec
from sweeper.report.notices import notices, tally
from sweeper.report.ranking.comparison import Comparison
from sweeper.report.ranking.evidence import interval, weigh
from sweeper.report.ranking.importance import importance
from sweeper.report.ranking.source import Source
from sweeper.report.values import shorten, show, show_number
from sweeper.store.results import Results


def render(
    results: Results,
    view: PlotSpec,
    curves: Curves,
    figure: Chart | None,
    heat: HeatMap | None,
    environments: Environments,
    files: list[str],
) -> bytes:
    usage, best = timeline(results), view.ranking.best
    failures, failed = listings.failures(results)
    search = front_plot(view.ranking) or best_so_far(results, view.ranking)
    return _page(
        "page.html",
        results,
        view,
        curves,
        figure,
        {
            "heat": plots.heat_plots(heat) if heat else [],
            "timeline": [plots.timeline_plot(usage)] if usage else [],
            "search": [search] if search else [],
        },
        search=search,
        title=results.name,
        tally=tally(results),
        notices=notices(results, view.ranking, environments),
        interval=best and interval(best),
        verdict=weigh(view.ranking).verdict,
        heat=heat,
        heat_colours=plots.heat_colours(heat) if heat else [],
        timeline=usage,
        timeline_legend=plots.timeline_legend(usage) if usage else [],
        cost_lines=listings.cost_lines(results.cost),
        comparisons=comparisons(results),
        advice=advice.of_sweep(results),
        failures=failures,
        failed=failed,
        environments=environments,
        setups=listings.environment_listing(environments),
        files=files,
    )


def render_comparison(
    comparison: Comparison, view: PlotSpec, curves: Curves, figure: Chart | None, files: list[str]
) -> bytes:
    rows = [list(map(listings.Cell, (one.kind, one.name, *one.values))) for one in comparison.differences()]
    return _page(
        "comparison.html",
        comparison,
        view,
        curves,
        figure,
        {},
        title=" against ".join(comparison.names),
        notices=comparison.notices(view.ranking),
        leaders=comparison.leaders(view.ranking),
        verdict=comparison.verdict(view.ranking),
        differences=listings.Listing(["in", "what", *comparison.names], rows, len(rows)),
        files=files,
    )


def _page(
    template: str,
    results: Source,
    view: PlotSpec,
    curves: Curves,
    figure: Chart | None,
    own_plots: dict[str, list[plots.Plot]],
    **own: object,
) -> bytes:
    """Render a template, adding what results.html and frame.html need."""
    explored, parallel = plots.explorer(results, view, curves), parallel_plot(view.ranking)
    shared = {
        "figure": plots.chart_plots(figure) if figure else [],
        "parallel": [parallel] if parallel else [],
    }
    data = {"plots": shared | own_plots, "explorer": explored}
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("sweeper.report", "assets"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"plural": count, "shorten": shorten, "show": show, "number": show_number}
    page = templates.get_template(template).render(
        **own,
        results=results,
        written=time.strftime("%Y-%m-%d %H:%M %Z"),
        ranking=view.ranking,
        figure=figure,
        explorer=explored,
        importance=importance(view.ranking, bool(results.grid.get("space"))),
        parallel=parallel,
        configs=listings.config_listing(results, view.ranking),
        runs=listings.run_listing(results, view.ranking),
        # Compressed, the data is a third of the size, and no text in it can end its <script>.
        data=base64.b64encode(gzip.compress(json.dumps(data, separators=(",", ":")).encode(), 4)).decode(),
        plotly=(resources.files("plotly") / "package_data" / "plotly.min.js").read_text(encoding="utf-8"),
    )
    return page.encode(errors="backslashreplace")
