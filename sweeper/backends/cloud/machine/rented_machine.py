"""Gives a rented machine's job its clock, threads, processes, disk and bucket.

The job reaches them in no other way, so tests/fleet/simulator.py can run it on a machine of its own.
"""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from sweeper import notify, waiting
from sweeper.backends.remote import node_paths
from sweeper.backends.remote.lease_home import LeaseHome, sessions_of
from sweeper.model import State
from sweeper.offer import LAPTOP_REQUESTS_USD, READ_USD
from sweeper.offers import budget
from sweeper.store import leases, lock
from sweeper.store.journal import History
from sweeper.store.remote.job import Usage
from sweeper.store.remote.lease import Lease
from sweeper.store.sharing.presence import pid_space
from sweeper.sync import destination, mirror, stray_files
from sweeper.worker.supervisor import ControllerProcess

if TYPE_CHECKING:
    from sweeper.sync.fleet import FleetBucket


class RentedMachine(LeaseHome):
    now, monotonic = staticmethod(time.time), staticmethod(time.monotonic)
    sleep, wait_until = staticmethod(time.sleep), staticmethod(waiting.wait_until)

    def __init__(self, lease: Lease, home: Path) -> None:
        super().__init__(home, lease.id)
        self.lease, self.settings = lease, self.sweep.settings
        self.history = self.new_history()  # the uploader's: each thread has its own
        self.destination = destination.of(lease, self.history)
        self._reported, (sent, received) = lease.machine.usage, _traffic()
        self._sent_before = sent - self._reported.bytes_out
        # A restart sets the counters back.
        self._received_earlier = self._reported.bytes_in if received < self._reported.bytes_in else 0
        with suppress(OSError):
            self.folder.request_meter.touch()

    def in_background(self, task: Callable[[], None]) -> threading.Thread:
        thread = threading.Thread(target=task, daemon=True)
        thread.start()
        return thread

    def new_history(self) -> History:
        return History(self.folder)

    def fleet_bucket(self) -> "FleetBucket":
        from sweeper.sync.fleet import FleetBucket

        return FleetBucket.of(self.lease)

    def leftover_controller(self) -> ControllerProcess | None:
        """Return the controller that an earlier job started, if it is still there. A fleet's holds no lock."""
        pid = lock.holder(self.folder)
        for session in sessions_of(self.new_history(), self.lease_id)[-1:]:
            if not session.outcome and session.pid_space == pid_space():
                pid = session.pid
        with suppress(psutil.NoSuchProcess):
            return ControllerProcess(psutil.Process(pid), self.folder) if pid else None
        return None

    def notify(self, title: str, body: str) -> None:
        notify.insist(f"{self.sweep.name}: {title}", body)

    def release_at(self, t: float) -> None:
        move_deadline(self.home, t)

    @property
    def limit(self) -> float:
        """Return when its money would be spent. In a fleet that moves, and is kept in the watchdog's own file."""
        if not self.lease.fleet:
            return self.lease.limit
        return (self.home / node_paths.CUTOFF).stat().st_mtime + budget.RELEASE_S

    @limit.setter
    def limit(self, t: float) -> None:
        os.utime(self.home / node_paths.CUTOFF, (t - budget.RELEASE_S,) * 2)

    def usage(self) -> Usage:
        (sent, received), usd = _traffic(), self._reported.requests_usd
        with suppress(OSError):
            if reads := self.folder.request_meter.stat().st_size:
                usd = round(LAPTOP_REQUESTS_USD + reads * READ_USD, 7)
        return Usage(sent - self._sent_before, received + self._received_earlier, usd)

    def unsent_bytes(self) -> int:
        """Return how much a stop would add to the upload: a checkpoint of each unfinished run."""
        total = 0
        for run_id, (*_, last) in self.history.attempts.items():
            is_elsewhere = self.lease.fleet and self.history.sessions[last.session].lease != self.lease_id
            if last.state in (State.RUNNING, State.WAITING) and not is_elsewhere:
                with suppress(OSError):
                    saved = self.folder.attempt(run_id, last.name).checkpoints.iterdir()
                    total += max((path.stat().st_size for path in saved), default=0)
        return total

    def upload(self, heavy: bool) -> None:
        if self.destination:
            is_over = leases.reread(self.lease).machine.ended
            changes = mirror.changes(self.history, self.lease_id, self.destination.have(), heavy)
            is_growing = (lambda name: False) if is_over else mirror.growing(self.history, self.lease_id)
            self.destination.push(changes if heavy else self.destination.thinned(changes), is_growing)

    def collect_strays(self, since: float) -> str | None:
        project = self.home / node_paths.PROJECT
        return stray_files.collect_here(project, since, self.folder, self.lease_id, self.home)


def move_deadline(home: Path, to: float) -> None:
    """Have the watchdog release the machine at this time."""
    os.utime(home / node_paths.DEADLINE, (to, to))


def _traffic() -> tuple[int, int]:
    """Return all the bytes sent and received since the boot, which are never fewer than the provider counts."""
    interfaces = psutil.net_io_counters(pernic=True)
    outer = [one for name, one in interfaces.items() if not name.startswith(("lo", "docker", "veth"))]
    return sum(one.bytes_sent for one in outer), sum(one.bytes_recv for one in outer)
