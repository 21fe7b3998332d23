"""Works out the values that an ended run counts by, where they are not simply the last that it recorded."""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sweeper.model import State
from sweeper.store import jsonl
from sweeper.store.folder import Folder
from sweeper.store.series import curves
from sweeper.store.series.adding import MetricSettings
from sweeper.store.series.columns import Column, Table
from sweeper.store.series.derived import Derived

if TYPE_CHECKING:
    from sweeper.store.remaining import RunResult

READS = {"metric", "patterns", "metric_files"}
_WORDS = {"min": "lowest", "max": "highest", "mean": "mean", "first": "first"}


class Finals:
    """Applies the `READS` settings to runs. It reads a run's curve only if it must, and only once."""

    def __init__(self, folder: Folder, settings: Mapping[str, Any]) -> None:
        self._folder, self._metric = folder, settings.get("metric") or {}
        self._derived = Derived(folder, MetricSettings.of(settings))
        self.name: str | None = self._metric.get("name")
        self._known: dict[tuple[str, str, float | None], dict[str, Any]] = {}

    def of(self, result: "RunResult") -> "RunResult":
        """Return the result with the metrics that it is ranked by, and its length if that was not asked for."""
        if result.state not in (State.DONE, State.PRUNED) or not result.attempts:
            return result
        key = (result.id, result.attempts[-1].name, result.run.extent)
        if key not in self._known:
            again = self._read_again(result)
            self._known[key] = again | self._changes(replace(result, **again) if again else result)
        return replace(result, **self._known[key]) if self._known[key] else result

    def table(
        self, run_id: str, attempts: Sequence[str], followed: dict[Path, curves.Rows] | None = None
    ) -> Table:
        """Return a run's curves, as the settings read them."""
        derived = self._derived.of(run_id, attempts)
        return curves.table(self._folder, run_id, attempts, self.name, derived, followed)

    def progress(self, run_id: str, attempts: Sequence[str]) -> curves.Progress:
        """Return the progress of a run's last attempt to have any, as the settings read it."""
        derived, found = self._derived.of(run_id, attempts), curves.Progress()
        for name in reversed(attempts):
            found = curves.progress(
                self._folder.attempt(run_id, name),
                self.name,
                derived.attempt(run_id, name) if derived else None,
            )
            if found.step is not None or found.latest:
                break
        return found

    def sources(self, run_id: str, attempts: Sequence[str]) -> dict[str, str]:
        """Return the source of each of a run's metrics."""
        found: dict[str, str] = self._reading(run_id, attempts).get("sources", {})
        return found or self.progress(run_id, attempts).sources

    def _reading(self, run_id: str, attempts: Sequence[str]) -> jsonl.Record:
        folder = self._derived.of(run_id, attempts) or self._folder
        return jsonl.read_json(folder.attempt(run_id, attempts[-1]).reading) or {}

    def _read_again(self, result: "RunResult") -> dict[str, Any]:
        attempts = [one.name for one in result.attempts]
        if not self._derived.of(result.id, attempts, result.metrics):
            return {}
        record = self._reading(result.id, attempts)
        return {"step": record.get("step"), "metrics": record.get("metrics", {})}

    def so_far(self, run_id: str, attempts: Sequence[str]) -> list[tuple[int, float]]:
        """Return, for each step with the metric, the value that the run would count by if it ended there."""
        assert self.name
        columns = self.table(run_id, attempts).columns
        source, kind = self._rule(columns, self._declared(run_id, attempts))
        column = columns.get(source, Column()).numbers()
        return list(zip(column.steps, _running(column.values, kind, self._window), strict=True))

    @property
    def _window(self) -> int:
        return int(self._metric.get("window") or 1)

    def _rule(self, names: Iterable[str], declared: Mapping[str, list[str]]) -> tuple[str, str]:
        """Return the column that the sweep's metric comes from, and which of its values counts."""
        assert self.name
        if self.name not in names and (source := curves.plain_name(self.name)) != self.name:
            return source, self.name.rpartition(".")[2]
        best = "max" if self._metric["goal"] == "maximize" else "min"
        if stated := self._metric.get("summary"):
            return self.name, best if stated == "best" else "last"
        kinds = _kinds(self.name, declared)
        return self.name, best if {best, "best"} & set(kinds) else "mean" if kinds == ["mean"] else "last"

    def _declared(self, run_id: str, attempts: Sequence[str]) -> dict[str, list[str]]:
        """Return the summaries that the script asked for with W&B's `define_metric`, by name or pattern."""
        lines = (line for name in attempts for line in jsonl.read(self._folder.attempt(run_id, name).wandb))
        return {line["summary"]: line["kinds"] for line in lines if "summary" in line}

    def _changes(self, result: "RunResult") -> dict[str, Any]:
        attempts, asked, ran = (
            [one.name for one in result.attempts],
            result.run.extent,
            result.attempts[-1].extent,
        )
        declared, metrics = self._declared(result.id, attempts), dict(result.metrics)
        is_longer = result.state is State.DONE and asked is not None and ran is not None and ran > asked
        is_plain = not self.name or (self.name in metrics and self._rule(metrics, {})[1] == "last")
        if is_plain and self._window == 1 and not declared and not is_longer:
            return {}
        table = self.table(result.id, attempts)
        changes: dict[str, Any] = {}
        if is_longer:
            changes["length"] = ran
            # Only if the loop has a step for each unit of the length is it known where the shorter run ends.
            if curves.progress(self._folder.attempt(result.id, attempts[-1])).total_steps == ran:
                cut = table.before(asked or 0)
                latest = {name: column.values[-1] for name, column in cut.columns.items()}
                if latest and (not self.name or self._rule(latest, {})[0] in latest):
                    table, metrics, changes = cut, latest, {"cut_from": ran, "step": cut.steps[-1]}

        def values(name: str) -> Sequence[float]:
            returned = [metrics[name]] if isinstance(metrics.get(name), int | float) else []
            return table.columns.get(name, Column()).numbers().values or returned

        derived: dict[str, float] = {}
        for name in sorted(table.columns) if declared else ():
            for kind in _kinds(name, declared):
                if kind in curves.SUMMARIES and (found := values(name)):
                    derived[f"{name}.{kind}"] = deque(_running(found, kind, 1), 1)[0]
        if self.name:
            source, kind = self._rule({*metrics, *table.columns}, declared)
            is_last = kind == "last" and self._window == 1
            if (found := values(source)) and not (is_last and self.name in metrics):
                derived[self.name] = deque(_running(found, kind, self._window), 1)[0]
                changes["summary"] = _in_words(kind if source == self.name else "last", self._window)
        return changes | {"metrics": metrics | derived}


def _kinds(name: str, declared: Mapping[str, list[str]]) -> list[str]:
    return declared.get(name) or next(
        (kinds for glob, kinds in declared.items() if fnmatchcase(name, glob)), []
    )


def _running(values: Sequence[float], kind: str, window: int) -> Iterator[float]:
    """Yield the summary of the values so far, after each of them.

    It is taken over the means of `window` values. Until there are that many, it is the mean of those there are.
    """
    if window > 1:
        means = [
            sum(values[max(0, end - window) : end]) / min(end, window) for end in range(1, len(values) + 1)
        ]
        yield from means[: window - 1]
        values = means[window - 1 :]
    if kind in ("min", "max"):
        pick = min if kind == "min" else max
        yield from accumulate(values, lambda best, new: pick(filter(math.isfinite, (best, new)), default=new))
    elif kind == "mean":
        yield from (total / count for count, total in enumerate(accumulate(values), 1))
    else:
        yield from (values[0] if kind == "first" else value for value in values)


def _in_words(kind: str, window: int) -> str:
    if window == 1:
        return _WORDS.get(kind, "")
    return f"{_WORDS[kind]} mean of {window}" if kind in _WORDS else f"mean of the last {window}"
