"""Prints what `sweeper stop SWEEP RUN…` and `sweeper redo` do."""

from sweeper.app import jobs, steer
from sweeper.app.selecting import listed
from sweeper.cli import terminal
from sweeper.cli.listener import Printer, refreshed
from sweeper.cli.status import say_best
from sweeper.cli.terminal import one_line, say
from sweeper.formatting import count
from sweeper.model import State
from sweeper.store.folder import Folder, shown
from sweeper.store.results import Results


def stop_runs(sweep: str, words: list[str]) -> None:
    out, results = terminal.console(), Results(refreshed(sweep), all=True)
    chosen = steer.to_steer(results, words)
    say_best(results, words)
    if not (runs := [run for run in chosen if run.state in (State.WAITING, State.RUNNING)]):
        ended = ", ".join(f"{one_line(run.label)} is {run.state}" for run in chosen[:5])
        say(out, f"There is nothing to stop: {ended}{', …' * (len(chosen) > 5)}.")
        return
    say(out, f"Stopping {count(len(runs), 'run')} of {results.name}:\n{listed(runs)}")
    steer.stop(results, runs, Printer(out))
    after = Results(results.folder, since=results)
    states = [after.result(run.run).state for run in runs]
    pruned = [run for run, state in zip(runs, states, strict=True) if state in (State.PRUNED, State.RUNNING)]
    rest = f" {len(runs) - len(pruned):,} had just ended." if len(pruned) < len(runs) else ""
    say(out, f"Pruned {count(len(pruned), 'run')}.{rest}")
    if State.RUNNING in states:
        say(
            out,
            "A member of a stack shows as running until the stack next saves, or ends. If it is stuck, use "
            f"`sweeper run` after: sweeper stop {results.folder.name}",
        )
    if pruned:
        say(out, f"To have one trained after all: sweeper redo {results.folder.name} {pruned[0].id[:8]}")


def redo(sweep: str, words: list[str], old_code: bool) -> None:
    out, folder = terminal.console(), Folder.find(sweep)
    jobs.holder(folder, Printer(out)).pull()  # a machine keeps nothing that is set aside
    results = Results(folder, all=True)
    if not (runs := steer.to_redo(results, words, old_code, Printer(out))):
        say(out, "There is nothing to set aside: none of those runs has been started.")
        return
    say_best(results, words)
    say(out, f"Setting aside {count(len(runs), 'run')} of {results.name}:\n{listed(runs)}")
    if (kept := steer.redo(results, runs, Printer(out))).exists():
        say(out, f"Their files are kept in {shown(kept)}.")
    for text in steer.update_views(folder):
        say(out, text)
    if Results(folder).state == "running":
        say(
            out,
            "The sweep goes on with the code that it was started with, so they wait for its next start. "
            f"To train them now, use `sweeper run` after: sweeper stop {folder.name}",
        )
    else:
        say(out, "The next `sweeper run` trains them afresh.")
