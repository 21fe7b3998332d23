"""Stops single runs, sets results aside, and retries failed runs, wherever the sweep is."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

from sweeper.app import jobs
from sweeper.app.selecting import best, names_best, select
from sweeper.backends.base import Launch, Listener
from sweeper.backends.remote.payload import state_files
from sweeper.errors import SweeperError, Unfinished
from sweeper.formatting import listed
from sweeper.model import State, Sweep
from sweeper.project import used
from sweeper.store import grids, steering
from sweeper.store.folder import Folder
from sweeper.store.journal import Attempt
from sweeper.store.jsonl import Record
from sweeper.store.results import Results, RunResult, check_version

_PATIENCE_S = 60.0  # after `stop_grace`


def stop(results: Results, runs: Sequence[RunResult], listener: Listener) -> None:
    """End these runs as pruned, and return once only members of stacks are still running."""
    _request(results, "stop", runs, listener)


def redo(results: Results, runs: Sequence[RunResult], listener: Listener) -> Path:
    """Set these runs' results aside, and return the folder that their files have moved to."""
    name = _request(results, "redo", runs, listener)
    after = Results(results.folder, since=results)
    for run in runs:
        if run.id not in after.history.attempts and not _under_way(after, [run.id]):
            after.history.steering.put_away(run.id)
    return results.folder.set_aside(name)


def retry(launch: Launch, listener: Listener) -> None:
    """Give the failed runs of this launch their retries again."""
    if grids.paths(launch.folder):
        results = Results(launch.folder)
        if request := steering.draft_retry(results, launch.remaining()):
            deliver(results, *request, listener, state_files(results, request[1]["runs"]))


def update_views(folder: Folder) -> list[str]:
    """Take what was set aside out of the report and W&B, and return what there is to tell the user."""
    from sweeper import tracking
    from sweeper.report.write import write_report

    results = Results(folder)
    if folder.report.exists():
        write_report(results)
    if results.running or not folder.wandb.exists():  # a running sweep sees to W&B by itself
        return []
    with tracking.follow(folder) as follower:
        said = follower.finish(_PATIENCE_S)
    return said if tracking.is_online(folder) else []


def to_steer(results: Results, words: Sequence[str]) -> list[RunResult]:
    """Return the runs that the words name. A guess at which are the best neither prunes nor sets aside any."""
    if names_best(words) and (ranking := best(results)[0]).guessed:
        raise SweeperError(
            f"{results.name} is ranked by {ranking.metric}, which is a guess, so `best` may not stop or redo runs. "
            f"Name them by their values. To see them: sweeper status {results.folder.name} best"
        )
    return select(results, words)


def to_redo(results: Results, words: Sequence[str], old_code: bool, listener: Listener) -> list[RunResult]:
    """Return the runs that the words name and that have something to set aside."""
    if not words and not old_code:
        name = results.folder.name
        raise SweeperError(f"Name the runs, as in `sweeper redo {name} lr=0.1`, or give --old-code.")
    chosen = [run for run in to_steer(results, words) if run.attempts or run.state is State.PRUNED]
    if not old_code:
        return chosen
    old = used.outdated(
        located(results.folder).root, results.folder, {run.id: run.attempts for run in chosen}
    )
    if not old:
        which = f"that matches {' '.join(words)} " if words else ""
        raise SweeperError(f"No run of {results.name} {which}was made with other code than today's.")
    listener.say(f"Today's code differs in {listed(sorted(set[str]().union(*old.values())))}.")
    return [run for run in chosen if run.id in old]


def located(folder: Folder) -> Sweep:
    """Return the folder's sweep, with its root where the project is now. The two may have moved together."""
    sweep, way = grids.load(folder), grids.newest(folder).get("root_from_folder")
    beside = (folder.path.resolve() / way).resolve() if way else sweep.root
    # A folder that was copied with its project belongs to the copy, though the original is still there.
    with_it = folder.path.resolve().is_relative_to(beside) and Path.cwd().is_relative_to(beside)
    for root in (beside, sweep.root) if with_it else (sweep.root, beside):
        if root.is_dir():
            return replace(sweep, root=root)
    raise SweeperError(
        f"The project of {folder.name} is no longer in {sweep.root}. Run `sweeper run` in it once."
    )


def _request(
    results: Results, kind: Literal["stop", "redo"], runs: Sequence[RunResult], listener: Listener
) -> str:
    ids = [run.id for run in runs]
    path, record = steering.draft(results.folder, kind, ids, results.history.sessions)
    deliver(results, path, record, listener)
    wait_until_taken(results, path.stem, listener, ids)
    return path.stem


def deliver(
    results: Results, path: Path, record: Record, listener: Listener, needs: Iterable[str] = ()
) -> None:
    """Add a file to the sweep folder. Machines with their own disks get it after the files that it `needs`."""
    check_version(results)
    jobs.holder(results.folder, listener).push(path, record, needs)


def wait_until_taken(results: Results, name: str, listener: Listener, ending: Sequence[str] = ()) -> None:
    """Wait until every controller has acted on a file, and these runs are no longer running.

    A stack's members are not waited for: their process goes on for the others until it can save them all.
    """
    folder = results.folder
    give_up = time.monotonic() + float(results.settings["stop_grace"].removesuffix("s")) + _PATIENCE_S
    began = set(results.history.sessions)  # workers that keep arriving read the file as they begin
    while (results := Results(folder, since=results)).running:
        asked = [one for one in results.alive if not one.start or (one.name in began and one.taken)]
        # A later grid may have taken this one's place before the controller looked.
        taken = all(name in one.taken for one in asked) or (not ending and results.grid_file.stem != name)
        if taken and all(one.stacked > 1 for one in _under_way(results, ending)):
            return
        if time.monotonic() > give_up:
            raise Unfinished(
                f"{results.name} has been asked, and has not yet answered. Look: sweeper status {folder.name}"
            )
        time.sleep(0.1)
        jobs.holder(folder, listener).refresh()


def _under_way(results: Results, run_ids: Sequence[str]) -> list[Attempt]:
    """Return these runs' attempts that are running, even if they have been set aside."""
    history, alive = results.history, {one.name for one in results.alive}
    homes = history.attempts, history.set_aside
    attempts = (one for run_id in run_ids for home in homes for one in home.get(run_id, ()))
    return [one for one in attempts if one.ended is None and one.session in alive]
