"""Gives a run the project's modules as they were when its sweep was started, under their usual paths.

Only Python's own loading of code is changed, and Hydra's of its configs, whose values are in the runs' ids.
A file that the sweep's own programs may have written is thawed: from then on, every run reads it as it is.
Every Python process of a run loads this file, whatever its version: keep it light and plain.
"""

from __future__ import annotations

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
_names: list[str] = []


def install(used: Any) -> None:
    """Put the hooks in place. They do nothing until the variables are set, as they are in a fork of the server."""
    global _used
    if not hasattr(sys, "addaudithook"):
        return
    _used, used.on_write, used.on_programs = used, _thaw, _thaw_changed
    get_code = machinery.SourceFileLoader.get_code

    def get_frozen_code(loader: Any, name: str) -> Any:
        if name == _HYDRAS_READER:
            source = b"from _sweeper_frozen import open_config as open;" + loader.get_data(loader.path)
            return compile(source, loader.path, "exec", dont_inherit=True)
        copy = _choose(loader.path)
        return _compile(copy) if copy else get_code(loader, name)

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
    if _copy_of(name):
        os.makedirs(os.path.join(os.environ[_THAWED], name), exist_ok=True)


def _thaw_changed(since_ns: int) -> None:
    if not _names and _COPY in os.environ:
        for folder, _, files in os.walk(os.environ[_COPY]):
            _names.extend(os.path.join(folder, file)[len(os.environ[_COPY]) + 1 :] for file in files)
    for name in _names:
        path = os.path.join(os.environ["SWEEPER_ROOT"], name)
        if os.path.exists(path) and os.stat(path).st_ctime_ns >= since_ns:
            _thaw(name)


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
        now, copy = _read(path), _copy_of(name)
        old = _read(copy) if copy else None
        if old not in (None, now) and log.programs_since_ns():
            _thaw_changed(log.programs_since_ns())
        if old not in (None, now) and _copy_of(name):
            log.note_source(name, old, 0, "frozen")
            return copy
        if now is not None:
            log.note_source(name, now, os.stat(path).st_ctime_ns)
        return None

    return _used.quietly(choose)  # type: ignore[no-any-return]


def _compile(copy: str) -> CodeType:
    """Compile old source under its copy's name.

    So tracebacks and compilers such as Triton read the right text, and no cache takes it for the edited file.
    """
    # Numba's cache for an unedited file would also hold the old functions that this one lends it.
    os.environ["NUMBA_CACHE_DIR"] = cache = os.environ[_COPY] + "-numba"
    if "numba.core.config" in sys.modules:
        vars(sys.modules["numba.core.config"])["CACHE_DIR"] = cache
    return compile(_used.quietly(lambda log: _read(copy)), copy, "exec", dont_inherit=True)


def open_config(path: str, *args: Any, **kwargs: Any) -> Any:
    """Take the place of `open` in the one module in which Hydra reads a config file."""
    chosen = _choose(path) or path
    return _used.quietly(lambda log: open(chosen, *args, **kwargs)) or open(chosen, *args, **kwargs)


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
        exec(_compile(copy), main)
        sys.exit(0)


vars(_on_event)["__cantrace__"] = True  # a script that it runs can be debugged and profiled
