"""Chooses the metric to rank by, for a sweep that names none. Where two readings are possible, it chooses nothing."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from itertools import groupby, islice

from sweeper.metrics import names
from sweeper.report.source import Source
from sweeper.report.values import measure
from sweeper.store.adding import PRINTED, plain_name
from sweeper.store.columns import Column

_BEST = {"minimize": ".min", "maximize": ".max"}
# These are reported beside a main score: top-5 accuracy, and mAP at one threshold.
_MINOR = re.compile(
    r"(top_?|@)(5|10)(?!\d)|ap_?@?[.0]*(50?|75)(?![\d:_-]*95)|precision|recall", re.IGNORECASE
)
_QUANTITIES = names.LOWER | names.HIGHER


@dataclass(frozen=True)
class Choice:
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


def choose(results: Source) -> Choice:
    """Choose the likeliest loss or score, or else the one name that is not bookkeeping. A constant is neither."""
    seen = metric_names(results)
    likely = [name for name in seen if names.is_result(name) and not names.words(name) & {"std", "var"}]
    printed = _printed(results, likely) if len(likely) > 1 else set()
    promise = {name: _promise(name, seen, printed) for name in likely}
    parts: list[str] = []
    for _, equals in groupby(sorted(likely, key=promise.__getitem__, reverse=True), promise.__getitem__):
        tier = [name for name in equals if not _has_twin(name, seen) and not _is_constant(results, name)]
        if parts and tier and names.is_objective(tier[0]):
            break
        for rivals in _by_quantity(tier):
            if plainest := _plainest(rivals):
                return Choice(plainest, [])
            if not _are_terms_of_a_loss(rivals):
                return Choice(None, rivals)
            parts += rivals
    if parts:
        return Choice(None, parts)
    return _among_the_rest(results, seen)


def _among_the_rest(results: Source, seen: list[str]) -> Choice:
    rest = [name for name in seen if not names.is_bookkeeping(name) and not names.is_result(name)]
    rest = [name for name in (["result"] if "result" in rest else rest) if not _is_axis(results, name)]
    rest = [name for name in rest if not _has_twin(name, seen)]
    varying = list(islice((name for name in rest if not _is_constant(results, name)), 30))
    # Among much else that was printed, the one number that varies is as likely to be a disk's speed.
    is_clear = len(varying) == 1 and (len(rest) == 1 or not _printed(results, varying))
    return Choice(varying[0], []) if is_clear else Choice(None, varying or seen)


def _promise(name: str, seen: list[str], printed: Collection[str]) -> tuple[int, ...]:
    """Return a key that is higher for a better guess. An agent's losses say little beside its reward."""
    words, split = names.words(name), names.split_rank(name)
    source = plain_name(name)
    is_declared = source != name and source in seen and name.endswith(_BEST[names.goal(name) or "minimize"])
    return (
        bool(words & names.REWARDS) and split >= 0,
        not names.is_objective(name),
        name not in printed,
        split,
        is_declared,
        "step" not in words,
        not _MINOR.search(name),
    )


def _has_twin(name: str, seen: list[str]) -> bool:
    """Return whether the quantity may be from training, and was also measured on held-out data."""
    own = names.words(name) - names.SPLITS.keys()
    twins = (other for other in seen if names.split_rank(other) > 0 and own <= names.words(other))
    return names.split_rank(name) <= 0 and any(twins)


def _by_quantity(tier: list[str]) -> list[list[str]]:
    groups: dict[frozenset[str], list[str]] = {}
    for name in tier:
        groups.setdefault(names.words(name) & _QUANTITIES, []).append(name)
    return list(groups.values())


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


def _are_terms_of_a_loss(rivals: list[str]) -> bool:
    """Return whether these are different things, such as `box_loss` and `cls_loss`, so that a score may do."""
    return len(set(map(names.words, rivals))) == len(rivals) and "loss" in names.words(rivals[0])


def _printed(results: Source, among: list[str]) -> set[str]:
    """Return those of the names that were read from the output, in the first run that has any of them."""
    run = next((run for run in results.runs if not run.metrics.keys().isdisjoint(among)), None)
    sources = results.sources(run) if run else {}
    return {name for name in among if sources.get(plain_name(name), sources.get(name)) == PRINTED}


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
