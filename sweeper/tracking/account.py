"""Works out which W&B server, key, project and ids a sweep uses, without importing the client."""

import configparser
import netrc
import os
import re
import sys
import traceback
import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from sweeper.model import Run, Sweep, label
from sweeper.store.folder import Folder
from sweeper.store.steering import Steering

NAME_LIMIT = 128  # projects, groups and runs
HOW_TO_LOG_IN = "Run `wandb login`, or set WANDB_API_KEY"
_PUBLIC_SERVER = ("api.wandb.ai", "api.forge.coreweave.com")  # a newer `wandb login` saves its second name

# These would make every run that the client opens the same run, or somebody else's.
_ABOUT_ONE_RUN = re.compile(
    r"WANDB_(RUN_ID|RUN_GROUP|NAME|RESUME.*|FORK_FROM|SWEEP_.*|LAUNCH.*|CONFIG_PATHS|SERVICE|MODE|DISABLED|DIR)"
)


def base_url() -> str:
    saved = configparser.ConfigParser(interpolation=None)
    with suppress(configparser.Error, UnicodeError):
        saved.read(Path(os.environ.get("WANDB_CONFIG_DIR", "~/.config/wandb"), "settings").expanduser())
    url = os.environ.get("WANDB_BASE_URL") or saved.get("default", "base_url", fallback="")
    return url.rstrip("/") or "https://api.wandb.ai"


def api_key() -> str | None:
    """Return the key from WANDB_API_KEY, or the one that `wandb login` saved for this server."""
    if key := os.environ.get("WANDB_API_KEY", "").strip():
        return key
    with suppress(OSError, ValueError, netrc.NetrcParseError):
        hosts = netrc.netrc(os.path.expanduser(os.environ.get("NETRC") or "~/.netrc")).hosts
        # `authenticators` would fall back on the `default` entry, which is some other service's password.
        server = urlsplit(base_url()).netloc
        names = [server, *_PUBLIC_SERVER] if server in _PUBLIC_SERVER else [server]
        return next((hosts[name][2] for name in names if name in hosts and hosts[name][2]), None)
    return None


def without_key(text: str) -> str:
    """Remove the key from a text, since an error may quote the request that caused it."""
    key = api_key()
    return text.replace(key, "<key>") if key else text


def log_error(error: BaseException) -> None:
    """Print a traceback without the key. The follower's standard error is a file in the sweep folder."""
    print(without_key("".join(traceback.format_exception(error))), end="", file=sys.stderr, flush=True)


def wanted_mode(settings: Mapping[str, Any]) -> str:
    """Return the config's mode. Where that is `auto`, WANDB_MODE may still keep the sweep off the network."""
    asked = os.environ.get("WANDB_MODE", "").replace("dryrun", "offline")
    return asked if settings["mode"] == "auto" and asked in ("offline", "disabled") else str(settings["mode"])


def client_environment(scratch: Path) -> dict[str, str]:
    """Return the environment for running the client: no prompt, no telemetry, and its files under `scratch`."""
    env = {name: value for name, value in os.environ.items() if not _ABOUT_ONE_RUN.fullmatch(name)}
    env.setdefault("WANDB_ERROR_REPORTING", "false")
    return env | {
        "WANDB_API_KEY": api_key() or "",
        "WANDB_BASE_URL": base_url(),
        "WANDB_SILENT": "true",
        "WANDB_DIR": str(scratch),
        "WANDB_CACHE_DIR": str(scratch / "cache"),
        "WANDB_DATA_DIR": str(scratch / "data"),
        "TMPDIR": str(scratch),
        "OMP_NUM_THREADS": "1",
    }


@dataclass(frozen=True)
class RunGroup:
    """Says which entity, project and group a sweep's runs go to."""

    entity: str | None  # None: the key's default
    project: str
    group: str
    salt: str  # W&B never takes a deleted id back, so a fresh folder needs fresh ids
    redone: Mapping[str, int] = field(default_factory=dict)  # by run id; W&B's curves cannot be emptied

    @classmethod
    def of(cls, folder: Folder, name: str, settings: Mapping[str, Any]) -> "RunGroup":
        own = re.sub(r"[/\\#?%:]", "-", name.removesuffix("-rehearsal"))[:NAME_LIMIT]
        return cls(
            settings["entity"] or os.environ.get("WANDB_ENTITY") or None,
            settings["project"] or os.environ.get("WANDB_PROJECT") or own,
            shortened(name),
            re.sub(r"\W", "", str(folder.header().get("salt", ""))),
            {run_id: len(redos) for run_id, redos in Steering(folder).redos.items()},
        )

    def id(self, run_id: str) -> str:
        times = self.redone.get(run_id)
        return f"{run_id}-{self.salt}-{times + 1}" if times else f"{run_id}-{self.salt}"


def shortened(name: str) -> str:
    """Shorten a name to W&B's limit, and keep it distinct from others."""
    if len(name) <= NAME_LIMIT:
        return name
    return f"{name[: NAME_LIMIT - 9]}~{zlib.crc32(name.encode(errors='replace')):08x}"


def run_name(run: Run) -> str:
    return shortened(label(run.params) or run.id)


def run_environment(folder: Folder, sweep: Sweep, run: Run) -> dict[str, str]:
    """Return the variables for an attempt's own `wandb.init`, whose client stays off the network."""
    place = RunGroup.of(folder, sweep.name, vars(sweep.settings.wandb))
    return {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": os.environ.get("WANDB_ERROR_REPORTING", "false"),
        "WANDB_RUN_ID": place.id(run.id),
        "WANDB_RUN_GROUP": place.group,
        "WANDB_NAME": run_name(run).replace("\0", ""),
        "WANDB_PROJECT": place.project,
    } | ({"WANDB_ENTITY": place.entity} if place.entity else {})
