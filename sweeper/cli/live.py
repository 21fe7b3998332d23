"""The live view. It only reads the sweep folder, so it is the same for a sweep here and a mirrored one."""

import time
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from rich.cells import cell_len
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from sweeper.app.progress import is_over, run_share_done, running_runs, share_done, time_left
from sweeper.cli.leaders import Leaders, leaders
from sweeper.cli.status import metric_order, tally
from sweeper.cli.terminal import STYLES, number, one_line, say
from sweeper.formatting import and_more, count, dollars, duration, listed
from sweeper.model import GIB, State
from sweeper.report.notices import fault
from sweeper.report.origins import why_nothing_is_ranked
from sweeper.report.ranking.leaderboard import ranked
from sweeper.store.folder import Folder
from sweeper.store.results import Results, RunResult

_PLAIN_EVERY_S = 30
_SOON_S = 30  # what the summary will say within this time is left to the summary
_MOST_GPUS, _MOST_BEST, _MOST_RUNS = 8, 5, 20
# A large sweep is read and ranked less often, to leave the cores to its runs.
_REST_PER_LOOK, _REST_PER_RANKING = 30, 50


class BestSoFar:
    """Keeps the top of a running sweep's ranking. It ranks again only when there is news."""

    def __init__(self) -> None:
        self.metric: str | None = None  # stated or guessed
        self.leaders: Leaders | None = None
        self._basis: object = None
        self._due_at = 0.0

    def update(self, results: Results) -> float:
        """Take in a new look at the sweep, and return how many seconds that took."""
        began, cpu_before_s = time.monotonic(), time.thread_time()
        if began < self._due_at:
            return 0.0
        states = [(run.state, len(run.attempts)) for run in results.runs]
        basis = results.grid_file, states, {name for run in results.runs for name in run.metrics}
        if basis != self._basis:
            self._basis, ranking = basis, ranked(results)
            self.metric, self.leaders = ranking.metric, leaders(ranking) if ranking.metric else None
        self._due_at = began + _REST_PER_RANKING * (time.thread_time() - cpu_before_s)
        return time.monotonic() - began


class Watcher:
    """Shows what happens from now on."""

    def __init__(self, out: Console, folder: Folder) -> None:
        self._out = out
        self.results = Results(folder)
        history = self.results.history
        session = history.session if self.results.running and not self.results.alive[-1].start else None
        self._told: set[str] = set()
        self._notes = sum(not session or note.session != session.name for note in history.notes)
        self._ended = {run.id for run in self.results.runs if is_over(run)}
        self._said_at, self._said_doing = time.monotonic(), ""
        self._checked, self._faults = set(self._ended), {""}
        self._first_done_at: float | None = None
        self._has_explained = False
        self._best = BestSoFar()

    def watch(self, until: Callable[[Results], bool], footer: Callable[[Results], str] | None) -> Results:
        """Watch until the condition holds. Without a `footer` the view is left out, and the notes are still printed."""
        live = Live(console=self._out, auto_refresh=False, transient=True)
        with live if self._out.is_interactive and footer else nullcontext():
            while True:
                over = until(self.results)  # asked first, so that the last look sees everything
                began = time.monotonic()
                self.results = Results(self.results.folder, since=self.results)
                began += self._best.update(self.results) if footer else 0.0
                self._show(live, footer)
                if over:
                    return self.results
                resume_at = began + max(0.25, _REST_PER_LOOK * (time.monotonic() - began))
                while time.monotonic() < resume_at and not until(self.results):
                    time.sleep(0.05)

    def _show(self, live: Live, describe: Callable[[Results], str] | None) -> None:
        results = self.results
        for note in results.history.notes[self._notes :]:
            if note.text not in self._told:
                say(self._out, note.text, STYLES.get(note.level))
            if results.history.sessions[note.session].start:  # each worker says much the same
                self._told.add(note.text)
        self._notes = len(results.history.notes)
        footer = describe(results) if describe else ""
        if self._out.is_interactive:
            live.update(view(results, self._out.width, self._out.height, footer, self._best), refresh=True)
        else:
            self._print_lines(results, footer)
        if metric := results.settings["metric"]:
            self._check_metric(results, metric["name"])
        elif not self._has_explained and any(run.state is State.DONE for run in results.runs):
            self._explain(results)

    def _explain(self, results: Results) -> None:
        """Say why nothing is ranked, if that is so, once it is clear that the summary is a while away."""
        self._first_done_at = self._first_done_at or time.monotonic()
        wait_s = time.monotonic() - self._first_done_at + (results.live.get("seconds_left") or 0)
        if results.state == "running" and wait_s > _SOON_S:
            self._has_explained = True
            for line in why_nothing_is_ranked(results):
                say(self._out, one_line(line), "yellow")

    def _check_metric(self, results: Results, metric: str) -> None:
        """Warn at the first run that finishes without the metric, and at the first in which it is not finite."""
        for run in results.runs:
            if run.state is not State.DONE or run.id in self._checked:
                continue
            self._checked.add(run.id)
            if (what := fault(run, metric)) in self._faults:
                continue
            self._faults.add(what)
            text = f"{metric} is {what} in run {run.label}."
            if what == "missing" and (names := metric_order(None, run.metrics)):
                text += f" It has {listed(names, 20)}: set sweeper.metric.name to one of those."
            elif what == "missing":
                text += " Log, print or return it, or set sweeper.metric_files or sweeper.patterns."
            say(self._out, one_line(text), "yellow")

    def _print_lines(self, results: Results, footer: str) -> None:
        for run in results.runs:
            if not is_over(run):
                self._ended.discard(run.id)
            elif run.id not in self._ended:
                self._ended.add(run.id)
                metrics = _metrics(self._best.metric, run)
                line = f"[{len(self._ended)}/{results.expected}] {run.state}: {run.label}  {metrics}"
                print(one_line(line).rstrip(), file=self._out.file, flush=True)
        doing = results.live.get("doing") or ""
        # This leaves out the time and the output of a `prepare`, which keep changing.
        activity = doing.partition(") for ")[0]
        if doing and activity not in (self._said_doing, "Starting"):
            say(self._out, doing)
        self._said_doing = activity
        if results.running and time.monotonic() - self._said_at > _PLAIN_EVERY_S:
            self._said_at = time.monotonic()
            say(self._out, " · ".join(filter(None, [_overall(results), footer.partition("\n")[0]])))
            if (best := self._best.leaders) and best.rows:
                heading, first = _best(best, 2, self._out.width)
                say(self._out, f"{heading.plain}:{first.plain[1:]}")


def view(
    results: Results, width: int, height: int, footer: str = "", so_far: BestSoFar | None = None
) -> RenderableType:
    stated = metric["name"] if (metric := results.settings["metric"]) else None
    first_metric, best = (so_far.metric, so_far.leaders) if so_far else (stated, None)
    live = results.live.get("attempts", {})
    running = running_runs(results)
    done = share_done(results)
    top = Table.grid(padding=(0, 1), expand=True)
    top.add_column(no_wrap=True, max_width=width // 2)
    top.add_column(ratio=1)
    top.add_column(justify="right", width=4)
    top.add_row(Text(one_line(results.name), "bold"), ProgressBar(1, done), f"{int(100 * done + 1e-9)}%")
    lines: list[RenderableType] = [top, _line(_overall(results))]
    if doing := _doing(results):
        lines.append(_line(f"{doing}…", "yellow"))
    if outside := len(live.keys() - {run.id for run in results.runs}):
        lines.append(_line(f"Left to finish, outside the grid: {count(outside, 'run')}"))
    places, gpus = footer.splitlines(), results.live.get("gpus", [])
    for_places, for_best, for_runs, for_gpus = _share_out(
        max(height - 3, min(height - 1, 12)) - len(lines),
        [
            len(places),
            1 + min(len(best.rows), _MOST_BEST) if best else 0,
            min(len(running), _MOST_RUNS + 1),
            min(len(gpus), _MOST_GPUS + 1),
        ],
    )
    shown = _fitting(len(gpus), for_gpus)
    lines += map(_line, _gpus(results, running, shown))
    if 0 < shown < for_gpus:
        lines.append(_line(and_more(len(gpus) - shown, "GPU"), "dim"))
    shown = _fitting(len(places), for_places)
    lines += map(_line, places[:shown])
    if shown < for_places:
        lines.append(_line(f"  {and_more(len(places) - shown)}", "dim"))
    if shown := _fitting(len(running), for_runs):
        lines.append(_runs(results, running[:shown], width, first_metric))
    if shown < for_runs:
        lines.append(_line(f"{and_more(len(running) - shown)} running", "dim"))
    return Group(*lines, *(_best(best, for_best, width) if best else ()))


def _share_out(room: int, wanted: list[int]) -> list[int]:
    """Deal the lines that are left to the parts of the view, in turn, until each has what it wants."""
    turns = sorted((line, part) for part, lines in enumerate(wanted) for line in range(lines))
    given = [part for _, part in turns[: max(0, room)]]
    return [given.count(part) for part in range(len(wanted))]


def _fitting(items: int, room: int) -> int:
    """Return how many items to show on so many lines. If there are several, the last says how many are left out."""
    return min(items, room) if items <= room or room < 2 else room - 1


def _line(text: str, style: str = "") -> Text:
    return Text(one_line(text), style, no_wrap=True, overflow="ellipsis")


def _best(best: Leaders, room: int, width: int) -> list[Text]:
    """Return a heading and the rows that fit. A row begins with its values, and its label gives way to its note."""
    heading = f"{best.title} so far{best.goal}: {', '.join(best.metrics)}"
    if not best.rows:
        return [_line(f"{heading}, none yet", "dim")][:room]
    rows = best.rows[: max(0, room - 1)]
    if best.title == "Front" and (total := len(best.rows) + best.left_out) > len(rows):
        heading += f" · {len(rows)} of {total:,}"
    widths = [
        max((len(row.values[column]) for row in rows), default=0) for column in range(len(best.metrics))
    ]
    lines = [_line(heading, "bold")]
    for row in rows:
        values = "".join(f"  {value:<{size}}" for value, size in zip(row.values, widths, strict=True))
        work = [f"{title}: {amount}" for title, amount in zip(best.work, row.work, strict=True)]
        note = ", ".join(filter(None, [row.note, *work]))
        free = width - len(values) - 2
        label = Text(row.label)
        label.truncate(max(1, free // 2, free - cell_len(note) - 2 * bool(note)), overflow="ellipsis")
        line = Text.assemble(values, "  ", label, (f"  {note}" if note else "", "dim"), no_wrap=True)
        line.overflow, line.style = "ellipsis", "green" if best.has_winner and row is rows[0] else ""
        lines.append(line if free > 0 else _line("  …"))  # half a number would be a wrong one
    return lines[:room]


def _doing(results: Results) -> str | None:
    if results.live:
        return results.live["doing"]  # type: ignore[no-any-return]
    return "Finishing" if results.state == "finished" else "Starting" if results.running else None


def _overall(results: Results) -> str:
    parts = [tally(results)]
    if workers := sum(bool(session.start and not session.lease) for session in results.alive):
        parts.append(count(workers, "worker"))
    if results.running and (session := results.session):
        parts.append(duration(results.history.elapsed(session)))
    if left := time_left(results):
        parts.append(f"{left} left")
    paid = any(session.usd_per_hour for session in results.history.sessions.values())
    return " · ".join([*parts, dollars(results.cost.usd)] if paid else parts)


def _gpus(results: Results, running: list[RunResult], most: int) -> list[str]:
    gpus = results.live.get("gpus", [])
    machines = {gpu["machine"] for gpu in gpus}
    spans = [one for session in results.alive for one in session.spans]
    names = {one.machine: one.host.partition(".")[0][-12:] for one in spans if one.machine in machines}
    if len(set(names.values())) < len(machines):  # the host names do not tell them apart
        names = {machine: machine[:4] for machine in machines}
    lines = []
    for gpu in gpus[:most]:
        latest = (run.attempts[-1] for run in running)
        sharing = sum(attempt.machine == gpu["machine"] and gpu["id"] in attempt.gpus for attempt in latest)
        figures = [
            f"{names[gpu['machine']] + ' ' if len(machines) > 1 else ''}GPU {gpu['id'][:8]}",
            gpu["card"].removeprefix("NVIDIA ").removeprefix("GeForce ")[:18],
            "" if gpu["use"] is None else f"{gpu['use']:4.0%} use",
            f"{gpu['used_bytes'] / GIB:4.1f}/{gpu['memory_bytes'] / GIB:.0f} GiB",
            "" if gpu["watts"] is None else f"{gpu['watts']:3.0f} W",
            f"{sharing} running",
        ]
        lines.append("  ".join(filter(None, figures)))
    return lines


def _runs(results: Results, running: list[RunResult], width: int, first: str | None) -> Table:
    live = results.live.get("attempts", {})
    labels = [one_line(run.label) for run in running]
    steps = [_steps(run, live.get(run.id, {})) for run in running]
    label_width, bar_width = min(max(map(len, labels)), width * 9 // 20), 10 if width < 100 else 20
    step_width = max(9, *map(len, steps))
    room = width - label_width - bar_width - step_width - 3
    grid = Table.grid(padding=(0, 1))
    grid.add_column(no_wrap=True, width=label_width)
    grid.add_column(width=bar_width)
    grid.add_column(no_wrap=True, justify="right", width=step_width)
    grid.add_column(no_wrap=True)
    for run, label, step in zip(running, labels, steps, strict=True):
        now = live.get(run.id, {})
        bar = ProgressBar(1 if now.get("total") else None, run_share_done(now), width=bar_width)
        flag = f"silent for {duration(now['silent_s'])} " if "silent_s" in now else ""
        text = Text.assemble((flag, "bold yellow"), _metrics(first, run, room - len(flag)))
        grid.add_row(Text(label), bar, Text(step, "dim"), text)
    return grid


def _steps(run: RunResult, live: dict[str, Any]) -> str:
    return f"{live['finished'] or 0}/{live['total']}" if live.get("total") else number(run.step)


def _metrics(first: str | None, run: RunResult, room: int = 100) -> str:
    """Return as many metrics as fit whole, since half a number would be a wrong one, and how many are left out."""
    pairs = [f"{one_line(name)}={number(run.metrics[name])}" for name in metric_order(first, run.metrics)]
    text = ""
    for shown, pair in enumerate(pairs):
        longer = f"{text} {pair}".lstrip()
        mark = _left_out(len(pairs) - shown - 1) if shown else ""  # the first metric matters more
        if len(longer + mark) > room:
            marked = (text + _left_out(len(pairs) - shown)).lstrip()
            return marked if len(marked) <= room else f"{text} …"[:room]
        text = longer
    return text


def _left_out(metrics: int) -> str:
    return f" +{metrics} more" if metrics else ""
