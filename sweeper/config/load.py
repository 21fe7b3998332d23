"""Turns a config and its overrides into a sweep, one step after another."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain

from sweeper.config import (
    axes,
    cautions,
    checks,
    launching,
    notify_urls,
    points,
    searches,
    section,
    tree,
    unions,
)
from sweeper.config.axes import Axis
from sweeper.config.builder import Recipe, RunBuilder, words
from sweeper.config.compose import Composer
from sweeper.config.importers import Origin, hydra_app
from sweeper.config.layers import Layers
from sweeper.config.points import Point, Space
from sweeper.config.resolve import Resolver, file_of
from sweeper.config.tree import Tree
from sweeper.config.variables import Environment
from sweeper.errors import SweeperError
from sweeper.model import Run, Sweep, label
from sweeper.settings import Settings

_RAW = ("grid", "include", "exclude", "rehearsal")  # their values are resolved in each run
_SHOWN = 3
_MAX_SWEEP_VALUES = 20_000_000  # in all runs' configs together; 50 characters of text count as one value


def load(
    origin: Origin,
    overrides: Sequence[str],
    entry: str | None,
    command: Sequence[str] | None,
    rehearse: bool,
    count: int | None,
) -> Sweep:
    source, notes, world = origin.source, list(origin.notes), Environment(origin.source, str(origin.root))
    composer = Composer(origin.path, origin.file, origin.place) if origin.path and origin.file else None
    given = axes.bounded(axes.parse(text, f"{source}: the command line") for text in overrides)
    layers, typed, base = Layers(origin, composer, entry, command, rehearse).overridden(given)
    if rehearse:
        layers, typed, base = layers.overridden([*_rehearsal(layers, base), *given])
    shared = [
        layers.placed(one) for one in axes.bounded(chain(origin.axes, hydra_app.sweeper_axes(base, source)))
    ]
    grids = _grids(layers, base, world, shared)

    program = launching.find_program(layers, base, world)
    implied, sweepers_cap = hydra_app.as_settings(base, Resolver(base, program.world), source, notes)
    if implied and program.settings.command:
        layers, program = launching.for_optuna(layers, program, base, notes)
    layers, base = replace(layers, implied=implied), base | {"sweeper": tree.merge(implied, base["sweeper"])}
    if count is not None and count < 1:
        raise SweeperError(f"--count is {count}. Give it a number above 0.")

    shape = layers.validated({key: base["sweeper"].get(key) for key in ("zip", "exclude", "include")}, base)
    if len(grids) > 1:
        merged, space = unions.join(source, shared, grids, typed, base["sweeper"] | {"zip": shape.zip})
    else:
        merged = points.overridden([*shared, *grids[0], *typed])
        space = Space(source, merged, [*shared, *grids[0]], base["sweeper"] | {"zip": shape.zip})
    every = [*merged, *_included(layers, shape.include, merged)]
    in_order = sorted(every, key=lambda axis: len(axis.values) == 1 and not axis.in_file)
    recipe = Recipe(
        program.world, every, [axis.key for axis in in_order if axis.swept], origin.passing, origin.holes
    )
    layers, recipe = launching.choose_passing(layers, program, base, recipe)

    searching = base["sweeper"].get("search") is not None
    listed = [space.sample()] if searching else space.points()
    draft = RunBuilder(recipe, program.settings, layers.compose, program.code.supplies)
    settings = _settings(layers, draft, listed[0], count if searching else None)
    checks.settings_agree(origin, settings, merged)

    builder = RunBuilder(recipe, settings, layers.compose, program.code.supplies)
    cap = count or sweepers_cap or origin.cap
    runs = _runs(layers, builder, listed[:cap], notes)
    if cap and cap < len(listed):
        notes.append(f"Only the first {cap} of the grid's {len(listed)} points are run.")
    checks.code_exists(origin, program.code, settings, runs[0])
    checks.identity_keys_exist(origin, builder, runs[0], typed)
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
    if searching:
        sweep = searches.prepared(sweep, builder, space)
    checks.options_bring_no_axes(source, base, recipe.composed, typed)
    if composer and recipe.passing == "overrides":
        sweep = replace(sweep, app_configs=composer.files_under(sweep.root))
    sweep = notify_urls.with_urls(replace(sweep, secrets=tuple(program.world.secrets)), base)
    return replace(
        sweep, notes=tuple(dict.fromkeys([*notes, *cautions.notes(sweep, builder, program.code, base)]))
    )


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
    repeats, total = [], 0
    for number, point in enumerate(listed):
        run = builder.run(point, number)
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
