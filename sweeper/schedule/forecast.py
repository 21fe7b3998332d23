"""Forecasts a run's needs on one GPU model: from its measurements, its neighbours' or its declarations."""

import math
import re
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal, NamedTuple

from sweeper.model import GIB, Measurement, Run
from sweeper.schedule.coverage import Coverage
from sweeper.schedule.curve import ACHIEVED, Range, TimeCurve
from sweeper.schedule.neighbours import Guess, Neighbours

End = Literal["low", "mid", "high"]  # of a range
ENDS: tuple[End, ...] = ("low", "mid", "high")

CORE_TFLOPS = 0.048  # half of a 3 GHz core with two 8-wide multiply-add units
_SOME_GPU_TFLOPS, _SOME_GPU_DOUBT = 150.0, 4.0  # for a GPU whose peak is not known
_LAUNCH_BOUND = 0.8  # a run that keeps its GPU less busy than this is waiting for its host
_ALIKE = 0.1
_GUESS_MARGIN = 1.1
_DECLARED_DOUBT = 1.25
_SPEC_ACHIEVED = Range(0.75, ACHIEVED, 0.25)  # the share of the peak, for each end of the time
_SPREAD = 1.3  # runs whose lengths differ by less are alike
_WIDE = 8.0  # of sizes that far apart, the smallest is taken to show the floor
_LENGTH = re.compile(r"(.*\.)?(max_|num_|n_|total_)?(train_)?(epochs|steps|iters|iterations)")


@dataclass(frozen=True)
class Size:
    gpu_bytes: float
    host_bytes: float
    cores: float
    known: bool  # something was measured or declared, so 0 means little or none
    alike: bool  # declared, or seen in this very run or one much like it
    margin: float = 1.0  # what to multiply the memory by, for the doubt in the guess


@dataclass(frozen=True)
class Time:
    alone_s: float  # with a GPU to itself
    busy_s: float  # the GPU's own time
    ends: "tuple[Time, Time] | None" = None  # the least and the most that it may be, unless it was measured
    guessed: bool = False  # the run lies beyond those that were measured

    @property
    def load(self) -> float:
        return min(self.busy_s / self.alone_s, 1.0) if self.alone_s else 1.0

    def times(self, share: float) -> "Time":
        ends = self.ends and (self.ends[0].times(share), self.ends[1].times(share))
        return Time(self.alone_s * share, self.busy_s * share, ends, self.guessed)

    def at(self, end: End) -> "Time":
        return self if self.ends is None or end == "mid" else self.ends[end == "high"]


class Floors(NamedTuple):
    """Holds the shares of a run's `alone_s` and `busy_s` that a faster GPU would not shorten."""

    alone: Range
    busy: Range


def _ranged(alone: Range, busy: Range, guessed: bool = False) -> Time:
    low, mid, high = (Time(one, min(its, one)) for one, its in zip(alone, busy, strict=True))
    return Time(mid.alone_s, mid.busy_s, (low, high), guessed)


def _within(mid: float, factor: float) -> Range:
    return Range(mid / factor, mid, mid * factor)


def spec_time(run: Run, tflops: float) -> tuple[Time, Floors] | None:
    """Return the time that `tflop` and `min_seconds` imply on a GPU with this peak, and its floors at each end."""
    if run.tflop is None:
        return None
    floor = _within(run.min_seconds or 0.0, _DECLARED_DOUBT)
    held = Range(
        floor.low * bool(run.min_seconds_busy),
        floor.mid * bool(run.min_seconds_busy),
        floor.high * (run.min_seconds_busy is not False),
    )
    low, mid, high = (run.tflop / (tflops * share) for share in _SPEC_ACHIEVED)
    work = low / (run.gpus or 1), mid, high
    alone, busy = (Range(*(a + b for a, b in zip(one, work, strict=True))) for one in (floor, held))
    shares = (
        Range(*(part / whole if whole else 0.0 for part, whole in zip(*pair, strict=True)))
        for pair in ((floor, alone), (held, busy))
    )
    return _ranged(alone, busy), Floors(*shares)


def timed(run: Run, seen: Measurement) -> Time:
    """Return a run's measured time, scaled if the run has been extended since."""
    seconds = seen.seconds or 0.0
    alone, busy = seen.alone_seconds or seconds, seen.busy_seconds or seconds / seen.sharing
    return Time(alone, min(busy, alone)).times(
        run.extent / seen.extent if run.extent and seen.extent else 1.0
    )


def declared_time(run: Run, tflops: float) -> Time | None:
    """Return the time that the config gives the run, which is good enough to put runs in order."""
    if run.takes_s:
        return Time(run.takes_s, run.takes_s)
    spec = spec_time(run, tflops)
    return spec[0] if spec else None


@cache
def _counts_steps(axis: str) -> bool:
    return bool(_LENGTH.fullmatch(axis))


def _length(run: Run) -> float:
    """Return what the run's floor is proportional to: its `min_seconds`, or else an axis such as `epochs`."""
    counts = (value for axis, value in run.params.items() if _counts_steps(axis) and type(value) is int)
    return run.min_seconds or next((count for count in counts if 0 < count < 2**63), 1)


def _known_floors(run: Run, like: Time) -> tuple[float, float]:
    """Return what is known of the floors of `alone_s` and `busy_s`, for a run whose time is like this."""
    declared = run.min_seconds or 0.0
    idle = like.alone_s - like.busy_s if like.load < _LAUNCH_BOUND else 0.0
    return max(declared, idle), declared if run.min_seconds_busy else 0.0


class Forecast:
    """Forecasts runs on a GPU whose peak is `tflops`. `repeat` is the axis that only repeats a run."""

    def __init__(self, tflops: float | None = None, repeat: str | None = None) -> None:
        self._tflops = tflops
        self._sizes = Neighbours()
        self._times = Neighbours(floored=True)
        self._coverage = Coverage(repeat)
        # For `alone_s` and `busy_s`, each divided by `_length`. Its unit depends on whether there is a `min_seconds`.
        self._curves: dict[bool, tuple[TimeCurve, TimeCurve]] = {}
        self._shortest, self._longest = math.inf, 0.0  # in the same units

    def learn(self, run: Run, seen: Measurement) -> None:
        if seen.peak_gpu_bytes or seen.peak_host_bytes or seen.cores:
            self._sizes.put(run, (seen.peak_gpu_bytes, seen.peak_host_bytes, seen.cores))
        if not seen.seconds:
            return
        time = timed(run, seen)
        times, length = (time.alone_s, time.busy_s), _length(run)
        self._times.put(run, times)
        self._coverage.put(run)
        self._shortest = min(self._shortest, times[0] / length)
        self._longest = max(self._longest, times[0] / length)
        if run.tflop:
            peak = self._tflops or (_SOME_GPU_TFLOPS if seen.card else CORE_TFLOPS)
            doubt = 1.0 if self._tflops else _SOME_GPU_DOUBT
            curves = self._curves.setdefault(
                bool(run.min_seconds), (TimeCurve(peak, doubt), TimeCurve(peak, doubt))
            )
            for curve, seconds in zip(curves, times, strict=True):
                curve.put(run.id, run.tflop / length, seconds / length)

    def size(self, run: Run) -> Size:
        """Return the memory and cores to reserve. A run that was seen to take more than it declares gets more."""
        declared = (run.gpu_memory_gib or 0.0) * GIB
        guess = self._sizes.guess(run)
        if guess is None:
            return Size(declared, 0.0, run.cpus or 1.0, known=bool(declared), alike=bool(declared))
        gpu_bytes, host_bytes, _ = guess.figures
        cores = run.cpus or guess.measured[2] or 1.0
        alike = guess.distance < _ALIKE
        if declared:
            return Size(max(declared, gpu_bytes if alike else 0), host_bytes, cores, known=True, alike=True)
        return Size(
            gpu_bytes, host_bytes, cores, known=True, alike=alike, margin=1.0 if alike else _GUESS_MARGIN
        )

    def time(self, run: Run) -> Time | None:
        guess = self._times.guess(run)
        if guess is None:
            return None
        other, neighbour_time = guess.neighbour, Time(guess.measured[0], guess.measured[1])
        if other.id == run.id:
            return neighbour_time
        if run.takes_s and other.takes_s and run.takes_s != other.takes_s:
            time = _doubted(neighbour_time.times(run.takes_s / other.takes_s), _DECLARED_DOUBT)
            return replace(time, guessed=self._coverage.doubt(run, other).beyond)
        if not (run.tflop and other.tflop and bool(run.min_seconds) == bool(other.min_seconds)):
            return self._by_axes(run, guess)
        if math.isclose(run.tflop, other.tflop) and _length(run) == _length(other):
            return _doubted(neighbour_time, min(self._coverage.doubt(run, other).more, _DECLARED_DOUBT))
        return self._by_work(run, other, neighbour_time)

    def _by_work(self, run: Run, other: Run, neighbour_time: Time) -> Time:
        """Move the neighbour's time along the fitted curve. What sets it off the curve is kept."""
        curves = self._curves[bool(run.min_seconds)]
        work, their_work = ((one.tflop or 0.0) / _length(one) for one in (run, other))
        declared = bool(run.min_seconds), bool(run.min_seconds) and run.min_seconds_busy is not None
        found = []
        for curve, seconds, floor, whole in zip(
            curves,
            (neighbour_time.alone_s, neighbour_time.busy_s),
            _known_floors(other, neighbour_time),
            declared,
            strict=True,
        ):
            floor /= _length(other)
            scale = seconds / curve.at(their_work, floor).mid * _length(run) / _length(other)
            found.append(Range(*(one * scale for one in curve.at(work, floor, whole))))
        alone, busy = found
        if work > their_work:  # the GPU's time may have been hidden behind the host's
            alone = Range(*map(max, alone, busy))
        return _ranged(alone, busy, guessed=not curves[0].covers(work))

    def _by_axes(self, run: Run, guess: Guess) -> Time:
        alone, busy = guess.figures
        doubt = self._coverage.doubt(run, guess.neighbour)
        low, high = alone / doubt.less, alone * doubt.more
        if not doubt.beyond and self._coverage.widest > 1:
            low = min(max(low, self._shortest * _length(run)), alone)
            high = max(min(high, self._longest * _length(run)), alone)
        shares = Range(low, alone, high)
        return _ranged(shares, Range(*(one * busy / alone for one in shares)), doubt.beyond)

    def floors(self, run: Run, time: Time) -> Floors:
        """Return the shares of this run's forecast time that a faster GPU would not shorten."""
        length, known = _length(run), _known_floors(run, time)
        curves = self._curves.get(bool(run.min_seconds))
        shows_floor = self._coverage.widest >= _WIDE and self._longest > _SPREAD * self._shortest
        shares = []
        for at, seconds in enumerate((time.alone_s, time.busy_s)):
            if run.tflop and curves:
                shares.append(
                    curves[at].floor_share(run.tflop / length, seconds / length, known[at] / length)
                )
                continue
            least = known[at] / seconds
            if shows_floor and (at == 0 or time.load >= _LAUNCH_BOUND):
                least = mid = max(least, self._shortest * length / time.alone_s)
            else:
                mid = least if run.min_seconds else (1 + least) / 2
            shares.append(Range(min(least, 1.0), min(mid, 1.0), 1.0))
        return Floors(*shares)


def _doubted(time: Time, factor: float) -> Time:
    return _ranged(_within(time.alone_s, factor), _within(time.busy_s, factor)) if factor > 1 else time
