"""Works out what a machine can hold: how many runs fit, which never will, and how many threads each gets."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from sweeper.formatting import count, gib
from sweeper.model import GIB, Machine, Run, label

PerGpu = int | Literal["auto"]

HEADROOM = 0.95  # Runs are packed into this share of any memory.
CORES_SLACK = 0.25  # Measured use of cores is noisy, so runs may exceed a machine's by this much.
MOST = 32  # No GPU gets more runs than this.
_MOST_THREADS_BESIDE_A_GPU = 4
WAITING_CORES = 0.25  # A run that waits on its GPU is taken to need this much of the core that it spins on.


class Capacity(NamedTuple):
    """Says what a machine has, or what a run takes. A need of 0 is unknown, and sets no limit."""

    cores: float = 0.0
    host_bytes: float = 0.0
    gpu_bytes: float = 0.0  # of one GPU


def usable(machine: Capacity) -> Capacity:
    """Return how much of a machine runs may be packed into. Live packing and all estimates go by this."""
    return Capacity(machine.cores + CORES_SLACK, machine.host_bytes * HEADROOM, machine.gpu_bytes * HEADROOM)


def cores_needed(busy: float, waits_on_gpu: bool) -> float:
    """Return the cores to reserve for a run that kept `busy` cores busy. CUDA waits by spinning on one."""
    return min(busy, max(busy - 1, 0.0) + WAITING_CORES) if waits_on_gpu else busy


def runs_that_fit(run: Capacity, machine: Capacity, gpus: int) -> float:
    """Return how many such runs fit each of a machine's GPUs at once, or with `gpus=0` the whole machine.

    It is a fraction if cores or host memory run out first. An empty machine always takes one run.
    """
    by_cores, by_host, by_gpu = (
        max(have // need, 1) if need else math.inf for have, need in zip(usable(machine), run, strict=True)
    )
    on_machine = min(by_cores, by_host)
    return min(on_machine / gpus, by_gpu, MOST) if gpus else on_machine


def never_fits(run: Run, machines: Sequence[Machine]) -> str | None:
    """Return why none of these machines could take the run, with the fix. Return None if one could.

    With no machines it returns None too, as one may yet join.
    """
    if not machines:
        return None
    name = f"Run {label(run.params) or run.id}"
    gpus = run.gpus or 0
    able = [machine for machine in machines if len(machine.gpus) >= gpus]
    if not able:
        most = max(len(machine.gpus) for machine in machines)
        return (
            f"{name} needs {count(gpus, 'GPU')} on one machine, and the most that any has is {most}. "
            f"Set sweeper.resources.gpus to {most}, or use a machine with more."
        )
    if run.gpu_memory_gib and run.gpus != 0:
        sizes = {m: sorted(gpu.memory_bytes for gpu in m.gpus)[-max(gpus, 1)] for m in able if m.gpus}
        able = [m for m in able if m not in sizes or sizes[m] >= run.gpu_memory_gib * GIB]
        if not able:
            return (
                f"{name} needs {run.gpu_memory_gib:g} GiB of GPU memory, and the largest GPU it could have "
                f"holds {gib(max(sizes.values()))}. "
                "Lower sweeper.resources.gpu_memory_gib, or use a larger GPU."
            )
    cores = max(machine.cores for machine in able)
    if run.cpus and run.cpus > cores:
        return (
            f"{name} needs {run.cpus:g} cores, and the largest machine it could have has {cores:g}. "
            "Lower sweeper.resources.cpus, or use a larger machine."
        )
    return None


def threads(run: Run, runs_in_sweep: int, per_gpu: PerGpu, machine: Machine) -> int:
    """Return the run's thread count. It changes how sums round, so it never depends on what else is running."""
    if run.cpus:
        return max(int(run.cpus), 1)
    on_gpus = bool(machine.gpus) and run.gpus != 0
    if on_gpus and (run.gpus or 1) > 1:
        at_once = len(machine.gpus)  # the count is per process, and such a run has one on each GPU
    elif isinstance(per_gpu, int):
        at_once = min(per_gpu * (len(machine.gpus) if on_gpus else 1), runs_in_sweep)
    else:
        at_once = runs_in_sweep
    share = max(int(machine.cores // max(at_once, 1)), 1)
    return min(share, _MOST_THREADS_BESIDE_A_GPU) if on_gpus and per_gpu == "auto" else share
