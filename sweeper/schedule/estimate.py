"""Estimates how long the rest of a sweep would take on machines that we do not have yet."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal, NamedTuple

from sweeper.model import Measurement, Run, SharingMode
from sweeper.schedule.capacity import MOST, Capacity, PerGpu, runs_that_fit
from sweeper.schedule.curve import Range
from sweeper.schedule.forecast import ENDS, End, Floors, Forecast, Size, Time, spec_time
from sweeper.schedule.measurements import in_mode
from sweeper.schedule.timeline import Backlog, Load, Timeline, share_out

Basis = Literal["measured", "scaled", "guessed", "takes", "spec", "budget", "unknown"]

SLICING = 1.06  # Taking turns on a GPU stretches its busy time by this factor.
_LIGHT = 0.5  # a run that needs less of a GPU than this is put beside the others
_PLACED = 256  # This many of the longest runs are placed one by one. The rest are spread evenly.

# How much a figure may be off, as a factor. These are assumptions.
_MEASURED_DOUBT = 1.15  # noise, and the model of packing
_OTHER_HOST_DOUBT = 1.3
_UNKNOWN_GAIN = 2.0  # from sharing a GPU, where the runs' load was not measured
_POWERS = Range(0.6, 1.0, 1.2)  # work is taken to follow the ratio of two GPUs' peaks to such a power
_GUESSED = 0.1  # an estimate is a guess if this share of its high end is for runs beyond the measured ones


@dataclass(frozen=True)
class Shape:
    card: str | None  # matched against `Measurement.card`; None for machines without GPUs
    tflops: float  # one GPU's peak, on the same scale as `throughput`
    gpu_memory_bytes: int  # per GPU
    gpus: int  # per machine
    machines: int
    cores: float  # per machine
    memory_bytes: int  # per machine
    most_runs: float = math.inf  # at once on a machine

    @property
    def scales(self) -> bool:
        """Say whether times from elsewhere can be scaled to it."""
        return self.card is not None and self.tflops > 0


@dataclass(frozen=True)
class Estimate:
    hours: float | None  # without set-up; None when the basis is `unknown`
    basis: Basis
    low_hours: float | None = None
    high_hours: float | None = None


class KnownOn(NamedTuple):
    """Says what the runs' `takes_s` was seen on."""

    tflops: float
    gpu: bool  # False: a CPU, which says nothing of a GPU


class _Source(NamedTuple):
    """Says where the runs' times come from."""

    basis: Basis  # measured, takes or spec
    tflops: float | None
    card: str | None = None
    mode: SharingMode = "time"


class _Kind(NamedTuple):
    """Describes runs that are alike within a few percent, which are estimated together."""

    alone_s: Range
    busy_s: Range
    floors: Floors
    gpu_bytes: float
    host_bytes: float
    cores: float
    gpus: int | None


class _Kinds(NamedTuple):
    of_run: dict[str, _Kind]
    counts: Counter[_Kind]
    guessed: bool


class Estimator:
    """Estimates one sweep's remaining time on any number of machine shapes.

    `runs` are the runs still to do, `progress` the share of each that is already saved, and `known` the
    sweep's other runs, whose measurements serve as neighbours. `throughput` gives the peak TFLOPS of each
    `Measurement.card`; a GPU missing from it is never scaled from. To count measurements as a shape's
    own, give them the shape's `card` name. One estimate draws on one GPU's measurements in one sharing mode.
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
        sharing: SharingMode = "time",
        repeat: str | None = None,
        takes_on: KnownOn | None = None,
    ) -> None:
        self._runs = list(runs)
        self._progress = progress or {}
        self._per_gpu, self._sharing, self._takes_on = per_gpu, sharing, takes_on
        self._by_id = {run.id: run for run in (*known, *self._runs)}
        self._repeat = repeat
        self._timed: dict[_Source, list[Measurement]] = {}
        memory = Forecast()  # a run's memory hardly depends on the GPU
        for seen in sorted(measurements, key=lambda seen: seen.peak_gpu_bytes):
            if run := self._by_id.get(seen.run_id):
                memory.learn(run, replace(seen, seconds=None))
                if seen.seconds:
                    tflops = (throughput or {}).get(seen.card or "")
                    source = _Source("measured", tflops, seen.card, seen.sharing_mode)
                    self._timed.setdefault(source, []).append(seen)
        self._sizes = [memory.size(run) for run in self._runs]
        self._kinds: dict[_Source, _Kinds | None] = {}

    @property
    def peak_gpu_bytes(self) -> int | None:
        """Return the largest run's memory per GPU, without headroom. None means neither measured nor declared."""
        return round(max((size.gpu_bytes for size in self._sizes), default=0)) or None

    @property
    def peak_host_bytes(self) -> int | None:
        return round(max((size.host_bytes for size in self._sizes), default=0)) or None

    def estimate(self, shape: Shape) -> Estimate:
        """Estimate the hours on this shape. The basis is `unknown` if it has fewer GPUs than a run needs."""
        source = self._source(shape)
        kinds = source and self._kinds_from(source)
        if not source or not kinds or any((kind.gpus or 0) > shape.gpus for kind in kinds.counts):
            return Estimate(None, "unknown")
        own = source.basis == "measured" and source.card == shape.card
        other_mode = shape.gpus > 0 and source.mode != self._sharing
        doubt = _MEASURED_DOUBT if own else _OTHER_HOST_DOUBT
        if source.basis == "spec":
            doubt = 1.0  # its range is in each run's time already
        hours = [
            _seconds(self.loads(shape, end), shape) / 3600 * factor
            for end, factor in zip(ENDS, (1 / doubt, 1.0, doubt), strict=True)
        ]
        # With many GPUs stacks are small, and a run may take as long as its whole stack was seen to.
        for seen in (
            one for one in self._timed.get(source, ()) if one.stacked > 1 and one.run_id in kinds.of_run
        ):
            own_s = kinds.of_run[seen.run_id].alone_s.mid * max(_slower(source, shape), 1.0)
            hours[2] = max(hours[2], own_s * seen.stacked / 3600)
        basis = source.basis
        if basis == "measured" and kinds.guessed:
            basis = "guessed"
        elif basis == "measured" and (other_mode or not own):
            basis = "scaled"
        return Estimate(hours[1], basis, min(hours), max(hours))

    def loads(self, shape: Shape, end: End = "mid") -> list[tuple[Load, int]]:
        """Return each kind of run's load on this shape and how many there are of it, in the order of starting."""
        source = self._source(shape)
        if not source or not (kinds := self._kinds_from(source)):
            return []
        loads = self._loads(source, kinds, shape, end)
        counted = ((loads[kind], count) for kind, count in kinds.counts.items())
        return sorted(counted, key=lambda pair: (-pair[0].gpus, -pair[0].alone_s))

    def loads_by_run(self, shape: Shape) -> dict[str, Load]:
        """Return each run's load on this shape, or nothing if one is unknown. A timed run goes by its own time."""
        found: dict[str, Load] = {}
        timed = {source: {seen.run_id for seen in self._timed[source]} for source in self._measured(shape)}
        for source, run_ids in [*timed.items(), (self._source(shape), self._by_id.keys())]:
            if source and (kinds := self._kinds_from(source)):
                loads = self._loads(source, kinds, shape, "mid")
                found = {
                    run_id: loads[kinds.of_run[run_id]] for run_id in kinds.of_run.keys() & run_ids
                } | found
        return found

    def _loads(self, source: _Source, kinds: _Kinds, shape: Shape, end: End) -> dict[_Kind, Load]:
        slower, loads = _slower(source, shape), {}
        gain_is_unknown = source.basis == "takes" or (shape.gpus > 0 and source.mode != self._sharing)
        for kind in kinds.counts:
            time = _scaled(kind, end, slower, source.basis == "spec")
            if end == "low" and gain_is_unknown:
                time = Time(time.alone_s, time.busy_s / _UNKNOWN_GAIN)
            loads[kind] = _load(kind, time, shape, self._per_gpu)
        has_light_runs = any(load.takes_s < _LIGHT * load.alone_s for load, _ in loads.values())
        return {
            kind: load._replace(takes_s=load.takes_s + switching_s) if has_light_runs else load
            for kind, (load, switching_s) in loads.items()
        }

    def _measured(self, shape: Shape) -> list[_Source]:
        """Return the measured sources that say something of this shape, the nearest first."""

        def distance(source: _Source) -> tuple[bool, bool, int, float]:
            ratio = source.tflops / shape.tflops if source.tflops and shape.scales else 1.0
            timed = len(self._timed[source])
            return source.card != shape.card, source.mode != self._sharing, -timed, abs(math.log(ratio))

        usable = (one for one in self._timed if one.card == shape.card or (shape.scales and one.tflops))
        return sorted(usable, key=distance)

    def _source(self, shape: Shape) -> _Source | None:
        """Return the best source that is no guess: this GPU's times, another's, then `takes`. `tflop` comes last."""
        sources = self._measured(shape)
        if (on := self._takes_on) and on.gpu == (shape.gpus > 0) and (shape.scales or not on.gpu):
            sources.append(_Source("takes", on.tflops))
        for source in sources:
            if (kinds := self._kinds_from(source)) and not kinds.guessed:
                return source
        return next(filter(self._kinds_from, sources), _Source("spec", 1.0) if shape.scales else None)

    def _kinds_from(self, source: _Source) -> _Kinds | None:
        """Return the runs as kinds, or None if this source leaves one without a time."""
        if source not in self._kinds:
            self._kinds[source] = self._sort_into_kinds(source)
        return self._kinds[source]

    def _sort_into_kinds(self, source: _Source) -> _Kinds | None:
        kind_of, of_run, high_s, guessed_s = cache(_kind), {}, 0.0, 0.0
        for run, size, found in zip(self._runs, self._sizes, self._times(source), strict=True):
            if not found:
                return None
            (time, floors), left = found, 1 - self._progress.get(run.id, 0.0)
            of_run[run.id] = kind_of(time, left, floors, size, run.gpus, len(self._runs) > _PLACED)
            high_s += time.at("high").alone_s * left
            guessed_s += time.at("high").alone_s * left * time.guessed
        return _Kinds(of_run, Counter(of_run.values()), guessed_s > _GUESSED * high_s)

    def _times(self, source: _Source) -> Iterator[tuple[Time, Floors] | None]:
        if source.basis == "spec":
            yield from (spec_time(run, 1.0) for run in self._runs)
            return
        forecast = Forecast(source.tflops, self._repeat)
        if source.basis == "takes":
            measurements = [_as_measured(run, run.takes_s) for run in self._runs if run.takes_s]
        else:
            measurements = in_mode(self._timed[source], self._sharing)
        for seen in measurements:
            forecast.learn(self._by_id[seen.run_id], seen)
        for run in self._runs:
            time = forecast.time(run)
            yield (time, forecast.floors(run, time)) if time else None


def _slower(source: _Source, shape: Shape) -> float:
    """Return how many times lower a shape's peak is than that of the GPU which the times are from."""
    is_same = (
        source.card == shape.card
        if source.basis == "measured"
        else source.basis == "takes" and not shape.gpus
    )
    return 1.0 if is_same else (source.tflops or 0.0) / shape.tflops


def _as_measured(run: Run, seconds: float) -> Measurement:
    """Return what `takes` says as a measurement. The GPU counts as busy, unless the config says otherwise."""
    idle = (run.min_seconds or 0.0) if run.min_seconds_busy is False else 0.0
    return Measurement(run.id, None, seconds=seconds, busy_seconds=max(seconds - idle, seconds / MOST))


def _kind(whole: Time, left: float, floors: Floors, size: Size, gpus: int | None, rough: bool) -> _Kind:
    time = whole.times(left)

    def figure(value: float) -> float:
        return _rough(value) if rough else value

    def shares(exact: Range) -> Range:
        # A share near 1 leaves little for the work, which scaling may multiply: so that is what is rounded.
        return Range(*(1 - min(figure(1 - one), 1.0) if one > 0.5 else figure(one) for one in exact))

    return _Kind(
        Range(*(figure(time.at(end).alone_s) for end in ENDS)),
        Range(*(figure(time.at(end).busy_s) for end in ENDS)),
        Floors(*map(shares, floors)),
        figure(size.gpu_bytes),
        figure(size.host_bytes),
        figure(size.cores),
        gpus,
    )


def _scaled(kind: _Kind, end: End, slower: float, spec: bool) -> Time:
    """Return a run's time on a GPU whose peak is `slower` times lower. The floor stays, and only the work scales."""
    at = ENDS.index(end)
    if spec:
        floor, factor = at, slower
    elif slower > 1:
        # What may be work counts as work, so that a slow GPU does not win on a hope.
        floor, factor = (2, 0, 0)[at], slower ** _POWERS[at]
    else:
        floor, factor = at, slower ** _POWERS[2 - at]
    alone, busy = (
        seconds[at] * (shares[floor] + (1 - shares[floor]) * factor)
        for seconds, shares in zip((kind.alone_s, kind.busy_s), kind.floors, strict=True)
    )
    return Time(max(alone, busy), busy)


def _rough(figure: float) -> float:
    return math.exp(round(math.log(figure) * 20) / 20) if figure > 0 else 0.0


def _load(kind: _Kind, time: Time, shape: Shape, per_gpu: PerGpu) -> tuple[Load, float]:
    """Return a run's load, and the seconds that it takes besides if lighter runs share its GPU."""
    alone, busy = time.alone_s, time.busy_s
    if kind.gpus and kind.gpus > 1:
        return Load(alone, alone * max(shape.gpus // kind.gpus / shape.most_runs, 1), kind.gpus), 0.0
    on_gpu = shape.gpus > 0 and kind.gpus != 0
    need = Capacity(kind.cores if on_gpu else max(kind.cores, 1), kind.host_bytes, kind.gpu_bytes)
    machine = Capacity(shape.cores, shape.memory_bytes, shape.gpu_memory_bytes)
    fit = runs_that_fit(need, machine, shape.gpus if on_gpu else 0)
    if isinstance(per_gpu, int):
        fit = min(fit, per_gpu)
    if not on_gpu:
        fit /= max(shape.gpus, 1)  # A machine has a lane for each GPU, also for runs that use none.
    fit = min(fit, shape.most_runs / max(shape.gpus, 1))
    shared = min(busy * SLICING, alone) if on_gpu else 0.0
    switching = busy * SLICING - shared if on_gpu and fit > 1 else 0.0
    return Load(alone, max(alone / fit, shared), in_waves=fit > 1 and alone / fit > shared), switching


def _seconds(loads: list[tuple[Load, int]], shape: Shape) -> float:
    """Return how long the runs take. GPUs that cannot make up a whole multi-GPU run stay idle."""
    gang = min((load.gpus for load, _ in loads), default=1)
    lanes = max(shape.gpus, 1) // gang * gang * shape.machines
    return share_out([Timeline(lanes)], [Backlog.of(loads, max(_PLACED, 4 * lanes))]).ends_s[0]
