"""Works out what takes a sweep's disk space and what of it may go, and deletes that."""

import copy
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from stat import S_ISREG

from sweeper.errors import SweeperError
from sweeper.model import State
from sweeper.report.ranking.leaderboard import Config, Ranking, final_value, ranked, was_stopped
from sweeper.store import cleaned, grids, leases
from sweeper.store.folder import AttemptDir, Folder
from sweeper.store.jsonl import is_disk_full
from sweeper.store.results import Results
from sweeper.sync import mirror
from sweeper.sync.mirror import Index, Stamp

LARGE_BYTES = 1 << 20
CHECKPOINTS, OWN_FILES = "Checkpoints", "The runs' own files"
SET_ASIDE = "Runs set aside by redo"
_WEIGHTS = (".pt", ".pth", ".ckpt", ".safetensors")
_RECORDS = (".json", ".jsonl", ".csv", ".tsv", ".parquet", ".yaml", ".yml", ".toml", ".txt", ".log")
_KINDS = {
    "runs": "Metrics, configs and logs",
    "report": "The report",
    "wandb": "W&B's files",
    "code": "Code",
    "bench": "Benches",
    "strays": "Files from outside run_dir",
    "set-aside": SET_ASIDE,
}


@dataclass(frozen=True)
class Kept:
    """Holds the sizes of files, by their paths in the sweep's folder."""

    best: dict[str, int] = field(default_factory=dict)
    records: dict[str, int] = field(default_factory=dict)  # large, and of a type that may hold results
    small: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Cleaning:
    """Holds what `clean` would do."""

    folder: Folder
    keep: int
    ranking: Ranking
    best: list[Config]  # those that are kept for their results
    spared: Counter[str]  # how many other runs are left alone, by the reason
    files: dict[AttemptDir, Index]  # to delete, by the last attempt of their run

    @property
    def bytes(self) -> int:
        return sum(stamp.size for files in self.files.values() for stamp in files.values())

    def kept(self) -> Kept:
        """Return the checkpoints and the runs' own files that stay, by the reason."""
        going = {name for files in self.files.values() for name in files}
        best = {run.id for config in self.best for run in config.runs}
        kept = Kept()
        for name, stamp in _files(self.folder, self.folder.runs):
            if name in going or _kind(name) not in (CHECKPOINTS, OWN_FILES):
                continue
            if name.split("/")[1] in best:
                kept.best[name] = stamp.size
            elif not _may_go(name, stamp):
                (kept.small if stamp.size < LARGE_BYTES else kept.records)[name] = stamp.size
        return kept

    def space(self) -> list[tuple[str, int, int]]:
        """Return each kind of file with the bytes that it takes and those that would be freed, largest first."""
        taken: Counter[str] = Counter()
        freed: Counter[str] = Counter()
        for name, stamp in _files(self.folder, self.folder.path):
            taken[_kind(name)] += stamp.size
        for files in self.files.values():
            for name, stamp in files.items():
                freed[_kind(name)] += stamp.size
        return [(kind, size, freed[kind]) for kind, size in taken.most_common()]


def plan(folder: Folder, keep: int) -> Cleaning:
    """Return what may go if the `keep` best configs are kept. It deletes nothing."""
    results = Results(folder, all=True)
    ranking = ranked(results)
    # A last command with a small grid must not cost the earlier winners their files, nor they it.
    views = [Results(folder), results] if any(not run.in_grid for run in results.runs) else [results]
    # A search with objectives or constraints has winners that no later grid's order shows.
    saved = enumerate(map(grids.read, grids.paths(folder)), 1)
    searches = {grid.get("space"): number for number, grid in saved if grid.get("goals")}
    views += [Results(folder, grid_count=number) for number in searches.values()]
    rankings = [ranked(one) for view in views for one in (view, *_at_each_length(view))]
    leaders = [] if ranking.guessed else [config for one in rankings for config in _leaders(one, keep)]
    best = list({(one.runs[0].id, one.runs[0].run.extent): one for one in leaders}.values())
    kept = {run.id for config in best for run in config.runs}
    billing = {lease.id for lease in leases.unsettled(folder)}
    spared: Counter[str] = Counter()
    files = {}
    for config in ranking.configs:
        is_open = _is_open(config)
        for run in config.runs:
            attempts = results.history.attempts.get(run.id)
            if run.id in kept or not attempts:
                continue
            if not {run.state, attempts[-1].state} <= {State.DONE, State.PRUNED}:
                spared["unfinished or failed"] += 1
            elif keep and ranking.guessed:
                spared["that only a guess could rank"] += 1
            elif keep and is_open:
                spared["of configs that are not finished"] += 1
            elif keep and run.state is State.DONE and final_value(run, ranking.metric) is None:
                spared["that cannot be ranked"] += 1
            elif results.history.sessions[attempts[-1].session].lease in billing:
                spared["on a machine that is still rented"] += 1
            elif found := _deletable(folder, run.id):
                files[results.attempt_dir(attempts[-1])] = found
    return Cleaning(folder, keep, ranking, best, spared, files)


def _at_each_length(results: Results) -> Iterator[Results]:
    """Yield the sweep as it stood at each length that its runs have finished at, if there were several."""
    history, key = results.history, results.length_key
    lengths = {one.extent for one in history.all_attempts() if one.state is State.DONE and one.extent}
    for length in sorted(lengths) if lengths - {run.run.extent for run in results.runs[:1]} else ():
        view = copy.copy(results)
        view.axes = list(dict.fromkeys([*results.axes, key]))
        view.runs = [
            results.result(
                replace(run.run, extent=length, params=run.run.params | {key: length}), run.in_grid
            )
            for run in results.runs
            if any(attempt.extent == length for attempt in history.attempts.get(run.id, ()))
        ]
        yield view


def _leaders(ranking: Ranking, keep: int) -> list[Config]:
    """Return the best `keep` configs, the best with the newest code, the front, and any that could take their place.

    That is one with as good a mean, which may be a tie, or lack a seed that failed or was stopped.
    """
    valued = [config for config in ranking.configs if config.count and not _is_open(config)]
    newest = [
        config for config in valued if not any(ranking.basis.code.is_older(run.id) for run in config.runs)
    ]
    if not keep or not valued:
        return []
    sign = -1 if ranking.goal == "maximize" else 1
    bar = sign * (valued[:keep][-1].mean or 0)
    rivals = [
        config
        for config in valued[keep:]
        if not (config.not_finite or config.broken)
        and sign * (config.mean or 0) <= bar
        and (
            not config.lacks_seeds
            or any(run.state is State.FAILED or was_stopped(run) for run in config.runs)
        )
    ]
    return [*valued[:keep], *newest[:keep], *rivals, *ranking.front]


def carry_out(agreed: Cleaning) -> int:
    """Delete what was agreed to and may still go, as the sweep may have moved on since. Return the bytes freed."""
    freed = 0
    for last, files in plan(agreed.folder, agreed.keep).files.items():
        going = {
            name: stamp for name, stamp in files.items() if agreed.files.get(last, {}).get(name) == stamp
        }
        try:
            freed += _delete(agreed.folder, last, going) if going else 0
        except OSError as error:
            raise SweeperError(
                f"Cannot clean {error.filename or last.path}: {error.strerror}. Mend that, and run this again."
            ) from None
    return freed


def _delete(folder: Folder, last: AttemptDir, files: Index) -> int:
    """Delete one run's files, after recording them. A disk that is too full for the record loses one file first."""
    freed, left = 0, sorted(files, key=lambda name: files[name].size)
    try:
        cleaned.record(last, dict(files))
    except OSError as error:
        if not is_disk_full(error):
            raise
        largest = left.pop()
        freed += _unlink(folder, largest, files[largest])
        cleaned.record(last, dict(files))
    return freed + sum(_unlink(folder, name, files[name]) for name in left)


def _unlink(folder: Folder, name: str, stamp: Stamp) -> int:
    with suppress(FileNotFoundError):
        if Stamp.of((folder.path / name).lstat()) == stamp:  # or a new attempt has just written it
            (folder.path / name).unlink()
            return stamp.size
    return 0


def _is_open(config: Config) -> bool:
    """Say whether a run of the present grid is yet to change the config's value."""
    return any(run.in_grid and run.state in (State.WAITING, State.RUNNING) for run in config.runs)


def _deletable(folder: Folder, run_id: str) -> Index:
    return {name: stamp for name, stamp in _files(folder, folder.run(run_id)) if _may_go(name, stamp)}


def _may_go(name: str, stamp: Stamp) -> bool:
    if _kind(name) != OWN_FILES:
        return _kind(name) == CHECKPOINTS
    is_record = name.lower().endswith(_RECORDS) or "tfevents" in Path(name).name
    return not is_record and (stamp.size >= LARGE_BYTES or name.lower().endswith(_WEIGHTS))


def _files(folder: Folder, under: Path) -> Iterator[tuple[str, Stamp]]:
    """Yield the plain files. Unlike a mirror, it follows no link, since what that leads to is not the sweep's."""
    for directory, _, names in os.walk(under):
        for path in (Path(directory, name) for name in names):
            with suppress(OSError):
                if S_ISREG((stat := path.lstat()).st_mode):
                    yield path.relative_to(folder.path).as_posix(), Stamp.of(stat)


def _kind(name: str) -> str:
    top, *rest = name.split("/")
    if top == "runs" and rest[1:2] == ["wandb"]:
        return _KINDS["wandb"]
    if mirror.state_of(name):
        return CHECKPOINTS if mirror.checkpoint_of(name) else OWN_FILES
    return _KINDS.get(top, _KINDS["runs"])
