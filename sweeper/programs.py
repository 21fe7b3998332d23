"""Starts sweeper's internal programs by name: `python -m sweeper.programs NAME [ARGUMENT]...`."""

import os
import runpy
import shlex
import sys
from collections.abc import Mapping
from importlib.machinery import PathFinder
from pathlib import Path

SITE = Path(__file__).parent / "trial" / "site"  # goes on the PYTHONPATH of every process of a run
MODULES = {
    "controller": "sweeper.worker.session",
    "slurm-job": "sweeper.backends.slurm.job",
    "cleanup": "sweeper.engine.ray.cleanup",
    "fork-server": "sweeper.trial.fork_server",
    "attempt": "sweeper.trial.child",
    "mps-probe": "sweeper.trial.mps_client",
    "wandb-follower": "sweeper.tracking.follower",
    "wandb-artifact": "sweeper.tracking.artifact_worker",
    "notifier": "sweeper.worker.notifier",
    "notify": "sweeper.notify",
    "bucket-check": "sweeper.sync.bucket",
    "lease-guard": "sweeper.backends.cloud.lease_guard",
    "hosts-keeper": "sweeper.backends.ssh.rejoining",
    "cloud-credentials": "sweeper.backends.cloud.providers.skypilot.credentials",
    "cloud-launch": "sweeper.backends.cloud.providers.skypilot.launch",
    "cloud-machines": "sweeper.backends.cloud.providers.skypilot.machines",
    # These run on a rented machine.
    "node-job": "sweeper.backends.cloud.machine.job",
    "node-mirror": "sweeper.sync.stream",
    "node-bootcheck": "sweeper.backends.cloud.machine.bootcheck",
    "node-gpu-probe": "sweeper.backends.cloud.machine.gpu_probe",
    "node-gpu-speed": "sweeper.backends.cloud.machine.gpu_speed",
    "node-compiler": "sweeper.backends.cloud.machine.compiler",
    "node-install": "sweeper.backends.remote.install",
    # These run on an SSH host, as does `node-install`.
    "host-job": "sweeper.backends.ssh.host.job",
    "host-mirror": "sweeper.backends.ssh.host.mirror",
}


def command(name: str, *arguments: object) -> list[str]:
    """Return the command line that starts a program. `-P` keeps the user's project off its import path."""
    assert name in MODULES
    return [sys.executable, "-P", "-m", "sweeper.programs", name, *map(str, arguments)]


def command_in(python: str, name: str, *arguments: object) -> list[str]:
    """Return the command line that starts a program in any Python that has `SITE` on its PYTHONPATH."""
    assert name in MODULES
    return [python, str(SITE / "_sweeper_start.py"), name, *map(str, arguments)]


def pip() -> str:
    """Return the words with which a user runs pip on sweeper's environment. That of a uv tool has no pip."""
    python = shlex.quote(sys.executable)
    # Not importlib's find_spec: asked for pip, setuptools' finder turns off its distutils, which torch.compile needs.
    return f"{python} -m pip" if PathFinder.find_spec("pip") else f"UV_PYTHON={python} uv pip"


def with_site(*paths: str | None) -> str:
    """Return a PYTHONPATH that has `SITE` first."""
    return os.pathsep.join(filter(None, [str(SITE), *paths]))


def activated(env: Mapping[str, str], python: str | None) -> dict[str, str]:
    """Return the variables of the user's commands, with the environment of `sweeper.python` made the active one.

    Without that setting, `python` is the active environment's, or else sweeper's own.
    """
    paths = [env.get("PATH", os.defpath), os.path.dirname(python or sys.executable)]
    if not python:
        active = "VIRTUAL_ENV" in env or "CONDA_PREFIX" in env
        return {**env, "PATH": os.pathsep.join(paths if active else paths[::-1])}
    own = {name: value for name, value in env.items() if name != "VIRTUAL_ENV"}
    if ((prefix := Path(python).parents[1]) / "pyvenv.cfg").exists():
        own |= dict.fromkeys(("VIRTUAL_ENV", "UV_PROJECT_ENVIRONMENT"), str(prefix))
    elif (prefix / "conda-meta").exists():
        own["CONDA_PREFIX"] = str(prefix)
    return own | {"PATH": os.pathsep.join(paths[::-1])}


if __name__ == "__main__":
    runpy.run_module(MODULES[sys.argv.pop(1)], run_name="__main__", alter_sys=True)
