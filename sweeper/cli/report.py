"""`sweeper report` and `sync`, which write a sweep's results out."""

from sweeper.cli import terminal
from sweeper.cli.billing import refreshed
from sweeper.cli.terminal import say
from sweeper.store.results import Results


def report(sweep: str, x: str | None, y: str | None, group_by: list[str] | None, everything: bool) -> None:
    from sweeper.cli.summary import show_best, show_report
    from sweeper.report.write import write_report

    results, out = Results(refreshed(sweep), everything), terminal.console()
    write_report(results, x, y, group_by)
    show_best(out, results, y)
    show_report(out, results)


def sync(sweep: str) -> None:
    from sweeper import tracking

    out = terminal.console()
    tracking.sync(refreshed(sweep), lambda text: say(out, text))
