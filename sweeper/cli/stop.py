"""`sweeper stop`, `down` and `pull`."""

from sweeper.cli import terminal
from sweeper.cli.billing import LeaseLines
from sweeper.cli.status import tally
from sweeper.cli.summary import show_report
from sweeper.cli.terminal import say
from sweeper.errors import SweeperError, Unfinished
from sweeper.store import leases
from sweeper.store.folder import Folder
from sweeper.store.results import Results


def stop(sweep: str) -> int:
    from sweeper.app import rented
    from sweeper.backends.local import controllers
    from sweeper.backends.slurm import squeue

    folder, out = Folder.find(sweep), terminal.console()
    had_jobs = squeue.cancel_pending(folder)
    # Stopping a folder also ends a launch, which holds the same lock.
    ended = [one for one in (folder, *folder.benches()) if controllers.stop(one) or leases.unsettled(one)]
    rented.end_leftovers(folder, LeaseLines(out))
    if not rented.end(rented.unsettled_with_benches(folder), LeaseLines(out)):
        return Unfinished.exit_status
    if squeue.empty(folder) or had_jobs or folder in ended:
        say(out, f"Stopped {folder.name}: {tally(Results(folder))}. The command that started it resumes it.")
    else:
        say(out, f"Stopped the bench of {folder.name}." if ended else f"{folder.name} is not running.")
    return 0


def down(sweep: str | None, everything: bool, discard: bool) -> int:
    from sweeper.app import rented

    if bool(sweep) == everything:
        raise SweeperError("Name a sweep, as in `sweeper down ddd`, or give --all.")
    out = terminal.console()
    chosen = rented.unsettled_with_benches(Folder.find(sweep)) if sweep else leases.open_of_user()
    if not chosen:
        say(out, f"{sweep or 'sweeper'} has no open lease.")
    return 0 if rented.end(chosen, LeaseLines(out), discard) else Unfinished.exit_status


def pull(sweep: str) -> int:
    from sweeper.app import rented

    folder, out = Folder.find(sweep), terminal.console()
    if not leases.of_sweep(folder):
        say(out, f"{folder.name} never ran on a rented machine or an SSH host: its results are all here.")
        return 0
    whole = rented.pull(folder, LeaseLines(out))
    say(out, f"Pulled {folder.name}: {tally(Results(folder))}.")
    show_report(out, Results(folder))
    return 0 if whole else Unfinished.exit_status
