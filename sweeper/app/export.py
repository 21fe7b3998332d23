"""Writes a sweep, or some of its runs, as a config file. No file is given out before it has planned the same ids."""

import re
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import chdir
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from sweeper.app import recall
from sweeper.app.request import Request
from sweeper.app.selecting import select
from sweeper.config import bundle_root, tree
from sweeper.config.load import Written
from sweeper.config.tree import ABSENT, Tree
from sweeper.config.writing import documents, yaml_text
from sweeper.errors import SweeperError
from sweeper.model import Run, Sweep
from sweeper.store import grids
from sweeper.store.folder import shown
from sweeper.store.remaining import known_runs
from sweeper.store.results import Results

# What a Hydra app is told besides the values of its config.
_FOR_HYDRA = re.compile(r"hydra[./]|~sweeper$|--config-(path|name)=")


@dataclass(frozen=True)
class Export:
    text: str
    notes: list[str]


def export(results: Results, words: Sequence[str]) -> Export:
    """Return a config that plans the sweep's runs, or only those that the words name."""
    recalled, saved = recall.recall(results.folder), grids.load(results.folder)
    in_grid = {run.id: run for run in known_runs(results.planned, saved.space, results.history)}
    runs = [in_grid.get(one.id, one.run) for one in select(results, words)] if words else [*in_grid.values()]
    is_search = bool(saved.recipe) and not words
    readings, problems = _readings(recalled)
    attempts: list[tuple[Callable[[], Tree], bool]] = []
    if not words and not saved.top:
        attempts += [(partial(documents.as_written, one), is_search) for one in readings]
    attempts += [(partial(documents.listing, one, runs), False) for one in readings if runs]
    from_records = len(attempts)
    attempts += [(partial(documents.from_records, saved, runs, app), False) for app in (False, True) if runs]
    for number, (build, searches) in enumerate(attempts):
        try:
            with chdir(recalled.cwd):
                document = _finished(build(), saved, recalled, is_whole=not words, searches=searches)
                again = _planned(text := yaml_text.dump(document), recalled.folder.path.name)
        except SweeperError as error:
            problems.append(str(error))
            continue
        if again.space == saved.space if searches else _has_runs(again, runs):
            notes = list(_notes(recalled, saved, number >= from_records, is_search and not searches))
            if saved.notify_mark and "notify" not in document["sweeper"]:
                notes.append(
                    "Its sweeper.notify is a secret, and is left out. Add notify: ${oc.env:NOTIFY_URL}."
                )
            return Export(text, notes)
    raise SweeperError(
        f"{recalled.folder.name} cannot be written as one config file that gives its runs the same ids and "
        f"arguments. {problems[0] if problems else 'What they depend on may have changed since.'}\n"
        f"For a run's values: sweeper show {recalled.folder.name} RUN"
    )


def _readings(recalled: recall.Recalled) -> tuple[list[Written], list[str]]:
    """Return the ways in which today's files read as the sweep before any `--top`, or why they do not."""
    found: list[Written] = []
    try:
        request = Request(str(recalled.folder.path)).resolved()
        overrides = [*recalled.grid["overrides"], *recall.settings_in(recalled.follow_up[1])]
        request = replace(request, top=None, overrides=overrides)
        request.load(request.rehearse, found.append)
    except SweeperError as error:
        return found, [] if recalled.lacks_config else [str(error)]
    return found, []


def _finished(
    document: Tree, saved: Sweep, recalled: recall.Recalled, is_whole: bool, searches: bool
) -> Tree:
    """Add what the command line or the file's own name said. Only the whole sweep goes on in the same folder."""
    name = recalled.folder.path.name if is_whole and not saved.rehearsal else ABSENT
    section = {"name": name if name is ABSENT else tree.literal(name)}
    section |= {key: value for key, value in document["sweeper"].items() if key != "name"}
    if saved.bundled and "root" not in section:
        section["root"] = tree.literal(str(bundle_root()))
    if saved.rehearsal or not is_whole:
        section["rehearsal"] = ABSENT
    if not is_whole and section.get("early_stop"):
        section["early_stop"] = None if "searchpath" in document.get("hydra", {}) else ABSENT
    if searches and saved.settings.search and saved.settings.search.runs:
        section = tree.put(section, ("search", "runs"), saved.settings.search.runs)
    if not searches and (saved.top or not is_whole) and tree.get(section, "metric.target") is not None:
        section = tree.put(section, ("metric", "target"), ABSENT)  # it would end the sweep at its first run
    return document | {"sweeper": {key: value for key, value in section.items() if value is not ABSENT}}


def _planned(text: str, name: str) -> Sweep:
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "exported.yaml")
        path.write_text(text, encoding="utf-8", errors="surrogateescape")
        try:
            return Request(str(path), dir=Path(directory, "sweep")).load(rehearse=False)
        except SweeperError as error:
            raise SweeperError(str(error).replace(str(path), name)) from None


def _has_runs(sweep: Sweep, runs: Sequence[Run]) -> bool:
    planned = {run.id: run for run in sweep.runs}
    return planned.keys() == {run.id for run in runs} and all(
        _is_started_alike(run, planned[run.id]) for run in runs
    )


def _is_started_alike(old: Run, new: Run) -> bool:
    """Say whether two runs with one id are as long, and their program is given the same values."""
    if old.extent != new.extent:
        return False
    if any(word.startswith("--config-name=") for word in new.argv or ()):  # the app composes the file itself
        return any(word.startswith("hydra.run.dir=") for word in old.argv or ())

    def arguments(run: Run) -> Counter[str]:
        return Counter(word for word in run.argv or () if not _FOR_HYDRA.match(word))

    # A value that ids mask, such as the time, differs between any two plans.
    is_volatile = "masked" in old.identity and len(old.argv or ()) == len(new.argv or ())
    return is_volatile or arguments(old) == arguments(new)


def _notes(
    recalled: recall.Recalled, saved: Sweep, is_from_records: bool, lost_search: bool
) -> Iterator[str]:
    if is_from_records:
        yield (
            f"{saved.source} no longer gives these runs, so this has the values that they were run with, and no "
            "interpolations."
        )
    if lost_search:
        yield "This lists the runs that the search has drawn so far. It draws no more."
    if recalled.cwd != Path.cwd():
        yield f"Run it from {shown(recalled.cwd)}."
