import math

from sweeper.search.proposer import Pick, Proposer
from sweeper.search.race import Race
from sweeper.search.timing import Timing
from sweeper.settings.search import Distribution, Search


def race(goal="minimize", **configs):
    made = Race(3, goal)
    for number in range(9):  # these leave room for further seeds
        made.started(str(number), 0)
        made.tell(str(number), 0, None)
    for config, values in configs.items():
        for repeat, value in enumerate(values):
            made.started(config, repeat)
            made.tell(config, repeat, value)
    return made


def test_the_leader_gets_its_seeds_and_then_only_a_config_within_the_noise():
    assert race(a=[5], b=[3], c=[9]).due(99) == ("b", 1)
    assert race("maximize", a=[5], b=[3], c=[9]).due(99) == ("c", 1)
    assert race(a=[4.5], b=[4, 2, 3], c=[9]).due(99) == ("a", 1)
    assert race(a=[6], b=[4, 2, 3], c=[9]).due(99) is None


def test_a_seed_that_is_hard_for_all_puts_no_config_out():
    assert race(a=[10.1], b=[10, 1, 1], c=[30]).due(99) == ("a", 1)


def test_a_failure_or_a_nan_puts_a_config_out():
    made = race(a=[1, math.nan], b=[1, None], c=[9])
    assert made.due(99) == ("c", 1) and math.isnan(made.mean("a"))


def test_the_last_runs_go_to_known_configs_and_wait_for_results():
    made = race(a=[6], b=[4, 2, 3], c=[9])
    assert (made.due(3), made.due(2), made.should_wait(3)) == (None, ("a", 1), False)
    made.started("d", 0)
    assert made.should_wait(4) and not made.should_wait(5)


def test_tpe_goes_by_the_mean_and_not_by_the_first_seed():
    def later_draws(second_seed):
        laws, search = {"x": Distribution("uniform", 0, 1)}, Search(repeats=2, startup_runs=0)
        proposer = Proposer(laws, search, "minimize", lambda values, repeat: values, lambda made: 1)
        for x in (0.05 + step / 10 for step in range(10)):
            for repeat, value in enumerate([x, second_seed(x)]):
                proposer.started(pick := Pick({"x": x}, repeat))
                proposer.tell(pick, value)
        return proposer.next()[0]["x"]

    assert later_draws(lambda x: x) < 0.3 and later_draws(lambda x: -3 * x) > 0.7


def test_time_is_predicted_from_each_kind_of_axis():
    timing = Timing({"size": Distribution("log_uniform", 1, 1000), "net": Distribution("choice", b=2)})
    assert timing.relative({"size": 5, "net": 0}) == 1
    for size in (1, 10, 100, 1000):
        for net in (0, 1):
            timing.tell({"size": size, "net": net}, size * (1 + 4 * net))
    small, large, other = (timing.relative({"size": s, "net": n}) for s, n in ((3, 0), (30, 0), (3, 1)))
    assert 7 < large / small < 11 and 4 < other / small < 6


def test_further_seeds_take_a_quarter_of_the_runs_until_the_last():
    made = race(a=[1, 1, 1], b=[1, 1, 1], c=[0])
    assert (made.due(99), made.due(2), made.due(99, has_new=False)) == (None, ("c", 1), ("c", 1))
