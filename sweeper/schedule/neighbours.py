"""Guesses the figures of a grid point from the measured points near it, at a cost that does not grow."""

import math
from bisect import bisect_left, insort
from collections.abc import Iterator
from dataclasses import dataclass

from sweeper.model import Run
from sweeper.schedule.curve import power_through

Value = float | str  # a positive number's logarithm, or any other value's text
Point = dict[str, Value]
Figures = tuple[float, ...]

_NOISE = 0.1  # a smaller change between two points, in logarithms, is no trend
_STEEPEST = 3.0  # nothing is taken to grow faster than the cube of a parameter
_APART = 0.25  # the distance between values that are not both positive numbers
_LARGEST_CHANGE = math.log(1e4)


@dataclass(frozen=True)
class Guess:
    neighbour: Run
    measured: Figures  # the neighbour's own
    figures: Figures  # the same, moved along each axis whose effect has been seen
    distance: float


class _Line:
    """Indexes measured runs by their value on one axis."""

    def __init__(self) -> None:
        self.ids: dict[Value, str] = {}
        self.numbers: list[float] = []

    def put(self, value: Value, run_id: str) -> None:
        if value not in self.ids and isinstance(value, float):
            insort(self.numbers, value)
        self.ids[value] = run_id

    def nearest(self, value: Value) -> Iterator[str]:
        if value in self.ids:
            yield self.ids[value]
        elif isinstance(value, float) and self.numbers:
            at = bisect_left(self.numbers, value)
            yield from (self.ids[number] for number in self.numbers[max(at - 1, 0) : at + 1])
        else:
            yield next(reversed(self.ids.values()))


class Neighbours:
    """Guesses from measured runs. An axis's effect comes from the longest line of runs that differ only on it.

    Between two values a figure follows a power of the axis. If `floored`, it is a floor plus such a power.
    """

    def __init__(self, floored: bool = False) -> None:
        self._floored = floored
        self._runs: dict[str, tuple[Run, Point, Figures]] = {}
        self._lines: dict[object, _Line] = {}
        self._axes: dict[str, _Line] = {}
        self._longest: dict[str, _Line] = {}
        self._work = _Line()
        self._levels: dict[tuple[str, Value], Figures | None] = {}

    def put(self, run: Run, figures: Figures) -> None:
        point = _point(run)
        self._runs[run.id] = run, point, figures
        self._levels.clear()
        if run.tflop:
            self._work.put(math.log(run.tflop), run.id)
        for axis, key in _line_keys(point):
            line = self._lines.setdefault(key, _Line())
            line.put(point[axis], run.id)
            self._axes.setdefault(axis, _Line()).put(point[axis], run.id)
            if len(line.ids) > len(self._longest.setdefault(axis, line).ids):
                self._longest[axis] = line

    def guess(self, run: Run) -> Guess | None:
        if run.id in self._runs:
            own, _, figures = self._runs[run.id]
            return Guess(own, figures, figures, 0.0)
        if not self._runs:
            return None
        point = _point(run)
        near = [next(reversed(self._runs))]
        if run.tflop and self._work.ids:
            near += self._work.nearest(math.log(run.tflop))
        for axis, key in _line_keys(point):
            for line in (self._axes.get(axis), self._lines.get(key)):
                if line:
                    near += line.nearest(point[axis])
        distance, run_id, changes = min(self._compare(run, point, other) for other in set(near))
        neighbour, _, measured = self._runs[run_id]
        moved = tuple(
            figure * math.exp(min(change, _LARGEST_CHANGE))
            for figure, change in zip(measured, changes, strict=True)
        )
        return Guess(neighbour, measured, moved, distance)

    def _compare(self, run: Run, point: Point, run_id: str) -> tuple[float, str, list[float]]:
        other, there, figures = self._runs[run_id]
        distance = abs(math.log(run.tflop / other.tflop)) if run.tflop and other.tflop else 0.0
        changes = [0.0] * len(figures)
        for axis, value in point.items():
            neighbour_value = there.get(axis, "")
            if value == neighbour_value:
                continue
            to, start = self._level(axis, value), self._level(axis, neighbour_value)
            gap = (
                value - neighbour_value
                if isinstance(value, float) and isinstance(neighbour_value, float)
                else _APART
            )
            if to and start:
                changes = [change + a - b for change, a, b in zip(changes, to, start, strict=True)]
                distance += abs(to[0] - start[0]) + 0.01 * abs(gap)
            else:
                distance += abs(gap)
        return distance, run_id, changes

    def _level(self, axis: str, value: Value) -> Figures | None:
        """Return the logarithms of the figures at this value, along the axis's longest line."""
        if (axis, value) not in self._levels:
            line = self._longest.get(axis)
            self._levels[axis, value] = self._read(line, value) if line and len(line.ids) > 1 else None
        return self._levels[axis, value]

    def _read(self, line: _Line, value: Value) -> Figures | None:
        def logs(at: Value) -> Figures:
            return tuple(math.log(max(figure, 1e-3)) for figure in self._runs[line.ids[at]][2])

        if value in line.ids:
            return logs(value)
        if isinstance(value, str) or len(line.numbers) < 2:
            oldest, newest = logs(next(iter(line.ids))), logs(next(reversed(line.ids)))
            return newest if abs(oldest[0] - newest[0]) < _NOISE else None
        at = min(max(bisect_left(line.numbers, value), 1), len(line.numbers) - 1)
        low, high = line.numbers[at - 1 : at + 1]
        first, last = line.numbers[0], line.numbers[-1]
        if self._floored and low < value < high and len(line.numbers) > 2:
            three = line.numbers[max(at - 2, 0) :][:3]
            figures = zip(*(self._runs[line.ids[one]][2] for one in three), strict=True)
            return tuple(math.log(max(_on_a_floor(three, each, value), 1e-3)) for each in figures)
        levels = []
        for a, b, at_first, at_last in zip(logs(low), logs(high), logs(first), logs(last), strict=True):
            slope = (b - a) / (high - low)
            if low < value < high:
                levels.append(a + slope * (value - low))
                continue
            # Past the measured range a figure may rise but not fall, since each has a floor not yet seen.
            # Two close points say little, so the trend must show over the whole line too.
            overall = (at_last - at_first) / (last - first) if abs(at_last - at_first) > _NOISE else 0.0
            slope = min(abs(slope), 2 * abs(overall), _STEEPEST) * (slope * overall > 0)
            edge, level = (low, a) if value < low else (high, b)
            levels.append(level + max(math.copysign(slope, overall) * (value - edge), 0.0))
        return tuple(levels)


def _on_a_floor(logs: list[float], figures: Figures, at: float) -> float:
    """Read a floor plus a power through three points. Where two lie on the floor, the power is taken to be a square."""
    (a, b, c), (first, middle, last) = logs, (max(figure, 1e-3) for figure in figures)
    steepest = max(2.0, abs(math.log(last / middle)) / (c - b), abs(math.log(middle / first)) / (b - a))
    steepest = min(steepest, _STEEPEST, 100 / (c - a))
    power = power_through(logs, (first, middle, last), -steepest, steepest * 1.001)  # so that it is never 0
    edge, there = (c, last) if at > b else (a, first)
    return middle + (there - middle) * math.expm1(power * (at - b)) / math.expm1(power * (edge - b))


def _point(run: Run) -> Point:
    return {
        axis: math.log(value) if type(value) in (int, float) and 0 < value < math.inf else repr(value)
        for axis, value in run.params.items()
    }


def _line_keys(point: Point) -> Iterator[tuple[str, object]]:
    items = tuple(point.items())
    for at, (axis, _) in enumerate(items):
        yield axis, (axis, items[:at] + items[at + 1 :])
