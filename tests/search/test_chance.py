"""Random draws decide run ids, so they must stay those of Optuna's sampler."""

import optuna
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

from sweeper.search.chance import Chance

SPACE = {
    "one choice": CategoricalDistribution(range(1)),
    "choice": CategoricalDistribution(range(5)),
    "one int": IntDistribution(3, 3),
    "int": IntDistribution(-4, 7),
    "large int": IntDistribution(0, 2**62),
    "log int": IntDistribution(1, 300, log=True),
    "one float": FloatDistribution(0.5, 0.5),
    "float": FloatDistribution(-1, 1e-3),
    "log float": FloatDistribution(1e-6, 10, log=True),
}


def test_a_seed_gives_the_point_that_optuna_draws():
    chance = Chance(SPACE)
    for seed in [*range(100), 2**32 - 1]:
        theirs = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed)).ask(SPACE).params
        assert repr(chance.draw(seed)) == repr(theirs)
