"""Moving files to and from machines that share no disk with the controller.

Only the controller writes to the sweep folder, and only by pulling from attempts that it believes alive,
so a machine that comes back cannot overwrite a result.
"""

import io
import os
import shutil
import tarfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import ray

from sweeper.engine.cluster import without_ray
from sweeper.errors import SweeperError
from sweeper.project.scan import project_files
from sweeper.store import checkpoints
from sweeper.store.folder import Folder

_CHUNK_BYTES = 8 << 20
_MOST_CODE_BYTES = 1 << 30
_MOST_STRAY_BYTES = 1 << 30

Listing = dict[str, tuple[int, int]]  # relative path -> size and time of change
_unlisted = ray.method(enable_task_events=False)  # or these calls would bury the attempts in the dashboard


class Depot:
    """The calls that an actor answers for its machine's disk."""

    def scratch(self, name: str) -> str:
        env = without_ray(os.environ)
        cache = env.get("XDG_CACHE_HOME") or Path(env.get("HOME", "/tmp"), ".cache")
        return str(Path(cache, "sweeper", "machines", name))

    def unpack(self, archive: bytes, into: str) -> None:
        Path(into).mkdir(parents=True, exist_ok=True)
        with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
            tar.extraction_filter = getattr(tarfile, "data_filter", None)  # Debian 12's Python has none
            tar.extractall(into)

    @_unlisted
    def listing(self, base: str, parts: list[str]) -> Listing:
        return _listing(Path(base), parts)

    @_unlisted
    def read(self, path: str, offset: int, size: int) -> tuple[bytes, int] | None:
        with suppress(FileNotFoundError), open(path, "rb") as file:
            file.seek(offset)
            return file.read(size), os.fstat(file.fileno()).st_mtime_ns
        return None

    @_unlisted
    def write(self, path: str, offset: int, data: bytes) -> None:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        with open(path, "ab" if offset else "wb") as file:
            file.write(data)

    @_unlisted
    def remove(self, path: str) -> None:
        shutil.rmtree(path, ignore_errors=True)


def _listing(base: Path, parts: Iterable[str]) -> Listing:
    found: Listing = {}
    for part in parts:
        # Unlike rglob, this survives a run deleting a folder meanwhile.
        below = (Path(folder, name) for folder, _, names in os.walk(base / part) for name in names)
        for path in (base / part, *below):
            with suppress(FileNotFoundError):
                if path.is_file() and not path.name.endswith(".partial"):
                    stat = path.stat()
                    found.setdefault(str(path.relative_to(base)), (stat.st_size, stat.st_mtime_ns))
    return found


def pack(root: Path) -> bytes:
    files = list(project_files(root))
    if (size := sum((root / file).stat().st_size for file in files)) > _MOST_CODE_BYTES:
        raise SweeperError(
            f"{root} holds {size / 2**30:.1f} GiB, too much to send to each machine. "
            "List its data in .skyignore, and fetch that in sweeper.prepare."
        )
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", dereference=True) as tar:
        for file in files:
            tar.add(root / file, arcname=str(file))
    return buffer.getvalue()


def fetch(actor: Any, source: str, target: Path, size: int, changed: int) -> bool:
    """Copy a whole file. False if it changed or went away meanwhile; the old copy then stays."""
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{target.name}.partial")
    try:
        with open(partial, "wb") as file:
            for offset in range(0, size, _CHUNK_BYTES):
                piece = ray.get(actor.read.remote(source, offset, _CHUNK_BYTES))
                if piece is None or piece[1] != changed:
                    return False
                file.write(piece[0])
        os.replace(partial, target)
        return True
    finally:
        partial.unlink(missing_ok=True)


class Ferry:
    """Carries one attempt's files between the sweep folder and a machine's copy of it."""

    def __init__(self, actor: Any, here: Folder, there: Folder, run_id: str, names: list[str]) -> None:
        self._actor = actor
        self._here, self._there = here.run(run_id), there.run(run_id)
        self._lineage = [here.attempt(run_id, name) for name in names]
        attempt = self._lineage[-1]
        self._logs = [self._relative(path) for path in (attempt.metrics, attempt.printed, attempt.output)]
        own = (here.run_dir(run_id), attempt.script_files, attempt.script_artifacts)
        self._files = [self._relative(path) for path in own]
        self._known: Listing = {}

    def _relative(self, path: Path) -> str:
        return str(path.relative_to(self._here))

    def push(self) -> None:
        """Send what the run needs to resume: its own files, its checkpoints and its earlier logs."""
        self.clear()
        saved = checkpoints.committed(self._lineage)
        logs = [attempt.metrics for attempt in self._lineage[:-1]]
        needed = map(self._relative, [*logs, *(one.path for one in saved)])
        for name in _listing(self._here, [*self._files, *needed]):
            with open(self._here / name, "rb") as file:
                for offset in range(0, os.fstat(file.fileno()).st_size or 1, _CHUNK_BYTES):
                    ray.get(
                        self._actor.write.remote(str(self._there / name), offset, file.read(_CHUNK_BYTES))
                    )
        self._known = ray.get(self._actor.listing.remote(str(self._there), self._files))

    def pull(self) -> None:
        # The logs are measured first and copied last, so all that they speak of has arrived before them.
        parts = [*self._logs, self._lineage[-1].path.name, *self._files]
        listing: Listing = ray.get(self._actor.listing.remote(str(self._there), parts))
        for name, stamp in listing.items():
            wanted = name not in self._logs and self._known.get(name) != stamp
            if wanted and fetch(self._actor, str(self._there / name), self._here / name, *stamp):
                self._known[name] = stamp
        for name in reversed(self._logs):  # the metrics commit checkpoints, so they come last of all
            if name in listing:
                self._extend(name, listing[name][0])
        for name in [name for name in self._known if name not in listing]:
            del self._known[name]
            if any(map(Path(name).is_relative_to, self._files)):
                (self._here / name).unlink(missing_ok=True)
        checkpoints.prune(self._lineage)

    def _extend(self, name: str, size: int) -> None:
        (self._here / name).parent.mkdir(parents=True, exist_ok=True)
        with open(self._here / name, "ab") as file:
            while (left := size - file.tell()) > 0:
                piece = ray.get(
                    self._actor.read.remote(str(self._there / name), file.tell(), min(left, _CHUNK_BYTES))
                )
                if not piece or not piece[0]:
                    break
                file.write(piece[0])

    def clear(self) -> None:
        ray.get(self._actor.remove.remote(str(self._there)))


def collect_strays(actor: Any, root: str, shipped: Listing, into: Path) -> list[str]:
    """Bring home what runs wrote into a machine's copy of the project, smallest first, and say so."""
    listing: Listing = ray.get(actor.listing.remote(root, ["."]), timeout=30)
    new = [
        name for name, stamp in listing.items() if shipped.get(name) != stamp and "__pycache__" not in name
    ]
    copied: list[str] = []
    left: list[str] = []
    room = _MOST_STRAY_BYTES
    for name in sorted(new, key=listing.__getitem__):
        room -= listing[name][0]
        fits = room >= 0 and fetch(actor, f"{root}/{name}", into / name, *listing[name])
        (copied if fits else left).append(name)
    advice = "Write such files under sweeper.run_dir()."
    said = [f"Runs wrote {_some(copied)} outside their own folders; see {into}. {advice}"] if copied else []
    return said + (
        [f"{_some(left)}, written outside the runs' folders, could not be kept. {advice}"] if left else []
    )


def _some(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
