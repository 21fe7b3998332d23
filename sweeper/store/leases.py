"""Reads and writes what was rented or borrowed, and whether it was given back.

A lease has two journals in the sweep folder: the laptop's and the machine's. The master copy of the laptop's
lies under the user's home, where every command finds it, whatever became of the sweep folder. A set of SSH hosts
has the same two journals, in the same places.
"""

import shutil
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from sweeper.store import jsonl, schema
from sweeper.store.folder import Folder
from sweeper.store.remote.hosts import SSH, HostSet
from sweeper.store.remote.job import RemoteJob
from sweeper.store.remote.lease import FleetTerms, Lease

_Job = TypeVar("_Job", bound=RemoteJob)


def user_dir() -> Path:
    """Return the user's folder of leases. No variable moves it, as a lease must be found from every shell."""
    return Path.home() / ".sweeper"


def private_dir(lease_id: str) -> Path:
    """Return the folder for what must not lie in a sweep folder. It exists while the lease is open."""
    return user_dir() / "open" / lease_id


def _master(lease_id: str) -> Path:
    return user_dir() / "leases" / f"{lease_id}.jsonl"


def is_ours(job: RemoteJob) -> bool:
    """Return whether this user ordered it on this computer. A sweep folder may have been copied from another."""
    return _master(job.id).exists()


def order(lease_id: str, folder: Folder, **terms: Any) -> Lease:
    return order_as(Lease, lease_id, folder, **terms)


def order_as(kind: type[_Job], job_id: str, folder: Folder, **terms: Any) -> _Job:
    user_dir().mkdir(mode=0o700, exist_ok=True)
    private_dir(job_id).mkdir(mode=0o700, parents=True)
    _append(_master(job_id), "ordered", {"folder": str(folder.path), **terms})
    _copy_to(folder, job_id)
    return get_as(kind, job_id, folder)


def write(job: _Job, event: str, **values: Any) -> _Job:
    """Add to the laptop's journal, and return the job as it now stands."""
    _append(_master(job.id) if is_ours(job) else job.folder.lease(job.id), event, values)
    _copy_to(job.folder, job.id)
    if event == "released":
        shutil.rmtree(private_dir(job.id), ignore_errors=True)
    return reread(job)


def report(folder: Folder, lease_id: str, event: str, **values: Any) -> None:
    """Add to the machine's journal. A full disk must not keep the machine from going down."""
    with suppress(OSError):
        _append(folder.lease_report(lease_id), event, values)


def get(lease_id: str, folder: Folder | None = None) -> Lease:
    return get_as(Lease, lease_id, folder)


def get_as(kind: type[_Job], job_id: str, folder: Folder | None = None) -> _Job:
    if not isinstance(job := _read(job_id, folder), kind):
        raise LookupError(job_id)
    return job


def reread(job: _Job) -> _Job:
    return get_as(type(job), job.id, job.folder)


def remote_jobs(folder: Folder) -> list[RemoteJob]:
    """Return a sweep's leases and sets of hosts, oldest first."""
    names = (path.stem for path in folder.leases.glob("*.jsonl") if "." not in path.stem)
    return sorted(filter(None, (_read(name, folder) for name in names)), key=lambda job: job.ordered)


def of_sweep(folder: Folder) -> list[Lease]:
    """Return a sweep's leases, oldest first."""
    return [job for job in remote_jobs(folder) if isinstance(job, Lease)]


def of_trials(folder: Folder) -> list[Lease]:
    """Return the leases of the trials that a sweep has paid for. They count in its cap and its bill."""
    return [lease for trial in folder.trials() for lease in of_sweep(trial)]


def unsettled(folder: Folder) -> list[RemoteJob]:
    """Return the jobs that may be at work or billing, or whose results are not home yet, oldest first."""
    found: dict[str, RemoteJob] = {}
    with suppress(OSError):  # an open lease is known without its folder
        found = {job.id: job for job in remote_jobs(folder)}
    found |= {lease.id: lease for lease in open_of_user() if lease.folder == folder}
    return [job for job in found.values() if not (job.released and job.collected)]


def open_of_user() -> list[Lease]:
    """Return the leases that may be billing, whatever their folder."""
    found = (_read(path.name, None) for path in sorted(user_dir().glob("open/*/")))
    return [job for job in found if isinstance(job, Lease) and not job.released]


def of_fleet(folder: Folder, fleet: FleetTerms) -> list[Lease]:
    return [lease for lease in of_sweep(folder) if lease.fleet == fleet]


def working(jobs: Sequence[RemoteJob], now: float, silence_s: float) -> list[RemoteJob]:
    """Return the jobs whose machines are at work or being set up.

    One that has fallen `silence_s` behind the rest of its fleet is taken for lost. That goes by the newest news
    and not by the time, since a copy that is merely old says nothing against any machine.
    """
    newest = max((job.machine.heard or 0.0 for job in jobs), default=0.0)

    def is_silent(job: RemoteJob) -> bool:
        if not (isinstance(job, Lease) and job.fleet):
            return False
        return newest > (job.machine.heard or job.boot_by + job.setup_s) + silence_s

    return [job for job in jobs if job.is_working(now) and not is_silent(job)]


def spent_usd(folder: Folder, now: float) -> float:
    return sum(lease.usd(now) for lease in (*of_sweep(folder), *of_trials(folder)))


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


def _read(job_id: str, folder: Folder | None) -> RemoteJob | None:
    events = jsonl.read(_master(job_id)) or (jsonl.read(folder.lease(job_id)) if folder else [])
    if not events or events[0].get("event") != "ordered":
        return None
    job = _as_ordered(job_id, folder or Folder(Path(events[0]["folder"])), events[0])
    for event in events[1:]:
        job.add(event)
    with suppress(OSError):
        for event in jsonl.read(job.folder.lease_report(job_id)):
            job.machine.add(event)
        if isinstance(job, Lease) and job.fleet:
            funds = jsonl.read_json(job.folder.funds(job.fleet.start))
            if funds and job_id in funds["held"]:
                job.paid_until = job.lasts_until(funds["held"][job_id])
                job.lapsed = funds["t"] > job.paid_until
    return job


def _as_ordered(job_id: str, folder: Folder, order: jsonl.Record) -> RemoteJob:
    common = {key: order[key] for key in ("results", "checkpoints_every_s")}
    common |= {"id": job_id, "folder": folder, "ordered": order["t"]}
    if (offer := order["offer"])["cloud"] == SSH:
        return HostSet(
            **common, hosts=order["hosts"], directory=offer["instance"], takes_gpus=bool(offer["gpus"])
        )
    return Lease(
        **common,
        **{key: order[key] for key in ("limit", "boot_by", "setup_s")},
        offer=schema.offer_from(offer),
        paid_until=order.get("paid_until") or order["limit"],
        fleet=schema.known(FleetTerms, order["fleet"], schema.FLEET) if order.get("fleet") else None,
    )
