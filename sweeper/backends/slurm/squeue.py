"""Finds a sweep's jobs in Slurm's queue, describes them, and cancels them."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from sweeper.backends.slurm import commands, reasons
from sweeper.backends.slurm.commands import Job as Job
from sweeper.backends.slurm.commands import NoAnswer as NoAnswer
from sweeper.errors import Unfinished
from sweeper.formatting import duration, listed
from sweeper.store.folder import Folder, shown
from sweeper.store.results import Results
from sweeper.store.sharing import presence
from sweeper.store.slurm_files import Submitted, job_name, job_names
from sweeper.waiting import wait_until

_EMPTY_WITHIN_S = 180.0
_LOG_LINES = 8
_MOST_IDS = 4


def queued(folder: Folder) -> list[Job]:
    """Return the folder's jobs, or raise NoAnswer. There are none on a machine without Slurm."""
    return [job for jobs in _by_name(folder).values() for job in jobs]


def _by_name(folder: Folder) -> dict[str, list[Job]]:
    if not folder.slurm.is_dir() or not commands.is_installed():
        return {}
    return {
        name: [job for job in commands.named(name) if _is_of(folder, name, job)] for name in job_names(folder)
    }


def _is_of(folder: Folder, name: str, job: Job) -> bool:
    """Say whether a job is this folder's, and not that of a deleted one in its place or of one that it copies."""
    submitted = job.script.parent
    if submitted.parent.name != folder.slurm.name:
        return name == job_name(folder)
    return (folder.slurm / submitted.name).is_dir() and (name == job_name(folder) or not submitted.exists())


def bury(results: Results, jobs: Sequence[Job]) -> None:
    """Record that the workers whose jobs have ended are gone, so that nobody waits for their heartbeats."""
    at_work = {(job.id, job.restarts) for job in jobs}
    for session in results.alive:
        if not session.job or (commands.id_of(session.job), session.job_restarts) in at_work:
            continue
        if commands.is_over(session.job, session.job_restarts):
            with suppress(OSError):  # the folder may be another user's
                presence.mark_gone(results.folder, session.name)


def cancel_pending(folder: Folder) -> bool:
    """Cancel the jobs that have not started, if Slurm answers, and say whether the sweep had any jobs."""
    with suppress(NoAnswer):
        jobs = []
        for name, named in _by_name(folder).items():
            commands.cancel(name, named, only_pending=True)
            jobs += named
        if folder.slurm.is_dir():
            bury(Results(folder), jobs)
        return bool(jobs)
    return False


def _cancel(folder: Folder) -> int:
    """Cancel the folder's jobs, and return how many there were. Running ones get only a few seconds to save."""
    for name, jobs in (found := _by_name(folder)).items():
        commands.cancel(name, jobs)
    return sum(map(len, found.values()))


def empty(folder: Folder) -> int:
    """Cancel the folder's jobs, wait until none is in the queue, and return how many there were."""
    # They are cancelled again and again, since one may have requeued itself meanwhile.
    if (at_first := _cancel(folder)) and not wait_until(lambda: not _cancel(folder), _EMPTY_WITHIN_S, 2):
        raise Unfinished(
            f"Slurm has not yet removed all the cancelled jobs. Look: squeue --name={','.join(job_names(folder))}"
        )
    return at_first


def tally(jobs: Sequence[Job]) -> str:
    """Count the jobs by state, as in "2 running, 1 pending (Resources)"."""
    groups: dict[str, int] = defaultdict(int)
    for job in jobs:
        why = f" ({job.reason.partition(',')[0]})" if job.is_pending and job.reason else ""
        groups[f"{job.state.lower()}{why}"] += 1
    return ", ".join(f"{number} {state}" for state, number in groups.items())


def describe(jobs: Sequence[Job]) -> list[str]:
    """Return a sentence for each running job, and one for all the jobs that are pending for the same reason."""
    lines, waiting = [], defaultdict(list)
    for job in jobs:
        if job.is_pending:
            waiting[job.reason, reasons.why_pending(job.reason, job.restarts)].append(job)
            continue
        limited = job.state == "RUNNING" and job.seconds_left < float("inf")
        left = f", with {duration(job.seconds_left)} until its time limit" if limited else ""
        lines.append(f"Job {job.id} is {job.state.lower()}{f' on {job.node}' if job.node else ''}{left}.")
    for (reason, why), alike in waiting.items():
        ids = listed([job.id for job in alike], _MOST_IDS)
        who = f"{len(alike)} jobs ({ids}) are" if alike[1:] else f"Job {ids} is"
        starts = min((job.starts_at for job in alike if job.starts_at), default="")
        when = f" Slurm expects a start at {starts.replace('T', ' ')}." if starts else ""
        lines.append(f"{who} pending{f' for {reason}' if reason else ''}{f': {why}' if why else ''}.{when}")
    return lines


def record(job: Job) -> dict[str, Any]:
    pending = {"reason": job.reason, "node": None} if job.is_pending else {"reason": None, "node": job.node}
    return {"id": job.id, "state": job.state.lower(), "restarts": job.restarts, **pending}


def about_wandb(submitted: Submitted) -> str | None:
    if submitted.nodes_reach_wandb() is not False:
        return None
    name = submitted.folder.name
    return f"The compute nodes cannot reach W&B. `run` sends the curves as it watches, as does: sweeper sync {name}"


def troubles(submitted: Submitted, jobs: Sequence[Job]) -> list[str]:
    """Return what went wrong with the jobs that have left the queue. Jobs that say the same share a line."""
    found: dict[str, list[str]] = defaultdict(list)
    in_queue = {job.id for job in jobs}
    for job_id in submitted.begun():
        if job_id not in in_queue and (trouble := submitted.trouble(job_id)) != "":
            found[trouble or ""].append(job_id)
    return [
        f"Job {ids[0]}{f', like {len(ids) - 1} more,' if ids[1:] else ''} {trouble or _last_words(submitted, ids[0])}"
        for trouble, ids in found.items()
    ]


def _last_words(submitted: Submitted, job_id: str) -> str:
    log, lines = submitted.log(job_id), []
    with suppress(OSError):
        lines = log.read_text(errors="replace").splitlines()[-_LOG_LINES:]
    if not lines:
        return "ended before sweeper started in it, and printed nothing. Check sweeper.slurm.setup."
    return "\n  ".join([f"ended unexpectedly. Its log, {shown(log)}, ends:", *lines])
