"""Turns axes into points, by overriding, zipping, excluding and including."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from sweeper.config.expanding.axes import MAX_RUNS, Axis, split_prefix
from sweeper.config.tree import canonical, plain, suggest
from sweeper.errors import SweeperError

Point = dict[str, Any]  # by key, unresolved
SOURCE = "<sweeper:source>"  # in a point: the name of the run of another sweep that it begins from


def same(value: Any) -> str:
    return canonical(plain(value))


def overridden(axes: Sequence[Axis]) -> list[Axis]:
    """Merge axes on the same key. The later one replaces the earlier, and takes its place in the order."""
    result: dict[tuple[str, bool], Axis] = {}
    for axis in axes:
        if axis.prefix == "~":
            if (gone := result.pop((axis.key, False), None)) and gone.prefix:
                continue
        elif earlier := result.get((axis.key, False)):
            axis = replace(axis, prefix=earlier.prefix or axis.prefix, swept=earlier.swept or axis.swept)
        result[axis.key, axis.prefix == "~"] = axis
    return list(result.values())


class Space:
    """Lists the points of a sweep. `in_file` are its axes before any override.

    With `parts`, it is their union, and its axes hold the values of them all.
    """

    def __init__(
        self,
        source: str,
        axes: Sequence[Axis],
        in_file: Sequence[Axis],
        section: Any,
        parts: Sequence["Space"] = (),
    ) -> None:
        self._source, self.parts = source, parts or [self]
        self.axes = {axis.key: axis for axis in axes if axis.prefix != "~"}
        self._in_file = {axis.key: axis for axis in in_file}
        self._include: list[Point] = section.get("include") or []
        zips = section.get("zip") or []
        for name in (name for group in zips for name in group):
            self._need_axis(split_prefix(name)[1], "zip")
        self.blocks = self._blocks([] if parts else zips)
        self.exclusions = [self._exclusion(rule) for rule in section.get("exclude") or []]

    def points(self) -> list[Point]:
        for axis in (axis for part in self.parts for axis in part.axes.values()):
            if not axis.values:
                raise SweeperError(
                    f"{axis.where}: {axis.key} is an interval, which a grid cannot list. "
                    "Give it values, or add sweeper.search: {method: tpe, runs: 50}."
                )
        count = sum(math.prod(map(len, part.blocks)) for part in self.parts) + len(self._include)
        if count > MAX_RUNS:
            sizes = " × ".join(f"{len(rows):,} {'/'.join(rows[0])}" for rows in self.blocks if len(rows) > 1)
            raise SweeperError(
                f"{self._source}: sweeper.grid has {count:,} points ({sizes}), over the limit of "
                f"{MAX_RUNS:,} runs. Shorten an axis, or sample them with sweeper.search."
            )
        everything = (
            {key: value for row in rows for key, value in row.items()}
            for part in self.parts
            for rows in itertools.product(*part.blocks)
        )
        points = [point for point in everything if not excluded(point, self.exclusions)] + self.extras()
        if not points:
            raise SweeperError(
                f"{self._source}: sweeper.exclude drops every point. Remove one of its entries."
            )
        return points

    def sample(self) -> Point:
        """Return one point of a search, to try the config on."""
        return {
            key: axis.values[0] if axis.values else axis.law and axis.law.a
            for key, axis in self.parts[0].axes.items()
        }

    def extras(self) -> list[Point]:
        """Return the points of `sweeper.include`. An override filters them by an axis, and replaces other values."""
        fixed = {
            key: axis.values[0]
            for key, axis in self.axes.items()
            if len(axis.values) == 1 and all(key in part.axes for part in self.parts)
        }
        typed = {key: axis for key, axis in self.axes.items() if not axis.in_file}
        extras = []
        for entry in self._include:
            point = {split_prefix(key)[1]: value for key, value in entry.items()}
            if all(_has(typed[key], point[key]) for key in point if key in typed and typed[key].swept):
                extras.append(fixed | point | {key: fixed[key] for key in typed if key in fixed})
        return extras

    def _blocks(self, zips: list[list[str]]) -> list[list[Point]]:
        """Return the factors of the product. Each is one axis, or several that advance together."""
        together: dict[str, list[Point]] = {}
        seen: set[str] = set()
        for group in zips:
            names = [split_prefix(name)[1] for name in group]
            for name in names:
                if name in seen:
                    raise SweeperError(f"{self._source}: sweeper.zip names {name} twice. Join its groups.")
                seen.add(name)
            rows = self._zipped([self.axes[name] for name in names if name in self.axes])
            together |= dict.fromkeys(rows[0], rows)
        blocks = [together.get(key) or [{key: one} for one in axis.values] for key, axis in self.axes.items()]
        return list({id(rows): rows for rows in blocks if rows}.values())

    def _zipped(self, axes: list[Axis]) -> list[Point]:
        columns = {axis.key: axis.values for axis in axes}
        if len({len(values) for values in columns.values()}) > 1:
            typed = [axis for axis in axes if not axis.in_file]
            before = {axis.key: self._in_file.get(axis.key, axis) for axis in axes}
            if len({len(axis.values) for axis in before.values()}) == 1 and all(
                _has(before[axis.key], value) for axis in typed for value in axis.values
            ):
                # An override that picks some of an axis's values picks their partners too.
                rows = _rows({key: axis.values for key, axis in before.items()})
                if rows := [row for row in rows if all(_has(axis, row[axis.key]) for axis in typed)]:
                    return rows
            columns = {axis.key: axis.values for axis in axes if axis.in_file or len(axis.values) != 1}
        if len({len(values) for values in columns.values()}) > 1 or not all(columns.values()):
            lengths = " and ".join(f"{key} has {len(values)}" for key, values in columns.items())
            raise SweeperError(
                f"{self._source}: sweeper.zip joins axes of unequal length: {lengths} values. "
                "Give each a list of the same length."
            )
        return _rows(columns) or [{}]

    def _exclusion(self, entry: Point) -> dict[str, str]:
        rule = {split_prefix(key)[1]: value for key, value in entry.items()}
        for key in rule:
            self._need_axis(key, "exclude")
        wanted = {key: same(value) for key, value in rule.items()}
        narrowed = self.parts[0] is not self and not all(axis.in_file for axis in self.axes.values())
        if not narrowed and all(key in self.axes and self.axes[key].in_file for key in rule):
            for rows in self.blocks:
                shared = {key: wanted[key] for key in rows[0] if key in rule}
                if not rule or (shared and not any(excluded(row, [shared]) for row in rows)):
                    has = "; ".join(f"{key} takes {plain(self.axes[key].values[:20])}" for key in shared)
                    raise SweeperError(
                        f"{self._source}: sweeper.exclude has {plain(rule)}, which matches no point"
                        f"{f' ({has})' if has else ''}. Correct it or remove it."
                    )
        return wanted

    def _need_axis(self, name: str, setting: str) -> None:
        if name not in self.axes and name not in self._in_file:
            hint = suggest(name, self.axes, "Add it to sweeper.grid, or remove it.")
            raise SweeperError(
                f"{self._source}: sweeper.{setting} names {name}, which is not an axis. {hint}"
            )


def excluded(point: Point, exclusions: Sequence[dict[str, str]]) -> bool:
    if not exclusions:
        return False
    values = {key: same(value) for key, value in point.items()}.items()
    return any(rule.items() <= values for rule in exclusions)


def _has(axis: Axis, value: Any) -> bool:
    return same(value) in map(same, axis.values)


def _rows(columns: dict[str, list[Any]]) -> list[Point]:
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
