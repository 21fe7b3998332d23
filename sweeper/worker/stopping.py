"""Finds and stops the controllers and workers that use a sweep folder, on any machine that shares it."""

import signal
import time
from pathlib import Path

import psutil

from sweeper.errors import SweeperError, Unfinished
from sweeper.store import grids, lock, steering
from sweeper.store.folder import Folder
from sweeper.store.journal import History, Session
from sweeper.store.jsonl import write_json
from sweeper.store.sharing import presence
from sweeper.waiting import wait_until

_HANDOVER_S = 15  # a controller that is starting has the lock before its id is in it
_STOP_PATIENCE_S = 300  # for other machines, after `stop_grace`


def is_running(folder: Folder) -> bool:
    return bool(lock.holder(folder) or (folder.exists() and present(folder)))


def present(folder: Folder) -> list[Session]:
    """Return the controllers that the folder's lock says nothing of: workers, and those on other machines."""
    return presence.ReaderPresence(History(folder)).alive(locked=False)


def stop(folder: Folder) -> bool:
    """Ask the folder's controller and workers to save and end, and wait for them. Return False if there were none."""
    history = History(folder)
    others = presence.ReaderPresence(history)
    at_first = others.alive(locked=False)
    is_here = lock.holder(folder) and all(one.pid_space == presence.pid_space() for one in at_first)
    if not folder.is_shared() and (is_here or not at_first):
        return _stop_here(folder)
    try:  # also if none is running, as a job that is still queued must not go on
        write_json(*steering.draft(folder, "stop_sweep", (), history.sessions), durable=True)
    except OSError as error:
        raise SweeperError(f"Cannot write to {folder.requests}: {error.strerror}.") from None
    asked = {one.start or one.name for one in at_first}

    def left() -> list[Session]:
        history.refresh()
        return [one for one in others.alive(locked=False) if {one.start, one.name, one.continues} & asked]

    wait_until(lambda: not left(), grids.load(folder).settings.stop_grace + _STOP_PATIENCE_S, 0.2)
    if silent := left():
        raise Unfinished(
            f"{folder.name} has been asked to stop, and its worker on {silent[0].host} has not yet answered. "
            f"Look: sweeper status {folder.name}"
        )
    return _stop_here(folder) or bool(at_first)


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
