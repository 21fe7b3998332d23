"""Compares fleets with single leases on a simulated market, and plays seeded schedules of faults.

    python -m benchmarks.fleet [market|faults]

docs/fleet.md gives the market's assumptions and their sources. The planner and the fleet's choices are the product's.
"""

import math
import random
import sys
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from scipy.optimize import linprog
from scipy.sparse import eye, kron

from sweeper.model import Run, Sweep
from sweeper.offer import Host, Offer
from sweeper.offers import ranking
from sweeper.offers.fleets import Planner, beside_fleets
from sweeper.offers.needs import Needs
from sweeper.offers.torch_builds import node_build
from sweeper.offers.work import work_left
from sweeper.settings import Settings
from sweeper.store.folder import Folder
from tests.fleet import simulator
from tests.fleet.simulator import World

MARKETS, SCHEDULES = {21: 12, 192: 4}, 1000
MEDIAN_USD = {"A5000": 0.20, "RTX4090": 0.37, "RTX5090": 0.57}  # for a GPU and an hour
OFFERS = {1: 60, 2: 30, 4: 16, 8: 8}  # of each GPU, by the GPUs in a machine
SPREAD = 0.19  # of log prices, which puts the five cheapest of 60 about 30% below the median
BID = 0.6 * 1.2  # the least bid, and sweeper's margin on it
SLOW_SHARE, SLOWNESS = 0.05, 2.0
STUDIES = {21: ([1, 2, 4, 8, 16, 32, 64], 3.0, 24), 192: (range(1, 65), 36.0, 24)}  # widths, hours, leases


def market(seed: int) -> tuple[list[Offer], set[str]]:
    """Return the offers, on demand and spot, and the names of those whose hosts are slower than they claim."""
    chance, offers, slow = random.Random(seed), list[Offer](), set()
    for card, median_usd in MEDIAN_USD.items():
        for gpus in (gpus for gpus, count in OFFERS.items() for _ in range(count)):
            usd, name = gpus * median_usd * chance.lognormvariate(0, SPREAD), str(len(offers))
            host = Host(len(offers), 0.99, 1000, 100, 13.0, False, 500, 720, 0.0, chance.uniform(0.9, 1.1))
            offer = Offer(
                "vast", "US", name, card, gpus, 1, 24, 8 * gpus, 32 * gpus, 64, False, usd, host=host
            )
            offers += [offer, replace(offer, spot=True, usd_per_hour=usd * BID)]
            slow |= {name} if chance.random() < SLOW_SHARE else set()
    return offers, slow


def study(size: int) -> list[Run]:
    sizes = [(width, noise) for width in STUDIES[size][0] for noise in range(3)]
    times: dict[str, Any] = {"min_seconds": 0.46 * 4000, "min_seconds_busy": True, "gpus": 1}
    return [
        Run(f"{w}-{n}", {"width": w, "noise": n}, {}, tflop=0.0435 * w * w * 4000, **times) for w, n in sizes
    ]


def rent(seed: int, size: int, spot: bool, as_fleet: bool, attached: bool) -> World:
    """Return the world of what `run` would rent, ready to be played."""
    (offers, slow), runs, (_, hours, most) = market(seed), study(size), STUDIES[size]
    cloud = {"finish_within": f"{hours}h", "spot": spot, "max_leases": most if as_fleet else 1}
    settings = Settings.model_validate(
        {"entry": "a:b", "resources": {"gpus": 1, "bf16": True}, "cloud": cloud}
    )
    sweep = Sweep("ddd", "ddd.yaml", Path("/nonexistent"), settings, ("width", "noise"), tuple(runs))
    work = work_left(sweep, Folder(sweep.root))
    needs, pricer = Needs.of(work, node_build(), 64), ranking.pricer(work, live=False)
    singles, _ = ranking.rank([one for one in offers if spot or not one.spot], needs, pricer)
    planner = Planner(singles, needs.limits, pricer)
    rivals = [*beside_fleets(singles, needs.limits), *planner.fleets()] if as_fleet else singles
    best = ranking.in_order(rivals, needs, work)[0]
    world = World(seed, runs, list(getattr(best, "leases", [best])), 1e4, needs.limits, planner.spares)
    world.slowness = lambda offer: SLOWNESS if offer.instance in slow else 1.0
    world.losses, world.laptop_until = ranking.INTERRUPTIONS_PER_HOUR, math.inf if attached else 60.0
    world.round_s, world.look_s = 60.0, hours * 3600 / 60
    return world


def one_for_each_run(seed: int, size: int) -> tuple[float, float]:
    """Give the runs, longest first, each the cheapest one-GPU machine that is left and claims to be fast enough."""
    world = rent(seed, size, spot=False, as_fleet=False, attached=False)
    left = [one for one in market(seed)[0] if not one.spot and one.gpus == 1] * 2  # the market refills
    usd, hours = 0.0, 0.0
    for run in sorted(world.runs, key=lambda run: -(run.tflop or 0)):

        def billed_h(offer: Offer, slowness: float = 1.0, run: Run = run) -> float:
            return float(ranking.SETUP_S + world.seconds(run, offer) * slowness + ranking.ENDING_S) / 3600

        offer = min(
            left, key=lambda one: (max(billed_h(one), STUDIES[size][1]), billed_h(one) * one.usd_per_hour)
        )
        left.remove(offer)
        usd += (taken_h := billed_h(offer, world.slowness(offer))) * offer.usd_per_hour
        hours = max(hours, taken_h)
    return usd, hours


def lower_bound(seed: int, size: int, spot: bool) -> float:
    """Solve for runs that can be split at will, with no set-up, idle time or losses, and every host's true speed."""
    world = rent(seed, size, spot, as_fleet=False, attached=False)
    offers, runs = [one for one in market(seed)[0] if one.spot == spot], world.runs[::3]
    hours = np.array(
        [[3 * world.seconds(run, one) * world.slowness(one) / 3600 for run in runs] for one in offers]
    )
    prices = np.array([[one.usd_per_hour / one.gpus] for one in offers])
    capacity = kron(eye(len(offers)), np.ones((1, len(runs)))).multiply(hours.ravel())
    whole = kron(np.ones((1, len(offers))), eye(len(runs)))
    limits = [one.gpus * STUDIES[size][1] for one in offers]
    return float(linprog((hours * prices).ravel(), capacity, limits, whole, np.ones(len(runs))).fun)


def compare(size: int) -> None:
    rows: dict[str, list[tuple[float, float, float]]] = defaultdict(list)
    for seed in range(MARKETS[size]):
        for name, terms in {
            "Best single lease": (False, False, False),
            "Fleet": (False, True, False),
            "Spot fleet": (True, True, False),
            "Spot fleet, laptop on": (True, True, True),
        }.items():
            world = rent(seed, size, *terms).play()
            assert world.is_finished, (name, seed)
            rows[name].append((world.usd, world.hours, world.idle_usd))
        [lone] = rent(seed, size, spot=True, as_fleet=False, attached=True).planned
        rows["Best single spot lease, as estimated"].append((lone.est_usd, lone.est_hours, math.nan))
        rows["One machine for each run"].append((*one_for_each_run(seed, size), math.nan))
        for name, spot in (("Lower bound", False), ("Lower bound, spot", True)):
            rows[name].append((lower_bound(seed, size, spot), STUDIES[size][1], math.nan))
    single = [usd for usd, _, _ in rows["Best single lease"]]
    print(
        f"\n{size} runs within {STUDIES[size][1]:g} h, on at most {STUDIES[size][2]} leases, in {MARKETS[size]} markets"
    )
    print("| | Dollars | Hours | In time | Against the single lease | Above the bound | Idle |")
    for name, figures in rows.items():
        usd, hours, idle_usd = zip(*figures, strict=True)
        ratios = [one / other - 1 for one, other in zip(usd, single, strict=True)]
        bound = fmean(
            one[0] for one in rows["Lower bound, spot" if "spot" in name.lower() else "Lower bound"]
        )
        against = f"{sum(usd) / sum(single) - 1:+.0%} ({min(ratios):+.0%} to {max(ratios):+.0%})"
        idle = "" if math.isnan(idle_usd[0]) else f"{sum(idle_usd) / sum(usd):.1%}"
        cells = f"{fmean(hours):.1f} | {sum(one <= STUDIES[size][1] for one in hours)} | {against}"
        print(f"| {name} | {fmean(usd):.2f} | {cells} | {fmean(usd) / bound - 1:.0%} | {idle} |", flush=True)


def faults() -> None:
    counts = sum((simulator.schedule(seed).counts for seed in range(SCHEDULES)), Counter[str]())
    print(f"In {SCHEDULES:,} schedules the cap was never passed, and nothing was left billing.")
    print(", ".join(f"{name}: {count:,}" for name, count in sorted(counts.items())))


if __name__ == "__main__":
    if "faults" not in sys.argv:
        for size in STUDIES:
            compare(size)
    if "market" not in sys.argv:
        faults()
