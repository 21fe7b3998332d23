"""Finds the runs that a user means by words such as `3f9a`, `lr=0.1,0.2`, `loss<0.5`, `failed` or `best`."""

import json
import math
import operator
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from sweeper.errors import SweeperError
from sweeper.formatting import and_more, count, direction
from sweeper.model import State
from sweeper.nested import flatten
from sweeper.store.results import Results, RunResult

if TYPE_CHECKING:
    from sweeper.report.ranking.leaderboard import Config, Ranking

BEST = "best"
_CONDITION = re.compile(r"(.+?)(!=|<=|>=|=|<|>)(.*)", re.DOTALL)
_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_MOST_LISTED = 10


@dataclass(frozen=True)
class _Term:
    """Holds one thing that was asked for. A run must meet one term of each group."""

    text: str
    group: str
    test: Callable[[RunResult], bool]


def select(results: Results, words: Sequence[str]) -> list[RunResult]:
    """Return the runs that the words name, or all if there are none. Any word that matches nothing is an error.

    Ids add up, and so do states, and values of one key. Everything else narrows the choice.
    """
    terms = [term for word in words for term in _terms(results, word)]
    chosen = results.runs
    for term in terms:
        if not (found := list(filter(term.test, results.runs))):
            raise _no_match(results, term.text)
        if term.group == "id" and len(found) > 1:
            raise _several(results, found, term.text)
    for group in {term.group for term in terms}:
        chosen = [run for run in chosen if any(term.test(run) for term in terms if term.group == group)]
    if words and not chosen:
        raise _no_match(results, " ".join(words))
    return chosen


def pick(results: Results, words: Sequence[str]) -> list[RunResult]:
    """Return the one run that the words name, or with `best` those of that config, the finished ones first.

    A run in the grid goes before those that have left it.
    """
    found = select(results, words)
    found = [run for run in found if run.in_grid] or found
    if len(found) != 1 and not names_best(words):
        raise _several(results, found, " ".join(words))
    return sorted(found, key=lambda run: run.state is not State.DONE)


def names_best(words: Sequence[str]) -> bool:
    return BEST in words


def best(results: Results) -> "tuple[Ranking, Config]":
    """Return the ranking that the summary shows, which leaves out runs that have left the grid, and its winner."""
    from sweeper.report.ranking.leaderboard import ranked
    from sweeper.report.ranking.winner import winner

    in_grid = Results(results.folder, since=results) if results.all else results
    ranking = ranked(in_grid)
    return ranking, winner(in_grid, ranking)


def about_best(results: Results, words: Sequence[str]) -> list[str]:
    """Return the lines that say which config `best` stands for and how sure that is, if the words have it."""
    if not names_best(words):
        return []
    from sweeper.report.ranking.evidence import weigh

    ranking, config = best(results)
    goal = direction(ranking.goal)
    over = f" over {count(config.count, 'run')}" if config.count > 1 else ""
    note = f" ({config.note})" if config.note else ""
    heading = (
        f"Best{'' if results.state == 'finished' else ' so far'} ({goal} {ranking.title}"
        f"{', a guess' if ranking.guessed else ''}): {config.label}, with {config.summary}{over}{note}."
    )
    return [heading, *filter(None, [weigh(ranking).verdict])]


def sort(results: Results, runs: list[RunResult], key: str) -> list[RunResult]:
    """Return the runs in rising order of `key`, or falling for `-key`. Those with no value, or NaN, come last."""
    name = key.removeprefix("-")
    values = {run.id: _value(results, run, name) for run in results.runs}
    metric = results.settings["metric"]
    is_to_come = metric and metric["name"] == name and results.state != "finished"
    if not is_to_come and all(value is _ABSENT for value in values.values()):
        raise SweeperError(f"No run of {results.name} has {name} to sort by.\n{_overview(results)}")

    def rank(run: RunResult) -> tuple[bool, float, str]:
        value = values[run.id]
        return (False, value, "") if isinstance(value, int | float) else (True, 0, str(value))

    known = [run for run in runs if values[run.id] not in (_ABSENT, None) and not _is_nan(values[run.id])]
    ranked = {run.id: run for run in sorted(known, key=rank, reverse=key != name)}
    return [*ranked.values(), *(run for run in runs if run.id not in ranked)]


_ABSENT = object()
_FACTS: dict[str, Callable[[Results, RunResult], Any]] = {
    "id": lambda _, run: run.id,
    "state": lambda _, run: run.state.value,
    "step": lambda _, run: run.step,
    "time": lambda results, run: results.seconds(run),
    "cost": lambda results, run: results.cost.run_usd(run.id),
    "attempts": lambda _, run: len(run.attempts),
}


def _value(results: Results, run: RunResult, key: str) -> Any:
    """Return what a key means for a run: a varied key, a column of `status`, a metric, or any key of its config."""
    params = run.run.params
    if key in params:
        return params[key]
    if len(short := [name for name in params if name.endswith(f".{key}")]) == 1:
        return params[short[0]]
    if key in _FACTS:
        return _FACTS[key](results, run)
    return run.metrics[key] if key in run.metrics else flatten(run.run.config).get(key, _ABSENT)


def _terms(results: Results, word: str) -> list[_Term]:
    if not word.strip():
        raise _no_match(results, "an empty word")
    if word == BEST:
        ids = {run.id for run in best(results)[1].runs}
        return [_Term(word, BEST, lambda run: run.id in ids)]
    if word in tuple(State):
        return [_Term(word, "state", lambda run: run.state == word)]
    if not (condition := _CONDITION.fullmatch(word)):
        parts = word.split()
        return (
            [_Term(word, "id", lambda run: run.id.startswith(word))]
            if parts == [word]
            else [term for part in parts for term in _terms(results, part)]
        )
    key, sign, text = condition.groups()
    whole = _condition(results, key, sign, text)
    if any(map(whole.test, results.runs)):  # a value may hold spaces and commas
        return [whole]
    if len(parts := re.split(r"\s+(?=[^\s=]+[=<>])", word.strip())) > 1:  # a label, pasted as one word
        return [term for part in parts for term in _terms(results, part)]
    return [_condition(results, key, sign, one) for one in text.split(",")] if sign == "=" else [whole]


def _condition(results: Results, key: str, sign: str, text: str) -> _Term:
    def test(run: RunResult) -> bool:
        if (value := _value(results, run, key)) is _ABSENT:
            return False
        if sign in _ORDERS:
            with suppress(ValueError, TypeError):
                return bool(_ORDERS[sign](value, float(text)))
            return False
        if sign == "=":
            return _equals(value, text)
        return not any(_equals(value, one) for one in (text, *text.split(",")))

    word = f"{key}{sign}{text}"
    group = word if sign != "=" else "state" if key == "state" else f"{key}="
    return _Term(word, group, test)


def _equals(value: Any, text: str) -> bool:
    if isinstance(value, int | float) and not isinstance(value, bool):
        with suppress(ValueError):
            number = int(text) if text.isdigit() else float(text)
            return value == number or (_is_nan(value) and _is_nan(number))
    if isinstance(value, str):
        return value == text
    return text.replace(" ", "") in (str(value).replace(" ", ""), json.dumps(value).replace(" ", ""))


def _is_nan(value: object) -> bool:
    return isinstance(value, float) and math.isnan(value)


def _no_match(results: Results, text: str) -> SweeperError:
    return SweeperError(
        f"No run of {results.name} matches {text}.\n{_overview(results)}\nIts runs:\n{listed(results.runs)}"
    )


def _several(results: Results, found: list[RunResult], text: str) -> SweeperError:
    what = f"{count(len(found), 'run')} of {results.name} match {text}" if text else "No run is named"
    return SweeperError(f"{what}. Name one by its id or its values, such as:\n{listed(found)}")


def _overview(results: Results) -> str:
    """Return the keys, values and metrics that the sweep has."""
    rows: dict[str, dict[str, None]] = {}
    for run in results.runs:
        for key, value in run.run.params.items():
            rows.setdefault(key, {})[str(value)] = None
    rows.setdefault("state", dict.fromkeys(run.state.value for run in results.runs))
    rows["Metrics"] = dict.fromkeys(name for run in results.runs for name in run.metrics)
    rows["Columns"] = dict.fromkeys(_FACTS)
    lines = [
        f"  {key}: {', '.join(list(values)[:_MOST_LISTED])}{', …' * (len(values) > _MOST_LISTED)}"
        for key, values in rows.items()
        if values
    ]
    return "\n".join(["It has:", *lines])


def listed(runs: Sequence[RunResult]) -> str:
    """Return a line for each of the first few runs."""
    lines = [f"  {run.id}  {run.label}" for run in runs[:_MOST_LISTED]]
    more = len(runs) - len(lines)
    return "\n".join(lines + [f"  {and_more(more)}"] * (more > 0))
