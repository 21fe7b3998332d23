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
    """A metric of the run. `time` and `usd` are its own seconds and dollars, unless it logs those names. Runs
    that share a device slow each other, so for exact times set `resources.per_gpu` to 1.
    """

    goal: Literal["minimize", "maximize"]
    """Whether lower or higher is better."""


class Constraint(Section):
    name: str = Field(min_length=1)
    """A metric of the run, or `time` or `usd` as in an objective."""

    min: float | None = None
    """The lowest value allowed. A constraint needs a `min`, a `max` or both."""

    max: float | None = None
    """The highest value allowed."""

    @model_validator(mode="after")
    def _can_be_kept(self) -> Self:
        if self.min is None and self.max is None:
            raise ValueError(f"{self.name} has no limit. Give it a min or a max")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError(f"no value of {self.name} is within these limits. Make min the lower one")
        return self


class Search(Section):
    method: Literal["random", "tpe"] = "tpe"
    """`tpe` is Optuna's TPE, which learns from results and so needs `metric`. With hints or starting points,
    a small Gaussian process chooses the first 60. `random` learns nothing.
    """

    runs: PositiveInt | None = None
    """How many runs to make, up to 100,000; `--count` does the same. Every seed, starting point and failed
    run counts, and an earlier search's runs do not. A space with fewer points ends when all have run. Raise
    it to go on.
    """

    seed: NonNegativeInt = 0
    """A random search with the same seed makes the same runs. Another seed starts a new search in the same
    folder.
    """

    startup_runs: NonNegativeInt = 10
    """How many runs are drawn at random first, in a search that knows nothing yet."""

    repeats: PositiveInt = 1
    """A config counts by its mean over up to this many seeds, which are the first values of the `repeat`
    axis, or else count up from the config's `seed`. Every config gets the first. The others go only to a
    config that leads, or trails by less than one standard error, and that has no failed run or NaN. Further
    seeds get a quarter of the runs, and the search's last runs go to its leaders. `metric.target` counts only
    once a config has all its seeds.
    """

    cost: Literal["tflop", "time"] | None = None
    """Makes the search prefer cheap points: of eight candidates it picks one, with a chance in proportion to
    1 / cost. `tflop` reads the setting of that name. `time` is fitted to the finished runs, and so has no
    effect on the start-up runs. Cost is no part of the ranking.
    """

    start: Literal["config"] | list[dict[str, Any]] | None = None
    """Points to run first: `config` for the config's own values, or a list such as `[{lr: 0.01}, {lr: 0.1}]`.
    A key that a point lacks has the config's value. They run exactly as given, even outside the space, and
    the next runs are drawn near them.
    """

    learn_from: list[Annotated[str, Field(min_length=1)]] = Field(default=[])
    """Other sweeps whose runs guide a `tpe` search as hints. They need its metric and at least one of its
    keys. Hints count only by their order, and the best four are run first. After a change to a key that is
    not searched, such as the data's size, name this sweep itself.
    """

    time: Annotated[Duration, Field(gt=0)] | None = None
    """How long the search may run, over all its sessions. No run starts that would pass it, going by the
    median of those that have finished, and runs under way are not cut off. Raise it to go on.
    """

    usd: PositiveFloat | None = None
    """Like `search.time`, but counts what the machines cost, which on your own machine takes `usd_per_hour`.
    It leaves out set-up and is no cap: that is `cloud.budget_usd`.
    """

    objectives: list[Objective] = Field(default=[])
    """Several goals at once, as in `[{name: val_loss, goal: minimize}, {name: time, goal: minimize}]`. The
    result is a front: the configs that no other beats in one objective without losing in another. `metric`
    must be one of them, and defaults to the first that the run logs. Several objectives rule out
    `early_stop`.
    """

    constraints: list[Constraint] = Field(default=[])
    """Limits to keep, as in `[{name: parameters, max: 5e6}]`. A config that breaks one, or lacks its value,
    ranks last and reaches no `metric.target`. They rule out `early_stop`.
    """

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
    """Asynchronous successive halving."""

    min_steps: PositiveInt | None = None
    """The first rung. Each further one is `early_stop.eta` times the one before. Unset, it is a third of a
    run, and no run is pruned until that length is known from `sweeper.steps` or a finished run. An earlier
    rung saves more, but loses a config that starts slowly.
    """

    eta: float = Field(default=3.0, gt=1)
    """The best 1 / `eta` of the configs go on at each rung. Of the n that have reached it, a config goes on
    if it is no worse than the one at position ⌊n / `eta`⌋, counting from 0. A NaN is always pruned.
    """

    rungs: list[PositiveInt] | None = Field(default=None, min_length=1)
    """The rungs themselves, as in `[10, 50]`, in place of those from `early_stop.min_steps`."""

    unit: Literal["steps", "values"] = "steps"
    """Whether a rung counts steps, or logged values of the metric."""

    compare: Literal["latest", "best"] = "latest"
    """Whether a run is judged by its value at the rung, or by its best up to there."""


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
