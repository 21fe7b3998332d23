"""Finds the files and folders that a sweep names, and those that these import, source or name in turn."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from sweeper.model import ROOT, Sweep, map_text
from sweeper.project.scan import Tree
from sweeper.store.key_contents import SMALL_BYTES
from sweeper.text import decode

SCRIPTS_AND_CONFIGS = ("", ".sh", ".bash", ".yaml", ".yml", ".json", ".toml", ".ini", ".cfg", ".conf", ".gin")
_WORD = re.compile(r"[\w./+~-]+")
_AFTER_VARIABLE = re.compile(r"""(?:\$\w+|[})"']|^)/([\w./+-]+)""")  # as in $HERE/keys.sh
_SHELL = re.compile(r"(?m)\A#!|^(export +)?\w+=|^source ")
_COMMENT = re.compile(r"(?m)(^|\s)#.*")
# This finds comments, strings and imports. Parsing takes minutes where the project holds a large library.
_PYTHON = re.compile(
    r"#.*"
    r"""|(?P<quote>"{3}|'{3}|["'])(?P<text>(?:[^\\"']++|\\[\s\S]|["'])*?)(?P=quote)"""
    r"|\b(?:from +(?P<module>[\w.]+) +)?import +(?P<names>\([^)]*\)|(?:[\w.,* ]|\\\n)+)"
)
_BEFORE_DOCSTRING = re.compile(r"(^|[^\s(,=\\])\s*\n[ \t]*r?\Z|\Ar?\Z")
_PACKAGE_FILES = ("__init__.py", "__main__.py")
_READ_DOTENV = ("dotenv", "rootutils", "pyrootutils", "decouple")


class Mentions:
    """Holds paths relative to the project's root, ignored or not. Comments and docstrings name nothing."""

    def __init__(self, sweep: Sweep, tree: Tree, also: Iterable[str]) -> None:
        self._root, self._tree = sweep.root, tree
        self.files: set[Path] = set()
        self.folders: set[Path] = set()
        self._import_bases = {Path(), Path("src")}
        self._tried: set[tuple[Path, str]] = set()
        modules = [name.partition(":")[0] for name in (sweep.settings.entry, sweep.settings.prepare) if name]
        texts = dict.fromkeys([*also, *sweep.app_configs, *modules], "")
        settings = sweep.settings.model_dump(include={"command", "env"})
        runs = [(run.config_and_env, run.argv) for run in sweep.runs]
        map_text(
            [settings, runs, (sweep.recipe or {}).get("recipe")], lambda text: texts.setdefault(text, "")
        )
        self._look_up(texts, Path())
        read: set[Path] = set()
        while new := self.files - read:
            read |= new
            for file in sorted(new):
                with suppress(OSError):
                    self._read(file)

    def _read(self, file: Path) -> None:
        path = self._root / file
        if file.suffix == ".py" and path.is_file():
            self._read_python(decode(path.read_bytes()).replace("\r\n", "\n"), file.parent)
        elif file.suffix in SCRIPTS_AND_CONFIGS and is_small(path):
            whole = decode(path.read_bytes())
            if file.suffix or _SHELL.search(whole):  # a README or a .gitignore names files, and uses none
                text = _COMMENT.sub("", whole)
                self._look_up([text, *_WORD.findall(text)], file.parent)

    def _read_python(self, source: str, beside: Path) -> None:
        texts = set()
        for match in _PYTHON.finditer(source):
            if match["names"]:
                module = (match["module"] or "").lstrip(".")
                level = len(match["module"] or "") - len(module)
                bases = [beside, *beside.parents][level - 1 : level] if level else self._import_bases
                for name in re.findall(r"[\w.]+|\*", re.sub(r"#.*|\bas +\w+", "", match["names"])):
                    dotted = f"{module}.{name}" if module else name
                    if dotted.partition(".")[0] in _READ_DOTENV:
                        texts.add(".env")
                    for base in {*bases, *([] if level else [beside])}:
                        self._take_module(base, dotted)
            elif match["quote"]:
                before = source[max(0, match.start() - 80) : match.start()]
                if not (len(match["quote"]) == 3 and _BEFORE_DOCSTRING.search(before)):
                    texts.add(match["text"])
        self._look_up(texts, beside)

    def _look_up(self, texts: Iterable[str], beside: Path) -> None:
        """Take in what the texts name, seen from `beside`, from above it, or from a folder that they name too.

        A file counts wherever in a text it is named. A folder must be the whole text, as "data" is a common word.
        """
        texts = {text.replace(f"{ROOT}/", "").replace(f"{self._root}/", "") for text in texts}
        whole = {os.path.normpath(text.rpartition("=")[2]) for text in texts}
        parts = {part for text in texts for part in (*_WORD.findall(text), *_AFTER_VARIABLE.findall(text))}
        words = whole | set(map(os.path.normpath, parts))
        bases = [beside, *beside.parents]
        for base in bases:
            names = self._tree.names(base)
            for word in (word for word in words if word.partition("/")[0] in names or word[:3] == "../"):
                path = Path(os.path.normpath(base / word))
                if path.name not in self._tree.names(path.parent):
                    continue
                if os.path.isfile(self._root / path):
                    self.files.add(path)
                    if path.suffix == ".py" and not (self._root / path.parent / "__init__.py").exists():
                        self._import_bases.add(path.parent)
                elif word in whole and path not in bases:
                    self.folders.add(path)
                    bases.append(path)
        # A bare word in prose, as in "no keys found", is no module.
        for module in (word for word in words if word[0] != "." and ("." in word or word in whole)):
            for base in self._import_bases:
                self._take_module(base, module)

    def _take_module(self, base: Path, dotted: str) -> None:
        """Take in the files behind a name such as `models.vit.Net`, which `-m` or Hydra's `_target_` imports."""
        if (base, dotted) in self._tried:
            return
        self._tried.add((base, dotted))
        for part in dotted.split("."):
            names = self._tree.names(base)
            if not part and base.parts:  # as in import_module(f"models.{name}")
                self.folders.add(base)
            if f"{part}.py" in names:
                self.files.add(base / f"{part}.py")
            if part not in names:
                return
            base /= part
            self.files |= {base / name for name in _PACKAGE_FILES if name in self._tree.names(base)}


def is_small(path: Path) -> bool:
    return os.path.isfile(path) and os.path.getsize(path) <= SMALL_BYTES
