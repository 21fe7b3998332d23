"""Works out what a rented machine installs: only what the sweep needs, at this machine's version numbers."""

import json
import re
import tomllib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from sweeper.errors import SweeperError
from sweeper.formatting import listed
from sweeper.project import interpreter
from sweeper.project.interpreter import Interpreter
from sweeper.text import decode

# sweeper's own dependencies that a machine gets only if the sweep uses them.
_ON_DEMAND = {
    "apprise",
    "skypilot",
    "vastai",
    "typer",
    "torch",
    "torchvision",
    "scikit-learn",
    "optuna",
    "wandb",
    "wandb-workspaces",
}
# These follow from torch's CUDA build, which need not be the build on this machine.
_WITH_TORCH = re.compile(r"nvidia-(?!ml-py).*|cuda-.*|triton|pytorch-triton.*")
_NOT_FOR_A_MACHINE = re.compile(r"sweeper|pip|wheel|appnope|pyobjc.*|mlx.*|.*-(metal|macos)")
_CPU_INDEX = re.compile(r"download\.pytorch\.org/whl/cpu")


@dataclass(frozen=True)
class Requirements:
    lines: list[str]  # of a requirements file
    constraints: list[str]
    notes: list[str]
    project: "ProjectEnvironment | None" = None  # with `sweeper.python`; the rest is then for sweeper alone


@dataclass(frozen=True)
class ProjectEnvironment:
    python: str  # its version
    needs: Requirements
    sync: list[str] | None  # the options of `uv sync`, if it is built from uv.lock and not from `needs`


def needs(root: Path, modules: Iterable[str]) -> Requirements:
    """Return what to install: sweeper's own needs, the project's list, and the packages behind `modules`."""
    return _needs(root, interpreter.ours(), modules, _own(), list(_listed(root)))


def apart(
    root: Path, modules: Iterable[str], python: Interpreter, imported: Iterable[str], locked: bool
) -> Requirements:
    """Return what to install in two environments: `modules` in sweeper's, and `imported` in one like `python`'s."""
    ours = _needs(root, interpreter.ours(), modules, _own(), [])
    if locked and (root / "pyproject.toml").is_file():
        sync, notes = _from_lock(root, python)
        for_project = Requirements([], [], notes)
    else:
        # All of it goes, because libraries load others by name, as Transformers does with Accelerate.
        whole = {name: set[str]() for name, one in _installed(python).items() if _is_installable(name, one)}
        sync, for_project = None, _needs(root, python, imported, whole, list(_listed(root)))
    project = ProjectEnvironment(python.version, for_project, sync)
    return replace(ours, notes=[*ours.notes, *for_project.notes], project=project)


def _is_installable(name: str, distribution: metadata.Distribution) -> bool:
    """Say whether a package of the user's environment can be had on a Linux machine, as far as can be told here."""
    by_conda = (distribution.read_text("INSTALLER") or "").strip() == "conda"
    return not (by_conda or _WITH_TORCH.fullmatch(name) or _NOT_FOR_A_MACHINE.fullmatch(name))


def _from_lock(root: Path, python: Interpreter) -> tuple[list[str], list[str]]:
    """Return the options with which `uv sync` installs the extras and groups that are installed here, and notes."""
    locked = _toml(root / "uv.lock").get("package", [])
    installed = {name: one.version.partition("+")[0] for name, one in _installed(python).items()}
    project: dict[str, Any] = next((one for one in locked if "." in one.get("source", {}).values()), {})
    options = []
    for flag, key in (("--extra", "optional-dependencies"), ("--group", "dev-dependencies")):
        for name, wanted in project.get(key, {}).items():
            here = [one for one in wanted if one["name"] in installed or "marker" not in one]
            if here and all(_has(installed, one) for one in here):
                options.append(f"{flag}={name}")
    versions = {(one["name"], one.get("version", "").partition("+")[0]) for one in locked}
    other = [
        f"{name} {version}"
        for name, version in sorted(installed.items())
        if not versions & {(name, version), (name, "")} and not _NOT_FOR_A_MACHINE.fullmatch(name)
    ]
    note = f"The machine gets what uv.lock has, and not these, which are installed here: {listed(other)}."
    return options, [f"{note} Add any that the runs need with `uv add`."] if other else []


def _has(installed: dict[str, str], locked: dict[str, str]) -> bool:
    """Say whether a dependency is installed. The lock gives its version only if it holds several."""
    version = installed.get(locked["name"])
    return version is not None and locked.get("version", version).partition("+")[0] == version


def _own() -> dict[str, set[str]]:
    """Return the packages that sweeper always needs on a machine, with their extras."""
    own = [Requirement(line) for line in metadata.requires("sweeper") or []]
    wanted = {str(canonicalize_name(one.name)): one.extras for one in own if not one.marker}
    return {name: extras for name, extras in wanted.items() if name not in _ON_DEMAND}


def _installed(python: Interpreter) -> dict[str, metadata.Distribution]:
    found = ((one.metadata["Name"], one) for one in reversed(list(python.distributions())))
    return {canonicalize_name(name): one for name, one in found if name}


def _needs(
    root: Path, python: Interpreter, modules: Iterable[str], wanted: dict[str, set[str]], listed: list[str]
) -> Requirements:
    installed = _installed(python)
    versions = {
        name: one.version.partition("+")[0]
        for name, one in installed.items()
        if not _source(one).keys() & {"dir_info", "vcs_info"} and not _WITH_TORCH.fullmatch(name)
    }
    named: dict[str, Requirement] = {
        canonicalize_name(one.name): one for one in filter(None, map(_requirement, listed))
    }
    lines, notes = [], []
    for name, one in named.items():
        if name in versions and (one.url or not one.specifier.contains(versions[name], prereleases=True)):
            notes.append(f"The project asks for {one}, and {versions.pop(name)} is installed here.")

    tops = set(modules)
    for name, distribution in installed.items():
        if tops & _top_level(distribution):
            wanted.setdefault(name, set())
    wanted.pop("sweeper", None)
    for name, extras in sorted(wanted.items()):
        if name in versions:
            lines.append(f"{name}[{','.join(sorted(extras))}]=={versions[name]}".replace("[]", ""))
        elif name not in named and name in installed:
            lines += _from_source(name, installed[canonicalize_name(name)], root, notes)

    constraints = [f"{name}=={version}" for name, version in sorted(versions.items())]
    return Requirements([*lines, *listed], constraints, notes)


def _top_level(distribution: metadata.Distribution) -> set[str]:
    """Return the names under which a package is imported."""
    if declared := (distribution.read_text("top_level.txt") or "").split():
        return set(declared)
    return set(re.findall(r"(?m)^(\w+)(?:/[^,]*)?\.py,", distribution.read_text("RECORD") or ""))


def _source(distribution: metadata.Distribution) -> dict[str, dict[str, str]]:
    source: dict[str, dict[str, str]] = json.loads(distribution.read_text("direct_url.json") or "{}")
    return source


def _from_source(name: str, distribution: metadata.Distribution, root: Path, notes: list[str]) -> list[str]:
    source = _source(distribution)
    url = str(source.get("url", ""))
    if vcs := source.get("vcs_info"):
        inner = f"#subdirectory={source['subdirectory']}" if "subdirectory" in source else ""
        return [f"{name} @ {vcs['vcs']}+{url}@{vcs['commit_id']}{inner}"]
    if f"{url}/".startswith(f"{root.as_uri()}/"):
        return [f"-e .{url.removeprefix(root.as_uri())}"]
    if url:
        notes.append(
            f"{name} is installed from {url}, outside the project, so the machine will not have it. "
            "Copy it into the project, or say in requirements.txt where to get it."
        )
    return []


def _requirement(line: str) -> Requirement | None:
    try:
        return Requirement(line.partition(" --hash")[0])
    except InvalidRequirement:
        return None  # an option, a path or a URL: uv reads those


def _listed(root: Path) -> Iterator[str]:
    """Yield the project's requirements, without sweeper, which is sent whole, and without any CPU build's index."""
    if (root / "requirements.txt").is_file():
        lines: Iterable[str] = _lines(root / "requirements.txt", set())
    elif (path := root / "pyproject.toml").is_file():
        project = _toml(path).get("project", {})
        lines = [] if project.get("name") == "sweeper" else project.get("dependencies", [])
    else:
        return
    for line in lines:
        one = _requirement(line)
        is_sweeper = one.name.lower() == "sweeper" if one else re.search(r"[/=]sweeper(\.git|@|/?$)", line)
        if not is_sweeper and not _CPU_INDEX.search(line):
            # A hash is of one build, and `pip freeze` under conda names files of the packager's machine.
            line = re.sub(r"\s*--hash[= ]\S+|\s*@ file://\S+", "", line)
            yield re.sub(r"(==\s*[\w.]+)\+[\w.]+", r"\1", line)


def _lines(path: Path, seen: set[Path]) -> Iterator[str]:
    seen.add(path.resolve())
    for line in re.sub(r"\\\r?\n", " ", _text(path)).splitlines():
        line = re.sub(r"(^|\s)#.*", "", line).strip()
        if included := re.fullmatch(r"(?:-r|--requirement)[= ]*(\S+)", line):
            if (inner := path.parent / included[1]).resolve() not in seen:
                yield from _lines(inner, seen)
        elif line and not line.startswith(("-c", "--constraint")):  # the installed versions obey those
            yield line


def _toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(_text(path))
    except tomllib.TOMLDecodeError as error:
        raise SweeperError(f"{path} is not valid TOML: {error}") from None


def _text(path: Path) -> str:
    try:
        return decode(path.read_bytes())
    except OSError as error:
        raise SweeperError(f"Cannot read {path}, which lists requirements: {error.strerror}.") from None
