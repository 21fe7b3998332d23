"""Fill a sweep's report/ folder."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from sweeper.errors import SweeperError
from sweeper.report import page, tables
from sweeper.report.figures import chart, drawing
from sweeper.report.figures.chart import Chart
from sweeper.report.figures.heatmap import HeatMap
from sweeper.report.figures.series import Curves, check_counter, read_curves
from sweeper.report.figures.view import PlotSpec, choose
from sweeper.report.notices import footnote
from sweeper.report.paper import PLAIN, TableStyle, paper_table
from sweeper.report.ranking.comparison import Comparison
from sweeper.report.ranking.leaderboard import Ranking
from sweeper.report.ranking.source import Source
from sweeper.store.jsonl import swap_in
from sweeper.store.results import Results


@dataclass(frozen=True)
class Written:
    page: Path
    figure: Path | None  # the PNG; None until there is something to draw
    ranking: Ranking


def write_report(
    results: Results,
    x: str | None = None,
    y: str | None = None,
    group_by: Sequence[str] | None = None,
    over: str | None = None,
    style: TableStyle = PLAIN,
) -> Written:
    view = choose(results, x, y, group_by, over)
    curves = read_curves(results)
    check_counter(curves, view.over)
    shown = page.SweepPage(results, view.ranking, curves, view)
    figure, heat, environments = shown.figure, shown.heat, shown.environments
    files = _ReportFiles(results.folder.report, f"sweeper report {results.folder.path}")
    files.put("environment.json", environments.json())
    files.put_results(results, view, curves, figure, heat, footnote(results, environments), style)
    return files.finish(page.render(shown, files.names), view)


def write_comparison(
    comparison: Comparison,
    x: str | None = None,
    y: str | None = None,
    group_by: Sequence[str] | None = None,
    over: str | None = None,
    style: TableStyle = PLAIN,
) -> Written:
    """Write a report of several sweeps, in a folder of its own within the first one's report."""
    by_sweep = [comparison.axis] if x != comparison.axis else None
    view = choose(comparison, x, y, group_by or by_sweep, over)
    curves = comparison.read_curves()
    check_counter(curves, view.over)
    shown = page.Page(comparison, view.ranking, curves, view)
    figure = shown.figure
    others = re.sub(r"[^\w.+-]", "_", "+".join(one.folder.path.name for one in comparison.sweeps[1:]))
    directory = comparison.sweeps[0].folder.report / f"vs-{others[:60]}"
    files = _ReportFiles(directory, f"sweeper report {' '.join(comparison.names)}")
    files.put_results(comparison, view, curves, figure, None, comparison.footnote(), style)
    return files.finish(page.render_comparison(shown, files.names), view)


class _ReportFiles:
    def __init__(self, directory: Path, command: str) -> None:
        self._directory, self._command = directory, command
        self.names: list[str] = []

    def put_results(
        self,
        results: Source,
        view: PlotSpec,
        curves: Curves,
        figure: Chart | None,
        heat: HeatMap | None,
        note: str,
        style: TableStyle,
    ) -> None:
        """Write the tables and the pictures."""
        paper = paper_table(results, view.ranking, note, style)
        self.put("configs.csv", tables.configs_table(results, view.ranking).csv())
        self.put("configs.md", paper.markdown())
        self.put("configs.tex", paper.latex())
        self.put("runs.csv", tables.runs_table(results, view.ranking).csv())
        over_steps = None if figure and figure.over_steps else chart.over_steps(view, curves)
        for name, picture in (("figure", figure), ("heatmap", heat), ("curves", over_steps)):
            drawn = drawing.draw(picture, note) if picture else {}
            for suffix in ("png", "pdf"):
                self.put(f"{name}.{suffix}", drawn.get(suffix))
        self.names.append("curves.csv")
        self._curves = tables.curves_table(results, curves)

    def finish(self, html: bytes, view: PlotSpec) -> Written:
        self.put("index.html", html)
        self.put("curves.csv", self._curves.csv())  # last, as it is the slowest
        figure = self._directory / "figure.png" if "figure.png" in self.names else None
        return Written(self._directory / "index.html", figure, view.ranking)

    def put(self, name: str, data: bytes | None) -> None:
        """Write one file of the report. With no data, remove what an earlier report left."""
        path = self._directory / name
        try:
            if data is None:
                path.unlink(missing_ok=True)
            else:
                swap_in(path, data)
                self.names.append(name)
        except OSError as error:
            raise SweeperError(
                f"Cannot write the report to {path.parent}: {error.strerror}. The results are safe. "
                f"Put that right, then run: {self._command}"
            ) from None
