"""Works out what is left of a search's `time` and `usd`, from the journals alone."""

import math
import statistics
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from sweeper.model import State
from sweeper.store.journal import Attempt, History


@dataclass(frozen=True)
class Budget:
    seconds: float  # that are left, or infinity
    usd: float
    usd_per_second: float  # so far
    run_s: float  # how long a whole run takes; 0 until one has finished
    at_once: float  # how many runs were going, on average

    @property
    def seconds_left(self) -> float:
        """Return how long the search can go on before it has spent either."""
        return min(self.seconds, self.usd / self.usd_per_second if self.usd_per_second else math.inf)

    @property
    def is_spent(self) -> bool:
        """Say whether a run that started now would end too late."""
        return self.seconds_left <= self.run_s

    def is_closing(self, runs: int) -> bool:
        """Say whether so many more runs are all that can be relied on to fit."""
        return self.seconds_left < self.run_s * (1 + math.ceil(runs / max(1, round(self.at_once))))


def left(limits: Mapping[str, float | None], run_ids: Collection[str], history: History) -> Budget:
    """Return what these runs have left of a search's `time` and `usd`.

    A session counts from its start to the end of its last such run, or from its first one if it began with others.
    """
    own: dict[str, list[Attempt]] = {}
    began_with: dict[str, Attempt] = {}
    for attempt in sorted(history.all_attempts(), key=lambda attempt: attempt.started):
        began_with.setdefault(attempt.session, attempt)
        if attempt.run_id in run_ids:
            own.setdefault(attempt.session, []).append(attempt)
    spans, usd, run_seconds = [], 0.0, dict.fromkeys(run_ids, 0.0)
    for name, attempts in own.items():
        session = history.sessions[name]
        start = session.started if began_with[name] is attempts[0] else attempts[0].started
        end = max(attempt.started + history.seconds(attempt) for attempt in attempts)
        spans.append((start - session.clock_ahead_s, end - session.clock_ahead_s))
        billed = (min(end, span.left or end) - max(start, span.joined) for span in session.spans)
        usd += session.usd_per_hour / 3600 * max(end - start, sum(max(0.0, seconds) for seconds in billed))
        for attempt in attempts:
            run_seconds[attempt.run_id] += history.seconds(attempt)
    seconds, reached = 0.0, -math.inf
    for start, end in sorted(spans):  # several workers' sessions overlap
        seconds, reached = seconds + max(0.0, end - max(start, reached)), max(reached, end)
    done = {one.run_id for attempts in own.values() for one in attempts if one.state is State.DONE}
    return Budget(
        (limits.get("time") or math.inf) - seconds,
        (limits.get("usd") or math.inf) - usd,
        usd / seconds if seconds else 0.0,
        statistics.median(run_seconds[run_id] for run_id in done) if done else 0.0,
        sum(run_seconds.values()) / seconds if seconds else 1.0,
    )
