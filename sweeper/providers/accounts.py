"""Which clouds this machine can rent from. Only files are looked at, so a revoked key still counts."""

import os
from importlib.util import find_spec
from pathlib import Path

from sweeper.offers.clouds import TERMS

_KEY_VARIABLES = {"gcp": "GOOGLE_APPLICATION_CREDENTIALS"}
_LOG_IN = {
    "lambda": "mkdir -p ~/.lambda_cloud && echo 'api_key = KEY' > ~/.lambda_cloud/lambda_keys",
    "runpod": "runpod config",
    "vast": "vastai set api-key KEY",
    "aws": "aws configure",
    "gcp": "gcloud init && gcloud auth application-default login",
    "azure": "az login",
    "oci": "oci setup config",
    "do": "doctl auth init",
    "cudo": "cudoctl init",
}


def set_up_clouds() -> set[str]:
    return {cloud for cloud in TERMS if has_key(cloud) and is_installed(cloud)}


def has_key(cloud: str) -> bool:
    named = os.environ.get(_KEY_VARIABLES[cloud]) if cloud in _KEY_VARIABLES else None
    return any(_is_filled(path) for path in ([named] if named else TERMS[cloud].key_files))


def is_installed(cloud: str) -> bool:
    module = TERMS[cloud].module
    return module is None or find_spec(module) is not None


def how_to_set_up(cloud: str) -> str:
    """The steps that are still missing, or nothing."""
    steps = [] if is_installed(cloud) else [f'pip install "sweeper[{cloud}]"']
    if not has_key(cloud):
        steps.append(how_to_log_in(cloud))
    return ", then ".join(steps)


def how_to_log_in(cloud: str) -> str:
    return _LOG_IN.get(cloud, f"put its key in {TERMS[cloud].key_files[0]}")


def _is_filled(path: str) -> bool:
    try:
        return bool(Path(path).expanduser().read_bytes().strip())
    except OSError:
        return False
