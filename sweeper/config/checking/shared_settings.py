"""Checks that a setting of the whole sweep is the same at all its points."""

from typing import Any

from sweeper.config import tree
from sweeper.config.expanding.builder import PER_RUN, RunBuilder
from sweeper.config.expanding.points import Point
from sweeper.config.resolve import file_of
from sweeper.config.tree import ABSENT, KeyPath, Tree
from sweeper.errors import SweeperError
from sweeper.nested import leaves

_OWN_VALUES = (
    *(key for key in PER_RUN if key != "takes"),
    *("takes.time", "command", "env", "resume_args", "identity.files"),
    *("grid", "zip", "include", "exclude", "rehearsal"),  # they make the points
    *("name", "wandb", "notify"),  # they only label the sweep
)


class SharedSettings:
    def __init__(self, builder: RunBuilder, first: Point) -> None:
        self._builder = builder
        self._paths: dict[int, tuple[list[KeyPath], bool]] = {}  # by the choice of config groups
        self._first = self._values(first)

    def check(self, point: Point) -> None:
        """Raise if this point would give a setting another value than the first point did."""
        known = self._paths.get(id(self._builder.composed(point)))
        if known and not known[1]:
            return
        values = self._values(point)
        for key in self._first | values:
            first, other = (one.get(key, "not set") for one in (self._first, values))
            if tree.canonical(first) != tree.canonical(other):
                source = file_of(self._builder.composed(point), key, self._builder.recipe.world.source)
                raise SweeperError(
                    f"{source}: {key} is {first} for one run and {other} for another, and a sweep has only one. "
                    "Give it one value, or run a sweep for each, with its own sweeper.name."
                )

    def _values(self, point: Point) -> dict[str, Any]:
        composed = self._builder.composed(point)
        if id(composed) not in self._paths:
            self._paths[id(composed)] = _shared(composed)
        resolver = self._builder.resolver(self._builder.raw(point))
        values = ((path, resolver.value(path)) for path in self._paths[id(composed)][0])
        return {tree.dotted(path): value for path, value in values if value is not None}


def _shared(composed: Tree) -> tuple[list[KeyPath], bool]:
    """Return the paths of the settings that hold for the whole sweep, and whether any of them interpolates."""
    section = composed["sweeper"]
    for key in _OWN_VALUES:
        if tree.at(section, path := tuple(key.split("."))) is not ABSENT:
            section = tree.put(section, path, ABSENT)
    found = [(path, value) for path, value in leaves(section) if path and value != {}]
    return [("sweeper", *path) for path, _ in found], any("${" in str(value) for _, value in found)
