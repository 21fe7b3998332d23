"""Works out what a rented machine installs: only what the sweep needs, at this machine's version numbers."""

import json
import re
import tomllib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from sweeper.errors import SweeperError
from sweeper.text import decode

# sweeper's own dependencies that a machine gets only if the sweep uses them.
_ON_DEMAND = {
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
_CPU_INDEX = re.compile(r"download\.pytorch\.org/whl/cpu")


@dataclass(frozen=True)
class Needs:
    lines: list[str]  # of a requirements file
    constraints: list[str]
    notes: list[str]


def needs(root: Path, modules: Iterable[str]) -> Needs:
    """Return what to install: sweeper's own needs, the project's list, and the packages behind `modules`."""
    installed: dict[str, metadata.Distribution] = {
        canonicalize_name(one.name): one for one in reversed(list(metadata.distributions())) if one.name
    }
    versions = {
        name: one.version.partition("+")[0]
        for name, one in installed.items()
        if not _source(one).keys() & {"dir_info", "vcs_info"} and not _WITH_TORCH.fullmatch(name)
    }
    listed = list(_listed(root))
    named: dict[str, Requirement] = {
        canonicalize_name(one.name): one for one in filter(None, map(_requirement, listed))
    }
    lines, notes = [], []
    for name, one in named.items():
        if name in versions and (one.url or not one.specifier.contains(versions[name], prereleases=True)):
            notes.append(f"The project asks for {one}, and {versions.pop(name)} is installed here.")

    own = [Requirement(line) for line in metadata.requires("sweeper") or []]
    wanted = {str(canonicalize_name(one.name)): one.extras for one in own if not one.marker}
    wanted = {name: extras for name, extras in wanted.items() if name not in _ON_DEMAND}
    providers = metadata.packages_distributions()
    for module in modules:
        for name in map(canonicalize_name, providers.get(module, [])):
            wanted.setdefault(name, set())
    wanted.pop("sweeper", None)
    for name, extras in sorted(wanted.items()):
        if name in versions:
            lines.append(f"{name}[{','.join(sorted(extras))}]=={versions[name]}".replace("[]", ""))
        elif name not in named and name in installed:
            lines += _from_source(name, installed[canonicalize_name(name)], root, notes)

    constraints = [f"{name}=={version}" for name, version in sorted(versions.items())]
    return Needs([*lines, *listed], constraints, notes)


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
        try:
            project = tomllib.loads(_text(path)).get("project", {})
        except tomllib.TOMLDecodeError as error:
            raise SweeperError(f"{path} is not valid TOML: {error}") from None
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


def _text(path: Path) -> str:
    try:
        return decode(path.read_bytes())
    except OSError as error:
        raise SweeperError(f"Cannot read {path}, which lists requirements: {error.strerror}.") from None
