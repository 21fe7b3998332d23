"""Reads a sweep folder for the live view, `status`, W&B, the report and `load`."""

import os
import time
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from sweeper.errors import SweeperError
from sweeper.model import Outcome, Run, State
from sweeper.store import grids, leases, lock, schema
from sweeper.store.cost import Cost, cost
from sweeper.store.differences import with_differences
from sweeper.store.folder import AttemptDir, Folder
from sweeper.store.goals import Goals
from sweeper.store.journal import Attempt, History, Session
from sweeper.store.jsonl import Record
from sweeper.store.remaining import (
    Remaining,
    informative,
    known_runs,
    reached,
    run_result,
    undrawn,
    with_own_costs,
)
from sweeper.store.remaining import RunResult as RunResult
from sweeper.store.remote.lease import Lease
from sweeper.store.schema import StoredMetric, StoredSettings
from sweeper.store.series import curves
from sweeper.store.series.columns import Table
from sweeper.store.series.finals import Finals
from sweeper.store.sharing import heartbeats
from sweeper.store.sharing.presence import DEFAULT_TIMEOUT_S, ReaderPresence, has_exited_here
from sweeper.store.versions import Version, Versions

_EXIT_STATUS = {Outcome.HALTED: 1, Outcome.ERROR: 2, Outcome.STOPPED: 130}
_ORDINARY = (None, Outcome.FINISHED, Outcome.STOPPED, Outcome.DEADLINE)


class Results:
    """Holds a snapshot of a folder. Pass the previous one as `since` to read only what has changed."""

    def __init__(
        self,
        folder: Folder,
        all: bool = False,
        since: "Results | None" = None,
        metric: StoredMetric | None = None,
        grid_count: int | None = None,
    ) -> None:
        """`metric` takes the place of the sweep's own. With `grid_count`, the later grids are left out."""
        self.folder, self.all = folder, all
        locked = lock.holder(folder) is not None  # before the journals, so that no end is missed
        self.history: History = since.history if since else History(folder)
        self.history.refresh()
        self._grid_files = grids.paths(folder)[:grid_count]
        same = since is not None and since._grid_files == self._grid_files
        self.grid: Record = since.grid if since and same else self._read_grid()
        self.grid_file = self._grid_files[-1]
        self.planned: list[Run] = (
            since.planned if since and same else [schema.run_from(run) for run in self.grid["runs"]]
        )
        self.name: str = self.grid["name"]
        self.settings: StoredSettings = self.grid["settings"] | ({"metric": metric} if metric else {})
        self.history.revive(self.grid.get("revived", {}))
        self.axes: list[str] = list(self.grid["axes"])
        self._goals = Goals.of(self.grid.get("goals"))
        self.finals: Finals = since.finals if since and same else Finals(folder, self.settings)

        self._versions: Versions = since._versions if since else Versions(folder)

        session = self.history.session
        self.remote_jobs = leases.remote_jobs(folder)
        self.leases = [job for job in self.remote_jobs if isinstance(job, Lease)]
        timeout_s = (session and session.timeout_s) or DEFAULT_TIMEOUT_S
        self.working = leases.working(self.remote_jobs, time.time(), timeout_s)
        self._working = [lease.id for lease in self.working]
        # A rented machine's controller holds no lock in our copy of the folder: go by its lease.
        rented = session is not None and any(lease.id == session.lease for lease in self.remote_jobs)
        self._presence: ReaderPresence = since._presence if since else ReaderPresence(self.history)
        # After its last event a controller is still present, while it writes the report.
        self.present = self._presence.alive(locked and not rented)
        newest = {one.lease: one for _, one in sorted(self.history.sessions.items())}
        self.present += [
            one for one in newest.values() if one.lease in self._working and (one.start or one is session)
        ]
        if any(one.start and not one.outcome for one in self.history.sessions.values()):
            self.history.refresh(heartbeats=False)  # or a worker that has just left would seem to have died
        self.alive = [one for one in self.present if one.outcome is None]
        self._alive = {one.name for one in self.alive}
        self.running = bool(self.alive)
        self.live: Record = heartbeats.merged(self.history, self.alive)

        space = self.grid.get("space")
        self.runs = self._in_grid = [
            self.result(run) for run in known_runs(self.planned, space, self.history)
        ]
        self._undrawn = undrawn(self.grid.get("recipe"), space, self.history)
        self.expected = len(self.runs) + (self._undrawn or 0)
        if all:
            self._add_departed()
        self._show_lengths()

    def _read_grid(self) -> Record:
        """Read the newest of the grids that were listed. A later one may have arrived since."""
        if not self._grid_files:
            grids.newest(self.folder)  # this raises, unless the first has just arrived
            self._grid_files = grids.paths(self.folder)
        return grids.read(self._grid_files[-1])

    @classmethod
    def open(cls, sweep: str | os.PathLike[str], all: bool = False) -> "Results":
        return cls(Folder.find(sweep), all)

    @property
    def state(self) -> str:
        session = self.history.session
        booting = self._working and not (session and session.lease in self._working)
        is_fleet = any(lease.fleet and lease.id in self._working for lease in self.leases)
        if booting and is_fleet:  # the others may have done it all without this one
            booting = not self.remaining().is_over
        if self.running or booting:
            return "running"
        return "finished" if self.remaining().is_over else "stopped"

    @property
    def session(self) -> Session | None:
        """Return the session that speaks for the sweep: the newest, or of several workers the one with most to say."""
        newest = self.alive[-1] if self.alive else self.history.session
        if self.alive or not newest or not newest.start:
            return newest
        workers, is_over = self.history.workers(newest), self.remaining().is_over
        telling = [one for one in workers if (one.outcome is Outcome.FINISHED) == is_over]
        return max(
            telling or workers,
            key=lambda one: (one.outcome not in _ORDINARY, one.last_seen - one.clock_ahead_s),
        )

    @property
    def exit_status(self) -> int:
        """Return how the sweep's last session ended, as an exit status."""
        if self.state == "finished":
            return 1 if any(run.state is State.FAILED for run in self.runs) else 0
        session = self.session
        return _EXIT_STATUS.get(session.outcome, 3) if session and session.outcome else 3

    def remaining(self, retry_failed: bool = False) -> Remaining:
        """Return what is left of the sweep that the folder last saved."""
        value = reached(self.settings.get("metric"), self._in_grid, self.settings)
        return Remaining(self._in_grid, self._undrawn, value, retry_failed)

    @property
    def billed(self) -> list[Lease]:
        return [*leases.of_trials(self.folder), *self.leases]

    @cached_property
    def cost(self) -> Cost:
        """Return the whole folder's bill, including the runs that have left the grid."""
        return cost(self.history, self.billed)

    def versions(self, run: RunResult) -> list[tuple[float, Version]]:
        """Return the versions of the code that went into a run that has ended, each with when it began."""
        return self._versions.of(run.attempts) if run.state in (State.DONE, State.PRUNED) else []

    def table(self, run: RunResult, followed: dict[Path, curves.Rows] | None = None) -> Table:
        names = [attempt.name for attempt in informative(run.attempts)]
        table = self.finals.table(run.id, names, followed)
        return table.before((run.step or 0) + 1) if run.cut_from else table

    def sources(self, run: RunResult) -> dict[str, str]:
        return self.finals.sources(run.id, [attempt.name for attempt in run.attempts])

    def curve(self, run: RunResult) -> curves.Curve:
        return self.table(run).rows()

    @property
    def length_key(self) -> str:
        """Return the config key that says how long a run is, which is `identity.extend`."""
        return str(self.grid["settings"].get("identity", {}).get("extend") or "length")

    def seconds(self, run: RunResult) -> float:
        return sum(map(self.history.seconds, run.attempts))

    def attempt_dir(self, attempt: Attempt) -> AttemptDir:
        return self.folder.attempt(attempt.run_id, attempt.name)

    def result(self, run: Run, in_grid: bool = True) -> RunResult:
        result = self.finals.of(run_result(self.history, run, self._alive, in_grid))
        return with_own_costs(result, self._goals, self.history, lambda run_id: self.cost.run_usd(run_id))

    def _add_departed(self) -> None:
        """Add the points that were started under an earlier grid, and give every run every varied key."""
        current = {result.id for result in self.runs}
        versions = [[run for run, _ in self.history.proposed.values()]]
        by_run: Record = {}
        by_space = {self.grid.get("space"): self.grid["settings"]}
        for grid in map(grids.read, self._grid_files[:-1]):
            versions.append([*map(schema.run_from, grid["runs"])])
            by_run |= dict.fromkeys((run.id for run in versions[-1]), grid["settings"])
            by_space.setdefault(grid.get("space"), grid["settings"])
        earlier = {run.id: run for runs in versions for run in runs}
        departed = [
            run for run in earlier.values() if run.id not in current and run.id in self.history.attempts
        ]
        if not departed:
            return
        every = [*self.runs, *(self.result(run, in_grid=False) for run in departed)]
        proposed = self.history.proposed.items()
        by_run |= {run_id: by_space.get(search.get("space"), {}) for run_id, (_, search) in proposed}
        by_run |= dict.fromkeys(current, self.grid["settings"])
        runs = with_differences([one.run for one in every], self.axes, [*versions, self.planned], by_run)
        self.axes = list(runs[0].params)
        self.runs = [replace(one, run=run) for one, run in zip(every, runs, strict=True)]

    def _show_lengths(self) -> None:
        """Make the length an axis if some run's is not the one asked for, so that it is shown and not averaged."""
        if not any(one.length for one in self.runs):
            return
        key = self.length_key
        self.axes = list(dict.fromkeys([*self.axes, key]))
        self.runs = [
            replace(
                one, run=replace(one.run, params=one.run.params | {key: _whole(one.length or one.run.extent)})
            )
            for one in self.runs
        ]


def check_version(results: Results) -> None:
    """Raise if a live session would not understand this version. Call it before joining or steering, never to stop."""
    # A killed session passes for alive while the command that resumes it holds the lock.
    if any(one.protocol != schema.PROTOCOL and not has_exited_here(one) for one in results.alive):
        raise SweeperError(
            f"{results.name} was started by another version of sweeper, so this one cannot join or steer it. "
            f"Stop it first: sweeper stop {results.folder.name}"
        )


def _whole(number: float | None) -> float | None:
    return int(number) if number and number == int(number) else number
