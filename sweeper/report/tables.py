"""Builds the tables of configs, runs and curves, as DataFrames and as CSV."""

import csv
import io
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, repeat
from typing import TYPE_CHECKING, Any

from sweeper.model import State
from sweeper.report.figures.series import Array, Curves
from sweeper.report.ranking.evidence import interval, weigh
from sweeper.report.ranking.leaderboard import Ranking, metric_names, summarize
from sweeper.report.ranking.source import Source

if TYPE_CHECKING:
    import pandas as pd

_OWN_COLUMNS = ("run_id", "state", "step", "cost_usd")
_CONFIG_COLUMNS = ("rank", "runs", "steps", "ci_low", "ci_high", "versus_best", "cost_usd", "note")
_PLAIN = {float, int, bool, type(None)}


@dataclass(frozen=True)
class ResultsTable:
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


def configs_table(results: Source, ranking: Ranking) -> ResultsTable:
    """Return a row per config, best first. The ranked metric comes first, and the interval is of its mean."""
    axes = [axis for axis in results.axes if axis not in ranking.repeats]
    metrics = sorted(metric_names(results), key=lambda name: name != ranking.metric)
    rows = []
    for rank, (config, standing) in enumerate(zip(ranking.configs, weigh(ranking).standings, strict=True), 1):
        means = [summarize(config.params, config.runs, name) for name in metrics]
        partial = (
            f"{name} is of {one.count}"
            for name, one in zip(metrics, means, strict=True)
            if one.count and one.count != config.count
        )
        rows.append(
            [
                rank if config.count else None,
                *map(config.params.get, axes),
                config.count,
                config.steps,
                *(value for one in means for value in (one.mean, one.spread)),
                *(interval(config) or (None, None)),
                standing.value,
                sum(results.cost.run_usd(run.id) for run in config.runs),
                ", ".join(filter(None, [config.note, *partial, "older" * bool(config.older)])),
            ]
        )
    own = _column_names(axes, metrics, _CONFIG_COLUMNS)
    taken, figures = {*own, *_CONFIG_COLUMNS}, []
    for name in own[len(axes) :]:
        spread = f"{name}_std"
        while spread in taken:
            spread += "_"
        taken.add(spread)
        figures += [name, spread]
    return ResultsTable(["rank", *own[: len(axes)], "runs", "steps", *figures, *_CONFIG_COLUMNS[3:]], rows)


def runs_table(results: Source, ranking: Ranking) -> ResultsTable:
    """Return a row per run. It has a `note` only if some run cannot be compared with the best, or was extended."""
    notes = {run.id: note for run in results.runs if (note := ", ".join(ranking.basis.marks(run)))}
    metrics = list(dict.fromkeys(name for run in results.runs for name in run.metrics))
    rows = (
        [
            run.id,
            run.state.value,
            *map(run.run.params.get, results.axes),
            *(run.metrics.get(name) if run.state is State.DONE else None for name in metrics),
            results.cost.run_usd(run.id),
            *([notes.get(run.id, "")] if notes else []),
        ]
        for run in results.runs
    )
    last = ["cost_usd", *["note"] * bool(notes)]
    return ResultsTable(
        ["run_id", "state", *_column_names(results.axes, metrics, [*_OWN_COLUMNS, *last[1:]]), *last], rows
    )


def curves_table(results: Source, curves: Curves) -> ResultsTable:
    metrics = list(dict.fromkeys(name for curve in curves.values() for name in curve.columns))

    def rows() -> Iterator[Sequence[Any]]:
        for run in results.runs:
            curve = curves[run.id]
            params = [repeat(run.run.params.get(axis)) for axis in results.axes]
            logged = [
                _items(curve.columns[name]) if name in curve.columns else repeat(None) for name in metrics
            ]
            yield from zip(repeat(run.id), _items(curve.steps), *params, *logged)

    return ResultsTable(["run_id", "step", *_column_names(results.axes, metrics)], rows())


def _items(column: Array) -> Iterator[Any]:
    """Yield a column's values as Python's own, a few at a time."""
    return chain.from_iterable(column[at : at + 4096].tolist() for at in range(0, len(column), 4096))


def _column_names(axes: list[str], metrics: list[str], own: Sequence[str] = _OWN_COLUMNS) -> list[str]:
    """Return the columns' names. A taken name gets a prefix, but never displaces one that the user spelt so."""
    taken, spelt = dict.fromkeys(own), {*axes, *metrics}
    for prefix, names in (("config.", axes), ("metric.", metrics)):
        for name in names:
            column = name
            while column in taken or (column != name and column in spelt):
                column = prefix + column
            taken[column] = None
    return list(taken)[len(own) :]
