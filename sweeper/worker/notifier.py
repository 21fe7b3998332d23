"""Follows a sweep's journal and tells the user what matters: `python -m sweeper.programs notifier FOLDER`.

It is a reader like any other, so the controller never waits for it, and it can report the controller's death.
"""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import psutil

from sweeper import notify, process_tree, programs
from sweeper.formatting import count, dollars, duration
from sweeper.model import Outcome, State
from sweeper.report.notices import tally
from sweeper.report.ranking.evidence import weigh
from sweeper.report.ranking.leaderboard import ranked
from sweeper.report.values import shorten
from sweeper.store import fence, leases
from sweeper.store.folder import Folder
from sweeper.store.journal import History, Session
from sweeper.store.placeholders import Redactor
from sweeper.store.remote.hosts import SSH
from sweeper.store.remote.job import LAPTOP
from sweeper.store.results import Results
from sweeper.store.sharing import claims
from sweeper.store.storage import Disk, Storage

POLL_S = 0.5
_ENDINGS = {
    Outcome.FINISHED: "finished",
    Outcome.STOPPED: "was stopped",
    Outcome.DEADLINE: "ran out of money",
    None: "was cut off",
}


def follow(
    folder: Folder, first: str | None, is_alive: Callable[[], bool], send: Callable[[str, str], None]
) -> None:
    """Send the messages of the session `first` and of its restarts, or of the newest, until it is over."""
    history = History(folder)
    said: set[str] = set()

    def is_first(kind: str) -> bool:
        """Say whether no message of this kind has been sent, by this controller or by another worker."""
        start = next((one.start for one in own.values() if one.start), None)
        was_said = kind in said
        said.add(kind)
        if was_said or not start:
            return not was_said
        try:
            return claims.once(_storage(folder, own.values()), f"{start}-{kind}", first or "")
        except OSError:  # better twice than never
            return True

    while folder.exists():
        alive = is_alive()  # before the journal, so that no end is missed
        history.refresh()
        own = {name: one for name, one in history.sessions.items() if first in (None, name, one.continues)}
        if not alive or (own and own[max(own)].outcome):
            session, results = own[max(own)] if own else None, Results(folder)
            # Of several workers the last to leave sends the ending, unless it is killed and no job takes its place.
            if not (session and session.start and (session.outcome or session.job or results.running)):
                send(*ending(results, session))
            return
        failed = (one for one in history.all_attempts() if one.state is State.FAILED and one.session in own)
        if "failure" not in said and (attempt := next(failed, None)) and is_first("failure"):
            results = Results(folder, all=True)
            label = next((run.label for run in results.runs if run.id == attempt.run_id), attempt.run_id)
            lines = [
                f"Run {shorten(label, 200)} failed: {shorten(attempt.message, 400)}",
                f"Log: sweeper logs {results.name} {attempt.run_id}",
            ]
            send(f"{results.name}: a run has failed", _body(Results(folder), lines))
        short = (note for note in history.notes if note.kind == "budget" and note.session in own)
        if "budget" not in said and (note := next(short, None)) and is_first("budget"):
            results = Results(folder)
            send(f"{results.name} will run out of money", _body(results, [note.text]))
        time.sleep(POLL_S)


def _storage(folder: Folder, sessions: Iterable[Session]) -> Storage:
    if lease_id := next((one.lease for one in sessions if one.lease), None):
        from sweeper.sync.fleet import FleetBucket

        return FleetBucket.of(leases.get(lease_id, folder)).storage()
    return Disk(folder.path)


def ending(results: Results, session: Session | None) -> tuple[str, str]:
    """Return the title and the text of the message that says how a session ended."""
    outcome = session.outcome if session else None
    if session and session.start and results.remaining().is_over:
        outcome = Outcome.FINISHED
    elif session and session.start and results.running:
        title = f"{results.name}: its worker on {session.host} has halted, and the others go on"
        return title, _body(results, [shorten(session.message, 600)])
    lines = [shorten(session.message, 600)] if session and session.message else []
    if outcome is None:
        lines.append("Its controller was killed, hung, or went down with its machine.")
    failed = [run for run in results.runs if run.state is State.FAILED and run.attempts]
    if failed and outcome is not Outcome.HALTED:
        why = shorten(failed[0].attempts[-1].message, 400)
        lines.append(f"Run {shorten(failed[0].label, 200)} failed: {why}")
    if outcome is not Outcome.FINISHED:
        lines.append("Finished runs are kept, and the same command resumes it.")
    if session and session.cloud == SSH:
        lines.append(f"To bring its results home: sweeper pull {results.name}")
    for lease in results.leases:
        if session and lease.id == session.lease:
            pull = f"waits, billing ${lease.usd_per_hour:.2f} an hour, for: sweeper pull {results.name}"
            goes = "releases itself once its results are uploaded."
            lines.append(f"{lease.title} {pull if lease.results == LAPTOP else goes}")
    took = f" after {duration(results.history.elapsed(session))}" if session else ""
    is_late = session and session.start and not session.lease and outcome is Outcome.DEADLINE
    how = "ran out of time" if is_late else _ENDINGS.get(outcome, "halted")
    return f"{results.name} {how}{took}", _body(results, lines)


def _body(results: Results, lines: list[str]) -> str:
    """Return the lines, followed by where the sweep stands: its runs, its best config and its cost."""
    lines, ranking = [*lines, f"Runs: {tally(results)}."], ranked(results)
    if best := ranking.best:
        so_far = "" if results.state == "finished" else " so far"
        how = ", ".join(
            filter(None, [count(best.count, "run"), best.note, "a guessed metric" * ranking.guessed])
        )
        lines.append(
            f"Best{so_far}: {shorten(best.label, 200)}, with {ranking.title} {best.summary} ({how})."
        )
        lines.append(weigh(ranking, brief=True).verdict)
    if results.cost.usd:
        billing = any(not lease.released for lease in results.leases) or results.running
        lines.append(f"Cost{' so far' * billing}: {dollars(results.cost.usd)}.")
    return Redactor(results.grid.get("secrets", ()), os.environ).text("\n".join(filter(None, lines)))


def _watch(pid: int | None) -> Callable[[], bool]:
    try:
        process = psutil.Process(pid) if pid else None
    except psutil.Error:
        process = None
    return lambda: bool(process and process_tree.is_alive(process))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--session")
    parser.add_argument("--pid", type=int, help="the controller, unless it is gone")
    parser.add_argument("--detached", action="store_true")
    options = parser.parse_args()
    # A hung controller is killed with all its descendants, and one that starts over waits for its children.
    # It starts anew, since on macOS a fork that makes a request can crash.
    if not options.detached:
        subprocess.Popen(programs.command("notifier", *sys.argv[1:], "--detached"))
        os._exit(0)
    with suppress(FileNotFoundError):  # it then has only the sweep's end to tell of
        fence.guard_sweep(str(options.folder))
    is_alive = _watch(options.pid)
    folder = Folder(options.folder)
    # A rented machine's last message may say that it waits, billing.
    sender = notify.Sender(
        list(notify.among(os.environ).values()),
        must_arrive=lambda: any(not lease.released for lease in leases.of_sweep(folder)),
    )
    follow(folder, options.session, is_alive, sender.send)
    sender.finish()


if __name__ == "__main__":
    main()
