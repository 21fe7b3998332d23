"""Plays runs forward on machines, to see when each would end. Every estimate of a sweep's end uses this."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

PLACED = 48  # By default this many of the longest runs are placed one by one. The rest are spread evenly.
_ONE_WAVE = 0.75  # runs whose lengths are this near each other end together
_WAVE_SLACK = 0.1


class Load(NamedTuple):
    """Says what a run asks of a machine."""

    alone_s: float  # with its GPUs to itself
    takes_s: float  # its part of each of those GPUs' time, as its scarcest resource dictates
    gpus: int = 1
    in_waves: bool = False  # the number of slots limits it, so a last run alone takes as long as a full set

    def times(self, factor: float) -> "Load":
        return Load(self.alone_s * factor, self.takes_s * factor, self.gpus, self.in_waves and factor > 0)


class Timeline:
    """Gives each run to the lanes that are free first. A lane is a GPU, or the whole of a machine without one."""

    def __init__(self, lanes: int, begins_s: float = 0.0, loads: Iterable[Load] = ()) -> None:
        self.begins_s = begins_s
        self.ends_s = 0.0  # stays 0 on a machine without a run
        # For each lane, in order: when it is free, when its last wave began, and the length of that wave's runs.
        self.lanes = [(begins_s, begins_s, math.inf)] * lanes
        for load in loads:
            self.add(load)

    def copy(self) -> "Timeline":
        other = Timeline(0, self.begins_s)
        other.lanes, other.ends_s = list(self.lanes), self.ends_s
        return other

    @property
    def free_s(self) -> list[float]:
        return [free_s for free_s, _, _ in self.lanes]

    def end_of(self, load: Load) -> float:
        """Return when a run would end if it were added now."""
        alone_s, takes_s, gpus, in_waves = load
        free_s, wave_began_s, wave_s = self.lanes[:gpus][-1]
        end_s = max(free_s + takes_s, self.begins_s + alone_s)
        if not in_waves:
            return end_s
        since_s = free_s if alone_s < _ONE_WAVE * wave_s else wave_began_s
        waves = math.ceil((free_s + takes_s - since_s) / alone_s - _WAVE_SLACK)
        return max(end_s, since_s + waves * alone_s)

    def add(self, load: Load) -> None:
        self.ends_s = max(self.ends_s, self.end_of(load))
        taken = self.lanes[: load.gpus]
        start_s = taken[-1][0]
        for lane, (_, wave_began_s, wave_s) in enumerate(taken):
            if load.alone_s < _ONE_WAVE * wave_s:
                wave_began_s, wave_s = start_s, load.alone_s
            self.lanes[lane] = start_s + load.takes_s, wave_began_s, wave_s
        self.lanes.sort()


class Backlog(NamedTuple):
    """Holds the waiting runs' loads on one machine."""

    placed: Sequence[Load]  # the longest runs, in an order that all machines share
    rest: Load  # an average one of the others, with the `takes_s` of them all

    @classmethod
    def of(cls, loads: Iterable[tuple[Load, float]], most_placed: int = PLACED) -> "Backlog":
        """Split the loads, which come longest first, each with the number of runs that it stands for."""
        placed: list[Load] = []
        others, alone_s, takes_s, in_waves = 0.0, 0.0, 0.0, False
        for load, runs in loads:
            room = min(int(runs), most_placed - len(placed))
            placed += [load] * room
            others += runs - room
            alone_s += (runs - room) * load.alone_s
            takes_s += (runs - room) * load.takes_s * load.gpus
            in_waves = load.in_waves
        return cls(placed, Load(alone_s / (others or 1), takes_s, 1, in_waves))


class Shares(NamedTuple):
    ends_s: list[float]  # of each machine's work; 0 for one that has none
    owners: list[int]  # the machine of each placed run


def share_out(timelines: Sequence[Timeline], backlogs: Sequence[Backlog]) -> Shares:
    """Give each placed run to the machine that would end it first, and spread the rest. Nothing passed is changed."""
    timelines, owners = [timeline.copy() for timeline in timelines], []
    for loads in zip(*(backlog.placed for backlog in backlogs), strict=True):
        *_, owner = min(
            (timeline.end_of(load), timeline.lanes[0][0], machine)
            for machine, (timeline, load) in enumerate(zip(timelines, loads, strict=True))
        )
        timelines[owner].add(loads[owner])
        owners.append(owner)

    # The emptiest lanes are filled to one level, at which all the rest is done.
    lanes = sorted(
        (free_s, rest.takes_s)
        for timeline, (_, rest) in zip(timelines, backlogs, strict=True)
        if rest.takes_s
        for free_s in timeline.free_s
    )
    rate, work, level_s = 0.0, 1.0, math.inf
    for free_s, takes_s in lanes:
        if free_s < level_s:
            rate, work = rate + 1 / takes_s, work + free_s / takes_s
            level_s = work / rate
    for timeline, (_, rest) in zip(timelines, backlogs, strict=True):
        if rest.takes_s and timeline.free_s[0] < level_s:
            tail_s = rest.alone_s / 2 if rest.in_waves else 0.0
            timeline.ends_s = max(timeline.ends_s, level_s + tail_s, timeline.begins_s + rest.alone_s)
    return Shares([timeline.ends_s for timeline in timelines], owners)
