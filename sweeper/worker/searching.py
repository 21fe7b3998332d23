"""Guides the controller through a search, a target and early stopping.

The folder is the only state: a new guide replays what was proposed and how it ended.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from sweeper.errors import SweeperError
from sweeper.formatting import count, dollars, duration
from sweeper.model import ENDED, Run, State, Sweep
from sweeper.store import grids
from sweeper.store.cost import cost
from sweeper.store.folder import Folder
from sweeper.store.goals import Goals
from sweeper.store.journal import History
from sweeper.store.remaining import REPEATS, RunResult, reached, run_result, run_seconds, with_own_costs
from sweeper.store.series.finals import READS, Finals
from sweeper.worker.pruning import Pruner

if TYPE_CHECKING:
    from sweeper.engine.claiming import Proposals
    from sweeper.search.proposer import Pick
    from sweeper.worker.proposing import SearchRuns

_RUNS_WITHOUT_METRIC = 3  # A search gives up when this many have finished and none had its metric.


def with_known_runs(sweep: Sweep) -> Sweep:
    """Draw the runs that depend on no result: all of a plain random search's, and the first of any other."""
    if not sweep.settings.search or not sweep.recipe:
        return sweep
    from sweeper.worker.first_runs import with_first_runs  # it loads Optuna

    return with_first_runs(sweep)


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
    """Describe a search for `plan`: its number of runs (None: until its target or budget), and each axis in words."""
    search, recipe = sweep.settings.search, sweep.recipe
    if not search or not recipe:
        return None
    earlier = recipe.get("earlier", {})
    runs = None if recipe["more"] is None else len(sweep.runs) - earlier.get("joined", 0) + recipe["more"]
    extras = {"repeats": search.repeats > 1 and search.repeats, "cost": search.cost}
    extras |= recipe.get("budget", {}) | (sweep.goals or {})
    learned = {"learns_from": earlier.get("count", 0)}
    return (
        {"method": search.method, "runs": runs, "space": recipe["words"]}
        | learned
        | {name: value for name, value in extras.items() if value}
    )


def search_length(search: dict[str, Any]) -> str:
    """Return what ends a search that `describe` has given, such as `of 40 runs`."""
    ends = [count(search["runs"], "run")] if search["runs"] is not None else []
    ends += [duration(search["time"])] if "time" in search else []
    ends += [dollars(search["usd"])] if "usd" in search else []
    if not ends:
        return "until it reaches its target"
    return f"of {' or '.join(ends)}" + ", whichever ends first" * (len(ends) > 1)


class Target:
    """Watches the finished runs for the metric's target, and for a metric that none of them has."""

    def __init__(self, sweep: Sweep) -> None:
        self._sweep, self._metric = sweep, sweep.settings.metric
        self._ended: dict[str, RunResult] = {}
        self._needed = [*([self._metric.name] if self._metric else []), *Goals.of(sweep.goals).names]
        self._seen: set[str] = set()  # those of them that some run has had
        self._finished: list[RunResult] = []
        self.reached: str | None = None  # the sentence for the user

    def learn(self, result: RunResult, value: float | None) -> None:
        self._ended[result.id], settings = result, self._sweep.settings
        named = [name for name in self._needed if _number(result.metrics.get(name)) is not None]
        self._seen.update(named if result.state is not State.FAILED else ())
        self._finished += [result] * (result.state is State.DONE)
        if (
            result.state is State.DONE
            and value is not None
            and self._metric
            and (target := self._metric.target) is not None
        ):
            results = self._ended.values() if settings.search and settings.search.repeats > 1 else [result]
            met = reached(self._metric.model_dump(), results, settings.model_dump(include=REPEATS))
            if met is not None:
                name = self._metric.name
                self.reached = (
                    f"{name} reached {met:g}, and the target was {target:g}, so no more runs were started."
                )

    def wants_more(self) -> bool:
        """Say whether a search should draw another run, or raise if it has nothing to go by."""
        missing = next((name for name in self._needed if name not in self._seen), None)
        if missing and len(self._finished) >= _RUNS_WITHOUT_METRIC:
            logged = ", ".join(list(self._finished[0].metrics)[:20])
            key = (
                "its name in sweeper.search"
                if missing in Goals.of(self._sweep.goals).names
                else "sweeper.metric.name"
            )
            fix = f"It has {logged}: set {key} to one of those."
            raise SweeperError(
                f"{self._sweep.source}: the metric is {missing}, and a finished run has no such number. "
                f"{fix if logged else 'Log, print or return it.'} The search stopped, with nothing to go by."
            )
        return not self.reached


class SearchGuide:
    """Passes each result on to the search, the pruner and the target. `record` and `warn` write to the journal.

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
        self._sweep, self._metric, self._warn, self._proposals = sweep, sweep.settings.metric, warn, proposals
        # Pruning the unlucky seeds of the best configs would flatter their means.
        self._followed_up = set((sweep.top or {}).get("runs", ()))
        self._history = history = proposals.member.history if proposals else History(folder)
        history.refresh()
        history.revive(sweep.revived)
        self._changes = len(history.changed)  # how many of them have been taken in
        self._learned: dict[str, str] = {}  # the attempt that each run was learned from
        self._last_steps: set[int | None] = set()  # of the runs that ran to their end
        self._finals = Finals(folder, sweep.settings.model_dump(include=READS))
        self._runs, self._target = {run.id: run for run in sweep.runs}, Target(sweep)
        self._search: SearchRuns | None = None
        has_proposed = any(proposal["space"] == sweep.space for _, proposal in history.proposed.values())
        if sweep.recipe and (sweep.recipe["more"] != 0 or has_proposed):
            from sweeper.worker import proposing

            self._search = proposing.SearchRuns(sweep, history, self._runs, record, self._learn, proposals)
        # The first `follow` returns them all, since the queue may have been filled from an older view.
        self._unsent = [self._runs[run_id] for run_id in (self._search.drawn if self._search else ())]
        self._pruner: Pruner | None = None
        if self._metric and sweep.settings.early_stop:
            self._pruner = Pruner(sweep, history, self._finals, self._runs, self._drawn_config)
        for run in self._runs.values():
            if history.state(run) in ENDED:
                self._learn(run)
            elif self._pruner and run.id in history.attempts:
                self._pruner.learn(run.id, finished=False)

    def _drawn_config(self, run_id: str) -> str | None:
        return pick.config if (pick := self._pick(run_id)) else None

    def _pick(self, run_id: str) -> Pick | None:
        return self._search.pick(run_id) if self._search else None

    def _learn_from_others(self) -> None:
        changed = self._history.changed[self._changes :]
        self._changes += len(changed)
        for run_id in dict.fromkeys(changed):
            if self._search and run_id in self._history.proposed:
                self._search.adopt(*self._history.proposed[run_id])
            if run_id in self._runs:
                self._learn(self._runs[run_id])

    def follow(self) -> list[Run]:
        self._learn_from_others()
        if not self._search:
            return []
        news, self._search.adopted, self._unsent = [*self._search.adopted, *self._unsent], [], []
        return news

    def may_propose_more(self) -> bool:
        return bool(self._search and self._search.has_more() and not self._target.reached)

    def is_behind(self) -> bool:
        return bool(self._search and (self._search.is_behind or self._search.adopted))

    def propose(self) -> tuple[Run, dict[str, Any]] | None:
        if not (search := self._search):
            return None
        if not self._proposals and (self._sweep.recipe or {}).get("budget"):
            self._history.refresh()  # for the time that the running runs have taken
        was_exhausted, proposal = search.is_exhausted, search.propose(self._target.wants_more)
        if search.is_exhausted and not was_exhausted:
            self._warn(f"The search has tried all {len(search.proposer.study)} points of its space.")
        return proposal

    def keep(self, run_id: str, step: int) -> bool:
        if not self._pruner or run_id in self._followed_up or not self._pruner.is_due(run_id, step):
            return True
        self._history.refresh()
        if self._proposals:
            self._judge_others(self._pruner, self._proposals.member.session)
        pick = self._pick(run_id)
        # The best config so far gets all its seeds, however slowly it starts.
        leads = bool(pick and self._search and self._search.proposer.leads(pick))
        # A run that has got as far as a finished one is about to finish too.
        return self._pruner.keep(run_id) or step in self._last_steps or leads

    def _judge_others(self, pruner: Pruner, own_session: str) -> None:
        """Enter the other workers' runs at the rungs that they have reached. Only their own worker prunes them."""
        self._learn_from_others()
        for session in self._history.sessions.values():
            for run_id, live in session.live.get("attempts", {}).items():
                attempts = self._history.attempts.get(run_id)
                is_theirs = attempts and attempts[-1].session == session.name != own_session
                if is_theirs and run_id in self._runs and pruner.is_due(run_id, live["step"] or 0):
                    pruner.keep(run_id)

    def returning(self, ended: str) -> dict[str, str]:
        sweep, search = self._sweep, self._search
        is_released = sweep.recipe and "earlier" not in sweep.recipe  # it goes on as it would have
        if not self._pruner or sweep.top or is_released or (search and search.is_spent()):
            return {}
        back = self._pruner.returning(ended, by_seeds=not sweep.recipe, by_resuming=True)
        for pick in filter(None, map(self._pick, back)):
            assert search
            search.proposer.started(pick)
        return back

    def ended(self, run_id: str) -> None:
        if not self._proposals:  # a worker's history has its own events already
            self._history.refresh()
        if run_id in self._runs:
            self._learn(self._runs[run_id])

    def enough(self) -> str | None:
        return self._target.reached

    def _learn(self, run: Run) -> None:
        """Take in a run's result, if it has ended and that is news."""
        if self._history.state(run) not in ENDED:
            return
        search, pick = self._search, self._pick(run.id)
        if run.id not in self._history.attempts and search and pick:
            search.proposer.tell(pick, None, pruned_at=0)  # the user stopped it before it began
        if not self._metric or run.id not in self._history.attempts:
            return
        if self._learned.get(run.id) == (last := self._history.standing(run)[-1]).name:
            return
        self._learned[run.id], is_done = last.name, last.state is State.DONE
        result = self._finals.of(run_result(self._history, run))
        goals = Goals.of(self._sweep.goals)
        result = with_own_costs(
            result, goals, self._history, lambda run_id: cost(self._history).run_usd(run_id)
        )
        value = None if last.state is State.FAILED else _number(result.metrics.get(self._metric.name))
        if self._pruner:
            self._pruner.learn(run.id, finished=is_done)
        if search and pick:
            pruned_at = (last.step or 0) if last.state is State.PRUNED else None
            seconds = run_seconds(self._history, result) if is_done else None
            search.proposer.tell(pick, value, pruned_at, seconds, result.metrics)
        if is_done:
            self._last_steps.add(last.step)
        self._target.learn(result, value)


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
