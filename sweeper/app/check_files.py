"""Finds the files that a checked run wrote, in its own folder and elsewhere."""

import os
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from sweeper.engine import clashes
from sweeper.formatting import listed
from sweeper.model import Run, Sweep
from sweeper.project import scan
from sweeper.report.origins import Findings, Problem

_MOST_SCANNED = 20_000  # a project may hold a data set


@dataclass(frozen=True)
class Files:
    own: list[str]  # within run_dir, oldest first
    outside: list[str]  # within the project, or absolute
    changed: list[str]  # others of the project's: likely the run's too, as only Python's writes are seen


def written(sweep: Sweep, run_dir: Path, found: Findings, started: float) -> Files:
    paths = [path for name in found.files if (path := sweep.root / name).is_file()]
    own = sorted((path for path in paths if path.is_relative_to(run_dir)), key=os.path.getmtime)
    outside = {_named(sweep, path): None for path in paths if not path.is_relative_to(run_dir)}
    changed = {_named(sweep, path) for path in _changed_since(sweep.root, started)} - outside.keys()
    return Files([str(path.relative_to(run_dir)) for path in own], list(outside), sorted(changed))


def _named(sweep: Sweep, path: Path) -> str:
    return str(path.relative_to(sweep.root) if path.is_relative_to(sweep.root) else path)


def _changed_since(root: Path, started: float) -> Iterator[Path]:
    ours = [os.fstat(descriptor) for descriptor in (1, 2)]  # as after `> check.log`
    for entry in islice(_entries(root), _MOST_SCANNED):
        with suppress(OSError):
            if entry.is_file() and (stat := entry.stat()).st_mtime >= started:
                yield from () if any(os.path.samestat(stat, one) for one in ours) else [Path(entry.path)]


def _entries(root: Path) -> Iterator[os.DirEntry[str]]:
    """Yield what the project holds, nearest to its root first."""
    folders = deque([root])
    while folders:
        with suppress(OSError), os.scandir(folders.popleft()) as entries:
            for entry in (one for one in entries if not one.name.startswith((".", "__pycache__"))):
                yield entry
                path = Path(entry.path)
                if entry.is_dir(follow_symlinks=False) and not scan.is_environment_or_sweep(path):
                    folders.append(path)


def problems(sweep: Sweep, run: Run, files: Files) -> list[Problem]:
    if not (names := [*files.outside, *files.changed]):
        return []
    root = sweep.root.resolve()
    fixes = dict.fromkeys(clashes.fix(root, run, root / name) for name in names[:50])
    texts = [
        f"It really wrote {listed(files.outside, 3)}, outside run_dir." * bool(files.outside),
        f"It seems to have written {listed(files.changed, 3)}, outside run_dir." * bool(files.changed),
        "Runs that use the same name would overwrite one another's.",
    ]
    return [Problem(" ".join(filter(None, texts)), list(fixes))]
