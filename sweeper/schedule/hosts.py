"""Tracks which runs are on each machine and GPU, and how much room is left."""

import math
from collections import deque

from sweeper.model import GIB, Gpu, Machine
from sweeper.schedule.capacity import CORES_SLACK, HEADROOM, Resources, usable
from sweeper.schedule.running import LAG_S, Attempt
from sweeper.schedule.sharing import MOST_UNMEASURED, Probes, Sharing
from sweeper.schedule.waiting import Job

_RECENT_S = 30.0  # A failing run takes a while to die, and its co-located runs may be gone by then.
_UNKNOWN_HOST_BYTES = GIB / 4
_UNKNOWN_GPU_BYTES = 2 * GIB


class RecentPeak:
    """Remembers the most runs that a machine or GPU has lately held at once."""

    def __init__(self) -> None:
        self._left_at: dict[int, float] = {}

    def leaving(self, now: float, count: int) -> None:
        self._left_at[count] = now

    def around(self, now: float, attempt: Attempt, count: int) -> int:
        since = max(now - _RECENT_S, attempt.started)
        return max([count, *(held for held, at in self._left_at.items() if at > since)])


class SharedGpu:
    def __init__(self, host: "Host", gpu: Gpu) -> None:
        self.host, self.device = host, gpu
        self.sharing = Sharing(host.probes)
        self.attempts = self.sharing.attempts
        self.peak = RecentPeak()
        self.foreign_bytes = 0.0  # held by processes that are not ours
        self._freed: deque[tuple[float, float]] = deque()

    def leave(self, now: float, attempt: Attempt) -> None:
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

    def room_for(self, attempt: Attempt) -> float:
        """Return the GPU memory available to this attempt."""
        others = sum(self._reserved(other) for other in self.attempts if other is not attempt)
        return self.device.memory_bytes - self.foreign_bytes - others

    def _reserved(self, attempt: Attempt) -> float:
        if attempt.job.size.known or attempt.working:
            return attempt.reserved_gpu_bytes()
        return max(attempt.reserved_gpu_bytes(), self._usable / MOST_UNMEASURED)

    @property
    def _usable(self) -> float:
        return usable(Resources(gpu_bytes=self.device.memory_bytes)).gpu_bytes - self.foreign_bytes

    def has_memory(self, job: Job, measured: bool) -> bool:
        """Return whether the job's memory fits. Unless `measured`, only declarations and past failures count."""
        if self.device.memory_bytes - self.foreign_bytes < job.least_free_bytes:
            return False
        if not self.attempts:
            return self.device.memory_bytes - self.foreign_bytes >= self._needed_alone(job, measured)
        if len(self.attempts) >= min(job.most_on_gpu, *(a.most_on_gpu(measured) for a in self.attempts)):
            return False
        if not measured:
            jobs = (job, *(attempt.job for attempt in self.attempts))
            declared = sum(each.run.gpu_memory_gib or 0 for each in jobs) * GIB
            return not declared or declared <= self.device.memory_bytes - self.foreign_bytes
        reserved = [self._reserved(attempt) for attempt in self.attempts]
        need = (
            job.gpu_bytes if job.size.known else max(*reserved, self._usable / MOST_UNMEASURED, job.gpu_bytes)
        )
        return sum(reserved) + need <= self._usable

    def _needed_alone(self, job: Job, measured: bool) -> float:
        """Return the free memory that the job waits for. It never exceeds a free GPU's, as only trying will tell."""
        total = self.device.memory_bytes
        need = job.size.gpu_bytes if measured else (job.run.gpu_memory_gib or 0) * GIB
        if not (need and job.size.alike):
            need = min(max(need, _UNKNOWN_GPU_BYTES), total / 2)
        return min(need, total * HEADROOM)

    def may_pass(self, job: Job, blocked: Job) -> bool:
        """Return whether `job` could start here without delaying `blocked`, which waits for this GPU's memory."""
        if blocked.gpus > 1 or blocked.most_on_gpu < math.inf:
            return False
        jumped = sum(self._reserved(attempt) for attempt in self.attempts if attempt.jumped)
        return jumped + job.gpu_bytes + blocked.gpu_bytes <= self._usable

    def drained_in(self) -> tuple[float, int]:
        lefts = [attempt.left() for attempt in self.attempts]
        return max((left.alone_s if left else math.inf for left in lefts), default=0.0), len(lefts)


class Host:
    def __init__(self, machine: Machine, probes: Probes) -> None:
        self.machine, self.probes = machine, probes
        self.attempts: list[Attempt] = []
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

    def gpus_of(self, attempt: Attempt) -> list[SharedGpu]:
        return [self._gpus[gpu] for gpu in attempt.gpus]

    def admits(self, job: Job, measured: bool) -> bool:
        """Return whether host memory and declared cores allow the job. An empty machine takes any run."""
        if not self.attempts:
            return True
        jobs = (job, *(attempt.job for attempt in self.attempts))
        if len(self.attempts) >= min(each.most_on_machine for each in jobs):
            return False
        if job.run.cpus and sum(each.run.cpus or 0 for each in jobs) > self.machine.cores + 1e-9:
            return False
        if not measured:
            return True
        to_come = sum(
            (attempt.reserved_host_bytes() or _UNKNOWN_HOST_BYTES) - attempt.shown_host_bytes
            for attempt in self.attempts
        )
        ours = sum(attempt.reserved_host_bytes() for attempt in self.attempts)
        need = job.size.host_bytes or _UNKNOWN_HOST_BYTES
        # The headroom is a share of what we could have, so a machine that others have nearly filled is usable.
        return to_come + need + (1 - HEADROOM) * (ours + need) <= self.machine.available_bytes

    def has_cores(self, now: float, job: Job, gpu: SharedGpu) -> bool:
        """Return whether the job has cores. Other GPUs that are still finding their limit keep their even share."""
        even = self.machine.cores / len(self.gpus)
        kept = sum(
            max(even - sum(attempt.cores for attempt in other.attempts), 0)
            for other in self.gpus
            if other is not gpu and other.attempts and other.sharing.warming(now)
        )
        used = sum(attempt.cores for attempt in self.attempts)
        return used + kept + job.size.cores <= usable(Resources(cores=self.machine.cores)).cores

    def has_core_each(self, job: Job) -> bool:
        """Return whether a run without a GPU has a whole core, or as many as it was declared or seen to use."""

        def whole(each: Job, seen: float) -> float:
            return each.run.cpus or max(math.floor(seen + CORES_SLACK), 1)

        used = sum(a.cores if a.gpus else whole(a.job, a.cores) for a in self.attempts)
        return not self.attempts or used + whole(job, job.size.cores) <= self.machine.cores + 1e-9
