"""The scheduler's answers, call by call."""

import pytest

from sweeper.model import GIB, Measurement, Reason, Usage
from sweeper.schedule.forecast import Forecast
from sweeper.schedule.policy import RunStart, never_fits, threads
from tests.schedule.worlds import ids, machine, run, scheduler


def runs(count, **declared):
    return [run(index, **declared) for index in range(count)]


def test_a_fixed_number_share_each_card_and_the_gpu_is_chosen_when_a_slot_frees():
    policy, here = scheduler(runs(6), 2), [machine(gpus=2, cores=1)]
    assert [start.gpus for start in policy.decide(0, here).starts] == [("0",), ("1",), ("0",), ("1",)]
    assert policy.decide(1, here).starts == []
    policy.ended(2, "1", Reason.DONE, Usage())
    assert policy.decide(2, here).starts == [RunStart("4", "m", ("1",))]
    assert policy.waiting == 1


@pytest.mark.parametrize(
    ("per_gpu", "here", "declared", "count"),
    [
        ("auto", machine(0, cores=4), {}, 4),
        ("auto", machine(0, cores=0.5), {}, 1),
        ("auto", machine(0, cores=4), {"cpus": 2}, 2),
        ("auto", machine(0, cores=16, host_gib=1), {}, 3),
        ("auto", machine(2, cores=3), {"gpus": 0}, 3),
        (5, machine(0, cores=2), {}, 5),
        (1, machine(0, cores=8), {}, 1),
    ],
)
def test_runs_without_gpus_share_the_cores_from_the_first_moment(per_gpu, here, declared, count):
    starts = scheduler(runs(20, **declared), per_gpu).decide(0, [here]).starts
    assert [start.gpus for start in starts] == [()] * count


def test_measured_lengths_outrank_the_grids_order_and_reach_unmeasured_neighbours():
    def point(width, seed):
        return run(f"{width}-{seed}", {"width": width, "seed": seed})

    done = [point(1, 0), point(2, 0)]
    seen = [Measurement(each.id, "card", GIB, GIB, 1, 100 * each.params["width"]) for each in done]
    policy = scheduler([point(1, 1), point(2, 1), point(8, 1)], 3, measurements=seen, known=done)
    assert ids(policy.decide(0, [machine()])) == ["8-1", "2-1", "1-1"]


def test_what_is_saved_counts_against_a_runs_length():
    policy = scheduler([run("short", tflop=6000)], 2)
    policy.add(run("nearly done", tflop=9000), 0.9)
    assert ids(policy.decide(0, [machine()])) == ["short", "nearly done"]


def test_another_gpus_times_are_not_taken_for_this_ones():
    policy = scheduler(runs(1), measurements=[Measurement("0", "other", GIB, GIB, 1, 500)])
    policy.decide(0, [machine()])
    assert policy.seconds_left(0, [machine()]) is None


def test_machines_come_and_go():
    policy = scheduler(runs(3), 1)
    assert policy.decide(0, []).starts == []
    assert "No machine" in policy.why_waiting([])
    assert policy.decide(1, [machine(name="a")]).starts == [RunStart("0", "a", ("0",))]
    assert policy.ended(2, "0", Reason.NODE_LOST, Usage()) is None
    policy.add(run(0))
    assert policy.decide(2, [machine(name="b")]).starts == [RunStart("0", "b", ("0",))]


def test_a_gpu_that_someone_else_has_filled_is_waited_for():
    policy = scheduler(runs(1))
    assert policy.decide(0, [machine(held_gib=23)]).starts == []
    assert "other processes hold 23.0 of 24.0 GiB on GPU 0" in policy.why_waiting([machine(held_gib=23)])
    assert ids(policy.decide(1, [machine()])) == ["0"]
    assert policy.why_waiting([machine()]) is None


def test_a_stale_reading_of_a_finished_runs_memory_does_not_hold_up_the_next():
    policy = scheduler(runs(2))
    policy.decide(0, [machine()])
    policy.ended(9, "0", Reason.DONE, Usage(peak_gpu_bytes=20 * GIB))
    assert ids(policy.decide(9, [machine(held_gib=20)])) == ["1"]


def test_two_runs_that_fail_together_were_both_crowded_and_then_run_alone():
    policy, here = scheduler(runs(2), 2), [machine()]
    policy.decide(0, here)
    for name in "01":
        assert policy.crowded(name, host=False)
        policy.ended(5, name, Reason.CROWDED, Usage())
        policy.add(run(name))
    assert ids(policy.decide(5, here)) == ["0"]
    assert not policy.crowded("0", host=False)


def test_runs_on_other_gpus_crowd_the_host_only():
    policy = scheduler(runs(2), 1)
    policy.decide(0, [machine(gpus=2)])
    assert not policy.crowded("0", host=False)
    assert policy.crowded("0", host=True)


def test_a_measurement_leaves_out_the_start_up_and_survives_a_lost_machine():
    policy = scheduler(runs(1))
    policy.decide(0, [machine(gpus=0)])
    assert policy.measurements() == []
    for now in range(21, 31):
        usage = Usage((now - 20) * 2, 1000, now, host_bytes=GIB, cpu_seconds=now)
        policy.observe(now, "0", usage)
    (seen,) = policy.measurements()
    assert (seen.card, seen.seconds, seen.peak_host_bytes, seen.cores) == (None, 500, GIB, 1)
    assert policy.ended(30, "0", Reason.NODE_LOST, Usage()) == seen


def test_a_search_is_told_when_a_run_would_start():
    policy, here = scheduler([]), [machine(0, cores=2)]
    for index in range(2):
        assert policy.has_room(0, here)
        policy.add(run(index))
        assert not policy.has_room(0, here)
        policy.decide(0, here)
    assert not policy.has_room(0, here)


def test_a_run_that_cannot_end_in_time_starts_only_where_nothing_else_would():
    seen = [Measurement(str(index), "card", GIB, GIB, 1, 1000) for index in range(3)]
    policy = scheduler(runs(3), 3, measurements=seen)
    assert policy.decide(0, [machine()], deadline=0).starts == []
    assert len(policy.decide(0, [machine()], deadline=500).starts) == 1


def test_a_decision_forecasts_no_more_runs_in_a_long_queue_than_in_a_short_one(monkeypatch):
    asked, size = [], Forecast.size
    monkeypatch.setattr(Forecast, "size", lambda self, run: asked.append(run) or size(self, run))

    def forecasts(count):
        policy, here = scheduler(runs(count)), [machine(0, cores=1)]
        asked.clear()
        for now in range(50):
            (name,) = ids(policy.decide(now, here))
            policy.ended(now + 1, name, Reason.DONE, Usage(peak_host_bytes=GIB))
        return len(asked)

    assert forecasts(5000) <= 1.1 * forecasts(200)


@pytest.mark.parametrize(
    ("declared", "fix"),
    [
        ({"gpus": 3}, "Set sweeper.resources.gpus to 2"),
        ({"gpu_memory_gib": 40}, "holds 24.0 GiB. Lower sweeper.resources.gpu_memory_gib"),
        ({"gpus": 1, "cpus": 32}, "has 16. Lower sweeper.resources.cpus"),
    ],
)
def test_a_request_that_can_never_fit_names_the_fix(declared, fix):
    assert fix in never_fits(run(0, **declared), [machine(gpus=2), machine(gpus=1, name="b")])


def test_requests_that_fit_somewhere_are_let_through():
    assert never_fits(run(0, gpus=2, gpu_memory_gib=24, cpus=16), [machine(0), machine(2)]) is None
    assert never_fits(run(0, gpu_memory_gib=40), [machine(0)]) is None


@pytest.mark.parametrize(
    ("declared", "in_sweep", "per_gpu", "gpus", "count"),
    [
        ({}, 100, "auto", 0, 1),
        ({}, 3, "auto", 0, 5),
        ({}, 100, 2, 0, 8),
        ({}, 100, 2, 2, 4),
        ({}, 1, "auto", 2, 4),
        ({"cpus": 2.5}, 100, "auto", 0, 2),
        ({"gpus": 4}, 100, 1, 8, 2),
    ],
)
def test_threads_divide_the_cores(declared, in_sweep, per_gpu, gpus, count):
    assert threads(run(0, **declared), in_sweep, per_gpu, machine(gpus)) == count
