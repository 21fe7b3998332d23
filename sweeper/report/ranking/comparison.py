"""Sets several sweeps side by side: their runs as those of one sweep, and what differs between them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

from sweeper.errors import SweeperError
from sweeper.nested import flatten
from sweeper.report.environment import Environments, read_environments
from sweeper.report.figures.series import Curves, read_curves
from sweeper.report.notices import footnote, notices
from sweeper.report.ranking.evidence import Standing, obstacles, standing
from sweeper.report.ranking.leaderboard import Config, Ranking, metric_names, ranked
from sweeper.report.values import distinct, key, shorten, show
from sweeper.store import key_contents
from sweeper.store.cost import Cost
from sweeper.store.jsonl import Record
from sweeper.store.results import Results, RunResult
from sweeper.store.schema import StoredMetric, StoredSettings
from sweeper.store.series.columns import Table
from sweeper.store.versions import Version

_SETTINGS = ("entry", "command", "prepare", "metric", "repeat", "identity", "search", "early_stop")
_MOST_VALUES = 8


@dataclass(frozen=True)
class Difference:
    kind: str  # config, setting, code, package or machine
    name: str
    values: list[str]  # one for each sweep


class Comparison:
    """Holds the runs of several sweeps, with the sweep as their first axis. Their ids start with its number."""

    def __init__(self, sweeps: Sequence[Results]) -> None:
        if len({one.folder.path.resolve() for one in sweeps}) < len(sweeps):
            raise SweeperError("The same sweep is named twice. Name each of those to compare once.")
        stated, goal_from = _agreed_metric(sweeps)
        self._as_stated = sweeps
        sweeps = [
            one if one.settings.get("metric") == stated else Results(one.folder, one.all, metric=stated)
            for one in sweeps
        ]
        self.sweeps, self.names = sweeps, [one.folder.name for one in sweeps]
        self.environments = [read_environments(one) for one in sweeps]
        swept = list(dict.fromkeys(axis for one in sweeps for axis in one.axes))
        self.axis = "sweep"
        while self.axis in swept:
            self.axis += "_"
        self.axes = [self.axis, *swept]
        repeats = {one.settings.get("repeat") for one in sweeps}
        agreed = {"metric": stated, "repeat": repeats.pop() if len(repeats) == 1 else None}
        self.settings = cast(StoredSettings, {**sweeps[0].settings, **agreed})
        self.grid: Record = {"space": any(one.grid.get("space") for one in sweeps)} | goal_from
        self.cost = Cost([period for one in sweeps for period in one.cost.periods])
        self.runs: list[RunResult] = []
        self._origins: dict[str, tuple[Results, RunResult]] = {}
        for number, (name, results) in enumerate(zip(self.names, sweeps, strict=True), 1):
            for one in results.runs:
                run_id, values = f"{number}:{one.id}", _values(one)
                params = {self.axis: name} | {axis: values.get(axis) for axis in swept}
                self.runs.append(replace(one, run=replace(one.run, id=run_id, params=params)))
                self._origins[run_id] = results, one
                self.cost.by_run[run_id] = results.cost.by_run[one.id]

    def table(self, run: RunResult) -> Table:
        results, own = self._origins[run.id]
        return results.table(own)

    def versions(self, run: RunResult) -> list[tuple[float, Version]]:
        results, own = self._origins[run.id]
        return results.versions(own)

    def sources(self, run: RunResult) -> dict[str, str]:
        results, own = self._origins[run.id]
        return results.sources(own)

    def read_curves(self) -> Curves:
        each = enumerate(map(read_curves, self.sweeps), 1)
        return {f"{number}:{run_id}": curve for number, own in each for run_id, curve in own.items()}

    def leaders(self, ranking: Ranking) -> list[Config]:
        """Return the best config of each sweep that has one, best first."""
        found: dict[str, Config] = {}
        for config in ranking.configs:
            if config.count and not config.not_finite:
                found.setdefault(config.params[self.axis], config)
        return list(found.values())

    def verdict(self, ranking: Ranking) -> str:
        """Say whether the best sweep is really better. That takes beating every config of the other."""
        valued = [config for config in ranking.configs if config.count and not config.not_finite]
        leaders, said = self.leaders(ranking), []
        for leader in leaders[1:]:
            first, other = leaders[0].params[self.axis], leader.params[self.axis]
            rivals = [config for config in valued if config.params[self.axis] == other]
            found = {standing(ranking, leaders[0], rival, len(valued) - 1) for rival in rivals}
            if found == {Standing.WORSE}:
                said.append(f"At 95% confidence, the best of {first} is better than all of {other}.")
            elif Standing.CLOSE in found:
                said.append(f"At 95% confidence, {first} cannot be told from {other}.")
            elif Standing.TIED in found:
                said.append(f"The best of {first} and of {other} have identical results.")
            elif Standing.UNLIKE in found:
                reasons = dict.fromkeys(
                    one for rival in rivals for one in obstacles(ranking, leaders[0], rival)
                )
                said.append(
                    f"No verdict on {first} against {other}: their results differ in {' or '.join(reasons)}."
                )
            elif Standing.NO_GOAL in found:
                said.append(f"A verdict on {first} against {other} needs sweeper.metric.goal.")
            else:
                few = "Too few runs" if Standing.UNKNOWN in found else "No spread between repeats"
                said.append(f"{few} to say whether {first} is really better than {other}.")
        return " ".join(said)

    def notices(self, ranking: Ranking) -> list[str]:
        """Return what makes the comparison unfair, and then each sweep's own notices."""
        found = []
        own = [ranked(one, ranking.metric) for one in self._as_stated]
        if len({one.title for one in own}) > 1:
            titles = (f"{one.title} in {name}" for one, name in zip(own, self.names, strict=True))
            found.append(
                f"The sweeps count the metric differently: {', '.join(titles)}. Here it is {ranking.title}."
            )
        if len({one.goal for one in own if not one.guessed}) > 1:
            found.append(
                f"The sweeps have opposite goals. They are ranked to {ranking.goal} {ranking.metric}."
            )
        if len({one.settings.get("repeat") for one in self.sweeps}) > 1:
            found.append("The sweeps differ in sweeper.repeat, so nothing is averaged.")
        for name, results, one, used in zip(self.names, self.sweeps, own, self.environments, strict=True):
            if metric_names(results) or results.state != "finished":
                found += [f"{name}: {notice}" for notice in notices(results, one, used)]
            else:
                found.append(f"{name}: No run has logged a number.")
        return found

    def footnote(self) -> str:
        notes = zip(self.names, map(footnote, self.sweeps, self.environments), strict=True)
        return " ".join(f"{name}: {note}" for name, note in notes if note)

    def differences(self) -> list[Difference]:
        """Return each key, setting, file, package and GPU that is not the same in all the sweeps."""
        facts = []
        for results, used in zip(self.sweeps, self.environments, strict=True):
            own: dict[tuple[str, str], list[Any]] = {}
            for kind, name, value in _facts(results, used):
                own.setdefault((kind, name), []).append(value)
            facts.append({place: distinct(values) for place, values in own.items()})
        kinds = [{kind for kind, _ in own} | {"setting"} for own in facts]
        recorded = set.intersection(*kinds) | {"config"}
        order = ["config", "setting", "code", "package", "machine"]
        found = []
        for kind, name in dict.fromkeys(place for own in facts for place in own):
            each = [own.get((kind, name), []) for own in facts]
            if kind in recorded and len({frozenset(map(key, values)) for values in each}) > 1:
                found.append(
                    Difference(kind, name, [_listed(key_contents.hidden(one, name)) for one in each])
                )
        if "code" not in recorded and any("code" in own for own in kinds):
            found.append(
                Difference("code", "files", ["recorded" if "code" in k else "unknown" for k in kinds])
            )
        return sorted(found, key=lambda one: order.index(one.kind))


def _agreed_metric(sweeps: Sequence[Results]) -> tuple[StoredMetric | None, Record]:
    """Return the one rule that all the sweeps are counted by, and where its goal is from.

    It is for the first metric that any of them names, and is the first rule that says which value counts.
    """
    stated = [(metric, one.grid) for one in sweeps if (metric := one.grid["settings"].get("metric"))]
    if not stated:
        return None, {}
    rules = (one for one, _ in stated if one["name"] == stated[0][0]["name"])
    rule = next((one for one in rules if one.get("summary") or one.get("window", 1) > 1), stated[0][0])
    first, grid = stated[0]
    return rule | {"goal": first["goal"]}, {key: grid[key] for key in grid.keys() & {"goal_from"}}


def _values(run: RunResult) -> dict[str, Any]:
    return flatten(run.run.config_and_env) | run.run.params


def _facts(results: Results, used: Environments) -> Iterator[tuple[str, str, Any]]:
    for run in results.runs:
        yield from (("config", name, value) for name, value in _values(run).items())
    settings: Record = results.grid["settings"]
    for name, value in flatten({name: settings.get(name) for name in _SETTINGS}).items():
        # Older folders have no window.
        if value not in (None, [], {}) and (name, value) != ("metric.window", 1):
            yield "setting", f"sweeper.{name}", value
    for version in used.code.values():
        if version.get("commit"):
            yield "code", "commit", version["commit"][:12] + " with changes" * bool(version.get("dirty"))
        for name, checksum in (version.get("files", {}) | version.get("inputs", {})).items():
            yield "code", name, checksum
    for seen in {one for run in results.runs for _, one in results.versions(run)}:
        yield from (("code", *pair) for pair in sorted(seen.files) if pair[0] in used.differences.inputs)
    for packages in used.packages.values():
        yield from (("package", name, version) for name, version in packages.items())
    for attempt in used.attempts:
        for name, field in (("GPU", "card"), ("driver", "driver"), ("Python", "python")):
            if attempt.get(field):
                yield "machine", name, attempt[field]


def _listed(values: list[Any]) -> str:
    if len(values) > _MOST_VALUES:
        return shorten(f"{len(values):,} values, {show(values[0])} to {show(values[-1])}", 120)
    return shorten(", ".join(map(show, values)), 120) or "–"
