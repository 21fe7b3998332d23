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
    """Write the page, figures and tables. Works mid-sweep too.

    \f
    It writes to `report/` in the sweep's folder, replacing the last report. A comparison goes to
    `report/vs-OTHER/` in the first sweep's.

    - `--x` takes an axis, a metric, `step`, `time` or `dollars`. The default is the first numeric axis, else
      the first axis, else the step. `width` will do for `model.width`.
    - `--y` defaults to `metric.name`, or else to a guess.
    - `--group-by` gives each value a colour, and shows the runs apart if you name the repeat axis. The
      default is all the other axes if that makes at most 6 lines, and else the first of them. The remaining
      axes get up to 12 panels.
    - `--over time` leaves out waiting, and work that a crash undid. If you log a `time` yourself, sweeper's
      own is `sweeper.time`. `dollars` is the run's share of the bill. A counter is a metric that never falls,
      such as `tokens`.
    - `--columns`, `--digits` and `--top` shape only `configs.md` and `configs.tex`. Axes come first, and
      naming some drops the others. Without `--digits`, each column gets one precision from its spreads. Whole
      numbers stay whole.

    No option is remembered, so the next `run` or `report` writes the default report again.
    """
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
    """Free disk space, after showing what takes it.

    It deletes the checkpoints and large files of all but the best.

    \f
    The other done and pruned runs lose their checkpoints and, in their `run_dir`, every `.pt`, `.pth`,
    `.ckpt` and `.safetensors` and every file of 1 MiB or more. Metrics, configs, logs and tables are never
    deleted, and it says why it keeps what it keeps. Without a metric and a goal that are no guess, only
    `--keep-best 0` deletes anything. It is safe while the sweep runs. A cleaned run that you extend starts
    over.
    """
    from sweeper.cli.clean import clean

    clean(sweep, keep_best, yes)


@commands.command()
def sync(sweep: Sweep) -> None:
    """Send W&B whatever it is missing.

    \f
    It is safe to repeat, also on a copy of the folder. It skips running runs, and unfinished ones that W&B
    has more of. It exits with 2 without a usable key, and with 3 if W&B cannot be reached.
    """
    from sweeper.cli.report import sync

    sync(sweep)
