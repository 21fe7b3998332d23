"""Chooses a bench's next round and sums the rounds up. A round times one run, alone or as several copies."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product

from sweeper.model import Machine, Measurement, Reason, Run, SharingMode
from sweeper.schedule.capacity import MOST, Capacity, PerGpu, cores_needed, runs_that_fit
from sweeper.schedule.estimate import SLICING
from sweeper.schedule.sharing import SATURATED

_GAIN = 1.1  # more copies must raise the throughput by this much
_UNSLOWED = 0.9
NO_MPS = "no_mps"  # the failure of a round that was to run under MPS, where that does not work


@dataclass(frozen=True)
class Step:
    """Says what the next round tries."""

    run: Run
    copies: int = 1
    one_gpu: bool = False  # a multi-GPU run, on a single GPU
    sharing_mode: SharingMode = "time"
    stacked: bool = False  # the copies share one process


@dataclass(frozen=True)
class Round:
    """Holds the journal's `round` event. Times and cores are means over the copies, and memory is the most."""

    run_id: str
    copies: int = 1
    one_card: bool = False
    failure: str | None = None  # a `Reason`, or NO_MPS
    host_memory: bool = False  # it was the machine's memory that ran out
    steps: int = 0
    sec_per_step: float | None = None
    seconds: float | None = None  # the whole run, worked out if it was cut short
    evaluated: bool = True  # False: it was cut short before it had logged the sweep's metric
    card: str | None = None
    card_bytes: int = 0  # less what other processes held when the bench began
    peak_gpu_bytes: int = 0
    peak_host_bytes: int = 0
    gpu_use: float | None = None
    cores: float = 0.0
    checkpoint_bytes: int = 0
    sharing_mode: SharingMode = "time"  # a run alone is timed without MPS, and stands for both modes
    stacked: bool = False

    @property
    def alone(self) -> bool:
        return self.copies == 1 and not self.one_card

    @property
    def cores_needed(self) -> float:
        """Return the cores to reserve for the run of a round alone."""
        return cores_needed(self.cores, (self.gpu_use or 0.0) >= SATURATED)

    @property
    def filled_the_card(self) -> bool:
        return self.failure == Reason.OUT_OF_MEMORY and not self.host_memory


def speed_up(alone: Round, other: Round) -> float | None:
    """Return the throughput of `other` divided by that of the run alone."""
    for before, after in ((alone.seconds, other.seconds), (alone.sec_per_step, other.sec_per_step)):
        if before and after and not other.failure:
            return other.copies * before / after
    return None


def _packed(rounds: Sequence[Round], alone: Round, mode: SharingMode) -> list[Round]:
    own = (one for one in rounds if one.run_id == alone.run_id and not one.stacked)
    return [one for one in own if one.copies > 1 and one.sharing_mode == mode]


def stack_gain(rounds: Sequence[Round], alone: Round) -> float:
    """Return how many times quicker a run is for being in a stack, or 1 if it is not."""
    gains = (speed_up(alone, one) for one in rounds if one.run_id == alone.run_id and one.stacked)
    return max((gain for gain in gains if gain and gain >= _GAIN), default=1.0)


def modes(rounds: Sequence[Round]) -> list[SharingMode]:
    """Return the ways of sharing a GPU that have been timed."""
    return (
        ["mps", "time"] if any(one.sharing_mode == "mps" and not one.failure for one in rounds) else ["time"]
    )


def best_packing(
    rounds: Sequence[Round], alone: Round, per_gpu: PerGpu = "auto", mode: SharingMode = "time"
) -> tuple[Round, float]:
    """Return the round with the most throughput, and its speed-up. Fewer copies win if nearly as good."""
    best = alone, 1.0
    for other in _packed(rounds, alone, mode):
        if other.copies <= (MOST if per_gpu == "auto" else per_gpu):
            gain = speed_up(alone, other) or 0.0
            best = (other, gain) if gain >= best[1] * _GAIN else best
    return best


def most_copies(sweep_size: int) -> int:
    """Return how many copies of one run all its rounds may need together."""
    return 4 * MOST if sweep_size > 1 else 1


def next_step(
    runs: Sequence[Run], rounds: Sequence[Round], machine: Machine, sweep_size: int, stacks: Mapping[str, int]
) -> Step | None:
    """Return the next round. Runs alone come first, as the estimate needs them and the budget may end early."""
    alone = {one.run_id: one for one in rounds if one.alone}
    if any(one.failure for one in alone.values()):
        return None
    for run in runs:
        if run.id not in alone:
            return Step(run)
    for run in runs:
        if stacks.get(run.id, 1) > 1 and not any(one.stacked and one.run_id == run.id for one in rounds):
            return Step(run, stacks[run.id], stacked=True)
    with_mps = machine.has_mps and not any(one.failure == NO_MPS for one in rounds)
    tried: list[SharingMode] = ["time", "mps"] if with_mps else ["time"]
    for mode, run in product(tried, runs):
        first = alone[run.id]
        if not (first.seconds or first.sec_per_step):
            continue
        if (run.gpus or 1) > 1:
            if not any(one.one_card for one in rounds if one.run_id == run.id):
                return Step(run, one_gpu=True)
        elif mode == "time" or first.card:
            last = [first, *_packed(rounds, first, mode)][-1]
            copies = int(min(2 * last.copies, _copies_that_fit(run, first, machine), sweep_size, MOST))
            paid = best_packing(rounds, first, mode=mode)[0] is last
            if paid and copies > last.copies and (last.copies & (last.copies - 1)) == 0:
                return Step(run, copies, sharing_mode=mode)
    return None


def _copies_that_fit(run: Run, alone: Round, machine: Machine) -> float:
    cores = run.cpus or (alone.cores_needed if alone.card else max(alone.cores, 1.0))
    return runs_that_fit(
        Capacity(cores, alone.peak_host_bytes, alone.peak_gpu_bytes),
        Capacity(machine.cores, machine.available_bytes, alone.card_bytes),
        len(machine.gpus) if alone.card else 0,
    )


def all_timed(runs: Sequence[Run], rounds: Sequence[Round]) -> bool:
    return {one.run_id for one in rounds if one.alone and one.seconds} >= {run.id for run in runs}


def measurements(runs: Sequence[Run], rounds: Sequence[Round], per_gpu: PerGpu) -> list[Measurement]:
    """Return the runs' measurements. Times are left out until all runs have one.

    Otherwise a small run's time would stand for the large ones too.
    """
    timed, extents = all_timed(runs, rounds), {run.id: run.extent for run in runs}
    found = []
    for one, mode in product((one for one in rounds if one.alone), modes(rounds)):
        if mode == "mps" and not any(not other.failure for other in _packed(rounds, one, mode)):
            continue
        if one.filled_the_card:  # so that no GPU of this size is rented for it
            found.append(Measurement(one.run_id, one.card, one.card_bytes, one.peak_host_bytes, one.cores))
        elif not one.failure and (one.steps or one.seconds):
            # The estimator takes a CPU run's time as it is, however many run beside it.
            usual = one if one.card else best_packing(rounds, one, per_gpu)[0]
            seconds = (usual.seconds or one.seconds) if timed else None
            busy = seconds * _load(rounds, one, mode) if seconds and one.card else None
            gain = stack_gain(rounds, one)
            seconds = seconds and seconds / gain
            found.append(
                Measurement(
                    one.run_id,
                    one.card,
                    one.peak_gpu_bytes,
                    one.peak_host_bytes,
                    one.cores_needed,
                    seconds,
                    alone_seconds=seconds,
                    busy_seconds=busy and seconds and min(busy, seconds),
                    extent=extents[one.run_id] if seconds else None,
                    sharing_mode=mode,
                    stacked=math.ceil(gain),
                )
            )
    return found


def _load(rounds: Sequence[Round], alone: Round, mode: SharingMode) -> float:
    """Return the run's share of a GPU, such that the estimator arrives at the measured throughput."""
    best, gain = best_packing(rounds, alone, mode=mode)
    load = 1 / (gain * SLICING)
    tried_more = any(one.copies > best.copies for one in _packed(rounds, alone, mode))
    if tried_more or gain < best.copies * _UNSLOWED or best.gpu_use is None:
        return load
    return min(load, max(best.gpu_use, 0.01) / gain)  # it was not the GPU that set the limit
