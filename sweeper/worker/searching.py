"""Guides the controller through a search, a target and early stopping.

The folder is the only state: a new guide replays what was proposed and how it ended.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from sweeper.errors import SweeperError
from sweeper.model import Run, State, Sweep
from sweeper.store import grids, schema
from sweeper.store.folder import Folder
from sweeper.store.journal import History
from sweeper.store.remaining import REPEATS, RunResult, reached, run_result
from sweeper.store.series.finals import READS, Finals
from sweeper.worker.pruning import Pruner

if TYPE_CHECKING:
    from sweeper.config import SearchSpace
    from sweeper.engine.claiming import Proposals
    from sweeper.search.proposer import Pick, Proposer
    from sweeper.search.study import Draw

_ENDED = (State.DONE, State.PRUNED, State.FAILED)
_RUNS_WITHOUT_METRIC = 3  # A search gives up when this many have finished and none had its metric.
_MOST_RUNS = 100_000
_MOST_COUNTED = 20_000  # points of a finite space, which are counted one by one


def _open(sweep: Sweep, taken: Collection[str]) -> tuple[SearchSpace, Proposer[Run]]:
    """Return a search's space and its proposer. `taken` holds the ids of the sweep's runs, and is to grow."""
    from sweeper.config import SearchSpace  # a plain grid's controller needs neither Hydra nor Optuna
    from sweeper.search.proposer import Proposer

    search, metric, space = sweep.settings.search, sweep.settings.metric, SearchSpace(sweep)
    assert search and sweep.recipe
    included = len(sweep.runs) - len(sweep.recipe.get("drawn", ()))

    def make(values: Draw, repeat: int) -> Run | None:
        run = space.run(values, len(taken) - included, repeat)
        return None if run is None or run.id in taken else run

    goal = metric.goal if metric else "minimize"
    return space, Proposer(space.laws, search, goal, make, lambda run: run.tflop or 0.0)


def with_known_runs(sweep: Sweep) -> Sweep:
    """Draw the runs that depend on no result: all of a plain random search's, and the first of any other."""
    search = sweep.settings.search
    if not search or not sweep.recipe:
        return sweep
    count = search.runs or _MOST_RUNS
    if search.method == "tpe" or not search.runs or search.repeats > 1 or search.cost == "time":
        count = max(1, min(count - 2 * (search.repeats - 1), search.startup_runs))
    runs = {run.id: run for run in sweep.runs}
    space, proposer = _open(sweep, runs)
    drawn: dict[str, Draw] = {}
    while len(drawn) < count and (found := proposer.next()):
        runs[found[0].id], drawn[found[0].id] = found[0], found[1].draw
    if not runs:
        raise SweeperError(f"{sweep.source}: sweeper.exclude drops every point. Remove one of its entries.")
    notes, total = list(sweep.notes), search.runs
    size = len(drawn) if len(drawn) < count else None
    if size is None and count != total:
        if (points := proposer.study.points(_MOST_COUNTED)) is not None:
            size = sum(space.point(point) is not None for point in points)
        elif not proposer.next():
            size = count
    if size is not None and (size * search.repeats < total if total else size == len(drawn)):
        times = "once" if search.repeats == 1 else f"at most {search.repeats} times"
        notes.append(f"The search's space has only {size} points, and each runs {times}.")
        total = size * search.repeats
    more = None if total is None else total - len(drawn)
    recipe = sweep.recipe | {"drawn": drawn, "more": more}
    return replace(sweep, runs=tuple(runs.values()), recipe=recipe, notes=tuple(notes))


def with_released_rungs(sweep: Sweep, folder: Folder) -> Sweep:
    """Keep the first rung at step 1 in a folder that began when that was the default, so that it goes on alike."""
    rule = sweep.settings.early_stop
    if not rule or rule.min_steps or rule.rungs:
        return sweep
    first = grids.read(grids.paths(folder)[0])
    if "top" in first or (first["settings"].get("early_stop") or {}).get("min_steps") != 1:
        return sweep  # every grid since then has the field `top`
    settings = sweep.settings.model_copy(update={"early_stop": rule.model_copy(update={"min_steps": 1})})
    note = "This sweep began with its first rung at step 1, and keeps it. To move it, set sweeper.early_stop.min_steps."
    return replace(sweep, settings=settings, notes=(*sweep.notes, note))


def describe(sweep: Sweep) -> dict[str, Any] | None:
    """Describe a search for `plan`: how many runs it makes (None: until its target), and each axis in words."""
    search, recipe = sweep.settings.search, sweep.recipe
    if not search or not recipe:
        return None
    runs = None if recipe["more"] is None else len(sweep.runs) + recipe["more"]
    extras = {"repeats": search.repeats > 1 and search.repeats, "cost": search.cost}
    return {"method": search.method, "runs": runs, "space": recipe["words"]} | {
        name: value for name, value in extras.items() if value
    }


class SearchGuide:
    """Proposes and prunes runs for one session. `record` journals a proposal, and `warn` journals a note.

    With `proposals` the session is one of several workers, and goes by the runs of them all.
    """

    def __init__(
        self,
        sweep: Sweep,
        folder: Folder,
        record: Callable[[Run, dict[str, Any]], None],
        warn: Callable[[str], None],
        proposals: Proposals | None = None,
    ) -> None:
        self._sweep, self._record, self._warn = sweep, record, warn
        self._metric = sweep.settings.metric
        # Pruning the unlucky seeds of the best configs would flatter their means.
        self._followed_up = set((sweep.top or {}).get("runs", ()))
        self._over: dict[str, RunResult] = {}
        self._proposals = proposals
        self._history = proposals.member.history if proposals else History(folder)
        self._history.refresh()
        self._history.revive(sweep.revived)
        self._changes, self._numbered = len(self._history.changed), 0  # how many of each have been taken in
        self._learned: dict[str, str] = {}  # the attempt that each run was learned from
        self._unclaimed: tuple[Run, Pick] | None = None  # it was drawn, and another worker got the number
        self._news: list[Run] = []
        self._followed = self._is_behind = False
        self._finals = Finals(folder, sweep.settings.model_dump(include=READS))
        self._runs = {run.id: run for run in sweep.runs}
        self._drawn: dict[str, Pick] = {}
        self._proposer: Proposer[Run] | None = None
        self._exhausted = False
        self._last_steps: set[int | None] = set()  # of the runs that ran to their end
        self._measured = 0
        self._without_metric: list[dict[str, Any]] = []  # the metrics of the runs that finished without ours
        self._reached: str | None = None
        if sweep.recipe:
            self._replay(sweep.recipe)
        self._pruner: Pruner | None = None
        if self._metric and sweep.settings.early_stop:
            self._pruner = Pruner(sweep, self._history, self._finals, self._runs, self._drawn_config)
        for run in self._runs.values():
            if self._history.state(run) in _ENDED:
                self._learn(run)
            elif self._pruner and run.id in self._history.attempts:
                self._pruner.learn(run.id, finished=False)

    def _drawn_config(self, run_id: str) -> str | None:
        return pick.config if (pick := self._drawn.get(run_id)) else None

    def _replay(self, recipe: dict[str, Any]) -> None:
        earlier = [one for one in self._history.proposed.values() if one[1]["space"] == self._sweep.space]
        if recipe["more"] == 0 and not earlier:
            return
        from sweeper.search.proposer import Pick

        self._space, self._proposer = _open(self._sweep, self._runs)
        self._drawn = {run_id: Pick(draw) for run_id, draw in recipe["drawn"].items()}
        for run, record in earlier:
            if run.id not in self._runs:
                pick = Pick(record["draw"], record.get("repeat", 0))
                # A key that is left out of ids, such as a path or `timeout`, may have been corrected since.
                fresh = self._made(pick)
                if fresh and _stored(fresh) != _stored(run) and self._history.state(run) is not State.DONE:
                    self._record(run := fresh, record)
                self._runs[run.id], self._drawn[run.id] = run, pick
        for pick in self._drawn.values():
            self._proposer.started(pick)

    def _made(self, pick: Pick) -> Run | None:
        assert self._proposer
        return self._space.run(self._proposer.study.values(pick.draw), len(self._drawn), pick.repeat)

    def _refresh(self) -> None:
        """Read the journals. A worker's history has its own events already, and others' within seconds."""
        if not self._proposals:
            self._history.refresh()

    def follow(self) -> list[Run]:
        changed = self._history.changed[self._changes :]
        self._changes += len(changed)
        for run_id in dict.fromkeys(changed):
            if run_id in self._history.proposed:
                self._adopt(*self._history.proposed[run_id])
            if (run := self._runs.get(run_id)) and self._history.state(run) in _ENDED:
                self._learn(run)
        news, self._news = self._news, []
        return [*news, *self._from_before()]

    def _from_before(self) -> list[Run]:
        """Return all the search's runs, the first time. The queue may have been filled from an older view."""
        first, self._followed = not self._followed, True
        return [self._runs[run_id] for run_id in self._drawn] if first else []

    def _adopt(self, run: Run, record: dict[str, Any]) -> None:
        """Take in a run that another worker has proposed."""
        from sweeper.search.proposer import Pick

        if self._proposer and record.get("space") == self._sweep.space and run.id not in self._runs:
            self._runs[run.id], self._drawn[run.id] = run, Pick(record["draw"], record.get("repeat", 0))
            self._proposer.started(self._drawn[run.id])
            self._news.append(run)
            if self._history.state(run) in _ENDED:
                self._learn(run)

    def _catch_up(self) -> None:
        """Take in the proposals that have a number, though their journals may not show them yet."""
        if self._proposals and self._sweep.space:
            events = self._proposals.read(self._sweep.space)
            for event in events[self._numbered :]:
                self._adopt(schema.run_from(event["run"]), event["search"])
            self._numbered = len(events)

    def _draw(self, runs_left: int) -> tuple[Run, Pick] | None:
        """Return the next run. One that lost its number is offered again, unless the winner drew the same."""
        assert self._proposer
        unclaimed, self._unclaimed = self._unclaimed, None
        if unclaimed and unclaimed[0].id not in self._runs:
            return self._made(unclaimed[1]) or unclaimed[0], unclaimed[1]
        return self._proposer.next(runs_left)

    def may_propose_more(self) -> bool:
        search = self._sweep.settings.search
        has_runs_left = bool(search and len(self._drawn) < (search.runs or _MOST_RUNS))
        return bool(self._proposer and has_runs_left and not self._exhausted and not self._reached)

    def is_behind(self) -> bool:
        return self._is_behind or bool(self._news)

    def propose(self) -> tuple[Run, dict[str, Any]] | None:
        search, self._is_behind = self._sweep.settings.search, False
        while search and self._proposer and self.may_propose_more():
            numbered = self._numbered
            self._catch_up()
            if (runs_left := (search.runs or _MOST_RUNS) - len(self._drawn)) <= 0 or self._reached:
                break
            if self._is_behind and self._numbered == numbered:  # the winner's claim has yet to come into view
                return None
            if len(self._without_metric) >= _RUNS_WITHOUT_METRIC and not self._measured:
                raise SweeperError(f"{self._unmeasured()} The search stopped, with nothing to go by.")
            if (found := self._draw(runs_left)) is None:
                if self._proposer.is_over:
                    self._exhausted = True
                    self._record_size()
                    self._warn(f"The search has tried all {len(self._proposer.study)} points of its space.")
                break
            if self._proposals and not self._proposals.claim(
                grids.run_record(found[0]), self._proposal(found[1])
            ):
                self._unclaimed, self._is_behind = found, True
                continue
            run, self._drawn[run.id], self._is_behind = found[0], found[1], False
            self._runs[run.id] = run
            if self._history.state(run) not in _ENDED:
                return run, self._proposal(found[1])
            self._record(run, self._proposal(found[1]))  # an earlier grid or search in this folder has run it
            self._learn(run)
        self._is_behind = False
        return None

    def _proposal(self, pick: Pick) -> dict[str, Any]:
        return {"space": self._sweep.space, "draw": pick.draw} | (
            {"repeat": pick.repeat} if pick.repeat else {}
        )

    def _record_size(self) -> None:
        """Journal the last proposal again with the search's size, so that no later session is started in vain."""
        for run_id, pick in list(self._drawn.items())[-1:]:
            self._record(self._runs[run_id], self._proposal(pick) | {"points": len(self._drawn)})

    def keep(self, run_id: str, step: int) -> bool:
        if not self._pruner or run_id in self._followed_up or not self._pruner.is_due(run_id, step):
            return True
        self._history.refresh()
        self._judge_others()
        pick = self._drawn.get(run_id)
        # The best config so far gets all its seeds, however slowly it starts.
        leads = bool(pick and self._proposer and self._proposer.leads(pick))
        # A run that has got as far as a finished one is about to finish too.
        return self._pruner.keep(run_id) or step in self._last_steps or leads

    def _judge_others(self) -> None:
        """Enter the other workers' runs at the rungs that they have reached. Only their own worker prunes them."""
        if not self._proposals or not self._pruner:
            return
        self._news = self.follow()
        for session in self._history.sessions.values():
            for run_id, live in session.live.get("attempts", {}).items():
                attempts = self._history.attempts.get(run_id)
                is_theirs = (
                    attempts and attempts[-1].session == session.name != self._proposals.member.session
                )
                if is_theirs and run_id in self._runs and self._pruner.is_due(run_id, live["step"] or 0):
                    self._pruner.keep(run_id)

    def returning(self, ended: str) -> dict[str, str]:
        is_grid = not self._sweep.top and not self._sweep.recipe
        return self._pruner.returning(ended) if self._pruner and is_grid else {}

    def ended(self, run_id: str) -> None:
        self._refresh()
        if run_id in self._runs:
            self._learn(self._runs[run_id])

    def enough(self) -> str | None:
        return self._reached

    def _learn(self, run: Run) -> None:
        if run.id not in self._history.attempts and self._proposer and run.id in self._drawn:
            self._proposer.tell(self._drawn[run.id], None, pruned_at=0)  # the user stopped it before it began
        if not self._metric or run.id not in self._history.attempts:
            return
        name, target, last = self._metric.name, self._metric.target, self._history.standing(run)[-1]
        if self._learned.get(run.id) == last.name or last.state is State.RUNNING:
            return
        self._learned[run.id] = last.name
        result = self._finals.of(run_result(self._history, run))
        value = None if last.state is State.FAILED else _number(result.metrics.get(name))
        if self._pruner:
            self._pruner.learn(run.id, finished=last.state is State.DONE)
        self._over[run.id] = result
        if self._proposer and run.id in self._drawn:
            pruned_at = (last.step or 0) if last.state is State.PRUNED else None
            seconds = self._seconds(result) if last.state is State.DONE else None
            self._proposer.tell(self._drawn[run.id], value, pruned_at, seconds)
        self._measured += value is not None
        if last.state is not State.DONE:
            return
        self._last_steps.add(last.step)
        if value is None:
            self._without_metric.append(result.metrics)
        elif target is not None:
            search = self._sweep.settings.search
            others = self._over.values() if search and search.repeats > 1 else [result]
            repeats = self._sweep.settings.model_dump(include=REPEATS)
            if (met := reached(self._metric.model_dump(), others, repeats)) is not None:
                self._reached = (
                    f"{name} reached {met:g}, and the target was {target:g}, so no more runs were started."
                )

    def _seconds(self, result: RunResult) -> float:
        """Return how long a finished run takes, without what sharing added if that was measured."""
        measured = (one for one in self._history.measurements.values() if one.run_id == result.id)
        alone = next((one.alone_seconds for one in measured if one.alone_seconds), None)
        return alone or sum((one.ended or one.started) - one.started for one in result.attempts)

    def _unmeasured(self) -> str:
        assert self._metric
        name, logged = self._metric.name, ", ".join(list(self._without_metric[0])[:20])
        fix = (
            f"It has {logged}: set sweeper.metric.name to one of those."
            if logged
            else "Log, print or return it."
        )
        return f"{self._sweep.source}: the metric is {name}, and a finished run has no such number. {fix}"


def _stored(run: Run) -> str:
    return json.dumps(grids.run_record(run))


def _number(value: Any) -> float | None:
    return float(value) if isinstance(value, int | float) else None


def guide(
    sweep: Sweep,
    folder: Folder,
    record: Callable[[Run, dict[str, Any]], None],
    warn: Callable[[str], None],
    proposals: Proposals | None = None,
) -> SearchGuide | None:
    settings = sweep.settings
    aims = settings.metric is not None and settings.metric.target is not None
    is_guided = settings.search or settings.early_stop or aims
    return SearchGuide(sweep, folder, record, warn, proposals) if is_guided else None
