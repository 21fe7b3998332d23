"""Says in words what leases cost, and how they stand."""

import time
from collections.abc import Sequence

from sweeper.formatting import count, dollars, time_of_day
from sweeper.store import leases
from sweeper.store.remote.lease import Lease
from sweeper.store.results import Results


def billing_line(lease: Lease) -> str:
    latest = "" if lease.fleet else f" It goes down by {time_of_day(lease.limit)} at the latest."
    spent = dollars(lease.usd(time.time()))
    return f"{lease.title} is billing at ${lease.usd_per_hour:.2f} an hour, {spent} so far.{latest}"


def total_line(billing: Sequence[Lease]) -> str:
    """Return a line on a sweep's open leases, which are one or a fleet's."""
    if not (fleet := billing[0].fleet):
        return billing_line(billing[0])
    price, now = sum(lease.usd_per_hour for lease in billing), time.time()
    spent = sum(lease.usd(now) for lease in leases.of_fleet(billing[0].folder, fleet))
    return (
        f"The fleet has {count(len(billing), 'machine')} billing, at ${price:.2f} an hour. "
        f"It has spent {dollars(spent)}, and stops before {dollars(fleet.usd)}."
    )


def footer(results: Results) -> str:
    spent, cloud = sum(one.usd(time.time()) for one in results.billed), results.settings["cloud"]
    spending = f"Spent {dollars(spent)} of {dollars(cloud['budget_usd'] if cloud else 0.0)}"
    if not (billing := [lease for lease in results.leases if not lease.released]):
        return spending
    price = f"${sum(lease.usd_per_hour for lease in billing):.2f} an hour"
    if not billing[0].fleet:
        return f"{spending} · {billing[0].title}, {price}"
    machines = (f"  {_fleet_line(lease, results)}" for lease in billing)
    return "\n".join([f"{spending} · {count(len(billing), 'machine')}, {price}", *machines])


def status_lines(billing: Sequence[Lease]) -> list[str]:
    """Return what `status` shows for a sweep's open leases, and for the rest of their fleet."""
    first, pull = billing[0], f"Run: sweeper pull {billing[0].folder.name}"
    if not first.fleet:
        state = "" if first.machine.heard else "It is being set up."
        state = f"It waits because {first.machine.waiting}. {pull}" if first.machine.waiting else state
        return list(filter(None, [billing_line(first), state, *_details(first)]))
    results, lines = Results(first.folder), [total_line(billing)]
    for lease in leases.of_fleet(first.folder, first.fleet):
        if lease.start or not lease.released:
            lines += [f"  {_fleet_line(lease, results)}", *(f"    {line}" for line in _details(lease))]
    return lines + [pull] * any(lease.machine.waiting for lease in billing)


def _details(lease: Lease) -> list[str]:
    shell = [f"Shell: {ssh_command(lease)}"] if lease.launched else []
    return [] if lease.released else [*lease.machine.warnings, *shell]


def ssh_command(lease: Lease) -> str:
    if lease.released:
        return ""
    from sweeper.backends.cloud.providers import skypilot

    return skypilot.ssh_command(lease)


def _fleet_line(lease: Lease, results: Results) -> str:
    session = next((one for one in results.present if one.lease == lease.id), None)
    if lease.released:
        state = (
            "lost"
            if lease.vanished
            else "released"
            if lease.machine.heard
            else f"released, as {lease.reason}"
        )
    elif lease.machine.waiting:
        state = f"waits because {lease.machine.waiting}"
    elif lease.machine.halting or lease.machine.ended or lease.cancelled or (session and session.outcome):
        state = lease.machine.halting.lower().rstrip(".") or "leaving"
    elif all(one.id != lease.id for one in results.working):
        state = "not heard from"
    elif session and session.live:
        state = (session.live["doing"] or f"{len(session.live['attempts']):,} running").lower()
    else:
        state = "being set up"
    return f"{lease.title}, ${lease.usd_per_hour:.2f} an hour, {dollars(lease.usd(time.time()))}: {state}"
