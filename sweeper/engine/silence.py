"""Notices runs that have shown no sign of life for unusually long. The caller brings the time.

A silent run shows no output, metric or GPU use, and may be working on the CPU. A hung one does no work either.
"""

from dataclasses import dataclass

from sweeper.engine.messages import Status

_LEAST_S = 60.0
_UNKNOWN_S = 600.0  # until some run has shown how long a quiet stretch may be
_LEAST_HUNG_S = 600.0
_TIMES_THE_LONGEST = 5
_BUSY = 0.05  # of a GPU or a core
# This much counts as work. A process that only waits still wakes now and then, and takes longer to add up to it.
_WORK_CPU_S, _WORK_BYTES = 12.0, 10 << 20
_LONGEST_GAP_S = 10.0  # between two readings. In a longer one, the run may have been suspended along with us


@dataclass
class _Activity:
    alive_at: float
    seen_at: float
    signs: object = None
    cpu_seconds: float = 0.0
    idle_s: float = 0.0  # since it was last alive or at work
    work: tuple[float, int] = (0.0, 0)  # its CPU seconds and bytes of I/O then


class Silence:
    """Follows each running attempt's output, metrics and work, and learns how long a usual pause is."""

    def __init__(self) -> None:
        self._watches: dict[str, _Activity] = {}  # by run id
        self._longest_s: float | None = None
        self._longest_idle_s = 0.0

    def start(self, now: float, run_id: str) -> None:
        self._watches[run_id] = _Activity(now, now, _signs(Status("")))

    def observe(self, now: float, run_id: str, status: Status, gpu_use: float, shares_gpu: bool) -> None:
        """Take in a reading. A shared GPU's use counts only for a run that is also using the CPU to feed it."""
        if not (watch := self._watches.get(run_id)):
            return
        cpu_seconds = status.usage.cpu_seconds
        feeds = cpu_seconds - watch.cpu_seconds > _BUSY * (now - watch.seen_at)
        watch.idle_s += min(now - watch.seen_at, _LONGEST_GAP_S)
        if (signs := _signs(status)) != watch.signs or (gpu_use > _BUSY and (feeds or not shares_gpu)):
            self._alive(now, watch)
        elif cpu_seconds - watch.work[0] > _WORK_CPU_S or abs(status.io_bytes - watch.work[1]) > _WORK_BYTES:
            self._at_work(watch)
        if not watch.idle_s:
            watch.work = cpu_seconds, status.io_bytes
        watch.seen_at, watch.signs, watch.cpu_seconds = now, signs, cpu_seconds

    def end(self, now: float, run_id: str, finished: bool) -> None:
        """Stop following a run. If it has finished, its last pause was a usual one."""
        if (watch := self._watches.pop(run_id, None)) and finished:
            self._alive(now, watch)

    def silent(self, now: float) -> dict[str, float]:
        """Return the seconds for which each unusually silent run has been so."""
        longest = self._longest_s
        limit = _UNKNOWN_S if longest is None else max(_LEAST_S, _TIMES_THE_LONGEST * longest)
        quiet = {run_id: now - watch.alive_at for run_id, watch in self._watches.items()}
        return {run_id: seconds for run_id, seconds in quiet.items() if seconds > limit}

    def hung(self) -> list[str]:
        limit = max(_LEAST_HUNG_S, _TIMES_THE_LONGEST * self._longest_idle_s)
        return [run_id for run_id, watch in self._watches.items() if watch.idle_s > limit]

    def _alive(self, now: float, watch: _Activity) -> None:
        self._longest_s, watch.alive_at = max(self._longest_s or 0.0, now - watch.alive_at), now
        self._at_work(watch)

    def _at_work(self, watch: _Activity) -> None:
        self._longest_idle_s, watch.idle_s = max(self._longest_idle_s, watch.idle_s), 0.0


def _signs(status: Status) -> object:
    return status.output_bytes, status.step, status.usage.step, repr(status.metrics)  # NaN equals no NaN
