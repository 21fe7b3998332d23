"""Renders index.html from assets/page.html, as one file with plotly.js and the data inside it."""

import base64
import gzip
import json
import time
from importlib import resources

import jinja2

from sweeper.formatting import count
from sweeper.report import advice, listings, plots
from sweeper.report.chart import Chart
from sweeper.report.environment import Environments
from sweeper.report.estimates import comparisons
from sweeper.report.heatmap import HeatMap
from sweeper.report.notices import notices, tally
from sweeper.report.series import Curves
from sweeper.report.timeline import timeline
from sweeper.report.values import shorten, show, show_number
from sweeper.report.view import View
from sweeper.store.results import Results


def render(
    results: Results,
    view: View,
    curves: Curves,
    figure: Chart | None,
    heat: HeatMap | None,
    environments: Environments,
    files: list[str],
) -> bytes:
    usage, explored = timeline(results), plots.explorer(results, view, curves)
    data = {
        "plots": {
            "figure": plots.chart_plots(figure) if figure else [],
            "heat": plots.heat_plots(heat) if heat else [],
            "timeline": [plots.timeline_plot(usage)] if usage else [],
        },
        "explorer": explored,
    }
    failures, failed = listings.failures(results)
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("sweeper.report", "assets"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"plural": count, "shorten": shorten, "show": show, "number": show_number}
    page = templates.get_template("page.html").render(
        results=results,
        tally=tally(results),
        written=time.strftime("%Y-%m-%d %H:%M %Z"),
        notices=notices(results, view.ranking, environments),
        ranking=view.ranking,
        figure=figure,
        explorer=explored,
        heat=heat,
        heat_colours=plots.heat_colours(heat) if heat else [],
        configs=listings.config_listing(results, view.ranking),
        runs=listings.run_listing(results, view.ranking),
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
        # Compressed, the data is a third of the size, and no text in it can end its <script>.
        data=base64.b64encode(gzip.compress(json.dumps(data, separators=(",", ":")).encode(), 4)).decode(),
        plotly=(resources.files("plotly") / "package_data" / "plotly.min.js").read_text(encoding="utf-8"),
    )
    return page.encode(errors="backslashreplace")
