"""`run -j N` has at most N runs going at once."""

from itertools import pairwise

import pytest

from sweeper.model import GIB, Gpu, Machine, Measurement, Run
from sweeper.schedule.estimate import Estimator, Shape
from sweeper.schedule.policy import Scheduler
from sweeper.schedule.stacking import StackScheduler

RUNS = [Run(f"{seed}", {"seed": seed}, {"seed": seed}) for seed in range(24)]


def machine(gpus):
    return Machine("m", 16, 64 * GIB, 64 * GIB, tuple(Gpu(str(one), "A10", 24 * GIB) for one in range(gpus)))


@pytest.mark.parametrize("stacks", [False, True])
@pytest.mark.parametrize(("gpus", "jobs"), [(0, 3), (1, 1), (4, 2), (2, 6)])
def test_members_of_stacks_count_and_no_gpu_is_left_idle_for_them(stacks, gpus, jobs):
    scheduler = StackScheduler(4, (), (), "time", ["seed"], None) if stacks else Scheduler(4)
    scheduler.most_at_once = jobs
    for run in RUNS:
        scheduler.add(run)
    starts = [start for now in (0, 100) for start in scheduler.decide(now, [machine(gpus)]).starts]
    assert sum(1 + len(start.others) for start in starts) == jobs
    assert len({gpu for start in starts for gpu in start.gpus}) == min(gpus, jobs)


@pytest.mark.parametrize(("card", "gpus"), [(None, 0), ("A10", 4)])
def test_the_estimate_counts_the_limit(card, gpus):
    seen = [
        Measurement(run.id, card, cores=1, seconds=3600, alone_seconds=3600, busy_seconds=3600)
        for run in RUNS
    ]
    shape = Shape(card, 0, 24 * GIB, gpus, 1, 16, 64 * GIB, most_runs=2)
    assert Estimator(RUNS, seen).estimate(shape).hours == pytest.approx(12, rel=0.1)


@pytest.mark.slow
def test_a_typed_sweep_keeps_its_limit_when_it_is_run_by_name(project):
    project.code("import time; time.sleep(0.5); print('loss: 1')")
    quiet = [
        "sweeper.name=s",
        "sweeper.dashboard=false",
        "sweeper.wandb.mode=disabled",
        "sweeper.resources.cpus=0.1",
    ]
    project.sweeper("run", *quiet, "-j", "1", "--", "python", "job.py", "--x=1,2,3")
    assert "3 done, 3 new" in project.sweeper("run", "s", "x=1,2,3,4,5,6")
    attempts = sorted(project.results().history.all_attempts(), key=lambda one: one.started)
    assert len(attempts) == 6
    assert all(one.ended <= later.started for one, later in pairwise(attempts))
