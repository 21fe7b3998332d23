"""Keeps runs that write the same file outside their own folders from spoiling each other's results.

An attempt is spoilt if a file that it writes and reads may have been another run's as it read it. That is so if
the other run writes the file too, and had not ended when the version that was read was made.
"""

import math
import os
import shutil
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import pairwise, takewhile
from pathlib import Path

from sweeper import clock
from sweeper.engine.messages import Ending
from sweeper.model import ROOT, Reason, Run, Sweep
from sweeper.nested import flatten
from sweeper.project import scan
from sweeper.project.used import AccessLog
from sweeper.store import jsonl, leftovers
from sweeper.store.folder import AttemptDir
from sweeper.store.journal import Attempt, History

SPOILT = "shared a file with another run"  # so begins the message of a spoilt attempt's end
COPIES = "written"  # the folder in `run_dir` that gets a finished run's versions
_FIX = "${sweeper:run_dir}"
_MOST_UNSHARED_BYTES = 2 << 30  # a larger file is copied only once a second run has written it
# These are not copied: their text could hold a key, and the numbers of a table are kept as metrics.
_TEXTS = (
    ".json",
    ".jsonl",
    ".ndjson",
    ".csv",
    ".tsv",
    ".yaml",
    ".yml",
    ".toml",
    ".ini",
    ".cfg",
    ".txt",
    ".log",
)
_HEARTBEAT_LAG_S = 2.0


@dataclass
class _Use:
    """Holds what one attempt has done with files outside its run's folder. Times are by this session's clock."""

    run_id: str
    directory: AttemptDir
    disk: str | None  # the lease or remote machine whose copy of the project it had
    started: float
    ended: float = math.inf
    run: Run | None = None  # only this session's own attempts have it
    is_current: bool = True  # it shows what the runs that are still to start will do
    is_spoilt: bool = False
    is_final: bool = False  # its logs were read after its end
    wrote: set[str] = field(default_factory=set)
    stack: Collection[str] = ()  # what it wrote may be the file of any of these runs
    log: AccessLog = field(default_factory=AccessLog)
    log_bytes: int = 0


class Clashes:
    def __init__(self, sweep: Sweep, history: History, session: str) -> None:
        self._root, self._history, self._session = sweep.root.resolve(), history, session
        self._is_bench = sweep.bench is not None  # it runs copies of one run, and keeps no results
        self._reset()

    def _reset(self) -> None:
        self._uses: defaultdict[str, dict[str, _Use]] = defaultdict(dict)  # by run and attempt, in order
        self._writers: defaultdict[str, list[_Use]] = defaultdict(list)  # by path
        self._contested: set[str] = set()  # several runs write these, and one of them has read the file too
        self._read_by_a_writer: set[str] = set()
        self._updated: set[str] = set()  # a run began with these, and wrote them anew
        self._only_read_at: dict[str, float] = {}  # when the newest attempt to do only that began
        self._has_warned = self._has_finished_one = False

    def recall(self, code: str, run_ids: Collection[str]) -> None:
        """Take in earlier sessions. Only their attempts at these runs with this code make runs go one at a time."""
        self._reset()  # `end_unwatched` may have taken them in, without knowing which count
        for attempt in self._history.all_attempts():
            is_current = attempt.code == code and attempt.run_id in run_ids
            self._follow(attempt, is_current)
            self._has_finished_one |= is_current and attempt.reason is Reason.DONE

    def begin(self, run: Run, name: str, remote: str | None) -> None:
        """Follow an attempt from now on. `remote` is its machine, if that has its own copy of the project."""
        for earlier in self._history.attempts.get(run.id, ()):
            self._follow(earlier)
        directory = self._history.folder.attempt(run.id, name)
        self._uses[run.id][name] = _Use(run.id, directory, remote or self._lease(), clock.now(), run=run)

    def check(self, run: Run, name: str) -> str | None:
        """Read what an attempt has done, and return a warning for the first file that two runs have written."""
        self._read(use := self._uses[run.id][name])
        for path in () if self._has_warned else sorted(use.wrote):
            if other := next((one.run for one in self._rivals(use, path) if one.run), None):
                self._has_warned = True
                return (
                    f"Runs {other.label} and {run.label} both write {path}, so one overwrites the other's. "
                    f"{fix(self._root, run, self._root / path)}"
                )
        return None

    def why_one_at_a_time(self) -> str | None:
        """Return a sentence if runs must not go side by side."""
        for path in sorted(self._contested):
            if not self._is_cache(path):
                return (
                    f"Runs go one at a time for as long as each writes and reads {path}. "
                    f"To have them go side by side, keep it under {_FIX}."
                )
        return None

    def is_doomed(self, run_id: str, name: str) -> bool:
        """Say whether a running attempt is spoilt, or is bound to be if it does what other runs have done."""
        use = self._uses[run_id][name]
        is_beside_a_writer = (
            other.ended > use.started
            for path in use.wrote & self._contested
            for other in self._rivals(use, path)
        )
        use.is_spoilt = use.is_spoilt or any(is_beside_a_writer) or any(self._misread(use))
        return use.is_spoilt

    def end(self, run_id: str, ending: Ending) -> Ending:
        """Return an attempt's ending, changed if it is spoilt. Its files are then moved out of the next one's way."""
        use = self._uses[run_id][ending.status.name]
        use.ended = clock.now()
        self._read(use)
        if self._written_by_run(use):
            self._read_others()
        return self._judge(use, ending)

    def end_unwatched(self, attempt: Attempt, ending: Ending) -> Ending:
        """Do as `end` does for an attempt whose controller has died."""
        self._follow_all()
        self._read_running()
        use = self._uses[attempt.run_id].get(attempt.name)
        return self._judge(use, ending) if use else ending

    def copy_files(self, run_id: str, name: str) -> None:
        """Copy into a finished run's folder its versions of the files that other runs overwrite.

        The first run to finish cannot know which those are, so it copies all but caches and the largest.
        """
        use = self._uses[run_id][name]
        is_first, self._has_finished_one = not self._has_finished_one, True
        if use.disk != self._lease() or len(use.stack) > 1:  # in a stack, a file may be any member's
            return
        for path in sorted(self._written_by_run(use)):
            source, within = self._root / path, Path(path.lstrip(os.sep))
            target = self._history.folder.run_dir(run_id) / COPIES / within
            may_hold_keys = scan.holds_keys(within) or path.lower().endswith(_TEXTS)
            if may_hold_keys or not os.access(source, os.R_OK) or not source.is_file():
                continue
            may_be_shared = is_first and source.stat().st_size <= _MOST_UNSHARED_BYTES
            is_due = may_be_shared or target.exists() or any(self._rivals(use, path))
            if is_due and not self._is_cache(path):
                self._copy_if_own(use, path, target)

    def _copy_if_own(self, use: _Use, path: str, target: Path) -> None:
        partial = target.with_name(f".{target.name[:200]}.partial")
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(self._root / path, partial)
            if self._is_own(use, path):  # asked afterwards, as a run may have begun to write it meanwhile
                partial.replace(target)
        except OSError as error:
            if jsonl.is_disk_full(error):
                raise
        finally:
            with suppress(OSError):
                partial.unlink()

    def _is_cache(self, path: str) -> bool:
        """Say whether the newest attempt to use a file has only read it."""
        written_at = max(one.started for one in self._writers[path])
        return path not in self._updated and self._only_read_at.get(path, -math.inf) > written_at

    def _judge(self, use: _Use, ending: Ending) -> Ending:
        path = next(self._misread(use), None)
        if use.is_spoilt and ending.reason is not Reason.DONE:  # it was ended because it was doomed
            path = path or min(use.wrote & self._contested, default=None)
        use.is_spoilt = bool(path)
        if not path or use.directory.superseded.exists():
            return ending
        run_dir = self._history.folder.run_dir(use.run_id)
        saved = (one.directory.checkpoints for one in self._uses[use.run_id].values())
        files = [file for folder in (run_dir, *saved) for file in leftovers.stamps(folder)]
        leftovers.set_aside(files, run_dir.parent, use.directory)
        reason = ending.reason if ending.reason is Reason.DISK_FULL else Reason.PAUSED
        status = replace(ending.status, usage=replace(ending.status.usage, saved_step=None))
        message = f"{SPOILT}: {path}" if reason is Reason.PAUSED else ending.message
        return replace(ending, reason=reason, status=status, message=message, kept_s=0.0)

    def _misread(self, use: _Use) -> Iterator[str]:
        """Yield the files of which an attempt may have read another run's version."""
        made_at = {path: use.started + max(0.0, after_s) for path, after_s in use.log.reread.items()}
        by_earlier = {path for one in self._resumed_by(use) for path in one.wrote}
        for path, after_s in use.log.found.items():
            if path in by_earlier:  # it came back for its own version
                made_at[path] = use.started + after_s
            elif path in use.wrote:
                made_at[path] = use.started + max(0.0, after_s)
        for path, time in made_at.items():
            if any(other.ended >= time for other in self._rivals(use, path)):
                yield path

    def _resumed_by(self, use: _Use) -> Iterator[_Use]:
        """Yield the run's attempts before this one, back to its last fresh start."""
        earlier = list(takewhile(lambda one: one is not use, self._uses[use.run_id].values()))
        return takewhile(lambda one: not one.is_spoilt, reversed(earlier))

    def _written_by_run(self, use: _Use) -> set[str]:
        return use.wrote.union(*(one.wrote for one in self._resumed_by(use)))

    def _rivals(self, use: _Use, path: str) -> Iterator[_Use]:
        """Yield the attempts of other runs that have written the same file, newest first."""
        writers, own = reversed(self._writers.get(path, ())), {use.run_id, *use.stack}
        return (one for one in writers if one.disk == use.disk and own.isdisjoint(one.stack or [one.run_id]))

    def _is_own(self, use: _Use, path: str) -> bool:
        """Say whether a file, as it is now, can only be this run's."""
        changed, began = (one.stat().st_ctime for one in (self._root / path, use.directory.config))
        self._read_others()
        return all(other.ended < use.started + changed - began for other in self._rivals(use, path))

    def _lease(self) -> str | None:
        own = self._history.sessions.get(self._session)
        return own.lease if own else None

    def _follow_all(self) -> None:
        for attempt in self._history.all_attempts():
            self._follow(attempt)

    def _follow(self, attempt: Attempt, is_current: bool = True) -> None:
        """Take in an attempt as the journals have it, unless this object follows it itself."""
        use, sessions = self._uses[attempt.run_id].get(attempt.name), self._history.sessions
        if use and (use.run or use.is_final):
            return
        session, own = sessions[attempt.session], sessions.get(self._session)
        shift_s = (own.clock_ahead_s if own else 0.0) - session.clock_ahead_s
        if not use:
            directory = self._history.folder.attempt(attempt.run_id, attempt.name)
            use = _Use(
                attempt.run_id, directory, session.lease, attempt.started + shift_s, is_current=is_current
            )
            self._uses[attempt.run_id][attempt.name] = use
        may_live_s = (session.start and session.timeout_s) or _HEARTBEAT_LAG_S
        use.ended = (attempt.ended or session.last_seen + may_live_s) + shift_s
        use.is_spoilt, use.is_final = attempt.message.startswith(SPOILT), attempt.ended is not None
        self._read(use)

    def _read_others(self) -> None:
        """Catch up with what the running attempts have done, here and under other workers."""
        if (own := self._history.sessions.get(self._session)) and own.start and not own.lease:
            self._history.refresh()
            self._follow_all()
        self._read_running()

    def _read_running(self) -> None:
        for use in (one for each in self._uses.values() for one in each.values() if one.ended == math.inf):
            self._read(use)

    def _read(self, use: _Use) -> None:
        if self._is_bench:
            return
        records = list(jsonl.read(use.directory.written))
        use.stack = records[0].get("stack", ()) if records else ()
        paths = (record.get("path") for record in records)
        for path in {one for one in paths if isinstance(one, str)} - use.wrote:
            use.wrote.add(path)
            self._writers[path].append(use)
        if self._writers and (use.wrote or not use.is_final):  # most write nothing outside their folder
            size = use.directory.used.stat().st_size if use.directory.used.exists() else 0
            if size != use.log_bytes:
                log = AccessLog.of(use.directory)
                use.log, use.log_bytes = AccessLog(reread=log.reread, found=log.found), size
        if not use.is_current:
            return
        self._updated |= {path for path in use.wrote if use.log.found.get(path, 0.0) < 0}
        self._read_by_a_writer |= use.wrote & {*use.log.found, *use.log.reread}
        self._contested |= {
            path for path in use.wrote & self._read_by_a_writer if any(self._rivals(use, path))
        }
        for path in use.log.found.keys() - self._written_by_run(use):
            self._only_read_at[path] = max(use.started, self._only_read_at.get(path, -math.inf))


def fix(root: Path, run: Run, path: Path) -> str:
    """Name the argument that leads to the file, if there is one."""
    named = {key: value for key, value in flatten(run.config).items() if isinstance(value, str)}
    for before, word in pairwise(run.argv or ()):
        flag, _, value = word.rpartition("=")
        if flag or before.startswith("-"):
            named[flag or before] = value
    places = {
        (root / os.path.expanduser(value.replace(ROOT, "."))).resolve(): name
        for name, value in named.items()
        if value and "\0" not in value and len(value) < 256
    }
    for place in (path, *path.parents):
        if place in places and place != root:
            return f"Set {places[place]} to {_FIX}{f'/{path.name}' if place == path else ''}."
    return f"Give the program {_FIX} as its output folder, or have it write under sweeper.run_dir()."
