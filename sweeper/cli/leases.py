"""What any command may have to say about leases. It reads only files, and imports little."""

import os
import sys
import time
from typing import Any

from sweeper.cli.terminal import dollars, safe
from sweeper.store import leases
from sweeper.store.folder import Folder
from sweeper.store.leases import Lease


def refreshed(sweep: str | os.PathLike[str], keep_up: bool = False) -> Folder:
    """The sweep's folder, brought up to date if it is on a rented machine. `keep_up` goes on mirroring."""
    folder = Folder.find(sweep)
    if leases.unsettled(folder):
        from sweeper.cli.cloud import refresh

        refresh(folder, keep_up)
    for lease in (one for bench in folder.benches() for one in leases.unsettled(bench) if not one.released):
        text = f"For a bench, {billing_line(lease)} To end it: sweeper stop {folder.name}"
        print(safe(text), file=sys.stderr)
    return folder


def clock(t: float) -> str:
    today = time.localtime(t)[:3] == time.localtime()[:3]
    return time.strftime("%H:%M" if today else "%a %d %b %H:%M", time.localtime(t))


def billing_line(lease: Lease) -> str:
    return (
        f"{lease.title} is billing at ${lease.usd_per_hour:.2f} an hour, {dollars(lease.usd(time.time()))} so far. "
        f"It goes down by {clock(lease.limit)} at the latest."
    )


def describe(lease: Lease) -> list[str]:
    """For `status`."""
    if lease.waiting:
        state = f"It waits because {lease.waiting}. Run: sweeper pull {lease.folder.name}"
    else:
        state = "" if lease.heard else "It is being set up."
    shell = f"Shell: {_ssh(lease)}" if lease.launched else ""
    return list(filter(None, [billing_line(lease), state, *lease.warnings, shell]))


def record(lease: Lease) -> dict[str, Any]:
    return {
        "id": lease.id,
        **{key: getattr(lease.offer, key) for key in ("cloud", "region", "instance", "usd_per_hour")},
        "released": bool(lease.released),
        "spent_usd": lease.usd(time.time()),
        "ssh": _ssh(lease) if lease.launched and not lease.released else None,
    }


def _ssh(lease: Lease) -> str:
    from sweeper.providers.skypilot import ssh_command

    return ssh_command(lease)


def warn_of_overdue() -> None:
    for lease in leases.open_of_user():
        if lease.is_overdue(time.time()):
            text = (
                f"WARNING: {lease.id} ({lease.title}, ${lease.usd_per_hour:.2f} an hour, for {lease.folder.path}) "
                "should have ended, and its release has not been confirmed. To make sure: sweeper down --all"
            )
            print(safe(text), file=sys.stderr)
