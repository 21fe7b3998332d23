"""Gives a running sweep the grid and the settings that `sweeper run` has just been typed with."""

from dataclasses import replace
from operator import attrgetter
from pathlib import Path

from sweeper.app import steer
from sweeper.app.plan import Plan
from sweeper.backends.base import Listener
from sweeper.config.checking import late_values
from sweeper.errors import SweeperError
from sweeper.formatting import count, listed
from sweeper.model import State, Sweep
from sweeper.project import code_version, scan, snapshot
from sweeper.schedule.capacity import MOST
from sweeper.settings import Resources, Settings
from sweeper.store import grids, leases, sources
from sweeper.store.remaining import remaining
from sweeper.store.results import Results, check_version
from sweeper.store.sharing import starts
from sweeper.store.sharing.starts import SweepStart
from sweeper.worker import workers

# A live controller takes these from a new grid: in its runs, or through `Controller._steer`.
APPLIED = {
    *("grid", "zip", "exclude", "include", "from_best", "rehearsal", "repeat", "search", "early_stop"),
    *("command", "env", "args", "flags", "resume_args", "retries", "timeout"),
    *("tflop", "min_seconds", "min_seconds_busy", "takes"),
    *("resources.per_gpu", "resources.gpus", "resources.cpus", "resources.gpu_memory_gib"),
}
# It keeps these, which bear on no result, and the user is warned. A change in any other setting is an error.
KEPT = {
    *("name", "cloud", "hosts", "slurm", "usd_per_hour", "wandb", "notify", "dashboard"),
    *("stop_grace", "heartbeat_timeout", "checkpoint_every", "fork", "stack", "stack_size"),
}
_KEYS = [name for name in Settings.model_fields if name != "resources"]
_KEYS += [f"resources.{name}" for name in Resources.model_fields]
# These may differ between two plans of one command, as with `${now:}`. What counts of them is in the run's id.
_VOLATILE = dict.fromkeys(("params", "config", "argv", "env", "identity", "resume_args", "sources"))


def regrid(plan: Plan, listener: Listener, start_name: str | None = None) -> None:
    """Hand the plan's grid and settings to the session that is running, or raise if they need a new start.

    `start_name` is that of workers which have yet to begin.
    """
    results, saved, name = Results(plan.folder), grids.load(plan.folder), plan.folder.name
    start = starts.read(plan.folder, start_name) if start_name else None
    if not start and results.running and results.session and results.session.start:
        start = workers.start_of(results.history, results.session)
    changed, edited = _changed(plan.sweep, saved), _edited(plan.sweep, results, start)
    if is_new := _grid(plan.sweep) != _grid(saved) or changed - KEPT:
        _check(plan.sweep, saved, edited, name)
        check_version(results)
    restart = f"To use them now, run this again after: sweeper stop {name}"
    if kept := changed & KEPT:
        budget = ", and so its budget" if "cloud" in kept else ""
        listener.warn(f"It keeps the {_named(kept)} that it was started with{budget}. {restart}")
    if held := _held(plan, results, start):
        listener.warn(
            f"{count(len(held), 'run')} set aside since it was started will wait for its end, to get today's code. "
            f"To train them now, run this again after: sweeper stop {name}"
        )
    if is_new:
        try:
            _hand_over(plan, saved, results, listener)
        except SweeperError as error:  # its machine is out of reach, and may still be watched
            listener.warn(f"It keeps the grid and the settings that it was started with. {error}")
            return
    if edited and State.WAITING in plan.states.values():
        listener.warn(
            f"Its code is frozen as it was when this sweep was started, without your changes to "
            f"{listed(edited)}. {restart}"
        )


def has_other_grid(plan: Plan) -> bool:
    """Say whether the plan's runs or settings differ from those of the folder."""
    saved = grids.load(plan.folder)
    return _grid(plan.sweep) != _grid(saved) or bool(_changed(plan.sweep, saved) - {"notify"})


def _grid(sweep: Sweep) -> str:
    """Return what says which runs a sweep has, and what each may use. It is text, because NaN equals no NaN."""
    runs = [vars(run) | _VOLATILE for run in sweep.runs]
    return repr((runs, sweep.space, sweep.recipe and sweep.recipe["more"]))


def _changed(new: Sweep, old: Sweep) -> set[str]:
    """Return the keys of the settings that differ. `notify` is never stored, so its mark stands for it."""
    values = {key: [attrgetter(key)(sweep.settings) for sweep in (new, old)] for key in _KEYS}
    values["notify"] = [new.notify_mark or old.notify_mark, old.notify_mark]
    return {key for key, (now, then) in values.items() if now != then and repr(now) != repr(then)}


def _named(keys: set[str]) -> str:
    return ", ".join(f"sweeper.{key}" for key in sorted(keys))


def _refused(new: Sweep, old: Sweep) -> set[str]:
    """Return the keys of the changed settings that a live controller would not honour."""
    now, then = new.settings, old.settings
    goes_too_far = {  # for the actors, which were set up with the first value
        "command": (now.command or [])[:1] != (then.command or [])[:1],
        "resume_args": not now.resume_args,
        "resources.per_gpu": now.resources.per_gpu != "auto" and now.resources.per_gpu > MOST,
    }
    return {key for key in _changed(new, old) - KEPT if key not in APPLIED or goes_too_far.get(key)}


def _held(plan: Plan, results: Results, start: SweepStart | None) -> list[str]:
    history = results.history
    if start:
        later = (one for one, redos in history.steering.redos.items() if redos[-1].name not in start.requests)
        return [run_id for run_id in later if plan.states.get(run_id) is State.WAITING]
    origin = history.origin(results.session).name if results.session and results.running else ""
    return [
        run_id
        for run_id, state in plan.states.items()
        if state is State.WAITING and history.steering.sets_aside(run_id, origin)
    ]


def _edited(sweep: Sweep, results: Results, start: SweepStart | None) -> list[str]:
    """Return the files of which the running session gives its runs an older version, or none."""
    session = None if start else results.session
    if not (code := start.code if start else session and session.code):
        return []
    then, now = code_version.stored(results.folder, code), code_version.present(sweep)
    frozen = snapshot.read(results.folder.snapshot(code))
    configs = scan.hashes(sweep.root, then.get("configs", ()))
    changed = code_version.changed_files([then, now]) + [
        name
        for name, one in then.get("configs", {}).items()
        if configs.get(name) != one and not _only_our_section_differs(frozen.get(name), sweep.root / name)
    ]
    if session and session.lease:
        recorded = {*then.get("inputs", ()), *then.get("configs", ())}
        others = (name for name in (*sweep.app_configs, *now.get("inputs", ())) if name not in recorded)
        sent = _upload_time(results, session.lease)
        changed += [name for name in others if (sweep.root / name).stat().st_ctime > sent]
    else:
        changed = [name for name in changed if name in frozen and snapshot.is_served(name, sweep.app_configs)]
    return list(dict.fromkeys(changed))


def _only_our_section_differs(old: bytes | None, path: Path) -> bool:
    """Return whether a Hydra app's config has changed only in its `sweeper:` section, which the app does not use."""
    if old is None or not path.is_file():
        return False
    return snapshot.without_our_section(old) == snapshot.without_our_section(path.read_bytes())


def _upload_time(results: Results, lease_id: str) -> float:
    """Return when the project was packed for a lease, which was before any offers that were tried in vain."""
    packed = None
    for lease in results.remote_jobs:
        packed = packed or lease.ordered
        if lease.id == lease_id:
            return packed
        packed = None if lease.machine.heard else packed
    return 0.0


def _check(new: Sweep, old: Sweep, edited: list[str], name: str) -> None:
    fixed = [f"sweeper.{key}" for key in sorted(_refused(new, old))]
    fixed += ["the project's root"] * (new.root.resolve() != old.root.resolve())
    fixed += ["the need for a GPU"] * (new.takes_gpus != old.takes_gpus)
    fixed += [f"the secret {secret}" for secret in new.secrets if secret not in old.secrets]
    before, ignored = _fingerprints(old), new.settings.identity.ignore
    fixed += [
        late_values.described(name)
        for name, mark in _fingerprints(new).items()
        if before.get(name, mark) != mark and name not in ignored
    ]
    # The new ids say what these files hold now, and the runs would get what they held then.
    declared = {file for run in new.runs for file in run.identity.get("files", ())}
    fixed += [file for file in edited if file in declared or file in new.app_configs]
    if fixed:
        raise SweeperError(
            f"{name} is running, and is left as it is. These changes need a new start: {', '.join(fixed)}. "
            f"Run this again when it ends, or after: sweeper stop {name}"
        )


def _fingerprints(sweep: Sweep) -> dict[str, str]:
    """Return those of the variables and resolvers that runs get from their session, and not from the grid."""
    return {
        **late_values.of_search(sweep),
        **{name: mark for run in sweep.runs for name, mark in run.identity.get("late", {}).items()},
    }


def _hand_over(plan: Plan, saved: Sweep, results: Results, listener: Listener) -> None:
    from sweeper.backends.remote.payload import state_files

    kept = {key: getattr(saved.settings, key) for key in KEPT}
    settings = plan.sweep.settings.model_copy(update=kept)
    sweep = replace(plan.sweep, name=saved.name, settings=settings, notify_mark=saved.notify_mark)
    if sweep.invocation and saved.invocation:  # it goes on where it is, whatever this command line says
        where = {key: saved.invocation[key] for key in ("place", "jobs")}
        sweep = replace(sweep, invocation=sweep.invocation | where)
    if not (new := grids.draft(plan.folder, sweep)):
        return
    left, before = remaining(sweep, results.history), {run.id for run in results.remaining().to_do}
    # A rented machine was sent no checkpoints but those of the runs that it was to do.
    rented = {lease.id for lease in leases.unsettled(plan.folder)}
    sessions = results.history.sessions
    resumed = {
        run.id
        for run in left.to_do
        if run.id not in before and run.attempts and sessions[run.attempts[-1].session].lease not in rented
    }
    sources.copy_in(plan.folder, sweep)
    there = {name for run in saved.runs if run.id in before for name in run.sources or ()}
    taken = sources.files(plan.folder, sources.needed(sweep, plan.folder).keys() - there)
    steer.deliver(results, *new, listener, needs=[*state_files(results, resumed), *taken] if rented else ())
    known = {run.id for run in left.known}
    added = sum(run.id not in before for run in left.to_do)
    gone = [run.state for run in results.runs if run.id not in known]
    text = f"Changed its grid: {count(added, 'run')} added, {count(gone.count(State.WAITING), 'waiting run')} dropped."
    if running := gone.count(State.RUNNING):
        text += f" Left to finish, outside the grid: {count(running, 'running run')}."
    if added or gone:
        listener.say(text)
    if others := _changed(sweep, saved) - {"grid", "command"}:
        listener.say(f"Changed its {_named(others)}. Attempts that are running keep their limits.")
    elif not added and not gone:
        listener.say("Changed its grid.")
    try:
        steer.wait_until_taken(results, new[0].stem, listener)
    except SweeperError as error:
        listener.warn(str(error))
