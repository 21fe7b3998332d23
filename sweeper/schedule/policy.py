"""Decides which run starts where, and when. The caller supplies the time and readings, and acts on it."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from sweeper.formatting import gib
from sweeper.model import GIB, Gpu, Machine, Measurement, Reason, Run, SharingMode, Usage, label
from sweeper.schedule.capacity import PerGpu, never_fits, threads
from sweeper.schedule.forecast import End
from sweeper.schedule.hosts import SharedGpu, SharedMachine
from sweeper.schedule.lookahead import WORTH_S, Lookahead
from sweeper.schedule.measurements import MeasurementLog
from sweeper.schedule.placing import Placement, Placer
from sweeper.schedule.running import TrackedAttempt
from sweeper.schedule.sharing import SATURATED, Probes
from sweeper.schedule.waiting import Task, Waiting

__all__ = ["Decision", "RunStart", "Scheduler", "never_fits", "threads"]

_MOST_PAUSES = 3
_MORE_ROOM = 1.25
_TAKEN_SHARE = 0.15  # of a GPU; a desktop holds less, and never gives it back
_MOST_WAITS = 10


@dataclass(frozen=True)
class RunStart:
    run_id: str
    machine: str
    gpus: tuple[str, ...]
    threads: int | None = None  # None: as `threads` has it
    mps: bool = False
    others: tuple[str, ...] = ()  # the further runs of its stack


@dataclass(frozen=True)
class Decision:
    starts: list[RunStart]
    pauses: list[str]  # runs to be asked to save and end; each comes back through `ended` and `add`


class Scheduler:
    """Schedules one sweep. `known` are its other runs, whose measurements serve as neighbours."""

    def __init__(
        self,
        per_gpu: PerGpu,
        measurements: Iterable[Measurement] = (),
        known: Iterable[Run] = (),
        mode: SharingMode = "time",
    ) -> None:
        self.per_gpu, self._mode = per_gpu, mode
        self._kept_from_mps: set[str] = set()
        self._measured = MeasurementLog(measurements, known)
        self._waiting = Waiting(self._measured.forecast)
        self._running: dict[str, TrackedAttempt] = {}
        self._unfinished: dict[str, Task] = {}
        self._hosts: dict[str, SharedMachine] = {}
        self._probes = Probes()
        self._short_of_host: set[str] = set()
        self._typical = Run("", {}, {})
        self._resumable = False
        self._now = -math.inf
        # This is asked just before a run starts. One that it refuses, as another worker has it, leaves the queue.
        self.claim: Callable[[Run], bool] = lambda run: True
        # A run that this refuses is left to another machine for now, and stays in the queue.
        self.wanted: Callable[[Run], bool] = lambda run: True
        self.most_at_once = math.inf  # on all machines together
        self.workers = 1  # that share the sweep, or are about to

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    @property
    def _runs_going(self) -> int:
        return len(self._running)

    def add(self, run: Run, progress: float = 0.0) -> None:
        """Queue a run, or queue it again. `progress` is the share of it that is already saved."""
        task = self._unfinished.setdefault(run.id, self._waiting.task(run))
        task.run, task.progress = run, progress if 0 < progress < 1 else 0.0  # 1 means it has been extended
        self._typical = run
        self._measured.add_run(run)
        self._waiting.put(task)

    def remove(self, run_id: str) -> None:
        """Take a waiting run out of the queue."""
        self._waiting.take(self._unfinished.pop(run_id))

    def decide(self, now: float, machines: Sequence[Machine], deadline: float | None = None) -> Decision:
        """Return the runs to start and pause. The caller must start them. At `deadline` the money runs out."""
        hosts = self._read(now, machines)
        gpus = [gpu for host in hosts for gpu in host.gpus]
        useless = [attempt for gpu in gpus for attempt in gpu.sharing.review(now)]
        if self._measured.take_changed():
            self._waiting.outdate()
            for attempt in self._running.values():
                if attempt.task.time is None and (time := self._measured.forecast.time(attempt.task.run)):
                    attempt.task.time = time.times((1 - attempt.task.progress) * attempt.task.stacked)
        self._waiting.refresh()
        lookahead = self._lookahead(hosts, math.inf if deadline is None else deadline - now)
        pauses = self._pause(gpus, useless, lookahead) if self.per_gpu == "auto" else []
        starts = []
        while self._waiting and lookahead.budget_s > 0 and (chosen := self._choose(now, hosts, lookahead)):
            if self.claim(chosen[0].run):
                starts.append(self._start(now, *chosen))
            else:
                self.remove(chosen[0].run.id)
        return Decision(starts, pauses)

    def _read(self, now: float, machines: Sequence[Machine]) -> list[SharedMachine]:
        self._now = now
        for machine in machines:
            if machine.id not in self._hosts:
                self._hosts[machine.id] = SharedMachine(machine, self._probes)
            self._hosts[machine.id].read(now, machine)
            for model in {gpu.card for gpu in machine.gpus} or (None,):
                self._measured.add_model(model)
        return [self._hosts[machine.id] for machine in machines]

    def _lookahead(
        self, hosts: Sequence[SharedMachine], budget_s: float = math.inf, end: End = "mid"
    ) -> Lookahead:
        gpus = sum(len(host.gpus) for host in hosts) if self._typical.gpus != 0 else 0
        return Lookahead(self._waiting, self._running.values(), gpus, budget_s, end)

    def _next_up(self, budget_s: float = math.inf) -> list[Task]:
        return [task for task in self._waiting.next_up(budget_s) if self.wanted(task.run)]

    def leaves_the_rest(self) -> bool:
        """Say whether runs are waiting, and all that could start next are left to other machines."""
        return bool(self._waiting) and not self._next_up()

    def _choose(
        self, now: float, hosts: list[SharedMachine], lookahead: Lookahead
    ) -> tuple[Task, Placement, bool] | None:
        """Return the next run to start, its place, and whether it jumps the queue."""
        if self._runs_going >= self.most_at_once:
            return None
        placer = Placer(now, hosts, self.per_gpu, lookahead)
        tasks = self._next_up(lookahead.budget_s)
        if tasks:
            self._waiting.renew(tasks[0])
        tried = set()
        for task in tasks:
            kind = task.key[:2], task.run.gpus, task.run.cpus, round(math.log1p(task.gpu_bytes) * 5)
            if kind in tried or not lookahead.ends_in_time(task):
                continue
            if task.most_on_gpu == task.most_on_machine == math.inf and not task.least_free_bytes:
                tried.add(kind)
            self._waiting.renew(task)
            if placement := placer.find(task):
                return task, placement, placer.blocked is not None
        # A GPU that is paid for and would stand empty may as well take a run as far as it gets.
        if self._resumable or not self._running:
            for task in reversed(tasks):
                if not lookahead.ends_in_time(task) and (placement := placer.find(task, only_empty=True)):
                    return task, placement, True
        return None

    def _start(self, now: float, task: Task, placement: Placement, jumped: bool) -> RunStart:
        self._waiting.take(task)
        ids = tuple(gpu.device.id for gpu in placement.gpus)
        attempt = TrackedAttempt(
            task, now, placement.host.machine.id, ids, placement.gpus[0].device.card if ids else None
        )
        attempt.jumped = jumped
        self._measured.add_model(attempt.gpu_model)
        self._running[task.run.id] = attempt
        placement.host.attempts.append(attempt)
        for gpu in placement.gpus:
            gpu.sharing.join(now, attempt)
        mps = self._mode == "mps" and len(ids) == 1 and task.run.id not in self._kept_from_mps
        return RunStart(task.run.id, attempt.machine, ids, mps=mps)

    def pruned(self, run_id: str, is_urgent: bool) -> None:
        """Note that a running run is being pruned. Only in a stack does its process go on."""

    def regroup(self, is_all_started: bool) -> list[str]:
        """Return a run of each stack that is to be paused and formed anew."""
        return []

    def keep_from_mps(self, run_id: str) -> None:
        """Start a run outside MPS from now on. There its faults are its own, and reach no other run."""
        self._kept_from_mps.add(run_id)

    def _pause(self, gpus: list[SharedGpu], useless: list[TrackedAttempt], lookahead: Lookahead) -> list[str]:
        def movable(attempt: TrackedAttempt) -> bool:
            left = attempt.left()
            long = left is not None and left.alone_s > WORTH_S
            return long and attempt.usage.resumable and attempt.task.pauses < _MOST_PAUSES

        chosen = [
            attempt
            for attempt in filter(movable, useless)
            if lookahead.can_wait(attempt) or not self._gpus_of(attempt)[0].sharing.full
        ]
        for gpu in gpus:
            if any(attempt.pausing or attempt in chosen for attempt in gpu.attempts):
                continue
            if others := list(filter(movable, lookahead.in_the_way(gpu))):
                chosen.append(max(others, key=lambda attempt: attempt.load or 0.0))
                gpu.sharing.cap(len(gpu.attempts) - 1)
                gpu.sharing.making_way = True
        for attempt in chosen:
            attempt.pausing = True
            attempt.task.pauses += 1
        return [attempt.task.run.id for attempt in chosen]

    def observe(self, now: float, run_id: str, usage: Usage) -> None:
        attempt = self._running.get(run_id)
        if attempt is None:
            return
        self._now = now
        self._resumable = self._resumable or usage.resumable
        gpus = self._gpus_of(attempt)
        if gpus:
            attempt.observe(now, usage, gpus[0].sharing.steady, len(gpus[0].attempts))
        else:
            attempt.observe(now, usage, attempt.stepped, 1)
        self._measured.watch(attempt)

    def _gpus_of(self, attempt: TrackedAttempt) -> list[SharedGpu]:
        return self._hosts[attempt.machine].gpus_of(attempt)

    def _most_sharing(self, attempt: TrackedAttempt, host: bool) -> int:
        shared: Sequence[SharedMachine | SharedGpu] = (
            [self._hosts[attempt.machine]] if host else self._gpus_of(attempt)
        )
        return max((one.peak.during(self._now, attempt, len(one.attempts)) for one in shared), default=1)

    def crowded(self, run_id: str, host: bool) -> bool:
        """Return whether a run that ran out of memory was sharing it with our other runs. Call it before `ended`.

        After each yes the run resumes with a third fewer runs beside it, until it runs alone.
        """
        attempt = self._running.get(run_id)
        if attempt is None:
            return False
        if host:
            self._short_of_host.add(run_id)
        return self._most_sharing(attempt, host) > 1

    def wait_for_others(self, run_id: str, gpu: Gpu) -> bool:
        """Return whether a run that ran out of memory alone is to wait, because others hold much of its GPU.

        `gpu` is as it was read after the run's end. The run then starts only with more free memory than that.
        """
        attempt, nearly_free = self._running.get(run_id), gpu.memory_bytes * (1 - _TAKEN_SHARE)
        had = gpu.memory_bytes - gpu.used_bytes
        if attempt is None or not attempt.gpus or had >= nearly_free or attempt.task.waits >= _MOST_WAITS:
            return False
        attempt.task.waits += 1
        more = max(had * _MORE_ROOM, had + gpu.memory_bytes * _TAKEN_SHARE)
        attempt.task.least_free_bytes = min(more, nearly_free)
        return True

    def ended(self, now: float, run_id: str, reason: Reason, usage: Usage) -> Measurement | None:
        """Record the end of an attempt, and return its measurement if anything was learned."""
        attempt = self._running.get(run_id)
        if attempt is None:
            return None
        self._now = now
        attempt.finish(now, usage)
        if reason is Reason.CROWDED:
            self._make_room(attempt, host=run_id in self._short_of_host or not attempt.gpus)
        self._short_of_host.discard(run_id)
        del self._running[run_id]
        host = self._hosts[attempt.machine]
        host.peak.leaving(now, len(host.attempts))
        host.attempts.remove(attempt)
        for gpu in self._gpus_of(attempt):
            gpu.leave(now, attempt)
        if reason in (Reason.DONE, Reason.PRUNED):
            del self._unfinished[run_id]
        return self._measured.close(attempt, reason)

    def _make_room(self, attempt: TrackedAttempt, host: bool) -> None:
        task, sharing = attempt.task, self._most_sharing(attempt, host)
        if host:
            task.most_on_machine = max(min(sharing, task.most_on_machine) * 2 // 3, 1)
            return
        task.most_on_gpu = max(min(sharing, task.most_on_gpu) * 2 // 3, 1)
        gpu = self._gpus_of(attempt)[0]
        task.gpu_shortages += 1
        had = max(attempt.peak_gpu_bytes * _MORE_ROOM, gpu.room_for(attempt) if attempt.peak_gpu_bytes else 0)
        task.least_gpu_bytes = max(task.least_gpu_bytes, had)
        if not attempt.peak_gpu_bytes:
            # With no memory figures, only the number of runs can be cut.
            gpu.sharing.cap(min(sharing - 1, gpu.sharing.limit))

    def measurements(self) -> list[Measurement]:
        """Return the measurements of the running attempts."""
        return [self._measured.of(attempt) for attempt in self._running.values() if attempt.peak_seen]

    def has_room(self, now: float, machines: Sequence[Machine]) -> bool:
        """Return whether one more run, like the last one added, would start now."""
        if self._waiting or self._runs_going >= self.most_at_once:
            return False
        hosts = self._read(now, machines)
        task = Task(replace(self._typical, id=""), 0)
        self._waiting.renew(task)
        return Placer(now, hosts, self.per_gpu, self._lookahead(hosts)).find(task) is not None

    def seconds_left(self, now: float, machines: Sequence[Machine], end: End = "mid") -> float | None:
        """Estimate the time left, or an end of its range. It is None until something has been timed."""
        hosts = [self._hosts[machine.id] for machine in machines if machine.id in self._hosts]
        if not hosts:
            return None
        at_once = sum(attempt.task.gpus for attempt in self._running.values())
        if self.per_gpu == "auto":
            # A GPU that a few heavy runs fill will take many light ones later.
            for host in hosts:
                full = [gpu for gpu in host.gpus if gpu.sharing.load >= SATURATED]
                at_once += sum(
                    max(int(host.machine.cores / len(host.gpus)) - len(gpu.attempts), 0) for gpu in full
                )
        most = self.most_at_once * max(self._typical.gpus or 1, 1) or math.inf
        return self._lookahead(hosts, end=end).seconds_left(int(min(at_once or len(hosts), most)))

    def running_seconds_left(self) -> float:
        """Estimate how long the running runs need, on average."""
        lefts = [left.alone_s / (one.pace or 1.0) for one in self._running.values() if (left := one.left())]
        return sum(lefts) / len(lefts) if lefts else 0.0

    def why_waiting(self, machines: Sequence[Machine]) -> str | None:
        """Return a sentence that says why nothing is running although runs wait, or None."""
        if self._running or not self._waiting:
            return None
        if not machines:
            return "No machine is available. The sweep goes on when one joins."
        task = self._waiting.next_up()[0]
        if never := never_fits(task.run, machines):
            return never
        gpus = [gpu for m in machines if m.id in self._hosts for gpu in self._hosts[m.id].gpus]
        taken = [gpu for gpu in gpus if not gpu.has_memory(task, self.per_gpu == "auto")]
        if not taken or task.run.gpus == 0 or len(gpus) - len(taken) >= task.gpus:
            return None
        gpu = min(taken, key=lambda gpu: gpu.foreign_bytes)
        return (
            f"Waiting for GPU memory: other processes hold {gpu.foreign_bytes / GIB:.1f} of "
            f"{gib(gpu.device.memory_bytes)} on GPU {gpu.device.id} ({gpu.device.card}), "
            f"which leaves too little for run {label(task.run.params) or task.run.id}. nvidia-smi lists them."
        )
