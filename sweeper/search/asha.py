"""Prunes by asynchronous successive halving: at each rung, only the best 1/eta of the runs so far go on."""

import bisect
import math
from collections.abc import Iterator, Sequence

from sweeper.settings.search import EarlyStop


class Asha:
    def __init__(self, rule: EarlyStop, goal: str) -> None:
        self._rule, self._sign = rule, -1 if goal == "maximize" else 1
        self._scores: dict[int, dict[str, float]] = {}  # by rung and run; lower is better
        self._reached: dict[str, int] = {}
        self._due: dict[str, int] = {}

    def due(self, run_id: str, step: int) -> bool:
        """Return whether a run at this step can have reached a new rung, and so is worth reading the curve of."""
        return step + 1 >= self._due.get(run_id, 0)

    def keep(self, run_id: str, curve: Sequence[tuple[int, float]]) -> bool:
        """Return whether a run goes on, given its (step, value) pairs so far. It is judged once at each rung."""
        counts = [step + 1 for step, _ in curve] if self._rule.unit == "steps" else range(1, len(curve) + 1)
        scores = [self._sign * value if math.isfinite(value) else math.inf for _, value in curve]
        before = reached = self._reached.get(run_id, 0)
        self._due[run_id] = 2**62
        for rung in self._rungs():
            index = bisect.bisect_left(counts, rung)
            if index == len(curve):
                self._due[run_id] = curve[-1][0] + 1 + rung - counts[-1] if curve else rung
                break
            score = scores[index] if self._rule.compare == "latest" else min(scores[: index + 1])
            self._scores.setdefault(rung, {})[run_id], reached = score, rung
        self._reached[run_id] = reached
        if reached <= before:
            return True
        ranked = sorted(self._scores[reached].values())
        return self._scores[reached][run_id] <= ranked[int(len(ranked) / self._rule.eta)]

    def _rungs(self) -> Iterator[int]:
        if self._rule.rungs:
            yield from sorted(self._rule.rungs)
            return
        rung: float = self._rule.min_steps
        while True:
            yield int(rung)
            rung = max(rung * self._rule.eta, int(rung) + 1)
