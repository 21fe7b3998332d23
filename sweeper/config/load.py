"""Turns a config and its overrides into a sweep, one step after another."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain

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
from sweeper.settings import FromBest, Settings

_RAW = ("grid", "include", "exclude", "rehearsal")  # their values are resolved in each run
_SHOWN = 3
_MAX_SWEEP_VALUES = 20_000_000  # in all runs' configs together; 50 characters of text count as one value


@dataclass(frozen=True)
class Past:
    """Answers what a sweep asks about ranked results. `top` is given the sweep's name, and is set for `--top`."""

    sources: Callable[[FromBest], Sources] | None = None
    top: Callable[[str], Top] | None = None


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
    source, notes, world = origin.source, list(origin.notes), Environment(origin.source, str(origin.root))
    composer = Composer(origin.path, origin.file, origin.place) if origin.path and origin.file else None
    bare, where = Layers(origin, composer, entry, command, rehearse), _typed_in(source)
    layers, typed, base = _overridden(bare, overrides)
    best, added, new = past.top and past.top(_name(layers, base, typed, world)), [], []
    if best:
        added, overrides, count = best.new(overrides, where), best.overrides, None
        layers, typed, base = _overridden(bare, [*overrides, *added])
        own_typed = len(typed) - sum(not section.is_ours(axes.parse(text, where)) for text in added)
        typed, new = typed[:own_typed], typed[own_typed:]
    shared = [
        layers.placed(one) for one in axes.bounded(chain(origin.axes, hydra_app.sweeper_axes(base, source)))
    ]
    grids = _grids(layers, base, world, shared)

    program = launching.find_program(layers, base, world)
    resolver = Resolver(base, program.world)
    launcher = submitit.settings(base, resolver, source, notes, slurm)
    implied, sweepers_cap = hydra_app.as_settings(base, resolver, source, notes)
    if implied and program.settings.command:
        layers, program = launching.for_optuna(layers, program, base, notes)
    implied |= launcher
    layers, base = replace(layers, implied=implied), base | {"sweeper": tree.merge(implied, base["sweeper"])}
    if count is not None and count < 1:
        raise SweeperError(f"--count is {count}. Give it a number above 0.")

    own = Own(layers, base, shared, grids, typed)
    inherited: list[Axis] = []
    starts: dict[str, Point] = {}
    early = _early_settings(layers, base, program.world)
    if found := past.sources and early.from_best and past.sources(early.from_best):
        own, inherited, starts = sources.taken(own, found)
    if own.base["sweeper"].get("search") is not None:
        so_far = points.overridden([*own.written, *typed])
        own = replace(own, typed=[*typed, *searches.repeat_axis(source, early, so_far, base)])
    around = None
    if best:
        own = replace(own.without("search"), shared=[*inherited, *own.shared])
        around = Around(best, own, new, starts)
        merged, every, listed = around.free, around.axes, around.points
    else:
        merged, every, space = _space(own)
        every = [*inherited, *every]
    layers, base = own.layers, own.base
    in_order = sorted(every, key=lambda axis: len(axis.values) == 1 and not axis.in_file)
    recipe = Recipe(
        program.world, every, [axis.key for axis in in_order if axis.swept], origin.passing, origin.holes
    )
    layers, recipe = launching.choose_passing(layers, program, base, recipe)

    searching = base["sweeper"].get("search") is not None
    if not around:
        listed = [space.sample()] if searching else sources.crossed(source, starts, space.points())
    theirs = found.runs if found else None
    draft = RunBuilder(recipe, program.settings, layers.compose, program.code, theirs)
    settings = _settings(layers, draft, listed[0], count if searching else None)
    checks.settings_agree(origin, settings, merged)

    builder = RunBuilder(recipe, settings, layers.compose, program.code, theirs)
    cap = None if around else count or (None if found else sweepers_cap or origin.cap)
    runs = _runs(layers, builder, listed[:cap], [] if around else notes)
    if cap and cap < len(listed):
        notes.append(f"Only the first {cap} of the grid's {len(listed)} points are run.")
    checks.code_exists(origin, program.code, settings, runs[0])
    checks.identity_keys_exist(origin, builder, runs[0], [*inherited, *typed, *new])
    name = settings.name or origin.name
    sweep = Sweep(
        name=f"{name}-rehearsal" if rehearse else name,
        source=source,
        root=program.code.root,
        settings=settings,
        axes=tuple(recipe.params),
        runs=tuple(runs),
        overrides=tuple(overrides),
        rehearsal=rehearse,
        bundled=origin.bundled,
    )
    sweep = goal.with_goal(sweep, is_wandb=origin.passing == "wandb")
    if searching:
        sweep = searches.prepared(sweep, builder, space)
    checks.options_bring_no_axes(source, base, recipe.composed, [*typed, *new])
    if composer and recipe.passing == "overrides":
        sweep = replace(sweep, app_configs=composer.files_under(sweep.root))
    sweep = notify_urls.with_urls(replace(sweep, secrets=tuple(program.world.secrets)), base)
    notes += cautions.notes(sweep, builder, program.code, base)
    sweep = replace(sweep, notes=tuple(dict.fromkeys(notes)))
    if around:
        return around.finished(sweep, builder, added)
    if found:
        groups = {axis.key for axis in inherited if axis.group}
        return sources.labelled(sweep, found, groups, "repeat" in base["sweeper"])
    return sweep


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
        total += builder.size
        if total + builder.size * (len(listed) - number - 1) > _MAX_SWEEP_VALUES:
            raise SweeperError(
                f"{layers.source}: {len(listed):,} runs of about {builder.size:,} values each are past the limit of "
                f"{_MAX_SWEEP_VALUES:,} values in a sweep. Shorten an axis, or the config."
            )
    if repeats:
        names = "; ".join(label(run.params) for run in repeats[:_SHOWN])
        more = f" and {len(repeats) - _SHOWN} more" if len(repeats) > _SHOWN else ""
        notes.append(f"These points repeat another's config, and are left out: {names}{more}.")
    return list(runs.values())
