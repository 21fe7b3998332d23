"""Describes what a search may draw, and builds the run for what it drew."""

import itertools
import math
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Any

from sweeper.config import identity, tree
from sweeper.config.checking.shared_settings import SharedSettings
from sweeper.config.expanding import points
from sweeper.config.expanding.axes import MAX_RUNS, Axis, split_prefix
from sweeper.config.expanding.builder import Recipe, RunBuilder
from sweeper.config.expanding.points import Point, Space, same
from sweeper.config.tree import ABSENT, Tree, plain
from sweeper.errors import SweeperError
from sweeper.model import Run, Sweep, map_text
from sweeper.settings import Settings
from sweeper.settings.search import BRANCH, GIVEN, Distribution
from sweeper.store import schema

_MAX_GROUP_COMBINATIONS = 200
_GOALS = {"objectives", "constraints"}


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
    branches = [_branch(sweep, builder, part) for part in space.parts]
    extras = [builder.run(point, number) for number, point in enumerate(space.extras())]
    first, shared = branches[0].first, SharedSettings(builder, branches[0].first)
    for point in (*(point for branch in branches for point in branch.tried), *space.extras()):
        shared.check(point)
    if not branches[0].laws and len(branches) == 1:
        raise SweeperError(
            f"{sweep.source}: the search has nothing to draw. Give an axis several values or an interval(...), "
            "or drop the search with ~sweeper.search."
        )
    if search.cost == "tflop" and not sweep.runs[0].tflop:
        raise SweeperError(
            f"{sweep.source}: sweeper.search.cost is tflop, and sweeper.tflop does not say what a run takes. "
            "Set that, as in tflop: ${mul:0.04,${width}}, or use cost: time."
        )
    drawn = _drawn(branches)
    goal = metric and search.method == "tpe" and [metric.name, metric.goal]
    goals = {name: value for name, value in search.model_dump(include=_GOALS).items() if value}
    marks = [
        sweep.runs[0].id,
        sweep.runs[0].extent,
        drawn,
        space.exclusions,
        search.method,
        search.seed,
        goal,
    ]
    others = [builder.run(branch.first, 0).id for branch in branches[1:]]
    digest = identity.digest([*marks, *filter(None, [search.cost, goals, others])])
    starts = _starts(sweep, builder, branches)
    groups = [axis.key for axis in builder.recipe.axes if axis.group and len(axis.values) > 1]
    options: Point = {}  # the config's own, which a run had before its group was an axis
    with suppress(SweeperError):  # it may have none
        fixed = {key: value for key, value in first.items() if key not in groups}
        choices = builder.composed(fixed)["hydra"]["runtime"]["choices"] if groups else {}
        options = {key: choices[key] for key in groups if choices.get(key)}
    record = drawn | {
        "first": first,
        "words": _words(branches),
        "exclusions": space.exclusions,
        "recipe": builder.recipe.record(),
    }
    record |= {name: value for name, value in {"starts": starts, "options": options}.items() if value}
    runs = tuple({run.id: run for run in extras}.values())
    return replace(sweep, runs=runs, space=digest, recipe=record, goals=goals or None)


@dataclass(frozen=True)
class _Branch:
    """Holds what a search draws from one grid."""

    first: Point
    laws: dict[str, Distribution]
    choices: dict[str, list[Point]]  # for the laws that draw a position
    repeats: list[Point]
    tried: list[Point]

    @property
    def searched(self) -> list[str]:
        return [key for name in self.laws for key in self.choices.get(name, [[name]])[0]]

    @property
    def fixed(self) -> Point:
        """Return the values that all its configs have."""
        varied = {*self.searched, *(key for row in self.repeats for key in row)}
        return {key: value for key, value in self.first.items() if key not in varied}


def _branch(sweep: Sweep, builder: RunBuilder, space: Space) -> _Branch:
    assert sweep.settings.search
    first, count = space.sample(), sweep.settings.search.repeats
    groups = [rows for rows in space.blocks if any(space.axes[key].group for key in rows[0])]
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
    laws = {key: axis.law for key, axis in space.axes.items() if axis.law and not axis.values}
    tried += [first | {key: law.b} for key, law in laws.items()]
    choices, repeats = {}, []
    for rows in space.blocks:
        if count > 1 and sweep.settings.repeat in rows[0]:
            repeats = rows[:count]
        elif len(rows) > 1:
            name = "/".join(rows[0])
            own = space.axes[name].law if name in space.axes else None
            laws[name], choices[name] = replace(own or Distribution("choice"), b=len(rows)), rows
    return _Branch(first, laws, choices, repeats, tried)


def _drawn(branches: list[_Branch]) -> dict[str, Any]:
    """Return the part of the recipe that says what is drawn."""
    laws, choices = {}, {}
    if branches[1:]:
        laws[BRANCH] = Distribution("choice", b=len(branches))
        choices[BRANCH] = [branch.first for branch in branches]
    for number, branch in enumerate(branches):
        prefix = f"{number}:" if branches[1:] else ""
        laws |= {prefix + name: law for name, law in branch.laws.items()}
        choices |= {prefix + name: rows for name, rows in branch.choices.items()}
    repeats = {"repeats": branches[0].repeats} if branches[0].repeats else {}
    return {"laws": {name: asdict(law) for name, law in laws.items()}, "choices": choices} | repeats


def _words(branches: list[_Branch]) -> dict[str, str]:
    """Return each axis in words, with the grids that it is of unless all have it alike."""
    found: dict[str, dict[str, list[str]]] = {}
    for number, branch in enumerate(branches, 1):
        own = {name: _in_words(law, branch.choices.get(name)) for name, law in branch.laws.items()}
        for name, text in ({key: str(plain(value)) for key, value in branch.fixed.items()} | own).items():
            found.setdefault(name, {}).setdefault(text, []).append(str(number))
    words = {}
    for name, texts in found.items():
        if max(map(len, texts.values())) < len(branches):
            words[name] = "; ".join(f"{text} (grid {', '.join(numbers)})" for text, numbers in texts.items())
        elif name in branches[0].laws:
            words[name] = next(iter(texts))
    return words


def _starts(sweep: Sweep, builder: RunBuilder, branches: list[_Branch]) -> list[Point]:
    """Return the starting points, each with its branch and a value for all that this draws."""
    assert sweep.settings.search
    start, where = sweep.settings.search.start, f"{sweep.source}: sweeper.search.start"
    known = list(dict.fromkeys(key for branch in branches for key in (*branch.searched, *branch.fixed)))
    common = {
        key: value
        for key, value in branches[0].first.items()
        if all(
            key not in branch.searched and same(branch.first.get(key)) == same(value) for branch in branches
        )
    }
    starts = []
    for written in [{}] if start == "config" else start or []:
        given = {split_prefix(key)[1]: map_text(value, tree.literal) for key, value in written.items()}
        if unknown := next((key for key in given if key not in known), None):
            hint = tree.suggest(unknown, known, "Set it in the config, or make it an axis.")
            raise SweeperError(f"{where} sets {unknown}, which the search does not draw. {hint}")
        values = builder.values_at(common | given, known) | given
        fitting = (
            (number, branch)
            for number, branch in enumerate(branches)
            if given.keys() <= branch.first.keys()
            and all(same(values.get(key, value)) == same(value) for key, value in branch.fixed.items())
        )
        # A single grid's own values replace the config's, as they do in every run.
        number, branch = next(fitting, (0, branches[0]) if not branches[1:] else (0, None))
        if branch is None or any(
            same(given.get(key, value)) != same(value) for key, value in branch.fixed.items()
        ):
            raise SweeperError(
                f"{where} has {plain(written) or 'the values of the config'}, which no grid of the search allows. "
                "Give a point the values that one grid fixes, and only keys that this grid has."
            )
        if missing := next((key for key in branch.searched if key not in values), None):
            raise SweeperError(
                f"{where} needs a value of {missing}, and the config has none. "
                f"Give the point yourself, as in start: [{{{missing}: VALUE}}]."
            )
        intervals = (key for key in branch.laws if key not in branch.choices)
        if odd := next((key for key in intervals if not _is_number(plain(values[key]))), None):
            raise SweeperError(
                f"{where} has {odd}={plain(values[odd])}, and the axis is an interval. Give a number."
            )
        starts.append({BRANCH: number} | {key: values[key] for key in branch.searched})
        builder.run(branch.first | {key: values[key] for key in branch.searched}, 0)
    return starts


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


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e300


class SearchSpace:
    """Builds the runs of a loaded search, from nothing but the sweep itself."""

    def __init__(self, sweep: Sweep) -> None:
        assert sweep.recipe
        self._record = sweep.recipe
        self._positions: dict[str, dict[str, int]] = {}  # of each choice's rows, once needed
        self._builder = RunBuilder(Recipe.restore(sweep.recipe["recipe"]), sweep.settings)
        self.distributions = {
            name: schema.known(Distribution, law, schema.LAW) for name, law in sweep.recipe["laws"].items()
        }

    @property
    def branches(self) -> range:
        return range(len(self._record["choices"].get(BRANCH, [{}])))

    def run(self, drawn: dict[str, Any], number: int, repeat: int = 0) -> Run | None:
        """Return the run for a number drawn from each distribution, or None if `sweeper.exclude` drops that point."""
        if (point := self.point(drawn, repeat)) is None:
            return None
        run = self._builder.run(point, number)
        if BRANCH not in drawn:
            return run
        return replace(run, params={key: value for key, value in run.params.items() if key in point})

    def point(self, drawn: dict[str, Any], repeat: int = 0) -> Point | None:
        point: Point = self._first(drawn.get(BRANCH, 0)) | self._record.get("repeats", [{}])[repeat]
        for name, key in self.names(drawn.get(BRANCH, 0)).items():
            if name in drawn:
                rows = self._record["choices"].get(name)
                point |= rows[drawn[name]] if rows else {key: drawn[name]}
        point |= drawn.get(GIVEN, {})
        return None if points.excluded(point, self._record["exclusions"]) else point

    def _first(self, branch: int) -> Point:
        first: Point = self._record["choices"].get(BRANCH, [self._record["first"]])[branch]
        return first

    def names(self, branch: int) -> dict[str, str]:
        """Return the names of a branch's distributions, each with what it is called within the branch."""
        prefix = f"{branch}:" if BRANCH in self.distributions else ""
        return {name: name.removeprefix(prefix) for name in self.distributions if name.startswith(prefix)}

    def searched(self, branch: int) -> list[str]:
        """Return the keys that a branch draws."""
        return [key for name in self.names(branch) for key in self.keys_of(name)]

    def keys_of(self, name: str) -> list[str]:
        """Return the keys that a distribution sets: one, or several that are zipped."""
        own = name.partition(":")[2] if BRANCH in self.distributions else name
        return list(self._record["choices"].get(name, [[own]])[0])

    def values_in(self, run: Run, branch: int) -> Point:
        """Return the values that any run has for the keys that a branch draws, as far as it has them."""
        groups = {axis.key for axis in self._builder.recipe.axes if axis.group}
        found = {
            key: run.params.get(key) or ABSENT if key in groups else tree.get(run.config, key, ABSENT)
            for key in self.searched(branch)
        }
        found = self._record.get("options", {}) | {
            key: map_text(value, tree.literal) for key, value in found.items() if value is not ABSENT
        }
        return {key: found[key] for key in self.searched(branch) if key in found}

    def likeliest_branch(self, run: Run) -> int:
        """Return the branch of whose own values a run from any sweep has the most."""

        def shared(branch: int) -> int:
            fixed = (item for item in self._first(branch).items() if item[0] not in self.searched(branch))
            return sum(
                same(run.params.get(key, tree.get(run.config, key))) == same(one) for key, one in fixed
            )

        return max(self.branches, key=shared) if len(self.branches) > 1 else 0

    def nearest(self, point: Point, branch: int) -> dict[str, Any]:
        """Return a point's number or position on each axis of a branch on which it has one, in range or not."""
        found: dict[str, Any] = {BRANCH: branch} if BRANCH in self.distributions else {}
        for name, key in self.names(branch).items():
            if name not in self._record["choices"]:
                found |= {name: plain(point[key])} if _is_number(plain(point.get(key))) else {}
                continue
            rows = self._record["choices"][name]
            if name not in self._positions:
                self._positions[name] = {same(row): position for position, row in enumerate(rows)}
            own = {key: point[key] for key in rows[0] if key in point}
            if (position := self._positions[name].get(same(own))) is not None:
                found[name] = position
            elif all(_is_number(plain(row.get(key))) for row in (own, *rows)):
                found[name] = min(
                    range(len(rows)), key=lambda at: abs(plain(rows[at][key]) - plain(own[key]))
                )
        return found

    def differing(self, point: Point, drawn: dict[str, Any]) -> Point:
        """Return the values of a point that are not those of a draw."""
        found: Point = {}
        for name, key in self.names(drawn.get(BRANCH, 0)).items():
            rows = self._record["choices"].get(name)
            found |= rows[drawn[name]] if rows else {key: drawn[name]}
        return {key: value for key, value in point.items() if same(found[key]) != same(value)}

    def again(self, earlier: Run, branch: int) -> tuple[Run, int] | None:
        """Return an earlier run as a branch makes it, and its repeat, if it differs only in the searched keys."""
        drawn = {BRANCH: branch} if BRANCH in self.distributions else {}
        own = self._first(branch) | self.values_in(earlier, branch)
        for repeat, row in enumerate(self._record.get("repeats", [{}])):
            if all(
                same(earlier.params.get(key, tree.get(earlier.config, key))) == same(row[key]) for key in row
            ):
                with suppress(SweeperError, LookupError):
                    run = self._builder.run(own | row, 0)
                    params = {key: value for key, value in run.params.items() if key in own or not drawn}
                    return (replace(run, params=params), repeat) if run.id == earlier.id else None
        return None

    def like(self, earlier: Run) -> Run | None:
        """Return the run that this config gives for the point of a run from an earlier config, if it has one."""
        first = self._first(self.likeliest_branch(earlier))
        try:
            return self._builder.run(
                first | {key: earlier.params[key] for key in first if key in earlier.params}, 0
            )
        except (SweeperError, LookupError):
            return None
