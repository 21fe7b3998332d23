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
    """Show a sweep's runs, their time, metrics and cost.

    \f
    It shows the latest grid, and first refreshes the local copy of a sweep that runs elsewhere. With
    `--sort`, runs that have no value come last. `--json` has:

    - `name`, `dir`, `state` (`running`, `stopped` or `finished`) and `cost_usd`.
    - `runs`, each with `id`, `params`, `state`, `attempts` (a count), `step`, `metrics` (the latest values),
      `cost_usd` and `seconds`.
    - `workers`, while several run, each with `session`, `host`, `job` and `runs`.
    - `jobs`, while Slurm has any, each with `id`, `state`, `restarts`, `node`, and the `reason` that it is
      pending.
    - `leases`, each with `id`, `cloud`, `region`, `instance`, `usd_per_hour`, `released`, `spent_usd` and
      `ssh`, and in a fleet `fleet` and `spot`. A start on SSH hosts is a lease whose `hosts` says of each:
      `starting`, `head`, `joined`, `away` or `over`.
    """
    from sweeper.cli.status import status

    status(sweep, all, json, runs or (), sort)


@commands.command()
def show(sweep: Sweep, run: Runs = None, json: Json = False) -> None:
    """Show one run in full, or those of the best config.

    That is the command line, checkpoint, config, attempts, time, speed, memory and files.

    \f
    The command line is the last attempt's, and the speed leaves out the time before the first step. `--json`
    is a run as in `status`, whose `attempts` are a list, with `config`, `entry`, `argv`, `cwd`, `env`,
    `sources` (of its metrics), `step_from`, `checkpoints`, `seconds_per_step`, `peak_gpu_bytes`,
    `peak_host_bytes`, `dir`, `files` (sizes by name), `files_note` (null unless they may not be the result's)
    and `set_aside` (folders). For several runs it is `{"runs": [...]}`.
    """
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
    """Run one run in this terminal, where breakpoint() works. Nothing is recorded.

    \f
    It runs `prepare`, and then the run from its beginning, with its config, environment and thread count as
    in the sweep, but with today's code and on this machine's first GPUs. Its `run_dir` is deleted afterwards.
    With `best`, it takes the first finished seed. The exit status is the run's. For a sweep that has not
    started, use [`check`](#check).
    """
    from sweeper.cli.debug import debug

    return debug(sweep, run or [])


@commands.command()
def export(sweep: Sweep, run: Runs = None) -> None:
    """Print a config file that plans the same runs.

    With a RUN, such as best, the file has only those runs.

    \f
    `sweeper export SWEEP > s.yaml` gives the same ids and goes on in the same folder. With a RUN, the file is
    a new sweep, named after the file. Run either from the project's directory. The file is planned before it
    is printed, and it is an error if the ids or arguments would differ. Comments and `notify` URLs are left
    out. If the config has been edited or deleted, the file has the values from the sweep's folder, and says
    so.
    """
    from sweeper.cli.export import export

    export(sweep, run or [])
