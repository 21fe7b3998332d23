"""Has the one rule for what may leave the user's project, and lists and hashes the files that pass it.

A file stays if git or `.skyignore` ignores it. It is *held back* if it is more private than the rest of the
project, or looks like a key by name or content.
"""

import hashlib
import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from sweeper.project.ignores import Ignores
from sweeper.store import key_names
from sweeper.store.folder import SWEEPS
from sweeper.store.holding import MANIFEST, HoldingRule
from sweeper.store.placeholders import Redactor

# These are no part of the project, whatever the ignore files say.
_CLUTTER = {".git", MANIFEST, "__pycache__", "node_modules"}
_CLUTTER |= {".cache", ".mypy_cache", ".ruff_cache", ".pytest_cache"}
_SOURCE = {".py", ".pyx", ".sh", ".c", ".cc", ".cpp", ".cu", ".h", ".jl", ".R"}
_OUTPUTS = ("wandb", "outputs", "multirun", "lightning_logs")  # runs copy their code into these
_ENVIRONMENT_MARKERS = ("pyvenv.cfg", "conda-meta")


def source_files(root: Path, secrets: Redactor | None = None) -> list[str]:
    rule = HoldingRule(root, secrets)
    sources = (path for path in Tree(root).files(_SOURCE) if path.parts[0] not in _OUTPUTS)
    return [path.as_posix() for path in sources if not rule.reason(path)]


def allowed(root: Path, names: Iterable[str], secrets: Redactor | None = None) -> list[str]:
    """Return those of the named files that may leave the project. `secrets` finds values that no file may hold."""
    tree, rule = Tree(root), HoldingRule(root, secrets)
    return [name for name in names if tree.has(Path(name)) and not rule.reason(Path(name))]


def is_environment_or_sweep(folder: Path) -> bool:
    return any(os.path.exists(folder / mark) for mark in (*_ENVIRONMENT_MARKERS, "sweep.json"))


def holds_keys(path: Path) -> bool:
    """Return whether a path's name alone keeps it from leaving the project."""
    in_sweeps = path.parts[:-1][:1] == SWEEPS.parts
    return key_names.is_key_path(path) or in_sweeps or not _CLUTTER.isdisjoint(path.parts)


class Tree:
    """Lists a project's files, held back or not, without opening them. Paths are relative to its root.

    Sweep folders and environments are no part of it, nor is what lies behind a link to a folder.
    """

    def __init__(self, root: Path) -> None:
        self._top = os.path.join(root.resolve(), "")
        self._folders: dict[Path, tuple[dict[str, os.DirEntry[str]], Ignores]] = {}

    def files(self, suffixes: Collection[str] = (), folder: Path = Path()) -> Iterator[Path]:
        """Yield the files that are not ignored. A link counts if it leads to one of them."""
        entries, ignores = self._open(folder)
        for name, entry in sorted(entries.items()):
            if entry.is_dir(follow_symlinks=False):
                if not ignores.leave_out(f"{entry.path}/"):
                    yield from self.files(suffixes, folder / name)
                continue
            if (suffixes and os.path.splitext(name)[1] not in suffixes) or ignores.leave_out(entry.path):
                continue
            if self._is_file(entry):
                yield folder / name

    def has(self, file: Path) -> bool:
        """Return whether `files` would yield this one."""
        entry = None if file.is_absolute() else self._open(file.parent)[0].get(file.name)
        if entry is None or any(ignores.leave_out(path) for ignores, path in self._way_to(file)):
            return False
        return self._is_file(entry)

    def names(self, folder: Path) -> Collection[str]:
        """Return the names in a folder, ignored or not."""
        return self._open(folder)[0].keys()

    def is_skyignored(self, file: Path) -> bool:
        """Return whether `.skyignore` names a file, or the one that it links to."""
        target = Path(os.path.realpath(self._top / file))
        files = {file, target.relative_to(self._top) if target.is_relative_to(self._top) else file}
        return any(ignores.by_skyignore(path) for one in files for ignores, path in self._way_to(one))

    def _is_file(self, entry: os.DirEntry[str]) -> bool:
        if not entry.is_symlink():
            return entry.is_file()
        target = Path(os.path.realpath(entry))
        return (
            target.is_relative_to(self._top)
            and os.path.isfile(target)
            and self.has(target.relative_to(self._top))
        )

    def _way_to(self, file: Path) -> Iterator[tuple[Ignores, str]]:
        """Yield each folder above a file, and then the file, with the rules that it comes under."""
        for folder in reversed(file.parents[:-1]):
            yield self._open(folder.parent)[1], f"{self._top}{folder}/"
        yield self._open(file.parent)[1], f"{self._top}{file}"

    def _open(self, folder: Path) -> tuple[dict[str, os.DirEntry[str]], Ignores]:
        """Return the project's entries in a folder, and the rules for them."""
        if folder not in self._folders:
            is_root = not folder.parts
            path = self._top if is_root else f"{self._top}{folder}/"
            siblings, outer = ({}, Ignores.of(path)) if is_root else self._open(folder.parent)
            entries = {}
            with suppress(OSError):
                if is_root or (folder.name in siblings and not siblings[folder.name].is_symlink()):
                    entries = {entry.name: entry for entry in os.scandir(path)}
            is_sweep = folder == SWEEPS or ("sweep.json" in entries and "grids" in entries)
            if not is_root and (is_sweep or any(mark in entries for mark in _ENVIRONMENT_MARKERS)):
                entries = {}
            ours = {name: entry for name, entry in entries.items() if name not in _CLUTTER}
            self._folders[folder] = ours, outer.enter(path, entries, is_root)
        return self._folders[folder]


def file_hash(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:12]


def bytes_hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:12]


def hashes(root: Path, names: Iterable[str]) -> dict[str, str]:
    """Return a hash for each named file that can be read."""
    found = {}
    for name in names:
        with suppress(OSError):
            found[name] = file_hash(root / name)
    return found
