"""Says what would keep a sweep from being ranked rightly, going by one run of it."""

import math
from difflib import get_close_matches

from sweeper.formatting import listed
from sweeper.metrics import names
from sweeper.report import origins
from sweeper.report.origins import Findings, Problem
from sweeper.report.ranking.choice import metric_names
from sweeper.report.ranking.leaderboard import Ranking
from sweeper.report.values import measure
from sweeper.store.results import Results

_MOST_LINES = 8
_GOALS = ("minimize", "maximize")


def problems(results: Results, ranking: Ranking, found: Findings, longer: str, refusal: str) -> list[Problem]:
    """Return the problems. `longer` is the flag for more time, if the run was stopped before its end."""
    seen, metric = metric_names(results), ranking.metric
    listing = []
    if metric not in seen:
        if longer:
            what = f"No {metric}" if metric else "No clear result" if seen else "No metric"
            listing.append(Problem(f"{what} came before it was stopped. It may only need longer:", [longer]))
        listing.append(
            _misnamed(results, ranking, seen) if seen else _nothing_read(found, metric, bool(longer))
        )
    if not metric:
        return listing
    if not math.isfinite(value := measure(results.runs[0].metrics.get(metric)) or 0.0):
        listing.append(_diverged(results, metric, value))
    if ranking.assumes_goal and "sweeper.metric.goal" not in refusal:
        lines = [f"{origins.name_setting(metric)} sweeper.metric.goal={goal}" for goal in _GOALS]
        listing.append(_one_of(f"That a lower {metric} is better is only assumed.", lines))
    elif not results.settings.get("metric"):
        text = f"{metric} is a guess from {'part of ' * bool(longer)}one run, so the sweep's may differ."
        listing.append(_one_of(text, [origins.setting(metric)]))
    return listing


def _misnamed(results: Results, ranking: Ranking, seen: list[str]) -> Problem:
    if not ranking.metric:
        lines = [one.setting for one in origins.candidates(results)]
        return _one_of("Nothing would be ranked, as no one number is clearly the result.", lines)
    close = get_close_matches(ranking.metric, seen, _MOST_LINES)
    others = list(filter(names.is_result, seen)) or seen
    lines = [origins.setting(name, ranking.goal) for name in close or others]
    return _one_of(f"None of its numbers is named {ranking.metric}.", lines)


def _diverged(results: Results, metric: str, value: float) -> Problem:
    text = f"{metric} is {'NaN' if math.isnan(value) else 'infinite'}."
    if (stated := results.settings.get("metric")) and stated.get("nan") == "prune":
        return Problem(f"{text} The sweep would prune this run.")
    return Problem(
        f"{text} To end such runs at once, add:", [f"{origins.setting(metric)} sweeper.metric.nan=prune"]
    )


def _one_of(text: str, lines: list[str]) -> Problem:
    cut = f" ({_MOST_LINES} of {len(lines):,} are shown)" if len(lines) > _MOST_LINES else ""
    return Problem(f"{text} Add{' one of' * (len(lines) > 1)}{cut}:", lines[:_MOST_LINES])


def _nothing_read(found: Findings, metric: str | None, is_cut: bool) -> Problem:
    start = "If it should have had one by then, name" if is_cut else "No metric was found. Name"
    if found.passed_over:
        text = f"{start} its file. Numbers in {listed(found.passed_over, 3)} were passed over:"
        files = [name.removeprefix("./") for name in found.passed_over[:3]]
        return Problem(text, [origins.override("metric_files", [name]) for name in files])
    group = metric if metric and metric.isidentifier() else "score"
    lines = [
        origins.override("metric_files", ["FILE"]),
        origins.override("patterns", [f"WORDS BEFORE IT (?P<{group}>[-+.0-9e]+)"]),
    ]
    return Problem(f"{start} its file or its printed form, or call sweeper.log:", lines)
