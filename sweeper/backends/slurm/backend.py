"""Is the back end for a Slurm cluster. Its jobs are workers on the shared folder, and look after themselves."""

from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING

from sweeper.backends.base import Backend, Job, JobResult, Launch, Listener, Phase, Preview, Proposal, Status
from sweeper.backends.slurm import commands, squeue
from sweeper.errors import SweeperError
from sweeper.store import leases
from sweeper.store.folder import Folder, shown
from sweeper.store.journal import Session
from sweeper.store.results import Results
from sweeper.store.slurm_files import Submitted
from sweeper.worker import stopping, workers

if TYPE_CHECKING:
    from sweeper.backends.slurm.sizing import SlurmPlan


class SlurmBackend(Backend):
    def __init__(self, folder: Folder, listener: Listener) -> None:
        super().__init__(folder, listener)
        self._stack = ExitStack()
        self._submitted: Submitted | None = None

    @classmethod
    def has_ended(cls, session: Session) -> bool:
        return bool(session.job and commands.is_over(session.job, session.job_restarts))

    def find(self) -> Job | None:
        if not (jobs := squeue.queued(self.folder)) or not (submitted := Submitted.newest(self.folder)):
            return None
        phase = Phase.ENDING if workers.is_stopped(self.folder, submitted.start) else Phase.WORKING
        return Job(phase, f"Slurm, with {squeue.tally(jobs)}", start=submitted.start)

    def joins(self, launch: Launch) -> bool:
        return not leases.unsettled(self.folder)

    def preview(self, launch: Launch) -> Preview:
        from sweeper.backends.slurm import sizing

        return sizing.preview(sizing.slurm_plan(launch))

    def propose(self, launch: Launch) -> Proposal:
        from sweeper.backends.slurm import sizing

        planned = sizing.slurm_plan(launch)
        if not commands.is_installed():
            raise SweeperError(
                "There is no sbatch on this machine. Run this on a login node of the cluster, or add --local."
            )
        return Proposal(partial(self._start, planned, Submitted.newest(self.folder)))

    def _start(self, planned: "SlurmPlan", newest: Submitted | None, launch: Launch) -> None:
        from sweeper.backends.slurm.submitting import submit

        self._follow(submit(planned, newest, self.listener))
        if not launch.detach:
            self.listener.say("Watching. Ctrl-C leaves the jobs in the queue.")

    def attach(self, launch: Launch, may_start: bool) -> None:
        submitted = Submitted.newest(self.folder)
        assert submitted
        if workers.is_stopped(self.folder, submitted.start):
            squeue.empty(self.folder)
        self._follow(submitted)

    def _follow(self, submitted: Submitted) -> None:
        from sweeper.backends.slurm.watching import QueueWatcher

        self._submitted, self._queue = submitted, QueueWatcher(submitted, self.listener, self._stack)

    def poll(self, results: Results) -> Job | None:
        if not self._queue.is_over(results):
            return Job(Phase.WORKING)
        self._queue.finish()
        return None

    def footer(self, results: Results) -> str:
        if self._queue.jobs is None:
            return "Slurm does not answer"
        return f"Slurm: {squeue.tally(self._queue.jobs) or 'no job is left'}"

    def close(self) -> None:
        self._stack.close()

    def finish(self, results: Results) -> JobResult:
        submitted, results = self._submitted, Results(self.folder)
        assert submitted
        session = results.session
        if results.state != "finished":
            for line in squeue.troubles(submitted, []):
                if not (session and session.message and session.message in line):
                    self.listener.warn(line)
            if results.history.attempts:
                from sweeper.report.write import write_report

                write_report(results)
            if not submitted.begun():
                self.listener.warn(
                    f"No job wrote a log. Either they were cancelled, or the compute nodes cannot write to "
                    f"{shown(submitted.path)}: then name a folder on a shared disk with --dir."
                )
        is_ours = submitted.begun() and session and session.start == submitted.start
        return JobResult(session if is_ours else None)

    def leave(self) -> None:
        if self._submitted:
            self.listener.say(f"The jobs go on without this command. {self.how_to_go_on}")
            if line := squeue.about_wandb(self._submitted):
                self.listener.say(line)

    def status(self) -> Status:
        if not (submitted := Submitted.newest(self.folder)) or not commands.is_installed():
            return Status()
        results = Results(self.folder)
        try:
            jobs = squeue.queued(self.folder)
        except commands.NoAnswer as error:
            return Status(warnings=[f"It may have Slurm jobs that are not shown. {error}"])
        squeue.bury(results, jobs)
        goes_on_elsewhere = results.session is not None and not results.session.job and not jobs
        return Status(
            [*squeue.describe(jobs), *filter(None, [squeue.about_wandb(submitted)])],
            [] if results.state == "finished" or goes_on_elsewhere else squeue.troubles(submitted, jobs),
            {"jobs": list(map(squeue.record, jobs))},
            is_queued=bool(jobs) and not results.remaining().is_over,
        )

    def stop(self, save: bool = True) -> bool:
        """Cancel the jobs that wait, let the workers save, and then cancel whatever is left."""
        had_jobs = squeue.cancel_pending(self.folder)
        try:
            if had_jobs:
                stopping.stop(self.folder)
        finally:
            had_jobs |= bool(squeue.empty(self.folder))
        return had_jobs
