"""Says what a reader must know before trusting the numbers."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator

from sweeper.formatting import count, listed
from sweeper.metrics import names
from sweeper.model import State
from sweeper.report.environment import Environments
from sweeper.report.origins import why_nothing_is_ranked
from sweeper.report.ranking.leaderboard import Ranking, final_value, metric_names
from sweeper.report.values import key, shorten, show
from sweeper.store.caveats import caveats
from sweeper.store.results import Results, RunResult
from sweeper.store.versions import Differences


def tally(results: Results) -> str:
    """Return the number of runs in each state, as in `110 done, 7 failed`."""
    counts = Counter(run.state for run in results.runs)
    order = (State.DONE, State.PRUNED, State.FAILED, State.RUNNING, State.WAITING)
    return ", ".join(f"{counts[state]:,} {state}" for state in order if counts[state]) or "no runs yet"


def notices(results: Results, ranking: Ranking, environments: Environments) -> list[str]:
    return about_the_sweep(results) + about_the_runs(results, ranking, environments.differences)


def about_the_sweep(results: Results, live: bool = False) -> list[str]:
    """Say if it is a rehearsal, or unfinished. A `live` page need not say that it is running."""
    found = []
    if results.grid.get("rehearsal"):
        found.append("This is the rehearsal: a small local version of the sweep, not the study itself.")
    if results.state == "running" and not live:
        found.append(f"The sweep is still running ({tally(results)}). Only finished runs are ranked.")
    elif results.state == "stopped":
        found.append(f"The sweep stopped before its end ({tally(results)}). Run it again to resume.")
    return found


def about_the_runs(results: Results, ranking: Ranking, code: Differences) -> list[str]:
    found = []
    if code.files:
        found.append(
            f"Mixed code: these results come from versions of the code that differ in "
            f"{listed(code.files)}. If the change matters, use `sweeper redo --old-code` "
            "and run the sweep again."
        )
    found += caveats(results)
    found += about_the_metric(results, ranking)
    if departed := sum(not run.in_grid for run in results.runs):
        found.append(f"Included: {count(departed, 'run')} no longer in the grid.")
    return found


def about_the_metric(results: Results, ranking: Ranking) -> list[str]:
    """Return what keeps the ranking from being a fair one of all finished runs."""
    done, logged = [run for run in results.runs if run.state is State.DONE], metric_names(results)
    choices = f"Set sweeper.metric.name, or pass --y to `sweeper report`, to one of: {_listed(logged, 30)}."
    found = []
    if ranking.metric is None:
        found += why_nothing_is_ranked(results)
    elif logged and ranking.metric not in logged:
        found.append(f"No run has logged a number as {ranking.metric}. {choices}")
    elif ranking.metric:
        faults = defaultdict(list)
        for run in done:
            faults[fault(run, ranking.metric)].append(run.label)
        found += [
            f"{ranking.metric} is {what} in {count(len(labels), 'run')}: {_listed(labels, 5)}."
            for what, labels in faults.items()
            if what
        ]
    if broken := [config for config in ranking.configs if config.broken]:
        limits = _listed(list(dict.fromkeys(name for config in broken for name in config.broken)), 5)
        outcome = "They rank last" if ranking.best else "No config keeps the constraints"
        found.append(
            f"Configs that break the limit on {limits}, or lack that value: {len(broken):,}. {outcome}."
        )
    if ranking.assumes_goal and ranking.best:
        found.append(
            f"Assumed: a {'lower' if ranking.goal == 'minimize' else 'higher'} {ranking.metric} is better. To say, "
            f"run this with sweeper.metric.name={ranking.metric} and sweeper.metric.goal=minimize or maximize."
        )
    found += [
        f"Every value of {axis} gives the very same results. Does {axis} reach the program?"
        for axis in _idle_axes(results, ranking, done)
    ]
    length = results.length_key
    if longer := [run.label for run in done if run.length]:
        found.append(
            f"{count(len(longer), 'run')} with results only from a larger {length} than was asked for: "
            f"{_listed(longer, 5)}."
        )
    if cut := [run for run in done if run.cut_from]:
        labels = [f"{run.label} (of {show(run.cut_from)})" for run in cut]
        found.append(
            f"Read at {length}={show(cut[0].run.extent)}, part-way through a longer run: {_listed(labels, 5)}."
        )
    return found


def _idle_axes(results: Results, ranking: Ranking, done: list[RunResult]) -> Iterator[str]:
    """Yield the axes along which no run's results differ. Without a ranked metric, any loss or score counts."""
    watched = [ranking.metric] if ranking.metric else list(filter(names.is_result, metric_names(results)))
    values = {run.id: tuple(final_value(run, name) for name in watched) for run in done}
    valued = [run for run in done if any(one is not None and math.isfinite(one) for one in values[run.id])]
    for axis in (one for one in results.axes if one not in (*ranking.repeats, results.length_key)):
        lines = defaultdict(list)
        for run in valued:
            rest = tuple(key(run.run.params.get(other)) for other in results.axes if other != axis)
            lines[rest].append(values[run.id])
        if (compared := [one for one in lines.values() if one[1:]]) and all(
            len(set(one)) == 1 for one in compared
        ):
            yield axis


def fault(run: RunResult, metric: str) -> str:
    """Return why a finished run has no value to be ranked by: `missing`, `NaN` or `infinite`. Empty if it has one."""
    value = final_value(run, metric)
    if value is None:
        return "missing"
    if math.isnan(value):
        return "NaN"
    return "infinite" if math.isinf(value) else ""


def _listed(items: list[str], most: int) -> str:
    return listed([shorten(item, 100) for item in items], most)


def footnote(results: Results, environments: Environments) -> str:
    """Return the notices in a few words, for figures, which are shared without the page."""
    notes = {
        "Rehearsal.": results.grid.get("rehearsal"),
        f"Unfinished sweep: {tally(results)}.": results.state != "finished",
        "From several versions of the code.": environments.mixed,
    }
    return " ".join(text for text, holds in notes.items() if holds)
