"""Finds the largest value of a key at which a run fits a GPU, for `--fit`."""

from collections.abc import Sequence
from dataclasses import dataclass

from sweeper.bench.rounds import Round, Step
from sweeper.model import Reason, Run

HEADROOM = 0.9  # the share of a GPU that a run may fill
MOST = 2**20
_VALUES_PER_DOUBLING = 32


def ladder(start: int) -> list[int]:
    """Return the values that may be tried: all up to 64, and then round ones at most 3% apart."""
    values, value = {start}, 1
    while value <= MOST:
        values.add(value)
        value += max(1, 2 ** (value.bit_length() - 1) // _VALUES_PER_DOUBLING)
    return sorted(values)


def fits(probe: Round) -> bool:
    return not probe.failure and probe.peak_gpu_bytes <= probe.card_bytes * HEADROOM


@dataclass(frozen=True)
class Bisection:
    key: str
    start: int
    runs: Sequence[Run]  # one for each candidate value, in order
    probes: Sequence[Round]

    def value(self, probe: Round) -> int:
        return next(int(run.params[self.key]) for run in self.runs if run.id == probe.run_id)

    @property
    def _finished(self) -> list[Round]:
        return [probe for probe in self.probes if probe.failure != Reason.STOPPED]

    @property
    def low(self) -> Round | None:
        """Return the largest probe that fits."""
        return max(filter(fits, self._finished), key=self.value, default=None)

    @property
    def high(self) -> Round | None:
        """Return the smallest probe that does not fit."""
        return min((probe for probe in self._finished if not fits(probe)), key=self.value, default=None)

    def next_step(self) -> Step | None:
        """Return the next probe. Values double until one fails, as a larger leap could swamp the machine."""
        low, high = self.low, self.high
        if high and not low and high.failure not in (None, Reason.OUT_OF_MEMORY):
            return None  # the code is broken, whatever the value
        least = self.value(low) if low else 0
        most = self.value(high) if high else float("inf")
        between = [run for run in self.runs if least < run.params[self.key] < most]
        doubled = 2 * least if low else self.start
        aim = (least + most) / 2 if high else doubled
        return Step(min(between, key=lambda run: abs(run.params[self.key] - aim))) if between else None

    @property
    def answer(self) -> int | None:
        if not (low := self.low):
            return None
        # Where no memory could be read, only failures were seen, and the headroom is taken off the value.
        blind = self.high and not low.peak_gpu_bytes
        return max(1, int(self.value(low) * HEADROOM)) if blind else self.value(low)
