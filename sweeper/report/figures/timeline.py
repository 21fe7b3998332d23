"""Lays out what ran on each GPU, or on each machine that has none. The time between sessions is left out."""

from collections import defaultdict
from dataclasses import dataclass

from sweeper.model import NEXT_STATE, State
from sweeper.report.values import show_params
from sweeper.store.journal import Attempt
from sweeper.store.results import Results

_MAX_ATTEMPTS = 3000


@dataclass(frozen=True)
class Bar:
    label: str
    outcome: str  # done, pruned, failed, running or interrupted
    reason: str
    start: float  # seconds
    end: float
    middle: float  # lane n spans n to n + 1
    height: float


@dataclass(frozen=True)
class GanttChart:
    lanes: list[tuple[str, str]]  # the device's name, and its GPU or cores
    bars: list[Bar]
    restarts: list[float]
    caption: str


def timeline(results: Results) -> GanttChart | None:
    """Return the timeline of every attempt in the folder, which is also what the bill covers."""
    history = results.history
    set_aside = (attempt for tries in history.set_aside.values() for attempt in tries)
    attempts = sorted(
        [*history.all_attempts(), *set_aside], key=lambda attempt: (attempt.session, attempt.started)
    )
    if not attempts:
        return None
    shifts: dict[str, float] = {}  # each turns a session's times into the timeline's
    restarts, elapsed = [], 0.0
    for name, session in sorted(history.sessions.items()):
        if name not in shifts:
            workers = history.workers(session)  # they ran side by side
            began = min(one.started - one.clock_ahead_s for one in workers)
            shifts |= {one.name: elapsed - began - one.clock_ahead_s for one in workers}
            restarts.append(elapsed)
            elapsed = max(one.last_seen + shifts[one.name] for one in workers)
    devices = _devices(results)
    spans: dict[tuple[str, str], list[tuple[float, float, Attempt]]] = defaultdict(list)
    for attempt in attempts[-_MAX_ATTEMPTS:]:
        session = history.sessions[attempt.session]
        shift = shifts[session.name]
        end = max(attempt.started, attempt.ended or session.last_seen)
        for gpu in attempt.gpus or [""]:
            lane = devices.get((session.name, attempt.machine, gpu), (attempt.machine, gpu))
            spans[lane].append((attempt.started + shift, end + shift, attempt))
    lanes = [lane for lane in dict.fromkeys([*devices.values(), *spans]) if lane in spans]
    labels = {run.id: show_params(run.run.params) for run in results.runs}
    bars = []
    for number, lane in enumerate(lanes):
        rows = _rows([(start, end) for start, end, _ in spans[lane]])
        height = 0.86 / (max(rows) + 1)
        for row, (start, end, attempt) in zip(rows, spans[lane], strict=True):
            outcome = _outcome(results, attempt)
            reason = attempt.reason.replace("_", " ") if attempt.reason else outcome
            label = labels.get(attempt.run_id) or attempt.run_id
            bars.append(Bar(label, outcome, reason, start, end, number + 0.07 + (row + 0.5) * height, height))
    notes = ["A bar is one attempt; bars above one another shared the device."]
    if len(restarts) > 1:
        notes.append("A dotted line is a restart; the time before it, when nothing ran, is left out.")
    if len(attempts) > _MAX_ATTEMPTS:
        notes.append(f"The last {_MAX_ATTEMPTS:,} of {len(attempts):,} attempts.")
    return GanttChart(lanes, bars, restarts[1:], " ".join(notes))


def _devices(results: Results) -> dict[tuple[str, str, str], tuple[str, str]]:
    """Return lane names by session, machine and GPU. A host keeps its lanes from one session to the next."""
    found = {}
    # These are the machines that worked together under one host name.
    twins: dict[tuple[str, str], list[str]] = defaultdict(list)
    for session in results.history.sessions.values():
        fleet = session.lease and session.start
        for span in session.spans:
            machines = twins[fleet or session.name, span.host]
            machine = (fleet and session.lease) or span.machine
            if machine not in machines:
                machines.append(machine)
            twin = machines.index(machine)
            host = f"{span.host} ({twin + 1})" if twin else span.host
            for gpu in span.gpus:
                found[session.name, span.machine, gpu.id] = (f"{host} GPU {gpu.id}", gpu.card)
            found[session.name, span.machine, ""] = (host, f"{span.cores:g} cores")
    return found


def _rows(spans: list[tuple[float, float]]) -> list[int]:
    """Return the first free row for each span. The spans must be in order of their start."""
    ends: list[float] = []
    rows = []
    for start, end in spans:
        row = next((row for row, busy_until in enumerate(ends) if busy_until <= start), len(ends))
        ends[row : row + 1] = [end]
        rows.append(row)
    return rows


def _outcome(results: Results, attempt: Attempt) -> str:
    if attempt.reason is None:
        alive = any(session.name == attempt.session for session in results.alive)
        return "running" if alive else "interrupted"
    state = NEXT_STATE[attempt.reason]
    return "interrupted" if state is State.WAITING else state.value
