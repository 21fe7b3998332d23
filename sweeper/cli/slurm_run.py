"""`sweeper run --slurm`: submit, watch, and sum up."""

from collections.abc import Sequence

from rich.console import Console

from sweeper.app.plan import Plan
from sweeper.backends.slurm import squeue, submitting
from sweeper.backends.slurm.sizing import slurm_plan
from sweeper.cli.billing import LeaseLines
from sweeper.cli.live import Watcher
from sweeper.cli.summary import summarize
from sweeper.cli.terminal import say
from sweeper.report.write import write_report
from sweeper.store.folder import shown
from sweeper.store.results import Results
from sweeper.store.slurm_files import Submitted


def submit(out: Console, plan: Plan, retry_failed: bool) -> Submitted | None:
    return submitting.submit(slurm_plan(plan, retry_failed), retry_failed, LeaseLines(out))


def watch(out: Console, submitted: Submitted, detach: bool) -> int:
    """Watch until the last job has ended, sum up, and return the exit status."""
    folder = submitted.folder
    try:
        with submitting.follow(submitted, LeaseLines(out)) as following:
            if detach:
                following.ask(Results(folder))
                _say_detached(out, submitted)
                return 0
            say(out, "Watching. Ctrl-C leaves the jobs in the queue.")
            Watcher(out, folder, lambda _: _footer(following.jobs)).watch(following.is_over)
            following.finish()
    except KeyboardInterrupt:
        _say_detached(out, submitted)
        return 130
    return _sum_up(out, submitted)


def _footer(jobs: Sequence[squeue.Job] | None) -> str:
    return "Slurm does not answer" if jobs is None else f"Slurm: {squeue.tally(jobs) or 'no job is left'}"


def _sum_up(out: Console, submitted: Submitted) -> int:
    results = Results(submitted.folder)
    said = results.session.message if results.session else ""
    if results.state != "finished":
        for line in squeue.troubles(submitted, []):
            if not said or said not in line:
                say(out, line, "yellow")
        if results.history.attempts:
            write_report(results)
    if not submitted.begun() and results.state != "finished":
        say(
            out,
            f"No job wrote a log. Either they were cancelled, or the compute nodes cannot write to "
            f"{shown(submitted.path)}: then name a folder on a shared disk with --dir.",
            "yellow",
        )
    began = (
        bool(submitted.begun()) and results.session is not None and results.session.start == submitted.start
    )
    summarize(out, results, this_session=began)
    return results.exit_status if began or results.state == "finished" else 3


def _say_detached(out: Console, submitted: Submitted) -> None:
    name = submitted.folder.name
    say(
        out, f"The jobs go on without this command. Look: sweeper status {name}   End it: sweeper stop {name}"
    )
    if line := squeue.about_wandb(submitted):
        say(out, line)
