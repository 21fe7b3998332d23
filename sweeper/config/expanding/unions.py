"""Joins a list of grids into one space of points."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from sweeper.config.expanding import points
from sweeper.config.expanding.axes import Axis, split_prefix
from sweeper.config.expanding.points import Space, same
from sweeper.errors import SweeperError


def join(
    source: str, shared: list[Axis], grids: list[list[Axis]], typed: list[Axis], section: Any
) -> tuple[list[Axis], Space]:
    """Return the axes of all the grids together, and their union. `shared` and `typed` axes are in each grid."""
    written = [axis for grid in grids for axis in grid]
    if gone := next((axis for axis in written if axis.prefix == "~"), None):
        raise SweeperError(
            f"{gone.where} deletes {gone.key}, which one grid of a list cannot. Set it to null."
        )
    every = together([*shared, *written])
    zips = [[split_prefix(name)[1] for name in group] for group in section["zip"]]
    picking = [axis for axis in points.overridden(typed) if _only_picks(axis, written)]
    parts, kept = [], []
    for grid in grids:
        narrowed = [_narrowed(axis, grid) if axis in picking else axis for axis in points.overridden(typed)]
        if any(not axis.values and not axis.law for axis in narrowed):
            continue
        merged = points.overridden([*shared, *grid, *narrowed])
        keys = {axis.key for axis in merged if axis.prefix != "~"}
        own = [names for group in zips if (names := [name for name in group if name in keys])]
        parts.append(Space(source, merged, [*shared, *grid], {"zip": own}))
        kept += merged
    if not parts:
        raise SweeperError(
            f"{source}: no grid in sweeper.grid has these values of {' and '.join(one.key for one in picking)} "
            "together. Drop one of those overrides."
        )
    # A grid that an override drops still lends its keys to `zip` and `exclude`.
    axes = together(kept)
    return axes, Space(source, axes, every, section, parts)


def _only_picks(axis: Axis, written: Sequence[Axis]) -> bool:
    known = {same(value) for other in written if other.key == axis.key for value in other.values}
    return axis.prefix != "~" and bool(axis.values) and set(map(same, axis.values)) <= known


def _narrowed(axis: Axis, grid: Sequence[Axis]) -> Axis:
    own = {same(value) for other in grid if other.key == axis.key for value in other.values}
    return replace(axis, values=[one for one in axis.values if same(one) in own], law=None) if own else axis


def together(axes: Sequence[Axis]) -> list[Axis]:
    """Return one axis for each key, with the values that it has in any grid."""
    found: dict[tuple[str, bool], Axis] = {}
    for axis in axes:
        first = found.get(key := (axis.key, axis.prefix == "~"), axis)
        values = list({same(value): value for value in (*first.values, *axis.values)}.values())
        found[key] = replace(
            first, values=values, prefix=first.prefix or axis.prefix, swept=first.swept or axis.swept
        )
    return list(found.values())
