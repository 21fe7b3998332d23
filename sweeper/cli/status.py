"""`sweeper status`."""

from collections import Counter
from collections.abc import Iterable, Sequence
from shlex import quote
from typing import TYPE_CHECKING, Any

from sweeper.app import jobs, selecting
from sweeper.app.progress import time_left
from sweeper.backends.base import BackendStatus
from sweeper.cli import terminal
from sweeper.cli.listener import Printer, refreshed
from sweeper.cli.terminal import number, one_line, say
from sweeper.errors import SweeperError
from sweeper.formatting import and_more, count, dollars, duration
from sweeper.metrics.names import is_result
from sweeper.model import State
from sweeper.report.ranking.choice import ranked_name
from sweeper.store import grids
from sweeper.store.caveats import journal_damage
from sweeper.store.folder import SWEEPS, Folder
from sweeper.store.results import Results, RunResult

if TYPE_CHECKING:
    from rich.console import Console

_MOST_METRICS = 12


def status(
    sweep: str | None, everything: bool, as_json: bool, words: Sequence[str] = (), sort: str | None = None
) -> None:
    folders = [Folder.find(sweep)] if sweep else [folder for folder in Folder.here() if grids.paths(folder)]
    if len(folders) == 1:
        results, status = _look(folders[0], everything)
        runs = selecting.select(results, words)
        say_best(results, words)
        runs = selecting.sort(results, runs, sort) if sort else runs
        if as_json:
            terminal.print_json(document(results, status, runs))
        else:
            _show(terminal.console(), results, runs, sort and sort.removeprefix("-"), status)
    elif as_json or (sort and folders):
        names = ", ".join(folder.name for folder in folders) or "none"
        flag = "--json" if as_json else "--sort KEY"
        raise SweeperError(
            f"Name one sweep: sweeper status SWEEP {flag}. Under {SWEEPS}/ there are: {names}."
        )
    elif folders:
        looks = [_look(folder, everything) for folder in folders]
        header = ["sweep", "state", "runs", *["cost"] * any(one.cost.usd for one, _ in looks)]
        rows = [
            [one_line(one.folder.name), status.state(one), tally(one), dollars(one.cost.usd)]
            for one, status in looks
        ]
        styles = [terminal.STYLES.get(one.state) for one, _ in looks]
        terminal.table(terminal.console(), header, rows, styles, keep=4)
    else:
        print(f"There are no sweeps under {SWEEPS}/. Start one with: sweeper run CONFIG")


def say_best(results: Results, words: Sequence[str]) -> None:
    """Say what `best` stands for, if the words have it. It goes to standard error, so it reaches no pipe."""
    for line in selecting.about_best(results, words):
        say(terminal.console(stderr=True), one_line(line))


def _look(folder: Folder, everything: bool) -> tuple[Results, BackendStatus]:
    status = jobs.status(refreshed(folder.path), Printer(terminal.console(stderr=True)))
    return Results(folder, everything), status


def document(results: Results, status: BackendStatus, runs: list[RunResult] | None = None) -> dict[str, Any]:
    workers = [
        {"session": one.name, "host": one.host, "job": one.job, "runs": list(one.live.get("attempts", ()))}
        for one in results.alive
        if one.start
    ]
    return {
        "name": results.name,
        "dir": str(results.folder.path),
        "state": "running" if status.is_queued else results.state,
        "cost_usd": results.cost.usd,
        **status.records,
        **({"workers": workers} if workers else {}),
        "runs": [
            {
                "id": run.id,
                "params": run.run.params,
                "state": run.state,
                "attempts": len(run.attempts),
                "step": run.step,
                "metrics": run.metrics,
                "cost_usd": results.cost.run_usd(run.id),
                "seconds": round(results.seconds(run), 3),
            }
            for run in (results.runs if runs is None else runs)
        ],
    }


def tally(results: Results) -> str:
    """Count the runs by state, as in "12 done, 1 failed, 5 waiting"."""
    counts = Counter(run.state for run in results.runs)
    order = (State.DONE, State.PRUNED, State.FAILED, State.RUNNING, State.WAITING)
    return ", ".join(f"{counts[state]:,} {state}" for state in order if counts[state] or state is State.DONE)


def metric_order(ranked: str | None, metrics: Iterable[str]) -> list[str]:
    """Sort metric names: the one that the sweep is ranked by, then the other losses and scores, then the rest."""
    return sorted(metrics, key=lambda name: (name != ranked, not is_result(name)))


def metrics_by_origin(metrics: dict[str, Any], origins: dict[str, str]) -> list[tuple[str, str]]:
    """Return a labelled row of a run's metrics for each place that they came from, in the order of `origins`."""
    groups: dict[str, list[str]] = {}
    for name, origin in origins.items():
        groups.setdefault(origin, []).append(f"{one_line(name)}={number(metrics[name])}")
    return [("Metrics", f"{'  '.join(pairs)}  ({one_line(origin)})") for origin, pairs in groups.items()]


def _show(
    out: "Console", results: Results, runs: list[RunResult], sorted_by: str | None, status: BackendStatus
) -> None:
    every = metric_order(ranked_name(results), {name: None for run in runs for name in run.metrics})
    names = sorted(every, key=lambda name: name != sorted_by)[:_MOST_METRICS]
    paid = results.cost.usd > 0
    rows = [
        [
            run.id[:8],
            one_line(run.label) + ("" if run.in_grid else " (left the grid)"),
            run.state.value,
            duration(results.seconds(run)) if run.attempts else "",
            number(run.step),
            *([dollars(results.cost.run_usd(run.id))] if paid else []),
            *(number(run.metrics.get(name))[:24] for name in names),
        ]
        for run in runs
    ]
    header = ["id", "run", "state", "time", "step", *(["cost"] if paid else []), *map(one_line, names)]
    styles = [None if run.state is State.DONE else terminal.STYLES.get(run.state, "dim") for run in runs]
    columns = terminal.table(out, header, rows, styles, keep=6 + paid)
    if cut := len(every) - (columns - 5 - paid):
        say(
            out,
            f"{and_more(cut, 'metric')}: see --json, or sweeper show {results.folder.name} RUN",
            "dim",
        )
    spent = f", {dollars(results.cost.usd)}" if paid else ""
    total = f"{count(len(results.runs), 'run')} ({tally(results)})"
    shown = f". Shown: {len(runs):,}" if len(runs) < len(results.runs) else ""
    say(out, f"\n{results.name} is {status.state(results)}: {total}{spent}{shown}")
    for line in (*_times(results), *status.lines):
        say(out, line)
    for line in (*status.warnings, *journal_damage(results)):
        say(out, line, "yellow")
    show_failures(out, results)


def _times(results: Results) -> list[str]:
    """Return how long the sweep has run and has left, and which of its runs are silent."""
    history, live = results.history, results.live.get("attempts", {})
    starts = {session.start or name: session for name, session in history.sessions.items()}
    seconds = sum(
        history.elapsed(one) if one.start else one.last_seen - one.started for one in starts.values()
    )
    left = time_left(results)
    lines = [f"It has run for {duration(seconds)}{f', with {left} left' if left else ''}."]
    for worker in (one for one in results.alive if one.start and not one.lease):
        job = f" ({one_line(worker.job)})" if worker.job else ""
        doing = worker.live.get("doing") or f"{len(worker.live.get('attempts', ())):,} running"
        lines.append(f"Worker on {one_line(worker.host or 'another machine')}{job}: {one_line(doing)}")
    for run in results.runs:
        if silent_s := live.get(run.id, {}).get("silent_s"):
            lines.append(f"{one_line(run.label)} has been silent for {duration(silent_s)}.")
    return lines if history.sessions else []


def show_failures(out: "Console", results: Results) -> None:
    failed = [run for run in results.runs if run.state is State.FAILED]
    for run in failed[:5]:
        say(out, f"{one_line(run.label)} failed: {one_line(run.attempts[-1].message)}", "red")
    if failed:
        more = f"{and_more(len(failed) - 5)}. " if len(failed) > 5 else ""
        say(out, f"{more}Log: sweeper logs {results.folder.name} {failed[0].id[:8]}")
        say(out, f"To try failed runs again: sweeper run {quote(results.folder.name)} --retry-failed")
