"""Plays a planned fleet through many draws of luck, with the laptop off: no machine is replaced.

Arrays have a row for each draw, and a column for each machine or lane.
"""

from collections.abc import Sequence
from functools import cache
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sweeper.offer import Offer
from sweeper.offers.ranking import INTERRUPTIONS_PER_HOUR, RANGE_SIGMAS, SLOW_SHARE, SLOWNESS
from sweeper.schedule.timeline import Backlog, Timeline

Array = NDArray[np.float64]

# The draws with nothing amiss, with hosts that are slow or lost, and with the times off as well.
AS_PLANNED, WITH_HOSTS, WITH_ALL = 0, slice(1, 101), slice(101, 401)
_SETUP_SPREAD = 0.3
_TAKEOVER_S = 300.0  # to notice that a machine is lost, and download its run


class Draws(NamedTuple):
    ends_s: Array  # of the sweep; infinite where a lost run has no machine left to go to
    machine_ends_s: Array
    are_lost: NDArray[np.bool_]  # the machines that went before their work was over


@cache
def _quantiles(column: int) -> Array:
    """Return numbers between 0 and 1 that are evenly spread over each group of draws, and the same for every plan."""
    generator = np.random.default_rng(column)
    sizes = (group.stop - group.start for group in (WITH_HOSTS, WITH_ALL))
    return np.concatenate([[0.5], *((generator.permutation(size) + 0.5) / size for size in sizes)])


def _luck(offers: Sequence[Offer]) -> tuple[Array, Array, Array]:
    """Return the factors on each machine's run times and on its set-up, and the seconds after which it is lost."""
    slow, setup, loss = (
        np.stack([_quantiles(3 * at + kind) for at in range(len(offers))], axis=1) for kind in (1, 2, 3)
    )
    slowness = np.where((slow < SLOW_SHARE) & [bool(offer.host) for offer in offers], SLOWNESS, 1.0)
    lost_s = np.where([offer.spot for offer in offers], -np.log(loss) / INTERRUPTIONS_PER_HOUR * 3600, np.inf)
    lost_s[AS_PLANNED], setup[WITH_HOSTS] = np.inf, 0.5
    return slowness, 1 + _SETUP_SPREAD * (2 * setup - 1), lost_s


def _errors(low: float, high: float) -> Array:
    """Return the runs' true times as multiples of an estimate with this range."""
    ends = np.array([NormalDist().inv_cdf(quantile) for quantile in _quantiles(0)]) / RANGE_SIGMAS
    ends[WITH_HOSTS] = 0.0
    errors: Array = np.where(ends < 0, low, high) ** np.abs(ends)
    return errors


def play(
    offers: Sequence[Offer],
    timelines: Sequence[Timeline],
    backlogs: Sequence[Backlog],
    spread: tuple[float, float],
    rework_s: float,
) -> Draws:
    """Give each run to the lane that seems to end it first, as `share_out` does.

    A host shows its speed in its first run. `spread` is the estimate's range, as multiples of it. `rework_s` is the
    most work that a lost machine undoes.
    """
    gang = min(load.gpus for load in backlogs[0].placed)
    lanes = [len(timeline.lanes) // gang for timeline in timelines]
    slowness, setup, lost_s = (np.repeat(figures, lanes, axis=1) for figures in _luck(offers))
    begins_s = setup * np.repeat([timeline.begins_s for timeline in timelines], lanes)
    loads = [[*backlog.placed, backlog.rest] for backlog in backlogs]
    alone_s = np.repeat([[load.alone_s for load in row] for row in loads], lanes, axis=0).T
    takes_s = np.repeat([[load.takes_s * load.gpus / gang for load in row] for row in loads], lanes, axis=0).T
    errors, free_s, known = _errors(*spread), begins_s.copy(), np.ones_like(slowness)
    lane_ends_s, ends_s = np.zeros_like(free_s), np.zeros_like(errors)
    # A machine leaves when its own work is over, and so takes up only the runs that are lost before then.
    stays_s, last_cut_s = np.zeros_like(free_s), np.zeros_like(errors)

    for alone, takes in zip(alone_s[:-1], takes_s[:-1], strict=True):
        rows, left, since_s = np.arange(len(errors)), errors, np.zeros_like(errors)
        while rows.size:  # the draws in which the run still needs a machine
            starts_s = np.maximum(free_s[rows], since_s[:, None])
            seems_s = np.where(
                starts_s < lost_s[rows], starts_s + left[:, None] * takes * known[rows], np.inf
            )
            lane, has_none = seems_s.argmin(axis=1), np.isinf(seems_s.min(axis=1))
            at = rows, lane
            start_s, share = np.maximum(free_s[at], since_s), left * slowness[at]
            end_s = np.maximum(
                start_s + share * takes[lane], np.maximum(begins_s[at], since_s) + share * alone[lane]
            )
            free_s[at], known[at] = free_s[at] + share * takes[lane], slowness[at]
            lane_ends_s[at] = np.maximum(lane_ends_s[at], end_s)
            stays_s[at] = np.maximum(stays_s[at], end_s * (since_s == 0))
            last_cut_s[rows] = np.maximum(last_cut_s[rows], since_s - _TAKEOVER_S)
            is_cut = (end_s > lost_s[at]) & ~has_none
            ends_s[rows] = np.maximum(ends_s[rows], np.where(has_none, np.inf, end_s * ~is_cut))
            saved = np.clip((lost_s[at] - rework_s - start_s).clip(0) / (end_s - start_s + 1e-9), 0, 1)
            rows, left, since_s = rows[is_cut], (left * (1 - saved))[is_cut], lost_s[at][is_cut] + _TAKEOVER_S

    if takes_s[-1].all():  # the lanes are filled to one level with the rest
        until_s, rates = lost_s - np.minimum(rework_s, alone_s[-1] / 2), 1 / (takes_s[-1] * slowness)
        level_s = np.zeros_like(errors)
        step_s = most_s = free_s.max(axis=1) + errors / rates.min(axis=1)
        for _ in range(24):
            level_s, step_s = level_s + step_s, np.abs(step_s) / 2
            done = ((np.minimum(level_s[:, None], until_s) - free_s).clip(0) * rates).sum(axis=1)
            step_s = np.where(done < errors, step_s, -step_s)
        ends_s = np.maximum(ends_s, np.where(level_s > most_s, np.inf, level_s))
        lane_ends_s, stays_s = (np.maximum(times_s, level_s[:, None]) for times_s in (lane_ends_s, stays_s))
    ends_s[np.minimum(stays_s, lost_s).max(axis=1) < last_cut_s + 1e-3] = np.inf
    firsts = np.cumsum([0, *lanes[:-1]])
    work_ends_s, lost_s = np.maximum.reduceat(lane_ends_s, firsts, axis=1), lost_s[:, firsts]
    return Draws(ends_s, np.minimum(work_ends_s, lost_s), lost_s < work_ends_s)
