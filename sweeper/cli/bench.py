"""`sweeper bench`: agree to the price, watch the machines, and compare them."""

import math
import textwrap
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict

from rich.console import Console

from sweeper.app import bench_plan, bench_run
from sweeper.app.bench_plan import Bench
from sweeper.app.request import Request
from sweeper.bench import rows
from sweeper.bench.candidates import MachineBench
from sweeper.bench.rounds import NO_MPS, Round
from sweeper.bench.rows import BenchRow
from sweeper.bench.sample import Script
from sweeper.cli import terminal
from sweeper.cli.terminal import number, one_line, say
from sweeper.errors import ExitStatus
from sweeper.formatting import count, dollars, duration
from sweeper.model import GIB
from sweeper.offers import budget
from sweeper.offers.work import work_left
from sweeper.store.journal import History


def bench(
    request: Request, cards: str | None, fit: str | None, budget_usd: float | None, yes: bool, as_json: bool
) -> int:
    out = terminal.console(stderr=as_json)
    made = bench_plan.prepare(request, cards, fit, budget_usd)
    script = Script.of(made.small)
    for note in made.plan.sweep.notes:
        say(out, note, "yellow")
    if made.plan.sweep.rehearsal:
        why = "" if request.rehearse else "There is no CUDA GPU here. "
        say(out, f"{why}Timing the rehearsal: a small version of the sweep, on the CPU.", "bold yellow")
    what = f"Finding the largest {fit}" if fit else f"Timing {'; '.join(run.label for run in script.runs)}"
    say(out, f"{what}, {'on rented machines' if made.choice else 'on this machine'}.")
    if made.choice:
        _show_price(out, made)
        machine_count = count(len(made.choice.candidates), "machine")
        terminal.confirm(f"Rent {machine_count}, and spend at most {dollars(made.budget_usd)} in all?", yes)
    with _on_signals() as stop:
        machines_benched = bench_run.run(made, stop, _Narrator(out, script, stop))
    alarms = [benched.alarm for benched in machines_benched if benched.alarm]
    for alarm in alarms:
        say(terminal.console(stderr=True), alarm, "bold red")
    work = work_left(made.plan.sweep, made.plan.folder, whole=True)
    table = rows.marked([rows.read(benched, work) for benched in machines_benched])
    table += [
        BenchRow(name, "failed", why) for name, why in (made.choice.missing if made.choice else {}).items()
    ]
    show(out, table, fit)
    if made.choice and not alarms:
        spent = dollars(sum(row.spent_usd for row in table) + bench_run.trials_usd(made))
        say(out, f"Every machine is released. The bench cost about {spent}.")
    if made.plan.sweep.rehearsal:
        say(out, "This was the rehearsal. To time the real sweep, rent GPUs with --cloud.", "bold yellow")
    if as_json:
        terminal.print_json({"rows": list(map(asdict, table))})
    if alarms or stop.is_set():
        return ExitStatus.UNFINISHED if alarms else ExitStatus.INTERRUPTED
    return ExitStatus.FAILED if all(row.status == "failed" for row in table) else ExitStatus.DONE


@contextmanager
def _on_signals() -> Iterator[threading.Event]:
    """Yield an event that signals set. None raises any more, so a second Ctrl-C cannot cut a release short."""
    stop = threading.Event()
    # It is set from another thread, because the interrupted one may be holding the event's lock.
    with terminal.on_interrupt(lambda _: threading.Thread(target=stop.set).start()):
        yield stop


def _show_price(out: Console, made: Bench) -> None:
    assert made.choice and made.checked
    upload, _ = made.checked
    missing = [f"{name} cannot be had: {why}." for name, why in made.choice.missing.items()]
    for text in (*upload.warnings, *made.choice.notes, *missing):
        say(out, text, "yellow")
    lines = []
    for candidate in made.choice.candidates:
        offer, *others = candidate.offers
        dearest = max(one.usd_per_hour for one in candidate.offers)
        more = f"; else {count(len(others), 'more offer')} at up to ${dearest:.2f}" if others else ""
        lines.append(
            ("Offer", f"{rows.title(offer)} in {offer.region}, ${offer.usd_per_hour:.2f} an hour{more}")
        )
    lasts = duration(budget.seconds(candidate.budget_usd - offer.usd_to_start, offer.usd_per_hour))
    lines += [
        (
            "Cap",
            f"{dollars(made.budget_usd)} for all of them, apart from the sweep's. It pays for {lasts} of each",
        ),
        ("Upload", f"{count(len(upload.files), 'file')}, {upload.upload_bytes / 1e6:,.1f} MB"),
        ("Results", "pulled to this computer: keep it awake, or the machines wait, billing, up to the cap"),
        *bench_plan.terms(made),
    ]
    terminal.labelled(out, lines)


class _Narrator:
    """Prints a line for each thing that happens on each machine."""

    def __init__(self, out: Console, script: Script, stop: threading.Event) -> None:
        self._out, self._stop = out, stop
        self._labels = {run.id: run.label for run in script.runs}
        self._seen: dict[str, tuple[History, int]] = {}
        self._said_stopping = False

    def __call__(self, benched: MachineBench, messages: list[str]) -> None:
        if self._stop.is_set():
            if not self._said_stopping:
                say(self._out, "Stopping.", "yellow")
            self._said_stopping = True
            return
        history, told = self._seen.get(benched.folder.name) or (History(benched.folder), 0)
        history.refresh()
        self._seen[benched.folder.name] = history, len(history.rounds)
        offer = benched.candidate.offers[0] if benched.candidate else None
        for text in (*messages, *map(self._describe, rows.played(history)[told:])):
            say(self._out, f"{rows.title(offer)}: {text}" if offer and offer.shape not in text else text)

    def _describe(self, played: Round) -> str:
        how = "alone" if played.alone else "on one GPU" if played.one_card else f"{played.copies} at once"
        how = f"{played.copies} in a stack" if played.stacked else how
        how += " under MPS" * (played.sharing_mode == "mps")
        figures = [
            "it does not work" if played.failure == NO_MPS else (played.failure or "").replace("_", " "),
            played.sec_per_step and f"{number(played.sec_per_step)} s a step",
            played.seconds and f"{duration(played.seconds)} a run",
            played.peak_gpu_bytes and f"{played.peak_gpu_bytes / GIB:.1f} GiB",
        ]
        said = ", ".join(str(figure) for figure in figures if figure) or "no steps reported"
        return one_line(f"{self._labels[played.run_id]}, {how}: {said}")


def _cell(value: float | None, form: Callable[[float], str]) -> str:
    return "-" if value is None else form(value)


def _two_digits(value: float) -> str:
    """Format to two significant digits, without an exponent, which would make a column hard to compare."""
    return f"{value:.{max(0, 1 - math.floor(math.log10(value)))}f}" if value > 0 else "0"


def show(out: Console, table: list[BenchRow], fit: str | None) -> None:
    """Print one table where it fits, and otherwise two, so that no figure is dropped."""
    on_gpus = any(row.peak_gpu_gib or row.gpu_use is not None for row in table)
    usage: dict[str, Callable[[BenchRow], str]] = (
        {
            "GPU GiB": lambda row: _cell(row.peak_gpu_gib, "{:.1f}".format),
            "GPU use": lambda row: _cell(row.gpu_use, "{:.0%}".format),
        }
        if on_gpus
        else {"Peak GiB": lambda row: _cell(row.peak_host_gib, _two_digits)}
    )
    columns: list[dict[str, Callable[[BenchRow], str]]] = [
        {
            "Status": lambda row: row.status,
            "Duration": lambda row: _cell(row.duration_s, duration),
            "Set-up": lambda row: _cell(row.setup_s, duration),
            "Spent": lambda row: dollars(row.spent_usd),
            **usage,
        },
        {one_line(f"Largest {fit}"): lambda row: _cell(row.fit, str)}
        if fit
        else {
            "Steps": lambda row: _cell(row.steps, "{:,}".format),
            "s/step": lambda row: _cell(row.sec_per_step, number),
            "$/step": lambda row: _cell(row.usd_per_step, _two_digits),
            "Pack": lambda row: _cell(row.best_per_gpu, str),
            "Est. time": lambda row: _cell(row.est_hours, lambda hours: duration(hours * 3600)),
            "Est. cost": lambda row: _cell(row.est_usd, dollars),
        },
    ]
    styles = ["red" if row.status == "failed" else "green" if row.cheapest else None for row in table]
    name: dict[str, Callable[[BenchRow], str]] = {"Resources": lambda row: one_line(row.resources)}
    columns = columns[: 1 + any(row.status == "finished" for row in table)]
    whole = name | columns[0] | columns[-1]
    width = sum(2 + max(len(title), *(len(cell(row)) for row in table)) for title, cell in whole.items()) - 2
    for part in [whole] if width <= out.width else [name | part for part in columns]:
        out.print()
        cells = [[cell(row) for cell in part.values()] for row in table]
        terminal.table(out, list(part), cells, styles, keep=len(part))
    out.print()
    for row in table if len(table) > 1 else ():
        if marks := [word for word, on in (("Cheapest", row.cheapest), ("Fastest", row.fastest)) if on]:
            say(out, f"{' and '.join(marks).capitalize()}: {row.resources}", "bold")
    for row in table:
        if row.reason:
            say(out, f"{row.resources} failed: {row.reason}", "red")
        for note in row.notes:
            say(out, f"{row.resources}: {note}", None if fit else "yellow")
    best = next((row for row in table if row.cheapest), table[0])
    for line in best.advice:
        say(out, textwrap.fill(f"Advice: {line}", out.width, break_on_hyphens=False), "yellow")
    if fit:
        say(out, "The sweep is unchanged.")
    elif any(row.est_hours for row in table):
        say(out, "Estimates are for the whole sweep. `plan` and `run` now use these measurements.")
