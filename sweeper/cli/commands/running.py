"""The commands that start a sweep, or prepare for one."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from sweeper.cli.commands.arguments import (
    Address,
    Cloud,
    Config,
    Count,
    Dir,
    Entry,
    From,
    Hosts,
    Jobs,
    Json,
    Local,
    Multirun,
    Rehearse,
    Slurm,
    Top,
    Yes,
)

if TYPE_CHECKING:
    from sweeper.app.request import Request

commands = typer.Typer()


def _request(context: typer.Context, words: list[str] | None, **flags: object) -> "Request":
    from sweeper.app.request import Request
    from sweeper.errors import SweeperError

    words = words or []
    has_code = context.obj or flags["entry"]
    if not words and not has_code:
        raise SweeperError(f"Name a config file or a sweep, as in: sweeper {context.info_name} conf/ddd.yaml")
    has_file = bool(words) and (not has_code or "=" not in words[0] or Path(words[0]).exists())
    return Request(words[0] if has_file else None, words[has_file:], context.obj, **flags)  # type: ignore[arg-type]


@commands.command()
def init(directory: Annotated[Path, Argument(metavar="[DIR]", help="Where to put it.")] = Path()) -> None:
    """Copy out a working project: conf/, train/ and tasks/.

    \f
    It never overwrites a file.
    """
    from sweeper.cli.init import init

    init(directory)


@commands.command()
def plan(
    context: typer.Context,
    words: Config = None,
    dir: Dir = None,
    local: Local = False,
    cloud: Cloud = False,
    address: Address = None,
    slurm: Slurm = False,
    hosts: Hosts = None,
    rehearse: Rehearse = False,
    entry: Entry = None,
    count: Count = None,
    top: Top = None,
    from_sweep: From = None,
    jobs: Jobs = None,
    multirun: Multirun = False,
    json: Json = False,
) -> None:
    """Show the runs, what is done, and the offers. Spends and writes nothing.

    \f
    Offers are ranked if the config has `cloud:`, or with `--cloud`; that needs no account. `--json` has:

    - `name`, `dir`, and `mode`, which says what `run` would do: `local`, `cloud`, `slurm`, `hosts` or
      `rehearsal`.
    - `runs`, each with `id`, `state`, `params` (the varied keys, dotted), `config` and `argv` (null for an
      `entry`). They are the real sweep's unless you give `--rehearse`. `starts_over` lists the ids of
      interrupted runs that cannot resume.
    - `search`, with the `space`, the number of runs, and `learns_from`, the number of earlier runs that it
      will use.
    - `offers`, best first, each with `cloud`, `region`, `instance`, `card`, `gpus`, `machines`, `spot`,
      `usd_per_hour`, `set_up`, `basis`, `est_hours` and `est_usd`, and those with `_low` and `_high`. A
      fleet's `instance` is `fleet`, and its `leases` are offers. Each of `rejected` has a `reason`.
    - `estimate`, where nothing is rented: `where`, `basis` and the hours, or null.
    - `slurm`: `jobs`, each job's `gpus` and `cpus`, the `script`, `est_gpu_hours` with `_low` and `_high`,
      and `basis`.
    - `hosts`, each with `name`, `problem` (null if it can be used), `cores`, `memory_bytes` and `gpus`.
    """
    from sweeper.cli.plan import plan

    where = {"local": local, "cloud": cloud, "address": address, "slurm": slurm, "rehearse": rehearse}
    best = {"top": top, "from_sweep": from_sweep}
    request = _request(
        context, words, dir=dir, entry=entry, count=count, hosts=hosts, jobs=jobs, **where, **best
    )
    plan(request.resolved(), json)


@commands.command()
def run(
    context: typer.Context,
    words: Config = None,
    dir: Dir = None,
    local: Local = False,
    cloud: Cloud = False,
    address: Address = None,
    slurm: Slurm = False,
    hosts: Hosts = None,
    rehearse: Rehearse = False,
    entry: Entry = None,
    count: Count = None,
    top: Top = None,
    from_sweep: From = None,
    jobs: Jobs = None,
    multirun: Multirun = False,
    join: Annotated[
        bool, Option("--join", help="Be one of several workers, on machines that share the sweep's folder.")
    ] = False,
    retry_failed: Annotated[bool, Option("--retry-failed", help="Try the failed runs again.")] = False,
    detach: Annotated[bool, Option("--detach", help="Return once the sweep is under way.")] = False,
    yes: Yes = False,
    partial: Annotated[
        bool, Option("--partial", help="Rent even if the budget will not cover it all.")
    ] = False,
    json: Json = False,
) -> int:
    """Do what is not done yet. Run it again, or by its name, to resume or to watch.

    Exit status: 0 all done, 1 some runs failed, 2 bad input, 3 unfinished, 130 interrupted.

    \f
    CONFIG is a YAML file of sweeper's, Hydra's or W&B's. It may be left out if you give `--entry`, or a
    command after `--`. On a sweep that is running, `run` watches, and hands over a changed grid.

    SWEEP stands for its config or typed command, its overrides, `--entry`, `--count`, `--top`, `-j`,
    `--rehearse` and the flag that said where to run. It never stands for `--yes`, `--detach`,
    `--retry-failed`, `--partial`, `--join` or a typed `sweeper.notify`. The config is read again, so edits
    count. What you add wins and is remembered, and `sweeper.name=NEW` or `--dir` makes a new sweep of it.
    After a follow-up, the name stands for that follow-up. If a config has the same name, write `sweeps/NAME`.

    - `--top K` keeps the other results in the ranking. The same command resumes with the same K configs, even
      if the ranking has changed since.
    - `--from` takes the best config's runs, unless `--top` asks for more.
    - `-j N` counts each member of a stack. It cannot be changed while the sweep runs, and is refused for
      other machines; there, set `resources.per_gpu`.
    - `--local` never rents. On a Mac with Apple silicon, runs that take a GPU get that one. It watches a
      rented machine that is still there, and goes on here if that is lost.
    - `--hosts` takes each host's settings from the config's `hosts`.
    - `--join` starts the sweep if it is not running. The worker exits with 0 once nothing is left to claim.
    - `--retry-failed` gives the failed runs all their `retries` again. A running sweep takes them up at once,
      with the code that it was started with.
    - `--partial` finishes as many whole runs as the budget pays for.
    - `--json` prints, at the end, what [`status`](#status) would.
    """
    from sweeper.cli.run import RunFlags, run

    where = {"local": local, "cloud": cloud, "address": address, "slurm": slurm, "rehearse": rehearse}
    best = {"top": top, "from_sweep": from_sweep}
    request = _request(
        context, words, dir=dir, entry=entry, count=count, hosts=hosts, join=join, jobs=jobs, **where, **best
    )
    return run(request.resolved(), RunFlags(retry_failed, detach, yes, partial, json))


@commands.command()
def check(
    context: typer.Context,
    words: Config = None,
    limit: Annotated[str, Option("--for", metavar="TIME", help="The longest it runs, such as 5m.")] = "60s",
    dir: Dir = None,
    rehearse: Rehearse = False,
    entry: Entry = None,
    count: Count = None,
    top: Top = None,
    from_sweep: From = None,
    json: Json = False,
    local: Annotated[bool, Option("--local", hidden=True)] = False,
    cloud: Annotated[bool, Option("--cloud", hidden=True)] = False,
    slurm: Annotated[bool, Option("--slurm", hidden=True)] = False,
    address: Annotated[str | None, Option(hidden=True)] = None,
    hosts: Annotated[str | None, Option(hidden=True)] = None,
    jobs: Annotated[int | None, Option("-j", "--jobs", hidden=True)] = None,
    ignored: Annotated[
        bool,
        Option(
            "-m",
            "--multirun",
            "--join",
            "--retry-failed",
            "--detach",
            "-y",
            "--yes",
            "--partial",
            hidden=True,
        ),
    ] = False,
) -> int:
    """Run one point here for a minute, and show what was read. Nothing is recorded.

    It takes all that `run` takes, and never rents or submits. Exit status: 1 if the run failed.

    \f
    It runs the first point that is still to do; give an axis one value to choose another. On a cluster, start
    it under `srun`. If the point needs a GPU and there is none, it takes the rehearsal, or else tries the
    CPU. The time includes `prepare`, and at its end the run gets 3 s to save. `run_dir` is a temporary
    folder, but what the program writes elsewhere, or sends to MLflow, is real. What `run` would refuse for is
    listed as a problem, which does not change the exit status. `--json` has:

    - `metrics`, each with `name`, `source` and `last`; `step` and `step_from`.
    - `ranked_by` and `goal`, which are null if nothing would be ranked, and `guessed`.
    - `files`, the paths that it wrote, or that changed meanwhile among the project's first 20,000. Those in
      `run_dir` start with `${sweeper:run_dir}/`.
    - `resumes`: true if the run gave state to `sweeper.steps`, or wrote the file for its `resume_args`, and
      null if that is not known. The resume itself is not tried.
    - `problems`, each with `text` and the lines to `add`.
    - `params`, `rehearsal`, `seconds`, `ending` (`finished`, `stopped` or `failed`), and a failure's
      `message` and `output`.
    """
    from sweeper.cli.check import check

    where = {"local": local, "cloud": cloud, "address": address, "slurm": slurm, "rehearse": rehearse}
    best = {"top": top, "from_sweep": from_sweep}
    request = _request(context, words, dir=dir, entry=entry, count=count, hosts=hosts, **where, **best)
    return check(request.resolved(), limit, json)


@commands.command()
def bench(
    context: typer.Context,
    words: Config = None,
    dir: Dir = None,
    local: Annotated[bool, Option("--local", help="Measure this machine.")] = False,
    cloud: Annotated[bool, Option("--cloud", help="Rent the best few offers.")] = False,
    rehearse: Rehearse = False,
    cards: Annotated[str | None, Option(metavar="A10,L4", help="Rent these GPUs instead.")] = None,
    fit: Annotated[
        str | None, Option(metavar="KEY", help="Find the largest value of this key that fits a GPU.")
    ] = None,
    budget: Annotated[
        float | None, Option(metavar="USD", help="The most that all its machines may cost; 2 unless given.")
    ] = None,
    entry: Entry = None,
    count: Count = None,
    multirun: Multirun = False,
    yes: Yes = False,
    json: Json = False,
) -> int:
    """Time a few of the runs on several machines, and compare. `plan` and `run` then use the figures.

    \f
    Without a flag it measures where `run` would run, though not on Slurm or SSH hosts. Its runs are not
    results of the sweep. The exit status is 0 if any machine finished, 1 if all failed, and 3 if a release
    was not confirmed.

    - `--cloud` rents the three best offers that differ in GPU or cloud and fit the budget, each on its
      smallest machine.
    - `--cards` rents the best offer of each GPU, even one that an earlier bench found too small.
    - `--budget` implies `--cloud`, and does not come out of the sweep's budget. Its default is
      `cloud.budget_usd` if that is less than 2.
    - `--fit` doubles the key in the largest run until a few steps fail or fill over 90% of the GPU, and then
      bisects. It changes nothing.

    `--json` has `rows`, in which a figure that is not known is null. Each has:

    - `resources`, `status` (`finished` or `failed`) and `reason`.
    - `duration_s` and `spent_usd`, from renting to release, and `setup_s`, until the first run could start.
    - `steps`, `sec_per_step`, `usd_per_step`, `gpu_use`, and `peak_gpu_gib` or `peak_host_gib`, for a run
      alone.
    - `best_per_gpu`, the number of runs on a GPU that got the most done.
    - `est_hours` and `est_usd` for the whole sweep, and `hours_by_sharing` with `time` and with `mps`.
    - `cheapest`, `fastest`, `fit`, `notes` and `advice`.
    """
    from sweeper.cli.bench import bench

    where = {"local": local, "cloud": cloud, "rehearse": rehearse}
    request = _request(context, words, dir=dir, entry=entry, count=count, **where)
    return bench(request, cards, fit, budget, yes, json)


@commands.command()
def doctor(
    overrides: Annotated[
        list[str] | None,
        Argument(
            metavar="[OVERRIDE]...",
            help="With --cloud, settings such as sweeper.cloud.results=s3://BUCKET/PATH.",
        ),
    ] = None,
    cloud: Annotated[
        str | None,
        Option(metavar="NAME", help="Try a first rental on this cloud, for a few cents. It asks first."),
    ] = None,
    hosts: Annotated[
        str | None, Option(metavar="A,B", help="Check these SSH hosts, or those of this config file.")
    ] = None,
    yes: Yes = False,
) -> int:
    """Check this machine, the accounts and open leases. Says how to fix what is wrong.

    \f
    It exits with 2 if there is a fault. Only `--cloud` rents or changes anything, and that trial's verdict
    replaces the last one for its cloud.
    """
    from sweeper.cli.doctor import doctor

    return doctor(cloud, overrides or [], yes, hosts)
