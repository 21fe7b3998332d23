"""Defines a lease, and works out its bill.

The leases of a fleet are open side by side, and draw their money from its funds in instalments.
"""

from dataclasses import dataclass

from sweeper.offer import Offer
from sweeper.store.jsonl import Record
from sweeper.store.remote.job import LAPTOP, RemoteJob, Usage

_LEAVING_S = 30.0  # what a machine that releases itself is taken to bill after its last word
_SILENCE_S = 360.0  # how long after its last upload a machine that vanished may have been there


@dataclass(frozen=True)
class FleetTerms:
    """Holds what all the leases of a fleet have in common."""

    start: str  # the name of the start that their workers share, which also names the fleet
    usd: float  # the cap on all of them together
    usd_per_hour: float  # of the fleet as it was planned
    began: float
    est_hours: float | None = None
    est_usd: float | None = None
    basis: str = "unknown"


@dataclass(kw_only=True)
class Lease(RemoteJob):
    offer: Offer
    limit: float  # when the money would be spent. In a fleet: when this one alone would have spent all of it
    boot_by: float
    setup_s: float
    rented: float | None = None  # the provider was asked
    refused: str = ""  # why it gave nothing
    proof: str = ""  # the kind of key with which it saw itself at its provider
    fleet: FleetTerms | None = None
    paid_until: float = 0.0  # when the money that it holds would be spent, as far as is known here
    lapsed: bool = False  # that time had come when the funds were last read, so it has released itself

    def add(self, event: Record) -> None:
        super().add(event)
        match event["event"]:
            case "rented":
                self.rented, self.refused = event["t"] if self.refused else self.rented or event["t"], ""
            case "refused":
                self.refused = event["why"]
            case "ready":
                self.proof = event["note"]

    @property
    def usd_per_hour(self) -> float:
        return self.offer.usd_per_hour

    @property
    def start(self) -> float | None:
        """Return when its bill began, if it did. The machine's copy of the journal predates the renting."""
        if self.refused and not self.exact:  # with `exact`, a machine turned up all the same
            return None
        return self.rented or (self.machine.heard and self.ordered)

    def end(self, now: float) -> float:
        """Return when its bill ended, or in doubt the latest time that it can have."""
        if self.released and self.exact:
            return self.released
        last_word = (
            self.machine.heard or 0.0
        )  # one that cannot release itself goes on saying so, past its limit too
        limit = self.paid_until if self.lapsed else self.limit
        latest = min(self.released or now, max(limit, last_word + _LEAVING_S))
        if self.machine.left:
            return min(latest, last_word + _LEAVING_S)
        # A fleet's machine may have been there, and cut off from the bucket, for as long as its money lasted.
        if not self.collected or self.fleet or (self.launched and self.results == LAPTOP):
            return latest
        if self.machine.heard:
            return min(latest, self.machine.heard + _SILENCE_S)
        return min(latest, (self.launched + self.setup_s if self.launched else self.boot_by) + _SILENCE_S)

    def metered_usd(self, usage: Usage) -> float:
        """Return what this usage costs beyond `usd_to_start`, which the set-up's downloads are charged at least."""
        received_usd = max(0.0, usage.bytes_in / 1e9 * self.offer.usd_per_gb_in - self.offer.usd_to_start)
        return received_usd + usage.bytes_out / 1e9 * self.offer.usd_per_gb_out + usage.requests_usd

    @property
    def traffic_usd(self) -> float:
        downloads_usd = self.offer.usd_to_start if self.start else 0.0
        return downloads_usd + self.metered_usd(self.machine.usage._replace(requests_usd=0.0))

    def usd(self, now: float) -> float:
        hours = max(0.0, self.end(now) - self.start) / 3600 if self.start else 0.0
        return hours * self.usd_per_hour + self.traffic_usd + self.machine.usage.requests_usd

    def is_working(self, now: float) -> bool:
        return super().is_working(now) and not self.lapsed and now < self.limit

    def is_past_limit(self, now: float) -> bool:
        return now > self.limit

    def is_past_boot_time(self, now: float) -> bool:
        return now > self.boot_by

    def usd_until(self, t: float) -> float:
        """Return the most that it can have billed by this time, without what is metered."""
        return self.offer.usd_to_start + (t - self.ordered) / 3600 * self.usd_per_hour

    def lasts_until(self, usd: float) -> float:
        return self.ordered + (usd - self.offer.usd_to_start) / self.usd_per_hour * 3600

    @property
    def vanished(self) -> bool:
        """Return whether it went away before its sweep was over, and not by our doing."""
        return bool(self.launched and self.released) and not (self.exact or self.machine.ended)

    def is_overdue(self, now: float) -> bool:
        """Return whether it should be gone by now, and nobody has confirmed that."""
        over = self.cancelled or self.machine.left or now > (self.limit if self.launched else self.boot_by)
        return not self.released and bool(over)

    @property
    def title(self) -> str:
        offer = self.offer
        shape = offer.shape if offer.card else f"{offer.machines} × {offer.instance}".removeprefix("1 × ")
        return f"{shape}{' (spot)' if offer.spot else ''} on {offer.cloud} in {offer.region}"
