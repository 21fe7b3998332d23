"""Records which code an attempt got: a digest of the source and input files, with the commit and changes."""

import difflib
import hashlib
import json
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from sweeper import processes
from sweeper.model import Sweep
from sweeper.project import scan
from sweeper.project.inputs import named_files
from sweeper.store.folder import Folder
from sweeper.store.jsonl import Record, read_json, write_json
from sweeper.store.placeholders import Redactor

_MOST_DIFF_CHARACTERS = 1_000_000
_MOST_NAMED = 5


def present(sweep: Sweep) -> Record:
    """Return the hashes of the code as it is now, in the form of a stored version."""
    return _hashed(sweep.root, scan.source_files(sweep.root), named_files(sweep))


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


def _hashed(root: Path, sources: Iterable[str], inputs: Iterable[str]) -> Record:
    files = scan.hashes(root, sources)
    others = scan.hashes(root, (name for name in inputs if name not in files))
    return {"files": files} | ({"inputs": others} if others else {})


class Code:
    """Follows the project's code while a sweep runs, and stores each version that it sees."""

    def __init__(self, sweep: Sweep, folder: Folder, redactor: Redactor) -> None:
        self._root, self._folder, self._redactor = sweep.root, folder, redactor
        self._inputs = named_files(sweep)
        self._sources: list[str] = []
        self._stamps: dict[str, tuple[int, int]] | None = None
        self._version: Record = {}
        self._digest = ""
        self._next_scan = 0.0
        self.changed: list[str] = []  # the files in which the newest version differs from the one before

    def digest(self) -> str:
        """Return the code's digest.

        The known files are checked each time. New ones are looked for only within a twentieth of the time.
        """
        began = time.monotonic()
        if began >= self._next_scan:
            self._sources = scan.source_files(self._root)
            self._next_scan = began + 20 * (time.monotonic() - began)
        stamps = scan.stamps(self._root, [*self._sources, *self._inputs])
        if stamps != self._stamps:
            version = _hashed(self._root, self._sources, self._inputs)
            self.changed = changed_files([self._version, version])
            self._stamps, self._version = stamps, version
            text = json.dumps(version if "inputs" in version else version["files"])
            self._digest = hashlib.sha256(text.encode()).hexdigest()[:12]
            if not self._folder.code(self._digest).exists():
                with suppress(OSError):  # a full disk is for the journal to report
                    write_json(self._folder.code(self._digest), self._history(version["files"]) | version)
        return self._digest

    def _history(self, files: dict[str, str]) -> dict[str, object]:
        commit = self._git("rev-parse", "HEAD").strip() or None
        diff = ""
        if commit:
            # Source files only: other tracked files may hold data or keys.
            patterns = sorted({f"*{Path(name).suffix}" for name in files} | {"*.py"})
            diff = self._git("diff", "--no-ext-diff", "--no-color", "--relative", "HEAD", "--", *patterns)
            for name in self._git("ls-files", "-z", "--others", "--exclude-standard").split("\0"):
                if name in files and len(diff) < _MOST_DIFF_CHARACTERS:
                    lines = (self._root / name).read_text(errors="replace").splitlines(keepends=True)
                    diff += "".join(difflib.unified_diff([], lines, "/dev/null", f"b/{name}"))
        diff = self._redactor.text(diff)[:_MOST_DIFF_CHARACTERS]
        return {"commit": commit, "dirty": bool(diff), "diff": diff}

    def _git(self, *args: str) -> str:
        try:
            return processes.output(["git", "--no-optional-locks", *args], 20, cwd=self._root)
        except (OSError, processes.Failed):
            return ""
