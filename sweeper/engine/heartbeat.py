"""Tells the folder's readers how a running sweep stands: its live state, its measurements and its code."""

from collections.abc import Mapping

from sweeper import clock
from sweeper.engine.ledger import Ledger
from sweeper.engine.messages import Status
from sweeper.model import Machine, Run
from sweeper.project.code_version import Code, listed
from sweeper.schedule.policy import Scheduler

_BEAT_S = 0.5
_MEASUREMENTS_EVERY_S = 30
_MOST_NAMED = 10


class Heartbeat:
    def __init__(self, ledger: Ledger, scheduler: Scheduler, stop_at: float | None) -> None:
        self._ledger, self._scheduler, self._stop_at = ledger, scheduler, stop_at
        self.due_at = self._measured_at = clock.now()
        self._warned = False

    def check_budget_again(self) -> None:
        self._warned = False

    def _may_warn(self) -> bool:
        return not self._warned and not self._ledger.claims  # other workers may do the rest

    def write(
        self,
        now: float,
        machines: list[Machine],
        running: Mapping[str, Status],
        silent: Mapping[str, float],
        **state: object,
    ) -> None:
        self.due_at = now + _BEAT_S
        if now - self._measured_at > _MEASUREMENTS_EVERY_S:
            self._measured_at = now
            for measurement in self._scheduler.measurements():
                self._ledger.write("measured", **vars(measurement))
        seconds_left = self._scheduler.seconds_left(now, machines) if machines else None
        if self._stop_at and seconds_left and now + seconds_left > self._stop_at and self._may_warn():
            self._warned = True
            text = (
                f"At the measured speed the sweep needs {seconds_left / 3600:.2f} h more, and the budget covers "
                f"{(self._stop_at - now) / 3600:.2f} h. Runs that cannot finish will not be started."
            )
            self._ledger.write("note", text=text, level="warning", kind="budget")
        gpus = [{"machine": machine.id, **vars(gpu)} for machine in machines for gpu in machine.gpus]
        attempts = {
            run_id: {
                "name": status.name,
                "step": status.step,
                "metrics": status.metrics,
                "finished": status.usage.step,
                "total": status.usage.total_steps,
                "peak_gpu_bytes": status.usage.peak_gpu_bytes,
                "peak_host_bytes": status.usage.peak_host_bytes,
                "resumable": status.usage.resumable,
                **({"silent_s": round(silent[run_id])} if run_id in silent else {}),
            }
            for run_id, status in running.items()
        }
        ends = None
        if seconds_left is not None:
            ends = [self._scheduler.seconds_left(now, machines, end) for end in ("low", "high")]
        if self._ledger.claims:  # from these, readers work out the time that all the workers need together
            state |= {"waiting": self._scheduler.waiting, "running_s": self._scheduler.running_seconds_left()}
        self._ledger.write_live(
            t=now, **state, seconds_left=seconds_left, seconds_left_range=ends, gpus=gpus, attempts=attempts
        )


class CodeChanges:
    """Says when the project's code changes during a sweep, and names the runs that get a file that is not frozen."""

    def __init__(self, code: Code, ledger: Ledger) -> None:
        self._code, self._ledger = code, ledger
        self._first = self._last = code.first
        self._named = 0
        self._edited: set[str] = set()

    def digest_for(self, run: Run, remote: bool) -> str:
        """Return the digest of the code that the run gets now. A remote machine keeps the code it began with."""
        if remote:
            return self._first
        digest = self._code.digest()
        if edited := sorted(self._code.edited - self._edited):
            self._edited.update(edited)
            self._ledger.note(
                f"Edited since this sweep was started: {listed(edited)}. Its runs keep the old version, and the "
                "next `sweeper run` takes the new one."
            )
        if digest != self._last:
            self._last, self._named = digest, 0
            where = f", in {listed(self._code.changed)}" if self._code.changed else ""
            self._ledger.warn(f"The code has changed{where}. Runs that have started keep the old code.")
        if digest != self._first and self._named < _MOST_NAMED:
            self._named += 1
            rest = " So does every later one; the report lists them." if self._named == _MOST_NAMED else ""
            self._ledger.warn(f"Run {run.label} gets the new code ({digest[:6]}).{rest}")
        return digest
