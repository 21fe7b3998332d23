"""Cleans up after a controller, however it ends.

Most of Ray dies with the controller, but a worker that is still starting would wait a minute or more for it.
The warm servers have sessions of their own, and end the runs when their actors are gone.
"""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from sweeper import process_tree, processes, programs
from sweeper.waiting import wait_until


def start(private: Path) -> None:
    """When this process ends or execs, end the rest of its session and delete `private`."""
    if os.getsid(0) == os.getpid():  # else the session is someone else's
        watched, _held_until_exit = os.pipe()
        subprocess.Popen(programs.command("cleanup", private), stdin=watched)
        os.close(watched)


def _end_others() -> bool:
    """Kill the processes of this session, other than ours and the controller, and say whether none was left."""
    found: list[psutil.Process] = []
    seen = {os.getpid(), os.getsid(0)}  # the session's leader is the controller, which may be starting over
    # A listed process may start a child and end before we look at it, so one empty list proves nothing.
    while not found and (new := set(psutil.pids()) - seen):
        seen |= new
        for pid in new:
            with suppress(psutil.Error, OSError):
                if os.getsid(pid) == os.getsid(0) and process_tree.is_alive(process := psutil.Process(pid)):
                    found.append(process)
    process_tree.kill(found)
    return not found


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    processes.wait_for_parent()
    wait_until(_end_others, 10, every_s=0.01)
    shutil.rmtree(sys.argv[1], ignore_errors=True)


if __name__ == "__main__":
    main()
