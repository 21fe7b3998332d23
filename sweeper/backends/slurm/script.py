"""Writes the script that sbatch is given."""

import math
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from sweeper.settings.slurm import Slurm


@dataclass(frozen=True)
class JobSize:
    """Says what each job asks for."""

    gpus: int
    gpu_type: str | None
    cpus: int


def job_script(
    settings: Slurm, size: JobSize, name: str, logs: Path, root: Path, command: Sequence[str]
) -> str:
    """Return a script that runs `command` in `root`, after the user's `setup`."""
    more = dict(settings.options)
    asks_for_gpus = size.gpus and more.get("gres") is not False and not settings.shares_a_gpu
    gpus = asks_for_gpus and ":".join(filter(None, ["gpu", size.gpu_type, str(size.gpus)]))
    options = {
        "job-name": name,
        "partition": settings.partition,
        "account": settings.account,
        "qos": settings.qos,
        "constraint": settings.constraint,
        "time": settings.time and _time(settings.time),
        "nodes": 1,
        "ntasks": 1,
        "gres": ",".join(str(one) for one in (gpus, more.pop("gres", None)) if one),
        "cpus-per-task": size.cpus,
        "mem": _memory(settings.memory_gib),
        "output": f"{str(logs).replace('%', '%%')}/%j.log",
        "open-mode": "append",
        "requeue": True,
        "export": "ALL",
    }
    directives = [
        f"#SBATCH --{key}" + ("" if value is True else f"={shlex.quote(str(value))}")
        for key, value in (options | more).items()
        if value
    ]
    # The job has the secret's variable, as it has the rest of the user's environment.
    setup = [re.sub(r"<secret:(\w+)>", r"${\1}", line) for line in settings.setup]
    body = ["set -e", f"cd {shlex.quote(str(root))}", *setup, f"exec {shlex.join(command)}"]
    return "\n".join(["#!/bin/bash", *directives, *body, ""])


def _memory(gib: float | None) -> str | None:
    return None if gib is None else f"{math.ceil(gib * 1024)}M" if gib else "0"


def _time(seconds: float) -> str:
    hours, minutes = divmod(math.ceil(seconds / 60), 60)
    return f"{hours}:{minutes:02d}:00"
