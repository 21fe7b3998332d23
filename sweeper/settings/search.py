"""Defines the `sweeper.search` and `sweeper.early_stop` sections, and the distributions that a search draws from."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator, model_validator

from sweeper.settings.base import Duration, Section

# A draw holds a number for each distribution, and may hold these. With a list of grids, the distributions of the
# second are named as in `1:lr`.
BRANCH = "<branch>"  # the position of its grid in the list
GIVEN = (
    "<given>"  # by key: the values of a starting point or an earlier run that no number stands for exactly
)


class Objective(Section):
    name: str = Field(min_length=1)
    goal: Literal["minimize", "maximize"]


class Constraint(Section):
    name: str = Field(min_length=1)
    min: float | None = None
    max: float | None = None

    @model_validator(mode="after")
    def _can_be_kept(self) -> Self:
        if self.min is None and self.max is None:
            raise ValueError(f"{self.name} has no limit. Give it a min or a max")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError(f"no value of {self.name} is within these limits. Make min the lower one")
        return self


class Search(Section):
    method: Literal["random", "tpe"] = "tpe"
    runs: PositiveInt | None = None
    seed: NonNegativeInt = 0
    startup_runs: NonNegativeInt = 10
    repeats: PositiveInt = 1
    cost: Literal["tflop", "time"] | None = None
    start: Literal["config"] | list[dict[str, Any]] | None = None
    learn_from: list[Annotated[str, Field(min_length=1)]] = Field(default=[])
    time: Annotated[Duration, Field(gt=0)] | None = None
    usd: PositiveFloat | None = None
    objectives: list[Objective] = Field(default=[])
    constraints: list[Constraint] = Field(default=[])

    @field_validator("start", mode="before")
    @classmethod
    def _names_points(cls, start: object) -> object:
        is_points = isinstance(start, list) and all(isinstance(point, dict) for point in start)
        if not is_points and start not in ("config", None):
            raise ValueError("write config, or a list of points such as [{lr: 0.01, width: 64}]")
        return start

    @field_validator("objectives")
    @classmethod
    def _differ(cls, objectives: list[Objective]) -> list[Objective]:
        if len({one.name for one in objectives}) < len(objectives):
            raise ValueError("it names a metric twice. Keep one")
        return objectives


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
