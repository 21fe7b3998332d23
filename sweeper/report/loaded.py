"""Holds what `sweeper.load` returns."""

import math
import os
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sweeper.errors import SweeperError
from sweeper.model import label
from sweeper.report.figures.series import read_curves
from sweeper.report.ranking.leaderboard import final_value, metric_names, ranked
from sweeper.report.tables import configs_table, curves_table, runs_table
from sweeper.store import run_files
from sweeper.store.literals import unpack
from sweeper.store.placeholders import fill
from sweeper.store.results import Results

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class FinishedRun:
    id: str
    params: dict[str, Any]  # the varied keys, dotted
    config: dict[str, Any] = field(repr=False)  # whole and nested; a secret stays a placeholder
    metrics: dict[str, Any]
    note: str  # as in `runs()`
    _dir: Path = field(repr=False)
    _mismatch: str | None = field(repr=False)
    _doubt: str | None = field(repr=False)

    @property
    def dir(self) -> Path:
        """Return its `sweeper.run_dir()`. It raises a SweeperError if the files there are not this result's."""
        name = label(self.params) or self.id
        if self._mismatch:
            raise SweeperError(f"Run {name} {self._mismatch}\nWhat it has now is in {self._dir}.")
        if self._doubt:
            warnings.warn(f"Run {name} {self._doubt}", stacklevel=2)
        return self._dir


class Loaded:
    """Holds a sweep's results, as `sweeper.load` returns them."""

    def __init__(self, results: Results) -> None:
        self._results = results

    def runs(self) -> "pd.DataFrame":
        """Return a row per run: `run_id`, `state`, the varied keys, final metrics (once done) and `cost_usd`."""
        return runs_table(self._results, ranked(self._results)).frame()

    def curves(self) -> "pd.DataFrame":
        """Return a row per step of every run, done or not: `run_id`, `step`, the varied keys and the metrics."""
        return curves_table(self._results, read_curves(self._results)).frame()

    def summary(self) -> "pd.DataFrame":
        """Return a row per config, best first: its means over the repeats, and how it compares with the best."""
        return configs_table(self._results, ranked(self._results)).frame()

    def pareto(self) -> "pd.DataFrame":
        """Return the rows of `summary` that are on the front of a search's objectives. With one, that is the best."""
        ranking = ranked(self._results)
        best = [config for config in ranking.configs if config.is_tied or config is ranking.best]
        chosen = set(map(id, ranking.front or (best if ranking.best else [])))
        rows = [at for at, config in enumerate(ranking.configs) if id(config) in chosen]
        return configs_table(self._results, ranking).frame().iloc[rows].reset_index(drop=True)

    def best(self, k: int = 1) -> list[FinishedRun]:
        """Return the `k` finished runs with the best values, best first, or as many as have a finite one.

        Each run counts by its own value, and only if it keeps a search's constraints.
        For the best config over its seeds, see `summary`.
        """
        if k < 1:
            raise ValueError(f"best() needs a k of 1 or more, not {k!r}.")
        results, ranking = self._results, ranked(self._results)
        if (logged := metric_names(results)) and ranking.metric not in logged:
            raise ValueError(
                f"{results.name} has no metric to rank by. Set sweeper.metric.name to one of: {', '.join(logged)}."
            )
        within = (run for run in results.runs if not ranking.goals.broken(run.metrics))
        values = [(final_value(run, ranking.metric), run) for run in within]
        finite = [(value, run) for value, run in values if value is not None and math.isfinite(value)]
        finite.sort(key=lambda pair: pair[0], reverse=ranking.goal == "maximize")
        way = results.grid.get("root_from_folder")
        root = results.grid["root"]
        if way and not os.path.exists(root):  # the project has moved, with its sweeps
            root = os.path.normpath(results.folder.path / way)
        found = []
        for _, run in finite[:k]:
            own = results.folder.run_dir(run.id)
            params, config = unpack(fill([run.run.params, run.run.config], str(own), root, (), {}))
            files = own, run_files.mismatch(results, run), run_files.doubt(run)
            note = ", ".join(ranking.basis.marks(run))
            found.append(FinishedRun(run.id, params, config, dict(run.metrics), note, *files))
        return found

    def __repr__(self) -> str:
        runs = len(self._results.runs)
        return f"<sweep {self._results.name}: {runs} runs; see .summary(), .best(), .runs() and .curves()>"
