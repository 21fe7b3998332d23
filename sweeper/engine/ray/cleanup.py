"""Cleans up after a controller, however it ends.

Most of Ray dies with the controller, but a worker that is still starting would wait a minute or more for it.
The warm servers have sessions of their own, and end the runs when their actors are gone.
"""

import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from sweeper import processes, programs


def start(private: Path) -> None:
    """When this process ends or execs, end the rest of its session and delete `private`."""
    if os.getsid(0) == os.getpid():  # else the session is someone else's
        watched, _held_until_exit = os.pipe()
        subprocess.Popen(programs.command("cleanup", private), stdin=watched)
        os.close(watched)


def _others() -> list[int]:
    """Return live processes of this session, other than ours and the controller. None are left if it is empty."""
    found: list[int] = []
    seen = {os.getpid(), os.getsid(0)}  # the session's leader is the controller, which may be starting over
    # A listed process may start a child and end before we look at it, so one empty list proves nothing.
    while not found and (new := set(psutil.pids()) - seen):
        seen |= new
        for pid in new:
            with suppress(psutil.Error, OSError):
                if os.getsid(pid) == os.getsid(0) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                    found.append(pid)
    return found


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    processes.wait_for_parent()
    give_up = time.monotonic() + 10
    while (others := _others()) and time.monotonic() < give_up:
        for pid in others:
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.01)
    shutil.rmtree(sys.argv[1], ignore_errors=True)


if __name__ == "__main__":
    main()
