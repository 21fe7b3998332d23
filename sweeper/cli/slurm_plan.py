"""Shows the jobs that `run --slurm` would submit."""

from typing import Any

from rich.console import Console

from sweeper.backends.slurm.sizing import SlurmPlan
from sweeper.cli.terminal import say
from sweeper.formatting import count, duration, span
from sweeper.offer import BASES


def show_jobs(out: Console, planned: SlurmPlan) -> None:
    if not planned.jobs:
        say(out, "Nothing is left to run, so `run` would submit no job.")
        return
    say(out, "\n" + "".join(f"  {line}\n" for line in planned.script().splitlines()))
    estimate, unit = planned.estimate, f"{planned.unit}-hours"
    if estimate.hours is None:
        takes = f"sweeper.takes: {{gpu: {'A100' if planned.size.gpus else 'cpu'}, time: 40m}}"
        say(out, f"For an estimate of the {unit}, say what one run takes, as in {takes}.")
    else:
        low, mid, high = (
            _figure(planned.unit_hours(hours or 0.0))
            for hours in (estimate.low_hours, estimate.hours, estimate.high_hours)
        )
        say(out, f"Estimate: {mid} {unit}; its range is {span(low, high)} ({BASES[estimate.basis]}).")
    if limit_s := planned.settings.time:
        most = _figure(planned.unit_hours(planned.jobs * limit_s / 3600))
        say(
            out,
            f"The jobs reserve {most} {unit}, and are requeued after {duration(limit_s)} if work is left.",
        )
    say(
        out,
        f"`run` would submit this script to Slurm as {count(planned.jobs, 'job')}, each with {planned.each}.",
    )


def _figure(hours: float) -> str:
    return f"{hours:,.0f}" if hours >= 10 else f"{hours:.2g}"


def jobs_json(planned: SlurmPlan) -> dict[str, Any]:
    estimate = planned.estimate
    hours = {"": estimate.hours, "_low": estimate.low_hours, "_high": estimate.high_hours}
    return {
        "jobs": planned.jobs,
        "gpus": planned.size.gpus,
        "cpus": planned.size.cpus,
        "script": planned.script(),
        **{
            f"est_gpu_hours{end}": None if one is None else one * planned.size.gpus
            for end, one in hours.items()
        },
        "basis": estimate.basis,
    }
