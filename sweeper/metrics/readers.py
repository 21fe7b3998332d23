"""Runs a reader for each source of an attempt's metrics, while it is live or again afterwards.

What a run logs needs no reader: trial/recorder.py writes those rows. store/series/adding.py adds the sources up.
"""

import math
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sweeper.metrics.files import TableFiles
from sweeper.metrics.mlflow import Mlflow
from sweeper.metrics.printed import MOST_AT_ONCE, Printed
from sweeper.metrics.rows import Reader, Subject
from sweeper.metrics.tensorboard import Events
from sweeper.store import jsonl
from sweeper.store.attempt_context import AttemptContext
from sweeper.store.folder import AttemptDir, Folder
from sweeper.store.series import curves
from sweeper.store.series.adding import MetricSettings, needs_output

if TYPE_CHECKING:
    import psutil

_SEARCH_EVERY_S = 5.0
_READ_EVERY_S = 1.0
_READ_OUTPUT_EVERY_S = 0.09  # a little under the watcher's wait, so that a quiet run is read at each waking
_MOST_SHARE = 0.01  # of the time, for a reader that has much to look through


class Readers:
    """Reads a live attempt. Make it before the attempt starts, and call `close` and then `record` after its end."""

    def __init__(
        self,
        context: AttemptContext,
        settings: MetricSettings,
        config: dict[str, Any],
        has_secret: Callable[[bytes], bool] = lambda data: False,
    ) -> None:
        attempt = context.attempt
        self._subject = subject = Subject(
            attempt,
            attempt,
            settings,
            config,
            context.earlier,
            context.told_to_resume,
            context.elapsed,
            has_secret,
        )
        self._is_stacked = bool(context.stack)
        _record(subject, is_stacked=self._is_stacked)
        self._printed, self._events = Printed(subject), Events(subject)
        files = TableFiles(subject, Path(context.run_dir))
        files.follow(Path(f"{context.stop_file}.tables"), context.root)
        self._due_at: dict[Reader, float] = dict.fromkeys((self._events, Mlflow(subject), files), 0.0)
        self._search_at = self._output_at = 0.0
        if self._is_stacked:  # these sources do not say which member a number is of
            self._printed.wanted, self._due_at, self._search_at = False, {}, math.inf

    def poll(self, family: Sequence["psutil.Process"]) -> None:
        now = time.monotonic()
        if family and now >= self._search_at:
            self._search_at = now + _SEARCH_EVERY_S
            self._events.search(family)
        if now >= self._output_at:
            before = self._printed.offset
            self._printed.poll()
            is_behind = self._printed.offset - before == MOST_AT_ONCE
            self._output_at = now if is_behind else now + _READ_OUTPUT_EVERY_S
        for reader, due_at in self._due_at.items():
            if now >= due_at:
                began = time.thread_time()
                reader.poll()
                self._due_at[reader] = now + min(
                    30, max(_READ_EVERY_S, (time.thread_time() - began) / _MOST_SHARE)
                )

    def learn(self, names: Mapping[str, Collection[str]]) -> None:
        """Stop reading the output once the other sources' `names` make it needless."""
        if self._printed.wanted and not needs_output(names, self._subject.settings):
            self._printed.wanted = False

    def close(self, finished: bool) -> None:
        with ExitStack() as stack:  # each is closed, even if the disk is full
            for reader in (self._printed, *self._due_at):
                stack.callback(reader.close, finished)

    def record(self, progress: curves.Progress) -> None:
        _record(self._subject, progress, self._is_stacked)


def read_again(
    folder: Folder, run_id: str, attempts: Sequence[str], settings: MetricSettings, into: Folder
) -> None:
    """Read the output and the tables that a run's attempts left. The other sources depend on no setting."""
    lineage = [folder.attempt(run_id, name) for name in attempts]
    progress = curves.Progress()
    for count, attempt in enumerate(lineage, 1):
        subject = _read_attempt(
            lineage[:count],
            into.attempt(run_id, attempt.path.name),
            settings,
            folder.run_dir(run_id) if attempt is lineage[-1] else None,
        )
        own = curves.Logs(attempt, settings, subject.into).progress()
        progress = own if own.step is not None or own.latest else progress
        _record(subject, progress)


def _read_attempt(
    lineage: Sequence[AttemptDir], into: AttemptDir, settings: MetricSettings, run_dir: Path | None
) -> Subject:
    attempt, before = lineage[-1], jsonl.read_json(lineage[-1].reading) or {}
    returned = next(jsonl.lines_with("returned", attempt.metrics, 0, None), (0, {}))[1]
    seconds = before.get("seconds") or returned.get("t", 0.0)
    size = attempt.output.stat().st_size if attempt.output.exists() else 0
    subject = Subject(
        attempt,
        into,
        settings,
        jsonl.read_json(attempt.config) or {},
        [one.path.name for one in lineage[:-1]],
        before.get("told_to_resume", False),
        # The output has no times, so they are estimated from how much of it has been read.
        lambda: seconds * printed.offset / size if size and printed.wanted else seconds,
    )
    printed = Printed(subject)
    if before.get("stacked"):
        return subject
    for _ in range(0, size, step := size // 1000 + 64):
        printed.poll(step)
    printed.close()
    files = TableFiles(subject, run_dir)
    files.replay(lineage)
    files.close(finished=bool(returned))
    return subject


def _record(subject: Subject, progress: curves.Progress | None = None, is_stacked: bool = False) -> None:
    record = vars(subject.settings) | {"told_to_resume": subject.told_to_resume, "stacked": is_stacked}
    if progress:
        record |= {
            "seconds": subject.clock(),
            "step": progress.step,
            "metrics": progress.latest,
            "sources": progress.sources,
        }
    jsonl.write_json(subject.into.reading, record)
