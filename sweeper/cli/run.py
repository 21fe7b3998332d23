"""`sweeper run`: start a controller or find one, watch it, and sum up."""

import signal
import socket
import subprocess
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from rich.console import Console

from sweeper.app.plan import Plan, Request, make_plan
from sweeper.app.regrid import has_other_grid, regrid
from sweeper.backends.local import controllers as local
from sweeper.backends.slurm import squeue
from sweeper.cli import terminal
from sweeper.cli.billing import LeaseLines, refreshed
from sweeper.cli.live import Watcher
from sweeper.cli.status import document
from sweeper.cli.summary import show_next, show_outcome, summarize
from sweeper.cli.terminal import say
from sweeper.errors import SweeperError
from sweeper.formatting import count
from sweeper.model import Outcome, State
from sweeper.store import leases, lock
from sweeper.store.folder import shown
from sweeper.store.journal import Session
from sweeper.store.results import Results
from sweeper.store.slurm_files import Submitted
from sweeper.worker import workers
from sweeper.worker.searching import describe


@dataclass(frozen=True)
class Flags:
    retry_failed: bool
    detach: bool
    yes: bool
    partial: bool
    json: bool


def run(request: Request, flags: Flags, prints_json: bool = True) -> int:
    out = terminal.console(stderr=flags.json)
    plan = make_plan(replace(request, refresh=cache(refreshed)), to_run=True)
    if leases.unsettled(plan.folder):
        refreshed(plan.folder.path)
        plan = make_plan(request, to_run=True)
    if plan.sweep.rehearsal:
        why = "" if request.rehearse else "There is no CUDA GPU here. "
        say(out, f"{why}Running the rehearsal: a small version of the sweep, on the CPU.", "bold yellow")
    for note in plan.notes:
        say(out, note, "yellow")
    runs = f"{count(len(plan.states), 'run')} ({plan.tally()})"
    if search := describe(plan.sweep):
        end = f"of {count(search['runs'], 'run')}" if search["runs"] else "until its target"
        runs = f"a {search['method']} search {end}, with {runs} known so far,"
    say(out, f"{plan.sweep.name}: {runs} in {shown(plan.folder.path)}")
    if plan.mode != "slurm" and not request.join:
        squeue.check_empty(plan.folder)
    if plan.mode in ("cloud", "slurm", "hosts") and _is_untried(plan, request):
        say(out, "None of it has run yet. `sweeper check`, with the same arguments, tries it here.")
    if request.join:
        status = _join(out, plan, flags)
    elif _is_for_hosts(plan):
        status = _run_on_hosts(out, plan, request, flags)
    elif plan.mode == "slurm":
        status = _run_on_slurm(out, plan, flags)
    elif leases.unsettled(plan.folder) or (plan.mode == "cloud" and not local.is_running(plan.folder)):
        status = _run_rented(out, plan, request, flags)
    elif plan.mode in ("cloud", "hosts"):
        status = _attach(out, plan, request, flags)
    else:
        status = _run_here(out, plan, request, flags)
    if flags.json and prints_json:
        queue = squeue.status(plan.folder)
        terminal.print_json(document(Results(plan.folder), queue=queue))
    return status


def _is_untried(plan: Plan, request: Request) -> bool:
    """Say whether no run of the sweep, its rehearsal or a bench has begun, and no machine is on its way."""
    folder = plan.folder
    if plan.started or folder.benches() or leases.unsettled(folder) or Submitted.newest(folder):
        return False
    return not replace(request, dir=None).folder(f"{plan.sweep.name}-rehearsal").runs.exists()


def _run_on_slurm(out: Console, plan: Plan, flags: Flags) -> int:
    from sweeper.cli import slurm_run

    submitted = slurm_run.submit(out, plan, flags.retry_failed)
    return slurm_run.watch(out, submitted, flags.detach) if submitted else nothing_left(out, plan)


def _is_for_hosts(plan: Plan) -> bool:
    """Say whether the sweep is on SSH hosts, or is to start there."""
    if unsettled := leases.unsettled(plan.folder):
        return unsettled[-1].is_free
    return plan.mode == "hosts" and not local.is_running(plan.folder)


def _run_on_hosts(out: Console, plan: Plan, request: Request, flags: Flags) -> int:
    from sweeper.app import hosts_run
    from sweeper.cli import hosts, renting

    was_over = any(lease.ended for lease in leases.unsettled(plan.folder))
    try:
        lease = hosts_run.run(plan, hosts.HostsView(out, flags.detach), flags.retry_failed)
    except KeyboardInterrupt:
        hosts.say_detached(out, plan.folder)
        return 130
    if lease is None:
        return nothing_left(out, plan)
    if not lease.released:
        hosts.say_detached(out, plan.folder)
        return 0
    if plan.mode != "hosts" and (was_over or hosts_run.was_cut_off(lease)):  # it was to run somewhere else
        return run(request, flags, prints_json=False)
    return renting.sum_up(out, lease)


def _run_rented(out: Console, plan: Plan, request: Request, flags: Flags) -> int:
    from sweeper.app import rented_run
    from sweeper.cli import renting

    view = renting.RentedView(out, flags.yes, flags.detach)
    try:
        lease = rented_run.run(plan, view, flags.retry_failed, flags.partial)
    except KeyboardInterrupt:
        renting.say_detached(out, plan.folder)
        return 130
    except SweeperError:
        if any(one.fleet and not one.released for one in leases.unsettled(plan.folder)):  # the others go on
            renting.say_detached(out, plan.folder)
        raise
    if lease is None:
        return nothing_left(out, plan)
    if not lease.released:
        renting.say_detached(out, plan.folder)
        return 0
    if plan.mode != "cloud" and lease.vanished:  # the user asked for this machine, and not for another lease
        if plan.mode == "hosts":
            return _run_on_hosts(out, make_plan(request, to_run=True), request, flags)
        say(out, "Going on here.")
        return _run_here(out, make_plan(request, to_run=True), request, flags)
    return renting.sum_up(out, lease)


def _run_here(out: Console, plan: Plan, request: Request, flags: Flags) -> int:
    try:
        controller = local.start(plan, request.address, flags.retry_failed, flags.detach)
    except lock.AlreadyRunning:
        results = Results(plan.folder)
        if results.running and not results.live.get("stopping"):
            return _attach(out, plan, request, flags)
        say(out, "Waiting for the last start of this sweep to end.")
        local.wait(plan.folder)
        return _run_here(out, make_plan(request, to_run=True), request, flags)
    if not controller:
        return nothing_left(out, plan)
    return _follow(out, plan, controller, plan.folder.controller_log, flags, stays=True)


def _join(out: Console, plan: Plan, flags: Flags) -> int:
    if not (worker := local.join(plan, flags.retry_failed, flags.detach)):
        return nothing_left(out, plan)
    if has_other_grid(plan):
        text = "It is running with another grid, which this worker takes up. To change the grid, leave out --join."
        say(out, text, "yellow")
    return _follow(out, plan, *worker, flags, stays=False)


def nothing_left(out: Console, plan: Plan) -> int:
    say(out, "Nothing is left to run.")
    results = Results(plan.folder)
    show_outcome(out, results, this_session=False)
    if not local.report_is_current(results):
        from sweeper.report.write import write_report

        write_report(results)
    show_next(out, results, this_session=False)
    return results.exit_status


def _follow(
    out: Console, plan: Plan, controller: "subprocess.Popen[bytes]", log: Path, flags: Flags, stays: bool
) -> int:
    """Watch a controller. With `stays`, go on watching the workers that have joined it once it has left."""
    signals: list[int] = []
    salt = plan.folder.header().get("salt")

    def interrupted(number: int) -> None:
        signals.append(number)
        if signals.count(signal.SIGINT) > 1 and controller.stdin:
            controller.stdin.close()
        else:
            controller.send_signal(signal.SIGINT)

    terminal.on_interrupt(interrupted)
    watcher, told = Watcher(out, plan.folder), False

    def over(results: Results) -> bool:
        nonlocal told
        if signals and not told:
            told = True
            say(
                out,
                f"Stopping, within {plan.sweep.settings.stop_grace:g}s. Ctrl-C again ends at once.",
                "yellow",
            )
        own = _own_session(plan, controller, results)
        if controller.poll() is None:
            return bool(flags.detach and not signals and own and own.live.get("attempts"))
        if signals or flags.detach or controller.returncode < 0:
            return True
        return not (own and _has_more_to_see(results, own, stays))

    def finished(results: Results) -> bool:
        own = _own_session(plan, controller, results)
        is_alone = own is not None and own.outcome is Outcome.FINISHED and not own.start
        return is_alone and results.state == "finished"

    try:
        results = watcher.watch(lambda results: over(results) or finished(results))
        if early := finished(results):
            show_outcome(out, results, this_session=True)
            results = watcher.watch(over, quietly=True)
    except BaseException:  # a closed pipe, say. Left alone, the controller would end with us and save nothing
        if not flags.detach:
            controller.send_signal(signal.SIGINT)
            controller.wait()
        local.check_folder(plan.folder, salt)
        raise
    local.check_folder(plan.folder, salt)
    if controller.returncode is None:
        _say_detached(out, plan)
        return 0
    session = _own_session(plan, controller, results)
    if session and session.outcome == Outcome.ERROR:
        raise SweeperError(session.message)
    if not signals and not (session and session.outcome):
        with suppress(OSError):
            say(out, "\n".join(log.read_text(errors="replace").splitlines()[-15:]))
        say(out, f"The controller ended unexpectedly, with status {controller.returncode}.", "red")
    if session and session.start and results.running:
        return _say_left(out, plan, results, session, interrupted=bool(signals))
    (show_next if early else summarize)(out, results, this_session=session is not None)
    return 130 if signals and results.state != "finished" else results.exit_status if session else 3


def _own_session(plan: Plan, controller: "subprocess.Popen[bytes]", results: Results) -> Session | None:
    new = (one for name, one in sorted(results.history.sessions.items()) if name not in plan.sessions)
    own = [one for one in new if (one.pid, one.host) == (controller.pid, socket.gethostname())]
    return own[-1] if own else None


def _has_more_to_see(results: Results, own: Session, stays: bool) -> bool:
    """Say whether to watch the other workers after ours has left, as is worth while if they are about to end."""
    if not own.start or not results.present:
        return False
    if own in results.alive:  # the last look was before it left
        return True
    if own.outcome is Outcome.STOPPED:
        return workers.is_stopped(results.folder, own.start)
    is_ending = all(run.state not in (State.WAITING, State.RUNNING) for run in results.runs)
    return is_ending or (stays and own.outcome is Outcome.FINISHED)


def _say_left(out: Console, plan: Plan, results: Results, session: Session, interrupted: bool) -> int:
    """Say why this machine's worker has left a sweep that goes on, and return its exit status."""
    is_done = session.outcome is Outcome.FINISHED
    say(out, session.message or ("Nothing is left to claim." if is_done else "This worker has stopped."))
    name, others = plan.folder.name, count(len(results.alive), "other worker")
    say(out, f"{name} goes on with {others}. Look: sweeper status {name}   End it: sweeper stop {name}")
    if interrupted or session.outcome is Outcome.STOPPED:
        return 130
    return 0 if is_done else 1 if session.outcome is Outcome.HALTED else 3


def _attach(out: Console, plan: Plan, request: Request, flags: Flags) -> int:
    say(out, f"It is already running{'' if flags.detach else '; watching it. Ctrl-C leaves it running'}.")
    regrid(plan, LeaseLines(out))
    if flags.detach and Results(plan.folder).running:
        return 0
    try:
        watcher = Watcher(out, plan.folder)
        seen = {} if lock.holder(plan.folder) else {one.name: one.last_seen for one in watcher.results.alive}
        results = watcher.watch(lambda now: not now.present and lock.holder(plan.folder) is None)
    except KeyboardInterrupt:
        _say_detached(out, plan)
        return 130
    session = results.session
    was_dead = session and not session.outcome and session.last_seen == seen.get(session.name)
    if session and was_dead and plan.mode != "cloud":
        say(out, f"Its controller on {session.host} has not been heard from. Going on here.")
        return _run_here(out, make_plan(request, to_run=True), request, flags)
    ours = {run.id for run in results.runs} >= {run.id for run in plan.sweep.runs}
    if (
        session
        and session.outcome is Outcome.FINISHED
        and results.state != "finished"
        and ours
        and plan.mode not in ("cloud", "hosts")
    ):
        say(out, "Starting the runs that it has left for a new start.")
        return _run_here(out, make_plan(request, to_run=True), request, flags)
    summarize(out, results, this_session=True)
    unstarted = any(results.history.state(run) is State.WAITING for run in plan.sweep.runs)
    return results.exit_status or (3 if unstarted else 0)


def _say_detached(out: Console, plan: Plan) -> None:
    name = plan.folder.name
    say(out, f"It goes on in the background. Look: sweeper status {name}   End it: sweeper stop {name}")
