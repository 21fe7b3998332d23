"""`sweeper clean`: show what takes the space, ask, and delete."""

import sys

from sweeper.app import clean as cleaning
from sweeper.cli import terminal
from sweeper.cli.listener import refreshed
from sweeper.cli.terminal import one_line, say
from sweeper.errors import SweeperError
from sweeper.formatting import and_more, count, size

_MOST_NAMED = 10


def clean(sweep: str, keep: int, yes: bool) -> None:
    out, plan = terminal.console(), cleaning.plan(refreshed(sweep), keep)
    space = plan.space()
    space.append(("In all", sum(taken for _, taken, _ in space), plan.bytes))
    rows = [[kind, size(taken), size(freed) if freed else ""] for kind, taken, freed in space]
    terminal.table(out, [one_line(plan.folder.name), "takes", "to delete"], rows, [None] * len(rows), keep=3)
    ranking = plan.ranking
    if plan.best:
        goal = f"{'lowest' if ranking.goal == 'minimize' else 'highest'} {ranking.title}"
        say(
            out,
            one_line(f"Kept whole, for the {goal}:"),
        )
        for config in plan.best[:_MOST_NAMED]:
            say(out, one_line(f"  {config.label}  {config.summary}"))
        if more := len(plan.best[_MOST_NAMED:]):
            say(out, f"  {and_more(more)}")
    for why, runs in plan.spared.items():
        say(out, f"Left alone: {count(runs, 'run')} {why}.")
    if keep and ranking.guessed:
        named = f"sweeper.metric.name={ranking.metric or 'NAME'} sweeper.metric.goal={ranking.goal}"
        say(
            out,
            one_line(f"To say what is best, add this to its `sweeper run`: {named}"),
        )
    if not plan.files:
        say(out, "There is nothing to delete.")
        return
    files = count(sum(map(len, plan.files.values())), "file")
    say(
        out,
        f"This deletes {files} of {count(len(plan.files), 'run')} for good. If extended, those start over.",
    )
    if not yes:
        if not sys.stdin.isatty():
            raise SweeperError("Nothing was deleted: there is no terminal to ask on. To agree, add --yes.")
        print(f"Delete {size(plan.bytes)}? [y/N] ", end="", file=sys.stderr, flush=True)
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            say(out, "Nothing was deleted.")
            return
    say(out, f"Freed {size(cleaning.carry_out(plan))}.")
