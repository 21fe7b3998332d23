"""Says how far a sweep has come and how long it has left, for every view of it."""

from sweeper.formatting import duration, span
from sweeper.model import State
from sweeper.store.jsonl import Record
from sweeper.store.results import Results, RunResult


def is_over(run: RunResult) -> bool:
    return run.state not in (State.WAITING, State.RUNNING)


def running_runs(results: Results) -> list[RunResult]:
    """Return the runs that are running. A silent one goes first, so that it is never among those left out."""
    live = results.live.get("attempts", {})
    running = (run for run in results.runs if run.state is State.RUNNING)
    return sorted(running, key=lambda run: "silent_s" not in live.get(run.id, {}))


def run_share_done(live: Record) -> float:
    """Return the share of its steps that a running run has made, from its part of the heartbeat. 0 if unknown."""
    return float((live.get("finished") or 0) / live["total"]) if live.get("total") else 0.0


def share_done(results: Results) -> float:
    """Return how much of the sweep is done, from 0 to 1. A running run counts by its steps."""
    live = results.live.get("attempts", {})
    running = (run for run in results.runs if run.state is State.RUNNING)
    done = sum(map(is_over, results.runs)) + sum(run_share_done(live.get(run.id, {})) for run in running)
    return done / max(1, results.expected)


def time_left(results: Results) -> str | None:
    """Return "1h 40m to 2h 30m", "about 5s" or "up to 3s". None if there is no estimate, or it has run out.

    It runs out when the last runs take longer than those before them, and nothing says how much longer.
    """
    left = results.live.get("seconds_left")
    if left is None or all(map(is_over, results.runs)):
        return None
    low, high = results.live.get("seconds_left_range") or (left, left)
    if not round(high):
        return None
    return span(duration(low), duration(high)) if round(low) else f"up to {duration(high)}"
