"""Compare the best test error against compute on the digits task: grid, random, TPE, and TPE with ASHA.

    python benchmarks/search.py [--seeds 5] [--cache FILE]

Every point of the grid is really trained once per seed, and its curve kept. The searches then draw from that
same grid, one run at a time, through sweeper's own `Study` and `Asha`, and are charged for the epochs that
they read. A seed sets the split of the data, the label noise, the initial weights and the search's draws.
"""

import argparse
import itertools
import json
import math
import statistics
from collections import defaultdict
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path

import torch

from sweeper.search.asha import Asha
from sweeper.search.study import Study
from sweeper.settings.search import EarlyStop, Law, Search
from train import data, fast
from train.feed import Feed
from train.recipe import Recipe

WIDTHS = (2, 4, 8, 16, 32, 64, 128, 256)
RATES = (1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 0.1, 0.3, 1.0)
EPOCHS, EVERY, NOISE = 243, 9, 0.2
GRID_EPOCHS = len(WIDTHS) * len(RATES) * EPOCHS
SHARES, FIRST_RUNGS = (12, 6, 3), (9, 27, 81)

Curves = dict[str, list[float]]  # by "seed width rate": the test error after every ninth epoch
Spent = tuple[int, int, float]  # one run's epochs, its width, and its final error (inf if it was pruned)


def train(seed: int, width: int, rate: float) -> list[float]:
    recipe = Recipe(
        model="mlp",
        width=width,
        optimizer="adam",
        lr=rate,
        data="digits",
        augment=False,
        data_root=None,
        epochs=EPOCHS,
        label_noise=NOISE,
        seed=seed,
        batch_size=1000,
        accumulate=1,
        precision="fp32",
        eval_every=EVERY,
        fast_path="plain",
    )
    feed = Feed(data.load(recipe), recipe.batch_size, recipe.augment, torch.device("cpu"))
    with redirect_stdout(None):
        _, learner, step = fast.start(recipe, feed)
    shuffle, errors = torch.Generator().manual_seed(seed), []
    for epoch in range(1, EPOCHS + 1):
        for picks in feed.epoch(shuffle):
            step(picks)
        if epoch % EVERY == 0:
            errors.append(learner.evaluate(*feed.test)[0])
    return errors


def search(curves: Curves, seed: int, settings: Search, first_rung: int | None = None) -> Iterator[Spent]:
    study = Study({"width": Law("ordered", b=len(WIDTHS)), "rate": Law("ordered", b=len(RATES))}, settings)
    asha = Asha(EarlyStop(min_steps=first_rung or EPOCHS), "minimize")
    while found := study.ask(lambda values: values):
        width = WIDTHS[found[0]["width"]]
        key = f"{seed} {width} {RATES[found[0]['rate']]}"
        study.started(key, found[1])
        curve = [(EVERY * (index + 1) - 1, error) for index, error in enumerate(curves[key])]
        stops = (row for row in range(len(curve) - 1) if not asha.keep(key, curve[: row + 1]))
        step, error = curve[next(stops, -1)]
        study.tell(key, error, step if step + 1 < EPOCHS else None)
        yield step + 1, width, error if step + 1 == EPOCHS else math.inf


def best(runs: list[Spent], share: int, flops: bool = False) -> float:
    """Return the best error of the runs that end within 1/share of the grid's epochs, or of its FLOPs."""
    budget = GRID_EPOCHS * (statistics.fmean(WIDTHS) if flops else 1) / share
    totals = itertools.accumulate(epochs * (width if flops else 1) for epochs, width, _ in runs)
    return 100 * min(error for (_, _, error), total in zip(runs, totals, strict=True) if total <= budget)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--cache", type=Path, help="keep the curves here, and train only those that it lacks")
    options = parser.parse_args()
    torch.set_num_threads(1)
    curves: Curves = json.loads(options.cache.read_text()) if options.cache and options.cache.exists() else {}
    methods: dict[str, list[list[Spent]]] = defaultdict(list)
    for seed in range(options.seeds):
        grid = []
        for width, rate in itertools.product(WIDTHS, RATES):
            if (key := f"{seed} {width} {rate}") not in curves:
                curves[key] = train(seed, width, rate)
            grid.append((EPOCHS, width, curves[key][-1]))
        if options.cache:
            options.cache.write_text(json.dumps(curves))
        methods["grid"].append(grid)
        methods["random"].append(list(search(curves, seed, Search(method="random", seed=seed))))
        methods["TPE"].append(list(search(curves, seed, Search(seed=seed))))
        for rung in FIRST_RUNGS:
            methods[f"TPE with ASHA from epoch {rung}"].append(
                list(search(curves, seed, Search(seed=seed), rung))
            )

    goals = [best(grid, 1) for grid in methods["grid"]]
    print(f"The whole grid's best: {statistics.fmean(goals):.1f}%, for {GRID_EPOCHS:,} epochs a seed.")
    print("A cell is the mean, the deviation, and the seeds that are within a point of their grid's best.\n")
    budgets = {f"1/{share} of the epochs": (share, False) for share in SHARES} | {
        "1/3 of the FLOPs": (3, True)
    }
    print("| Method | " + " | ".join(budgets) + " |\n" + "|---" * (1 + len(budgets)) + "|")
    for name, seeds in methods.items():
        cells = []
        for budget in budgets.values():
            errors = [best(runs, *budget) for runs in seeds]
            near = sum(error <= goal + 1 for error, goal in zip(errors, goals, strict=True))
            cells.append(f"{statistics.fmean(errors):.1f}% ± {statistics.pstdev(errors):.1f} ({near})")
        print(f"| {name} | " + " | ".join(cells) + " |")


if __name__ == "__main__":
    main()
