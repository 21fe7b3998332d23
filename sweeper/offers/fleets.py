"""Puts fleets together from single machines, and prices each by the whole sweep's cost.

A machine is paid for from its renting until its own last run is over. Fleets are put together greedily, for several
lengths of time, and are then judged by how they fare with the laptop off.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import product, starmap

import numpy as np

from sweeper.offer import BASES, Fleet, Offer, requests_usd
from sweeper.offers import fleet_risk
from sweeper.offers.fleet_risk import AS_PLANNED, WITH_ALL, WITH_HOSTS
from sweeper.offers.ranking import ENDING_S, Pricer, front, is_late, merit
from sweeper.schedule.estimate import Shape
from sweeper.schedule.timeline import Backlog, Load, Timeline, share_out
from sweeper.settings.cloud import Cloud

_SHARES_OF_THE_TIME = (1.0, 0.94, 0.88, 0.82, 0.76, 0.68, 0.6, 0.5)  # of `finish_within`, to plan for
_OTHER_TIMES = 6  # between the fastest that a fleet could be and the cheapest machine's time
_SIZES = (1, 2, 4, 8)  # of machines, in GPUs
_MORE_ON_DEMAND = (0, 1, 3)  # than `min_on_demand`, in a spot fleet
_WORTH_SPOT = 0.9  # of the price of the best fleet on demand
_USUAL_MACHINES = 8  # sets the price of a machine's requests while its fleet's size is still open
_DOLLARS = ("est_usd_low", "est_usd", "est_usd_high")


@dataclass(frozen=True, eq=False)
class _PricedMachine:
    offer: Offer  # as priced for the whole sweep
    timeline: Timeline  # empty, and beginning after its set-up
    usual: Backlog  # on the usual host of its GPU
    work_s: float  # that the whole sweep would keep all its GPUs busy
    traffic_usd: float  # for the whole sweep
    runs: int  # of the whole sweep

    @cached_property
    def backlog(self) -> Backlog:
        slowness = 1 / self.offer.speed
        return Backlog([load.times(slowness) for load in self.usual.placed], self.usual.rest.times(slowness))

    @property
    def usd_for_work(self) -> float:
        return self.offer.usd_per_hour * self.work_s / 3600 + self.traffic_usd

    @property
    def spread(self) -> tuple[float, float]:
        """Return the range of its runs' times, as multiples of the estimate."""
        low, mid, high = (
            max((hours or 0.0) * 3600 - self.timeline.begins_s - ENDING_S, 1e-9)
            for hours in (self.offer.est_hours_low, self.offer.est_hours, self.offer.est_hours_high)
        )
        return low / mid, high / mid

    def load(self, run: int) -> Load:
        """Return a placed run's load on the usual host, or for -1 that of the rest."""
        return self.usual.rest if run < 0 else self.usual.placed[run]

    def end_of(self, run: int) -> float:
        return self.timeline.begins_s + self.load(run).alone_s / self.offer.speed

    def usd(self, ends_s: float, machines: int = _USUAL_MACHINES) -> float:
        share = min(1.0, max(0.0, ends_s - self.timeline.begins_s) / self.work_s)
        hours = (max(ends_s, self.timeline.begins_s) + ENDING_S) / 3600
        metered_usd = share * self.traffic_usd + requests_usd(hours, share * self.runs, machines)
        return hours * self.offer.usd_per_hour + self.offer.usd_to_start + metered_usd

    def filled(self, runs: Sequence[int], rest: float, until_s: float) -> tuple[list[int], float, float]:
        """Return which of these placed runs, and how much of this share of the rest, it can do in time, and its end."""
        timeline, taken, (placed, others) = self.timeline.copy(), [], self.backlog
        for run in runs:
            if timeline.end_of(placed[run]) <= until_s + 1e-6:
                timeline.add(placed[run])
                taken.append(run)
        if not (rest and others.takes_s):
            return taken, 0.0, timeline.ends_s
        lanes, used_s = len(timeline.lanes), sum(timeline.free_s)
        share = min(rest, max(0.0, until_s * lanes - used_s) / others.takes_s)
        return taken, share, max(timeline.ends_s, (used_s + share * others.takes_s) / lanes)


_Choice = tuple[_PricedMachine, ...]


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
        # A catalog's row can be rented more than once, so its cheapest region will do.
        self._machines = list({one.offer.kind: one for one in reversed(machines)}.values())[::-1]
        self._best_first = cache(self._sorted_for)

    def _machine(self, offer: Offer) -> _PricedMachine:
        work = self._pricer.work
        if (shape := work.shape(offer)) not in self._backlogs:
            self._backlogs[shape] = Backlog.of(work.estimator.loads(shape))
        usual, lanes = self._backlogs[shape], max(offer.gpus, 1)
        work_s = sum(load.takes_s * load.gpus for load in (*usual.placed, usual.rest)) / lanes / offer.speed
        timeline = Timeline(lanes, self._pricer.setup_s(offer))
        traffic_usd = self._pricer.traffic_usd(offer)
        return _PricedMachine(offer, timeline, usual, max(work_s, 1e-9), traffic_usd, len(work.runs))

    def fleets(self) -> list[Fleet]:
        """Return the best fleet, and a few others that are cheaper or faster. One with spot machines must save."""
        limits, within_s = self._limits, self._limits.finish_within
        found = self._best_of(self._choices([limits.max_leases]))
        if any(one.offer.spot for one in self._machines):
            rival = min(found, key=lambda one: merit(one, within_s), default=None)
            most_usd = (
                _WORTH_SPOT * (rival.est_usd or 0.0) if rival and not is_late(rival, within_s) else math.inf
            )
            choices = self._choices([limits.min_on_demand + more for more in _MORE_ON_DEMAND])
            found += self._best_of((one for one in choices if one[-1].offer.spot), most_usd)
        return sorted(found, key=lambda one: one.est_usd or 0.0)

    def _best_of(self, choices: Iterable[_Choice], most_usd: float = math.inf) -> list[Fleet]:
        """Return the best of these, and those that no other beats on both cost and time."""
        within_s = self._limits.finish_within
        plans = {_as_planned(choice): choice for choice in choices}
        shown, found = front(plans), list[Fleet]()
        best = (math.inf, math.inf, math.inf)
        for plan in sorted(plans, key=lambda one: merit(one, within_s)):
            # Luck makes no plan better, so most need not be played.
            if (plan.est_usd or 0.0) <= most_usd and (plan in shown or merit(plan, within_s) < best):
                fleet = self._played(plan, plans[plan])
                if fleet and (fleet.est_usd or 0.0) <= most_usd:
                    found.append(fleet)
                    best = min(best, merit(fleet, within_s))
        shown = front(found)
        return [one for one in found if one in shown or merit(one, within_s) == best]

    def _choices(self, on_demand: Sequence[int]) -> Iterator[_Choice]:
        """Yield greedy plans for several lengths of time, and for these numbers of machines on demand."""
        limits, machines = self._limits, self._machines
        if not machines or min(limits.max_leases, len(self._pricer.work.runs)) < 2:
            return
        least_s = min(one.end_of(0) for one in machines)
        most_s = max(least_s, machines[0].timeline.begins_s + machines[0].work_s / 2)
        times_s = np.geomspace(least_s, most_s, _OTHER_TIMES).tolist()
        times_s += [(limits.finish_within or 0.0) * share - ENDING_S for share in _SHARES_OF_THE_TIME]
        # Runs that leave no time for a slow host are safer together on one.
        terms = product((s for s in times_s if s > least_s - 1), _SIZES[:3], on_demand)
        yield from (one for one in dict.fromkeys(starmap(self._greedy, terms)) if len(one) > 1)

    def _sorted_for(self, run: int, until_s: float) -> list[list[_PricedMachine]]:
        """Return the machines of each size, with the cheapest for a run first among those that would end it in time."""

        def order(one: _PricedMachine) -> tuple[float, float]:
            usd_per_s = one.usd(until_s) / max(until_s - one.timeline.begins_s, 1.0) / len(one.timeline.lanes)
            return max(one.end_of(run), until_s), usd_per_s * one.load(run).takes_s / one.offer.speed

        machines = sorted(self._machines, key=order)
        return [[one for one in machines if size <= len(one.timeline.lanes) < 2 * size] for size in _SIZES]

    def _greedy(self, until_s: float, first_gpus: int, on_demand: int) -> _Choice:
        """Add the machine that is the best value when filled from the longest run that is left, until none is.

        The first machine has at least `first_gpus`, and the first `on_demand` machines are not spot.
        """
        placed, others = self._machines[0].usual
        worth = [load.takes_s * load.gpus for load in (*placed, others)]
        chosen, runs, rest = list[_PricedMachine](), list(range(len(placed))), float(others.takes_s > 0)
        while (runs or rest > 1e-6) and (room := self._limits.max_leases - len(chosen)):
            longest, options = runs[0] if runs else -1, []
            offers, fair_part = (
                [one.offer for one in chosen],
                sum(worth[run] for run in runs) + rest * worth[-1],
            )
            for size, alike in zip(_SIZES, self._best_first(longest, until_s), strict=True):
                allowed = (one for one in alike if len(chosen) >= on_demand or not one.offer.spot)
                machine = next((one for one in allowed if fits([*offers, one.offer], self._limits)), None)
                if machine and (chosen or size >= first_gpus):
                    due_s = max(until_s, machine.end_of(longest))
                    taken, share, ends_s = machine.filled(runs, rest, due_s)
                    value = max(sum(worth[run] for run in taken) + share * worth[-1], 1e-9)
                    # The leases that are left must be able to do the work that is.
                    order = due_s, -min(value, fair_part / room), machine.usd(ends_s) / value
                    options.append((order, machine, taken, share))
            if not options:
                break
            _, machine, taken, share = min(options, key=lambda option: option[0])
            chosen.append(machine)
            runs, rest = [run for run in runs if run not in taken], rest - share
        return tuple(sorted(chosen, key=lambda one: (one.offer.spot, one.usd_for_work)))

    def _played(self, plan: Fleet, choice: _Choice) -> Fleet | None:
        """Return a plan with the figures that it has with the laptop off, or None if it would hardly ever finish."""
        weights = [1 / one.work_s for one in choice]
        low, high = np.average([one.spread for one in choice], axis=0, weights=weights)
        offers, timelines = [one.offer for one in choice], [one.timeline for one in choice]
        backlogs = [one.backlog for one in choice]
        draws = fleet_risk.play(offers, timelines, backlogs, (low, high), self._pricer.rework_s)
        if (has_ended := np.isfinite(draws.ends_s))[WITH_HOSTS].mean() < 0.5:
            return None
        # The draws know less of packing than the plan does, so they give only proportions.
        hours = (plan.est_hours or 0.0) * (draws.ends_s + ENDING_S) / (draws.ends_s[AS_PLANNED] + ENDING_S)
        usd = (draws.machine_ends_s + ENDING_S) @ [one.usd_per_hour for one in offers]
        back_s = np.maximum(
            np.where(has_ended, draws.ends_s, 0.0), self._limits.finish_within or 0.0
        )  # the laptop
        outbid_s = (back_s[:, None] - draws.machine_ends_s).clip(0) * draws.are_lost
        usd += outbid_s @ [one.outbid_usd_per_hour for one in offers]
        dearer = float(usd[WITH_HOSTS].mean(where=has_ended[WITH_HOSTS]) / (usd[AS_PLANNED] or 1.0))
        usual_h = float(hours[WITH_HOSTS].mean(where=has_ended[WITH_HOSTS]))
        worst_h = float(np.quantile(hours[WITH_ALL][has_ended[WITH_ALL]], 0.975))
        in_time = has_ended & (hours * 3600 <= (self._limits.finish_within or math.inf))
        parts = [
            replace(one, **{name: getattr(one, name) * dearer for name in _DOLLARS}) for one in plan.leases
        ]
        return replace(
            _fleet(parts),
            est_hours=usual_h,
            est_hours_high=max(plan.est_hours_high or 0.0, usual_h, worst_h),
            chance=float(in_time[WITH_ALL].mean()),
        )


def _as_planned(choice: _Choice) -> Fleet:
    """Return a fleet with the figures that it has if nothing goes wrong."""
    shares = share_out([one.timeline for one in choice], [one.backlog for one in choice])
    parts = [_part(one, ends_s, len(choice)) for one, ends_s in zip(choice, shares.ends_s, strict=True)]
    return _fleet(sorted(parts, key=lambda one: (one.spot, -(one.est_hours or 0.0))))  # the order of renting


def _part(machine: _PricedMachine, ends_s: float, machines: int) -> Offer:
    """Return a machine's offer with the estimate of its own part. Its range is as wide as for the whole sweep."""
    begins_s, (low, high) = machine.timeline.begins_s, machine.spread
    ends = [begins_s + max(0.0, ends_s - begins_s) * factor for factor in (low, 1.0, high)]
    hours, usd = [(end + ENDING_S) / 3600 for end in ends], [machine.usd(end, machines) for end in ends]
    return replace(
        machine.offer,
        est_hours_low=hours[0],
        est_hours=hours[1],
        est_hours_high=hours[2],
        est_usd_low=usd[0],
        est_usd=usd[1],
        est_usd_high=usd[2],
    )


def _fleet(parts: Sequence[Offer]) -> Fleet:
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
