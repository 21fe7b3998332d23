"""Holds what a job does in its lease's home, whether on a rented machine or on the head of SSH hosts."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from sweeper.backends.remote import node_paths
from sweeper.store import grids, leases
from sweeper.store.folder import SWEEPS, Folder
from sweeper.store.journal import History, Session
from sweeper.worker.options import WorkerOptions
from sweeper.worker.supervisor import ControllerProcess


def sessions_of(history: History, lease_id: str) -> list[Session]:
    """Return a lease's sessions, oldest first."""
    return [session for _, session in sorted(history.sessions.items()) if session.lease == lease_id]


class LeaseHome:
    def __init__(self, home: Path, lease_id: str) -> None:
        self.home, self.lease_id = home, lease_id
        self.folder = Folder(home / node_paths.SWEEP)
        self.sweep = grids.load(self.folder)

    def report(self, event: str, **values: object) -> None:
        leases.report(self.folder, self.lease_id, event, **values)

    def is_asked_to_stop(self) -> bool:
        return (self.home / node_paths.STOP).exists()

    @contextmanager
    def ballast(self, size_bytes: int) -> Iterator[None]:
        """Take up some of the disk meanwhile, so that there is room to save if the runs fill it."""
        with suppress(OSError):
            (self.home / node_paths.BALLAST).write_bytes(bytes(size_bytes))
        yield
        (self.home / node_paths.BALLAST).unlink(missing_ok=True)

    def start_controller(self, variables: Mapping[str, str], **options: Any) -> ControllerProcess:
        """Start the lease's controller, with these `WorkerOptions` besides the ones that every lease has."""
        # Under sweeps/, so that the commands which the controller suggests name it as the user does.
        base, named = self.home / node_paths.BASE, SWEEPS / self.sweep.name
        (base / SWEEPS).mkdir(exist_ok=True)
        if not (base / named).exists():
            (base / named).symlink_to(self.folder.path)
        python = str(self.home / node_paths.PROJECT_PYTHON) if self.sweep.settings.python else None
        whole = WorkerOptions(named, self.home / node_paths.PROJECT, python, lease=self.lease_id, **options)
        with open(self.folder.lease_log(self.lease_id, "controller"), "ab") as log:
            return ControllerProcess.start(whole, variables, log, cwd=base)
