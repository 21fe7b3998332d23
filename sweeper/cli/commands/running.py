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
    from sweeper.app.plan import Request

commands = typer.Typer()


def _request(context: typer.Context, words: list[str] | None, **flags: object) -> "Request":
    from sweeper.app.plan import Request
    from sweeper.errors import SweeperError

    words = words or []
    has_code = context.obj or flags["entry"]
    if not words and not has_code:
        raise SweeperError(f"Name a config file or a sweep, as in: sweeper {context.info_name} conf/ddd.yaml")
    has_file = bool(words) and (not has_code or "=" not in words[0] or Path(words[0]).exists())
    return Request(words[0] if has_file else None, words[has_file:], context.obj, **flags)  # type: ignore[arg-type]


@commands.command()
def init(directory: Annotated[Path, Argument(metavar="[DIR]", help="Where to put it.")] = Path()) -> None:
    """Copy out a working project: conf/, train/ and tasks/."""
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
    """Show the runs, what is done, and the offers. Spends and writes nothing."""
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
    """Time a few of the runs on several machines, and compare. `plan` and `run` then use the figures."""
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
    """Check this machine, the accounts and open leases. Says how to fix what is wrong."""
    from sweeper.cli.doctor import doctor

    return doctor(cloud, overrides or [], yes, hosts)
