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
    """The metric's name, as the run logs or prints it. A suffix picks a summary, as in `acc.max`, `loss.min`
    or `acc.mean`.
    """

    goal: Literal["minimize", "maximize"] = "minimize"
    """Whether lower or higher is better. If you leave it out, a conventional name gives it: losses and errors
    are minimized, and accuracies, rewards and scores are maximized. For any other name, a search, early
    stopping and a target ask for it before they start, and a ranking assumes the default and gives no
    verdict. A W&B sweep file keeps W&B's default, which is to minimize.
    """

    target: float | None = None
    """No run starts once a finished run of the present grid or search is at least this good. Runs under way
    still finish. From then on `run` trains and rents nothing, even with new points or `--retry-failed`, until
    you set a harder target or remove it.
    """

    summary: Literal["last", "best"] | None = None
    """Which of its values a run counts by. Unset, that is the last, unless the script's `wandb.define_metric`
    says otherwise. Tables, searches and W&B's summary use this value, and the curves stay as logged.
    """

    window: PositiveInt = 1
    """A moving mean of this many values smooths the metric before its summary is taken. Like
    `metric.summary`, it can be changed without training again.
    """

    nan: Literal["keep", "prune"] = "keep"
    """With `prune`, a run is ended as soon as the metric is NaN or infinite."""


class Identity(Section):
    version: int | str = 1
    """Change it to run everything again, as when the code has changed."""

    ignore: list[str] = Field(default=[])
    """Keys that cannot affect results, and so stay out of the id, as in `[data.root]`. They cannot be axes.
    `oc.env:NAME`, or the name of one of your resolvers, lets that value change between starts, and changes no
    id.
    """

    added: dict[str, Any] = Field(default={})
    """Keeps the runs from before a key was added to the config. Give the value that they effectively had, as
    in `{dropout: 0}`. Other values make new runs.
    """

    extend: str | None = None
    """The key that sets a run's length, such as `epochs`. Raising its value continues finished runs from
    their last checkpoints. Lowering it leaves them done, and compares them at that length. It cannot be an
    axis, and no other key may depend on it.
    """

    files: list[str] = Field(default=[])
    """Files whose contents join the id, so that a change makes new runs. Paths start at the project's root.
    `["${data}"]` gives each run its own.
    """


class FromBest(Section):
    sweep: str = Field(min_length=1)
    """The other sweep's name or folder."""

    top: PositiveInt = 1
    """How many of its best configs to take. Each of their finished runs becomes a point."""


class Resources(Section):
    """Says what a run needs. `gpus`, `cpus` and `gpu_memory_gib` may differ between runs: read those from `Run`."""

    gpus: NonNegativeInt | None = None
    """The GPUs that a run needs. Unset, it takes one where there is one. With 0 it runs on the CPU. With 2 or
    more it gets whole GPUs on one machine, and starts first. It may differ between runs.
    """

    per_gpu: PositiveInt | Literal["auto"] = "auto"
    """How many runs share a GPU, or run at once where there is no GPU. `auto` adds runs while the total speed
    rises, up to 32 on a GPU, or one for each core without GPUs. With a number there are fewer only if the
    memory and cores that you reserve require it, or after a run has run out of memory.
    """

    gpu_memory_gib: PositiveFloat | None = None
    """GPU memory to reserve for a run. If it is seen to use more, that is reserved. It may differ between
    runs.
    """

    cpus: PositiveFloat | None = None
    """The cores to reserve for a run, and the threads that it uses. It may differ between runs."""

    bf16: bool = False
    """The runs need a GPU with bf16. No other is rented, and one of your own without it is an error."""

    sharing: Literal["time", "mps"] = "time"
    """With `time`, the runs on a GPU take turns. With `mps`, their kernels overlap under NVIDIA's
    Multi-Process Service, which needs Linux, compute capability 7.0 and `nvidia-cuda-mps-control`.
    """


class Takes(Section):
    """Says what one run is known to take. `time` may differ between runs: read it from `Run`."""

    gpu: str = Field(min_length=1)
    """The GPU that the time was taken on, such as `A100`. For runs without a GPU, write `cpu`."""

    time: Annotated[Duration, Field(gt=0)]
    """The time of one whole run, alone on that GPU. It may differ between runs, as in `${mul:2,${epochs}}m`."""


class Flags(Section):
    booleans: Literal["value", "python", "switch", "negate"] = "value"
    """How true and false are passed:

    - `value` gives `--amp=true` or `--amp=false`.
    - `python` gives `--amp=True` or `--amp=False`.
    - `switch` gives `--amp` or nothing.
    - `negate` gives `--amp` or `--no-amp`.
    """

    nulls: Literal["omit", "value", "python"] = "omit"
    """For a null, `omit` passes nothing, `value` gives `--ckpt=null`, and `python` gives `--ckpt=None`."""

    separator: Literal["=", " "] = "="
    """`"="` gives `--lr=1`. `" "` gives `--lr 1`, and a list as `--sizes 1 2`. A value that argparse would
    take for an option is still passed as `--shift=-1e-3`, or in a list as `-0.001`.
    """


class Settings(Section):
    name: str | None = None
    """The sweep lives in `sweeps/NAME/`. Unset, it is named after its config file, or else after its script
    or its entry's module. A name has up to 100 characters, no slash, and no dot or dash first. It is never
    inherited through `defaults:`.
    """

    root: str | None = None
    """The project's folder; unset, the current directory. It is on the import path, is each run's working
    directory, and is what another machine is sent.
    """

    python: str | None = Field(default=None, min_length=1)
    """The Python that runs use, of version 3.10 or newer: a file, the folder of a virtual or conda
    environment such as `.venv`, or a name on `PATH`. A relative path starts at the project's root. sweeper
    need not be installed there. Unset, an `entry` runs in sweeper's own Python, and a `command` gets the
    active environment's, or else sweeper's.
    """

    env: Env = Field(default={})
    """Environment variables for each run, as in `{HF_HUB_OFFLINE: 1}`. A value is passed as written, with no
    shell, and `null` unsets the variable. Values may differ between runs, as in `PYTHONHASHSEED: ${seed}`.

    - They are part of a run's id. To leave one out, add `sweeper.env.NAME` to `identity.ignore`, or
      `sweeper.env` for all.
    - Write a secret as `HF_TOKEN: ${oc.env:HF_TOKEN}`. A value that looks like a key is refused.
    - `${oc.env:NAME}` is read where you type the command, but `HOME`, `PATH`, `PYTHONPATH` and
      `LD_LIBRARY_PATH` are read on the run's machine, as are `SLURM_*` and what `slurm.setup` exports.
      Relative folders in the three search paths start at the project's root.
    - `prepare` gets the first run's values. A run with other values is not forked, and runs whose values
      differ share no stack.
    - What sweeper sets itself is refused, such as `CUDA_VISIBLE_DEVICES`, `WANDB_PROJECT` and `SWEEPER_*`.
    """

    entry: str | None = None
    """The function to call with each run's config, as `module:function`. The config is a `DictConfig` without
    the `sweeper:` section.
    """

    command: list[str] | None = Field(default=None, min_length=1)
    """The program to run instead of an `entry`, as in `[python, train.py]`. It is started without a shell.
    Its words may interpolate, and so differ between runs.
    """

    args: Literal["flags", "hydra", "none"] = "flags"
    """How a `command` gets the config's keys. Values keep their spelling, so `1e-3` and `007` arrive as that.

    - `flags` gives `--lr=1e-1 --model.width=4`, and a list as one argument in JSON.
    - `hydra` gives `lr=1e-1 model.width=4`. It is the default for a script with `@hydra.main`.
    - `none` adds nothing, so place the values yourself: `command: [./train.sh, "${lr}"]`.

    `sweeper export` writes two more, which work only in a file, so that a typed sweep's runs keep their ids.
    With `inline`, each `${key}` in the command is a value as if typed there, and the file has no `defaults`.
    With `hydra_file`, the Hydra app that a wrapper or an installed program starts is told to compose this file.
    """

    flags: Flags = Flags()
    """How `args: flags` spells a command's arguments."""

    resume_args: list[str] = Field(default=[])
    """Arguments that make a `command` resume, as in `[--resume, "${sweeper:run_dir}/last.pt"]`. They go at
    the end of the command line on every attempt but the first, provided that `resume_if` matches. An argument
    that ends in `${sweeper:run_dir}/` and that glob, or its first folders, gets the newest match. You can add
    them to a sweep that has started.
    """

    resume_if: str | None = None
    """A glob within `run_dir`, such as `last.pt` or `**/*.ckpt`, which must match for `resume_args` to be
    passed. Unset, any file will do, so set it if the script also writes logs there.
    """

    patterns: list[str] | None = None
    """Regular expressions that read metrics from a run's output, in place of the built-in forms. Each named
    group is a metric, as in `['got (?P<acc>[0-9.]+) percent']`. `[]` reads no output. A change also applies
    to finished runs, without training.
    """

    metric_files: list[Annotated[str, Field(min_length=1)]] | None = None
    """Globs for the tables to read metrics from, each matching the end of a path, as in
    `[results.csv, 'logs/*.txt']`. `[]` reads none. Unset, sweeper reads the CSV, TSV, JSON and JSON Lines
    files that a run writes, if they look like results. A change also applies to finished runs, without
    training.
    """

    prepare: str | None = None
    """A function, as `module:function`, that is called once on each machine before any run starts there,
    typically to download data. It gets the list of the runs' configs; in a search, only of those that are
    known beforehand. If it raises, that machine is not used. A minute without progress brings a warning. Only
    a rented machine cuts it off: after ten minutes without progress, or at `cloud.setup_timeout`.
    """

    grid: dict[str, Any] | list[dict[str, Any]] = Field(default={})
    """The axes, by dotted key or config group. Each is a list, or one of Hydra's expressions such as
    `range(3)` or `glob(*)`. The last axis varies fastest, and points with the same config run once. A sweep
    has at most 100,000 runs, counted before `exclude`.

    A list of such grids is their union: `[{opt: [sgd], momentum: [0, 0.9]}, {opt: [adam]}]` is three runs.
    `zip`, `exclude` and `include` hold for all of them.
    """

    zip: list[list[str]] = Field(default=[])
    """Groups of axes that advance together, as in `[[width, depth]]`."""

    exclude: list[dict[str, Any]] = Field(default=[])
    """Drops the points that match any of these, as in `[{width: 64, lr: 1}]`."""

    include: list[dict[str, Any]] = Field(default=[])
    """Extra points, as in `[{width: 512}]`. Keys that a point leaves out keep the config's value. A list here
    is one value, not an axis.
    """

    from_best: FromBest | None = None
    """Takes the points from another sweep's best runs, as `--from` and `--top` do. The sweep's own axes are
    crossed with them. It cannot be a search.
    """

    repeat: str | None = "seed"
    """The axis that reports average over; a *config* is the runs that differ only in it. Where no axis is
    called `seed`, the default stands for every axis named like one, such as `training.seed` or
    `random_state`. With `null`, nothing is averaged.
    """

    stack: list[Annotated[str, Field(min_length=1)]] = Field(default=[])
    """Runs that differ only in these keys may share one call of the `entry`, which then always gets a list of
    configs. Turning it on or off changes no id.
    """

    stack_size: PositiveInt | Literal["auto"] = "auto"
    """The most runs in one call. `auto` allows up to 64. It needs `stack`."""

    metric: Metric | None = None
    """What ranks the runs. Without this section sweeper guesses from the metrics' names, and says so."""

    identity: Identity = Identity()
    """What makes a run new. A run's id is a hash of its resolved config, `entry` or `command`, `env` and
    `identity.version`, and a run whose id is done is not trained again. Set `identity.ignore` and
    `identity.extend` before the first run.
    """

    resources: Resources = Resources()
    """What a run needs, and how runs share a GPU."""

    tflop: NonNegativeFloat | None = None
    """The work of one whole run, in 10^12 operations. It gives `plan` an estimate, and lets the longest runs
    start first. It may differ between runs, as in `${mul:0.04,${width},${epochs}}`.
    """

    min_seconds: NonNegativeFloat | None = None
    """The part of a run's time that no GPU shortens: data loading, Python, and kernels too small to fill a
    GPU. It may differ between runs.
    """

    min_seconds_busy: bool | None = None
    """Whether the GPU is busy during `min_seconds`, so that runs gain nothing by taking turns on it. Unset,
    it counts as idle, and as busy at the high end of an estimate's range. It may differ between runs.
    """

    takes: Takes | None = None
    """What one run is known to take, as in `{gpu: A100, time: 40m}`. It gives `plan` an estimate, and lets
    the longest runs start first.
    """

    checkpoint_every: Duration = 300.0
    """How often `sweeper.steps` saves a run's state."""

    stop_grace: Duration = 30.0
    """How long a stop waits for a run to save. A run in `sweeper.steps` saves at the end of its step, and any
    other gets SIGTERM. When the time is up the run is killed, and keeps its previous checkpoint.
    """

    heartbeat_timeout: Duration = 120.0
    """How long a worker or a fleet's machine may be silent before others take its runs over. The least is
    `3s`. Keep it well above the time for which a shared disk caches, which on NFS is up to a minute.
    """

    retries: NonNegativeInt = 2
    """How many more tries a run gets after it raises, exits, hangs or passes its `timeout`. Losing a machine,
    or running out of memory beside other runs, uses none.
    """

    timeout: Duration | None = None
    """The longest that one try at a run may take. The run is then stopped, saves if it can, and uses a retry.
    It replaces sweeper's own test for a hung run, so set it for a run that waits for long, or that may spin
    in a deadlock. It may differ between runs.
    """

    usd_per_hour: NonNegativeFloat = 0.0
    """The hourly price of your own machine, for the cost in reports and for `search.usd`. Each worker is
    charged it.
    """

    dashboard: bool = True
    """Whether to start Ray's dashboard."""

    fork: bool = True
    """Whether each attempt of an `entry` is forked from a process that has already imported large libraries
    such as torch, so that it starts quickly. Turn it off if your code must run before those load. Nothing is
    forked on macOS.
    """

    freeze: bool = True
    """Whether runs import the project's modules as they were when you typed `sweeper run`, so that you can
    edit them during a sweep.
    """

    rehearsal: list[str] | None = None
    """Overrides that make a small local version of the sweep, as in `[epochs=2, 'seed=0']`. It runs with
    `--rehearse`, or when the runs need a GPU and this machine has no CUDA GPU, which is an error without this
    setting. It lives in `sweeps/NAME-rehearsal/`, ignores `cloud`, `hosts`, `resources.gpus`, `tflop`,
    `min_seconds` and `takes`, and takes the command line's overrides after its own.
    """

    search: Search | None = None
    """Samples the axes instead of running every point. `search.runs`, `search.time`, `search.usd` or
    `metric.target` must end it. Besides a list or a config group, whose values have no order, an axis may be:

    - `range(16, 129, 16)`: one of these values, with neighbours taken to be alike.
    - `interval(0, 0.5)`: a number.
    - `tag(log, interval(1e-5, 1e-2))`: a number, on a log scale.
    - `int(interval(2, 8))`: a whole number, with both ends included.
    """

    early_stop: EarlyStop | None = None
    """Ends poor runs early, in a grid or a search, and marks them `pruned`. It needs `metric`. Configs are
    compared at fixed points of their runs, called rungs.
    """

    # This is set by config/reading/notify_urls.py, and is never stored.
    notify: list[SecretStr] = Field(default=[], exclude=True)
    """Apprise URLs to send messages to, such as `ntfys://my-topic`. One URL stands for a list of one. They
    are secrets, and stay out of the sweep's folder and logs. While a machine is rented, they are kept in a
    private file under `~/.sweeper/open/`. Prefer `${oc.env:NOTIFY_URL}`, since a typed URL shows in `ps` and
    your shell's history. `${oc.env:NOTIFY_URL,null}` sends nothing where the variable is not set.
    """

    wandb: Wandb = Wandb()
    """Where the curves go in Weights & Biases. `WANDB_BASE_URL` names your own server, and `WANDB_TAGS` and
    `WANDB_NOTES` apply to every run.
    """

    cloud: Cloud | None = None
    """What to rent, and the limit on spending. With this section `plan` ranks offers, and `run` rents if an
    account is set up. In its lists one name stands for a list of one, and an empty list allows all.
    """

    hosts: SshHosts = Field(default=[])
    """Machines to run on over SSH; the first runs the controller. Each item is a mapping of the keys below,
    or a name: `lab1`, or `lab1:0,1` for two of its GPUs. With this section, `run` needs no flag.
    """

    slurm: Slurm | None = None
    """The jobs to submit from a Slurm login node. With this section, `run` needs no flag. What you leave
    unset is the cluster's default, unless it says otherwise below.
    """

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
