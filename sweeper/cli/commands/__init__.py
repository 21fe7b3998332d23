"""Every command and flag. This package is all that `--help` has to import."""

from typing import Annotated

import typer
from typer import Option

from sweeper.cli.commands import pages, results, running, runs, steering
from sweeper.cli.commands.help import PlainCommand

app = typer.Typer(
    help="From a YAML grid of training runs to finished curves, for the fewest dollars.\n\n"
    "Try: sweeper run conf/ddd.yaml",
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for group in (running, runs, pages, results, steering):
    for command in group.commands.registered_commands:
        command.cls = PlainCommand
    app.add_typer(group.commands)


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
