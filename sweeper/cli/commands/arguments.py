"""The arguments and flags that several commands take."""

import glob
import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option


def complete_sweep(incomplete: str) -> list[str]:
    """Return the sweeps that the shell may complete a word to."""
    from sweeper.store.folder import Folder

    return [folder.path.name for folder in Folder.here() if folder.path.name.startswith(incomplete)]


def complete_config(context: Context, incomplete: str) -> list[str]:
    """Return the sweeps and the files that the shell may complete the first word of `run` to."""
    if context.params.get("words"):
        return []
    paths = (path + "/" * os.path.isdir(path) for path in sorted(glob.glob(f"{glob.escape(incomplete)}*")))
    files = [path for path in paths if path.endswith(("/", ".yaml", ".yml"))]
    # With no sweep to offer, the shell completes files by itself.
    return sweeps + files if (sweeps := complete_sweep(incomplete)) else []


Config = Annotated[
    list[str] | None,
    Argument(
        metavar="CONFIG|SWEEP [OVERRIDE]... [-- COMMAND]",
        help="A YAML file, or the name of a sweep, which stands for what it was last run with. Then overrides "
        "in Hydra's grammar: lr=0.1 sets a value, lr=0.1,0.01 an axis.",
        show_default=False,
        autocompletion=complete_config,
    ),
]
Sweep = Annotated[
    str, Argument(metavar="SWEEP", help="A name under sweeps/, or a folder.", autocompletion=complete_sweep)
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
Jobs = Annotated[
    int | None, Option("--jobs", "-j", min=1, metavar="N", help="At most N runs at once on this machine.")
]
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
        help="An id or its start, a state, best, or conditions such as lr=0.1,0.2 and 'loss<0.5'.",
        show_default=False,
    ),
]
All = Annotated[bool, Option("--all", help="Add the points that have left the grid.")]
