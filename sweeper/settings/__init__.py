"""Defines a config's `sweeper:` section. Durations are held as seconds."""

import re
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    field_validator,
)

from sweeper.settings.base import Duration, Section
from sweeper.settings.cloud import Cloud
from sweeper.settings.env import Env
from sweeper.settings.hosts import SshHosts
from sweeper.settings.search import EarlyStop, Search
from sweeper.settings.slurm import Slurm
from sweeper.settings.wandb import Wandb


class Metric(Section):
    name: str = Field(min_length=1)
    goal: Literal["minimize", "maximize"] = "minimize"
    target: float | None = None
    summary: Literal["last", "best"] | None = (
        None  # None: the last, unless the script's define_metric says otherwise
    )
    window: PositiveInt = 1
    nan: Literal["keep", "prune"] = "keep"


class Identity(Section):
    version: int | str = 1
    ignore: list[str] = Field(default=[])
    added: dict[str, Any] = Field(default={})
    extend: str | None = None
    files: list[str] = Field(default=[])


class FromBest(Section):
    sweep: str = Field(min_length=1)
    top: PositiveInt = 1


class Resources(Section):
    """Says what a run needs. `gpus`, `cpus` and `gpu_memory_gib` may differ between runs: read those from `Run`."""

    gpus: NonNegativeInt | None = None
    per_gpu: PositiveInt | Literal["auto"] = "auto"
    gpu_memory_gib: PositiveFloat | None = None
    cpus: PositiveFloat | None = None
    bf16: bool = False
    sharing: Literal["time", "mps"] = "time"


class Takes(Section):
    """Says what one run is known to take. `time` may differ between runs: read it from `Run`."""

    gpu: str = Field(min_length=1)
    time: Annotated[Duration, Field(gt=0)]


class Flags(Section):
    booleans: Literal["value", "python", "switch", "negate"] = "value"
    nulls: Literal["omit", "value", "python"] = "omit"
    separator: Literal["=", " "] = "="


class Settings(Section):
    name: str | None = None
    root: str | None = None
    python: str | None = Field(default=None, min_length=1)
    env: Env = Field(default={})
    entry: str | None = None
    command: list[str] | None = Field(default=None, min_length=1)
    args: Literal["flags", "hydra", "none"] = "flags"
    flags: Flags = Flags()
    resume_args: list[str] = Field(default=[])
    resume_if: str | None = None
    patterns: list[str] | None = None
    metric_files: list[Annotated[str, Field(min_length=1)]] | None = None
    prepare: str | None = None
    grid: dict[str, Any] | list[dict[str, Any]] = Field(default={})
    zip: list[list[str]] = Field(default=[])
    exclude: list[dict[str, Any]] = Field(default=[])
    include: list[dict[str, Any]] = Field(default=[])
    from_best: FromBest | None = None
    repeat: str | None = "seed"
    stack: list[Annotated[str, Field(min_length=1)]] = Field(default=[])
    stack_size: PositiveInt | Literal["auto"] = "auto"
    metric: Metric | None = None
    identity: Identity = Identity()
    resources: Resources = Resources()
    tflop: NonNegativeFloat | None = None
    min_seconds: NonNegativeFloat | None = None
    min_seconds_busy: bool | None = None
    takes: Takes | None = None
    checkpoint_every: Duration = 300.0
    stop_grace: Duration = 30.0
    heartbeat_timeout: Duration = 120.0
    retries: NonNegativeInt = 2
    timeout: Duration | None = None
    usd_per_hour: NonNegativeFloat = 0.0
    dashboard: bool = True
    fork: bool = True
    freeze: bool = True
    rehearsal: list[str] | None = None
    search: Search | None = None
    early_stop: EarlyStop | None = None
    # This is set by config/reading/notify_urls.py, and is never stored.
    notify: list[SecretStr] = Field(default=[], exclude=True)
    wandb: Wandb = Wandb()
    cloud: Cloud | None = None
    hosts: SshHosts = Field(default=[])
    slurm: Slurm | None = None

    @field_validator("name")
    @classmethod
    def _names_a_folder(cls, name: str | None) -> str | None:
        if name is not None and not re.fullmatch(r"[^./\\\x00-\x1f-][^/\\\x00-\x1f]{0,99}", name):
            raise ValueError(
                f"{name!r} cannot name a folder. Use up to 100 characters, no slash, and no dot or dash first"
            )
        return name

    @field_validator("resume_if")
    @classmethod
    def _lies_in_run_dir(cls, pattern: str | None) -> str | None:
        if pattern is None:
            return None
        path = PurePosixPath(pattern.removeprefix("<sweeper:run_dir>/"))
        odd = any(part == ".." or "\0" in part or ("**" in part and part != "**") for part in path.parts)
        if odd or not path.parts or path.is_absolute():
            raise ValueError(
                f"{pattern!r} is not a glob within run_dir. Write one such as last.pt or **/*.ckpt"
            )
        return str(path)

    @field_validator("timeout")
    @classmethod
    def _leaves_time(cls, timeout: float | None) -> float | None:
        if timeout == 0:
            raise ValueError("0 leaves a run no time. For no limit, write null")
        return timeout

    @field_validator("heartbeat_timeout")
    @classmethod
    def _spans_some_beats(cls, seconds: float) -> float:
        if seconds < 3:
            raise ValueError("under 3s, a live worker would often be taken for dead. Write one such as 2m")
        return seconds

    @field_validator("entry", "prepare")
    @classmethod
    def _names_a_function(cls, text: str | None) -> str | None:
        if text is None:
            return None
        module, _, name = text.strip().partition(":")
        module = module.removeprefix("./").removesuffix(".py").replace("/", ".")
        if not all(re.fullmatch(r"[\w-]+", part) for part in (*module.split("."), *name.split("."))):
            raise ValueError(f"{text!r} names no function. Write module:function, such as train:main")
        return f"{module}:{name}"

    @field_validator("patterns")
    @classmethod
    def _name_their_metrics(cls, patterns: list[str] | None) -> list[str] | None:
        for pattern in patterns or []:
            try:
                named = re.compile(pattern).groupindex
            except re.error as error:
                raise ValueError(f"{pattern!r} is not a regular expression: {error}") from None
            if not named:
                raise ValueError(f"{pattern!r} names no metric. Write a group such as (?P<loss>[0-9.]+)")
        return patterns
