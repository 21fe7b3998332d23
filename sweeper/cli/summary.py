"""Prints the summary when a sweep ends."""

from dataclasses import replace

from rich.console import Console

from sweeper.cli import terminal
from sweeper.cli.status import show_failures, tally
from sweeper.cli.terminal import one_line, say
from sweeper.formatting import and_more, dollars, duration
from sweeper.model import Outcome
from sweeper.report import advice
from sweeper.report.estimates import comparisons
from sweeper.report.notices import about_the_metric
from sweeper.report.ranking.evidence import weigh
from sweeper.report.ranking.leaderboard import Ranking, ranked
from sweeper.store.caveats import caveats
from sweeper.store.folder import shown
from sweeper.store.results import Results

_TOP = 5
_MOST_OF_FRONT = 20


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
        say(out, "The same command resumes it.")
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
        (_show_front if ranking.front else _show_top)(out, ranking)
        if verdict := weigh(ranking).verdict:
            say(out, one_line(verdict))
    for line in about_the_metric(results, ranking):
        say(out, one_line(line), "yellow")


def _show_front(out: Console, ranking: Ranking) -> None:
    objectives, front = ranking.goals.objectives, ranking.front[:_MOST_OF_FRONT]
    titles = [f"{one['name']} ({'lowest' if one['goal'] == 'minimize' else 'highest'})" for one in objectives]
    rows = [
        [
            one_line(config.label),
            *(config.mean_of(objective["name"]).summary for objective in objectives),
            replace(config, is_on_front=False).note,
        ]
        for config in front
    ]
    terminal.table(out, ["Front", *map(one_line, titles), ""], rows, [None] * len(rows), keep=len(titles) + 2)
    if more := len(ranking.front) - len(front):
        say(out, f"{and_more(more)}; the report has them all.", "dim")


def _show_top(out: Console, ranking: Ranking) -> None:
    top = [config for config in ranking.configs[:_TOP] if config.count]
    goal = f"{'lowest' if ranking.goal == 'minimize' else 'highest'}{', a guess' if ranking.guessed else ''}"
    over = f", mean ± sd over {ranking.repeat}" if any(config.count > 1 for config in top) else ""
    header = [f"{'No winner' if top[0].is_tied else 'Best'} ({goal})", one_line(f"{ranking.title}{over}")]
    rows = [[one_line(config.label), config.summary] for config in top]
    # After --top or `search.repeats`, the means stand on different amounts of work.
    if len({(len(config.runs), config.steps) for config in ranking.configs if config.count}) > 1:
        header += ["seeds" if ranking.repeat in (None, "seed") else "runs", "steps"]
        for row, config in zip(rows, top, strict=True):
            row += [f"{config.count:,}", f"{config.steps:,}" if config.steps else "–"]
    rows = [[*row, config.note] for row, config in zip(rows, top, strict=True)]
    terminal.table(
        out,
        [*header, ""],
        rows,
        [None if top[0].is_tied else "green", *[None] * (len(rows) - 1)],
        keep=len(header) + 1,
    )


def show_report(out: Console, results: Results, newer_than: float = 0) -> None:
    for title, name in (("Figure", "figure.png"), ("Report", "index.html")):
        path = results.folder.report / name
        if path.exists() and path.stat().st_mtime >= newer_than:
            say(out, f"{title}: {shown(path)}")
