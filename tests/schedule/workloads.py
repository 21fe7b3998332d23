"""Made-up sweeps whose true times are known on two GPUs, to judge estimates by. None of it was measured on a GPU."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from sweeper.bench.sample import representatives
from sweeper.model import GIB, Gpu, Machine, Measurement, Run, Sweep
from sweeper.offers.gpu_specs import GPU_SPECS
from sweeper.schedule.estimate import Estimate, Estimator, Shape
from sweeper.schedule.policy import Scheduler
from sweeper.settings import Settings
from tests.schedule.simulator import RunProfile, Simulation

SLOW, FAST = "RTX4090", "H100"
TFLOPS = {name: GPU_SPECS[name].training_tflops(bf16=True) for name in (SLOW, FAST)}
NOISE = 0.03  # of each time that a bench measures

# The study's seconds by width on an RTX 4090, from a model of the trainer's kernels.
STUDY_S = {1: 1925, 2: 1869, 4: 1846, 8: 1894, 16: 2334, 32: 3909, 64: 9762}
STUDY_FLOOR_S = 1840


@dataclass(frozen=True)
class Workload:
    name: str
    runs: list[Run]
    # A run's seconds alone and the GPU's part of them, on a GPU that works this many times faster than SLOW.
    truth: Callable[[Run, float], tuple[float, float]]
    speed_up: float  # of FAST. Its peak is 6 times SLOW's

    def profiles(self, card: str) -> list[RunProfile]:
        times = [self.truth(run, self.speed_up if card == FAST else 1.0) for run in self.runs]
        return [
            RunProfile(run, alone, busy / alone, GIB)
            for run, (alone, busy) in zip(self.runs, times, strict=True)
        ]

    def true_hours(self, card: str) -> float:
        """Return what the real scheduler takes on one simulated GPU."""
        machine = Machine("m", 8, 64 * GIB, 64 * GIB, (Gpu("0", card, 24 * GIB),))
        return Simulation(Scheduler("auto"), self.profiles(card), [machine]).run().seconds / 3600

    def benched(self) -> list[Run]:
        return representatives(Sweep("s", "s.yaml", Path(), Settings(), (), tuple(self.runs)))

    def estimate(self, timed: Sequence[Run], source: str, target: str, seed: int) -> Estimate:
        """Estimate the sweep on one `target` GPU from these runs' times on `source`, with noise."""
        draw, seen = random.Random(seed), []
        for profile in self.profiles(source):
            if profile.run in timed:
                alone = profile.alone_s * draw.gauss(1, NOISE)
                busy = alone * min(profile.load * draw.gauss(1, NOISE), 1.0)
                seen.append(Measurement(profile.run.id, source, GIB, 2 * GIB, 1, alone, 1, alone, busy))
        shape = Shape(target, TFLOPS[target], 24 * GIB, 1, 1, 8, 64 * GIB)
        return Estimator(self.runs, seen, TFLOPS).estimate(shape)

    def without(self, *keys: str) -> "Workload":
        """Return the same sweep with a config that leaves these keys out."""
        whole = {run.id: run for run in self.runs}
        runs = [replace(run, **dict.fromkeys(keys)) for run in self.runs]
        return replace(self, runs=runs, truth=lambda run, faster: self.truth(whole[run.id], faster))


def _run(params: dict[str, float], **declared) -> Run:
    return Run("-".join(map(str, params.values())), params, {}, **declared)


def study_run(width: int, noise: float) -> Run:
    declared = {"tflop": 0.0435 * width**2 * 4000, "min_seconds": STUDY_FLOOR_S, "min_seconds_busy": True}
    return _run({"width": width, "label_noise": noise}, **declared)


def _study(run: Run, faster: float) -> tuple[float, float]:
    """Replay graphs, so that the GPU is busy throughout. Small kernels take a tenth longer on the large GPU."""
    seconds = STUDY_S[run.params["width"]]
    floor = min(seconds, STUDY_FLOOR_S)
    seconds = floor * (1.1 if faster > 1 else 1.0) + (seconds - floor) / faster
    return seconds, seconds


def _eager(run: Run, faster: float) -> tuple[float, float]:
    """Launch kernels from Python while the GPU works: a step takes the longer of the two, not their sum."""
    busy = 40 + run.tflop / (60 * faster)
    return max(900, busy), busy


def _filling(run: Run, faster: float) -> tuple[float, float]:
    """Fill the GPU better as the model grows, so that there is no one rate. The number of epochs varies too."""
    epochs = run.params["epochs"]
    seconds = epochs * (1.5 + 0.08 * (run.tflop / epochs) ** 0.8 / faster)
    return seconds, 0.97 * seconds


STUDY = Workload(
    "study", [study_run(width, noise) for width in STUDY_S for noise in (0, 0.1, 0.2)], _study, 4.0
)
EAGER = Workload(
    "eager",
    [
        _run({"dim": dim, "seed": seed}, tflop=0.3 * dim**2)
        for dim in (64, 128, 192, 256, 384, 512, 768, 1024)
        for seed in range(3)
    ],
    _eager,
    3.5,
)
FILLING = Workload(
    "filling",
    [
        _run({"width": width, "epochs": epochs}, tflop=0.05 * width**2 * epochs)
        for width in (16, 32, 64, 128, 256, 512)
        for epochs in (20, 40, 80)
    ],
    _filling,
    5.0,
)
WORKLOADS = [STUDY, EAGER, FILLING]
