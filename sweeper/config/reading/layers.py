"""Combines the layers of a config: its files, what Hydra's sweeper implies, and the command line."""

import os
import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from sweeper.config import tree
from sweeper.config.expanding import points
from sweeper.config.expanding.axes import Axis
from sweeper.config.importers import Origin, inline
from sweeper.config.reading import section, structured
from sweeper.config.reading.compose import Composer
from sweeper.config.resolve import file_of
from sweeper.config.tree import Tree
from sweeper.errors import SweeperError
from sweeper.project import interpreter
from sweeper.project.user_code import UserCode
from sweeper.settings import Settings, slurm

_NOT_IN_REHEARSAL = ("cloud", "hosts", "tflop", "min_seconds", "min_seconds_busy", "takes")


@dataclass(frozen=True)
class Layers:
    origin: Origin
    composer: Composer | None  # None unless Hydra composes the config
    entry: str | None  # from --entry
    command: Sequence[str] | None  # from after --
    rehearse: bool
    edits: Sequence[Axis] = ()  # the overrides of `sweeper.*`
    implied: Tree = field(default_factory=dict)  # settings that hold unless the config gives its own

    @property
    def source(self) -> str:
        return self.origin.source

    def overridden(self, typed: Sequence[Axis]) -> tuple["Layers", list[Axis], Tree]:
        """Apply overrides. Return the new layers, the overrides of the run's own keys, and the base config.

        The base has the first option of each group and no other axis. The `sweeper:` section is read from it.
        """
        layers = replace(self, edits=[axis for axis in typed if section.is_ours(axis)])
        place = self.origin.place
        if self.origin.file and ("searchpath" in self.origin.file.text or (place and not place.file)):
            layers.compose(
                [], partial=True
            )  # Groups on the search path or in the code show only by composing.
        rest = [layers.placed(axis) for axis in typed if not section.is_ours(axis)]
        if self.composer and any(map(_may_name_stored_group, rest)):
            with suppress(SweeperError):  # each run says why its code does not import
                rest = [layers.placed(axis) for axis in rest] if layers._import_code() else rest
        groups = [axis.override(axis.values[0]) for axis in points.overridden(rest) if axis.group]
        return layers, rest, layers.compose(groups, partial=True)

    def compose(self, groups: Sequence[str], partial: bool = False) -> Tree:
        """Return the config with these options of its groups, and with the `sweeper:` section as it will count."""
        raw = self.composer.compose(groups, partial, self._import_code) if self.composer else self.origin.raw
        if self.implied:
            raw = raw | {"sweeper": tree.merge(self.implied, raw.get("sweeper") or {})}
        raw = section.edited(raw, self.edits, self.source)
        own = dict(raw["sweeper"])
        edited = {edit.key for edit in self.edits if edit.prefix != "~" and edit.values != [None]}
        if self.entry or ("sweeper.entry" in edited and "sweeper.command" not in edited):
            own |= {"entry": self.entry or own["entry"], "command": None}
        elif self.command:
            own |= {"entry": None, "command": [inline.literal(word) for word in self.command]}
        elif "sweeper.command" in edited and "sweeper.entry" not in edited:
            own["entry"] = None
        if isinstance(own.get("command"), str):
            try:
                own["command"] = shlex.split(own["command"])
            except ValueError:
                raise SweeperError(
                    f"{self.source}: sweeper.command has an open quote. Write a list."
                ) from None
        if "slurm" in own:
            own["slurm"] = tree.as_typed(own["slurm"], (*slurm.NAMES, "options"))
        if self.rehearse:
            own = {key: value for key, value in own.items() if key not in _NOT_IN_REHEARSAL}
            own = tree.put(own, ("resources", "gpus"), 0)
        return raw | {"sweeper": own}

    def placed(self, axis: Axis) -> Axis:
        """Return the axis with what the config's groups say of it, or raise if Hydra would refuse it."""
        if not self.composer:
            if axis.glob:
                raise SweeperError(
                    f"{axis.where}: {axis.key} is a glob, and there are no config groups. List values."
                )
            return axis
        axis = self.composer.placed(axis)
        if axis.key.startswith(("hydra.", "hydra/")) and axis.swept:
            raise SweeperError(f"{axis.where}: {axis.key} is Hydra's own setting, and cannot be an axis.")
        if axis.group and not axis.values:
            raise SweeperError(f"{axis.where}: {axis.key} is a config group, not a number. List its options.")
        if axis.group and None in axis.values and axis.prefix != "~" and "." not in axis.key:
            raise SweeperError(
                f"{axis.where}: {axis.key} is a config group, which Hydra cannot set to null. "
                f"Write ~{axis.key}, or add an empty file as an option."
            )
        if (
            axis.key.startswith(
                ("hydra.launcher.", "hydra.sweeper.", "hydra.job_logging.", "hydra.hydra_logging.")
            )
            and not axis.prefix
        ):
            return replace(axis, prefix="++")  # the plugin that declares these need not be installed
        return axis

    def validated(self, part: Tree, raw: Tree) -> Settings:
        """Validate part of the `sweeper:` section of `raw`. An error names the file or override at fault."""
        return section.validated(tree.plain(part), lambda key: self._blame(raw, key))

    def _blame(self, raw: Tree, key: str) -> str:
        near = (
            edit
            for edit in self.edits
            if f"{edit.key}.".startswith(f"{key}.") or key.startswith(f"{edit.key}.")
        )
        return next((edit.where for edit in near), None) or file_of(raw, key, self.source)

    def _import_code(self) -> bool:
        """Structured configs exist only once the code that stores them has run."""
        data = self.origin.file.data if self.origin.file else {}
        own = section.edited({"sweeper": tree.plain(data.get("sweeper"))}, self.edits, self.source)["sweeper"]
        entry = self.entry or (None if self.command else own.get("entry"))
        entry = section.validated({"entry": entry}, lambda key: self.source).entry
        command = self.command or own.get("command")
        command = list(map(str, command)) if isinstance(command, list | tuple) else None
        root = Path(os.path.expanduser(str(own["root"]))).resolve() if own.get("root") else self.origin.root
        python = interpreter.chosen(own.get("python") and str(own["python"]), root, self.source)
        return structured.store(UserCode(root, entry, command, python), entry)


def _may_name_stored_group(axis: Axis) -> bool:
    """Say whether an override such as `+optim=sgd` could mean a group that only the code's ConfigStore has."""
    are_names = all(isinstance(value, str) and value.isidentifier() for value in axis.values)
    return axis.prefix == "+" and not axis.group and "." not in axis.key and bool(axis.values) and are_names
