"""Tells a metric that has become NaN, which many programs write as null or an empty cell, from a sparse one."""

import math
from collections import deque
from dataclasses import dataclass, field

from sweeper.metrics.names import counter_kind, is_result
from sweeper.metrics.rows import Values


@dataclass
class _History:
    beside: frozenset[str]  # the names in the last row that had the metric
    gaps: deque[int] = field(default_factory=lambda: deque(maxlen=2))  # rows missed between its last values
    missed: int = 0  # since its last value
    last_missed: Values = field(default_factory=dict)


class Gaps:
    """Follows one writer's rows. A row with other names, such as a training row among validation's, misses nothing."""

    def __init__(self) -> None:
        self._histories: dict[str, _History] = {}

    def take(self, values: Values, has_blanks: bool) -> None:
        names = frozenset(values)
        for name in values:
            if history := self._histories.get(name):
                history.gaps.append(history.missed)
                history.beside, history.missed = names, 0
            elif not counter_kind(name):
                self._histories[name] = _History(names)
        for name, history in self._histories.items() if has_blanks else ():
            if name not in names and names <= history.beside:
                history.missed, history.last_missed = history.missed + 1, values

    def overdue(self) -> Values:
        """Return a row with NaN for each metric that came at even intervals, and was blank when it was next due."""
        row: Values = {}
        for name, history in self._histories.items():
            if history.gaps:
                is_overdue = history.missed > history.gaps[-1] == history.gaps[0]
            else:  # one value shows no interval, but every result went blank with it
                is_overdue = is_result(name) and history.missed > 0
                is_overdue &= not any(map(is_result, history.last_missed))
            if is_overdue:
                row |= {one: count for one, count in history.last_missed.items() if counter_kind(one)}
                row[name] = math.nan
        return row
