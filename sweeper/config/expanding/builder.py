"""Builds a run from a point of the sweep: its config, command line, id and resources."""

import difflib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any

from sweeper.config import identity, tree
from sweeper.config.checking import env_values, late_values
from sweeper.config.expanding import arguments
from sweeper.config.expanding.axes import Axis, as_hydra
from sweeper.config.expanding.points import SOURCE, Point
from sweeper.config.importers import hydra_app, inline, submitit
from sweeper.config.reading import section
from sweeper.config.reading.variables import Environment
from sweeper.config.resolve import ENV, Resolver, file_of
from sweeper.config.tree import ABSENT, KeyPath, Tree
from sweeper.errors import SweeperError
from sweeper.model import RUN_DIR, Run, map_text, secret_placeholder, with_env
from sweeper.nested import leaves
from sweeper.project.user_code import UserCode
from sweeper.settings import Settings
from sweeper.settings.search import Distribution
from sweeper.store import schema
from sweeper.store.literals import LATER, escape

PER_RUN = (
    "tflop",
    "min_seconds",
    "min_seconds_busy",
    "takes",
    "timeout",
    "resources.gpus",
    "resources.cpus",
    "resources.gpu_memory_gib",
)


@dataclass
class Recipe:
    """A recipe holds all that is needed to build runs. A search stores it, and never reads the config files again."""

    world: Environment
    axes: list[Axis]
    params: list[str]
    # How a command gets its config: by `sweeper.args`, as the `overrides` of a Hydra app that composes the same
    # files, through the macros of a `wandb` sweep, or `inline` in a command that was typed with its axes.
    passing: str = "args"
    holes: dict[str, str] = field(default_factory=dict)  # for `inline`: each word's key, by position
    lead: list[str] = field(default_factory=list)  # arguments before a Hydra app's overrides
    tail: list[str] = field(default_factory=list)  # arguments after all others
    hydra_job: str | None = None  # the job's name, if the code may ask Hydra about it
    as_script: bool = False  # the entry is called by its module's `__main__` block
    composed: dict[str, Tree] = field(default_factory=dict)  # by the overrides of groups, as JSON

    def record(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def restore(cls, record: dict[str, Any]) -> "Recipe":
        axes = [
            schema.known(
                Axis,
                axis | {"law": axis["law"] and schema.known(Distribution, axis["law"], schema.LAW)},
                schema.AXIS,
            )
            for axis in record["axes"]
        ]
        world = schema.known(Environment, record["world"], schema.WORLD)
        return schema.known(cls, record | {"world": world, "axes": axes}, schema.RECIPE)


class RunBuilder:
    """Builds runs from a recipe.

    `compose` and `code` read the project. A recipe restored from a folder already holds their answers.
    """

    def __init__(
        self,
        recipe: Recipe,
        settings: Settings,
        compose: Callable[[Sequence[str]], Tree] | None = None,
        code: UserCode | None = None,
        sources: Mapping[str, Run] | None = None,
    ) -> None:
        self.recipe, self.settings, self._sources = recipe, settings, sources or {}
        self._compose, self._code = compose, code
        self._needs: dict[str, Settings] = {}
        self.size = 0  # of the newest run's config
        self.missing: set[str] = set()  # the keys that are still ??? in some run
        self.ignored: set[str] = set()  # the keys in `identity` that some run has

    def composed(self, point: Point) -> Tree:
        groups = [axis.override(value) for axis, value in self._chosen(point) if axis.group]
        key = json.dumps(groups)
        if key not in self.recipe.composed:
            if self._compose is None:
                raise LookupError(f"{key} is not in the search's space")
            raw = self._compose(groups)
            own = {name: value for name, value in raw["sweeper"].items() if name != "notify"}  # a secret
            self.recipe.composed[key] = raw | {"sweeper": own}
        return self.recipe.composed[key]

    def raw(self, point: Point, number: int = 0) -> Tree:
        raw = self.composed(point)
        chosen = self._chosen(point)
        for axis, value in chosen:
            if not axis.group:
                raw = self._assign(raw, axis, value)
        if "job" in raw["hydra"]:
            typed = [axis.override(value) for axis, value in chosen if not axis.key.startswith("hydra")]
            raw = raw | {"hydra": hydra_app.for_job(raw["hydra"], typed, number, self.recipe.hydra_job)}
        if SOURCE in point:
            source = self._sources[point[SOURCE]]
            about = {"name": point[SOURCE], "config": source.config, "params": source.params}
            raw = raw | {"hydra": raw["hydra"] | {"from": about}}
        return raw

    def resolver(self, raw: Tree, **masks: Any) -> Resolver:
        # Code that is handed the config as a whole may fill in a ???. An argument would be that text.
        lenient = bool(self.settings.entry) or self.recipe.passing == "overrides"
        lazy = bool(self.recipe.hydra_job) or self.recipe.passing == "overrides"
        return Resolver(raw, self.recipe.world, self._supplies, lenient=lenient, lazy=lazy, **masks)

    def run(self, point: Point, number: int) -> Run:
        raw = self.raw(point, number)
        resolver = self.resolver(raw)
        config = resolver.config()
        self.size = resolver.values + resolver.characters // 50
        self.missing |= resolver.missing
        argv, command = self._argv(point, raw, config, resolver)
        shown = inline.with_lists(command or (), self.recipe.holes, config, self.recipe.params)
        variables = self._variables(raw, resolver)
        run_id, explained, extent = self._identify(raw, config, shown, variables, resolver, command)
        needs = self._resources(raw, resolver)
        run = Run(
            id=run_id,
            params={key: self._param(key, point, raw, config) for key in self.recipe.params},
            config=shown,
            argv=argv,
            env=self._env(raw, resolver) | submitit.environment(raw, run_id) | variables,
            gpus=needs.resources.gpus,
            cpus=needs.resources.cpus,
            gpu_memory_gib=needs.resources.gpu_memory_gib,
            tflop=needs.tflop,
            min_seconds=needs.min_seconds,
            min_seconds_busy=needs.min_seconds_busy,
            takes_s=needs.takes.time if needs.takes else None,
            timeout_s=needs.timeout,
            extent=extent,
            identity=explained,
            resume_args=self._resume_args(raw, resolver),
            sources=sorted(resolver.sources) or None,
        )
        if self._code:
            late_values.take(self.recipe.world, self._code)
        return late_values.noted(run, self.recipe.world)

    def values_at(self, point: Point, keys: Sequence[str]) -> Point:
        """Return the values or options that the config has for these keys, with only those of `point` overridden."""
        raw, found = self.raw(point), Point()
        for key in keys:
            if any(axis.group and axis.key == key for axis in self.recipe.axes):
                value = raw["hydra"]["runtime"]["choices"].get(key) or ABSENT
            else:
                value = tree.get(raw, key, ABSENT)
                if path := "${" in str(value) and tree.locate(raw, key):
                    value = map_text(self.resolver(raw).value(path), tree.literal)
            found |= {} if value is ABSENT or value == "???" else {key: value}
        return found

    def _chosen(self, point: Point) -> list[tuple[Axis, Any]]:
        return [
            (axis, axis.values[0] if axis.prefix == "~" else point[axis.key])
            for axis in self.recipe.axes
            if axis.prefix == "~" or axis.key in point
        ]

    def _supplies(self, name: str) -> bool:
        theirs = self.recipe.world.theirs
        if name not in theirs and self._code:
            theirs[name] = self._code.supplies(name)
        return theirs.get(name, False)

    def _assign(self, raw: Tree, axis: Axis, value: Any) -> Tree:
        path = tree.locate(raw, axis.key)
        old = tree.at(raw, path)
        if path and axis.in_file and self.recipe.passing == "wandb":
            return tree.put(raw, path, value)  # type: ignore[no-any-return]  # W&B merges no dicts
        if axis.prefix == "~" and path:
            if value is not None and tree.plain(value) != tree.plain(old):
                raise SweeperError(
                    f"{axis.where}: cannot delete {axis.key}={tree.plain(value)}: it is {tree.plain(old)}. "
                    f"Write ~{axis.key} alone."
                )
            return tree.put(raw, path, ABSENT)  # type: ignore[no-any-return]
        if axis.prefix == "+" and old not in (ABSENT, None, "???") and not isinstance(value, dict | list):
            raise SweeperError(
                f"{axis.where} adds {axis.key}, which the config has already. Drop the +, or write ++{axis.key}."
            )
        if axis.prefix in ("", "~"):
            if path is None:
                self._check_new(raw, axis, axis.key)
            elif isinstance(old, dict) and isinstance(value, dict):
                for inner, _ in leaves(value):
                    if tree.at(old, inner) is ABSENT and isinstance(tree.at(old, inner[:-1]), dict):
                        self._check_new(raw, axis, f"{axis.key}.{tree.dotted(inner)}")
        if path is None:
            path = tuple(tree.split(axis.key))
            for length in range(1, len(path)):
                items = tree.at(raw, path[:length])
                if isinstance(items, list) and tree.step(items, path[length]) is None:
                    raise SweeperError(
                        f"{axis.where} sets {axis.key}, and {tree.dotted(path[:length])} is a list of "
                        f"{len(items)}. Name an item that it has, from 0, or give the whole list."
                    )
            if self._is_loose() and isinstance(tree.at(raw, path[:1]), str):
                path = (axis.key,)  # As in `model=cnn model.width=4`, for an app whose groups we cannot see.
        return tree.put(raw, path, tree.merge(old, value))  # type: ignore[no-any-return]

    def _is_loose(self) -> bool:
        """Return whether new keys need no `+`, as for a program with options that the file does not list."""
        passing = self.recipe.passing
        return passing == "inline" or (bool(self.settings.command) and passing != "overrides")

    def _check_new(self, raw: Tree, axis: Axis, key: str) -> None:
        known = tree.keys({name: one for name, one in raw.items() if name not in ("sweeper", "hydra")})
        if self._is_loose() and axis.prefix != "~":
            others = {other.key for other in self.recipe.axes}
            listed = [one for one in known if not any(f"{other}.".startswith(f"{one}.") for other in others)]
            if not listed or (axis.swept and not difflib.get_close_matches(key, listed, 1, 0.75)):
                return
        choices = raw["hydra"].get("runtime", {}).get("choices", {})
        groups = {name: option for name, option in choices.items() if not name.startswith("hydra/")}
        within = "".join(f" with {name}={one}" for name, one in groups.items() if key.startswith(f"{name}."))
        verb = "deletes" if axis.prefix == "~" else "varies" if axis.swept else "sets"
        close = tree.suggest(key, [*known, *groups, *section.known_keys()])
        add = "" if axis.prefix == "~" else f"To add it, write +{axis.key}."
        raise SweeperError(
            f"{axis.where} {verb} {key}, which the config does not have{within}.\n" + f"{close} {add}".strip()
        )

    def _param(self, key: str, point: Point, raw: Tree, config: Tree) -> Any:
        if any(axis.group and axis.key == key for axis in self.recipe.axes):
            return point.get(key, raw["hydra"]["runtime"]["choices"].get(key))
        if isinstance(point.get(key), dict) and "${" not in str(value := tree.plain(point[key])):
            return value
        return tree.get(config, key)

    def _argv(
        self, point: Point, raw: Tree, config: Tree, resolver: Resolver
    ) -> tuple[Any, list[str] | None]:
        """Return the whole command line, and the part of it that does not come from the config."""
        if not self.settings.command:
            return None, None
        resolved, passing = words(raw, resolver), self.recipe.passing
        command = arguments.respelled(resolved, raw)
        if passing == "wandb":
            argv = arguments.wandb(command, config, self.recipe.world)
        elif passing == "inline":
            argv = arguments.inline(command, self.recipe.holes, config, raw, self.settings.flags)
        elif passing == "overrides":
            chosen = [one for one in self._chosen(point) if hydra_app.is_for_the_app(one[0])]
            typed = (axis.override(value).replace("${sweeper:run_dir}", RUN_DIR) for axis, value in chosen)
            argv = [*command, *self.recipe.lead, *typed, *_from_source(raw, config)]
            argv += hydra_app.numbered(self.recipe.tail, raw["hydra"]["job"]["num"])
        elif self.settings.args == "hydra":
            prefixes = {axis.key: axis.prefix for axis in self.recipe.axes if "+" in axis.prefix}
            argv = [*command, *arguments.hydra(config, raw, prefixes)]
        elif self.settings.args == "flags":
            argv = [*command, *arguments.flags(config, raw, self.settings.flags)]
        else:
            argv = command
        self._check_words(argv)
        return (*argv, *self.recipe.tail), resolved

    def _check_words(self, argv: list[str]) -> None:
        if late := next((word for word in argv if LATER in word), None):
            raise SweeperError(
                f"{self.recipe.world.source}: the argument {late.replace(LATER, '')} can be resolved only inside "
                "the training process. Give it a plain value, or use sweeper.entry."
            )
        for name in self.recipe.world.secrets:
            if word := next((word for word in argv if secret_placeholder(name) in word), None):
                raise SweeperError(
                    f"{self.recipe.world.source}: the argument {word} would put a secret on a command line, where "
                    f"anyone on the machine can read it. Remove it, and have the program read ${name}."
                )

    def _resume_args(self, raw: Tree, resolver: Resolver) -> list[str] | None:
        source = self.recipe.world.source
        if not self.settings.resume_args:
            if self.settings.resume_if:
                raise SweeperError(
                    f"{source}: sweeper.resume_if does nothing alone. Set sweeper.resume_args too."
                )
            return None
        if not self.settings.command:
            raise SweeperError(
                f"{source}: sweeper.resume_args is for a command. In an entry, use sweeper.steps, or look for "
                "your checkpoint in sweeper.run_dir()."
            )
        added = words(raw, resolver, "resume_args")
        self._check_words(added)
        return added

    def _identify(
        self,
        raw: Tree,
        config: Tree,
        shown: Tree,
        variables: Tree,
        resolver: Resolver,
        command: list[str] | None,
    ) -> tuple[str, dict[str, Any], float | None]:
        rules, source = self.settings.identity, self.recipe.world.source
        config, shown = with_env(config, variables), with_env(shown, variables)
        left_out: list[KeyPath] = []
        for key in (*rules.ignore, *rules.added):
            if path := tree.locate(config, key):
                self.ignored.add(key)
                if key in rules.ignore:
                    left_out.append(path)
            elif key.startswith(late_values.VARIABLE) or self.recipe.world.theirs.get(key):
                self.ignored.add(key)
        extend = extent = None
        if rules.extend:
            extend = tree.locate(config, rules.extend)
            extent = tree.at(config, extend)
            if extend is None or type(extent) not in (int, float):
                problem = "is not a number" if extend else "the config does not have"
                hint = tree.suggest(
                    rules.extend, [] if extend else tree.keys(config), "Name the count of steps."
                )
                raise SweeperError(
                    f"{source}: sweeper.identity.extend is {rules.extend}, which {problem}. {hint}"
                )
            left_out.append(extend)
        masked = config
        if resolver.volatile or (left_out and resolver.interpolated):
            masking = self.resolver(raw, masked=set(left_out), extend=extend)
            masked = with_env(masking.config(), variables and masking.value(ENV))
            command = command and words(raw, self.resolver(raw, masked=set(left_out)))
        for key, value in rules.added.items():
            path = tree.locate(config, key)
            if path and path[:2] == ENV and value is not None:
                value = arguments.as_written(value, None)
            if path and tree.canonical(tree.at(config, path)) == tree.canonical(value):
                left_out.append(path)
        named = tree.get(resolver.value(("sweeper", "identity")), "files") if rules.files else []
        files = identity.file_hashes(map(str, named), self.recipe.world)
        contents = [list(files.values())] if files else []
        began = {"from": raw["hydra"]["from"]["name"]} if "from" in raw["hydra"] else {}
        what = identity.digest([self.settings.entry, command, str(rules.version), *contents, *began.values()])
        run_id, explained = identity.identify(what, shown, masked, left_out)
        more = {key: value for key, value in {"files": files, "env": list(variables)}.items() if value}
        return run_id, explained | more | began, extent

    def _variables(self, raw: Tree, resolver: Resolver) -> dict[str, str | None]:
        """Return the run's `sweeper.env`."""
        if raw["sweeper"].get("env") is None:
            return {}
        source = partial(file_of, raw, source=self.recipe.world.source)
        own = {"env": resolver.value(ENV)}
        if (known := repr(own)) not in self._needs:
            self._needs[known] = section.validated(own, source)
            for name, value in self._needs[known].env.items():
                key = tree.dotted((*ENV, name))
                env_values.check(f"{source(key)}: {key}", name, value or "", tree.at(raw, (*ENV, name)))
        return self._needs[known].env

    def _resources(self, raw: Tree, resolver: Resolver) -> Settings:
        own: Tree = {}
        for key in PER_RUN:
            path = ("sweeper", *key.split("."))
            if tree.at(raw, path) is not ABSENT:
                own = tree.put(own, path[1:], resolver.value(path))
        if (known := repr(own)) not in self._needs:
            self._needs[known] = section.validated(
                own, lambda key: file_of(raw, key, self.recipe.world.source)
            )
        return self._needs[known]

    def _env(self, raw: Tree, resolver: Resolver) -> dict[str, str]:
        if "job" not in raw["hydra"] or self.recipe.passing == "overrides":
            return {}
        as_script = {"SWEEPER_AS_SCRIPT": "1"} if self.recipe.as_script else {}
        return as_script | hydra_app.environment(
            raw["hydra"], resolver, bool(self.recipe.hydra_job and self.settings.entry)
        )


def _from_source(raw: Tree, config: Tree) -> list[str]:
    """Return overrides for the values that refer to a run's source, which a Hydra app cannot resolve itself."""
    own = {key: raw[key] for key in config} if "from" in raw["hydra"] else {}
    paths = [path for path, value in leaves(own) if tree.FROM_SOURCE.search(str(value))]
    return [f"++{tree.dotted(path)}={as_hydra(map_text(tree.at(config, path), escape))}" for path in paths]


def words(raw: Tree, resolver: Resolver, key: str = "command") -> list[str]:
    """Return a setting's words, resolved. A word that is one value of the config keeps that value's spelling."""
    resolved = resolver.value(("sweeper", key))
    sources = raw["sweeper"][key]
    if not isinstance(sources, list):
        sources = resolved
    return [arguments.as_written(word, source) for word, source in zip(resolved, sources, strict=True)]
