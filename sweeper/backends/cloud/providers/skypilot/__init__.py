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
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from sweeper import processes, programs
from sweeper.backends.cloud.providers import accounts, direct, runpod
from sweeper.backends.cloud.providers.rest import Status
from sweeper.backends.cloud.providers.skypilot.cluster_record import Cluster, api_of
from sweeper.backends.remote.connection import Remote
from sweeper.backends.remote.payload import VARIABLES
from sweeper.backends.remote.provider import BadHost, CloudUnusable, NoAnswer, NotLaunched, Unsuitable
from sweeper.store import jsonl, leases
from sweeper.store.remote.lease import Lease
from sweeper.waiting import wait_until

# In a lease's private folder.
TASK = "task.json"
FAILURE = "failure.json"
SSH_CONFIG = "ssh"
LAUNCHING, RENTING = "launching.lock", "renting.lock"

ANY_REGION = (
    "anywhere"  # what SkyPilot is told on RunPod and Vast, where sweeper's own client places the machine
)
SERVER_IN_USE = "in-use.lock"  # in the server's folder; it ends soon after the last holder lets go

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
        self._launchers: list[subprocess.Popen[bytes]] = []  # to let go of one would close its input

    def launch(self, lease: Lease, task: dict[str, Any]) -> None:
        private = leases.private_dir(lease.id)
        jsonl.write_json(private / TASK, task)
        with open(private / "launch.log", "a+", errors="replace") as log:
            # It has a session of its own, and releases the lease if its input closes before it is done.
            process = subprocess.Popen(
                _module("launch", lease),
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                **_place(lease),
                start_new_session=True,
            )
            self._launchers.append(process)
            try:
                process.wait(max(0.0, lease.boot_by - time.time()))
            except subprocess.TimeoutExpired:
                kind = BadHost if leases.reread(lease).start else NotLaunched
                raise kind("it did not boot within sweeper.cloud.boot_timeout") from None
            finally:
                log.seek(0)
                lease.folder.lease_log(lease.id, "launch").write_text(plain(log.read()))
        if not (lease := leases.reread(lease)).launched:
            failure = jsonl.read_json(private / FAILURE) or {"why": "the launch was cut short"}
            if failure.get("cloud"):
                raise CloudUnusable(failure["why"])
            if failure["why"] == direct.NO_ADDRESS and runpod.is_community(lease.offer):
                # RunPod's API cannot ask for a host that has one, so the next would be another gamble.
                raise Unsuitable(failure["why"], runpod.is_community)
            raise (BadHost if lease.start and not lease.cancelled else NotLaunched)(failure["why"])

    def is_alive(self, lease: Lease) -> bool:
        if lease.offer.cloud not in direct.APIS:
            return _ask("alive", lease)
        cluster = Cluster.of(lease.id)
        status = direct.head_status(api_of(lease), cluster.name, cluster.ids)
        # A host that reboots or loses its network goes silent, and may hold the only copy of the results.
        since = (cluster.silent_since or time.time()) if status is Status.SILENT else None
        if since != cluster.silent_since:
            replace(cluster, silent_since=since).save(lease.id)
        return time.time() - since < _SILENT_S if since else status in (Status.BOOTING, Status.RUNNING)

    def is_deleted(self, lease: Lease) -> bool:
        if lease.offer.cloud not in direct.APIS:
            return _ask("deleted", lease)
        cluster = Cluster.of(lease.id)
        return direct.head_status(api_of(lease), cluster.name, cluster.ids) is Status.GONE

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


def _module(name: str, lease: Lease) -> list[str]:
    return programs.command(f"cloud-{name}", lease.id)


def _place(lease: Lease) -> dict[str, Any]:
    """Return where SkyPilot's processes run. In the project they would read its .sky.yaml and import its files."""
    env = environment()
    sent = (jsonl.read_json(leases.private_dir(lease.id) / VARIABLES) or {}).get("names", [])
    # These keys are for a bucket that is not at AWS, and EC2 must not be asked with them.
    if "AWS_ENDPOINT_URL" in sent:
        env = {name: value for name, value in env.items() if not (name in sent and name.startswith("AWS_"))}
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
            [*_module("machines", lease), question], _CALL_S, **_place(lease), start_new_session=True
        )
    except processes.Failed as error:
        raise NoAnswer(plain(error)) from None
    return bool(json.loads(said.splitlines()[-1]))
