from dataclasses import replace

import pytest

from sweeper.model import GIB, Measurement
from sweeper.schedule.capacity import Resources, runs_that_fit
from sweeper.schedule.estimate import Estimate, Estimator, Shape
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


def test_the_spec_is_half_of_peak_but_no_less_than_min_seconds():
    assert Estimator([run(0, tflop=180_000)]).estimate(ONE_CARD) == Estimate(1, "spec")
    assert Estimator([run(0, tflop=180_000, min_seconds=7200)]).estimate(ONE_CARD).hours == 2


def test_one_run_of_unknown_length_leaves_no_total():
    assert Estimator([run(0, tflop=1), run(1)]).estimate(ONE_CARD) == Estimate(None, "unknown")


@pytest.mark.parametrize(("busy", "hours"), [(3600, 0.5), (360, 1)])
def test_a_faster_gpu_speeds_up_only_runs_that_kept_theirs_busy(busy, hours):
    estimator = Estimator([run(0)], [timed(run(0), 3600, busy, "slow")], {"slow": 50})
    assert estimator.estimate(ONE_CARD) == Estimate(pytest.approx(hours), "scaled")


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
        (Resources(0.1, GIB, 8 * GIB), 2, 2),  # A third would leave the GPU no headroom.
        (Resources(0.1, 12 * GIB, GIB), 2, 2.5),
        (Resources(2.05, GIB, GIB), 2, 2),  # Measured cores may exceed the machine's a little.
        (Resources(0.1, 0, 0), 2, 32),
        (Resources(0.1, GIB, 30 * GIB), 2, 1),
        (Resources(9, GIB, GIB), 2, 0.5),
        (Resources(1, GIB, 30 * GIB), 0, 8),
    ],
)
def test_the_scarcest_resource_says_how_many_runs_fit(need, gpus, fit):
    assert runs_that_fit(need, Resources(8, 64 * GIB, 24 * GIB), gpus) == fit


@pytest.mark.parametrize("need", [{"gib": 7}, {"gib": 1, "cores": 5}, {"gib": 1, "host_bytes": 70 * GIB}])
def test_live_packing_reaches_the_number_that_estimates_assume(need):
    [one, *_] = profiles = alike(8, 300, 0.05, **need)
    each = Resources(one.cores, one.host_bytes, one.gpu_bytes)
    assert simulation(profiles).run().most_sharing == runs_that_fit(
        each, Resources(16, 256 * GIB, 24 * GIB), 1
    )
