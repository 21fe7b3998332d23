"""Checks that this machine can run a sweep, and starts its controller or a worker."""

import math
import os
import socket
import subprocess
from dataclasses import replace
from pathlib import Path

from sweeper import notify
from sweeper.backends.base import Launch
from sweeper.engine import disks, hardware
from sweeper.engine.ray import cluster
from sweeper.errors import SweeperError, Unfinished, writing_to
from sweeper.schedule.policy import never_fits
from sweeper.store import grids, lock, sources
from sweeper.store.folder import Folder
from sweeper.worker import stopping, workers
from sweeper.worker.options import WorkerOptions

_TEMP_BYTES = 4 << 20  # for Ray's logs


def check(launch: Launch) -> None:
    """Raise if the runs that are left cannot be started here."""
    if launch.address is None:
        gpus = [hardware.APPLE] if launch.apple else hardware.visible_gpus()
        machine = hardware.read_machine("here", [hardware.Device(gpu).read() for gpu in gpus])
        waiting = (one.run for one in launch.remaining().to_do)
        for run in {(run.gpus, run.cpus, run.gpu_memory_gib): run for run in waiting}.values():
            if problem := never_fits(run, [machine]):
                raise SweeperError(f"{launch.sweep.source}: {problem}")
    check_temp_dir()


def check_temp_dir() -> None:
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


def start(launch: Launch) -> subprocess.Popen[bytes]:
    """Save the sweep and start its controller, or raise AlreadyRunning."""
    sweep, folder = launch.sweep, launch.folder
    folder.create(sweep.root)
    with writing_to(folder.path), lock.held(folder) as held:
        if stopping.present(folder):
            raise lock.AlreadyRunning(f"{folder.path} is already running.")
        grids.save(folder, sweep)
        sources.copy_in(folder, sweep)
        options = WorkerOptions(
            folder.path, code=launch.code, address=launch.address, apple=launch.apple, lock=held
        )
        return _spawn(launch, options)


def join(launch: Launch) -> subprocess.Popen[bytes] | None:
    """Start a worker, unless nothing is left for it. The sweep need not be running."""
    # Only a command that is typed resumes a stopped sweep. A job may have been queued before the stop.
    if not (shared := workers.prepare(launch.sweep, launch.folder, resume=os.isatty(0))):
        return None
    with writing_to(launch.folder.path):
        return _spawn(
            launch, WorkerOptions(launch.folder.path, launch.sweep.root, code=shared.code, join=shared.name)
        )


def log(launch: Launch) -> Path:
    folder = launch.folder
    return (
        folder.worker_log(f"{socket.gethostname()}-{os.getpid()}") if launch.join else folder.controller_log
    )


def _spawn(launch: Launch, options: WorkerOptions) -> subprocess.Popen[bytes]:
    """Start a controller in a session of its own, so that the terminal's signals reach only us.

    Unless detached, it ends at once when its standard input closes, which covers our being killed.
    """
    log(launch).parent.mkdir(exist_ok=True)
    with open(log(launch), "ab") as file:
        return subprocess.Popen(
            replace(options, follow_parent=not launch.detach, most_runs=launch.jobs or math.inf).command(),
            env=notify.environment(notify.variables(launch.sweep.settings)),
            stdin=subprocess.DEVNULL if launch.detach else subprocess.PIPE,
            stdout=file,
            stderr=file,
            pass_fds=() if options.lock is None else [options.lock],
            start_new_session=True,
        )
