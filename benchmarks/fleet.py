"""Compares fleets with single leases on a simulated market, and plays seeded schedules of faults.

    python -m benchmarks.fleet [21] [192] [faults] [--first SEED] [--markets N] [--rows ROW ...]

It takes tens of minutes. The planner and the fleet's choices are the product's. docs/benchmarks.md has the results.

The market's median prices were chosen among sample rows of Vast's catalog. From public scrapes of that market come
the 7.5 offers of one GPU for each of eight, the five cheapest GPUs being 30% below the median, and the least bid
being 40% below the price. The rest is assumed:

- Prices are log-normal. Traffic, disks and the bucket cost what the constants below say.
- A host's stated speed is within 10% of its GPU's, and one host in 20 is secretly half as fast.
- Set-up takes 5 to 9 minutes, a spot machine is lost once in 20 hours, and every started minute is billed.
- The runs are the study's, by its `tflop` and `min_seconds`, one at a time on each GPU.

The lower bound splits runs at will, with no set-up, idle time, traffic or loss, and knows each host's true speed. A
short sweep stays far above it, as it pays for set-ups and for hosts on which its longest run ends in time.

`faults` plays 1,000 schedules of lost and paused machines, outages, jobs and controllers that die or hang, short
budgets and a laptop that goes off. It checks at every grant that the cap cannot be passed, that no machine bills for
6 minutes without its job or 40 without a controller, and that no run counts as done without its files.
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
from scipy.sparse import eye, kron, vstack

from sweeper.model import Measurement, Run, Sweep
from sweeper.offer import Fleet, Host, Offer, requests_usd
from sweeper.offers import fleets, ranking
from sweeper.offers.needs import Needs
from sweeper.offers.torch_builds import node_build
from sweeper.offers.work import estimator_for, peak_tflops, work_left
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
DISK_USD_PER_HOUR = 64 * 0.18 / 720  # is in the prices, and goes on when a machine is outbid
BUCKET_USD_PER_GB = 0.09  # for downloads
LEAST_SETUP_S = 0.7 * simulator.SETUP_S
STUDIES = {21: ([1, 2, 4, 8, 16, 32, 64], 3.0), 192: (range(1, 65), 36.0)}  # widths, hours
MAX_LEASES = 24


class Terms(NamedTuple):
    spot: bool = False
    as_fleet: bool = True
    is_attached: bool = False  # the laptop stays on
    is_plain: bool = False  # `PlainPlanner` makes the plan


ROWS = {
    "single": Terms(as_fleet=False),
    "on-demand": Terms(),
    "on-demand,attached": Terms(is_attached=True),
    "spot": Terms(spot=True),
    "spot,attached": Terms(spot=True, is_attached=True),
    "on-demand,plain": Terms(is_plain=True),
    "spot,plain": Terms(spot=True, is_plain=True),
}


class PlainPlanner(fleets.Planner):
    """Makes one greedy plan, which ends in time at the high end of the estimate, and draws no luck."""

    def fleets(self) -> list[Fleet]:
        limits, first = self._limits, self._machines[0]
        begins_s = first.timeline.begins_s
        until_s = begins_s + ((limits.finish_within or 0.0) - ranking.ENDING_S - begins_s) / first.spread[1]
        return [fleets._as_planned(self._greedy(until_s, 1, limits.min_on_demand))]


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
    cloud["results"] = "s3://bucket/path"
    cloud["finish_within"] = f"{STUDIES[size][1]}h"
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


class Plan(NamedTuple):
    best: Offer
    spares: list[Offer]
    cpu_s: float


class Figures(NamedTuple):
    usd: float
    hours: float
    is_finished: bool
    plan: Plan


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
                bid = replace(host, bid_usd_per_hour=(bid_usd := (usd - DISK_USD_PER_HOUR) * BID))
                self.offers += [
                    offer,
                    replace(offer, spot=True, usd_per_hour=bid_usd + DISK_USD_PER_HOUR, host=bid),
                ]
                self.slow |= {offer.instance} if chance.random() < SLOW_SHARE else set()
        self.error = chance.lognormvariate(0, ERROR)
        self._plans: dict[Terms, Plan] = {}
        self._played: dict[object, Figures] = {}

    def slowness(self, offer: Offer) -> float:
        return (SLOWNESS if offer.instance in self.slow else 1.0) * self.error

    def plan(self, terms: Terms) -> Plan:
        """Return what `run` would rent."""
        if (terms := terms._replace(is_attached=False)) not in self._plans:
            (needs, pricer), began, spares = pricing(self.size, terms), time.process_time(), []
            offers, _ = ranking.rank(
                [one for one in self.offers if terms.spot or not one.spot], needs, pricer
            )
            if terms.as_fleet:
                planner = (PlainPlanner if terms.is_plain else fleets.Planner)(offers, needs.limits, pricer)
                offers, spares = (
                    [*fleets.beside_fleets(offers, needs.limits), *planner.fleets()],
                    planner.spares,
                )
            best = ranking.in_order(offers, needs, pricer.work)[0]
            self._plans[terms] = Plan(best, spares, time.process_time() - began)
        return self._plans[terms]

    def play(self, terms: Terms) -> Figures:
        plan = self.plan(terms)
        # With the laptop off, the same plan has the same fate whatever else was for sale.
        if (key := (plan.best, terms._replace(spot=terms.spot and terms.is_attached))) not in self._played:
            self._played[key] = self._play(plan, terms)
        return self._played[key]._replace(plan=plan)

    def _play(self, plan: Plan, terms: Terms) -> Figures:
        limits = pricing(self.size, terms)[0].limits
        leases = list(getattr(plan.best, "leases", [plan.best]))
        world = World(self.seed, list(study(self.size)), leases, 1e4, limits, plan.spares)
        world.slowness, world.losses = self.slowness, LOSSES_PER_HOUR
        # A long sweep is played in longer rounds, and with older news. Neither is to its advantage.
        world.round_s = 60.0 if self.size < 100 else 240.0
        world.timeout_s, world.shares_times = 2 * world.round_s, True
        if terms.is_plain and terms.spot:  # the few machines that are not lost can take weeks
            world.longest_s = 1e7
        if terms.is_attached:
            world.laptop_until, world.look_s = math.inf, 180.0 if self.size < 100 else 3600.0
        with patch.object(fleet_view, "_RUNS_PER_NEWS", 24):
            world.play()
        usd = (
            world.usd
            + BUCKET_USD_PER_GB * sum(checkpoint_gb(run.id) for run in world.runs) * world.is_finished
        )
        back_s = 0.0 if terms.is_attached else max(world.hours * 3600, limits.finish_within or 0.0)
        usd += sum(max(0.0, back_s - one.ended) for one in world.outbid) / 3600 * DISK_USD_PER_HOUR
        for machine in world.machines:
            offer, hours = machine.lease.offer, (machine.ended - machine.began) / 3600
            sent_gb, fetched_gb = (sum(map(checkpoint_gb, ids)) for ids in (machine.sent, machine.fetched))
            usd += sent_gb * offer.usd_per_gb_out + fetched_gb * (offer.usd_per_gb_in + BUCKET_USD_PER_GB)
            usd += requests_usd(hours, len(machine.finished), len(leases))
        return Figures(usd, world.hours, world.is_finished, plan)

    def lower_bound(self, is_tight: bool = False) -> float:
        """Solve for runs that can be split at will, on demand, with no other charge, and every host's true speed.

        The tight bound also pays for the set-up, and has each run on one GPU at a time. No schedule that is in time
        beats it, even with foresight.
        """
        offers, within_h = self.offers[::2], STUDIES[self.size][1]
        usual = np.array([usual_s(self.size, one.card)[::3] for one in offers])  # three runs have each width
        hours = usual * [[self.slowness(one) / one.speed / 3600] for one in offers]
        widths, gpus = hours.shape[1], np.array([one.gpus for one in offers])
        usable_h = within_h - is_tight * LEAST_SETUP_S / 3600
        start_usd = np.array([is_tight * ranking.INSTALL_GB * one.usd_per_gb_in for one in offers])
        prices = (np.array([one.usd_per_hour for one in offers]) * within_h + start_usd) / usable_h / gpus
        each_run = kron(np.ones((1, len(offers))), eye(widths))
        each_machine = kron(eye(len(offers)), np.ones((1, widths)))
        used = vstack([3 * each_machine, is_tight * each_run]).multiply(hours.ravel())
        limits = np.concatenate([gpus, np.ones(widths)]) * usable_h
        return float(
            linprog((3 * hours * prices[:, None]).ravel(), used, limits, each_run, np.ones(widths)).fun
        )


def row(name: str, size: int, played: list[Figures], bound_usd: float) -> str:
    usd, within_h = fmean(one.usd for one in played), STUDIES[size][1]
    ended, told = [one for one in played if one.is_finished], [one.plan.best for one in played]
    expected = sum(ranking.chance(one, within_h * 3600) for one in told)
    cells = [
        f"${usd:.2f} (${fmean(one.est_usd or 0 for one in told):.2f})",
        f"{usd / bound_usd - 1:+.1%}",
        f"{fmean(one.hours for one in ended):.2f} ({fmean(one.est_hours or 0 for one in told):.2f})",
        f"{sum(one.hours <= within_h for one in ended)} ({expected:.0f})",
        sum(one.hours <= (one.plan.best.est_hours_high or 0) for one in ended),
        len(played) - len(ended),
        sum(one.spot for one in told),
        f"{fmean(one.plan.cpu_s for one in played):.2f}",
    ]
    return f"| {name} | {' | '.join(map(str, cells))} |"


def compare(size: int, seeds: range, rows: list[str]) -> None:
    markets = [Market(seed, size) for seed in seeds]
    bound, tight = (fmean(one.lower_bound(is_tight) for one in markets) for is_tight in (False, True))
    print(f"\n{size} runs within {STUDIES[size][1]:g} h, in {len(markets)} markets. In brackets: as planned")
    print(f"The lower bound is ${bound:.2f}, and the tight one ${tight:.2f}.")
    print("| | Cost | Above the bound | Hours | In time | In range | Unfinished | Spot | Planning, CPU-s |")
    for name in rows:
        print(row(name, size, [market.play(ROWS[name]) for market in markets], bound), flush=True)
        if name == "spot" and (chosen := [one for one in markets if one.plan(ROWS[name]).best.spot]):
            ratios = [one.play(ROWS[name]).usd / one.play(Terms()).usd for one in chosen]
            saved = f"{1 - fmean(ratios):.1%}, and was cheaper in {sum(ratio < 1 for ratio in ratios)}"
            print(f"In the {len(chosen)} markets where it was chosen, spot saved {saved}.")


def faults() -> None:
    counts = sum((simulator.schedule(seed).counts for seed in range(SCHEDULES)), Counter[str]())
    print(f"In {SCHEDULES:,} schedules the cap was never passed, and nothing was left billing.")
    print(", ".join(f"{name}: {count:,}" for name, count in sorted(counts.items())))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=[*map(str, STUDIES), "faults"])
    parser.add_argument("--first", type=int, default=FIRST_SEED)
    parser.add_argument("--markets", type=int, default=MARKETS)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    options = parser.parse_args()
    for part in options.parts:
        if part == "faults":
            faults()
        else:
            compare(int(part), range(options.first, options.first + options.markets), options.rows)
