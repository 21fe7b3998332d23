"""Ranks a sweep's configs. A config is the runs that differ only in the repeat axis."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from sweeper import axis_names
from sweeper.metrics import names
from sweeper.model import Reason, State
from sweeper.report.ranking.choice import guess
from sweeper.report.ranking.choice import metric_names as metric_names
from sweeper.report.ranking.comparable import Basis
from sweeper.report.ranking.source import Source, code_differences
from sweeper.report.values import Key, decimal_places, key, measure, show_number, show_params
from sweeper.store.goals import Goals
from sweeper.store.jsonl import Record
from sweeper.store.results import RunResult


@dataclass(frozen=True)
class Config:
    params: dict[str, Any]  # the varied keys, less the repeat axis
    runs: tuple[RunResult, ...]  # in every state
    mean: float | None  # of the finite final values; NaN if none is finite; None if there are none
    spread: float | None  # their sample standard deviation; None for fewer than two
    count: int  # how many values the mean is of
    not_finite: int  # how many final values are NaN or infinite
    caveat: str  # what the mean leaves out, such as "1 NaN, 1 failed"; empty if nothing
    older: int = 0  # with `all`, sets apart departed runs whose params equal those of later ones
    lacks_seeds: bool = False  # other configs have a value for a seed that it lost, or has yet to run
    marks: tuple[str, ...] = ()  # such as "2 extended"
    is_tied: bool = False  # it shares the first place with a config whose values are the same
    broken: tuple[str, ...] = ()  # the constraints of a search that its means break
    is_on_front: bool = False

    def has(self, axis: str) -> bool:
        """Say whether an axis applies to it. In a search, a grid of a list lacks those of the others."""
        return not self.runs or axis in self.runs[0].run.params

    @property
    def label(self) -> str:
        own = {axis: value for axis, value in self.params.items() if self.has(axis)}
        return (show_params(own) or "the only config") + (" (older)" if self.older else "")

    @property
    def done(self) -> list[RunResult]:
        return [run for run in self.runs if run.state is State.DONE]

    @property
    def note(self) -> str:
        """Return what to know before trusting the mean, such as `1 failed, 2 extended`."""
        standing = ["tied" * self.is_tied, "on the front" * self.is_on_front]
        standing += [f"breaks the limit on {name}" for name in self.broken]
        return ", ".join(filter(None, [self.caveat, *self.marks, *standing]))

    def mean_of(self, metric: str) -> "Config":
        """Return the config with the figures of another metric."""
        return summarize(self.params, self.runs, metric)

    @property
    def steps(self) -> int | None:
        """Return the most steps that a finished run made."""
        made = [run.step + 1 for run in self.runs if run.state is State.DONE and run.step is not None]
        return max(made, default=None)

    @property
    def summary(self) -> str:
        """Return `0.1893 ± 0.0061`, with both figures to the same decimal place where that fits."""
        if self.mean is None or self.spread is None:
            return show_number(self.mean)
        return f"{self._rounded(self.mean)} ± {self._rounded(self.spread, 2)}"

    def span(self, ends: tuple[float, float] | None) -> str:
        """Return an interval as `[0.1741, 0.2045]`, rounded as the mean is."""
        return f"[{self._rounded(ends[0])}, {self._rounded(ends[1])}]" if ends else "–"

    def beside(self, ranked: "Config") -> str:
        """Return the summary of another metric, with its own count if the note on the ranked one is not true of it."""
        own = self.count and (self.not_finite or self.caveat != ranked.caveat)
        return (self.summary if self.spread else show_number(self.mean)) + (
            f" (of {self.count})" if own else ""
        )

    def _rounded(self, value: float, digits: int = 4) -> str:
        if self.spread and 1e-5 < self.spread < 100 and abs(self.mean or 0) < 1e6:
            return f"{value:.{decimal_places(self.spread, 2)}f}"
        return show_number(value, digits)


@dataclass(frozen=True)
class Ranking:
    metric: str | None  # None if none is stated and there is no good guess
    goal: str  # minimize or maximize
    guessed: bool  # the metric or its goal does not come from `sweeper.metric`
    repeats: tuple[str, ...]  # the axes that are averaged over
    configs: tuple[Config, ...]  # best first; then those that lack seeds, have a NaN, or have no final value
    summary: str = ""  # which of a run's values counts, such as "lowest", unless it is the last
    assumes_goal: bool = False  # nobody has stated it, and the metric's name does not bear it out
    basis: Basis = field(default_factory=Basis)
    goals: Goals = field(default_factory=Goals)

    @property
    def repeat(self) -> str | None:
        return " and ".join(self.repeats) or None

    @property
    def title(self) -> str:
        """Return the metric's name, with the summary if there is one: `val_loss (lowest)`."""
        return f"{self.metric} ({self.summary})" if self.summary else self.metric or ""

    @property
    def best(self) -> Config | None:
        return (
            self.configs[0] if self.configs and self.configs[0].count and not self.configs[0].broken else None
        )

    @property
    def front(self) -> list[Config]:
        """Return the configs that no other beats on a search's several objectives, or none if it has only one."""
        return [config for config in self.configs if config.is_on_front]


def ranked(results: Source, metric: str | None = None) -> Ranking:
    """Rank by `metric`, else by `sweeper.metric`, else by a guess."""
    stated = results.settings.get("metric")
    metric = metric or (stated["name"] if stated else guess(results))
    is_stated = stated is not None and metric == stated["name"]
    goal, assumes_goal = _goal(metric or "", stated["goal"] if stated and is_stated else None, results.grid)
    repeats = axis_names.repeats(results.settings.get("repeat"), results.axes)
    sign = -1 if goal == "maximize" else 1
    goals = Goals.of(results.grid.get("goals"))
    goals = goals if is_stated else replace(goals, objectives=())
    order = sorted(
        _judged(_with_gaps(configs(results, metric, repeats), metric, repeats), goals),
        key=lambda c: (
            c.mean is None,
            not c.count,
            c.not_finite > 0,
            bool(c.broken),
            c.lacks_seeds,
            not c.is_on_front,
            c.count and sign * (c.mean or 0),
        ),
    )
    basis = Basis(order[0].done if order and order[0].count else (), code_differences(results))
    tied = set() if goals.has_front else _tied(order, metric, basis)
    for at, config in enumerate(order):
        if (marks := _marks(config, basis)) or at in tied:
            order[at] = replace(config, marks=marks, is_tied=at in tied)
    summary = (
        next((run.summary for run in basis.best or results.runs if run.summary), "") if is_stated else ""
    )
    return Ranking(
        metric,
        goal,
        not is_stated or assumes_goal,
        repeats,
        tuple(order),
        summary,
        assumes_goal,
        basis,
        goals,
    )


def _goal(metric: str, stored: str | None, grid: Record) -> tuple[str, bool]:
    """Return a metric's goal, and whether that is only assumed. `stored` is the one in the sweep's settings."""
    implied = names.goal(metric)
    if stored is None:
        return implied or "minimize", not implied
    if "goal_from" not in grid and stored == "minimize":  # earlier releases stored their default as if stated
        return implied or stored, implied != stored
    return stored, grid.get("goal_from") in ("wandb", "default")


def _judged(found: list[Config], goals: Goals) -> list[Config]:
    """Mark the configs that break a constraint, and those on the front. One that lacks seeds is not on it."""
    if not goals.constraints and not goals.has_front:
        return found
    means = {
        at: {name: math.nan if (own := config.mean_of(name)).not_finite else own.mean for name in goals.names}
        for at, config in enumerate(found)
        if config.count
    }
    whole = {at: values for at, values in means.items() if not found[at].lacks_seeds}
    front = set(goals.front(whole) or goals.front(means)) if goals.has_front else set()
    return [
        replace(config, broken=tuple(goals.broken(means[at])), is_on_front=at in front)
        if at in means
        else config
        for at, config in enumerate(found)
    ]


def _with_gaps(found: list[Config], metric: str | None, repeats: Sequence[str]) -> list[Config]:
    """Mark the configs whose mean may be flattered by the seeds that are not in it.

    A seed that ended with no value counts if any config has it, unless the user stopped it in most of them. One
    that is still to come counts if all those have it that wait for none, so that asking for more seeds costs no
    config its place.
    """

    def seed(run: RunResult) -> tuple[Key, ...]:
        return tuple(key(run.run.params.get(axis)) for axis in repeats)

    def is_to_come(run: RunResult) -> bool:
        return run.state in (State.WAITING, State.RUNNING)

    def seeds(config: Config) -> set[tuple[Key, ...]]:
        return {seed(run) for run in config.runs if final_value(run, metric) is not None}

    if not repeats:
        return found
    anywhere = {one for config in found for one in seeds(config)}
    valued = [config for config in found if config.count]
    stops = Counter(seed(run) for config in valued for run in config.runs if was_stopped(run))
    anywhere -= {one for one, configs in stops.items() if configs > len(valued) / 2}
    whole = [seeds(config) for config in found if config.count == len(config.runs)]
    everywhere = set.intersection(*whole) if whole else set()
    return [
        replace(config, lacks_seeds=True)
        if any(
            final_value(run, metric) is None and seed(run) in (everywhere if is_to_come(run) else anywhere)
            for run in config.runs
        )
        else config
        for config in found
    ]


def was_stopped(run: RunResult) -> bool:
    """Say whether the user ended a run, and no rule."""
    by_rule = (
        run.attempts and run.attempts[-1].reason is Reason.PRUNED and "stop" not in run.attempts[-1].message
    )
    return run.state is State.PRUNED and not by_rule


def _tied(order: list[Config], metric: str | None, basis: Basis) -> set[int]:
    """Return the places of the configs that have exactly the best one's values, if there are several."""

    def values(config: Config) -> list[float | None]:
        return [final_value(run, metric) for run in config.done]

    if not basis.best:
        return set()
    best = order[0]
    places = {
        at
        for at, config in enumerate(order)
        if (config.mean, config.lacks_seeds, config.broken) == (best.mean, best.lacks_seeds, best.broken)
        and values(config) == values(best)
    }
    return places if len(places) > 1 else set()


def _marks(config: Config, basis: Basis) -> tuple[str, ...]:
    marks = [mark for run in config.runs for mark in basis.marks(run)]
    return tuple(f"{marks.count(mark)} {mark}" for mark in dict.fromkeys(marks))


def configs(results: Source, metric: str | None, repeats: Sequence[str]) -> list[Config]:
    """Return the sweep's configs, in the order of the grid."""
    axes = [axis for axis in results.axes if axis not in repeats]
    groups: dict[tuple[tuple[Key, ...], int], list[RunResult]] = {}
    seen: Counter[object] = Counter()
    for run in results.runs:
        point = tuple(key(run.run.params.get(axis)) for axis in axes)
        place = (point, tuple(key(run.run.params.get(axis)) for axis in repeats))
        groups.setdefault((point, seen[place]), []).append(run)
        seen[place] += 1
    return [
        summarize({axis: runs[0].run.params.get(axis) for axis in axes}, tuple(runs), metric, older)
        for (_, older), runs in groups.items()
    ]


def summarize(
    params: dict[str, Any], runs: tuple[RunResult, ...], metric: str | None, older: int = 0
) -> Config:
    values: list[float] = []
    left_out: defaultdict[str, int] = defaultdict(int)
    for run in runs:
        value = final_value(run, metric)
        if run.state is not State.DONE:
            left_out[run.state.value] += 1
        elif value is None:
            left_out["without the metric"] += metric is not None
        elif math.isfinite(value):
            values.append(value)
        else:
            left_out["NaN" if math.isnan(value) else "infinite"] += 1
    not_finite = left_out.get("NaN", 0) + left_out.get("infinite", 0)
    mean, spread = math.nan if not_finite else None, None
    if values:
        mean = statistics.mean(values) if len(values) > 1 else values[0]
        if len(values) > 1:
            spread = math.hypot(*(value - mean for value in values)) / math.sqrt(len(values) - 1)
    caveat = ", ".join(f"{count} {why}" for why, count in left_out.items() if count)
    return Config(params, runs, mean, spread, len(values), not_finite, caveat, older)


def final_value(run: RunResult, metric: str | None) -> float | None:
    return measure(run.metrics.get(metric)) if metric is not None and run.state is State.DONE else None
