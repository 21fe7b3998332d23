"""Builds the table of runs and the table of curves, as DataFrames and as CSV."""

import csv
import io
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import TYPE_CHECKING, Any

from sweeper.model import State
from sweeper.report.series import Curves, read_curves
from sweeper.store.results import Results

if TYPE_CHECKING:
    import pandas as pd

_OWN_COLUMNS = ("run_id", "state", "step", "cost_usd")
_PLAIN = {float, int, bool, type(None)}


class Loaded:
    """Holds a sweep's results, as `sweeper.load` returns them."""

    def __init__(self, results: Results) -> None:
        self._results = results

    def runs(self) -> "pd.DataFrame":
        """Return a row per run: `run_id`, `state`, the varied keys, final metrics (once done) and `cost_usd`."""
        return runs_table(self._results).frame()

    def curves(self) -> "pd.DataFrame":
        """Return a row per step of every run, done or not: `run_id`, `step`, the varied keys and the metrics."""
        return curves_table(self._results, read_curves(self._results)).frame()

    def __repr__(self) -> str:
        return f"<sweep {self._results.name}: {len(self._results.runs)} runs; see .runs() and .curves()>"


@dataclass(frozen=True)
class Table:
    header: list[str]
    rows: Iterable[Sequence[Any]]

    def frame(self) -> "pd.DataFrame":
        import pandas as pd  # It is slow to import, and the report does not need it.

        frame = pd.DataFrame(list(self.rows), columns=self.header)
        # A metric that no finished run has yet should still take part in arithmetic.
        return frame.astype(dict.fromkeys(frame.columns[frame.isna().all() & (len(frame) > 0)], float))

    def csv(self) -> bytes:
        data = io.BytesIO()
        text = io.TextIOWrapper(data, encoding="utf-8", errors="backslashreplace", newline="")
        writer = csv.writer(text)
        writer.writerow(map(_cell, self.header))
        writer.writerows([item if type(item) in _PLAIN else _cell(item) for item in row] for row in self.rows)
        text.flush()
        return data.getvalue()


def _cell(value: Any) -> str:
    if not isinstance(value, str):
        return json.dumps(value, ensure_ascii=False)
    # A spreadsheet would run these as formulas; the apostrophe marks them as text.
    formula = value.startswith(("\t", "\r", "\n")) or value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if formula else value


def runs_table(results: Results) -> Table:
    metrics = list(dict.fromkeys(name for run in results.runs for name in run.metrics))
    rows = (
        [
            run.id,
            run.state.value,
            *map(run.run.params.get, results.axes),
            *(run.metrics.get(name) if run.state is State.DONE else None for name in metrics),
            results.cost.run_usd(run.id),
        ]
        for run in results.runs
    )
    return Table(["run_id", "state", *_column_names(results.axes, metrics), "cost_usd"], rows)


def curves_table(results: Results, curves: Curves) -> Table:
    metrics = list(dict.fromkeys(name for curve in curves.values() for name in curve.columns))

    def rows() -> Iterator[Sequence[Any]]:
        for run in results.runs:
            curve = curves[run.id]
            params = [repeat(run.run.params.get(axis)) for axis in results.axes]
            logged = [
                curve.columns[name].tolist() if name in curve.columns else repeat(None) for name in metrics
            ]
            yield from zip(repeat(run.id), curve.steps.tolist(), *params, *logged)

    return Table(["run_id", "step", *_column_names(results.axes, metrics)], rows())


def _column_names(axes: list[str], metrics: list[str]) -> list[str]:
    """Return the columns' names. A taken name gets a prefix, but never displaces one that the user spelt so."""
    taken, spelt = dict.fromkeys(_OWN_COLUMNS), {*axes, *metrics}
    for prefix, names in (("config.", axes), ("metric.", metrics)):
        for name in names:
            column = name
            while column in taken or (column != name and column in spelt):
                column = prefix + column
            taken[column] = None
    return list(taken)[len(_OWN_COLUMNS) :]
