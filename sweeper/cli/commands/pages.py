"""The commands that open a page in the browser."""

from typing import Annotated

import typer
from typer import Argument, Option

from sweeper.cli.commands.arguments import Sweep, complete_sweep

commands = typer.Typer()


@commands.command()
def ui(
    sweep: Annotated[
        str | None,
        Argument(
            metavar="[SWEEP]", help="Without one, the list of the sweeps here.", autocompletion=complete_sweep
        ),
    ] = None,
    port: Annotated[
        int | None,
        Option(min=0, max=65535, metavar="N", help="Listen here. Unless given, 8642 or any free port."),
    ] = None,
    no_open: Annotated[bool, Option("--no-open", help="Only print the address.")] = False,
) -> None:
    """Watch sweeps in a browser: ranking, curves, GPUs and cost.

    It listens on loopback until Ctrl-C, and prints an address with a token that is new each time. Over SSH it opens
    no browser, and prints the `ssh -L` command to use.
    """
    from sweeper.cli.ui import ui

    ui(sweep, port, not no_open)


@commands.command()
def dashboard(sweep: Sweep) -> None:
    """Open a running sweep's Ray dashboard, signed in.

    \f
    For a rented machine it goes through an SSH tunnel. A fleet has no dashboard, nor has a worker that joined.
    """
    from sweeper.cli.dashboard import dashboard

    dashboard(sweep)
