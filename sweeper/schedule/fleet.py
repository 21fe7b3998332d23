"""Makes a fleet's choices: which machine takes a run, which stays, and which is worth adding. It has no clock.

Nothing is assigned ahead. Each machine plays the rest of the sweep forward from what it can see, with every run going
to the GPU that would finish it first, and acts only on its own part of that.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

PLACED = 48  # This many of the longest runs are placed one by one. The rest are spread evenly.
MOVE_S = 180.0  # to save a run, upload its checkpoint, and download it elsewhere
_FASTER = 1.1  # speeds that differ by less are noise
_LATER, _LATER_S = 1.02, 60.0  # a run that ends this much after all the others decides when the sweep ends
_WORTH_A_MOVE, _WORTH_A_MOVE_S = 0.85, 120.0
_WORTH_A_CHANGE = 0.9
_WAVE_SLACK = 0.1


class Load(NamedTuple):
    alone_s: float  # with a GPU to itself
    takes_s: float  # its part of a GPU's time
    in_waves: bool = False  # the number of slots limits it, so a last run alone takes as long as a full set


class Queue(NamedTuple):
    """Describes one machine to `share_out`."""

    begins_s: float
    # This says when each GPU, or each core of a machine without one, will have done what it has.
    free_s: Sequence[float]
    ends_s: float  # when the last of that is over
    placed: Sequence[Load]  # of the longest runs here, in the order that all the queues share
    rest: Load  # a typical one of the other runs, with the `takes_s` of them all


class Shares(NamedTuple):
    ends_s: list[float]  # of each machine's work; 0 for one that has none
    owners: list[int]  # of the placed runs


def _end(queue: Queue, free_s: float, load: Load) -> float:
    busy_s = free_s + load.takes_s - queue.begins_s
    rounds = max(1, math.ceil(busy_s / load.alone_s - _WAVE_SLACK)) if load.in_waves else 1
    return queue.begins_s + max(busy_s, rounds * load.alone_s)


def share_out(queues: Sequence[Queue]) -> Shares:
    free, ends, owners = [sorted(one.free_s) for one in queues], [one.ends_s for one in queues], []
    for loads in zip(*(one.placed for one in queues), strict=True):
        end, _, owner = min(
            (_end(one, lanes[0], load), lanes[0], at)
            for at, (one, lanes, load) in enumerate(zip(queues, free, loads, strict=True))
        )
        free[owner][0] += loads[owner].takes_s
        free[owner].sort()
        ends[owner] = max(ends[owner], end)
        owners.append(owner)
    lanes = sorted(
        (t, one.rest.takes_s, at) for at, one in enumerate(queues) if one.rest.takes_s for t in free[at]
    )
    rate, done, level = 0.0, 1.0, math.inf
    for t, takes_s, _ in lanes:  # fill the emptiest GPUs until all the rest is done
        if t < level:
            rate, done = rate + 1 / takes_s, done + t / takes_s
            level = done / rate
    for t, _, at in lanes:
        if t < level:
            rest = queues[at].rest
            tail_s = rest.alone_s / 2 if rest.in_waves else 0.0
            ends[at] = max(ends[at], level + tail_s, queues[at].begins_s + rest.alone_s)
    return Shares(ends, owners)


@dataclass(frozen=True)
class Peer:
    """Is one machine of a fleet, or one that could be added to it."""

    id: str
    usd_per_hour: float
    spot: bool
    lanes: int  # its GPUs, or the cores of a machine without one
    load: Callable[[str], Load]  # of a whole run there, by its id
    running: Mapping[str, float] = field(default_factory=dict)  # the share of each that is left
    movable: frozenset[str] = frozenset()  # those of them that could go on elsewhere
    ready_in_s: float = 0.0  # above 0 while it is being set up

    def left(self, run_id: str, share: float) -> Load:
        whole = self.load(run_id)
        return Load(whole.alone_s * share, whole.takes_s * share)

    def queue(self, waiting: Sequence[tuple[str, float]] = ()) -> Queue:
        free, ends_s = [self.ready_in_s] * self.lanes, 0.0
        for load in sorted((self.left(*one) for one in self.running.items()), reverse=True):
            free[0] += load.takes_s
            ends_s = max(ends_s, free[0], load.alone_s)
            free.sort()
        loads = [self.left(*one) for one in waiting[:PLACED]]
        sample = [self.left(*one) for one in waiting[PLACED :: max(1, len(waiting) // PLACED)]]
        each = [sum(column) / len(sample) for column in zip(*sample, strict=True)] if sample else [0.0, 0.0]
        return Queue(self.ready_in_s, free, ends_s, loads, Load(each[0], each[1] * len(waiting[PLACED:])))


class Outlook:
    """Plays the rest of the sweep forward on these machines. `waiting` has the share of each run that is left."""

    def __init__(self, peers: Sequence[Peer], waiting: Mapping[str, float]) -> None:
        self.peers, self.waiting = peers, waiting
        order = sorted(waiting.items(), key=lambda one: (-peers[0].left(*one).alone_s, one[0]))
        self._queues = {peer.id: peer.queue(order) for peer in peers}
        shares = share_out(list(self._queues.values()))
        self._owners = {run_id: peers[at] for (run_id, _), at in zip(order, shares.owners, strict=False)}
        self.seconds = max(shares.ends_s)
        self.usd = sum(peer.usd_per_hour * end / 3600 for peer, end in zip(peers, shares.ends_s, strict=True))

    def leaves_to_another(self, me: Peer, run_id: str) -> bool:
        """Say whether a waiting run would decide the sweep's end here, and a faster machine would get to it in time."""
        if (owner := self._owners.get(run_id)) is None:
            return False
        here, queue = me.left(run_id, self.waiting[run_id]), self._queues[me.id]
        is_slower = me.load(run_id).alone_s > owner.load(run_id).alone_s * _FASTER
        return is_slower and _end(queue, min(queue.free_s), here) > self.seconds * _LATER + _LATER_S

    def hand_over(self) -> tuple[Peer, str, Peer] | None:
        """Return the machine that will end last, a run of its, and an idle machine that would finish that sooner."""
        last = max(self.peers, key=lambda peer: (self._queues[peer.id].ends_s, peer.id))
        idle = [peer for peer in self.peers if not peer.running and not peer.ready_in_s]
        if self.waiting or not idle or not last.movable:
            return None
        run_id = max(sorted(last.movable), key=lambda one: last.left(one, last.running[one]).alone_s)
        there_s, _, target = min(
            (peer.left(run_id, last.running[run_id]).alone_s, peer.id, peer) for peer in idle
        )
        rest = replace(last, running={one: left for one, left in last.running.items() if one != run_id})
        now_s, then_s = self._queues[last.id].ends_s, max(MOVE_S + there_s, rest.queue().ends_s)
        return (
            (last, run_id, target) if then_s < min(now_s * _WORTH_A_MOVE, now_s - _WORTH_A_MOVE_S) else None
        )

    def needs_a_guard(self, me: Peer) -> bool:
        """Say whether an idle machine is to stay, because spot machines could lose their runs with nobody to go on.

        It protects what the runs on them cost from start to end, and does not wait for longer than that is worth.
        """
        others = [peer for peer in self.peers if peer is not me and not peer.ready_in_s]
        if not all(peer.spot for peer in others) or (me.spot and len(others) > 1):
            return False
        protects = 0.0
        for peer in others:
            runs = dict.fromkeys(peer.running, 1.0)
            whole_s = replace(peer, running=runs).queue().ends_s if runs else 0.0
            protects += peer.usd_per_hour * max(whole_s, self.seconds if self.waiting else 0.0)
        return 0 < me.usd_per_hour * self.seconds <= protects


class Change(NamedTuple):
    add: Peer
    retire: Peer | None
    is_for_deadline: bool


def best_change(
    now: Outlook,
    candidates: Iterable[Peer],
    fits: Callable[[Sequence[Peer]], bool],
    left_usd: float,
    within_s: float = math.inf,
) -> Change | None:
    """Return a machine to add, and perhaps a slow one to give back for it, if that is clearly cheaper or more timely.

    When the sweep would end after `within_s`, only machines on demand are considered.
    """
    is_late = now.seconds > within_s
    ready = [peer for peer in now.peers if not peer.ready_in_s]
    # Only the machine that gives least for its price is worth replacing, and only if its runs can move.
    sample = next(iter([*now.waiting, *(one for peer in ready for one in peer.running)]), None)
    worst = max(
        ready, key=lambda peer: peer.usd_per_hour * peer.load(sample or "").takes_s / peer.lanes, default=None
    )
    # The laptop may go off before the new machine is there, so the old one goes first only if another could go on for
    # it. Otherwise the new one is just added, and must be fast enough to be handed the old one's run.
    is_covered = any(peer is not worst and peer.queue().ends_s > 2 * MOVE_S for peer in ready)
    can_go = worst and worst.movable == set(worst.running)
    can_go = can_go and (is_covered or (not now.waiting and worst and len(worst.running) == 1))
    options: list[tuple[tuple[float, float], Change]] = []
    for new in (one for one in candidates if sample and not (is_late and one.spot)):
        for old in (None, *([worst] if can_go else [])):
            peers = [*(peer for peer in now.peers if peer is not old), new]
            if not fits(peers if is_covered else [*now.peers, new]):
                continue
            then = Outlook(peers, {**now.waiting, **(old.running if old else {})})
            seconds = then.seconds + (MOVE_S if old else 0.0)
            usd = then.usd + (old.usd_per_hour * MOVE_S / 3600 if old else 0.0)
            if is_late:
                pays = (
                    seconds < max(within_s, now.seconds * _WORTH_A_CHANGE) and seconds < now.seconds - MOVE_S
                )
            else:
                pays = usd < now.usd * _WORTH_A_CHANGE and seconds <= within_s
            if old and not is_covered:
                pays = pays and seconds < now.seconds * _WORTH_A_MOVE
            if pays and usd <= left_usd:
                change = Change(new, old if is_covered else None, is_late)
                options.append(((max(seconds, within_s) if is_late else 0.0, usd), change))
    return min(options, key=lambda option: option[0])[1] if options else None
