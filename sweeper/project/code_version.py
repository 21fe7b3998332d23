"""Records which code an attempt got: a digest of the source and input files, with the commit and changes."""

import difflib
import hashlib
import json
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from sweeper import processes
from sweeper.model import Sweep
from sweeper.project import scan, snapshot
from sweeper.project.inputs import named_files
from sweeper.store.folder import Folder
from sweeper.store.jsonl import Record, read_json, write_json
from sweeper.store.placeholders import Redactor

_MOST_DIFF_CHARACTERS = 1_000_000
_MOST_NAMED = 5


def present(sweep: Sweep) -> Record:
    """Return the hashes of the code as it is now, in the form of a stored version."""
    return _hashed(sweep.root, scan.source_files(sweep.root), named_files(sweep), {})


def stored(folder: Folder, digest: str) -> Record:
    return read_json(folder.code(digest)) or {}


def changed_files(versions: Iterable[Record]) -> list[str]:
    """Return the files that differ between versions of the code, input files first.

    An input counts only among the versions that have it: a grid that grows may name more of them.
    """
    known = [version for version in versions if "files" in version]
    inputs = [version.get("inputs", {}) for version in known]
    sources = [version["files"] for version in known]
    edited = {name for name in set().union(*inputs) if len({one[name] for one in inputs if name in one}) > 1}
    code = {name for name in set().union(*sources) if len({one.get(name) for one in sources}) > 1}
    return [*sorted(edited), *sorted(code - edited)]


def are_mixed(versions: Sequence[Record]) -> bool:
    """Return whether versions with different digests differ. One whose record is lost is taken to."""
    return len(versions) > 1 and (
        any("files" not in one for one in versions) or bool(changed_files(versions))
    )


def listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more


def _hashed(root: Path, sources: Iterable[str], inputs: Iterable[str], known: Mapping[str, str]) -> Record:
    """Return the hashes of the files that exist. Those in `known` are not read."""

    def hashes(names: Iterable[str]) -> dict[str, str]:
        found = ((name, known.get(name) or scan.hashes(root, [name]).get(name)) for name in names)
        return {name: one for name, one in found if one}

    files = hashes(sources)
    others = hashes(name for name in inputs if name not in files)
    return {"files": files} | ({"inputs": others} if others else {})


def take(sweep: Sweep, folder: Folder, redactor: Redactor) -> str:
    """Store the code as it is now, with a snapshot unless `sweeper.freeze` is off, and return its digest."""
    sources = scan.source_files(sweep.root)
    files = snapshot.contents(sweep, sources, redactor) if sweep.settings.freeze else {}
    known = {name: scan.bytes_hash(data) for name, data in files.items()}
    version = _hashed(sweep.root, sources, named_files(sweep), known)
    if configs := {name: known[name] for name in sweep.app_configs if name in known}:
        version["configs"] = configs  # no change in these is one of code: they are in the runs' ids
    digest = _store(sweep.root, folder, version, redactor)
    wanted = {name for name in files if name.endswith(snapshot.FROZEN)}
    if files and snapshot.frozen_names(folder.snapshot(digest)) != wanted:
        snapshot.write(folder.snapshot(digest), files)
    return digest


def _store(root: Path, folder: Folder, version: Record, redactor: Redactor) -> str:
    text = json.dumps(version if len(version) > 1 else version["files"])
    digest = hashlib.sha256(text.encode()).hexdigest()[:12]
    if not folder.code(digest).exists():
        write_json(folder.code(digest), _history(root, version["files"], redactor) | version)
    return digest


class Code:
    """Follows the project's code while a sweep runs, and stores each version that its runs get."""

    def __init__(self, sweep: Sweep, folder: Folder, redactor: Redactor, taken: str | None = None) -> None:
        """Begin with the version that `take` returned, or else with the code as it is now."""
        self._root, self._folder, self._redactor = sweep.root, folder, redactor
        self.first = self._digest = taken or take(sweep, folder, redactor)
        record = stored(folder, self.first)
        self._version: Record = {key: record[key] for key in ("files", "inputs", "configs") if key in record}
        names = snapshot.frozen_names(folder.snapshot(self.first)) if snapshot.can_be_served(sweep) else set()
        hashes = {name: one for part in self._version.values() for name, one in part.items()}
        self._frozen = {name: hashes[name] for name in names & hashes.keys()}
        self.snapshot = folder.snapshot(self.first) if self._frozen else None
        self._inputs = named_files(sweep)
        self._sources = list(record.get("files", ()))
        self._stamps: dict[str, tuple[int, int]] = {}
        self._next_scan = 0.0
        self.changed: list[str] = []  # the files in which the newest version differs from the one before
        self.edited: set[str] = set()  # the frozen files that have been seen to differ from the snapshot

    def digest(self) -> str:
        """Return the digest of the code that a run gets now.

        The files that are not frozen are checked each time, and the rest only within a twentieth of the time.
        """
        began = time.monotonic()
        if began >= self._next_scan:
            self._scan()
            self._next_scan = began + 20 * (time.monotonic() - began)
        live = (name for name in (*self._sources, *self._inputs) if name not in self._frozen)
        if (stamps := scan.stamps(self._root, live)) != self._stamps:
            version = self._version | _hashed(self._root, self._sources, self._inputs, self._frozen)
            self.changed = changed_files([self._version, version])
            self._stamps, self._version = stamps, version
            if self.changed:
                with suppress(OSError):  # a full disk is for the journal to report
                    self._digest = _store(self._root, self._folder, version, self._redactor)
        return self._digest

    def _scan(self) -> None:
        if self._frozen:
            now = scan.hashes(self._root, self._frozen)
            self.edited |= {name for name, one in self._frozen.items() if now.get(name) != one}
        else:
            self._sources = scan.source_files(self._root)


def _history(root: Path, files: dict[str, str], redactor: Redactor) -> dict[str, object]:
    commit = _git(root, "rev-parse", "HEAD").strip() or None
    diff = ""
    if commit:
        # Source files only: other tracked files may hold data or keys.
        patterns = sorted({f"*{Path(name).suffix}" for name in files} | {"*.py"})
        diff = _git(root, "diff", "--no-ext-diff", "--no-color", "--relative", "HEAD", "--", *patterns)
        for name in _git(root, "ls-files", "-z", "--others", "--exclude-standard").split("\0"):
            if name in files and len(diff) < _MOST_DIFF_CHARACTERS:
                lines = (root / name).read_text(errors="replace").splitlines(keepends=True)
                diff += "".join(difflib.unified_diff([], lines, "/dev/null", f"b/{name}"))
    diff = redactor.text(diff)[:_MOST_DIFF_CHARACTERS]
    return {"commit": commit, "dirty": bool(diff), "diff": diff}


def _git(root: Path, *args: str) -> str:
    try:
        return processes.output(["git", "--no-optional-locks", *args], 20, cwd=root)
    except (OSError, processes.Failed):
        return ""
