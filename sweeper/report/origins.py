"""Says what was read from a run and from where, and what to set when a sweep has nothing to be ranked by."""

import os
import re
import shlex
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from sweeper.formatting import and_more, listed
from sweeper.metrics import names
from sweeper.metrics.printed import COLOUR
from sweeper.model import State
from sweeper.report.ranking.choice import choose, ranked_name
from sweeper.report.values import shorten
from sweeper.store import jsonl
from sweeper.store.results import Results, RunResult
from sweeper.store.series.adding import FILES, LOGGED, MLFLOW, PRINTED, TENSORBOARD, plain_name
from sweeper.store.series.curves import Progress

_TITLES = {LOGGED: "logged", TENSORBOARD: "TensorBoard", MLFLOW: "MLflow", PRINTED: "printed"}
_TAIL_BYTES = 1 << 20
_MOST_SHOWN = 8


@dataclass(frozen=True)
class FoundMetric:
    name: str
    source: str  # logged, tensorboard, mlflow, files or printed
    last: Any
    file: str = (
        ""  # for `files`: a path within run_dir, or else one that starts with ./ for the project, or /
    )

    @property
    def origin(self) -> str:
        return _TITLES.get(self.source) or self.file


@dataclass(frozen=True)
class Findings:
    metrics: list[FoundMetric]
    step: str  # what gave the step, in words; empty if nothing did
    files: list[str]  # those that the run wrote: absolute, or within the project; run_dir's are absolute too
    passed_over: list[str]  # its tables that have numbers, and give no metric its last value


@dataclass(frozen=True)
class MetricCandidate:
    name: str
    sample: str  # the last line of output that has it, or else where it was recorded and its value
    setting: str  # the overrides that rank by it, ready for a shell


@dataclass(frozen=True)
class Problem:
    text: str
    lines: list[str] = field(default_factory=list)  # what to add


def findings(results: Results, run: RunResult) -> Findings:
    """Return a run's metrics with their sources and last values, what gave its step, and the files that it wrote."""
    progress = results.finals.progress(run.id, [attempt.name for attempt in run.attempts])
    metrics = []
    for name, value in run.metrics.items():
        own = name if name in progress.sources else plain_name(name)
        source = progress.sources.get(own, LOGGED)
        file = progress.writers.get(own, "") if source == FILES else ""
        metrics.append(FoundMetric(name, source, progress.latest.get(name, value), file))
    attempts = [results.attempt_dir(attempt) for attempt in run.attempts]
    tables = {
        line["file"]: None for one in attempts for _, line in jsonl.lines_with("file", one.file_rows, 0, None)
    }
    run_dir = results.folder.run_dir(run.id)
    files = sorted(os.path.join(folder, name) for folder, _, found in os.walk(run_dir) for name in found)
    files += [line["path"] for one in attempts for line in jsonl.read(one.written) if "path" in line]
    files += [name.removeprefix("./") for name in tables if name.startswith(("./", "/"))]
    used = set(progress.writers.values())
    unused = [name for name in tables if name not in used]
    first = ranked_name(results)
    metrics.sort(key=lambda one: one.name != first)
    return Findings(metrics, _step(progress, metrics), list(dict.fromkeys(files)), unused)


def _step(progress: Progress, metrics: list[FoundMetric]) -> str:
    if progress.step is None:
        return ""
    if progress.total_steps is not None:
        return "sweeper.steps"
    place = next((one.origin for one in metrics if one.source == progress.lead), progress.lead)
    if progress.lead in (FILES, PRINTED):
        place = "the output" if progress.lead == PRINTED else place
        return (
            f"the {progress.counter} in {place}" if progress.counter else f"a count of the reports in {place}"
        )
    return "the logged step" if progress.lead == LOGGED else f"{place}'s step"


def candidates(results: Results) -> list[MetricCandidate]:
    """Return the metrics that a sweep could be ranked by. There are none if it can be ranked by a guess."""
    found: list[MetricCandidate] = []
    origins: dict[str, dict[str, FoundMetric]] = {}
    for name in choose(results).candidates:
        run = next(run for run in results.runs if name in run.metrics)
        if run.id not in origins:
            origins[run.id] = {one.name: one for one in findings(results, run).metrics}
        metric = origins[run.id][name]
        line = _sample(results, run, metric) if metric.source == PRINTED and len(found) < _MOST_SHOWN else ""
        found.append(MetricCandidate(name, line or f"{metric.origin}: {metric.last}", setting(name)))
    return found


def setting(name: str, present_goal: str = "minimize") -> str:
    """Return the overrides that rank by a metric, in a sweep that has `present_goal` now."""
    goal = names.goal(name)
    return name_setting(name) + (f" sweeper.metric.goal={goal}" if goal and goal != present_goal else "")


def name_setting(name: str) -> str:
    return override("metric.name", name)


def override(key: str, value: str | list[str]) -> str:
    """Return the override of a setting, ready for a shell. Text that Hydra would misread is quoted."""

    def word(text: str) -> str:
        is_plain = re.sub("[-/.@]", "_", text).isidentifier()
        return text if is_plain else '"' + text.replace('"', '\\"') + '"'

    typed = word(value) if isinstance(value, str) else f"[{','.join(map(word, value))}]"
    return shlex.quote(f"sweeper.{key}={typed}")


def _sample(results: Results, run: RunResult, metric: FoundMetric) -> str:
    """Return the last line of a run's output that has the most words of a metric's name."""
    data = b""
    with suppress(OSError), open(results.attempt_dir(run.attempts[-1]).output, "rb") as file:
        file.seek(max(0, file.seek(0, 2) - _TAIL_BYTES))
        data = file.read()
    wanted = names.words(metric.name)
    lines = [
        line
        for line in COLOUR.sub("", data.decode(errors="replace")).splitlines()
        if any(map(str.isdigit, line))
    ]
    best = max(reversed(lines), key=lambda line: sum(word in line.lower() for word in wanted), default="")
    return shorten(" ".join(best.split()), 160)


def why_nothing_is_ranked(results: Results) -> list[str]:
    """Return what to tell the user of a sweep that has a finished run, names no metric and has none to guess."""
    done = next((run for run in results.runs if run.state is State.DONE), None)
    if not done or results.settings.get("metric") or choose(results).metric:
        return []
    if not (found := candidates(results)):
        unused = findings(results, done).passed_over
        files = f" Numbers in {listed(unused, 3)} were passed over." if unused else ""
        return [
            f"No metric was found in run {done.label}.{files} Name a file in sweeper.metric_files, or a printed "
            "form in sweeper.patterns: either also reads the finished runs. Or log, print or return a number."
        ]
    lines = [f"  {one.setting}  ({one.sample})" for one in found[:_MOST_SHOWN]]
    more = [f"  {and_more(len(found) - _MOST_SHOWN)}"] if len(found) > _MOST_SHOWN else []
    if any(not names.goal(one.name) for one in found[:_MOST_SHOWN]):
        more.append("If higher is better, the line must have sweeper.metric.goal=maximize.")
    return [
        "Nothing is ranked, as no one number is clearly the result. Run it again with one of:",
        *lines,
        *more,
    ]
