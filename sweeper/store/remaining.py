"""Works out what is left to do in a sweep. Planning, pricing, shipping and the controller all ask here."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

from sweeper.model import Run, State, Sweep
from sweeper.store import budget
from sweeper.store.cost import cost
from sweeper.store.goals import TIME, USD, Goals
from sweeper.store.journal import Attempt, History
from sweeper.store.series import curves
from sweeper.store.series.finals import READS, Finals

REPEATS = {"search", "repeat"}  # the settings that `reached` reads


@dataclass(frozen=True)
class RunResult:
    run: Run
    state: State
    attempts: list[Attempt]
    step: int | None = None  # the last step reached
    metrics: dict[str, Any] = field(default_factory=dict)  # the latest value of each; final once done
    in_grid: bool = True
    # store/series/finals.py sets these.
    summary: str = ""  # which of the sweep's metric's values counts, such as "lowest", unless it is the last
    length: float | None = None  # the extent that `metrics` are from, if it is more than was asked for
    cut_from: float | None = None  # the extent that it ran for, if `metrics` were read at the one asked for

    @property
    def id(self) -> str:
        return self.run.id

    @property
    def label(self) -> str:
        return self.run.label


@dataclass(frozen=True)
class Remaining:
    known: list[RunResult]  # every run of the sweep so far, whatever its state, proposals included
    undrawn: int | None  # how many more runs a search may propose; None if only a target or a budget ends it
    reached: float | None  # the metric of a finished run that meets `metric.target`
    retry_failed: bool = False

    @property
    def to_do(self) -> list[RunResult]:
        """Return the known runs that are to be started or resumed. There are none once the target is reached."""
        states = (State.WAITING, State.RUNNING, *([State.FAILED] if self.retry_failed else []))
        return [one for one in self.known if one.state in states] if self.reached is None else []

    @property
    def is_over(self) -> bool:
        """Return whether a controller that started now would have nothing to run."""
        return self.reached is not None or (self.undrawn == 0 and not self.to_do)


def remaining(sweep: Sweep, history: History, retry_failed: bool = False) -> Remaining:
    """Return what is left of `sweep`, given the history of its folder, which need not exist yet.

    Start a controller or rent a machine only if not `is_over`. The runs to schedule, and whose checkpoints to
    ship, are `to_do`; it can be empty while a search has yet to propose more. For the sweep that a folder last
    saved, `Results.remaining` gives the same answer.

    The target is the one that `sweep` has now, and only its own finished runs can reach it. So changing or
    removing the target reopens a sweep, while adding grid points or retrying failed runs does not.
    """
    history.revive(sweep.revived)
    known = [run_result(history, run) for run in known_runs(sweep.runs, sweep.space, history)]
    metric = sweep.settings.metric.model_dump() if sweep.settings.metric else None
    finals = Finals(history.folder, sweep.settings.model_dump(include=READS))
    goals, bill = Goals.of(sweep.goals), cache(partial(cost, history))
    results = (
        with_own_costs(finals.of(one), goals, history, lambda run_id: bill().run_usd(run_id)) for one in known
    )
    return Remaining(
        known,
        undrawn(sweep.recipe, sweep.space, history),
        reached(metric, results, sweep.settings.model_dump(include=REPEATS)),
        retry_failed,
    )


def known_runs(planned: Iterable[Run], space: str | None, history: History) -> list[Run]:
    """Return the planned runs, followed by those that the search over `space` has proposed."""
    proposed = (run for run, search in history.proposed.values() if search.get("space") == space)
    return list({run.id: run for run in (*planned, *proposed)}.values())


def budget_left(
    recipe: Mapping[str, Any] | None, space: str | None, history: History
) -> budget.Budget | None:
    """Return what is left of a search's time and dollars, or None if it has no such budget."""
    if not recipe or not recipe.get("budget"):
        return None
    proposed = {run_id for run_id, (_, search) in history.proposed.items() if search.get("space") == space}
    return budget.left(recipe["budget"], proposed | recipe.get("drawn", {}).keys(), history)


def made_earlier(recipe: Mapping[str, Any]) -> int:
    """Return how many runs of a search's space other grids have made. `redo` gives them back to the search."""
    earlier = recipe.get("earlier", {})
    return len(earlier.get("adopted", ())) + int(sum(earlier.get("barred", {}).values()))


def undrawn(recipe: Mapping[str, Any] | None, space: str | None, history: History) -> int | None:
    """Return how many more runs a search may propose, or None if only its target or its budget limits it."""
    if not recipe or ((rest := budget_left(recipe, space, history)) and rest.is_spent):
        return 0
    proposals = {key: search for key, (_, search) in history.proposed.items() if search.get("space") == space}
    planned = recipe.get("drawn", {})
    limits = [search["points"] - made_earlier(recipe) for search in proposals.values() if "points" in search]
    if (more := recipe.get("more", 0)) is not None:
        limits.append(len(planned) + more)
    return max(0, min(limits) - len(proposals.keys() | planned.keys())) if limits else None


def reached(
    metric: Mapping[str, Any] | None, results: Iterable[RunResult], settings: Mapping[str, Any]
) -> float | None:
    """Return the metric of the first finished run that meets the target of `metric`, the settings' section.

    With `search.repeats` in `settings`, it is the mean of the first config to meet it with all its seeds.
    """
    if not metric or metric.get("target") is None:
        return None
    sign = 1 if metric["goal"] == "minimize" else -1
    repeats = (settings.get("search") or {}).get("repeats", 1)
    configs: dict[str, list[float]] = {}
    goals = Goals.of(settings.get("search"))
    for one in (one for one in results if not goals.broken(one.metrics)):
        if one.state is State.DONE and isinstance(value := one.metrics.get(metric["name"]), int | float):
            others = {key: item for key, item in one.run.params.items() if key != settings.get("repeat")}
            configs.setdefault(repr(others) if repeats > 1 else one.id, []).append(value)
    means = (sum(values) / len(values) for values in configs.values() if len(values) >= repeats)
    return next((value for value in means if sign * value <= sign * metric["target"]), None)


def run_result(history: History, run: Run, alive: Collection[str] = (), in_grid: bool = True) -> RunResult:
    """Return a run's state and latest metrics. `alive` names the sessions whose controllers are alive.

    An attempt whose controller was killed is judged by its own log: it is done if it had returned.
    """
    attempts, state = history.standing(run), history.state(run)
    step, metrics = None, {}
    for attempt in reversed(informative(attempts)):
        step, metrics = attempt.step, attempt.metrics
        if attempt.ended is None:
            if attempt.session in alive:
                live = history.sessions[attempt.session].live.get("attempts", {}).get(run.id, {})
                if live.get("name") == attempt.name:
                    step, metrics = live["step"], live["metrics"]
            else:
                progress = curves.progress(history.folder.attempt(run.id, attempt.name))
                step, metrics = progress.step, progress.latest
                if attempt is attempts[-1]:
                    finished = progress.returned and (run.extent or 0) <= (attempt.extent or 0)
                    state = State.DONE if finished else history.unfinished(run)
        if step is not None or metrics:
            break
    return RunResult(run, state, attempts, step, metrics, in_grid)


def run_seconds(history: History, result: RunResult) -> float:
    """Return how long a finished run takes, without what sharing added if that was measured."""
    measured = (one for one in history.measurements.values() if one.run_id == result.id)
    alone = next((one.alone_seconds for one in measured if one.alone_seconds), None)
    return alone or sum((one.ended or one.started) - one.started for one in result.attempts)


def with_own_costs(
    result: RunResult, goals: Goals, history: History, usd: Callable[[str], float]
) -> RunResult:
    """Return a finished run with its seconds and its dollars among its metrics, where the goals name them."""
    if result.state is not State.DONE or not (
        wanted := {TIME, USD} & set(goals.names) - result.metrics.keys()
    ):
        return result
    own = {name: run_seconds(history, result) if name == TIME else usd(result.id) for name in sorted(wanted)}
    return replace(result, metrics=result.metrics | own)


def informative(attempts: list[Attempt]) -> list[Attempt]:
    """Drop the trailing attempts that died before they could resume."""
    for index in reversed(range(len(attempts))):
        if attempts[index].progress or attempts[index].state in (State.DONE, State.RUNNING):
            return attempts[: index + 1]
    return attempts
