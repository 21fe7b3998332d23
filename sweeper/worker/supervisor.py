"""Supervises the controller in a Slurm job, on a rented machine and on the head of SSH hosts.

It starts the controller, asks it to stop, and kills it if it is late or hung. When to stop and what comes next are
up to the back end's `JobEnvironment`. tests/fleet/simulator.py runs this code under faults.
"""

import math
import os
import signal
import subprocess
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Literal, NamedTuple, Protocol, Self, cast

import psutil

from sweeper import process_tree
from sweeper.store.folder import Folder
from sweeper.store.journal import History
from sweeper.store.sharing.presence import pid_space
from sweeper.worker.options import WorkerOptions

# A controller is hung once this many checks in a row, ten minutes' worth, have found no new heartbeat. Checks are
# counted, and not seconds, because a job that was suspended wakes up with its controller and finds it long silent.
HUNG_AFTER_CHECKS, CHECK_EVERY_S = 20, 30.0
_CLEAN_UP_S = 5.0

Next = Literal["again", "done"]


class Stop(NamedTuple):
    """Has the controller sent a signal, and killed if it is still there after `grace_s`."""

    signal: signal.Signals
    grace_s: float


KILL = Stop(signal.SIGKILL, 0.0)


class ControllerExit(NamedTuple):
    status: int
    was_killed: bool  # by the supervisor
    was_hung: bool


class ControllerProcess:
    """Is a controller on this machine. One that an earlier job started is no child of ours, and its status is 0."""

    def __init__(self, process: psutil.Process, folder: Folder) -> None:
        self._process, self._folder = process, folder
        self._history: History | None = None

    @classmethod
    def start(
        cls,
        options: WorkerOptions,
        variables: Mapping[str, str],
        log: IO[bytes] | None = None,
        cwd: Path = Path(),
    ) -> Self:
        process = psutil.Popen(
            options.command(),
            cwd=cwd,
            env={**os.environ, **variables},
            stdin=subprocess.PIPE if options.follow_parent else subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        return cls(process, Folder(cwd / options.folder))

    def poll(self) -> int | None:
        if isinstance(self._process, psutil.Popen):
            return cast("int | None", self._process.poll())
        return None if process_tree.is_alive(self._process) else 0

    def send_signal(self, number: signal.Signals) -> None:
        with suppress(psutil.Error):
            self._process.send_signal(number)

    def kill(self) -> None:
        family = [self._process, *process_tree.descendants(self._process)]
        self.send_signal(signal.SIGKILL)
        process_tree.end(family, _CLEAN_UP_S)

    def last_heartbeat(self) -> float:
        with suppress(OSError):
            self._history = self._history or History(self._folder)
            self._history.refresh()
        own = self._process.pid, pid_space()
        sessions = self._history.sessions.values() if self._history else ()
        return max((one.last_seen for one in sessions if (one.pid, one.pid_space) == own), default=0.0)


class JobEnvironment(Protocol):
    """Is what a back end provides inside one of its jobs."""

    def start(self) -> ControllerProcess | None:
        """Start a controller as soon as one may run, or return None if none is to."""

    def should_stop(self) -> Stop | None:
        """Say how to stop the controller, if that is due. Each signal is sent once, and the earliest kill counts."""

    def tick(self) -> None:
        """Give the job's signs of life, and sleep for a moment."""

    def after(self, exit: ControllerExit) -> Next:
        """Take note of a controller's end, and say whether to start another."""


def supervise(job: JobEnvironment, clock: Callable[[], float] = time.monotonic) -> None:
    """Run controllers, one after another, until the job is done."""
    while (controller := job.start()) and job.after(watch(controller, job, clock)) == "again":
        pass


def watch(controller: ControllerProcess, job: JobEnvironment, clock: Callable[[], float]) -> ControllerExit:
    """Return once the controller has ended or has been killed."""
    sent, kill_at = {signal.SIGKILL}, math.inf
    heartbeat, checked_at, silent_checks = 0.0, clock(), 0
    while (status := controller.poll()) is None:
        if stop := job.should_stop():
            kill_at = min(kill_at, clock() + stop.grace_s)
            if stop.signal not in sent:
                sent.add(stop.signal)
                controller.send_signal(stop.signal)
        if clock() >= checked_at + CHECK_EVERY_S:
            before, heartbeat, checked_at = heartbeat, controller.last_heartbeat(), clock()
            silent_checks = silent_checks + 1 if heartbeat == before else 0
        is_hung = silent_checks >= HUNG_AFTER_CHECKS
        if is_hung or clock() >= kill_at:
            controller.kill()
            return ControllerExit(controller.poll() or -signal.SIGKILL, was_killed=True, was_hung=is_hung)
        job.tick()
    return ControllerExit(status, was_killed=False, was_hung=False)
