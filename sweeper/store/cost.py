"""Splits each machine's bill over its GPUs, and each GPU's over the runs that shared it.

Sums are kept in whole picodollars and every split hands out its remainder, so the lines add up exactly.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from sweeper.model import State
from sweeper.store.journal import Attempt, History, MachineSpan, Session
from sweeper.store.remote.lease import Lease

PICO = 10**12
_NEVER_KEPT = float("-inf")  # the time from which an attempt that was set aside is lost
LINES = {"runs": "Runs", "setup": "Set-up", "idle": "Idle", "lost": "Work lost to crashes"}
TRAFFIC = "traffic"  # a line only where the provider bills it
REQUESTS = "requests"  # a line only with a bucket
SET_ASIDE = "set_aside"  # a line only after a `redo`
TITLES = LINES | {
    TRAFFIC: "Data transfer",
    REQUESTS: "Bucket requests, at S3's list prices",
    SET_ASIDE: "Runs that were set aside",
}


@dataclass(frozen=True)
class Period:
    """A period is a stretch of time billed at one rate."""

    start: float
    end: float
    usd_per_hour: float

    def billed_by(self, t: float) -> int:
        return round((min(max(t, self.start), self.end) - self.start) * self.usd_per_hour * PICO / 3600)


@dataclass
class Cost:
    periods: list[Period] = field(default_factory=list)
    lines: dict[str, int] = field(default_factory=lambda: dict.fromkeys(LINES, 0))  # picodollars
    by_run: Counter[str] = field(default_factory=Counter)  # picodollars; adds up to lines["runs"]
    gpu_seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))  # by run id
    # If asked for: the start, end and picodollars of each piece of `by_run`, by run id and attempt.
    pieces: dict[tuple[str, str], list[tuple[float, float, int]]] | None = None

    @property
    def bill(self) -> int:
        return sum(period.billed_by(period.end) for period in self.periods)

    @property
    def usd(self) -> float:
        return self.bill / PICO

    def usd_by(self, t: float) -> float:
        return sum(period.billed_by(t) for period in self.periods) / PICO

    def line_usd(self, line: str) -> float:
        return self.lines[line] / PICO

    def run_usd(self, run_id: str) -> float:
        return self.by_run[run_id] / PICO


def cost(history: History, leases: Sequence[Lease] = (), pieces: bool = False) -> Cost:
    result = Cost(pieces={} if pieces else None)
    placed: dict[tuple[str, str], list[tuple[Attempt, float]]] = defaultdict(list)
    for attempts in history.attempts.values():
        for attempt in attempts:
            # What an attempt did after its last checkpoint is lost if another attempt has to do it again.
            is_kept = attempt.state in (State.RUNNING, State.DONE, State.PRUNED) or (
                attempt.state is State.FAILED and attempt is attempts[-1]
            )
            lost_from = float("inf") if is_kept else attempt.started + attempt.kept_s
            placed[attempt.session, attempt.machine].append((attempt, lost_from))
    for attempts in history.set_aside.values():
        result.lines[SET_ASIDE] = 0
        for attempt in attempts:
            placed[attempt.session, attempt.machine].append((attempt, _NEVER_KEPT))
    now = time.time()
    bills = {lease.id: _bill(lease, now) for lease in leases}
    used: dict[str, list[Period]] = defaultdict(list)
    for session in history.sessions.values():
        for span in session.spans or [_never_joined(session)]:
            start, end = span.joined, span.left or session.last_seen
            if bill := bills.get(session.lease or ""):
                start, end = max(start, bill.start), min(end, bill.end)
            period = Period(start, max(start, end), session.usd_per_hour)
            (used[session.lease] if bill and session.lease else result.periods).append(period)
            _split(result, period, span, placed[session.name, span.machine])
    for lease in leases:
        _add_time_outside_sessions(result, lease, bills[lease.id], used[lease.id])
    return result


def _bill(lease: Lease, now: float) -> Period:
    start = lease.start or lease.ordered
    return Period(start, max(start, lease.end(now)) if lease.start else start, lease.usd_per_hour)


def _add_time_outside_sessions(result: Cost, lease: Lease, bill: Period, used: list[Period]) -> None:
    """Add the parts of a lease's bill that fall outside its sessions: set-up, idle time, traffic and requests."""
    if bill.end == bill.start:
        return
    rest = bill.billed_by(bill.end) - sum(period.billed_by(period.end) for period in used)
    setup = min(rest, bill.billed_by(min((period.start for period in used), default=bill.end)))
    result.periods.append(bill)
    result.lines["setup"] += setup
    result.lines["idle"] += rest - setup
    for line, usd in ((TRAFFIC, lease.traffic_usd), (REQUESTS, lease.machine.usage.requests_usd)):
        if usd:
            result.periods.append(
                spread := Period(bill.start, bill.end, usd * 3600 / (bill.end - bill.start))
            )
            result.lines[line] = result.lines.get(line, 0) + spread.billed_by(spread.end)


def _never_joined(session: Session) -> MachineSpan:
    return MachineSpan("", "", 0, 0, [], session.started)


def _split(result: Cost, period: Period, span: MachineSpan, attempts: list[tuple[Attempt, float]]) -> None:
    ready = min(span.ready or period.end, period.end)
    devices: list[str | None] = [gpu.id for gpu in span.gpus] or [None]
    for index, device in enumerate(devices):
        here = [pair for pair in attempts if device is None or device in pair[0].gpus]
        for start, end, sharers in _stretches(period, ready, here):
            before, after = (_share(period.billed_by(t), len(devices), index) for t in (start, end))
            if not sharers:
                result.lines["setup" if end <= ready else "idle"] += after - before
            for position, (attempt, lost_from) in enumerate(sharers):
                amount = _share(after - before, len(sharers), position)
                if start >= lost_from:
                    result.lines[SET_ASIDE if lost_from == _NEVER_KEPT else "lost"] += amount
                    continue
                result.lines["runs"] += amount
                result.by_run[attempt.run_id] += amount
                if result.pieces is not None:
                    result.pieces.setdefault((attempt.run_id, attempt.name), []).append((start, end, amount))
                if device is not None:
                    result.gpu_seconds[attempt.run_id] += (end - start) / len(sharers)


def _share(amount: int, parts: int, index: int) -> int:
    return amount // parts + (index < amount % parts)


def _stretches(
    period: Period, ready: float, attempts: list[tuple[Attempt, float]]
) -> Iterator[tuple[float, float, list[tuple[Attempt, float]]]]:
    """Cut a device's time wherever anything changes, and yield each piece with the attempts that ran in it."""
    changes: dict[float, list[tuple[int, bool]]] = {t: [] for t in (period.start, ready, period.end)}
    for number, (attempt, lost_from) in enumerate(attempts):
        start, end = max(attempt.started, period.start), min(attempt.ended or period.end, period.end)
        if start < end:
            changes.setdefault(start, []).append((number, True))
            changes.setdefault(end, []).append((number, False))
            if start < lost_from < end:
                changes.setdefault(lost_from, [])
    times = sorted(t for t in changes if t >= period.start)
    present: dict[int, tuple[Attempt, float]] = {}
    for start, end in pairwise(times):
        for number, arrives in changes[start]:
            if arrives:
                present[number] = attempts[number]
            else:
                del present[number]
        yield start, end, list(present.values())
