"""Gives a bench on this machine a copy of the project, so that its runs overwrite nothing and leave nothing."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from sweeper.errors import Unfinished
from sweeper.model import GIB, ROOT, Sweep, map_text
from sweeper.project import scan

MOST_BYTES = 16 * GIB
_PREFIX = "sweeper-bench-"
_MOST_FILES = 20_000
_DATA_SET_ENTRIES = 2_000  # a folder with more than this holds examples, and no run's output
_WEIGHTS = (".pt", ".pth", ".ckpt", ".safetensors", ".bin", ".pkl", ".keras", ".tar")


@contextmanager
def in_a_copy(sweep: Sweep) -> Iterator[tuple[Sweep, list[Path]]]:
    """Yield the sweep as it runs in a temporary copy, and the files and folders that were too large to copy."""
    if sweep.bundled:  # it writes nothing there
        yield sweep, []
        return
    root = sweep.root.resolve()
    # Not in the sweep's folder, which gets sent around: the copy has the project's keys, and links to more.
    with tempfile.TemporaryDirectory(prefix=_PREFIX, ignore_cleanup_errors=True) as place:
        try:
            copy = _link_surroundings(root, Path(place).resolve())
            linked = _copy(root, copy, min(MOST_BYTES, shutil.disk_usage(place).free // 2))
        except OSError as error:
            raise Unfinished(
                f"Cannot copy the project to {place} for the bench: {error}. Mend that, or set TMPDIR."
            ) from None
        yield _moved(sweep, copy), linked


def _link_surroundings(root: Path, place: Path) -> Path:
    """Make the copy's folder, among links to all that lies around the project, so that ../data is still found."""
    real, copy = Path(root.anchor), place
    for part in root.parts[1:]:
        for name in _names(real):
            if name != part:
                (copy / name).symlink_to(real / name)
        real, copy = real / part, copy / part
        copy.mkdir()
    return copy


def _names(folder: Path) -> list[str]:
    with suppress(PermissionError):
        return sorted(os.listdir(folder))
    return []


def _copy(root: Path, copy: Path, room_bytes: int) -> list[Path]:
    """Copy what fits, saved models and small files first, and link the rest. Return what did not fit."""
    folders, files, linked = [Path()], list[Path](), list[Path]()
    for folder in folders:
        for path in (folder / name for name in _names(root / folder)):
            real = root / path
            if real.is_symlink():
                target = real.resolve()
                (copy / path).symlink_to(
                    copy / target.relative_to(root) if target.is_relative_to(root) else target
                )
            elif real.is_file() and os.access(real, os.R_OK):
                files.append(path)
            elif not real.is_dir() or _is_not_written(real):
                (copy / path).symlink_to(real)
            elif len(files) > _MOST_FILES or len(_names(real)) > _DATA_SET_ENTRIES:
                linked.append(path)
            else:
                (copy / path).mkdir()
                folders.append(path)
    sizes = {path: (root / path).stat().st_size for path in files}
    for path in sorted(
        files, key=lambda path: (sizes[path] > 2**20, path.suffix not in _WEIGHTS, sizes[path])
    ):
        if sizes[path] <= room_bytes:
            shutil.copy2(root / path, copy / path)
            room_bytes -= sizes[path]
        else:
            linked.append(path)
    for path in linked:
        (copy / path).symlink_to(root / path)
    return linked


def _is_not_written(folder: Path) -> bool:
    return (
        folder.name in (".git", "node_modules")
        or folder.name.startswith(_PREFIX)
        or scan.is_environment_or_sweep(folder)
    )


def _moved(sweep: Sweep, copy: Path) -> Sweep:
    """Return the sweep with the copy as its root, also where its runs spell out a path in the project."""

    def relative(text: str) -> str:
        key, equals, value = text.rpartition("=")
        path = Path(os.path.expanduser(value))
        return (
            f"{key}{equals}{ROOT}/{path.relative_to(sweep.root)}" if path.is_relative_to(sweep.root) else text
        )

    runs = (
        replace(run, config=map_text(run.config, relative), argv=run.argv and tuple(map(relative, run.argv)))
        for run in sweep.runs
    )
    return replace(sweep, root=copy, runs=tuple(runs))
