"""Reads an attempt's metrics log, and joins a run's attempts into one curve.

A run's curve is its parent attempt's rows up to the checkpoint that it resumed from, then its own.
docs/folder.md describes the log's lines.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from sweeper.store import jsonl
from sweeper.store.columns import Curve as Curve
from sweeper.store.columns import Table
from sweeper.store.folder import AttemptDir, Folder

SUMMARIES = ("min", "max", "mean", "first", "last")


def plain_name(metric: str) -> str:
    """Return `acc` for `acc.max`, which is W&B's name for a summary of it. Other names stay as they are."""
    name, _, kind = metric.rpartition(".")
    return name if name and kind in SUMMARIES else metric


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
    logged: bool = False  # it has metrics of its own, so what it printed does not count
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

    def or_else(self, *others: "Progress") -> "Progress":
        """Return a copy that, if the run has logged no metrics, uses those of the first of `others` to have any."""
        other = next((one for one in others if one.step is not None), None)
        if self.logged or other is None:
            return replace(self, latest=dict(self.latest))
        place = other if self.step is None else self
        where = {"step": place.step, "finished": place.finished, "finished_at": place.finished_at}
        return replace(self, latest=other.latest | self.latest, **where)  # type: ignore[arg-type]

    def _finish(self, count: int, t: float) -> None:
        self.finished, self.finished_at = count, t
        if count:
            self.step = max(self.step or 0, count - 1)


def progress(attempt: AttemptDir) -> Progress:
    found = []
    for log in attempt.row_logs:
        found.append(Progress())
        for lines in jsonl.Follower(log).batches():
            found[-1].update(lines)
        if found[-1].logged:
            break
    return found[0].or_else(*found[1:])


def table(folder: Folder, run_id: str, attempts: Sequence[str], metric: str | None = None) -> Table:
    """Return a run's metrics with each step once. `attempts` are its attempts' names, oldest first.

    They come from the first of its logs that has any. If that lacks the sweep's `metric`, a later one supplies it.
    """
    wanted = {metric, plain_name(metric)} if metric else set()
    for name in reversed(attempts):
        found = Table()
        for log in folder.attempt(run_id, name).row_logs:
            only = wanted if found.columns else None
            for path, start, end in spans(log):
                for lines in jsonl.Follower(path, start).batches(end):
                    found.extend(path.parent.name, lines, only)
            if found.columns and (not wanted or not wanted.isdisjoint(found.columns)):
                break
        # An attempt that died before it logged or resumed anything says nothing about the run.
        if found.columns:
            return found.in_order()
    return Table()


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
