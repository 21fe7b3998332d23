"""A search starts from earlier runs and from given points."""

import itertools
import statistics

import pytest

from sweeper.errors import SweeperError
from sweeper.project import used
from sweeper.report.ranking.leaderboard import ranked
from sweeper.store import steering
from sweeper.store.jsonl import write_json
from sweeper.worker.searching import describe
from tests.search.rig import configure, plan, play, results

SEARCH = ("x=interval(-10,10)", "y=interval(-10,10)", "sweeper.search.runs=8")
NARROW = ("x=interval(0,5)", *SEARCH[1:])


@pytest.fixture(autouse=True)
def config():
    grid = {"x": [-8, 2, 4], "y": [-5, 5]}
    configure({"x": 3.5, "y": 4.5, "data": 1, "seed": 0}, grid=grid, metric={"name": "loss"})


def loss(config):
    return (config["x"] - 3) ** 2 + (config["y"] - 4) ** 2 + 100 * config["data"]


def points(configs):
    return [(config["x"], config["y"]) for config in configs]


def distance(configs):
    return statistics.median(loss(config | {"data": 0}) for config in configs) ** 0.5


def learns_from(*overrides):
    return describe(plan(*overrides).sweep)["learns_from"]


def test_a_search_ranks_the_earlier_runs_in_its_space_and_learns_from_those_outside_too():
    play(loss)
    assert learns_from(*NARROW) == 6 and "4 done" in plan(*NARROW).tally()
    made = play(loss, *NARROW)
    assert len(made) == 8 and all(0 <= config["x"] <= 5 for config in made)
    assert (len(results().runs), results().state) == (12, "finished")
    assert play(loss, *NARROW) == [] and learns_from(*NARROW) == 6
    assert learns_from(*NARROW, "y=interval(0,9)") == 14


def test_a_random_search_ranks_the_earlier_runs_and_draws_what_it_would_without_them():
    random = (*NARROW, "sweeper.search.method=random")
    cold = play(loss, *random, "sweeper.name=cold")
    play(loss)
    assert play(loss, *random, most=3) + play(loss, *random) == cold and len(results().runs) == 12


def test_earlier_runs_bring_the_search_closer():
    cold = play(loss, *SEARCH, "sweeper.name=cold")
    play(loss)
    assert distance(play(loss, *SEARCH)) < 0.75 * distance(cold)


def test_an_included_point_counts_as_earlier_and_is_not_drawn_again():
    space = ("x=range(3)", "y=0", "sweeper.search.runs=9", "sweeper.include=[{x:1}]")
    assert sorted(points(play(loss, *space))) == [(0, 0), (1, 0), (2, 0)]
    assert results().state == "finished" and learns_from(*space) == 1


@pytest.mark.parametrize("extra", ["sweeper.search.start=config", "sweeper.search.repeats=2"])
def test_a_search_that_learns_goes_on_after_a_kill_as_if_unbroken(extra):
    for name in "ab":
        play(loss, f"sweeper.name={name}")
    unbroken, broken = play(loss, *SEARCH, extra, "sweeper.name=a"), (*SEARCH, extra, "sweeper.name=b")
    assert play(loss, *broken, most=3) + play(loss, *broken, most=2) + play(loss, *broken) == unbroken


def test_earlier_seeds_count_towards_a_configs_repeats():
    play(loss, "seed=0,1")
    made = play(loss, "x=2,4", "y=-5,5", "sweeper.search={runs:8,repeats:3}")
    assert made and {config["seed"] for config in made} == {2}
    assert ranked(results()).best.count == 3


@pytest.mark.parametrize("name", ["s", "big"])
def test_runs_with_another_setting_guide_a_search_and_are_not_ranked(name):
    play(loss)
    bigger = (*SEARCH, "data=2", f"sweeper.name={name}")
    assert learns_from(*bigger) == 0
    assert ("add s to sweeper.search.learn_from" in " ".join(plan(*bigger).notes)) == (name == "s")
    made = play(loss, *bigger, "sweeper.search.learn_from=[s]")
    assert learns_from(*bigger, "sweeper.search.learn_from=[s]") == 6
    assert points(made)[0] in [(2, 5), (4, 5)] and {config["data"] for config in made} == {2}
    assert len(results(name).runs) == 8 and ranked(results(name)).best.mean >= 200


def test_an_earlier_sweep_may_lack_an_axis_and_have_ranked_by_another_metric():
    configure({"x": 0}, name="old", grid={"x": [-8, 3, 9]}, metric={"name": "acc"})
    play(lambda config: {"acc": config["x"], "loss": abs(config["x"] - 3)})
    configure({"x": 0, "y": 0, "data": 0}, metric={"name": "loss"})
    assert play(loss, *SEARCH, "sweeper.search.learn_from=[old]")[0]["x"] == 3


def test_a_search_that_is_made_longer_does_not_rank_the_shorter_runs():
    extend = "sweeper.identity.extend=data"
    play(loss, extend)
    longer = plan(*SEARCH, extend, "data=2")
    assert "0 done" in longer.tally() and describe(longer.sweep)["learns_from"] == 6


def test_the_starting_points_run_first_and_exactly_even_outside_the_space():
    assert points(play(loss, *SEARCH, "sweeper.search.start=config"))[0] == (3.5, 4.5)
    given = "sweeper.search.start=[{x:0.123456789},{x:50,y:1}]"
    assert points(play(loss, *SEARCH, given, "sweeper.name=b"))[:2] == [(0.123456789, 4.5), (50, 1)]
    random = ("sweeper.search.method=random", "sweeper.name=c")
    assert points(play(loss, *SEARCH, given, *random))[:2] == [(0.123456789, 4.5), (50, 1)]


def test_a_start_draws_the_first_runs_near_it_and_a_bad_one_is_left_behind():
    def search(name, start):
        return play(loss, *SEARCH, f"sweeper.search={{runs:40,start:{start}}}", f"sweeper.name={name}")

    cold, good, bad = search("a", "null"), search("b", "config"), search("c", "[{x:-10,y:-10}]")
    assert distance(good[1:8]) < 0.75 * distance(cold[1:8])
    assert distance(bad[25:]) < 4  # by chance it would be 9


def test_a_search_that_knows_something_does_not_creep():
    made = points(play(loss, *SEARCH, "sweeper.search={runs:16,start:config}"))
    assert min(max(abs(a - x), abs(b - y)) for (a, b), (x, y) in itertools.combinations(made, 2)) > 1.9


def test_a_start_that_is_added_later_runs_next_and_nothing_is_lost():
    play(loss, *SEARCH, most=3)
    assert (3.5, 4.5) in points(play(loss, *SEARCH, "sweeper.search.start=config"))
    assert [run.state for run in results().runs] == ["done"] * 8


@pytest.mark.parametrize("setting", ["start=config", "time=1h"])
def test_a_finished_search_stays_finished_without_its_start_or_its_budget(setting):
    play(loss, *SEARCH, f"sweeper.search.{setting}")
    assert play(loss, *SEARCH) == [] and len(results().runs) == 8


@pytest.mark.parametrize(
    ("setting", "said"),
    [
        ("start:best", r"search.start.*write config, or a list of points"),
        ("start:[{z:1}]", r"search.start sets z, which the search does not draw"),
        ("start:[{x:high}]", r"search.start.*x.*high.*number"),
        ("learn_from:[nowhere]", r"search.learn_from.*nowhere"),
        ("learn_from:[s],method:random", r"a random search learns nothing"),
    ],
)
def test_mistakes(setting, said):
    with pytest.raises(SweeperError, match=said):
        plan(*SEARCH, f"sweeper.search={{{setting}}}")


def test_a_sweep_to_learn_from_must_have_the_metric():
    play(lambda config: {"acc": 1}, "sweeper.name=old")
    with pytest.raises(SweeperError, match="names old, which has no finished run with loss"):
        plan(*SEARCH, "sweeper.search.learn_from=[old]")


def test_a_seed_that_earlier_runs_skipped_is_drawn():
    play(loss, "x=2", "y=5", "seed=0,2")
    made = play(loss, "x=2,4", "y=5", "sweeper.search={runs:9,repeats:3}")
    assert [config["seed"] for config in made if config["x"] == 2] == [1]


@pytest.fixture
def old_code(monkeypatch):
    """Return a function that makes the runs so far those of older code."""
    old = set()
    monkeypatch.setattr(
        used, "outdated", lambda root, folder, attempts: dict.fromkeys(old & {*attempts}, ("job.py",))
    )

    def edit():
        old.update(run.id for run in results().runs)
        return old

    return edit


def test_the_seeds_of_older_code_take_only_their_own_points_from_the_space(old_code):
    play(loss, "x=1,2", "y=5", "seed=0,1,2")
    old_code()
    made = play(loss, "x=1,2,3,4,5,6", "y=5", "sweeper.search={runs:12,repeats:3}")
    assert {config["x"] for config in made} == {3, 4, 5, 6}


def test_no_result_of_older_code_is_ranked_as_a_start_or_for_lack_of_the_metric(old_code):
    play(lambda config: {"loss": 0} if config["x"] == 3.5 else {"acc": 1}, "x=1,3.5", "y=4.5")
    old = old_code()
    made = play(loss, "x=0,1,2", "y=4.5", "sweeper.search={runs:2,start:config}")
    assert len(made) == 2 and old.isdisjoint(run.id for run in results().runs)


def test_a_search_that_used_up_its_space_goes_on_once_older_results_are_set_aside(old_code):
    play(loss, "x=1", "y=5")
    old, search = old_code(), ("x=1,2,3", "y=5", "sweeper.search.runs=9")
    assert {config["x"] for config in play(loss, *search)} == {2, 3} and results().state == "finished"
    folder, sessions = results().folder, results().history.sessions
    write_json(*steering.draft(folder, "redo", old, sessions))
    old.clear()
    assert not plan(*search).launch.remaining().is_over
    assert 1 in {config["x"] for config in play(loss, *search)} and results().state == "finished"
