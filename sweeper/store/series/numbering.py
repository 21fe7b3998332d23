"""Gives rows their steps in code that counts its own, and joins them to an earlier attempt's when it resumes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from sweeper.metrics.names import counter_kind
from sweeper.store.jsonl import Record, lines_with
from sweeper.store.series.curves import renamed, sibling, spans

Counters = dict[str, float]  # `epoch`, `step` or both, in that order


def counters(values: Mapping[str, Any]) -> Counters:
    """Return the epoch and the step that a row's own values give."""
    found: Counters = {}
    for name, value in values.items():
        if (kind := counter_kind(str(name))) and type(value) in (int, float) and 0 <= value < 2**53:
            found[kind] = max(value, found.get(kind, 0))
    return dict(sorted(found.items()))


class Numbering:
    """Places each row at the step that its counters give. Steps never go back, and no value replaces another.

    So a row whose names the step has already goes to the next one, as when an epoch has a row for each batch.
    """

    def __init__(self) -> None:
        self.counted = False  # some row has had a counter
        self._step, self._names = 0, set[str]()
        self._all_names, self._repeated = set[str](), False
        # These are by a row's first name, since training and validation may each have a counter of their own.
        self._last: dict[str, int] = {}
        self._base: dict[str, int] = {}  # where 0 lies, for a counter that starts again with each epoch

    def place(self, values: Mapping[str, Any], at: Counters) -> int:
        """Return the step for a row. Pass it to `take` once the row is written."""
        return self._place(_names(values), _count(at))

    def take(self, step: int, values: Mapping[str, Any], at: Counters) -> None:
        self._take(step, _names(values), _count(at))

    def repeat(self, values: Mapping[str, Any], at: Counters, counts: Sequence[int]) -> list[int]:
        """Place and take more rows like the last one, at these counts, and return their steps."""
        names, counted = _names(values), counts if at else [None] * len(counts)
        return [self._take(self._place(names, count), names, count) for count in counted]

    def _place(self, names: list[str], count: int | None) -> int:
        least, first = self._step + (not self._names.isdisjoint(names)), names[0] if names else ""
        if count is None:
            return least
        if not self.counted and not self._repeated and self._all_names.isdisjoint(names):
            return count
        if count < self._last.get(first, 0):
            return max(least, self._step + count)
        return max(least, self._base.get(first, 0) + count)

    def _take(self, step: int, names: list[str], count: int | None) -> int:
        if not self.counted and not self._repeated:
            self._repeated = not self._all_names.isdisjoint(names)
            self._all_names.update(names)
        if count is not None:
            first = names[0] if names else ""
            if count < self._last.get(first, 0):
                self._base[first] = step - count
            self._last[first], self.counted = count, True
        if step != self._step:
            self._step, self._names = step, set()
        self._names.update(names)
        return step

    def resume(
        self,
        earlier: Sequence[Path],
        at: Counters,
        is_own: Callable[[Record], bool | None] = lambda row: True,
    ) -> Record | None:
        """Go on from the `earlier` logs' rows before `at`, and return the `resume` line. Return None without any.

        With no counter in `at`, all the rows are kept. `is_own` is False for another writer's row that is to be
        kept, and None for one that does not tell.
        """

        def reached(row: Record) -> bool | None:
            if not (own := is_own(row)):
                return own
            theirs = row.get("at") or counters(row["values"])
            if not (shared := [kind for kind in at if kind in theirs]):
                return None if at or theirs else False
            return [theirs[kind] for kind in shared] >= [at[kind] for kind in shared]

        if line := resume_line(earlier, reached):
            self._step, self._names = 0, set()
            for row in filter(is_own, kept_rows(earlier, line)):
                self.take(row["step"], row["values"], row.get("at") or counters(row["values"]))
        return line


def _names(values: Mapping[str, Any]) -> list[str]:
    return [name for name in values if not counter_kind(str(name))]


def _count(at: Counters) -> int | None:
    return int(at["step"] if "step" in at else at["epoch"]) if at else None


def resume_line(earlier: Sequence[Path], reached: Callable[[Record], bool | None]) -> Record | None:
    """Return the line by which a log continues the `earlier` ones, or None if it starts over.

    `reached` says whether a row lies at or after the point where the new attempt begins, and returns None for
    a row that does not tell. The curve is kept up to the first such row.
    """
    for log in reversed(earlier):
        origin: Record = {}
        latest: dict[str, Any] = {}
        last, is_before = 0, False
        for attempt, end, row in _rows(log, None):
            if verdict := reached(row):
                break
            origin, last = {"attempt": attempt, "offset": end}, max(last, row["step"])
            is_before |= verdict is not None
            latest = renamed(latest, row)
            latest |= row["values"]
        if is_before:
            return {"resume": origin, "from_step": last + 1, "latest": latest}
    return None


def kept_rows(earlier: Sequence[Path], resume: Record | None = None) -> Iterator[Record]:
    """Yield the rows that a `resume` line keeps. Without one, yield those of the last log that has any."""
    if resume:
        log, end = sibling(earlier[0], resume["resume"]["attempt"]), resume["resume"]["offset"]
        yield from (row for _, _, row in _rows(log, end))
    elif logs := [log for log in earlier if log.exists()]:
        yield from (row for _, _, row in _rows(logs[-1], None))


def _rows(log: Path, up_to: int | None) -> Iterator[tuple[str, int, Record]]:
    """Yield the rows of the curve that ends in `log`, each with its attempt and the offset of its end."""
    for path, start, end in spans(log, up_to):
        attempt = path.parent.name
        yield from ((attempt, offset, row) for offset, row in lines_with("values", path, start, end))
