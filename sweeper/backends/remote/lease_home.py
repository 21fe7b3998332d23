"""Holds what a job does in its lease's home, whether on a rented machine or on the head of SSH hosts."""

import os
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from sweeper import programs
from sweeper.backends.remote import node_paths
from sweeper.store import grids, leases
from sweeper.store.folder import SWEEPS, Folder
from sweeper.store.journal import History, Session
from sweeper.worker.supervisor import ControllerProcess


def sessions_of(history: History, lease_id: str) -> list[Session]:
    """Return a lease's sessions, oldest first."""
    return [session for _, session in sorted(history.sessions.items()) if session.lease == lease_id]


class LeaseHome:
    def __init__(self, home: Path, lease_id: str, cloud: str) -> None:
        self.home, self.lease_id, self._cloud = home, lease_id, cloud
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

    def command(self) -> list[str]:
        """Return the controller's command line, which is to be started in `node_paths.BASE`."""
        # Under sweeps/, so that the commands which the controller suggests name it as the user does.
        named = self.home / node_paths.BASE / SWEEPS / self.sweep.name
        named.parent.mkdir(exist_ok=True)
        if not named.exists():
            named.symlink_to(self.folder.path)
        flags = [
            f"--root={self.home / node_paths.PROJECT}",
            f"--lease={self.lease_id}",
            f"--cloud={self._cloud}",
        ]
        if self.sweep.settings.python:
            flags.append(f"--python={self.home / node_paths.PROJECT_PYTHON}")
        return programs.command("controller", SWEEPS / self.sweep.name, *flags)

    def start_controller(self, *flags: str, variables: Mapping[str, str] | None = None) -> ControllerProcess:
        with open(self.folder.lease_log(self.lease_id, "controller"), "ab") as log:
            process = psutil.Popen(
                [*self.command(), *flags],
                cwd=self.home / node_paths.BASE,
                env=os.environ | dict(variables or {}),
                stdin=subprocess.PIPE if "--follow-parent" in flags else subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        return ControllerProcess(process, self.folder)
