"""Releases a bench's machines if the bench is killed: `python -m sweeper.app.bench_guard FOLDER...`.

A sweep goes on without its command. A bench's machine would wait for it, billing, until its budget ends.
"""

import subprocess
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from sweeper import programs
from sweeper.store import leases
from sweeper.store.folder import Folder
from sweeper.store.leases import Lease


@contextmanager
def guarding(folders: Sequence[Folder]) -> Iterator[None]:
    """It has a session of its own, and acts when its input closes, as it does however we end."""
    guard = subprocess.Popen(
        programs.command("bench-guard", *(folder.path for folder in folders)),
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    assert guard.stdin
    try:
        yield
    finally:
        if not billing(folders):
            guard.kill()
            guard.wait()
        guard.stdin.close()


def billing(folders: Sequence[Folder]) -> list[Lease]:
    return [lease for lease in leases.open_of_user() if lease.folder in folders]


def main() -> None:
    sys.stdin.buffer.read()
    if left := billing([Folder(Path(path)) for path in sys.argv[1:]]):
        from sweeper.lease.rent import give_up
        from sweeper.providers.skypilot import SkyPilot

        # A release that fails leaves its lease overdue, which every later command warns of.
        with ThreadPoolExecutor(len(left)) as pool:
            for lease in left:
                pool.submit(give_up, lease, SkyPilot(), "its bench was killed")


if __name__ == "__main__":
    main()
