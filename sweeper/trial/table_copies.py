"""Copies what a run writes to CSV, TSV and JSON files outside its own folder, for metrics/files.py to read.

Such a file may be shared: other runs overwrite it or append to it. The copy has only this run's own writes.
It lies outside the sweep folder and goes when the attempt ends, as its text could hold a secret.
Every Python process of a `command` loads this file, whatever its version: keep it light and plain.
"""

from __future__ import annotations

import builtins
import io
import os
import stat

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson")
_MOST_FILES = 500
_MOST_READ = 10_000
_MOST_BYTES = 32 << 20  # no log of metrics is written in larger pieces
_APPEND = os.O_WRONLY | os.O_CREAT | os.O_APPEND


class Copies:
    def __init__(self, context_json: str) -> None:
        self._context_json = context_json
        self._read: set[str] = set()
        self._copies: dict[str, str] = {}
        self._context: dict[str, Any] = {}  # read at the first write, with the rest
        self._globs: list[str] = []

    def note_read(self, name: str) -> None:
        if name.lower().endswith((*_SUFFIXES, ".txt", ".log")) and len(self._read) < _MOST_READ:
            self._read.add(os.path.realpath(name))

    def before_open(self, name: str, mode: str) -> str | None:
        """Return the path of the copy of a file that is about to be written, or None if it gets none."""
        copy = self._copy_of(name)
        if copy and "a" not in mode:
            self._replace(name, copy, b"")
        return copy

    def before_rename(self, source: str, target: str) -> None:
        """Follow a file that the run has written under another name, and now swaps in."""
        draft = self._copies.get(os.path.realpath(source))
        is_own = draft or not (
            self._is_table(source) or os.stat(source).st_mtime < self._context["started"] - 1
        )
        copy = self._copy_of(target) if is_own else None
        if copy:
            self._replace(target, copy, _content(draft or source))

    def _is_table(self, name: str) -> bool:
        import json
        from fnmatch import fnmatchcase

        if not self._context:
            self._context = json.loads(self._context_json)
            reading = json.loads(_content(os.path.join(self._context["attempt_dir"], "reading.json")) or "{}")
            self._globs = [glob.rpartition("/")[2] for glob in reading.get("metric_files") or ()]
        base = os.path.basename(name)
        return base.lower().endswith(_SUFFIXES) or any(fnmatchcase(base, glob) for glob in self._globs)

    def _copy_of(self, name: str) -> str | None:
        if (
            not self._is_table(name)
            or not os.environ.get("RANK", "0") == os.environ.get("LOCAL_RANK", "0") == "0"
        ):
            return None
        path, folder = os.path.realpath(name), self._context["stop_file"] + ".tables"
        own = os.path.realpath(os.path.dirname(self._context["run_dir"])) + os.sep
        is_new = path not in self._copies and len(self._copies) < _MOST_FILES
        if is_new and not path.startswith(own) and os.path.isdir(folder):
            import hashlib
            import json

            copy = hashlib.sha256(os.fsencode(path)).hexdigest()[:16]
            _write(os.path.join(folder, "index"), json.dumps({"path": path, "copy": copy}).encode() + b"\n")
            self._copies[path] = os.path.join(folder, copy)
        return self._copies.get(path)

    def _replace(self, name: str, copy: str, data: bytes) -> None:
        """Start a copy again. If the run has read the file, it may write back what others had put there."""
        if os.path.realpath(name) in self._read or len(self._read) >= _MOST_READ:
            theirs, ours = _content(name), _content(copy)
            if theirs and theirs != ours:
                mark = f"{copy}.{os.urandom(4).hex()}"
                _write(f"{mark}.ours", ours)
                _write(mark, theirs)
                os.replace(mark, f"{mark}.theirs")
        _write(copy, data, os.O_TRUNC)


def _tee(file: Any, name: str, copy: str, copies: Copies) -> None:
    """Make all that reaches an open file reach its copy too."""
    raw = getattr(file, "buffer", file)
    raw = getattr(raw, "raw", raw)
    descriptor, path = raw.fileno(), os.path.abspath(name)
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        return
    lacks_header, is_wanted = "a" in raw.mode and not _content(copy, 1), True

    def write(data: Any) -> int:  # it must not refer to the file, which would then close only when collected
        nonlocal lacks_header, is_wanted
        header = _content(path, 1 << 16) if lacks_header else b""  # another run may have written it
        header, lacks_header = header[: header.find(b"\n") + 1], False
        count = os.write(descriptor, data)
        is_wanted = is_wanted and count < _MOST_BYTES and not os.path.exists(f"{copy}.unwanted")
        if is_wanted:
            try:  # noqa: SIM105  (contextlib is slow to import)
                _write(copy, (b"" if b"{" in header else header) + bytes(data)[:count])
            except OSError:
                pass
        return count

    def truncate(size: int | None = None) -> int:
        size = os.lseek(descriptor, 0, os.SEEK_CUR) if size is None else size
        if not size:  # it is about to be rewritten
            copies.before_open(path, "w")
        os.ftruncate(descriptor, size)
        return size

    raw.write, raw.truncate = write, truncate


def install(copies: Copies) -> None:
    plain = builtins.open

    class Open:
        """Takes the place of `open`. It is no function, because a class that keeps one would pass it `self`."""

        __module__, __name__, __qualname__, __wrapped__ = "builtins", "open", "open", plain

        def __call__(self, file: Any, mode: Any = "r", *args: Any, **kwargs: Any) -> Any:
            if not isinstance(mode, str) or "r" in mode or not isinstance(file, (str, os.PathLike)):
                return plain(file, mode, *args, **kwargs)
            try:
                name = os.fsdecode(file)
                copy = None if kwargs.get("opener") else copies.before_open(name, mode)
            except Exception:  # it would be raised in the user's own call
                copy = None
            opened = plain(file, mode, *args, **kwargs)
            if copy:
                _tee(opened, name, copy, copies)
            return opened

        def __reduce__(self) -> str:
            return "open"

    vars(builtins)["open"] = vars(io)["open"] = Open()


def _content(path: str, most: int = _MOST_BYTES) -> bytes:
    try:
        with io.FileIO(path) as file:
            return file.read(min(most, os.fstat(file.fileno()).st_size))
    except OSError:
        return b""


def _write(path: str, data: bytes, flags: int = 0) -> None:
    descriptor = os.open(path, _APPEND | flags, 0o600)
    try:
        os.write(descriptor, data)
    finally:
        os.close(descriptor)
