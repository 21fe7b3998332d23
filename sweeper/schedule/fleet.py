"""Makes a fleet's choices: which machine takes a run, and which is worth adding. It has no clock.

Nothing is assigned ahead. Each machine plays the rest of the sweep forward from what it can see, with every run going
to the GPU that would finish it first, and acts only on its own part of that.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from sweeper.schedule.timeline import PLACED, Backlog, Load, Timeline, share_out

MOVE_S = 180.0  # to save a run, upload its checkpoint, and download it elsewhere
_FASTER = 1.1  # speeds that differ by less are noise
_LATER, _LATER_S = 1.02, 60.0  # a run that ends this much after all the others decides when the sweep ends
_WORTH_A_CHANGE = 0.9


@dataclass(frozen=True)
class Peer:
    """Describes one machine of a fleet, or one that could be added to it."""

    id: str
    usd_per_hour: float
    spot: bool
    lanes: int  # its GPUs, or 1 without any
    load: Callable[[str], Load]  # of a whole run there, by its id
    running: Mapping[str, float] = field(default_factory=dict)  # the share of each that is left
    movable: frozenset[str] = frozenset()  # those of them that could go on elsewhere
    ready_in_s: float = 0.0  # above 0 while it is being set up

    def left(self, run_id: str, share: float) -> Load:
        return self.load(run_id).times(share)

    def timeline(self) -> Timeline:
        """Return the machine with the runs that it has. They have all begun, so they come in no waves."""
        loads = (self.left(*running)._replace(in_waves=False) for running in self.running.items())
        return Timeline(self.lanes, self.ready_in_s, sorted(loads, reverse=True))

    def backlog(self, waiting: Sequence[tuple[str, float]]) -> Backlog:
        """Return the loads of the waiting runs, which come longest first. A sample stands for the shorter ones."""
        placed, rest = waiting[:PLACED], waiting[PLACED:]
        sample = rest[:: max(1, len(waiting) // PLACED)]
        loads: list[tuple[Load, float]] = [(self.left(*run), 1) for run in placed]
        return Backlog.of(loads + [(self.left(*run), len(rest) / len(sample)) for run in sample])


class Outlook:
    """Plays the rest of the sweep forward on these machines. `waiting` has the share of each run that is left."""

    def __init__(self, peers: Sequence[Peer], waiting: Mapping[str, float]) -> None:
        self.peers, self.waiting = peers, waiting
        order = sorted(waiting.items(), key=lambda one: (-peers[0].left(*one).alone_s, one[0]))
        self._timelines = {peer.id: peer.timeline() for peer in peers}
        shares = share_out(list(self._timelines.values()), [peer.backlog(order) for peer in peers])
        self._owners = {run_id: peers[at] for (run_id, _), at in zip(order, shares.owners, strict=False)}
        self.seconds = max(shares.ends_s)
        self.usd = sum(peer.usd_per_hour * end / 3600 for peer, end in zip(peers, shares.ends_s, strict=True))

    def leaves_to_another(self, me: Peer, run_id: str) -> bool:
        """Say whether a waiting run would decide the sweep's end here, and a faster machine would get to it in time."""
        if (owner := self._owners.get(run_id)) is None:
            return False
        ends_here_s = self._timelines[me.id].end_of(me.left(run_id, self.waiting[run_id]))
        is_slower = me.load(run_id).alone_s > owner.load(run_id).alone_s * _FASTER
        return is_slower and ends_here_s > self.seconds * _LATER + _LATER_S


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

    When the sweep would end after `within_s`, only machines on demand are considered. The laptop may go off at any
    time, so no change gives up a machine on demand for a spot one, or saves money by ending later.
    """
    is_late = now.seconds > within_s
    ready = [peer for peer in now.peers if not peer.ready_in_s]
    sample = next(iter([*now.waiting, *(run_id for peer in ready for run_id in peer.running)]), None)
    if sample is None:
        return None
    # Only the machine that gives least for its price is worth replacing, and only if its runs can move.
    worst = max(
        ready, key=lambda peer: peer.usd_per_hour * peer.load(sample).takes_s / peer.lanes, default=None
    )
    # The laptop may go off before the new machine is there, so another must be able to go on for the old one.
    is_covered = any(peer is not worst and peer.timeline().ends_s > 2 * MOVE_S for peer in ready)
    to_retire = [None, worst] if worst and is_covered and worst.movable == set(worst.running) else [None]
    options: list[tuple[tuple[float, float], Change]] = []
    for new in (peer for peer in candidates if not (is_late and peer.spot)):
        for old in (peer for peer in to_retire if not peer or peer.spot or not new.spot):
            peers = [*(peer for peer in now.peers if peer is not old), new]
            if not fits(peers):
                continue
            then = Outlook(peers, {**now.waiting, **(old.running if old else {})})
            seconds = then.seconds + (MOVE_S if old else 0.0)
            usd = then.usd + (old.usd_per_hour * MOVE_S / 3600 if old else 0.0)
            if is_late:
                pays = seconds < min(max(within_s, now.seconds * _WORTH_A_CHANGE), now.seconds - MOVE_S)
            else:
                pays = usd < now.usd * _WORTH_A_CHANGE and seconds <= min(
                    within_s, now.seconds * _LATER + MOVE_S
                )
            if pays and usd <= left_usd:
                change = Change(new, old, is_late)
                options.append(((max(seconds, within_s) if is_late else 0.0, usd), change))
    return min(options, key=lambda option: option[0])[1] if options else None
