"""Derives a finished run's metrics again, when the sweep's settings are not those that it was read with.

The run's own folder is never changed. The new logs go to `.derived/`, or to a temporary folder if the sweep's
cannot be written.
"""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from sweeper.store import grids, jsonl
from sweeper.store.folder import Folder
from sweeper.store.series import curves
from sweeper.store.series.adding import MetricSettings

_VERSION = 2  # raise it when the readers change, so that nothing derived by older ones is used
_HEAD_BYTES = 1 << 16


class Derived:
    def __init__(self, folder: Folder, settings: MetricSettings) -> None:
        self._folder, self._settings = folder, settings
        self._known: dict[tuple[str, str], Folder | None] = {}

    def of(
        self, run_id: str, attempts: Sequence[str], metrics: Collection[str] | None = None
    ) -> Folder | None:
        """Return a folder with the run's metrics derived again, or None if its own logs are as good.

        `metrics` are the names that the journal has for a run that has ended.
        """
        if not attempts:
            return None
        key = run_id, attempts[-1]
        if key in self._known:
            return self._known[key]
        found = None
        if self._is_outdated(run_id, attempts, metrics):
            try:
                found = self._derive(self._folder.derived, run_id, attempts)
            except OSError:
                found = self._derive(Path(self._scratch.name), run_id, attempts)
        if metrics is not None:  # it has ended, so the answer will not change
            self._known[key] = found
        return found

    @cached_property
    def _scratch(self) -> "tempfile.TemporaryDirectory[str]":
        return tempfile.TemporaryDirectory(prefix="sweeper-derived-")

    @cached_property
    def _others(self) -> list[MetricSettings]:
        """Return the other settings that the folder has had. Most have had none, and then no run is looked at."""
        had = map(_settings_of, grids.paths(self._folder))
        return [settings for settings in had if settings != self._settings]

    def _is_outdated(self, run_id: str, attempts: Sequence[str], metrics: Collection[str] | None) -> bool:
        settings = self._settings
        if not self._others and (metrics is None or self._suffice(metrics)):
            return False
        lineage = [self._folder.attempt(run_id, name) for name in attempts]
        last = jsonl.read_json(lineage[-1].reading)
        if last is None:  # a release that did not keep its settings read it, or it has not begun
            if not lineage[-1].output.exists():
                return False
            if any(replace(one, metric=settings.metric) != settings for one in self._others):
                return True
            if metrics is not None and self._suffice(metrics):
                return False
            return not self._suffice(curves.Logs(lineage[-1], settings).progress().latest)
        is_over = metrics is not None or "sources" in last
        used = map(MetricSettings.used_by, lineage if is_over else lineage[-1:])
        return any(one and one != settings for one in used)

    def _suffice(self, metrics: Collection[str]) -> bool:
        wanted = self._settings.wanted
        return not wanted.isdisjoint(metrics) if wanted else bool(metrics)

    def _derive(self, under: Path, run_id: str, attempts: Sequence[str]) -> Folder:
        lineage = [self._folder.attempt(run_id, name) for name in attempts]
        # The sizes tell when more has arrived from another machine.
        sizes = [_size(log) for one in lineage for log in (one.output, one.file_rows, one.metrics)]
        state = json.dumps([_VERSION, vars(self._settings), run_id, list(attempts), sizes])
        target = Folder(under / hashlib.sha256(state.encode()).hexdigest()[:20])
        if not target.path.exists():
            from sweeper.metrics.readers import read_again  # most readers of a folder never need it

            partial = Folder(under / f"{os.urandom(6).hex()}.partial")
            partial.path.mkdir(parents=True)
            try:
                read_again(self._folder, run_id, attempts, self._settings, partial)
                with suppress(OSError):  # another reader got there first
                    partial.path.rename(target.path)
            finally:
                shutil.rmtree(partial.path, ignore_errors=True)
        return target


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _settings_of(grid: Path) -> MetricSettings:
    """Return a grid's settings. They come before its runs, which would take far longer to parse."""
    with open(grid, "rb") as file:
        head = file.read(_HEAD_BYTES).decode(errors="replace")
    try:
        return MetricSettings.of(json.JSONDecoder().raw_decode(head.partition('"settings": ')[2])[0])
    except ValueError:
        return MetricSettings.of((jsonl.read_json(grid) or {}).get("settings", {}))
