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
from sweeper.report.ranking.evidence import weigh
from sweeper.report.ranking.leaderboard import Ranking, final_value, metric_names, ranked
from sweeper.report.ranking.winner import winner
from sweeper.report.tables import configs_table, curves_table, runs_table
from sweeper.store import run_files
from sweeper.store.literals import unpack
from sweeper.store.placeholders import fill
from sweeper.store.results import Results, RunResult

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class FinishedRun:
    """Holds one run's `id`, `params` (the varied keys, dotted), whole `config`, final `metrics` and `note`."""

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
        """Return its `sweeper.run_dir()`.

        It raises a SweeperError if the files there are not this result's, because the run was cleaned or
        trained further.
        """
        name = label(self.params) or self.id
        if self._mismatch:
            raise SweeperError(f"Run {name} {self._mismatch}\nWhat it has now is in {self._dir}.")
        if self._doubt:
            warnings.warn(f"Run {name} {self._doubt}", stacklevel=2)
        return self._dir


@dataclass(frozen=True)
class BestConfig:
    """Holds the config that is ranked first.

    - `params` are its varied keys without the seed, and `config` is the whole config of its first run.
    - `mean` and `std` are those of `metric` over its finished `runs`. With one run, `std` is None.
    - `verdict` says whether it is really better than the others.
    - `note` says what the mean leaves out, and whether the metric is a guess.
    """

    params: dict[str, Any]
    config: dict[str, Any] = field(repr=False)
    metric: str
    mean: float
    std: float | None
    verdict: str
    note: str
    runs: list[FinishedRun] = field(repr=False)


class Loaded:
    """Holds a sweep's results, as `sweeper.load` returns them.

    In its tables, a key of yours that is named like one of sweeper's columns becomes `config.state` and so
    on. A metric with such a name, or with a varied key's, becomes `metric.step` and so on.
    """

    def __init__(self, results: Results) -> None:
        self._results = results

    def runs(self) -> "pd.DataFrame":
        """Return a row per run: `run_id`, `state`, the varied keys, final metrics (once done) and `cost_usd`.

        There is a `note` too if some run was extended or cannot be compared with the best.
        """
        return runs_table(self._results, ranked(self._results)).frame()

    def curves(self) -> "pd.DataFrame":
        """Return a row per step of every run, done or not: `run_id`, `step`, the varied keys and the metrics."""
        return curves_table(self._results, read_curves(self._results)).frame()

    def summary(self) -> "pd.DataFrame":
        """Return a row per config, best first: its means over the repeats, and how it compares with the best.

        The columns are `rank`, the varied keys but the `repeat` axis, `runs` (how many the mean is of),
        `steps`, each metric's mean and `METRIC_std`, the ranked metric's 95% interval as `ci_low` and
        `ci_high`, `versus_best`, `cost_usd` and `note`.
        """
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
        For the best config over its seeds, see `best_config`.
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
        return [self._finished(run, ranking) for _, run in finite[:k]]

    def best_config(self) -> BestConfig:
        """Return the config with the best mean over its seeds, which is the first row of `summary`.

        It raises a SweeperError where the ranking names no winner, as with a tie or a front.
        """
        ranking = ranked(self._results)
        best = winner(self._results, ranking)
        assert ranking.metric and best.mean is not None
        runs = [self._finished(run, ranking) for run in best.done]
        params = {key: value for key, value in runs[0].params.items() if key in best.params}
        note = ", ".join(filter(None, [best.note, "the metric is a guess" * ranking.guessed]))
        verdict = weigh(ranking).verdict
        return BestConfig(params, runs[0].config, ranking.metric, best.mean, best.spread, verdict, note, runs)

    def _finished(self, run: RunResult, ranking: Ranking) -> FinishedRun:
        results = self._results
        way = results.grid.get("root_from_folder")
        root = results.grid["root"]
        if way and not os.path.exists(root):  # the project has moved, with its sweeps
            root = os.path.normpath(results.folder.path / way)
        own = results.folder.run_dir(run.id)
        params, config = unpack(fill([run.run.params, run.run.config], str(own), root, (), {}))
        files = own, run_files.mismatch(results, run), run_files.doubt(run)
        note = ", ".join(ranking.basis.marks(run))
        return FinishedRun(run.id, params, config, dict(run.metrics), note, *files)

    def __repr__(self) -> str:
        runs = len(self._results.runs)
        methods = ".summary(), .best_config(), .best(), .runs() and .curves()"
        return f"<sweep {self._results.name}: {runs} runs; see {methods}>"
