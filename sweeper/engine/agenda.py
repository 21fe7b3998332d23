"""Keeps the scheduler's queue in step with the folder, in which the user may change the grid, or steer single runs."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from sweeper.engine.ledger import Ledger
from sweeper.formatting import count
from sweeper.model import Machine, Run, State, Sweep
from sweeper.schedule.policy import Scheduler, never_fits
from sweeper.store import grids, steering
from sweeper.store.results import Results


class Agenda:
    """Holds the runs that this session is to do."""

    def __init__(
        self, sweep: Sweep, results: Results, ledger: Ledger, scheduler: Scheduler, code: str
    ) -> None:
        self._code = code
        self.sweep, self._ledger, self._scheduler = sweep, ledger, scheduler
        self._folder, self._steering = results.folder, results.history.steering
        history = ledger.history
        session = history.sessions.get(ledger.session)
        self._origin = (session and session.continues) or ledger.session
        self.runs = {result.id: result.run for result in results.runs}  # those in the grid
        self._queued: dict[str, Run] = {}
        self._too_large: set[str] = set()
        self._added: dict[str, list[Run]] = {}  # by run id: all that joined the grid with it
        self._files = [*self._steering.paths, results.grid_file]
        settings = sweep.settings.from_stored(results.grid["settings"]).model_dump_json()
        saved = tuple(results.planned), results.grid.get("recipe"), settings
        if saved != (sweep.runs, sweep.recipe, sweep.settings.model_dump_json()):
            self._files = []  # the grid changed while the session was starting
        else:
            self._journal_files()
        self._fill(results, (), [])

    @property
    def waiting(self) -> list[Run]:
        return list(self._queued.values())

    def add(self, run: Run, progress: float = 0.0) -> None:
        self.runs[run.id] = self._queued[run.id] = run
        self._scheduler.add(run, progress)

    def take(self, run_id: str) -> Run:
        """Return a run that the scheduler has chosen to start."""
        self._queued.pop(run_id, None)
        return self.runs[run_id]

    def added_with(self, run_id: str) -> list[Run]:
        """Return the runs that joined the grid together with this one, if it was not there from the start."""
        return self._added.get(run_id, [])

    def why_unwanted(self, run_id: str) -> str | None:
        """Return why a run must end, if the user has asked for that."""
        if run_id in self._steering.stopped:
            return "stopped with `sweeper stop`"
        # This session has the code that the user wants to be rid of, so the run is left to the next.
        start, redos = self._ledger.start, self._steering.redos.get(run_id, ())
        is_later = start and any(redo.name not in start.requests for redo in redos)
        is_aside = is_later or self._steering.sets_aside(run_id, self._origin)
        return "set aside with `sweeper redo`" if is_aside else None

    def is_stopped(self) -> bool:
        """Say whether the whole sweep has been stopped by a request, as one from another machine is."""
        if start := self._ledger.start:
            return start.is_stopped(self._steering)
        return any(self._origin in sessions for sessions in self._steering.sweep_stops.values())

    def claim(self, run: Run) -> bool:
        """Claim a run that the scheduler is about to start, and drop it if another worker has it."""
        if not (claimed := self._ledger.claim(run)):
            self._queued.pop(run.id, None)
        return claimed

    def follow(
        self, proposed: list[Run], changed: list[str], running: Collection[str], elsewhere: Collection[str]
    ) -> None:
        """Queue the runs that other workers have proposed or given back, and drop those that they have taken."""
        self.runs |= {run.id: run for run in proposed}
        history = self._ledger.history
        for run_id in dict.fromkeys([*changed, *(run.id for run in proposed)]):
            if run_id in running or run_id in self._too_large or not (run := self.runs.get(run_id)):
                continue
            is_free = run_id not in elsewhere and history.state(run) is State.WAITING
            if run_id in self._queued and not is_free:
                self._scheduler.remove(self._queued.pop(run_id).id)
            elif run_id not in self._queued and is_free and not self.why_unwanted(run_id):
                attempts = history.attempts.get(run_id)
                self.add(run, attempts[-1].progress if attempts else 0.0)

    def goes_on(self, run: Run, state: State) -> Run | None:
        """Return the run to queue again after an attempt that left it in `state`, as the grid now has it."""
        now = self.runs.get(run.id)
        if now is None or self.why_unwanted(run.id):
            return None
        extended = state is State.DONE and (now.extent or 0) > (run.extent or 0)
        return now if state is State.WAITING or extended else None

    def has_news(self) -> bool:
        return [*steering.paths(self._folder), *grids.paths(self._folder)[-1:]] not in (self._files, [])

    def update(self, running: Collection[str], machines: Sequence[Machine]) -> None:
        """Take in the newest grid and the new requests."""
        results, before = Results(self._folder), set(self._queued)
        self._steering = results.history.steering
        if new_grid := results.grid_file not in self._files:
            self.sweep = replace(grids.load(self._folder, results.grid_file), root=self.sweep.root)
        self._files = [*self._steering.paths, results.grid_file]
        self.runs = {result.id: result.run for result in results.runs}
        self._fill(results, running, machines)
        added = [run for run in self._queued.values() if run.id not in before]
        self._added |= dict.fromkeys((run.id for run in added), added)
        self._ledger.forget_failures(run.id for run in added)
        if new_grid:
            self._ledger.note(f"The sweep has changed, and has {count(len(self.runs), 'run')} now.")
        self._journal_files()

    def _fill(self, results: Results, running: Collection[str], machines: Sequence[Machine]) -> None:
        wanted = {
            result.id: result
            for result in results.remaining().to_do
            if result.id not in running and not self.why_unwanted(result.id)
        }
        for run_id, run in list(self._queued.items()):
            if run_id not in wanted or wanted[run_id].run != run:
                self._scheduler.remove(self._queued.pop(run_id).id)
        for result in wanted.values():
            if result.id in self._queued:
                continue
            if machines and (problem := never_fits(result.run, machines)):
                self._too_large.add(result.id)
                self._ledger.warn_of_run("never fits", result.run, f"is not added. {problem}")
            else:
                self._too_large.discard(result.id)
                self.add(result.run, result.attempts[-1].progress if result.attempts else 0.0)

    def revive(self, attempts: Mapping[str, str]) -> None:
        """Queue pruned runs again. `attempts` has the last of each."""
        if attempts:
            self._ledger.write("retry", runs=list(attempts), attempts=dict(attempts))
        for run_id in attempts.keys() & self.runs.keys() - self._queued.keys():
            if not self.why_unwanted(run_id):
                self._ledger.note(
                    f"Run {self.runs[run_id].label} comes back, as its config now passes the rung."
                )
                self.add(self.runs[run_id])

    def _journal_files(self) -> None:
        if revived := self.sweep.revived:  # the workers' claims, and later grids, go by the journals
            self._ledger.write("retry", runs=list(revived), attempts=revived)
        self._ledger.write(
            "steered", grid=self._files[-1].stem, requests=sorted(self._steering.names), code=self._code
        )
