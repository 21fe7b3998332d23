"""The commands that stop runs and machines."""

from typing import Annotated

import typer
from typer import Argument, Option

from sweeper.cli.commands.arguments import Runs, Sweep, complete_sweep

commands = typer.Typer()


@commands.command()
def stop(sweep: Sweep, runs: Runs = None) -> int:
    """Save and end a running sweep, or only the named runs.

    \f
    Runs get `stop_grace` to save, and keep what they have logged. Without a RUN, a rented machine's results
    are pulled and it is released, as are the sweep's benches and trials; the next `run` resumes. Runs that
    you name end as `pruned`, and stay so until you `redo` them. `best` is refused while the metric is a
    guess.
    """
    from sweeper.cli.steer import stop_runs
    from sweeper.cli.stop import stop

    if not runs:
        return stop(sweep)
    stop_runs(sweep, runs)
    return 0


@commands.command()
def redo(
    sweep: Sweep,
    runs: Runs = None,
    old_code: Annotated[
        bool, Option("--old-code", help="Take the runs that were made with an earlier version of the code.")
    ] = False,
) -> None:
    """Set runs' results aside, for the next `run` to train afresh.

    \f
    They become `waiting`, with no attempts, no checkpoints and an empty `run_dir`. Their folders move to
    `set-aside/` in the sweep's folder. `--old-code` takes the runs that used a file which is different today,
    including those that you stopped; with RUN words, only those that match. A running sweep ends these runs
    but does not start them again, because it has the old code.
    """
    from sweeper.cli.steer import redo

    redo(sweep, runs or [], old_code)


@commands.command()
def pull(sweep: Sweep) -> int:
    """Bring a cloud sweep's results home. A machine that was waiting for that is released.

    \f
    It also fetches from SSH hosts, and includes checkpoints. The exit status is 3 if not everything came.
    """
    from sweeper.cli.stop import pull

    return pull(sweep)


@commands.command()
def down(
    sweep: Annotated[
        str | None,
        Argument(metavar="[SWEEP]", help="A name under sweeps/, or a folder.", autocompletion=complete_sweep),
    ] = None,
    all: Annotated[bool, Option("--all", help="Every lease of this user, whatever its folder.")] = False,
    discard: Annotated[bool, Option("--discard", help="Do not wait to save and pull first.")] = False,
) -> int:
    """Release rented machines now. Their results are saved and pulled first.

    \f
    Give a SWEEP or `--all`. With `--discard`, whatever has not been copied is lost.
    """
    from sweeper.cli.stop import down

    return down(sweep, all, discard)
