"""`sweeper report` and `sync`, which write a sweep's results out."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from sweeper.cli import terminal
from sweeper.cli.listener import refreshed
from sweeper.cli.terminal import one_line, say
from sweeper.formatting import direction
from sweeper.store.folder import shown
from sweeper.store.results import Results

if TYPE_CHECKING:
    from sweeper.report.paper import TableStyle

_MOST_DIFFERENCES = 20


def report(
    sweeps: Sequence[str],
    x: str | None,
    y: str | None,
    group_by: list[str] | None,
    over: str | None,
    everything: bool,
    style: "TableStyle",
) -> None:
    from sweeper.cli.summary import show_best, show_report
    from sweeper.report.ranking.importance import importance
    from sweeper.report.write import write_report

    results, *others = (Results(refreshed(sweep), everything) for sweep in sweeps)
    if others:
        _compare([results, *others], x, y, group_by, over, style)
        return
    out, ranking = terminal.console(), write_report(results, x, y, group_by, over, style).ranking
    show_best(out, results, y and ranking.metric)
    if ranking.best and (axes := importance(ranking, bool(results.grid.get("space")))):
        say(out, one_line(axes.sentence))
    show_report(out, results)
    say(out, f"Table: {shown(results.folder.report / 'configs.csv')}, and .md and .tex")


def _compare(
    sweeps: list[Results],
    x: str | None,
    y: str | None,
    group_by: list[str] | None,
    over: str | None,
    style: "TableStyle",
) -> None:
    from sweeper.report.ranking.comparison import Comparison
    from sweeper.report.write import write_comparison

    comparison, out = Comparison(sweeps), terminal.console()
    written = write_comparison(comparison, x, y, group_by, over, style)
    ranking = written.ranking
    if leaders := comparison.leaders(ranking):
        goal = f"{direction(ranking.goal)}{', a guess' * ranking.guessed}"
        rows = [[one_line(one.label), one.summary, str(one.count), one.note] for one in leaders]
        header = [f"Best of each ({goal})", one_line(ranking.title), "runs", ""]
        terminal.table(out, header, rows, ["green", *[None] * (len(rows) - 1)], keep=4)
    if verdict := comparison.verdict(ranking):
        say(out, one_line(verdict))
    for notice in comparison.notices(ranking):
        say(out, one_line(notice), "yellow")
    say(out, "")
    if differences := comparison.differences():
        rows = [
            list(map(one_line, [one.kind, one.name, *one.values])) for one in differences[:_MOST_DIFFERENCES]
        ]
        header = ["Differs in", "", *map(one_line, comparison.names)]
        terminal.table(out, header, rows, [None] * len(rows), keep=len(header))
        if more := len(differences) - len(rows):
            say(out, f"The report has {more:,} more.")
    else:
        say(out, "Their configs, code and packages are the same, as far as they were recorded.")
    for title, path in (
        ("Figure", written.figure),
        ("Table", written.page.with_name("configs.tex")),
        ("Report", written.page),
    ):
        if path:
            say(out, f"{title}: {shown(path)}")


def sync(sweep: str) -> None:
    from sweeper import tracking

    out = terminal.console()
    tracking.sync(refreshed(sweep), lambda text: say(out, text))
