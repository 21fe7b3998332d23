"""Writes the metrics that were read from a run's output or event files, in the format of store/curves.py."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sweeper.store.jsonl import Appender

_MOST_NAMES = 500  # the latest value of each is in every heartbeat


class RowLog:
    """Creates its file with the first line. The sweep's `metric` is kept however many names came before it."""

    def __init__(self, path: Path, started: float, metric: str | None, earlier: Sequence[str]) -> None:
        self._path, self._metric = path, metric
        self._began = time.monotonic() - (time.time() - started)
        self.earlier = [path.parent.parent / name / path.name for name in earlier]  # oldest first
        self.names: set[str] = set()
        self._t = 0.0
        self._log: Appender | None = None

    def admit(self, values: dict[str, float]) -> dict[str, float]:
        """Return the values whose names there is room for."""
        for name in values:
            if len(self.names) < _MOST_NAMES or name == self._metric:
                self.names.add(name)
        return {name: value for name, value in values.items() if name in self.names}

    def write(self, logged_at: float | None = None, /, **line: Any) -> None:
        """Append a line. `logged_at` is its time by the wall clock, for one that is read later than it was made."""
        now = time.monotonic() - self._began
        t = now if logged_at is None else now - (time.time() - logged_at)
        self._t = max(t, self._t) if 0 <= t <= now else now  # a script may give a row any time that it likes
        self._log = self._log or Appender(self._path)
        self._log.append({"t": round(self._t, 4), **line})

    def close(self) -> None:
        if self._log:
            self._log.close()
