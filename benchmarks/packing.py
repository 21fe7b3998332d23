"""Simulate `per_gpu: auto` beside a pool, the best fixed `per_gpu` and the lower bound.

python -m benchmarks.packing [--seed N] [--variants] [--large] [--random N]

tests/schedule/simulator.py drives the real scheduler, and lists its assumptions. docs/benchmarks.md has the results.

The pool sends run i to GPU i mod G in the grid's order, and a setting that loses a run to memory does not count. The
fixed `per_gpu` is sweeper's, so it too starts the longest first and recovers from running out of memory. Both get the
best of 1 to 8, 10, 12 and 16 runs to a GPU, in hindsight. The lower bound is the longest run, or an even spread of
the GPUs' time, their memory or the cores, whichever is most. It cannot always be reached.

- The study is conf/ddd.yaml: 21 runs of 1 to 2.6 GiB that keep a GPU 98% busy. `--large` adds conf/ddd-paper.yaml.
- memory-bound is 48 runs of 2.5 to 16.5 GiB that keep a GPU 14% to 38% busy, and declare nothing.
- launch-bound is 96 runs of 5 to 10 minutes that keep a GPU 12% busy, and declare nothing.
- one giant is 60 runs of 10 minutes at 20%, then one of 2.5 hours at 98%. They declare `tflop`.

`--variants` changes one assumption at a time, or tells the scheduler less.
"""

import argparse
import math
import random
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from sweeper.model import GIB, Gpu, Machine, Measurement, Reason, Run, Usage
from sweeper.schedule.policy import Decision, RunStart, Scheduler
from tests.schedule.simulator import Physics, Policy, RunProfile, Simulation, lower_bound
from tests.schedule.workloads import STUDY_FLOOR_S, STUDY_S, study_run

PEAK_TFLOPS = 165.0  # an RTX 4090 in bf16
COMPILE_S = 27.0  # the least that the trainer takes
FIXED = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 16)


@dataclass(frozen=True)
class Mix:
    name: str
    profiles: list[RunProfile]
    gpus: int
    fixed: tuple[int, ...] = FIXED  # the numbers of runs to a GPU that are tried
    physics: Physics = Physics()  # noqa: RUF009

    @property
    def machines(self) -> list[Machine]:
        gpus = tuple(Gpu(str(index), "RTX 4090", 24 * GIB) for index in range(self.gpus))
        return [Machine("m", 8 * self.gpus, 48 * GIB * self.gpus, 44 * GIB * self.gpus, gpus)]


def run(params: dict[str, Any], tflop: float | None = None) -> Run:
    return Run("-".join(map(str, params.values())), params, {}, tflop=tflop)


def study(widths: Sequence[int]) -> list[RunProfile]:
    """Return the study's runs. They replay CUDA graphs, so even the narrowest keeps its GPU busy."""
    per_square = (STUDY_S[64] - STUDY_FLOOR_S) / 64**2  # for the widths that the table lacks
    return [
        RunProfile(
            study_run(width, noise),
            STUDY_S.get(width) or STUDY_FLOOR_S + per_square * width**2,
            0.98,
            round((1 + width / 40) * GIB),
            steps=4000,
            compile_s=COMPILE_S,
        )
        for width in widths
        for noise in (0, 0.1, 0.2)
    ]


def memory_bound() -> list[RunProfile]:
    """Return runs that fill a GPU's memory long before they keep it busy."""
    return [
        RunProfile(
            run({"context": context, "seed": seed}), 600 + context / 8, 0.1 + gib / 60, round(gib * GIB)
        )
        for context, gib in ((512, 2.5), (1024, 4.5), (2048, 8.5), (4096, 16.5))
        for seed in range(12)
    ]


def launch_bound() -> list[RunProfile]:
    return [
        RunProfile(run({"depth": depth, "seed": seed}), 200 + 50 * depth, 0.12, GIB)
        for depth in (2, 4, 6, 8)
        for seed in range(24)
    ]


def one_giant() -> list[RunProfile]:
    def profile(params: dict[str, Any], alone: float, load: float, gib: int) -> RunProfile:
        return RunProfile(run(params, alone * load * PEAK_TFLOPS / 2), alone, load, gib * GIB)

    small = [profile({"width": 8, "seed": seed}, 600, 0.2, 1) for seed in range(60)]
    return [*small, profile({"width": 256, "seed": 0}, 9000, 0.98, 6)]


def mixes(large: bool = False) -> list[Mix]:
    return [
        *(Mix("21-run study", study([1, 2, 4, 8, 16, 32, 64]), gpus, (1, 2)) for gpus in (2, 8)),
        *([Mix("192-run study", study(range(1, 65)), 8, (1, 2))] if large else []),
        Mix("memory-bound", memory_bound(), 2),
        Mix("launch-bound", launch_bound(), 2),
        Mix("one giant", one_giant(), 2),
    ]


def drawn(seed: int) -> Mix:
    """Return a random mix: runs of a few sizes, which grow in time, load and memory, and compile in some way."""
    draw = random.Random(seed)
    gpus, sizes, repeats = draw.choice([1, 2, 4, 8]), draw.randint(2, 6), draw.randint(2, 6)
    shortest, spread = draw.uniform(600, 3000), draw.choice([1.2, 3, 8])
    lightest = draw.choice([0.1, 0.2, 0.4, 0.98])
    heaviest, most_gib = draw.uniform(lightest, 1), draw.choice([2, 5, 10])
    compile_s, declares = draw.choice([0, 27, 60, 120]), draw.random() < 0.7
    habits: dict[str, Any] = {
        "steps": draw.choice([100, 1000, 10_000]),
        "bursts": draw.choice([1, 3]),
        "compiles_in_step": draw.random() < 0.3,
    }
    profiles = []
    for size in range(sizes):
        share = size / (sizes - 1)
        alone, load = shortest * spread**share, lightest * (heaviest / lightest) ** share
        tflop = alone * load * PEAK_TFLOPS / 2 if declares else None
        memory, compiles = round(most_gib**share * GIB), compile_s * (1 + share / 2)
        for repeat in range(repeats):
            named = run({"width": 8 << size, "seed": repeat}, tflop)
            profiles.append(RunProfile(named, alone, load, memory, compile_s=compiles, **habits))
    name = (
        f"{seed}: {len(profiles)} runs, {lightest:.0%} to {heaviest:.0%} busy, compile {compile_s} s"
        f"{'' if declares else ', no `tflop`'}"
    )
    most = min(
        math.ceil(len(profiles) / gpus), 2 / lightest + 1
    )  # more would change nothing, or only slow them
    return Mix(name, profiles, gpus, tuple(count for count in FIXED if count <= most))


def with_truths(change: Callable[[RunProfile], RunProfile]) -> Callable[[Mix], Mix]:
    return lambda mix: replace(mix, profiles=[change(profile) for profile in mix.profiles])


VARIANTS: dict[str, Callable[[Mix], Mix]] = {
    "switching is free": lambda mix: replace(mix, physics=Physics(slicing=0)),
    "switching costs 15%": lambda mix: replace(mix, physics=Physics(slicing=0.15)),
    "all slowed alike": lambda mix: replace(mix, physics=Physics(fair=False)),
    "10% noise": lambda mix: replace(mix, physics=Physics(noise=0.1)),
    "no reading of use": lambda mix: replace(mix, physics=Physics(reports_use=False)),
    "no `tflop`": with_truths(lambda t: replace(t, run=replace(t.run, tflop=None, min_seconds=None))),
    "20 long steps": with_truths(lambda t: replace(t, steps=20)),
    "no steps": with_truths(lambda t: replace(t, reports_steps=False)),
}


class Pool:
    """Does what the usual script does: run i goes to GPU i mod G, in the grid's order, `per_gpu` at a time."""

    def __init__(self, gpus: int, per_gpu: int) -> None:
        self._queues: list[deque[str]] = [deque() for _ in range(gpus)]
        self._free = [per_gpu] * gpus
        self._gpu: dict[str, int] = {}

    def add(self, run: Run, progress: float = 0.0) -> None:
        self._gpu[run.id] = len(self._gpu) % len(self._queues)
        self._queues[self._gpu[run.id]].append(run.id)

    def decide(self, now: float, machines: Sequence[Machine], deadline: float | None = None) -> Decision:
        starts = []
        for gpu, queue in enumerate(self._queues):
            while queue and self._free[gpu]:
                self._free[gpu] -= 1
                starts.append(RunStart(queue.popleft(), machines[0].id, (str(gpu),)))
        return Decision(starts, [])

    def observe(self, now: float, run_id: str, usage: Usage) -> None:
        pass

    def crowded(self, run_id: str, host: bool) -> bool:
        return False

    def ended(self, now: float, run_id: str, reason: Reason, usage: Usage) -> Measurement | None:
        self._free[self._gpu[run_id]] += 1
        return None


def varied(mix: Mix, seed: int) -> Mix:
    """Vary the runs' lengths a little, as no two real runs take quite the same time."""
    draw = random.Random(seed)
    return with_truths(
        lambda t: replace(
            t, alone_s=t.alone_s * draw.gauss(1, 0.02), compile_s=t.compile_s * draw.uniform(1, 1.5)
        )
    )(mix)


def hours(mix: Mix, policy: Policy, seed: int) -> float:
    """Return the hours that a policy takes, or infinity if it loses a run."""
    outcome = Simulation(policy, mix.profiles, mix.machines, mix.physics, seed).run()
    return outcome.seconds / 3600 if len(outcome.done) == len(mix.profiles) else math.inf


def best(mix: Mix, policy: Callable[[int], Policy], seed: int) -> tuple[float, int]:
    """Return the hours at the best number of runs to a GPU, and that number."""
    found = math.inf, 0
    for count in sorted(mix.fixed, key=lambda count: abs(count - 8)):
        # So few at a time may be sure to lose, even if every run went at full speed.
        if sum(profile.alone_s for profile in mix.profiles) / (count * mix.gpus) / 3600 < found[0]:
            found = min(found, (hours(mix, policy(count), seed), count))
    return found


def compare(chosen: Sequence[Mix], seed: int) -> None:
    print("| Mix | GPUs | Best pool | Best fixed | `auto` | Lower bound | `auto` against best fixed |")
    print("|---" * 7 + "|")
    for mix in (varied(mix, seed) for mix in chosen):
        pool, pool_count = best(mix, partial(Pool, mix.gpus), seed)
        fixed, fixed_count = best(mix, Scheduler, seed)
        auto = hours(mix, Scheduler("auto"), seed)
        print(
            f"| {mix.name} | {mix.gpus} | {pool:.2f} ({pool_count}) | {fixed:.2f} ({fixed_count}) "
            f"| {auto:.2f} | {lower_bound(mix.profiles, mix.machines) / 3600:.2f} | {auto / fixed - 1:+.1%} |",
            flush=True,
        )


def compare_variants(seed: int) -> None:
    small = [varied(mix, seed) for mix in mixes()]
    print("| Change |", " | ".join(f"{mix.name} ({mix.gpus})" for mix in small), "|")
    print("|---" * (len(small) + 1) + "|")
    for name, change in VARIANTS.items():
        ratios = [
            hours(mix, Scheduler("auto"), seed) / best(mix, Scheduler, seed)[0] for mix in map(change, small)
        ]
        print(f"| {name} |", " | ".join(f"{ratio - 1:+.1%}" for ratio in ratios), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--variants", action="store_true", help="change the assumptions, one at a time")
    parser.add_argument(
        "--large", action="store_true", help="add the 192-run study, which is slow to simulate"
    )
    parser.add_argument("--random", type=int, default=0, help="use this many random mixes, from the seed on")
    arguments = parser.parse_args()
    if arguments.variants:
        compare_variants(arguments.seed)
    else:
        random_mixes = [drawn(arguments.seed + number) for number in range(arguments.random)]
        compare(random_mixes or mixes(arguments.large), arguments.seed)


if __name__ == "__main__":
    main()
