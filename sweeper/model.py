"""Defines the nouns. A sweep expands into runs; each try at a run is an attempt."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol

if TYPE_CHECKING:
    from sweeper.settings import Settings

GIB = 2**30
SharingMode = Literal["time", "mps"]  # runs on a GPU take turns, or overlap under NVIDIA's MPS

# A run's stored config holds these placeholders, so that it is the same on every machine and holds no
# secret. They are filled in only as an attempt starts.
RUN_DIR = "<sweeper:run_dir>"
ROOT = "<sweeper:root>"
FROM = (
    "<sweeper:from>"  # the copies of another sweep's files: a folder for each source, which holds these two
)
FROM_DIR, FROM_CHECKPOINT = "files", "last.ckpt"
CONFIG_FILE = "<sweeper:config_file>"  # in argv: the attempt's config, as JSON

NOTIFY_VARIABLE = (
    "SWEEPER_NOTIFY_"  # followed by a number, it names a variable with a URL of `sweeper.notify`
)


def secret_placeholder(name: str) -> str:
    return f"<secret:{name}>"


def machine_placeholder(name: str, default: str | None) -> str:
    """Return what stands, in `sweeper.env`, for a variable of the machine that the run gets."""
    return f"<env:{name}>" if default is None else f"<env:{name},{default}>"


def map_text(value: Any, change: Callable[[str], str]) -> Any:
    """Apply `change` to every string value in nested dicts and lists."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {key: map_text(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_text(item, change) for item in value]
    return value


@dataclass(frozen=True)
class Run:
    id: str
    params: dict[str, Any]  # the varied keys, dotted
    config: dict[str, Any]  # resolved, without `sweeper:`, with placeholders
    argv: tuple[str, ...] | None = None  # None for an `entry`
    env: dict[str, str | None] = field(default_factory=dict)  # extra variables for the process; None unsets
    gpus: int | None = None  # None: one where there is one
    cpus: float | None = None
    gpu_memory_gib: float | None = None
    tflop: float | None = None
    min_seconds: float | None = None
    timeout_s: float | None = None
    extent: float | None = None  # the value of the `identity.extend` key
    identity: dict[str, Any] = field(default_factory=dict)  # what config/ needs to explain a changed id
    resume_args: list[str] | None = None  # added to `argv` on later attempts
    sources: list[str] | None = None  # what it reads under FROM
    min_seconds_busy: bool | None = None  # whether the GPU is busy during `min_seconds`; None: not said
    takes_s: float | None = None  # on the GPU that `takes.gpu` names

    @property
    def label(self) -> str:
        return label(self.params) or self.id

    @property
    def variables(self) -> dict[str, str | None]:
        """Return the part of `env` that is from `sweeper.env`."""
        return {name: self.env[name] for name in self.identity.get("env", ())}

    @property
    def config_and_env(self) -> dict[str, Any]:
        return with_env(self.config, self.variables)


def with_env(config: dict[str, Any], variables: Mapping[str, str | None]) -> dict[str, Any]:
    """Return a config with its `sweeper.env`. In an id, and between runs, a variable counts as any key does."""
    return config | {"sweeper": {"env": dict(variables)}} if variables else config


def label(params: Mapping[str, Any]) -> str:
    """Return a label such as `width=16 seed=0`. Each key is cut to its last part, where that is unambiguous."""
    names = short_names(tuple(params))
    return " ".join([f"{name}={value}" for name, value in zip(names, params.values(), strict=True)])


@cache
def short_names(keys: tuple[str, ...]) -> list[str]:
    tails = [re.sub(r"^.*\.(?=\D)", "", key) for key in keys]  # a list's index keeps the list's name
    return [tail if tails.count(tail) == 1 else key for tail, key in zip(tails, keys, strict=True)]


@dataclass(frozen=True)
class Invocation:
    """Holds what a sweep was run with, besides its overrides and `--top`. Agreeing to a price is no part of it."""

    cwd: str
    config: str | None = None
    command: list[str] | None = None  # as typed after --, with references for secrets
    entry: str | None = None
    count: int | None = None
    jobs: int | None = None
    place: dict[str, Any] = field(default_factory=dict)  # the flag that said where to run, and its value
    notified: bool = False  # an override gave `sweeper.notify`, which is never stored


@dataclass(frozen=True)
class Sweep:
    name: str  # a rehearsal's ends in "-rehearsal"
    source: str  # the config file, as the user named it
    root: Path  # the project root, absolute
    settings: Settings
    axes: tuple[str, ...]  # the varied keys, in order
    runs: tuple[Run, ...]
    overrides: tuple[str, ...] = ()
    space: str | None = None  # for a search, a digest of its space; its runs are then proposed as it goes
    recipe: dict[str, Any] | None = None  # for a search, what config/ needs to turn a point into a run
    secrets: tuple[str, ...] = ()  # names of the variables that stand as placeholders in the configs
    rehearsal: bool = False
    bundled: bool = False
    notes: tuple[str, ...] = ()  # things to tell the user before starting
    bench: dict[str, Any] | None = None  # for one of `bench`'s small sweeps, what it is to try
    app_configs: tuple[
        str, ...
    ] = ()  # the project's files that a Hydra app, run as a command, composes itself
    top: dict[str, Any] | None = None  # what `--top` chose, and what it applied to that
    # This says where each file or folder under FROM is copied from.
    sources: dict[str, str] = field(default_factory=dict)
    goal_from: Literal["stated", "name", "wandb", "default"] = "stated"
    # Pruned runs that come back, with their last attempts.
    revived: dict[str, str] = field(default_factory=dict)
    goals: dict[str, Any] | None = None  # a search's `objectives` and `constraints`, which `--top` keeps
    invocation: dict[str, Any] | None = None  # the fields of an Invocation
    notify_mark: str = (
        ""  # one byte of a hash of the URLs in `notify`: it shows a change, and gives none away
    )

    @property
    def takes_gpus(self) -> bool:
        """Say whether any run would use a GPU where there is one."""
        if self.rehearsal or not self.runs:
            return not self.rehearsal and self.settings.resources.gpus != 0
        return any(run.gpus != 0 for run in self.runs)


class State(StrEnum):
    WAITING = "waiting"
    RUNNING = "running"
    DONE = "done"
    PRUNED = "pruned"
    FAILED = "failed"


ENDED = (State.DONE, State.PRUNED, State.FAILED)


class Outcome(StrEnum):
    """How a session, which is one start of the controller, ended."""

    FINISHED = "finished"
    STOPPED = "stopped"
    DEADLINE = "deadline"  # the time that the budget pays for is over
    HALTED = "halted"  # its first runs all failed alike
    STALLED = "stalled"
    DISK_FULL = "disk_full"
    ERROR = "error"  # the user's to fix
    BUG = "bug"


class Reason(StrEnum):
    """Says why an attempt ended."""

    DONE = "done"
    PRUNED = "pruned"
    CRASHED = "crashed"  # raised, exited with an error, or died of a signal
    TIMEOUT = "timeout"
    OUT_OF_MEMORY = "out_of_memory"  # alone, so more room would not help
    CROWDED = "crowded"  # out of memory while sharing
    PAUSED = "paused"  # moved off a GPU to speed up the others
    STOPPED = "stopped"  # Ctrl-C, `sweeper stop` or the deadline
    DISK_FULL = "disk_full"
    NODE_LOST = "node_lost"  # its actor, machine or controller went away


# This is what each ending means for the run. FAILED holds once the retries are spent; WAITING spends none.
NEXT_STATE = {
    Reason.DONE: State.DONE,
    Reason.PRUNED: State.PRUNED,
    Reason.CRASHED: State.FAILED,
    Reason.TIMEOUT: State.FAILED,
    Reason.OUT_OF_MEMORY: State.FAILED,
    Reason.CROWDED: State.WAITING,
    Reason.PAUSED: State.WAITING,
    Reason.STOPPED: State.WAITING,
    Reason.DISK_FULL: State.WAITING,
    Reason.NODE_LOST: State.WAITING,
}


UNMONITORED = "unmonitored GPU"  # the `card` of one that NVML does not see, such as AMD's


@dataclass(frozen=True)
class Gpu:
    """Describes one GPU as it was last read. Figures that the driver does not give are None."""

    id: str  # its value in CUDA_VISIBLE_DEVICES
    card: str  # the model's name
    memory_bytes: int
    used_bytes: int = 0  # by everyone, other people's processes included
    use: float | None = None  # 0 to 1
    watts: float | None = None


@dataclass(frozen=True)
class Machine:
    """Describes one machine as it was last read. Cores and memory are within any cgroup limit."""

    id: str
    cores: float
    memory_bytes: int
    available_bytes: int
    gpus: tuple[Gpu, ...] = ()
    has_mps: bool = False  # NVIDIA's MPS is installed, which does not mean that it works


@dataclass(frozen=True)
class Usage:
    """Holds what one attempt has done and used so far."""

    step: int | None = None  # steps finished, counting those of earlier attempts
    total_steps: int | None = None  # None unless the run uses `steps`
    step_at: float | None = None  # seconds into the attempt at which `step` was reached
    first_step: int = 0  # where this attempt took over
    saved_step: int | None = None  # the step of the run's newest checkpoint
    resumable: bool = False  # it can save and stop on request
    gpu_bytes: int = 0  # on each of its GPUs, CUDA context included
    peak_gpu_bytes: int = 0
    host_bytes: int = 0
    peak_host_bytes: int = 0
    cpu_seconds: float = 0.0
    old_schedule: str = ""  # it was extended, and this says which scheduler was built for the old length
    sharing_mode: SharingMode = "time"


@dataclass(frozen=True)
class Measurement:
    """Holds what has been learned of one run on one GPU model, for resumes and estimates."""

    run_id: str
    card: str | None  # the GPU model, or None without one
    peak_gpu_bytes: int = 0
    peak_host_bytes: int = 0
    cores: float = 0.0  # mean cores kept busy
    seconds: float | None = None  # the whole run, at the least sharing seen
    sharing: int = 1  # how many runs were on the GPU when `seconds` was measured, this one included
    alone_seconds: float | None = None  # `seconds`, less what sharing is judged to have added
    busy_seconds: float | None = None  # how much of the GPU's own time the whole run takes
    extent: float | None = None  # the run's extent when it was timed
    sharing_mode: SharingMode = "time"  # as it really was. Of the times, only `alone_seconds` holds in both
    stacked: int = 1  # its stack had this many runs. The times are its share of theirs, and the memory is all


class Guide(Protocol):
    """Lets a search or an early-stopping rule steer the controller. Its only state is the sweep folder."""

    def propose(self) -> tuple[Run, dict[str, Any]] | None:
        """Return a new run for a free slot and what to journal with it (`space`, at least), or None for now."""

    def keep(self, run_id: str, step: int) -> bool:
        """Return False to prune a running run. It is asked whenever the run has logged more."""

    def ended(self, run_id: str) -> None:
        """Learn from a run that the journal now shows as done, pruned or failed for good."""

    def returning(self, ended: str) -> dict[str, str]:
        """Return the pruned runs that go on after all, now that this one has ended, with their last attempts."""

    def follow(self) -> list[Run]:
        """Learn from what other workers have done, and return the runs that they have proposed since the last call."""

    def may_propose_more(self) -> bool:
        """Say whether results that are still to come may lead to more runs."""

    def is_behind(self) -> bool:
        """Say whether another worker has proposed a run that `follow` has yet to return."""

    def enough(self) -> str | None:
        """Return why no more runs should start, once the metric's target is reached."""
