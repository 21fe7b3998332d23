"""Says whether a run's next attempt goes on from where an earlier one stopped, and with which arguments."""

from collections.abc import Sequence
from pathlib import Path

from sweeper.model import RUN_DIR, Run, Sweep
from sweeper.store import checkpoints, cleaned
from sweeper.store.folder import Folder


def resume_args(run: Run, default: Sequence[str], resume_if: str | None, run_dir: Path) -> list[str]:
    """Return what a later attempt adds to its command line. It is nothing until the run has a file to resume from.

    `default` is for a run that a search proposed before the sweep had `resume_args`.
    """
    words = list(run.resume_args or default)
    if not words:
        return []
    if not resume_if:
        return words if has_files(run_dir) else []
    newest = newest_match(resume_if, run_dir)
    return [_matched(word, resume_if, newest.relative_to(run_dir)) for word in words] if newest else []


def has_files(run_dir: Path) -> bool:
    return any(path.is_file() for path in run_dir.rglob("*"))


def newest_match(resume_if: str | None, run_dir: Path) -> Path | None:
    matches = run_dir.glob(resume_if) if resume_if else ()
    return max(matches, key=lambda path: (path.lstat().st_mtime, path), default=None)


def _matched(word: str, glob: str, match: Path) -> str:
    """Put the match in place of the glob, or of its first folders, where a word ends in them."""
    head, mark, tail = word.partition(f"{RUN_DIR}/")
    parts = Path(tail).parts
    if not mark or parts != Path(glob).parts[: len(parts)] or not {"*", "?", "["} & set(tail):
        return word
    below = len(Path(glob).parts) - len(parts)
    return f"{head}{mark}{match.parents[below - 1] if below else match}"


def starts_over(sweep: Sweep, folder: Folder, run: Run, attempts: Sequence[str]) -> bool:
    """Say whether a run that has had these attempts has nothing for sweeper to resume it with."""
    settings = sweep.settings
    if cleaned.was_cleaned(folder, run.id, attempts):
        return True
    if resume_args(run, settings.resume_args, settings.resume_if, folder.run_dir(run.id)):
        return False
    return not checkpoints.committed([folder.attempt(run.id, name) for name in attempts])


def why_it_starts_over(sweep: Sweep) -> str:
    """Return the reason and the fix, to follow "starts over"."""
    settings = sweep.settings
    if settings.resume_args:
        wanted = f"nothing that matches {settings.resume_if}" if settings.resume_if else "no file"
        return f", because its run_dir has {wanted}."
    fix = " If it needs a flag for that, set sweeper.resume_args." if settings.command else ""
    return f": it has no checkpoint from sweeper.steps. Only its own code can resume it, from run_dir.{fix}"
