"""The commands that open a page in the browser."""

import typer

from sweeper.cli.commands.arguments import Sweep

commands = typer.Typer()


@commands.command()
def dashboard(sweep: Sweep) -> None:
    """Open a running sweep's Ray dashboard, signed in."""
    from sweeper.cli.dashboard import dashboard

    dashboard(sweep)
