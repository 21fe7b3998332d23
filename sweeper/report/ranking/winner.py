"""Names the one best config of a ranking, or says why the ranking has none."""

from sweeper.errors import SweeperError
from sweeper.formatting import count, listed
from sweeper.report.notices import about_the_metric, tally
from sweeper.report.ranking.leaderboard import Config, Ranking
from sweeper.store.results import Results

_MOST_NAMED = 5


def winner(results: Results, ranking: Ranking) -> Config:
    """Return the config that is ranked first. Raise if there is none, or if another has as good a claim."""
    lead, best = f"{results.name} has no best config", ranking.best
    if best is None or best.not_finite:
        why = " ".join(about_the_metric(results, ranking)) or "Only finished runs are ranked."
        raise SweeperError(f"{lead}. It has {tally(results)}. {why}")
    if ranking.assumes_goal:
        raise SweeperError(
            f"{lead}, since nothing says whether a lower or a higher {ranking.metric} is better. Give minimize "
            f"or maximize: sweeper run {results.folder.name} sweeper.metric.name={ranking.metric} "
            "sweeper.metric.goal=GOAL"
        )
    rivals = ranking.front or [config for config in ranking.configs if config.is_tied]
    if rivals[1:]:
        why = "are on the front of its objectives" if ranking.front else "share the first place"
        labels = listed([config.label for config in rivals], _MOST_NAMED, "; ")
        raise SweeperError(f"{lead}: {count(len(rivals), 'config')} {why}. Name one by its values: {labels}")
    return best
