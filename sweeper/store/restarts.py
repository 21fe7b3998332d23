"""Says what becomes of an interrupted run that sweeper has nothing to resume with."""

from collections.abc import Sequence

from sweeper.model import Run, Sweep
from sweeper.store import cleaned, resuming
from sweeper.store.folder import Folder


def may_resume_itself(sweep: Sweep, folder: Folder, run: Run, attempts: Sequence[str]) -> bool:
    """Return whether the run has left files that its own code may go on from, so that we cannot know."""
    if sweep.settings.resume_args or cleaned.was_cleaned(folder, run.id, attempts):
        return False
    wrote_elsewhere = any(folder.attempt(run.id, name).written.exists() for name in attempts)
    return wrote_elsewhere or resuming.has_files(folder.run_dir(run.id))


def outlook(sweep: Sweep, folder: Folder, run: Run, attempts: Sequence[str]) -> str:
    """Return what happens to the run, with the reason and the fix, to follow its label."""
    if not may_resume_itself(sweep, folder, run, attempts):
        return f"starts over{resuming.why_it_starts_over(sweep)}"
    fix = " If it needs a flag for that, set sweeper.resume_args." if sweep.settings.command else ""
    return f"is run again, and goes on from its files only if its own code does that.{fix}"
