"""A bench's table, read from the folders that its machines left."""

from dataclasses import dataclass, field, replace
from statistics import fmean

from sweeper.bench import fit, rounds
from sweeper.bench.candidates import MachineBench
from sweeper.bench.round_scheduler import UNSIZED_S
from sweeper.bench.rounds import Round
from sweeper.bench.sample import Script
from sweeper.model import GIB, Machine, Outcome, Reason, Run, SharingMode
from sweeper.offer import Offer
from sweeper.offers.clouds import TERMS
from sweeper.offers.ranking import pricer
from sweeper.offers.work import Work, work_left
from sweeper.report import advice
from sweeper.store import grids, schema
from sweeper.store.folder import Folder, shown
from sweeper.store.journal import History
from sweeper.store.remote.job import ReleaseReason
from sweeper.store.results import Results

_IN_USE = 0.2  # a desktop takes less


@dataclass(frozen=True)
class BenchRow:
    """One machine's row, with the fields of `--json`. None means that a figure is not known."""

    resources: str
    status: str  # finished or failed
    reason: str | None = None  # why it failed
    duration_s: float | None = None
    spent_usd: float = 0.0
    steps: int | None = None
    sec_per_step: float | None = None
    usd_per_step: float | None = None
    est_hours: float | None = None
    est_usd: float | None = None
    usd_per_hour: float | None = None
    setup_s: float | None = None
    peak_gpu_gib: float | None = None
    peak_host_gib: float | None = None
    gpu_use: float | None = None
    best_per_gpu: int | None = None
    hours_by_sharing: dict[str, float] | None = None  # `est_hours` with `time` and with `mps`
    cheapest: bool = False
    fastest: bool = False
    fit: int | None = None
    notes: list[str] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)


def played(history: History) -> list[Round]:
    return [schema.known(Round, record) for record in history.rounds]


def title(offer: Offer) -> str:
    return f"{offer.shape}{' (spot)' * offer.spot} on {TERMS[offer.cloud].title}"


def marked(rows: list[BenchRow]) -> list[BenchRow]:
    """Mark the cheapest and the fastest row, by the whole sweep's estimate or else by the step."""
    finished = [row for row in rows if row.status == "finished"]
    scores = [(row, row.est_usd, row.est_hours) for row in finished if row.est_hours] or [
        (row, row.usd_per_step, row.sec_per_step) for row in finished if row.sec_per_step
    ]
    if not scores:
        return rows
    cheapest = min(scores, key=lambda score: score[1] or 0.0)[0]
    fastest = min(scores, key=lambda score: score[2] or 0.0)[0]
    return [replace(row, cheapest=row is cheapest, fastest=row is fastest) for row in rows]


def read(benched: MachineBench, work: Work) -> BenchRow:
    """Return one machine's row. `work` is the whole of the real sweep, with this bench's measurements."""
    results, script = Results(benched.folder), Script.of(grids.load(benched.folder))
    session, lease = results.history.session, results.leases[-1] if results.leases else None
    span = session.spans[0] if session and session.spans else None
    machine = Machine("", span.cores, span.memory_bytes, 0, tuple(span.gpus)) if span else None
    offer = _offer(benched, results)
    began = lease.start if lease else session.started if session else None
    billed = {(period.start, period.end) for period in results.cost.periods}  # traffic repeats its lease's
    row = BenchRow(
        title(offer) if offer else _local_title(machine),
        "finished",
        duration_s=sum(end - start for start, end in billed) or None,
        spent_usd=results.cost.usd,
        usd_per_hour=offer.usd_per_hour if offer else work.sweep.settings.usd_per_hour,
        setup_s=span.ready - began if span and span.ready and began else None,
    )
    done = played(results.history)
    if script.key:
        return _fitted(row, script.bisection(done), benched, results)
    alone = [one for one in done if one.alone]
    if machine is None or len(alone) < len(script.runs) or any(one.failure for one in alone):
        failed = next((one for one in alone if one.failure and one.failure != Reason.STOPPED), None)
        return replace(row, status="failed", reason=_why(benched, results, failed))
    wanted = work.sweep.settings.resources.sharing
    mode = wanted if wanted in rounds.modes(done) else "time"
    row = _timed(row, script.runs, done, machine, mode)
    if refusal := next((note.text for note in results.history.notes if note.text.startswith("MPS ")), None):
        row.notes.append(refusal)
    elif mode != wanted and alone[0].card and script.sweep_size > 1:
        row.notes.append("No runs were timed under MPS, so these figures are for runs that take turns.")
    if rounds.all_timed(script.runs, done):
        row = _estimated(row, work, offer, machine)
        if "mps" in rounds.modes(done):
            other: SharingMode = "time" if mode == "mps" else "mps"
            hours = _estimated(row, _shared_as(other, work, benched), offer, machine).est_hours
            if hours and row.est_hours:
                row = replace(row, hours_by_sharing={mode: row.est_hours, other: hours})
    return replace(row, advice=_advice(row, script, done, machine, work, mode))


def _shared_as(mode: SharingMode, work: Work, benched: MachineBench) -> Work:
    """Return the same work, as it would be with this `resources.sharing`."""
    settings = work.sweep.settings
    resources = settings.resources.model_copy(update={"sharing": mode})
    sweep = replace(work.sweep, settings=settings.model_copy(update={"resources": resources}))
    return work_left(sweep, Folder(benched.folder.path.parents[1]), whole=True)


def _offer(benched: MachineBench, results: Results) -> Offer | None:
    if benched.candidate is None:
        return None
    return results.leases[-1].offer if results.leases else benched.candidate.offers[0]


def _local_title(machine: Machine | None) -> str:
    if machine is None:
        return "this machine"
    card = machine.gpus[0].card.removeprefix("NVIDIA ") if machine.gpus else None
    return f"{f'{len(machine.gpus)}×{card}' if card else f'{machine.cores:g} cores'} here"


def _why(benched: MachineBench, results: Results, failed: Round | None) -> str:
    if failed:
        run = next(run for run in results.runs if run.id == failed.run_id)
        what = run.attempts[-1].message or str(failed.failure).replace("_", " ")
        return f"{run.label}: {what.strip()}\nLog: sweeper logs {benched.folder.name} {run.id}"
    session, lease = results.history.session, results.leases[-1] if results.leases else None
    if session and session.outcome == Outcome.DEADLINE:
        return "Its part of the budget ran out before the runs were timed. Raise --budget."
    if session and session.message:
        return session.message
    if benched.stopped or (session and session.outcome == Outcome.STOPPED):
        return "It was stopped."
    if lease and lease.reason in (ReleaseReason.DISCARDED, ReleaseReason.STOPPED, ReleaseReason.SETUP_FAILED):
        return benched.trouble or "It was stopped."
    if lease:
        return f"{lease.machine.why or lease.reason or benched.trouble}\nLogs: {shown(benched.folder.leases)}"
    if benched.candidate:
        return benched.trouble
    return f"Its controller ended unexpectedly.\nLog: {shown(benched.folder.controller_log)}"


def _timed(
    row: BenchRow, runs: list[Run], done: list[Round], machine: Machine, mode: SharingMode
) -> BenchRow:
    alone = [one for one in done if one.alone]
    speeds = [one.sec_per_step for one in alone if one.sec_per_step]
    sec_per_step = fmean(speeds) if len(speeds) == len(alone) else None
    uses = [one.gpu_use for one in alone if one.gpu_use is not None]
    share = (runs[0].gpus or 1) / len(machine.gpus) if alone[0].card else 1.0
    notes = []
    if alone[0].card and min(gpu.use or 0.0 for gpu in machine.gpus) > _IN_USE:
        notes.append("Other processes were using the GPU, so it may be faster than this when it is free.")
    if not all(one.evaluated for one in alone if one.seconds):
        notes.append(
            "The runs had not logged the sweep's metric when they were cut short, "
            "so the estimate may leave out evaluation."
        )
    if not rounds.all_timed(runs, done):
        notes.append(
            f"There is no estimate: a run did not finish in {UNSIZED_S / 60:g} minutes, and its length is not "
            "known. Loop with sweeper.steps, which tells it."
        )
    return replace(
        row,
        steps=sum(one.steps for one in alone) or None,
        sec_per_step=sec_per_step,
        usd_per_step=sec_per_step and sec_per_step * (row.usd_per_hour or 0.0) * share / 3600,
        peak_gpu_gib=max(one.peak_gpu_bytes for one in alone) / GIB or None,
        peak_host_gib=max(one.peak_host_bytes for one in alone) / GIB or None,
        gpu_use=fmean(uses) if uses else None,
        best_per_gpu=rounds.best_packing(done, _longest(alone), mode=mode)[0].copies,
        notes=notes,
    )


def _longest(alone: list[Round]) -> Round:
    return max(alone, key=lambda one: (one.seconds or 0.0, one.sec_per_step or 0.0))


def _estimated(row: BenchRow, work: Work, offer: Offer | None, machine: Machine) -> BenchRow:
    if offer:
        priced = pricer(work, live=offer.host is not None).priced(offer)
        return replace(row, est_hours=priced.est_hours, est_usd=priced.est_usd)
    if (hours := work.hours_here(machine)) is None:
        return row
    hours += (row.setup_s or 0.0) / 3600
    return replace(row, est_hours=hours, est_usd=hours * (row.usd_per_hour or 0.0))


def _advice(
    row: BenchRow, script: Script, done: list[Round], machine: Machine, work: Work, mode: SharingMode
) -> list[str]:
    """Advise on the longest run, which is where the money goes, packed as the sweep would pack it."""
    alone, per_gpu = _longest([one for one in done if one.alone]), work.sweep.settings.resources.per_gpu
    packed, gain = rounds.best_packing(done, alone, per_gpu, mode)
    (best, best_gain), paid = rounds.best_packing(done, alone, mode=mode), bool(row.usd_per_hour)
    lines: list[str | None] = []
    if isinstance(per_gpu, int) and best.copies > per_gpu == packed.copies:
        lines.append(advice.underpacked(best.copies, per_gpu, best_gain / gain))
    elif alone.card and packed.gpu_use is not None:
        use = advice.GpuUse(
            gpu_use=packed.gpu_use,
            cores_per_run=packed.cores,
            core_use=packed.cores * packed.copies * len(machine.gpus) / machine.cores,
            peak_bytes=max(
                one.peak_gpu_bytes * one.copies for one in (packed, *done) if one.alone or one is packed
            ),
            card_bytes=alone.card_bytes,
        )
        lines += [advice.starved(use), advice.unused_memory(use, paid)]
    if hours := row.hours_by_sharing:
        lines.append(advice.sharing(hours["time"], hours["mps"], mode == "mps", row.usd_per_hour or 0.0))
    for run in script.runs:
        both = {one.one_card: one for one in done if one.run_id == run.id}
        if True in both and (speed := rounds.speed_up(both[False], both[True])):
            lines.append(advice.poor_scaling(run.label, run.gpus or 1, 1, 1 / speed, paid))
    if paid and row.est_hours and row.setup_s:
        lines.append(advice.long_setup(row.setup_s, row.est_hours * 3600, expected=True))
    return list(filter(None, lines))


def _fitted(row: BenchRow, search: fit.Bisection, benched: MachineBench, results: Results) -> BenchRow:
    low, high, key = search.low, search.high, search.key
    if low is None:
        if high and not high.failure and not search.next_step():
            return replace(row, status="failed", reason=f"Even {key}=1 leaves the GPU no headroom.")
        return replace(
            row, status="failed", reason=_why(benched, results, None if search.next_step() else high)
        )
    if search.next_step():
        limit = "the search was cut short, and a larger value may fit too"
    elif high is None:
        limit = "no larger value was tried, and this key seems not to decide the memory"
    elif high.failure is None:
        limit = (
            f"{search.value(high)} takes {high.peak_gpu_bytes / GIB:.1f}, over {fit.HEADROOM:.0%} of the GPU"
        )
    elif high.failure == Reason.OUT_OF_MEMORY:
        limit = f"{search.value(high)} ran out of {'host ' * high.host_memory}memory"
    else:
        limit = f"it failed at {_why(benched, results, high)}"
    takes = (
        f"takes {low.peak_gpu_bytes / GIB:.1f} of {low.card_bytes / GIB:.1f} GiB"
        if low.peak_gpu_bytes
        else "fits, though its memory could not be read"
    )
    return replace(
        row,
        fit=search.answer,
        steps=sum(probe.steps for probe in search.probes) or None,
        peak_gpu_gib=low.peak_gpu_bytes / GIB or None,
        peak_host_gib=low.peak_host_bytes / GIB or None,
        gpu_use=low.gpu_use,
        notes=[f"{key}={search.answer} {takes}; {limit}."],
    )
