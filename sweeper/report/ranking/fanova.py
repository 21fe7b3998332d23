"""Asks Optuna how much of the variance of some results each axis accounts for."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution

from sweeper.report.values import distinct, is_number, key

_MOST_RESULTS = 400  # the time grows faster than their number


def shares(factors: Mapping[str, Sequence[Any]], outcomes: Sequence[Any]) -> dict[str, float]:
    """Return each factor's share, largest first. Numbers and outcomes count by their order, so no scale matters."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    space: dict[str, BaseDistribution] = {}
    columns = {}
    for name, values in factors.items():
        numbers = sorted({value for value in values if is_number(value)})
        others = distinct(value for value in values if not is_number(value))
        places = {key(value): place for place, value in enumerate([*others, *numbers])}
        columns[name] = [places[key(value)] for value in values]
        is_ordered = len(numbers) > len(others)
        space[name] = (
            FloatDistribution(0, len(places) - 1)
            if is_ordered
            else CategoricalDistribution(range(len(places)))
        )
    order, study = sorted(outcomes), optuna.create_study()
    study.add_trials(
        optuna.trial.create_trial(
            params={name: column[at] for name, column in columns.items()},
            distributions=space,
            value=bisect_left(order, outcomes[at]),
        )
        for at in range(0, len(outcomes), -(-len(outcomes) // _MOST_RESULTS))
    )
    evaluator = optuna.importance.FanovaImportanceEvaluator(n_trees=16, max_depth=8, seed=0)
    return optuna.importance.get_param_importances(study, evaluator=evaluator)
