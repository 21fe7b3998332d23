"""Holds a run's metrics by column, so that a number takes 16 bytes however many rows there are."""

import operator
from array import array
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterable, MutableSequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, TypeVar

from sweeper.store.jsonl import Record

Curve = dict[int, dict[str, Any]]  # step -> metrics, in order of step
_T = TypeVar("_T")


def renamed(by_name: dict[str, _T], line: Record) -> dict[str, _T]:
    """Apply a row's `rename`, by which a name's first writer gives it up once there is a second."""
    new = line.get("rename")
    return {new.get(name, name): item for name, item in by_name.items()} if new else by_name


@dataclass
class Column:
    steps: "array[int]" = field(default_factory=lambda: array("q"))
    values: MutableSequence[Any] = field(default_factory=lambda: array("d"))  # a list, unless all are floats

    def extend(self, steps: list[int], values: list[Any]) -> None:
        if isinstance(self.values, array) and not set(map(type, values)) <= {float}:
            self.values = list(self.values)
        self.steps.extend(steps)
        self.values.extend(values)

    def in_order(self) -> "Column":
        """Return the column with each step once, in order. The last value at a step counts."""
        if all(map(operator.lt, self.steps, islice(self.steps, 1, None))):
            return self
        # The sort is stable, and needs a fraction of a dict's memory.
        order = array("q", sorted(range(len(self.steps)), key=self.steps.__getitem__))
        steps = array("q", map(self.steps.__getitem__, order))
        return self._at(
            array("q", (at for n, at in enumerate(order, 1) if n == len(order) or steps[n] != steps[n - 1]))
        )

    def numbers(self) -> "Column":
        """Return the column without its text, lists and nulls."""
        if isinstance(self.values, array):
            return self
        return self._at(
            array("q", (at for at, one in enumerate(self.values) if isinstance(one, int | float)))
        )

    def before(self, step: float) -> "Column":
        end = bisect_left(self.steps, step)
        return Column(self.steps[:end], self.values[:end])

    def _at(self, places: "array[int]") -> "Column":
        values = self.values[:0]
        values.extend(map(self.values.__getitem__, places))
        return Column(array("q", map(self.steps.__getitem__, places)), values)


@dataclass
class Table:
    columns: dict[str, Column] = field(default_factory=dict)
    # These two have every step: the attempt that logged it last, and how many seconds into that attempt.
    attempts: Column = field(default_factory=Column)
    seconds: Column = field(default_factory=Column)
    given_up: set[str] = field(default_factory=set)  # the names that several writers have used

    @property
    def steps(self) -> "array[int]":
        return self.seconds.steps

    def extend(self, attempt: str, lines: Iterable[Record]) -> None:
        """Add the rows among a log's lines. Call `in_order` after the last."""
        found: defaultdict[str, tuple[list[int], list[Any]]] = defaultdict(lambda: ([], []))
        steps: list[int] = []
        seconds: list[float] = []
        for line in lines:
            if not (values := line.get("values")):
                continue
            if "rename" in line:
                self._move_in(found)
                self.columns = renamed(self.columns, line)
                self.given_up.update(line["rename"])
            if "at" in line and "epoch" in line["at"]:
                values = {"epoch": line["at"]["epoch"]} | values
            if not steps or steps[-1] != line["step"]:
                steps.append(line["step"])
                seconds.append(0.0)
            seconds[-1] = float(line.get("t", 0))
            for name, value in values.items():
                found[name][0].append(line["step"])
                found[name][1].append(value)
        self._move_in(found)
        self.attempts.extend(steps, [attempt] * len(steps))
        self.seconds.extend(steps, seconds)

    def _move_in(self, found: dict[str, tuple[list[int], list[Any]]]) -> None:
        for name, column in found.items():
            self.columns.setdefault(name, Column()).extend(*column)
        found.clear()

    def take(self, other: "Table", names: Collection[str]) -> None:
        """Add some of an ordered table's columns, with their steps. Call `in_order` after the last."""
        self.columns |= {name: other.columns[name] for name in names}
        attempts, seconds = other.attempts, other.seconds
        if len(names) < len(other.columns):
            steps = {step for name in names for step in other.columns[name].steps}
            places = array("q", (at for at, step in enumerate(other.steps) if step in steps))
            attempts, seconds = attempts._at(places), seconds._at(places)
        self.attempts.extend(list(attempts.steps), list(attempts.values))
        self.seconds.extend(list(seconds.steps), list(seconds.values))

    def in_order(self) -> "Table":
        columns = {name: column.in_order() for name, column in self.columns.items()}
        return Table(columns, self.attempts.in_order(), self.seconds.in_order(), self.given_up)

    def before(self, step: float) -> "Table":
        columns = {name: cut for name, column in self.columns.items() if (cut := column.before(step)).steps}
        return Table(columns, self.attempts.before(step), self.seconds.before(step))

    def rows(self) -> Curve:
        rows: Curve = {step: {} for step in self.steps}
        for name, column in self.columns.items():
            for step, value in zip(column.steps, column.values, strict=True):
                rows[step][name] = value
        return rows
