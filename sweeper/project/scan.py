"""Lists the files of the user's project that may leave this machine, and those that are its code."""

import hashlib
import os
from collections.abc import Collection, Iterable, Iterator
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


def project_files(root: Path, suffixes: Collection[str] = ()) -> Iterator[Path]:
    """Yield what `.gitignore` and `.skyignore` allow, except sweep folders, environments and key files.

    Paths are relative to `root`. A link to a folder is not followed, nor is one to a file outside `root`.
    With `suffixes`, other files are passed over before the slow matching against the rules.
    """
    yield from _walk(root, Path(), [], suffixes)


def holds_keys(path: Path) -> bool:
    """Return whether a path is among those that never leave this machine."""
    return _NEVER.match_file(path.as_posix())


def _walk(
    root: Path, directory: Path, rules: list[tuple[Path, GitIgnoreSpec]], suffixes: Collection[str]
) -> Iterator[Path]:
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
        is_dir = entry.is_dir(follow_symlinks=False)
        if suffixes and not is_dir and os.path.splitext(name)[1] not in suffixes:
            continue
        path = directory / name
        if _ignored(path, "/" if is_dir else "", rules):
            continue
        if is_dir:
            yield from _walk(root, path, rules, suffixes)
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
    return target.is_relative_to(root) and not holds_keys(target.relative_to(root))


def source_files(root: Path) -> list[str]:
    return [path.as_posix() for path in project_files(root, _SOURCE) if path.parts[0] not in _OUTPUTS]


def stamps(root: Path, names: Iterable[str]) -> dict[str, tuple[int, int]]:
    """Return the size and modification time of each named file that exists."""
    found = {}
    for name in names:
        with suppress(OSError):
            stat = os.stat(os.path.join(root, name))
            found[name] = (stat.st_size, stat.st_mtime_ns)
    return found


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
