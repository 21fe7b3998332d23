"""Says how long each run would take on each machine of a fleet, from the config and from what the machines measured."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import cache, lru_cache
from statistics import median

from sweeper.model import Measurement, Run
from sweeper.schedule.fleet import Load
from sweeper.schedule.forecast import spec_time

_SOME_GPU_TFLOPS = 150.0
_POWER = 0.6  # without `tflop`, a run's speed is taken to follow a GPU's peak to this power
_ALIKE = 1.5  # a machine whose runs are further from the config's figures than this from one another shows no speed
_UNKNOWN_S = 600.0


class Paces:
    """`tflops` has each machine's peak by its id, and `measured` what each has timed. A CPU's peak is that of a core.

    A run that takes longer than expected may be large, or its machine slow. The machine is blamed only if the config
    explains the differences between the runs that each machine has had.
    """

    def __init__(
        self,
        runs: Mapping[str, Run],
        tflops: Mapping[str, float],
        measured: Mapping[str, Iterable[Measurement]],
        on_gpus: bool,
    ) -> None:
        self._runs, self._on_gpus = runs, on_gpus
        ratios: dict[str, dict[str, float]] = defaultdict(dict)
        self._loads: dict[str, float] = {}
        for machine, seen_there in measured.items():
            for seen in seen_there:
                if seen.seconds and (run := runs.get(seen.run_id)):
                    alone_s = seen.alone_seconds or seen.seconds
                    extended = run.extent / seen.extent if run.extent and seen.extent else 1.0
                    ratios[machine][run.id] = (
                        alone_s * extended / self._expected(run, tflops[machine]).alone_s
                    )
                    self._loads[run.id] = min(
                        1.0, (seen.busy_seconds or seen.seconds / seen.sharing) / alone_s
                    )
        declared = all(run.tflop or run.takes_s for run in runs.values())
        self.are_known = declared or bool(ratios)
        self.are_measured = bool(ratios)
        spreads = [max(one.values()) / min(one.values()) for one in ratios.values() if len(one) > 1]
        shows_speed = (declared or bool(spreads)) and all(spread < _ALIKE for spread in spreads)
        slowness = {machine: median(one.values()) for machine, one in ratios.items()}
        self._usual = median(slowness.values()) if slowness else 1.0
        self._slowness = slowness if shows_speed else {}
        self._sizes = {
            run_id: ratio / self._slowness.get(machine, self._usual)
            for machine, one in ratios.items()
            for run_id, ratio in one.items()
        }
        self._usual_load = median(self._loads.values()) if self._loads else None

    def on(self, machine: str, tflops: float) -> Callable[[str], Load]:
        """Return a function that gives a whole run's load on a machine, which need not have been rented."""
        slowness = self._slowness.get(machine, self._usual)

        @cache
        def load(run_id: str) -> Load:
            run = self._runs.get(run_id) or Run(run_id, {}, {})
            expected = self._expected(run, tflops)
            alone_s = expected.alone_s * slowness * self._sizes.get(run_id, 1.0)
            share = self._loads.get(run_id, self._usual_load) or expected.takes_s / expected.alone_s
            lanes = (run.gpus or 1) if self._on_gpus else max(run.cpus or 1, 1)
            return Load(alone_s, alone_s * (share if self._on_gpus and lanes == 1 else lanes))

        return load

    def _expected(self, run: Run, tflops: float) -> Load:
        if not run.takes_s and (load := _by_spec(run.tflop, run.min_seconds, run.min_seconds_busy, tflops)):
            return load
        seconds = (run.takes_s or _UNKNOWN_S) * (
            (_SOME_GPU_TFLOPS / tflops) ** _POWER if self._on_gpus else 1.0
        )
        return Load(seconds, seconds)


@lru_cache(maxsize=1 << 15)  # every review asks this for each run on each machine
def _by_spec(
    tflop: float | None, min_seconds: float | None, is_busy: bool | None, tflops: float
) -> Load | None:
    spec = spec_time(Run("", {}, {}, tflop=tflop, min_seconds=min_seconds, min_seconds_busy=is_busy), tflops)
    return Load(spec[0].alone_s, spec[0].busy_s) if spec and spec[0].alone_s else None
