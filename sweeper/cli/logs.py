"""`sweeper logs`."""

import sys

from sweeper.app.logs import output
from sweeper.app.selecting import pick
from sweeper.cli.listener import refreshed
from sweeper.cli.status import say_best
from sweeper.cli.terminal import one_line, safe
from sweeper.store.results import Results


def logs(sweep: str, words: list[str] | None, follow: bool) -> None:
    results = Results(refreshed(sweep, keep_up=follow), all=bool(words))
    runs = pick(results, words) if words else []
    say_best(results, words or [])
    last = None
    for heading, text in output(results, {run.id for run in runs}, follow):
        if heading:
            gap = "\n" if last and not last.endswith("\n") else ""
            print(f"{gap}==> {one_line(heading)} <==")
        # A progress bar's carriage returns are harmless. Into a file or a pipe goes the log as it is.
        last = "\r".join(map(safe, text.split("\r"))) if sys.stdout.isatty() else text
        print(last, end="", flush=True)
    if last is None:
        print(f"{one_line(runs[0].label if runs else results.name)} has printed nothing.", file=sys.stderr)
