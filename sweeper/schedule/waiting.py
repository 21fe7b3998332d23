"""Keeps the waiting runs in order, longest first."""

import math
from bisect import bisect_left, insort
from dataclasses import dataclass
from itertools import count

from sweeper.model import Run
from sweeper.schedule.forecast import ENDS, End, Forecast, Size, Time, declared_time

_WINDOW = 12  # how far past a blocked run a decision looks
_REFRESHED = 16  # forecasts renewed in one decision
_BRIEF_S = 5.0  # runs this short keep the order of the grid

Key = tuple[int, float, int]


@dataclass
class Task:
    """Holds a waiting or running run, and what is expected of it."""

    run: Run
    order: int
    progress: float = 0.0
    size: Size = Size(0, 0, 1, known=False, alike=False)  # noqa: RUF009
    time: Time | None = None  # of what is left; only ever from measurements
    key: Key = (0, 0.0, 0)
    pauses: int = 0
    gpu_shortages: int = 0
    # What running out of memory has taught: the most runs its GPU and its machine may hold, and its least need.
    most_on_gpu: float = math.inf
    most_on_machine: float = math.inf
    least_gpu_bytes: float = 0.0
    least_free_bytes: float = 0.0  # what processes that are not ours must leave it
    waits: int = 0  # how often they have left it too little
    stacked: int = 1  # while it runs as the first of a stack: how many runs `time` is for

    @property
    def gpu_bytes(self) -> float:
        return max(self.size.gpu_bytes * self.size.margin, self.least_gpu_bytes)

    @property
    def gpus(self) -> int:
        return self.run.gpus or 1


class Waiting:
    """Queues tasks. New measurements reorder a few at a time, so that no decision walks the whole queue."""

    def __init__(self, forecast: Forecast) -> None:
        self._forecast = forecast
        self._keys: list[Key] = []
        self._tasks: dict[int, Task] = {}  # by `order`
        self._turns: list[int] = []  # whose forecast is renewed next, last first
        self._stale = False
        self._orders = count()
        self._timed = 0
        self._alone_s, self._busy_s = dict.fromkeys(ENDS, 0.0), dict.fromkeys(ENDS, 0.0)

    def __len__(self) -> int:
        return len(self._keys)

    def task(self, run: Run) -> Task:
        return Task(run, next(self._orders))

    def put(self, task: Task) -> None:
        left = 1 - task.progress
        task.size = self._forecast.size(task.run)
        time = self._forecast.time(task.run)
        task.time = time and time.times(left)
        expected = time or declared_time(task.run)
        seconds = expected.alone_s if expected else task.run.min_seconds or 0.0
        # Runs that need several GPUs go first: later, small runs would have to drain to let them in.
        task.key = -task.gpus, _rank(seconds * left, measured=time is not None), task.order
        insort(self._keys, task.key)
        self._tasks[task.order] = task
        self._count(task, 1)

    def take(self, task: Task) -> None:
        del self._keys[bisect_left(self._keys, task.key)]
        del self._tasks[task.order]
        self._count(task, -1)

    def _count(self, task: Task, sign: int) -> None:
        if task.time:
            self._timed += sign
            for end in ENDS:
                time = task.time.at(end)
                self._alone_s[end] += sign * time.alone_s * task.gpus
                self._busy_s[end] += sign * (time.busy_s if task.gpus == 1 else time.alone_s * task.gpus)

    def work(self, end: End = "mid") -> Time | None:
        """Return the time of all waiting runs together. Those not forecast yet count as average ones."""
        if not self._timed:
            return None if self._keys else Time(0.0, 0.0)
        return Time(self._alone_s[end], self._busy_s[end]).times(len(self) / self._timed)

    def first(self, count: int) -> list[Task]:
        return [self._tasks[key[2]] for key in self._keys[:count]]

    def outdate(self) -> None:
        self._stale = True

    def refresh(self) -> None:
        for _ in range(_REFRESHED):
            if not self._turns:
                if not (self._stale and self._keys):
                    return
                self._stale = False
                self._turns = list(reversed(self._tasks))
            if task := self._tasks.get(self._turns.pop()):
                self.take(task)
                self.put(task)

    def next_up(self, within_s: float = math.inf) -> list[Task]:
        """Return the candidates: the first runs, the first that may end in time, and the shortest."""
        keys = self._keys[:_WINDOW]
        if within_s < math.inf:
            at = max(bisect_left(self._keys, (-1, _rank(within_s, measured=True), 0)), _WINDOW)
            keys += self._keys[at : at + _WINDOW]
        if keys and self._keys[-1][:2] != keys[-1][:2]:
            keys.append(self._keys[bisect_left(self._keys, (*self._keys[-1][:2], 0))])
        return [self._tasks[key[2]] for key in keys]

    def renew(self, task: Task) -> None:
        """Forecast the task's size again now. In a long queue its turn in `refresh` may be far off."""
        task.size = self._forecast.size(task.run)


def _rank(seconds: float, measured: bool) -> float:
    """Return a length's sort key. Measured lengths within a tenth tie, so that noise does not shuffle them."""
    if not measured:
        return -seconds
    return -math.exp(round(math.log(seconds) * 10) / 10) if seconds > _BRIEF_S else 0.0
