"""Prints what any command may have to say about leases. Until it finds an open one, it imports little."""

import os
import sys
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from sweeper.cli import terminal
from sweeper.cli.terminal import safe, say
from sweeper.formatting import count, dollars
from sweeper.store import leases
from sweeper.store.folder import Folder
from sweeper.store.leases import Lease

if TYPE_CHECKING:
    from rich.console import Console

    from sweeper.store.results import Results


class LeaseLines:
    """Prints what happens to leases."""

    def __init__(self, out: "Console") -> None:
        self._out = out
        self.shown: set[str] = set()  # those of a lease's warnings that need no repeating

    def say(self, text: str) -> None:
        say(self._out, text)

    def warn(self, text: str) -> None:
        say(self._out, text, "yellow")

    def alarm(self, text: str) -> None:
        say(terminal.console(stderr=True), text, "bold red")

    def billing(self, lease: Lease) -> None:
        self.say(f"It is still on {lease.title}." if lease.is_free else billing_line(lease))

    def released(self, lease: Lease) -> None:
        for text in filter(None, [*lease.warnings, lease.why]):
            if text not in self.shown:
                self.warn(text)
        if lease.is_free:
            self._left_hosts(lease)
            return
        if lease.vanished:
            kept = "What it had mirrored is kept" if lease.heard else "It sent no results"
            self.warn(f"{lease.title} went away before the sweep was over. {kept}.")
        cost = f"{'' if lease.exact or lease.left else 'at most about '}{dollars(lease.usd(time.time()))}"
        name = f"{lease.id} ({lease.title})" if lease.fleet else lease.id
        self.say(f"Released {name}, as {lease.offer.cloud} confirms. It cost {cost}.")

    def _left_hosts(self, lease: Lease) -> None:
        if lease.lost:
            self.warn(
                f"{lease.head}, which ran the controller, is lost. What had been copied from it is kept."
            )
        if ended := [
            name for name in lease.borrowed if name not in lease.not_ended and leases.is_ours(lease)
        ]:
            self.say(f"No process of this sweep is left on {', '.join(sorted(ended))}.")
        for name in lease.not_ended:
            self.warn(
                f"{name} {lease.troubles[name]}\nOnce it answers again: sweeper stop {lease.folder.name}"
            )


def refreshed(sweep: str | os.PathLike[str], keep_up: bool = False) -> Folder:
    """Find a sweep's folder, and bring it up to date if it is on a rented machine. `keep_up` goes on mirroring."""
    folder = Folder.find(sweep)
    if leases.unsettled(folder):
        from sweeper.app import rented

        rented.refresh(folder, LeaseLines(terminal.console(stderr=True)), keep_up)
    for lease in (one for bench in folder.benches() for one in leases.unsettled(bench) if not one.released):
        text = f"For a bench, {billing_line(lease)} To end it: sweeper stop {folder.name}"
        print(safe(text), file=sys.stderr)
    return folder


def clock(t: float) -> str:
    today = time.localtime(t)[:3] == time.localtime()[:3]
    return time.strftime("%H:%M" if today else "%a %d %b %H:%M", time.localtime(t))


def billing_line(lease: Lease) -> str:
    latest = "" if lease.fleet else f" It goes down by {clock(lease.limit)} at the latest."
    spent = dollars(lease.usd(time.time()))
    return f"{lease.title} is billing at ${lease.usd_per_hour:.2f} an hour, {spent} so far.{latest}"


def fleet_billing_line(billing: Sequence[Lease]) -> str:
    """Return a line on the open leases of a fleet."""
    fleet = billing[0].fleet
    assert fleet
    price, now = sum(lease.usd_per_hour for lease in billing), time.time()
    spent = sum(lease.usd(now) for lease in leases.of_fleet(billing[0].folder, fleet))
    return (
        f"The fleet has {count(len(billing), 'machine')} billing, at ${price:.2f} an hour. "
        f"It has spent {dollars(spent)}, and stops before {dollars(fleet.usd)}."
    )


def fleet_line(lease: Lease, results: "Results") -> str:
    """Return a line on one machine of a fleet."""
    session = next((one for one in results.present if one.lease == lease.id), None)
    if lease.released:
        state = "lost" if lease.vanished else "released" if lease.heard else f"released, as {lease.reason}"
    elif lease.waiting:
        state = f"waits because {lease.waiting}"
    elif lease.halting or lease.ended or lease.cancelled or (session and session.outcome):
        state = lease.halting.lower().rstrip(".") or "leaving"
    elif lease not in results.working:
        state = "not heard from"
    elif session and session.live:
        state = (session.live["doing"] or f"{len(session.live['attempts']):,} running").lower()
    else:
        state = "being set up"
    return f"{lease.title}, ${lease.usd_per_hour:.2f} an hour, {dollars(lease.usd(time.time()))}: {state}"


def describe_all(results: "Results") -> list[str]:
    """Return the lines that `status` shows for a sweep's open leases, and for the rest of a fleet that has any."""
    billing = [lease for lease in results.leases if not lease.released]
    if not billing or not billing[0].fleet:
        return [line for lease in billing for line in _describe(lease)]
    lines = [fleet_billing_line(billing)]
    for lease in (
        one for one in results.leases if one.fleet == billing[0].fleet and (one.start or not one.released)
    ):
        more = [] if lease.released else [*lease.warnings, *[f"Shell: {_ssh(lease)}"] * bool(lease.launched)]
        lines += [f"  {fleet_line(lease, results)}", *(f"    {line}" for line in more)]
    return lines + [f"Run: sweeper pull {results.folder.name}"] * any(lease.waiting for lease in billing)


def _describe(lease: Lease) -> list[str]:
    """Return the lines that `status` shows for an open lease."""
    if lease.is_free:
        return _describe_hosts(lease)
    if lease.waiting:
        state = f"It waits because {lease.waiting}. Run: sweeper pull {lease.folder.name}"
    else:
        state = "" if lease.heard else "It is being set up."
    shell = f"Shell: {_ssh(lease)}" if lease.launched else ""
    return list(filter(None, [billing_line(lease), state, *lease.warnings, shell]))


def host_states(lease: Lease) -> dict[str, str]:
    """Return what each of a free lease's hosts does, as far as this computer has heard."""
    if lease.ended or lease.released or not lease.launched:
        return {host["name"]: "starting" if lease.is_working(0) else "over" for host in lease.hosts}
    states = dict.fromkeys(lease.joined, "joined") | {lease.head: "head"}
    return {host["name"]: states.get(host["name"], "away") for host in lease.hosts}


def _describe_hosts(lease: Lease) -> list[str]:
    if lease.ended:
        pull = f"To bring the last files home from {lease.head}: sweeper pull {lease.folder.name}"
        return list(filter(None, [*lease.warnings, lease.why, pull]))
    words = {"head": "runs the controller.", "joined": "takes runs.", "starting": "is being set up."}
    lines = [
        f"{name} {words.get(state) or lease.troubles.get(name) or 'is not connected at present.'}"
        for name, state in host_states(lease).items()
    ]
    return [*lines, *lease.warnings]


def record(lease: Lease) -> dict[str, Any]:
    return {
        "id": lease.id,
        **{key: getattr(lease.offer, key) for key in ("cloud", "region", "instance", "usd_per_hour")},
        "released": bool(lease.released),
        "spent_usd": lease.usd(time.time()),
        "ssh": _ssh(lease) if lease.launched and not lease.released else None,
        **({"fleet": lease.fleet.start, "spot": lease.offer.spot} if lease.fleet else {}),
        **({"hosts": host_states(lease)} if lease.is_free else {}),
    }


def _ssh(lease: Lease) -> str:
    from sweeper.app.rented import ssh_command

    return f"ssh {lease.head}" if lease.is_free else ssh_command(lease)


def warn_of_overdue() -> None:
    for lease in leases.open_of_user():
        if lease.is_overdue(time.time()):
            text = (
                f"WARNING: {lease.id} ({lease.title}, ${lease.usd_per_hour:.2f} an hour, for {lease.folder.path}) "
                "should have ended, and its release has not been confirmed. To make sure: sweeper down --all"
            )
            print(safe(text), file=sys.stderr)
