"""Estimates against the truth, on simulated sweeps with noisy measurements. `benchmarks/estimates.py` has more."""

from functools import cache

import pytest

from sweeper.schedule.forecast import ENDS
from sweeper.schedule.policy import Scheduler
from tests.schedule.simulator import Simulation
from tests.schedule.workloads import FAST, SLOW, STUDY, WORKLOADS
from tests.schedule.worlds import machine

SEEDS = range(10)
SWEEPS = {workload.name: workload for workload in WORKLOADS}
UNDECLARED = ("tflop", "min_seconds", "min_seconds_busy")


@cache
def truth(name, card):
    return SWEEPS[name].true_hours(card)


@pytest.mark.parametrize(
    ("name", "left_out"), [*((name, ()) for name in SWEEPS), ("study", UNDECLARED[1:]), ("study", UNDECLARED)]
)
@pytest.mark.parametrize(
    ("source", "target", "basis", "error"),
    [(SLOW, SLOW, "measured", 0.1), (SLOW, FAST, "scaled", 0.35), (FAST, SLOW, "scaled", 0.45)],
)
def test_the_three_runs_of_a_bench_tell_the_whole_sweep(name, left_out, source, target, basis, error):
    workload = SWEEPS[name].without(*left_out)
    for seed in SEEDS:
        estimate = workload.estimate(workload.benched(), source, target, seed)
        assert (estimate.basis, estimate.hours) == (basis, pytest.approx(truth(name, target), rel=error))
        assert estimate.low_hours < truth(name, target) < estimate.high_hours


@pytest.mark.parametrize("left_out", [(), UNDECLARED[1:], UNDECLARED])
@pytest.mark.parametrize("widths", [(1,), (8,), (1, 2), (1, 8), (64,)])
def test_runs_of_one_end_give_a_guess_whose_range_holds_the_truth(widths, left_out):
    workload = STUDY.without(*left_out)
    timed = [run for run in workload.runs if run.params["width"] in widths and not run.params["label_noise"]]
    for seed in SEEDS:
        estimate = workload.estimate(timed, SLOW, SLOW, seed)
        assert estimate.basis == "guessed"
        assert estimate.low_hours < truth("study", SLOW) < estimate.high_hours < 300


def test_the_studys_config_alone_comes_near_its_kernels_model():
    estimate = STUDY.estimate([], SLOW, SLOW, 0)
    assert (estimate.basis, estimate.hours) == ("spec", pytest.approx(truth("study", SLOW), rel=0.1))


def test_the_range_of_the_time_left_holds_the_truth_from_the_first_run_on():
    policy, here, said = Scheduler("auto"), [machine()], {}
    world = Simulation(policy, STUDY.profiles(SLOW), here)
    for now in (200, 10_000, 40_000, 65_000):
        world.run(until=now)
        said[now] = [policy.seconds_left(now, here, end) for end in ENDS]
    end = world.run().seconds
    for now, (low, mid, high) in said.items():
        assert low < end - now < high < 3 * low
        assert mid == pytest.approx(end - now, rel=0.1)
