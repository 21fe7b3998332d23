"""Describes what a search may draw, and builds the run for what it drew."""

import itertools
import math
from dataclasses import asdict, replace
from typing import Any

from sweeper.config import identity, tree
from sweeper.config.checking.shared_settings import SharedSettings
from sweeper.config.expanding import points
from sweeper.config.expanding.axes import MAX_RUNS, Axis
from sweeper.config.expanding.builder import Recipe, RunBuilder
from sweeper.config.expanding.points import Point, Space
from sweeper.config.tree import Tree, plain
from sweeper.errors import SweeperError
from sweeper.model import Run, Sweep
from sweeper.settings import Settings
from sweeper.settings.search import Distribution
from sweeper.store import schema

_MAX_GROUP_COMBINATIONS = 200


def repeat_axis(source: str, settings: Settings, axes: list[Axis], base: Tree) -> list[Axis]:
    """Return the axis that `search.repeats` needs, if the config gives only one seed. It counts up from that one."""
    count, key = settings.search.repeats if settings.search else 1, settings.repeat
    if count == 1:
        return []
    where = f"{source}: sweeper.search.repeats is {count}"
    if count > MAX_RUNS:
        raise SweeperError(f"{where}, over the limit of {MAX_RUNS:,} runs.")
    if key is None:
        raise SweeperError(f"{where}, and sweeper.repeat is null. Set that to the key of your seed.")
    axis = next((axis for axis in axes if axis.key == key and axis.prefix != "~"), None)
    if axis and len(axis.values) >= count:
        return []
    if axis and (axis.swept or len(axis.values) != 1):
        has = f"has only {len(axis.values)} of them" if axis.values else "is an interval"
        raise SweeperError(f"{where}, and the axis {key} {has}. Give it enough: '{key}=range({count})'")
    first = plain(axis.values[0] if axis else tree.get(base, key))
    if type(first) is not int:
        raise SweeperError(
            f"{where}, and the config has no whole number as {key}. Add {key}: 0, or name the key of your "
            "seed in sweeper.repeat."
        )
    return [Axis(key, list(range(first, first + count)), where, swept=True)]


def prepared(sweep: Sweep, builder: RunBuilder, space: Space) -> Sweep:
    """Return the sweep with its search's recipe. Every choice is tried once, so that a mistake shows now."""
    search, metric = sweep.settings.search, sweep.settings.metric
    assert search
    if (search.runs or 0) > MAX_RUNS:
        raise SweeperError(
            f"{sweep.source}: the search's {search.runs:,} runs are over the limit of {MAX_RUNS:,}."
        )
    recipe = builder.recipe
    by_key = {axis.key: axis for axis in recipe.axes if axis.prefix != "~"}
    first = space.sample()
    groups = [rows for rows in space.blocks if any(by_key[key].group for key in rows[0])]
    if math.prod(map(len, groups)) > _MAX_GROUP_COMBINATIONS:
        raise SweeperError(
            f"{sweep.source}: the search's config groups combine in more than the limit of "
            f"{_MAX_GROUP_COMBINATIONS} ways. Search over fewer options."
        )
    tried = [
        first | {key: value for row in chosen for key, value in row.items()}
        for chosen in itertools.product(*groups)
    ]
    tried += [first | row for rows in space.blocks for row in rows[:100]]
    for point in tried:
        builder.run(point, 0)
    extras = [builder.run(point, number) for number, point in enumerate(space.extras())]

    laws = {key: axis.law for key, axis in by_key.items() if axis.law and not axis.values}
    ends = [first | {key: law.b} for key, law in laws.items()]
    shared = SharedSettings(builder, first)
    for point in (*tried, *space.extras(), *ends):
        shared.check(point)
    choices, repeats = {}, {}
    for rows in space.blocks:
        if search.repeats > 1 and sweep.settings.repeat in rows[0]:
            repeats = {"repeats": rows[: search.repeats]}
        elif len(rows) > 1:
            name = "/".join(rows[0])
            own = by_key[name].law if name in by_key else None
            laws[name], choices[name] = replace(own or Distribution("choice"), b=len(rows)), rows
    if not laws:
        raise SweeperError(
            f"{sweep.source}: the search has nothing to draw. Give an axis several values or an interval(...), "
            "or drop the search with ~sweeper.search."
        )
    if search.cost == "tflop" and not sweep.runs[0].tflop:
        raise SweeperError(
            f"{sweep.source}: sweeper.search.cost is tflop, and sweeper.tflop does not say what a run takes. "
            "Set that, as in tflop: ${mul:0.04,${width}}, or use cost: time."
        )
    words = {name: _in_words(law, choices.get(name)) for name, law in laws.items()}
    drawn = {"laws": {name: asdict(law) for name, law in laws.items()}, "choices": choices} | repeats
    goal = metric and search.method == "tpe" and [metric.name, metric.goal]
    marks = [
        sweep.runs[0].id,
        sweep.runs[0].extent,
        drawn,
        space.exclusions,
        search.method,
        search.seed,
        goal,
    ]
    digest = identity.digest([*marks, search.cost] if search.cost else marks)
    record = drawn | {
        "first": first,
        "words": words,
        "exclusions": space.exclusions,
        "recipe": recipe.record(),
    }
    return replace(sweep, runs=tuple({run.id: run for run in extras}.values()), space=digest, recipe=record)


def _in_words(law: Distribution, rows: list[Point] | None) -> str:
    if rows:
        values = ["/".join(str(plain(value)) for value in row.values()) for row in rows]
        return "one of " + ", ".join(values if len(values) <= 12 else [*values[:3], "...", values[-1]])
    shape = {
        "uniform": "{} to {}",
        "log_uniform": "{} to {}, log scale",
        "int": "whole numbers from {} to {}",
        "log_int": "whole numbers from {} to {}, log scale",
        "normal": "normal, mean {}, deviation {}",
        "log_normal": "log-normal, mu {}, sigma {}",
        "beta": "beta, a {}, b {}",
    }[law.kind]
    return shape.format(f"{law.a:g}", f"{law.b:g}") + (f", in multiples of {law.q:g}" if law.q else "")


class SearchSpace:
    """Builds the runs of a loaded search, from nothing but the sweep itself."""

    def __init__(self, sweep: Sweep) -> None:
        assert sweep.recipe
        self._record = sweep.recipe
        self._builder = RunBuilder(Recipe.restore(sweep.recipe["recipe"]), sweep.settings)
        self.distributions = {
            name: schema.known(Distribution, law, schema.LAW) for name, law in sweep.recipe["laws"].items()
        }

    def run(self, drawn: dict[str, Any], number: int, repeat: int = 0) -> Run | None:
        """Return the run for a number drawn from each distribution, or None if `sweeper.exclude` drops that point."""
        point = self.point(drawn, repeat)
        return None if point is None else self._builder.run(point, number)

    def point(self, drawn: dict[str, Any], repeat: int = 0) -> Point | None:
        point: Point = self._record["first"] | self._record.get("repeats", [{}])[repeat]
        for name, value in drawn.items():
            rows = self._record["choices"].get(name)
            point |= rows[value] if rows else {name: value}
        return None if points.excluded(point, self._record["exclusions"]) else point

    def like(self, earlier: Run) -> Run | None:
        """Return the run that this config gives for the point of a run from an earlier config, if it has one."""
        first = self._record["first"]
        try:
            return self._builder.run(
                first | {key: earlier.params[key] for key in first if key in earlier.params}, 0
            )
        except (SweeperError, LookupError):
            return None
