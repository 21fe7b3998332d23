"""Submits a sweep's jobs."""

from contextlib import ExitStack, suppress

import filelock

from sweeper import notify
from sweeper.backends.base import Listener
from sweeper.backends.slurm import commands, reasons, squeue
from sweeper.backends.slurm.commands import Job
from sweeper.backends.slurm.sizing import SlurmPlan
from sweeper.errors import SweeperError, writing_to
from sweeper.formatting import count
from sweeper.model import State
from sweeper.store import lock
from sweeper.store.results import Results
from sweeper.store.slurm_files import Submitted
from sweeper.worker import workers


def submit(planned: SlurmPlan, newest: Submitted | None, listener: Listener) -> Submitted:
    """Bring the sweep's jobs up to the planned number, one command at a time.

    Raises AlreadyRunning if the folder's `newest` submission has changed since it was planned.
    """
    folder = planned.folder
    folder.create(planned.sweep.root)
    with ExitStack() as stack:
        with writing_to(folder.slurm), suppress(NotImplementedError):  # not every shared disk has locks
            stack.enter_context(filelock.FileLock(folder.slurm / ".submit.lock"))
        if (submitted := Submitted.newest(folder)) != newest:
            raise lock.AlreadyRunning
        jobs = squeue.queued(folder)
        if submitted:
            squeue.bury(Results(folder), jobs)
        if jobs and submitted and workers.is_stopped(folder, submitted.start):
            squeue.empty(folder)
            jobs = []
        if jobs and submitted:
            listener.say(f"It has jobs already: {squeue.tally(jobs)}.")
            _compare_scripts(planned, submitted, listener)
            wanted = min(planned.jobs - len(jobs), _lacking(planned, jobs))
        elif start := workers.prepare(planned.sweep, folder, resume=True):
            with writing_to(folder.slurm):
                submitted, wanted = Submitted.new(folder, start.name), max(1, planned.jobs)
        else:  # the last of the work has just been done
            raise lock.AlreadyRunning
        if wanted > 0:
            _submit(planned, submitted, wanted, bool(jobs), listener)
        return submitted


def _lacking(planned: SlurmPlan, jobs: list[Job]) -> int:
    """Return how many more jobs the waiting runs can fill, once each job in the queue has taken its share."""
    results = Results(planned.folder)
    left, sessions = results.remaining(), results.history.sessions
    running = (run.attempts[-1] for run in results.runs if run.state is State.RUNNING)
    busy = {commands.id_of(sessions[attempt.session].job or "") for attempt in running}
    waiting = [one.run for one in left.to_do if one.state is State.WAITING]
    filled = planned.jobs_for(waiting) if left.undrawn == 0 else planned.jobs
    return filled - sum(job.id not in busy for job in jobs)


def _compare_scripts(planned: SlurmPlan, submitted: Submitted, listener: Listener) -> None:
    scripts = submitted.scripts()
    if scripts and scripts[-1].read_text(errors="surrogateescape") != planned.script(submitted.name):
        listener.warn(
            "Those keep the sweeper.slurm that they were submitted with. "
            f"To change that, run this again after: sweeper stop {planned.folder.name}"
        )


def _submit(
    planned: SlurmPlan, submitted: Submitted, wanted: int, has_jobs: bool, listener: Listener
) -> None:
    sweep, ids = planned.sweep, []
    with writing_to(submitted.path):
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
