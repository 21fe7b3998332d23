"""Guides the controller through a search, a target and early stopping.

The folder is the only state: a new guide replays what was proposed and how it ended.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from sweeper.errors import SweeperError
from sweeper.model import Run, State, Sweep
from sweeper.search.asha import Asha
from sweeper.store.finals import Finals
from sweeper.store.folder import Folder
from sweeper.store.journal import History
from sweeper.store.remaining import reached, run_result

if TYPE_CHECKING:
    from sweeper.config import SearchSpace
    from sweeper.search.study import Draw, Study

_ENDED = (State.DONE, State.PRUNED, State.FAILED)
_RUNS_WITHOUT_METRIC = 3  # A search gives up when this many have finished and none had its metric.
_MOST_RUNS = 100_000
_MOST_COUNTED = 20_000  # points of a finite space, which are counted one by one


def _open(sweep: Sweep) -> tuple[SearchSpace, Study]:
    from sweeper.config import SearchSpace  # a plain grid's controller needs neither Hydra nor Optuna
    from sweeper.search.study import Study

    search, metric, space = sweep.settings.search, sweep.settings.metric, SearchSpace(sweep)
    assert search
    return space, Study(space.laws, search, metric.goal if metric else "minimize")


def _next(space: SearchSpace, study: Study, taken: set[str]) -> tuple[Run, Draw] | None:
    def make(values: Draw) -> Run | None:
        run = space.run(values, len(study))
        return None if run is None or run.id in taken else run

    if found := study.ask(make):
        taken.add(found[0].id)
        study.started(found[0].id, found[1])
    return found


def with_known_runs(sweep: Sweep) -> Sweep:
    """Draw the runs that depend on no result: all of a random search's, and the first of TPE's."""
    search = sweep.settings.search
    if not search or not sweep.recipe:
        return sweep
    count = search.runs or _MOST_RUNS
    if search.method == "tpe" or not search.runs:
        count = min(count, max(1, search.startup_runs))
    space, study = _open(sweep)
    runs, taken = list(sweep.runs), {run.id for run in sweep.runs}
    drawn: dict[str, Draw] = {}
    while len(drawn) < count and (found := _next(space, study, taken)):
        runs.append(found[0])
        drawn[found[0].id] = found[1]
    if not runs:
        raise SweeperError(f"{sweep.source}: sweeper.exclude drops every point. Remove one of its entries.")
    notes, total = list(sweep.notes), search.runs
    size = len(drawn) if len(drawn) < count else None
    if size is None and count != total:
        if (points := study.points(_MOST_COUNTED)) is not None:
            size = sum(space.point(point) is not None for point in points)
        elif not _next(space, study, taken):
            size = count
    if size is not None and (size < total if total else size == len(drawn)):
        notes.append(f"The search's space has only {size} points, and each runs once.")
        total = size
    more = None if total is None else total - len(drawn)
    recipe = sweep.recipe | {"drawn": drawn, "more": more}
    return replace(sweep, runs=tuple(runs), recipe=recipe, notes=tuple(notes))


def describe(sweep: Sweep) -> dict[str, Any] | None:
    """Describe a search for `plan`: how many runs it makes (None: until its target), and each axis in words."""
    search, recipe = sweep.settings.search, sweep.recipe
    if not search or not recipe:
        return None
    runs = None if recipe["more"] is None else len(sweep.runs) + recipe["more"]
    return {"method": search.method, "runs": runs, "space": recipe["words"]}


class SearchGuide:
    """Proposes and prunes runs for one session. `record` journals a proposal, and `warn` journals a note."""

    def __init__(
        self,
        sweep: Sweep,
        folder: Folder,
        record: Callable[[Run, dict[str, Any]], None],
        warn: Callable[[str], None],
    ) -> None:
        self._sweep, self._record, self._warn = sweep, record, warn
        self._metric, rule = sweep.settings.metric, sweep.settings.early_stop
        self._asha = Asha(rule, self._metric.goal) if rule and self._metric else None
        self._history = History(folder)
        self._finals = Finals(folder, self._metric.model_dump() if self._metric else None)
        self._runs = {run.id: run for run in sweep.runs}
        self._drawn: dict[str, Draw] = dict(sweep.recipe["drawn"]) if sweep.recipe else {}
        self._search: tuple[SearchSpace, Study] | None = None
        self._exhausted = False
        self._last_steps: set[int | None] = set()  # of the runs that ran to their end
        self._measured = 0
        self._without_metric: list[dict[str, Any]] = []  # the metrics of the runs that finished without ours
        self._reached: str | None = None
        if sweep.recipe:
            self._replay(sweep.recipe["more"] != 0)
        for run in self._runs.values():
            if self._history.state(run) in _ENDED:
                self._learn(run)
            elif self._asha and run.id in self._history.attempts:
                self._asha.keep(run.id, self._curve(run.id))

    def _replay(self, goes_on: bool) -> None:
        earlier = [one for one in self._history.proposed.values() if one[1]["space"] == self._sweep.space]
        if not goes_on and not earlier:
            return
        self._search = space, study = _open(self._sweep)
        for run, record in earlier:
            if run.id not in self._runs:
                # A key that is left out of ids, such as a path, may have been corrected since.
                fresh = space.run(study.values(record["draw"]), len(self._drawn))
                if fresh and fresh.config != run.config and self._history.state(run) is not State.DONE:
                    self._record(run := fresh, record)
                self._runs[run.id], self._drawn[run.id] = run, record["draw"]
        for run_id, draw in self._drawn.items():
            study.started(run_id, draw)

    def propose(self) -> tuple[Run, dict[str, Any]] | None:
        search = self._sweep.settings.search
        while search and self._search and not self._exhausted and not self._reached:
            if len(self._drawn) >= (search.runs or _MOST_RUNS):
                break
            if len(self._without_metric) >= _RUNS_WITHOUT_METRIC and not self._measured:
                raise SweeperError(f"{self._unmeasured()} The search stopped, with nothing to go by.")
            if (found := _next(*self._search, set(self._runs))) is None:
                self._exhausted = True
                self._record_size()
                self._warn(f"The search has tried all {len(self._drawn)} points of its space.")
                break
            run, self._drawn[run.id] = found[0], found[1]
            self._runs[run.id] = run
            record = {"space": self._sweep.space, "draw": found[1]}
            if self._history.state(run) not in _ENDED:
                return run, record
            self._record(run, record)  # an earlier grid or search in this folder has run it
            self._learn(run)
        return None

    def _record_size(self) -> None:
        """Journal the last proposal again with the space's size, so that no later session is started in vain."""
        if self._drawn:
            run_id, draw = list(self._drawn.items())[-1]
            self._record(
                self._runs[run_id], {"space": self._sweep.space, "draw": draw, "points": len(self._drawn)}
            )

    def keep(self, run_id: str, step: int) -> bool:
        if not self._asha or not self._asha.due(run_id, step):
            return True
        self._history.refresh()
        # A run that has got as far as a finished one is about to finish too.
        return self._asha.keep(run_id, self._curve(run_id)) or step in self._last_steps

    def ended(self, run_id: str) -> None:
        self._history.refresh()
        self._learn(self._runs[run_id])

    def enough(self) -> str | None:
        return self._reached

    def _learn(self, run: Run) -> None:
        if not self._metric or run.id not in self._history.attempts:
            return
        name, target, last = self._metric.name, self._metric.target, self._history.standing(run)[-1]
        result = self._finals.of(run_result(self._history, run))
        value = None if last.state is State.FAILED else _number(result.metrics.get(name))
        if self._asha:
            self._asha.keep(run.id, self._curve(run.id))
        if self._search and run.id in self._drawn:
            self._search[1].tell(run.id, value, (last.step or 0) if last.state is State.PRUNED else None)
        self._measured += value is not None
        if last.state is not State.DONE:
            return
        self._last_steps.add(last.step)
        if value is None:
            self._without_metric.append(last.metrics)
        elif reached(self._metric.model_dump(), [result]) is not None:
            self._reached = (
                f"{name} reached {value:g}, and the target was {target:g}, so no more runs were started."
            )

    def _curve(self, run_id: str) -> list[tuple[int, float]]:
        return self._finals.so_far(
            run_id, [attempt.name for attempt in self._history.attempts.get(run_id, [])]
        )

    def _unmeasured(self) -> str:
        assert self._metric
        name, logged = self._metric.name, ", ".join(list(self._without_metric[0])[:20])
        fix = (
            f"It has {logged}: set sweeper.metric.name to one of those."
            if logged
            else "Log, print or return it."
        )
        return f"{self._sweep.source}: the metric is {name}, and a finished run has no such number. {fix}"


def _number(value: Any) -> float | None:
    return float(value) if isinstance(value, int | float) else None


def guide(
    sweep: Sweep, folder: Folder, record: Callable[[Run, dict[str, Any]], None], warn: Callable[[str], None]
) -> SearchGuide | None:
    settings = sweep.settings
    aims = settings.metric is not None and settings.metric.target is not None
    return (
        SearchGuide(sweep, folder, record, warn) if settings.search or settings.early_stop or aims else None
    )
