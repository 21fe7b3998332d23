"""Machines and cards as the scheduler sees them: who is on each, and what room is left."""

import math
from collections import deque

from sweeper.model import GIB, Gpu, Machine
from sweeper.schedule.attempt import LAG_S, Attempt
from sweeper.schedule.forecast import HEADROOM
from sweeper.schedule.sharing import BLIND, Probes, Sharing
from sweeper.schedule.waiting import Job

_RECENT_S = 30.0  # a run that fails takes a while to die, and its company may be gone by then
_UNKNOWN_HOST_BYTES = GIB / 4
_UNKNOWN_GPU_BYTES = 2 * GIB
CORES_SLACK = 0.25


class Crowd:
    """How many runs a place has held at once, lately."""

    def __init__(self) -> None:
        self._left_at: dict[int, float] = {}

    def leaving(self, now: float, count: int) -> None:
        self._left_at[count] = now

    def around(self, now: float, attempt: Attempt, count: int) -> int:
        since = max(now - _RECENT_S, attempt.started)
        return max([count, *(held for held, at in self._left_at.items() if at > since)])


class SharedGpu:
    def __init__(self, host: "Host", gpu: Gpu) -> None:
        self.host, self.gpu = host, gpu
        self.sharing = Sharing(host.probes)
        self.attempts = self.sharing.attempts
        self.crowd = Crowd()
        self.foreign_bytes = 0.0  # other people's
        self._freed: deque[tuple[float, float]] = deque()

    def leave(self, now: float, attempt: Attempt) -> None:
        self.crowd.leaving(now, len(self.attempts))
        self.sharing.leave(now, attempt)
        self._freed.append((now, attempt.peak_gpu_bytes or math.inf))

    def read(self, now: float, gpu: Gpu) -> None:
        self.gpu = gpu
        self.sharing.read(now, gpu.use)
        while self._freed and now - self._freed[0][0] > LAG_S:
            self._freed.popleft()
        # The card's reading and the runs' reports are of different moments, so they only bound the rest.
        least = sum(attempt.shown_gpu_bytes for attempt in self.attempts)
        most = sum(map(self._reserved, self.attempts)) + sum(freed for _, freed in self._freed)
        self.foreign_bytes = max(min(self.foreign_bytes, gpu.used_bytes - least), gpu.used_bytes - most, 0.0)

    def room_for(self, attempt: Attempt) -> float:
        """What the others left it."""
        others = sum(self._reserved(other) for other in self.attempts if other is not attempt)
        return self.gpu.memory_bytes - self.foreign_bytes - others

    def _reserved(self, attempt: Attempt) -> float:
        if attempt.job.size.known or attempt.working:
            return attempt.reserved_gpu_bytes()
        return max(attempt.reserved_gpu_bytes(), self._usable / BLIND)

    @property
    def _usable(self) -> float:
        return self.gpu.memory_bytes * HEADROOM - self.foreign_bytes

    def has_memory(self, job: Job, measured: bool) -> bool:
        """With a fixed `per_gpu`, only declarations and past failures count."""
        if not self.attempts:
            return self.gpu.memory_bytes - self.foreign_bytes >= self._needed_alone(job, measured)
        if len(self.attempts) >= min(job.card_company, *(a.card_company(measured) for a in self.attempts)):
            return False
        if not measured:
            jobs = (job, *(attempt.job for attempt in self.attempts))
            declared = sum(each.run.gpu_memory_gib or 0 for each in jobs) * GIB
            return not declared or declared <= self.gpu.memory_bytes - self.foreign_bytes
        reserved = [self._reserved(attempt) for attempt in self.attempts]
        need = job.gpu_bytes if job.size.known else max(*reserved, self._usable / BLIND, job.gpu_bytes)
        return sum(reserved) + need <= self._usable

    def _needed_alone(self, job: Job, measured: bool) -> float:
        """No figure keeps a run off a card that is wholly free: only trying will tell."""
        total = self.gpu.memory_bytes
        need = job.size.gpu_bytes if measured else (job.run.gpu_memory_gib or 0) * GIB
        if not (need and job.size.alike):
            need = min(max(need, _UNKNOWN_GPU_BYTES), total / 2)
        return min(need, total * HEADROOM)

    def may_pass(self, job: Job, blocked: Job) -> bool:
        """Could `job` start here without delaying `blocked`, which is waiting for this card's memory?"""
        if blocked.cards > 1 or blocked.card_company < math.inf:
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
        self.crowd = Crowd()
        self.cards: list[SharedGpu] = []  # those in the last reading
        self._cards: dict[str, SharedGpu] = {}

    def read(self, now: float, machine: Machine) -> None:
        self.machine = machine
        for gpu in machine.gpus:
            if gpu.id not in self._cards:
                self._cards[gpu.id] = SharedGpu(self, gpu)
            self._cards[gpu.id].read(now, gpu)
        self.cards = [self._cards[gpu.id] for gpu in machine.gpus]

    def cards_of(self, attempt: Attempt) -> list[SharedGpu]:
        return [self._cards[gpu] for gpu in attempt.gpus]

    def admits(self, job: Job, measured: bool) -> bool:
        """Whether host memory and declared cores allow it. An empty machine takes any run."""
        if not self.attempts:
            return True
        jobs = (job, *(attempt.job for attempt in self.attempts))
        if len(self.attempts) >= min(each.machine_company for each in jobs):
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

    def has_cores(self, now: float, job: Job, card: SharedGpu) -> bool:
        """Cards that are still finding their limit keep their even part of the cores."""
        even = self.machine.cores / len(self.cards)
        kept = sum(
            max(even - sum(attempt.cores for attempt in other.attempts), 0)
            for other in self.cards
            if other is not card and other.attempts and other.sharing.warming(now)
        )
        used = sum(attempt.cores for attempt in self.attempts)
        return used + kept + job.size.cores <= self.machine.cores + CORES_SLACK

    def has_core_each(self, job: Job) -> bool:
        """For a run without a GPU: a whole core, or more if it was declared or seen to use more."""

        def whole(each: Job, seen: float) -> float:
            return each.run.cpus or max(math.floor(seen + CORES_SLACK), 1)

        used = sum(a.cores if a.gpus else whole(a.job, a.cores) for a in self.attempts)
        return not self.attempts or used + whole(job, job.size.cores) <= self.machine.cores + 1e-9
