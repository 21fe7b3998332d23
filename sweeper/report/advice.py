"""Says what wasted time or money, with the evidence and the fix. Each rule returns None when all is well."""

import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate

from sweeper.formatting import decimal_duration, dollars, gib
from sweeper.model import GIB, Outcome, State
from sweeper.store.journal import Attempt, Session
from sweeper.store.remote.hosts import SSH
from sweeper.store.results import Results, RunResult

_BUSY_GPU = 0.8
_BUSY_CORES = 0.8  # of one core for each run, or of all the machine's
_LITTLE_MEMORY = 0.3
_LARGE_SHARE = 0.25
_POOR_SCALING = 0.7
_LATE = 0.1  # A run that began within this share of the sweep could hardly have begun sooner.
_WORTH_S = 60.0  # Less time than this is not worth a line.
_LEAST_GPU_S = 10.0
_WORTH_MPS = 0.1  # A smaller share of the time does not pay for sharing faults.


@dataclass(frozen=True)
class GpuUse:
    gpu_use: float
    cores_per_run: float
    core_use: float  # the share of the machine's cores that runs kept busy
    peak_bytes: int  # the most that the runs on one GPU held together
    card_bytes: int
    capped_at: int | None = None  # `per_gpu`, if that is what kept more runs off the GPU


def starved(use: GpuUse) -> str | None:
    if use.gpu_use >= _BUSY_GPU or max(use.cores_per_run, use.core_use) < _BUSY_CORES:
        return None
    return (
        f"GPU use was {use.gpu_use:.0%} while each run kept {use.cores_per_run:.1f} cores busy, so the GPU "
        "probably waits for its input pipeline. Use more data loader workers, pinned memory and prefetching, "
        "and keep the data on a local disk or on the GPU."
    )


def unused_memory(use: GpuUse, paid: bool) -> str | None:
    if not 0 < use.peak_bytes < use.card_bytes * _LITTLE_MEMORY:
        return None
    evidence = f"At most {use.peak_bytes / GIB:.1f} of a GPU's {gib(use.card_bytes, 0)} was used"
    if use.capped_at and use.gpu_use < _BUSY_GPU:
        return (
            f"{evidence}, at {use.gpu_use:.0%} GPU use and {use.capped_at} to a GPU. "
            "Pack more runs: sweeper.resources.per_gpu=auto."
        )
    smaller = f"{evidence}. A GPU with less memory may be cheaper: compare some with `sweeper bench --cards`."
    return smaller if paid else None


def underpacked(copies: int, per_gpu: int, speed_up: float) -> str:
    return (
        f"{copies} runs at once got {speed_up:.1f}× as much done as the {per_gpu} that the config allows. "
        "Pack more runs: sweeper.resources.per_gpu=auto."
    )


def sharing(time_hours: float, mps_hours: float, uses_mps: bool, usd_per_hour: float) -> str | None:
    """Return a line if the sweep would be better off sharing its GPUs in the other way."""
    time_s, mps_s = time_hours * 3600, mps_hours * 3600
    if (time_s - mps_s >= max(time_s * _WORTH_MPS, _WORTH_S)) == uses_mps:
        return None
    evidence = f"The sweep would take about {decimal_duration(mps_s)} under MPS and {decimal_duration(time_s)} without"
    if uses_mps:
        return f"{evidence}, and under MPS runs share their faults. Set sweeper.resources.sharing=time."
    saving = f", a saving of {dollars((time_hours - mps_hours) * usd_per_hour)}" if usd_per_hour else ""
    return f"{evidence}{saving}. Let the runs overlap: sweeper.resources.sharing=mps."


def long_setup(setup_s: float, total_s: float, expected: bool = False) -> str | None:
    if setup_s < max(total_s * _LARGE_SHARE, _WORTH_S):
        return None
    return (
        f"Set-up {'would take' if expected else 'took'} {decimal_duration(setup_s)}, "
        f"{setup_s / total_s:.0%} of the paid time. Put more runs in one sweep, "
        "use an image that has your packages, or shorten sweeper.prepare."
    )


def poor_scaling(label: str, gpus: int, fewer: int, speed_up: float, paid: bool) -> str | None:
    if speed_up >= _POOR_SCALING * gpus / fewer:
        return None
    price = f", for {gpus / fewer:g}× the cost an hour" if paid else ""
    return (
        f"Run {label} scales poorly: on {gpus} GPUs it is {speed_up:.1f}× as fast as on {fewer}{price}. "
        f"Give each GPU a larger batch, or keep the total batch and set sweeper.resources.gpus={fewer}."
    )


def of_sweep(results: Results) -> list[str]:
    if results.state == "running":
        return []
    sessions = list(results.history.sessions.values())
    anywhere = _gpu_use(results, sessions)
    paid = _gpu_use(results, [session for session in sessions if session.usd_per_hour])
    lines = [
        starved(anywhere) if anywhere else None,
        (unused_memory(anywhere, paid=False) if anywhere else None)
        or (unused_memory(paid, paid=True) if paid else None),
        _tail(results),
        _waiting(results),
        next(_scalings(results), None),
        long_setup(*_paid_seconds(results)),
    ]
    return list(filter(None, lines))


def _paid_seconds(results: Results) -> tuple[float, float]:
    """Return the paid seconds that went on set-up, and all paid seconds. Unpriced time is in neither."""
    now = time.time()
    bills = {lease.id: (lease.start, lease.end(now)) for lease in results.leases if lease.usd_per_hour}
    sessions: dict[str, list[Session]] = {lease_id: [] for lease_id in bills}
    for session in results.history.sessions.values():
        if session.lease in bills:
            sessions[session.lease].append(session)
        elif session.usd_per_hour:
            bills[session.name], sessions[session.name] = (session.started, session.last_seen), [session]
    setup_s = total_s = 0.0
    for name, (start, end) in bills.items():
        if start and start < end:
            readies = [span.ready for session in sessions[name] for span in session.spans if span.ready]
            setup_s += max(min([end, *readies]) - start, 0.0)
            total_s += end - start
    return setup_s, total_s


def _end(attempt: Attempt) -> float:
    return max(attempt.started, attempt.ended or 0.0)


def _seconds(attempt: Attempt) -> float:
    return _end(attempt) - attempt.started


def _gpu_use(results: Results, sessions: list[Session]) -> GpuUse | None:
    """Return how these sessions used their GPUs, as means over the time that a GPU had a run on it."""
    history = results.history
    on_gpu: dict[tuple[str, str, str], list[Attempt]] = defaultdict(list)
    for attempt in history.all_attempts():
        for gpu in attempt.gpus if attempt.gpu_use is not None and _seconds(attempt) else ():
            on_gpu[attempt.session, attempt.machine, gpu].append(attempt)
    spans = {(one.name, span.machine): span for one in sessions for span in one.spans}
    gpu_s = used_s = run_s = cpu_s = core_s = 0.0
    peak_bytes = gpu_bytes = most = 0
    for (session, machine, _), attempts in on_gpu.items():
        if not (span := spans.get((session, machine))) or not span.gpus:
            continue
        changes = sorted(
            (t, sign, sign * (one.gpu_use or 0.0), sign * one.peak_gpu_bytes)
            for one in attempts
            for t, sign in ((one.started, 1), (_end(one), -1))
        )
        since, sharing, uses, held = 0.0, 0, 0.0, 0
        for t, sign, use, size in changes:
            if sharing:
                gpu_s, used_s = gpu_s + t - since, used_s + (t - since) * uses / sharing
                core_s += (t - since) * span.cores / len(span.gpus)
            since, sharing, uses, held = t, sharing + sign, uses + use, held + size
            peak_bytes, most = max(peak_bytes, held), max(most, sharing)
        run_s += sum(map(_seconds, attempts))
        cpu_s += sum(one.cpu_seconds / len(one.gpus) for one in attempts)
        gpu_bytes = min(gpu_bytes or span.gpus[0].memory_bytes, span.gpus[0].memory_bytes)
    if gpu_s < _LEAST_GPU_S:
        return None
    per_gpu = results.settings["resources"]["per_gpu"]
    capped = per_gpu == most and len(results.runs) > most * max(len(span.gpus) for span in spans.values())
    return GpuUse(
        used_s / gpu_s,
        cpu_s / run_s,
        cpu_s / (core_s or 1),
        peak_bytes,
        gpu_bytes,
        most if capped else None,
    )


def _tail(results: Results) -> str | None:
    session = results.history.session
    if not session or session.start or session.outcome != Outcome.FINISHED:  # a worker leaves once it is idle
        return None
    stayed = [span for span in session.spans if not span.left]
    where = {(session.name, span.machine) for span in stayed}
    attempts = [one for one in results.history.all_attempts() if (one.session, one.machine) in where]
    if not attempts:
        return None
    paid, on_gpus = session.usd_per_hour > 0, any(one.gpus for one in attempts)
    began, last = min(one.started for one in attempts), max(attempts, key=_end)
    if on_gpus:
        by_gpu = {(span.machine, gpu.id): began for span in stayed for gpu in span.gpus if paid}
        by_gpu |= {(one.machine, gpu): _end(one) for one in sorted(attempts, key=_end) for gpu in one.gpus}
        ends = list(by_gpu.values())
    else:
        changes = sorted((t, sign) for one in attempts for t, sign in ((one.started, 1), (_end(one), -1)))
        ends = sorted(map(_end, attempts))[-max(1, *accumulate(sign for _, sign in changes)) :]
    idle_s, span_s = sum(_end(last) - end for end in ends), _end(last) - began
    if idle_s / len(ends) < max(span_s * _LARGE_SHARE, _WORTH_S):
        return None
    fixes = []
    if last.started - began > span_s * _LATE:
        declared = any(run.run.tflop for run in results.runs)
        fixes.append(f"{'correct' if declared else 'set'} sweeper.tflop, so that the long runs start first")
    if session.lease and session.cloud != SSH:
        fixes.append(f"rent less, with sweeper.cloud.{'max_gpus' if on_gpus else 'max_usd_per_hour'}")
    elif paid:
        fixes.append("add runs, such as more seeds, to fill that time")
    if not fixes:
        return None
    return (
        f"While the last runs finished, {idle_s / len(ends) / span_s:.0%} of the time of the {len(ends)} "
        f"{'GPUs' if on_gpus else 'slots for runs'} was idle. {'; or '.join(fixes).capitalize()}."
    )


def _waiting(results: Results) -> str | None:
    """Return a line if machines went on billing while their results waited for the laptop."""
    over = {session.lease: session.last_seen for session in results.history.sessions.values()}
    waited = [
        lease for lease in results.leases if lease.machine.waiting and lease.released and lease.id in over
    ]
    spans = [(lease, lease.end(lease.released or 0.0)) for lease in waited]
    idle_s = sum(end - over[lease.id] for lease, end in spans)
    if idle_s < max(_WORTH_S, _LARGE_SHARE * sum(end - (lease.start or end) for lease, end in spans)):
        return None
    return (
        f"After the last run the machine stood idle for {decimal_duration(idle_s)}, billing, as its results "
        "had not left it. Set sweeper.cloud.results to a bucket or wandb, and it releases itself."
    )


def _scalings(results: Results) -> Iterator[str]:
    """Yield a line for each run that scales poorly, where an axis is the number of GPUs."""
    done = [
        run for run in results.runs if run.state is State.DONE and len(run.attempts) == 1 and run.run.gpus
    ]
    if len({run.run.gpus for run in done}) < 2:
        return
    for axis in (axis for axis in results.axes if all(r.run.params.get(axis) == r.run.gpus for r in done)):
        fewest: dict[str, RunResult] = {}
        for run in sorted(done, key=lambda run: run.run.gpus or 0):
            rest = repr([item for item in run.run.params.items() if item[0] != axis])
            base, seconds = fewest.setdefault(rest, run), _seconds(run.attempts[0])
            if base is not run and seconds >= _LEAST_GPU_S:
                speed_up = _seconds(base.attempts[0]) / seconds
                paid = results.history.sessions[run.attempts[0].session].usd_per_hour > 0
                if line := poor_scaling(run.label, run.run.gpus or 1, base.run.gpus or 1, speed_up, paid):
                    yield line
