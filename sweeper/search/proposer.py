"""Chooses a search's next run: a further seed for a config that is in contention, or else a new config."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Generic, TypeVar

from sweeper.search.race import Race
from sweeper.search.study import Draw, Study
from sweeper.search.timing import Timing
from sweeper.settings.search import Distribution, Search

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
    ) -> None:
        self.study = Study(distributions, search, goal)
        self._search, self._make = search, make
        self._race, self._timing = Race(search.repeats, goal), Timing(distributions)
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
                break
            if self._race.should_wait(0 if self._no_new_point else runs_left):
                return None
            if self._no_new_point:
                self.is_over = True
                return None
            if new := self.study.ask(lambda values: self._make(values, 0), self._cost):
                found = new[0], Pick(new[1])
                break
            self._no_new_point = True
        self.started(found[1])
        return found

    def _further_seed(self, runs_left: float) -> tuple[Made, Pick] | None:
        while self._search.repeats > 1 and (due := self._race.due(runs_left, not self._no_new_point)):
            draw = self._draws[due[0]]
            if (made := self._make(self.study.values(draw), due[1])) is not None:
                return made, Pick(draw, due[1])
            self._race.skip(*due)
        return None

    def started(self, pick: Pick) -> None:
        if pick.config not in self._draws:
            self._draws[pick.config] = pick.draw
            self.study.started(pick.config, pick.draw)
        self._race.started(pick.config, pick.repeat)

    def tell(
        self, pick: Pick, value: float | None, pruned_at: int | None = None, seconds: float | None = None
    ) -> None:
        """Record how a run ended. Its config counts by the mean of its finished runs."""
        self._race.tell(pick.config, pick.repeat, value, pruned_at is not None)
        if (mean := self._race.mean(pick.config)) is not None:
            self.study.tell(pick.config, mean)
        elif pick.repeat == 0:
            self.study.tell(pick.config, value, pruned_at)
        if seconds is not None:
            self._timing.tell(pick.draw, seconds)

    def leads(self, pick: Pick) -> bool:
        """Say whether the run's config has the best mean so far."""
        return pick.config == self._race.leader()
