"""Finds the user's cloud accounts and their keys. Only files are looked at, so a revoked key still counts."""

import os
import re
import shlex
import tomllib
from contextlib import suppress
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from sweeper import programs
from sweeper.offers.clouds import TERMS
from sweeper.text import decode

QUIET = {
    "SKYPILOT_DISABLE_USAGE_COLLECTION": "1",
    "AWS_EC2_METADATA_DISABLED": "true",
}  # for SkyPilot's processes
_LOG_IN = {
    "lambda": "mkdir -p ~/.lambda_cloud && echo 'api_key = KEY' > ~/.lambda_cloud/lambda_keys",
    "runpod": "uvx runpod config",
    "vast": "uvx vastai set api-key KEY",
    "aws": "aws configure",
    "gcp": "gcloud init && gcloud auth application-default login",
    "azure": "az login",
    "oci": "oci setup config",
    "do": "doctl auth init",
    "cudo": "cudoctl init",
}


class NoKey(Exception):
    pass


def set_up_clouds() -> set[str]:
    return {cloud for cloud in TERMS if has_key(cloud) and is_installed(cloud)}


def has_key(cloud: str) -> bool:
    return key_file(cloud) is not None


def key_file(cloud: str) -> Path | None:
    """Return the file that holds the user's key for this cloud, if there is one."""
    paths = list(TERMS[cloud].key_files)
    if cloud == "gcp" and (named := os.environ.get("GOOGLE_APPLICATION_CREDENTIALS")):
        paths = [named]
    if cloud == "vast" and (config := os.environ.get("XDG_CONFIG_HOME")):
        paths.insert(0, f"{config}/vastai/vast_api_key")  # where `vastai set api-key` then puts it
    return next((Path(path).expanduser() for path in paths if _is_filled(path)), None)


def api_key(cloud: str) -> str:
    """Return the key for Lambda, RunPod or Vast. It comes from the file, which is what a machine gets too."""
    path, key = key_file(cloud), None
    with suppress(OSError, ValueError, AttributeError):
        text = decode(path.read_bytes()) if path else ""
        if cloud == "runpod":
            table = tomllib.loads(text)
            # The second key is the one that runpodctl writes.
            key = table.get("default", {}).get("api_key") or table.get("apikey")
        elif cloud == "lambda":
            key = dict(re.findall(r"(\w+) *= *(\S+)", text)).get("api_key")
        else:
            key = text.strip()
    if not isinstance(key, str) or not re.fullmatch(r"[!-~]+", key):
        raise NoKey(f"{path or TERMS[cloud].key_files[0]} does not hold a key. Run: {how_to_log_in(cloud)}")
    return key


def is_installed(cloud: str) -> bool:
    module = TERMS[cloud].module
    return module is None or find_spec(module) is not None


def how_to_set_up(cloud: str) -> str:
    """Return the steps that are still missing, or nothing."""
    steps = [] if is_installed(cloud) else [_how_to_install(cloud)]
    if not has_key(cloud):
        steps.append(how_to_log_in(cloud))
    return ", then ".join(steps)


def _how_to_install(cloud: str) -> str:
    """Name the packages in the cloud's extra, since the index's `sweeper` is another project."""
    declared = (line.partition(";") for line in metadata.requires("sweeper") or [])
    packages = [
        package.strip() for package, _, marker in declared if re.search(f"""['"]{cloud}['"]""", marker)
    ]
    return f"{programs.pip()} install {shlex.join(packages)}"


def how_to_log_in(cloud: str) -> str:
    return _LOG_IN.get(cloud, f"put its key in {TERMS[cloud].key_files[0]}")


def _is_filled(path: str) -> bool:
    try:
        return bool(Path(path).expanduser().read_bytes().strip())
    except OSError:
        return False
