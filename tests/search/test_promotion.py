"""A pruned run that can resume goes on once it is among the best at its rung."""

from unittest import mock

import pytest

from sweeper.app import clean
from tests.search.rig import configure, play, results

XS = [1, 2, 5, 6, 7, 8]  # 2 loses to 1 alone, and is in the best third once the others have come


@pytest.fixture(autouse=True)
def config():
    configure({"x": 0}, grid={"x": XS}, metric={"name": "loss"}, early_stop={"rungs": [3]})


def attempts(*overrides, **options):
    return [config["x"] for config in play(lambda config: config["x"], *overrides, steps=9, **options)]


def done():
    return sorted(run.run.params["x"] for run in results().runs if run.state == "done")


def test_only_a_run_that_can_resume_is_promoted():
    assert attempts("sweeper.name=other") == XS
    assert attempts(resumable=True) == [*XS, 2, 5] and done() == [1, 2, 5]


def test_a_run_waits_across_sessions():
    assert attempts(most=2, resumable=True) == [1, 2] and done() == [1]
    attempts(resumable=True)
    assert done() == [1, 2, 5]


def test_a_run_whose_checkpoint_was_cleaned_stays_pruned():
    attempts("x=1,2", resumable=True)
    clean.carry_out(clean.plan(results().folder, keep=1))
    attempts(resumable=True)
    assert done() == [1, 5]


def test_a_search_promotes_and_a_promotion_is_not_another_of_its_runs():
    start = ",".join(f"{{x:{x}}}" for x in XS)
    search = ("x=interval(0,10)", f"sweeper.search={{runs:6,start:[{start}]}}")
    assert attempts(*search, resumable=True) == [*XS, 2, 5]
    assert done() == [1, 2, 5] and results().state == "finished"


def test_a_search_whose_time_is_up_promotes_nothing():
    start = ",".join(f"{{x:{x}}}" for x in XS[:3])
    assert (
        attempts("x=interval(0,10)", f"sweeper.search={{time:150s,start:[{start}]}}", resumable=True)
        == XS[:3]
    )


@pytest.mark.parametrize("method", ["tpe", "random"])
def test_a_search_that_a_release_began_neither_learns_nor_promotes(method):
    for name in ("s", "new"):
        attempts("x=5", f"sweeper.name={name}")
    search = ("x=interval(0,10)", f"sweeper.search={{runs:30,seed:2,method:{method}}}")
    with mock.patch("sweeper.app.earlier_runs.with_earlier_runs", lambda sweep, folder: sweep):
        unbroken = attempts(*search, "sweeper.name=other", resumable=True)
        begun = attempts(*search, most=4, resumable=True)
    assert begun + attempts(*search, resumable=True) == unbroken and len(unbroken) == 30
    assert attempts(*search, "sweeper.name=new", resumable=True) != unbroken
