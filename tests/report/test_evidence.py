"""Whether the best config is really better, and which axis matters."""

import math
import random
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from sweeper.model import Reason, Run, State
from sweeper.report.ranking.evidence import Standing, interval, weigh
from sweeper.report.ranking.importance import importance
from sweeper.report.ranking.leaderboard import Ranking, ranked, summarize
from sweeper.store.results import RunResult
from tests.report.sweeps import NAN, grid, search, sweep


def config(values, **params):
    runs = [RunResult(Run("", params, {}), State.DONE, [], 0, {"loss": float(one)}) for one in values]
    return summarize(params, tuple(runs), "loss")


def ranking(configs):
    return Ranking("loss", "minimize", False, ("seed",), tuple(sorted(configs, key=lambda one: one.mean)))


@pytest.mark.parametrize(
    ("values", "shown"), [([0.9004, 1, 1.0996], "1.00 ± 0.10"), ([400.4, 500, 599.6], "500 ± 100")]
)
def test_a_spread_that_rounds_up_to_a_power_of_ten_gains_no_digit(values, shown):
    assert config(values).summary == shown


def test_intervals_and_tests_agree_with_scipy():
    chance, seen = np.random.default_rng(0), set()
    for _ in range(40):
        samples = [chance.normal(3 * a, chance.uniform(0.2, 2), chance.integers(2, 7)) for a in range(4)]
        found = ranking(config(values, a=a) for a, values in enumerate(samples))
        best, *others = (samples[one.params["a"]] for one in found.configs)
        assert interval(found.best) == pytest.approx(stats.ttest_1samp(best, 0).confidence_interval())
        worse = [stats.ttest_ind(best, other, equal_var=False).pvalue < 0.05 / 3 for other in others]
        assert [one is Standing.WORSE for one in weigh(found).standings[1:]] == worse
        seen.update(worse)
    assert seen == {True, False}


@pytest.mark.parametrize(("configs", "seeds"), [(2, 3), (10, 3), (10, 5)])
def test_among_equal_configs_a_given_one_is_seldom_called_worse(configs, seeds):
    chance, wronged, sweeps = np.random.default_rng(1), 0, 300
    for _ in range(sweeps):
        found = ranking(config(chance.normal(0, 1 + a % 3, seeds), a=a) for a in range(configs))
        standings = dict(zip((one.label for one in found.configs), weigh(found).standings, strict=True))
        wronged += standings["a=0"] is Standing.WORSE
    assert wronged / sweeps <= 0.05


@pytest.mark.parametrize(
    ("values", "verdict"),
    [
        ([[1, 1.1, 0.9], [5, 5.1, 4.9]], "The best is better than every other config, at 95% confidence."),
        (
            [[1, 1.1, 0.9], [1.1, 1.2, 0.9], [5, 5.1, 4.9], [9]],
            "At 95% confidence, 1 config cannot be told from the best: a=1. The best is better than 1 config. "
            "Too few runs to say for 1 config, with one each.",
        ),
        ([[1], [5, 6]], "Too few runs to say whether the best is really better: it has one."),
        ([[1, 1], [5, 5]], "Chance cannot be judged for 1 config: all seeds gave the same value"),
    ],
)
def test_the_verdict_says_only_what_the_runs_show(values, verdict):
    assert weigh(ranking(config(one, a=a) for a, one in enumerate(values))).verdict.startswith(verdict)


def test_a_config_with_a_nan_has_no_interval_and_is_not_compared(tmp_path):
    found = ranked(
        sweep(tmp_path, grid(a=[1, 2], seed=range(3)), lambda a, seed: [NAN, a, 3][seed * a % 3 or a - 1])
    )
    assert weigh(found).standings == [Standing.BEST, Standing.UNRANKED]
    assert (interval(found.configs[1]), weigh(found).verdict) == (None, "")


def test_a_full_grids_shares_are_those_of_a_two_way_analysis_of_variance():
    y = np.random.default_rng(2).normal(10, 1, (3, 4, 5)) + np.arange(3)[:, None, None] * 2
    found = importance(ranking(config(y[a, b], a=a, b=b, twice_a=2 * a) for a in range(3) for b in range(4)))
    total, within = y.var() * y.size, y.var(axis=2).sum() * 5
    squares = [y.mean(axis=(1, 2)).var() * y.size, y.mean(axis=(0, 2)).var() * y.size]
    assert [(one.name, one.may_be_noise) for one in found.effects] == [("a + twice_a", False), ("b", True)]
    assert [one.share for one in found.effects] == pytest.approx([one / total for one in squares])
    p = [stats.f.sf(own / free / (within / 48), free, 48) for own, free in zip(squares, (2, 3), strict=True)]
    assert [one.p for one in found.effects] == pytest.approx(p)
    assert dict(found.rest) == pytest.approx(
        {"interactions": 1 - (sum(squares) + within) / total, "noise between values of seed": within / total}
    )


def test_a_searchs_axes_are_weighed_by_optuna(tmp_path):
    found = importance(ranked(search(tmp_path)), is_search=True)
    assert found.effects[0].name == "lr" and found.effects[0].share > 0.5
    assert "fANOVA of how 40 configs rank" in found.caption


def test_an_inverted_u_in_a_small_search_is_not_called_noise():
    chance = random.Random(3)
    for _ in range(5):
        points = [(10 ** chance.uniform(-5, -1), chance.random(), chance.random()) for _ in range(16)]
        configs = (config([(math.log10(lr) + 3) ** 2 + a / 9], lr=lr, a=a, b=b) for lr, a, b in points)
        found = importance(ranking(configs), is_search=True)
        assert (
            found.effects[0].name == "lr" and found.effects[0].share > 0.5 and "noise" not in found.sentence
        )


def test_an_axis_that_does_nothing_is_seldom_said_to_matter():
    chance, clear = random.Random(3), 0
    for _ in range(200):
        points = [(a, b) for a in range(6) for b in range(4)]
        found = importance(ranking(config([5 + a + chance.gauss(0, 0.3)], a=a, b=b) for a, b in points))
        clear += not next(one for one in found.effects if one.name == "b").may_be_noise
    assert 3 <= clear <= 18  # 10 are expected


def test_with_too_few_runs_no_axis_is_weighed(tmp_path):
    few = importance(ranking(config([a + b], a=a, b=b) for a in (1, 2) for b in (1, 5)))
    assert (few.effects, few.sentence) == ([], "Too few runs to say which axis matters: 4 configs ranked.")
    failed = sweep(
        tmp_path, grid(a=[1, 2, 3], b=[1, 2, 3]), lambda a, b: 1.0 * a if a == 1 else Reason.CRASHED
    )
    assert importance(ranked(failed)).effects == []
    assert importance(ranking(config([a], a=a) for a in range(9))) is None


def test_one_diverged_config_does_not_decide_the_shares():
    loss = {(a, b): math.exp(3 * a) * (1e4 if (a, b) == (4, 4) else 1) for a in range(5) for b in range(5)}
    found = importance(ranking(config([value], a=a, b=b) for (a, b), value in loss.items()))
    assert found.effects[0].share > 0.8 and "logarithm" in found.caption


def test_a_key_that_one_branch_lacks_gets_no_credit_for_the_branch():
    chance = random.Random(1)
    sgd = [config([2 + chance.random()], opt="sgd") for _ in range(20)]
    sgd = [replace(one, params={"opt": "sgd", "beta": None}) for one in sgd]
    adam = [config([chance.random()], opt="adam", beta=chance.random()) for _ in range(20)]
    first = importance(ranking(sgd + adam), is_search=True).effects[0]
    assert first.name == "opt" and first.share > 0.8
