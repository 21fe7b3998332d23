"""Releases the machines of a bench or of `doctor --cloud` if that command is killed.

A sweep goes on without its command. These machines would wait for theirs, billing, until their budget ends.
"""

import subprocess
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from sweeper import processes, programs
from sweeper.backends.cloud.awake import keeping_awake
from sweeper.store import leases
from sweeper.store.folder import Folder
from sweeper.store.remote.job import ReleaseReason
from sweeper.store.remote.lease import Lease


@contextmanager
def guarding(folders: Sequence[Folder]) -> Iterator[None]:
    """Keep the computer awake, and a guard running that has a session of its own and acts however this process ends."""
    guard = subprocess.Popen(
        programs.command("lease-guard", *(folder.path for folder in folders)),
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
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
    processes.wait_for_parent()
    if left := billing([Folder(Path(path)) for path in sys.argv[1:]]):
        from sweeper.backends.cloud.providers.skypilot import SkyPilot
        from sweeper.backends.remote.readiness import give_up

        # A release that fails leaves its lease overdue, which every later command warns of.
        with ThreadPoolExecutor(len(left)) as pool:
            for lease in left:
                pool.submit(give_up, lease, SkyPilot(), ReleaseReason.ABANDONED)


if __name__ == "__main__":
    main()
