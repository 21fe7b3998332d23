"""Chooses the metric to rank by, for a sweep that names none."""

from itertools import islice

from sweeper.metrics import names
from sweeper.report.source import Source
from sweeper.report.values import measure
from sweeper.store.columns import Column
from sweeper.store.curves import plain_name

_BEST = {"minimize": ".min", "maximize": ".max"}


def metric_names(results: Source) -> list[str]:
    """Return the metrics whose latest value is a number in some run."""
    pairs = (pair for run in results.runs for pair in run.metrics.items())
    return list(dict.fromkeys(name for name, value in pairs if measure(value) is not None))


def guess(results: Source) -> str | None:
    """Return the likeliest loss or score, or else the one name that is not bookkeeping. A constant is neither."""
    seen = metric_names(results)
    likely = [name for name in seen if names.is_result(name) and not names.words(name) & {"std", "var"}]
    for name in sorted(likely, key=lambda name: _promise(name, seen), reverse=True):
        if not _is_constant(results, name):
            return name
    rest = [name for name in seen if not names.is_bookkeeping(name) and not names.is_result(name)]
    rest = [name for name in (["result"] if "result" in rest else rest) if not _is_axis(results, name)]
    varying = list(islice((name for name in rest if not _is_constant(results, name)), 2))
    return varying[0] if len(varying) == 1 else None


def _promise(name: str, seen: list[str]) -> tuple[bool, int, bool, bool]:
    """Return a key that is higher for a better guess. An agent's losses say little beside its reward."""
    words, split = names.words(name), names.split_rank(name)
    source = plain_name(name)
    is_declared = source != name and source in seen and name.endswith(_BEST[names.goal(name) or "minimize"])
    return bool(words & names.REWARDS) and split >= 0, split, is_declared, "step" not in words


def _is_constant(results: Source, name: str) -> bool:
    """Return whether the metric has come more than once, and always with the same value."""
    runs = [run for run in results.runs if measure(run.metrics.get(name)) is not None]
    values = [run.metrics[name] for run in runs]
    if all(value == values[0] for value in values):
        values += results.table(runs[0]).columns.get(name, Column()).values[:-1]
    return len(values) > 1 and all(value == values[0] for value in values)


def _is_axis(results: Source, name: str) -> bool:
    """Return whether the metric only repeats a varied key's value."""
    runs = [run for run in results.runs if name in run.metrics]
    is_named = any(axis.rpartition(".")[2] == name for axis in results.axes)
    return is_named and all(run.metrics[name] in run.run.params.values() for run in runs)
