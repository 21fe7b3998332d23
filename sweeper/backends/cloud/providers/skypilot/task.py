"""Builds a lease's SkyPilot task from the user's task file and what sweeper decides."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from sweeper.backends.cloud.providers import skypilot
from sweeper.backends.remote import node_paths
from sweeper.errors import SweeperError
from sweeper.offers.clouds import TERMS
from sweeper.store.folder import Folder
from sweeper.store.remote.lease import Lease

_AUTODOWN = {"idle_minutes": 1, "down": True, "wait_for": "jobs"}  # not for logins: a shell must not hold it
_ALLOWED = ("name", "resources", "setup", "envs", "file_mounts", "config")
_ALLOWED_RESOURCES = ("image_id", "disk_tier", "network_tier", "labels")
_WHY_NOT = {
    "run": "sweeper runs the sweep",
    "workdir": "sweeper sends the project",
    "num_nodes": "sweeper chooses the shape; limit it with sweeper.cloud.max_gpus",
    "secrets": "SkyPilot leaves them readable by all on the machine; name them in sweeper.cloud.results_env",
    "resources.ports": "sweeper opens no port; `sweeper dashboard` uses a tunnel",
    "resources.autostop": "sweeper releases the machine",
    "resources.accelerators": "sweeper chooses the GPU; limit it with sweeper.cloud.cards",
    "resources.disk_size": "set sweeper.cloud.disk_gib, so that its price is counted",
    "resources.use_spot": "set sweeper.cloud.spot",
}


@dataclass(frozen=True)
class TaskFile:
    config: dict[str, Any]
    setup: str

    @classmethod
    def read(cls, path: Path, root: Path) -> "TaskFile":
        try:
            config = yaml.safe_load(path.read_bytes()) or {}
        except OSError as error:
            raise SweeperError(
                f"Cannot read the task file {path}: {error.strerror}. Check sweeper.cloud.task."
            ) from None
        except (yaml.YAMLError, RecursionError) as error:
            raise SweeperError(f"{path} is not valid YAML: {error}") from None
        if not isinstance(config, dict):
            raise SweeperError(f"{path} is not a SkyPilot task: it must hold keys such as setup and envs.")
        config = {key: value for key, value in config.items() if value is not None}
        for key, kind in (
            ("resources", dict),
            ("envs", dict),
            ("file_mounts", dict),
            ("config", dict),
            ("setup", str),
        ):
            if not isinstance(config.get(key, kind()), kind):
                raise SweeperError(f"{path}: {key} must be {'text' if kind is str else 'a mapping'}.")
        refused = [key for key in config if key not in _ALLOWED]
        refused += [
            f"resources.{key}" for key in config.get("resources", {}) if key not in _ALLOWED_RESOURCES
        ]
        if refused:
            why = _WHY_NOT.get(
                refused[0],
                f"a task file may set {', '.join(_ALLOWED)}; and in resources, {', '.join(_ALLOWED_RESOURCES)}",
            )
            raise SweeperError(f"{path}: remove {refused[0]} ({why}).")
        for name, value in config.get("envs", {}).items():
            if value is None:
                raise SweeperError(
                    f"{path}: envs.{name} has no value. Give one, or name it in sweeper.cloud.results_env."
                )
        mounts = config.get("file_mounts", {})
        for there, here in mounts.items():
            if isinstance(here, str) and "://" not in here:
                mounts[there] = str(root / Path(here).expanduser())
                if not Path(mounts[there]).exists():
                    raise SweeperError(f"{path}: file_mounts names {here}, which does not exist.")
        setup = config.pop("setup", "")
        return cls(config, setup)

    @property
    def local_mounts(self) -> list[str]:
        return [
            here
            for here in self.config.get("file_mounts", {}).values()
            if isinstance(here, str) and "://" not in here
        ]

    def for_lease(self, lease: Lease, archives: list[Path]) -> dict[str, Any]:
        offer = lease.offer
        place = (skypilot.ANY_REGION,) if offer.cloud in ("runpod", "vast") else (offer.region, offer.zone)
        resources: dict[str, Any] = {
            "infra": "/".join(filter(None, (offer.cloud, *place))),
            "instance_type": offer.instance,
            "use_spot": offer.spot,
            "autostop": _AUTODOWN,
        }
        if offer.card and offer.accelerator and offer.cloud != "runpod":
            resources["accelerators"] = f"{offer.accelerator}:{offer.gpus}"
        if TERMS[offer.cloud].fixed_disk_gib is None:
            resources["disk_size"] = offer.disk_gib
        log = Folder(Path("~", node_paths.SWEEP)).lease_log(lease.id, "job")
        job = f"~/{node_paths.PYTHON} -P -m sweeper.programs node-job {lease.id} >>{log} 2>&1 </dev/null"
        python = "{}.{}.{}".format(*sys.version_info)
        config = dict(self.config.get("config", {}))
        if offer.cloud in ("runpod", "vast"):  # autodown's own call would need the account's key file
            release = {"run": f"bash ~/{node_paths.BASE}/release.sh end", "events": ["down"], "timeout": 300}
            config["hooks"] = [*config.get("hooks", []), release]
        return self.config | {
            "config": config,
            "name": "sweeper",
            "num_nodes": offer.machines,
            "resources": self.config.get("resources", {}) | resources,
            "file_mounts": self.config.get("file_mounts", {})
            | {f"~/{node_paths.BASE}/{path.name}": str(path) for path in archives},
            "setup": f"bash ~/{node_paths.BASE}/setup.sh {lease.setup_s + 30:.0f} {python}",
            # The head's second try only saves what the first left. A worker's part is no part of the job, or
            # losing that machine would fail the job, and end the head's.
            "run": f'if [ "$SKYPILOT_NODE_RANK" = 0 ]; then {job} || {job}; setsid -f {job} --linger; '
            f"else setsid -f {job}; fi",
        }
