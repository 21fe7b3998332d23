"""A list of grids is a search over its branches."""

import pytest

import sweeper
from sweeper.errors import SweeperError
from sweeper.report.ranking.leaderboard import ranked
from sweeper.worker.searching import describe
from tests.search.rig import configure, plan, play, results

SGD = {"opt": ["sgd"], "lr": "interval(0,1)", "momentum": "interval(0,0.99)"}
ADAM = {"opt": ["adam"], "lr": "interval(0,0.1)", "beta": "interval(0.8,0.999)"}
VALUES = {"opt": "adam", "lr": 0.05, "momentum": 0.5, "beta": 0.9, "seed": 0}


def branches(*grids, **search):
    configure(VALUES, grid=list(grids), metric={"name": "loss"}, search={"runs": 12} | search)


def loss(config):
    return abs(config["momentum"] - 0.7) if config["opt"] == "sgd" else 1 + config["beta"]


def test_a_key_is_drawn_and_shown_only_for_the_branch_that_has_it():
    branches(SGD, ADAM)
    words = describe(plan().sweep)["space"]
    assert (words["lr"], words["beta"]) == ("0 to 1 (grid 1); 0 to 0.1 (grid 2)", "0.8 to 0.999 (grid 2)")
    made = play(loss)
    assert {config["opt"] for config in made} == {"sgd", "adam"}
    assert all(config["beta"] == 0.9 for config in made if config["opt"] == "sgd")
    assert all(
        config["momentum"] == 0.5 and config["lr"] <= 0.1 for config in made if config["opt"] == "adam"
    )
    for config in ranked(results()).configs:
        assert ("momentum" in config.label) == ("sgd" in config.label) != ("beta" in config.label)
    table = sweeper.load("s").summary()
    assert list(table.beta.isna()) == list(table.opt == "sgd")


def test_the_search_turns_to_the_better_branch_and_closes_in_there():
    branches(SGD, ADAM, runs=40)
    late = play(loss, most=17) + play(loss)
    assert sum(loss(config) < 0.15 for config in late[20:]) > 6  # by chance it would be 3


def test_an_added_optimizer_keeps_the_earlier_runs_and_gets_tried():
    configure(VALUES, grid=SGD, metric={"name": "loss"}, search={"runs": 20})
    play(loss)
    branches(SGD, ADAM)
    assert describe(plan().sweep)["learns_from"] == 20 and "20 done" in plan().tally()
    assert sum(config["opt"] == "adam" for config in play(loss)) >= 3


def test_a_start_finds_its_branch():
    branches(SGD, ADAM, start=[{}, {"opt": "sgd", "momentum": 0.25}])
    first, second = play(loss, most=2)
    assert (first, second) == (VALUES, VALUES | {"opt": "sgd", "momentum": 0.25})
    branches(SGD, ADAM, start=[{"opt": "sgd", "beta": 0.9}])
    with pytest.raises(SweeperError, match="which no grid of the search allows"):
        plan()


def test_branches_of_few_points_run_out_and_one_may_have_nothing_to_draw():
    branches({"opt": ["sgd"], "momentum": [0, 0.9]}, {"opt": ["adam"]})
    assert describe(plan().sweep)["runs"] == len(play(loss)) == 3 and results().state == "finished"


def test_branches_with_seeds_cost_and_top():
    branches(SGD, ADAM, runs=24, repeats=3, cost="time")
    play(loss)
    best = ranked(results()).best
    assert (best.count, best.params["opt"]) == (3, "sgd")
    (more,) = play(loss, "seed=7", top=1)
    assert more == best.runs[0].run.config | {"seed": 7}
    assert (ranked(results()).best.count, ranked(results()).best.label) == (4, best.label)


def test_an_override_narrows_the_search_to_a_branch():
    branches(SGD, ADAM)
    assert {config["opt"] for config in play(loss, "opt=adam")} == {"adam"}


def test_an_earlier_run_is_ranked_if_any_branch_holds_it():
    configure(VALUES, grid={"lr": [0.2, 0.8]}, metric={"name": "loss"})
    play(loss)
    branches({"lr": "interval(0,0.3)"}, {"lr": "interval(0.7,1)"})
    assert "2 done" in plan().tally()
