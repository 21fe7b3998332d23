"""Puts fleets together from single machines, and prices each by the whole sweep's cost.

A machine is paid for from its renting until its own last run is over. The search starts from the machines that do
the most work for a dollar, and from those that fill the time allowed best. It then adds, drops or swaps one at a time.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from sweeper.offer import BASES, Fleet, Offer
from sweeper.offers.ranking import ENDING_S, Pricer, front
from sweeper.schedule.estimate import Shape
from sweeper.schedule.timeline import Backlog, Timeline, share_out
from sweeper.settings.cloud import Cloud

_OF_EACH_SIZE = 6
# Some of many hosts will be slow, so it pays to plan for less time than there is.
_EARLY, _WORTH_IT = 0.85, 1.03
_MOST_STEPS = 1_500_000  # of placing a run on a machine, which keeps each search to a few seconds
# These are prices of being late by the whole time allowed, in multiples of the sweep's cost.
_LATE_PRICES = (0.3, 1.0, 4.0, 1e6)

_Choice = tuple[int, ...]  # positions among the candidates, in order


@dataclass(frozen=True)
class _PricedMachine:
    offer: Offer  # as priced for the whole sweep
    timeline: Timeline  # empty, and beginning after its set-up
    backlog: Backlog
    work_s: float  # that the whole sweep would keep all its GPUs busy
    traffic_usd: float  # for the whole sweep

    @property
    def usd_for_work(self) -> float:
        return self.offer.usd_per_hour * self.work_s / 3600 + self.traffic_usd

    @property
    def longest_s(self) -> float:
        return max(load.alone_s for load in self.backlog.placed)

    def usd(self, ends_s: float) -> float:
        share = min(1.0, max(0.0, ends_s - self.timeline.begins_s) / self.work_s)
        billed_s = max(ends_s, self.timeline.begins_s) + ENDING_S
        return self.offer.usd_per_hour * billed_s / 3600 + self.offer.usd_to_start + share * self.traffic_usd

    def usd_for_each(self) -> list[float]:
        """Return what the GPU time of each placed run costs here, and then that of all the rest."""
        usd_per_s = self.offer.usd_per_hour / 3600 / len(self.timeline.lanes)
        return [usd_per_s * load.takes_s * load.gpus for load in (*self.backlog.placed, self.backlog.rest)]

    def filled(self, runs: Sequence[int], rest: float, until_s: float) -> tuple[list[int], float, float]:
        """Return which of these placed runs, and how much of this share of the rest, it can do in time, and its end."""
        timeline, taken, rest_s = self.timeline.copy(), [], self.backlog.rest.takes_s
        for run in runs:
            if timeline.end_of(self.backlog.placed[run]) <= until_s:
                timeline.add(self.backlog.placed[run])
                taken.append(run)
        if not (rest and rest_s):
            return taken, 0.0, timeline.ends_s
        lanes, used_s = len(timeline.lanes), sum(timeline.free_s)
        share = min(rest, max(0.0, until_s * lanes - used_s) / rest_s)
        return taken, share, max(timeline.ends_s, (used_s + share * rest_s) / lanes)


def fits(offers: Sequence[Offer], limits: Cloud) -> bool:
    """Say whether these machines may be rented at once. Two offers of one host may be the same GPUs."""
    hosts = [one.host.machine_id for one in offers if one.host]
    return (
        len(offers) <= limits.max_leases
        and len(set(hosts)) == len(hosts)
        and sum(one.gpus for one in offers) <= (limits.max_gpus or math.inf)
        and round(sum(one.usd_per_hour for one in offers), 6) <= (limits.max_usd_per_hour or math.inf)
    )


def beside_fleets(singles: Sequence[Offer], limits: Cloud) -> list[Offer]:
    """Return the single leases that compete with fleets. A lone spot machine has nobody to go on for it."""
    return [one for one in singles if not (one.spot and limits.min_on_demand)]


class Planner:
    """Plans fleets of the `offers`, which are priced for the whole sweep."""

    def __init__(self, offers: Sequence[Offer], limits: Cloud, pricer: Pricer) -> None:
        self._limits, self._pricer = limits, pricer
        self._backlogs: dict[Shape, Backlog] = {}
        singles = (
            one for one in offers if one.machines == 1 and one.est_hours and not isinstance(one, Fleet)
        )
        machines = sorted(map(self._machine, singles), key=lambda one: one.usd_for_work)
        self.spares = [one.offer for one in machines]
        self._candidates = _candidates(machines, limits)
        self._ends: dict[_Choice, list[float]] = {}
        self._steps = 0

    def _machine(self, offer: Offer) -> _PricedMachine:
        work, hours = self._pricer.work, offer.est_hours or 0.0
        if (shape := work.shape(offer)) not in self._backlogs:
            self._backlogs[shape] = Backlog.of(work.estimator.loads(shape))
        setup_s, usual_s = self._pricer.setup_s(offer), (self._pricer.estimate(offer).hours or 0.0) * 3600
        # The host's speed and a spot machine's interruptions stretch each run as they do the whole sweep.
        stretch = (hours * 3600 - setup_s - ENDING_S) / (usual_s or 1.0)
        placed, rest = self._backlogs[shape]
        placed, rest = [load.times(stretch) for load in placed], rest.times(stretch)
        lanes = max(offer.gpus, 1)
        work_s = max(sum(load.takes_s * load.gpus for load in (*placed, rest)) / lanes, 1e-9)
        traffic_usd = max(0.0, (offer.est_usd or 0.0) - hours * offer.usd_per_hour - offer.usd_to_start)
        return _PricedMachine(offer, Timeline(lanes, setup_s), Backlog(placed, rest), work_s, traffic_usd)

    def fleets(self) -> list[Fleet]:
        """Return the best fleet for `finish_within`, and a few of other sizes that are cheaper or faster."""
        most = min(self._limits.max_leases, len(self._pricer.work.runs))
        sizes = {min(most, 2**power) for power in range(1, 7)} if most > 1 else set()
        found = [choice for size in sorted(sizes) if (choice := self._cheapest_for_work(size))]
        if not found:
            return []
        within_s = self._limits.finish_within
        targets = [within_s] if within_s else []
        # The machines that are cheapest for the work may be too slow for the longest run.
        targets += [self._outcome(found[-1])[0] * 0.95]
        for target_s in targets:
            found.append(self._improved(found, target_s))
        for target_s in (within_s, within_s * _EARLY) if within_s else ():
            if packed := self._packed(target_s - ENDING_S):
                found.append(self._improved([packed], target_s, _LATE_PRICES[-1:]))
        fleets = [
            self._fleet(choice) for choice in dict.fromkeys(map(self._without_idle, found)) if len(choice) > 1
        ]
        return [one for one in front(_with_time_to_spare(fleets, within_s)) if isinstance(one, Fleet)]

    def _cheapest_for_work(self, size: int) -> _Choice:
        chosen: list[int] = []
        while len(chosen) < size:
            spot = len(chosen) >= self._limits.min_on_demand
            allowed = (at for at, one in enumerate(self._candidates) if spot or not one.offer.spot)
            if (at := next((at for at in allowed if self._fit([*chosen, at])), None)) is None:
                break
            chosen.append(at)
        return tuple(sorted(chosen)) if len(chosen) > 1 else ()

    def _packed(self, until_s: float) -> _Choice:
        """Add the machine that is the best value when filled from the longest run that is left, until none is."""
        machines = self._candidates
        worth = [min(column) for column in zip(*(one.usd_for_each() for one in machines), strict=True)]
        chosen, runs, rest = list[int](), list(range(len(worth) - 1)), 1.0 if worth[-1] else 0.0
        while runs or rest > 1e-6:
            options = []
            for at in (at for at in range(len(machines)) if self._fit([*chosen, at])):
                taken, share, ends_s = machines[at].filled(runs, rest, until_s)
                if taken[:1] == runs[:1] and (value := sum(worth[run] for run in taken) + share * worth[-1]):
                    options.append((machines[at].usd(ends_s) / value, at, taken, share))
            if not options:
                return ()
            _, at, taken, share = min(options)
            chosen.append(at)
            runs, rest = [run for run in runs if run not in taken], rest - share
        for at in (at for at, one in enumerate(machines) if not one.offer.spot):
            if not self._is_allowed(tuple(chosen)) and self._fit([*chosen, at]):
                chosen.append(at)
        return tuple(sorted(chosen)) if self._is_allowed(tuple(chosen)) else ()

    def _fit(self, choice: Sequence[int]) -> bool:
        return fits([self._candidates[at].offer for at in choice], self._limits)

    def _is_allowed(self, choice: _Choice) -> bool:
        on_demand = sum(not self._candidates[at].offer.spot for at in choice)
        return (
            len(choice) > 1
            and on_demand >= min(self._limits.min_on_demand, len(choice))
            and self._fit(choice)
        )

    def _ends_of(self, choice: _Choice) -> list[float]:
        """Return when each machine's work ends."""
        if choice not in self._ends:
            machines = [self._candidates[at] for at in choice]
            timelines, backlogs = [one.timeline for one in machines], [one.backlog for one in machines]
            self._ends[choice] = share_out(timelines, backlogs).ends_s
            self._steps += len(choice) * (len(backlogs[0].placed) + 4)
        return self._ends[choice]

    def _outcome(self, choice: _Choice) -> tuple[float, float]:
        """Return a fleet's seconds and dollars."""
        machines, ends = [self._candidates[at] for at in choice], self._ends_of(choice)
        return max(ends) + ENDING_S, sum(one.usd(end) for one, end in zip(machines, ends, strict=True))

    def _improved(
        self, seeds: list[_Choice], within_s: float, late_prices: Sequence[float] = _LATE_PRICES
    ) -> _Choice:
        """Return the cheapest fleet to be found that ends in time, or else the fastest."""
        scale, best = self._outcome(seeds[0])[1] / within_s, seeds[-1]
        self._steps = 0
        for price in late_prices:

            def cost(choice: _Choice, usd_per_s: float = price * scale) -> float:
                seconds, usd = self._outcome(choice)
                return usd + usd_per_s * max(0.0, seconds - within_s)

            best = min([*seeds, best], key=cost)
            while cost(step := min(self._neighbours(best), key=cost, default=best)) < cost(best) - 1e-9:
                best = step
        return best

    def _neighbours(self, choice: _Choice) -> Iterator[_Choice]:
        kept = [choice, *dict.fromkeys(choice[:at] + choice[at + 1 :] for at in range(len(choice)))]
        for some in kept:
            for more in ((), *((at,) for at in range(len(self._candidates)))):
                if self._steps < _MOST_STEPS and self._is_allowed(other := tuple(sorted((*some, *more)))):
                    yield other

    def _without_idle(self, choice: _Choice) -> _Choice:
        """Drop the machines that would get no run, unless one stands by for the spot machines."""
        used = tuple(at for at, end in zip(choice, self._ends_of(choice), strict=True) if end)
        return used if len(used) < 2 or self._is_allowed(used) else choice

    def _fleet(self, choice: _Choice) -> Fleet:
        ends = self._ends_of(choice)
        parts = [_part(self._candidates[at], end) for at, end in zip(choice, ends, strict=True)]
        parts.sort(key=lambda one: (one.spot, -(one.est_hours or 0.0)))  # the order in which they are rented

        def column(name: str) -> list[float]:
            return [getattr(one, name) for one in parts]

        def common(name: str, otherwise: str) -> str:
            values = {getattr(one, name) for one in parts}
            return values.pop() if len(values) == 1 else otherwise

        return Fleet(
            cloud="+".join(sorted({one.cloud for one in parts})),
            region=common("region", "several"),
            instance="fleet",
            card=common("card", "mixed"),
            gpus=min(one.gpus for one in parts),
            machines=len(parts),
            gpu_memory_gib=min(column("gpu_memory_gib")),
            cores=min(column("cores")),
            memory_gib=min(column("memory_gib")),
            disk_gib=min(one.disk_gib for one in parts),
            spot=any(one.spot for one in parts),
            usd_per_hour=sum(column("usd_per_hour")),
            usd_to_start=sum(column("usd_to_start")),
            est_hours=max(column("est_hours")),
            est_usd=sum(column("est_usd")),
            basis=max((one.basis for one in parts), key=list(BASES).index),
            est_hours_low=max(column("est_hours_low")),
            est_hours_high=max(column("est_hours_high")),
            est_usd_low=sum(column("est_usd_low")),
            est_usd_high=sum(column("est_usd_high")),
            leases=tuple(parts),
        )


def _with_time_to_spare(fleets: list[Fleet], within_s: float | None) -> list[Fleet]:
    """Drop the fleets that only just meet the deadline, if one that ends early costs little more."""
    early_h = (within_s or 0.0) * _EARLY / 3600
    usd = min((one.est_usd or 0.0 for one in fleets if (one.est_hours or 0.0) <= early_h), default=math.inf)
    return [
        one
        for one in fleets
        if not (
            early_h < (one.est_hours or 0.0) <= early_h / _EARLY and usd <= (one.est_usd or 0.0) * _WORTH_IT
        )
    ]


def _part(machine: _PricedMachine, ends_s: float) -> Offer:
    """Return a machine's offer with the estimate of its own part. Its range is as wide as for the whole sweep."""
    offer, begins_s = machine.offer, machine.timeline.begins_s
    low, mid, high = (
        (hours or 0.0) * 3600 - begins_s - ENDING_S
        for hours in (offer.est_hours_low, offer.est_hours, offer.est_hours_high)
    )
    ends = [begins_s + max(0.0, ends_s - begins_s) * one / (mid or 1.0) for one in (low, mid, high)]
    hours, usd = [(end + ENDING_S) / 3600 for end in ends], list(map(machine.usd, ends))
    return replace(
        offer,
        est_hours_low=hours[0],
        est_hours=hours[1],
        est_hours_high=hours[2],
        est_usd_low=usd[0],
        est_usd=usd[1],
        est_usd_high=usd[2],
    )


def _candidates(machines: list[_PricedMachine], limits: Cloud) -> list[_PricedMachine]:
    """Return the machines worth trying, cheapest for the work first. A catalog's row can be rented more than once."""
    kinds: dict[object, _PricedMachine] = {}
    for one in machines:
        kinds.setdefault(one.offer.kind, one)
    chosen: set[int] = set()
    for spot in (False, True):
        alike = [one for one in kinds.values() if one.offer.spot == spot]
        chosen.update(map(id, alike[: limits.max_leases + _OF_EACH_SIZE]))
        until_s = (limits.finish_within or math.inf) - ENDING_S
        in_time = (one for one in alike if one.timeline.begins_s + one.longest_s <= until_s)
        chosen.update(map(id, islice(in_time, limits.max_leases)))
        for gpus in (2, 4, 8):
            chosen.update(map(id, islice((one for one in alike if one.offer.gpus >= gpus), _OF_EACH_SIZE)))
        longest_s = math.inf
        for one in alike:  # and those that get through the longest run sooner than any cheaper one
            if one.longest_s < 0.95 * longest_s:
                longest_s = one.longest_s
                chosen.add(id(one))
    return [one for one in machines if id(one) in chosen]
