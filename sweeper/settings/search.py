"""Defines the `sweeper.search` and `sweeper.early_stop` sections, and the distributions that a search draws from."""

from dataclasses import dataclass
from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from sweeper.settings.base import Section


class Search(Section):
    method: Literal["random", "tpe"] = "tpe"
    runs: PositiveInt | None = None
    seed: NonNegativeInt = 0
    startup_runs: NonNegativeInt = 10
    repeats: PositiveInt = 1
    cost: Literal["tflop", "time"] | None = None


class EarlyStop(Section):
    method: Literal["asha"] = "asha"
    min_steps: PositiveInt | None = None  # None: a third of a run
    eta: float = Field(default=3.0, gt=1)
    rungs: list[PositiveInt] | None = Field(default=None, min_length=1)
    unit: Literal["steps", "values"] = "steps"
    compare: Literal["latest", "best"] = "latest"


@dataclass(frozen=True)
class Distribution:
    """Says how a search draws one axis. A folder stores it as `law`.

    `a` and `b` are its bounds, a normal's mean and deviation, or a beta's shapes. `choice` and `ordered` draw a
    position in the axis's `b` values, and `ordered` tells TPE that neighbours are alike. The `int` kinds include
    both bounds.
    """

    kind: Literal[
        "choice", "ordered", "uniform", "log_uniform", "int", "log_int", "normal", "log_normal", "beta"
    ]
    a: float = 0
    b: float = 1
    q: float | None = None  # round to a multiple of this
    weights: list[float] | None = None  # for a choice
