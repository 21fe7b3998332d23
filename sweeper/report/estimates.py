"""Compares the estimate that a session was started on with its actual time and cost."""

import time
from dataclasses import dataclass

from sweeper.formatting import decimal_duration, dollars
from sweeper.model import Outcome, State
from sweeper.offer import BASES
from sweeper.store.results import Results


@dataclass(frozen=True)
class EstimateCheck:
    where: str
    estimate: str
    actual: str


def comparisons(results: Results) -> list[EstimateCheck]:
    """Return the comparisons, oldest first. Only a session that did all that was left gets a percentage."""
    found, leases = [], {lease.id: lease for lease in results.leases}
    # A start has several sessions if its controller started over. The last stands for them all.
    start_of = {name: results.history.origin(one).name for name, one in results.history.sessions.items()}
    failed_in = {start_of[one.session] for one in results.history.all_attempts() if one.state is State.FAILED}
    for session in {start_of[name]: one for name, one in results.history.sessions.items()}.values():
        over = not any(start_of[one.name] == start_of[session.name] for one in results.alive)
        lease = leases.get(session.lease or "")
        if lease and lease.fleet:
            fleet = [one for one in results.leases if one.fleet == lease.fleet and one.start]
            where, basis, now = f"a fleet of {len(fleet)}", lease.fleet.basis, time.time()
            hours, usd = lease.fleet.est_hours or 0.0, lease.fleet.est_usd or 0.0
            over, cost = all(one.released for one in fleet), sum(one.usd(now) for one in fleet)
            took_s = max(one.end(now) for one in fleet) - lease.fleet.began
            if session.start == (results.session and results.session.start):
                session = results.session or session
        elif lease and lease.offer.est_hours and lease.start:
            where, basis, now = lease.title, lease.offer.basis, time.time()
            hours, usd, over = lease.offer.est_hours, lease.offer.est_usd or 0.0, bool(lease.released)
            took_s, cost = lease.end(now) - lease.start, lease.usd(now)
        elif not session.start and (hours := results.history.origin(session).est_hours or 0.0):
            where, basis, took_s = "this machine", "measured", results.history.elapsed(session)
            usd, cost = hours * session.usd_per_hour, took_s / 3600 * session.usd_per_hour
        else:
            continue
        if over and start_of[session.name] in failed_in:
            verdict = "with failed runs"
        elif over and session.outcome == Outcome.FINISHED:
            verdict = f"{cost / usd - 1 if usd else took_s / 3600 / hours - 1:+.0%}"
        else:
            verdict = "stopped before the end" if over else "so far"
        estimate = f"{_amount(usd, hours * 3600)} ({BASES.get(basis, basis)})"
        found.append(EstimateCheck(where, estimate, f"{_amount(cost, took_s)} ({verdict})"))
    return found


def _amount(usd: float, seconds: float) -> str:
    return f"{dollars(usd)} in {decimal_duration(seconds)}" if usd else decimal_duration(seconds)
