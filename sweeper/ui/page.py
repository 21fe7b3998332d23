"""Renders the live page's sections: the report's own, and those that only make sense while one watches."""

import shlex
from collections.abc import Callable
from functools import cache, cached_property
from typing import Any

from sweeper.app import progress
from sweeper.formatting import dollars, duration, size, time_of_day
from sweeper.metrics.names import is_counter, is_result
from sweeper.model import State
from sweeper.report import listings
from sweeper.report.figures import explorer
from sweeper.report.figures.series import STEP
from sweeper.report.notices import about_the_sweep, tally
from sweeper.report.page import DETAILS, RESULTS, SweepPage, templates
from sweeper.report.ranking.leaderboard import metric_names
from sweeper.store.results import Results, RunResult
from sweeper.ui import now, run
from sweeper.ui.curves import version

# In the order of the page. `status` and `now` are in assets/live-sections.html, as are `run` and `log`.
_ON_TOP = ("status", "notices", "best", "curves", "now", "failures", "tables")
SECTIONS = tuple(dict.fromkeys([*_ON_TOP, "search", *RESULTS, *DETAILS]))
LOG_LINES = 300
_SAMPLED = 3


class LivePage(SweepPage):
    """Is a report whose curves stay on the server."""

    most_rows = 200  # a browser lays the tables out again whenever a run ends

    def rest_of(self, table: str) -> str:
        return f"`sweeper report` writes them all to {table}.csv."

    @cached_property
    def explorer(self) -> dict[str, Any] | None:
        ranking = self.ranking
        runs = [one for config in ranking.configs for one in config.runs]
        runs.sort(key=lambda one: one.state is not State.RUNNING)
        names, is_live = metric_names(self.results), any(one.state is State.RUNNING for one in runs[:1])
        # A few runs tell which metrics have curves. Reading all would take too long.
        started = [one for one in runs if one.step is not None]
        sample = [self.curves[one.id] for one in (*started[:_SAMPLED], *started[-_SAMPLED:])]
        drawn = {name for name in names if any(len(curve.numbers(name)[0]) > 1 for curve in sample)}
        if not drawn and not (names and is_live):
            return None
        metrics = sorted(
            names, key=lambda name: (name not in drawn, name != ranking.metric, not is_result(name))
        )
        counters = [name for name in names if is_counter(name)]
        return explorer.index(self.results, runs, metrics, counters) | {
            "lacking": [int(one.step is None and one.state is not State.RUNNING) for one in runs],
            "versions": [version(self.results, one) for one in runs],
            "over": STEP,
            "colour": next((axis for axis in self.results.axes if axis not in ranking.repeats), None),
            "caption": f"Click a curve to open its run. {explorer.HINT}",
        }


def macro(name: str) -> Callable[..., str]:
    """Return a macro of assets/live-sections.html."""
    return getattr(_macros(), name)  # type: ignore[no-any-return]


@cache
def _macros() -> object:
    names = {
        "about_the_sweep": about_the_sweep,
        "dollars": dollars,
        "duration": duration,
        "now": now,
        "one_run": run,
        "progress": progress,
        "shell_line": shlex.join,
        "size": size,
        "tally": tally,
        "time_of_day": time_of_day,
    }
    return templates("sweeper.ui").get_template("live-sections.html", globals=names).module


def log_of(results: Results, one: RunResult) -> tuple[str, str]:
    """Return the path, within the run's folder, of the log of its last attempt, and the end of that log."""
    if not one.attempts:
        return "", ""
    path = results.attempt_dir(one.attempts[-1]).output
    name = str(path.relative_to(results.folder.run(one.id)))
    return name, listings.last_lines(results.folder, path, LOG_LINES, quotes=True)
