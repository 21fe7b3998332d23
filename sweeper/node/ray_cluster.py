"""Starts a Ray of our own across a lease's machines, beside SkyPilot's and on other ports.

It uses their private addresses and asks for a token. No port is opened at the provider.
"""

import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

from sweeper.engine import cluster, hardware
from sweeper.lease import node_paths

_PORT = 6390
_PATIENCE_S = 120


def lead(address: str, home: Path, dashboard: bool) -> str:
    """Start the head, and set what this process's children need to join it. Returns its address."""
    private = cluster.private_dir()
    options = ["--head", f"--port={_PORT}", f"--temp-dir={private}", "--ray-client-server-port=10011"]
    env = _start(
        address, home, private, *options, f"--include-dashboard={dashboard}", "--dashboard-host=127.0.0.1"
    )
    os.environ.update({name: value for name, value in env.items() if name.startswith("RAY_")})
    return f"{address}:{_PORT}"


def join(head: str, address: str, home: Path) -> None:
    if is_up(head):
        _start(address, home, cluster.private_dir(), f"--address={head}:{_PORT}")


def is_up(head: str) -> bool:
    """Return whether the head answers. It counts as down only after a long silence."""
    give_up = time.monotonic() + _PATIENCE_S
    while time.monotonic() < give_up:
        try:
            socket.create_connection((head, _PORT), timeout=5).close()
            return True
        except OSError:
            time.sleep(1)
    return False


def _start(address: str, home: Path, private: Path, *options: str) -> dict[str, str]:
    shutil.copy(home / node_paths.RAY_TOKEN, private / "token")
    env = cluster.ray_environment(private) | {"RAY_enable_worker_prestart": "0"}
    ports = ["--dashboard-agent-listen-port=52366", "--min-worker-port=20000", "--max-worker-port=29999"]
    shape = [f"--num-gpus={len(hardware.visible_gpus())}", f"--node-ip-address={address}"]
    ray = [sys.executable, "-P", "-m", "ray.scripts.scripts", "start", "--disable-usage-stats"]
    subprocess.run(
        [*ray, *ports, *shape, *options], env=os.environ | env, check=True, timeout=2 * _PATIENCE_S
    )
    return env
