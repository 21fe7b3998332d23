"""Chooses the metric to rank by, for a sweep that names none. Where two readings are possible, it chooses nothing."""

import re
from dataclasses import dataclass
from itertools import groupby, islice

from sweeper.metrics import names
from sweeper.report.ranking.source import Source
from sweeper.report.values import measure
from sweeper.store.series.adding import FILES, LOGGED, PRINTED, SOURCES, plain_name
from sweeper.store.series.columns import Column

_BEST = {"minimize": ".min", "maximize": ".max"}
# These are reported beside a main score: top-5 accuracy, and mAP at one threshold.
_MINOR = re.compile(
    r"(top_?|@)(5|10)(?!\d)|ap_?@?[.0]*(50?|75)(?![\d:_-]*95)|precision|recall", re.IGNORECASE
)
_QUANTITIES = names.LOWER | names.HIGHER


@dataclass(frozen=True)
class MetricChoice:
    metric: str | None
    candidates: list[str]  # if there is no metric: those that it could be


def metric_names(results: Source) -> list[str]:
    """Return the metrics whose latest value is a number in some run."""
    pairs = (pair for run in results.runs for pair in run.metrics.items())
    numbers: dict[str, None] = {}
    for name, value in pairs:
        if name not in numbers and measure(value) is not None:
            numbers[name] = None
    return list(numbers)


def guess(results: Source) -> str | None:
    return choose(results).metric


def ranked_name(results: Source) -> str | None:
    """Return the sweep's metric, whether it is stated or guessed."""
    return metric["name"] if (metric := results.settings.get("metric")) else guess(results)


def choose(results: Source) -> MetricChoice:
    """Choose the likeliest loss or score, or else the one recorded name that is not bookkeeping. No constant is."""
    seen = metric_names(results)
    likely = [name for name in seen if names.is_result(name) and not names.words(name) & {"std", "var"}]
    sources = _sources(results, likely) if likely and len(seen) > 1 else {}
    promise = {name: _promise(name, seen, sources.get(name, LOGGED)) for name in likely}
    likely.sort(key=promise.__getitem__, reverse=True)
    if partial := [
        name for name in likely if name.startswith(names.PARTIAL) and sources.get(name) == PRINTED
    ]:
        likely = [name for name in likely if name not in partial]
        if not any(names.split_rank(name) > 0 for name in likely):
            return MetricChoice(None, likely + partial)
    unclear: list[str] = []
    for _, equals in groupby(likely, promise.__getitem__):
        tier = [name for name in equals if not _has_twin(name, seen) and not _is_constant(results, name)]
        if tier and unclear and names.is_objective(tier[0]):
            break
        if tier and names.is_objective(tier[0]) and (tied := _tied_scores(results, likely)):
            return MetricChoice(None, [*tied, *tier])
        if tier and (others := _may_outrank(results, tier[0], seen, sources)):
            return MetricChoice(None, [*others, *tier])
        for rivals in _by_quantity(results, tier):
            if plainest := _plainest(rivals):
                return MetricChoice(plainest, [])
            if len(set(map(names.words, rivals))) < len(rivals):  # only a number tells them apart
                return MetricChoice(None, rivals)
            unclear += rivals
        # The terms of a loss, such as `box_loss` and `cls_loss`, leave room for a score.
        if any("loss" not in names.words(name) for name in unclear):
            break
    return MetricChoice(None, unclear) if unclear else _among_the_rest(results, seen)


def _tied_scores(results: Source, likely: list[str]) -> list[str]:
    """Return the scores that were measured again and again, and never moved. A training loss breaks no such tie."""
    tied = []
    for name in likely:
        if not names.is_objective(name) and _is_constant(results, name):
            run = next(run for run in results.runs if name in run.metrics)
            if len(results.table(run).columns.get(name, Column()).steps) > 1:
                tied.append(name)
    return tied


def _may_outrank(results: Source, name: str, seen: list[str], sources: dict[str, str]) -> list[str]:
    """Return the unknown names that may be the result, if this one is a loss or an error that may be from training.

    They are from held-out data. If it was only printed, they are also those that are in a file, or came no earlier.
    """
    is_printed = sources.get(name) == PRINTED
    is_error = is_printed and names.goal(name) == "minimize" and not names.split_rank(name)
    if not (is_error or names.is_objective(name)):
        return []
    unknown = _unknown(results, seen)
    kept: set[str] = set()
    if is_printed and unknown:
        columns = results.table(next(run for run in results.runs if name in run.metrics)).columns
        last = {one: column.steps[-1] for one, column in columns.items()}
        kept = {one for one in unknown if sources.get(one) == FILES or last.get(one, -1) >= last.get(name, 0)}
    return [
        one
        for one in unknown
        if names.split_rank(one) > 0 or (one in kept and not _is_constant(results, one))
    ]


def _unknown(results: Source, seen: list[str]) -> list[str]:
    """Return the names that are neither results nor bookkeeping."""
    rest = (name for name in seen if not names.is_bookkeeping(name) and not names.is_result(name))
    return [name for name in rest if not _is_axis(results, name) and not _has_twin(name, seen)]


def _among_the_rest(results: Source, seen: list[str]) -> MetricChoice:
    rest = ["result"] if "result" in seen else _unknown(results, seen)
    varying = list(islice((name for name in rest if not _is_constant(results, name)), 30))
    # A printed number with an unknown name is as likely to be a setting or a disk's speed.
    if len(varying) == 1:
        (name,) = varying
        if name == "result" or names.split_rank(name) > 0 or _sources(results, varying)[name] != PRINTED:
            return MetricChoice(name, [])
    return MetricChoice(None, sorted(varying, key=names.split_rank, reverse=True) or seen)


def _promise(name: str, seen: list[str], source: str) -> tuple[int, ...]:
    """Return a key that is higher for a better guess. An agent's losses say little beside its reward."""
    words, split = names.words(name), names.split_rank(name)
    plain = plain_name(name)
    is_declared = plain != name and plain in seen and name.endswith(_BEST[names.goal(name) or "minimize"])
    return (
        bool(words & names.REWARDS) and split >= 0,
        not names.is_objective(name),
        source != PRINTED,
        split,
        is_declared,
        "step" not in words,
        not _MINOR.search(name),
        -SOURCES.index(source),
    )


def _has_twin(name: str, seen: list[str]) -> bool:
    """Return whether the quantity may be from training, and was also measured on held-out data."""
    own = names.words(name) - names.SPLITS.keys()
    twins = (other for other in seen if names.split_rank(other) > 0 and own <= names.words(other))
    return names.split_rank(name) <= 0 and any(twins)


def _by_quantity(results: Source, tier: list[str]) -> list[list[str]]:
    """Group the names by what they measure. Those of a group that agree in every run are one reading."""
    groups: dict[frozenset[str], dict[str, str]] = {}
    for name in sorted(tier, key=len):
        values = repr([run.metrics.get(name) for run in results.runs]) if len(tier) > 1 else ""
        groups.setdefault(names.words(name) & _QUANTITIES, {}).setdefault(values, name)
    kept = (sorted(group.values(), key=tier.index) for group in groups.values())
    return sorted(kept, key=lambda group: tier.index(group[0]))


def _plainest(rivals: list[str]) -> str | None:
    """Return the name that each of the others only adds to, as `val/acc_best` and `fold1/val/acc` do to `val/acc`."""
    words = {name: names.words(name) - {"mean", "avg", "total", "epoch"} for name in rivals}
    return next(
        (name for name in rivals if all(one == name or _adds_to(one, name, words) for one in rivals)), None
    )


def _adds_to(other: str, name: str, words: dict[str, frozenset[str]]) -> bool:
    # A number tells two readings apart, as in `loss` and `loss_2`, and says nothing of which is the one.
    return words[name] < words[other] or (
        words[name] == words[other] and names.words(name) < names.words(other)
    )


def _sources(results: Source, among: list[str]) -> dict[str, str]:
    """Return the source of each metric of the first run that has any of these."""
    run = next((run for run in results.runs if not run.metrics.keys().isdisjoint(among)), None)
    found = results.sources(run) if run else {}
    return found | {name: found.get(name) or found.get(plain_name(name), LOGGED) for name in among}


def _is_constant(results: Source, name: str) -> bool:
    """Return whether the metric has come more than once, and always with the same value."""
    runs = (run for run in results.runs if measure(run.metrics.get(name)) is not None)
    first, count = next(runs), 1
    for run in runs:
        if run.metrics[name] != first.metrics[name]:
            return False
        count += 1
    before = results.table(first).columns.get(name, Column()).values[:-1]
    return count + len(before) > 1 and all(value == first.metrics[name] for value in before)


def _is_axis(results: Source, name: str) -> bool:
    """Return whether the metric only repeats a varied key's value."""
    runs = [run for run in results.runs if name in run.metrics]
    is_named = any(axis.rpartition(".")[2] == name for axis in results.axes)
    return is_named and all(run.metrics[name] in run.run.params.values() for run in runs)
