from dataclasses import replace

import pytest

from sweeper.model import GIB, Measurement
from sweeper.schedule.capacity import Capacity, runs_that_fit
from sweeper.schedule.estimate import SLICING, Estimate, Estimator, KnownOn, Shape
from sweeper.schedule.forecast import Forecast
from tests.schedule.worlds import alike, machine, run, simulation

ONE_CARD = Shape("card", 100, 24 * GIB, 1, 1, 16, 256 * GIB)
MIXES = {
    "heavy": alike(5, 900, 1.0),
    "light": alike(24, 600, 0.2),
    "memory-bound": alike(8, 600, 0.1, gib=7),
    "two kinds": [
        *alike(3, 2000, 1.0, declared={"tflop": 20}),
        *alike(12, 500, 0.2, declared={"tflop": 1}, prefix="s"),
    ],
    "two cards each": alike(3, 600, 0.9, declared={"gpus": 2}),
    "no steps": alike(16, 400, 0.3, reports_steps=False),
}


@pytest.mark.parametrize("mix", MIXES)
def test_measurements_from_one_machine_predict_the_simulator_on_another(mix):
    profiles = MIXES[mix]
    seen = simulation(profiles, machine(gpus=2)).run().measurements.values()
    estimate = Estimator([profile.run for profile in profiles], seen).estimate(
        replace(ONE_CARD, gpus=3, cores=9)
    )
    assert estimate.basis == "measured"
    assert estimate.hours * 3600 == pytest.approx(simulation(profiles, machine(3, 9)).run().seconds, rel=0.15)


def timed(each, seconds, busy=None, card="card", gib=1):
    return Measurement(each.id, card, gib * GIB, 2 * GIB, 1, seconds, 1, seconds, busy or seconds)


def test_the_spec_is_the_floor_plus_the_work_at_half_of_peak():
    assert Estimator([run(0, tflop=180_000)]).estimate(ONE_CARD) == Estimate(1, "spec", 2 / 3, 2)
    assert Estimator([run(0, tflop=180_000, min_seconds=7200)]).estimate(ONE_CARD).hours == 3


@pytest.mark.parametrize(("busy", "hours", "most"), [(True, 8, 10), (False, 1, 1.25), (None, 1, 10)])
def test_runs_share_a_floor_only_if_it_leaves_the_gpu_idle(busy, hours, most):
    runs = [run(index, tflop=0, min_seconds=3600, min_seconds_busy=busy) for index in range(8)]
    estimate = Estimator(runs).estimate(ONE_CARD)
    assert (estimate.hours, estimate.high_hours) == pytest.approx((hours, most))


def test_one_run_of_unknown_length_leaves_no_total():
    assert Estimator([run(0, tflop=1), run(1)]).estimate(ONE_CARD) == Estimate(None, "unknown")


@pytest.mark.parametrize(
    ("declared", "busy", "faster", "slower"),
    [
        ({"tflop": 90_000}, 3600, 0.5, 2),  # At half of the peak, the work explains all the time.
        ({"tflop": 1}, 3600, 1, 1),  # It is as busy, and with next to no arithmetic.
        ({"min_seconds": 1800}, 3600, 0.75, 2),
        ({"min_seconds": 1800, "min_seconds_busy": True}, 3600, 0.75, 1.5),
        ({}, 3600, 0.75, 2),  # With nothing to go by, half of a gain is counted, and all of a loss.
        ({}, 360, 0.975, 1.1),
    ],
)
def test_only_the_work_is_scaled_to_another_gpu(declared, busy, faster, slower):
    one = run(0, **declared)
    estimator = Estimator([one], [timed(one, 3600, busy, "other")], {"other": 50})
    found = [estimator.estimate(replace(ONE_CARD, tflops=tflops)) for tflops in (100, 25)]
    assert [estimate.hours for estimate in found] == pytest.approx([faster, slower], abs=1e-3)
    assert all(one.basis == "scaled" and one.low_hours < one.hours < one.high_hours for one in found)


def test_an_estimate_draws_on_one_sharing_mode():
    runs = [run(index) for index in range(8)]
    turns = [timed(each, 3600) for each in runs]
    overlapped = [replace(timed(runs[0], 3600, 900 / SLICING), sharing_mode="mps")]

    def estimate(seen, sharing):
        found = Estimator(runs, seen, sharing=sharing).estimate(ONE_CARD)
        return round(found.hours, 6), found.basis

    assert estimate(turns + overlapped, "time") == (8, "measured")
    assert estimate(turns + overlapped, "mps") == (2, "measured")
    assert estimate(turns, "mps") == estimate(overlapped, "time") == (8, "scaled")


def test_takes_gives_way_to_measurements_but_not_to_a_guess():
    runs = [run(width, {"width": width}, takes_s=3600 * width) for width in (1, 8)]

    def estimate(*seen):
        found = Estimator(runs, seen, takes_on=KnownOn(100, gpu=True)).estimate(ONE_CARD)
        return found.hours, found.basis

    assert estimate() == estimate(timed(runs[0], 1800)) == (9, "takes")
    assert estimate(timed(runs[0], 1800), timed(runs[1], 5400)) == (2, "measured")


def test_a_run_that_was_timed_again_counts_once():
    forecast = Forecast(100)
    small, medium, large = (run(tflop, {"size": tflop}, tflop=tflop) for tflop in (1000, 2000, 3000))
    for each, seconds in ((small, 900), (large, 9000), (small, 100), (large, 300)):
        forecast.learn(each, timed(each, seconds))
    assert forecast.time(medium).alone_s == pytest.approx(200)


def test_more_epochs_mean_more_floor():
    short, long = (run(epochs, {"train.max_epochs": epochs}, tflop=epochs) for epochs in (10, 100))
    estimate = Estimator([long], [timed(short, 360)], {"card": 100}, known=[short]).estimate(ONE_CARD)
    assert (estimate.hours, estimate.basis) == (pytest.approx(1), "measured")


def test_a_gpu_of_unknown_throughput_is_not_scaled_from():
    assert Estimator([run(0)], [timed(run(0), 3600, card="odd")]).estimate(ONE_CARD).basis == "unknown"


def test_gpus_beyond_the_runs_stand_idle():
    estimate = Estimator([run(0, tflop=180_000)]).estimate(replace(ONE_CARD, gpus=2, machines=2))
    assert estimate.hours == 1


def test_saved_progress_and_a_raised_extent_change_what_is_left():
    longer = run(0, extent=400)
    seen = replace(timed(longer, 3600), extent=100)
    assert Estimator([longer], [seen], progress={"0": 0.25}).estimate(ONE_CARD).hours == pytest.approx(3)


@pytest.mark.parametrize(("count", "per_gpu", "hours"), [(5, "auto", 2), (5, 1, 5), (10_000, "auto", 2500)])
def test_runs_without_gpus_go_in_waves(count, per_gpu, hours):
    runs = [run(index) for index in range(count)]
    estimator = Estimator(runs, [timed(runs[0], 3600, card=None, gib=0)], per_gpu=per_gpu)
    assert estimator.estimate(Shape(None, 0, 0, 0, 1, 4, 64 * GIB)).hours == pytest.approx(hours, rel=0.03)


def test_nothing_left_takes_no_time():
    assert Estimator([]).estimate(ONE_CARD).hours == 0


def test_the_largest_runs_memory_is_extrapolated_from_finished_ones():
    small, medium, large = (run(width, {"width": width}) for width in (2, 4, 16))
    estimator = Estimator([large], [timed(small, 9, gib=2), timed(medium, 9, gib=4)], known=[small, medium])
    assert estimator.peak_gpu_bytes == pytest.approx(16 * GIB)
    assert estimator.peak_host_bytes == 2 * GIB
    assert Estimator([large]).peak_gpu_bytes is None


def test_noise_between_close_seeds_is_no_trend():
    forecast = Forecast()
    for seed, seconds in ((1, 100), (58, 92), (59, 108)):
        forecast.learn(run(seed), timed(run(seed), seconds))
    assert forecast.time(run(500)).alone_s == pytest.approx(108)


def test_parameters_of_any_type_can_be_compared():
    values = [None, True, -1, 0, 0.5, float("nan"), float("inf"), 10**400, "a", [1, 2], {"a": 1}]
    forecast = Forecast()
    for index, value in enumerate(values):
        each = run(index, {"x": value, f"y{index % 2}": 1})
        assert index == 0 or forecast.time(each).alone_s == pytest.approx(50)
        forecast.learn(each, timed(each, 50))


@pytest.mark.parametrize(
    ("need", "gpus", "fit"),
    [
        (Capacity(0.1, GIB, 8 * GIB), 2, 2),  # A third would leave the GPU no headroom.
        (Capacity(0.1, 12 * GIB, GIB), 2, 2.5),
        (Capacity(2.05, GIB, GIB), 2, 2),  # Measured cores may exceed the machine's a little.
        (Capacity(0.1, 0, 0), 2, 32),
        (Capacity(0.1, GIB, 30 * GIB), 2, 1),
        (Capacity(9, GIB, GIB), 2, 0.5),
        (Capacity(1, GIB, 30 * GIB), 0, 8),
    ],
)
def test_the_scarcest_resource_says_how_many_runs_fit(need, gpus, fit):
    assert runs_that_fit(need, Capacity(8, 64 * GIB, 24 * GIB), gpus) == fit


@pytest.mark.parametrize("need", [{"gib": 7}, {"gib": 1, "cores": 5}, {"gib": 1, "host_bytes": 70 * GIB}])
def test_live_packing_reaches_the_number_that_estimates_assume(need):
    [one, *_] = profiles = alike(8, 300, 0.05, **need)
    each = Capacity(one.cores, one.host_bytes, one.gpu_bytes)
    assert simulation(profiles).run().most_sharing == runs_that_fit(
        each, Capacity(16, 256 * GIB, 24 * GIB), 1
    )
