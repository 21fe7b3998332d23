"""Gives a run the project's files as they were when its sweep was started, under their usual paths.

Nothing moves: the working directory, `__file__` and editable installs all point into the project, and only the
contents of a file that has since been edited or deleted come from the snapshot.
Every Python process of a `command` loads this file, whatever its version: keep it light and plain.
"""

from __future__ import annotations

import _io
import builtins
import io
import os
import sys
import zipimport
from importlib import machinery
from importlib.util import spec_from_file_location

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# The engine sets these: the snapshot, the project that it is of, and a folder that this machine's runs share.
VARIABLES = ("SWEEPER_SNAPSHOT", "SWEEPER_SNAPSHOT_OF", "SWEEPER_SNAPSHOT_WRITES")
SUFFIXES = (".py", ".yaml", ".yml", ".json", ".toml", ".ini", ".cfg", ".conf", ".gin")

_open = io.open
_real_folders: dict[str, str] = {}
_archives: dict[str, zipimport.zipimporter] = {}


def install() -> None:
    """Put the hooks in place. They do nothing until the variables are set, as they are in a fork of the server."""
    if sys.version_info[:2] < (3, 8) or builtins.open is not _open:
        return
    vars(builtins)["open"] = vars(io)["open"] = _Open()
    if "tokenize" in sys.modules:  # tracebacks and inspect.getsource read through its copy of `open`
        vars(sys.modules["tokenize"])["_builtin_open"] = io.open
    open_code, get_code = io.open_code, machinery.SourceFileLoader.get_code

    def open_frozen_code(path: str) -> Any:
        old = _old_contents(path)
        return open_code(path) if old is None else io.BytesIO(old)

    def get_frozen_code(loader: Any, name: str) -> Any:
        """Compile old source without the bytecode cache, which would pass it on to the user's own Python."""
        old = _old_contents(loader.path)
        return get_code(loader, name) if old is None else loader.source_to_code(old, loader.path)

    vars(io)["open_code"] = vars(_io)["open_code"] = open_frozen_code
    machinery.SourceFileLoader.get_code = get_frozen_code  # type: ignore[method-assign, assignment]
    sys.path_hooks.insert(0, _finder_for)
    sys.addaudithook(_on_event)
    sys.path_importer_cache.clear()


def _name(path: str) -> str | None:
    """Return a path as the snapshot would name it, or None if it is outside the project. A folder's ends in /."""
    root = os.environ.get(VARIABLES[1])
    if not root:
        return None
    folder, file = os.path.split(path)
    folder = os.path.abspath(folder)
    if folder not in _real_folders:
        _real_folders[folder] = os.path.join(os.path.realpath(folder), "")
    real, root = _real_folders[folder], os.path.join(root, "")
    return real[len(root) :] + file if real.startswith(root) else None


def _stored(name: str | None) -> bytes | None:
    if name is None:
        return None
    path = os.environ[VARIABLES[0]]
    if path not in _archives:
        _archives[path] = zipimport.zipimporter(path)
    try:
        return _archives[path].get_data(name)
    except OSError as error:
        if error.errno:  # it is 0 for a name that the archive does not have
            raise
        return None


def _mark(name: str) -> str:
    """Return the file whose presence says that a run has written `name`, which is then the runs' own."""
    return os.path.join(os.environ[VARIABLES[2]], name)


def _path(file: Any) -> str:
    """Return the path of a file of a kind that may be frozen, and "" for anything else that `open` takes."""
    path = os.fsdecode(file) if isinstance(file, (str, bytes, os.PathLike)) else ""
    return path if path.endswith(SUFFIXES) else ""


def _old_contents(file: Any) -> bytes | None:
    """Return what a file held when the sweep was started, or None if it can be read as it is."""
    path = _path(file)
    name = _name(path) if path else None
    old = _stored(name)
    if old is None or name is None:
        return None
    try:
        with _open(path, "rb") as now:
            if now.read() == old:
                return None
    except OSError:
        pass
    return None if os.path.exists(_mark(name)) else old


class _Open:
    """Takes the place of `open`. It is no function, because a class that keeps one would pass it `self`."""

    __module__, __name__, __qualname__, __wrapped__ = "builtins", "open", "open", _open

    def __call__(self, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        old = _old_contents(file) if mode in ("r", "rb", "rt") and len(args) < 6 else None
        if old is not None:
            kwargs["opener"] = lambda *_: _descriptor(old)
        return _open(file, mode, *args, **kwargs)

    def __reduce__(self) -> str:
        return "open"


def _descriptor(contents: bytes) -> int:
    import tempfile

    with tempfile.TemporaryFile() as file:
        file.write(contents)
        file.seek(0)
        return os.dup(file.fileno())


def _finder_for(folder: str) -> _Finder:
    name = _name(os.path.join(folder, ""))
    if name != "" and _stored(name) is None:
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
            if _stored(_name(path)) is not None:
                return spec_from_file_location(fullname, path)
        if found is None and _stored(_name(os.path.join(stem, ""))) is not None:
            found = machinery.ModuleSpec(fullname, None)
            found.submodule_search_locations = [stem]
        return found


def _on_event(event: str, args: tuple[Any, ...]) -> None:
    if event == "open":
        if args[2] & (os.O_WRONLY | os.O_RDWR):
            _note_write(args[0])
    elif event == "os.rename":
        _note_write(args[1])
    elif event == "cpython.run_file":
        _run_old_script(args[0])


vars(_on_event)["__cantrace__"] = True  # a script that it runs can be debugged and profiled


def _note_write(file: Any) -> None:
    path = _path(file)
    name = _name(path) if path else None
    if name and _stored(name) is not None:
        os.makedirs(_mark(name), exist_ok=True)


def _run_old_script(path: str) -> None:
    """Run the main script from the snapshot if it has changed, and exit. Python itself would read it in C."""
    old = _old_contents(path)
    if old is not None:
        main = vars(sys.modules["__main__"])
        main.update(__file__=path, __cached__=None, __loader__=machinery.SourceFileLoader("__main__", path))
        exec(compile(old, path, "exec", dont_inherit=True), main)
        sys.exit(0)
