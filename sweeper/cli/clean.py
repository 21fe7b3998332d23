"""`sweeper clean`: show what takes the space, ask, and delete."""

import sys
from collections.abc import Iterator
from pathlib import PurePath
from shlex import quote

from sweeper.app import clean as cleaning
from sweeper.cli import terminal
from sweeper.cli.listener import refreshed
from sweeper.cli.terminal import one_line, say
from sweeper.errors import SweeperError
from sweeper.formatting import and_more, count, direction, listed, size
from sweeper.report.origins import name_setting
from sweeper.store.folder import shown

_MOST_NAMED = 10


def clean(sweep: str, keep: int, yes: bool) -> None:
    out, plan = terminal.console(), cleaning.plan(refreshed(sweep), keep)
    space = plan.space()
    space.append(("In all", sum(taken for _, taken, _ in space), plan.bytes))
    rows = [[kind, size(taken), size(freed) if freed else ""] for kind, taken, freed in space]
    terminal.table(out, [one_line(plan.folder.name), "takes", "to delete"], rows, [None] * len(rows), keep=3)
    ranking, kept = plan.ranking, plan.kept()
    if plan.best:
        goal = f"{direction(ranking.goal)} {ranking.title}"
        say(out, one_line(f"Kept whole, for the {goal} ({size(sum(kept.best.values()))}):"))
        for config in plan.best[:_MOST_NAMED]:
            say(out, one_line(f"  {config.label}  {config.summary}"))
        if more := len(plan.best[_MOST_NAMED:]):
            say(out, f"  {and_more(more)}")
        if len(plan.best) > keep:
            why = "tie, lack only a seed, are on the front, or lead another grid, length or code version"
            say(out, f"That is more than {keep:,}, since some {why}.")
    for why, runs in plan.spared.items():
        say(out, f"Left alone: {count(runs, 'run')} {why}.")
    if keep and ranking.guessed:
        named = f"{name_setting(ranking.metric or 'NAME')} sweeper.metric.goal={ranking.goal}"
        say(out, one_line(f"To say what is best: sweeper run {quote(sweep)} {named}"))
    for line in _why_kept(plan, kept, {kind for kind, _, _ in space}):
        say(out, one_line(line))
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


def _why_kept(plan: cleaning.Cleaning, kept: cleaning.Kept, kinds: set[str]) -> Iterator[str]:
    """Say which files stay, whatever their run's rank."""
    if records := kept.records:
        types = (
            "TensorBoard" if "tfevents" in PurePath(name).name else PurePath(name).suffix for name in records
        )
        yield (
            f"Kept, since {listed(sorted(set(types)))} files may hold results: {count(len(records), 'large file')} "
            f"({size(sum(records.values()))}). If they hold none, delete them yourself."
        )
        yield f"  The largest: {shown(plan.folder.path / max(records, key=records.__getitem__))}"
    if small := kept.small:
        yield (
            f"Kept, since each is under {size(cleaning.LARGE_BYTES)}: {count(len(small), 'file')} "
            f"({size(sum(small.values()))})."
        )
    if cleaning.SET_ASIDE in kinds:
        yield f"Kept, so that a redo loses nothing: {shown(plan.folder.set_aside(''))}."
    yield "Only checkpoints and the runs' own files are ever deleted. The rest is the sweep's record."
