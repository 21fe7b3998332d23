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
    """The cap on all of the sweep's rentals together. Nothing is rented without it, and an offer is taken
    only if the high end of its estimate fits, unless you pass `--partial`. When it is spent, raise it and run
    again.
    """

    task: str | None = None
    """A SkyPilot task file; unset, `tasks/gpu.yaml` or `tasks/cpu.yaml`, the project's or else sweeper's own.
    It may set `setup`, `envs`, `file_mounts`, `config`, and in `resources` the `image_id`, `disk_tier`,
    `network_tier` and `labels`. `setup` runs on each machine, in the project, with the sweep's environment
    active. On RunPod and Vast an image is written `docker:NAME`, and must be public. Vast's default is
    `vastai/base:0.0.2`.
    """

    results: Annotated[Name, AfterValidator(_destination)] | None = None
    """Where results go before the machine is released. Unset, it is `wandb` if you are logged in to W&B, and
    otherwise an error.

    - A bucket's URL, such as `s3://BUCKET/PATH`, `gs://…` or `az://…`, gets them every minute, in
      `PATH/NAME-SALT/`. A fleet needs one.
    - `wandb` gets them every 5 minutes, as one artifact for each lease.
    - `laptop` gets them only while sweeper is attached, or on `pull`. The machine waits, billing, until it is
      pulled or the budget ends, and then unpulled results are lost.
    """

    results_env: Annotated[list[Variable], _AS_LIST] = Field(default_factory=list)
    """The names of the environment variables that the machine gets: the bucket's keys, and any secret that
    the config reads. The keys must be able to write, read, delete and list, and must outlast the sweep.
    `AWS_SESSION_TOKEN` and a personal Google login are refused, but the expiry of an Azure SAS is not
    checked.

    - `s3://` takes `AWS_ACCESS_KEY_ID` and `AWS_SECRET_ACCESS_KEY`, and away from AWS `AWS_ENDPOINT_URL`.
    - `gs://` takes `GOOGLE_APPLICATION_CREDENTIALS`, and the service account's file that it names goes too.
    - `az://` takes `AZURE_STORAGE_CONNECTION_STRING`.
    """

    mirror_checkpoints_every: Annotated[Duration, Field(gt=0)] = 1800.0
    """How often unfinished runs' checkpoints, and their files over 8 MB, leave the machine. Losing a machine
    loses up to this much training.
    """

    boot_timeout: Annotated[Duration, Field(gt=0)] = BOOT_TIMEOUT_S
    """How long a machine may take to be ready, plus 4 s for each MB of the upload. Left at the default, it is
    45 minutes on Lambda and 30 on RunPod.
    """

    setup_timeout: Annotated[Duration, Field(gt=0)] = 1800.0
    """How long the checks, the install and the task's `setup` may take. `prepare` then gets as long again."""

    clouds: Annotated[list[CloudName], _AS_LIST] = Field(default_factory=list)
    """Only these clouds are considered."""

    regions: Annotated[list[Name], _AS_LIST] = Field(default_factory=list)
    """Only these regions are considered. `us` also covers `us-east-1` and Vast's `Utah, US`. On Vast, use
    country codes such as `[US, CA]`.
    """

    cards: Annotated[list[Name], _AS_LIST] = Field(default_factory=list)
    """Only these GPUs are considered. `A100` and `H100` cover every size and form, and `A100-80GB` and
    `H100-SXM` only one.
    """

    min_gpu_memory_gib: NonNegativeFloat | None = None
    """The least memory of each GPU, as sold. Measurements replace it once they cover the largest runs."""

    disk_gib: Annotated[int, Field(ge=20)] | None = None
    """Each machine's disk. Unset, it is 64 GiB, or more if the checkpoints seen so far need it. Set it when
    your data needs more than about 20 GiB. Lambda's disks cannot be chosen, and count as 512 GiB.
    """

    max_gpus: PositiveInt | None = None
    """The most GPUs in the whole cluster or fleet."""

    max_usd_per_hour: PositiveFloat | None = None
    """The highest price of the whole cluster or fleet, disks included."""

    finish_within: Annotated[Duration, Field(gt=0)] | None = None
    """Take the cheapest offer that is likely to finish in this time, or else the fastest. It stops nothing."""

    spot: bool = False
    """Whether to consider interruptible machines too. When a lone machine is lost, an attached `run` rents
    the next offer; otherwise the next `run` does. On Vast the bid is 20% above the lowest that would win, and
    is never raised.
    """

    datacenter_only: bool = False
    """Leaves out strangers' machines: RunPod's Community Cloud, and the hosts that Vast does not list as data
    centres.
    """

    max_leases: Annotated[int, Field(ge=1, le=64)] = 1
    """Above 1, fleets of up to this many machines at once are considered too. At 1, `plan` says if a fleet
    would be clearly cheaper or faster.
    """

    min_on_demand: NonNegativeInt = 1
    """How many of a fleet's machines are not spot. Unless it is 0, a lone spot machine is not offered beside
    fleets.
    """

    min_reliability: Annotated[float, Field(ge=0, le=1)] = 0.95
    """On Vast, the lowest reliability score of a host."""

    min_download_mbps: NonNegativeFloat = 200.0
    """On Vast, the lowest download speed of a host."""

    min_dlperf: NonNegativeFloat | None = None
    """On Vast, the lowest speed score for each GPU."""

    nvlink: bool = False
    """Only machines with several GPUs that are known to have NVLink are considered."""
