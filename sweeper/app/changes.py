"""Compares the project as it is now with the one that a folder's runs came from."""

from collections.abc import Mapping

from sweeper.errors import SweeperError
from sweeper.formatting import count, listed
from sweeper.model import State, Sweep
from sweeper.project import code_version, used
from sweeper.project.ownership import other_project
from sweeper.report.ranking.source import code_differences
from sweeper.store.folder import shown
from sweeper.store.results import Results


def check_project(sweep: Sweep, past: Results) -> None:
    """Raise if the folder holds another project's runs, which may have the same ids as this one's."""
    starts = [one.code for one in past.history.all_attempts() if one.code]
    code = code_version.stored(past.folder, starts[-1]) if starts else None
    if code is not None and (other := other_project(sweep, past.folder, past.grid, code)):
        raise SweeperError(
            f"{shown(past.folder.path)} holds the runs of another project, {other}, and this one is {sweep.root}.\n"
            "Give this sweep its own folder, with sweeper.name=NAME or --dir. If the two are one project, "
            "copy the folder into this one's sweeps/."
        )


def notes_on_code(sweep: Sweep, past: Results, states: Mapping[str, State]) -> list[str]:
    """Return a note that names the files in which the code of the sweep's runs differs, if any does."""
    runs = [run for run in past.runs if run.id in states and run.attempts]
    old = used.outdated(sweep.root, past.folder, {run.id: run.attempts for run in runs})
    if not old:
        return []
    files = listed(sorted(set[str]().union(*old.values())))
    if code_differences(past).files or State.WAITING in states.values():
        news = f"Mixed code: today's and that of {count(len(old), 'run')} so far differ in {files}"
    else:
        news = f"Changed since this sweep's runs were made: {files}. {count(len(old), 'run')} had the old version"
    return [f"{news}. If a change affects results: sweeper redo {past.folder.name} --old-code"]
