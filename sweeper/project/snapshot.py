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
from sweeper.project.user_code import UserCode
from sweeper.store.jsonl import swap_in
from sweeper.store.placeholders import Redactor

_CONFIGS = (".yaml", ".yml", ".json", ".toml", ".ini", ".cfg", ".conf", ".gin")
MOST_BYTES = 256 << 20
_OUR_SECTION = re.compile(rb"(?m)^sweeper:.*(\n([ \t\r#].*)?$)*\n?")
_NOTIFY_URL = re.compile(rb"(?m)^[^#\n]*\bnotify:\s*[^#\n]*(\n\s*(#.*\n\s*)*-[^#\n]*)*://")


def holds_notify_url(data: bytes) -> bool:
    """Return whether a config file spells out a URL in `sweeper.notify`. It is a secret even if it is overridden."""
    return any(_NOTIFY_URL.search(section[0]) for section in _OUR_SECTION.finditer(data))


def without_our_section(data: bytes) -> bytes:
    """Return a config file without its `sweeper:` section, unless that has an anchor which the rest may use."""
    return _OUR_SECTION.sub(lambda section: section[0] if re.search(rb"\s&\w", section[0]) else b"", data)


def is_served(name: str, app_configs: Collection[str]) -> bool:
    """Say whether runs get a file from the snapshot. The rest is kept for the record, and for other machines."""
    return name.endswith(".py") or name in app_configs


def contents(sweep: Sweep, sources: list[str], redactor: Redactor) -> dict[str, bytes]:
    """Read the files that belong in a snapshot. One that holds a secret is left out, as is all past `MOST_BYTES`."""
    found, room, configs = {}, MOST_BYTES, _configs(sweep)
    for name in dict.fromkeys([*configs, *sorted(sources, key=lambda name: name.count("/"))]):
        with suppress(OSError):
            if (sweep.root / name).stat().st_size <= room:
                data = (sweep.root / name).read_bytes()
                if not (redactor.finds(data) or (name in configs and holds_notify_url(data))):
                    found[name], room = data, room - len(data)
    return found


def _configs(sweep: Sweep) -> list[str]:
    """Return the config files that Python code reads, except those that may not leave this machine."""
    settings = sweep.settings
    if not (settings.entry or UserCode(sweep.root, None, settings.command).main):
        return []
    named = {name for name in (*named_files(sweep), *sweep.app_configs) if name.endswith(_CONFIGS)}
    allowed = scan.project_files(sweep.root, {Path(name).suffix for name in named}) if named else ()
    return sorted(named & {path.as_posix() for path in allowed})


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
