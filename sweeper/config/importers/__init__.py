"""Reads sweeps that were written for something else: Hydra apps, W&B files and command lines."""

from dataclasses import dataclass, field
from pathlib import Path

from sweeper.config.expanding.axes import Axis
from sweeper.config.importers.hydra_command import Place
from sweeper.config.reading.files import File
from sweeper.config.tree import Tree


@dataclass
class Origin:
    """Says where a sweep is written: in a Hydra config, a W&B sweep file, or only the command line."""

    source: str  # for messages
    name: str
    path: Path | None = None
    file: File | None = None  # set if Hydra composes it
    raw: Tree = field(default_factory=dict)  # the config, if it does not
    axes: list[Axis] = field(default_factory=list)
    passing: str = "args"  # see `Recipe`
    holes: dict[str, str] = field(default_factory=dict)
    cap: int | None = None  # on the runs of a grid
    notes: list[str] = field(default_factory=list)
    bundled: bool = False
    primary: bool = False  # a Hydra app was told to compose this file
    place: Place | None = None  # where that app looks, if it was asked
    flags: list[str] = field(default_factory=list)  # that it was asked with

    @property
    def root(self) -> Path:
        """Return the project's root, unless `sweeper.root` names another."""
        return bundle_root() if self.bundled else Path.cwd()


def bundle_root() -> Path:
    """Return where conf/, train/ and tasks/ lie: inside the package in a wheel, and beside it in a checkout."""
    package = Path(__file__).resolve().parents[2]
    return package / "bundle" if (package / "bundle").is_dir() else package.parent
