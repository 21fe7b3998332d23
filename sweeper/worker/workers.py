"""Saves a sweep for several workers, and says what became of one."""

import shlex
from contextlib import suppress
from enum import IntEnum

from sweeper.errors import Stopped, SweeperError, Unfinished
from sweeper.model import ENDED, Outcome, Sweep
from sweeper.project import code_version
from sweeper.store import grids, leases, sources
from sweeper.store.folder import Folder, shown
from sweeper.store.journal import Attempt, History, Session
from sweeper.store.remaining import remaining
from sweeper.store.results import Results, check_version
from sweeper.store.series import curves
from sweeper.store.sharing import starts
from sweeper.store.sharing.starts import SweepStart
from sweeper.store.steering import Steering


class Exit(IntEnum):
    """Says how a worker ended, to whatever started it."""

    NOTHING_LEFT = 0  # to claim; other workers may still be running theirs
    HALTED = 1
    ERROR = 2
    WORK_LEFT = 3  # it was stopped by a signal or its deadline
    BROKEN = 4
    STOPPED = 130  # by `sweeper stop`


_EXITS = {
    Outcome.FINISHED: Exit.NOTHING_LEFT,
    Outcome.HALTED: Exit.HALTED,
    Outcome.ERROR: Exit.ERROR,
    Outcome.STOPPED: Exit.WORK_LEFT,
    Outcome.DEADLINE: Exit.WORK_LEFT,
}


def prepare(sweep: Sweep, folder: Folder, *, resume: bool) -> SweepStart | None:
    """Save the sweep for workers and return their start, or None if nothing is left to run.

    If the sweep is running, the start is that of its workers, whose grid and code stay as they are. If `sweeper stop`
    has ended it, this raises `Stopped` unless `resume` says that the user is asking now, and not a job that may have
    been queued before the stop.
    """
    folder.create(sweep.root)
    if leases.unsettled(folder):
        raise SweeperError(
            f"{folder.name} is running on machines with a disk of their own, so no worker can join it. "
            f"Stop it first: sweeper stop {folder.name}"
        )
    try:
        results = Results(folder) if grids.paths(folder) else None
        history = results.history if results else History(folder)
        if not (start := results and running_start(results)):
            is_over = remaining(sweep, history).is_over
            if not is_over and not resume:
                check_not_stopped(history)
            grids.save(folder, sweep)
            if is_over:
                return None
            sources.copy_in(folder, sweep)
            start = starts.new(history, code_version.store(sweep, folder))
        starts.save(folder, start)
    except OSError as error:
        raise Unfinished(
            f"Cannot write to {folder.path}: {error.strerror}. Mend that, and the same command resumes."
        ) from None
    return start


def check_not_stopped(history: History) -> None:
    """Raise `Stopped` if nobody has started the sweep since the last `sweeper stop`."""
    folder = history.folder
    if stops := [shown(folder.request(name)) for name in starts.stops_in_force(history)]:
        raise Stopped(
            f"{folder.name} was stopped with `sweeper stop`, so this job does not start it again. To resume it, type "
            f"this command in a terminal, or leave out --join. To let jobs resume it: rm {shlex.join(stops)}"
        )


def running_start(results: Results) -> SweepStart | None:
    """Return the start of the sweep's workers or of its lone controller, unless they are being stopped."""
    check_version(results)
    history = results.history
    for session in reversed(results.alive):
        start = start_of(history, session)
        if not start.is_stopped(history.steering) and not session.live.get("stopping"):
            return start
    return None


def start_of(history: History, session: Session) -> SweepStart:
    saved = starts.read(history.folder, session.start) if session.start else None
    return saved or starts.of_lone(history, session)


def exit_status(outcome: Outcome, was_stopped: bool) -> Exit:
    status = _EXITS.get(outcome, Exit.BROKEN)
    return Exit.STOPPED if was_stopped and status is Exit.WORK_LEFT else status


def is_stopped(folder: Folder, start: str) -> bool:
    """Say whether `sweeper stop` has ended this start."""
    saved = starts.read(folder, start)
    return saved is not None and saved.is_stopped(Steering(folder))


def made_progress(folder: Folder, job: str, restarts: int) -> bool:
    """Say whether a run ended for good, or saved something to resume from, in this life of a job."""
    history, resumes_itself = History(folder), bool(grids.newest(folder)["settings"].get("resume_args"))
    sessions = {
        name for name, one in history.sessions.items() if (one.job, one.job_restarts) == (job, restarts)
    }
    attempts = (one for one in history.all_attempts() if one.session in sessions)
    return any(_kept_anything(folder, attempt, resumes_itself) for attempt in attempts)


def _kept_anything(folder: Folder, attempt: Attempt, resumes_itself: bool) -> bool:
    if attempt.state in ENDED or attempt.kept_s:
        return True
    directory = folder.attempt(attempt.run_id, attempt.name)
    if attempt.ended is None and ((progress := curves.progress(directory)).saved_at or progress.returned):
        return True
    with suppress(OSError):
        began, files = directory.config.stat().st_mtime, folder.run_dir(attempt.run_id).rglob("*")
        return resumes_itself and any(path.is_file() and path.stat().st_mtime >= began for path in files)
    return False
