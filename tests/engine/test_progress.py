"""What counts as progress while a machine is being set up, and when the lack of it stops a sweep."""

import math

import pytest

from sweeper.engine.messages import Activity
from sweeper.engine.stalls import Stalls
from sweeper.settings import Settings


def follow(activity, idle_limit_s=600, others_run=False):
    """Return when and why a sweep is stopped in its first hour, and its warnings. `activity` takes the time."""
    warnings = []
    stalls = Stalls(Settings(prepare="data:fetch"), idle_limit_s, warnings.append, 0)
    for now in range(3600):
        if activity:
            stalls.preparing(now, "m", "box", activity(now))
        if why := stalls.check(now, running=others_run, ready=others_run):
            return now, why, warnings
    return None, "", warnings


@pytest.mark.parametrize("others_run", [False, True])
def test_a_prepare_that_only_wakes_now_and_then_is_stopped_at_the_idle_limit(others_run):
    when, why, warnings = follow(lambda t: Activity("connecting", cpu_seconds=t / 100), others_run=others_run)
    assert when == 601 and "made no progress for 600 s on box" in why and "connecting" in why
    assert len(warnings) == 1 and "for 61 s" in warnings[0]


@pytest.mark.parametrize("sign", ["output_bytes", "io_bytes", "peak_host_bytes", "cpu_seconds"])
def test_any_sign_of_life_buys_time_until_setup_timeout(sign):
    when, why, warnings = follow(lambda t: Activity(**{sign: t}))
    assert (when, warnings) == (1801, []) and "raise sweeper.cloud.setup_timeout" in why


def test_set_up_that_hangs_before_prepare_is_bounded_too():
    when, why, _ = follow(None)
    assert when == 1801 and "No machine was ready" in why


def test_nothing_is_cut_off_locally_and_each_silence_gets_one_warning():
    when, _, warnings = follow(lambda t: Activity(output_bytes=t // 2000), math.inf)
    assert (when, len(warnings)) == (None, 2)
    assert follow(None, math.inf) == (None, "", [])


def test_the_idle_limit_starts_when_the_first_machine_is_ready():
    stalls = Stalls(Settings(), 600, print, 0)
    assert [bool(stalls.check(now, False, ready=now >= 900)) for now in (899, 900, 1500, 1501)] == [
        *[False] * 3,
        True,
    ]
