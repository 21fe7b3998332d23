"""Uploads a rented machine's results while it runs, and once more at the end."""

import math
import threading
import time
from contextlib import suppress
from pathlib import Path

from sweeper import notify
from sweeper.backends.cloud.machine import strays
from sweeper.model import State
from sweeper.store import grids, leases
from sweeper.store.journal import History
from sweeper.store.leases import Lease
from sweeper.store.placeholders import error_text
from sweeper.sync import destination, mirror

RETRY_S = 20.0
_TRIES_BEFORE_TELLING = 3
_LOOK_S, _FLEET_LOOK_S = 5.0, 1.0


class Uploader(threading.Thread):
    """Uploads from a thread, so that an upload that hangs holds up nothing else."""

    def __init__(self, lease: Lease, home: Path) -> None:
        super().__init__(daemon=True)
        self.saved = False
        self.unsent_bytes = 0  # what a stop would add: a checkpoint of each unfinished run
        self.failing_since = math.inf  # on the monotonic clock
        self._lease, self._home = lease, home
        self._pushed_at = 0.0
        self._history = History(lease.folder)
        self._destination = destination.of(lease, self._history)
        self._finishing = threading.Event()

    def finish(self) -> None:
        """Have the thread end once the results are uploaded, or at once if they are to wait for the laptop."""
        self._finishing.set()

    def run(self) -> None:
        every_s = self._lease.checkpoints_every_s
        light_at, heavy_at, failing, news = 0.0, time.time() + every_s, False, self._news()
        while not self._finishing.wait(min(_FLEET_LOOK_S if self._lease.fleet else _LOOK_S, every_s)):
            self._measure()
            # The other machines may be waiting to hear that a run has ended.
            if self._lease.fleet and news != (news := self._news()):
                light_at = min(light_at, self._pushed_at + _LOOK_S)
            if heavy := time.time() >= heavy_at:
                self._collect_strays()
                heavy_at = time.time() + every_s
            if self._destination and (heavy or time.time() >= light_at):
                trouble = self.push(heavy)
                if trouble and not failing:
                    self._report("warning", text=f"Results are not reaching {self._lease.results}: {trouble}")
                self._pushed_at, failing = time.time(), bool(trouble)
                light_at = self._pushed_at + self._destination.every_s
        self._measure()
        if warning := self._collect_strays():
            self._report("warning", text=warning)
        self._save()

    def _news(self) -> tuple[int, int]:
        """Count the attempts and the sessions that have ended here."""
        own = {name: one for name, one in self._history.sessions.items() if one.lease == self._lease.id}
        ended = sum(one.session in own and one.ended is not None for one in self._history.all_attempts())
        return ended, sum(bool(one.outcome) for one in own.values())

    def _save(self) -> None:
        if not self._destination:
            self._report("waiting", why="its results are to be pulled")
            return
        tries = 0
        while trouble := self.push(heavy=True):
            if (tries := tries + 1) == _TRIES_BEFORE_TELLING:
                name, lease = grids.newest(self._lease.folder)["name"], self._lease
                notify.send(
                    f"{name}: a machine is still billing",
                    f"{lease.title} cannot upload its results, so it stays, at ${lease.usd_per_hour:.2f} an hour: "
                    f"{trouble}\nTo fetch them and release it: sweeper pull {name}",
                )
            self._report("waiting", why=f"the upload to {self._lease.results} failed: {trouble}")
            time.sleep(RETRY_S)
        self._report("left")
        self.push(heavy=True)  # only the line that says when the bill ended
        self.saved = True

    def push(self, heavy: bool) -> str | None:
        """Upload what has changed, and return what went wrong, if anything did."""
        if not self._destination:
            return None
        began = time.monotonic()
        try:
            changes = mirror.changes(self._history, self._lease.id, self._destination.have(), heavy)
            self._destination.push(changes if heavy else self._destination.thinned(changes))
        except Exception as error:
            self.failing_since = min(self.failing_since, began)
            return error_text(error)
        self.failing_since = math.inf
        return None

    def _measure(self) -> None:
        self._history.refresh()
        unsent = 0
        for run_id, attempts in self._history.attempts.items():
            is_elsewhere = (
                self._lease.fleet and self._history.sessions[attempts[-1].session].lease != self._lease.id
            )
            if attempts[-1].state in (State.RUNNING, State.WAITING) and not is_elsewhere:
                saved = self._lease.folder.attempt(run_id, attempts[-1].name).checkpoints
                with suppress(OSError):
                    unsent += max((path.stat().st_size for path in saved.iterdir()), default=0)
        self.unsent_bytes = unsent

    def _collect_strays(self) -> str | None:
        here = {name for name, session in self._history.sessions.items() if session.lease == self._lease.id}
        starts = [attempt.started for attempt in self._history.all_attempts() if attempt.session in here]
        return strays.collect(self._home, min(starts), self._lease.folder, self._lease.id) if starts else None

    def _report(self, event: str, **values: str) -> None:
        leases.report(self._lease.folder, self._lease.id, event, **values)
