"""Takes a sweep from its plan to its end, on any back end: attaches or starts, watches, and sums up."""

import signal
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import replace
from shlex import quote
from typing import Protocol

from sweeper.app import steer
from sweeper.app.plan import Plan
from sweeper.app.regrid import has_other_grid, regrid
from sweeper.backends import registry
from sweeper.backends.base import Backend, Job, JobResult, Launch, Listener, Phase, Proposal
from sweeper.errors import ExitStatus, SweeperError, writing_to
from sweeper.formatting import count
from sweeper.model import Outcome
from sweeper.store import grids, lock
from sweeper.store.folder import Folder
from sweeper.store.journal import Session
from sweeper.store.results import Results

TICK_S = 0.25
# How a worker's leaving ends its command, while the sweep goes on with the others.
_LEFT = {
    Outcome.FINISHED: ExitStatus.DONE,
    Outcome.HALTED: ExitStatus.FAILED,
    Outcome.STOPPED: ExitStatus.INTERRUPTED,
}


class Terminal(Listener, Protocol):
    """Is the terminal, as the driver uses it."""

    def confirm(self, proposal: Proposal) -> None:
        """Show the terms, and raise unless the user agrees to them."""

    def on_interrupt(self, handler: Callable[[int], object]) -> AbstractContextManager[None]: ...

    def watch(
        self, folder: Folder, until: Callable[[Results], bool], footer: Callable[[Results], str] | None
    ) -> Results:
        """Show the sweep until the condition holds. Without a footer, only its notes are shown."""

    def show_outcome(self, results: Results, this_session: bool) -> None: ...

    def show_next(self, results: Results, this_session: bool) -> None:
        """Show the end of the summary, which has to wait for the report."""


class Monitor:
    """Polls a back end, and handles Ctrl-C.

    A job that this command owns is stopped, and watched to its end. Otherwise Ctrl-C raises, as it does before the
    watching begins, and the back end's `close` gives back the machines that are not set up yet.
    """

    def __init__(self, backend: Backend, detach: bool) -> None:
        self._backend, self._detach = backend, detach
        self.job: Job | None = Job(Phase.STARTING, owned=not backend.is_remote)
        self.signals: list[int] = []
        self._handled = 0

    def on_signal(self, number: int) -> None:
        self.signals.append(number)
        if (
            not (self.job and self.job.owned) and not self.signals[1:]
        ):  # a second must not cut a release short
            raise KeyboardInterrupt

    def is_over(self, results: Results) -> bool:
        """Say whether the job is over, or is to be left to itself."""
        if self._handled < len(self.signals):
            self._handled = len(self.signals)
            self._backend.interrupt(at_once=self.signals.count(signal.SIGINT) > 1)
        self.job = job = self.job and self._backend.poll(results)
        if job is None:
            return True
        return not job.owned if self.signals else self._detach and job.phase is Phase.WORKING

    def is_reporting(self) -> bool:
        return bool(self.job and self.job.phase is Phase.REPORTING)


def run(plan: Plan, launch: Launch, view: Terminal, plan_again: Callable[[], Plan]) -> int:
    """Return the exit status. Runs are only ever started on the back end that the plan names."""
    while True:
        asked = registry.load(plan.backend)(plan.folder, view)
        busy, job = registry.running(plan.folder, view)
        attaches = busy is not None and not asked.joins(launch)
        backend = busy if busy and attaches else asked
        monitor, is_summed_up = Monitor(backend, launch.detach), False
        try:
            with ExitStack() as signals, closing(backend):
                if not job and launch.remaining().is_over:
                    return _nothing_left(plan, view)
                if proposal := None if attaches else asked.propose(launch):
                    view.confirm(proposal)
                elif job:
                    view.say(_already(job, launch.detach))
                if not job or job.phase is not Phase.ENDING or proposal:
                    _steer(plan, launch, job, view)
                    launch = replace(launch, retry_failed=False)  # they get one new try
                if proposal:
                    proposal.start(launch)
                else:
                    backend.attach(launch, may_start=type(backend) is type(asked))
                signals.enter_context(view.on_interrupt(monitor.on_signal))
                if proposal or (job and job.phase is not Phase.ENDING):
                    view.say(f"Live page: sweeper ui {quote(plan.folder.name)}")
                results, is_summed_up = _watch(backend, monitor, view)
        except lock.AlreadyRunning:  # another command was quicker
            time.sleep(TICK_S)
            continue
        except KeyboardInterrupt:
            backend.leave()
            return ExitStatus.INTERRUPTED
        except SweeperError:
            if backend.is_remote and backend.find():
                backend.leave()
            raise
        if monitor.job:
            backend.leave()
            return ExitStatus.INTERRUPTED if monitor.signals else ExitStatus.DONE
        ended = backend.finish(results)
        if not (attaches and job and _goes_on(plan, launch, job, ended, view)):
            status = _sum_up(Results(plan.folder, since=results), ended, view, monitor, is_summed_up)
            is_left_out = attaches and not launch.remaining().is_over  # its grid was not taken up
            return status or (ExitStatus.UNFINISHED if is_left_out else ExitStatus.DONE)
        plan = plan_again()
        launch = replace(
            plan.launch, retry_failed=launch.retry_failed, detach=launch.detach, partial=launch.partial
        )


def run_owned(backend: Backend, start: Callable[[], object], is_interrupted: Callable[[], bool]) -> bool:
    """Start an owned launch and see it to its end, with no view. Return whether it was interrupted."""
    results = None
    with closing(backend):
        start()
        while backend.poll(results := Results(backend.folder, since=results)):
            if is_interrupted():
                return True
            time.sleep(TICK_S)
    return False


def _already(job: Job, detach: bool) -> str:
    if job.phase is Phase.ENDING:
        return f"Waiting for the last start of this sweep to end{f', on {job.place}' if job.place else ''}."
    watching = "" if detach else "; watching it. Ctrl-C leaves it running"
    return f"It is already {f'on {job.place}' if job.place else 'running'}{watching}."


def _steer(plan: Plan, launch: Launch, job: Job | None, view: Terminal) -> None:
    """Give the sweep what this command brings: its grid and settings if it is running, and a retry."""
    if job and job.phase is not Phase.ENDING:
        if not launch.join:
            regrid(plan, view, job.start)
        elif has_other_grid(plan):
            view.warn(
                "It is running with another grid, which this worker takes up. To change the grid, leave out --join."
            )
    if launch.retry_failed:
        steer.retry(launch, view)


def _watch(backend: Backend, monitor: Monitor, view: Terminal) -> tuple[Results, bool]:
    """Return the last look at the sweep, and whether its outcome has been shown already."""
    results = view.watch(
        backend.folder, lambda results: monitor.is_over(results) or monitor.is_reporting(), backend.footer
    )
    if not monitor.is_reporting():
        return results, False
    view.show_outcome(results, this_session=True)
    return view.watch(backend.folder, monitor.is_over, None), True


def _goes_on(plan: Plan, launch: Launch, found: Job, ended: JobResult, view: Terminal) -> bool:
    """Say whether, after a job that it only attached to, this command still has to start what it was asked to."""
    if launch.remaining().is_over:
        return found.phase is Phase.ENDING and has_other_grid(plan)
    if found.phase is Phase.ENDING or ended.was_lost:
        return True
    results, session = Results(launch.folder), ended.session
    has_our_grid = {run.id for run in results.runs} >= {run.id for run in launch.sweep.runs}
    if session and session.outcome is Outcome.FINISHED and results.state != "finished" and has_our_grid:
        view.say("Starting the runs that it has left for a new start.")
        return True
    return False


def _nothing_left(plan: Plan, view: Terminal) -> int:
    with writing_to(plan.folder.path):
        plan.folder.create(plan.sweep.root)
        with lock.held(plan.folder):
            grids.save(plan.folder, plan.sweep)
    view.say("Nothing is left to run.")
    view.show_outcome(results := Results(plan.folder), this_session=False)
    if not _report_is_current(results):
        from sweeper.report.write import write_report

        write_report(results)
    view.show_next(results, this_session=False)
    return results.exit_status


def _report_is_current(results: Results) -> bool:
    """Say whether the whole report was written after the last change to the sweep."""
    folder, session = results.folder, results.history.session
    # A rented machine's files arrive after the times that they record, and workers' clocks differ.
    if not session or session.outcome is not Outcome.FINISHED or results.remote_jobs or session.start:
        return False
    changes = [attempt.ended or float("inf") for attempt in results.history.all_attempts()]
    try:
        changes += [path.stat().st_mtime for path in (results.grid_file, *folder.requests.glob("*"))]
        written = [(folder.report / name).stat().st_mtime for name in ("index.html", "curves.csv")]
    except OSError:
        return False
    return min(written) > max(changes)


def _sum_up(results: Results, ended: JobResult, view: Terminal, monitor: Monitor, is_summed_up: bool) -> int:
    """Show how the sweep stands now that its job is over, and return the exit status."""
    session, is_finished = ended.session, results.state == "finished"
    if session and session.outcome is Outcome.ERROR:
        raise SweeperError(session.message)
    if session and session.start and results.running:
        status = _say_left(results, session, view)
    else:
        if not is_summed_up:
            view.show_outcome(results, this_session=session is not None)
        view.show_next(results, this_session=session is not None)
        ended_by_itself = session is not None and not ended.was_cut_short
        status = results.exit_status if is_finished or ended_by_itself else ExitStatus.UNFINISHED
    return ExitStatus.INTERRUPTED if monitor.signals and not is_finished else status


def _say_left(results: Results, session: Session, view: Terminal) -> int:
    is_done = session.outcome is Outcome.FINISHED
    view.say(session.message or ("Nothing is left to claim." if is_done else "This worker has stopped."))
    name, others = results.folder.name, count(len(results.alive), "other worker")
    view.say(f"{name} goes on with {others}. Look: sweeper status {name}   End it: sweeper stop {name}")
    return _LEFT.get(session.outcome or Outcome.BUG, ExitStatus.UNFINISHED)
