"""Runs one point of a sweep for a short time, through the engine's own runner, and reads it as a sweep would."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from typing import Protocol

from sweeper.app import check_files, check_ranking, check_resume
from sweeper.app.check_files import Files
from sweeper.app.check_resume import Resume
from sweeper.app.plan import make_plan
from sweeper.app.request import Request
from sweeper.app.scratch import Scratch, scratch
from sweeper.engine import hardware
from sweeper.engine.device.runner import Runner
from sweeper.engine.ledger import Ledger
from sweeper.engine.messages import Assignment, Ending, Status
from sweeper.errors import SweeperError
from sweeper.formatting import duration
from sweeper.model import Reason, Run, State, Sweep
from sweeper.report.origins import Findings, Problem, findings
from sweeper.report.ranking.leaderboard import Ranking, ranked
from sweeper.schedule.capacity import threads
from sweeper.store.results import Results

_POLL_S = 0.25
_GRACE_S = 3.0  # for a run to save in, once its time is over


class View(Protocol):
    interrupts: int  # how often the user has asked to end it

    def warn(self, text: str) -> None: ...

    def running(self, seconds: float, step: int | None, metrics: int) -> None:
        """Show how far the run is, and how many metrics it has."""


@dataclass(frozen=True)
class Point:
    sweep: Sweep
    run: Run
    refusal: str = ""  # why `run` would not start this sweep
    apple: bool = False


@dataclass(frozen=True)
class Checked:
    ending: str  # finished, stopped or failed
    seconds: float
    error: str
    output: str  # its last lines, unless it finished
    step: int | None
    found: Findings
    ranking: Ranking
    files: Files
    resume: Resume
    problems: list[Problem]


def choose_point(request: Request, say: Callable[[str], None]) -> Point:
    """Return the first run that is still to do: of the rehearsal, if the sweep needs a GPU and there is none."""
    try:
        plan = make_plan(request)
        to_do = (run for run in plan.sweep.runs if plan.state(run.id) is State.WAITING)
        point = Point(plan.sweep, next(to_do, plan.sweep.runs[0]), apple=plan.launch.apple)
    except SweeperError as refusal:
        sweep = request.load(request.rehearse)  # this raises too, if there is nothing to run
        point = Point(sweep, sweep.runs[0], str(refusal))
    lacks_gpu = point.run.gpus and not point.apple and not hardware.visible_gpus()
    if lacks_gpu and not point.sweep.rehearsal and point.sweep.settings.rehearsal is not None:
        try:
            sweep = request.load(rehearse=True)
            point = Point(sweep, sweep.runs[0], point.refusal)
            say("There is no CUDA GPU here, so this checks the rehearsal.")
        except SweeperError as error:  # as with --top, when only the real sweep has results
            say(f"The rehearsal cannot be used. {error}")
    for note in point.sweep.notes:
        say(note)
    return point


def check(point: Point, limit_s: float, view: View) -> Checked:
    """Run `prepare` and the point for at most `limit_s` together, and return what was seen. Nothing is kept."""
    sweep, run = point.sweep, point.run
    with scratch(sweep, run, view.warn, point.apple) as place:
        started = time.time()
        ending, seconds = _attempt(sweep, place, limit_s, view)
        results = Results(place.folder)
        result, is_cut = results.runs[0], ending.reason is Reason.PRUNED
        found, ranking = findings(results, result), ranked(results)
        files = check_files.written(sweep, place.folder.run_dir(run.id), found, started)
        # What a run has not shown by now, it may yet show.
        so_far = "" if ending.reason is Reason.DONE else f" in {duration(seconds)}"
        resume = check_resume.outlook(sweep, results, ending, files, so_far)
        problems = [Problem(f"`sweeper run` would refuse. {point.refusal}")] if point.refusal else []
        if is_cut and not results.attempt_dir(result.attempts[-1]).config.exists():
            problems.append(Problem("sweeper.prepare took all the time. Give it longer:", [_longer(limit_s)]))
        elif is_cut or ending.reason is Reason.DONE:
            longer = _longer(limit_s) if is_cut else ""
            problems += check_ranking.problems(results, ranking, found, longer, point.refusal)
            problems += resume.problems
        problems += check_files.problems(sweep, run, files)
        how = "stopped" if is_cut else "finished" if ending.reason is Reason.DONE else "failed"
        error = (result.attempts[-1].message or ending.message) if how == "failed" else ""
        return Checked(
            how, seconds, error, ending.output, result.step, found, ranking, files, resume, problems
        )


def _longer(limit_s: float) -> str:
    return f"--for {max(1, round(limit_s * 5 / 60))}m"


def _attempt(sweep: Sweep, place: Scratch, limit_s: float, view: View) -> tuple[Ending, float]:
    """Run and journal the attempt, and return its ending and how long it took."""
    run, gpus = place.assignment.run, place.assignment.gpus
    runner = Runner(hardware.Device(gpus[0]) if gpus else None)
    info = runner.join(place.setup)
    if info.problem:
        raise SweeperError(info.problem)
    ledger = Ledger(place.folder, sweep.name, retries=0)
    ledger.open(False, usd_per_hour=0.0, lease=None, cloud=None)
    count = threads(run, 1, sweep.settings.resources.per_gpu, info.machine)
    name, _ = ledger.begin(run, machine=info.host, gpus=gpus, code=None, threads=count)
    unprepared = [run] if sweep.settings.prepare else []
    assignment = replace(place.assignment, name=name, threads=count, unprepared=unprepared)
    ending, seconds = _follow(runner, assignment, limit_s, view)
    ledger.end(run, ending)
    return ending, seconds


def _follow(runner: Runner, assignment: Assignment, limit_s: float, view: View) -> tuple[Ending, float]:
    """Wait for the attempt, and end it on time. It ends as pruned, so that its metrics count as final."""
    began, seconds = time.monotonic(), 0.0
    with ThreadPoolExecutor(1) as thread:
        call = thread.submit(runner.attempt, assignment)
        try:
            while not call.done() and seconds < limit_s and not view.interrupts:
                status = runner.poll().attempts.get(assignment.run.id) or Status(assignment.name)
                view.running(seconds, status.step, len(status.metrics))
                wait([call], min(_POLL_S, limit_s - seconds))
                seconds = time.monotonic() - began
        finally:
            while not call.done():
                runner.stop_all(Reason.PRUNED, 0 if view.interrupts > 1 else _GRACE_S)
                wait([call], _POLL_S)
        return call.result(), seconds
