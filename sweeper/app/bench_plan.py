"""Works out what a bench would do, before anything is written or rented."""

import re
from dataclasses import dataclass, replace

from sweeper.app.plan import Plan, make_plan
from sweeper.app.request import Request
from sweeper.backends.cloud import checks, lease_guard
from sweeper.backends.cloud.pricing import rank
from sweeper.backends.cloud.providers.skypilot.task import TaskFile
from sweeper.backends.cloud.quote import exposure, need_an_account
from sweeper.backends.cloud.trial import Trials
from sweeper.backends.remote.preflight import Upload
from sweeper.bench import candidates, fit, sample
from sweeper.bench.candidates import Choice
from sweeper.config.expanding.axes import as_hydra
from sweeper.config.tree import suggest
from sweeper.engine import hardware
from sweeper.errors import SweeperError
from sweeper.model import Sweep
from sweeper.nested import flatten
from sweeper.offers import gpu_specs
from sweeper.offers.ranking import Ranked
from sweeper.settings.cloud import Cloud
from sweeper.store import grids, lock
from sweeper.store.folder import Folder, next_name
from sweeper.store.remote.job import LAPTOP

_ONE_POINT = ("search", "early_stop", "zip", "exclude", "include", "identity")


@dataclass(frozen=True)
class Bench:
    plan: Plan  # of the real sweep
    small: Sweep
    choice: Choice | None  # None: on this machine
    budget_usd: float = 0.0
    checked: tuple[Upload, TaskFile] | None = None  # what rented machines get
    trials: Trials | None = None


def prepare(request: Request, card_names: str | None, fit_key: str | None, budget_usd: float | None) -> Bench:
    named = list(dict.fromkeys(name.strip() for name in (card_names or "").split(",") if name.strip()))
    _check_flags(request, card_names, named, budget_usd)
    if request.rehearse and fit_key is not None:
        raise SweeperError("--fit is about GPUs, and a rehearsal runs on the CPU. Keep one.")
    rents = request.cloud or bool(named) or budget_usd is not None
    request = replace(request, cloud=rents).resolved()
    plan = make_plan(request, to_run=fit_key is None)
    if plan.mode not in ("local", "cloud", "rehearsal"):
        raise SweeperError(
            f"{plan.sweep.source} has {'--' if request.places else 'sweeper.'}{plan.mode}, "
            "and bench does not measure those machines. "
            "Add --local to measure this one, or --cloud."
        )
    sweep = plan.sweep
    if not sweep.takes_gpus and (named or fit_key is not None):
        raise SweeperError(
            f"{sweep.source}: sweeper.resources.gpus is 0, and {'--cards' if named else '--fit'} is about GPUs."
        )
    small = _to_fit(request, sweep, fit_key) if fit_key is not None else sample.to_time(sweep)
    if plan.mode != "cloud":
        _check_here(plan, fit_key)
        return Bench(plan, small, None)
    need_an_account()
    if left := lease_guard.billing(plan.folder.side_sweeps()):
        raise SweeperError(
            f"Another bench or a trial of {plan.folder.name} still has {', '.join(lease.title for lease in left)}. "
            f"Wait for it, or pull its measurements and release it: sweeper stop {plan.folder.name}"
        )
    cloud = sweep.settings.cloud or Cloud()
    budget_usd = budget_usd or min(candidates.BUDGET_USD, cloud.budget_usd or candidates.BUDGET_USD)
    ranked = _offers(plan, named, to_fit=fit_key is not None)
    trials = Trials(sweep, Folder(plan.folder.path / "bench"))
    choice = candidates.choose(ranked, named, budget_usd, trials.usd)
    return Bench(plan, small, choice, budget_usd, checks.check(small, results=LAPTOP), trials)


def terms(bench: Bench) -> list[tuple[str, str]]:
    """Return the rows of the confirmation that say what is tried first, which secrets go, and to whose machines."""
    assert bench.choice and bench.checked and bench.trials
    offers = [offer for candidate in bench.choice.candidates for offer in candidate.offers]
    return [*exposure(bench.checked[0], offers), *bench.trials.terms(offers)]


def _offers(plan: Plan, named: list[str], to_fit: bool) -> Ranked:
    """Rank the offers. A GPU that is named is tried even if it was too small before, as the code may have changed."""
    sweep, cloud = plan.sweep, plan.sweep.settings.cloud or Cloud()
    if to_fit:  # what the runs are declared to need holds for the value that is in question
        sweep = replace(sweep, runs=tuple(replace(run, gpu_memory_gib=None) for run in sweep.runs))
    if named:
        cloud = cloud.model_copy(update={"cards": named, "min_gpu_memory_gib": None})
    sweep = replace(sweep, settings=sweep.settings.model_copy(update={"cloud": cloud}))
    without_a_past = Folder(plan.folder.path / "bench")
    return rank(sweep, without_a_past if named or to_fit else plan.folder, whole=True, to_rent=True)


def _check_flags(
    request: Request, card_names: str | None, named: list[str], budget_usd: float | None
) -> None:
    if card_names is not None and not named:
        raise SweeperError("--cards names no GPU. Write, say: --cards A10,L4,RTX4090")
    if budget_usd is not None and not 0 < budget_usd < float("inf"):
        raise SweeperError(f"--budget is {budget_usd:g}. Give dollars, above 0.")
    if (request.local or request.rehearse) and (named or request.cloud or budget_usd):
        here = "--local" if request.local else "--rehearse"
        raise SweeperError(f"{here} measures this machine, and --cards, --cloud and --budget rent. Keep one.")
    for name in named:
        try:
            gpu_specs.named(name)
        except SweeperError as error:
            raise SweeperError(f"--cards: {error}") from None


def _check_here(plan: Plan, fit_key: str | None) -> None:
    if fit_key and not hardware.visible_gpus():
        raise SweeperError("--fit needs a CUDA GPU, and this machine has none. Rent some with --cards.")
    if any(map(lock.holder, (plan.folder, *plan.folder.benches()))):
        raise SweeperError(
            f"{plan.folder.name} is running here, and would slow the bench down. "
            f"Wait for it, or: sweeper stop {plan.folder.name}"
        )


def _to_fit(request: Request, sweep: Sweep, key: str) -> Sweep:
    """Compose the largest run again for each value of the key, so that the values which depend on it follow."""
    largest = sample.representatives(sweep)[0]
    values = flatten(largest.config)
    if key not in values:
        hint = suggest(key, values, "Name a key such as batch_size.")
        raise SweeperError(f"{sweep.source}: --fit names {key}, which the config does not have. {hint}")
    if not re.fullmatch(r"[1-9]\d*", str(values[key])):
        raise SweeperError(
            f"{sweep.source}: --fit needs a whole number above 0, and {key} is {values[key]!r}."
        )
    start = int(values[key])
    theirs = largest.params if sweep.settings.from_best else ()  # another sweep's labels may be no keys here
    point = [
        f"{name}={as_hydra(value)}"
        for name, value in largest.params.items()
        if name != key and name not in theirs
    ]
    rungs = f"{key}={','.join(map(str, fit.ladder(start)))}"
    overrides = [*request.overrides, *(f"~sweeper.{name}" for name in _ONE_POINT), *point, rungs]
    runs = replace(request, overrides=overrides, count=None, top=None).load(rehearse=False).runs
    return sample.to_fit(sweep, list({run.params[key]: run for run in runs}.values()), key, start)


def new_folder(plan: Plan, title: str) -> Folder:
    """Create a bench's folder. A sweep that has never run gets its grid now, so that `status` can open it."""
    parent = plan.folder
    parent.create(plan.sweep.root)
    if not grids.paths(parent):
        with lock.held(parent):
            grids.save(parent, plan.sweep)
    earlier = [one.path for one in parent.benches() if one.path.name[:4].isdigit()]
    folder = Folder(parent.path / "bench" / f"{next_name(earlier)}-{title}")
    folder.create()
    return folder
