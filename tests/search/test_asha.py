import math

import pytest

from sweeper.search.asha import Asha
from sweeper.settings.search import EarlyStop


class Rule(Asha):
    def keep(self, run_id, curve, config=None):
        return not (self.enter(run_id, curve, config) and self.is_beaten(run_id))


def asha(goal="minimize", **rule):
    return Rule(EarlyStop(**rule), goal)


@pytest.mark.parametrize(("runs", "stopped"), [(1, 0), (2, 1), (3, 1), (9, 5)])
def test_how_many_a_rung_stops(runs, stopped):
    def kept(last):
        rule = asha()
        for run in {*range(runs)} - {last}:
            rule.keep(str(run), [(0, run)])
        return rule.keep(str(last), [(0, last)])

    assert [kept(run) for run in range(runs)] == [True] * (runs - stopped) + [False] * stopped


def test_nan_is_worst_and_a_tie_goes_on():
    rule = asha("maximize")
    assert [rule.keep(str(n), [(0, value)]) for n, value in enumerate([5, math.nan, 5, 4, 6])] == [
        *(True, False, True, False, True)
    ]


def test_a_run_is_judged_once_at_each_rung():
    rule = asha(min_steps=2)
    curve = [(step, 5.0) for step in range(6)]
    assert rule.keep("a", curve[:2]) and rule.keep("b", [(step, 1.0) for step in range(6)])
    assert rule.keep("a", curve[:5]) and not rule.due("a", 4) and rule.due("a", 5)
    assert not rule.keep("a", curve)


@pytest.mark.parametrize(("rule", "kept"), [({}, True), ({"unit": "values"}, False)])
def test_rungs_count_steps_or_logged_values(rule, kept):
    rule = asha(rungs=[2], **rule)
    rule.keep("a", [(100, 5.0), (200, 1.0)])
    assert rule.keep("b", [(100, 4.0), (200, 2.0)]) == kept


@pytest.mark.parametrize(("compare", "kept"), [("latest", False), ("best", True)])
def test_the_latest_value_or_the_best_so_far(compare, kept):
    rule = asha(rungs=[2], compare=compare)
    rule.keep("a", [(0, 3.0), (1, 2.0)])
    assert rule.keep("b", [(0, 1.0), (1, 9.0)]) == kept


def test_the_seeds_of_a_config_count_once_by_their_mean():
    rule = asha(rungs=[1])
    assert rule.keep("a0", [(0, 1.0)], "a") and not rule.keep("b0", [(0, 3.0)], "b")
    assert rule.keep("a1", [(0, 4.0)], "a")  # alone it would be the worst
    assert not rule.keep("a2", [(0, 9.0)], "a")
