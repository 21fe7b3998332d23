"""Asks Optuna's TPE for a point, given the trials so far."""

import warnings
from collections.abc import Container, Mapping, Sequence
from typing import Any

import optuna
from optuna.distributions import BaseDistribution
from optuna.trial import FrozenTrial, TrialState

Space = dict[str, BaseDistribution]


class _Trials(optuna.storages.InMemoryStorage):
    """Shows a study these trials as they are. Entering them would copy each, and a result could not be taken back."""

    def __init__(self, trials: list[FrozenTrial]) -> None:
        super().__init__()
        self._shown = trials

    def get_all_trials(
        self, study_id: int, deepcopy: bool = True, states: Container[TrialState] | None = None
    ) -> list[FrozenTrial]:
        return [trial for trial in self._shown if states is None or trial.state in states]


def trial(
    number: int,
    draw: Mapping[str, Any],
    space: Space,
    state: TrialState,
    scores: list[float] | None = None,
    progress: dict[int, float] | None = None,
    excesses: Sequence[float] = (),
) -> FrozenTrial:
    """Return a trial for `propose`. Numbers count from 1, low scores are good, and an excess breaks a constraint."""
    own = {name: dist for name, dist in space.items() if name in draw}
    return FrozenTrial(
        number=number,
        trial_id=number,
        state=state,
        value=None,
        values=scores,
        datetime_start=None,
        datetime_complete=None,
        params={name: draw[name] for name in own},
        distributions=own,
        user_attrs={},
        system_attrs={"constraints": list(excesses)},
        intermediate_values=progress or {},
    )


def propose(trials: list[FrozenTrial], space: Space, seed: int, objectives: int = 1) -> dict[str, Any]:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    # Optuna 4 heeds the trials' constraints only if it has this function, which is never called.
    heeding: dict[str, Any] = {} if hasattr(FrozenTrial, "constraints") else {"constraints_func": list}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # older versions call these options experimental
        sampler = optuna.samplers.TPESampler(
            seed=seed, n_startup_trials=1, constant_liar=True, multivariate=True, **heeding
        )
        study = optuna.create_study(
            storage=_Trials(trials), directions=["minimize"] * objectives, sampler=sampler
        )
        return study.ask(space).params
