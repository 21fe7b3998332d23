"""Watches the one process of a stack, and tells how each of its members is doing."""

from dataclasses import replace
from pathlib import Path

from sweeper.engine.device.attempt import Output, RunningAttempt
from sweeper.engine.messages import Assignment, Ending, Status
from sweeper.model import Reason
from sweeper.store.attempt_context import AttemptContext
from sweeper.store.series.adding import MetricSettings
from sweeper.store.series.curves import Progress


class RunningStack(RunningAttempt):
    """A pruned member is dropped: the process goes on, and records nothing more of it. Any other stop ends them all."""

    def __init__(
        self, assignment: Assignment, context: AttemptContext, output: Output, reading: MetricSettings
    ) -> None:
        super().__init__(assignment, context, output)
        self._members = {
            own.run.id: RunningAttempt(own, its, output, reading)
            for own, its in zip(assignment.members, context.members, strict=True)
        }
        self._kept = list(self._members)  # never empty, as the last one is stopped with the process

    def stop_run(self, run_id: str, reason: Reason, grace_s: float) -> None:
        with self._lock:
            if run_id not in self._kept:
                return
            if reason is not Reason.PRUNED or len(self._kept) == 1:
                self.stop(reason, grace_s)
                return
            self._kept = [other for other in self._kept if other != run_id]
            with open(self.context.dropped_file, "a") as dropped:
                dropped.write(f"{self._members[run_id].context.attempt_dir}\n")

    def progress(self) -> Progress:
        self._progress = self._members[self._kept[0]].progress()
        return self._progress

    def statuses(self) -> dict[str, Status]:
        return {
            run_id: self._status(member.assignment.name, member.progress())
            for run_id, member in self._members.items()
        }

    def for_each_run(self, ending: Ending) -> Ending:
        Path(self.context.dropped_file).unlink(missing_ok=True)
        endings = []
        for run_id, status in self.statuses().items():
            member = self._members[run_id]
            member.record()
            progress = member.progress()
            own = replace(ending, status=status, kept_s=progress.saved_at)
            if run_id not in self._kept and not progress.returned:
                own = replace(own, reason=Reason.PRUNED, message="", output="")
            elif (
                ending.reason is Reason.DONE and not progress.returned
            ):  # killed between two members' results
                own = replace(own, reason=Reason.NODE_LOST)
            endings.append(own)
        return replace(endings[0], others=endings[1:])
