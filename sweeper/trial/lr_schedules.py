"""Notices a scheduler that was built for another length than the run has now."""

import math
import re
from typing import Any

from sweeper.trial import objects
from sweeper.trial.state import TrainingState, saved_state

_LENGTH = re.compile(r"T_max|T_0|t_initial|milestones|step_size|(total|max|training|decay)_(iter|step|epoch)")


def built_for_old_length(state: TrainingState, snapshot: dict[str, Any], old: int, new: int) -> str | None:
    """Return the name of such a scheduler, if there is one. Call it before the snapshot is restored."""
    for name, thing in state.stateful().items():
        if name in snapshot["stateful"]:
            saved = saved_state(snapshot["objects"][name])
            if _follows_length("", objects.get_state(thing), saved, new / old) or _lambda_differs(
                thing, saved
            ):
                return name
    return None


def _follows_length(key: str, fresh: Any, saved: Any, growth: float) -> bool:
    """Say whether a setting differs that is named like a length, or that has grown just as the run has."""
    if key.endswith("milestones") and isinstance(fresh, dict | list | tuple):
        return bool(fresh != saved)
    if isinstance(fresh, dict) and isinstance(saved, dict):
        shared = fresh.keys() & saved.keys()
        return any(_follows_length(str(one), fresh[one], saved[one], growth) for one in shared)
    if isinstance(fresh, list) and isinstance(saved, list):
        return any(_follows_length(key, *pair, growth) for pair in zip(fresh, saved, strict=False))
    if type(fresh) not in (int, float) or type(saved) not in (int, float) or fresh == saved:
        return False
    return bool(_LENGTH.search(key)) or (type(fresh) is int and math.isclose(fresh, saved * growth))


def _lambda_differs(scheduler: Any, saved: Any) -> bool:
    """Say whether a `LambdaLR`, whose function is not in its state, now gives another rate for the saved step."""
    if type(scheduler).__name__ != "LambdaLR" or "_last_lr" not in saved:
        return False
    rates = zip(scheduler.lr_lambdas, saved["base_lrs"], saved["_last_lr"], strict=False)
    return any(
        not math.isclose(base * factor(saved["last_epoch"]), last, rel_tol=1e-6)
        for factor, base, last in rates
    )
