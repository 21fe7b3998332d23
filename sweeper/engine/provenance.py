"""Observes what each attempt's result rests on: the code that it got, and the files of earlier attempts."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path

from sweeper.engine.messages import Ending
from sweeper.formatting import count, listed
from sweeper.model import Reason, Run, Sweep
from sweeper.project.used import AccessLog, Observer
from sweeper.store import cleaned, jsonl, leftovers, resuming
from sweeper.store.folder import AttemptDir, Folder, shown
from sweeper.store.jsonl import Record
from sweeper.store.series import curves
from sweeper.store.series.numbering import counters
from sweeper.store.versions import Versions

_MOST_LISTED = 20


@dataclass(frozen=True)
class _Begun:
    files: leftovers.Stamps = field(default_factory=dict)  # in its `run_dir`
    has_resume_args: bool = False
    match: Path | None = None  # of `resume_if`


class Provenance:
    """Follows one session's attempts. `tell` gets a kind of warning, a run and the rest of a sentence about it."""

    def __init__(self, sweep: Sweep, folder: Folder, tell: Callable[[str, Run, str], None]) -> None:
        self._settings, self._folder, self._tell = sweep.settings, folder, tell
        self._observer, self._versions = Observer(sweep.root, folder), Versions(folder)
        self._begun: dict[str, _Begun] = {}
        self._first_hashes: dict[str, str] = {}  # by file: what the first run to use it got
        self._named: set[str] = set()

    def _attempts(self, run_id: str, names: list[str]) -> list[AttemptDir]:
        return [self._folder.attempt(run_id, name) for name in names]

    def begin(self, run: Run, earlier: list[str], takes_over: bool) -> None:
        """Ready a run's files for its next attempt. `takes_over` says that the last one may only be paused."""
        if not earlier:
            return
        attempts, run_dir, settings = (
            self._attempts(run.id, earlier),
            self._folder.run_dir(run.id),
            self._settings,
        )
        if takes_over:
            leftovers.supersede(attempts[-1], run_dir)
        cleaned.start_afresh(self._folder, run.id, earlier)
        if instead := leftovers.fall_back(attempts, run_dir, settings.resume_if):
            kept = shown(attempts[-1].unusable)
            self._tell(
                instead[:5], run, f"could not resume, and {instead}. The old files are kept in {kept}."
            )
        self._begun[run.id] = _Begun(
            leftovers.stamps(run_dir),
            bool(resuming.resume_args(run, settings.resume_args, settings.resume_if, run_dir)),
            resuming.newest_match(settings.resume_if, run_dir),
        )

    def failed_to_resume(self, run: Run, names: list[str], ending: Ending, errors: Collection[str]) -> bool:
        """Say whether an attempt crashed on what it resumed from, and the run has something else to try.

        `errors` are those of its earlier attempts that made a step. The same again is not the checkpoint's doing.
        """
        *earlier, attempt = self._attempts(run.id, names)
        if ending.reason is not Reason.CRASHED or not (begun := self._begun.get(run.id)):
            return False
        refused = [line["unusable"] for _, line in jsonl.lines_with("unusable", attempt.metrics, 0, None)]
        if not refused and (ending.status.step is not None or ending.message in errors):
            return False
        if len(failed := leftovers.failed_resumes(earlier)) >= leftovers.FALLBACKS:
            leftovers.put_back(earlier)
            return False
        suspect = attempt.path.parent / refused[0] if refused else self._suspect(run, attempt, earlier, begun)
        if is_to_blame := bool(suspect or failed or self._got_nowhere_with_resume_args(run, begun)):
            leftovers.blame(attempt, suspect)
        return is_to_blame

    def _got_nowhere_with_resume_args(self, run: Run, begun: _Begun) -> bool:
        now = leftovers.stamps(self._folder.run_dir(run.id))
        return begun.has_resume_args and not begun.match and now.keys() <= begun.files.keys()

    def _suspect(
        self, run: Run, attempt: AttemptDir, earlier: list[AttemptDir], begun: _Begun
    ) -> Path | None:
        """Return the file that an attempt resumed from by itself, unless it went on to save a newer one."""
        run_dir, suspect = self._folder.run_dir(run.id), begun.match
        read = AccessLog.of(attempt).resumed
        if not suspect and read and any(curves.progress(one).step is not None for one in earlier):
            suspect = run_dir / read[-1]
        now = leftovers.stamps(run_dir)
        if not suspect or now.get(suspect) != begun.files.get(suspect):
            return None
        return None if leftovers.has_twin(suspect, now.keys() - begun.files.keys()) else suspect

    def observe(self, run_id: str, name: str, code: str | None, is_remote: bool) -> Record:
        """Return the fields of an attempt's `end` event that say what it used."""
        attempt, begun = self._folder.attempt(run_id, name), self._begun.get(run_id)
        if not code or not attempt.config.exists():
            return {}
        log = AccessLog.of(attempt)
        may_have_args = begun.has_resume_args if begun else bool(self._settings.resume_args)
        resumed = not name.startswith("1-") and bool(
            may_have_args or log.resumed or any(len(curves.spans(one)) > 1 for one in attempt.row_logs)
        )
        fields: Record = {"used": self._observer.store(attempt, log, code, is_remote), "resumed": resumed}
        if begun and not resumed:
            now = leftovers.stamps(run_dir := self._folder.run_dir(run_id))
            old = sorted(path for path, stamp in begun.files.items() if now.get(path) == stamp)
            fields |= {"old_files": [str(path.relative_to(run_dir)) for path in old]} if old else {}
        return fields

    def set_aside_old_files(self, run: Run, names: list[str], end: Record) -> None:
        """Move the files of dead attempts, if the one that finished has done all their steps again.

        Otherwise it may have skipped what it found there, and they stay, as `old_files` of its `end`.
        """
        old = end.pop("old_files", None)
        if not old or end["reason"] is not Reason.DONE:
            return
        *earlier, attempt = self._attempts(run.id, names)
        steps = [step for one in earlier if (step := curves.progress(one).step) is not None]
        has_own_steps = counters(end["metrics"]) or curves.progress(attempt).total_steps
        if not steps or not has_own_steps or (end["step"] or 0) < max(steps):
            end["old_files"] = old[:_MOST_LISTED]
            return
        run_dir = self._folder.run_dir(run.id)
        leftovers.set_aside((run_dir / name for name in old), run_dir, attempt)
        moved = f"{count(len(old), 'file')} of its earlier attempts moved to {shown(attempt.left_files)}"
        text = f"started over, so {moved}."
        self._tell("old files", run, text)

    def tell_of_code(self, run: Run, end: Record) -> None:
        """Say which edited files a run got the old version of, and which it got another version of than others."""
        self._begun.pop(run.id, None)
        if not (digest := end.get("used")):
            return
        frozen = AccessLog.of(self._folder.attempt(run.id, end["name"])).frozen
        if edited := sorted(frozen - self._named):
            self._named.update(edited)
            text = (
                f"got {listed(edited)} from before your edit. The next `sweeper run` takes the new version."
            )
            self._tell("frozen", run, text)
        version = self._versions.read(digest)
        self._first_hashes |= dict.fromkeys(version.wrote, "")
        other = {
            name
            for name, one in sorted(version.files)
            if name not in version.own and self._first_hashes.setdefault(name, one) not in (one, "")
        }
        if other:
            text = f"is recorded with another version of {listed(sorted(other))}, which changed during the sweep."
            self._tell("other code", run, text)
