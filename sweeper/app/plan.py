"""Works out what `run` would do. `plan` prints this very object, and `run` carries it out."""

import os
import shlex
import shutil
from collections import Counter
from collections.abc import Callable
from contextlib import chdir, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from sweeper.app import changes, follow_up, recall
from sweeper.backends import registry
from sweeper.backends.base import Launch
from sweeper.config import (
    Past,
    Top,
    as_override,
    check_continuity,
    check_late_values,
    check_pinning,
    keep_ids,
    load_sweep,
)
from sweeper.config.checking.goal import check_goal
from sweeper.config.load import Written
from sweeper.config.reading import notify_urls, variables
from sweeper.engine import hardware
from sweeper.errors import SweeperError
from sweeper.formatting import count
from sweeper.model import Invocation, Run, State, Sweep
from sweeper.project import selection
from sweeper.schedule import stacking
from sweeper.settings.hosts import chosen_hosts
from sweeper.store import cleaned, grids, restarts, resuming
from sweeper.store.folder import SWEEPS, Folder, shown
from sweeper.store.goals import USD, Goals
from sweeper.store.journal import History
from sweeper.store.remaining import RunResult, budget_left, remaining
from sweeper.store.results import Results
from sweeper.worker.pruning import with_returning_runs
from sweeper.worker.searching import with_known_runs, with_released_rungs

Mode = Literal["local", "cloud", "rehearsal", "slurm", "hosts"]
# These are the user's own machines. Each has a flag and a section of this name, and either one selects it.
_OWN_MACHINES: tuple[Mode, ...] = ("slurm", "hosts")


@dataclass(frozen=True)
class Request:
    """Holds the command line of `plan`, `run` or `bench`."""

    config: str | None  # or a sweep's name, until it is `resolved`
    overrides: list[str] = field(default_factory=list)
    command: list[str] | None = None
    entry: str | None = None
    count: int | None = None
    dir: Path | None = None
    local: bool = False
    cloud: bool = False
    address: str | None = None
    rehearse: bool = False
    top: int | None = None
    from_sweep: str | None = None
    slurm: bool = False
    hosts: str | None = None
    join: bool = False
    refresh: Callable[[Path], object] | None = None  # brings a rented sweep up to date before it is ranked
    jobs: int | None = None
    recalled: recall.Recalled | None = None  # the sweep whose name was typed

    @property
    def places(self) -> list[str]:
        """Return the names of the flags that were given to say where the sweep runs."""
        names = ("local", "cloud", "address", *_OWN_MACHINES, "join", "rehearse")
        return [name for name in names if getattr(self, name) not in (None, False)]

    def resolved(self) -> "Request":
        """Return the request with what a sweep was last run with in place of its name."""
        if self.recalled or self.config is None or not (folder := recall.named(self.config)):
            return self
        recalled = recall.recall(folder)
        if recalled.lacks_config:
            raise recall.missing_config(recalled)
        if not recalled.grid.get("invocation"):
            recalled = _confirmed(recalled)
        return self.added_to(recalled)

    def added_to(self, recalled: recall.Recalled) -> "Request":
        """Return the recalled command line, with whatever this one gives in place of its own."""
        then, grid, name = recalled.invocation, recalled.grid, recalled.folder.name
        earlier, (top, for_top) = list(grid["overrides"]), recalled.follow_up
        names = [one.partition("=")[2] for one in self.overrides if recall.sets(one, "sweeper.name")]
        is_renamed = bool(names) and names[-1].strip("'\"") != grid["name"].removesuffix(recall.REHEARSAL)
        is_moved = self.dir and self.dir.expanduser().resolve() != recalled.folder.path.resolve()
        if self.top or self.from_sweep is not None or is_renamed or is_moved:  # a new sweep has no best yet
            top, for_top = self.top, recall.settings_in(for_top)
        source = None if self.from_sweep is None else Folder.look_up(self.from_sweep)
        if source == recalled.folder or (self.command and not then.config):  # either brings its own values
            earlier = recall.settings_in(earlier)
        elsewhere = [flag for flag in self.places if flag not in ("local", "join", "rehearse")]
        if grid["rehearsal"] and elsewhere:
            raise SweeperError(
                f"{name} is a rehearsal, which runs here. For --{elsewhere[0]}, name the real sweep or its config."
            )

        def overrides_set(*keys: str) -> bool:
            return any(recall.sets(one, f"sweeper.{key}") for one in self.overrides for key in keys)

        has_code = self.command or self.entry or (then.config and overrides_set("entry", "command"))
        place: dict[str, Any] = {} if self.places else then.place
        return replace(
            self,
            config=then.config,
            overrides=recall.merged([*earlier, *for_top], self.overrides, then.command or ()),
            command=self.command if has_code else then.command,
            entry=self.entry if has_code else then.entry,
            count=self.count or (None if overrides_set("search.runs") else then.count),
            dir=self.dir and self.dir.expanduser().absolute(),
            rehearse=self.rehearse or grid["rehearsal"],
            top=top,
            from_sweep=str(source.path) if source and recalled.cwd != Path.cwd() else self.from_sweep,
            jobs=self.jobs or (None if elsewhere or self.join else then.jobs),
            recalled=replace(recalled, is_renamed=is_renamed),
            **place,
        )

    def folder(self, name: str) -> Folder:
        """Return the folder of the sweep with this name. One that was recalled keeps its own, unless it is renamed."""
        if self.dir or not (recalled := self.recalled):
            return Folder((self.dir or SWEEPS / name).expanduser().absolute())
        if recalled.is_renamed and name != recalled.grid["name"]:
            return Folder(recalled.cwd / SWEEPS / name)
        if name.endswith(recall.REHEARSAL) and not recalled.grid["name"].endswith(recall.REHEARSAL):
            return Folder(Path(f"{recalled.folder.path}{recall.REHEARSAL}"))
        return recalled.folder

    def load(self, rehearse: bool, written: Callable[[Written], None] | None = None) -> Sweep:
        if not (recalled := self.recalled):
            return self._load(rehearse, written)
        try:
            with chdir(recalled.cwd):
                return self._load(rehearse, written)
        except SweeperError as error:
            # It may be about a word that was not typed today. Today's are left out, as a refused one may be a key.
            line = Request(None).added_to(recalled)._line(recalled.grid["name"])
            raise type(error)(f"{error}\n{recalled.folder.name} stands for{line}") from None

    def _invocation(self) -> Invocation:
        command = self.command and [
            variables.by_name(one) for one in self.command if not notify_urls.is_given(one)
        ]
        config = self.config and os.path.expanduser(self.config)
        flags = [flag for flag in self.places if flag not in ("join", "rehearse")]
        return Invocation(
            os.getcwd(),
            shown(Path(config)) if config and os.path.isabs(config) else config,
            command,
            self.entry,
            self.count,
            None if self.join else self.jobs,
            {"local": True} if self.join else {flag: getattr(self, flag) for flag in flags},
            self._notifies or bool(self.recalled and self.recalled.invocation.notified),
        )

    @property
    def _notifies(self) -> bool:
        return any(map(notify_urls.is_given, [*self.overrides, *(self.command or ())]))

    def about_name(self, name: str) -> list[str]:
        """Return the notes that spell out a sweep's name, without any secret."""
        if not self.recalled:
            return []
        notes = [f"In full{self._line(name)}"]
        if self.recalled.invocation.notified and not self._notifies:
            notes.append(
                "The sweeper.notify that was typed for it is a secret, and was not kept. Give it again."
            )
        return notes

    def _line(self, name: str) -> str:
        """Return the end of a sentence that gives the whole command line, and where to type it."""
        assert self.recalled
        now, cwd = self._invocation(), self.recalled.cwd
        overrides = [variables.by_name(one) for one in self.overrides if not notify_urls.is_given(one)]
        flags = {"from": self.from_sweep, "top": self.top, "entry": self.entry, "count": self.count}
        flags |= {"jobs": self.jobs, "rehearse": self.rehearse, **now.place}
        if (path := self.folder(name).path.resolve()) != (cwd / SWEEPS / name).resolve():
            flags["dir"] = str(path)
        words = [*filter(None, [now.config]), *recall.beside(overrides, now.command or ())]
        for flag, value in flags.items():
            words += [] if not value else [f"--{flag}"] if value is True else [f"--{flag}", str(value)]
        words += ["--", *now.command] if now.command else []
        where = "" if cwd == Path.cwd() else f", from {cwd}"
        return f"{where}:\n  sweeper run {shlex.join(words)}"

    def _load(self, rehearse: bool, written: Callable[[Written], None] | None) -> Sweep:
        overrides, finder = list(self.overrides), follow_up.Finder(self.refresh)
        if self.from_sweep is not None:
            overrides.append(as_override("sweeper.from_best.sweep", self.from_sweep))
            overrides += [as_override("sweeper.from_best.top", self.top)] if self.top else []

        def loaded(top: Callable[[str], Top] | None = None) -> Sweep:
            return load_sweep(
                self.config,
                overrides,
                rehearse=rehearse,
                entry=self.entry,
                command=self.command,
                count=self.count,
                past=Past(finder, top, written),
                slurm=self.slurm,
            )

        if self.top and self.from_sweep is None:
            sweep = follow_up.with_top(self.top, self.folder, loaded, self.refresh)
        else:
            sweep = loaded()
            if sweep.recipe:
                from sweeper.app.earlier_runs import with_earlier_runs  # it loads Optuna

                sweep = with_known_runs(with_earlier_runs(sweep, self.folder(sweep.name)))
        return replace(finder.completed(sweep, self.folder(sweep.name)), invocation=vars(self._invocation()))


def _confirmed(recalled: recall.Recalled) -> recall.Recalled:
    """Return a folder of an earlier release with the guess at its command line that gives its runs again."""
    grid, fitting = recall.before_follow_ups(recalled.folder), []
    for guess in recall.guesses(recalled.folder):
        with suppress(SweeperError):
            request = Request(None).added_to(replace(recalled, grid=grid, invocation=guess))
            sweep = request.load(request.rehearse)
            ids = {name for run in sweep.runs for name in (run.id, run.identity.get("typed"))}
            has_runs = len(sweep.runs) == len(grid["runs"]) and all(run["id"] in ids for run in grid["runs"])
            search, then = sweep.settings.search, grid["settings"].get("search") or {}
            if sweep.space == grid.get("space") and (search.runs == then.get("runs") if search else has_runs):
                return replace(recalled, invocation=guess)
            programs = {run["identity"].get("of") for run in grid["runs"]}
            if guess.config and any(run.identity["of"] in programs for run in sweep.runs):
                fitting.append(guess)  # the config has been edited since
    if fitting:
        return replace(recalled, invocation=fitting[0])
    raise SweeperError(
        f"{recalled.folder.name} is from a release that did not record what a sweep was run with, and that cannot "
        "be worked out from its runs. Give its config or its command once, and its name will do from then on."
    )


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
        return next((mode for mode in _OWN_MACHINES if mode in request.places), "local")
    if own := [mode for mode in _OWN_MACHINES if getattr(sweep.settings, mode) not in (None, [])]:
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
