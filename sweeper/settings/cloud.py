"""The `sweeper.cloud` section."""

import difflib
import re
from typing import Annotated

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from sweeper.settings.base import Duration, Section

CLOUDS = (
    "lambda",
    "runpod",
    "vast",
    "aws",
    "gcp",
    "azure",
    "nebius",
    "oci",
    "do",
    "paperspace",
    "fluidstack",
    "cudo",
)
BOOT_TIMEOUT_S = 900.0  # while `boot_timeout` has this value, the clouds that boot slowly get longer
_NO_AUTODOWN = ("hyperbolic", "primeintellect", "verda", "yotta")
_SPELLINGS = {
    "vastai": "vast",
    "lambdalabs": "lambda",
    "digitalocean": "do",
    "google": "gcp",
    "oracle": "oci",
}


def _names(value: object) -> object:
    """Return a list of names. One name stands for a list of one, and YAML reads a GPU such as 4090 as a number."""
    if isinstance(value, str):
        value = [part for part in value.split(",") if part.strip()]
    if value is None:
        return []
    items = value if isinstance(value, list | tuple) else [value]
    for item in items:
        if isinstance(item, bool):
            raise ValueError("YAML reads a bare NO, ON or YES as true or false. Put the name in quotes")
    return [str(item) if isinstance(item, int) else item for item in items]


def cloud_name(text: str) -> str:
    """Return sweeper's name for a cloud, or raise ValueError with a suggestion."""
    name = re.sub(r"[^a-z]", "", text.lower())
    name = _SPELLINGS.get(name, name)
    if name in _NO_AUTODOWN:
        raise ValueError(f"a machine on {text} cannot release itself, so sweeper does not rent there")
    if name not in CLOUDS:
        close = difflib.get_close_matches(name, CLOUDS, 1)
        hint = f"Did you mean {close[0]}?" if close else f"The clouds are {', '.join(CLOUDS)}"
        raise ValueError(f"{text!r} is not a cloud that sweeper rents from. {hint}")
    return name


def _filled(text: str) -> str:
    if not text.strip():
        raise ValueError("a name is empty")
    return text.strip()


def _variable(name: str) -> str:
    # The text is not repeated: someone who wrote NAME=value has put a secret in it.
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise ValueError(
            "list only the names of environment variables, such as AWS_ACCESS_KEY_ID, without values"
        )
    return name


def _destination(text: str) -> str:
    if text in ("wandb", "laptop"):
        return text
    if not re.fullmatch(r"[a-z][a-z0-9+]*://\S.*", text):
        raise ValueError("write a bucket URL such as s3://my-bucket/sweeps, or wandb, or laptop")
    if re.match(r"[^/]*//[^/]*:[^/]*@", text):
        raise ValueError("the URL holds a password. Put it in a variable, and name that in results_env")
    return text


Name = Annotated[str, AfterValidator(_filled)]
Variable = Annotated[Name, AfterValidator(_variable)]
CloudName = Annotated[str, AfterValidator(cloud_name)]
_AS_LIST = BeforeValidator(_names)


class Cloud(Section):
    budget_usd: PositiveFloat | None = None
    task: str | None = None
    results: Annotated[Name, AfterValidator(_destination)] | None = None
    results_env: Annotated[list[Variable], _AS_LIST] = Field(default_factory=list)
    mirror_checkpoints_every: Annotated[Duration, Field(gt=0)] = 1800.0
    boot_timeout: Annotated[Duration, Field(gt=0)] = BOOT_TIMEOUT_S
    setup_timeout: Annotated[Duration, Field(gt=0)] = 1800.0

    # Which offers qualify. An empty list allows all.
    clouds: Annotated[list[CloudName], _AS_LIST] = Field(default_factory=list)
    regions: Annotated[list[Name], _AS_LIST] = Field(default_factory=list)
    cards: Annotated[list[Name], _AS_LIST] = Field(default_factory=list)
    min_gpu_memory_gib: NonNegativeFloat | None = None
    disk_gib: Annotated[int, Field(ge=20)] | None = None  # of each machine
    max_gpus: PositiveInt | None = None  # in the whole cluster
    max_usd_per_hour: PositiveFloat | None = None  # for the whole cluster
    finish_within: Annotated[Duration, Field(gt=0)] | None = None
    spot: bool = False
    datacenter_only: bool = False
    max_leases: Annotated[int, Field(ge=1, le=64)] = 1  # at once; above 1, a fleet may be rented
    min_on_demand: NonNegativeInt = 1  # of a fleet's machines

    # Figures that only Vast publishes.
    min_reliability: Annotated[float, Field(ge=0, le=1)] = 0.95
    min_download_mbps: NonNegativeFloat = 200.0
    min_dlperf: NonNegativeFloat | None = None
    nvlink: bool = False
