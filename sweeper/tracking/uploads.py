"""Brings single runs up to date in W&B. A run counts as sent only once the server says that it has it."""

import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import replace

from sweeper.model import State
from sweeper.store import jsonl
from sweeper.store.folder import Folder
from sweeper.store.results import Results, RunResult
from sweeper.tracking import account, content, overview, server
from sweeper.tracking.open_run import OpenRun, delete_offline
from sweeper.tracking.server import Deleted, RemoteRun, Trouble

_CLOSING_AT_ONCE = 6  # W&B limits requests by project
# The server may take a moment to count the rows that it was sent, and longer to show their summary.
_CONFIRM_WAITS_S, _CHECKS_FOR_ROWS = (0, 0.5, 1.5, 3, 5, 10), 3


class Uploads:
    """Tracks each run's upload. Methods that reach the server raise `Trouble`, and may be called again."""

    def __init__(
        self,
        folder: Folder,
        place: account.RunGroup,
        mode: str,
        say: Callable[[str], None],
        progress: Callable[[], None],
    ) -> None:
        self.place, self.online, self._syncing = place, mode != "offline", mode == "sync"
        self._say, self._progress = say, progress
        # This cache spares a resumed sweep one request for each old run. A sync asks about them all.
        where = {key: value for key, value in vars(place).items() if key != "redone"}
        cache = folder.wandb / f"sent-{content.stamp([self.online and account.base_url(), where])}.jsonl"
        self.cached = {line.get("run"): line.get("stamp") for line in jsonl.read(cache)}
        self.sent = {} if self._syncing else dict(self.cached)  # stamps, by run id
        self._cache = jsonl.Appender(cache)
        self.open: dict[str, OpenRun] = {}
        self.failures: Counter[str] = Counter()
        self.uploaded: set[str] = set()
        self.outdated: set[str] = set()  # runs that W&B has more of than this copy of the folder
        self._deleted: set[str] = set()
        self._logged: set[str] = set()
        self._closing: dict[Future[None], tuple[str, str]] = {}
        self._pool = ThreadPoolExecutor(_CLOSING_AT_ONCE)

    def send(self, results: Results, run: RunResult) -> None:
        """Send a run. A running one is left open, and any other is closed in the background: see `collect`."""
        if any(run.id == run_id for run_id, _ in self._closing.values()):
            return
        self.collect(_CLOSING_AT_ONCE - 1)
        summary = content.summary(results, run)
        stamp = summary[content.STAMP]
        if run.id in self._deleted:
            self._note(run.id, stamp)
            return
        held = server.held(self.place, run.id) if self.online and run.id not in self.open else None
        if held and held.summary.get(content.STAMP) == stamp:
            rows = content.rows(results, run, content.extras(results, run))
            if sum(step > held.last_step for step in rows) <= held.rows_not_shown:
                self._note(run.id, stamp)
                return
        if held and self._syncing and _is_ahead(held, results, run):
            self.outdated.add(run.id)
            return
        try:
            if run.id not in self.open:
                self.open[run.id] = OpenRun(results, run, self.place, held)
            if run.state is State.RUNNING:
                self.advance(results, run)
                return
            self.open[run.id].complete(results, run, summary)
        except Exception as error:
            self._failed(run.id, stamp, error)
            return
        opened = self.open.pop(run.id)
        if opened.stale_step is not None:
            self._say(
                f"W&B cannot take steps back: up to step {opened.stale_step}, its curve of {run.label} "
                "has values from an attempt that was lost. Its summary and the report have the final ones."
            )
        self._closing[self._pool.submit(self._close, opened, run, stamp)] = run.id, stamp

    def advance(self, results: Results, run: RunResult) -> None:
        """Send what an open run has added. This never waits for the server."""
        try:
            self.open[run.id].advance(results, run)
        except Exception:  # something about this one run; `send` reports it when the run ends
            self.failures[run.id] += 1

    def set_aside(self, results: Results) -> None:
        """Mark what W&B has of the runs that `redo` has set aside, so that it does not pass for current."""
        history = results.history
        due = {
            run_id: len(redos)
            for run_id, redos in history.steering.redos.items()
            if self.sent.get(f"set-aside/{run_id}") != str(len(redos))
        }
        names = {run.id: account.run_name(run.run) for run in results.runs} if due else {}
        for run_id, times in due.items():
            if opened := self.open.pop(run_id, None):
                opened.close(State.PRUNED)
            self.collect(0)  # a run that is still closing would write its summary over the mark
            for earlier in range(times):
                place = replace(self.place, redone={run_id: earlier})
                delete_offline(results.folder, place, run_id)
                if self.online:
                    server.set_aside(place, run_id, names.get(run_id, run_id))
            self._note(f"set-aside/{run_id}", str(times))

    def send_summary(self, results: Results) -> None:
        name, stamp = overview.SUMMARY, overview.stamp(results)
        if self.sent.get(name) == stamp:
            return
        try:
            if not self.online or server.held(self.place, name).summary.get(content.STAMP) != stamp:
                overview.write_summary(results, self.place, self.online)
                self._confirm(name, stamp, last_step=-1, rows=0)
        except Exception as error:
            self._failed(name, stamp, error)
        self._note(name, stamp)

    def collect(self, at_most: int = _CLOSING_AT_ONCE) -> None:
        """Take note of the runs that have closed, waiting until no more than `at_most` are closing."""
        while done := wait(self._closing, None if len(self._closing) > at_most else 0, FIRST_COMPLETED).done:
            for future in done:
                run_id, stamp = self._closing.pop(future)
                try:
                    future.result()
                except Exception as error:
                    self._failed(run_id, stamp, error)
                else:
                    self.uploaded.add(run_id)
                    self._note(run_id, stamp)

    def _close(self, opened: OpenRun, run: RunResult, stamp: str) -> None:
        opened.close(run.state)
        self._confirm(run.id, stamp, opened.last_step, opened.rows)

    def _confirm(self, run_id: str, stamp: str, last_step: int, rows: int) -> None:
        if not self.online:
            return
        for checks, pause in enumerate(_CONFIRM_WAITS_S, 1):
            time.sleep(pause)
            held = server.held(self.place, run_id)
            has_rows = held.last_step >= last_step or held.rows >= rows
            if has_rows and held.summary.get(content.STAMP) == stamp:
                return
            if not has_rows and checks >= _CHECKS_FOR_ROWS:
                break
        raise Trouble("W&B did not take all that it was sent.")

    def _failed(self, run_id: str, stamp: str, error: Exception) -> None:
        trouble = server.as_trouble(error)
        self.failures[run_id] += 1
        unexplained = self.online and "giving up after" in str(trouble)
        if isinstance(trouble, Deleted) or (unexplained and server.was_deleted(self.place, run_id)):
            self._say("Runs that were deleted in W&B are not sent again.")
            self._deleted.add(run_id)
            self._note(run_id, stamp)
            return
        if trouble is not error and run_id not in self._logged:
            self._logged.add(run_id)
            account.log_error(error)
        raise trouble from None

    def _note(self, run_id: str, stamp: str) -> None:
        self.sent[run_id] = stamp
        if self.cached.get(run_id) != stamp:
            self.cached[run_id] = stamp
            with suppress(OSError):  # a full disk is the more reason to send
                self._cache.append({"run": run_id, "stamp": stamp})
        self._progress()


def _is_ahead(held: RemoteRun, results: Results, run: RunResult) -> bool:
    """Return whether W&B has more of the run than this folder, as when a rented machine has sent it since."""
    if run.state is not State.WAITING:
        return False
    more_attempts: int = held.summary.get("sweeper/attempts", 0) - len(results.history.attempts[run.id])
    if more_attempts:
        return more_attempts > 0
    ended = held.summary.get("sweeper/state") not in (State.RUNNING, State.WAITING)
    further = held.last_step > (-1 if run.step is None else run.step)
    return run.attempts[-1].ended is None and (ended or further)
