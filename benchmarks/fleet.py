"""Compares fleets with single leases on a simulated market, and plays seeded schedules of faults.

    python -m benchmarks.fleet [21] [192] [faults] [--first SEED] [--markets N]

docs/fleet.md gives the market's assumptions and their sources. The planner and the fleet's choices are the product's.
"""

import argparse
import math
import random
import time
from collections import Counter
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
from scipy.optimize import linprog
from scipy.sparse import eye, kron

from sweeper.model import Measurement, Run, Sweep
from sweeper.offer import Host, Offer
from sweeper.offers import ranking
from sweeper.offers.fleets import Planner, beside_fleets
from sweeper.offers.needs import Needs
from sweeper.offers.torch_builds import node_build
from sweeper.offers.work import estimator_for, peak_tflops, work_left
from sweeper.schedule import estimate
from sweeper.schedule.forecast import spec_time
from sweeper.settings import Settings
from sweeper.store.folder import Folder
from sweeper.worker import fleet_view
from tests.fleet import simulator
from tests.fleet.simulator import World

FIRST_SEED, MARKETS, SCHEDULES = 1000, 50, 1000  # tune on seeds below the first
MEDIAN_USD = {"A5000": 0.20, "RTX4090": 0.37, "RTX5090": 0.57}  # for a GPU and an hour
OFFERS = {1: 60, 2: 30, 4: 16, 8: 8}  # of each GPU, by the GPUs in a machine
SPREAD = 0.19  # of log prices, which puts the five cheapest of 60 about 30% below the median
BID = 0.6 * 1.2  # the least bid, and sweeper's margin on it
SLOW_SHARE, SLOWNESS, LOSSES_PER_HOUR = 0.05, 2.0, 0.05
ERROR = 0.07  # the standard deviation of log(true time / estimate), which all of a sweep's runs share
USD_PER_GB = 0.002, 0.02  # the range of the hosts' prices for traffic, in either direction
BUCKET_USD_PER_HOUR, BUCKET_USD_PER_GB = 0.006, 0.09  # for each machine's requests, and for downloads
STUDIES = {21: ([1, 2, 4, 8, 16, 32, 64], 3.0), 192: (range(1, 65), 36.0)}  # widths, hours
MAX_LEASES = 24


class Terms(NamedTuple):
    spot: bool = False
    as_fleet: bool = True
    has_deadline: bool = True
    is_exact: bool = False  # the estimate is right, and has no range


ROWS = {
    "The best single lease": Terms(as_fleet=False),
    "A fleet, on demand": Terms(),
    "A fleet, with spot allowed": Terms(spot=True),
    "On demand, with an exact estimate": Terms(is_exact=True),
    "Spot allowed, without finish_within": Terms(spot=True, has_deadline=False),
}


@cache
def study(size: int) -> tuple[Run, ...]:
    sizes = [(width, noise) for width in STUDIES[size][0] for noise in range(3)]
    times: dict[str, Any] = {"min_seconds": 0.46 * 4000, "min_seconds_busy": True, "gpus": 1}
    return tuple(
        Run(f"{w}-{n}", {"width": w, "noise": n}, {}, tflop=0.0435 * w * w * 4000, **times) for w, n in sizes
    )


def checkpoint_gb(run_id: str) -> float:
    return 0.13 * (int(run_id.partition("-")[0]) / 64) ** 2


@cache
def usual_s(size: int, card: str) -> list[float]:
    times = (spec_time(run, peak_tflops(card, True)) for run in study(size))
    return [one[0].alone_s for one in times if one]


@cache
def pricing(size: int, terms: Terms) -> tuple[Needs, ranking.Pricer]:
    """Return how the study is priced once it has been timed on each GPU."""
    runs = study(size)
    cloud: dict[str, Any] = {"spot": terms.spot, "max_leases": MAX_LEASES if terms.as_fleet else 1}
    cloud["finish_within"] = f"{STUDIES[size][1]}h" if terms.has_deadline else None
    resources = {"gpus": 1, "bf16": True, "per_gpu": 1}
    settings = Settings.model_validate({"entry": "a:b", "resources": resources, "cloud": cloud})
    sweep = Sweep("ddd", "ddd.yaml", Path("/nonexistent"), settings, ("width", "noise"), runs)
    timed = [
        Measurement(run.id, f"vast/{card}", seconds=seconds, busy_seconds=seconds)
        for card in MEDIAN_USD
        for run, seconds in zip(runs, usual_s(size, card), strict=True)
    ]
    work = replace(
        work_left(sweep, Folder(sweep.root)),
        estimator=estimator_for(sweep, runs, timed),
        checkpoint_bytes=1e9 * fmean(checkpoint_gb(run.id) for run in runs),
    )
    return Needs.of(work, node_build(), 64), ranking.pricer(work, live=False)


class Figures(NamedTuple):
    usd: float
    hours: float
    is_finished: bool
    told: Offer
    plan_s: float
    bound_usd: float


@dataclass
class Market:
    """Holds one seed's offers, on demand and spot, and what the product cannot know of them."""

    seed: int
    size: int

    def __post_init__(self) -> None:
        chance, self.offers, self.slow = random.Random(self.seed), list[Offer](), set[str]()
        for card, median_usd in MEDIAN_USD.items():
            for gpus in (gpus for gpus, count in OFFERS.items() for _ in range(count)):
                usd, number = gpus * median_usd * chance.lognormvariate(0, SPREAD), len(self.offers)
                per_gb = math.exp(chance.uniform(*map(math.log, USD_PER_GB)))
                host = Host(number, 0.99, 1000, 100, 13.0, False, 500, 720, per_gb, chance.uniform(0.9, 1.1))
                shape = card, gpus, 1, 24, 8 * gpus, 32 * gpus, 64
                offer = Offer("vast", "US", str(number), *shape, False, usd, per_gb, host=host)
                self.offers += [offer, replace(offer, spot=True, usd_per_hour=usd * BID)]
                self.slow |= {offer.instance} if chance.random() < SLOW_SHARE else set()
        self.error = chance.lognormvariate(0, ERROR)
        self._bounds: dict[bool, float] = {}

    def slowness(self, offer: Offer, terms: Terms) -> float:
        return (SLOWNESS if offer.instance in self.slow else 1.0) * (1.0 if terms.is_exact else self.error)

    def best(self, terms: Terms) -> Offer:
        """Return what `run` would rent."""
        needs, pricer = pricing(self.size, terms)
        with patch.object(estimate, "_MEASURED_DOUBT", 1.0 if terms.is_exact else estimate._MEASURED_DOUBT):
            offers, _ = ranking.rank([one for one in self.offers if terms.spot or not one.spot], needs, pricer)
        if terms.as_fleet:
            offers = [*beside_fleets(offers, needs.limits), *Planner(offers, needs.limits, pricer).fleets()]
        return ranking.in_order(offers, needs, pricer.work)[0]

    def play(self, terms: Terms) -> Figures:
        began, best = time.process_time(), self.best(terms)
        plan_s, limits = time.process_time() - began, pricing(self.size, terms)[0].limits
        world = World(self.seed, list(study(self.size)), list(getattr(best, "leases", [best])), 1e4, limits)
        world.slowness, world.losses = lambda offer: self.slowness(offer, terms), LOSSES_PER_HOUR
        # A long sweep is played in longer rounds, and with older news. Neither is to its advantage.
        world.round_s = world.review_s = 60.0 if self.size < 100 else 240.0
        world.timeout_s, world.shares_times = 2 * world.round_s, True
        with patch.object(fleet_view, "_RUNS_PER_NEWS", 24):
            world.play()
        usd = world.usd
        for machine in world.machines:
            offer = machine.lease.offer
            sent_gb, fetched_gb = (sum(map(checkpoint_gb, ids)) for ids in (machine.sent, machine.fetched))
            usd += (sent_gb + fetched_gb) * offer.usd_per_gb_out + fetched_gb * BUCKET_USD_PER_GB
            usd += (machine.ended - machine.began) / 3600 * BUCKET_USD_PER_HOUR * terms.as_fleet
        return Figures(usd, world.hours, world.is_finished, best, plan_s, self.lower_bound(terms))

    def hours(self, terms: Terms) -> Any:
        """Return the true hours of a run of each width, on each machine on demand."""
        return np.array(
            [
                np.array(usual_s(self.size, one.card)[::3]) * self.slowness(one, terms) / one.speed / 3600
                for one in self.offers[::2]
            ]
        )

    def lower_bound(self, terms: Terms) -> float:
        """Solve for runs that can be split at will, on demand, with no other charge, and every host's true speed."""
        if terms.is_exact not in self._bounds:
            offers, hours = self.offers[::2], 3 * self.hours(terms)
            widths = hours.shape[1]
            prices = np.array([[one.usd_per_hour / one.gpus] for one in offers])
            capacity = kron(eye(len(offers)), np.ones((1, widths))).multiply(hours.ravel())
            whole = kron(np.ones((1, len(offers))), eye(widths))
            limits = [one.gpus * STUDIES[self.size][1] for one in offers]
            solved = linprog((hours * prices).ravel(), capacity, limits, whole, np.ones(widths))
            self._bounds[terms.is_exact] = float(solved.fun)
        return self._bounds[terms.is_exact]


def row(name: str, size: int, played: list[Figures]) -> str:
    usd, bound = (fmean(getattr(one, figure) for one in played) for figure in ("usd", "bound_usd"))
    ended = [one for one in played if one.is_finished]
    cells = [
        f"${usd:.2f} (${fmean(one.told.est_usd or 0 for one in played):.2f})",
        f"{usd / bound - 1:+.1%} of ${bound:.2f}",
        f"{fmean(one.hours for one in ended):.1f} ({fmean(one.told.est_hours or 0 for one in ended):.1f})",
        sum(one.hours <= STUDIES[size][1] for one in ended),
        f"{sum(ranking.chance(one.told, STUDIES[size][1] * 3600) for one in played):.0f}",
        sum(one.hours <= (one.told.est_hours_high or 0) for one in ended),
        len(played) - len(ended),
        sum(one.told.spot for one in played),
        f"{fmean(one.plan_s for one in played):.2f}",
    ]
    return f"| {name} | {' | '.join(map(str, cells))} |"


def compare(size: int, seeds: range) -> None:
    markets = [Market(seed, size) for seed in seeds]
    print(f"\n{size} runs within {STUDIES[size][1]:g} h, in {len(markets)} markets. In brackets: as planned")
    print("| | Cost | Above the bound | Hours | In time | Expected | In range | Unfinished | Spot | Planning, s |")
    for name, terms in ROWS.items():
        print(row(name, size, [market.play(terms) for market in markets]), flush=True)


def faults() -> None:
    counts = sum((simulator.schedule(seed).counts for seed in range(SCHEDULES)), Counter[str]())
    print(f"In {SCHEDULES:,} schedules the cap was never passed, and nothing was left billing.")
    print(", ".join(f"{name}: {count:,}" for name, count in sorted(counts.items())))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=[*map(str, STUDIES), "faults"])
    parser.add_argument("--first", type=int, default=FIRST_SEED)
    parser.add_argument("--markets", type=int, default=MARKETS)
    options = parser.parse_args()
    for part in options.parts:
        if part == "faults":
            faults()
        else:
            compare(int(part), range(options.first, options.first + options.markets))
