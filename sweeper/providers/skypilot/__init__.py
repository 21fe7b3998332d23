"""The door to SkyPilot. Its SDK and its clouds' clients run in processes of their own, which can be timed out.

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
from pathlib import Path
from typing import Any

from sweeper import programs
from sweeper.lease.provider import BadHost, CloudUnusable, NoAnswer, NotLaunched
from sweeper.lease.remote import Remote
from sweeper.store import jsonl, leases
from sweeper.store.leases import Lease

# In a lease's private folder.
TASK = "task.json"
CLUSTER = "cluster.json"  # how to ask the provider about it; written before it is rented
FAILURE = "failure.json"
SSH_CONFIG = "ssh"
LAUNCHING, RENTING = "launching.lock", "renting.lock"

SERVER_IN_USE = "in-use.lock"  # in the server's folder; it ends soon after the last holder lets go

_CALL_S = 150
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
    jsonl.write_json(plugins, {"plugins": [{"class": "sweeper.providers.skypilot.plugin.Plugin"}]})
    catalogs, ours = Path.home() / ".sky" / "catalogs", server_dir() / ".sky" / "catalogs"
    for directory in (catalogs, ours.parent):
        directory.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError):
        ours.symlink_to(catalogs)  # the prices that the user agreed to
    port = 26580 + os.getuid() % 1000 * 2
    quiet = {"SKYPILOT_DISABLE_USAGE_COLLECTION": "1", "AWS_EC2_METADATA_DISABLED": "true"}
    return (quiet | dict(os.environ)) | {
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
    """Without colours, and without the key that some providers' errors quote in a URL."""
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
                **_place(),
                start_new_session=True,
            )
            self._launchers.append(process)
            try:
                process.wait(max(0.0, lease.boot_by - time.time()))
            except subprocess.TimeoutExpired:
                kind = BadHost if leases.get(lease.id, lease.folder).start else NotLaunched
                raise kind("it did not boot within sweeper.cloud.boot_timeout") from None
            finally:
                log.seek(0)
                lease.folder.lease_log(lease.id, "launch").write_text(plain(log.read()))
        if not (lease := leases.get(lease.id, lease.folder)).launched:
            failure = jsonl.read_json(private / FAILURE) or {"why": "the launch was cut short"}
            if failure.get("cloud"):
                raise CloudUnusable(failure["why"])
            raise (BadHost if lease.start and not lease.cancelled else NotLaunched)(failure["why"])

    def is_alive(self, lease: Lease) -> bool:
        return _ask("alive", lease)

    def terminate(self, lease: Lease) -> bool:
        private, give_up = leases.private_dir(lease.id), time.monotonic() + _CANCEL_S
        while (
            busy := any(is_locked(private / name) for name in (LAUNCHING, RENTING))
        ) and time.monotonic() < give_up:
            time.sleep(0.2)
        lease = leases.get(lease.id, lease.folder)
        # A request that was answered with an error may still have gone through.
        asked = bool(lease.rented) and not _NO_STOCK.search(lease.refused)
        found = asked and not lease.released and _ask("terminate", lease)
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


def _place() -> dict[str, Any]:
    """Not the project: SkyPilot would read a .sky.yaml there, and its server would import from it."""
    return {"env": environment(), "cwd": server_dir()}


def _ask(question: str, lease: Lease) -> bool:
    argv = [*_module("machines", lease), question]
    try:
        done = subprocess.run(
            argv,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=_CALL_S,
            **_place(),
            start_new_session=True,
        )
    except subprocess.TimeoutExpired:
        raise NoAnswer(f"{lease.offer.cloud} did not answer within {_CALL_S} s") from None
    if done.returncode:
        raise NoAnswer(plain(done.stderr).strip().rpartition("\n")[2])
    return bool(json.loads(done.stdout.splitlines()[-1]))
