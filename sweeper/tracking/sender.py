"""Runs the follower's loop: it reads the folder, sends what W&B lacks, and backs off during an outage."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from sweeper.model import State
from sweeper.store.folder import Folder
from sweeper.store.jsonl import write_json
from sweeper.store.results import Results, RunResult
from sweeper.tracking import content, overview, server
from sweeper.tracking.account import RunGroup, log_error
from sweeper.tracking.server import AccessRefused, Rejected, Trouble
from sweeper.tracking.uploads import Uploads

_READ_EVERY_S = 2.0
_REST_PER_WORK = 20  # Reading the folder takes about a twentieth of a core, however large the sweep.
_BACKLOG_TURN_S = 10.0  # After this long on finished runs, the live curves are due again.
_LONGEST_WAIT_S = 60.0
_REJECTIONS = 10  # This many rejected runs mean an outage, and not a fault of those runs.
_LAST_TRIES, _LAST_TRIES_IF_LIMITED = 3, 5


def _departed(folder: Folder) -> list[RunResult]:
    return [run for run in Results(folder, all=True).runs if not run.in_grid]


class RunSender:
    def __init__(
        self, folder: Folder, mode: str, tell: Callable[..., None], finishing: threading.Event
    ) -> None:
        self._tell, self._finishing, self._syncing = tell, finishing, mode == "sync"
        self._results = Results(folder)
        self._departed = _departed(folder)
        place = RunGroup.of(folder, self._results.name, self._results.settings["wandb"])
        self._uploads = Uploads(folder, place, mode, self._say, self._progress)
        self._stamps: dict[str, tuple[object, str]] = {}
        self._failures, self._retry_at, self._left = 0, 0.0, 0
        self._said: set[str] = set()
        self._key_checked = self._linked = self._warned = False

    def run(self) -> None:
        try:
            while not self._finishing.is_set():
                self._finishing.wait(max(_READ_EVERY_S, self._follow() * _REST_PER_WORK))
            self._failures = 0
            while not self._send_the_rest():
                time.sleep(max(0.0, self._retry_at - time.monotonic()))
        except Trouble:
            return  # the parent has been told

    def _follow(self) -> float:
        """Send what is new, once. Return the processor time that reading the folder took."""
        began, uploads = time.thread_time(), self._uploads
        runs = self._read()
        live = [run for run in runs if run.state is State.RUNNING and uploads.online]
        lacking = self._lacking(runs)
        spent = 0.0
        try:
            for run in live:
                if run.id in uploads.open:
                    uploads.advance(self._results, run)
            spent = time.thread_time() - began
            uploads.collect()
            if time.monotonic() >= self._retry_at:
                self._check_key()
                uploads.set_aside(self._results)
                turn_ends = time.monotonic() + _BACKLOG_TURN_S
                new = [run for run in live if run.id not in uploads.open]
                for run in self._in_order(new + lacking):
                    if self._finishing.is_set() or time.monotonic() > turn_ends:
                        return 0.0
                    self._send(run)
                if any(run.metrics for run in runs if run.id in uploads.open or run.id in uploads.sent):
                    self._link()
        except Trouble as trouble:
            self._back_off(trouble)
        return spent

    def _send_the_rest(self) -> bool:
        """Try once to send all the rest, and return whether that worked."""
        uploads = self._uploads
        self._stamps.clear()  # a run's share of the bill can still move just after it has ended
        runs = self._read()
        if not self._syncing:
            runs = [replace(run, state=State.WAITING) if run.state is State.RUNNING else run for run in runs]
        try:
            self._lacking(runs)
            self._key_checked = False  # an outage shows here at once, where closing a run would wait it out
            self._check_key()
            uploads.collect(0)
            uploads.set_aside(self._results)
            rejections = self._send_all(self._lacking(runs))
            uploads.collect(0)
            if uploads.sent and not uploads.outdated:
                uploads.send_summary(self._results)
                self._link()
            if rejections:
                raise rejections[0]
        except Trouble as trouble:
            self._back_off(trouble)
            if self._failures >= (_LAST_TRIES_IF_LIMITED if trouble.wait_s else _LAST_TRIES):
                raise
            return False
        if self._syncing:
            running = sum(run.state is State.RUNNING for run in runs)
            later = f" {running:,} still running: sync again when they end." if running else ""
            if uploads.outdated:
                later += (
                    f" It has more of {len(uploads.outdated):,} than this folder, and those were left alone."
                    f" To bring the folder up to date: sweeper pull {self._results.folder.name}"
                )
            sent = len(uploads.uploaded)
            self._say(f"W&B is up to date: {sent:,} of {len(runs):,} runs had something to send.{later}")
        self._tell(complete=True)
        return True

    def _send_all(self, runs: list[RunResult]) -> list[Rejected]:
        rejections = []
        for run in self._in_order(runs):
            try:
                self._send(run)
            except Rejected as rejection:
                rejections.append(rejection)
                if len(rejections) >= _REJECTIONS:
                    raise
        return rejections

    def _read(self) -> list[RunResult]:
        before, results = self._results, Results(self._results.folder, since=self._results)
        if results.grid_file != before.grid_file:
            self._departed = _departed(results.folder)
        # One that has left the grid may still be running, or may have been set aside.
        self._departed = [results.result(run.run, in_grid=False) for run in self._departed]
        self._results = results
        return [run for run in (*self._results.runs, *self._departed) if run.attempts]

    def _lacking(self, runs: list[RunResult]) -> list[RunResult]:
        """Return the runs that are not running, and that W&B is not known to have as they are now."""
        lacking = [run for run in runs if run.state is not State.RUNNING and not self._is_sent(run)]
        self._left = len(lacking)
        self._tell(
            left=self._left + (0 if self._syncing else sum(run.state is State.RUNNING for run in runs))
        )
        return lacking

    def _is_sent(self, run: RunResult) -> bool:
        if run.id in self._uploads.open or run.id not in self._uploads.sent:
            return False
        sent = self._uploads.sent[run.id]
        version = (run.state, len(run.attempts), sent)
        if run.id not in self._stamps or self._stamps[run.id][0] != version:
            self._stamps[run.id] = version, content.summary(self._results, run)[content.STAMP]
        return self._stamps[run.id][1] == sent

    def _in_order(self, runs: list[RunResult]) -> list[RunResult]:
        """Sort runs for sending. Those that keep failing go last, after those that W&B probably has."""
        return sorted(runs, key=lambda run: (self._uploads.failures[run.id], run.id in self._uploads.cached))

    def _send(self, run: RunResult) -> None:
        if run.state is State.RUNNING or not self._is_sent(run):  # it may have closed since the list was made
            self._uploads.send(self._results, run)

    def _check_key(self) -> None:
        if self._uploads.online and not self._key_checked:
            place = self._uploads.place = server.with_entity(self._uploads.place)
            self._key_checked = True
            self._say(f"W&B: sending to {place.entity}/{place.project}, group {place.group}.")

    def _link(self) -> None:
        place = self._uploads.place
        if self._uploads.online and not self._linked:
            self._linked = True
            try:
                url = overview.workspace_url(self._results, place)
                self._say(f"W&B workspace: {url}")
            except Exception as error:  # the view is a convenience, and must not cost the user their curves
                log_error(error)
                url = overview.group_url(place)
                self._say(f"W&B would not save a workspace. The runs are at {url}")
            with suppress(OSError):
                write_json(self._results.folder.wandb_link, {"url": url})

    def _back_off(self, trouble: Trouble) -> None:
        self._tell(trouble=str(trouble), refused=isinstance(trouble, AccessRefused))
        if not self._syncing and (isinstance(trouble, AccessRefused) or not self._warned):
            self._warned = True  # the client's errors differ from run to run, and once is enough
            self._say(f"{trouble} Training is not affected, and nothing is lost.")
        if isinstance(trouble, AccessRefused):
            raise trouble
        self._failures += 1
        pause = max(trouble.wait_s, 0.25 * 2 ** min(self._failures, 8))
        self._retry_at = time.monotonic() + min(pause, _LONGEST_WAIT_S)

    def _progress(self) -> None:
        self._failures, self._left = 0, max(0, self._left - 1)
        self._tell(left=self._left)
        if self._syncing and self._left and self._left % 100 == 0:
            self._say(f"W&B: {self._left:,} runs to go.")

    def _say(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._tell(say=text)
