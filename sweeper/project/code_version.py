"""Records which code an attempt got: a digest of the source files, with the commit and changes behind it."""

import difflib
import time
from contextlib import suppress
from pathlib import Path

from sweeper import processes
from sweeper.project.scan import code_hashes, code_stamps
from sweeper.store.folder import Folder
from sweeper.store.jsonl import write_json
from sweeper.store.placeholders import Redactor

_MOST_DIFF_CHARACTERS = 1_000_000


class Code:
    def __init__(self, root: Path, folder: Folder, redactor: Redactor) -> None:
        self._root, self._folder, self._redactor = root, folder, redactor
        self._stamps: dict[str, tuple[int, int]] | None = None
        self._digest = ""
        self._next_scan = 0.0

    def digest(self) -> str:
        """Return the code's digest. The files are scanned again only if that takes under a twentieth of the time."""
        began = time.monotonic()
        if began >= self._next_scan:
            stamps = code_stamps(self._root)
            self._next_scan = began + 20 * (time.monotonic() - began)
            if stamps != self._stamps:
                self._stamps = stamps
                self._digest, files = code_hashes(self._root, stamps)
                if not self._folder.code(self._digest).exists():
                    with suppress(OSError):  # a full disk is for the journal to report
                        write_json(self._folder.code(self._digest), self._record(files))
        return self._digest

    def _record(self, files: dict[str, str]) -> dict[str, object]:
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
        return {"commit": commit, "dirty": bool(diff), "diff": diff, "files": files}

    def _git(self, *args: str) -> str:
        try:
            return processes.output(["git", "--no-optional-locks", *args], 20, cwd=self._root)
        except (OSError, processes.Failed):
            return ""
