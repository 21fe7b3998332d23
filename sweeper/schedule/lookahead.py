"""Works out when the sweep could end, and which runs decide that."""

from collections.abc import Collection, Sequence

from sweeper.schedule.forecast import End, Time
from sweeper.schedule.hosts import SharedGpu
from sweeper.schedule.running import TrackedAttempt
from sweeper.schedule.timeline import Load, Timeline
from sweeper.schedule.waiting import Task, Waiting

WORTH_S = 60.0  # a smaller gain does not pay for a checkpoint and a restart
_SLACK = 1.1  # forecasts err by this much
_UNEVEN = 1.02  # work never spreads quite evenly
_SLOWED = 0.96
_SWITCHING = 1.05  # runs that take turns need this much more of the GPU
_MOST_SIMULATED = 500  # with more runs waiting than this, the last wave hardly counts
_DOUBT = {"low": 1 / 1.15, "mid": 1.0, "high": 1.15}  # of the time left, even when every run has been timed


class Lookahead:
    """Looks ahead from one moment. `horizon` is the least time left, with the GPUs' work evenly spread.

    It is never less than the longest run takes alone. `end` chooses an end of the forecasts' ranges.
    """

    def __init__(
        self,
        waiting: Waiting,
        running: Collection[TrackedAttempt],
        gpus: int,
        budget_s: float,
        end: End = "mid",
    ) -> None:
        self.budget_s, self._waiting, self._end = budget_s, waiting, end
        self._running = running  # it grows as runs are started
        self._left = {attempt: (left := attempt.left()) and left.at(end) for attempt in running}
        self.horizon: float | None = None
        self._spread = self._latest = 0.0
        self.work = waiting.work(end)
        lefts = [(left, attempt.task.gpus) for attempt, left in self._left.items() if left]
        if self.work is None or len(lefts) < len(self._left):
            return
        self.work = Time(
            self.work.alone_s + sum(left.alone_s * held for left, held in lefts),
            self.work.busy_s + sum(left.busy_s if held == 1 else left.alone_s * held for left, held in lefts),
        )
        times = [task.time and task.time.at(end) for task in waiting.next_up()[:1]] + [
            left for left, _ in lefts
        ]
        longest = max((time.alone_s for time in times if time), default=0.0)
        self._spread = self.work.busy_s / gpus if gpus else 0.0
        self.horizon = max(self._spread, longest)
        self._latest = max(self._spread * _UNEVEN, longest)

    @property
    def _next_ending(self) -> float:
        return min(
            (left.alone_s for a in self._running if (left := self._left.get(a, a.task.time))), default=0.0
        )

    def load(self, gpu: SharedGpu) -> float:
        return sum(left.load if (left := self._left.get(a, a.task.time)) else 1.0 for a in gpu.attempts)

    def slowdown(self, gpu: SharedGpu, task: Task) -> float:
        return max(
            (self.load(gpu) + (task.time.load if task.time else 1.0)) * (_SWITCHING if gpu.attempts else 1),
            1.0,
        )

    def ends_in_time(self, task: Task, gpu: SharedGpu | None = None) -> bool:
        return not task.time or task.time.alone_s * (self.slowdown(gpu, task) if gpu else 1) <= self.budget_s

    def stretches(self, gpu: SharedGpu, task: Task) -> bool:
        """Return whether `task` would make a run on this GPU outlast the rest of the sweep, or the budget."""
        if self.horizon is None or task.time is None:
            return False
        slowdown = self.slowdown(gpu, task)
        latest = max(self._latest, self._next_ending + task.time.alone_s)  # the end, if it waits instead
        for attempt in gpu.attempts:
            if left := self._left.get(attempt, attempt.task.time):
                # It is slowed only for as long as the newcomer is there.
                seconds = left.alone_s + min(left.alone_s, task.time.alone_s) * (slowdown - 1)
                if seconds > latest + 1e-6 or left.alone_s <= self.budget_s < seconds:
                    return True
        return False

    def urgent(self, task: Task, gpus: Sequence[SharedGpu]) -> bool:
        """Return whether the run would be the last to end if it waited any longer for a slot."""
        if self.horizon is None or task.time is None or task.time.alone_s < WORTH_S or not gpus:
            return False
        return task.time.alone_s * min(self.slowdown(gpu, task) for gpu in gpus) * _SLACK >= self.horizon

    def can_wait(self, attempt: TrackedAttempt) -> bool:
        """Return whether the attempt could be paused without becoming urgent at once."""
        left = self._left.get(attempt)
        return bool(left and self.horizon and left.alone_s / (attempt.pace or 1.0) * _SLACK**2 < self.horizon)

    def in_the_way(self, gpu: SharedGpu) -> Sequence[TrackedAttempt]:
        """Return the runs that slow another on this GPU so much that the sweep will end late."""
        if self.horizon is None or len(gpu.attempts) < 2 or not (gpu.sharing.timed and gpu.sharing.full):
            return ()
        ends = {a: left.alone_s / (a.pace or 1.0) for a in gpu.attempts if (left := self._left.get(a))}
        last = max(ends, key=ends.__getitem__)
        pace = last.pace or 1.0
        others = max(seconds for attempt, seconds in ends.items() if attempt is not last)
        ends_at = ends[last] * pace + others * (1 - pace)
        if pace > _SLOWED or ends_at < self._latest * _UNEVEN + WORTH_S:
            return ()
        far_too_late = ends_at > self.horizon * _SLACK**2 + WORTH_S
        has_slack = self._spread * _SLACK**2 < ends_at
        return [
            attempt
            for attempt, seconds in ends.items()
            if attempt is not last
            and seconds > WORTH_S
            and (far_too_late or (has_slack and self._next_ending + seconds < ends_at))
        ]

    def seconds_left(self, slots: int) -> float | None:
        """Estimate the time left with `slots` runs at once. The last wave takes its whole time, however small."""
        if self.horizon is None or self.work is None:
            return None
        times = [(left, attempt.task) for attempt, left in self._left.items()]
        times += [
            (task.time and task.time.at(self._end), task) for task in self._waiting.first(_MOST_SIMULATED)
        ]
        loads = (Load(time.alone_s, time.alone_s, task.gpus) for time, task in times if time)
        ends_s = Timeline(slots, loads=loads).ends_s
        return max(self.horizon, self.work.alone_s / slots, ends_s) * _DOUBT[self._end]
