"""Estimates how long the rest of a sweep would take on machines that we do not have yet."""

import heapq
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from sweeper.model import Measurement, Run
from sweeper.schedule.capacity import PerGpu, Resources, runs_that_fit
from sweeper.schedule.forecast import LAUNCH_BOUND, Forecast, Size, Time, declared_time

Basis = Literal["measured", "scaled", "spec", "unknown"]

SLICING = 1.06  # Taking turns on a GPU stretches its busy time by this factor.
_ONE_WAVE = 0.75  # runs whose lengths are this near each other end together
_WAVE_SLACK = 0.1
_PLACED = 256  # This many of the longest runs are placed one by one. The rest are spread evenly.


@dataclass(frozen=True)
class Shape:
    card: str | None  # matched against `Measurement.card`; None for machines without GPUs
    tflops: float  # one GPU's peak, on the same scale as `throughput`
    gpu_memory_bytes: int  # per GPU
    gpus: int  # per machine
    machines: int
    cores: float  # per machine
    memory_bytes: int  # per machine


@dataclass(frozen=True)
class Estimate:
    hours: float | None  # without set-up; None when the basis is `unknown`
    basis: Basis


class _Kind(NamedTuple):
    """Describes runs that are alike within a few percent, which are estimated together."""

    alone_s: float
    busy_s: float
    floor_s: float  # what a faster GPU would not shorten
    gpu_bytes: float
    host_bytes: float
    cores: float
    gpus: int | None


class Estimator:
    """Estimates one sweep's remaining time on any number of machine shapes.

    `runs` are the runs still to do, `progress` the share of each that is already saved, and `known` the
    sweep's other runs, whose measurements serve as neighbours. `throughput` gives the peak TFLOPS of each
    `Measurement.card`; a GPU missing from it is never scaled from. To count measurements as a shape's
    own, give them the shape's `card` name.
    """

    def __init__(
        self,
        runs: Iterable[Run],
        measurements: Iterable[Measurement] = (),
        throughput: Mapping[str, float] | None = None,
        *,
        known: Iterable[Run] = (),
        progress: Mapping[str, float] | None = None,
        per_gpu: PerGpu = "auto",
    ) -> None:
        self._runs = list(runs)
        self._throughput = throughput or {}
        self._progress = progress or {}
        self._per_gpu = per_gpu
        by_id = {run.id: run for run in (*known, *self._runs)}
        self._forecasts: dict[str | None, Forecast] = {}
        self._timed: Counter[str | None] = Counter()
        memory = Forecast()  # a run's memory hardly depends on the GPU
        for seen in sorted(measurements, key=lambda seen: seen.peak_gpu_bytes):
            if run := by_id.get(seen.run_id):
                memory.learn(run, seen)
                if seen.seconds:
                    self._forecasts.setdefault(seen.card, Forecast()).learn(run, seen)
                    self._timed[seen.card] += 1
        self._sizes = [memory.size(run) for run in self._runs]
        self._kinds: dict[tuple[bool, str | None], Counter[_Kind] | None] = {}

    @property
    def peak_gpu_bytes(self) -> int | None:
        """Return the largest run's memory per GPU, without headroom. None means neither measured nor declared."""
        return round(max((size.gpu_bytes for size in self._sizes), default=0)) or None

    @property
    def peak_host_bytes(self) -> int | None:
        return round(max((size.host_bytes for size in self._sizes), default=0)) or None

    def estimate(self, shape: Shape) -> Estimate:
        """Estimate the hours on this shape. The basis is `unknown` if it has fewer GPUs than a run needs."""
        basis, source, slower = self._basis(shape)
        kinds = None if basis == "unknown" else self._kinds_from(basis == "spec", source)
        if kinds is None or any((kind.gpus or 0) > shape.gpus for kind in kinds):
            return Estimate(None, "unknown")
        jobs = [_job(kind, count, slower, shape, self._per_gpu) for kind, count in kinds.items()]
        return Estimate(_pack(jobs, shape) / 3600, basis)

    def _basis(self, shape: Shape) -> tuple[Basis, str | None, float]:
        """Return the basis, the GPU model whose measurements are used, and how many times slower the shape is."""
        if shape.card in self._timed:
            return "measured", shape.card, 1.0
        if shape.card is None or shape.tflops <= 0:
            return "unknown", None, 1.0
        others = [model for model in self._timed if model is not None and self._throughput.get(model)]
        if not others:
            return "spec", None, 1 / shape.tflops
        model = min(
            others, key=lambda c: (-self._timed[c], abs(math.log(self._throughput[c] / shape.tflops)))
        )
        return "scaled", model, self._throughput[model] / shape.tflops

    def _kinds_from(self, spec: bool, model: str | None) -> Counter[_Kind] | None:
        if (spec, model) not in self._kinds:
            times = [
                declared_time(run, 1.0) if spec else self._forecasts[model].time(run) for run in self._runs
            ]
            kinds = [
                self._kind(run, size, time, spec)
                for run, size, time in zip(self._runs, self._sizes, times, strict=True)
                if time
            ]
            self._kinds[spec, model] = Counter(kinds) if len(kinds) == len(times) else None
        return self._kinds[spec, model]

    def _kind(self, run: Run, size: Size, time: Time, spec: bool) -> _Kind:
        left = 1 - self._progress.get(run.id, 0.0)
        floor = run.min_seconds or 0.0
        if spec:
            time = Time(time.busy_s, time.busy_s)
        elif time.load < LAUNCH_BOUND:
            time, floor = Time(time.busy_s, time.busy_s), time.alone_s
        else:
            floor = min(floor, time.alone_s)
        figures = (
            time.alone_s * left,
            time.busy_s * left,
            floor * left,
            size.gpu_bytes,
            size.host_bytes,
            size.cores,
        )
        alone, busy, floor, gpu_bytes, host_bytes, cores = (
            map(_rough, figures) if len(self._runs) > _PLACED else figures
        )
        return _Kind(alone, busy, floor, gpu_bytes, host_bytes, cores, run.gpus)


def _rough(figure: float) -> float:
    return math.exp(round(math.log(figure) * 20) / 20) if figure > 0 else 0.0


class _Job(NamedTuple):
    alone_s: float
    takes_s: float  # its part of a GPU's time, as its scarcest resource dictates
    in_waves: bool  # The number of slots limits it, so a last run alone takes as long as a full set.
    gpus: int
    runs: int


def _job(kind: _Kind, count: int, slower: float, shape: Shape, per_gpu: PerGpu) -> _Job:
    alone, busy = max(kind.alone_s * slower, kind.floor_s), kind.busy_s * slower
    if (kind.gpus or 1) > 1:
        return _Job(alone, alone, False, kind.gpus or 1, count)
    on_gpu = shape.gpus > 0 and kind.gpus != 0
    need = Resources(kind.cores if on_gpu else max(kind.cores, 1), kind.host_bytes, kind.gpu_bytes)
    machine = Resources(shape.cores, shape.memory_bytes, shape.gpu_memory_bytes)
    fit = runs_that_fit(need, machine, shape.gpus if on_gpu else 0)
    if isinstance(per_gpu, int):
        fit = min(fit, per_gpu)
    if not on_gpu:
        fit /= max(shape.gpus, 1)  # `_pack` divides even a CPU run's machine by its GPUs.
    shared = min(busy * SLICING, alone) if on_gpu else 0.0
    return _Job(alone, max(alone / fit, shared), fit > 1 and alone / fit > shared, 1, count)


def _pack(jobs: list[_Job], shape: Shape) -> float:
    """Return the seconds that the jobs take if the longest go first, each to the GPU with the least work."""
    # GPUs that cannot make up a whole multi-GPU run stay idle.
    gang = min((job.gpus for job in jobs), default=1)
    usable = max(shape.gpus, 1) // gang * gang * shape.machines
    heap = [(0.0, gpu) for gpu in range(usable)]
    ends = [0.0] * usable
    waves = [(0.0, math.inf)] * usable  # when runs of about this length began on each GPU
    to_place, total, tail = max(_PLACED, 4 * usable), 0.0, 0.0
    for job in sorted(jobs, key=lambda job: (-job.gpus, -job.alone_s)):
        total += job.takes_s * job.gpus * job.runs
        if job.runs > to_place:
            tail = job.alone_s / 2 if job.in_waves else 0.0
        for _ in range(min(job.runs, to_place)):
            to_place -= 1
            chosen = [heapq.heappop(heap) for _ in range(job.gpus)]
            begin = chosen[-1][0]
            end = begin + job.takes_s
            for _, gpu in chosen:
                if job.alone_s < _ONE_WAVE * waves[gpu][1]:
                    waves[gpu] = begin, job.alone_s
                since = waves[gpu][0]
                rounds = math.ceil((end - since) / job.alone_s - _WAVE_SLACK) if job.in_waves else 0
                ends[gpu] = max(ends[gpu], end, job.alone_s, since + rounds * job.alone_s)
                heapq.heappush(heap, (end, gpu))
    return max(total / usable + tail, *ends)
