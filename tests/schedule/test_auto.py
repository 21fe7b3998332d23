"""`per_gpu: auto`, on simulated GPUs."""

import random
from dataclasses import replace

import pytest

from sweeper.model import GIB, Reason, Usage
from sweeper.schedule.policy import Scheduler
from tests.schedule.simulator import Physics, RunProfile, Simulation, lower_bound
from tests.schedule.worlds import alike, machine, run, scheduler, simulation


@pytest.mark.parametrize("steps", [{}, {"steps": 3}, {"reports_steps": False}])
def test_light_runs_fill_the_gpu_within_a_minute(steps):
    outcome = simulation(alike(20, 600, load=0.1, **steps)).run(until=60)
    assert 8 <= outcome.most_sharing <= 12


def test_speeds_alone_find_the_limit_when_the_driver_gives_no_use():
    outcome = simulation(alike(12, 300, load=0.25), physics=Physics(reports_use=False)).run()
    assert 4 <= outcome.most_sharing <= 6
    assert outcome.seconds < 1.25 * 12 * 300 * 0.25


def test_with_neither_steps_nor_use_a_few_share():
    blind = simulation(alike(8, reports_steps=False), physics=Physics(reports_use=False))
    assert blind.run().most_sharing == 4


def test_brief_runs_are_packed_too():
    outcome = simulation(alike(150, 2, load=0.1, start_up_s=1, reports_steps=False)).run()
    assert outcome.seconds < 150 * 3 / 4


def test_heavy_runs_stop_sharing_once_it_has_not_paid():
    outcome = simulation(alike(8, 500, load=1.0), physics=Physics(slicing=0.3)).run()
    assert 1 <= outcome.endings[Reason.PAUSED] <= 3
    assert outcome.seconds < 1.1 * 8 * 505


def drive(use, speed_of, seconds=90):
    """A GPU whose reading never moves, and runs that take `speed_of(sharing)` steps a second."""
    policy = scheduler([run(index) for index in range(40)])
    here = machine(cores=64)
    here = replace(here, gpus=(replace(here.gpus[0], use=use),))
    running = {}
    for now in range(seconds):
        decision = policy.decide(now, [here])
        for run_id in decision.pauses:
            del running[run_id]
            policy.ended(now, run_id, Reason.PAUSED, Usage())
        running.update({start.run_id: [now, 0.0] for start in decision.starts})
        for run_id, state in running.items():
            state[1] += speed_of(len(running))
            age = now + 1 - state[0]
            usage = Usage(int(state[1]), 10**6, age, resumable=True, gpu_bytes=GIB // 2, cpu_seconds=age)
            policy.observe(now + 1, run_id, usage)
    return len(running)


def test_a_gpu_that_reads_idle_gets_no_more_runs_when_speeds_only_divide():
    assert drive(0.3, lambda sharing: 100 * min(2 / sharing, 1)) == 2


def test_a_gpu_that_reads_full_gets_more_runs_while_speeds_hold():
    assert drive(1.0, lambda sharing: 100 * min(3 / sharing, 1)) == 3


@pytest.mark.parametrize(
    ("here", "profile", "most"),
    [
        (machine(), {"gib": 7}, 3),
        (machine(held_gib=8), {"gib": 7}, 2),
        (machine(), {"gib": 7, "start_up_s": 40}, 3),
        (machine(), {"gib": 13, "start_up_s": 40}, 1),
        (machine(), {"declared": {"gpu_memory_gib": 10}}, 2),
        (machine(cores=3), {}, 3),
        (machine(cores=2), {"cores": 0.4}, 5),
        (machine(cores=8), {"declared": {"cpus": 4}}, 2),
        (machine(host_gib=32), {"host_bytes": 10 * GIB}, 3),
    ],
)
def test_memory_and_cores_cap_packing_before_anything_fails(here, profile, most):
    outcome = simulation(alike(10, 150, load=0.05, **profile), here).run()
    assert outcome.most_sharing == most
    assert outcome.endings == {Reason.DONE: 10}


def test_gpus_share_scarce_cores_evenly():
    outcome = simulation(alike(20, 600, load=0.05), machine(gpus=2, cores=6)).run(until=100)
    assert sorted(start.gpus[0] for _, start in outcome.starts) == list("000111")


def test_the_giant_starts_first_and_is_not_stretched():
    small = alike(16, 300, declared={"tflop": 1})
    giant = RunProfile(run("giant", tflop=100), 2000, 1.0, GIB)
    outcome = simulation([*small, giant], machine(gpus=2)).run()
    assert outcome.starts[0][1].run_id == "giant"
    assert outcome.seconds < 2000 * 1.03


@pytest.mark.parametrize(
    "start_up",
    [
        {"compile_s": 27},
        {"compile_s": 120, "bursts": 3},
        {"compile_s": 40, "compiles_in_step": True},
        {"compile_s": 40, "cores": 0.1},  # it waits for another process to compile
        {"compile_s": 40, "reports_steps": False},
        {"start_up_s": 200},
    ],
)
def test_a_long_start_up_is_not_taken_for_an_idle_gpu(start_up):
    giant = RunProfile(run("giant", tflop=9000 * 70), 9000, 1.0, GIB, steps=4000, **start_up)
    outcome = simulation(
        [giant, *alike(3, 1800, 1.0, declared={"tflop": 1800 * 70}, **start_up)], machine(2)
    ).run()
    assert outcome.done["giant"] < 1.01 * lower_bound([giant], [machine()])


def test_a_gpu_that_was_crowded_during_a_very_long_start_up_is_cleared():
    giant = RunProfile(run("giant", tflop=100), 9000, 1.0, GIB, steps=4000, compile_s=400)
    others = alike(3, 1800, 1.0, declared={"tflop": 20}, compile_s=400)
    outcome = simulation([giant, *others], machine(2)).run()
    assert outcome.done["giant"] < 1.05 * 9400


def test_no_run_joins_the_giant_before_its_length_is_known():
    giants = alike(2, 9000, 1.0, declared={"tflop": 100}, compile_s=27, steps=10**5)
    others = alike(2, 900, 1.0, declared={"tflop": 10}, prefix="s", compile_s=27)
    assert simulation([*giants, *others], machine(3)).run(until=100).starts[-1][1].gpus == ("2",)


def test_the_next_run_compiles_while_the_last_one_ends():
    outcome = simulation(alike(6, 200, 1.0, compile_s=60)).run()
    assert outcome.seconds < 6 * (200 + 65) - 65  # less than one after the other


def test_a_giant_found_late_has_its_gpu_cleared():
    profiles = [
        *alike(3, 1500, load=0.45),
        RunProfile(run("giant"), 6000, 1.0, GIB),
        *alike(3, 1500, load=0.45, prefix="z"),
    ]
    outcome = simulation(profiles, machine(gpus=2), physics=Physics(fair=False)).run()
    began = next(at for at, start in outcome.starts if start.run_id == "giant")
    assert outcome.done["giant"] - began < 6000 * 1.1


@pytest.mark.parametrize("per_gpu", ["auto", 6])
def test_a_surprise_in_memory_costs_no_run(per_gpu):
    profiles = [*alike(6), *alike(3, gib=22, prefix="big"), *alike(6, prefix="z")]
    outcome = simulation(profiles, per_gpu=per_gpu).run()
    assert outcome.endings[Reason.CROWDED]
    assert len(outcome.done) == 15


@pytest.mark.parametrize("per_gpu", ["auto", 8])
@pytest.mark.parametrize("too_much", [{"gib": 30}, {"host_bytes": 300 * GIB}])
def test_a_run_too_large_to_run_alone_fails_after_a_few_tries(per_gpu, too_much):
    profiles = [*alike(7), *alike(1, prefix="huge", **too_much), *alike(12, prefix="z")]
    outcome = simulation(profiles, per_gpu=per_gpu).run()
    assert outcome.failed == ["huge0"]
    assert len(outcome.done) == 19
    assert sum(start.run_id == "huge0" for _, start in outcome.starts) <= 6


@pytest.mark.parametrize("per_gpu", ["auto", 3])
def test_a_multi_gpu_run_is_not_starved_and_shares_with_nobody(per_gpu):
    small, (wide,) = alike(40, 60), alike(1, 60, declared={"gpus": 2}, prefix="wide")
    policy = Scheduler(per_gpu)
    add, policy.add = policy.add, lambda run, progress=0.0: run is wide.run or add(run, progress)
    world = Simulation(policy, [*small, wide], [machine(gpus=2)])
    world.run(until=30)
    add(wide.run)
    outcome = world.run()
    began, start = next((at, start) for at, start in outcome.starts if start.run_id == "wide0")
    assert start.gpus == ("0", "1")
    assert began < 30 + 90
    assert not [at for at, _ in outcome.starts if 30 < at < outcome.done["wide0"] and at != began]


def test_a_deadline_finishes_the_runs_that_can_be_finished():
    profiles = [
        *alike(4, 1000, 1.0, declared={"tflop": 10}),
        *alike(6, 100, 1.0, declared={"tflop": 1}, prefix="s"),
    ]
    assert len(simulation(profiles).run(until=1600).done) == 1
    assert len(simulation(profiles).run(until=1600, deadline=1600).done) >= 5


def test_time_left_is_near_the_truth():
    profiles = [
        *alike(2, 2000, 1.0, declared={"tflop": 20}),
        *alike(12, 400, 0.2, declared={"tflop": 0.8, "min_seconds": 400}, prefix="s"),
    ]
    policy = Scheduler("auto")
    world = Simulation(policy, profiles, [machine()])
    assert policy.seconds_left(0, [machine()]) is None
    world.run(until=200)
    left = policy.seconds_left(200, [machine()])
    assert left == pytest.approx(world.run().seconds - 200, rel=0.15)


@pytest.mark.parametrize("count", [3, 4, 7])
def test_time_left_counts_a_thin_last_wave_in_full(count):
    policy = Scheduler(3)
    world = Simulation(policy, alike(count, 600), [machine()])
    world.run(until=50)
    left = policy.seconds_left(50, [machine()])
    assert left == pytest.approx(world.run().seconds - 50, rel=0.05)


@pytest.mark.parametrize("seed", range(8))
def test_any_mix_that_fits_is_finished(seed):
    draw = random.Random(seed)
    machines = [
        machine(draw.choice([2, 3]), draw.choice([2, 8]), 32, draw.choice([0, 3]), name) for name in "ab"
    ]
    profiles = [
        RunProfile(
            run(
                index,
                {"a": draw.randint(0, 3), "b": draw.choice("xy")},
                gpus=draw.choice([None, None, None, 0, 2]),
            ),
            draw.choice([1, 20, 200]),
            draw.uniform(0.05, 1),
            round(draw.choice([0.6, 4, 20]) * GIB),
            draw.choice([1, 3, 20]) * GIB,
            steps=draw.choice([2, 100]),
            reports_steps=draw.random() < 0.7,
        )
        for index in range(20)
    ]
    outcome = simulation(profiles, *machines, per_gpu=draw.choice(["auto", "auto", 4])).run()
    assert len(outcome.done) == 20
    assert outcome.seconds >= 0.95 * lower_bound([t for t in profiles if t.run.gpus != 0], machines)
