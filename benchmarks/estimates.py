"""Compare `plan`'s estimates with the truth, on simulated sweeps and GPUs.

python -m benchmarks.estimates [--seeds N] [--speed-up X]

docs/estimates.md describes the sweeps and has the results.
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
