"""Starts sweeper's internal programs by name: `python -m sweeper.programs NAME [ARGUMENT]...`.

The names are stable, and the modules behind them may move. That matters because a laptop starts some of them
on a rented machine, which keeps the release of sweeper that it was rented with.
"""

import os
import runpy
import sys
from collections.abc import Mapping
from pathlib import Path

SITE = Path(__file__).parent / "trial" / "site"  # goes on the PYTHONPATH of the user's commands
MODULES = {
    "controller": "sweeper.app.session",
    "cleanup": "sweeper.engine.cleanup",
    "fork-server": "sweeper.trial.fork_server",
    "attempt": "sweeper.trial.child",
    "mps-probe": "sweeper.trial.mps_client",
    "wandb-follower": "sweeper.tracking.follower",
    "wandb-artifact": "sweeper.tracking.artifact_worker",
    "bucket-check": "sweeper.sync.bucket",
    "lease-guard": "sweeper.app.lease_guard",
    "cloud-credentials": "sweeper.providers.skypilot.credentials",
    "cloud-launch": "sweeper.providers.skypilot.launch",
    "cloud-machines": "sweeper.providers.skypilot.machines",
    # These run on a rented machine.
    "node-job": "sweeper.node.job",
    "node-mirror": "sweeper.sync.stream",
    "node-bootcheck": "sweeper.node.bootcheck",
    "node-gpu-probe": "sweeper.node.gpu_probe",
    "node-gpu-speed": "sweeper.node.gpu_speed",
    "node-compiler": "sweeper.node.compiler",
    "node-install": "sweeper.node.install",
}


def command(name: str, *arguments: object) -> list[str]:
    """Return the command line that starts a program. `-P` keeps the user's project off its import path."""
    assert name in MODULES
    return [sys.executable, "-P", "-m", "sweeper.programs", name, *map(str, arguments)]


def search_path(env: Mapping[str, str]) -> str:
    """Return the PATH of the user's commands. `python` is the active environment's, or else sweeper's own."""
    paths = [env.get("PATH", os.defpath), os.path.dirname(sys.executable)]
    return os.pathsep.join(paths if "VIRTUAL_ENV" in env or "CONDA_PREFIX" in env else paths[::-1])


if __name__ == "__main__":
    runpy.run_module(MODULES[sys.argv.pop(1)], run_name="__main__", alter_sys=True)
