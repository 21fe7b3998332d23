"""Chooses a search's next run: a further seed for a config that is in contention, or else a new config."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic, TypeVar

from sweeper.search.race import Race
from sweeper.search.study import Draw, Hint, Study
from sweeper.search.timing import Timing
from sweeper.settings.search import Distribution, Search
from sweeper.store.goals import Goals

Made = TypeVar("Made")


@dataclass(frozen=True)
class Pick:
    """A pick is one run of a search: the point that was drawn, and which of its repeats it is."""

    draw: Draw
    repeat: int = 0

    @cached_property
    def config(self) -> str:
        return repr(sorted(self.draw.items()))


class Proposer(Generic[Made]):
    """Proposes runs. `make` builds one from its values and its repeat, or refuses. `tflop` gives its compute."""

    def __init__(
        self,
        distributions: Mapping[str, Distribution],
        search: Search,
        goal: str,
        make: Callable[[Draw, int], Made | None],
        tflop: Callable[[Made], float],
        starts: Sequence[Draw] = (),
        hints: Sequence[Hint] = (),
    ) -> None:
        self.study = Study(distributions, search, starts, hints)
        self._search, self._make, self._sign = search, make, -1 if goal == "maximize" else 1
        self._goals = Goals.of(search.model_dump())
        self._race = Race(search.repeats, goal, self._eligible, self._goals.has_front)
        self._timing = Timing(distributions)
        self._metrics: dict[str, dict[int, Mapping[str, Any]]] = {}  # by config and repeat
        self._means: dict[str, dict[str, float]] = {}  # by config, of the objectives and the constraints
        self._draws: dict[str, Draw] = {}
        self._cost = {
            "tflop": lambda made, draw: tflop(made),
            "time": lambda made, draw: self._timing.relative(draw),
        }.get(search.cost or "")
        self._no_new_point = False
        self.is_over = False  # the space is used up, and no config is left in contention

    def next(self, runs_left: float = math.inf) -> tuple[Made, Pick] | None:
        """Return the next run, which counts as started, or None if there is none for now."""
        while True:
            if found := self._further_seed(runs_left):
                self.started(found[1])
                return found
            if self._race.should_wait(0 if self._no_new_point else runs_left):
                return None
            if self._no_new_point:
                self.is_over = True
                return None
            if found := self.first():
                return found
            self._no_new_point = True

    def first(self) -> tuple[Made, Pick] | None:
        """Return a new config's first run, which counts as started, or None if no point is left."""
        if new := self.study.ask(lambda values: self._make(values, 0), self._cost):
            self.started(pick := Pick(new[1]))
            return new[0], pick
        return None

    def _eligible(self, configs: list[str]) -> list[str]:
        if self._goals.has_front:
            return self._goals.front({config: self._means[config] for config in configs})
        if self._goals.constraints:
            return [config for config in configs if not self._goals.broken(self._means[config])]
        return configs

    def _further_seed(self, runs_left: float) -> tuple[Made, Pick] | None:
        while self._search.repeats > 1 and (due := self._race.due(runs_left, not self._no_new_point)):
            draw = self._draws[due[0]]
            if (made := self._make(self.study.values(draw), due[1])) is not None:
                return made, Pick(draw, due[1])
            self._race.skip(*due)
        return None

    def started(self, pick: Pick, is_earlier: bool = False) -> None:
        """Record a run's start. With `is_earlier`, another grid or search made it."""
        if pick.config not in self._draws:
            self.study.adopted += is_earlier
            self._draws[pick.config] = pick.draw
            self.study.started(pick.config, pick.draw)
        self._race.started(pick.config, pick.repeat)

    def tell(
        self,
        pick: Pick,
        value: float | None,
        pruned_at: int | None = None,
        seconds: float | None = None,
        metrics: Mapping[str, Any] | None = None,
    ) -> None:
        """Record how a run ended. Its config counts by the mean of its finished runs."""
        self._race.tell(pick.config, pick.repeat, value, pruned_at is not None)
        if self._goals.names and pruned_at is None:
            runs = self._metrics.setdefault(pick.config, {})
            runs[pick.repeat] = metrics or {}
            self._means[pick.config] = {
                name: statistics.fmean(_number(run.get(name)) for run in runs.values())
                for name in self._goals.names
            }
        if (mean := self._race.mean(pick.config)) is not None:
            self._tell_study(pick.config, mean, None)
        elif pick.repeat == 0:
            self._tell_study(pick.config, value, pruned_at)
        if seconds is not None:
            self._timing.tell(pick.draw, seconds)

    def _tell_study(self, config: str, value: float | None, pruned_at: int | None) -> None:
        means = self._means.get(config, {})
        scores = [self._sign * value] if value is not None and math.isfinite(value) else None
        if scores and self._goals.has_front:
            scores = self._goals.scores(means)
        self.study.tell(config, scores, pruned_at, self._goals.excesses(means))

    def leads(self, pick: Pick) -> bool:
        """Say whether the run's config has the best mean so far."""
        return pick.config == self._race.leader()


def _number(value: Any) -> float:
    return value if isinstance(value, int | float) else math.nan
