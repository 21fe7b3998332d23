"""Builds a sweep on ranked results: its own, for `--top`, or another sweep's, for `--from`."""

import copy
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from sweeper.config import Sources, Top, joined, keep_ids
from sweeper.errors import SweeperError
from sweeper.formatting import and_more, count, direction
from sweeper.model import FROM, FROM_CHECKPOINT, FROM_DIR, Run, State, Sweep, map_text
from sweeper.report.notices import about_the_metric, tally
from sweeper.report.ranking.leaderboard import Config, ranked
from sweeper.settings import FromBest
from sweeper.store import checkpoints, grids, leases, run_files, schema, sources
from sweeper.store.folder import Folder, shown
from sweeper.store.results import Results, RunResult

_MOST_LISTED = 10

Refresh = Callable[[Path], object] | None


class OnlyRehearsed(SweeperError):
    """The sweep has not been run, and its rehearsal has."""


def _current(folder: Folder, refresh: Refresh) -> Results:
    if refresh and leases.unsettled(folder):
        refresh(folder.path)
    return Results(folder)


def _best(results: Results, wanted: int, flag: str) -> tuple[list[Config], list[str]]:
    """Return the best configs, and what to tell the user about them."""
    ranking, name = ranked(results), results.folder.name
    valued = [
        config for config in ranking.configs if config.count and not (config.not_finite or config.broken)
    ]
    best = _spread(ranking.front, wanted) if len(ranking.front) > wanted else valued[:wanted]
    if not best:
        why = " ".join(about_the_metric(results, ranking)) or "Finish some of its runs first."
        raise SweeperError(f"{flag} finds no config of {name} to rank. It has {tally(results)}. {why}")
    goal = direction(ranking.goal)
    guess = ", a guess: set sweeper.metric" if ranking.guessed else ""
    lines = [f"  {config.label}: {config.summary}  {config.note}".rstrip() for config in best[:_MOST_LISTED]]
    lines += [f"  {and_more(len(best) - _MOST_LISTED)}"] if len(best) > _MOST_LISTED else []
    few = ", which is all that it has ranked" if len(best) < wanted else ""
    heading = f"The best {count(len(best), 'config')} of {name}{few} ({goal} {ranking.title}{guess}):"
    if len(ranking.front) > wanted:
        heading = (
            f"{wanted:,} of the {len(ranking.front):,} configs on the front of {name} ({ranking.title}):"
        )
    notes = ["\n".join([heading, *lines])]
    if results.state != "finished":
        notes.append(f"{name} is not finished ({tally(results)}). Only its finished runs were ranked.")
    return best, notes


def _spread(front: list[Config], wanted: int) -> list[Config]:
    """Return so many configs at even steps along the front, from its first to its last."""
    return [front[round(at * (len(front) - 1) / max(1, wanted - 1))] for at in range(wanted)]


class Finder:
    """Finds the runs of another sweep that `sweeper.from_best` names."""

    def __init__(self, refresh: Refresh) -> None:
        self._refresh = refresh
        self._results: Results | None = None
        self._runs: dict[str, RunResult] = {}
        self._notes: list[str] = []

    def __call__(self, wanted: FromBest) -> Sources:
        self._results = results = _current(Folder.find(wanted.sweep), self._refresh)
        best, self._notes = _best(results, wanted.top, "--from")
        done = [run for config in best for run in config.runs if run.state is State.DONE]
        self._runs = {f"{run.id}-{results.history.attempts[run.id][-1].name}": run for run in done}
        config = (Path(results.grid["root"]) / results.grid["source"]).resolve()
        if not config.exists():  # the project has moved, or the config was named from another folder
            config = Path(results.grid["source"]).resolve()
        runs = {name: one.run for name, one in self._runs.items()}
        return Sources(runs, config, results.grid["overrides"], results.settings.get("repeat"), results.axes)

    def completed(self, sweep: Sweep, folder: Folder) -> Sweep:
        """Return the sweep with the places of the files that it takes, or raise if one that is needed is gone."""
        if not (results := self._results):
            return sweep
        if results.folder.path.resolve() == folder.path.resolve():
            raise SweeperError(
                f"{sweep.source}: {folder.name} cannot take its points from itself. Give the new sweep a name, as "
                f"in sweeper.name={folder.path.name}-test. For more seeds or epochs, use --top without --from."
            )
        places: dict[str, str] = {}
        for name, run in self._runs.items():
            attempts = [results.attempt_dir(one) for one in results.history.attempts[run.id]]
            places[f"{name}/{FROM_DIR}"] = str(results.folder.run_dir(run.id))
            if any(f"{name}/{FROM_CHECKPOINT}" in (one.sources or ()) for one in sweep.runs):
                saved = [one.path for one in checkpoints.committed(attempts)[:1] if one.is_whole()]
                places[f"{name}/{FROM_CHECKPOINT}"] = str(saved[0] if saved else attempts[-1].checkpoint(0))
        sweep = replace(sweep, sources=places)
        absent: list[str] = []
        doubts: list[str] = []
        for name, place in sources.needed(sweep, folder).items():
            self._check(sweep, results, name, place)
            absent = absent or self._absent(sweep, name, place)
            run = self._runs[name.partition("/")[0]]
            if name.endswith(FROM_DIR) and (doubt := run_files.doubt(run)):
                doubts.append(f"Run {run.label} of {results.name} {doubt}")
        return replace(sweep, notes=(*self._notes, *absent, *doubts[:_MOST_LISTED], *sweep.notes))

    def _check(self, sweep: Sweep, results: Results, name: str, place: Path) -> None:
        source, _, kind = name.partition("/")
        run, where = self._runs[source], f"{sweep.source}: run {self._runs[source].label} of {results.name}"
        is_cleaned = results.attempt_dir(run.attempts[-1]).cleaned.exists()
        if kind == FROM_CHECKPOINT and is_cleaned and not place.exists():
            raise SweeperError(
                f"{where} lost its checkpoint to `sweeper clean`. `sweeper redo` trains it again."
            )
        if why := run_files.mismatch(results, run):
            raise SweeperError(f"{where} {why}")
        if kind == FROM_CHECKPOINT and not place.exists():
            raise SweeperError(
                f"{where} has no checkpoint of sweeper.steps, or it is damaged. For a file that the run saved "
                "itself, write ${sweeper:from_dir}/NAME."
            )
        if kind == FROM_DIR and not (place.is_dir() and any(place.iterdir())):
            raise SweeperError(
                f"{where} has no files in {shown(place)}. A run must save them in sweeper.run_dir() or "
                "${sweeper:run_dir}. For the state given to sweeper.steps, write ${sweeper:from_checkpoint}."
            )

    def _absent(self, sweep: Sweep, name: str, place: Path) -> list[str]:
        """Return a note if a run names a file that its source's folder lacks."""
        texts: list[str] = []

        def collect(text: str) -> str:
            texts.append(text)
            return text

        for run in sweep.runs:
            if name in (run.sources or ()):
                map_text([run.config, run.argv or []], collect)
        for text in texts:
            _, found, inner = text.partition(f"{FROM}/{name}/")
            if found and not (place / inner.rstrip("'")).exists():
                has = ", ".join(sorted(one.name for one in place.iterdir())[:_MOST_LISTED])
                return [f"There is no {inner} in {shown(place)}. It has: {has}."]
        return []


def with_top(
    wanted: int,
    folder_of: Callable[[str], Folder],
    load: Callable[[Callable[[str], Top]], Sweep],
    refresh: Refresh,
) -> Sweep:
    """Return the folder's sweep with its best configs followed up. `load` builds the runs for a choice of them.

    The same command keeps its choice, since the results that it adds may change the ranking.
    """
    chooser = _Chooser(wanted, lambda name: _current(_started(folder_of(name)), refresh))
    sweep = chooser.joined(load(chooser.choose))
    if chooser.is_again and not chooser.resumes(sweep):
        chooser.may_resume = False
        sweep = chooser.joined(load(chooser.choose))
    return sweep


class _Chooser:
    def __init__(self, wanted: int, results_of: Callable[[str], Results]) -> None:
        self._wanted, self._results_of = wanted, results_of
        self.may_resume, self.is_again = True, False

    def choose(self, name: str) -> Top:
        self._results = results = self._results_of(name)
        record = results.grid.get("top") or {}
        metric = results.settings["metric"]
        if results.state == "running" and (
            results.grid.get("recipe") or (metric and metric["target"] is not None)
        ):
            name = results.folder.name
            raise SweeperError(
                f"{name} is still searching, and --top would end that. Wait for it, or first: sweeper stop {name}"
            )
        self._others = _standing(results)
        self.is_again = self.may_resume and record.get("count") == self._wanted
        if self.is_again:
            self._chosen = [schema.run_from(run) for run in record["chosen"]]
            self._others = _begun_with(results, self._others)
            self._notes = [f"This goes on with the {count(self._wanted, 'config')} that --top chose before."]
        else:
            standing = copy.copy(results)
            standing.runs = self._others
            best, self._notes = _best(standing, self._wanted, "--top")
            self._chosen = [one.run for config in best for one in config.runs]
        self._seeds = record.get("seeds")
        # Without `repeats`, a search draws a seed like any other value.
        if recipe := results.grid.get("recipe"):
            self._seeds = len(recipe.get("repeats", ())) or (
                0
                if results.settings["repeat"] in (name.rpartition(":")[2] for name in recipe["laws"])
                else None
            )
        return Top(
            self._chosen,
            results.grid["overrides"],
            record.get("edited", ()),
            self._seeds,
            results.grid["axes"],
        )

    def joined(self, sweep: Sweep) -> Sweep:
        results = self._results
        sweep = keep_ids(sweep, results.history.attempts)
        made = [*(results.grid.get("top") or {}).get("runs", ()), *(run.id for run in sweep.runs)]
        sweep = joined(sweep, [one.run for one in self._others])
        chosen = [grids.run_record(run) for run in self._chosen]
        record = (sweep.top or {}) | {"count": self._wanted, "chosen": chosen, "seeds": self._seeds}
        record["runs"] = list(dict.fromkeys(made))
        notes = [*self._notes]
        if sweep.overrides:
            notes.append(f"The sweep's own overrides still hold: {' '.join(sweep.overrides)}")
        if left := len({one.id for one in results.runs} - {run.id for run in sweep.runs}):
            notes.append(
                f"Left out: {count(left, 'unfinished run')}. The command that began them resumes them."
            )
        # It stays a search to the report, but none of its proposals may replace these runs.
        space = results.grid.get("space") and results.grid["space"].removesuffix("-top") + "-top"
        return replace(
            sweep, top=record, space=space, goals=results.grid.get("goals"), notes=(*notes, *sweep.notes)
        )

    def resumes(self, sweep: Sweep) -> bool:
        """Return whether the sweep is the one that the folder last saved."""
        assert sweep.top

        def own(record: dict[str, Any]) -> list[str]:
            return sorted(
                text for text in record["overrides"] if not text.lstrip("+~").startswith("sweeper.")
            )

        saved = {(one.id, one.run.extent) for one in self._results.runs}
        is_same = saved == {(run.id, run.extent) for run in sweep.runs}
        return is_same and own(sweep.top) == own(self._results.grid["top"])


def _started(folder: Folder) -> Folder:
    if folder.exists() and grids.paths(folder):
        return folder
    start = f"--top picks the best configs of {shown(folder.path)}, which has not been run."
    if Folder(folder.path.with_name(f"{folder.path.name}-rehearsal")).exists():
        raise OnlyRehearsed(f"{start} For its rehearsal, add --rehearse.")
    known = ", ".join(one.path.name for one in Folder.here())
    others = (
        f" The sweeps here are: {known}. Name one with --dir, or take another's best with --from."
        * bool(known)
    )
    raise SweeperError(f"{start} Run it without --top first.{others}")


def _standing(results: Results) -> list[RunResult]:
    """Return the runs that stay in the sweep: all while it runs, and otherwise those that have ended.

    One whose extension is unfinished stays at the length at which it last finished. One that was never
    finished stays if its config would otherwise be judged by only some of its seeds.
    """
    partial = {
        run.id
        for config in ranked(results).configs
        if config.count and config.lacks_seeds
        for run in config.runs
    }
    found, is_live = [], results.state == "running"
    for one in results.runs:
        if is_live or one.state is State.DONE:
            found.append(one)
        elif shorter := _as_finished(results, one):
            found.append(results.result(shorter))
        elif one.state in (State.PRUNED, State.FAILED) or one.id in partial:
            found.append(one)
    return found


def _begun_with(results: Results, standing: list[RunResult]) -> list[RunResult]:
    """Return the runs that stay when a follow-up is resumed: also those that were waiting, or are to be redone."""
    made = set(results.grid["top"]["runs"]) - results.history.steering.redos.keys()
    by_id = {one.id: one for one in standing}
    return [by_id.get(one.id, one) for one in results.runs if one.id in by_id or one.id not in made]


def _as_finished(results: Results, one: RunResult) -> Run | None:
    if not (done := [attempt for attempt in one.attempts if attempt.state is State.DONE]):
        return None
    saved = (run for path in reversed(grids.paths(results.folder)) for run in grids.read(path)["runs"])
    proposed = [grids.run_record(run) for run, _ in results.history.proposed.values()]
    for record in (*proposed, *saved):
        if (record["id"], record.get("extent")) == (one.id, done[-1].extent):
            key = results.length_key
            length = {key: record["extent"]} if key in one.run.params else {}
            return replace(schema.run_from(record), params=one.run.params | length)
    return None
