"""Borrows machines that the user can reach by SSH. They are free and not ours, so a release ends only processes.

One of a lease's hosts, the head, runs the controller and holds the sweep folder. The others join its Ray.
"""

import hashlib
import json
import math
import os
import platform
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from sweeper.backends.remote.connection import Remote, Unreachable
from sweeper.backends.remote.provider import NoAnswer, NotLaunched
from sweeper.backends.ssh.connection import Connection, Refused
from sweeper.backends.ssh.survey import Survey
from sweeper.errors import Unfinished
from sweeper.store import leases, steering
from sweeper.store.folder import Folder
from sweeper.store.remote.hosts import NOT_ENDED, SSH, HostSet
from sweeper.store.remote.job import LAPTOP

_SETUP_S, _START_S = 3600, 400
_AT_ONCE = 8
_KEEPER_S = 10


def project_archive(lease: HostSet) -> Path:
    """Return the file that every host gets. It is kept for those that turn up late."""
    return leases.private_dir(lease.id) / "project.tar"


def keeper_lock(lease: HostSet) -> FileLock:
    return FileLock(leases.private_dir(lease.id) / "keeper.lock")


def write_down(folder: Folder, found: Sequence[Survey], gpus: int, checkpoints_every_s: float) -> HostSet:
    """Journal these hosts. The format is a lease's, with an offer that says only their folder and GPUs."""
    unknown = dict.fromkeys(("gpu_memory_gib", "cores", "memory_gib", "disk_gib"), 0)
    where = {"cloud": SSH, "region": "", "instance": _folder_name(folder), "machines": len(found)}
    lease = leases.order_as(
        HostSet,
        f"sweeper-{os.urandom(4).hex()}",
        folder,
        offer={**where, "card": None, "gpus": gpus, **unknown, "spot": False, "usd_per_hour": 0.0},
        limit=math.inf,
        boot_by=math.inf,
        setup_s=_SETUP_S,
        results=LAPTOP,
        checkpoints_every_s=checkpoints_every_s,
        hosts=[one.host.model_dump() for one in found],
    )
    for one in found:
        record(lease, one.host.name, one.problem)
    return lease


def _folder_name(folder: Folder) -> str:
    """Name the sweep's folder on the hosts. Its later leases get the same, and so reuse the environment."""
    leases.user_dir().mkdir(mode=0o700, exist_ok=True)
    computer = leases.user_dir() / "computer"  # a laptop's host name changes with its network
    with suppress(FileExistsError), open(computer, "x") as file:
        file.write(os.urandom(8).hex())
    digest = hashlib.sha256(computer.read_bytes() + os.fsencode(folder.path)).hexdigest()[:8]
    return f"{re.sub(r'[^A-Za-z0-9_]+', '-', folder.path.name).strip('-')[:40] or 'sweep'}-{digest}"


def others(lease: HostSet) -> list[str]:
    return [host["name"] for host in lease.hosts if host["name"] != lease.head]


def set_up(lease: HostSet, found: Survey) -> str:
    """Send the project, and build or reuse the environment. Return what to tell the user, or raise NotLaunched."""
    host = Connection(lease, found.host.name)
    host.upload(project_archive(lease))
    if leases.write(lease, "borrowed", name=host.name).cancelled:
        raise NotLaunched("is no longer needed")
    gpus = ",".join(gpu.id for gpu in found.machine.gpus)
    driver = json.dumps(found.driver) if found.driver else ""
    said = host.call("set_up", platform.python_version(), gpus, driver, timeout_s=_SETUP_S)
    outcome, _, details = said.partition("\n")
    if outcome not in ("built", "reused"):
        raise NotLaunched(f"could not be set up:\n{details}")
    return f"{'has built its' if outcome == 'built' else 'reuses its'} environment. {details}".strip()


def join(lease: HostSet, name: str) -> tuple[str, str]:
    """Start a host's job unless it runs. Return its state, and what is wrong if it has not joined the head."""
    address = next(host["address"] for host in lease.hosts if host["name"] == name)
    words = [f"--head={lease.link}", f"--name={name}", *[f"--address={address}"] * bool(address)]
    state, _, details = Connection(lease, name).call("start", *words, timeout_s=_START_S).partition(" ")
    if state == "apart" or (state == "over" and _still_leads(lease)):
        return state, (
            f"cannot reach {lease.head} at {lease.link}: {details}. Hosts must reach one another on any port. "
            f"If that is the wrong address, give {lease.head} its `address` in sweeper.hosts"
        )
    return state, f"could not join: {details}" if state == "failed" else ""


def _still_leads(lease: HostSet) -> bool:
    with suppress(Unreachable):
        return "runs" in Connection(lease, lease.head).look()
    return False


def record(lease: HostSet, name: str, trouble: str) -> None:
    """Journal what is wrong with a host, or that nothing is any more."""
    if leases.reread(lease).troubles.get(name, "") != trouble:
        leases.write(lease, "host", name=name, trouble=trouble)


def end_processes(lease: HostSet, names: list[str]) -> None:
    """End the lease's processes on these hosts, and journal those that could not be told."""

    def end(name: str) -> None:
        # Until the results are home, the hosts keep their copies.
        pulled = lease.collected and lease.machine.waiting
        try:
            Connection(lease, name).call("end", "pulled" if pulled else "")
        except Unreachable as error:
            record(lease, name, f"{NOT_ENDED}: {error}")
        else:
            if name in lease.not_ended:
                record(lease, name, "")

    with ThreadPoolExecutor(_AT_ONCE) as pool:
        list(pool.map(end, names))


class Hosts:
    def __init__(self, gives_up: bool) -> None:
        """Only with `gives_up` is a head ever taken for dead. A command that just looks must not end a lease."""
        self._gives_up = gives_up

    def launch(self, lease: HostSet, task: dict[str, Any]) -> None:
        """Start the controller on the host `head`, which is set up, with the sweep folder in `archive`."""
        host = Connection(lease, task["head"])
        host.upload(task["archive"])
        words = [f"--address={task['address']}"] * (len(lease.hosts) > 1)
        said = host.call("start", *words, timeout_s=_START_S)
        state, _, details = said.partition(" ")
        if state not in ("leading", "over"):
            raise NotLaunched(f"could not start the controller: {details or state}")
        leases.write(lease, "launched", head=host.name, link=details)

    def is_alive(self, lease: HostSet) -> bool:
        """Return whether the head is there. Before it answers no, it brings home the other hosts' copy.

        The head is dead if it has lost its files, or if neither this computer nor any host that once joined it
        gets through to it. With no such witness, it may be this computer that is cut off.
        """
        if lease.cancelled:
            return False
        if not self._gives_up:
            raise NoAnswer
        with ThreadPoolExecutor(_AT_ONCE) as pool:
            looks = dict(zip(lease.borrowed, pool.map(partial(_look, lease), lease.borrowed), strict=True))
        head = looks.pop(lease.head)
        rest = {name: look for name, look in looks.items() if look}
        if head or (head is None and any("head" in look for look in rest.values())):
            return True
        if head is None and not any("joined" in look for look in rest.values()):
            raise NoAnswer
        # A copy that lacks a `redo` would bring back what that set aside.
        redos = steering.Steering(lease.folder).redos.values()
        requests = max((int(each[-1].name.partition("-")[0]) for each in redos), default=0)
        if copies := [
            (look["copied"], name)
            for name, look in rest.items()
            if look["copied"] and look["requests"] >= requests
        ]:
            try:
                with Connection(lease, max(copies)[1]).remote().mirror(lease) as receiver:
                    receiver.pull(heavy=True, may_be_older=True)
            except EOFError:
                raise NoAnswer from None
        if not leases.reread(lease).cancelled:  # or it is only another command's release that we see
            leases.write(lease, "lost")
        return False

    def is_deleted(self, lease: HostSet) -> bool:
        return False

    def terminate(self, lease: HostSet) -> bool:
        """End sweeper's processes on every host that answers. Those on the others end when they miss the head."""
        with suppress(Timeout, OSError), keeper_lock(lease).acquire(_KEEPER_S):
            pass  # the keeper has seen that the lease is cancelled, and starts nothing more
        lease = leases.reread(lease)
        end_processes(lease, lease.borrowed)
        return bool(lease.machine.ended)

    def remote(self, lease: HostSet) -> Remote:
        return Connection(lease, lease.head).remote()


def _look(lease: HostSet, name: str) -> dict[str, int] | None:
    try:
        return Connection(lease, name).look()
    except Unreachable as error:
        if isinstance(error, Refused) and name == lease.head:
            raise Unfinished(
                f"{name} cannot be reached: {error}\nThe sweep may still be running there. "
                f"To go on without its newest results: sweeper down {lease.folder.name} --discard"
            ) from None
        return None
