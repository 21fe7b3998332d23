"""Tells a sweep folder that moved with its project from one that belongs to another project."""

import os
from pathlib import Path

from sweeper.model import Sweep
from sweeper.store.folder import Folder
from sweeper.store.jsonl import Record


def other_project(sweep: Sweep, folder: Folder, grid: Record, code: Record) -> Path | None:
    """Return the project that the folder's runs came from, if that is not the sweep's own.

    `grid` is the folder's newest, and `code` a version that its runs used. A project counts as another only
    while it is still there: one that is gone may have become this one.
    """
    if sweep.bundled or grid["bundled"]:  # it lies wherever sweeper is installed, until `init` copies it
        return None
    here, then = folder.path.resolve(), Path(grid["root"])
    beside = Path(os.path.normpath(here / way)) if (way := grid.get("root_from_folder")) else None
    if any(place and place.resolve() == sweep.root.resolve() for place in (then, beside)):
        return None
    if beside and _holds(beside, code):
        return beside
    copied_in = here.is_relative_to(Path.cwd()) and grid["settings"].get("root") == sweep.settings.root
    return then if not copied_in and _holds(then, code) else None


def _holds(place: Path, code: Record) -> bool:
    names = code.get("files") or ["."]
    return 2 * sum(os.path.exists(place / name) for name in names) > len(names)
