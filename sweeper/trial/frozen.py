"""Gives a run the project's modules as they were when its sweep was started, under their usual paths.

Only Python's own loading of code is changed, and Hydra's of its configs, whose values are in the runs' ids.
A file that the sweep's own programs may have written is thawed: from then on, every run reads it as it is.
Every Python process of a run loads this file, whatever its version: keep it light and plain.
"""

from __future__ import annotations

import io
import os
import sys
from importlib import machinery
from importlib.util import spec_from_file_location

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType
    from typing import Any

# The engine sets these: this machine's copy of the frozen files, and the folder that names the thawed ones.
_COPY, _THAWED = "SWEEPER_FROZEN", "SWEEPER_THAWED"
_HYDRAS_READER = "hydra._internal.core_plugins.file_config_source"

_used: Any = None  # trial/used.py, which is loaded by its path
_served: dict[str, str] = {}  # the copy of each file that this process has got from the snapshot


def install(used: Any) -> None:
    """Put the hooks in place. They do nothing until the variables are set, as they are in a fork of the server."""
    global _used
    if not hasattr(sys, "addaudithook"):
        return
    _used, used.on_write, used.on_programs = used, _thaw, _note_programs
    get_code, open_code = machinery.SourceFileLoader.get_code, io.open_code

    def get_frozen_code(loader: Any, name: str) -> Any:
        if name == _HYDRAS_READER:
            source = b"from _sweeper_frozen import open_config as open;" + loader.get_data(loader.path)
            return compile(source, loader.path, "exec", dont_inherit=True)
        copy = _choose(loader.path)
        return _compile(copy, loader.path) if copy else get_code(loader, name)

    def open_frozen_code(path: str) -> Any:
        """Serve `runpy`, by which a spawned process loads the main script."""
        return _open_quietly(open_code, _choose(path) or path)

    vars(io)["open_code"] = open_frozen_code
    machinery.SourceFileLoader.get_code = get_frozen_code  # type: ignore[method-assign, assignment]
    sys.path_hooks.insert(0, _finder_for)
    sys.addaudithook(_on_event)
    sys.path_importer_cache.clear()


def _copy_of(name: str | None) -> str | None:
    """Return the frozen copy of one of the project's files or folders, if it has one."""
    if name is None or os.path.isabs(name) or _COPY not in os.environ:
        return None
    copy = os.path.join(os.environ[_COPY], name)
    is_thawed = os.path.isfile(copy) and os.path.exists(os.path.join(os.environ[_THAWED], name))
    return copy if os.path.exists(copy) and not is_thawed else None


def _frozen(path: str) -> str | None:
    return _used.quietly(lambda log: _copy_of(log.name(path, imported=True)))  # type: ignore[no-any-return]


def _thaw(name: str) -> None:
    """Thaw a file, or all that is in a folder."""
    copy = _copy_of(name)
    files = [os.path.join(folder, one) for folder, _, names in os.walk(copy) for one in names] if copy else []
    for file in files or ([copy] if copy else []):
        os.makedirs(os.environ[_THAWED] + file[len(os.environ[_COPY]) :], exist_ok=True)


def _note_programs(since_ns: int, until_ns: int) -> None:
    """Tell all the sweep's runs when one's programs were at work. project/used.py adds an attempt's last span."""
    if _THAWED in os.environ:
        os.makedirs(os.environ[_THAWED], exist_ok=True)
        with open(os.path.join(os.environ[_THAWED], f".programs-{os.uname().nodename}"), "a") as spans:
            spans.write(f"{since_ns} {until_ns}\n")


def _is_by_programs(path: str, since_ns: int | None) -> bool:
    """Say whether a file was last changed while a program of the sweep was at work, as one is since `since_ns`."""
    if not os.path.exists(path):
        return False
    changed_ns, folder = max(os.stat(path).st_ctime_ns, os.lstat(path).st_ctime_ns), os.environ[_THAWED]
    logs = (
        [one for one in os.listdir(folder) if one.startswith(".programs-")] if os.path.isdir(folder) else []
    )
    lines = (line.split() for one in logs for line in (_read(os.path.join(folder, one)) or b"").splitlines())
    in_span = any(int(span[0]) <= changed_ns <= int(span[-1]) for span in lines if span)
    return in_span or (since_ns is not None and changed_ns >= since_ns)


def _read(path: str) -> bytes | None:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return None


def _choose(path: str) -> str | None:
    """Log the version of a file that the run gets, and return its frozen copy if that is not the file itself."""

    def choose(log: Any) -> str | None:
        name = log.name(path, imported=True)
        if not name:
            return None
        log.loaded.add(name)
        now, copy = _read(path), _copy_of(name)
        old = _read(copy) if copy else None
        if copy and old not in (None, now):
            if not _is_by_programs(path, log.programs_since_ns()):
                log.note_source(name, old, 0, "frozen")
                _keep_from_caches(path, copy)
                return copy
            _thaw(name)
        if now is not None:
            log.note_source(name, now, os.stat(path).st_ctime_ns)
        return None

    return _used.quietly(choose)  # type: ignore[no-any-return]


def _keep_from_caches(path: str, copy: str) -> None:
    """See to it that nothing takes old code for the edited file, whose name it keeps."""
    import tokenize

    # Tracebacks, `inspect`, Triton and joblib read a function's source through this.
    _served[os.path.abspath(path)] = copy
    vars(tokenize)["_builtin_open"] = _open_source
    # Numba goes by the file's time instead.
    os.environ["NUMBA_CACHE_DIR"] = cache = os.environ[_COPY] + "-numba"
    if "numba.core.config" in sys.modules:
        vars(sys.modules["numba.core.config"])["CACHE_DIR"] = cache


def _open_source(path: str, mode: str) -> Any:
    return open(_served.get(os.path.abspath(path), path), mode)


def _compile(copy: str, path: str) -> CodeType:
    """Compile old source, with no bytecode cache, under the path by which Hydra and others find their files."""
    return compile(_used.quietly(lambda log: _read(copy)), path, "exec", dont_inherit=True)


def _open_quietly(opener: Any, path: str, *args: Any, **kwargs: Any) -> Any:
    return _used.quietly(lambda log: opener(path, *args, **kwargs)) or opener(path, *args, **kwargs)


def open_config(path: str, *args: Any, **kwargs: Any) -> Any:
    """Take the place of `open` in the one module in which Hydra reads a config file."""
    return _open_quietly(open, _choose(path) or path, *args, **kwargs)


def _finder_for(folder: str) -> _Finder:
    if not _frozen(os.path.join(folder, "")):
        raise ImportError
    return _Finder(
        folder,
        (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
        (machinery.SourceFileLoader, machinery.SOURCE_SUFFIXES),
        (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
    )


class _Finder(machinery.FileFinder):
    """Finds the modules in one of the project's folders, also those that have since been renamed or deleted."""

    def find_spec(self, fullname: str, target: Any = None) -> machinery.ModuleSpec | None:
        found = super().find_spec(fullname, target)
        if found and isinstance(found.loader, machinery.ExtensionFileLoader):
            return found
        stem = os.path.join(self.path, fullname.rpartition(".")[2])
        for path in (os.path.join(stem, "__init__.py"), stem + ".py"):
            if _frozen(path):
                return spec_from_file_location(fullname, path)
        if found is None and _frozen(os.path.join(stem, "")):
            found = machinery.ModuleSpec(fullname, None)
            found.submodule_search_locations = [stem]
        return found


def _on_event(event: str, args: tuple[Any, ...]) -> None:
    """Run the main script from its copy if it has changed, and exit. Python itself would read it in C."""
    copy = _choose(args[0]) if event == "cpython.run_file" else None
    if copy:
        main, path = vars(sys.modules["__main__"]), args[0]
        main.update(__file__=path, __cached__=None, __loader__=machinery.SourceFileLoader("__main__", path))
        exec(_compile(copy, path), main)
        sys.exit(0)


vars(_on_event)["__cantrace__"] = True  # a script that it runs can be debugged and profiled
