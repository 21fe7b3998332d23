"""Prints what back ends have to say, for any command. Until a sweep is on another machine, it imports little."""

import os
import sys
import time
from typing import TYPE_CHECKING

from sweeper.cli import terminal
from sweeper.cli.terminal import safe, say
from sweeper.formatting import dollars
from sweeper.store import leases
from sweeper.store.folder import Folder

if TYPE_CHECKING:
    from rich.console import Console


class Printer:
    def __init__(self, out: "Console") -> None:
        self._out = out

    def say(self, text: str) -> None:
        say(self._out, text)

    def warn(self, text: str) -> None:
        say(self._out, text, "yellow")

    def reassure(self, text: str) -> None:
        say(self._out, text, "green")

    def alarm(self, text: str) -> None:
        say(terminal.console(stderr=True), text, "bold red")


def refreshed(sweep: str | os.PathLike[str], keep_up: bool = False) -> Folder:
    """Find a sweep's folder, and bring it up to date if it is on other machines. `keep_up` goes on mirroring."""
    folder = Folder.find(sweep)
    if leases.unsettled(folder):
        from sweeper.backends import registry

        for backend in registry.of(folder, Printer(terminal.console(stderr=True))):
            backend.refresh(keep_up)
    for lease in (one for bench in folder.benches() for one in leases.of_sweep(bench) if not one.released):
        text = (
            f"For a bench, {lease.title} is billing at ${lease.usd_per_hour:.2f} an hour, "
            f"{dollars(lease.usd(time.time()))} so far. To end it: sweeper stop {folder.name}"
        )
        print(safe(text), file=sys.stderr)
    return folder


def warn_of_overdue() -> None:
    for lease in leases.open_of_user():
        if lease.is_overdue(time.time()):
            text = (
                f"WARNING: {lease.id} ({lease.title}, ${lease.usd_per_hour:.2f} an hour, for {lease.folder.path}) "
                "should have ended, and its release has not been confirmed. To make sure: sweeper down --all"
            )
            print(safe(text), file=sys.stderr)
