"""Checks `--x`, `--y`, `--group-by` and `--over`, and chooses defaults for them that suit the sweep."""

import difflib
from collections.abc import Sequence
from dataclasses import dataclass

from sweeper.errors import SweeperError
from sweeper.metrics.names import is_result
from sweeper.report.figures.series import DOLLARS, STEP, TIME
from sweeper.report.ranking.leaderboard import Config, Ranking, configs, final_value, metric_names, ranked
from sweeper.report.ranking.source import Source
from sweeper.report.values import Key, distinct, is_number, key


@dataclass(frozen=True)
class PlotSpec:
    ranking: Ranking  # by the metric on the y axis
    configs: list[Config]  # in the order of the grid
    repeat: str | None  # None if there is no such axis, or the user asked to see its values apart
    axes: list[str]  # those that tell configs apart
    along: str | None  # the axis that a line runs along; None if there is no axis
    x: str | None  # `along`, or a metric such as the number of parameters; None for the step
    group_by: Sequence[str]
    scattered: list[str]  # for a search, whose points lie on no grid: the x of each panel
    over: str = STEP  # the x of the curves: the step, TIME, DOLLARS or a logged counter


def choose(
    results: Source, x: str | None, y: str | None, group_by: Sequence[str] | None, over: str | None = None
) -> PlotSpec:
    metrics = metric_names(results)
    stated = [metric["name"]] if (metric := results.settings.get("metric")) else []
    if y is not None:
        y = full_name("--y", y, [*metrics, *stated], "a metric of this sweep")
    if x in ("time", "dollars") and not any(f".{one}".endswith(f".{x}") for one in (*results.axes, *metrics)):
        x, over = STEP, over or x
    own = [one if (short := one.rpartition(".")[2]) in metrics else short for one in (TIME, DOLLARS)]
    counters = [STEP, *own, *(metric for metric in metrics if not is_result(metric))]
    over = full_name(
        "--over", over or STEP, [STEP, TIME, DOLLARS, *metrics], "a counter of this sweep", counters
    )
    if over == DOLLARS and not results.cost.bill:
        raise SweeperError(
            "There are no dollars to draw over, as the sweep cost nothing. Use --over time, or set "
            "sweeper.usd_per_hour before it runs."
        )
    if x is not None:
        x = full_name("--x", x, [*results.axes, *metrics, "step"], "an axis or a metric of this sweep")
    names = [name.strip() for name in group_by or ()]
    groups = list(
        dict.fromkeys(full_name("--group-by", n, results.axes, "an axis of this sweep") for n in names)
    )
    if x in groups:
        raise SweeperError(f"{x} is both --x and --group-by. Give it to only one of them.")

    return plot_spec(results, ranked(results, y), x, groups, over)


def plot_spec(
    results: Source, ranking: Ranking, x: str | None = None, groups: Sequence[str] = (), over: str = STEP
) -> PlotSpec:
    """Return how to draw a ranking, given the full names of what the user has chosen."""
    metrics = metric_names(results)
    repeats = [axis for axis in ranking.repeats if axis not in (x, *groups)]
    repeat, points = " and ".join(repeats) or None, configs(results, ranking.metric, repeats)
    values = {a: distinct(c.params[a] for c in points) for a in results.axes if a not in repeats}
    axes = [axis for axis in values if len(values[axis]) > 1 or axis in (x, *groups)]
    free = sorted((a for a in axes if a not in groups), key=lambda a: not all(map(is_number, values[a])))
    if x in metrics and x not in axes:
        free.sort(key=lambda axis: not _sets(results, axis, x))
    along = x if x in axes else next(iter(free), None)
    if x == "step" and x not in axes:
        return PlotSpec(ranking, points, repeat, axes, along, None, groups, [], over)
    scattered = ([x] if x else free) if results.grid.get("space") else []
    return PlotSpec(ranking, points, repeat, axes, along, x or along, groups, scattered, over)


def _sets(results: Source, axis: str, metric: str) -> bool:
    """Return whether the axis alone decides the metric, as a width decides the number of parameters."""
    seen: dict[Key, float] = {}
    return all(
        seen.setdefault(key(run.run.params.get(axis)), value) == value
        for run in results.runs
        if (value := final_value(run, metric)) is not None
    )


def full_name(flag: str, name: str, known: list[str], kind: str, offered: list[str] | None = None) -> str:
    """Return the full name that the user meant. A key's last part will do, as labels show only that.

    An error lists the `offered` names, or else all that are known.
    """
    known = list(dict.fromkeys(known))
    tails = [full for full in known if full.endswith(f".{name}")]
    if name in known or len(tails) == 1:
        return name if name in known else tails[0]
    spellings = {full.rsplit(".", 1)[-1]: full for full in known} | {full: full for full in known}
    close = tails or [spellings[match] for match in difflib.get_close_matches(name, spellings, 1)]
    guess = f" Did you mean {' or '.join(close)}?" if close else ""
    offered = list(dict.fromkeys(offered or known))
    listed = ", ".join(offered[:30]) + (", …" if len(offered) > 30 else "")
    choices = f"The choices are: {listed}." if known else f"There is none so far: leave {flag} out."
    raise SweeperError(f"{flag} {name} is not {kind}.{guess} {choices}")
