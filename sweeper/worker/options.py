"""Defines the command line of a controller, for the code that starts one and for the controller itself."""

import argparse
import math
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Self, get_args

from sweeper import programs


@dataclass(frozen=True)
class WorkerOptions:
    """Says how a controller runs. Each field but `folder` is a flag: `idle_limit` is `--idle-limit`."""

    folder: Path
    root: Path | None = None  # the project, if it is not where the sweep was planned
    python: str | None = None  # the interpreter, if it is not where `sweeper.python` says
    code: str | None = None  # the digest of the stored code to run, if not of the code as it is now
    address: str | None = None  # a Ray cluster that this machine belongs to
    apple: bool = False  # use Apple's GPU
    deadline: float | None = None  # when to have saved and exited, in Unix time
    idle_limit: float = math.inf  # stop after this many idle seconds
    cores: float = math.inf  # this and the next are the most that it may use
    memory_bytes: float = math.inf
    most_runs: float = math.inf  # at once
    join: str | None = None  # be one of the workers of the start with this name
    job: str | None = None  # the scheduler's job that it runs in
    workers: int = 1  # how many were started along with it
    job_restarts: int = 0  # how often that job has been requeued
    no_wandb: bool = False  # leave W&B to another machine
    lease: str | None = None
    cloud: str | None = None
    usd_per_hour: float | None = None  # for each machine
    lock: int | None = None  # an inherited descriptor that holds the folder's lock
    restarts: int = 0  # how often its Ray has died
    follow_parent: bool = False  # end at once when standard input closes

    def command(self) -> list[str]:
        """Return the command line that starts a controller with these options."""
        flags = [
            _flag(field.name) if value is True else f"{_flag(field.name)}={value}"
            for field in fields(self)[1:]
            if (value := getattr(self, field.name)) != field.default
        ]
        return programs.command("controller", self.folder, *flags)

    @classmethod
    def parse(cls, words: list[str]) -> Self:
        parser = argparse.ArgumentParser()
        parser.add_argument("folder", type=Path)
        for field in fields(cls)[1:]:
            if field.type is bool:
                parser.add_argument(_flag(field.name), action="store_true")
            else:
                kind = get_args(field.type)[0] if field.default is None else field.type
                parser.add_argument(_flag(field.name), type=kind, default=field.default)
        return cls(**vars(parser.parse_args(words)))


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
