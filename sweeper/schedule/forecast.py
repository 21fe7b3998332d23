"""Forecasts a run's needs on one GPU model: from its measurements, its neighbours' or its declarations."""

import math
from dataclasses import dataclass

from sweeper.model import GIB, Measurement, Run
from sweeper.schedule.neighbours import Neighbours

ACHIEVED = 0.5  # the share of a GPU's peak throughput that training is taken to reach
LAUNCH_BOUND = 0.8  # a run that keeps its GPU less busy than this is waiting for its host
_ALIKE = 0.1
_GUESS_MARGIN = 1.1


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

    @property
    def load(self) -> float:
        return min(self.busy_s / self.alone_s, 1.0) if self.alone_s else 1.0

    def times(self, share: float) -> "Time":
        return Time(self.alone_s * share, self.busy_s * share)


def declared_time(run: Run, tflops: float) -> Time | None:
    """Return the time that `tflop` and `min_seconds` imply on a GPU with this peak throughput."""
    if run.tflop is None:
        return None
    busy = run.tflop / (tflops * ACHIEVED)
    return Time(max(busy, run.min_seconds or 0.0), busy)


class Forecast:
    def __init__(self) -> None:
        self._sizes = Neighbours()
        self._times = Neighbours()

    def learn(self, run: Run, seen: Measurement) -> None:
        if seen.peak_gpu_bytes or seen.peak_host_bytes or seen.cores:
            self._sizes.put(run, (seen.peak_gpu_bytes, seen.peak_host_bytes, seen.cores))
        if seen.seconds:
            extended = run.extent / seen.extent if run.extent and seen.extent else 1.0
            alone = seen.alone_seconds or seen.seconds
            busy = seen.busy_seconds or seen.seconds / seen.sharing
            self._times.put(run, (alone * extended, min(busy, alone) * extended))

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
        other, theirs = guess.neighbour, Time(*guess.measured)
        if not (run.tflop and other.tflop):
            alone, busy = guess.figures
            return Time(alone, min(busy, alone))
        work = run.tflop / other.tflop
        if math.isclose(work, 1.0):
            return theirs
        if theirs.load >= LAUNCH_BOUND:
            return Time(max(theirs.alone_s * work, run.min_seconds or 0.0), theirs.busy_s * work)
        length = run.min_seconds / other.min_seconds if run.min_seconds and other.min_seconds else None
        alone = theirs.alone_s * length if length else guess.figures[0]
        return Time(max(alone, theirs.busy_s * work), theirs.busy_s * work)
