"""What was rented, and whether it was given back.

A lease has two journals in the sweep folder: the laptop's and the machine's. The master copy of the laptop's
lies under the user's home, where every command finds it, whatever became of the sweep folder.

The leases of a fleet are open side by side, and draw their money from its funds in instalments.

A sweep on SSH hosts has a lease too, which is free: it has no price and no limit, and its release ends only processes.
"""

import shutil
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any

from sweeper.offer import Offer
from sweeper.store import jsonl, schema
from sweeper.store.folder import Folder

LAPTOP, WANDB = "laptop", "wandb"  # the places for results that are not buckets
SSH = "ssh"  # what a free lease has in place of a cloud
NOT_ENDED = "could not be told to end sweeper's processes"
HEAD_DIED = "The controller's host was restarted, or sweeper's job there was killed."
_LEAVING_S = 30.0  # what a machine that releases itself is taken to bill after its last word
_SILENCE_S = 360.0  # how long after its last upload a machine that vanished may have been there


class Ending(StrEnum):
    """Why a lease was released, where it was not a failed launch. The values are part of the folder's format."""

    FINISHED = "finished"
    STOPPED = "stopped"
    DISCARDED = "discarded"
    INTERRUPTED = "interrupted"
    GONE = "it was gone"
    OVERDUE = "it was overdue"
    SETUP_FAILED = "its set-up failed"
    CUT_SHORT = "its launch was cut short"
    KILLED = "sweeper was killed during the launch"
    ABANDONED = "its bench was killed"
    FOREIGN = "it was rented from elsewhere"
    NOT_NEEDED = "the sweep was over before it was ready"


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


@dataclass
class Lease:
    id: str  # also the cluster's name at the provider
    folder: Folder
    ordered: float
    offer: Offer
    limit: float  # when the money would be spent
    boot_by: float
    setup_s: float
    results: str  # LAPTOP, WANDB or a bucket URL
    checkpoints_every_s: float
    rented: float | None = None  # the provider was asked
    refused: str = ""  # why it gave nothing
    launched: float | None = None  # its set-up was submitted
    ready: float | None = None  # it was seen to be set up, and from here on needs no laptop
    proof: str = ""  # the kind of key with which it saw itself at its provider
    cancelled: bool = False  # its release has begun
    released: float | None = None  # the provider confirmed that it is gone
    exact: bool = False  # it was there until then. Otherwise nobody saw it go, and its end is an estimate
    reason: str = ""  # an Ending, or in words why its launch failed
    collected: bool = False  # all that can be had of its results is in the sweep folder
    # The rest is what the machine has reported, as far as it has been mirrored.
    heard: float | None = None
    bytes_out: int = 0
    ended: bool = False  # its controller is over
    why: str = ""  # if the controller did not end by itself
    waiting: str = ""  # why it waits to be pulled
    left: float | None = None  # its results were safe, and it began to release itself
    warnings: list[str] = field(default_factory=list)
    # Only a fleet's leases have these. Their `limit` is when one alone would have spent the whole fleet's money.
    fleet: FleetTerms | None = None
    paid_until: float = 0.0  # when the money that it holds would be spent, as far as is known here
    lapsed: bool = False  # that time had come when the funds were last read, so it has released itself
    halting: str = ""  # why its job has asked the controller to stop
    halting_as: str = ""  # and the outcome to record for that
    # Only a free lease has these.
    hosts: list[jsonl.Record] = field(default_factory=list)  # as in `sweeper.hosts`
    borrowed: list[str] = field(default_factory=list)  # the names of those on which anything was started
    head: str = ""  # the name of the one that runs the controller
    link: str = ""  # the address and port at which the others reach it
    lost: bool = False  # its head was found to be dead
    troubles: dict[str, str] = field(default_factory=dict)  # what the laptop last found wrong, by host
    joined: list[str] = field(default_factory=list)  # the other hosts that the head has in its Ray

    @property
    def is_free(self) -> bool:
        return self.offer.cloud == SSH

    @property
    def not_ended(self) -> list[str]:
        """Return the hosts that did not answer when it was released."""
        return [name for name, trouble in self.troubles.items() if trouble.startswith(NOT_ENDED)]

    @property
    def name(self) -> str:
        """Return what to call the machine that holds its results."""
        return self.head or self.id

    @property
    def usd_per_hour(self) -> float:
        return self.offer.usd_per_hour

    @property
    def start(self) -> float | None:
        """Return when its bill began, if it did. The machine's copy of the journal predates the renting."""
        if self.refused and not self.exact:  # with `exact`, a machine turned up all the same
            return None
        return self.rented or (self.heard and self.ordered)

    def end(self, now: float) -> float:
        """Return when its bill ended, or in doubt the latest time that it can have."""
        if self.released and self.exact:
            return self.released
        last_word = self.heard or 0.0  # one that cannot release itself goes on saying so, past its limit too
        limit = self.paid_until if self.lapsed else self.limit
        latest = min(self.released or now, max(limit, last_word + _LEAVING_S))
        if self.left:
            return min(latest, last_word + _LEAVING_S)
        # A fleet's machine may have been there, and cut off from the bucket, for as long as its money lasted.
        if not self.collected or self.fleet or (self.launched and self.results == LAPTOP):
            return latest
        if self.heard:
            return min(latest, self.heard + _SILENCE_S)
        return min(latest, (self.launched + self.setup_s if self.launched else self.boot_by) + _SILENCE_S)

    @property
    def traffic_usd(self) -> float:
        downloads_usd = self.offer.usd_to_start if self.start else 0.0
        return downloads_usd + self.bytes_out / 1e9 * self.offer.usd_per_gb_out

    def usd(self, now: float) -> float:
        hours = max(0.0, self.end(now) - self.start) / 3600 if self.start else 0.0
        return hours * self.usd_per_hour + self.traffic_usd

    def is_working(self, now: float) -> bool:
        return not (self.released or self.cancelled or self.ended or self.lapsed) and now < self.limit

    def usd_until(self, t: float) -> float:
        """Return the most that it can have billed by this time, without its outgoing traffic."""
        return self.offer.usd_to_start + (t - self.ordered) / 3600 * self.usd_per_hour

    def lasts_until(self, usd: float) -> float:
        return self.ordered + (usd - self.offer.usd_to_start) / self.usd_per_hour * 3600

    @property
    def vanished(self) -> bool:
        """Return whether it went away before its sweep was over, and not by our doing."""
        return bool(self.launched and self.released) and not (self.exact or self.ended)

    def is_overdue(self, now: float) -> bool:
        """Return whether it should be gone by now, and nobody has confirmed that."""
        over = self.cancelled or self.left or now > (self.limit if self.launched else self.boot_by)
        return not self.released and bool(over)

    @property
    def title(self) -> str:
        if self.is_free:
            names = [host["name"] for host in self.hosts]
            return ", ".join([name for name in names if name in self.borrowed] or names)
        offer = self.offer
        shape = offer.shape if offer.card else f"{offer.machines} × {offer.instance}".removeprefix("1 × ")
        return f"{shape}{' (spot)' if offer.spot else ''} on {offer.cloud} in {offer.region}"


def user_dir() -> Path:
    """Return the user's folder of leases. No variable moves it, as a lease must be found from every shell."""
    return Path.home() / ".sweeper"


def private_dir(lease_id: str) -> Path:
    """Return the folder for what must not lie in a sweep folder. It exists while the lease is open."""
    return user_dir() / "open" / lease_id


def _master(lease_id: str) -> Path:
    return user_dir() / "leases" / f"{lease_id}.jsonl"


def is_ours(lease: Lease) -> bool:
    """Return whether this user rented it on this computer. A sweep folder may have been copied from another."""
    return _master(lease.id).exists()


def order(lease_id: str, folder: Folder, **terms: Any) -> Lease:
    user_dir().mkdir(mode=0o700, exist_ok=True)
    private_dir(lease_id).mkdir(mode=0o700, parents=True)
    _append(_master(lease_id), "ordered", {"folder": str(folder.path), **terms})
    _copy_to(folder, lease_id)
    return get(lease_id, folder)


def write(lease: Lease, event: str, **values: Any) -> Lease:
    """Add to the laptop's journal, and return the lease as it now stands."""
    _append(_master(lease.id) if is_ours(lease) else lease.folder.lease(lease.id), event, values)
    _copy_to(lease.folder, lease.id)
    if event == "released":
        shutil.rmtree(private_dir(lease.id), ignore_errors=True)
    return get(lease.id, lease.folder)


def report(folder: Folder, lease_id: str, event: str, **values: Any) -> None:
    """Add to the machine's journal. A full disk must not keep the machine from going down."""
    with suppress(OSError):
        _append(folder.lease_report(lease_id), event, values)


def get(lease_id: str, folder: Folder | None = None) -> Lease:
    lease = _read(lease_id, folder)
    if lease is None:
        raise LookupError(lease_id)
    return lease


def of_sweep(folder: Folder) -> list[Lease]:
    """Return a sweep's leases, oldest first."""
    names = (path.stem for path in folder.leases.glob("*.jsonl") if "." not in path.stem)
    return sorted(filter(None, (_read(name, folder) for name in names)), key=lambda lease: lease.ordered)


def unsettled(folder: Folder) -> list[Lease]:
    """Return the leases that may be billing, or whose results are not home yet, oldest first."""
    found = {lease.id: lease for lease in (*of_sweep(folder), *open_of_user()) if lease.folder == folder}
    return [lease for lease in found.values() if not (lease.released and lease.collected)]


def open_of_user() -> list[Lease]:
    """Return the leases that may be billing, whatever their folder."""
    found = filter(None, (_read(path.name, None) for path in sorted(user_dir().glob("open/*/"))))
    return [lease for lease in found if not (lease.released or lease.is_free)]


def of_fleet(folder: Folder, fleet: FleetTerms) -> list[Lease]:
    return [lease for lease in of_sweep(folder) if lease.fleet == fleet]


def working(rented: Sequence[Lease], now: float, silence_s: float) -> list[Lease]:
    """Return the leases whose machines are at work or being set up.

    One that has fallen `silence_s` behind the rest of its fleet is taken for lost. That goes by the newest news
    and not by the time, since a copy that is merely old says nothing against any machine.
    """
    newest = max((lease.heard or 0.0 for lease in rented), default=0.0)

    def is_silent(lease: Lease) -> bool:
        return bool(lease.fleet) and newest > (lease.heard or lease.boot_by + lease.setup_s) + silence_s

    return [lease for lease in rented if lease.is_working(now) and not is_silent(lease)]


def spent_usd(folder: Folder, now: float) -> float:
    return sum(lease.usd(now) for lease in of_sweep(folder))


def _append(path: Path, event: str, values: dict[str, Any]) -> None:
    journal = jsonl.Appender(path)
    try:
        journal.append({"event": event, "t": time.time(), **values}, durable=True)
    finally:
        journal.close()


def _copy_to(folder: Folder, lease_id: str) -> None:
    # A sweep folder that is gone, full or read-only must not stand in the way of a release.
    with suppress(OSError):
        if folder.exists():
            jsonl.swap_in(folder.lease(lease_id), _master(lease_id).read_bytes())


def _read(lease_id: str, folder: Folder | None) -> Lease | None:
    events = jsonl.read(_master(lease_id)) or (jsonl.read(folder.lease(lease_id)) if folder else [])
    if not events or events[0].get("event") != "ordered":
        return None
    first: jsonl.Record = events[0] | {"offer": schema.offer_from(events[0]["offer"])}
    terms = ("offer", "limit", "boot_by", "setup_s", "results", "checkpoints_every_s")
    lease = Lease(
        lease_id, folder or Folder(Path(first["folder"])), first["t"], *(first[key] for key in terms)
    )
    lease.hosts, lease.paid_until = first.get("hosts", []), first.get("paid_until", lease.limit)
    lease.fleet = schema.known(FleetTerms, first["fleet"], schema.FLEET) if first.get("fleet") else None
    for event in events[1:]:
        _fold_laptop(lease, event)
    with suppress(OSError):
        for event in jsonl.read(lease.folder.lease_report(lease_id)):
            _fold_machine(lease, event)
        funds = jsonl.read_json(lease.folder.funds(lease.fleet.start)) if lease.fleet else None
        if funds and lease_id in funds["held"]:
            lease.paid_until = lease.lasts_until(funds["held"][lease_id])
            lease.lapsed = funds["t"] > lease.paid_until
    return lease


def _fold_laptop(lease: Lease, event: jsonl.Record) -> None:
    match event["event"]:
        case "rented":
            lease.rented, lease.refused = event["t"] if lease.refused else lease.rented or event["t"], ""
        case "refused":
            lease.refused = event["why"]
        case "launched":
            lease.launched, lease.head, lease.link = event["t"], event.get("head", ""), event.get("link", "")
        case "borrowed" if event["name"] not in lease.borrowed:
            lease.borrowed.append(event["name"])
        case "lost":
            lease.lost = True
        case "host":
            lease.troubles[event["name"]] = event["trouble"]
        case "ready":
            lease.ready, lease.proof = event["t"], event["note"]
        case "cancelled":
            lease.cancelled = True
        case "released" if not lease.released:
            lease.released, lease.exact, lease.reason = event["t"], event["exact"], event["reason"]
        case "collected":
            lease.collected = True


def _fold_machine(lease: Lease, event: jsonl.Record) -> None:
    lease.heard, lease.bytes_out = event["t"], event.get("bytes_out", lease.bytes_out)
    match event["event"]:
        case "beat":
            lease.joined = event.get("joined", [])
        case "ended":
            lease.ended, lease.why = True, event["why"]
        case "waiting":
            lease.waiting = event["why"]
        case "left":
            lease.left, lease.waiting = event["t"], ""
        case "halting":
            lease.halting, lease.halting_as = event["why"], event["outcome"]
        case "rejoined":
            lease.halting = lease.halting_as = lease.waiting = ""
        case "warning":
            lease.warnings.append(event["text"])
