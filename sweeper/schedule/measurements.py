"""Merges the measurements of earlier sessions and of this one, and feeds them to the forecast."""

import math
from collections.abc import Iterable
from dataclasses import replace

from sweeper.model import Measurement, Reason, Run, SharingMode
from sweeper.schedule.forecast import Forecast
from sweeper.schedule.running import TrackedAttempt

_CHANGE = 0.05  # a running attempt's figures are passed on when they have moved by this much


def in_mode(measurements: Iterable[Measurement], mode: SharingMode) -> list[Measurement]:
    """Return the last measurement of each run on each GPU model, as it applies to this way of sharing.

    A time from the other mode stands in where this one has none, and then promises no gain from MPS.
    """
    best: dict[tuple[str, str | None], Measurement] = {}
    for seen in sorted(measurements, key=lambda seen: (bool(seen.seconds), seen.sharing_mode == mode)):
        if seen.seconds and seen.sharing_mode == "mps" and mode == "time":
            seen = replace(seen, busy_seconds=seen.alone_seconds or seen.seconds)
        if old := best.get((seen.run_id, seen.card)):
            seen = replace(seen, peak_gpu_bytes=seen.peak_gpu_bytes or old.peak_gpu_bytes)
        best[seen.run_id, seen.card] = seen
    return list(best.values())


class MeasurementLog:
    def __init__(self, measurements: Iterable[Measurement], known: Iterable[Run]) -> None:
        self.forecast = Forecast()
        self._changed = False
        self._runs = {run.id: run for run in known}
        self._kept: dict[str, dict[str | None, Measurement]] = {}
        self._models: set[str | None] = set()
        for seen in measurements:
            self._kept.setdefault(seen.run_id, {})[seen.card] = seen

    def take_changed(self) -> bool:
        changed, self._changed = self._changed, False
        return changed

    def add_run(self, run: Run) -> None:
        if run.id in self._kept and run.id not in self._runs:
            self._runs[run.id] = run
            self._recall(run)

    def add_model(self, model: str | None) -> None:
        """Start using the earlier measurements that were made on this GPU model."""
        if model not in self._models:
            self._models.add(model)
            for run in self._runs.values():
                self._recall(run)

    def _recall(self, run: Run) -> None:
        for seen in self._kept.get(run.id, {}).values():
            if seen.card in self._models:
                self._learn(run, seen)
            elif seen.card and any(self._models):
                self._learn(run, replace(seen, seconds=None))  # memory carries over to another GPU

    def _learn(self, run: Run, seen: Measurement) -> None:
        self.forecast.learn(run, seen)
        self._changed = True

    def of(self, attempt: TrackedAttempt, finished: bool = False) -> Measurement:
        """Merge an attempt's figures with its run's earlier ones, keeping higher peaks and less shared times."""
        seen = _for_one(attempt.measurement(finished), attempt.task.stacked)
        old = self._kept.get(seen.run_id, {}).get(seen.card)
        if old is None:
            return seen
        keep_old = old.seconds and (
            not seen.seconds
            or (
                old.sharing < seen.sharing
                and (old.extent, old.sharing_mode) == (seen.extent, seen.sharing_mode)
            )
        )
        return replace(
            old if keep_old else seen,
            peak_gpu_bytes=max(old.peak_gpu_bytes, seen.peak_gpu_bytes),
            peak_host_bytes=max(old.peak_host_bytes, seen.peak_host_bytes),
        )

    def watch(self, attempt: TrackedAttempt) -> None:
        """Pass a running attempt's figures to the forecast if they have moved. Older ones are checked less often."""
        age = attempt.seen_at - attempt.started
        known = attempt.peak_seen, attempt.pace is None, attempt.load is None
        state = attempt.peak_gpu_bytes, known, round(math.log1p(age) * 3)
        if state == attempt.learned_from or not attempt.working:
            return
        attempt.learned_from = state
        seen = replace(self.of(attempt), cores=attempt.cores)
        if not attempt.peak_seen:
            # It may not have allocated yet, so it is taken to need no less than was expected of it.
            size = attempt.task.size
            seen = replace(
                seen,
                peak_gpu_bytes=round(max(seen.peak_gpu_bytes * attempt.margin, size.gpu_bytes)),
                peak_host_bytes=round(max(seen.peak_host_bytes, size.host_bytes)),
            )
        if attempt.learned is None or _differ(attempt.learned, seen):
            attempt.learned = seen
            self._learn(attempt.task.run, seen)

    def close(self, attempt: TrackedAttempt, reason: Reason) -> Measurement | None:
        """Keep and return an ended attempt's figures. One that ended in its start-up gives None.

        It would pass for a very small run.
        """
        finished = reason is Reason.DONE
        if not (finished or attempt.peak_seen):
            return None
        seen = self.of(attempt, finished)
        self._kept.setdefault(seen.run_id, {})[seen.card] = seen
        self._learn(attempt.task.run, seen)
        return seen


def _for_one(seen: Measurement, stacked: int) -> Measurement:
    """Return a stack's measurement with one member's share of the times."""
    times = {name: getattr(seen, name) for name in ("seconds", "alone_seconds", "busy_seconds")}
    return replace(seen, stacked=stacked, **{name: one and one / stacked for name, one in times.items()})


def _differ(old: Measurement, new: Measurement) -> bool:
    def figures(seen: Measurement) -> tuple[float, ...]:
        times = seen.alone_seconds or 0.0, seen.busy_seconds or 0.0
        return seen.peak_gpu_bytes, seen.peak_host_bytes, seen.cores + 1, *times

    return not all(
        math.isclose(a, b, rel_tol=_CHANGE) for a, b in zip(figures(old), figures(new), strict=True)
    )
