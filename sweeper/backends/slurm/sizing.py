"""Works out the Slurm jobs that a sweep needs: how many, how large, and their script."""

import math
from dataclasses import dataclass

from sweeper import programs
from sweeper.backends.base import Launch, Preview
from sweeper.backends.slurm.script import JobSize, job_script
from sweeper.errors import SweeperError
from sweeper.formatting import count, duration, span
from sweeper.model import GIB, Gpu, Machine, Run, Sweep
from sweeper.offer import BASES
from sweeper.offers import gpu_specs
from sweeper.offers.work import Work, takes_gpu, work_left
from sweeper.schedule.estimate import Estimate
from sweeper.settings.slurm import Slurm
from sweeper.store import slurm_files
from sweeper.store.folder import Folder
from sweeper.store.journal import History

_CORES_PER_GPU = 4  # and for a job without GPUs
_LEAST_WORK_S = 60  # A job with less to do than this spends too much of its time starting.


@dataclass(frozen=True)
class SlurmPlan:
    sweep: Sweep
    folder: Folder
    settings: Slurm
    size: JobSize
    jobs: int
    estimate: Estimate  # of the hours that one job would need for all the work

    def script(self, submitted: str = "NUMBER") -> str:
        """Return the script of the jobs. The folder for their logs gets its name only when they are submitted."""
        folder, sweep = self.folder, self.sweep
        command = programs.command("slurm-job", folder.path, submitted, str(self.size.gpus))
        logs = slurm_files.Submitted(folder, submitted).path
        return job_script(self.settings, self.size, slurm_files.job_name(folder), logs, sweep.root, command)

    @property
    def each(self) -> str:
        """Return what a job gets, as in "1 GPU and 4 cores"."""
        gpus = f"{count(self.size.gpus, 'GPU')} and " if self.size.gpus else ""
        return gpus + count(self.size.cpus, "core")

    @property
    def unit(self) -> str:
        return "GPU" if self.size.gpus else "core"

    def jobs_for(self, runs: list[Run]) -> int:
        """Return how many jobs these runs can fill."""
        return min(self.jobs, _filled(self.sweep, self.size, runs))


def slurm_plan(launch: Launch) -> SlurmPlan:
    sweep, history = launch.sweep, History(launch.folder)
    settings = sweep.settings.slurm or Slurm()
    _check(launch, settings)
    size, work = _size(sweep, settings), work_left(sweep, launch.folder, launch.retry_failed)
    machine = _a_node(sweep, settings, size, history)
    estimate = work.estimate_here(machine) if machine else Estimate(None, "unknown")
    undrawn = launch.remaining().undrawn
    return SlurmPlan(
        sweep, launch.folder, settings, size, _jobs(work, settings, size, estimate, undrawn), estimate
    )


def _check(launch: Launch, settings: Slurm) -> None:
    path = str(launch.folder.path)
    if "\\" in path or not path.isprintable():
        raise SweeperError(f"Slurm cannot write logs to {path!r}. Name a plainer folder with --dir.")
    margin_s = slurm_files.margin_s(launch.sweep.settings.stop_grace)
    if settings.time and settings.time < 2 * margin_s:
        raise SweeperError(
            f"{launch.sweep.source}: sweeper.slurm.time is {duration(settings.time)}, of which saving takes the "
            f"last {duration(margin_s)}. Raise it to {duration(2 * margin_s)} or more, or lower sweeper.stop_grace."
        )


def _size(sweep: Sweep, settings: Slurm) -> JobSize:
    declared = [run.gpus for run in sweep.runs] or [sweep.settings.resources.gpus]
    kind, _, number = (settings.gpus or "").rpartition(":")
    gpus = int(number) if number else max(1 if one is None else one for one in declared)
    gpus = 1 if settings.shares_a_gpu else gpus
    if (needed := max(one or 0 for one in declared)) > gpus:
        raise SweeperError(
            f"{sweep.source}: a run needs {count(needed, 'GPU')}, and sweeper.slurm.gpus gives each job {gpus}. "
            "Raise that, or lower sweeper.resources.gpus."
        )
    if gpus and not sweep.takes_gpus:
        raise SweeperError(
            f"{sweep.source}: sweeper.resources.gpus is 0, so the GPUs of sweeper.slurm.gpus would stand idle. "
            "Set that to 0 too."
        )
    cores = math.ceil(max([run.cpus or 0 for run in sweep.runs] or [sweep.settings.resources.cpus or 0]))
    if settings.cpus and cores > settings.cpus:
        raise SweeperError(
            f"{sweep.source}: a run needs {cores} cores, and sweeper.slurm.cpus gives each job {settings.cpus}. "
            "Raise that, or lower sweeper.resources.cpus."
        )
    side_by_side = max(1, gpus // max(1, needed))
    return JobSize(
        gpus, kind or None, settings.cpus or max(_CORES_PER_GPU * max(1, gpus), cores * side_by_side)
    )


def _jobs(work: Work, settings: Slurm, size: JobSize, estimate: Estimate, undrawn: int | None) -> int:
    if work.is_over:
        return 0
    if undrawn is None or not work.runs:  # a search, of whose runs nothing is known yet
        return min(settings.jobs, math.ceil(undrawn / (size.gpus or size.cpus)) if undrawn else settings.jobs)
    worth = math.ceil(estimate.high_hours * 3600 / _LEAST_WORK_S) if estimate.high_hours else settings.jobs
    return min(settings.jobs, _filled(work.sweep, size, list(work.runs)), worth)


def _filled(sweep: Sweep, size: JobSize, runs: list[Run]) -> int:
    """Return how many jobs it takes to start all the runs at once. With `auto`, a GPU counts for one run."""
    per_gpu = sweep.settings.resources.per_gpu

    def at_once(run: Run) -> int:
        if not size.gpus or run.gpus == 0:
            return max(1, int(size.cpus // (run.cpus or 1))) if per_gpu == "auto" else per_gpu
        return (
            size.gpus // run.gpus
            if run.gpus and run.gpus > 1
            else size.gpus * (1 if per_gpu == "auto" else per_gpu)
        )

    return math.ceil(round(sum(1 / at_once(run) for run in runs), 6))


def _a_node(sweep: Sweep, settings: Slurm, size: JobSize, history: History) -> Machine | None:
    """Return a job's share of a node, if its GPU is known: from its type, from an earlier job, or from `takes`."""
    spans = [span for session in history.sessions.values() if session.job for span in session.spans]
    card = next(((gpu.card, gpu.memory_bytes) for span in reversed(spans) for gpu in span.gpus), None)
    typed = gpu_specs.find(size.gpu_type) if size.gpu_type else None
    if (spec := typed or takes_gpu(sweep)) and not (
        card and (not typed or gpu_specs.same_model(card[0], spec.name))
    ):
        card = spec.name, round(spec.usable_gib * GIB)
    if size.gpus and not card:
        return None
    gpus = tuple(Gpu(str(index), *card) for index in range(size.gpus)) if card else ()
    return Machine("", size.cpus, round((settings.memory_gib or 4 * size.cpus) * GIB), 0, gpus)


def preview(planned: SlurmPlan) -> Preview:
    estimate, size, unit = planned.estimate, planned.size, f"{planned.unit}-hours"
    hours = {"": estimate.hours, "_low": estimate.low_hours, "_high": estimate.high_hours}
    record = {"jobs": planned.jobs, "gpus": size.gpus, "cpus": size.cpus, "script": planned.script()}
    record |= {f"est_gpu_hours{end}": None if one is None else one * size.gpus for end, one in hours.items()}
    fields = {"slurm": record | {"basis": estimate.basis}}
    if not planned.jobs:
        return Preview("Nothing is left to run, so `run` would submit no job.", (), fields, has_estimate=True)

    def figure(job_hours: float | None) -> str:
        used = (job_hours or 0.0) * (size.gpus or size.cpus)
        return f"{used:,.0f}" if used >= 10 else f"{used:.2g}"

    lines = ["\n" + "".join(f"  {line}\n" for line in planned.script().splitlines())]
    if estimate.hours is None:
        takes = f"sweeper.takes: {{gpu: {'A100' if size.gpus else 'cpu'}, time: 40m}}"
        lines.append(f"For an estimate of the {unit}, say what one run takes, as in {takes}.")
    else:
        mid, low, high = map(figure, hours.values())
        lines.append(f"Estimate: {mid} {unit}; its range is {span(low, high)} ({BASES[estimate.basis]}).")
    if limit_s := planned.settings.time:
        lines.append(
            f"The jobs reserve {figure(planned.jobs * limit_s / 3600)} {unit}, "
            f"and are requeued after {duration(limit_s)} if work is left."
        )
    verdict = (
        f"`run` would submit this script to Slurm as {count(planned.jobs, 'job')}, each with {planned.each}."
    )
    return Preview(verdict, [("note", line) for line in lines], fields, has_estimate=True)
