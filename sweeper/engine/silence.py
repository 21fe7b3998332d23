"""Notices runs that have shown no sign of life for unusually long. The caller brings the time."""

from dataclasses import dataclass

from sweeper.engine.messages import Status

_LEAST_S = 60.0
_UNKNOWN_S = 600.0  # until some run has shown how long a quiet stretch may be
_TIMES_THE_LONGEST = 5
_BUSY = 0.05  # of a GPU or a core


@dataclass
class _Activity:
    alive_at: float
    seen_at: float
    signs: object = None
    cpu_seconds: float = 0.0


class Silence:
    """Follows each running attempt's output, metrics and GPU use, and learns how long a usual pause is."""

    def __init__(self) -> None:
        self._watches: dict[str, _Activity] = {}  # by run id
        self._longest_s: float | None = None

    def start(self, now: float, run_id: str) -> None:
        self._watches[run_id] = _Activity(now, now, _signs(Status("")))

    def observe(self, now: float, run_id: str, status: Status, gpu_use: float, shares_gpu: bool) -> None:
        """Take in a reading. A shared GPU's use counts only for a run that is also using the CPU to feed it."""
        watch = self._watches[run_id]
        feeds = status.usage.cpu_seconds - watch.cpu_seconds > _BUSY * (now - watch.seen_at)
        if (signs := _signs(status)) != watch.signs or (gpu_use > _BUSY and (feeds or not shares_gpu)):
            self._alive(now, watch)
        watch.seen_at, watch.signs, watch.cpu_seconds = now, signs, status.usage.cpu_seconds

    def end(self, now: float, run_id: str, finished: bool) -> None:
        """Stop following a run. If it has finished, its last pause was a usual one."""
        watch = self._watches.pop(run_id)
        if finished:
            self._alive(now, watch)

    def silent(self, now: float) -> dict[str, float]:
        """Return the seconds for which each unusually silent run has been so."""
        longest = self._longest_s
        limit = _UNKNOWN_S if longest is None else max(_LEAST_S, _TIMES_THE_LONGEST * longest)
        quiet = {run_id: now - watch.alive_at for run_id, watch in self._watches.items()}
        return {run_id: seconds for run_id, seconds in quiet.items() if seconds > limit}

    def _alive(self, now: float, watch: _Activity) -> None:
        self._longest_s, watch.alive_at = max(self._longest_s or 0.0, now - watch.alive_at), now


def _signs(status: Status) -> object:
    return status.output_bytes, status.step, status.usage.step, repr(status.metrics)  # NaN equals no NaN
