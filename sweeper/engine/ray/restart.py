"""Starts the controller over when its own Ray has died, which Ray itself cannot recover from.

It execs, and so keeps its id, its input and the folder's lock. That asks nothing of the dead Ray, whose calls
may block for a minute and then end the process. To the folder it is a kill and a resume.
"""

import os
from collections.abc import Callable, Mapping

import psutil

from sweeper.engine.ray import cluster

MOST = 5
_CLEAN_UP_S = 15


def when_ray_dies(
    command: list[str], env: Mapping[str, str], lock: int | None, stopping: Callable[[], bool]
) -> Callable[[], None]:
    """Return a check to call often, which execs `command` if Ray is dead. `env` is as it was before Ray changed it."""
    died = cluster.watch_local()

    def check() -> None:
        if died() and not stopping():
            if lock is not None:  # a worker that has joined holds none
                os.set_inheritable(lock, True)
            os.execve(command[0], command, env)

    return check


def wait_for_cleanup() -> None:
    """Wait for the clean-up process from before the restart, which would otherwise end what we start too."""
    psutil.wait_procs(psutil.Process().children(), _CLEAN_UP_S)
