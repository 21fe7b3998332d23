"""Shows what `sweeper check` saw."""

from contextlib import nullcontext
from typing import Any

from rich.console import Console
from rich.live import Live
from rich.text import Text

from sweeper.app import check as checking
from sweeper.app.check import Checked, Point
from sweeper.app.check_resume import TYPED_RUN_DIR
from sweeper.app.request import Request
from sweeper.cli import terminal
from sweeper.cli.terminal import number, one_line, say
from sweeper.errors import SweeperError
from sweeper.formatting import and_more, count, duration, listed
from sweeper.settings.base import seconds

_MOST_METRICS, _MOST_FILES = 20, 8
_CRASH_LINES, _SILENT_LINES = 30, 5


class _View:
    def __init__(self, out: Console) -> None:
        self._out, self.interrupts = out, 0
        self.live = Live(console=out, transient=True, auto_refresh=False)

    def interrupt(self, number: int) -> None:
        self.interrupts += 1

    def warn(self, text: str) -> None:
        say(self._out, text, "yellow")

    def running(self, seconds: float, step: int | None, metrics: int) -> None:
        parts = [duration(seconds)]
        if step is not None:
            parts.append(f"step {step:,}")
        parts += [count(metrics, "metric"), "Ctrl-C ends it now"]
        self.live.update(Text(" · ".join(parts), "dim"), refresh=True)


def check(request: Request, limit: str, as_json: bool) -> int:
    limit_s, out = _limit_s(limit), terminal.console(stderr=as_json)
    view = _View(out)
    point = checking.choose_point(request, view.warn)
    which = one_line(point.run.label) if point.run.params else "one run"
    say(out, f"Checking {which} of {point.sweep.name} here, for up to {duration(limit_s)}.", "bold")
    with terminal.on_interrupt(view.interrupt), view.live if out.is_terminal else nullcontext():
        checked = checking.check(point, limit_s, view)
    if as_json:
        terminal.print_json(_document(point, checked))
    else:
        _show(out, checked)
    return 130 if view.interrupts else 1 if checked.ending == "failed" else 0


def _limit_s(limit: str) -> float:
    try:
        limit_s = seconds(limit)
    except ValueError as error:
        raise SweeperError(f"--for: {error}.") from None
    if not 0 < limit_s < 1e9:
        raise SweeperError(f"--for: {limit} is no time to check a run in. Write one such as 30s or 5m.")
    return limit_s


def _document(point: Point, checked: Checked) -> dict[str, Any]:
    ranking, files = checked.ranking, checked.files
    return {
        "params": point.run.params,
        "rehearsal": point.sweep.rehearsal,
        "ending": checked.ending,
        "seconds": round(checked.seconds, 1),
        "message": checked.error or None,
        "output": "\n".join(_last_lines(checked)),
        "metrics": [
            {"name": one.name, "source": one.origin, "last": one.last} for one in checked.found.metrics
        ],
        "ranked_by": ranking.metric,
        "goal": ranking.goal if ranking.metric else None,
        "guessed": bool(ranking.metric) and ranking.guessed,
        "step": checked.step,
        "step_from": checked.found.step or None,
        "files": [*(f"{TYPED_RUN_DIR}/{name}" for name in files.own), *files.outside, *files.changed],
        "resumes": checked.resume.resumes,
        "problems": [{"text": one.text, "add": one.lines} for one in checked.problems],
    }


def _last_lines(checked: Checked) -> list[str]:
    """Return the end of the output of a run that failed, or that was stopped with nothing to show."""
    if checked.ending != "failed" and checked.found.metrics:
        return []
    # Of a progress bar, only the last drawing counts.
    lines = [line.rstrip().rpartition("\r")[2] for line in checked.output.rstrip().split("\n")]
    return lines[-(_CRASH_LINES if checked.ending == "failed" else _SILENT_LINES) :] if any(lines) else []


def _show(out: Console, checked: Checked) -> None:
    took, has_failed = duration(checked.seconds), checked.ending == "failed"
    if not has_failed:
        how = f"finished in {took}" if checked.ending == "finished" else f"was stopped after {took}"
        say(out, f"It {how}. Nothing was recorded.")
    if checked.found.metrics:
        _show_metrics(out, checked)
    if not has_failed or checked.found.metrics:
        out.print()
        terminal.labelled(out, _rows(checked))
    elif checked.files.outside or checked.files.changed:
        terminal.labelled(out, _file_rows(checked))
    for problem in checked.problems:
        say(out, f"\n{problem.text}", "yellow")
        for line in problem.lines:
            say(out, f"  {one_line(line)}")
    if lines := _last_lines(checked):
        say(out, "\nIts last lines:", "bold")
        say(out, "\n".join(f"  {line}" for line in lines))
    if has_failed:
        say(out, f"It failed after {took}: {one_line(checked.error)}", "red")


def _show_metrics(out: Console, checked: Checked) -> None:
    metrics = checked.found.metrics
    rows = [[one_line(one.name), number(one.last), one_line(one.origin)] for one in metrics[:_MOST_METRICS]]
    styles = ["green" if one.name == checked.ranking.metric else None for one in metrics[:_MOST_METRICS]]
    out.print()
    terminal.table(out, ["Metric", "Last", "Source"], rows, styles, keep=3)
    if len(metrics) > len(rows):
        say(out, f"{and_more(len(metrics) - len(rows))}, which --json lists")


def _rows(checked: Checked) -> list[tuple[str, str]]:
    verdict = {True: "yes", False: "no", None: "not known"}[checked.resume.resumes]
    step = "none" if checked.step is None else f"{checked.step:,}"
    rows = [
        ("Ranked by", _ranked_by(checked)),
        ("Step", step + (f", from {checked.found.step}" if checked.found.step else "")),
        *_file_rows(checked),
        ("Resumes", f"{verdict}: {checked.resume.why}"),
    ]
    return [(label, one_line(text)) for label, text in rows]


def _ranked_by(checked: Checked) -> str:
    ranking = checked.ranking
    if not ranking.metric:
        return "nothing" if checked.ending == "finished" else "nothing so far"
    better = "lower" if ranking.goal == "minimize" else "higher"
    return f"{ranking.title}, {better} is better" + " (a guess)" * ranking.guessed


def _file_rows(checked: Checked) -> list[tuple[str, str]]:
    files = checked.files
    places = {
        "in run_dir": sorted(files.own),
        "outside run_dir": files.outside,
        "changed in the project meanwhile": files.changed,
    }
    texts = [f"{place}: {one_line(listed(names, _MOST_FILES))}" for place, names in places.items() if names]
    return [("" if at else "Files", text) for at, text in enumerate(texts or ["none seen"])]
