"""The commands as they are for a sweep on rented machines."""

import json
import threading
import time
from collections.abc import Callable
from pathlib import Path
from urllib.parse import urlsplit

from rich.console import Console

from sweeper.cli import terminal
from sweeper.cli.leases import billing_line
from sweeper.cli.status import tally
from sweeper.cli.terminal import dollars, say
from sweeper.errors import SweeperError, Unfinished
from sweeper.lease import follow, node_paths
from sweeper.lease.remote import Unreachable
from sweeper.providers.skypilot import SkyPilot
from sweeper.store import grids, leases
from sweeper.store.folder import Folder
from sweeper.store.leases import Lease
from sweeper.store.results import Results


def refresh(folder: Folder, keep_up: bool = False) -> None:
    """Bring the folder up to date with its leases, for a command that reads it. `keep_up` goes on doing so."""
    out = terminal.console(stderr=True)
    for lease in leases.unsettled(folder):
        try:
            lease, fresh = follow.look(lease, SkyPilot())
        except Unfinished as error:
            say(out, str(error), "bold red")
            continue
        if not fresh:
            say(out, f"{lease.id} cannot be reached, so this may be out of date.", "yellow")
        if lease.released:
            wind_up(out, lease)
        elif keep_up:
            Following(lease, out).start()


class Following(threading.Thread):
    """Mirrors a lease in the background. Detaching is just leaving it behind."""

    def __init__(self, lease: Lease, out: Console) -> None:
        super().__init__(daemon=True)
        self._lease, self._say = lease, _sayer(out)
        self._error: Exception | None = None

    def run(self) -> None:
        try:
            self._lease = follow.follow(self._lease, SkyPilot(), self._say)
        except Exception as error:
            self._error = error

    def result(self) -> Lease:
        self.join()
        if self._error:
            raise self._error
        return self._lease


def _sayer(out: Console) -> Callable[[str], None]:
    return lambda text: say(out, text)


def wind_up(out: Console, lease: Lease) -> None:
    """Say how a lease ended, and write the report again now that the bill is known."""
    for text in filter(None, [*lease.warnings, lease.why]):
        say(out, text, "yellow")
    if lease.vanished:
        kept = "What it had mirrored is kept" if lease.heard else "It sent no results"
        say(out, f"{lease.title} went away before the sweep was over. {kept}.", "yellow")
    about = "" if lease.exact or lease.left else "at most about "
    say(
        out,
        f"Released {lease.id}, as {lease.offer.cloud} confirms. It cost {about}{dollars(lease.usd(time.time()))}.",
    )
    if lease.heard and grids.paths(lease.folder):
        from sweeper.report.write import write_report

        write_report(Results(lease.folder))


def pull(sweep: str) -> int:
    folder, out = Folder.find(sweep), terminal.console()
    if not (rented := leases.of_sweep(folder)):
        say(out, f"{folder.name} never ran on a rented machine: its results are all here.")
        return 0
    unsettled, status = leases.unsettled(folder), 0
    for lease in unsettled:
        lease, fresh = follow.look(lease, SkyPilot(), pull=True)
        if not fresh:
            say(out, f"{lease.id} cannot be reached; fetching what it has sent to {lease.results}.", "yellow")
            follow.fetch(lease)
            status = 3
        if lease.released:
            wind_up(out, lease)
        else:
            say(out, billing_line(lease))
    if not unsettled:
        follow.fetch(rented[-1])
    say(out, f"Pulled {folder.name}: {tally(Results(folder))}.")
    return status


def down(sweep: str | None, everything: bool, discard: bool) -> int:
    if bool(sweep) == everything:
        raise SweeperError("Name a sweep, as in `sweeper down ddd`, or give --all.")
    out = terminal.console()
    if sweep:
        folder = Folder.find(sweep)
        chosen = [lease for one in (folder, *folder.benches()) for lease in leases.unsettled(one)]
    else:
        chosen = leases.open_of_user()
    if not chosen:
        say(out, f"{'sweeper' if everything else sweep} has no open lease.")
    return end(out, chosen, discard)


def end(out: Console, chosen: list[Lease], discard: bool = False) -> int:
    """One lease's trouble does not keep the others billing."""
    status, ended = 0, []
    for lease in chosen:
        say(
            out,
            f"{'Releasing' if discard else 'Saving and releasing'} {lease.title}, of {lease.folder.name}.",
        )
        try:
            ended.append(follow.end(lease, SkyPilot(), _sayer(out), discard))
        except (SweeperError, OSError) as error:
            still = (
                ""
                if isinstance(error, SweeperError)
                else f". {lease.id} may still be billing; see --discard."
            )
            say(terminal.console(stderr=True), f"{error}{still}", "bold red")
            status = 3
    for lease in ended:
        wind_up(out, lease)
    return status


def dashboard(folder: Folder, open_it: Callable[[str, str], None]) -> None:
    from sweeper.engine.cluster import free_port

    lease = leases.unsettled(folder)[-1]
    remote, port = SkyPilot().remote(lease), free_port()
    try:
        there = Folder(Path(node_paths.SWEEP)).dashboard
        if not lease.launched or not (text := remote.read(str(there))):
            raise SweeperError(
                f"{folder.name} has no dashboard: it is starting or over, or sweeper.dashboard is false."
            )
        board = json.loads(text)
        with remote.tunnel(port, urlsplit(board["url"]).port or 80) as tunnel:
            print("The tunnel stays open until Ctrl-C. It does not keep the machine up.", flush=True)
            open_it(f"http://127.0.0.1:{port}", remote.read(board["token_file"]).strip())
            tunnel.wait()
    except Unreachable as error:
        raise Unfinished(f"{lease.id} cannot be reached: {error}") from None
