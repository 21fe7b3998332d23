"""Tracks what a running attempt has been seen to use, and how fast it goes."""

import math
from collections import deque
from dataclasses import replace

from sweeper.model import GIB, Measurement, Usage
from sweeper.schedule.capacity import cores_needed
from sweeper.schedule.forecast import Time
from sweeper.schedule.waiting import Task

LAG_S = 2.0  # a machine's readings may not show a change for this long
_CORES_WINDOW_S = 2.0
_ASLEEP_CORES = 0.3
_LEAST_CORES = 0.02
_SPEED_WINDOW_S = 2.0
_SPEED_STEPS = 3
_LONG_STEP_S = 30.0  # one step this long is a fair sample
_PEAK_SEEN_AFTER_S = 60.0  # code that reports no steps has reached its peak by now
_LONGEST_LOADING_S, _LONGEST_COMPILING_S = 60.0, 300.0
_EARLY_MARGIN = 1.25  # evaluation and the optimizer's state may still be to come
_SAME_PEAK = 1.05
_SETTLED_S = (
    10.0  # and `_SPEED_STEPS` steps: how long its memory is watched before a start-up spike is released
)


class TrackedAttempt:
    def __init__(
        self, task: Task, now: float, machine: str, gpus: tuple[str, ...], model: str | None
    ) -> None:
        self.task, self.started, self.machine, self.gpus, self.gpu_model = task, now, machine, gpus, model
        self.usage = Usage()
        self.seen_at = now
        self._busy_cores = task.size.cores
        self.waits_on_gpu = False  # The GPU sets its pace, so most of one core only spins.
        self.asleep = False  # It uses almost no processor time, and no GPU memory.
        self.working = False  # It is past its start-up, so the GPU's readings show it.
        self.jumped = False  # It started ahead of a run that was waiting for memory.
        self.pausing = False
        self.rate: float | None = None  # steps a second, since its co-located runs last changed
        self.alone_rate: float | None = None
        self.load: float | None = None  # the share of the GPU that it would keep busy alone
        self.busy_s = 0.0  # its even part of the GPU's busy time, used when speeds are not known
        self.lost_s = 0.0  # the time that sharing has cost it, used in the same case
        self.most_sharing = 1
        self.learned: Measurement | None = None  # as last passed on to the forecast
        self.learned_from: object = None
        # The fewest co-located runs that it was timed with, and its speed then.
        self._best: tuple[int, float] | None = None
        self._anchor: tuple[int, float] | None = None
        self._cpu_mark = now, 0.0
        self._lately = deque([(now, self.usage)])
        self._start_up: tuple[float, int, int] | None = (
            None  # the time, step and peak memory when that was over
        )
        self._stepped_at = math.inf
        self._later_gpu_bytes = 0  # the most that it has held since

    def observe(self, now: float, usage: Usage, steady: bool, sharing: int) -> None:
        """Take in a report. `steady` says that every run on its GPU is past its first step."""
        before, self.usage, self.seen_at = self.usage, usage, now
        self.working = self.working or self.stepped
        self._lately.append((now, usage))
        while now - self._lately[1][0] >= LAG_S:
            self._lately.popleft()
        self._watch_memory(now)
        since, cpu_seconds = self._cpu_mark
        if now - since >= _CORES_WINDOW_S:
            recent = max((usage.cpu_seconds - cpu_seconds) / (now - since), _LEAST_CORES)
            self._busy_cores = recent if since == self.started else (self._busy_cores + recent) / 2
            self.asleep = recent < _ASLEEP_CORES and not self.peak_gpu_bytes
            self._cpu_mark = now, usage.cpu_seconds
        if not steady or usage.step is None or usage.step_at is None or usage.step == before.step:
            return
        if self._anchor is None or usage.step < self._anchor[0]:
            self._anchor = usage.step, usage.step_at
        steps, seconds = usage.step - self._anchor[0], usage.step_at - self._anchor[1]
        if steps and seconds >= (_SPEED_WINDOW_S if steps >= _SPEED_STEPS else _LONG_STEP_S):
            self.rate = steps / seconds
            if sharing == 1:
                self.alone_rate = self.rate
            if self.alone_rate and (self._best is None or sharing <= self._best[0]):
                self._best = sharing, self.rate

    def _watch_memory(self, now: float) -> None:
        if self.stepped:
            self._stepped_at = min(self._stepped_at, now)
        if self._start_up is None and now - self._stepped_at >= LAG_S:
            self._start_up = now, self.usage.step or 0, self.peak_gpu_bytes
        if self._start_up:
            rose = self.peak_gpu_bytes > self._start_up[2]  # perhaps between two readings
            held = self.peak_gpu_bytes if rose else self.usage.gpu_bytes
            self._later_gpu_bytes = max(self._later_gpu_bytes, held)

    def finish(self, now: float, usage: Usage) -> None:
        """Take in the last report. A lost machine gives an empty one, which must not undo the earlier ones."""
        seen, self.seen_at = self.usage, now
        self.usage = replace(
            seen if usage.step is None else usage,
            peak_gpu_bytes=max(seen.peak_gpu_bytes, seen.gpu_bytes, usage.peak_gpu_bytes, usage.gpu_bytes),
            peak_host_bytes=max(self.peak_host_bytes, usage.peak_host_bytes, usage.host_bytes),
            cpu_seconds=max(seen.cpu_seconds, usage.cpu_seconds),
            sharing_mode="mps" if "mps" in (seen.sharing_mode, usage.sharing_mode) else "time",
        )
        self.working = self.working or self.stepped

    def sharing_changed(self) -> None:
        if self.rate and self.alone_rate:
            self.alone_rate = max(self.alone_rate, self.rate)
        self.rate = self._anchor = None

    @property
    def cores(self) -> float:
        return self.task.run.cpus or cores_needed(self._busy_cores, self.waits_on_gpu)

    @property
    def stepped(self) -> bool:
        return (self.usage.step or 0) > self.usage.first_step

    @property
    def longest_start_up_s(self) -> float:
        """Return the age from which it is taken to be training, whatever it shows. One that compiles holds memory."""
        longest = _LONGEST_COMPILING_S if self.peak_gpu_bytes else _LONGEST_LOADING_S
        return min(longest, self.task.time.alone_s / 2) if self.task.time else longest

    @property
    def pace(self) -> float | None:
        """Return its present speed as a share of its speed alone."""
        return min(self.rate / self.alone_rate, 1.0) if self.rate and self.alone_rate else None

    def expected_pace(self) -> float | None:
        """Return its present speed as a share of the speed that was forecast for it alone."""
        steps = (self.usage.total_steps or 0) - self.usage.first_step
        return (
            self.rate * self.task.time.alone_s / steps if self.rate and self.task.time and steps > 0 else None
        )

    @property
    def expected_load(self) -> float | None:
        return self.load or (self.task.time.load if self.task.time else None)

    @property
    def shown_gpu_bytes(self) -> int:
        """Return the memory that it has held for so long that any reading of the GPU includes it."""
        return min(usage.gpu_bytes for _, usage in self._lately)

    @property
    def shown_host_bytes(self) -> int:
        return min(usage.host_bytes for _, usage in self._lately)

    @property
    def peak_gpu_bytes(self) -> int:
        return max(self.usage.peak_gpu_bytes, self.usage.gpu_bytes)

    @property
    def peak_host_bytes(self) -> int:
        return max(self.usage.peak_host_bytes, self.usage.host_bytes)

    @property
    def peak_seen(self) -> bool:
        return self.stepped or (self.working and self.seen_at - self.started > _PEAK_SEEN_AFTER_S)

    @property
    def margin(self) -> float:
        return 1.0 if self.peak_seen or self.task.size.alike else _EARLY_MARGIN

    def most_on_gpu(self, measured: bool) -> float:
        """Return the most runs that its GPU may hold.

        A run that has run out of memory only once, and whose peak has since been seen, sets no limit.
        """
        trusted = measured and self.task.gpu_shortages == 1 and self.peak_seen and self.peak_gpu_bytes
        return math.inf if trusted else self.task.most_on_gpu

    def reserved_gpu_bytes(self) -> float:
        task = self.task
        expected = task.least_gpu_bytes if self.peak_seen and not task.size.alike else task.gpu_bytes
        if (steady := self._steady_gpu_bytes()) < self.peak_gpu_bytes:
            return max(steady, task.least_gpu_bytes, (task.run.gpu_memory_gib or 0) * GIB)
        return max(self.peak_gpu_bytes * self.margin, expected)

    def _steady_gpu_bytes(self) -> float:
        """Return what it needs now that its start-up is over, with a margin, or infinity until that is known.

        cuDNN's trials, for one, take several times that. A peak that its like reached later may be still to come.
        """
        if not self._start_up or not self._later_gpu_bytes:
            return math.inf
        since, step, _ = self._start_up
        settled = self.seen_at - since >= _SETTLED_S and (self.usage.step or 0) - step >= _SPEED_STEPS
        size = self.task.size
        to_come = size.alike and size.gpu_bytes > self.peak_gpu_bytes * _SAME_PEAK
        return self._later_gpu_bytes * _EARLY_MARGIN if settled and not to_come else math.inf

    def reserved_host_bytes(self) -> float:
        size = self.task.size
        return max(
            self.peak_host_bytes * self.margin, 0 if self.peak_seen and not size.alike else size.host_bytes
        )

    def left(self) -> Time | None:
        """Return the time that it still needs, if that can be told."""
        usage, expected = self.usage, self.task.time
        rate = self.alone_rate
        if rate and usage.total_steps is not None and usage.step is not None:
            seconds = max(usage.total_steps - usage.step, 0) / rate
            return Time(seconds, seconds * (self.expected_load or 1.0))
        if expected is None or not expected.alone_s:
            return expected
        if usage.total_steps and usage.step is not None and usage.total_steps > usage.first_step:
            return expected.times(
                max(usage.total_steps - usage.step, 0) / (usage.total_steps - usage.first_step)
            )
        done = (self.seen_at - self.started - self.lost_s) / expected.alone_s
        return expected.times(max(1 - done, 0.05))

    def measurement(self, finished: bool = False) -> Measurement:
        usage, age = self.usage, self.seen_at - self.started
        seconds = alone = busy = None
        sharing = self.most_sharing
        if self._best and usage.total_steps and (self.load or not self.gpus):
            sharing, rate = self._best
            seconds = usage.total_steps / rate
            alone = min(usage.total_steps / (self.alone_rate or rate), seconds)
            busy = alone * self.load if self.load else None
            if finished and not usage.first_step and age < 2 * _PEAK_SEEN_AFTER_S:
                seconds, alone = age, age * alone / seconds  # start-up is a real part of a brief run
        elif finished and age > 0 and self.task.progress < 0.5:
            seconds = age / (1 - self.task.progress)
            alone = (age - self.lost_s) / (1 - self.task.progress)
            busy = self.busy_s / (1 - self.task.progress) or None
        return Measurement(
            self.task.run.id,
            self.gpu_model,
            self.peak_gpu_bytes,
            self.peak_host_bytes,
            cores_needed(usage.cpu_seconds / age, self.waits_on_gpu) if age > 0 else 0.0,
            seconds,
            sharing,
            alone,
            busy,
            self.task.run.extent if seconds else None,
            usage.sharing_mode,
        )
