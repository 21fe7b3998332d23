"""Renting through SkyPilot. Its SDK and its clouds' clients run in processes of their own, which can be timed out.

sweeper has its own SkyPilot server, with its own state and port. So it cannot touch the user's other clusters,
and its plugin is in force even when the user has a server running.
"""

import fcntl
import json
import os
import re
import shlex
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from sweeper import processes, programs
from sweeper.backends.cloud import lease_guard
from sweeper.backends.cloud.providers import accounts, direct, runpod
from sweeper.backends.cloud.providers.rest import Boot, InstanceStatus, NotRented
from sweeper.backends.cloud.providers.skypilot import cluster_record
from sweeper.backends.cloud.providers.skypilot.cluster_record import Cluster, api_of
from sweeper.backends.remote.connection import Remote
from sweeper.backends.remote.provider import BadHost, CloudUnusable, NoAnswer, NotLaunched, Unsuitable
from sweeper.offers import bad_hosts
from sweeper.store import jsonl, leases
from sweeper.store.remote.lease import Lease
from sweeper.waiting import wait_until

# In a lease's private folder.
TASK = "task.json"
PREPARED, FAILURE = "prepared.json", "failure.json"
SSH_CONFIG = "ssh"
LAUNCHING, RENTING = "launching.lock", "renting.lock"

ANY_REGION = (
    "anywhere"  # what SkyPilot is told on RunPod and Vast, where sweeper's own client places the machine
)
SERVER_IN_USE = "in-use.lock"  # in the server's folder; it ends soon after the last holder lets go
IMAGES = {"vast": "vastai/base:0.0.2", "runpod": "runpod/base:1.0.2-ubuntu2204"}  # SkyPilot's defaults
SET_UPS = 4  # at once. Each takes a client process and a worker of the server

_OF_A_BUCKET = (
    "AWS_ENDPOINT_URL",
    "AWS_ACCESS_KEY",
    "AWS_SECRET_",
    "AWS_SESSION_",
    "AWS_REGION",
    "AWS_DEFAULT_REGION",
)
_CALL_S = 150
_SILENT_S = 20 * 60
_CANCEL_S = 60
_NO_STOCK = re.compile("capacity|quota", re.IGNORECASE)
_SSH_OPTIONS = (
    "BatchMode=yes",
    "ConnectTimeout=15",
    "ServerAliveInterval=5",
    "ServerAliveCountMax=4",
    "LogLevel=ERROR",
)


def server_dir() -> Path:
    return leases.user_dir() / "skypilot"


def environment() -> dict[str, str]:
    plugins = server_dir() / "plugins.yaml"
    jsonl.write_json(
        plugins, {"plugins": [{"class": "sweeper.backends.cloud.providers.skypilot.plugin.Plugin"}]}
    )
    catalogs, ours = Path.home() / ".sky" / "catalogs", server_dir() / ".sky" / "catalogs"
    for directory in (catalogs, ours.parent):
        directory.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError):
        ours.symlink_to(catalogs)  # the prices that the user agreed to
    port = 26580 + os.getuid() % 1000 * 2
    return (accounts.QUIET | dict(os.environ)) | {
        "SKY_RUNTIME_DIR": str(server_dir()),
        "SKYPILOT_API_SERVER_LOCAL_PORT": str(port),
        "SKYPILOT_API_SERVER_ENDPOINT": f"http://127.0.0.1:{port}",
        "SKYPILOT_SERVER_PLUGINS_CONFIG": str(plugins),
        "PYTHONUNBUFFERED": "1",
    }


@contextmanager
def locked(path: Path, kind: int = fcntl.LOCK_EX) -> Iterator[None]:
    with open(path, "a") as file:
        fcntl.flock(file, kind)
        yield


def is_locked(path: Path) -> bool:
    try:
        with locked(path, fcntl.LOCK_EX | fcntl.LOCK_NB):
            return False
    except BlockingIOError:
        return True
    except FileNotFoundError:
        return False


def plain(text: object) -> str:
    """Return text without colours, and without the key that some providers' errors quote in a URL."""
    text = re.sub(r"\x1b\[[0-9;?]*[a-zA-Z]", "", str(text))
    return re.sub(r"(?i)(api_?key=|Bearer )[^\s&'\"]+", r"\1<hidden>", text)


def ssh_command(lease: Lease) -> str:
    return shlex.join(["ssh", "-F", str(leases.private_dir(lease.id) / SSH_CONFIG), lease.id])


class SkyPilot:
    def __init__(self) -> None:
        self._guard = lease_guard.LaunchGuard()
        self._preparing, self._set_ups = threading.Lock(), threading.Semaphore(SET_UPS)
        self._prepared: dict[str, jsonl.Record] = {}  # by cloud

    def launch(self, lease: Lease, task: dict[str, Any]) -> None:
        """Rent in this thread where sweeper has a client, and then have SkyPilot set the machine up in its turn."""
        self._guard.add(lease)
        jsonl.write_json(leases.private_dir(lease.id) / TASK, task)
        server_dir().mkdir(exist_ok=True)
        with locked(server_dir() / SERVER_IN_USE, fcntl.LOCK_SH):
            with self._preparing:
                if (cloud := lease.offer.cloud) not in self._prepared:
                    _request("prepare", lease)
                    if not (found := jsonl.read_json(leases.private_dir(lease.id) / PREPARED)):
                        raise _failure(lease)
                    self._prepared[cloud] = found
            if cloud in direct.APIS:
                _rent(lease, task, **self._prepared[cloud])
            with self._turn(lease):
                _request("launch", lease)
        if not leases.reread(lease).launched:
            raise _failure(lease)

    @contextmanager
    def _turn(self, lease: Lease) -> Iterator[None]:
        """Wait for room among the set-ups. A machine whose time is running out goes ahead without."""
        latest = lease.ordered + (lease.boot_by - lease.ordered) * cluster_record.BOOT_SHARE
        while not (has_room := self._set_ups.acquire(timeout=0.5)):
            if time.time() > latest or leases.reread(lease).cancelled:
                break
        try:
            yield
        finally:
            if has_room:
                self._set_ups.release()

    def is_alive(self, lease: Lease) -> bool:
        if lease.offer.cloud not in direct.APIS:
            return _ask("alive", lease)
        cluster = Cluster.of(lease.id)
        status = direct.head_status(api_of(lease), cluster.name, cluster.ids)
        # A host that reboots or loses its network goes silent, and may hold the only copy of the results.
        since = (cluster.silent_since or time.time()) if status is InstanceStatus.SILENT else None
        if since != cluster.silent_since:
            replace(cluster, silent_since=since).save(lease.id)
        return (
            time.time() - since < _SILENT_S
            if since
            else status in (InstanceStatus.BOOTING, InstanceStatus.RUNNING)
        )

    def is_deleted(self, lease: Lease) -> bool:
        if lease.offer.cloud not in direct.APIS:
            return _ask("deleted", lease)
        cluster = Cluster.of(lease.id)
        return direct.head_status(api_of(lease), cluster.name, cluster.ids) is InstanceStatus.GONE

    def terminate(self, lease: Lease) -> bool:
        locks = [leases.private_dir(lease.id) / name for name in (LAUNCHING, RENTING)]
        busy = not wait_until(lambda: not any(map(is_locked, locks)), _CANCEL_S, 0.2)
        lease = leases.reread(lease)
        # A request that was answered with an error may still have gone through.
        asked = bool(lease.rented) and not _NO_STOCK.search(lease.refused)
        found = asked and not lease.released and _terminate(lease)
        if busy:
            raise NoAnswer("its launch is still under way")
        return found

    def remote(self, lease: Lease) -> Remote:
        options = [word for option in _SSH_OPTIONS for word in ("-o", option)]
        workers = [f"{lease.id}-worker{number}" for number in range(1, lease.offer.machines)]
        return Remote(
            ["ssh", "-C", "-F", str(leases.private_dir(lease.id) / SSH_CONFIG), *options],
            [lease.id, *workers],
            lease.id,
        )


def most_launches(cloud: str) -> int:
    """Return how many launches may be under way. More would only bill while they wait to be set up."""
    return 3 * SET_UPS if cloud in direct.APIS else SET_UPS


def _rent(lease: Lease, task: dict[str, Any], suffix: str, public_key: str) -> None:
    offer = lease.offer
    image = task["resources"].get("image_id") or IMAGES.get(offer.cloud, "")
    boot = Boot(public_key, str(image).removeprefix("docker:"), max(0.0, lease.boot_by - time.time()))
    try:
        with ExitStack() as stack:
            with suppress(FileNotFoundError):  # it has been released, so it rents nothing
                stack.enter_context(locked(leases.private_dir(lease.id) / RENTING))
            cluster_record.rent(lease, lease.id + suffix, boot)
    except NoAnswer as error:  # its key has gone
        raise CloudUnusable(str(error)) from None
    except NotRented as error:
        if error.avoid_days and offer.host:
            bad_hosts.remember(offer.host.machine_id, error.reason, error.avoid_days)
        if error.reason == direct.NO_ADDRESS and runpod.is_community(offer):
            # RunPod's API cannot ask for a host that has one, so the next would be another gamble.
            raise Unsuitable(error.reason, runpod.is_community) from None
        raise (CloudUnusable if error.of_account else NotLaunched)(error.reason) from None


def _request(step: str, lease: Lease) -> None:
    """Run one of SkyPilot's steps in a process, which ends soon after the lease is cancelled."""
    if leases.reread(lease).cancelled:
        raise NotLaunched("it was released")
    with open(leases.private_dir(lease.id) / "launch.log", "a+", errors="replace") as log:
        process = subprocess.Popen(
            [*_module("launch", lease), step],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            **_place(),
            start_new_session=True,
        )
        try:
            process.wait(max(0.0, lease.boot_by - time.time()))
        except subprocess.TimeoutExpired:
            raise _failure(lease, "it did not boot within sweeper.cloud.boot_timeout") from None
        finally:
            log.seek(0)
            lease.folder.lease_log(lease.id, "launch").write_text(plain(log.read()))


def _failure(lease: Lease, why: str = "the launch was cut short") -> NotLaunched:
    """Return why SkyPilot failed. A host is to blame only if SkyPilot got as far as its machine."""
    failure = jsonl.read_json(leases.private_dir(lease.id) / FAILURE) or {"why": why}
    if failure.get("cloud"):
        return CloudUnusable(failure["why"])
    with suppress(NoAnswer):
        if Cluster.of(lease.id).head and not leases.reread(lease).cancelled:
            return BadHost(failure["why"])
    return NotLaunched(failure["why"])


def _module(name: str, lease: Lease) -> list[str]:
    return programs.command(f"cloud-{name}", lease.id)


def _place() -> dict[str, Any]:
    """Return where SkyPilot's processes run. In the project they would read its .sky.yaml and import its files."""
    env = environment()
    # With an endpoint, the keys are for a bucket that is not at AWS, and EC2 must not be asked with them.
    if "AWS_ENDPOINT_URL" in env:
        env = {name: value for name, value in env.items() if not name.startswith(_OF_A_BUCKET)}
    return {"env": env, "cwd": server_dir()}


def _terminate(lease: Lease) -> bool:
    if lease.offer.cloud not in direct.APIS:
        return _ask("terminate", lease)
    cluster = Cluster.of(lease.id)
    return direct.terminate(
        api_of(lease), cluster.name, cluster.ids, len(cluster.ids) == lease.offer.machines
    )


def _ask(question: str, lease: Lease) -> bool:
    try:
        said = processes.output(
            [*_module("machines", lease), question], _CALL_S, **_place(), start_new_session=True
        )
    except processes.Failed as error:
        raise NoAnswer(plain(error)) from None
    return bool(json.loads(said.splitlines()[-1]))
