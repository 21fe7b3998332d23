"""Says whether the best config is really better than the others, given the noise between its repeats."""

import math
from dataclasses import dataclass
from enum import StrEnum

from sweeper.formatting import count, listed
from sweeper.report.ranking.leaderboard import Config, Ranking
from sweeper.report.values import shorten

_RISK = 0.05
_MOST_NAMED = 3

Interval = tuple[float, float]


class Standing(StrEnum):
    """Says how a config compares with the best. The values are in configs.csv."""

    BEST = "best"
    CLOSE = "not distinguishable"
    WORSE = "worse"
    UNKNOWN = "too few runs"  # of this config or of the best
    NO_NOISE = "no spread"  # the repeats of both are identical, so they say nothing about chance
    TIED = "tied"  # it shares the first place, with the very same values
    UNLIKE = "not comparable"  # one of the two lacks seeds, or they differ in summary, length or code
    NO_GOAL = "goal not stated"
    UNRANKED = ""  # it has no value or a NaN, breaks a constraint, or has several objectives


@dataclass(frozen=True)
class Evidence:
    standings: list[Standing]  # in the order of the ranking
    verdict: str  # a few sentences; empty if there is nothing to compare


def interval(config: Config) -> Interval | None:
    """Return the 95% confidence interval of a config's mean, from Student's t."""
    if config.mean is None or config.not_finite or not (error := _error(config)):
        return None
    reach = _quantile(config.count - 1, _RISK) * error
    return (config.mean - reach, config.mean + reach) if abs(config.mean) + reach < math.inf else None


def weigh(ranking: Ranking, brief: bool = False) -> Evidence:
    """Compare each config with the best, by Welch's two-sided t-test.

    The 5% risk is divided among the comparisons. So, although the best was picked by its mean, the config that
    is truly best is called worse in at most one sweep of twenty. If `brief`, the verdict on a sweep that has no
    repeat axis does not ask for one.
    """
    if front := ranking.front:
        names = " and ".join(objective["name"] for objective in ranking.goals.objectives)
        verdict = (
            f"The front has {count(len(front), 'config')}: no other is as good in {names}, and better in one."
        )
        return Evidence([Standing.UNRANKED] * len(ranking.configs), verdict)
    valued = [
        config for config in ranking.configs if config.count and not (config.not_finite or config.broken)
    ]
    unranked = [Standing.UNRANKED] * (len(ranking.configs) - len(valued))
    if not valued:
        return Evidence(unranked, "")
    best, *others = valued
    standings = [standing(ranking, best, other, len(others)) for other in others]
    verdict = _verdict(ranking, best, others, standings, brief) if others else ""
    return Evidence([Standing.TIED if best.is_tied else Standing.BEST, *standings, *unranked], verdict)


def obstacles(ranking: Ranking, best: Config, other: Config) -> list[str]:
    """Return in what two configs' results differ that leaves no fair comparison."""
    lacks_seeds = best.lacks_seeds or other.lacks_seeds
    return ["seeds"] * lacks_seeds + ranking.basis.differences(other.done, best.done)


def standing(ranking: Ranking, best: Config, other: Config, comparisons: int) -> Standing:
    if best.is_tied and other.is_tied:
        return Standing.TIED
    if obstacles(ranking, best, other):
        return Standing.UNLIKE
    if best.count < 2 or other.count < 2:
        return Standing.UNKNOWN
    assert best.mean is not None and other.mean is not None
    error = math.hypot(_error(best), _error(other))
    if error == 0:
        return Standing.NO_NOISE
    if error == math.inf:
        return Standing.CLOSE
    if ranking.assumes_goal:
        return Standing.NO_GOAL
    freedom = 1 / sum((_error(one) / error) ** 4 / (one.count - 1) for one in (best, other))
    is_worse = abs(best.mean - other.mean) > _quantile(freedom, _RISK / comparisons) * error
    return Standing.WORSE if is_worse else Standing.CLOSE


def _error(config: Config) -> float:
    return config.spread / math.sqrt(config.count) if config.spread else 0.0


def _quantile(freedom: float, risk: float) -> float:
    from scipy.special import stdtrit  # It is slow to import, and a sweep without repeats does not need it.

    return float(stdtrit(freedom, 1 - risk / 2))


def _verdict(
    ranking: Ranking, best: Config, others: list[Config], standings: list[Standing], brief: bool
) -> str:
    repeats = "seeds" if ranking.repeat in (None, "seed") else f"values of {ranking.repeat}"
    said = []
    if tied := standings.count(Standing.TIED):
        said.append(f"There is no winner: the first {count(tied + 1, 'config')} have identical results.")
    if unlike := [other for other, one in zip(others, standings, strict=True) if one is Standing.UNLIKE]:
        reasons = dict.fromkeys(reason for other in unlike for reason in obstacles(ranking, best, other))
        said.append(
            f"No verdict on {count(len(unlike), 'config')}, whose results and the best's differ in "
            f"{' or '.join(reasons)}."
        )
    if best.count < 2:
        few = f"Too few runs to say whether the best is really better: it has one. That takes several {repeats}."
        is_said = not tied and Standing.UNKNOWN in standings and (ranking.repeats or not brief)
        return " ".join([*said, few] if is_said else said)
    close = [other.label for other, one in zip(others, standings, strict=True) if one is Standing.CLOSE]
    worse, unknown, same = map(standings.count, (Standing.WORSE, Standing.UNKNOWN, Standing.NO_NOISE))
    if close:
        named = listed([shorten(label, 80) for label in close], _MOST_NAMED, "; ")
        said.append(
            f"At 95% confidence, {count(len(close), 'config')} cannot be told from the best: {named}."
        )
    if worse and not tied:
        every = "every other config" if worse == len(others) else count(worse, "config")
        said.append(f"The best is better than {every}{'' if close else ', at 95% confidence'}.")
    if unknown:
        said.append(f"Too few runs to say for {count(unknown, 'config')}, with one each.")
    if same:
        said.append(
            f"Chance cannot be judged for {count(same, 'config')}: all {repeats} gave the same value, as for "
            f"the best. Does the code use {ranking.repeat}?"
        )
    if Standing.NO_GOAL in standings:
        said.append("A verdict needs sweeper.metric.goal.")
    if any("old schedule" in mark for config in (best, *others) for mark in config.marks):
        said.append("Runs that were extended under an old schedule make this comparison unfair.")
    return " ".join(said)
