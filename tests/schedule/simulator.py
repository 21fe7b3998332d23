"""Simulates machines, GPUs and training runs, so that the real scheduler can be tried in seconds.

The scheduler sees only what the engine would show it. The model assumes this:

- A GPU has 24 GiB and a peak of 165 TFLOPS, and comes with 8 cores and 44 GiB of free host memory. A run keeps one
  core busy.
- Processes take turns on a GPU and never overlap, as without MPS. Each gets an equal share, or what it needs if that
  is less.
- Switching costs 5% of the GPU with two runs, nearing 10% with many. The GPU's reading counts it as busy time.
- With more runs than cores, all slow down in proportion.
- Runs' lengths vary by 2%. Speeds vary by 3% from second to second, and so does the reading of a GPU that is not
  full. Readings are a second or more old.
- A run starts up for 5 s holding only a CUDA context, then takes 90% of its memory, and the rest as its first step
  ends. The run whose allocation does not fit is the one that fails.
- The study's runs then compile for 27 to 40 CPU-seconds, and hardly use the GPU meanwhile. A random mix's runs
  compile for up to several minutes, some within their first step.
- Saving takes no time. A pause costs a new start-up, and a failure also the work since the last five-minute
  checkpoint.
- Memory bandwidth, caches, disks and heat are left out.
"""

import math
import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from sweeper.model import GIB, Gpu, Machine, Measurement, Reason, Run, Usage
from sweeper.schedule.policy import Decision, RunStart

_CONTEXT_BYTES = GIB // 2
_TRAINING_SHARE = 0.9  # of a run's peak memory; the rest comes with its first evaluation
_CALM_AFTER_S = 20.0
_BURST_S = 2.0


@dataclass(frozen=True)
class RunProfile:
    """Describes how a run really behaves, which the scheduler has to find out."""

    run: Run
    alone_s: float  # with a GPU to itself, start-up aside
    load: float  # the share of that time in which the GPU is busy
    gpu_bytes: int
    host_bytes: int = 2 * GIB
    cores: float = 1.0
    steps: int = 1000
    start_up_s: float = 5.0
    reports_steps: bool = True  # code that reports none cannot resume either
    compile_s: float = 0.0  # CPU-seconds between the start-up and training
    bursts: int = 1  # how often it uses the GPU for a moment meanwhile. The first is as compiling begins
    compiles_in_step: bool = False  # within its first step, as JAX does, rather than before its loop


@dataclass(frozen=True)
class Physics:
    slicing: float = 0.05  # the share of a GPU lost to switching between two runs; it nears double with many
    fair: bool = True  # light runs keep their speed on a full GPU; else all are slowed alike
    noise: float = 0.03  # of a run's speed from second to second, and of the GPU's reported use
    reports_use: bool = True
    checkpoint_s: float = 300.0


class Policy(Protocol):
    def add(self, run: Run, progress: float = 0.0) -> None: ...
    def decide(self, now: float, machines: Sequence[Machine], deadline: float | None = None) -> Decision: ...
    def observe(self, now: float, run_id: str, usage: Usage) -> None: ...
    def crowded(self, run_id: str, host: bool) -> bool: ...
    def ended(self, now: float, run_id: str, reason: Reason, usage: Usage) -> Measurement | None: ...


@dataclass
class Outcome:
    seconds: float = 0.0
    done: dict[str, float] = field(default_factory=dict)  # when each run finished
    failed: list[str] = field(default_factory=list)
    endings: Counter[Reason] = field(default_factory=Counter)
    starts: list[tuple[float, RunStart]] = field(default_factory=list)
    most_sharing: int = 0
    measurements: dict[str, Measurement] = field(default_factory=dict)


@dataclass
class _Process:
    profile: RunProfile
    start: RunStart
    began: float
    first_step: int
    steps: float
    saved: int
    saved_at: float
    step_at: float | None = None
    rate: float = 0.0
    pace: float = 0.0
    compiled_s: float = 0.0
    core_share: float = 0.0  # 0 during its start-up
    cpu_seconds: float = 0.0
    gpu_bytes: int = 0
    host_bytes: int = 0
    stop_at: int | None = None

    @property
    def compiling(self) -> bool:
        return self.compiled_s < self.profile.compile_s

    @property
    def uses_gpu(self) -> bool:
        profile = self.profile
        return not self.compiling or self.compiled_s % (profile.compile_s / profile.bursts) < _BURST_S

    def usage(self) -> Usage:
        profile = self.profile
        in_loop = self.core_share > 0 and (profile.compiles_in_step or not self.compiling)
        counted = profile.reports_steps and in_loop
        return Usage(
            int(self.steps) if counted else None,
            profile.steps if counted else None,
            self.step_at if counted else None,
            self.first_step,
            self.saved or None,
            counted,
            self.gpu_bytes,
            self.gpu_bytes,
            self.host_bytes,
            self.host_bytes,
            self.cpu_seconds,
        )


def lower_bound(profiles: Sequence[RunProfile], machines: Sequence[Machine]) -> float:
    """Return a time that no schedule beats: the longest run, or an even spread of GPU time, memory or cores."""
    gpus = [gpu for machine in machines for gpu in machine.gpus]
    return max(
        max(profile.alone_s + profile.start_up_s + profile.compile_s for profile in profiles),
        sum(t.alone_s * (t.load if (t.run.gpus or 1) == 1 else t.run.gpus or 1) for t in profiles)
        / len(gpus),
        sum(t.alone_s * t.gpu_bytes for t in profiles) / sum(gpu.memory_bytes for gpu in gpus),
        sum(t.alone_s * t.cores + t.compile_s for t in profiles) / sum(machine.cores for machine in machines),
    )


class Simulation:
    """Plays a policy against runs. A GPU's `used_bytes` in `machines` is held by other people throughout."""

    def __init__(
        self,
        policy: Policy,
        profiles: Sequence[RunProfile],
        machines: Sequence[Machine],
        physics: Physics | None = None,
        seed: int = 0,
    ) -> None:
        self._policy, self._machines, self._physics = policy, machines, physics or Physics()
        self._profiles = {profile.run.id: profile for profile in profiles}
        self._random = random.Random(seed)
        self._saved: dict[str, int] = {}
        self._running: dict[str, _Process] = {}
        self._use: dict[tuple[str, str], float] = {}
        self._changed_at = 0.0
        self._readings = machines
        self.now = 0.0
        self.outcome = Outcome()
        for profile in profiles:
            policy.add(profile.run)

    def run(self, until: float = math.inf, deadline: float | None = None) -> Outcome:
        outcome = self.outcome
        while len(outcome.done) + len(outcome.failed) < len(self._profiles) and self.now < until:
            self._decide(deadline)
            if not self._running and self.now - self._changed_at > _CALM_AFTER_S:
                break
            self._set_speeds()
            self._readings = [self._reading(machine) for machine in self._machines]  # a tick old when used
            self._advance(min(self._tick(), until - self.now))
        outcome.seconds = self.now
        return outcome

    def _decide(self, deadline: float | None) -> None:
        decision = self._policy.decide(self.now, self._readings, deadline)
        for start in decision.starts:
            saved = self._saved.get(start.run_id, 0)
            profile = self._profiles[start.run_id]
            self._running[start.run_id] = _Process(profile, start, self.now, saved, saved, saved, self.now)
            self.outcome.starts.append((self.now, start))
            self._changed_at = self.now
        for run_id in decision.pauses:
            self._running[run_id].stop_at = int(self._running[run_id].steps) + 1

    def _on(self, machine: Machine, gpu: Gpu | None = None) -> list[_Process]:
        here = (process for process in self._running.values() if process.start.machine == machine.id)
        return [process for process in here if gpu is None or gpu.id in process.start.gpus]

    def _set_speeds(self) -> None:
        for machine in self._machines:
            here = self._on(machine)
            by_cores = min(machine.cores / (sum(process.profile.cores for process in here) or 1), 1.0)
            for process in here:
                process.core_share = by_cores * (
                    self.now >= process.began + process.profile.start_up_s - 1e-6
                )
                process.pace = process.core_share * process.uses_gpu
            for gpu in machine.gpus:
                self._use[machine.id, gpu.id] = self._slice([p for p in self._on(machine, gpu) if p.pace])
                self.outcome.most_sharing = max(self.outcome.most_sharing, len(self._on(machine, gpu)))

    def _slice(self, working: list[_Process]) -> float:
        """Share one GPU's time out. Returns its use, in which switching counts as busy."""
        if not working:
            return 0.0
        capacity = 1 - 2 * self._physics.slicing * (1 - 1 / len(working))
        wanted = sum(process.profile.load * process.pace for process in working)
        left = capacity
        for done, process in enumerate(sorted(working, key=lambda process: process.profile.load)):
            wants = process.profile.load * process.pace
            most = left / (len(working) - done) if self._physics.fair else wants * capacity / wanted
            left -= min(wants, most)
            process.pace = min(wants, most) / process.profile.load
        return min(wanted / capacity, 1.0)

    def _reading(self, machine: Machine) -> Machine:
        gpus = []
        for gpu in machine.gpus:
            use = self._use[machine.id, gpu.id]
            use = min(use * self._random.gauss(1, self._physics.noise), 1.0) if use < 1 else use
            used = gpu.used_bytes + sum(process.gpu_bytes for process in self._on(machine, gpu))
            gpus.append(
                Gpu(gpu.id, gpu.card, gpu.memory_bytes, used, use if self._physics.reports_use else None)
            )
        available = machine.available_bytes - sum(process.host_bytes for process in self._on(machine))
        return replace(machine, available_bytes=available, gpus=tuple(gpus))

    def _tick(self) -> float:
        """Return the next time step: a second after any change, and longer while nothing happens."""
        quiet = self.now - self._changed_at
        tick = max((quiet - _CALM_AFTER_S) / 4, 1.0)
        for process in self._running.values():
            profile = process.profile
            noise = self._random.gauss(1, self._physics.noise / math.sqrt(tick))
            process.rate = (
                0.0 if process.compiling else process.pace * noise * profile.steps / profile.alone_s
            )
        for process in self._running.values():
            if process.rate:
                tick = min(tick, ((process.stop_at or process.profile.steps) - process.steps) / process.rate)
            elif not process.core_share:
                tick = min(tick, process.began + process.profile.start_up_s - self.now)
        return max(tick, 1e-3)

    def _advance(self, seconds: float) -> None:
        self.now += seconds
        for run_id, process in list(self._running.items()):
            profile, before = process.profile, int(process.steps)
            last = process.stop_at or profile.steps
            process.steps = min(process.steps + process.rate * seconds + 1e-9, last)
            process.cpu_seconds += profile.cores * seconds  # waiting for a GPU spins a core
            if process.compiling:
                process.compiled_s += process.core_share * seconds
                self._changed_at = self.now
            if int(process.steps) > before:
                process.step_at = self.now - process.began - process.steps % 1 / process.rate
                due = self.now - process.saved_at >= self._physics.checkpoint_s or process.steps == last
                if due and profile.reports_steps:
                    process.saved, process.saved_at = int(process.steps), self.now
            reason = self._allocate(process)
            if reason is None and process.steps == last:
                reason = Reason.DONE if last >= profile.steps else Reason.PAUSED
            if reason:
                self._end(process, reason)
            else:
                self._policy.observe(self.now, run_id, process.usage())

    def _allocate(self, process: _Process) -> Reason | None:
        """Give the process its memory, or return why it fails. It reaches its peak as its first step ends."""
        profile = process.profile
        share = 1.0 if process.steps >= process.first_step + 1 else _TRAINING_SHARE * bool(process.core_share)
        gpu_bytes = max(round(profile.gpu_bytes * share), min(_CONTEXT_BYTES, profile.gpu_bytes))
        host_bytes = round(profile.host_bytes * max(share, 0.25))
        if host_bytes == process.host_bytes and gpu_bytes == process.gpu_bytes:
            return None
        machine = next(machine for machine in self._machines if machine.id == process.start.machine)
        host_full = (
            sum(other.host_bytes for other in self._on(machine)) - process.host_bytes + host_bytes
            > machine.available_bytes
        )
        gpu_full = any(
            sum(other.gpu_bytes for other in self._on(machine, gpu)) - process.gpu_bytes + gpu_bytes
            > gpu.memory_bytes - gpu.used_bytes
            for gpu in machine.gpus
            if gpu.id in process.start.gpus
        )
        if host_full or gpu_full:
            return Reason.CROWDED if self._policy.crowded(profile.run.id, host_full) else Reason.OUT_OF_MEMORY
        process.gpu_bytes, process.host_bytes = gpu_bytes if process.start.gpus else 0, host_bytes
        return None

    def _end(self, process: _Process, reason: Reason) -> None:
        run, outcome = process.profile.run, self.outcome
        del self._running[run.id]
        self._changed_at = self.now
        outcome.endings[reason] += 1
        if seen := self._policy.ended(self.now, run.id, reason, process.usage()):
            outcome.measurements[run.id] = seen
        if reason is Reason.DONE:
            outcome.done[run.id] = self.now
        elif reason is Reason.OUT_OF_MEMORY:
            outcome.failed.append(run.id)
        else:
            self._saved[run.id] = process.saved
            self._policy.add(run, process.saved / process.profile.steps)
