"""Prunes by asynchronous successive halving: at each rung, only the best 1/eta of the runs so far go on."""

import bisect
import math
import statistics
from collections.abc import Iterator, Sequence

from sweeper.settings.search import EarlyStop

_FIRST_RUNG_SHARE = 3  # without `min_steps`, runs are first compared a third of the way through


class Asha:
    """Judges runs. `length` is a whole run in the rule's unit, which a rule that names no rung needs."""

    def __init__(self, rule: EarlyStop, goal: str, length: int = 0) -> None:
        self._first = rule.min_steps or max(1, length // _FIRST_RUNG_SHARE)
        self._rule, self._sign = rule, -1 if goal == "maximize" else 1
        self._scores: dict[int, dict[str, dict[str, float]]] = {}  # by rung, config and run; lower is better
        self._means: dict[int, dict[str, float]] = {}  # by rung and config
        self._reached: dict[str, int] = {}
        self._due: dict[str, int] = {}

    def due(self, run_id: str, step: int) -> bool:
        """Return whether a run at this step can have reached a new rung, and so is worth reading the curve of."""
        return step + 1 >= self._due.get(run_id, 0)

    def keep(self, run_id: str, curve: Sequence[tuple[int, float]], config: str | None = None) -> bool:
        """Return whether a run goes on, given its (step, value) pairs so far. It is judged once at each rung.

        The runs of one `config` count as one, by their mean.
        """
        config = config or run_id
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
            own = self._scores.setdefault(rung, {}).setdefault(config, {})
            own[run_id], reached = score, rung
            self._means.setdefault(rung, {})[config] = statistics.mean(own.values())
        self._reached[run_id] = reached
        if reached <= before:
            return True
        ranked = sorted(self._means[reached].values())
        return self._means[reached][config] <= ranked[int(len(ranked) / self._rule.eta)]

    def _rungs(self) -> Iterator[int]:
        if self._rule.rungs:
            yield from sorted(self._rule.rungs)
            return
        rung: float = self._first
        while True:
            yield int(rung)
            rung = max(rung * self._rule.eta, int(rung) + 1)
