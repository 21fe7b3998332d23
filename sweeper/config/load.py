"""Turns a config and its overrides into a sweep, one step after another."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain

from sweeper import formatting
from sweeper.config import launching, tree
from sweeper.config.checking import cautions, checks, goal
from sweeper.config.checking.shared_settings import SharedSettings
from sweeper.config.expanding import axes, points, searches, sources, unions
from sweeper.config.expanding.axes import Axis
from sweeper.config.expanding.builder import Recipe, RunBuilder, words
from sweeper.config.expanding.points import Point, Space
from sweeper.config.expanding.sources import Own, Sources
from sweeper.config.expanding.top import Around, Top
from sweeper.config.importers import Origin, hydra_app, inline, submitit
from sweeper.config.reading import notify_urls, section
from sweeper.config.reading.compose import Composer
from sweeper.config.reading.layers import Layers
from sweeper.config.reading.variables import Environment
from sweeper.config.resolve import Resolver, file_of
from sweeper.config.tree import Tree
from sweeper.errors import SweeperError
from sweeper.model import Run, Sweep, label
from sweeper.project.user_code import UserCode
from sweeper.settings import FromBest, Settings
from sweeper.store.goals import TIME, USD

_RAW = ("grid", "include", "exclude", "rehearsal")  # their values are resolved in each run
_SHOWN = 3
_MAX_SWEEP_VALUES = 20_000_000  # in all runs' configs together; 50 characters of text count as one value


@dataclass(frozen=True)
class Written:
    """Holds a sweep as its files and overrides have it, before anything is resolved."""

    layers: Layers
    base: Tree
    axes: list[Axis]
    space: Space | None
    builder: RunBuilder
    code: UserCode
    inherited: list[Axis]  # those of the axes that another sweep's runs set


@dataclass(frozen=True)
class Past:
    """Answers what a sweep asks about ranked results. `top` is given the sweep's name, and is set for `--top`."""

    sources: Callable[[FromBest], Sources] | None = None
    top: Callable[[str], Top] | None = None
    written: Callable[[Written], None] | None = None  # is told what each reading of the sweep has found


@dataclass(frozen=True)
class _Overrides:
    typed: list[Axis]  # with `--top`, those that the sweep was run with
    top: Top | None = None
    added: Sequence[str] = ()  # what was typed after `--top`, and the axes among that
    new: Sequence[Axis] = ()


@dataclass(frozen=True)
class _Shape:
    """Holds a sweep's axes, and gives its points: from its `space`, or with `--top` from `around`."""

    own: Own
    found: Sources | None  # by `from_best`, with the axes that they set and the point of each
    inherited: list[Axis]
    starts: dict[str, Point]
    free: list[Axis]  # the axes that the sweep itself varies
    axes: list[Axis]
    space: Space | None = None
    around: Around | None = None

    @property
    def is_search(self) -> bool:
        return self.own.base["sweeper"].get("search") is not None

    def points(self) -> list[Point]:
        if self.around:
            return self.around.points
        assert self.space
        source = self.own.layers.source
        return (
            [self.space.sample()]
            if self.is_search
            else sources.crossed(source, self.starts, self.space.points())
        )

    def labelled(self, sweep: Sweep, builder: RunBuilder, added: Sequence[str]) -> Sweep:
        """Return the sweep with what its runs take from earlier ones."""
        if self.around:
            return self.around.finished(sweep, builder, list(added))
        if not self.found:
            return sweep
        groups = {axis.key for axis in self.inherited if axis.group}
        return sources.labelled(sweep, self.found, groups, "repeat" in self.own.base["sweeper"])


def load(
    origin: Origin,
    overrides: Sequence[str],
    entry: str | None,
    command: Sequence[str] | None,
    rehearse: bool,
    count: int | None,
    past: Past,
    slurm: bool = False,
) -> Sweep:
    notes, world = list(origin.notes), Environment(origin.source, str(origin.root))
    composer = Composer(origin.path, origin.file, origin.place) if origin.path and origin.file else None
    layers, base, given = _command_line(
        Layers(origin, composer, entry, command, rehearse), overrides, world, past
    )
    count = None if given.top else count
    if count is not None and count < 1:
        raise SweeperError(f"--count is {count}. Give it a number above 0.")
    written = axes.bounded(chain(origin.axes, hydra_app.sweeper_axes(base, origin.source)))
    shared = [layers.placed(axis) for axis in written]
    grids = _grids(layers, base, world, shared)
    layers, base, program, hydra_cap = _with_hydra_plugins(layers, base, world, notes, slurm)
    layers, base = _with_first_objective(layers, base, program.world)

    shape = _shape(Own(layers, base, shared, grids, given.typed), given, program.world, past)
    layers, base, found, around = shape.own.layers, shape.own.base, shape.found, shape.around
    in_order = sorted(shape.axes, key=lambda axis: len(axis.values) == 1 and not axis.in_file)
    params = [axis.key for axis in in_order if axis.swept]
    recipe = Recipe(program.world, shape.axes, params, origin.passing, origin.holes)
    layers, recipe = launching.choose_passing(layers, program, base, recipe)

    listed, source_runs = shape.points(), found.runs if found else None
    draft = RunBuilder(recipe, program.settings, layers.compose, program.code, source_runs)
    settings = _settings(layers, draft, listed[0], count if shape.is_search else None)
    checks.settings_agree(origin, settings, shape.free)
    builder = RunBuilder(recipe, settings, layers.compose, program.code, source_runs)
    cap = None if around else count or (None if found else hydra_cap or origin.cap)
    runs = _runs(layers, builder, listed[:cap], [] if around else notes)
    if cap and cap < len(listed):
        notes.append(f"Only the first {cap} of the grid's {len(listed)} points are run.")
    checks.code_exists(origin, program.code, settings, runs[0])
    checks.identity_keys_exist(origin, builder, runs[0], [*shape.inherited, *given.typed, *given.new])

    name = settings.name or origin.name
    sweep = Sweep(
        name=f"{name}-rehearsal" if rehearse else name,
        source=origin.source,
        root=program.code.root,
        settings=settings,
        axes=tuple(recipe.params),
        runs=tuple(runs),
        overrides=tuple(given.top.overrides if given.top else overrides),
        rehearsal=rehearse,
        bundled=origin.bundled,
    )
    checks.stack_can_work(sweep)
    sweep = goal.with_goal(sweep, is_wandb=origin.passing == "wandb")
    if shape.is_search and shape.space:
        sweep = searches.prepared(sweep, builder, shape.space)
    checks.options_bring_no_axes(origin.source, base, recipe.composed, [*given.typed, *given.new])
    if composer and recipe.passing == "overrides":
        sweep = replace(sweep, app_configs=composer.files_under(sweep.root))
    sweep = notify_urls.with_urls(replace(sweep, secrets=tuple(program.world.secrets)), base)
    notes += cautions.notes(sweep, builder, program.code, base)
    if past.written:
        past.written(Written(layers, base, shape.axes, shape.space, builder, program.code, shape.inherited))
    added = [text for text in given.added if not notify_urls.is_given(text)]
    return shape.labelled(replace(sweep, notes=tuple(dict.fromkeys(notes))), builder, added)


def _command_line(
    bare: Layers, overrides: Sequence[str], world: Environment, past: Past
) -> tuple[Layers, Tree, _Overrides]:
    """Apply the overrides. With `--top`, those that the sweep was run with come first."""
    layers, typed, base = _overridden(bare, overrides)
    if not (top := past.top and past.top(_name(layers, base, typed, world))):
        return layers, base, _Overrides(typed)
    where = _typed_in(bare.source)
    added = top.new(overrides, where)
    layers, typed, base = _overridden(bare, [*top.overrides, *added])
    own = len(typed) - sum(not section.is_ours(axes.parse(text, where)) for text in added)
    return layers, base, _Overrides(typed[:own], top, added, typed[own:])


def _with_hydra_plugins(
    layers: Layers, base: Tree, world: Environment, notes: list[str], slurm: bool
) -> tuple[Layers, Tree, launching.Program, int | None]:
    """Find the program, and add the settings and the most runs that Hydra's launcher and sweeper imply."""
    program = launching.find_program(layers, base, world)
    resolver = Resolver(base, program.world)
    on_slurm = slurm or base["sweeper"].get("slurm") is not None
    launcher = submitit.settings(base, resolver, layers.source, notes, on_slurm)
    implied, cap = hydra_app.as_settings(base, resolver, layers.source, notes)
    if implied and program.settings.command:
        layers, program = launching.for_optuna(layers, program, base, notes)
    implied |= launcher
    base = base | {"sweeper": tree.merge(implied, base["sweeper"])}
    if on_slurm:
        exported = re.findall(r"\bexport\s+(\w+)=", str(tree.get(base, "sweeper.slurm.setup")))
        program.world.node_variables = ["SLURM_*", "SLURMD_*", *exported]
    return replace(layers, implied=implied), base, program, cap


def _with_first_objective(layers: Layers, base: Tree, world: Environment) -> tuple[Layers, Tree]:
    """Make a search's first objective the default metric. A logged one goes before time and dollars."""
    path = ("search", "objectives")
    if tree.at(base["sweeper"], path) is tree.ABSENT:
        return layers, base
    search = layers.validated(
        tree.put({}, path, Resolver(base, world).value(("sweeper", *path))), base
    ).search
    named = tree.get(base, "sweeper.metric.name")
    fitting = [one for one in (search.objectives if search else ()) if named in (None, one.name)]
    if not fitting:
        return layers, base
    implied = {"metric": min(fitting, key=lambda one: one.name in (TIME, USD)).model_dump()}
    base = base | {"sweeper": tree.merge(implied, base["sweeper"])}
    return replace(layers, implied=layers.implied | implied), base


def _shape(own: Own, given: _Overrides, world: Environment, past: Past) -> _Shape:
    base, early = own.base, _early_settings(own.layers, own.base, world)
    found = past.sources(early.from_best) if past.sources and early.from_best else None
    own, inherited, starts = sources.taken(own, found) if found else (own, [], {})
    if own.base["sweeper"].get("search") is not None:
        so_far = points.overridden([*own.written, *given.typed])
        own = replace(
            own, typed=[*given.typed, *searches.repeat_axis(own.layers.source, early, so_far, base)]
        )
    if given.top:
        own = replace(own.without("search"), shared=[*inherited, *own.shared])
        around = Around(given.top, own, given.new, starts)
        return _Shape(own, found, inherited, starts, around.free, around.axes, around=around)
    free, every, space = _space(own)
    return _Shape(own, found, inherited, starts, free, [*inherited, *every], space)


def _typed_in(source: str) -> str:
    return source if source == inline.SOURCE else f"{source}: the command line"


def _overridden(bare: Layers, overrides: Sequence[str]) -> tuple[Layers, list[Axis], Tree]:
    given = axes.bounded(axes.parse(text, _typed_in(bare.source)) for text in overrides)
    layers, typed, base = bare.overridden(given)
    return layers.overridden([*_rehearsal(layers, base), *given]) if bare.rehearse else (layers, typed, base)


def _name(layers: Layers, base: Tree, typed: list[Axis], world: Environment) -> str:
    """Return the sweep's name, which `--top` needs before any point is known."""
    name = base["sweeper"].get("name")
    if "${" in str(name):
        for axis in points.overridden([*_grids(layers, base, world, [])[0], *typed]):
            if axis.values and not axis.group and (path := tree.locate(base, axis.key)):
                base = tree.put(base, path, axis.values[0])
        name = Resolver(base, world).value(("sweeper", "name"))
    name = layers.validated({"name": tree.spelling(name) or name}, base).name or layers.origin.name
    return f"{name}-rehearsal" if layers.rehearse else name


def _space(own: Own) -> tuple[list[Axis], list[Axis], Space]:
    """Return the sweep's axes, those together with the keys that only `include` sets, and its points."""
    layers, given = own.layers, own.base["sweeper"]
    shape = layers.validated({key: given.get(key) for key in ("zip", "exclude", "include")}, own.base)
    if len(own.grids) > 1:
        merged, space = unions.join(
            layers.source, own.shared, own.grids, own.typed, given | {"zip": shape.zip}
        )
    else:
        written = [*own.shared, *own.grids[0]]
        merged = points.overridden([*written, *own.typed])
        space = Space(layers.source, merged, written, given | {"zip": shape.zip})
    return merged, [*merged, *_included(layers, shape.include, merged)], space


def _early_settings(layers: Layers, base: Tree, world: Environment) -> Settings:
    """Return the settings with only those set that decide what the points are."""
    own: Tree = {}
    for path in (
        ("from_best",),
        *([("repeat",), ("search", "repeats")] if base["sweeper"].get("search") else []),
    ):
        if tree.at(base["sweeper"], path) is not tree.ABSENT:
            own = tree.put(own, path, Resolver(base, world).value(("sweeper", *path)))
    return layers.validated(own, base)


def _rehearsal(layers: Layers, base: Tree) -> list[Axis]:
    texts = layers.validated({"rehearsal": base["sweeper"].get("rehearsal")}, base).rehearsal
    if texts is None:
        raise SweeperError(
            f"{layers.source} has no sweeper.rehearsal. Add the overrides that make a small version of this "
            "sweep, such as rehearsal: [epochs=2]."
        )
    where = f"{file_of(base, 'sweeper.rehearsal', layers.source)}: sweeper.rehearsal"
    return axes.bounded(axes.parse(text, where) for text in texts)


def _grids(layers: Layers, base: Tree, world: Environment, shared: list[Axis]) -> list[list[Axis]]:
    """Return the axes of each grid in `sweeper.grid`, which is one grid or a list of them."""
    grid = base["sweeper"].get("grid")
    layers.validated({"grid": grid}, base)
    count = len(grid) if isinstance(grid, list) else 0
    paths: list[tree.KeyPath] = [("sweeper", "grid", at) for at in range(count)]
    found: list[list[Axis]] = []
    for path in paths or [("sweeper", "grid")]:
        before = [*shared, *chain.from_iterable(found)]
        own = axes.bounded(chain(before, _grid(layers, base, world, path)))[len(before) :]
        found.append([layers.placed(axis) for axis in own])
    return found


def _grid(layers: Layers, base: Tree, world: Environment, path: tree.KeyPath) -> Iterator[Axis]:
    grid, name = tree.at(base, path), tree.dotted(path)
    for key, value in grid.items() if isinstance(grid, dict) else ():
        where = f"{file_of(base, f'{name}.{key}', layers.source)}: {name}"
        if isinstance(value, str) and value.startswith("${") and value.endswith("}") and ",$" not in value:
            value = Resolver(base, world).value((*path, key))
        axis = axes.from_file(key, value, where)
        if section.is_ours(axis):
            raise SweeperError(
                f"{where} varies {key}, a setting of the whole sweep. Vary a key of the config, "
                "and interpolate that."
            )
        yield axis


def _included(layers: Layers, include: list[Point], merged: list[Axis]) -> list[Axis]:
    """Return an axis for each key that only the points of `sweeper.include` set."""
    extra: dict[str, Axis] = {}
    for point in include:
        for text, value in point.items():
            prefix, key = axes.split_prefix(text)
            if key not in extra and not any(axis.key == key for axis in merged):
                where = f"{layers.source}: sweeper.include"
                extra[key] = layers.placed(Axis(key, [value], where, prefix, swept=True, in_file=True))
    return list(extra.values())


def _settings(layers: Layers, builder: RunBuilder, point: Point, count: int | None) -> Settings:
    """Return the settings as they resolve for one point, since they may interpolate the run's config."""
    raw = builder.raw(point)
    resolver, own = builder.resolver(raw), raw["sweeper"]
    resolved = {key: own[key] if key in _RAW else resolver.value(("sweeper", key)) for key in own}
    if own.get("command"):
        resolved["command"] = words(raw, resolver)
    resolved["name"] = tree.spelling(own.get("name")) or resolved.get("name")
    if count:
        resolved = tree.put(resolved, ("search", "runs"), count)
    return layers.validated(resolved, raw)


def _runs(layers: Layers, builder: RunBuilder, listed: list[Point], notes: list[str]) -> list[Run]:
    runs: dict[str, Run] = {}
    repeats, total, shared = [], 0, SharedSettings(builder, listed[0])
    for number, point in enumerate(listed):
        run = builder.run(point, number)
        shared.check(point)
        if runs.setdefault(run.id, run) is not run:
            repeats.append(run)
            extend = str(builder.settings.identity.extend)
            if run.extent != runs[run.id].extent and any(extend in one for one in builder.settings.include):
                raise checks.not_in_ids(layers.source, "extend", extend)
        total += builder.size
        if total + builder.size * (len(listed) - number - 1) > _MAX_SWEEP_VALUES:
            raise SweeperError(
                f"{layers.source}: {len(listed):,} runs of about {builder.size:,} values each are past the limit of "
                f"{_MAX_SWEEP_VALUES:,} values in a sweep. Shorten an axis, or the config."
            )
    if repeats:
        names = formatting.listed([label(run.params) for run in repeats], _SHOWN, "; ")
        notes.append(f"These points repeat another's config, and are left out: {names}.")
    return list(runs.values())
