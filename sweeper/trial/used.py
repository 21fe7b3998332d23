"""Logs the source and config files that a run's Python uses, and who may have changed them. It alters no read.

project/used.py reads the log, and makes a version of the code from it.
It also has the files of any kind that were read after a run may have written them, for engine/clashes.py.
Every Python process of a run loads this file, whatever its version: keep it light and plain.
"""

from __future__ import annotations

import _thread
import _weakref
import atexit
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_SCRIPTS = (".py", ".pyx", ".sh", ".c", ".cc", ".cpp", ".cu", ".h", ".jl", ".R")
_TEXTS = ".yaml .yml .json .toml .ini .cfg .conf .gin .txt .csv .tsv .jsonl .xml .jinja .j2"
_KINDS = (*_SCRIPTS, *_TEXTS.split())
_LISTED = (".py", ".yaml", ".yml")
_MOST_BYTES = 1 << 20
_MOST_IN_A_FOLDER, _MOST_FOLDERS = 50, 200  # past these, it is a data set
_MOST_FOUND = 200
_OURS = os.path.dirname(os.path.dirname(os.path.realpath(__file__)))
_LIBRARIES = (os.path.dirname(os.path.realpath(os.__file__)), _OURS, "/proc", "/sys", "/dev", "/etc")
_STARTS = ("subprocess.Popen", "os.system", "os.posix_spawn", "os.exec")
_REPLACES = ("os.rename", "os.link", "os.symlink", "os.remove", "shutil.rmtree")
_EVENTS = frozenset(("open", "os.listdir", "os.scandir", *_REPLACES, *_STARTS))

# trial/frozen.py sets these. They get a file or folder that the run writes, and a span in which its programs worked.
on_write: Callable[[str], None] = lambda name: None  # noqa: E731
on_programs: Callable[[int, int], None] = lambda since_ns, until_ns: None  # noqa: E731

_busy: set[int] = set()  # the threads that are in a hook, whose own calls are not the run's
_log: Log | None = None
_fence: Any = None  # store/fence.py, which is loaded by its path


def install(fence: Any) -> None:
    """Put the hook in place. In the warm server it does nothing until a fork gets an attempt's variables."""
    global _fence
    if hasattr(sys, "addaudithook"):
        _fence = fence
        sys.addaudithook(_on_event)
        quietly(lambda log: log.write("python"))


def quietly(call: Callable[[Log], Any]) -> Any:
    """Call a function with the attempt's log, without logging what it does itself. Outside one, return None."""
    global _log
    thread = _thread.get_ident()
    if thread in _busy or not (_log or "SWEEPER_ROOT" in os.environ):
        return None
    _busy.add(thread)
    try:
        if not _log:
            _log = Log()
            _log.begin()
        _log.settle()
        return call(_log)
    except Exception:  # it would be raised in the user's own call
        return None
    finally:
        _busy.discard(thread)


def _on_event(event: str, args: tuple[Any, ...]) -> None:
    if event in _EVENTS:
        caller = sys._getframe().f_back
        quietly(lambda log: log.take(event, args, caller))


def _is_import_system(caller: Any) -> bool:
    """Say whether Python is only looking for a module. trial/frozen.py logs the one that it loads."""
    name = caller.f_globals.get("__name__", "") if caller else ""
    return name.startswith(("importlib._", "importlib.metadata", "_frozen_importlib", "zipimport"))


class Log:
    def __init__(self) -> None:
        self._attempt = os.environ["SWEEPER_ATTEMPT_DIR"]
        self._others = os.environ.get("SWEEPER_OTHER_ATTEMPT_DIRS", "").splitlines()  # of its stack
        self._root, self._folder, self._run_dir = (
            os.path.join(os.path.realpath(os.environ[f"SWEEPER_{name}"]), "")
            for name in ("ROOT", "FOLDER", "RUN_DIR")
        )
        self._config = os.path.join(self._attempt, "config.json")
        self._began_ns = os.stat(self._config).st_ctime_ns
        self._written: dict[str, tuple[int, set[str]]] = {}  # by attempt: its written.jsonl's size and names
        self._found: set[str] = set()
        header = os.path.join(self._folder, "sweep.json")
        self._sweep_began_ns = os.stat(header).st_mtime_ns if os.path.exists(header) else self._began_ns
        self._has_old_files = not os.path.basename(self._attempt).startswith("1-")
        # This file exists while a program that we cannot see into is at work, and was made as that began.
        self._programs = os.path.join(self._attempt, ".programs.partial")
        self._started: list[Callable[[], Any]] = []  # each gives a process, if that is still held
        self._lines: set[str] = set()
        self.loaded: set[str] = set()  # the files of this process's modules
        self._texts: dict[str, dict[str, set[str]]] = {}  # by the folder above, and their own
        self._real_folders: dict[str, str] = {}

    def begin(self) -> None:
        _fence.guard_attempt(os.environ["SWEEPER_FOLDER"], self._attempt)
        for other in self._others:
            _fence.guard_attempt(os.path.dirname(other), other)
        if self._end_programs():  # a shell, say, waits for this process, and goes on after it
            atexit.register(quietly, Log._begin_programs)

    def write(self, kind: str, name: str = "", digest: str = "", time_ns: int = 0) -> None:
        line = "\t".join((kind, digest, str(time_ns or ""), name.replace("\n", "?"))) + "\n"
        if line not in self._lines:
            self._lines.add(line)
            for attempt in (self._attempt, *self._others):
                with open(os.path.join(attempt, "used.log"), "ab") as log:
                    log.write(os.fsencode(line))

    def take(self, event: str, args: tuple[Any, ...], caller: Any) -> None:
        if event in _STARTS:
            self._note_program(event, args, caller)
            return
        changed = _fence.changed_path(event, args)
        if changed:
            self._note_write(changed, event)
        elif (
            event in _REPLACES
            or not isinstance(args[0], (str, bytes, os.PathLike))
            or _is_import_system(caller)
        ):
            return
        elif event == "open":
            self._note_read(os.fsdecode(args[0]))
            self._note_output_read(os.fsdecode(args[0]))
        else:
            self._note_listing(os.fsdecode(args[0]))

    def real(self, path: str) -> str:
        """Return a file's absolute path, with the links among its folders followed."""
        folder, file = os.path.split(path)
        folder = folder if os.path.isabs(folder) else os.path.join(os.getcwd(), folder)
        if folder not in self._real_folders:
            if len(self._real_folders) > 10_000:
                self._real_folders.clear()
            self._real_folders[folder] = os.path.realpath(folder)
        return os.path.join(self._real_folders[folder], file)

    def name(self, path: str, imported: bool = False) -> str | None:
        """Return a file's name in the log, which is relative if it is in the project, or None if it is no code."""
        path = self.real(path)
        inside = path.startswith(self._root)
        name = path[len(self._root) :] if inside else path
        parts = name.split(os.sep)
        if path.startswith((self._folder, *(os.path.join(one, "") for one in _LIBRARIES))):
            return None
        if "site-packages" in parts or "dist-packages" in parts:
            return None
        beside = os.path.join(os.path.dirname(self._root[:-1]), "")
        if not inside and path.startswith(beside):
            parts = path[len(beside) :].split(os.sep)
        is_temporary = path.startswith(("/tmp/", os.path.join(os.environ.get("TMPDIR", "/tmp"), "")))
        if is_temporary and not (inside or imported):
            return None
        return None if any(part.startswith(".") for part in parts) else name

    def note_source(self, name: str, data: bytes, changed_ns: int, kind: str = "read") -> None:
        from hashlib import sha256  # late, since most processes of a run use no file of the user's

        self.write(kind, name, sha256(data).hexdigest()[:12], changed_ns)

    def _note_read(self, path: str) -> None:
        if self._has_old_files and self.real(path).startswith(self._run_dir):
            if os.path.isfile(path) and os.stat(path).st_ctime_ns <= self._began_ns:
                self.write("resumed", self.real(path)[len(self._run_dir) :])
            return
        name = self.name(path) if path.endswith(_KINDS) else None
        if name in self.loaded:  # to quote a module or to back it up changes nothing in what ran
            return
        if not name or not (name.endswith(_SCRIPTS) or self._has_room_for(name)):
            return
        if not os.path.isfile(path):
            self.write("read", name, "missing")
        elif os.path.getsize(path) <= _MOST_BYTES:
            with open(path, "rb") as file:
                self.note_source(name, file.read(), os.stat(path).st_ctime_ns)

    def _note_output_read(self, path: str) -> None:
        """Log a read of a file that has changed since the sweep began, and when it did, from this attempt's start."""
        stat = os.stat(path)
        if stat.st_ctime_ns < self._sweep_began_ns:
            return
        path = os.path.realpath(path) if os.path.islink(path) else self.real(path)
        name = path[len(self._root) :] if path.startswith(self._root) else path
        after_ns = stat.st_ctime_ns - self._began_ns
        if name in self._written_by(self._attempt):
            self.write("reread", name, time_ns=after_ns)
        elif self.name(path, imported=True) and (len(self._found) < _MOST_FOUND or self._was_written(name)):
            self._found.add(name)
            self.write("found", name, time_ns=after_ns)

    def _was_written(self, name: str) -> bool:
        """Say whether an earlier attempt at this run has written a file."""
        run = os.path.dirname(self._attempt)
        attempts = os.listdir(run) if self._has_old_files else ()
        return any(name in self._written_by(os.path.join(run, one)) for one in attempts)

    def _written_by(self, attempt: str) -> set[str]:
        """Return the files that trial/writes.py has recorded for an attempt."""
        log = os.path.join(attempt, "written.jsonl")
        size, names = self._written.get(attempt, (0, set()))
        if os.path.exists(log) and os.path.getsize(log) != size:
            import json  # late, since most processes of a run write nothing outside its folder

            with open(log, "rb") as file:
                lines = file.read().rpartition(b"\n")[0]
            names = {json.loads(line)["path"] for line in lines.splitlines()}
            self._written[attempt] = len(lines) + 1, names
        return names

    def _has_room_for(self, name: str) -> bool:
        """Say whether a file is among the first few of its folder, or of the folders beside that."""
        above = os.path.dirname(os.path.dirname(name))
        folders = self._texts.setdefault(above, {}) if len(self._texts) < _MOST_FOLDERS else {}
        names = folders.get(os.path.dirname(name), set())
        if len(names) < _MOST_IN_A_FOLDER and len(folders) < _MOST_IN_A_FOLDER:
            folders[os.path.dirname(name)] = names = names | {name}
        return name in names and above in self._texts

    def _note_listing(self, path: str) -> None:
        """Log which modules and YAML files a folder has, as a program that finds its plugins goes by that."""
        name = self.name(os.path.join(path, "_"))
        if name and not os.path.isabs(name) and name != "_" and self._has_room_for(name):
            found = "\n".join(sorted(one for one in os.listdir(path) if one.endswith(_LISTED)))
            if found:
                self.note_source(name[:-1], os.fsencode(found), os.stat(path).st_ctime_ns)

    def _note_write(self, path: str, event: str) -> None:
        name = self.name(path, imported=True) if path.endswith(_KINDS) or event != "open" else None
        if name:
            on_write(name)
        if name and name.endswith(_KINDS) and self._has_room_for(name):
            self.write("wrote", name)

    def _note_program(self, event: str, args: tuple[Any, ...], caller: Any) -> None:
        words = args[0 if event == "os.system" else 1]
        words = [words] if isinstance(words, (str, bytes, os.PathLike)) else words
        for word in " ".join(map(os.fsdecode, words)).split():
            word = os.path.basename(word.strip("\"';"))
            if word == "make" or word.endswith(_SCRIPTS):
                self.write("started", word)
        process = caller.f_locals.get("self") if event == "subprocess.Popen" else None
        # `subprocess.run` drops its process as it returns. Of any other end we learn at the next event.
        self._started.append(
            _weakref.ref(process, lambda _: quietly(lambda log: None)) if process else type(None)
        )
        self._begin_programs()

    def _begin_programs(self) -> None:
        os.close(os.open(self._programs, os.O_WRONLY | os.O_CREAT, 0o666))

    def settle(self) -> None:
        """Note that the programs which this process started are over, once it has waited for them all."""
        if self._started:
            self._started = [one for one in self._started if getattr(one(), "returncode", 0) is None]
            if not self._started:
                self._end_programs()

    def programs_since_ns(self) -> int | None:
        return os.stat(self._programs).st_ctime_ns if os.path.exists(self._programs) else None

    def _end_programs(self) -> bool:
        since_ns = self.programs_since_ns()
        if since_ns is None:
            return False
        os.utime(self._programs)  # the disk's own clock stamps the files that they changed
        until_ns = os.stat(self._programs).st_ctime_ns
        on_programs(since_ns, until_ns)
        self.write("programs", digest=str(since_ns), time_ns=until_ns)
        os.unlink(self._programs)
        return True
