"""Builds the page's tables and lists: configs, runs, cost lines, failures and environments."""

import math
import os
import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sweeper.formatting import dollars
from sweeper.model import State
from sweeper.report.environment import Environments
from sweeper.report.ranking.evidence import Standing, interval
from sweeper.report.ranking.leaderboard import Config, Ranking, final_value, metric_names, summarize
from sweeper.report.ranking.source import Source
from sweeper.report.values import is_number, shorten, show, show_number, show_params
from sweeper.store.cost import PICO, TITLES, Cost
from sweeper.store.folder import Folder
from sweeper.store.results import Results

MAX_ROWS = 1000
_MAX_METRICS = 6
_MAX_FAILURES = 50
_LAST_LINES = 20
_LOG_BYTES, _LINE_BYTES = 1 << 22, 2000
# A traceback or a warning quotes the line that it is about, and the report holds no source text.
_QUOTED_SOURCE = re.compile(
    r'(?m)^(.*File ".*", line \d+.*\n|.*:\d+: \w*Warning: .*\n)(?:(?:\[rank\d+\]: )?(?! *File ")  .*\n)+'
)
_TERMINAL_CODES = re.compile(
    r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(\x07|\x1b\\)|[\x00-\x08\x0b\x0c\x0e-\x1f]"
)


@dataclass(frozen=True)
class Cell:
    text: str
    number: float | None = None  # what it sorts by. Cells without one come last, either way


@dataclass(frozen=True)
class Listing:
    header: list[str]
    rows: list[list[Cell]]
    total: int  # rows that there would be without the limit
    run_ids: list[str] = field(default_factory=list)  # the run that each row opens on the live page


def config_listing(results: Source, ranking: Ranking, standings: list[Standing], most: int) -> Listing:
    metrics = _metrics(results, ranking)
    axes = [axis for axis in results.axes if axis not in ranking.repeats]
    repeated = any(config.count > 1 for config in ranking.configs)
    lengths = len({config.steps for config in ranking.configs if config.steps}) > 1
    rows = [
        [
            Cell(str(rank), rank) if config.count else Cell("–"),
            *(_param(config.params[axis]) if config.has(axis) else Cell("–") for axis in axes),
            Cell(_coverage(config), config.count),
            *[_number(config.steps)] * lengths,
            *(_mean(summarize(config.params, config.runs, name), config) for name in metrics[:1]),
            *(_evidence(config, standings[rank - 1]) if repeated else ()),
            *(_mean(summarize(config.params, config.runs, name), config) for name in metrics[1:]),
            *_usd(results, sum(results.cost.run_usd(run.id) for run in config.runs)),
        ]
        for rank, config in enumerate(ranking.configs[:most], 1)
    ]
    figures = [*metrics[:1], *["95% interval", "against the best"] * repeated, *metrics[1:]]
    header = ["rank", *axes, "runs", *["steps"] * lengths, *figures, *["cost"] * bool(results.cost.bill)]
    return Listing(
        header, rows, len(ranking.configs), [config.runs[0].id for config in ranking.configs[:most]]
    )


def run_listing(results: Source, ranking: Ranking, most: int) -> Listing:
    metrics = _metrics(results, ranking)
    runs = [run for config in ranking.configs for run in config.runs]
    gpu_seconds = results.cost.gpu_seconds
    rows = [
        [
            Cell(run.id),
            Cell(", ".join([run.state, *ranking.basis.marks(run), *["left the grid"] * (not run.in_grid)])),
            *(_param(run.run.params[axis]) if axis in run.run.params else Cell("–") for axis in results.axes),
            *(_number(final_value(run, name)) for name in metrics),
            Cell("–") if run.step is None else Cell(f"{run.step:,}", run.step),
            _number(len(run.attempts)),
            *[_number(gpu_seconds.get(run.id, 0))] * bool(gpu_seconds),
            *_usd(results, results.cost.run_usd(run.id)),
        ]
        for run in runs[:most]
    ]
    spent = ["GPU-seconds"] * bool(gpu_seconds) + ["cost"] * bool(results.cost.bill)
    header = ["run", "state", *results.axes, *metrics, "last step", "attempts", *spent]
    return Listing(header, rows, len(runs), [run.id for run in runs[:most]])


def _metrics(results: Source, ranking: Ranking) -> list[str]:
    return sorted(
        metric_names(results), key=lambda name: (name != ranking.metric, name not in ranking.goals.names)
    )[:_MAX_METRICS]


def _param(value: Any) -> Cell:
    return Cell(shorten(show(value), 80), value if is_number(value) else None)


def _number(value: float | None) -> Cell:
    return Cell(show_number(value), value if value is not None and math.isfinite(value) else None)


def _mean(config: Config, ranked: Config) -> Cell:
    return Cell(config.beside(ranked), config.mean if config.count and not config.not_finite else None)


def _evidence(config: Config, standing: Standing) -> list[Cell]:
    ends = interval(config)
    return [Cell(config.span(ends), ends[0] if ends else None), Cell(standing.value or "–")]


def _coverage(config: Config) -> str:
    count = f"{config.count} of {len(config.runs)}" if config.caveat else str(config.count)
    return count + (f": {config.note}" if config.note else "") + (" (older)" if config.older else "")


def _usd(results: Source, usd: float) -> list[Cell]:
    return [Cell(dollars(usd), usd)] if results.cost.bill else []


def cost_lines(cost: Cost) -> list[tuple[str, str, float]]:
    """Return the name, dollars and share of each line, then of the bill. The dollars add up as shown."""
    digits = 2 if cost.usd >= 0.1 else 4
    unit = PICO // 10**digits
    bill = round(round(cost.usd, digits) * 10**digits)
    units = {line: amount // unit for line, amount in cost.lines.items()}
    for line in sorted(units, key=lambda line: -(cost.lines[line] % unit))[: bill - sum(units.values())]:
        units[line] += 1
    rows = [(TITLES[line], units[line], cost.lines[line]) for line in units] + [("Total", bill, cost.bill)]
    return [(name, f"${n / 10**digits:,.{digits}f}", exact / (cost.bill or 1)) for name, n, exact in rows]


@dataclass(frozen=True)
class Failure:
    run_id: str
    label: str
    reason: str
    message: str
    output: str


def failures(results: Results) -> tuple[list[Failure], int]:
    """Return the failures to show, with as many different messages as fit, and how many there are in all."""
    failed = [run for run in results.runs if run.state is State.FAILED]
    seen: Counter[str] = Counter()
    repeats = {}
    for run in failed:
        repeats[run.id] = seen[run.attempts[-1].message]
        seen[run.attempts[-1].message] += 1
    shown = []
    for run in sorted(failed, key=lambda run: repeats[run.id])[:_MAX_FAILURES]:
        last = run.attempts[-1]
        label = shorten(show_params(run.run.params), 160) or run.id
        reason = (last.reason or "failed").replace("_", " ")
        output = last_lines(results.folder, results.attempt_dir(last).output, _LAST_LINES, quotes=False)
        shown.append(Failure(run.id, label, reason, shorten(last.message, 400), output))
    return shown, len(failed)


def last_lines(folder: Folder, log: Path, most: int, quotes: bool) -> str:
    """Return the end of a log as a terminal would show it. `quotes` keeps the source lines of tracebacks."""
    if not is_file_of(folder, log):
        return ""
    try:
        with open(log, "rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - _LOG_BYTES))
            lines = file.read().rstrip().rsplit(b"\n", 2 * most)[-2 * most :]  # some may be quoted source
    except OSError:
        return ""
    # A progress bar redraws its line after each carriage return; a terminal shows the last.
    shown = (line.rstrip(b"\r").rpartition(b"\r")[2][-_LINE_BYTES:] for line in lines)
    text = _TERMINAL_CODES.sub("", b"\n".join(shown).decode(errors="replace")) + "\n"
    text = text if quotes else _QUOTED_SOURCE.sub(r"\1", text)
    return "\n".join(text.rstrip().split("\n")[-most:])


def is_file_of(folder: Folder, path: Path) -> bool:
    """Say whether a path leads to an ordinary file within the sweep's folder, wherever its links point."""
    return os.path.isfile(path) and path.resolve().is_relative_to(folder.path.resolve())


def environment_listing(environments: Environments) -> Listing:
    """Return a table with a row for each different environment."""
    fields = ("host", "card", "driver", "platform", "python", "sweeper", "code", "packages")
    known = [name for name in fields if any(attempt.get(name) for attempt in environments.attempts)]
    counts = Counter(tuple(str(a.get(name) or "–") for name in known) for a in environments.attempts if known)
    rows = [[Cell(f"{count:,}", count), *map(Cell, values)] for values, count in counts.most_common(MAX_ROWS)]
    return Listing(["attempts", *known], rows, len(counts))
