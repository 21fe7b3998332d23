"""Says how far a run's time may be from its neighbour's, when nothing but their parameters tells them apart."""

import math
from typing import Any, NamedTuple

from sweeper.model import Run

_UNTRIED = 1.5  # for a value that is no number, such as a model's name, and has not been timed
# A size's ratio to what was timed counts in full, or else to one of these powers.
_PAST_A_TREND = 0.75  # the guess already follows the trend between two timed sizes
_SLIGHT = 0.25  # between timed sizes, and against the usual direction
_MOST_LOG = math.log(1e4)


class Doubt(NamedTuple):
    less: float  # the factors by which the time may be less, and more
    more: float
    beyond: bool  # the run is larger or smaller than all that were timed


class Coverage:
    """Keeps the values that were timed on each axis.

    Whole numbers are taken for sizes, such as a width. Fractions, such as a learning rate, and repeats are taken
    not to change the time.
    """

    def __init__(self, repeat: str | None) -> None:
        self._repeat = repeat
        self._spans: dict[str, tuple[float, float]] = {}
        self._tried: set[tuple[str, str]] = set()

    def put(self, run: Run) -> None:
        for axis, value in run.params.items():
            if (size := _size(value)) is not None:
                least, most = self._spans.get(axis, (size, size))
                self._spans[axis] = min(least, size), max(most, size)
            elif type(value) not in (int, float):
                self._tried.add((axis, repr(value)))

    @property
    def widest(self) -> float:
        """Return the largest ratio between two sizes that were timed on one axis."""
        logs = (most - least for axis, (least, most) in self._spans.items() if not self._repeats(axis))
        return math.exp(min(max(logs, default=0.0), _MOST_LOG))

    def _repeats(self, axis: str) -> bool:
        return axis == self._repeat or "seed" in axis

    def doubt(self, run: Run, neighbour: Run) -> Doubt:
        less, more, beyond = 0.0, 0.0, False
        for axis, value in run.params.items():
            neighbour_value = neighbour.params.get(axis)
            if value == neighbour_value or self._repeats(axis):
                continue
            down = up = 0.0
            if (size := _size(value)) is not None and axis in self._spans:
                least, most = self._spans[axis]
                if (past := max(least - size, size - most)) > 0:
                    beyond, along = True, past * (1.0 if least == most else _PAST_A_TREND)
                    against = along if "batch" in axis else past * _SLIGHT  # a larger batch often saves time
                    down, up = (against, along) if size > most else (along, against)
                elif (their_size := _size(neighbour_value)) is not None:
                    down = up = abs(size - their_size) * _SLIGHT
            elif type(value) not in (int, float) and (axis, repr(value)) not in self._tried:
                down = up = math.log(_UNTRIED)
            less, more = less + down, more + up
        return Doubt(math.exp(min(less, _MOST_LOG)), math.exp(min(more, _MOST_LOG)), beyond)


def _size(value: Any) -> float | None:
    """Return a whole number's logarithm. Zero counts as one."""
    return math.log(max(value, 1)) if type(value) is int and value >= 0 else None
