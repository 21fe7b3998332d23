import math
import subprocess
import sys
from dataclasses import replace

import pytest

from sweeper.model import Reason
from sweeper.report.ranking.leaderboard import ranked
from sweeper.store import grids
from sweeper.store.jsonl import write_json
from sweeper.store.results import Results
from tests.folders import Writer
from tests.report.sweeps import NAN, grid, sweep


def test_configs_are_averaged_over_the_repeat_axis_alone(tmp_path):
    points = grid(a=[2, 1], b=[0, 10], seed=[0, 1, 2])
    ranking = ranked(sweep(tmp_path, points, lambda a, b, seed: a + b + seed, metric={"name": "loss"}))
    assert (ranking.metric, ranking.goal, ranking.guessed) == ("loss", "minimize", False)
    assert [(c.params, c.mean, c.count, c.caveat) for c in ranking.configs] == [
        ({"a": a, "b": b}, a + b + 1, 3, "") for b in (0, 10) for a in (1, 2)
    ]
    assert ranking.best.spread == pytest.approx(1)
    assert (ranking.best.label, ranking.best.summary) == ("a=1 b=0", "2.0 ± 1.0")


@pytest.mark.parametrize(("repeat", "count"), [("fold", 2), (None, 6), ("seed", 3)])
def test_the_repeat_axis_is_the_users_choice(tmp_path, repeat, count):
    results = sweep(tmp_path, grid(fold=[0, 1, 2], seed=[0, 1]), lambda **_: 1.0, repeat=repeat)
    assert len(ranked(results).configs) == count


@pytest.mark.parametrize("goal", ["minimize", "maximize"])
def test_nan_ranks_last_and_a_mean_says_what_it_leaves_out(tmp_path, goal):
    finals = {
        "nan": [NAN, NAN],
        "unfinished": [Reason.STOPPED, Reason.PRUNED],
        "half": [NAN, 1.5],
        "endless": [-math.inf, math.inf],
        "high": [2.0, Reason.CRASHED],
        "low": [1.0, None],
    }
    metric = {"name": "loss", "goal": goal}
    results = sweep(tmp_path, grid(a=finals, seed=[0, 1]), lambda a, seed: finals[a][seed], metric=metric)
    configs = {config.params["a"]: config for config in ranked(results).configs}
    assert list(configs) == ["low", "high", "half", "nan", "endless", "unfinished"]
    assert {name: (config.summary, config.caveat) for name, config in configs.items()} == {
        "low": ("1", "1 waiting"),
        "high": ("2", "1 failed"),
        "half": ("1.5", "1 NaN"),
        "nan": ("NaN", "2 NaN"),
        "endless": ("NaN", "2 infinite"),
        "unfinished": ("–", "1 waiting, 1 pruned"),
    }


def test_there_is_no_best_without_a_finite_final_value(tmp_path):
    assert ranked(sweep(tmp_path, grid(a=[0, 1]), lambda a: [NAN, Reason.PRUNED][a])).best is None


@pytest.mark.parametrize(
    ("names", "metric", "goal"),
    [
        (["epoch", "train_loss", "val/loss", "test_error"], "val/loss", "minimize"),
        (["lr", "loss", "valAcc"], "valAcc", "maximize"),
        (["parameters", "train_error", "test_error", "test_loss"], "test_error", "minimize"),
        (["epoch", "energy"], "energy", "minimize"),
        (["charts/SPS", "losses/value_loss", "charts/episodic_return"], "charts/episodic_return", "maximize"),
        (["train_loss_step", "train_loss_epoch", "loss_scale"], "train_loss_epoch", "minimize"),
        (["SPS", "global_step", "eval_interval", "eval_samples_per_second"], None, "minimize"),
        (["energy", "volume"], None, "minimize"),
        ([], None, "minimize"),
    ],
)
def test_without_a_stated_metric_the_guess_is_said_to_be_one(tmp_path, names, metric, goal):
    ranking = ranked(sweep(tmp_path, [{}], lambda: {"note": "text"} | dict.fromkeys(names, 1.0), steps=1))
    assert (ranking.metric, ranking.goal, ranking.guessed) == (metric, goal, True)


def test_values_that_python_calls_equal_are_different_configs(tmp_path):
    values = [1, True, "1", [1], {"k": 1}, None, 0, False]
    assert len(ranked(sweep(tmp_path, grid(a=values, seed=[0, 1]), lambda **_: 1.0)).configs) == len(values)


def test_runs_of_an_earlier_version_are_not_averaged_with_their_successors(tmp_path):
    points = grid(a=[1], seed=[0, 1])
    sweep(tmp_path, points, lambda **_: 1.0)
    later = Writer(tmp_path, [{"a": 9, "seed": 0}] * 2 + points)
    for run in later.runs[2:]:
        later.attempt(run, [{"loss": 3.0}])
    folder = later.finish()
    grids.save(folder, replace(later.sweep, runs=tuple(later.runs[2:])))
    write_json(grids.paths(folder)[1], grids.newest(folder))
    configs = ranked(Results(folder, all=True)).configs
    assert [(config.label, config.mean) for config in configs] == [("a=1 (older)", 1), ("a=1", 3)]


def test_ranking_imports_nothing_heavy():
    code = "import sys, sweeper.report.ranking.leaderboard; print({'numpy', 'pandas', 'matplotlib'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
