"""Defines the `sweeper.slurm` section."""

import re
from typing import Annotated

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    PositiveInt,
    StrictBool,
    field_validator,
)

from sweeper.settings.base import Duration, Section

NAMES = ("partition", "account", "qos", "constraint")  # they are text, even if made of digits
# These options of sbatch have a setting of their own.
SETTING_OF = {
    **{name: name for name in NAMES},
    "time": "time",
    "gpus": "gpus",
    "gpus-per-node": "gpus",
    "gpus-per-task": "gpus",
    "cpus-per-task": "cpus",
    "cpus-per-gpu": "cpus",
    "mem": "memory_gib",
    "array": "jobs",
}
# With another value for any of these, sweeper could not start, find or requeue its jobs.
RESERVED = (
    *("job-name", "output", "error", "open-mode", "chdir", "signal", "requeue", "no-requeue", "clusters"),
    *(
        "nodes",
        "ntasks",
        "ntasks-per-node",
        "ntasks-per-gpu",
        "wrap",
        "wait",
        "parsable",
        "quiet",
        "test-only",
    ),
)


def _one_line(text: str) -> str:
    if not text.strip() or not text.isprintable():
        raise ValueError(f"{text!r} is empty, or not one line of text. Correct it")
    return text.strip()


def _lines(value: object) -> object:
    return [] if value is None else [value] if isinstance(value, str) else value


Word = Annotated[str, AfterValidator(_one_line)]


class Slurm(Section):
    partition: Word | None = None
    """As `sbatch --partition`."""

    account: Word | None = None
    """As `sbatch --account`."""

    qos: Word | None = None
    """As `sbatch --qos`."""

    constraint: Word | None = None
    """As `sbatch --constraint`."""

    time: Duration | None = None
    """The time limit of each job, however long the runs take, from a minute to a year. Runs save from
    `stop_grace` plus 20 s before it, and the limit must be at least twice that.
    """

    gpus: str | None = None
    """The GPUs of each job: `2`, or with a type, `a100:2`. Unset, it is what one run needs. For a cluster
    without GPUs, write 0.
    """

    cpus: PositiveInt | None = None
    """The cores of each job, which bound how many runs share a GPU. Unset, it is 4 for each GPU, or 4 without
    GPUs, and more if `resources.cpus` needs that.
    """

    memory_gib: NonNegativeFloat | None = None
    """The memory of each job. 0 is all of its node's."""

    jobs: Annotated[int, Field(ge=1, le=1000)] = 4
    """The most jobs at once. Fewer are submitted if the runs cannot fill them, or are estimated at under a
    minute for each job.
    """

    setup: Annotated[list[str], BeforeValidator(_lines)] = Field(default=[])
    """Shell lines that each job runs first, as in `[module load cuda]`. One that fails ends the job. Write a
    variable as `$NAME`, since `${…}` interpolates.
    """

    options: dict[str, StrictBool | Word] = Field(default={})
    """Other long options of `sbatch`, as in `{exclude: node7, exclusive: true}`. Numbers such as `16:00` and
    `0123` stay as typed. Options that have a setting above are refused, as are those that sweeper decides,
    such as `nodes`, `output` and `job-name`.

    `{gres: false}` asks for no `--gres`, on a cluster that hands out whole nodes. `{gres: "shard:2"}` or
    `{gres: "mps:50"}` asks for a share of one GPU.
    """

    @property
    def shares_a_gpu(self) -> bool:
        """Say whether each job asks for a share of one GPU, in place of whole ones."""
        return re.search(r"(^|,)(shard|mps)(:|,|$)", str(self.options.get("gres"))) is not None

    @field_validator("time")
    @classmethod
    def _is_a_minute_or_more(cls, time: float | None) -> float | None:
        if time is not None and not 60 <= time <= 365 * 86400:
            raise ValueError("Slurm's time limits run from a minute to a year. Write one such as 4h")
        return time

    @field_validator("gpus")
    @classmethod
    def _counts_gpus(cls, gpus: str | None) -> str | None:
        if gpus is not None and not re.fullmatch(r"([\w.-]+:)?[0-9]{1,3}", gpus):
            raise ValueError(f"{gpus!r} is not a number of GPUs. Write one such as 2, or with a type, a100:2")
        return gpus

    @field_validator("options")
    @classmethod
    def _are_the_users_to_set(cls, options: dict[str, bool | str]) -> dict[str, bool | str]:
        named = {key.removeprefix("--").replace("_", "-"): value for key, value in options.items()}
        for name, value in named.items():
            if not re.fullmatch(r"[a-z][a-z0-9-]+", name):
                raise ValueError(f"{name!r} is not a long option of sbatch. Write, say, {{exclude: node7}}")
            setting = "gpus" if name == "gres" and re.search(r"\bgpu\b", str(value)) else SETTING_OF.get(name)
            if setting:
                raise ValueError(f"{name} has a setting of its own. Move it to sweeper.slurm.{setting}")
            if name in RESERVED:
                raise ValueError(f"sweeper decides {name} itself. Remove it")
        return named
