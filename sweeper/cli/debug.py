"""Prints the first and last line of `sweeper debug`. The run has the terminal in between."""

from sweeper.app import debug as debugging
from sweeper.app.selecting import pick
from sweeper.cli import terminal
from sweeper.cli.listener import refreshed
from sweeper.cli.status import say_best
from sweeper.cli.terminal import number, one_line, say
from sweeper.store.results import Results


def debug(sweep: str, words: list[str]) -> int:
    out, results = terminal.console(stderr=True), Results(refreshed(sweep), all=True)
    run = pick(results, words)[0]
    say_best(results, words)
    say(out, f"Running {one_line(run.label)} here, from the start and with today's code.", "bold")
    ended = debugging.debug(results, run, lambda text: say(out, text, "yellow"))
    metrics = "".join(f" {one_line(name)}={number(value)}" for name, value in ended.metrics.items())
    text = f"It ended with status {ended.status}{metrics and ':'}{metrics}. Nothing was recorded."
    say(out, text, "red" if ended.status else "green")
    return ended.status
