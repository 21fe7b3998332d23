"""Gathers what is left of a sweep, and what its folder and its benches have measured, for pricing."""

import itertools
import math
import statistics
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from sweeper.errors import SweeperError
from sweeper.model import GIB, Machine, Measurement, Run, State, Sweep
from sweeper.offer import Offer
from sweeper.offers import gpu_specs
from sweeper.schedule.estimate import Estimate, Estimator, KnownOn, Shape
from sweeper.schedule.forecast import CORE_TFLOPS
from sweeper.store import leases, schema
from sweeper.store.budget import Budget
from sweeper.store.folder import Folder
from sweeper.store.journal import History, Session
from sweeper.store.remaining import budget_left, remaining
from sweeper.store.remote.lease import Lease


@dataclass(frozen=True)
class Work:
    sweep: Sweep
    runs: tuple[Run, ...]  # still to do; empty also for a search that has proposed none yet
    estimator: Estimator
    is_over: bool
    memory_is_measured: bool  # for the runs that may need the most
    checkpoint_bytes: float  # one checkpoint of a run, on average; 0 if none has been seen
    resumable: bool  # as far as is known
    setup_s: dict[str, float]  # by cloud: from the start of billing to the first run, as measured
    budget: Budget | None = None  # what a search has left of its time and dollars
    is_open: bool = False  # only that ends it, and `runs` are a sample

    @property
    def gpus_each(self) -> list[int]:
        declared = [run.gpus for run in self.runs] or [self.sweep.settings.resources.gpus]
        return [1 if gpus is None else gpus for gpus in declared]

    def estimate(self, offer: Offer) -> Estimate:
        if not self.runs:
            return Estimate(None, "unknown")
        return self.estimator.estimate(self.shape(offer))

    def within_budget(self, estimate: Estimate, usd_per_hour: float, speed: float = 1.0) -> Estimate:
        """Return an estimate that ends where a search's budget does, on a host of this price and speed."""
        if not self.budget or not self.runs:
            return estimate
        usd_h = self.budget.usd / usd_per_hour if usd_per_hour else math.inf
        most = max(0.0, min(self.budget.seconds / 3600, usd_h)) * speed
        if most == math.inf or self.budget.is_spent:  # the runs that were begun still finish
            return Estimate(None, "unknown") if self.is_open else estimate
        if self.is_open or estimate.hours is None or estimate.hours >= most:
            return Estimate(most, "budget", most, most)
        return replace(estimate, high_hours=min(estimate.high_hours or most, most))

    def estimate_here(self, machine: Machine, most_runs: float = math.inf) -> Estimate:
        """Estimate the hours on the user's own machine, without set-up."""
        if not self.runs:
            return Estimate(None, "unknown")
        gpus = machine.gpus if self.sweep.takes_gpus else ()
        name, size = (gpus[0].card, gpus[0].memory_bytes) if gpus else (None, 0)
        gpu = gpu_specs.find(name, size / GIB) if name else None
        known = gpu is not None or not self.sweep.takes_gpus
        tflops = peak_tflops(gpu.name if gpu else None, self.sweep.settings.resources.bf16) if known else 0.0
        label = _label(None, gpu.name if gpu else name)
        shape = Shape(label, tflops, size, len(gpus), 1, machine.cores, machine.memory_bytes, most_runs)
        return self.within_budget(self.estimator.estimate(shape), self.sweep.settings.usd_per_hour)

    def shape(self, offer: Offer) -> Shape:
        return shape_of(offer, self.sweep.settings.resources.bf16)


def shape_of(offer: Offer, bf16: bool) -> Shape:
    return Shape(
        card=_label(offer.cloud, offer.card),
        tflops=peak_tflops(offer.card, bf16),
        gpu_memory_bytes=round(usable_gib(offer) * GIB),
        gpus=offer.gpus,
        machines=offer.machines,
        cores=offer.cores,
        memory_bytes=round(offer.memory_gib * GIB),
    )


def usable_gib(offer: Offer) -> float:
    gpu = gpu_specs.GPU_SPECS.get(offer.card or "")
    return offer.gpu_memory_gib * gpu.usable_gib / gpu.memory_gib if gpu else 0.0


def _label(cloud: str | None, gpu: str | None) -> str:
    """Name a GPU on a cloud. Measurements are kept by both, as another cloud puts the GPU in another host."""
    return f"{cloud or 'own'}/{gpu or 'cpu'}"


def peak_tflops(gpu: str | None, bf16: bool) -> float:
    """Return the peak of a GPU in `gpu_specs`, or for None that of one core."""
    return gpu_specs.GPU_SPECS[gpu].training_tflops(bf16) if gpu else CORE_TFLOPS


def takes_gpu(sweep: Sweep) -> gpu_specs.GpuSpec | None:
    """Return the GPU that `takes` names, or None for `cpu` and without `takes`. An unknown name is an error."""
    takes = sweep.settings.takes
    if takes is None or takes.gpu.lower() == "cpu":
        return None
    try:
        return gpu_specs.named(takes.gpu)[0]
    except SweeperError as error:
        raise SweeperError(f"{sweep.source}: sweeper.takes.gpu: {error} For a CPU, write cpu.") from None


def estimator_for(
    sweep: Sweep,
    runs: Sequence[Run],
    measured: Sequence[Measurement] = (),
    known: Iterable[Run] = (),
    progress: Mapping[str, float] | None = None,
) -> Estimator:
    """Return the model of these runs' times, given the sweep's config and what `measurements` returned."""
    resources, takes = sweep.settings.resources, takes_gpu(sweep)
    gpus = {label: label.partition("/")[2] for label in {seen.card or "" for seen in measured}}
    if sweep.takes_gpus:
        peaks = {
            label: peak_tflops(gpu, resources.bf16)
            for label, gpu in gpus.items()
            if gpu in gpu_specs.GPU_SPECS
        }
    else:
        peaks = {label: CORE_TFLOPS for label, gpu in gpus.items() if gpu == "cpu"}
    takes_on = KnownOn(peak_tflops(takes.name if takes else None, resources.bf16), takes is not None)
    return Estimator(
        runs,
        measured,
        peaks,
        known=known,
        progress=progress,
        per_gpu=resources.per_gpu,
        sharing=resources.sharing,
        repeat=sweep.settings.repeat,
        takes_on=takes_on if sweep.settings.takes else None,
    )


def work_left(sweep: Sweep, folder: Folder, retry_failed: bool = False, whole: bool = False) -> Work:
    """Return what is left to price. With `whole`, it is the sweep as if no run had been started."""
    history = History(folder)
    left = remaining(sweep, history, retry_failed)
    known = {result.id: result.run for result in left.known}
    runs = [result.run for result in (left.known if whole else left.to_do)]
    is_over = left.is_over and not whole
    budget = budget_left(sweep.recipe, sweep.space, history)
    is_open = bool(budget) and left.undrawn is None
    if not is_over:
        # A search's future runs are taken to be like its past ones, and those that it drew as a sample.
        samples = [schema.run_from(record) for record in (sweep.recipe or {}).get("samples", ())]
        undrawn = max(1, len(samples)) if is_open else left.undrawn or 0
        like = itertools.islice(itertools.cycle([*samples, *known.values()]), undrawn)
        runs += [replace(run, id=f"{run.id}+{number}") for number, run in enumerate(like)]

    histories = [*map(History, folder.benches()), history]
    rented = {lease.id: lease for source in histories for lease in leases.of_sweep(source.folder)}
    sessions = [session for source in histories for session in source.sessions.values()]
    speeds: dict[str | None, float] = {lease.id: lease.offer.speed for lease in rented.values()}
    measured = measurements(sessions, known, lambda lease: speeds.get(lease, 1.0))
    saved = {run_id: size for source in histories for run_id, size in _checkpoint_sizes(source).items()}
    progress = {run.id: _progress(history, run) for run in runs if run.id in saved and not whole}
    return Work(
        sweep,
        tuple(runs),
        estimator_for(sweep, runs, measured, known.values(), progress),
        is_over=is_over,
        memory_is_measured=_covers(runs, [known[seen.run_id] for seen in measured if seen.peak_gpu_bytes]),
        checkpoint_bytes=statistics.fmean(saved.values()) if saved else 0.0,
        resumable=bool(saved) or (sweep.settings.command is None and not _never_saved(sweep, histories)),
        setup_s=_setup_s(histories, rented),
        budget=budget,
        is_open=is_open,
    )


def measurements(
    sessions: Iterable[Session], run_ids: Container[str], speed_of: Callable[[str | None], float]
) -> list[Measurement]:
    """Return each run's newest measurement on each cloud's GPU in each sharing mode, as on the usual host.

    `speed_of` gives the speed of a lease's host against the usual one.
    """
    latest: dict[tuple[str, str, str], Measurement] = {}
    for session in sorted(sessions, key=lambda session: session.started):
        for seen in session.measurements.values():
            label = _label(session.cloud, _gpu_name(session, seen))
            key = seen.run_id, label, seen.sharing_mode
            if seen.run_id in run_ids and (seen.seconds or not (key in latest and latest[key].seconds)):
                latest[key] = _on_the_usual_host(replace(seen, card=label), speed_of(session.lease))
    return list(latest.values())


def _covers(runs: list[Run], measured: list[Run]) -> bool:
    """Return whether the memory of every run, or of one with at least as much work, has been measured."""
    ids, most = {run.id for run in measured}, max((run.tflop or 0 for run in measured), default=0)
    return bool(runs) and all(run.id in ids or 0 < (run.tflop or 0) <= most for run in runs)


def _gpu_name(session: Session, seen: Measurement) -> str | None:
    if seen.card is None:
        return None
    sizes = (one.memory_bytes / GIB for span in session.spans for one in span.gpus if one.card == seen.card)
    gpu = gpu_specs.find(seen.card, next(sizes, None))
    return gpu.name if gpu else seen.card


def _on_the_usual_host(seen: Measurement, speed: float) -> Measurement:
    return replace(
        seen,
        seconds=seen.seconds and seen.seconds * speed,
        alone_seconds=seen.alone_seconds and seen.alone_seconds * speed,
        busy_seconds=seen.busy_seconds and seen.busy_seconds * speed,
    )


def _progress(history: History, run: Run) -> float:
    shares = [0.0]
    for attempt in history.attempts.get(run.id, []):
        share = 1.0 if attempt.state is State.DONE else attempt.progress
        shares.append(share * attempt.extent / run.extent if attempt.extent and run.extent else share)
    return min(max(shares), 1.0)


def _checkpoint_sizes(history: History) -> dict[str, int]:
    """Return the size of a checkpoint of each run. A bench deletes its checkpoints, but records their sizes."""
    sizes = {one["run_id"]: one["checkpoint_bytes"] for one in history.rounds if one["checkpoint_bytes"]}
    for attempt in history.all_attempts():
        with suppress(OSError):  # there are none, or one has just been superseded
            for path in history.folder.attempt(attempt.run_id, attempt.name).checkpoints.glob("*.ckpt"):
                sizes[attempt.run_id] = path.stat().st_size
    return sizes


def _never_saved(sweep: Sweep, histories: list[History]) -> bool:
    """Return whether attempts have run long enough to save, and none did."""
    long = [
        attempt
        for history in histories
        for attempt in history.all_attempts()
        if attempt.ended and attempt.ended - attempt.started > 2 * sweep.settings.checkpoint_every
    ]
    return bool(long) and not any(attempt.kept_s for attempt in long)


def _setup_s(histories: list[History], rented: dict[str, Lease]) -> dict[str, float]:
    waits: dict[str, list[float]] = {}
    for history in histories:
        for session in history.sessions.values():
            if session.continues:  # the machine was set up before its controller started over
                continue
            began = rented[session.lease].start if session.lease in rented else None
            ready = [span.ready for span in session.spans if span.ready]
            if session.cloud and began and ready and max(ready) > began:
                waits.setdefault(session.cloud, []).append(max(ready) - began)
    return {cloud: statistics.median(seconds) for cloud, seconds in waits.items()}
