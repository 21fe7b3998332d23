"""Submits a sweep's jobs, and follows them from the login node."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING

import filelock

from sweeper import notify, tracking
from sweeper.app.regrid import regrid
from sweeper.backends.slurm import commands, reasons, squeue
from sweeper.backends.slurm.commands import Job
from sweeper.backends.slurm.sizing import SlurmPlan
from sweeper.errors import SweeperError, Unfinished
from sweeper.formatting import count
from sweeper.model import State
from sweeper.store import grids
from sweeper.store.folder import Folder
from sweeper.store.results import Results
from sweeper.store.sharing import starts
from sweeper.store.slurm_files import Submitted
from sweeper.worker import workers

if TYPE_CHECKING:
    from sweeper.app.rented import Listener

# Every question loads a controller that the whole cluster shares, so they slow down while nothing changes.
_SOONEST_S, _LATEST_S = 1.0, 30.0
_WANDB_PATIENCE_S = 60.0


def submit(planned: SlurmPlan, retry_failed: bool, listener: "Listener") -> Submitted | None:
    """Bring the sweep's jobs up to the planned number. Return None if nothing is left to run."""
    plan, folder = planned.plan, planned.plan.folder
    if not commands.is_installed():
        raise SweeperError(
            "There is no sbatch on this machine. Run this on a login node of the cluster, or add --local."
        )
    jobs, submitted = squeue.queued(folder), Submitted.newest(folder)
    if submitted:
        squeue.bury(Results(folder), jobs)
    if jobs and submitted and workers.is_stopped(folder, submitted.start):
        squeue.empty(folder)
        jobs = []
    if jobs and submitted:
        listener.say(f"It has jobs already: {squeue.tally(jobs)}.")
        _hand_over(planned, submitted, retry_failed, listener)
        wanted = min(planned.jobs - len(jobs), _lacking(planned, jobs))
    else:
        joins = grids.paths(folder) and Results(folder).running
        if (start := workers.prepare(plan, retry_failed)) is None:
            return None
        if joins:
            regrid(plan, listener)
        with _writing(folder):
            submitted, wanted = Submitted.new(folder, start.name), max(1, planned.jobs)
    if wanted > 0:
        _submit(planned, submitted, wanted, bool(jobs), listener)
    return submitted


def _lacking(planned: SlurmPlan, jobs: list[Job]) -> int:
    """Return how many more jobs the waiting runs can fill, once each job in the queue has taken its share."""
    results = Results(planned.plan.folder)
    left, sessions = results.remaining(), results.history.sessions
    running = (run.attempts[-1] for run in results.runs if run.state is State.RUNNING)
    busy = {commands.id_of(sessions[attempt.session].job or "") for attempt in running}
    waiting = [one.run for one in left.to_do if one.state is State.WAITING]
    filled = planned.jobs_for(waiting) if left.undrawn == 0 else planned.jobs
    return filled - sum(job.id not in busy for job in jobs)


def _hand_over(planned: SlurmPlan, submitted: Submitted, retry_failed: bool, listener: "Listener") -> None:
    restart = f"run this again after: sweeper stop {planned.plan.folder.name}"
    regrid(planned.plan, listener, starts.read(submitted.folder, submitted.start))
    scripts = submitted.scripts()
    if scripts and scripts[-1].read_text(errors="surrogateescape") != planned.script(submitted.name):
        listener.warn(
            f"Those keep the sweeper.slurm that they were submitted with. To change that, {restart}"
        )
    if retry_failed and State.FAILED in planned.plan.states.values():
        listener.warn(f"They do not retry the failed runs. For that, {restart}")


def _submit(
    planned: SlurmPlan, submitted: Submitted, wanted: int, has_jobs: bool, listener: "Listener"
) -> None:
    sweep, ids = planned.plan.sweep, []
    with _writing(submitted.folder):
        script = submitted.save_script(planned.script(submitted.name))
    try:
        for _ in range(wanted):
            ids.append(commands.submit(script, notify.environment(notify.variables(sweep.settings))))
    except commands.Refused as refusal:
        said = "".join(f"  {line}\n" for line in str(refusal).splitlines())
        advice = reasons.after_refusal(str(refusal), planned.settings.options)
        if not ids and not has_jobs:
            raise SweeperError(f"{sweep.source}: Slurm refused the job:\n{said}{advice}") from None
        listener.warn(f"Slurm refused a further job, so the sweep goes on with fewer:\n{said}{advice}")
    if ids:
        listener.say(f"Submitted {count(len(ids), 'job')}, each with {planned.each}: {', '.join(ids)}.")


@contextmanager
def _writing(folder: Folder) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Unfinished(
            f"Cannot write to {folder.slurm}: {error.strerror}. Mend that, and run this again."
        ) from None


class Following:
    """Keeps track of the queue for a command that watches, and sends to W&B if the jobs cannot."""

    def __init__(self, submitted: Submitted, listener: "Listener", stack: ExitStack) -> None:
        self._submitted, self._folder = submitted, submitted.folder
        self._listener, self._stack = listener, stack
        self.jobs: list[Job] | None = None  # None while Slurm does not answer
        self._seen: object = None
        self._asked_at, self._pause_s = 0.0, 0.0
        self._said: set[str] = set()
        self._wandb: tracking.Following | None = None

    def is_over(self, results: Results) -> bool:
        """Say whether the queue is empty and no worker is left. It may be asked as often as one likes."""
        if (at_work := {session.name for session in results.alive}) != self._seen:
            self._seen, self._pause_s = at_work, min(self._pause_s, _SOONEST_S)
        if time.monotonic() >= self._asked_at + self._pause_s:
            self.ask(results)
            self._send_to_wandb()
        for text in self._wandb.messages() if self._wandb else ():
            self._listener.say(text)
        return self.jobs == [] and not workers.is_busy(results)

    def ask(self, results: Results) -> None:
        """Ask Slurm about the jobs, and tell the user what is new."""
        before, self._pause_s = self.jobs, min(max(1.5 * self._pause_s, _SOONEST_S), _LATEST_S)
        try:
            self.jobs = squeue.queued(self._folder)
            squeue.bury(results, self.jobs)
            # `results` may be from before another command gave the sweep a larger grid.
            unneeded = results.state == "finished" and any(job.is_pending for job in self.jobs)
            if unneeded and not squeue.has_work(self._submitted, Results(self._folder)):
                squeue.cancel_pending(self._folder)
        except commands.NoAnswer as error:
            self.jobs = None
            if str(error) not in self._said:
                self._said.add(str(error))
                self._listener.warn(str(error))
        self._asked_at = time.monotonic()
        if self.jobs is None:
            return
        if before is None or squeue.tally(before) != squeue.tally(self.jobs):
            self._pause_s = _SOONEST_S
        for reason in {job.reason for job in self.jobs if job.is_pending and job.reason} - self._said:
            self._said.add(reason)
            tell = self._listener.warn if reasons.never_starts(reason) else self._listener.say
            tell(" ".join(squeue.describe([job for job in self.jobs if job.reason == reason])))

    def _send_to_wandb(self) -> None:
        if (
            self._wandb
            or self._submitted.nodes_reach_wandb() is not False
            or not tracking.is_online(self._folder)
        ):
            return
        try:  # Another terminal may be watching too. Not every shared disk has locks.
            with suppress(NotImplementedError):
                self._stack.enter_context(filelock.FileLock(self._submitted.path / ".wandb.lock", timeout=0))
        except OSError:
            return
        self._listener.say("The compute nodes cannot reach W&B, so this command sends the curves.")
        self._wandb = self._stack.enter_context(tracking.follow(self._folder))

    def finish(self) -> None:
        self._send_to_wandb()
        for text in self._wandb.finish(_WANDB_PATIENCE_S) if self._wandb else ():
            self._listener.say(text)


@contextmanager
def follow(submitted: Submitted, listener: "Listener") -> Iterator[Following]:
    with ExitStack() as stack:
        yield Following(submitted, listener, stack)
