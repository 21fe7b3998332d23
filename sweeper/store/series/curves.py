"""Reads an attempt's metrics log, and joins a run's attempts into one curve.

A run's curve is its parent attempt's rows up to the checkpoint that it resumed from, then its own.
store/schema.py describes the log's lines.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from sweeper.metrics.names import counter_kind
from sweeper.store import jsonl
from sweeper.store.folder import AttemptDir, Folder
from sweeper.store.series.adding import LOGGED, SOURCES, MetricSettings, add_up
from sweeper.store.series.adding import SUMMARIES as SUMMARIES
from sweeper.store.series.adding import plain_name as plain_name
from sweeper.store.series.columns import Curve as Curve
from sweeper.store.series.columns import Table
from sweeper.store.series.columns import renamed as renamed


@dataclass
class Progress:
    """Holds what one attempt's log says so far."""

    step: int | None = None  # the last step reached
    finished: int | None = None  # how many steps are over
    finished_at: float | None = None
    total_steps: int | None = None
    first_step: int = 0
    resumable: bool = False
    saved_step: int | None = None
    saved_at: float = 0.0
    latest: dict[str, Any] = field(default_factory=dict)
    logged: bool = False  # it has rows, and not only a returned value
    writers: dict[str, str] = field(default_factory=dict)  # by name: the file, folder or MLflow run
    given_up: set[str] = field(default_factory=set)  # the names that several writers have used
    counter: str = ""  # `step` or `epoch`, if the rows' steps come from one that was read with them
    # Once the sources are added up, these are each name's source and the one whose steps count.
    sources: dict[str, str] = field(default_factory=dict)
    lead: str = LOGGED
    returned: bool = False
    stopped: bool = False
    raised: dict[str, str] | None = None
    gpu_bytes: int = 0
    peak_gpu_bytes: int = 0
    old_schedule: str = ""

    def update(self, lines: list[jsonl.Record]) -> None:
        for line in lines:
            if "values" in line:
                self.step = max(self.step or 0, line["step"])
                if "tags" in line:
                    self.given_up.update(line["rename"])
                    self.latest, self.writers = renamed(self.latest, line), renamed(self.writers, line)
                if "from" in line:
                    self.writers.update(dict.fromkeys(line["values"], line.get("file", line["from"])))
                if "at" in line:
                    self.counter = max(self.counter, *line["at"])
                self.latest.update(line["values"])
                self.logged = self.logged or bool(line["values"])
                if self.total_steps is None and self.step + 1 != self.finished:
                    self.finished, self.finished_at = self.step + 1, line["t"]
            elif "finished" in line:
                self._finish(line["finished"], line["t"])
            elif "loop" in line:
                self.total_steps, self.resumable = line["loop"], line["resumable"]
                self._finish(line["first"], line["t"])
            elif "resume" in line:
                self.first_step = self.saved_step = line["from_step"]
                self.step, self.latest = None, dict(line["latest"])
                self.logged = bool(self.latest)
            elif "gpu" in line:
                self.gpu_bytes, self.peak_gpu_bytes = line["gpu"]
            elif "raised" in line:
                self.raised = line["raised"]
            elif "old_schedule" in line:
                self.old_schedule = line["old_schedule"]
            elif "stopped" in line:
                self.stopped = True
            elif "checkpoint" in line and not line["last"]:
                self.saved_step, self.saved_at = line["checkpoint"], line["t"]
            elif "returned" in line:
                self.returned = True
                self.latest.update(line["returned"])

    def _finish(self, count: int, t: float) -> None:
        self.finished, self.finished_at = count, t
        if count:
            self.step = max(self.step or 0, count - 1)


class Logs:
    """Follows the logs of all an attempt's sources. Those that were `derived` again replace their originals."""

    def __init__(
        self, attempt: AttemptDir, settings: MetricSettings, derived: AttemptDir | None = None
    ) -> None:
        self._settings = settings
        self._followers = {source: jsonl.Follower(log) for source, log in _logs(attempt, derived).items()}
        self._own = {source: Progress() for source in SOURCES}

    @property
    def names(self) -> dict[str, list[str]]:
        return {
            source: [*own.latest, *own.given_up] if own.logged else [] for source, own in self._own.items()
        }

    def progress(self) -> Progress:
        """Read what is new, and return the sum of the sources."""
        for source, follower in self._followers.items():
            for lines in follower.batches():
                self._own[source].update(lines)
        sources, lead = add_up(self.names, self._settings)
        sources = {name: source for name, source in sources.items() if name in self._own[source].latest}
        logged = self._own[LOGGED]
        latest = {name: self._own[source].latest[name] for name, source in sources.items()}
        returned = {name: value for name, value in logged.latest.items() if not logged.logged}
        place = logged if logged.total_steps is not None or self._own[lead].step is None else self._own[lead]
        return replace(
            logged,
            step=place.step,
            finished=place.finished,
            finished_at=place.finished_at,
            counter=place.counter,
            latest=latest | returned,
            writers={name: self._own[source].writers.get(name, "") for name, source in sources.items()},
            sources=sources | dict.fromkeys(returned, LOGGED),
            lead=LOGGED if place is logged else lead,
        )


def _logs(attempt: AttemptDir, derived: AttemptDir | None) -> dict[str, Path]:
    logs = dict(zip(SOURCES, attempt.row_logs, strict=True))
    again = (derived.printed, derived.from_files) if derived else ()
    return {source: next((one for one in again if one.name == log.name), log) for source, log in logs.items()}


def progress(attempt: AttemptDir, metric: str | None = None, derived: AttemptDir | None = None) -> Progress:
    return Logs(attempt, _settings(derived or attempt, metric), derived).progress()


def _settings(attempt: AttemptDir, metric: str | None) -> MetricSettings:
    settings = MetricSettings.used_by(attempt) or MetricSettings()
    return replace(settings, metric=metric or settings.metric)


def table(
    folder: Folder,
    run_id: str,
    attempts: Sequence[str],
    metric: str | None = None,
    derived: Folder | None = None,
    followed: "dict[Path, Rows] | None" = None,
) -> Table:
    """Return the sum of a run's sources, with each step once. `attempts` are its attempts' names, oldest first.

    `metric` is the sweep's. If the leading source tells the epoch, that is the column `epoch`. Pass the same
    `followed` again to read only what the logs have gained; the earlier table then changes too.
    """
    followed = {} if followed is None else followed
    for name in reversed(attempts):
        attempt, again = folder.attempt(run_id, name), derived.attempt(run_id, name) if derived else None
        logs = _logs(attempt, again).items()
        own = {source: followed.setdefault(log, Rows(log)).table() for source, log in logs}
        # An attempt that died before it logged or resumed anything says nothing about the run.
        if any(one.columns for one in own.values()):
            return _sum(own, _settings(again or attempt, metric))
    return Table()


class Rows:
    """Follows the rows that lead up to the end of one log."""

    def __init__(self, log: Path) -> None:
        self._log, self._table = log, Table()
        self._follower: jsonl.Follower | None = None

    def table(self) -> Table:
        lines = self._follower.read() if self._follower else []
        if self._follower and not any("resume" in line for line in lines):
            self._table.extend(self._log.parent.name, lines)
        elif self._log.exists():
            self._table = Table()
            for path, start, end in spans(self._log):
                self._follower = jsonl.Follower(path, start)
                for lines in self._follower.batches(end):
                    self._table.extend(path.parent.name, lines)
        self._table = self._table.in_order()
        return replace(self._table, columns=dict(self._table.columns))


def _sum(own: dict[str, Table], settings: MetricSettings) -> Table:
    sources, lead = add_up({source: [*one.columns, *one.given_up] for source, one in own.items()}, settings)
    sources = {name: source for name, source in sources.items() if name in own[source].columns}
    found = own[lead]
    if sources != dict.fromkeys(found.columns, lead):
        found = Table()
        for source in sorted(own, key=lambda source: source == lead):  # the lead's times are the ones kept
            found.take(own[source], [name for name in sources if sources[name] == source])
        found = found.in_order()
        found.columns = {name: found.columns[name] for name in sources}
    if epoch := next((name for name in own[lead].columns if counter_kind(name) == "epoch"), None):
        found.columns.setdefault("epoch", own[lead].columns[epoch])
    return found


def spans(log: Path, up_to: int | None = None) -> list[tuple[Path, int, int | None]]:
    """Return the stretches of logs that lead up to the end of this one, oldest first, with their offsets.

    Each starts after its log's `resume` line: what an attempt logged before its loop, its parent logged too.
    """
    parts: list[tuple[Path, int, int | None]] = []
    while resumes := list(jsonl.lines_with("resume", log, 0, up_to)):
        start, line = resumes[-1]
        parts.append((log, start, up_to))
        if not line["resume"]:
            return parts[::-1]
        log, up_to = sibling(log, line["resume"]["attempt"]), line["resume"]["offset"]
    return [(log, 0, up_to), *reversed(parts)]


def sibling(log: Path, attempt: str) -> Path:
    """Return the same log of another attempt at the run."""
    return AttemptDir(log.parent).sibling(attempt).path / log.name
