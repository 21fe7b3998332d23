"""Streams an SSH host's sweep folder to the laptop. If the head's job has died, it first records that end."""

import fcntl
import sys
import threading
from contextlib import suppress
from pathlib import Path

from sweeper.backends.remote import node_paths
from sweeper.store import leases
from sweeper.store.folder import Folder
from sweeper.store.remote.hosts import HEAD_DIED, HostSet
from sweeper.sync import stream


def _record_death(folder: Folder, lease_id: str, wait: bool) -> None:
    with suppress(BlockingIOError), open(node_paths.JOB_LOCK, "a+") as job:
        fcntl.flock(job, fcntl.LOCK_SH | (0 if wait else fcntl.LOCK_NB))
        if not (lease := leases.get_as(HostSet, lease_id, folder)).machine.waiting:
            Path(node_paths.BALLAST).unlink(missing_ok=True)
            leases.report(
                folder, lease_id, "ended", why=lease.machine.why if lease.machine.ended else HEAD_DIED
            )
            leases.report(folder, lease_id, "waiting", why="the sweep is over")


def main(lease_id: str, role: str) -> None:
    folder = Folder(Path(node_paths.SWEEP).absolute())
    if role == "head":
        _record_death(folder, lease_id, wait=False)
        threading.Thread(target=_record_death, args=[folder, lease_id, True], daemon=True).start()
    stream.serve(folder, lease_id, sys.stdin.buffer, sys.stdout.buffer)


if __name__ == "__main__":
    main(*sys.argv[1:])
