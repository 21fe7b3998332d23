"""Every command and flag. This is all that `--help` has to import."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

if TYPE_CHECKING:
    from sweeper.app.plan import Request

app = typer.Typer(
    help="From a YAML grid of training runs to finished curves, for the fewest dollars.\n\n"
    "Try: sweeper run conf/ddd.yaml",
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _sweeps(incomplete: str) -> list[str]:
    """Return the sweeps that the shell may complete a word to."""
    from sweeper.store.folder import Folder

    return [folder.path.name for folder in Folder.here() if folder.path.name.startswith(incomplete)]


Config = Annotated[
    list[str] | None,
    Argument(
        metavar="CONFIG [OVERRIDE]... [-- COMMAND]",
        help="A YAML file, then overrides in Hydra's grammar: lr=0.1 sets a value, lr=0.1,0.01 an axis.",
        show_default=False,
    ),
]
Sweep = Annotated[
    str, Argument(metavar="SWEEP", help="A name under sweeps/, or a folder.", autocompletion=_sweeps)
]
Dir = Annotated[
    Path | None, Option("--dir", metavar="FOLDER", help="The sweep's folder, if not sweeps/NAME.")
]
Local = Annotated[bool, Option("--local", help="Run on this machine, even if a cloud is set up.")]
Cloud = Annotated[bool, Option("--cloud", help="Rent the cheapest cluster that qualifies.")]
Address = Annotated[
    str | None, Option(metavar="HOST:PORT", help="Run on a Ray cluster that this machine is in.")
]
Slurm = Annotated[bool, Option("--slurm", help="Submit jobs to the Slurm cluster of this login node.")]
Hosts = Annotated[
    str | None, Option(metavar="A,B", help="Machines that `ssh` knows. lab1:0,1 takes only those GPUs.")
]
Rehearse = Annotated[bool, Option("--rehearse", help="Use the config's small rehearsal.")]
Entry = Annotated[str | None, Option(metavar="MODULE:FUNCTION", help="What to call with each run's config.")]
Count = Annotated[int | None, Option(min=1, metavar="N", help="How many runs a search makes.")]
Top = Annotated[
    int | None,
    Option(
        min=1,
        metavar="K",
        help="Apply the overrides to the best K configs only. With --from, take K of those.",
    ),
]
From = Annotated[
    str | None, Option("--from", metavar="SWEEP", help="Take the points from that sweep's best runs.")
]
Multirun = Annotated[bool, Option("-m", "--multirun", help="As in Hydra. Sweeps need no flag here.")]
Json = Annotated[bool, Option("--json", help="Print one JSON document and nothing else.")]
Yes = Annotated[bool, Option("--yes", "-y", help="Agree to the price without being asked.")]
Runs = Annotated[
    list[str] | None,
    Argument(
        metavar="[RUN]...",
        help="An id or its start, a state, or conditions such as lr=0.1,0.2 and 'loss<0.5'.",
        show_default=False,
    ),
]
All = Annotated[bool, Option("--all", help="Add the points that have left the grid.")]


def _request(context: typer.Context, words: list[str] | None, **flags: object) -> "Request":
    from sweeper.app.plan import Request
    from sweeper.errors import SweeperError

    words = words or []
    has_code = context.obj or flags["entry"]
    if not words and not has_code:
        raise SweeperError(f"Name a config file, as in: sweeper {context.info_name} conf/ddd.yaml")
    has_file = bool(words) and (not has_code or "=" not in words[0] or Path(words[0]).exists())
    return Request(words[0] if has_file else None, words[has_file:], context.obj, **flags)  # type: ignore[arg-type]


def _version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"sweeper {version('sweeper')}")
        raise typer.Exit


@app.callback()
def _root(
    context: typer.Context,
    version: Annotated[
        bool, Option("--version", callback=_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    if context.invoked_subcommand != "down":
        from sweeper.cli.listener import warn_of_overdue

        warn_of_overdue()


@app.command()
def init(directory: Annotated[Path, Argument(metavar="[DIR]", help="Where to put it.")] = Path()) -> None:
    """Copy out a working project: conf/, train/ and tasks/."""
    from sweeper.cli.init import init

    init(directory)


@app.command()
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
    multirun: Multirun = False,
    json: Json = False,
) -> None:
    """Show the runs, what is done, and the offers. Spends and writes nothing."""
    from sweeper.cli.plan import plan

    where = {"local": local, "cloud": cloud, "address": address, "slurm": slurm, "rehearse": rehearse}
    best = {"top": top, "from_sweep": from_sweep}
    plan(_request(context, words, dir=dir, entry=entry, count=count, hosts=hosts, **where, **best), json)


@app.command()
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
    """Do what is not done yet. Run it again to resume, or to watch.

    Exit status: 0 all done, 1 some runs failed, 2 bad input, 3 unfinished, 130 interrupted.
    """
    from sweeper.cli.run import Flags, run

    where = {"local": local, "cloud": cloud, "address": address, "slurm": slurm, "rehearse": rehearse}
    best = {"top": top, "from_sweep": from_sweep}
    request = _request(
        context, words, dir=dir, entry=entry, count=count, hosts=hosts, join=join, **where, **best
    )
    return run(request, Flags(retry_failed, detach, yes, partial, json))


@app.command()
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
    return check(request, limit, json)


@app.command()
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


@app.command()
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


@app.command()
def status(
    sweep: Annotated[
        str | None, Argument(metavar="[SWEEP]", help="Without one, the sweeps here.", autocompletion=_sweeps)
    ] = None,
    runs: Runs = None,
    sort: Annotated[
        str | None,
        Option(metavar="KEY", help="Sort by a metric, a varied key or a column; -KEY for falling."),
    ] = None,
    all: All = False,
    json: Json = False,
) -> None:
    """Show a sweep's runs, their time, their latest metrics and the cost."""
    from sweeper.cli.status import status

    status(sweep, all, json, runs or (), sort)


@app.command()
def show(sweep: Sweep, run: Runs = None, json: Json = False) -> None:
    """Show one run: its config, command line, attempts, time, speed, memory and files."""
    from sweeper.cli.show import show

    show(sweep, run or [], json)


@app.command()
def logs(
    sweep: Sweep,
    run: Runs = None,
    follow: Annotated[bool, Option("--follow", "-f", help="Keep printing until it ends.")] = False,
) -> None:
    """Print a run's output, or the end of every run's."""
    from sweeper.cli.logs import logs

    logs(sweep, run, follow)


@app.command()
def debug(sweep: Sweep, run: Runs = None) -> int:
    """Run one run in this terminal, where breakpoint() works. Nothing is recorded."""
    from sweeper.cli.debug import debug

    return debug(sweep, run or [])


@app.command()
def dashboard(sweep: Sweep) -> None:
    """Open a running sweep's Ray dashboard, signed in."""
    from sweeper.cli.dashboard import dashboard

    dashboard(sweep)


@app.command()
def report(
    sweeps: Annotated[
        list[str],
        Argument(
            metavar="SWEEP...", help="A name or a folder. Several are compared.", autocompletion=_sweeps
        ),
    ],
    x: Annotated[str | None, Option("--x", metavar="KEY", help="The varied key along the x axis.")] = None,
    y: Annotated[str | None, Option("--y", metavar="METRIC", help="The metric to plot and rank by.")] = None,
    group_by: Annotated[
        list[str] | None, Option(metavar="KEY", help="A line for each value of these.")
    ] = None,
    over: Annotated[
        str | None, Option(metavar="COUNTER", help="Draw the curves over time, dollars or a logged counter.")
    ] = None,
    all: All = False,
) -> None:
    """Write the page, figures and tables. Works mid-sweep too."""
    from sweeper.cli.report import report

    report(sweeps, x, y, group_by and [key for keys in group_by for key in keys.split(",")], over, all)


@app.command()
def clean(
    sweep: Sweep,
    keep_best: Annotated[int, Option(min=0, metavar="K", help="How many configs keep all their files.")] = 1,
    yes: Annotated[bool, Option("--yes", "-y", help="Delete without being asked.")] = False,
) -> None:
    """Show what takes the space, and delete the checkpoints and large files of all but the best."""
    from sweeper.cli.clean import clean

    clean(sweep, keep_best, yes)


@app.command()
def sync(sweep: Sweep) -> None:
    """Send W&B whatever it is missing."""
    from sweeper.cli.report import sync

    sync(sweep)


@app.command()
def stop(sweep: Sweep, runs: Runs = None) -> int:
    """Save and end a running sweep, or end only the named runs, as pruned."""
    from sweeper.cli.steer import stop_runs
    from sweeper.cli.stop import stop

    if not runs:
        return stop(sweep)
    stop_runs(sweep, runs)
    return 0


@app.command()
def redo(
    sweep: Sweep,
    runs: Runs = None,
    old_code: Annotated[
        bool, Option("--old-code", help="Take the runs that were made with an earlier version of the code.")
    ] = False,
) -> None:
    """Set runs' results aside, so that the next `run` trains them afresh."""
    from sweeper.cli.steer import redo

    redo(sweep, runs or [], old_code)


@app.command()
def pull(sweep: Sweep) -> int:
    """Bring a cloud sweep's results home. A machine that was waiting for that is released."""
    from sweeper.cli.stop import pull

    return pull(sweep)


@app.command()
def down(
    sweep: Annotated[
        str | None,
        Argument(metavar="[SWEEP]", help="A name under sweeps/, or a folder.", autocompletion=_sweeps),
    ] = None,
    all: Annotated[bool, Option("--all", help="Every lease of this user, whatever its folder.")] = False,
    discard: Annotated[bool, Option("--discard", help="Do not wait to save and pull first.")] = False,
) -> int:
    """Release rented machines now. Their results are saved and pulled first."""
    from sweeper.cli.stop import down

    return down(sweep, all, discard)
