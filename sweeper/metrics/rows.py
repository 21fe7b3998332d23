"""Writes what a reader finds as a log of rows, in the format of store/series/curves.py."""

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from sweeper.metrics.names import counter_kind, words
from sweeper.metrics.writers import Names, stable
from sweeper.nested import flatten
from sweeper.store.folder import AttemptDir
from sweeper.store.jsonl import Appender, Record
from sweeper.store.series.adding import MetricSettings, plain_name
from sweeper.store.series.numbering import Counters, Numbering, counters, kept_rows, resume_line

_MOST_NAMES = 500  # the latest value of each is in every heartbeat

Values = dict[str, float]


class Reader(Protocol):
    """Reads one source of metrics into its log."""

    def poll(self) -> None:
        """Read some of what is new."""

    def close(self, finished: bool) -> None:
        """Read all the rest. Unless the run `finished`, a last line may have been cut short."""


@dataclass
class Subject:
    """Describes the attempt that is being read."""

    attempt: AttemptDir  # what it left
    into: AttemptDir  # where the rows go
    settings: MetricSettings = field(default_factory=MetricSettings)
    config: dict[str, Any] = field(default_factory=dict)
    earlier: Sequence[str] = ()  # the run's earlier attempts, oldest first
    told_to_resume: bool = False
    clock: Callable[[], float] = lambda: 0.0  # seconds into the attempt
    has_secret: Callable[[bytes], bool] = lambda data: False

    @property
    def echoes(self) -> set[tuple[str, float]]:
        """Return the names and values by which a program would repeat its config."""
        return {
            (name, value)
            for key, value in flatten(self.config).items()
            for name in (key, key.rpartition(".")[2], key.replace("-", "_"))
            if type(value) in (int, float) and name != self.metric
        }

    @property
    def metric(self) -> str | None:
        return self.settings.metric and plain_name(self.settings.metric)


def position(values: Mapping[str, Any]) -> Counters:
    """Return the counters among a row's values. In reinforcement learning, the timesteps are the step."""
    found = counters(values)
    for name, value in values.items():
        if "timesteps" in words(name) and words(name) & {"total", "num"} and 0 <= value < 2**53:
            return found | {"step": value}
    return found


class RowLog:
    """Gives rows their names and steps, and joins them to an earlier attempt's. Its first row creates the file.

    A `writer` is a file, a folder of event files or an MLflow run, as a path.
    """

    def __init__(self, path: Path, subject: Subject) -> None:
        self._path, self._subject, self._metric = path, subject, subject.metric
        self._earlier = [path.parent.parent / name / path.name for name in subject.earlier]
        self.tags: set[str] = set()  # the names so far, as their writers gave them
        self._names = Names()
        self._numberings: dict[str, Numbering] = {}
        self._same: dict[str, str] = {}  # by writer, the earlier attempt's writer that it continues
        self._may_resume = bool(self._earlier)
        self._t = 0.0
        self._renames: dict[str, str] = {}  # for the next row
        self._log: Appender | None = None

    def add(
        self,
        values: Values,
        at: Counters,
        writer: str = "",
        t: float | None = None,
        whole: bool = False,
        goes_on: bool = True,
        file: str = "",
    ) -> int | None:
        """Write a row at the step that its counters give, or else at the next one, and return that step.

        `whole` says that the writer holds one summary. Without `goes_on`, it has begun again from its first row.
        `file` is where the row is from, which may be a later copy of the writer.
        """
        is_first = not self.tags
        if not (values := self._admit(values)):
            return None
        if self._may_resume and (at or (is_first and goes_on and self._subject.told_to_resume)):
            self._may_resume = not at
            own, is_own = self._earlier_writer(writer, values)
            numbering = Numbering()
            if self._resume(numbering.resume(self._earlier, at, is_own), writer, own):
                self._numberings[own] = numbering
        writer = self._same.get(writer, writer)
        numbering = self._numberings.get(writer) or self._numberings.setdefault(writer, Numbering())
        step = numbering.place(values, at)
        numbering.take(step, values, at)
        self._write(step, values, writer, t, whole, at, file)
        return step

    def repeat(self, values: Values, at: Counters, rows: list[str], counts: list[int] | None) -> None:
        """Write rows like the last one that was added, which had no writer. Each is the JSON of its own fields."""
        assert self._log
        counts = counts or [int(at.get("step", at.get("epoch", 0)))] * len(rows)
        steps = self._numberings[""].repeat(values, at, counts)
        self._t = self._subject.clock()
        start = f'{{"t":{round(self._t, 4)},"step":'
        self._log.append_lines(
            "".join([f"{start}{step},{row}}}\n" for step, row in zip(steps, rows, strict=True)])
        )

    def add_at(self, step: int, values: Values, writer: str = "", logged_at: float | None = None) -> None:
        """Write a row that has its own step. `logged_at` is its time by the wall clock."""
        # Tags may count steps differently, so each is compared with itself, when it first comes.
        self._may_resume &= self.tags.isdisjoint(values)
        if not (values := self._admit(values)):
            return
        if self._may_resume:
            own, is_own = self._earlier_writer(writer, values)

            def reached(row: Record) -> bool | None:
                has_tag = any(
                    name == tag or name.endswith(f"/{tag}") for name in row["values"] for tag in values
                )
                return is_own(row) and row["step"] >= step if has_tag else None

            self._may_resume = not self._resume(resume_line(self._earlier, reached), writer, own)
        t = None if logged_at is None else self._subject.clock() - (time.time() - logged_at)
        self._write(max(0, step), values, self._same.get(writer, writer), t)

    def add_plain(self, step: int, values: Values) -> None:
        """Add values to a step that has been written."""
        self._write(step, self._admit(values), "", None)

    def rename(self, old: str, new: str) -> None:
        """Give the values so far another name, as of the next row."""
        self._renames[old] = new

    def keep_earlier(self) -> None:
        """Take over the earlier attempt's rows whole."""
        self._resume(resume_line(self._earlier, lambda row: False), "", "")

    def close(self) -> None:
        if self._log:
            self._log.close()

    def _admit(self, values: Values) -> Values:
        """Return the values whose names there is room for. The sweep's metric always has room."""
        if values.keys() <= self.tags:
            return values
        for name in values:
            if len(self.tags) < _MOST_NAMES or name == self._metric:
                self.tags.add(name)
        return {name: value for name, value in values.items() if name in self.tags}

    def _earlier_writer(
        self, writer: str, tags: Collection[str]
    ) -> tuple[str, Callable[[Record], bool | None]]:
        """Return the earlier attempt's writer that this one may continue, and a test for that one's rows.

        After a restart a writer often has a new folder. The rows of other folds are kept.
        """
        if not writer:
            return "", lambda row: True
        results = {tag for tag in tags if not counter_kind(tag)}
        rivals = {
            row.get("from", ""): None
            for row in kept_rows(self._earlier)
            if not results.isdisjoint(row.get("tags", ()) if "from" in row else row["values"])
        }
        alike = [one for one in rivals if one == writer] or [
            one for one in rivals if stable(one) == stable(writer)
        ]
        own = next(iter(alike or rivals)) if len(alike or rivals) == 1 else writer
        is_own = dict.fromkeys(rivals, False) | {own: True}
        return own, lambda row: is_own.get(row.get("from", ""))

    def _resume(self, line: Record | None, writer: str, own: str) -> bool:
        if line:
            self._same[writer], self._names = own, Names()
            for row in kept_rows(self._earlier, line):
                tags = row.get("tags", ()) if "from" in row else row["values"]
                self._names.add(row.get("from", ""), tags, row.get("whole", False))
            self._append({"t": round(self._t, 4), **line})
        return line is not None

    def _write(
        self,
        step: int,
        values: Values,
        writer: str,
        t: float | None,
        whole: bool = False,
        at: Counters | None = None,
        file: str = "",
    ) -> None:
        now = self._subject.clock()
        self._t = max(t, self._t) if t is not None and 0 <= t <= now else now  # a script may give any time
        line: Record = {"t": round(self._t, 4), "step": step, "values": values}
        if at:
            line["at"] = at
        if file and file != writer:
            line["file"] = file
        if self._renames:
            line |= {"tags": [], "rename": self._renames}
            self._renames = {}
        if writer:
            line["from"] = writer
            if tags := self._names.unknown(writer, values):
                line |= {"tags": tags, "rename": self._names.add(writer, tags, whole), "whole": whole}
            line["values"] = {self._names.of(writer, tag): value for tag, value in values.items()}
        self._append(line)

    def _append(self, line: Record) -> None:
        self._log = self._log or Appender(self._path)
        self._log.append(line)
