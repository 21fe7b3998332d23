"""Runs and machines for the scheduler's tests."""

from sweeper.model import GIB, Gpu, Machine, Run
from sweeper.schedule.policy import Scheduler
from tests.schedule.simulator import RunProfile, Simulation


def machine(gpus=1, cores=16, host_gib=256, held_gib=0, name="m"):
    cards = tuple(Gpu(str(index), "card", 24 * GIB, round(held_gib * GIB)) for index in range(gpus))
    return Machine(name, cores, host_gib * GIB, host_gib * GIB, cards)


def run(name, params=None, **declared):
    return Run(str(name), params or {"seed": name}, {}, **declared)


def alike(count, alone_s=100, load=0.2, gib=1, declared=None, prefix="", **profile):
    return [
        RunProfile(
            run(f"{prefix}{index}", {"kind": prefix, "seed": index}, **declared or {}),
            alone_s,
            load,
            round(gib * GIB),
            **profile,
        )
        for index in range(count)
    ]


def simulation(profiles, *machines, per_gpu="auto", physics=None):
    return Simulation(Scheduler(per_gpu), profiles, machines or [machine()], physics)


def scheduler(runs, per_gpu="auto", **options):
    made = Scheduler(per_gpu, **options)
    for each in runs:
        made.add(each)
    return made


def ids(decision):
    return [start.run_id for start in decision.starts]
