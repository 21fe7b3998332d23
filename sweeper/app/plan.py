"""Works out what `run` would do. `plan` prints this very object, and `run` carries it out."""

import shutil
from collections import Counter
from dataclasses import dataclass, replace

from sweeper.app import changes, follow_up, recall
from sweeper.app.request import OWN_MACHINES, Mode, Request
from sweeper.backends import registry
from sweeper.backends.base import Launch
from sweeper.config import (
    check_continuity,
    check_late_values,
    check_pinning,
    keep_ids,
)
from sweeper.config.checking.goal import check_goal
from sweeper.engine import hardware
from sweeper.errors import SweeperError
from sweeper.formatting import count
from sweeper.model import Run, State, Sweep
from sweeper.project import selection
from sweeper.schedule import stacking
from sweeper.settings.hosts import chosen_hosts
from sweeper.store import cleaned, grids, restarts, resuming
from sweeper.store.folder import Folder
from sweeper.store.goals import USD, Goals
from sweeper.store.journal import History
from sweeper.store.remaining import RunResult, budget_left, remaining
from sweeper.store.results import Results
from sweeper.worker.pruning import with_returning_runs
from sweeper.worker.searching import with_released_rungs


@dataclass(frozen=True)
class Plan:
    sweep: Sweep
    folder: Folder
    mode: Mode
    states: dict[str, State]  # of the runs that the folder knows, by id
    started: set[str]  # the ids of runs that have had an attempt
    sessions: set[str]  # the names of the folder's sessions so far
    notes: list[str]
    launch: Launch
    starting_over: frozenset[str] = frozenset()  # the ids of started runs that have nothing to resume from
    unsure: frozenset[str] = frozenset()  # the ids of those that only their own code may resume
    is_over: bool = False  # earlier sessions have left nothing to train

    @property
    def backend(self) -> str:
        return registry.HERE if self.mode == "rehearsal" else self.mode

    def state(self, run_id: str) -> State:
        return self.states.get(run_id, State.WAITING)

    def tally(self) -> str:
        """Return the runs' states in words, such as `12 done, 6 new`."""
        counts = Counter(map(self._word, self.states))
        order = ("done", "pruned", "failed", "running", "to resume", "to run again", "start over", "new")
        return ", ".join(
            "1 starts over" if (counts[word], word) == (1, "start over") else f"{counts[word]:,} {word}"
            for word in order
            if counts[word] or word in ("done", "new")
        )

    def _word(self, run_id: str) -> str:
        if (state := self.state(run_id)) is not State.WAITING:
            return state.value
        if run_id in self.unsure:
            return "to run again"
        return (
            "start over" if run_id in self.starting_over else "to resume" if run_id in self.started else "new"
        )


def make_plan(request: Request, to_run: bool = False) -> Plan:
    """Return the plan for a request. With `to_run`, a sweep that cannot run here is replaced by its rehearsal."""
    request = request.resolved()
    if len(request.places) > 1 and request.places not in (["local", "rehearse"], ["join", "rehearse"]):
        raise SweeperError(f"Give only one of {' and '.join(f'--{name}' for name in request.places)}.")
    try:
        sweep = request.load(request.rehearse)
    except follow_up.OnlyRehearsed:
        if set(request.places) - {"local", "rehearse"} or hardware.visible_gpus():
            raise
        return make_plan(replace(request, rehearse=True), to_run)
    if request.recalled and not (request.recalled.is_renamed or request.dir):
        recall.check_still_its_own(request.recalled, sweep)
    if sweep.settings.takes:
        from sweeper.offers.work import takes_gpu

        takes_gpu(sweep)  # refuses a name that is no GPU's
    mode, notes = _mode(request, sweep), []
    _check_jobs(request, mode)
    apple = mode == "local" and request.local and hardware.has_apple_gpu() and sweep.takes_gpus
    needs_gpu = (
        mode == "local" and not apple and request.address is None and any(run.gpus for run in sweep.runs)
    )
    if needs_gpu and not hardware.visible_gpus():
        if request.join:
            raise SweeperError(
                f"{sweep.source}: its runs need a CUDA GPU, and this machine has none to join with."
            )
        if sweep.settings.rehearsal is not None:
            mode = "rehearsal"
            sweep = request.load(rehearse=True) if to_run else sweep
        elif to_run:
            raise SweeperError(_no_gpu(sweep))
        else:
            notes.append(_no_gpu(sweep))
    alone_here = mode in ("local", "rehearsal") and request.address is None
    if sweep.settings.command and not (alone_here and hardware.visible_gpus() in ([], ["0"])):
        check_pinning(sweep)
    if request.address:
        notes += selection.notes_for_cluster(sweep)
    notes += _notes_on_prices(sweep, mode) if to_run or not sweep.settings.cloud else []
    folder = request.folder(sweep.name)
    folder.check_usable()
    check_goal(sweep, folder)
    states, started, sessions = {run.id: State.WAITING for run in sweep.runs}, set(), set()
    starting_over: frozenset[str] = frozenset()
    unsure: frozenset[str] = frozenset()
    is_over = False
    if folder.exists() and grids.paths(folder):
        past = Results(folder, all=True)
        if past.grid["rehearsal"] != sweep.rehearsal:
            holds = (
                "a rehearsal" if past.grid["rehearsal"] else "a real sweep, which a rehearsal must not join"
            )
            raise SweeperError(f"{folder.path} holds {holds}. Name another folder with --dir.")
        changes.check_project(sweep, past)
        sweep = with_released_rungs(keep_ids(sweep, past.history.attempts), folder)
        check_continuity(sweep, [one.run for one in past.runs if one.state is State.DONE], past.settings)
        if past.grid.get("revived") or any(one.state is State.PRUNED for one in past.runs):
            sweep = with_returning_runs(sweep, History(folder))  # by the journals alone
        notes += check_late_values(sweep, [one.run for one in past.runs if one.attempts])
        left = remaining(sweep, past.history)
        states = {result.id: past.result(result.run).state for result in left.known}
        started, sessions = set(past.history.attempts), set(past.history.sessions)
        is_over = bool(sessions) and left.is_over
        waiting = [one for one in left.known if states[one.id] is State.WAITING and one.attempts]
        unsaved = [one.run for one in waiting if _has_nothing_saved(sweep, folder, one)]
        overshot = [one.run for one in waiting if _is_past_its_end(one)]
        names = {one.id: [attempt.name for attempt in one.attempts] for one in waiting}
        unsure = frozenset(
            run.id for run in unsaved if restarts.may_resume_itself(sweep, folder, run, names[run.id])
        )
        starting_over = frozenset(run.id for run in (*unsaved, *overshot)) - unsure
        emptied = {one.id for one in waiting if cleaned.was_cleaned(folder, one.id, [one.attempts[-1].name])}
        unsaved = [run for run in unsaved if run.id not in emptied]
        notes += _notes_on_changes(sweep, past, states)
        outlooks = [restarts.outlook(sweep, folder, run, names[run.id]) for run in unsaved]
        notes += _notes_on_restarts(sweep, unsaved, outlooks, overshot)
        if emptied:
            notes.append(f"Runs whose state `sweeper clean` deleted start over: {len(emptied):,}.")
        if (rest := budget_left(sweep.recipe, sweep.space, past.history)) and rest.is_spent:
            key = "time" if rest.seconds_left == rest.seconds else "usd"
            notes.append(f"sweeper.search.{key} has no room left for another run. To go on, raise it.")
        if (metric := sweep.settings.metric) and left.reached is not None:
            notes.append(
                f"{metric.name} has reached {left.reached:g}, and the target is {metric.target:g}, so no run will "
                "start. To go on, change or remove sweeper.metric.target."
            )
    notes = [*request.about_name(sweep.name), *sweep.notes, *stacking.notes(sweep), *notes]
    hosts = chosen_hosts(request.hosts, sweep.settings.hosts)
    launch = Launch(
        sweep, folder, address=request.address, join=request.join, apple=apple, hosts=hosts, jobs=request.jobs
    )
    return Plan(sweep, folder, mode, states, started, sessions, notes, launch, starting_over, unsure, is_over)


def _mode(request: Request, sweep: Sweep) -> Mode:
    """Return where the sweep runs: where a flag says, or else on the user's own machines, a cloud, or here."""
    if request.rehearse:
        return "rehearsal"
    if request.cloud:
        return "cloud"
    if request.places:
        return next((mode for mode in OWN_MACHINES if mode in request.places), "local")
    if own := [mode for mode in OWN_MACHINES if getattr(sweep.settings, mode) not in (None, [])]:
        if own[1:]:
            raise SweeperError(
                f"{sweep.source} has both sweeper.{own[0]} and sweeper.{own[1]}. "
                f"Say where to run, with --{own[0]}, --{own[1]} or --local."
            )
        return own[0]
    return "cloud" if sweep.settings.cloud and registry.load("cloud").is_set_up() else "local"


def _check_jobs(request: Request, mode: Mode) -> None:
    if request.jobs is not None and request.jobs < 1:
        raise SweeperError(f"-j is {request.jobs}. Give it a number above 0.")
    elsewhere = {"cloud": "on rented machines", "slurm": "on Slurm", "hosts": "on SSH hosts"}.get(mode)
    if request.jobs and (where := "on a Ray cluster" if request.address else elsewhere):
        raise SweeperError(
            f"-j limits the runs on this machine, and these would be {where}. To limit them there, set "
            "sweeper.resources.per_gpu. To run them here, use --local."
        )


def _notes_on_prices(sweep: Sweep, mode: Mode) -> list[str]:
    """Return a note if a search counts dollars where runs cost nothing, or raise if it would then never end."""
    search, metric = sweep.settings.search, sweep.settings.metric
    if not search or mode == "cloud" or sweep.settings.usd_per_hour:
        return []
    fix = "Set sweeper.usd_per_hour to what this machine costs"
    if search.usd and not (search.runs or search.time or (metric and metric.target is not None)):
        raise SweeperError(
            f"{sweep.source}: only sweeper.search.usd ends this search, and here its runs cost nothing. {fix}, "
            "or add sweeper.search.time or --count."
        )
    counts_usd = search.usd or USD in Goals.of(sweep.goals).names
    return [f"The search counts dollars, and here its runs cost nothing. {fix}."] if counts_usd else []


def _no_gpu(sweep: Sweep) -> str:
    hidden = "CUDA_VISIBLE_DEVICES or the driver hides this machine's" if shutil.which("nvidia-smi") else None
    apple = "use Apple's GPU with --local, " if hardware.has_apple_gpu() else ""
    slurm = "submit it with --slurm, " if shutil.which("sbatch") else ""
    return (
        f"{sweep.source}: sweeper.resources.gpus asks for a GPU, and {hidden or 'this machine has no'} CUDA GPU. "
        f"Rent one with --cloud, {slurm}{apple}run on the CPU with sweeper.resources.gpus=0, "
        "or add a sweeper.rehearsal."
    )


def _notes_on_changes(sweep: Sweep, past: Results, states: dict[str, State]) -> list[str]:
    notes = []
    if left := sum(result.id not in states and result.state is State.DONE for result in past.runs):
        notes.append(
            f"No longer in the grid: {count(left, 'finished run')}. The results are kept: see --all."
        )
    return notes + changes.notes_on_code(sweep, past, states)


def _has_nothing_saved(sweep: Sweep, folder: Folder, result: RunResult) -> bool:
    return resuming.starts_over(sweep, folder, result.run, [attempt.name for attempt in result.attempts])


def _is_past_its_end(result: RunResult) -> bool:
    """Say whether a run has gone further than is now asked. Its older checkpoints are gone."""
    last, extent = result.attempts[-1], result.run.extent
    return bool(extent and last.progress * (last.extent or 0) >= extent)


def _notes_on_restarts(
    sweep: Sweep, unsaved: list[Run], outlooks: list[str], overshot: list[Run]
) -> list[str]:
    notes = []
    for outlook, runs in Counter(outlooks).items():
        others = f" The same goes for {runs - 1:,} more." if runs > 1 else ""
        notes.append(f"Run {unsaved[outlooks.index(outlook)].label} {outlook}{others}")
    if overshot:
        key = sweep.settings.identity.extend
        notes.append(
            f"Unfinished runs that are already past this value of {key} start over: {len(overshot):,}."
        )
    return notes
