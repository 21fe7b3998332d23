"""Keeps a version of the project's code in the sweep folder, as a zip file. `trial/frozen.py` serves it to runs."""

import io
import re
import tempfile
import zipfile
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path, PurePosixPath

from sweeper.model import Sweep
from sweeper.project import scan
from sweeper.project.inputs import named_files
from sweeper.store.jsonl import swap_in
from sweeper.store.placeholders import Redactor

_CONFIGS = (".yaml", ".yml", ".json", ".toml", ".ini", ".cfg", ".conf", ".gin")
MOST_BYTES = 256 << 20
_OUR_SECTION = re.compile(rb"(?m)^sweeper:.*(\n([ \t\r#].*)?$)*\n?")


def without_our_section(data: bytes) -> bytes:
    """Return a config file without its `sweeper:` section, unless that has an anchor which the rest may use."""
    return _OUR_SECTION.sub(lambda section: section[0] if re.search(rb"\s&\w", section[0]) else b"", data)


def is_served(name: str, app_configs: Collection[str]) -> bool:
    """Say whether runs get a file from the snapshot. The rest is kept for the record, and for other machines."""
    return name.endswith(".py") or name in app_configs


def contents(sweep: Sweep, sources: list[str], secrets: Redactor) -> dict[str, bytes]:
    """Read the source, and the named config files that may leave the project, up to `MOST_BYTES`."""
    named = sorted({name for name in (*named_files(sweep), *sweep.app_configs) if name.endswith(_CONFIGS)})
    found, room = {}, MOST_BYTES
    for name in (
        *scan.allowed(sweep.root, named, secrets),
        *sorted(sources, key=lambda name: name.count("/")),
    ):
        with suppress(OSError):
            if (sweep.root / name).stat().st_size <= room:
                found[name] = (sweep.root / name).read_bytes()
                room -= len(found[name])
    return found


def write(path: Path, files: dict[str, bytes]) -> None:
    folders = {f"{parent}/" for name in files for parent in PurePosixPath(name).parents if parent.name}
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in sorted({*folders, *files}):
            with suppress(UnicodeEncodeError):  # a name that is not text stays unfrozen
                archive.writestr(zipfile.ZipInfo(name), files.get(name, b""), zipfile.ZIP_DEFLATED, 1)
    swap_in(path, buffer.getvalue(), durable=True)


def unpack(path: Path, into: Path, app_configs: Collection[str]) -> None:
    """Make a machine's copy of the files that are served. Several of its actors may do so at once."""
    if into.exists():
        return
    partial = Path(tempfile.mkdtemp(dir=into.parent))
    with suppress(FileNotFoundError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        archive.extractall(partial, [name for name in archive.namelist() if is_served(name, app_configs)])
    with suppress(OSError):
        partial.rename(into)


def read(path: Path) -> dict[str, bytes]:
    """Return the files in a snapshot. There are none if it is missing or damaged."""
    try:
        with zipfile.ZipFile(path) as archive:
            return {one.filename: archive.read(one) for one in archive.infolist() if not one.is_dir()}
    except (OSError, zipfile.BadZipFile):
        return {}
