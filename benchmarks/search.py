"""Compare searches by how close they come to the winner of a full grid × 5 seeds, for a share of its FLOPs.

    python benchmarks/search.py [--first-seed 1000] [--tasks 2] [--searches 15] [--cache FILE]

A task is the digits grid, really trained with five seeds. A seed sets the split of the data, the label noise and
the initial weights. Each search is replayed on a task's curves, one run at a time, through sweeper's own `Proposer`
and `Asha`, and is charged for the epochs that it reads. Tune on seeds below 1000: the rest are kept for measuring.
"""

import argparse
import itertools
import json
import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from sweeper.search.asha import Asha
from sweeper.search.proposer import Proposer
from sweeper.settings.search import Distribution, EarlyStop, Search
from train import data
from train.feed import Feed
from train.learner import Learner, score
from train.recipe import Recipe

WIDTHS = (2, 4, 8, 16, 32, 64, 128, 256)
RATES = (1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 0.1, 0.3, 1.0)
EPOCHS, EVERY, NOISE, SEEDS = 243, 9, 0.2, 5
GRID_FLOPS = sum(WIDTHS) * len(RATES) * EPOCHS * SEEDS  # an epoch's FLOPs are in proportion to the width
SHARES = (32, 16, 8, 4)
METHODS: dict[str, tuple[dict[str, Any], EarlyStop | None]] = {
    "random": ({"method": "random"}, None),
    "random, ASHA": ({"method": "random"}, EarlyStop()),
    "TPE": ({}, None),
    "TPE, ASHA": ({}, EarlyStop()),
    "TPE, ASHA from epoch 9": ({}, EarlyStop(min_steps=9)),
    "TPE, `repeats`": ({"repeats": SEEDS}, None),
    "TPE, `repeats`, `cost`": ({"repeats": SEEDS, "cost": "tflop"}, None),
    "TPE, `repeats`, `cost`, ASHA": ({"repeats": SEEDS, "cost": "tflop"}, EarlyStop()),
}

Config = tuple[int, float]  # a width and a learning rate
Task = dict[Config, list[list[float]]]  # for each seed, the test error after every ninth epoch


class Spent(NamedTuple):
    config: Config
    flops: int
    error: float | None  # None if it was pruned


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
    learner = Learner(recipe, feed)
    shuffle, errors = torch.Generator().manual_seed(seed), []
    for epoch in range(1, EPOCHS + 1):
        for picks in feed.epoch(shuffle):
            learner.step(picks)
        if epoch % EVERY == 0:
            errors += score(learner.logits("test")[None], feed.test[1][None])[0]
    return errors


def trained(seeds: range, cache: Path | None) -> Task:
    curves = json.loads(cache.read_text()) if cache and cache.exists() else {}
    task: Task = defaultdict(list)
    for seed, width, rate in itertools.product(seeds, WIDTHS, RATES):
        if (key := f"{seed} {width} {rate}") not in curves:
            curves[key] = train(seed, width, rate)
        task[width, rate].append(curves[key])
    if cache:
        cache.write_text(json.dumps(curves))
    return task


def search(task: Task, settings: Search, rule: EarlyStop | None) -> Iterator[Spent]:
    laws = {"width": Distribution("ordered", b=len(WIDTHS)), "rate": Distribution("ordered", b=len(RATES))}
    proposer: Proposer[Config] = Proposer(
        laws, settings, "minimize", lambda at, _: (WIDTHS[at["width"]], RATES[at["rate"]]), lambda one: one[0]
    )
    asha = rule and Asha(rule, "minimize", EPOCHS)
    while found := proposer.next():
        config, pick = found
        curve = [(EVERY * (row + 1) - 1, error) for row, error in enumerate(task[config][pick.repeat])]
        for rows in range(1, len(curve) + 1):
            name = f"{config} {pick.repeat}"
            loses = asha and asha.enter(name, curve[:rows], pick.config) and asha.is_beaten(name)
            if loses and not proposer.leads(pick):
                break
        step, error = curve[rows - 1]
        is_done = rows == len(curve)
        proposer.tell(pick, error, None if is_done else step)
        yield Spent(config, (step + 1) * config[0], error if is_done else None)


def leaders(runs: Iterable[Spent]) -> dict[int, Config | None]:
    """Return the config that the ranking has first when each share of the grid's FLOPs is spent."""
    errors: dict[Config, list[float]] = defaultdict(list)
    found: dict[int, Config | None] = dict.fromkeys(SHARES)
    total = 0
    for run in runs:
        if (total := total + run.flops) > GRID_FLOPS / min(SHARES):
            break
        if run.error is not None:
            errors[run.config].append(run.error)
        best = min(errors, key=lambda config: statistics.fmean(errors[config]), default=None)
        found |= {share: best for share in SHARES if total <= GRID_FLOPS / share}
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-seed", type=int, default=1000)
    parser.add_argument("--tasks", type=int, default=2)
    parser.add_argument("--searches", type=int, default=15, help="of each method, on each task")
    parser.add_argument("--cache", type=Path, help="keep the curves here, and train only those that it lacks")
    options = parser.parse_args()
    torch.set_num_threads(1)
    gaps: dict[str, dict[int, list[tuple[float, bool]]]] = defaultdict(lambda: defaultdict(list))
    for first in range(options.first_seed, options.first_seed + SEEDS * options.tasks, SEEDS):
        task = trained(range(first, first + SEEDS), options.cache)
        finals = {config: [100 * curve[-1] for curve in curves] for config, curves in task.items()}
        means = {config: statistics.fmean(errors) for config, errors in finals.items()}
        winner = min(means, key=means.__getitem__)
        error = statistics.stdev(finals[winner]) / math.sqrt(SEEDS)
        near = sum(mean <= means[winner] + error for mean in means.values())
        print(
            f"Seeds from {first}: {winner} wins with {means[winner]:.2f}% ± {error:.2f}; {near} are within that."
        )
        for number in range(options.searches):
            turn = number % SEEDS  # each seed has its turn at being the first
            turned = {config: curves[turn:] + curves[:turn] for config, curves in task.items()}
            grid = (Spent(one, EPOCHS * one[0], curves[0][-1]) for one, curves in turned.items())
            methods: dict[str, Iterable[Spent]] = {"grid, one seed, narrowest first": grid}
            for name, (settings, rule) in METHODS.items():
                methods[name] = search(turned, Search(seed=first * 100 + number, **settings), rule)
            for name, runs in methods.items():
                for share, config in leaders(runs).items():
                    gap = (means[config] if config else max(means.values())) - means[winner]
                    gaps[name][share].append((gap, gap <= error))

    print("\nPoints of error above the winner, and in brackets the searches that are within its error.\n")
    print(
        "| Method | "
        + " | ".join(f"1/{share}" for share in SHARES)
        + " |\n"
        + "|---" * (1 + len(SHARES))
        + "|"
    )
    for name, shares in gaps.items():
        cells = []
        for found in shares.values():
            points = [gap for gap, _ in found]
            spread = statistics.stdev(points) / math.sqrt(len(points))
            cells.append(f"{statistics.fmean(points):.2f} ± {spread:.2f} ({sum(hit for _, hit in found)})")
        print(f"| {name} | " + " | ".join(cells) + " |")
    for name, share in itertools.product(("random, ASHA", "TPE, ASHA"), SHARES):
        pairs = list(zip(gaps[name][share], gaps["random"][share], strict=True))
        better, worse = sum(one < other for one, other in pairs), sum(one > other for one, other in pairs)
        print(
            f"{name} at 1/{share}: better than the random search of its seed in {better}, and worse in {worse}."
        )


if __name__ == "__main__":
    main()
