"""Finds the earlier runs that a search learns from, in its own folder and in those of `search.learn_from`."""

import math
import statistics
from bisect import bisect_left
from collections.abc import Container, Iterator
from dataclasses import replace
from typing import Any

from sweeper.config import SearchSpace
from sweeper.errors import SweeperError
from sweeper.formatting import count
from sweeper.model import Reason, Run, State, Sweep
from sweeper.project import used
from sweeper.report.values import measure
from sweeper.search.study import Draw, Hint, nearest
from sweeper.settings.search import GIVEN
from sweeper.store import grids
from sweeper.store.folder import Folder
from sweeper.store.goals import Goals
from sweeper.store.remaining import run_result, with_own_costs
from sweeper.store.results import Results, RunResult
from sweeper.store.series.finals import Finals
from sweeper.worker.proposing import exact_draw, start_draws

_Found = tuple[Draw, RunResult]
_FINAL = State.DONE, State.PRUNED


def with_earlier_runs(sweep: Sweep, folder: Folder) -> Sweep:
    """Return a search with what it knows at its start, and with the runs that it has planned before.

    A run that it could have made itself is adopted: it is ranked, and does not count towards `runs`. Any other is
    a hint. All this goes into the recipe, so a worker needs no other folder.
    """
    search, recipe = sweep.settings.search, sweep.recipe
    assert search and recipe
    saved = list(map(grids.read, grids.paths(folder))) if folder.exists() else []
    before = [grid["recipe"] for grid in saved if grid.get("space") == sweep.space]
    has_budget = search.time or search.usd
    if before and "earlier" not in before[-1] and not (search.learn_from or search.start or has_budget):
        return sweep  # a release that did not learn began it, and it goes on as it would have
    past, learner = Results(folder, all=True) if saved else None, _Learner(sweep, folder)
    planned = {run_id: draw for earlier in before for run_id, draw in earlier["drawn"].items()}
    proposed = {
        run_id
        for run_id, (_, proposal) in (past.history.proposed.items() if past else ())
        if proposal.get("space") == sweep.space
    }
    learner.read_own(past, {*planned, *proposed})
    for name in search.learn_from:
        learner.read_other(name)
    if past and (learner.hints or search.start or has_budget):  # they may have been planned without these
        planned = {run_id: draw for run_id, draw in planned.items() if run_id in past.history.attempts}
    earlier = {
        "adopted": learner.adopted,
        "hints": learner.hints,
        "barred": learner.barred,
        "count": len(learner.used),
        "joined": len(learner.runs) - len(sweep.runs),
        "has_proposed": bool(proposed),
    }
    runs, notes = tuple(learner.runs.values()), (*sweep.notes, *learner.notes)
    return replace(sweep, runs=runs, recipe=recipe | {"drawn": planned, "earlier": earlier}, notes=notes)


class _Learner:
    def __init__(self, sweep: Sweep, folder: Folder) -> None:
        self._sweep, self._folder, self._space = sweep, folder, SearchSpace(sweep)
        self._goals = Goals.of(sweep.goals)
        self._others: list[RunResult] = []  # of this folder, with other settings
        self.runs = {run.id: run for run in sweep.runs}
        self.adopted: dict[str, dict[str, Any]] = {}
        self.hints: list[Hint] = []
        # Drawing a run of older code again would rank its old result. Each says whether it lies within the space.
        self.barred: dict[str, bool] = {}
        self.used: set[tuple[str, str]] = set()  # folders and run ids
        self.notes: list[str] = []

    def read_own(self, past: Results | None, own: Container[str]) -> None:
        """Take in the runs of the search's folder, other than its `own`."""
        ended = {result.id: result for result in self._with_results(past, own)} if past else {}
        over = [one for one in (past.runs if past else ()) if one.state in _FINAL and one.id not in own]
        attempts = {one.id: one.attempts for one in over}
        old = used.outdated(self._sweep.root, self._folder, attempts).keys() - self.runs.keys()
        found, unused, starts = list[_Found](), 0, start_draws(self._sweep, self._space)
        included = {run_id: run for run_id, run in self.runs.items() if run_id not in own}
        earlier = {one.id: one.run for one in over if one.id in ended or one.id in old}
        for run in (earlier | included).values():
            result = ended.get(run.id)
            if not (placed := self._placed(run)):
                self._others += filter(None, [result])
                continue
            again, repeat, draw, is_inside = placed
            found += [({name: draw[name] for name in draw if name != GIVEN}, result)] if result else []
            is_as_long = not result or (result.attempts[-1].extent or 0) >= (again.extent or 0)
            if run.id in old:
                self.barred[run.id] = is_inside
                unused += is_inside or draw in starts
            elif is_inside and is_as_long:
                self.runs.setdefault(run.id, again)
                self.adopted[run.id] = {"draw": draw, "repeat": repeat}
        assert self._sweep.settings.search
        is_guided = self._sweep.settings.search.method == "tpe"
        self._add(self._folder, found if is_guided else [])
        if unused:
            self.notes.append(
                f"Older code made {count(unused, 'run')} that this search could make. They are neither ranked "
                f"nor drawn again, unless you set them aside: sweeper redo {self._folder.name} --old-code"
            )
        if is_guided and self._others and not any(map(self._is_own, self._sweep.settings.search.learn_from)):
            self.notes.append(
                f"The search does not use {count(len(self._others), 'earlier run')} with other settings. "
                f"To let them guide it, add {self._folder.path.name} to sweeper.search.learn_from."
            )

    def _placed(self, run: Run) -> tuple[Run, int, Draw, bool] | None:
        """Return a run as the search would make it, its repeat, its draw and whether it lies within the space."""
        space, places = self._space, []
        for branch in space.branches:
            if again := space.again(run, branch):
                places.append((*again, *exact_draw(space, space.values_in(run, branch), branch)))
        return max(places, key=lambda place: place[3], default=None)

    def _is_own(self, name: str) -> bool:
        return name in (self._folder.name, self._folder.path.name, str(self._folder.path))

    def read_other(self, name: str) -> None:
        where, space = f"{self._sweep.source}: sweeper.search.learn_from", self._space
        if self._is_own(name):
            folder, results = self._folder, self._others
        else:
            beside = Folder(self._folder.path.parent / name)
            try:
                folder = Folder.find(beside.path if beside.exists() else name)
                results = list(self._with_results(Results(folder, all=True)))
            except SweeperError as error:
                raise SweeperError(f"{where}: {error}") from None
        found = []
        for result in results:
            branch = space.likeliest_branch(result.run)
            if point := space.values_in(result.run, branch):
                found.append((nearest(space.distributions, space.nearest(point, branch)), result))
        if not found and folder is not self._folder:
            assert self._sweep.settings.metric
            raise SweeperError(
                f"{where} names {name}, which has no finished run with {self._sweep.settings.metric.name} and a key "
                "that this search draws. Remove it."
            )
        self._add(folder, found)

    def _with_results(self, results: Results, skipped: Container[str] = ()) -> Iterator[RunResult]:
        """Yield the runs that have finished with the metric, or that early stopping has ended."""
        metric = self._sweep.settings.metric
        finals = Finals(results.folder, {**results.settings, "metric": metric and metric.model_dump()})
        for result in (result for result in results.runs if result.id not in skipped):
            is_judged = (
                result.state is State.PRUNED
                and result.attempts
                and result.attempts[-1].reason is Reason.PRUNED
            )
            if result.state is State.DONE or (
                is_judged and result.id not in results.history.steering.stopped
            ):
                result = finals.of(run_result(results.history, result.run))
                result = with_own_costs(
                    result, self._goals, results.history, lambda run_id: results.cost.run_usd(run_id)
                )
                if not metric or measure(result.metrics.get(metric.name)) is not None:
                    yield result

    def _add(self, folder: Folder, found: list[_Found]) -> None:
        """Add a hint for each point: its runs' mean place among these, as another setting has another scale."""
        found = [(draw, result) for draw, result in found if (str(folder.path), result.id) not in self.used]
        self.used |= {(str(folder.path), result.id) for _, result in found}
        scores = self._scores([result for _, result in found])
        order, places = sorted(scores), dict[str, tuple[Draw, list[float]]]()
        for (draw, _), score in zip(found, scores, strict=True):
            places.setdefault(repr(draw), (draw, []))[1].append(bisect_left(order, score) / len(order))
        self.hints += [(draw, statistics.fmean(own)) for draw, own in places.values()]

    def _scores(self, results: list[RunResult]) -> list[tuple[float, ...]]:
        """Return what the runs sort by, best first."""
        metric = self._sweep.settings.metric
        if not metric:
            return []
        everything = {result.id: result.metrics for result in results}
        front = set(self._goals.front(everything)) if self._goals.has_front else set()
        scores: list[tuple[float, ...]] = []
        for result in results:
            value = result.metrics[metric.name] * (-1 if metric.goal == "maximize" else 1)
            is_out = not abs(value) < math.inf or bool(self._goals.broken(result.metrics))
            got_to = math.inf if result.state is State.DONE else result.step or 0
            scores.append(
                (is_out, -got_to, result.id not in front, 0 if is_out or result.id in front else value)
            )
        return scores
