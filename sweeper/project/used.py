"""Works out which version of the code an attempt got, from the log of `trial/used.py`.

A version has the modules that the attempt imported, other than installed packages; the source, config and text files
of up to 1 MiB that its Python opened or failed to open; the modules and YAML files of a folder that it listed; the
small files that its command or config names; and the scripts that it started or that those mention. If its Python ran
without sweeper's PYTHONPATH, it has all the project's source. It leaves out hidden and temporary files, more than 50
text files of one folder, and what the runs themselves write.

Each line of the log has four fields, separated by tabs: a kind, a hash, a time in nanoseconds, and a file's name,
which is relative within the project. The kinds are:

- `python`: a Python process began.
- `read`, `frozen`: it read this version of a file, or `missing`, from the disk or from the snapshot. The time is the
  file's last change. A name that ends in `/` is a folder that it listed.
- `wrote`, `started`: it wrote this file, or handed this script to another program.
- `programs`: a program that logs nothing was at work, from the time in the second field to that in the third.
- `resumed`: it read this file of an earlier attempt in `run_dir`.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from sweeper.project import code_version, scan
from sweeper.store.folder import AttemptDir, Folder
from sweeper.store.journal import Attempt
from sweeper.store.jsonl import Record
from sweeper.store.versions import MISSING, Versions, differences
from sweeper.text import decode

_LISTED = (".py", ".yaml", ".yml")  # as in trial/used.py


@dataclass
class AccessLog:
    """Holds what an attempt's Python processes have logged."""

    reads: list[tuple[str, str, int]] = field(default_factory=list)  # name, hash, and time of change in ns
    frozen: set[str] = field(default_factory=set)  # it got these from the snapshot
    wrote: set[str] = field(default_factory=set)
    made: set[str] = field(default_factory=set)  # it wrote these, and then read them
    started: set[str] = field(default_factory=set)  # scripts that it handed to other programs
    # When programs that log nothing were at work.
    programs: list[tuple[int, int]] = field(default_factory=list)
    resumed: list[str] = field(default_factory=list)  # what it read of earlier attempts' files in `run_dir`
    # These have the files that it read after writing them, and without having done so. For each, they say when
    # the oldest version that it got was made, in seconds from the attempt's start.
    reread: dict[str, float] = field(default_factory=dict)
    found: dict[str, float] = field(default_factory=dict)
    has_python: bool = False

    @classmethod
    def of(cls, attempt: AttemptDir) -> "AccessLog":
        log, text = cls(), ""
        with suppress(OSError):
            text = os.fsdecode(attempt.used.read_bytes())
        for kind, digest, time_ns, name in re.findall(r"(?m)^(\w+)\t(\w*)\t(-?\d*)\t(.*)\n", text):
            if kind in ("read", "frozen"):
                log.made |= {name} & log.wrote
                log.reads.append((name, digest, int(time_ns or 0)))
            elif kind == "programs":
                log.programs.append((int(digest), int(time_ns)))
            elif kind == "resumed":
                log.resumed.append(name)
            elif kind in ("reread", "found"):
                getattr(log, kind).setdefault(name, int(time_ns or 0) / 1e9)
            if kind in ("frozen", "wrote", "started"):
                getattr(log, kind).add(name)
            log.has_python |= kind == "python" or (bool(digest) and name.endswith(".py"))
        return log

    def is_by_programs(self, changed_ns: int) -> bool:
        return any(began <= changed_ns <= ended for began, ended in self.programs)


def end_programs(attempt: AttemptDir, thawed: Path | None) -> None:
    """Log the span in which an ended attempt's programs were at work after its last Python, as its hooks would."""
    with suppress(OSError):
        since_ns = attempt.programs.stat().st_ctime_ns
        attempt.programs.touch()
        until_ns = attempt.programs.stat().st_ctime_ns
        attempt.programs.unlink()
        with open(attempt.used, "a") as log:
            log.write(f"programs\t{since_ns}\t{until_ns}\t\n")
        if thawed:
            thawed.mkdir(parents=True, exist_ok=True)
            with open(thawed / f".programs-{os.uname().nodename}", "a") as spans:
                spans.write(f"{since_ns} {until_ns}\n")


def current_hash(root: Path, name: str) -> str:
    """Return the hash of a file as it is now, or of a folder's listing if the name ends in a slash."""
    try:
        if not name.endswith("/"):
            return scan.file_hash(root / name)
        found = sorted(one for one in os.listdir(root / name) if one.endswith(_LISTED))
    except OSError:
        return MISSING
    return scan.bytes_hash(os.fsencode("\n".join(found)))


def outdated(root: Path, folder: Folder, runs: Mapping[str, Sequence[Attempt]]) -> dict[str, set[str]]:
    """Return, for each run that had other code than today's, the files that differ. `runs` has their attempts.

    A file that is not here counts only if it is known to have been: a run elsewhere may have fetched it.
    """
    versions = Versions(folder)
    used = {run_id: versions.of(attempts) for run_id, attempts in runs.items()}
    starts = {attempt.code for attempts in runs.values() for attempt in attempts if attempt.code}
    were_here = {name for code in starts for name, _ in versions.read(code).files}
    now = {name: current_hash(root, name) for name in differences(used).inputs}
    now = {name: digest for name, digest in now.items() if digest != MISSING or name in were_here}
    changed = {
        version: {name for name, digest in version.files if now.get(name, digest) != digest}
        for version in {version for each in used.values() for _, version in each}
    }
    found = {run_id: set[str]().union(*(changed[one] for _, one in each)) for run_id, each in used.items()}
    return {run_id: names for run_id, names in found.items() if names}


class Observer:
    """Stores the version that each attempt of a session got."""

    def __init__(self, root: Path, folder: Folder) -> None:
        self._root, self._folder = root, folder
        self._starts: dict[str, Record] = {}
        self._hashes: dict[tuple[str, int], str] = {}
        self._watched: set[str] | None = None  # what every attempt so far has read, other than modules

    def store(self, attempt: AttemptDir, log: AccessLog, code: str, is_remote: bool) -> str:
        """Store an ended attempt's version, and return its digest. `code` is the project's when the sweep began.

        A remote machine has a copy of the project as it was then.
        """
        if code not in self._starts:
            self._starts[code] = code_version.stored(self._folder, code)
        start = self._starts[code]
        then = start.get("files", {}) | start.get("inputs", {})
        got: defaultdict[str, set[str]] = defaultdict(set)
        own = {}
        for name, digest, changed_ns in log.reads:
            got[name].add(digest)
            if name in log.made or log.is_by_programs(changed_ns):
                own[name] = {digest}
        for name in self._unseen(attempt, start, log) - got.keys():
            got[name] = {then[name]} if is_remote else self._candidates(name, then[name], attempt, log, own)
        for name in () if is_remote else (self._watched or set()) - got.keys():
            # The run may have looked for it, which leaves no trace.
            if not os.path.lexists(self._root / name):
                got[name] = {MISSING}
        for name, digest in start.get("configs", {}).items():  # their values are in the runs' ids
            got[name] = got[name] | {digest} if got[name] - {digest} else set()
        # A table that each run reads and adds to is no code, but a module is, whoever has written it.
        wrote = {name for name in log.wrote if not name.endswith(".py")}
        wrote |= {f"{os.path.dirname(name)}/" for name in log.wrote if name.endswith(_LISTED)}
        files = {
            name: sorted(own.get(name, digests))
            for name, digests in sorted(got.items())
            if digests and name not in wrote and not scan.holds_keys(Path(name))
        }
        read = {name for name, digests in files.items() if MISSING not in digests and name not in own}
        if log.has_python and not is_remote:
            inputs = (name for name in read if not name.endswith(".py") and not os.path.isabs(name))
            missed = {name for name in self._watched or () if MISSING in files.get(name, ())}
            self._watched = set(inputs) if self._watched is None else self._watched & (read | missed)
        inside = sorted(name for name in wrote if not os.path.isabs(name))
        record = {"used": files, "own": sorted(own.keys() & files.keys()), "wrote": inside}
        return code_version.store_used(self._folder, record)

    def _unseen(self, attempt: AttemptDir, start: Record, log: AccessLog) -> set[str]:
        """Return the files that the attempt may have used with no trace in its log.

        Those are the ones that it was told of, and the scripts that those mention. If Python ran without logging,
        as it does where PYTHONPATH is replaced, they are all the project's source.
        """
        sources, seen = list(start.get("files", ())), {os.path.basename(name) for name, _, _ in log.reads}
        told = "".join(_texts(attempt.config, attempt.command))
        found = {name for name in start.get("inputs", ()) if _mentions(told, name)}
        texts = [told, " ".join(log.started)]
        unlogged = set()  # scripts that were mentioned, and that no Python was seen to load
        for text in texts:
            for name in (one for one in sources if one not in found and _mentions(text, one)):
                if not name.endswith(".py"):
                    found.add(name)
                    texts += _texts(self._root / name)
                elif os.path.basename(name) not in seen:
                    unlogged.add(name)
        found |= {name for name in unlogged if _mentions(told, name)}
        loses_hooks = re.search(r"PYTHONPATH=(?!.*PYTHONPATH)|python[\d.]* +-[IES]", "\n".join(texts[2:]))
        if any(loses_hooks or os.path.basename(name) in log.started for name in unlogged):
            return {*found, *sources}
        return found if log.has_python else {*found, *sources}

    def _candidates(
        self, name: str, then: str, attempt: AttemptDir, log: AccessLog, own: dict[str, set[str]]
    ) -> set[str]:
        """Return the versions that a file has had while the attempt ran, and add it to `own` if it is that."""
        try:
            changed_ns, began_ns = (path.stat().st_ctime_ns for path in (self._root / name, attempt.config))
        except OSError:
            return {then, MISSING}
        if (name, changed_ns) not in self._hashes:
            self._hashes[name, changed_ns] = current_hash(self._root, name)
        now = self._hashes[name, changed_ns]
        if log.is_by_programs(changed_ns) and not name.endswith((".py", ".sh")):
            own[name] = {then, now}
        return {now} if changed_ns < began_ns else {then, now}


def _texts(*paths: Path) -> Iterator[str]:
    for path in paths:
        with suppress(OSError):
            yield re.sub(r"(?m)^\s*#.*", "", decode(path.read_bytes()))


def _mentions(text: str, name: str) -> bool:
    word = "make" if name.endswith("Makefile") else os.path.basename(name)
    return word in text and bool(re.search(rf"(?<![\w.-]){re.escape(word)}(?![\w.-])", text))
