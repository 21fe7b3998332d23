"""Finds the Python that a sweep's runs use, and learns what is installed in it by asking it."""

import json
import os
import re
import shutil
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from pathlib import Path

from sweeper import processes, programs
from sweeper.errors import SweeperError
from sweeper.model import Sweep
from sweeper.project import conda
from sweeper.store.folder import shown

_PATIENCE_S = 120
_LEAST = (3, 10)
_USUAL_FOLDERS = (".venv", "venv", "env", ".env", ".conda", ".pixi/envs/default")
# These are written in Python alone, or for its stable ABI, and so load in any version.
_FOR_ENTRIES = ("omegaconf", "antlr4", "yaml", "hydra", "packaging", "psutil", "threadpoolctl")
# These two run on any version of Python 3. The project's folder is not on their path.
_DESCRIBE = "import json, sys; print('\\n' + json.dumps([sys.version_info[:3], sys.path]))"
_LOCATE = """
import importlib.util, json, sys
found = {}
for name in sys.argv[1:]:
    try:
        spec = importlib.util.find_spec(name)
    except Exception:
        continue
    if spec:
        found[name] = [spec.origin, list(spec.submodule_search_locations or ())]
print("\\n" + json.dumps(found))
"""


@dataclass(frozen=True)
class Location:
    """Says where a top-level module lies."""

    origin: str | None
    folders: list[str]  # those of a package


@dataclass(frozen=True)
class Interpreter:
    executable: str  # absolute, with its links kept: a virtual environment's Python is one
    version: str
    path: tuple[str, ...]

    @property
    def is_ours(self) -> bool:
        return self.executable == sys.executable

    def packages(self) -> dict[str, str]:
        """Return each package's version. They come from folder names, as reading the metadata takes a second."""
        found = (
            one.stem.partition("-") for place in self.path[::-1] for one in Path(place).glob("*.dist-info")
        )
        return dict(sorted({name.replace("_", "-").lower(): number for name, _, number in found}.items()))

    def distributions(self) -> Iterable[metadata.Distribution]:
        return metadata.distributions(path=list(self.path))

    def lent(self) -> str:
        """Return the libraries that an entry needs and this Python lacks, as lines of NAME=FOLDER in sweeper's own."""
        lacking = set(_FOR_ENTRIES) - self.locate(_FOR_ENTRIES).keys()
        lacking |= {"antlr4"} if "omegaconf" in lacking else set()  # its parser reads only one version
        found = ours().locate(sorted(lacking)).items()
        return "\n".join(f"{name}={Path([*one.folders, str(one.origin)][0]).parent}" for name, one in found)

    def locate(self, names: Iterable[str]) -> dict[str, Location]:
        """Return where each installed top-level module lies, without importing any."""
        if not self.is_ours:
            found = _ask(self.executable, _LOCATE, *sorted(set(names)))
            return {name: Location(*place) for name, place in json.loads(found).items()}
        specs = ((name, _spec(name)) for name in names)
        return {
            name: Location(spec.origin, list(spec.submodule_search_locations or ()))
            for name, spec in specs
            if spec
        }


def _spec(name: str) -> ModuleSpec | None:
    try:
        return find_spec(name)
    except (ImportError, ValueError):
        return None


def ours() -> Interpreter:
    return Interpreter(sys.executable, "{}.{}.{}".format(*sys.version_info), tuple(sys.path))


def at(executable: str) -> Interpreter:
    """Describe the Python at a path. It may raise `processes.Failed`."""
    if os.path.dirname(executable) == os.path.dirname(sys.executable) and os.path.samefile(
        executable, sys.executable
    ):
        return ours()
    version, path = json.loads(_ask(executable, _DESCRIBE))
    return Interpreter(executable, ".".join(map(str, version)), tuple(filter(os.path.isabs, path)))


@cache
def _ask(executable: str, code: str, *arguments: str) -> str:
    try:
        answer = processes.output([executable, "-c", code, *arguments], _PATIENCE_S, cwd="/")
    except OSError as error:
        raise processes.Failed(str(error.strerror)) from None
    if not (last := answer.rstrip().rpartition("\n")[2]).startswith(("[[", "{")):
        raise processes.Failed("it does not answer as Python does")
    return last


def chosen(setting: str | None, root: Path, source: str) -> Interpreter:
    """Return the Python that `sweeper.python` names: a file, an environment's folder, or a program on PATH."""
    if setting is None:
        return ours()
    path = Path(os.path.abspath(root / os.path.expanduser(setting)))
    path = path / "bin" / "python" if path.is_dir() else path
    on_path = None if "/" in setting else shutil.which(setting)
    found = str(path) if path.is_file() else on_path
    lead = f"{source}: sweeper.python is {setting}"
    if found is None:
        near = beside(root)
        fix = f"Did you mean {shown(near)}?" if near else "Create the environment, or correct the path."
        raise SweeperError(f"{lead}, and there is no {shown(path)}. {fix}")
    try:
        python = at(os.path.abspath(found))
    except processes.Failed as error:
        raise SweeperError(
            f"{lead}, which does not start: {error}. Name an environment's bin/python."
        ) from None
    if tuple(map(int, python.version.split("."))) < _LEAST:
        raise SweeperError(
            f"{lead}, which is Python {python.version}, and it must be 3.10 or newer. Remove the setting, and "
            f"start a script with it instead: sweeper run -- {setting} train.py"
        )
    try:
        activated(os.environ, python.executable)
    except processes.Failed as error:
        raise SweeperError(f"{lead}, and {error}. Mend it so that `conda activate` works.") from None
    return python


def activated(env: Mapping[str, str], python: str | None) -> dict[str, str]:
    """Return what `programs.activated` does, after a conda environment's own variables and scripts.

    It may raise `processes.Failed`.
    """
    if python and (Path(python).parents[1] / "conda-meta").exists():
        env = conda.activated(env, python)
    return programs.activated(env, python)


def beside(root: Path) -> Path | None:
    """Return the Python of an environment in the project's folder, unless that is sweeper's own."""
    found = (root / folder / "bin" / "python" for folder in _USUAL_FOLDERS)
    python = next((path for path in found if path.is_file()), None)
    return None if python is None or python.parent.samefile(Path(sys.executable).parent) else python


def suggestion(error: str, root: Path) -> str:
    """Return a remark that points to the project's environment, if it has one and `error` is a failed import."""
    if not re.search("ModuleNotFoundError|ImportError|No module named", error) or not (
        python := beside(root)
    ):
        return ""
    return f" (the project has its own environment: set sweeper.python={python.relative_to(root)})"


def program_words(command: Sequence[str]) -> Sequence[str]:
    """Return a command without `env` and the variables that it sets."""
    return [word for word in command if Path(word).name != "env" and not re.match(r"\w+=", word)] or command


def of_command(command: Sequence[str], root: Path, env: Mapping[str, str]) -> str | None:
    """Return the Python that a command most likely trains with, or None if a tool such as conda chooses it."""
    words = program_words(command)
    if words[1:2] == ["run"]:
        python = root / ".venv" / "bin" / "python"
        return str(python) if Path(words[0]).name == "uv" and python.is_file() else None
    program = shutil.which(root / words[0] if "/" in words[0] else words[0], path=env["PATH"])
    if program is None or re.fullmatch(r"python[\d.]*", Path(program).name):
        return program and os.path.abspath(program)
    in_environment = any((Path(program).parents[1] / mark).exists() for mark in ("pyvenv.cfg", "conda-meta"))
    return shutil.which("python", path=os.path.dirname(program) if in_environment else env["PATH"])


def of(sweep: Sweep) -> Interpreter:
    """Return the Python that runs a sweep's entry and `prepare`."""
    return chosen(sweep.settings.python, sweep.root, sweep.source)
