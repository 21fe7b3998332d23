"""Works out a whole run's length from the log of its first steps. Times are seconds into the attempt."""

from bisect import bisect_left
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from sweeper.store.jsonl import Record
from sweeper.store.series.curves import Progress

WARM_UP_S = 2.0  # The warm-up lasts to the end of the step in which this time ends.
WINDOW_S = 10.0
PATIENCE_S = 90.0  # how far the window stretches for slow steps and rare evaluations
_LEAST_STEPS = 3


class Mark(NamedTuple):
    t: float
    steps: int


@dataclass(frozen=True)
class Pace:
    since: Mark  # the end of the warm-up
    steps: int
    seconds: float
    sec_per_step: float
    evaluations: int


class Trace:
    """Follows one attempt's log. An evaluation is a row with `metric`, or else with the rarest name."""

    def __init__(self, metric: str | None) -> None:
        self.progress = Progress()
        self.marks: list[Mark] = []
        self.save_s = 0.0  # what the checkpoint at its stop took
        self._metric = metric
        self._rows: dict[str, list[Mark]] = defaultdict(list)
        self._checkpoints = 0

    def update(self, lines: list[Record]) -> None:
        for line in lines:
            self.progress.update([line])
            steps = self.progress.finished
            if steps is not None and (not self.marks or steps > self.marks[-1].steps):
                self.marks.append(Mark(line["t"], steps))
            for name in line.get("values", ()):
                rows = self._rows[name]
                if not rows or line["step"] > rows[-1].steps:
                    rows.append(Mark(line["t"], line["step"]))
            self._checkpoints += "checkpoint" in line
            if "stopped" in line and self._checkpoints:
                self.save_s = line["t"] - self.marks[-1].t

    @property
    def steps(self) -> int:
        return self.marks[-1].steps if self.marks else 0

    @property
    def evaluated(self) -> bool:
        return self._metric is None or self._metric in self._rows

    @property
    def warm_at(self) -> float | None:
        at = bisect_left(self.marks, (self.marks[0].t + WARM_UP_S,)) if self.marks else 0
        return self.marks[at].t if at < len(self.marks) else None

    def pace(self, since: float | None) -> Pace | None:
        """Return the pace of the steps that began after `since`."""
        at = len(self.marks) if since is None else bisect_left(self.marks, (since,))
        if at >= len(self.marks) - 1:
            return None
        start, end = self.marks[at], self.marks[-1]
        named = [self._rows.get(self._metric, [])] if self._metric else self._rows.values()
        later = [(rows, bisect_left(rows, (start.t,))) for rows in named if rows and rows[-1].t >= start.t]
        rows, index = min(later, key=lambda pair: len(pair[0]) - pair[1], default=([], 0))
        first, last = start, end
        # From one evaluation to another, so that each stretch of training comes with its own.
        if rows and 2 * (rows[-1].steps - rows[index].steps) >= end.steps - start.steps:
            first, last = rows[index], rows[-1]
        sec_per_step = (last.t - first.t) / (last.steps - first.steps)
        return Pace(start, end.steps - start.steps, end.t - start.t, sec_per_step, len(rows) - index)

    def whole_seconds(self, pace: Pace, checkpoint_every_s: float) -> float | None:
        """Estimate the whole run: start-up and warm-up as they were, other steps at this pace, and checkpoints."""
        if self.progress.total_steps is None:
            return None
        seconds = pace.since.t + (self.progress.total_steps - pace.since.steps) * pace.sec_per_step
        in_the_pace = self._checkpoints > 1
        between_s = max(checkpoint_every_s, pace.sec_per_step)
        return seconds + self.save_s * (1 + (0 if in_the_pace else seconds // between_s))


def is_enough(pace: Pace | None, evaluates: bool) -> bool:
    if pace is None:
        return False
    sampled = pace.steps >= _LEAST_STEPS and (pace.evaluations >= 2 or not evaluates)
    return pace.seconds >= (WINDOW_S if sampled else PATIENCE_S)
