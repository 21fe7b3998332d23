"""`sweeper init`."""

from pathlib import Path

from sweeper.app.init import copy_project
from sweeper.cli import terminal
from sweeper.cli.terminal import say
from sweeper.formatting import count


def init(directory: Path) -> None:
    written, kept = copy_project(directory.expanduser())
    out = terminal.console()
    for path in kept:
        say(out, f"Kept your {path}, which differs from the bundled one.", "yellow")
    say(out, f"Wrote {count(len(written), 'file')} to {directory.absolute()}.")
    say(out, f"Next{'' if directory == Path() else ', in that folder'}: sweeper run conf/ddd.yaml")
