"""Estimates the rest of a sweep where nothing is rented."""

import math
from contextlib import suppress
from dataclasses import dataclass

from sweeper.app.plan import Plan
from sweeper.engine import hardware
from sweeper.errors import SweeperError
from sweeper.model import GIB, Gpu, Machine
from sweeper.offers.work import takes_gpu, work_left
from sweeper.schedule.estimate import Estimate


@dataclass(frozen=True)
class OwnEstimate:
    where: str  # such as "here" or "on one A100"
    estimate: Estimate


def own_estimate(plan: Plan, here: bool) -> OwnEstimate | None:
    """Estimate the time on this machine if `here`, or else on the GPU that `takes` names. None: no run is left."""
    work = work_left(plan.sweep, plan.folder)
    if not work.runs:
        return None
    found = OwnEstimate("here", Estimate(None, "unknown"))
    if here:
        with suppress(SweeperError):  # `run` reports a driver that does not answer
            gpus = hardware.visible_gpus() if plan.sweep.takes_gpus else []
            machine = hardware.read_machine("here", [hardware.Device(gpu).read() for gpu in gpus])
            found = OwnEstimate("here", work.estimate_here(machine, plan.launch.jobs or math.inf))
    if found.estimate.hours is None and (spec := takes_gpu(plan.sweep)):
        count = max(1, *work.gpus_each)
        named = tuple(Gpu(str(index), spec.name, round(spec.usable_gib * GIB)) for index in range(count))
        host = Machine("", 8 * count, 64 * GIB * count, 0, named)
        found = OwnEstimate(f"on {count}×{spec.name}", work.estimate_here(host))
    return found
