"""Ranks a sweep's configs. A config is the runs that differ only in the repeat axis."""

import math
import statistics
from collections import Counter
from dataclasses import dataclass
from typing import Any

from sweeper.metrics import names
from sweeper.model import State
from sweeper.report.choice import guess
from sweeper.report.choice import metric_names as metric_names
from sweeper.report.source import Source
from sweeper.report.values import Key, key, measure, show_number, show_params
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

    @property
    def label(self) -> str:
        return (show_params(self.params) or "the only config") + (" (older)" if self.older else "")

    @property
    def extended(self) -> int:
        """Return how many finished runs went on with a scheduler that was built for their old length."""
        done = (run for run in self.runs if run.state is State.DONE)
        return sum(any(attempt.old_schedule for attempt in run.attempts) for run in done)

    @property
    def note(self) -> str:
        """Return what to know before trusting the mean, such as `1 failed, 1 extended under an old schedule`."""
        extended = f"{self.extended} extended under an old schedule" if self.extended else ""
        return ", ".join(filter(None, [self.caveat, extended]))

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
            # The exponent is taken after rounding, since 0.0996 is shown as 0.10.
            exponent = int(f"{self.spread:.1e}".partition("e")[2])
            return f"{value:.{max(0, 1 - exponent)}f}"
        return show_number(value, digits)


@dataclass(frozen=True)
class Ranking:
    metric: str | None  # None if none is stated and there is no good guess
    goal: str  # minimize or maximize
    guessed: bool  # the metric or its goal does not come from `sweeper.metric`
    repeat: str | None  # the axis that is averaged over, if the sweep has it
    configs: tuple[Config, ...]  # best first; then those with a NaN; then those with no final value
    summary: str = ""  # which of a run's values counts, such as "lowest", unless it is the last

    @property
    def title(self) -> str:
        """Return the metric's name, with the summary if there is one: `val_loss (lowest)`."""
        return f"{self.metric} ({self.summary})" if self.summary else self.metric or ""

    @property
    def best(self) -> Config | None:
        return self.configs[0] if self.configs and self.configs[0].count else None


def ranked(results: Source, metric: str | None = None) -> Ranking:
    """Rank by `metric`, else by `sweeper.metric`, else by a guess."""
    stated = results.settings.get("metric")
    metric = metric or (stated["name"] if stated else guess(results))
    guessed = not stated or metric != stated["name"]
    goal = stated["goal"] if stated and not guessed else names.goal(metric or "") or "minimize"
    repeat = results.settings.get("repeat")
    repeat = repeat if repeat in results.axes else None
    sign = -1 if goal == "maximize" else 1
    order = sorted(
        configs(results, metric, repeat),
        key=lambda c: (c.mean is None, not c.count, c.not_finite > 0, sign * (c.mean or 0) if c.count else 0),
    )
    summary = "" if guessed else next((run.summary for run in results.runs if run.summary), "")
    return Ranking(metric, goal, guessed, repeat, tuple(order), summary)


def configs(results: Source, metric: str | None, repeat: str | None) -> list[Config]:
    """Return the sweep's configs, in the order of the grid."""
    axes = [axis for axis in results.axes if axis != repeat]
    groups: dict[tuple[tuple[Key, ...], int], list[RunResult]] = {}
    seen: Counter[object] = Counter()
    for run in results.runs:
        point = tuple(key(run.run.params.get(axis)) for axis in axes)
        place = (point, key(run.run.params.get(repeat or "")))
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
    left_out: Counter[str] = Counter()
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
    not_finite = left_out["NaN"] + left_out["infinite"]
    mean, spread = math.nan if not_finite else None, None
    if values:
        mean = statistics.mean(values)
        if len(values) > 1:
            spread = math.hypot(*(value - mean for value in values)) / math.sqrt(len(values) - 1)
    caveat = ", ".join(f"{count} {why}" for why, count in left_out.items() if count)
    return Config(params, runs, mean, spread, len(values), not_finite, caveat, older)


def final_value(run: RunResult, metric: str | None) -> float | None:
    return measure(run.metrics.get(metric)) if metric is not None and run.state is State.DONE else None
