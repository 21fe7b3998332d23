"""Says which of a project's files git and `.skyignore` leave out."""

import os
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from pathspec import GitIgnoreSpec

from sweeper.project import git
from sweeper.store import holding
from sweeper.text import decode

_Patterns = tuple[tuple[str, GitIgnoreSpec], ...]  # each with the folder that it applies to, outermost first


@dataclass(frozen=True)
class Ignores:
    """Holds the rules for the entries of one folder. Paths are absolute, and a folder's ends in a slash.

    git is asked wherever it can answer. Elsewhere the `.gitignore` files are read.
    """

    listed: frozenset[str]  # what git sees, or else what an upload brought
    from_git: bool
    git: _Patterns = ()
    sky: _Patterns = ()

    @classmethod
    def of(cls, root: str) -> "Ignores":
        """Return the rules with which to `enter` the project's root."""
        if (listed := _ask_git(root)) is not None:
            return cls(listed, from_git=True)
        rules = cls(_with_folders(root, holding.manifest(Path(root), "sent")), False, _patterns_above(root))
        # An uploaded copy is no part of an outer repository, nor is a project whose code that one ignores.
        is_apart = rules.listed or _verdict(rules.git, f"{root}any.py")
        return replace(rules, git=()) if is_apart else rules

    def enter(self, folder: str, names: Collection[str], is_root: bool) -> "Ignores":
        """Return the rules within a folder that has entries of these names."""
        rules = self
        if not is_root and (".git" in names or (self.from_git and folder not in self.listed)):
            # It is a repository of its own, or else git ignores it and .skyignore asks for it.
            listed = _ask_git(folder) if ".git" in names else None
            git = () if ".git" in names else self.git
            rules = Ignores(listed or frozenset(), listed is not None, git, self.sky)
        if ".gitignore" in names:
            rules = replace(rules, git=rules.git + _read(folder, ".gitignore"))
        if ".skyignore" in names:
            rules = replace(rules, sky=rules.sky + _read(folder, ".skyignore"))
        return rules

    def by_skyignore(self, path: str) -> bool:
        return bool(_verdict(self.sky, path))

    def leave_out(self, path: str) -> bool:
        if (verdict := _verdict(self.sky, path)) or path in self.listed:
            return bool(verdict)
        if verdict is None:
            return self.from_git or bool(_verdict(self.git, path))
        # `!name` in .skyignore overrules git. After `!folder/`, the folder's own .gitignore files still hold.
        inner = tuple((folder, spec) for folder, spec in self.git if _verdict(self.sky, folder) is False)
        return bool(_verdict(inner, path))


def _verdict(patterns: _Patterns, path: str) -> bool | None:
    for folder, spec in reversed(patterns):
        inside = path[len(folder) :]
        if inside and (verdict := spec.check_file(inside).include) is not None:
            return verdict
    return None


def _ask_git(folder: str) -> frozenset[str] | None:
    """Return the paths under a folder that git tracks or would add. None if git has no say there."""
    if not any((place / ".git").exists() for place in (Path(folder), *Path(folder).parents)):
        return None
    if not Path(folder, ".git").exists() and git.output(folder, "check-ignore", "--no-index", "."):
        return None
    names = git.paths(folder, "ls-files", "--cached", "--others", "--exclude-standard")
    return _with_folders(folder, names) if names else None


def _with_folders(root: str, names: Iterable[str]) -> frozenset[str]:
    paths = set()
    for name in names:
        paths |= {root + name, f"{root}{name}/"}  # git lists a submodule as it does a file
        while (name := name.rpartition("/")[0]) and f"{root}{name}/" not in paths:
            paths.add(f"{root}{name}/")
    return frozenset(paths)


def _patterns_above(root: str) -> _Patterns:
    """Return the patterns of the repository around `root`, for when git is missing or distrusts its owner."""
    patterns: _Patterns = ()
    for place in (Path(root), *Path(root).parents):
        folder = os.path.join(place, "")
        if folder != root:
            patterns = _read(folder, ".gitignore") + patterns
        if (place / ".git").exists():
            return _read(folder, ".git/info/exclude") + patterns
    return ()


def _read(folder: str, name: str) -> _Patterns:
    if not os.path.isfile(folder + name):
        return ()
    usable = []
    for line in decode(Path(folder, name).read_bytes()).splitlines():
        try:
            GitIgnoreSpec.from_lines([line])
        except ValueError:
            continue  # git, too, passes over a pattern that it cannot read
        usable.append(line)
    return ((folder, GitIgnoreSpec.from_lines(usable)),)
