"""`sweeper run`: says what the sweep is, and gives app/driver.py a terminal."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cache

from rich.console import Console

from sweeper.app import driver, jobs
from sweeper.app.plan import Plan, make_plan
from sweeper.app.request import Request
from sweeper.backends import registry
from sweeper.backends.base import Proposal
from sweeper.cli import summary, terminal
from sweeper.cli.listener import Printer, refreshed
from sweeper.cli.live import Watcher
from sweeper.cli.status import document
from sweeper.cli.terminal import say
from sweeper.formatting import count
from sweeper.store import leases
from sweeper.store.folder import Folder, shown
from sweeper.store.results import Results
from sweeper.worker.searching import describe, search_length


@dataclass(frozen=True)
class RunFlags:
    retry_failed: bool
    detach: bool
    yes: bool
    partial: bool
    json: bool


class RunView(Printer):
    def __init__(self, out: Console, yes: bool) -> None:
        super().__init__(out)
        self._yes = yes
        self._watcher: Watcher | None = None

    def confirm(self, proposal: Proposal) -> None:
        for text in proposal.warnings:
            self.warn(text)
        terminal.labelled(self._out, proposal.terms)
        if proposal.question:
            terminal.confirm(proposal.question, self._yes)

    def on_interrupt(self, handler: Callable[[int], object]) -> AbstractContextManager[None]:
        return terminal.on_interrupt(handler)

    def watch(
        self, folder: Folder, until: Callable[[Results], bool], footer: Callable[[Results], str] | None
    ) -> Results:
        self._watcher = self._watcher or Watcher(self._out, folder)
        return self._watcher.watch(until, footer)

    def show_outcome(self, results: Results, this_session: bool) -> None:
        summary.show_outcome(self._out, results, this_session)

    def show_next(self, results: Results, this_session: bool) -> None:
        summary.show_next(self._out, results, this_session)


def run(request: Request, flags: RunFlags) -> int:
    out = terminal.console(stderr=flags.json)
    plan = make_plan(replace(request, refresh=cache(refreshed)), to_run=True)
    if leases.unsettled(plan.folder):
        refreshed(plan.folder.path)
        plan = make_plan(request, to_run=True)
    _introduce(out, plan, request)
    view = RunView(out, flags.yes)
    launch = replace(plan.launch, retry_failed=flags.retry_failed, detach=flags.detach, partial=flags.partial)
    status = driver.run(plan, launch, view, lambda: make_plan(request, to_run=True))
    if flags.json:
        elsewhere = jobs.status(plan.folder, view)
        terminal.print_json(document(Results(plan.folder), elsewhere))
    return status


def _introduce(out: Console, plan: Plan, request: Request) -> None:
    if plan.sweep.rehearsal:
        why = "" if request.rehearse else "There is no CUDA GPU here. "
        say(out, f"{why}Running the rehearsal: a small version of the sweep, on the CPU.", "bold yellow")
    for note in plan.notes:
        say(out, note, "yellow")
    runs = f"{count(len(plan.states), 'run')} ({plan.tally()})"
    if search := describe(plan.sweep):
        runs = f"a {search['method']} search {search_length(search)}, with {runs} known so far,"
    say(out, f"{plan.sweep.name}: {runs} in {shown(plan.folder.path)}")
    if plan.backend != registry.HERE and _is_untried(plan, request):
        say(out, "None of it has run yet. `sweeper check`, with the same arguments, tries it here.")


def _is_untried(plan: Plan, request: Request) -> bool:
    """Say whether no run of the sweep, its rehearsal or a bench has begun, and it has not been sent anywhere."""
    folder = plan.folder
    if plan.started or folder.benches() or len(registry.used_by(folder)) > 1:
        return False
    return not replace(request, dir=None).folder(f"{plan.sweep.name}-rehearsal").runs.exists()
