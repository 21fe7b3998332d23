"""Renders a sweep's page from assets/: whole for the report, and a section at a time for the live page."""

import base64
import gzip
import json
import time
from functools import cache, cached_property
from importlib import resources
from typing import Any, Generic, TypeVar

import jinja2

from sweeper.formatting import count
from sweeper.report import advice, listings
from sweeper.report.environment import Environments, read_environments
from sweeper.report.estimates import EstimateCheck, comparisons
from sweeper.report.figures import chart, explorer, heatmap, plots
from sweeper.report.figures.parallel import parallel_plot
from sweeper.report.figures.plots import Plot
from sweeper.report.figures.progress import best_so_far, front_plot
from sweeper.report.figures.series import Curves
from sweeper.report.figures.timeline import GanttChart, timeline
from sweeper.report.figures.view import PlotSpec, plot_spec
from sweeper.report.notices import about_the_runs, about_the_sweep, tally
from sweeper.report.ranking.comparison import Comparison
from sweeper.report.ranking.evidence import Evidence, Interval, interval, weigh
from sweeper.report.ranking.importance import Importance, importance
from sweeper.report.ranking.leaderboard import Ranking
from sweeper.report.ranking.source import Source
from sweeper.report.values import shorten, show, show_number
from sweeper.store.results import Results

PLOTLY = ("plotly", "package_data/plotly.min.js")
RESULTS = ("figure", "tables", "importance", "curves")  # the sections that a comparison has too
DETAILS = ("heat", "timeline", "cost", "advice", "failures", "environment")
_Source = TypeVar("_Source", bound=Source)


@cache
def templates(*packages: str) -> jinja2.Environment:
    """Return the report's templates, after those in the assets/ of other packages."""
    found = jinja2.Environment(
        loader=jinja2.ChoiceLoader([jinja2.PackageLoader(one, "assets") for one in (*packages, __package__)]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    found.filters |= {"plural": count, "shorten": shorten, "show": show, "number": show_number}
    found.globals |= {"heat_colours": plots.heat_colours, "timeline_legend": plots.timeline_legend}
    return found


class Page(Generic[_Source]):
    """Holds what the sections of one sweep or several show. Each thing is worked out when it is first asked for."""

    most_rows = listings.MAX_ROWS

    def __init__(
        self, results: _Source, ranking: Ranking, curves: Curves, view: PlotSpec | None = None
    ) -> None:
        self.results, self.ranking, self.curves, self._view = results, ranking, curves, view

    def html(self, section: str) -> str:
        return getattr(templates().get_template("sections.html").module, section)(self)  # type: ignore[no-any-return]

    def data(self, section: str) -> dict[str, Any]:
        """Return what the script draws in a section: lists of plots by their name, or the `explorer`."""
        if section == "figure" and self.figure:
            return {"figure": plots.chart_plots(self.figure)}
        if section == "importance" and self.importance and self.parallel:
            return {"parallel": [self.parallel]}
        if section == "curves" and self.explorer:
            return {"explorer": self.explorer}
        return {}

    def rest_of(self, table: str) -> str:
        return f"{table}.csv has them all."

    @cached_property
    def view(self) -> PlotSpec:
        return self._view or plot_spec(self.results, self.ranking)

    @cached_property
    def evidence(self) -> Evidence:
        return weigh(self.ranking)

    @cached_property
    def figure(self) -> chart.Chart | None:
        return chart.figure(self.view, self.curves)

    @cached_property
    def explorer(self) -> dict[str, Any] | None:
        return explorer.embedded(self.results, self.view, self.curves)

    @cached_property
    def importance(self) -> Importance | None:
        return importance(self.ranking, bool(self.results.grid.get("space")))

    @cached_property
    def parallel(self) -> Plot | None:
        return parallel_plot(self.ranking)

    @property
    def configs(self) -> listings.Listing:
        return listings.config_listing(self.results, self.ranking, self.evidence.standings, self.most_rows)

    @property
    def runs(self) -> listings.Listing:
        return listings.run_listing(self.results, self.ranking, self.most_rows)


class SweepPage(Page[Results]):
    """Adds what only the page of a single sweep shows."""

    def data(self, section: str) -> dict[str, Any]:
        if section == "search" and self.search:
            return {"search": [self.search]}
        if section == "heat" and self.heat:
            return {"heat": plots.heat_plots(self.heat)}
        if section == "timeline" and self.timeline:
            return {"timeline": [plots.timeline_plot(self.timeline)]}
        return super().data(section)

    @property
    def notices(self) -> list[str]:
        return about_the_runs(self.results, self.ranking, self.ranking.basis.code)

    @property
    def interval(self) -> Interval | None:
        return interval(self.ranking.best) if self.ranking.best else None

    @cached_property
    def search(self) -> Plot | None:
        return front_plot(self.ranking) or best_so_far(self.results, self.ranking)

    @cached_property
    def heat(self) -> heatmap.HeatMap | None:
        return heatmap.heat_map(self.view, self.curves)

    @cached_property
    def timeline(self) -> GanttChart | None:
        return timeline(self.results)

    @property
    def cost_lines(self) -> list[tuple[str, str, float]]:
        return listings.cost_lines(self.results.cost)

    @property
    def estimates(self) -> list[EstimateCheck]:
        return comparisons(self.results)

    @property
    def advice(self) -> list[str]:
        return advice.of_sweep(self.results)

    @cached_property
    def failures(self) -> tuple[list[listings.Failure], int]:
        return listings.failures(self.results)

    @cached_property
    def environments(self) -> Environments:
        return read_environments(self.results)

    @property
    def setups(self) -> listings.Listing:
        return listings.environment_listing(self.environments)


def render(page: SweepPage, files: list[str]) -> bytes:
    results, sections = page.results, ("notices", "best", "search", *RESULTS, *DETAILS)
    own = {"title": results.name, "tally": tally(results), "notices": about_the_sweep(results)}
    return _whole("page.html", page, sections, files=files, **own)


def render_comparison(page: Page[Comparison], files: list[str]) -> bytes:
    comparison = page.results
    rows = [list(map(listings.Cell, (one.kind, one.name, *one.values))) for one in comparison.differences()]
    return _whole(
        "comparison.html",
        page,
        RESULTS,
        title=" against ".join(comparison.names),
        notices=comparison.notices(page.ranking),
        leaders=comparison.leaders(page.ranking),
        verdict=comparison.verdict(page.ranking),
        differences=listings.Listing(["in", "what", *comparison.names], rows, len(rows)),
        files=files,
    )


def _whole(template: str, page: Page[Any], sections: tuple[str, ...], **own: object) -> bytes:
    """Render a template and the sections after it, as one file with plotly.js and the data inside it."""
    data = {name: one for section in sections for name, one in page.data(section).items()}
    html = (
        templates()
        .get_template(template)
        .render(
            **own,
            page=page,
            sections=list(map(page.html, sections)),
            written=time.strftime("%Y-%m-%d %H:%M %Z"),
            # Compressed, the data is a third of the size, and no text in it can end its <script>.
            data=base64.b64encode(
                gzip.compress(json.dumps(data, separators=(",", ":")).encode(), 4)
            ).decode(),
            plotly=(resources.files(PLOTLY[0]) / PLOTLY[1]).read_text(encoding="utf-8"),
        )
    )
    return html.encode(errors="backslashreplace")
