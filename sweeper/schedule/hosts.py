"""Tracks which runs are on each machine and GPU, and how much room is left."""

import math
from collections import deque

from sweeper.model import GIB, Gpu, Machine
from sweeper.schedule.capacity import CORES_SLACK, HEADROOM, Capacity, usable
from sweeper.schedule.running import LAG_S, TrackedAttempt
from sweeper.schedule.sharing import MOST_UNMEASURED, Probes, Sharing
from sweeper.schedule.waiting import Task

_RECENT_S = 30.0  # A failing run takes a while to die, and its co-located runs may be gone by then.
_UNKNOWN_HOST_BYTES = GIB / 4
_UNKNOWN_GPU_BYTES = 2 * GIB


class RecentPeak:
    """Remembers the most runs that a machine or GPU has lately held at once."""

    def __init__(self) -> None:
        self._left_at: dict[int, float] = {}

    def leaving(self, now: float, count: int) -> None:
        self._left_at[count] = now

    def during(self, now: float, attempt: TrackedAttempt, count: int) -> int:
        since = max(now - _RECENT_S, attempt.started)
        return max([count, *(held for held, at in self._left_at.items() if at > since)])


class SharedGpu:
    def __init__(self, host: "SharedMachine", gpu: Gpu) -> None:
        self.host, self.device = host, gpu
        self.sharing = Sharing(host.probes)
        self.attempts = self.sharing.attempts
        self.peak = RecentPeak()
        self.foreign_bytes = 0.0  # held by processes that are not ours
        self._freed: deque[tuple[float, float]] = deque()

    def leave(self, now: float, attempt: TrackedAttempt) -> None:
        self.peak.leaving(now, len(self.attempts))
        self.sharing.leave(now, attempt)
        self._freed.append((now, attempt.peak_gpu_bytes or math.inf))

    def read(self, now: float, gpu: Gpu) -> None:
        self.device = gpu
        self.sharing.read(now, gpu.use)
        while self._freed and now - self._freed[0][0] > LAG_S:
            self._freed.popleft()
        # The GPU's reading and the runs' reports are of different moments, so they only bound the rest.
        least = sum(attempt.shown_gpu_bytes for attempt in self.attempts)
        most = sum(map(self._reserved, self.attempts)) + sum(freed for _, freed in self._freed)
        self.foreign_bytes = max(min(self.foreign_bytes, gpu.used_bytes - least), gpu.used_bytes - most, 0.0)

    def room_for(self, attempt: TrackedAttempt) -> float:
        """Return the GPU memory available to this attempt."""
        others = sum(self._reserved(other) for other in self.attempts if other is not attempt)
        return self.device.memory_bytes - self.foreign_bytes - others

    def _reserved(self, attempt: TrackedAttempt) -> float:
        if attempt.task.size.known or attempt.working:
            return attempt.reserved_gpu_bytes()
        return max(attempt.reserved_gpu_bytes(), self._usable / MOST_UNMEASURED)

    @property
    def _usable(self) -> float:
        return usable(Capacity(gpu_bytes=self.device.memory_bytes)).gpu_bytes - self.foreign_bytes

    def has_memory(self, task: Task, measured: bool) -> bool:
        """Return whether the task's memory fits. Unless `measured`, only declarations and past failures count."""
        if self.device.memory_bytes - self.foreign_bytes < task.least_free_bytes:
            return False
        if not self.attempts:
            return self.device.memory_bytes - self.foreign_bytes >= self._needed_alone(task, measured)
        if len(self.attempts) >= min(task.most_on_gpu, *(a.most_on_gpu(measured) for a in self.attempts)):
            return False
        if not measured:
            tasks = (task, *(attempt.task for attempt in self.attempts))
            declared = sum(each.run.gpu_memory_gib or 0 for each in tasks) * GIB
            return not declared or declared <= self.device.memory_bytes - self.foreign_bytes
        reserved = [self._reserved(attempt) for attempt in self.attempts]
        need = (
            task.gpu_bytes
            if task.size.known
            else max(*reserved, self._usable / MOST_UNMEASURED, task.gpu_bytes)
        )
        return sum(reserved) + need <= self._usable

    def _needed_alone(self, task: Task, measured: bool) -> float:
        """Return the free memory that the task waits for. It never exceeds a free GPU's, as only trying will tell."""
        total = self.device.memory_bytes
        need = task.size.gpu_bytes if measured else (task.run.gpu_memory_gib or 0) * GIB
        if not (need and task.size.alike):
            need = min(max(need, _UNKNOWN_GPU_BYTES), total / 2)
        return min(need, total * HEADROOM)

    def may_pass(self, task: Task, blocked: Task) -> bool:
        """Return whether `task` could start here without delaying `blocked`, which waits for this GPU's memory."""
        if blocked.gpus > 1 or blocked.most_on_gpu < math.inf:
            return False
        jumped = sum(self._reserved(attempt) for attempt in self.attempts if attempt.jumped)
        return jumped + task.gpu_bytes + blocked.gpu_bytes <= self._usable

    def drained_in(self) -> tuple[float, int]:
        lefts = [attempt.left() for attempt in self.attempts]
        return max((left.alone_s if left else math.inf for left in lefts), default=0.0), len(lefts)


class SharedMachine:
    def __init__(self, machine: Machine, probes: Probes) -> None:
        self.machine, self.probes = machine, probes
        self.attempts: list[TrackedAttempt] = []
        self.peak = RecentPeak()
        self.gpus: list[SharedGpu] = []  # those in the last reading
        self._gpus: dict[str, SharedGpu] = {}

    def read(self, now: float, machine: Machine) -> None:
        self.machine = machine
        for gpu in machine.gpus:
            if gpu.id not in self._gpus:
                self._gpus[gpu.id] = SharedGpu(self, gpu)
            self._gpus[gpu.id].read(now, gpu)
        self.gpus = [self._gpus[gpu.id] for gpu in machine.gpus]

    def gpus_of(self, attempt: TrackedAttempt) -> list[SharedGpu]:
        return [self._gpus[gpu] for gpu in attempt.gpus]

    def admits(self, task: Task, measured: bool) -> bool:
        """Return whether host memory and declared cores allow the task. An empty machine takes any run."""
        if not self.attempts:
            return True
        tasks = (task, *(attempt.task for attempt in self.attempts))
        if len(self.attempts) >= min(each.most_on_machine for each in tasks):
            return False
        if task.run.cpus and sum(each.run.cpus or 0 for each in tasks) > self.machine.cores + 1e-9:
            return False
        if not measured:
            return True
        to_come = sum(
            (attempt.reserved_host_bytes() or _UNKNOWN_HOST_BYTES) - attempt.shown_host_bytes
            for attempt in self.attempts
        )
        ours = sum(attempt.reserved_host_bytes() for attempt in self.attempts)
        need = task.size.host_bytes or _UNKNOWN_HOST_BYTES
        # The headroom is a share of what we could have, so a machine that others have nearly filled is usable.
        return to_come + need + (1 - HEADROOM) * (ours + need) <= self.machine.available_bytes

    def has_cores(self, now: float, task: Task, gpu: SharedGpu) -> bool:
        """Return whether the task has cores. Other GPUs that are still finding their limit keep their even share."""
        even = self.machine.cores / len(self.gpus)
        kept = sum(
            max(even - sum(attempt.cores for attempt in other.attempts), 0)
            for other in self.gpus
            if other is not gpu and other.attempts and other.sharing.warming(now)
        )
        used = sum(attempt.cores for attempt in self.attempts)
        return used + kept + task.size.cores <= usable(Capacity(cores=self.machine.cores)).cores

    def has_core_each(self, task: Task) -> bool:
        """Return whether a run without a GPU has a whole core, or as many as it was declared or seen to use."""

        def whole(each: Task, seen: float) -> float:
            return each.run.cpus or max(math.floor(seen + CORES_SLACK), 1)

        used = sum(a.cores if a.gpus else whole(a.task, a.cores) for a in self.attempts)
        return not self.attempts or used + whole(task, task.size.cores) <= self.machine.cores + 1e-9
