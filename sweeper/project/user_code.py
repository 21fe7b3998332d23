"""Learns about the user's code by reading it. Importing it would take seconds, and would run it."""

import ast
import os
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from sweeper.errors import SweeperError
from sweeper.model import ROOT
from sweeper.project import interpreter
from sweeper.project.imports import follow_imports
from sweeper.project.interpreter import Interpreter
from sweeper.store.folder import shown
from sweeper.store.literals import ARITHMETIC
from sweeper.text import decode

_DOTENV_VALUE = r"""(?:"([^"]*)"|'([^']*)'|(.*?)(?: +#.*)?\s*$)"""
_MODULES = 300  # how far imports are followed


@dataclass(frozen=True)
class HydraMain:
    function: str
    folder: Path | None  # of its configs, and the name of the first, as far as its decorator spells them out
    name: str | None
    others: bool = False  # the module has more apps than this one

    @property
    def config(self) -> Path | None:
        """Return the path of the app's primary config, without its suffix."""
        return (
            (self.folder / self.name.removesuffix(".yaml")).resolve() if self.folder and self.name else None
        )


class UserCode:
    """Reads the module behind an entry or a command, and the project's modules that it imports."""

    def __init__(
        self, root: Path, entry: str | None, command: Sequence[str] | None, python: Interpreter | None = None
    ) -> None:
        self.root, self._function = root, (entry or "").partition(":")[2]
        self.python = python = python or interpreter.ours()
        self.main = (
            find_module(entry.partition(":")[0], root, python)
            if entry
            else _script(command or [], root, python)
        )

    @cached_property
    def text(self) -> str:
        return "\n".join(self.sources.values())

    @cached_property
    def sources(self) -> dict[Path, str]:
        if self.main is None or self.main.suffix != ".py":
            return {}
        package = self.main.parent
        while (package.parent / "__init__.py").exists():
            package = package.parent
        starts = [
            self.main,
            *filter(Path.is_file, [self.main.parent / "__init__.py", package / "__init__.py"]),
        ]
        files, _ = follow_imports(starts, [self.root, self.main.parent, self.root / "src"], package, _MODULES)
        return {path: decode(source) for path, source in files.items()}

    def supplies(self, name: str) -> bool:
        """Return whether the code registers this resolver, or sets this $VARIABLE, as it starts."""
        quoted = rf"""["']{re.escape(name.lstrip("$"))}["']"""
        if name.startswith("$"):
            sets = re.search(rf"environ\[{quoted}\]\s*=[^=]|(setdefault|putenv)\(\s*{quoted}", self.text)
            return (
                bool(sets)
                or self.in_dotenv(name[1:]) is not None
                or (name == "$PROJECT_ROOT" and "rootutils" in self.text)
            )
        if re.search(rf"register_(new_)?resolver\(\s*(name\s*=\s*)?{quoted}", self.text):
            return True
        # Names may come from a table, or from a library's own register_resolvers().
        indirect = re.search(r"""(?i)resolvers?\w*\((?!\s*(name\s*=\s*)?["'])|import.*resolver""", self.text)
        return bool(indirect) and (name not in ARITHMETIC or bool(re.search(quoted, self.text)))

    def in_dotenv(self, name: str) -> str | None:
        """Return the value that the project's .env gives a variable, if the code loads that file."""
        path = self.root / ".env"
        if not re.search("dotenv|rootutils", self.text) or not path.is_file():
            return None
        pattern = rf"(?m)^[^\w#]*(?:export )?{re.escape(name)}[ \t]*=[ \t]*{_DOTENV_VALUE}"
        found = re.findall(pattern, decode(path.read_bytes()))
        return "".join(found[-1]) if found else None

    def definition(self, name: str) -> list[str]:
        """Return the code that registers this resolver or sets this $VARIABLE, and the top-level code that it uses.

        Comments and layout are left out.
        """
        nodes = [node for module in self._modules for node in ast.walk(module)]
        if name.startswith("$"):
            found = [node for node in nodes if _sets_variable(node, name[1:])]
        else:
            found = [node for node in nodes if _registers(node) and _names(node, name)]
            loops = (node for node in nodes if isinstance(node, ast.For))  # over a table of resolvers
            found = found or [loop for loop in loops if any(map(_registers, ast.walk(loop)))]
        defining = defaultdict[str, list[ast.AST]](list)
        for statement in (node for module in self._modules for node in module.body):
            if isinstance(statement, ast.FunctionDef | ast.ClassDef | ast.Assign | ast.AnnAssign):
                for bound in _bound(ast.Module([statement], [])):
                    defining[bound].append(statement)
        renamed = {node.asname: node.name for node in nodes if isinstance(node, ast.alias) and node.asname}
        modules = {path.parent.name if path.stem == "__init__" else path.stem for path in self.sources}
        for node in found:
            for used in _used(node, renamed, modules):
                found += defining.pop(used, [])
        return sorted(set(map(ast.unparse, found)))

    @cached_property
    def _modules(self) -> list[ast.Module]:
        modules = []
        for path in self.sources:
            with suppress(SweeperError):  # the run may never import it
                modules.append(_parse(path))
        return modules

    @cached_property
    def hydra_main(self) -> HydraMain | None:
        if self.main is None or self.main.suffix != ".py" or "hydra" not in self.text:
            return None
        found = []
        for function in ast.walk(_parse(self.main)):
            for call in getattr(function, "decorator_list", []):
                if isinstance(call, ast.Call) and ast.unparse(call.func) in (
                    "hydra.main",
                    "hydra_main",
                    "main",
                ):
                    given = dict(zip(("config_path", "config_name"), call.args, strict=False))
                    given |= {keyword.arg or "": keyword.value for keyword in call.keywords}
                    folder, name = (
                        getattr(given.get(key), "value", 0) for key in ("config_path", "config_name")
                    )
                    place = self.main.parent / folder if isinstance(folder, str) else None
                    found.append(
                        HydraMain(vars(function)["name"], place, name if isinstance(name, str) else None)
                    )
        called = [one for one in found if one.function == self._function] or found
        return replace(called[0], others=len(called) > 1) if called else None


def _names(call: ast.AST, name: str) -> bool:
    return any(isinstance(part, ast.Constant) and part.value == name for part in ast.walk(call))


def _used(node: ast.AST, renamed: dict[str, str], modules: set[str]) -> Iterator[str]:
    """Yield the global names that some code reads, with those that it takes from the project's `modules`."""

    def original(name: str) -> str:
        return renamed.get(name, name).rpartition(".")[2]

    parts = list(ast.walk(node))
    local = {part.arg for part in parts if isinstance(part, ast.arg)}
    local |= {part.id for part in parts if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store)}
    for part in parts:
        if isinstance(part, ast.Name) and part.id not in local:
            yield original(part.id)
        elif isinstance(part, ast.Attribute) and original(ast.unparse(part.value)) in modules:
            yield part.attr


def _registers(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and bool(re.search(r"(?i)regist\w*resolver$", ast.unparse(node.func)))


def _sets_variable(node: ast.AST, name: str) -> bool:
    if isinstance(node, ast.Assign):
        return any("environ" in ast.unparse(target) and _names(target, name) for target in node.targets)
    sets = isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("environ.setdefault", "putenv"))
    return sets and _names(node, name)


def find_module(name: str, root: Path, python: Interpreter) -> Path | None:
    top, *rest = name.split(".")
    found = python.locate([top]).get(top)
    bases = [root, *(Path(place).parent for place in (found.folders if found else ()))]
    for stem in (base.joinpath(top, *rest) for base in bases):
        compiled = (*stem.parent.glob(f"{stem.name}.*so"), Path(f"{stem}.pyc"))
        for path in (stem / "__init__.py", Path(f"{stem}.py"), *compiled):
            if path.is_file():
                return path
    return Path(found.origin) if found and found.origin and not rest else None


def _script(command: Sequence[str], root: Path, python: Interpreter) -> Path | None:
    for before, word in zip(["", *command], command, strict=False):
        if before == "-m" and re.fullmatch(r"[\w.]+", word) and not word.startswith("torch."):
            return find_module(f"{word}.__main__", root, python) or find_module(word, root, python)
        if word.endswith(".py") and os.path.isfile(path := root / word.replace(ROOT, str(root))):
            return path
    return None


def _parse(path: Path) -> ast.Module:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(path.read_bytes())
    except SyntaxError as error:
        raise SweeperError(f"{shown(path)}, line {error.lineno}: {error.msg}. Correct it.") from None
    except (OSError, ValueError) as error:
        raise SweeperError(f"Cannot read {shown(path)}: {error}.") from None


def defined_names(path: Path) -> set[str]:
    """Return the names that a module defines. They include `*` if reading it cannot tell them all."""
    return set(_bound(_parse(path))) if path.suffix == ".py" else {"*"}


def _bound(node: ast.AST) -> Iterator[str]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield child.name
        elif isinstance(child, ast.alias):
            yield child.asname or child.name.partition(".")[0]
        elif isinstance(child, ast.Name) and (isinstance(child.ctx, ast.Store) or child.id == "globals"):
            yield "*" if child.id == "globals" else child.id
        else:
            yield from _bound(child)
