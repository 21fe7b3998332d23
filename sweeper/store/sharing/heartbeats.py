"""Adds up the heartbeats of a sweep's workers, so that readers can show them as one."""

from collections.abc import Sequence
from statistics import fmean

from sweeper.store.journal import History, Session
from sweeper.store.jsonl import Record


def merged(history: History, sessions: Sequence[Session]) -> Record:
    beats = [session.live for session in sessions if session.live]
    if len(beats) < 2:
        return beats[0] if beats else {}
    attempts = {
        run_id: one
        for beat in beats
        for run_id, one in beat["attempts"].items()
        if (attempt := history.find(run_id, one["name"])) and attempt.ended is None
    }
    timed = [beat for beat in beats if beat["seconds_left"] is not None]
    ends = [[beat["seconds_left"], *beat["seconds_left_range"]] for beat in timed]
    own = [beat.get("running_s") or 0.0 for beat in timed]
    queued = any(beat.get("waiting") for beat in timed)
    left = [_together(column, own) if queued else max(column) for column in zip(*ends, strict=True)]
    return {
        "t": max(beat["t"] for beat in beats),
        "doing": beats[0]["doing"] if all(beat["doing"] for beat in beats) else None,
        "stopping": all(beat["stopping"] for beat in beats),
        "seconds_left": left[0] if left else None,
        "seconds_left_range": left[1:] or None,
        "gpus": [gpu for beat in beats for gpu in beat["gpus"]],
        "attempts": attempts,
    }


def _together(alone: Sequence[float], own: Sequence[float]) -> float:
    """Return the time left, from each worker's time if it did all the waiting runs, and for its running ones."""
    queue = [total - running for total, running in zip(alone, own, strict=True) if total > running]
    shared = 1 / sum(1 / seconds for seconds in queue) if queue else 0.0
    return max(shared + fmean(own), *own)
