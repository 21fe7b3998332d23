"""`sweeper export`."""

import sys

from sweeper.app import export as exporting
from sweeper.cli import terminal
from sweeper.cli.listener import refreshed
from sweeper.cli.status import say_best
from sweeper.store.results import Results


def export(sweep: str, words: list[str]) -> None:
    results = Results(refreshed(sweep), all=bool(words))
    exported = exporting.export(results, words)
    say_best(results, words)
    for note in exported.notes:
        terminal.say(terminal.console(stderr=True), note, "yellow")
    sys.stdout.buffer.write(exported.text.encode())
