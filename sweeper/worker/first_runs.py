"""Plans the runs of a search that depend on no result, and works out how many more it can make."""

from dataclasses import replace
from itertools import islice
from typing import Any

from sweeper.config import SearchSpace
from sweeper.errors import SweeperError
from sweeper.model import Sweep
from sweeper.search.proposer import Pick
from sweeper.search.study import Draw, Study
from sweeper.settings.search import GIVEN, Search
from sweeper.store import grids
from sweeper.store.remaining import made_earlier
from sweeper.worker.proposing import MOST_RUNS, open_search

_SAMPLES = 10
_MOST_COUNTED = 20_000  # points of a finite space, which are counted one by one


def with_first_runs(sweep: Sweep) -> Sweep:
    search, recipe = sweep.settings.search, sweep.recipe
    assert search and recipe
    earlier, runs = recipe.get("earlier", {}), {run.id: run for run in sweep.runs}
    space, proposer = open_search(sweep, runs)
    drawn: dict[str, Draw] = {}
    for draw in islice(recipe.get("drawn", {}).values(), search.runs):  # those that it has planned before
        if run := space.run(proposer.study.values(draw), len(drawn)):
            runs[run.id], drawn[run.id] = run, draw
            proposer.started(Pick(draw))
    wanted = _first_count(search, recipe)
    while len(drawn) < wanted and (found := proposer.first()):
        runs[found[0].id], drawn[found[0].id] = found[0], found[1].draw
    if not runs:
        why = "sweeper.exclude drops every point. Remove one of its entries."
        raise SweeperError(f"{sweep.source}: {sweep.notes[-1] if made_earlier(recipe) else why}")

    notes, total, made = list(sweep.notes), search.runs, len(earlier.get("adopted", ()))
    size = len(proposer.study) if len(drawn) < wanted else None
    if size is None and len(drawn) != total:
        if (size := _counted(space, proposer.study)) is not None:
            size, made = size + sum(GIVEN in draw for draw in drawn.values()), made_earlier(recipe)
        elif not _is_led(search, recipe) and not proposer.first():
            size = len(proposer.study)
    if size is not None and (size * search.repeats - made < total if total else size - made == len(drawn)):
        times = "once" if search.repeats == 1 else f"at most {search.repeats} times"
        notes.append(f"The search's space has only {size} points, and each runs {times}.")
        total = max(len(drawn), size * search.repeats - made)

    recipe = recipe | {"drawn": drawn, "more": None if total is None else total - len(drawn)}
    if search.time or search.usd:
        recipe["budget"] = {"time": search.time, "usd": search.usd}
    if "budget" in recipe or _is_led(search, recipe):  # its few known runs say little of what the others need
        draws = (proposer.study.completed({}, seed) for seed in range(_SAMPLES))
        samples = (space.run(proposer.study.values(draw), 0) for draw in draws)
        recipe["samples"] = [grids.run_record(run) for run in samples if run]
    return replace(sweep, runs=tuple(runs.values()), recipe=recipe, notes=tuple(notes))


def _is_led(search: Search, recipe: dict[str, Any]) -> bool:
    """Say whether a search begins near what is known, and not by chance."""
    return search.method == "tpe" and bool(recipe.get("starts") or recipe.get("earlier", {}).get("hints"))


def _first_count(search: Search, recipe: dict[str, Any]) -> int:
    """Return how many runs can be planned before any has a result."""
    runs = search.runs or MOST_RUNS
    starts = min(runs, len(recipe.get("starts", ())))
    if search.time or search.usd or recipe.get("earlier", {}).get("has_proposed"):
        return 1  # the next may not fit, or may have been proposed
    if _is_led(search, recipe):  # the next depends on a result
        return max(1, starts)
    if search.method == "random" and search.runs and search.repeats == 1 and search.cost != "time":
        return runs
    return max(1, starts, min(runs - 2 * (search.repeats - 1), search.startup_runs))


def _counted(space: SearchSpace, study: Study) -> int | None:
    points = study.points(_MOST_COUNTED)
    return None if points is None else sum(space.point(point) is not None for point in points)
