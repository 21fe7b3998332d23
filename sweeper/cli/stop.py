"""`sweeper stop`, `down` and `pull`."""

from shlex import quote

from sweeper.app import jobs
from sweeper.cli import terminal
from sweeper.cli.listener import Printer
from sweeper.cli.status import tally
from sweeper.cli.summary import show_report
from sweeper.cli.terminal import say
from sweeper.errors import ExitStatus, SweeperError
from sweeper.store import leases
from sweeper.store.folder import Folder
from sweeper.store.results import Results


def stop(sweep: str) -> int:
    folder, out = Folder.find(sweep), terminal.console()
    ended, status = jobs.stop(folder, Printer(out))
    if status:
        return status
    if folder in ended:
        say(out, f"Stopped {folder.name}: {tally(Results(folder))}.")
        say(out, f"To resume it: sweeper run {quote(folder.name)}")
    else:
        what = "bench" if set(ended) & set(folder.benches()) else "trial rental"
        say(out, f"Stopped the {what} of {folder.name}." if ended else f"{folder.name} is not running.")
    return status


def down(sweep: str | None, everything: bool, discard: bool) -> int:
    if bool(sweep) == everything:
        raise SweeperError("Name a sweep, as in `sweeper down ddd`, or give --all.")
    listener = Printer(terminal.console())
    if sweep:
        folders = [folder := Folder.find(sweep), *folder.side_sweeps()]
    else:
        folders = list(dict.fromkeys(lease.folder for lease in leases.open_of_user()))
    chosen = [backend for one in folders for backend in jobs.remote(one, listener) if backend.find()]
    if not chosen:
        listener.say(f"{sweep or 'sweeper'} has no open lease.")
    return jobs.release(chosen, listener, save=not discard)[1]


def pull(sweep: str) -> int:
    folder, out = Folder.find(sweep), terminal.console()
    if not (elsewhere := jobs.remote(folder, Printer(out))):
        say(out, f"{folder.name} never ran on a rented machine or an SSH host: its results are all here.")
        return ExitStatus.DONE
    came = [backend.pull() for backend in [one for one in elsewhere if one.find()] or elsewhere]
    say(out, f"Pulled {folder.name}: {tally(Results(folder))}.")
    show_report(out, Results(folder))
    return ExitStatus.DONE if all(came) else ExitStatus.UNFINISHED
