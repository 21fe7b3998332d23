"""Starts a Ray of our own across a lease's machines. It uses their private addresses and asks for a token.

On rented machines it runs beside SkyPilot's, on other ports, and no port is opened at the provider.
"""

import os
import shutil
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from sweeper import process_tree
from sweeper.backends.remote import node_paths
from sweeper.engine import hardware
from sweeper.engine.ray import cluster
from sweeper.errors import SweeperError
from sweeper.waiting import wait_until

PORT = 6390  # of the head, on rented machines
_PATIENCE_S = 120
_OBJECT_STORE_BYTES = 256 << 20  # by default Ray would take 30% of the host's memory


def is_up(head: str) -> bool:
    """Return whether the head answers. It counts as down only after a long silence."""

    def answers() -> bool:
        with suppress(OSError), socket.create_connection((head, PORT), timeout=5):
            return True
        return False

    return wait_until(answers, _PATIENCE_S, every_s=1)


def _command(address: str, home: Path, private: Path) -> tuple[list[str], dict[str, str]]:
    shutil.copy(home / node_paths.RAY_TOKEN, private / "token")
    env = cluster.ray_environment(private) | {"RAY_enable_worker_prestart": "0"}
    shape = [f"--num-gpus={len(hardware.visible_gpus())}", f"--node-ip-address={address}"]
    return [sys.executable, "-P", "-m", "ray.scripts.scripts", "start", "--disable-usage-stats", *shape], env


class NotStarted(Exception):
    pass


class SharedHostRay:
    """Is one machine's part of the Ray. Others may run theirs there, so it takes free ports, and ends with us."""

    def __init__(
        self, address: str, home: Path, head: str | None = None, dashboard: bool = False, port: int = 0
    ) -> None:
        """Join the Ray at `head`, or without one start the head. Raises NotStarted."""
        self._private = private = cluster.private_dir()
        try:
            command, env = _command(address, home, private)
        except SweeperError as error:
            raise NotStarted(str(error)) from None
        env |= {
            "RAY_enable_metrics_collection": "0",  # they would be served without the token
            "RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL": "minor",  # uv has no build of some patch releases
        }
        self.address = head or f"{address}:{port or cluster.free_port()}"
        self.variables = {name: value for name, value in env.items() if name.startswith("RAY_")}  # to join it
        self._vital = {"raylet"} if head else {"raylet", "gcs_server"}
        command += ["--block", f"--temp-dir={private}", f"--object-store-memory={_OBJECT_STORE_BYTES}"]
        command += ["--dashboard-agent-listen-port=0", "--min-worker-port=0", "--max-worker-port=0"]
        command.append("--include-log-monitor=false")  # it only sends the actors' output to the controller
        if head:
            command.append(f"--address={head}")
        else:
            command += [
                "--head",
                f"--port={self.address.rpartition(':')[2]}",
                f"--include-dashboard={dashboard}",
            ]
            command += ["--dashboard-host=127.0.0.1", f"--dashboard-port={cluster.free_port()}"]
            command += [
                f"--ray-client-server-port={cluster.free_port()}",
                *["--no-monitor"] * (not dashboard),
            ]
        with open(private / "start.log", "wb") as log:
            self._process = psutil.Popen(
                command, env=os.environ | env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        self._watched: list[psutil.Process] = []
        has_started = (private / "ray_current_cluster").exists  # the last thing that `ray start` writes
        wait_until(lambda: has_started() or self._process.poll() is not None, _PATIENCE_S)
        if not has_started():
            said = (private / "start.log").read_text(errors="replace").strip()
            print(said, flush=True)
            self.end()
            raise NotStarted(said.rpartition("\n")[2] or f"it took over {_PATIENCE_S} s.")
        with suppress(psutil.Error):
            self._watched = [child for child in self._process.children() if child.name() in self._vital]

    def died(self) -> bool:
        return len(self._watched) < len(self._vital) or not all(map(process_tree.is_alive, self._watched))

    def end(self) -> None:
        ours = [self._process, *self._watched]
        process_tree.end([*ours, *process_tree.descendants(*ours)])
        self._process.wait()
        shutil.rmtree(self._private, ignore_errors=True)
