"""Starts a controller or a worker on this machine, and stops a sweep."""

import math
import os
import signal
import socket
import subprocess
import time
from pathlib import Path

import psutil

from sweeper import notify, programs
from sweeper.app import changes
from sweeper.app.plan import Plan
from sweeper.engine import disks, hardware
from sweeper.engine.ray import cluster
from sweeper.errors import SweeperError, Unfinished
from sweeper.model import Outcome, State
from sweeper.schedule.policy import never_fits
from sweeper.store import grids, lock, sources, steering
from sweeper.store.folder import Folder
from sweeper.store.journal import History, Session
from sweeper.store.jsonl import write_json
from sweeper.store.remaining import remaining
from sweeper.store.results import Results
from sweeper.store.sharing import presence
from sweeper.worker import workers

_TEMP_BYTES = 4 << 20  # for Ray's logs
_HANDOVER_S = 15  # a controller that is starting has the lock before its id is in it
_STOP_PATIENCE_S = 300  # for other machines, after `stop_grace`


def start(
    plan: Plan, address: str | None, retry_failed: bool, detach: bool
) -> subprocess.Popen[bytes] | None:
    """Save the sweep and start its controller, or return None if nothing is left. It may raise AlreadyRunning.

    The controller has a session of its own, so the terminal's signals reach only us. Unless detached, it
    ends at once when its standard input closes, which covers our being killed.
    """
    if address is None:
        _check_fit(plan)
    folder = plan.folder
    folder.create(plan.sweep.root)
    try:
        with lock.held(folder) as held:
            history = History(folder)
            if _Others(history).present():
                raise lock.AlreadyRunning(f"{folder.path} is already running.")
            grids.save(folder, plan.sweep)
            if remaining(plan.sweep, history, retry_failed).is_over:
                return None
            _check_temp_dir()
            sources.copy_in(folder, plan.sweep)
            flags = {"--retry-failed": retry_failed, "--apple": plan.apple}
            code = changes.store_code(plan.sweep, folder)
            command = programs.command("controller", folder.path, f"--lock={held}", f"--code={code}")
            command += [flag for flag, on in (flags | {f"--address={address}": address}).items() if on]
            return _spawn(plan, command, folder.controller_log, detach, held)
    except OSError as error:
        raise _cannot_write(folder, error) from None


def join(plan: Plan, retry_failed: bool, detach: bool) -> tuple[subprocess.Popen[bytes], Path] | None:
    """Start a worker, as `start` does a controller, and return it with its log. The sweep need not be running."""
    _check_fit(plan)
    _check_temp_dir()
    if not (shared := workers.prepare(plan, retry_failed)):
        return None
    log = plan.folder.worker_log(f"{socket.gethostname()}-{os.getpid()}")
    try:
        return _spawn(
            plan, [*workers.command(plan.folder, shared), f"--root={plan.sweep.root}"], log, detach
        ), log
    except OSError as error:
        raise _cannot_write(plan.folder, error) from None


def _spawn(plan: Plan, command: list[str], log: Path, detach: bool, *held: int) -> subprocess.Popen[bytes]:
    log.parent.mkdir(exist_ok=True)
    with open(log, "ab") as file:
        return subprocess.Popen(
            command + ["--follow-parent"] * (not detach),
            env=notify.environment(notify.variables(plan.sweep.settings)),
            stdin=subprocess.DEVNULL if detach else subprocess.PIPE,
            stdout=file,
            stderr=file,
            pass_fds=held,
            start_new_session=True,
        )


def _cannot_write(folder: Folder, error: OSError) -> Unfinished:
    return Unfinished(
        f"Cannot write to {folder.path}: {error.strerror}. Mend that, and the same command resumes."
    )


class _Others:
    """Follows the controllers that the folder's lock says nothing of: workers, and those on other machines."""

    def __init__(self, history: History) -> None:
        self.history, self._presence = history, presence.ReaderPresence(history)

    def present(self) -> list[Session]:
        self.history.refresh()
        return self._presence.alive(locked=False)


def is_running(folder: Folder) -> bool:
    """Say whether a controller or a worker is using the folder, on any machine that shares it."""
    return bool(lock.holder(folder) or (folder.exists() and _Others(History(folder)).present()))


def _check_temp_dir() -> None:
    try:
        directory = cluster.temp_dir()
    except OSError:  # no candidate could be written
        directory = Path(os.environ.get("TMPDIR") or "/tmp")
    if error := disks.probe(directory, _TEMP_BYTES):
        raise Unfinished(
            f"Cannot write to the temporary folder {directory}: {error.strerror}. Free some space there, or "
            "set TMPDIR to another folder whose path has at most 24 characters."
        )


def check_folder(folder: Folder, salt: object) -> None:
    """Raise if the folder with this salt was deleted or made read-only under its controller."""
    if folder.exists() and folder.header().get("salt") != salt:
        raise Unfinished(
            f"{folder.path} was deleted while the sweep ran, and a new sweep has taken its place."
        )
    if problem := disks.lost_folder(folder):
        raise Unfinished(problem)


def _check_fit(plan: Plan) -> None:
    gpus = [hardware.APPLE] if plan.apple else hardware.visible_gpus()
    machine = hardware.read_machine("here", [hardware.Device(gpu).read() for gpu in gpus])
    waiting = (run for run in plan.sweep.runs if plan.state(run.id) is not State.DONE)
    for run in {(run.gpus, run.cpus, run.gpu_memory_gib): run for run in waiting}.values():
        if problem := never_fits(run, [machine]):
            raise SweeperError(f"{plan.sweep.source}: {problem}")


def report_is_current(results: Results) -> bool:
    """Return whether the whole report was written after the last change to the sweep."""
    folder, session = results.folder, results.history.session
    # A rented machine's files arrive after the times that they record, and workers' clocks differ.
    if not session or session.outcome is not Outcome.FINISHED or results.leases or session.start:
        return False
    changes = [attempt.ended or math.inf for attempt in results.history.all_attempts()]
    try:
        changes += [path.stat().st_mtime for path in (results.grid_file, *folder.requests.glob("*"))]
        return all(
            (folder.report / name).stat().st_mtime > max(changes) for name in ("index.html", "curves.csv")
        )
    except OSError:
        return False


def wait(folder: Folder) -> None:
    others = _Others(History(folder))
    while lock.holder(folder) or others.present():
        time.sleep(0.1)


def stop(folder: Folder) -> bool:
    """Ask the folder's controller and workers to save and end, and wait for them. Return False if there were none."""
    others = _Others(History(folder))
    present = others.present()
    is_here = lock.holder(folder) and all(one.pid_space == presence.pid_space() for one in present)
    if not folder.is_shared() and (is_here or not present):
        return _stop_here(folder)
    try:  # also if none is running, as a job that is still queued must not go on
        write_json(*steering.draft(folder, "stop_sweep", (), others.history.sessions), durable=True)
    except OSError as error:
        raise SweeperError(f"Cannot write to {folder.requests}: {error.strerror}.") from None
    asked = {one.start or one.name for one in present}
    give_up = time.monotonic() + grids.load(folder).settings.stop_grace + _STOP_PATIENCE_S
    while left := [one for one in others.present() if {one.start, one.name, one.continues} & asked]:
        if time.monotonic() > give_up:
            raise Unfinished(
                f"{folder.name} has been asked to stop, and its worker on {left[0].host} has not yet answered. "
                f"Look: sweeper status {folder.name}"
            )
        time.sleep(0.2)
    return _stop_here(folder) or bool(present)


def _stop_here(folder: Folder) -> bool:
    asked, give_up = None, time.monotonic() + _HANDOVER_S
    while pid := lock.holder(folder):
        if pid != asked and _interrupt(pid, folder):
            asked = pid
        elif asked is None and time.monotonic() > give_up:
            raise SweeperError(
                f"{folder.name} is running on another machine or in a container. Stop it there."
            )
        time.sleep(0.1)
    return asked is not None


def _interrupt(pid: int, folder: Folder) -> bool:
    """Interrupt the process if it has the lock open. On a shared disk, the id may belong to another machine."""
    try:
        process = psutil.Process(pid)
        if holds := any(Path(file.path) == folder.lock.resolve() for file in process.open_files()):
            process.send_signal(signal.SIGINT)
    except psutil.AccessDenied:
        raise SweeperError(f"{folder.name} is run by another user, or on another machine.") from None
    except psutil.Error:
        return False
    return holds
