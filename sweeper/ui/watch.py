"""Follows one sweep's folder for the live page, and does again only the work that a change calls for."""

import json
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sweeper.app.show import describe
from sweeper.errors import SweeperError
from sweeper.report.figures import explorer
from sweeper.report.figures.series import DOLLARS, TIME
from sweeper.report.ranking.leaderboard import ranked
from sweeper.store import leases
from sweeper.store.folder import Folder
from sweeper.store.results import Results, RunResult
from sweeper.ui.backends import Backends
from sweeper.ui.curves import LiveCurves
from sweeper.ui.page import LivePage, log_of, macro
from sweeper.ui.stamp import digest, news

# Without news, an active sweep is still read this often: a bill grows, and a controller can die, with no file changing.
_TICK_S, _TICK_S_PER_RUN = 3, 0.003
_TICKS_PER_RANKING = 10  # its tables have the steps and costs of running runs
# These always show the newest state. Any other section that is slow to make is made less often.
_URGENT = {"status", "best", "curves", "now", "tables", "log"}
_REST_PER_SECOND_OF_WORK = 20
_LONGEST_REST_S = 30
_UNNOTICED_S = 0.05


@dataclass(frozen=True)
class Section:
    text: str  # JSON, with `html` and `data`
    digest: str
    basis: object  # what it was made from
    rests_until: float


class Watch:
    """Serves one sweep to any number of pages. Its `Results` change in place, so one request has them at a time."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self._lock = threading.Lock()
        self.backends = Backends(folder)
        self._header: object = None
        self._forget()

    def _forget(self) -> None:
        self._results: Results | None = None
        self._curves: LiveCurves | None = None
        self._page: LivePage | None = None
        self._page_basis: object = None
        self._stamp, self._tick_s = "", 0.0
        self._open_logs: deque[Path] = deque(maxlen=8)
        self._sections: dict[tuple[str, str], Section] = {}

    def stamp(self) -> str:
        """Return a text that changes whenever the page is to be brought up to date."""
        return digest(
            repr((news(self.folder, set(self._open_logs.copy())), self._tick(), self.backends.status))
        )

    def _tick(self) -> float:
        return self._tick_s and time.time() // self._tick_s

    @contextmanager
    def results(self) -> Iterator[Results]:
        """Yield the folder as it is now."""
        with self._lock:
            stamp = self.stamp()  # taken first, so that a change during the reading is not missed
            if stamp != self._stamp or not self._results:
                header = self.folder.header() if self.folder.exists() else {}
                if header.get("created") != self._header:  # it was deleted, and maybe begun anew
                    self._forget()
                self._results = Results(self.folder, since=self._results)
                self._curves = LiveCurves(self._results, self._curves)
                self._stamp, self._header = stamp, header.get("created")
                has_jobs = self.backends.status and self.backends.status.lines
                is_active = self._results.running or has_jobs or leases.unsettled(self.folder)
                self._tick_s = _TICK_S + _TICK_S_PER_RUN * len(self._results.runs) if is_active else 0
                self.backends.ask()
            yield self._results

    def sections(self, shown: dict[str, str], run_id: str) -> str:
        """Return JSON with those of the named sections whose digest is not the one given, and the folder's stamp.

        The stamp is empty if a slow section is behind, so that the page asks again.
        """
        with self.results() as results:
            found = {name: self._section(results, name, run_id, not shown[name]) for name in shown}
            is_behind = any(one.basis != self._basis(results, name) for name, one in found.items())
            changed = ",".join(
                f'{json.dumps(name)}:["{one.digest}",{one.text}]'
                for name, one in found.items()
                if one.digest != shown[name]
            )
            return f'{{"stamp":"{"" if is_behind else self._stamp}","sections":{{{changed}}}}}'

    def series(
        self, run_ids: Sequence[str], metric: str, over: str, most_points: int, window: Sequence[float]
    ) -> dict[str, Any]:
        with self.results():
            curves = self._curves
            assert curves is not None
            return {
                one: explorer.series(
                    curves.read(one, over in (TIME, DOLLARS)), metric, [over], most_points, window
                )
                for one in run_ids
                if one in curves.runs
            }

    def run(self, run_id: str) -> RunResult:
        """Return a run of the `results` that the caller holds."""
        if self._curves is None or run_id not in self._curves.runs:
            raise SweeperError(f"{self.folder.name} has no run {run_id} in its grid.")
        return self._curves.runs[run_id]

    def _basis(self, results: Results, name: str) -> object:
        """Return something that is equal for as long as a section stays the same."""
        if name in ("status", "now", "run", "log"):
            return self._stamp
        history, live = results.history, results.live.get("attempts", {}).values()
        # Which metrics have curves is known from a run's second step on.
        metrics = {(name, bool(one["step"])) for one in live for name in one["metrics"]}
        clock = self._tick() // _TICKS_PER_RANKING
        sessions = [(one.name, one.outcome) for one in results.present]
        return len(history.changed), results.grid_file, len(history.steering.names), sessions, metrics, clock

    def _current_page(self, results: Results) -> LivePage:
        """Return the report's page. A heartbeat alone does not call for a new ranking."""
        basis = self._basis(results, "best")
        if self._page is None or basis != self._page_basis:
            assert self._curves is not None
            self._page, self._page_basis = LivePage(results, ranked(results), self._curves), basis
        return self._page

    def _section(self, results: Results, name: str, run_id: str, is_opened: bool) -> Section:
        run = self._curves.runs.get(run_id) if self._curves is not None else None
        basis = self._basis(results, name)
        key = (name, f"{run_id} {run and run.state}" if name in ("run", "log") else "")
        known = (
            None if is_opened and key[1] else self._sections.get(key)
        )  # `pull` and `clean` change only files
        if known and (known.basis == basis or time.monotonic() < known.rests_until):
            return known
        page, began = self._current_page(results), time.monotonic()
        html, data = self._render(results, page, name, run_id), page.data(name)
        text = json.dumps({"html": html, "data": data}, separators=(",", ":"))
        work_s = 0 if name in _URGENT else time.monotonic() - began - _UNNOTICED_S
        rest_s = min(_REST_PER_SECOND_OF_WORK * work_s, _LONGEST_REST_S)
        self._sections[key] = Section(text, digest(text), basis, began + rest_s)
        return self._sections[key]

    def _render(self, results: Results, page: LivePage, name: str, run_id: str) -> str:
        if name in ("status", "now"):
            return macro(f"{name}_section")(results, page.ranking, self.backends.status)
        if name in ("run", "log"):
            try:
                run = self.run(run_id)
            except SweeperError as error:
                return macro("trouble")(str(error)) if name == "run" else ""
            if name == "log":
                self._open_logs.extend(results.attempt_dir(one).output for one in run.attempts[-1:])
                return macro("log")(run, *log_of(results, run))
            return macro("run")(run, describe(results, run), page.ranking)
        return page.html(name)
