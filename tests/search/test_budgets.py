"""`search.time` and `search.usd` end a search."""

import pytest

from sweeper.errors import SweeperError
from sweeper.report.ranking.leaderboard import ranked
from tests.search.rig import configure, plan, play, results


@pytest.fixture(autouse=True)
def config():
    configure({"x": 0, "seed": 0}, grid={"x": "interval(0,1)"}, metric={"name": "loss"}, search={"seed": 0})


def loss(config):
    return config["x"] + config["seed"] / 100


@pytest.mark.parametrize("method", ["tpe", "random"])
@pytest.mark.parametrize("budget", ["time=630s", "usd=1.05"])
def test_a_budget_counts_over_sessions_and_no_run_starts_that_would_pass_it(budget, method):
    settings = (f"sweeper.search.{budget}", "sweeper.usd_per_hour=6", f"sweeper.search.method={method}")
    assert [len(play(loss, *settings, most=most)) for most in (4, 99, 99)] == [4, 6, 0]
    assert results().state == "finished" and "To go on, raise it" in plan(*settings).notes[-1]
    assert len(play(loss, *settings, "sweeper.search={time:750s,usd:1.25}")) == 2


def test_whichever_limit_comes_first_ends_the_search():
    assert len(play(loss, "sweeper.search={time:1h,runs:3}")) == 3
    assert len(play(loss, "sweeper.search={time:330s,runs:30}")) == 2


def test_earlier_runs_do_not_count_against_the_budget():
    play(loss, "~sweeper.search", "x=0.1,0.2,0.3")
    assert len(play(loss, "sweeper.search.time=150s")) == 2


@pytest.mark.parametrize("minutes", range(8, 20, 3))
def test_the_last_runs_confirm_the_leaders(minutes):
    made = play(loss, f"sweeper.search={{time:{minutes * 60 + 30}s,repeats:3}}")
    assert len(made) == minutes and all(config["seed"] for config in made[-2:])
    best = ranked(results()).best
    assert (best.count, best.params["x"]) == (3, min(config["x"] for config in made))


def test_dollars_cannot_end_a_search_on_a_machine_that_costs_nothing():
    with pytest.raises(SweeperError, match=r"only sweeper.search.usd ends this search.*usd_per_hour"):
        plan("sweeper.search.usd=5")
    assert "here its runs cost nothing" in plan("sweeper.search={usd:5,runs:3}").notes[-1]


@pytest.mark.parametrize("setting", ["time=0", "time=soon", "usd=-1", "usd=.inf"])
def test_mistakes(setting):
    with pytest.raises(SweeperError, match=f"sweeper.search.{setting.partition('=')[0]}"):
        plan(f"sweeper.search.{setting}")


@pytest.mark.parametrize("method", ["tpe", "random"])
def test_starting_points_keep_to_the_budget(method):
    starts = ",".join(f"{{x:0.{digit}}}" for digit in range(1, 10))
    made = play(loss, f"sweeper.search={{method:{method},time:210s,start:[{starts}]}}")
    assert [config["x"] for config in made] == [0.1, 0.2, 0.3]
