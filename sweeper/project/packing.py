"""Writes a project into a tar archive, for any machine that does not share this one's disk."""

import io
import json
import os
import tarfile
from collections.abc import Iterable, Mapping
from pathlib import Path

from sweeper.project.selection import Selection
from sweeper.store.holding import MANIFEST


def add_project(
    tar: tarfile.TarFile,
    root: Path,
    files: Iterable[Path],
    into: str = "",
    frozen: Mapping[str, bytes] | None = None,
) -> None:
    """Add those of the files that still exist. The ones in `frozen` get those contents, whatever the project holds."""
    frozen = frozen or {}
    for name, content in frozen.items():
        runnable = not (root / name).exists() or os.access(root / name, os.X_OK)
        add_content(tar, os.path.join(into, name), content, 0o755 if runnable else 0o644)
    for file in files:
        if file.as_posix() not in frozen and (root / file).exists():
            tar.add(root / file, os.path.join(into, file))


def add_secrets(tar: tarfile.TarFile, root: Path, project: Selection, into: str = "") -> None:
    """Add the secret files, for their owner alone, and the manifest of all that is sent."""
    for file in project.secrets:
        with open(root / file, "rb") as content:
            entry = tar.gettarinfo(arcname=os.path.join(into, file), fileobj=content)
            entry.mode = 0o700 if entry.mode & 0o100 else 0o600
            tar.addfile(entry, content)
    manifest = json.dumps({"sent": project.files, "secrets": project.secrets}, default=str)
    add_content(tar, os.path.join(into, MANIFEST), manifest, 0o644)


def add_content(tar: tarfile.TarFile, name: str, content: str | bytes, mode: int = 0o600) -> None:
    data = content.encode() if isinstance(content, str) else content
    entry = tarfile.TarInfo(name)
    entry.size, entry.mode = len(data), mode
    tar.addfile(entry, io.BytesIO(data))
