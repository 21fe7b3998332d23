"""Runs a sweep's controller in a process of its own: `python -m sweeper.programs controller FOLDER`.

It needs only the sweep folder and the project, so it is the same here and on a rented machine. All that it
has to say goes into the journal; `sweeper run` is one of the journal's readers.
"""

import os
import shutil
import signal
import socket
import sys
import threading
import time
import traceback
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, cast

from sweeper import clock, notify, processes, tracking
from sweeper.bench.round_scheduler import RoundScheduler
from sweeper.engine import hardware
from sweeper.engine.controller import Controller, Hooks, Limits
from sweeper.engine.ledger import Ledger
from sweeper.engine.messages import Setup
from sweeper.engine.ray import cleanup, cluster, restart
from sweeper.errors import SweeperError
from sweeper.model import UNMONITORED, Guide, Outcome, Sweep, secret_placeholder
from sweeper.project import code_version, interpreter
from sweeper.project.imports import heavy_imports
from sweeper.store import fence, grids, leases, lock, sources
from sweeper.store.folder import Folder
from sweeper.store.jsonl import write_json
from sweeper.store.results import Results, check_version
from sweeper.store.schema import StoredSettings
from sweeper.store.sharing import starts
from sweeper.store.sharing.starts import SweepStart
from sweeper.worker import searching, workers
from sweeper.worker.cooperation import Cooperation
from sweeper.worker.options import WorkerOptions

if TYPE_CHECKING:
    from sweeper.worker.fleet_member import FleetMember

_WRAP_UP_S = 20  # kept back from a deadline, for the report and W&B
_WANDB_PATIENCE_S = {
    Outcome.FINISHED: 60.0,
    Outcome.HALTED: 10.0,
    Outcome.STALLED: 10.0,
    Outcome.DEADLINE: 10.0,
}
_terminated = threading.Event()


def main() -> int:
    options = WorkerOptions.parse(sys.argv[1:])
    stop = threading.Event()
    _stop_on_signals(stop)
    if options.restarts:
        restart.wait_for_cleanup()
    folder, private = Folder(options.folder.absolute()), cluster.private_dir()
    cleanup.start(private)
    if options.follow_parent:
        processes.when_parent_ends(lambda: os.kill(os.getpid(), signal.SIGKILL))
    try:
        start = starts.load(folder, options.join) if options.join else None
        if start and not options.lease:  # sweeper may have been upgraded while this job was queued
            check_version(Results(folder))
        with nullcontext() if options.join else lock.held(folder, options.lock) as held:
            sweep = grids.load(folder)
            fence.guard_sweep(str(folder.path))
            sweep = replace(sweep, root=(options.root or sweep.root).absolute())
            outcome = _control(sweep, folder, private, replace(options, lock=held), start, stop)
        if options.join:
            return workers.exit_status(outcome, workers.is_stopped(folder, options.join))
        return Results(folder).exit_status
    except SweeperError as error:
        print(error, file=sys.stderr)
        return error.exit_status
    finally:
        shutil.rmtree(private, ignore_errors=True)


def _stop_on_signals(stop: threading.Event) -> None:
    def handle(number: int, _: object) -> None:
        if number == signal.SIGTERM:
            _terminated.set()
        stop.set()

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1):
        signal.signal(number, handle)


def _control(
    sweep: Sweep,
    folder: Folder,
    private: Path,
    options: WorkerOptions,
    start: SweepStart | None,
    stop: threading.Event,
) -> Outcome:
    ledger = Ledger(folder, folder.name, sweep.settings.retries, sweep)
    rate = sweep.settings.usd_per_hour if options.usd_per_hour is None else options.usd_per_hour
    about = {"usd_per_hour": rate, "lease": options.lease, "cloud": options.cloud, "code": options.code}
    if options.join:
        about |= {"start": options.join, "job": options.job, "job_restarts": options.job_restarts}
    ledger.open(bool(options.restarts), timeout_s=sweep.settings.heartbeat_timeout, **about)
    if not sweep.bench and not options.restarts:  # one notifier follows all the restarts
        notify.start(
            "notifier", folder.path, f"--session={ledger.session}", f"--pid={os.getpid()}", env=os.environ
        )
    ledger.recover()
    _forget_dashboard(folder, options)  # a killed controller's
    hurry = _terminated if options.join else threading.Event()
    fleet = _fleet_member(ledger, options, stop)
    with (
        Cooperation(ledger, sweep, start, not options.no_wandb, hurry, fleet) as cooperation,
        ExitStack() as with_ray,
    ):
        try:
            with ExitStack() as stack:
                idle = cooperation.wait_for_work(stop.is_set)
                outcome, message = (
                    (idle, "")
                    if idle
                    else _run_sweep(sweep, ledger, private, options, stop, cooperation, stack)
                )
                if outcome is Outcome.FINISHED:  # no run is left, so the summary need not wait for Ray to end
                    with_ray.enter_context(stack.pop_all())
        except SweeperError as error:
            outcome, message = Outcome.ERROR, str(error)
        except SystemExit:  # SIGTERM, while Ray's own handler was in place
            outcome, message = Outcome.STOPPED, ""
        except Exception:
            outcome, message = (
                Outcome.BUG,
                f"This is a bug in sweeper. Nothing finished is lost.\n{traceback.format_exc()}",
            )
        if hurry.is_set() and outcome is not Outcome.FINISHED:  # the signal has reached Ray too
            outcome, message = Outcome.STOPPED, ""
        if fleet:
            outcome, message = fleet.explain(outcome, message)
        _forget_dashboard(folder, options)
        ledger.recover()
        ledger.finish(outcome, message)
        if last := cooperation.wrap_up_as(outcome):
            _wrap_up(sweep, ledger, last, options.deadline, cooperation, with_ray)
    return outcome


def _fleet_member(ledger: Ledger, options: WorkerOptions, stop: threading.Event) -> "FleetMember | None":
    if not (options.join and options.lease):
        return None
    from sweeper.worker.fleet_member import FleetMember

    return FleetMember(leases.get(options.lease, ledger.folder), ledger, stop.is_set)


def _forget_dashboard(folder: Folder, options: WorkerOptions) -> None:
    if not options.join:  # only the controller that holds the lock has one
        with suppress(OSError):
            folder.dashboard.unlink(missing_ok=True)


def _wrap_up(
    sweep: Sweep,
    ledger: Ledger,
    outcome: Outcome,
    deadline: float | None,
    cooperation: Cooperation,
    with_ray: ExitStack,
) -> None:
    if outcome is Outcome.FINISHED and cooperation.is_over:
        sources.drop(ledger.folder)
    if outcome in _WANDB_PATIENCE_S and not sweep.bench:
        report = threading.Thread(target=_write_report, args=[ledger.folder, ledger])
        report.start()
        with_ray.close()
        report.join()
    patience = _WANDB_PATIENCE_S.get(outcome, 2.0)
    if deadline:
        patience = min(patience, max(1.0, deadline - time.time()))
    for text in cooperation.finish_tracking(patience):
        ledger.note(text)


def _run_sweep(
    sweep: Sweep,
    ledger: Ledger,
    private: Path,
    options: WorkerOptions,
    stop: threading.Event,
    cooperation: Cooperation,
    stack: ExitStack,
) -> tuple[Outcome, str]:
    folder, env = ledger.folder, dict(os.environ)  # the user's, before Ray's settings are added
    if options.restarts > (0 if sweep.bench else restart.MOST):  # a bench's rounds do not resume
        times = "" if sweep.bench else f" {options.restarts} times"
        return Outcome.STALLED, f"Ray died{times}. Is memory short, or is something ending its processes?"
    if options.restarts:
        ledger.warn("Ray died, and is being started again. Runs that have checkpoints resume from them.")
    _check_secrets(sweep, env)
    gpus = hardware.visible_gpus() if sweep.takes_gpus else []
    if any(hardware.Device(gpu).name == UNMONITORED for gpu in gpus):
        ledger.warn(
            "NVML does not see this job's GPUs: they are not NVIDIA's, or a container hides the driver. Each takes "
            "one run, unless sweeper.resources.per_gpu says more. Check in a run's log that it uses its GPU."
        )
    own = options.address is None
    dashboard = sweep.settings.dashboard and not options.join
    board = stack.enter_context(
        cluster.local(private, gpus, dashboard)
        if options.address is None
        else cluster.joined(options.address)
    )
    _stop_on_signals(stop)  # Ray has replaced the handler
    # Only now may Ray be imported: it reads its settings as it loads.
    from sweeper.engine.ray.ray_pool import RayPool

    if board:
        with suppress(OSError):
            write_json(folder.dashboard, vars(board))
    again = replace(options, restarts=options.restarts + 1).command()
    check_ray = restart.when_ray_dies(again, env, options.lock, stop.is_set) if own else None

    def on_beat() -> None:
        if check_ray:
            check_ray()
        cooperation.note_messages()

    hooks = Hooks(
        stop_requested=stop.is_set,
        in_a_hurry=lambda: bool(options.join) and _terminated.is_set(),
        environment=lambda run: tracking.run_environment(folder, sweep, run),
        on_beat=on_beat,
        cooperate=cooperation.check,
    )
    scheduler = RoundScheduler(sweep, folder, ledger.write) if sweep.bench else None
    if own and not sweep.bench and folder.benches() and not options.restarts and not ledger.claims:
        _estimate(sweep, ledger, [hardware.APPLE] if options.apple else gpus)
    code = options.code or code_version.take(sweep, folder)
    # A rented machine's copy of the project is frozen already, and its set-up may have added to it.
    frozen = code if sweep.settings.freeze and not options.lease else ""
    setup = machine_setup(sweep, folder, env, private, options.apple, frozen, options.python)
    # Each machine of a lease has the project already, with whatever the task's `setup` put there.
    pool = RayPool(sweep, folder, setup, own, send_project=not own and not options.lease)
    if not sweep.bench and not options.join:  # a core is idle while the actors start
        threading.Thread(target=import_module, args=["sweeper.report.write"], daemon=True).start()
    try:
        deadline = options.deadline and options.deadline - _WRAP_UP_S
        new_guide, fleet = partial(new_guide_of, ledger), cooperation.fleet
        peers = sum(not lease.released for lease in leases.of_sweep(folder)) if fleet else options.workers
        limits = Limits(
            deadline, options.idle_limit, options.cores, options.memory_bytes, peers, options.most_runs
        )
        return Controller(sweep, pool, ledger, code, hooks, limits, new_guide, scheduler, fleet).run()
    finally:
        for text in pool.close():
            ledger.warn(text)


def _check_secrets(sweep: Sweep, env: dict[str, str]) -> None:
    """Raise if this machine lacks a secret that the runs are given. A search's may be given any."""
    missing = [name for name in sweep.secrets if name not in env]
    given = repr([(run.config, run.env) for run in sweep.runs]) if missing else ""
    if used := [name for name in missing if sweep.space is not None or secret_placeholder(name) in given]:
        raise SweeperError(
            f"{sweep.source}: the config reads {', '.join(used)}, which is not set on {socket.gethostname()}. "
            "Export it there, and run this again."
        )


def new_guide_of(ledger: Ledger, sweep: Sweep) -> Guide | None:
    return searching.guide(sweep, ledger.folder, ledger.proposed, ledger.warn, ledger.proposals)


def machine_setup(
    sweep: Sweep,
    folder: Folder,
    env: dict[str, str],
    private: Path,
    apple: bool,
    frozen: str = "",
    python: str | None = None,
) -> Setup:
    """Return what all attempts start with. `frozen` is the digest of the code to serve to them, if any."""
    python = python or sweep.settings.python
    chosen = interpreter.chosen(python, sweep.root, sweep.source)
    return Setup(
        root=str(sweep.root),
        folder=str(folder.path),
        env=env,
        secrets={name: env.get(name, "") for name in sweep.secrets},
        preload=heavy_imports(sweep, chosen),
        settings=cast(StoredSettings, sweep.settings.model_dump(mode="json")),
        read_only=sweep.bundled,
        apple=apple,
        signals=str(private / "signals"),
        snapshot=str(folder.snapshot(frozen)) if folder.snapshot(frozen).exists() else None,
        code=frozen,
        app_configs=sweep.app_configs,
        python=python and chosen.executable,
    )


def _estimate(sweep: Sweep, ledger: Ledger, gpus: list[str]) -> None:
    """Journal the time that `bench --local` predicts, for the report to compare with the actual time."""
    from sweeper.offers.work import work_left

    machine = hardware.read_machine("here", [hardware.Device(gpu).read() for gpu in gpus])
    estimate = work_left(sweep, ledger.folder).estimate_here(machine)
    if estimate.hours and estimate.basis == "measured":
        ledger.write("estimate", hours=estimate.hours + (clock.now() - ledger.started) / 3600)


def _write_report(folder: Folder, ledger: Ledger) -> None:
    from sweeper.report.write import write_report

    try:
        write_report(Results(folder))
    except Exception as error:  # the results are safe, and W&B is still to be finished
        traceback.print_exc()
        ledger.warn(f"The report could not be written ({error}). Try: sweeper report {folder.name}")


if __name__ == "__main__":
    status = main()
    sys.stderr.flush()
    os._exit(status)  # unloading Ray and the plotting libraries would take another second
