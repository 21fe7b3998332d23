"""Uploads a rented machine's results while it runs, and once more at the end."""

import math

from sweeper.backends.cloud.machine.rented_machine import RentedMachine
from sweeper.backends.remote.lease_home import sessions_of
from sweeper.store.journal import Attempt
from sweeper.store.placeholders import error_text

RETRY_S = 20.0
_TRIES_BEFORE_TELLING = 3
_LOOK_S, _FLEET_LOOK_S = 5.0, 1.0


class Uploader:
    """Runs in a thread, so that an upload that hangs holds up nothing else."""

    def __init__(self, machine: RentedMachine) -> None:
        self._machine, self._lease, self._history = machine, machine.lease, machine.history
        self.is_to_finish = self.saved = False
        self.unsent_bytes = 0
        self.failing_since = math.inf  # on the monotonic clock

    def run(self) -> None:
        """Upload until `is_to_finish`, and then until all is saved, unless the results are to wait for the laptop."""
        machine, every_s, destination = (
            self._machine,
            self._lease.checkpoints_every_s,
            self._machine.destination,
        )
        look_s = min(_FLEET_LOOK_S if self._lease.fleet else _LOOK_S, every_s)
        pushed_at, light_at, heavy_at, failing, news = 0.0, 0.0, machine.now() + every_s, False, self._news()
        while not machine.wait_until(lambda: self.is_to_finish, look_s):
            self._measure()
            # The other machines may be waiting to hear that a run has begun or ended.
            if self._lease.fleet and news != (news := self._news()):
                light_at = min(light_at, pushed_at + _LOOK_S)
            if heavy := machine.now() >= heavy_at:
                self._collect_strays()
                heavy_at = machine.now() + every_s
            if destination and (heavy or machine.now() >= light_at):
                trouble = self.push(heavy)
                if trouble and not failing:
                    machine.report(
                        "warning", text=f"Results are not reaching {self._lease.results}: {trouble}"
                    )
                pushed_at, failing = machine.now(), bool(trouble)
                light_at = pushed_at + destination.every_s
        self._measure()
        if warning := self._collect_strays():
            machine.report("warning", text=warning)
        if destination:
            self._save()
        else:
            machine.report("waiting", why="its results are to be pulled")

    def _save(self) -> None:
        machine, lease, tries = self._machine, self._lease, 0
        while trouble := self.push(heavy=True):
            if (tries := tries + 1) == _TRIES_BEFORE_TELLING:
                machine.notify(
                    "a machine is still billing",
                    f"{lease.title} cannot upload its results, so it stays, at ${lease.usd_per_hour:.2f} an hour: "
                    f"{trouble}\nTo fetch them and release it: sweeper pull {machine.sweep.name}",
                )
            machine.report("waiting", why=f"the upload to {lease.results} failed: {trouble}")
            machine.sleep(RETRY_S)
        machine.report("left", **machine.usage()._asdict())
        self.push(heavy=True)  # only the line that says when the bill ended
        self.saved = True

    def push(self, heavy: bool) -> str | None:
        """Upload what has changed, and return what went wrong, if anything did."""
        began = self._machine.monotonic()
        try:
            self._machine.upload(heavy)
        except Exception as error:  # each kind of bucket raises errors of its own
            self.failing_since = min(self.failing_since, began)
            return error_text(error)
        self.failing_since = math.inf
        return None

    def _measure(self) -> None:
        self._history.refresh()
        self.unsent_bytes = self._machine.unsent_bytes()

    def _own_attempts(self) -> list[Attempt]:
        own = {session.name for session in sessions_of(self._history, self._lease.id)}
        return [attempt for attempt in self._history.all_attempts() if attempt.session in own]

    def _news(self) -> tuple[int, int, int]:
        """Count the attempts that have begun here, and the attempts and the sessions that have ended."""
        sessions = sum(bool(one.outcome) for one in sessions_of(self._history, self._lease.id))
        attempts = self._own_attempts()
        return len(attempts), sum(one.ended is not None for one in attempts), sessions

    def _collect_strays(self) -> str | None:
        starts = [attempt.started for attempt in self._own_attempts()]
        return self._machine.collect_strays(min(starts)) if starts else None
