"""Stores the project as it is when a sweep starts: its files' hashes, a snapshot, the commit and the changes."""

import difflib
import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path

from sweeper.errors import Unfinished
from sweeper.model import Sweep
from sweeper.project import git, scan, snapshot
from sweeper.project.inputs import named_files
from sweeper.project.selection import secrets_of
from sweeper.store import key_contents
from sweeper.store.folder import Folder
from sweeper.store.jsonl import Record, read_json, write_json
from sweeper.store.placeholders import Redactor
from sweeper.text import decode

_MOST_DIFF_CHARACTERS = 1_000_000


def present(sweep: Sweep) -> Record:
    """Return the hashes of the code as it is now, in the form of a stored version."""
    return _hashed(sweep.root, scan.source_files(sweep.root, secrets_of(sweep)), named_files(sweep), {})


def stored(folder: Folder, digest: str) -> Record:
    return read_json(folder.code(digest)) or {}


def changed_files(versions: Iterable[Record]) -> list[str]:
    """Return the files that differ between versions of the code, input files first.

    An input counts only among the versions that have it: a grid that grows may name more of them.
    """
    known = [version for version in versions if "files" in version]
    inputs = [version.get("inputs", {}) for version in known]
    sources = [version["files"] for version in known]
    edited = {name for name in set().union(*inputs) if len({one[name] for one in inputs if name in one}) > 1}
    code = {name for name in set().union(*sources) if len({one.get(name) for one in sources}) > 1}
    return [*sorted(edited), *sorted(code - edited)]


def _hashed(root: Path, sources: Iterable[str], inputs: Iterable[str], known: Mapping[str, str]) -> Record:
    """Return the hashes of the files that exist. Those in `known` are not read."""

    def hashes(names: Iterable[str]) -> dict[str, str]:
        found = ((name, known.get(name) or scan.hashes(root, [name]).get(name)) for name in names)
        return {name: one for name, one in found if one}

    files = hashes(sources)
    others = hashes(name for name in inputs if name not in files)
    return {"files": files} | ({"inputs": others} if others else {})


def take(sweep: Sweep, folder: Folder) -> str:
    """Store the code as it is now, with a snapshot unless `sweeper.freeze` is off, and return its digest."""
    redactor = secrets_of(sweep)
    sources = scan.source_files(sweep.root, redactor)
    files = snapshot.contents(sweep, sources, redactor) if sweep.settings.freeze else {}
    known = {name: scan.bytes_hash(data) for name, data in files.items()}
    version = _hashed(sweep.root, sources, named_files(sweep), known)
    if configs := {name: known[name] for name in sweep.app_configs if name in known}:
        version["configs"] = configs  # no change in these is one of code: they are in the runs' ids
    digest = _digest(version if len(version) > 1 else version["files"])
    if not folder.code(digest).exists():
        write_json(folder.code(digest), _history(sweep.root, version["files"], redactor) | version)
    if files and snapshot.read(folder.snapshot(digest)) != files:
        snapshot.write(folder.snapshot(digest), files)
    return digest


def store(sweep: Sweep, folder: Folder) -> str:
    """Do as `take` does for a command, which may have to create the folder or say that it cannot be written."""
    folder.create(sweep.root)
    try:
        return take(sweep, folder)
    except OSError as error:
        raise Unfinished(
            f"Cannot write to {folder.path}: {error.strerror}. Mend that, and the same command resumes."
        ) from None


def store_used(folder: Folder, version: Record) -> str:
    """Store the version that an attempt was seen to use, and return its digest."""
    if not folder.code(digest := _digest(version)).exists():
        write_json(folder.code(digest), version)
    return digest


def _digest(version: Record) -> str:
    return hashlib.sha256(json.dumps(version).encode()).hexdigest()[:12]


def _history(root: Path, files: dict[str, str], redactor: Redactor) -> dict[str, object]:
    commit = decode(git.output(root, "rev-parse", "HEAD")).strip() or None
    diff, is_dirty = "", False
    if commit:
        edited = git.paths(root, "diff", "--name-only", "--no-renames", "--relative", "HEAD")
        new = git.paths(root, "ls-files", "--others", "--exclude-standard")
        suffixes = (".py", *{Path(name).suffix for name in files} - {""})
        is_dirty = any(name.endswith(suffixes) for name in edited)
        # Only source that may leave the project, and not what a file held before a key was taken out of it.
        for name in (one for one in (*edited, *new) if one in files and len(diff) < _MOST_DIFF_CHARACTERS):
            then = decode(git.output(root, "show", f"HEAD:./{name}")) if name in edited else ""
            if key_contents.in_text(then, name):
                continue
            now = decode((root / name).read_bytes())
            old = f"a/{name}" if then else "/dev/null"
            diff += "".join(
                difflib.unified_diff(then.splitlines(True), now.splitlines(True), old, f"b/{name}")
            )
    diff = redactor.text(diff)[:_MOST_DIFF_CHARACTERS]
    return {"commit": commit, "dirty": is_dirty or bool(diff), "diff": diff}
