"""Releases the machines that would be left waiting for a command, billing, if that command is killed.

Those are all the machines of a bench or a trial, and any machine whose launch is under way.
"""

import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from sweeper import programs
from sweeper.backends.cloud.awake import keeping_awake
from sweeper.store import leases
from sweeper.store.folder import Folder
from sweeper.store.remote.job import ReleaseReason
from sweeper.store.remote.lease import Lease


def _start(folders: Sequence[Folder]) -> "subprocess.Popen[bytes]":
    """Start a guard process. It has a session of its own, and acts however this process ends."""
    return subprocess.Popen(
        programs.command("lease-guard", *(folder.path for folder in folders)),
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )


class LaunchGuard:
    """Has the leases that it is given released, unless they are launched when this process ends."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def add(self, lease: Lease) -> None:
        with self._lock:
            if not self._process or self._process.poll() is not None:
                self._process = _start([])
            assert self._process.stdin
            self._process.stdin.write(f"{lease.id}\n".encode())


@contextmanager
def guarding(folders: Sequence[Folder]) -> Iterator[None]:
    """Have every lease of these folders released if this process ends meanwhile."""
    guard = _start(folders)
    assert guard.stdin
    try:
        with keeping_awake():
            yield
    finally:
        if not billing(folders):
            guard.kill()
            guard.wait()
        guard.stdin.close()


def billing(folders: Sequence[Folder]) -> list[Lease]:
    return [lease for lease in leases.open_of_user() if lease.folder in folders]


def main() -> None:
    launches = sys.stdin.read().split()  # until the parent ends
    owned = billing([Folder(Path(path)) for path in sys.argv[1:]])
    cut_short = [
        one for one in leases.open_of_user() if one.id in launches and (one.cancelled or not one.launched)
    ]
    if left := owned or cut_short:
        from sweeper.backends.cloud.providers.skypilot import SkyPilot
        from sweeper.backends.remote.readiness import give_up
        from sweeper.backends.remote.release import release

        # A release that fails leaves its lease overdue, which every later command warns of.
        with ThreadPoolExecutor(len(left)) as pool:
            for lease in left:
                has_results = lease.launched and not owned  # which the next command fetches
                end = release if has_results else give_up
                pool.submit(
                    end, lease, SkyPilot(), ReleaseReason.ABANDONED if owned else ReleaseReason.KILLED
                )


if __name__ == "__main__":
    main()
