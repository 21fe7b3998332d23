"""Reads how a fleet stands from a copy of its sweep folder, for its machines and the laptop to decide by."""

from collections.abc import Collection
from dataclasses import replace
from statistics import median

from sweeper.model import Measurement, State
from sweeper.offer import Offer
from sweeper.offers.ranking import SETUP_S
from sweeper.offers.work import peak_tflops
from sweeper.schedule.fleet import Peer
from sweeper.schedule.paces import Paces
from sweeper.store.journal import Attempt
from sweeper.store.leases import FleetTerms, Lease
from sweeper.store.results import Results

_MOST_MACHINES = 2  # a run that has been on more is not moved again
_SOON_S = 60.0  # a machine that is late is taken to be ready in this time


class FleetView:
    def __init__(self, results: Results, fleet: FleetTerms, now: float) -> None:
        self._results, self._history, self._now = results, results.history, now
        self.leases = {lease.id: lease for lease in results.leases if lease.fleet == fleet}
        self.left_usd = fleet.usd - sum(lease.usd(self._now) for lease in self.leases.values())
        measured: dict[str, list[Measurement]] = {name: [] for name in self.leases}
        ready: dict[str, float] = {}
        for _, session in sorted(self._history.sessions.items()):
            if session.lease and session.lease in measured:
                measured[session.lease] += session.measurements.values()
                for span in (span for span in session.spans if span.ready):
                    ready.setdefault(session.lease, (span.ready or 0.0) - self.leases[session.lease].ordered)
        self._ready, self.setup_s = set(ready), median(ready.values()) if ready else SETUP_S
        tflops = {name: self._tflops(lease.offer) for name, lease in self.leases.items()}
        on_gpus = any(lease.offer.card for lease in self.leases.values())
        self.paces = Paces({run.id: run.run for run in results.runs}, tflops, measured, on_gpus)
        leaving = {one.lease for one in results.present if one.outcome or one.live.get("stopping")}
        working = [one for one in results.working if one.id in self.leases and one.id not in leaving]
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

    def is_unsettled(self, gone: Collection[str]) -> bool:
        """Say whether a machine that is silent, or has chosen to leave, has a run whose end is in no journal yet."""
        return self._has_orphans or any(peer.running for peer in self.peers if peer.id in gone)

    def _tflops(self, offer: Offer) -> float:
        speed = offer.host.speed if offer.host else 1.0
        return peak_tflops(offer.card, self._results.settings["resources"]["bf16"]) * speed

    def candidate(self, name: str, offer: Offer) -> Peer:
        """Return a machine that would be rented now, or that is being set up."""
        lease = self.leases.get(name)
        ready_in_s = max(_SOON_S, self.setup_s - (self._now - lease.ordered if lease else 0.0))
        load, lanes = self.paces.on(name, self._tflops(offer)), offer.gpus or max(1, int(offer.cores))
        return Peer(name, offer.usd_per_hour, offer.spot, lanes, load, ready_in_s=ready_in_s)

    def _peer(self, lease: Lease) -> Peer:
        peer, running, movable = self.candidate(lease.id, lease.offer), {}, set()
        for attempt in self._running[lease.id]:
            live = self._history.sessions[attempt.session].live.get("attempts", {}).get(attempt.run_id, {})
            if live.get("total"):
                running[attempt.run_id] = 1 - min((live["finished"] or 0) / live["total"], 1.0)
            else:
                taken = self._history.seconds(attempt) / peer.load(attempt.run_id).alone_s
                running[attempt.run_id] = max(0.1, 1 - taken)
            machines = {
                self._history.sessions[one.session].lease for one in self._history.attempts[attempt.run_id]
            }
            if live.get("resumable") and len(machines & self.leases.keys()) <= _MOST_MACHINES:
                movable.add(attempt.run_id)
        is_ready = lease.id in self._ready
        return replace(
            peer, running=running, movable=frozenset(movable), ready_in_s=peer.ready_in_s * (not is_ready)
        )
