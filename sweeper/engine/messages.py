"""Defines the data that the controller and its actors send each other."""

from dataclasses import dataclass, field
from typing import Any

from sweeper.model import Gpu, Machine, Reason, Run, Usage
from sweeper.store.schema import StoredSettings


@dataclass(frozen=True)
class Setup:
    """Holds what is the same for every attempt on a machine."""

    root: str
    folder: str
    env: dict[str, str] | None  # the user's variables, on the machine where they typed the command
    secrets: dict[str, str]
    preload: list[str]
    # This is `sweeper:` as plain data, because importing pydantic would slow every actor's start.
    settings: StoredSettings
    read_only: bool  # nothing may be written under `root`
    apple: bool
    signals: str  # a folder for stop requests, apart from the sweep's in case that one's disk is full
    snapshot: str | None = None  # of the code, if runs are to read from it
    code: str = ""  # its digest
    app_configs: tuple[str, ...] = ()  # as in `Sweep`
    python: str | None = None  # the interpreter that `sweeper.python` names


@dataclass(frozen=True)
class ActorInfo:
    """Describes an actor that has just started."""

    host: str
    version: str
    machine: Machine  # with only this actor's GPU
    packages: dict[str, str]  # those of the runs' environment
    problem: str = ""  # why it can start no run


@dataclass(frozen=True)
class Assignment:
    """Tells an actor to start one attempt, or several in one process."""

    run: Run
    name: str
    earlier: list[str] = field(default_factory=list)
    gpus: list[str] = field(default_factory=list)
    threads: int = 1
    env: dict[str, str] = field(default_factory=dict)
    code: str | None = None
    mps: bool = False  # it is to run under NVIDIA's MPS, if that works
    sweep: str = ""  # its name, for `ps`
    # These runs joined the grid with it, and `prepare` is to get their configs first, once on each machine.
    unprepared: list[Run] = field(default_factory=list)
    others: list["Assignment"] = field(default_factory=list)  # the further members of its stack

    @property
    def members(self) -> list["Assignment"]:
        return [self, *self.others]


@dataclass(frozen=True)
class Status:
    """Says how a running attempt is doing."""

    name: str
    usage: Usage = field(default_factory=Usage)
    step: int | None = None
    metrics: dict[str, Any] = field(default_factory=dict)
    warning: str = ""  # about its machine
    output_bytes: int = 0
    io_bytes: int = 0


@dataclass(frozen=True)
class Activity:
    """Holds the signs of life of a running `prepare`. The figures are totals over its processes."""

    last_line: str = ""
    output_bytes: int = 0
    io_bytes: int = 0
    peak_host_bytes: int = 0
    cpu_seconds: float = 0.0


@dataclass(frozen=True)
class Reading:
    """Holds an actor's latest measurements."""

    machine: Machine  # with only this actor's GPU
    attempts: dict[str, Status]  # by run id


@dataclass(frozen=True)
class Ending:
    """Says how and why an attempt ended."""

    reason: Reason
    status: Status
    message: str = ""  # one line
    output: str = ""  # the last lines, after a failure
    host_memory: bool = False  # it was the machine's memory that ran out, not the GPU's
    kept_s: float = 0.0
    gpu_use: float | None = None
    gpu: Gpu | None = None
    gpu_fault: bool = False  # it crashed because its GPU did not work
    leaves_mps: bool = False  # it caused a fault under MPS, or died of one
    others: list["Ending"] = field(default_factory=list)  # those of `Assignment.others`, if the stack started
