"""Applies the estimator to a fleet at work, whose hosts may be slower or faster than they claim."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import cache
from statistics import median

from sweeper.model import Sweep
from sweeper.offer import Offer
from sweeper.offers.work import estimator_for, measurements, shape_of
from sweeper.schedule.estimate import Estimator, KnownOn
from sweeper.schedule.forecast import timed
from sweeper.schedule.timeline import Load
from sweeper.store.journal import Session

_ALIKE = 1.5  # a machine whose runs are further from the config's figures than this from one another shows no speed
_UNKNOWN_S = 600.0


class FleetTimes:
    """Gives each run's load on each machine. `offers` has the fleet's own machines, by their leases' ids.

    A run that takes longer than the config says may be large, or its machine slow. The machine is blamed only if the
    config explains the differences between the runs that each machine has had.
    """

    def __init__(self, sweep: Sweep, offers: Mapping[str, Offer], sessions: Collection[Session]) -> None:
        self._bf16, runs = sweep.settings.resources.bf16, {run.id: run for run in sweep.runs}
        shapes = {name: shape_of(offer, self._bf16) for name, offer in offers.items()}
        self._declared = cache(estimator_for(sweep, sweep.runs).loads_by_run)
        is_declared = all(map(self._declared, shapes.values()))
        if not is_declared:  # all runs are then taken to be alike
            first, alike = (
                next(iter(shapes.values())),
                [replace(run, takes_s=_UNKNOWN_S) for run in sweep.runs],
            )
            self._declared = cache(
                Estimator(alike, takes_on=KnownOn(first.tflops, first.gpus > 0)).loads_by_run
            )

        shown: dict[str | None, dict[str, float]] = defaultdict(
            dict
        )  # the speed that each run shows of its machine
        for session in sessions:
            declared = self._declared(shapes[session.lease]) if session.lease in shapes else {}
            for seen in session.measurements.values():
                if seen.seconds and (load := declared.get(seen.run_id)) and load.alone_s:
                    expected_s = load.alone_s / offers[session.lease or ""].speed
                    shown[session.lease][seen.run_id] = expected_s / timed(runs[seen.run_id], seen).alone_s
        speeds = {name: median(by_run.values()) for name, by_run in shown.items()}
        spreads = [
            max(by_run.values()) / min(by_run.values()) for by_run in shown.values() if len(by_run) > 1
        ]
        config_explains = (is_declared or bool(spreads)) and all(spread < _ALIKE for spread in spreads)
        self._speeds, self._usual_speed = speeds if config_explains else {}, median(speeds.values() or [1.0])

        measured = measurements(sessions, runs, lambda name: self._speed(name, offers.get(name or "")))
        self._measured = cache(estimator_for(sweep, sweep.runs, measured).loads_by_run)
        self.are_measured = bool(speeds)
        self.are_known = all(map(self._measured, shapes.values()))

    def _speed(self, name: str | None, offer: Offer | None) -> float:
        return self._speeds.get(name, self._usual_speed) * (offer.speed if offer else 1.0)

    def on(self, name: str, offer: Offer) -> Callable[[str], Load]:
        """Return a function that gives a whole run's load on a machine, which need not have been rented."""
        shape, slowness = shape_of(offer, self._bf16), 1 / self._speed(name, offer)
        loads = self._measured(shape) or self._declared(shape)
        return lambda run_id: loads.get(run_id, Load(_UNKNOWN_S, _UNKNOWN_S)).times(slowness)
