"""Prints the summary when a sweep ends."""

from shlex import quote

from rich.console import Console

from sweeper.cli import terminal
from sweeper.cli.leaders import Leaders, leaders
from sweeper.cli.status import show_failures, tally
from sweeper.cli.terminal import one_line, say
from sweeper.formatting import and_more, dollars, duration
from sweeper.model import Outcome
from sweeper.report import advice
from sweeper.report.estimates import comparisons
from sweeper.report.notices import about_the_metric
from sweeper.report.ranking.evidence import weigh
from sweeper.report.ranking.leaderboard import ranked
from sweeper.store.caveats import caveats
from sweeper.store.folder import shown
from sweeper.store.results import Results


def show_outcome(out: Console, results: Results, this_session: bool) -> None:
    session = results.session if this_session else None
    took = f" in {duration(results.history.elapsed(session))}" if session else ""
    spent = f", {dollars(results.cost.usd)} in all" if results.cost.usd else ""
    say(out, f"\n{results.name} {results.state}{took}: {tally(results)}{spent}", "bold")
    show_best(out, results)
    show_failures(out, results)
    for line in caveats(results):
        say(out, line, "yellow")
    if session and session.message:
        say(
            out,
            session.message,
            "red" if session.outcome in (Outcome.HALTED, Outcome.BUG, Outcome.ERROR) else "yellow",
        )
    if results.state != "finished":
        say(out, f"To resume it: sweeper run {quote(results.folder.name)}")
    for one in comparisons(results)[-1:]:
        say(out, f"On {one.where}: estimated {one.estimate}; actual {one.actual}.")
    for line in advice.of_sweep(results):
        say(out, f"Advice: {line}", "yellow")


def show_next(out: Console, results: Results, this_session: bool) -> None:
    """Print the end of the summary, which has to wait for the report."""
    session = results.session if this_session else None
    began = results.history.span(session)[0] - session.clock_ahead_s if session else 0
    show_report(out, results, newer_than=began)
    if results.grid["rehearsal"]:
        say(
            out,
            "This was the rehearsal. The real sweep needs a CUDA GPU, or --cloud to rent one.",
            "bold yellow",
        )


def show_best(out: Console, results: Results, metric: str | None = None) -> None:
    ranking = ranked(results, metric)
    if ranking.best:
        _show_leaders(out, leaders(ranking))
        if verdict := weigh(ranking, brief=True).verdict:
            say(out, one_line(verdict))
    for line in about_the_metric(results, ranking):
        say(out, one_line(line), "yellow")


def _show_leaders(out: Console, best: Leaders) -> None:
    header = [f"{best.title}{best.goal}", *best.metrics, *best.work, ""]
    rows = [[row.label, *row.values, *row.work, row.note] for row in best.rows]
    styles = ["green" if best.has_winner else None, *[None] * (len(rows) - 1)]
    terminal.table(out, header, rows, styles, keep=len(header))
    if best.left_out:
        say(out, f"{and_more(best.left_out)}; the report has them all.", "dim")


def show_report(out: Console, results: Results, newer_than: float = 0) -> None:
    for title, name in (("Figure", "figure.png"), ("Report", "index.html")):
        path = results.folder.report / name
        if path.exists() and path.stat().st_mtime >= newer_than:
            say(out, f"{title}: {shown(path)}")
