"""The commands that look at a sweep's runs."""

from typing import Annotated

import typer
from typer import Argument, Option

from sweeper.cli.commands.arguments import All, Json, Runs, Sweep, complete_sweep

commands = typer.Typer()


@commands.command()
def status(
    sweep: Annotated[
        str | None,
        Argument(metavar="[SWEEP]", help="Without one, the sweeps here.", autocompletion=complete_sweep),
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


@commands.command()
def show(sweep: Sweep, run: Runs = None, json: Json = False) -> None:
    """Show one run, or those of the best config: command line, checkpoint, config, attempts and files."""
    from sweeper.cli.show import show

    show(sweep, run or [], json)


@commands.command()
def logs(
    sweep: Sweep,
    run: Runs = None,
    follow: Annotated[bool, Option("--follow", "-f", help="Keep printing until it ends.")] = False,
) -> None:
    """Print a run's output, or the end of every run's."""
    from sweeper.cli.logs import logs

    logs(sweep, run, follow)


@commands.command()
def debug(sweep: Sweep, run: Runs = None) -> int:
    """Run one run in this terminal, where breakpoint() works. Nothing is recorded."""
    from sweeper.cli.debug import debug

    return debug(sweep, run or [])


@commands.command()
def export(sweep: Sweep, run: Runs = None) -> None:
    """Print a config file that plans the same runs. With a RUN, such as best, it is that run's own config."""
    from sweeper.cli.export import export

    export(sweep, run or [])
