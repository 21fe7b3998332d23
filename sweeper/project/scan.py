"""Lists the files of the user's project that may leave this machine, and those that are its code."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from pathspec import GitIgnoreSpec

from sweeper.text import decode

# These are never sent, whatever the ignore files say.
_NEVER_NAMES = """
    .git /sweeps/ __pycache__/ node_modules/ .mypy_cache/ .ruff_cache/ .pytest_cache/ .env .env.* *.env
    .envrc .netrc .pypirc .npmrc .git-credentials .ssh/ .aws/ .azure/ .config/ .kube/ .sky/ .gnupg/ .docker/
    .nebius/ .lambda_cloud/ .runpod/ .kaggle/ .huggingface/ .cache/ .vast_api_key lambda_keys *.pem *.key
    *.p12 *.pfx *.ppk id_rsa* id_dsa* id_ecdsa* id_ed25519* credentials credentials.json
    *service[-_]account*.json client_secret*.json kaggle.json
"""
_NEVER = GitIgnoreSpec.from_lines(_NEVER_NAMES.split())
_SOURCE = {".py", ".pyx", ".sh", ".c", ".cc", ".cpp", ".cu", ".h", ".jl", ".R"}
_OUTPUTS = ("wandb", "outputs", "multirun", "lightning_logs")  # runs copy their code into these
_ENVIRONMENT_MARKERS = ("pyvenv.cfg", "conda-meta")


def project_files(root: Path) -> Iterator[Path]:
    """Yield what `.gitignore` and `.skyignore` allow, except sweep folders, environments and key files.

    Paths are relative to `root`. A link to a folder is not followed, nor is one to a file outside `root`.
    """
    yield from _walk(root, Path(), [])


def _walk(root: Path, directory: Path, rules: list[tuple[Path, GitIgnoreSpec]]) -> Iterator[Path]:
    try:
        entries = {entry.name: entry for entry in os.scandir(root / directory)}
    except OSError:
        return
    is_sweep = "sweep.json" in entries and "grids" in entries
    if directory.parts and (is_sweep or any(mark in entries for mark in _ENVIRONMENT_MARKERS)):
        return
    for name in (".gitignore", ".skyignore"):
        if name in entries and entries[name].is_file():
            rules = [*rules, (directory, _read_rules(root / directory / name))]
    for name, entry in sorted(entries.items()):
        path, is_dir = directory / name, entry.is_dir(follow_symlinks=False)
        if _ignored(path, "/" if is_dir else "", rules):
            continue
        if is_dir:
            yield from _walk(root, path, rules)
        elif entry.is_file() and (not entry.is_symlink() or _is_safe_link(root, path)):
            yield path


def _read_rules(path: Path) -> GitIgnoreSpec:
    usable = []
    for line in decode(path.read_bytes()).splitlines():
        try:
            GitIgnoreSpec.from_lines([line])
        except ValueError:
            continue  # git, too, passes over a pattern that it cannot read
        usable.append(line)
    return GitIgnoreSpec.from_lines(usable)


def _ignored(path: Path, slash: str, rules: list[tuple[Path, GitIgnoreSpec]]) -> bool:
    if _NEVER.match_file(path.as_posix() + slash):
        return True
    for base, spec in reversed(rules):
        verdict = spec.check_file(path.relative_to(base).as_posix() + slash).include
        if verdict is not None:
            return verdict
    return False


def _is_safe_link(root: Path, path: Path) -> bool:
    target, root = (root / path).resolve(), root.resolve()
    return target.is_relative_to(root) and not _NEVER.match_file(target.relative_to(root).as_posix())


def code_stamps(root: Path) -> dict[str, tuple[int, int]]:
    """Return the size and modification time of each source file."""
    stamps = {}
    for path in project_files(root):
        if path.suffix in _SOURCE and path.parts[0] not in _OUTPUTS:
            with suppress(OSError):
                stat = (root / path).stat()
                stamps[path.as_posix()] = (stat.st_size, stat.st_mtime_ns)
    return stamps


def code_hashes(root: Path, names: Iterable[str]) -> tuple[str, dict[str, str]]:
    """Return one digest for all the named files, and a hash for each."""
    hashes = {}
    for name in names:
        with suppress(OSError):
            hashes[name] = hashlib.sha256((root / name).read_bytes()).hexdigest()[:12]
    return hashlib.sha256(json.dumps(hashes).encode()).hexdigest()[:12], hashes
