"""`sweeper doctor`."""

import textwrap
from collections.abc import Iterable

from rich.console import Console

from sweeper.app.doctor import examine
from sweeper.backends import registry
from sweeper.backends.base import Finding
from sweeper.cli import terminal
from sweeper.cli.terminal import one_line, say
from sweeper.errors import SweeperError
from sweeper.formatting import count

_STYLES = {"ok": None, "note": "yellow", "fault": "red"}


def doctor(cloud: str | None, overrides: list[str], yes: bool, hosts: str | None = None) -> int:
    out = terminal.console()
    if hosts is not None:
        if cloud is not None or overrides:
            raise SweeperError("--hosts takes one word, and no --cloud: sweeper doctor --hosts lab1,lab2")
        from sweeper.app.request import Request

        named = Request(hosts).load(rehearse=False) if hosts.endswith((".yaml", ".yml")) else hosts
        found = list(registry.load("hosts").examine(named))
        return _show(out, found, max(len(finding.subject) for finding in found))
    if cloud is None:
        if overrides:
            raise SweeperError(
                "Overrides are for a trial rental. Name its cloud, as in: sweeper doctor --cloud lambda"
            )
        return _show(out, examine(), 6)
    from sweeper.app import trial_rental
    from sweeper.cli.run import RunView

    view = RunView(out, yes)
    trial, proposal = trial_rental.propose(cloud, overrides)
    view.confirm(proposal)
    say(out, "Keep this computer on until the trial is over. Ctrl-C gives the machine back.")
    findings = trial_rental.examine(trial, view)
    say(out, f"\nsweeper doctor --cloud {trial.cloud} ({trial_rental.versions()})", "bold")
    return _show(out, findings, 12)


def _show(out: Console, findings: Iterable[Finding], subject_width: int) -> int:
    faults, indent = 0, " " * (subject_width + 9)
    for finding in findings:
        faults += finding.level == "fault"
        lines = textwrap.fill(
            one_line(finding.text),
            out.width,
            initial_indent=f"{finding.level:<5}  {finding.subject:<{subject_width}}  ",
            subsequent_indent=indent,
            break_long_words=False,
            break_on_hyphens=False,
        )
        say(out, lines, _STYLES[finding.level])
        if finding.fix:  # on one line, to be pasted
            say(out, f"{indent}{finding.fix}", "bold")
    say(out, f"\n{count(faults, 'fault')}." if faults else "\nNothing is wrong.", "bold")
    return SweeperError.exit_status if faults else 0
