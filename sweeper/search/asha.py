"""Prunes by asynchronous successive halving: at each rung, only the best 1/eta of the configs so far go on."""

import bisect
import math
import statistics
from collections.abc import Iterator, Sequence
from itertools import pairwise

from sweeper.settings.search import EarlyStop

_FIRST_RUNG_SHARE = 3  # without `min_steps`, runs are first compared a third of the way through


class Asha:
    """Judges runs. `length` is a whole run in the rule's unit, which a rule that names no rung needs.

    If runs come with their epochs, a rung lies at the epoch in which the first run reached it.
    """

    def __init__(self, rule: EarlyStop, goal: str, length: int = 0) -> None:
        self._first = rule.min_steps or max(1, length // _FIRST_RUNG_SHARE)
        self._rule, self._sign = rule, -1 if goal == "maximize" else 1
        self._scores: dict[int, dict[str, dict[str, float]]] = {}  # by rung, config and run; lower is better
        self._means: dict[int, dict[str, float]] = {}  # by rung and config
        self._ranked: dict[int, list[float]] = {}  # those means, in order
        self._reached: dict[str, tuple[int, str]] = {}  # each run's highest rung, and its config
        self._due: dict[str, float] = {}
        self.epochs: dict[int, float | None] = {}  # by rung; None where the first run's had gone back

    def due(self, run_id: str, step: float) -> bool:
        """Return whether a run at this step can have reached a new rung, and so is worth reading the curve of."""
        return step + 1 >= self._due.get(run_id, 0)

    def enter(
        self,
        run_id: str,
        curve: Sequence[tuple[float, float]],
        config: str | None = None,
        epochs: Sequence[float] = (),
    ) -> bool:
        """Record a run's value at each rung that it has reached, and return whether one of them is new to it.

        The runs of one `config` count as one, by their mean. `epochs` has one for each point of the curve.
        """
        config, before = config or run_id, self._reached.get(run_id, (0,))[0]
        counts = [step + 1 for step, _ in curve] if self._rule.unit == "steps" else range(1, len(curve) + 1)
        scores = [self._sign * value if math.isfinite(value) else math.inf for _, value in curve]
        self._due[run_id] = math.inf
        for rung in self._rungs():
            index = self._place(rung, bisect.bisect_left(counts, rung), epochs) if epochs else None
            index = bisect.bisect_left(counts, rung) if index is None else index
            if index == len(curve):
                done = curve[-1][0] + 1 if curve else 0
                left = max(1, rung - counts[-1]) if curve else rung
                # At another pace it may get there at any step, so it is looked at each time it has gained a tenth.
                self._due[run_id] = done + (
                    min(left if left > 1 else math.inf, done / 10) if epochs else left
                )
                break
            score = scores[index] if self._rule.compare == "latest" else min(scores[: index + 1])
            own = self._scores.setdefault(rung, {}).setdefault(config, {})
            own[run_id], self._reached[run_id] = score, (max(rung, before), config)
            means, ranked = self._means.setdefault(rung, {}), self._ranked.setdefault(rung, [])
            if config in means:
                del ranked[bisect.bisect_left(ranked, means[config])]
            means[config] = statistics.mean(own.values())
            bisect.insort(ranked, means[config])
        return self._reached.get(run_id, (0,))[0] > before

    def _place(self, rung: int, at_step: int, epochs: Sequence[float]) -> int | None:
        """Return the point in the rung's epoch that is nearest to the one at its step, or None to go by steps."""
        if rung not in self.epochs and at_step < len(epochs):
            rises = all(a <= b for a, b in pairwise(epochs[: at_step + 1]))
            self.epochs[rung] = epochs[at_step] if rises else None
        if (epoch := self.epochs.get(rung)) is None:
            return None
        first = next((at for at, one in enumerate(epochs) if one >= epoch), len(epochs))
        past = next((at for at, one in enumerate(epochs) if one > epoch), None)
        return max(first, at_step if past is None else min(at_step, past - 1))

    def is_beaten(self, run_id: str) -> bool:
        """Say whether a run's config is among those that end at the run's highest rung. NaN always is."""
        if run_id not in self._reached:
            return False
        rung, config = self._reached[run_id]
        mean, ranked = self._means[rung][config], self._ranked[rung]
        return mean == math.inf or mean > ranked[int(len(ranked) / self._rule.eta)]

    def _rungs(self) -> Iterator[int]:
        if self._rule.rungs:
            yield from sorted(self._rule.rungs)
            return
        rung: float = self._first
        while True:
            yield int(rung)
            rung = max(rung * self._rule.eta, int(rung) + 1)
