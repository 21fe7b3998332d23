"""From a file and overrides to a sweep."""

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

from sweeper.config import axes, code, limits, points, searches, section, tree
from sweeper.config.axes import Axis
from sweeper.config.code import Code
from sweeper.config.compose import Composer
from sweeper.config.importers import hydra_app, inline
from sweeper.config.locate import bundle_root
from sweeper.config.maker import Maker, Recipe, words
from sweeper.config.origin import Origin
from sweeper.config.points import Point, Space
from sweeper.config.resolve import Resolver, World, file_of
from sweeper.config.tree import Tree
from sweeper.errors import SweeperError
from sweeper.model import Run, Sweep, label
from sweeper.settings import Settings

_RAW = ("grid", "include", "exclude", "rehearsal")  # their values are resolved in each run
_NOT_IN_REHEARSAL = ("cloud", "tflop", "min_seconds")
_SHOWN = 3


class Loader:
    def __init__(
        self, origin: Origin, entry: str | None, command: Sequence[str] | None, rehearse: bool
    ) -> None:
        self.origin, self.source, self.rehearse = origin, origin.source, rehearse
        self.entry, self.command = entry, command
        self.notes = list(origin.notes)
        self.edits: list[Axis] = []
        self.implied: Tree = {}  # the section that Hydra's own sweeper settings amount to
        self.root = bundle_root() if origin.bundled else Path.cwd()
        self.world = World(self.source, str(self.root))
        self.composer = origin.path and origin.file and Composer(origin.path, origin.file, self._import_code)

    def load(self, overrides: Sequence[str], count: int | None) -> Sweep:
        typed = axes.bounded(axes.parse(text, f"{self.source}: the command line") for text in overrides)
        typed, base = self._base(typed)
        if self.rehearse:
            typed, base = self._base([*self._rehearsal(base), *typed])
        typed = [axis for axis in typed if not section.is_ours(axis)]
        in_file = self._file_axes(base)
        merged = points.overridden([*in_file, *typed])
        cap = self._find_code(base, count)

        # Settings may interpolate the run's config, so they are read from the first run.
        shape = self._checked({key: base["sweeper"].get(key) for key in ("zip", "exclude", "include")}, base)
        space = Space(self.source, merged, in_file, base["sweeper"] | {"zip": shape.zip})
        extra = self._included(shape.include, merged)
        swept = [axis for axis in (*merged, *extra) if axis.swept]
        params = [
            axis.key for axis in sorted(swept, key=lambda axis: len(axis.values) == 1 and not axis.in_file)
        ]
        recipe = Recipe(self.world, [*merged, *extra], params, self.origin.passing, self.origin.holes)
        self._how_to_pass(recipe, base)
        maker = Maker(recipe, self.what, self._compose, self.code.supplies)
        searching = base["sweeper"].get("search") is not None
        listed = [space.sample()] if searching else space.points()
        maker.settings = settings = self._settings(maker, listed[0], count if searching else None)
        self._check_rules(settings, merged)

        runs = self._runs(maker, listed[:cap] if not searching else listed)
        if cap and cap < len(listed):
            self.notes.append(f"Only the first {cap} of the grid's {len(listed)} points are run.")
        self._check_code(settings, runs[0])
        self._check_ignored(maker, runs[0], typed)
        name = settings.name or self.origin.name
        sweep = Sweep(
            name=f"{name}-rehearsal" if self.rehearse else name,
            source=self.source,
            root=self.root,
            settings=settings,
            axes=tuple(params),
            runs=tuple(runs),
            overrides=tuple(overrides),
            rehearsal=self.rehearse,
            bundled=self.origin.bundled,
        )
        if searching:
            sweep = searches.prepared(sweep, maker, space)
        return replace(sweep, secrets=tuple(self.world.secrets), notes=tuple(dict.fromkeys(self.notes)))

    def _base(self, typed: list[Axis]) -> tuple[list[Axis], Tree]:
        """The config before any axis, which is where the `sweeper:` section is read."""
        self.edits = [axis for axis in typed if section.is_ours(axis)]
        if self.origin.file and "searchpath" in self.origin.file.text:
            self._compose([], partial=True)  # groups may lie there
        typed = [axis if section.is_ours(axis) else self._placed(axis) for axis in typed]
        groups = [axis.override(axis.values[0]) for axis in points.overridden(typed) if axis.group]
        return typed, self._compose(groups, partial=True)

    def _compose(self, groups: Sequence[str], partial: bool = False) -> Tree:
        raw = self.composer.compose(groups, partial) if self.composer else self.origin.raw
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
        if self.rehearse:
            own = {key: value for key, value in own.items() if key not in _NOT_IN_REHEARSAL}
            own = tree.put(own, ("resources", "gpus"), 0)
        return raw | {"sweeper": own}

    def _placed(self, axis: Axis) -> Axis:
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

    def _rehearsal(self, base: Tree) -> list[Axis]:
        texts = self._checked({"rehearsal": base["sweeper"].get("rehearsal")}, base).rehearsal
        if texts is None:
            raise SweeperError(
                f"{self.source} has no sweeper.rehearsal. Add the overrides that make a small version of this "
                "sweep, such as rehearsal: [epochs=2]."
            )
        where = f"{file_of(base, 'sweeper.rehearsal', self.source)}: sweeper.rehearsal"
        return axes.bounded(axes.parse(text, where) for text in texts)

    def _file_axes(self, base: Tree) -> list[Axis]:
        every = chain(self.origin.axes, hydra_app.sweeper_axes(base, self.source), self._grid(base))
        return [self._placed(axis) for axis in axes.bounded(every)]

    def _grid(self, base: Tree) -> Iterator[Axis]:
        grid = base["sweeper"].get("grid")
        for key in self._checked({"grid": grid}, base).grid:
            value, where = grid[key], f"{file_of(base, f'sweeper.grid.{key}', self.source)}: sweeper.grid"
            if (
                isinstance(value, str)
                and value.startswith("${")
                and value.endswith("}")
                and ",$" not in value
            ):
                value = self._peek(base).value(("sweeper", "grid", key))
            axis = axes.from_file(key, value, where)
            if section.is_ours(axis):
                raise SweeperError(
                    f"{where} varies {key}, a setting of the whole sweep. Vary a key of the config, "
                    "and interpolate that."
                )
            yield axis

    def _included(self, include: list[Point], merged: list[Axis]) -> list[Axis]:
        """Keys that only the extra points set."""
        extra: dict[str, Axis] = {}
        for point in include:
            for text, value in point.items():
                prefix, key = axes.split_prefix(text)
                if key not in extra and not any(axis.key == key for axis in merged):
                    where = f"{self.source}: sweeper.include"
                    extra[key] = self._placed(Axis(key, [value], where, prefix, swept=True, in_file=True))
        return list(extra.values())

    def _peek(self, base: Tree) -> Resolver:
        return Resolver(base, self.world, lambda name: False)

    def _checked(self, part: Tree, raw: Tree) -> Settings:
        return section.validated(tree.plain(part), lambda key: self._blame(raw, key))

    def _blame(self, raw: Tree, key: str) -> str:
        near = (
            edit
            for edit in self.edits
            if f"{edit.key}.".startswith(f"{key}.") or key.startswith(f"{edit.key}.")
        )
        return next((edit.where for edit in near), None) or file_of(raw, key, self.source)

    def _find_code(self, base: Tree, count: int | None) -> int | None:
        """Settle the root and what runs there. Returns the cap on a grid's runs."""
        own = base["sweeper"]
        self._checked({key: None for key in own if key not in Settings.model_fields}, base)
        part = {
            key: self._peek(base).value(("sweeper", key)) for key in ("root", "entry", "args") if key in own
        }
        command = own.get("command")
        if isinstance(command, list):
            command = [word if isinstance(word, dict | list) else str(tree.plain(word)) for word in command]
        self.what = what = self._checked(part | {"command": command}, base)
        if bool(what.entry) == bool(what.command):
            raise SweeperError(
                f"{self.source}: sweeper.entry and sweeper.command are both set. Keep one."
                if what.entry
                else f"{self.source} does not say what to run. Set sweeper.entry (such as train:main) or "
                "sweeper.command, or pass --entry train:main, or end the line with -- python train.py."
            )
        if what.root:
            self.root = Path(os.path.expanduser(what.root)).resolve()
            self.world.root, self.world.env = str(self.root), {}
            if not self.root.is_dir():
                raise SweeperError(
                    f"{self.source}: sweeper.root is {what.root}, which is not a folder. Correct it."
                )
        self.code = Code(self.root, what.entry, what.command)
        self.implied, cap = hydra_app.as_settings(base, self._peek(base), self.source, self.notes)
        main, script = self.code.hydra_main, self.code.main
        if self.implied and what.command and main and script and script.is_relative_to(self.root):
            # A command cannot hand back what its function returns, which is the Optuna sweeper's objective.
            self.entry = f"{script.relative_to(self.root)}:{main.function}"
            self.what = self._checked({"entry": self.entry}, base)
            self.notes.append(f"The search needs what {self.what.entry} returns, so that is called directly.")
        elif self.implied and what.command and not own.get("metric"):
            raise SweeperError(
                f"{self.source}: the Optuna sweeper's objective is what the function returns, which a command "
                "does not show. Use --entry module:function, or set sweeper.metric.name to a metric that it logs."
            )
        base["sweeper"] = tree.merge(self.implied, own)
        if count is not None and count < 1:
            raise SweeperError(f"--count is {count}. Give it a number above 0.")
        return count or cap or self.origin.cap

    def _how_to_pass(self, recipe: Recipe, base: Tree) -> None:
        main, path, own = self.code.hydra_main, self.origin.path, base["sweeper"]
        if self.code.main and re.search(r"(import|from) hydra|\.hydra import", self.code.text):
            recipe.hydra_job = self.code.main.stem
        if self.what.entry and not self.composer:
            recipe.passing = "inline"
        if not self.what.command:
            return
        if recipe.passing == "wandb" and self.command and "${args" not in " ".join(self.command):
            self.command = [*self.command, "${args}"]
        multirun = "MULTIRUN" in str(tree.get(base, "hydra.mode")).upper()
        style = own.get("args") or ("hydra" if main else "flags")
        if self.composer and path and self.origin.file and style == "hydra":
            self.implied = self.implied | {"args": "hydra"}
            its_own = hydra_app.composes(path, self.code)
            whole = its_own or self.origin.primary or "defaults" in self.origin.file.data
            if whole or (self.command and not main):
                recipe.passing = "overrides"
                recipe.lead = [] if its_own or not main else hydra_app.config_flags(path, self.root)
                recipe.tail = ["~sweeper"] if "sweeper" in self.origin.file.data else []
        if main and (style == "hydra" or recipe.passing == "wandb"):
            recipe.tail += hydra_app.one_job(multirun)

    def _settings(self, maker: Maker, point: Point, count: int | None) -> Settings:
        raw = maker.raw(point)
        resolver, own = maker.resolver(raw), raw["sweeper"]
        resolved = {key: own[key] if key in _RAW else resolver.value(("sweeper", key)) for key in own}
        if own.get("command"):
            resolved["command"] = words(raw, resolver)
        resolved["name"] = tree.spelling(own.get("name")) or resolved.get("name")
        if count:
            resolved = tree.put(resolved, ("search", "runs"), count)
        return self._checked(resolved, raw)

    def _check_rules(self, settings: Settings, merged: list[Axis]) -> None:
        rules = settings.identity
        varied = [axis for axis in merged if len(axis.values) != 1]
        for setting, key in (("extend", rules.extend), *(("ignore", one) for one in rules.ignore)):
            in_extras = setting == "extend" and any(key in point for point in settings.include)
            if in_extras or any(f"{axis.key}.".startswith(f"{key}.") for axis in varied):
                raise SweeperError(
                    f"{self.source}: sweeper.identity.{setting} leaves {key} out of a run's id, and it is an axis, "
                    f"so its points would be one run. Give it one value, or remove it from sweeper.identity.{setting}."
                )
        keys = [axis.key for axis in merged]
        if settings.repeat not in (None, "seed", *keys) and (
            near := tree.closest(str(settings.repeat), keys, 0.75)
        ):
            raise SweeperError(
                f"{self.source}: sweeper.repeat is {settings.repeat}, which is not an axis. Did you mean {near}?"
            )
        needs = "early_stop" if settings.early_stop else "search"
        if not settings.metric and (
            settings.early_stop or (settings.search and settings.search.method == "tpe")
        ):
            key = "metric" if self.origin.passing == "wandb" else "sweeper.metric"
            raise SweeperError(
                f"{self.source}: {'early stopping' if needs == 'early_stop' else 'this search'} needs a metric to "
                f"go by. Add {key}: {{name: val_loss, goal: minimize}}."
            )
        if (
            settings.search
            and not settings.search.runs
            and not (settings.metric and settings.metric.target is not None)
        ):
            cap, target = ("run_cap: 50", "metric.target")
            if self.origin.passing != "wandb":
                cap, target = ("sweeper.search.runs: 50", "sweeper.metric.target")
            raise SweeperError(
                f"{self.source}: this search has no end. Pass --count 50, or set {cap} or {target}."
            )

    def _runs(self, maker: Maker, listed: list[Point]) -> list[Run]:
        runs: dict[str, Run] = {}
        repeats, total = [], 0
        for number, point in enumerate(listed):
            run = maker.run(point, number)
            if runs.setdefault(run.id, run) is not run:
                repeats.append(run)
            total += maker.size
            if total + maker.size * (len(listed) - number - 1) > limits.SWEEP_VALUES:
                raise SweeperError(
                    f"{self.source}: {len(listed):,} runs of about {maker.size:,} values each are past the limit of "
                    f"{limits.SWEEP_VALUES:,} values in a sweep. Shorten an axis, or the config."
                )
        if repeats:
            names = "; ".join(label(run.params) for run in repeats[:_SHOWN])
            more = f" and {len(repeats) - _SHOWN} more" if len(repeats) > _SHOWN else ""
            self.notes.append(f"These points repeat another's config, and are left out: {names}{more}.")
        return list(runs.values())

    def _check_code(self, settings: Settings, run: Run) -> None:
        for key, entry in (("entry", settings.entry), ("prepare", settings.prepare)):
            if entry:
                code.check_function(f"{self.source}: sweeper.{key}", entry, self.root)
        if run.argv:
            where = self.source if self.origin.passing == "inline" else f"{self.source}: the command"
            code.check_command(where, run.argv, self.root)

    def _check_ignored(self, maker: Maker, run: Run, typed: list[Axis]) -> None:
        if any(axis.group or axis.prefix == "~" for axis in typed):
            return  # the key may be in an option that this command does not choose
        rules = maker.settings.identity
        for setting, keys in (("ignore", rules.ignore), ("added", rules.added)):
            for key in (key for key in keys if key not in maker.ignored):
                hint = tree.suggest(key, tree.keys(run.config), "Remove it.")
                raise SweeperError(
                    f"{self.source}: sweeper.identity.{setting} names {key}, which the config does not have. {hint}"
                )

    def _import_code(self) -> bool:
        """Structured configs exist only once the code that stores them has run."""
        data = self.origin.file.data if self.origin.file else {}
        own = section.edited({"sweeper": tree.plain(data.get("sweeper"))}, self.edits, self.source)["sweeper"]
        entry = self.entry or (None if self.command else own.get("entry"))
        entry = section.validated({"entry": entry}, lambda key: self.source).entry
        command = self.command or own.get("command")
        command = list(map(str, command)) if isinstance(command, list | tuple) else None
        root = Path(os.path.expanduser(str(own["root"]))).resolve() if own.get("root") else self.root
        return Code(root, entry, command).store_configs(entry)
