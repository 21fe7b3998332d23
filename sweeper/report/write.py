"""Fill a sweep's report/ folder."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from sweeper.errors import SweeperError
from sweeper.report import chart, drawing, page, tables
from sweeper.report.environment import read_environments
from sweeper.report.heatmap import heat_map
from sweeper.report.notices import footnote
from sweeper.report.series import read_curves
from sweeper.report.view import choose
from sweeper.store.jsonl import swap_in
from sweeper.store.results import Results


@dataclass(frozen=True)
class Written:
    page: Path
    figure: Path | None  # the PNG; None until there is something to draw


def write_report(
    results: Results, x: str | None = None, y: str | None = None, group_by: Sequence[str] | None = None
) -> Written:
    view = choose(results, x, y, group_by)
    curves = read_curves(results)
    figure, heat = chart.figure(view, curves), heat_map(view, curves)
    over_steps = None if figure and figure.over_steps else chart.over_steps(view, curves)
    environments = read_environments(results)

    present = ["runs.csv", "curves.csv", "environment.json"]
    for name, picture in (("figure", figure), ("heatmap", heat), ("curves", over_steps)):
        drawn = drawing.draw(picture, footnote(results, environments)) if picture else {}
        for suffix in ("png", "pdf"):
            _put(results, f"{name}.{suffix}", drawn.get(suffix))
        present += [f"{name}.{suffix}" for suffix in drawn]
    _put(results, "index.html", page.render(results, view, curves, figure, heat, environments, present))
    _put(results, "environment.json", environments.json())
    _put(results, "runs.csv", tables.runs_table(results).csv())
    _put(results, "curves.csv", tables.curves_table(results, curves).csv())  # last, as it is the slowest
    return Written(results.folder.report / "index.html", results.folder.figure if figure else None)


def _put(results: Results, name: str, data: bytes | None) -> None:
    """Write one file of the report. With no data, remove what an earlier report left."""
    path = results.folder.report / name
    try:
        if data is None:
            path.unlink(missing_ok=True)
        else:
            swap_in(path, data)
    except OSError as error:
        raise SweeperError(
            f"Cannot write the report to {path.parent}: {error.strerror}. The results are safe. "
            f"Put that right, then run: sweeper report {results.folder.path}"
        ) from None
