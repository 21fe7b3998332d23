"""The commands that write out or tidy a sweep's results."""

from typing import Annotated

import typer
from typer import Argument, Option

from sweeper.cli.commands.arguments import All, Sweep, complete_sweep

commands = typer.Typer()


@commands.command()
def report(
    sweeps: Annotated[
        list[str],
        Argument(
            metavar="SWEEP...",
            help="A name or a folder. Several are compared.",
            autocompletion=complete_sweep,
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
    columns: Annotated[
        list[str] | None,
        Option(metavar="A,B", help="The paper table's columns: metrics, axes, runs, steps and ci."),
    ] = None,
    digits: Annotated[
        int | None, Option(min=0, max=15, metavar="N", help="The paper table's decimal places.")
    ] = None,
    top: Annotated[
        int | None, Option(min=1, metavar="K", help="Keep only the best K configs in the paper table.")
    ] = None,
    all: All = False,
) -> None:
    """Write the page, figures and tables. Works mid-sweep too."""
    from sweeper.cli.report import report
    from sweeper.report.paper import TableStyle

    report(sweeps, x, y, _split(group_by) or None, over, all, TableStyle(_split(columns), digits, top))


def _split(lists: list[str] | None) -> list[str]:
    return [name for names in lists or () for name in names.split(",")]


@commands.command()
def clean(
    sweep: Sweep,
    keep_best: Annotated[int, Option(min=0, metavar="K", help="How many configs keep all their files.")] = 1,
    yes: Annotated[bool, Option("--yes", "-y", help="Delete without being asked.")] = False,
) -> None:
    """Show what takes the space, and delete the checkpoints and large files of all but the best."""
    from sweeper.cli.clean import clean

    clean(sweep, keep_best, yes)


@commands.command()
def sync(sweep: Sweep) -> None:
    """Send W&B whatever it is missing."""
    from sweeper.cli.report import sync

    sync(sweep)
