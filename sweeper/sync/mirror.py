"""Holds the rule for copying a sweep folder from another machine, whether over Ray, over SSH or through a bucket.

A copy is whole at every instant: the journals are measured first and sent last, so every file that they
mention has arrived before them, and nothing is deleted until what supersedes it is there.
"""

import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from stat import S_ISREG
from typing import NamedTuple, Protocol

from sweeper.model import State
from sweeper.store import checkpoints, cleaned
from sweeper.store.folder import Folder
from sweeper.store.journal import History
from sweeper.store.steering import Steering

HEAVY_BYTES = 8 << 20  # an unfinished run's larger files travel with its checkpoints
_CHUNK_BYTES = 1 << 20

_JOURNAL = re.compile(r"(journal|leases)/[^/]+\.jsonl")
_LOG = re.compile(r"(journal|leases)/[^/]+\.(jsonl|log)|runs/[^/]+/(?!files/)[^/]+/[^/]+\.(jsonl|log)")
_CHECKPOINT = re.compile(r"runs/([^/]+)/(?!files/)[^/]+/checkpoints/[^/]+")
_OWN_FILE = re.compile(r"runs/([^/]+)/files/.+", re.DOTALL)
_IN_RUN = re.compile(r"runs/([^/]+)/([^/]+)/.+", re.DOTALL)
_SHARED = ("files", "wandb")  # the folders that all of a run's attempts write to
_PARTIAL = re.compile(r"\..*\.partial", re.DOTALL)
_LOCAL = re.compile(
    r"\..*|(set-aside|from|claims|starts)/.*|(.*/)?\.[^/]*\.partial|leases/[^/.]+\.(jsonl|launch\.log|funds\.json)",
    re.DOTALL,
)


class Stamp(NamedTuple):
    size: int
    changed_ms: int

    @classmethod
    def of(cls, stat: os.stat_result) -> "Stamp":
        return cls(stat.st_size, stat.st_mtime_ns // 1_000_000)


Index = dict[str, Stamp]  # by path within the sweep folder


@dataclass(frozen=True)
class Changes:
    files: Index  # in the order in which to copy them
    gone: list[str]  # to delete afterwards


class Destination(Protocol):
    """Keeps a copy of a rented machine's folder, away from that machine."""

    every_s: float

    def have(self) -> Index: ...

    def thinned(self, changes: Changes) -> Changes:
        """Return the part of a light round's changes that is worth sending now."""
        return changes

    def push(self, changes: Changes, is_growing: Callable[[str], bool] = ...) -> None:
        """Make the changes. `is_growing` says whether a file may yet change again."""

    def pull(self) -> None: ...


def is_log(name: str) -> bool:
    """Say whether a file only grows, so that of two copies the longer is the newer."""
    return bool(_LOG.fullmatch(name))


def is_journal(name: str) -> bool:
    return bool(_JOURNAL.fullmatch(name))


def is_mirrored(name: str) -> bool:
    """Say whether a file belongs in a copy. This also refuses a name that leads out of the folder."""
    return not _LOCAL.fullmatch(name) and is_inside(name)


def is_inside(name: str) -> bool:
    return not {"", ".", ".."} & set(name.split("/")) and "\0" not in name


def checkpoint_of(name: str) -> str | None:
    """Return the run's id if this file is one of its checkpoints."""
    return match[1] if (match := _CHECKPOINT.fullmatch(name)) else None


def state_of(name: str) -> str | None:
    """Return the run's id if it resumes from this file, which is a checkpoint or a file of its own."""
    return checkpoint_of(name) or (match[1] if (match := _OWN_FILE.fullmatch(name)) else None)


def run_of(name: str) -> str | None:
    return match[1] if (match := _IN_RUN.fullmatch(name)) else None


def moves_with_run(name: str) -> bool:
    """Say whether a file is written or deleted by whichever attempt has its run, and not by one attempt alone."""
    return bool(checkpoint_of(name) or ((match := _IN_RUN.fullmatch(name)) and match[2] in _SHARED))


def stamps(base: Path, *parts: str) -> Index:
    """Return the stamps of the files at or under each part of `base`, or all of it. They are measured in order."""
    found: Index = {}
    for part in parts or (".",):
        # Unlike rglob, os.walk survives a run deleting a folder meanwhile.
        below = (Path(directory, name) for directory, _, names in os.walk(base / part) for name in names)
        for path in chain([base / part], below):
            with suppress(OSError):
                if S_ISREG((stat := path.stat()).st_mode) and not _PARTIAL.fullmatch(path.name):
                    found.setdefault(path.relative_to(base).as_posix(), Stamp.of(stat))
    return found


def index(folder: Folder, under: Path | None = None) -> Index:
    """Return the stamps of the files that belong in a copy of the folder."""
    found = stamps(folder.path, str((under or folder.path).relative_to(folder.path)))
    return {name: stamp for name, stamp in found.items() if is_mirrored(name)}


def differs(name: str, stamp: Stamp, have: Index) -> bool:
    if name not in have:
        return True
    return stamp.size > have[name].size if is_log(name) else stamp != have[name]


def journals_last(files: Index) -> Index:
    """Return the files in the order in which to copy them: plain files, logs, metrics, and then journals.

    Metrics commit checkpoints, and journals commit attempts. The lease's journal, which ends the sweep, is last.
    """

    def rank(name: str) -> tuple[bool, bool, bool, str]:
        return is_log(name), is_journal(name), name.endswith("/metrics.jsonl"), name

    return {name: files[name] for name in sorted(files, key=rank)}


def newest_checkpoint(history: History, run_id: str) -> list[str]:
    folder = history.folder
    lineage = [folder.attempt(run_id, attempt.name) for attempt in history.attempts.get(run_id, [])]
    return [one.path.relative_to(folder.path).as_posix() for one in checkpoints.committed(lineage)[:1]]


def running(history: History, lease_id: str) -> set[str]:
    """Return the ids of the runs that are running on a lease."""
    last = (tries[-1] for tries in history.attempts.values() if tries[-1].state is State.RUNNING)
    return {one.run_id for one in last if history.sessions[one.session].lease == lease_id}


def growing(history: History, lease_id: str) -> Callable[[str], bool]:
    """Return a test for the files that a lease is still writing, for as long as its controller is not over."""
    runs = running(history, lease_id)
    return lambda name: run_of(name) in runs or name.startswith(("journal/", "leases/"))


def changes(history: History, lease_id: str, have: Index, heavy: bool) -> Changes:
    """Return what a copy that holds `have` lacks. An unfinished run's checkpoint is included only if `heavy`.

    A fleet's machine also has copies of the others' files, and leaves those out. It does include the checkpoint of a
    run that it has put back in the queue, since another machine may take that run as soon as the journal arrives.
    """
    folder = history.folder
    in_fleet = folder.is_shared()
    journals = index(folder, folder.leases) | index(folder, folder.journals)
    history.refresh()
    here = {name for name, session in history.sessions.items() if session.lease == lease_id}
    last = {run_id: tries[-1] for run_id, tries in history.attempts.items() if tries[-1].session in here}
    over = {run_id for run_id, attempt in last.items() if attempt.state not in (State.RUNNING, State.WAITING)}
    # These are chosen before the logs are measured, so that each one's commit line goes with it.
    newest = {
        run_id: newest_checkpoint(history, run_id)
        for run_id in last.keys() - over
        if heavy or (in_fleet and last[run_id].state is State.WAITING)
    }
    present = index(folder) | {name: stamp for name, stamp in journals.items() if is_journal(name)}
    if in_fleet:
        present = {name: stamp for name, stamp in present.items() if _is_own(name, lease_id, here, last)}

    def is_due(name: str, stamp: Stamp) -> bool:
        if is_set_aside(name, history.steering, lambda run_id: run_id not in history.attempts):
            return False
        if name.startswith("requests/"):  # it goes only once this round has applied it
            return Path(name).stem in history.steering.names
        if is_journal(name):
            return name in journals
        if state_of(name) in over or is_log(name):
            return True
        if run_id := checkpoint_of(name):
            return name in newest.get(run_id, ())
        return heavy or stamp.size <= HEAVY_BYTES or state_of(name) in newest

    def is_gone(name: str) -> bool:
        if (run_id := checkpoint_of(name)) and run_id not in over:
            chosen = newest.get(run_id)
            return bool(chosen and chosen[0] in present and name not in chosen)
        return name not in present and (state_of(name) in over or state_of(name) in newest)

    due = {
        name: stamp for name, stamp in present.items() if differs(name, stamp, have) and is_due(name, stamp)
    }
    return Changes(journals_last(due), [name for name in have if is_gone(name)])


def _is_own(name: str, lease_id: str, sessions: set[str], runs: Collection[str]) -> bool:
    """Say whether a file is a lease's to send, given its sessions and the runs whose last attempt was there."""
    if match := _IN_RUN.fullmatch(name):
        ran_it = any(match[2].endswith(session.partition("-")[2]) for session in sessions)
        return match[1] in runs if moves_with_run(name) else ran_it
    own = (f"leases/{lease_id}.", f"strays/{lease_id}/", *(f"journal/{session}." for session in sessions))
    return name.startswith((*own, "code/", "packages/"))


def is_set_aside(name: str, steering: Steering, has_old_files: Callable[[str], bool]) -> bool:
    """Say whether a file is one that `redo` set aside. An attempt's name tells; for a run's own, the caller does."""
    if not steering.redos or not (match := _IN_RUN.fullmatch(name)) or match[1] not in steering.redos:
        return False
    return has_old_files(match[1]) if match[2] in _SHARED else steering.sets_aside(match[1], match[2])


def _redone_since(folder: Folder, steering: Steering, copy: Index) -> set[str]:
    """Return the ids of the runs that were set aside by a request which the copy does not have."""
    return {
        run_id
        for run_id, redos in steering.redos.items()
        if folder.request(redos[-1].name).relative_to(folder.path).as_posix() not in copy
    }


def for_upload(folder: Folder, changes: Changes, have: Index) -> Changes:
    """Add the deletions that go with a `redo`, so that an upload never has both the request and the old files."""
    steering = Steering(folder)
    redone = _redone_since(folder, steering, have) - _redone_since(folder, steering, have | changes.files)
    old = [
        name
        for name in (have if redone else ())
        if (match := _IN_RUN.fullmatch(name)) and match[1] in redone and match[2] in _SHARED
    ]
    return Changes(changes.files, [*changes.gone, *(name for name in old if name not in changes.files)])


class Changed(Exception):
    """A file went away or was rewritten while it was being read. The next round takes it."""


def read(folder: Folder, name: str, stamp: Stamp, offset: int = 0) -> Iterator[bytes]:
    """Yield the file as it was when it was stamped, or raise `Changed`."""
    try:
        with open(folder.path / name, "rb") as file:
            file.seek(offset)
            while (left := stamp.size - file.tell()) > 0:
                if not (chunk := file.read(min(left, _CHUNK_BYTES))):
                    raise Changed(name)
                yield chunk
            if not is_log(name) and Stamp.of(os.fstat(file.fileno())).changed_ms != stamp.changed_ms:
                raise Changed(name)
    except FileNotFoundError:
        raise Changed(name) from None


def write(folder: Folder, name: str, stamp: Stamp, chunks: Iterable[bytes], offset: int = 0) -> None:
    """Extend a log or replace another file. It is harmless twice, even from two processes at once."""
    path = folder.path / name
    if not is_log(name):
        replace(path, stamp, chunks)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
        file.seek(offset)
        file.writelines(chunks)


def replace(path: Path, stamp: Stamp, chunks: Iterable[bytes]) -> None:
    """Swap a whole file in. The old one stays if `chunks` raises."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{os.urandom(6).hex()}.partial")
    try:
        with open(partial, "wb") as file:
            file.writelines(chunks)
        os.utime(partial, ns=(stamp.changed_ms * 1_000_000,) * 2)
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def apply(
    target: Folder, changes: Changes, source: Callable[[str, Stamp, int], Iterable[bytes] | None], have: Index
) -> Changes:
    """Make the changes in `target`, update `have`, and return those made, which omit files that changed meanwhile.

    `source` returns a file's bytes from an offset, or None if it has put the file in place itself.
    """
    done, skipped = {}, set()
    for name, stamp in changes.files.items():
        offset = have[name].size if name in have and is_log(name) else 0
        try:
            if (chunks := source(name, stamp, offset)) is not None:
                write(target, name, stamp, chunks, offset)
            done[name] = have[name] = stamp
        except Changed:
            skipped.add(state_of(name))
    gone = [name for name in changes.gone if state_of(name) not in skipped]
    for name in gone:
        (target.path / name).unlink(missing_ok=True)
        have.pop(name, None)
    return Changes(done, gone)


def copy(source: Folder, target: Folder, changes: Changes) -> Changes:
    """Make the changes from one folder to another on this machine, and return those made."""

    def chunks(name: str, stamp: Stamp, offset: int) -> Iterator[bytes] | None:
        linked = checkpoint_of(name) and _link(source.path / name, target.path / name)
        return None if linked else read(source, name, stamp, offset)

    return apply(target, changes, chunks, {})


def _link(source: Path, target: Path) -> bool:
    """Hard-link a checkpoint, as a full disk has no room for a copy. That is safe because it never changes."""
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        os.link(source, target)
    except OSError:
        return False
    return True


def adopt(downloaded: Folder, folder: Folder, changes: Changes) -> None:
    """Move a download into the folder. A log is cut to its size in the index, as an upload may have overtaken that."""
    for name, stamp in changes.files.items():
        path, target = downloaded.path / name, folder.path / name
        if is_log(name):
            write(folder, name, stamp, read(downloaded, name, stamp))
        else:
            os.utime(path, ns=(stamp.changed_ms * 1_000_000,) * 2)
            target.parent.mkdir(parents=True, exist_ok=True)
            os.replace(path, target)
    for name in changes.gone:
        (folder.path / name).unlink(missing_ok=True)


def missing(folder: Folder, copy: Index) -> Changes:
    """Return what to download from a bucket, whose copy may be older than the folder."""
    have, steering = index(folder), Steering(folder)
    have = {name: Stamp(*stamp) for name, stamp in cleaned.deleted(folder).items()} | have
    redone = _redone_since(folder, steering, copy)
    copy = {name: one for name, one in copy.items() if not is_set_aside(name, steering, redone.__contains__)}
    current = all(
        stamp.size <= copy.get(name, Stamp(0, 0)).size
        for name, stamp in have.items()
        if name.startswith("journal/") and name.endswith(".jsonl")
    )
    due = {
        name: stamp
        for name, stamp in copy.items()
        if is_mirrored(name) and differs(name, stamp, have)
        if current or is_log(name) or name not in have or stamp.changed_ms > have[name].changed_ms
    }
    saved = {checkpoint_of(name) for name in copy} - {None} if current else set()
    return Changes(
        journals_last(due), [name for name in have if checkpoint_of(name) in saved and name not in copy]
    )
