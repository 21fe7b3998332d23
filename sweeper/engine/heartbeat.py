"""Tells the folder's readers how a running sweep stands: its live state and its measurements."""

from collections.abc import Mapping

from sweeper import clock
from sweeper.engine.ledger import Ledger
from sweeper.engine.messages import Status
from sweeper.model import Machine
from sweeper.schedule.policy import Scheduler

_BEAT_S = 0.5
_MEASUREMENTS_EVERY_S = 30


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
