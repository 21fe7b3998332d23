"""Compare `plan`'s estimates with the truth, on simulated sweeps and GPUs.

python -m benchmarks.estimates [--seeds N] [--speed-up X]

docs/benchmarks.md has the results.

The truth is what the real scheduler takes on one simulated GPU. The estimate gets the three runs that `bench` picks,
each with 3% of noise. A cell has the worst error of the seeds, and the mean range as multiples of the truth. The
scaled figures depend on how much faster the H100 works, which is an assumption:

- study: the model of the trainer's kernels. The H100 works 4 times as fast, and its floor is a tenth longer.
- eager: 24 runs that take the longer of 900 s of Python and their GPU's time, not the sum. 3.5 times as fast.
- filling: 18 runs of 20 to 80 epochs, whose time grows as `tflop` to the power 0.8, so that there is no one rate. 5
  times as fast.
"""

import argparse
from dataclasses import replace
from statistics import fmean

from sweeper.model import Run
from tests.schedule.workloads import FAST, SLOW, STUDY, WORKLOADS, Workload


def cell(workload: Workload, timed: list[Run], source: str, target: str, truth: float, seeds: int) -> str:
    """Return the worst error, the mean range as shares of the truth, and how often the range missed it."""
    found = [workload.estimate(timed, source, target, seed) for seed in range(seeds)]
    worst = max(((one.hours or 0.0) / truth - 1 for one in found), key=abs)
    lows, highs = [one.low_hours or 0.0 for one in found], [one.high_hours or 0.0 for one in found]
    misses = sum(not low <= truth <= high for low, high in zip(lows, highs, strict=True))
    missed = f", missed {misses} times" * bool(misses)
    return f"{worst:+.0%} ({fmean(lows) / truth:.2f} to {fmean(highs) / truth:.2f}{missed})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=50)
    parser.add_argument("--speed-up", type=float, help="how many times faster the H100 truly does the work")
    arguments = parser.parse_args()
    bare = STUDY.without("min_seconds", "min_seconds_busy")
    variants = [
        replace(bare, name="study, no `min_seconds`"),
        replace(bare.without("tflop"), name="study, nothing declared"),
    ]
    print(
        "| Sweep | Hours on 4090, H100 | Bench on a 4090 | 4090 to H100 | H100 to 4090 | Smallest run alone |"
    )
    print("|---" * 6 + "|")
    for workload in (*WORKLOADS, *variants):
        workload = replace(workload, speed_up=arguments.speed_up or workload.speed_up)
        truth, three = {card: workload.true_hours(card) for card in (SLOW, FAST)}, workload.benched()
        cases = (three, SLOW, SLOW), (three, SLOW, FAST), (three, FAST, SLOW), (three[1:2], SLOW, SLOW)
        cells = [cell(workload, *case, truth[case[2]], arguments.seeds) for case in cases]
        print(
            f"| {workload.name} | {truth[SLOW]:.1f}, {truth[FAST]:.1f} |", " | ".join(cells), "|", flush=True
        )


if __name__ == "__main__":
    main()
