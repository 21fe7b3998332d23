"""Several objectives, and constraints."""

import io

import pytest
from rich.console import Console

import sweeper
from sweeper.app import clean
from sweeper.cli.summary import show_best
from sweeper.errors import SweeperError
from sweeper.report.ranking.leaderboard import ranked
from tests.search.rig import configure, plan, play, results

LOSS, SIZE = {"name": "loss", "goal": "minimize"}, {"name": "size", "goal": "minimize"}
FINITE = {"x": [1, 2, 3, 4, 5], "waste": [0, 1]}


def search(grid=FINITE, section=None, **settings):
    values = {"x": 0, "waste": 0, "seed": 0}
    configure(values, grid=grid, search={"runs": 10} | settings, **section or {})


def metrics(config):
    return {"loss": 10 - config["x"] + 3 * config["waste"], "size": config["x"] + 3 * config["waste"]}


def summary():
    console = Console(file=io.StringIO(), width=120)
    show_best(console, results())
    return console.file.getvalue()


def test_the_summary_and_pareto_show_the_front():
    search(objectives=[LOSS, SIZE])
    play(metrics)
    front = sweeper.load("s").pareto()
    assert sorted(zip(front.x, front.waste, strict=True)) == [(x, 0) for x in range(1, 6)]
    assert summary().count("waste=0") == 5 and "waste=1" not in summary()


def test_top_and_clean_respect_the_front():
    search(objectives=[LOSS, SIZE])
    play(metrics)
    clean.carry_out(clean.plan(results().folder, keep=1))
    kept = [run for run in results().runs if (results().folder.run_dir(run.id) / "model.pt").exists()]
    assert sorted(tuple(run.run.params.values()) for run in kept) == [(x, 0) for x in range(1, 6)]
    assert sorted((config["x"], config["waste"]) for config in play(metrics, "seed=1", top=3)) == [
        (1, 0),
        (3, 0),
        (5, 0),
    ]
    assert sorted(sweeper.load("s").pareto().x) == [1, 2, 3, 4, 5]


def test_the_search_moves_towards_the_whole_front():
    gain = {"name": "gain", "goal": "maximize"}
    search({"x": "interval(0,10)", "waste": "interval(0,10)"}, objectives=[gain, SIZE], runs=50)
    late = play(lambda config: metrics(config) | {"gain": -metrics(config)["loss"]})[25:]
    good = [config["x"] for config in late if config["waste"] < 2]
    assert len(good) > 12 and max(good) - min(good) > 5  # by chance there would be 5


def test_every_config_of_the_front_gets_its_seeds():
    search({"x": [1, 2], "waste": [0, 1]}, objectives=[LOSS, SIZE], runs=20, repeats=3)
    play(metrics)
    assert [(config.count, config.is_on_front) for config in ranked(results()).configs][:2] == [(3, True)] * 2
    assert len(results().runs) == 8


def test_a_config_that_breaks_a_constraint_is_never_the_best():
    section = {"metric": {"name": "loss", "target": 6}}
    search(section=section, constraints=[{"name": "size", "max": 3}])
    assert len(play(metrics)) == 10  # only configs that are too large reach the target
    loaded = sweeper.load("s")
    assert ranked(results()).best.params == {"x": 3, "waste": 0} == loaded.best()[0].params
    assert list(loaded.pareto().x) == [3] and "break the limit on size" in summary()
    assert [config["x"] for config in play(metrics, "seed=1", top=9)] == [3, 2, 1]


def test_the_search_keeps_to_the_constraints():
    limit = [{"name": "size", "max": 3}]
    search({"x": "interval(0,10)"}, {"metric": {"name": "loss"}}, constraints=limit, runs=40)
    assert sum(2 < config["x"] < 4 for config in play(metrics)[20:]) > 10  # without them it would go to 10


def test_no_config_is_called_best_if_none_keeps_the_constraints():
    search(section={"metric": {"name": "loss"}}, constraints=[{"name": "size", "min": 100}])
    play(metrics)
    assert sweeper.load("s").pareto().empty and "No config keeps the constraints" in summary()


@pytest.mark.parametrize(("name", "value"), [("time", 60), ("usd", 0.1)])
def test_a_runs_own_time_or_dollars_can_be_an_objective(name, value):
    search(section={"usd_per_hour": 6}, objectives=[{"name": name, "goal": "minimize"}, LOSS])
    play(lambda config: metrics(config)["loss"], seconds=lambda config: 60 * metrics(config)["size"])
    front = sweeper.load("s").pareto()
    assert list(front.x) == [5, 4, 3, 2, 1]
    assert list(front[name]) == pytest.approx([value * x for x in front.x])


def test_a_search_stops_when_an_objective_never_comes():
    search({"x": "interval(0,1)"}, objectives=[LOSS, {"name": "sise", "goal": "minimize"}], runs=20)
    with pytest.raises(SweeperError, match=r"sise.*It has loss, size"):
        play(metrics)


@pytest.mark.parametrize(
    ("section", "settings", "said"),
    [
        ({}, {"objectives": [LOSS, LOSS]}, "names a metric twice"),
        ({}, {"objectives": [{"name": "loss"}]}, "goal"),
        ({"metric": {"name": "acc"}}, {"objectives": [LOSS, SIZE]}, "does not have sweeper.metric"),
        ({"early_stop": {"eta": 3}}, {"objectives": [LOSS, SIZE]}, "Remove sweeper.early_stop"),
        ({}, {"objectives": [LOSS], "constraints": [{"name": "size"}]}, "Give it a min or a max"),
        ({}, {"objectives": [LOSS], "constraints": [{"name": "size", "min": 2, "max": 1}]}, "Make min"),
        ({}, {"method": "random", "constraints": [{"name": "size", "max": 1}]}, "needs a metric"),
    ],
)
def test_mistakes(section, settings, said):
    search(section=section, **settings)
    with pytest.raises(SweeperError, match=f"s.yaml.*{said}"):
        plan()


def test_clean_keeps_the_best_within_the_constraints_after_a_later_plain_run():
    search(section={"metric": LOSS}, constraints=[{"name": "size", "max": 2}])
    play(metrics)
    best = ranked(results()).best.runs[0].id
    play(metrics, "~sweeper.search", "x=1", "waste=1")
    clean.carry_out(clean.plan(results().folder, keep=1))
    assert (results().folder.run_dir(best) / "model.pt").exists()


@pytest.mark.parametrize("name", ["time", "usd"])
def test_a_plan_sees_a_target_that_was_reached_within_a_runs_own_cost(name):
    search(section={"usd_per_hour": 6, "metric": LOSS}, constraints=[{"name": name, "max": 99}])
    play(metrics, "sweeper.metric.target=99", most=1)
    assert plan("sweeper.metric.target=99").launch.remaining().is_over
