"""Puts the top of a ranking into words, for the live view and for the summary."""

from dataclasses import dataclass, replace

from sweeper.cli.terminal import one_line
from sweeper.formatting import direction
from sweeper.report.ranking.leaderboard import Ranking

_TOP = 5
_MOST_OF_FRONT = 20


@dataclass(frozen=True)
class Leader:
    label: str
    values: list[str]
    work: list[str]
    note: str


@dataclass(frozen=True)
class Leaders:
    title: str  # Best, No winner or Front
    goal: str  # such as " (lowest, a guess)"; on a front, each metric has its own
    metrics: list[str]  # the titles of each row's values
    work: list[str]  # the titles of each row's work, if the means stand on different amounts of it
    rows: list[Leader]  # best first
    left_out: int = 0  # configs of the front that have no row

    @property
    def has_winner(self) -> bool:
        return self.title == "Best"


def leaders(ranking: Ranking) -> Leaders:
    """Return the best few configs, or those on the front. There are no rows unless the ranking has a best."""
    return _front(ranking) if ranking.best and ranking.front else _top(ranking)


def _front(ranking: Ranking) -> Leaders:
    objectives = ranking.goals.objectives
    rows = [
        Leader(
            one_line(config.label),
            [config.mean_of(objective["name"]).summary for objective in objectives],
            [],
            one_line(replace(config, is_on_front=False).note),
        )
        for config in ranking.front[:_MOST_OF_FRONT]
    ]
    metrics = [one_line(f"{one['name']} ({direction(one['goal'])})") for one in objectives]
    return Leaders("Front", "", metrics, [], rows, len(ranking.front) - len(rows))


def _top(ranking: Ranking) -> Leaders:
    top = [config for config in ranking.configs[:_TOP] if config.count] if ranking.best else []
    over = f", mean ± sd over {ranking.repeat}" if any(config.count > 1 for config in top) else ""
    # After --top or `search.repeats`, the means stand on different amounts of work.
    is_uneven = len({(len(config.runs), config.steps) for config in ranking.configs if config.count}) > 1
    rows = [
        Leader(
            one_line(config.label),
            [config.summary],
            [f"{config.count:,}", f"{config.steps:,}" if config.steps else "–"] if is_uneven else [],
            one_line(config.note),
        )
        for config in top
    ]
    return Leaders(
        "No winner" if top and top[0].is_tied else "Best",
        f" ({direction(ranking.goal)}{', a guess' * ranking.guessed})",
        [one_line(f"{ranking.title}{over}")],
        ["seeds" if ranking.repeat in (None, "seed") else "runs", "steps"] if is_uneven else [],
        rows,
    )
