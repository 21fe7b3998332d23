"""Reads how a fleet stands from a copy of its sweep folder, for its machines and the laptop to decide by."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from statistics import median

from sweeper.model import State, Sweep
from sweeper.offer import Offer
from sweeper.offers.fleet_times import FleetTimes
from sweeper.offers.ranking import SETUP_S
from sweeper.schedule.fleet import Peer
from sweeper.settings import Settings
from sweeper.store.journal import Attempt
from sweeper.store.remote.lease import FleetTerms, Lease
from sweeper.store.results import Results

_MOST_MACHINES = 2  # a run that has been on more is not moved again
_RUNS_PER_NEWS = 200  # for each this many runs, one more measurement may wait to be taken in
_SOON_S = 60.0  # a machine that is late is taken to be ready in this time


class FleetView:
    """Holds a snapshot of a fleet. Pass the previous one as `since` to keep its run times until there is news."""

    def __init__(
        self, results: Results, fleet: FleetTerms, now: float, since: "FleetView | None" = None
    ) -> None:
        self._history, self._now = results.history, now
        self.leases = {lease.id: lease for lease in results.leases if lease.fleet == fleet}
        self.left_usd = fleet.usd - sum(lease.usd(self._now) for lease in self.leases.values())
        ready: dict[str, float] = {}
        for _, session in sorted(self._history.sessions.items()):
            for span in session.spans:
                if span.ready and session.lease in self.leases:
                    ready.setdefault(session.lease, span.ready - self.leases[session.lease].ordered)
        self._ready, self.setup_s = set(ready), median(ready.values()) if ready else SETUP_S
        self.times: FleetTimes = self._times(results, since)
        leaving = {one.lease for one in results.present if one.outcome or one.live.get("stopping")}
        working = [self.leases[one.id] for one in results.working if one.id in self.leases.keys() - leaving]
        self._running: dict[str | None, list[Attempt]] = {lease.id: [] for lease in working}
        self.waiting: dict[str, float] = {}  # the share of each run that is left
        self._has_orphans = False
        for run in results.remaining().to_do:
            last = run.attempts[-1] if run.attempts else None
            where = last and self._history.sessions[last.session].lease
            if last and run.state is State.RUNNING and where in self._running:
                self._running[where].append(last)
            else:
                self._has_orphans |= bool(last and last.ended is None and where in self.leases)
                self.waiting[run.id] = 1 - (last.progress if last and last.progress < 1 else 0.0)
        self.peers = [self._peer(lease) for lease in working]

    def _times(self, results: Results, since: "FleetView | None") -> FleetTimes:
        """Return the runs' times. A large sweep's take seconds to work out, so it waits for a batch of news."""
        runs, sessions = tuple(result.run for result in results.runs), self._history.sessions.values()
        offers = {lease.id: lease.offer for lease in self.leases.values()}
        self._inputs: object = results.settings, runs, offers
        self._seen: set[object] = {(one.name, seen) for one in sessions for seen in one.measurements.values()}
        if since and since._inputs == self._inputs:
            batch = min(len(runs) // _RUNS_PER_NEWS, len(since._seen) // 4)
            if len(self._seen - since._seen) <= batch:
                self._seen = since._seen
                return since.times
        sweep = Sweep("", "", Path(), Settings.from_stored(dict(results.settings)), (), runs)
        return FleetTimes(sweep, offers, sessions)

    def is_unsettled(self, gone: Collection[str]) -> bool:
        """Say whether a machine that is silent, or has chosen to leave, has a run whose end is in no journal yet."""
        return self._has_orphans or any(peer.running for peer in self.peers if peer.id in gone)

    def candidate(self, name: str, offer: Offer) -> Peer:
        """Return a machine that would be rented now, or that is being set up."""
        lease = self.leases.get(name)
        ready_in_s = max(_SOON_S, self.setup_s - (self._now - lease.ordered if lease else 0.0))
        load = self.times.on(name, offer)
        return Peer(name, offer.usd_per_hour, offer.spot, max(offer.gpus, 1), load, ready_in_s=ready_in_s)

    def _peer(self, lease: Lease) -> Peer:
        peer, running, movable = self.candidate(lease.id, lease.offer), {}, set()
        for attempt in self._running[lease.id]:
            live = self._history.sessions[attempt.session].live.get("attempts", {}).get(attempt.run_id, {})
            if live.get("total"):
                running[attempt.run_id] = 1 - min((live["finished"] or 0) / live["total"], 1.0)
            else:
                taken = self._history.seconds(attempt) / max(peer.load(attempt.run_id).alone_s, 1.0)
                running[attempt.run_id] = max(0.1, 1 - taken)
            machines = {
                self._history.sessions[one.session].lease for one in self._history.attempts[attempt.run_id]
            }
            if live.get("resumable") and len(machines & self.leases.keys()) <= _MOST_MACHINES:
                movable.add(attempt.run_id)
        ready_in_s = 0.0 if lease.id in self._ready else peer.ready_in_s
        return replace(peer, running=running, movable=frozenset(movable), ready_in_s=ready_in_s)
