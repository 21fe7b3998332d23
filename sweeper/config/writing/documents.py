"""Builds config files that may plan given runs. Only loading one shows whether it does."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from sweeper.config import tree
from sweeper.config.expanding import axes, sources
from sweeper.config.expanding.axes import Axis
from sweeper.config.expanding.builder import RunBuilder
from sweeper.config.expanding.points import Point, Space, same
from sweeper.config.importers import hydra_app, inline
from sweeper.config.load import Written
from sweeper.config.reading import files
from sweeper.config.tree import ABSENT, Tree
from sweeper.model import Run, Sweep, map_text
from sweeper.nested import leaves
from sweeper.store.folder import shown
from sweeper.store.literals import LATER

_POINTS = ("grid", "zip", "exclude", "include")
# These may differ between runs, and a folder's settings have only the first run's.
_PER_RUN = {"tflop": "tflop", "min_seconds": "min_seconds", "takes": "takes_s", "timeout": "timeout_s"}
_NUMBER = re.compile(
    r"(?<![\w.])(?:[-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|true|false)(?![\w.])", re.IGNORECASE
)


def as_written(written: Written) -> Tree:
    """Return the sweep with its axes as they are after the overrides."""
    space = written.space
    assert space
    ruled = {key for rule in space.exclusions for key in rule}
    varied = [
        axis
        for axis in written.axes
        if axis.swept or axis.key in ruled or (axis.group and axis in written.inherited)
    ]
    fixed = {axis.key: axis.values[0] for axis in written.axes if axis not in (*varied, *written.inherited)}
    document, more = _document(written, fixed, varied)
    names = {axis.key: _name(written, document, axis) for axis in varied}
    grids = [_grid(written, part, names) | more for part in space.parts]
    zips = {tuple(rows[0]): None for part in space.parts for rows in part.blocks if len(rows[0]) > 1}
    rules = written.base["sweeper"].get("exclude") or []
    shape = {
        "grid": grids if grids[1:] else grids[0],
        "zip": [list(keys) for keys in zips],
        "exclude": [rule for rule in rules if _may_match(space, rule)],
        "include": [{names[key]: one[key] for key in one if key in names} for one in space.extras()],
    }
    return _with_settings(document, {key: value for key, value in shape.items() if value})


def _grid(written: Written, space: Space, names: Mapping[str, str]) -> Tree:
    origin, columns = written.layers.origin, Tree()
    for rows in space.blocks:
        columns |= {key: [row[key] for row in rows] for key in rows[0]}
    return {
        names[key]: axes.expression(axis)
        if axis.law and columns.get(key, []) == axis.values
        else columns[key]
        for key, axis in space.axes.items()
        if key in names and not (origin.passing == "wandb" and axis in origin.axes)
    }


def _may_match(space: Space, rule: Point) -> bool:
    """Say whether the overrides have left an entry of `exclude` its values."""
    wanted = ((space.axes.get(axes.split_prefix(key)[1]), value) for key, value in rule.items())
    return all(axis and (not axis.values or same(one) in map(same, axis.values)) for axis, one in wanted)


def listing(written: Written, runs: Sequence[Run]) -> Tree:
    """Return the sweep's config with exactly these runs as its points."""
    known = {axis.key: axis for axis in written.axes}
    for key in dict.fromkeys(key for run in runs for key in run.params if key not in known):
        axis = written.layers.placed(Axis(key, [run.params.get(key) for run in runs], written.layers.source))
        known[key] = replace(
            axis, prefix="" if sources.has(written.base, axis) else "+" if axis.group else "++"
        )
    fixed = {axis.key: axis.values[0] for axis in written.axes if not axis.swept}
    labels = [axis for axis in known.values() if axis.prefix != "~"]
    points = [fixed | _respelled(sources.pins(run, labels), run) for run in runs]
    shared = _shared(points)
    varied = [axis for key, axis in known.items() if key not in shared and any(key in one for one in points)]
    document, more = _document(replace(written, axes=list(known.values())), shared, varied, is_listing=True)
    names = {axis.key: _name(written, document, axis) for axis in varied}
    named = [{names[key]: value for key, value in one.items() if key in names} for one in points]
    # Only a null undoes a search that comes with the defaults.
    is_undone = written.base["sweeper"].get("search") and "defaults" in document
    document = _with_settings(document, {"search": None if is_undone else ABSENT})
    return _with_points(document, named, written.builder.settings.identity.extend, more)


def from_records(sweep: Sweep, runs: Sequence[Run], is_app: bool) -> Tree:
    """Return a config of these runs' resolved values, for when the sweep's own files no longer give them."""
    section = _stored_settings(sweep, runs)
    command = sweep.settings.command or []
    holes = inline.holes(command) if not sweep.invocation or not sweep.invocation["config"] else {}
    points = []
    for run in runs:
        config = map_text(run.config, _unresolved)
        # `--hidden 64 32` is shown as a list, of which only the first is the option's value.
        firsts = {key: config[key][0] for key in holes.values() if isinstance(config.get(key), list)}
        points.append(_respelled({tree.dotted(path): one for path, one in leaves(config | firsts)}, run))
    shared, base = _shared(points), map_text(runs[0].config, _unresolved)
    for path, _ in list(leaves(base)):
        is_common = all(tree.dotted(path) in one for one in points)
        base = tree.put(base, path, points[0][tree.dotted(path)] if is_common else ABSENT)
    if holes:
        section |= inline.as_settings(list(map(_unresolved, command)))
    document = base | {"sweeper": section}
    if any(word.startswith("${args") for word in command):
        document = _for_wandb(base) | {"sweeper": section}
    elif is_app:
        document = {"defaults": ["_self_"]} | document
    names = {key: key if tree.locate(base, key) else f"++{key}" for one in points for key in one}
    named = [{names[key]: value for key, value in one.items() if key not in shared} for one in points]
    return _with_points(document, named, sweep.settings.identity.extend, {})


def _stored_settings(sweep: Sweep, runs: Sequence[Run]) -> Tree:
    varied = [key for key, name in _PER_RUN.items() if len({getattr(run, name) for run in sweep.runs}) > 1]
    left_out = {*_POINTS, *varied, "search", "rehearsal"}
    section = sweep.settings.model_dump(mode="json", exclude_defaults=True, exclude=left_out)
    if "env" in section:
        section["env"] = runs[0].variables
    if sweep.settings.metric and sweep.goal_from == "stated":
        section["metric"]["goal"] = sweep.settings.metric.goal
    for key in ("gpus", "cpus", "gpu_memory_gib"):
        if needs := [need for run in runs if (need := getattr(run, key)) is not None]:
            section = tree.put(section, ("resources", key), max(needs))
    return map_text(section, _unresolved)  # type: ignore[no-any-return]


def _unresolved(text: str) -> str:
    """Return a value of a resolved config as it is written in a file."""
    if text.startswith(LATER):
        return text.removeprefix(LATER).replace("${sweeper.", "${")
    return (
        text if text == "???" else re.sub(r"<(?:secret|env):([^>]+?),?>", r"${oc.env:\1}", tree.literal(text))
    )


def _document(
    written: Written, fixed: Point, varied: Sequence[Axis], is_listing: bool = False
) -> tuple[Tree, Tree]:
    """Return the config with the fixed values in it and no points, and the axes that have to set the rest."""
    origin, recipe = written.layers.origin, replace(written.builder.recipe, axes=written.axes)
    raw = RunBuilder(recipe, written.builder.settings, written.layers.compose, written.code).raw(fixed)
    section = {
        key: value for key, value in raw["sweeper"].items() if key not in _POINTS and value is not None
    }
    section |= {key: None for key in ("repeat",) if raw["sweeper"].get(key, ABSENT) is None}
    if not re.fullmatch(r"\$\{oc\.env:\w+\}", str(section.get("notify"))):  # a URL is a secret
        section.pop("notify", None)
    config = {key: value for key, value in raw.items() if key not in ("sweeper", "hydra")}
    if recipe.passing == "inline" and section.get("command"):
        return config | {"sweeper": section | inline.as_settings(section["command"])}, {}
    if origin.passing == "wandb":
        return _wandb_file(written, config, fixed, not is_listing) | {"sweeper": section}, {}
    own = origin.file.data if origin.file else {}
    hydra = {key: value for key, value in (own.get("hydra") or {}).items() if key not in ("sweeper", "mode")}
    is_app = recipe.passing == "overrides"
    if is_app and origin.place and not written.code.hydra_main:
        section["args"] = hydra_app.THIS_FILE
    if recipe.as_script:  # Optuna's sweeper has put the app's function in the place of its command
        command = list(map(inline.literal, written.layers.command or ())) or tree.get(own, "sweeper.command")
        section = {key: value for key, value in section.items() if key != "entry"} | {"command": command}
    if any(axis.group for axis in varied) or (is_app and not (written.code.hydra_main or origin.place)):
        # It needs the config groups, which stay where they are.
        assert origin.path
        folders = origin.place.folders if origin.place else [origin.path.parent]
        hydra["searchpath"] = [*(f"file://{shown(one)}" for one in folders), *hydra.get("searchpath", ())]
        more = {
            axis.prefix + axis.key: [fixed[axis.key]]
            for axis in written.axes
            if axis.key in fixed and not (axis.key.startswith(("hydra.sweeper", "hydra/sweeper")))
        }
        kept = {key: value for key, value in own.items() if key != "sweeper"}
        if tree.get(raw, "hydra.sweeper.params") or tree.get(raw, "hydra.sweeper.n_trials"):
            hydra["sweeper"] = {"params": None}
        return kept | {"hydra": hydra, "sweeper": section | dict.fromkeys(_inherited(written))}, more
    for key in ("job.chdir", "job.env_set", "callbacks"):
        if value := tree.get(raw["hydra"], key):
            hydra = tree.put(hydra, tuple(key.split(".")), value)
    # With a defaults list, an app is told to compose this file.
    sweepers = [{"override hydra/sweeper": "optuna"}] * recipe.as_script
    lead = {"defaults": [*sweepers, "_self_"]} if is_app or sweepers else {}
    return lead | config | ({"hydra": hydra} if hydra else {}) | {"sweeper": section}, {}


def _inherited(written: Written) -> Iterator[str]:
    """Yield the settings about points that a file of the defaults list gives, and that have to be undone."""
    origins = written.base["hydra"].get("files", {})
    for key in _POINTS:
        setters = (name for one, name in origins.items() if f"{one}.".startswith(f"sweeper.{key}."))
        if any(name != written.layers.source for name in setters):
            yield key


def _wandb_file(written: Written, config: Tree, fixed: Point, keeps_axes: bool) -> Tree:
    """Return the keys of a W&B sweep file. Its own axes stay in W&B's words, which have more distributions."""
    origin, document = written.layers.origin, _for_wandb(config)
    if not keeps_axes or not origin.path:
        return document
    data = files.read(origin.path).data
    document |= _parameter(config, data)
    for axis in (axis for axis in origin.axes if axis.key not in fixed):
        inner = tuple(
            part for name in tree.locate(origin.raw, axis.key) or () for part in ("parameters", name)
        )
        document = tree.put(document, inner, tree.at(data, inner))
    return document | {"method": data["method"]}


def _for_wandb(config: Tree) -> Tree:
    return {"method": "grid", "parameters": {key: _parameter(value, {}) for key, value in config.items()}}


def _parameter(value: Any, form: Tree) -> Tree:
    """Return a fixed parameter of a W&B file, nested as `form` is. W&B has no interpolations to escape."""
    if "parameters" in form:
        return {
            "parameters": {
                key: _parameter(one, form["parameters"].get(key, {})) for key, one in value.items()
            }
        }
    return {"value": map_text(value, lambda text: re.sub(r"(\\*)\1\\\$\{", r"\1${", text))}


def _name(written: Written, document: Tree, axis: Axis) -> str:
    """Return an axis's key with the prefix that it needs in this file."""
    if axis.group or "searchpath" in document.get("hydra", {}):
        return axis.prefix + axis.key
    if written.layers.origin.passing == "wandb" or tree.locate(document, axis.key):
        return axis.key
    return (axis.prefix or "+" * bool(written.builder.settings.entry)) + axis.key


def _with_settings(document: Tree, settings: Tree) -> Tree:
    section = document["sweeper"] | settings
    return document | {"sweeper": {key: value for key, value in section.items() if value is not ABSENT}}


def _with_points(document: Tree, points: list[Point], extend: str | None, more: Tree) -> Tree:
    """Add the points as grids. Runs that were extended go into `include`, since their length cannot be an axis."""
    longer: list[Point] = []
    if key := next((key for key in points[0] if axes.split_prefix(key)[1] == extend), None):
        least = min((one[key] for one in points), key=tree.plain)
        longer = [one for one in points if same(one[key]) != same(least)]
        points = [tree.put(one, (key,), ABSENT) for one in points if same(one[key]) == same(least)]
        name = (
            f"parameters.{extend}.value" if tree.get(document, f"parameters.{extend}.value") else str(extend)
        )
        document = tree.put(document, tree.locate(document, name) or tuple(tree.split(name)), least)
    grids = [grid | more for grid in _as_grid(points)]
    return _with_settings(
        document, {"grid": grids if grids[1:] else grids[0] or ABSENT, "include": longer or ABSENT}
    )


def _shared(points: Sequence[Point]) -> Point:
    """Return the values that all the points have."""
    return {
        key: value
        for key, value in points[0].items()
        if all(key in one and same(one[key]) == same(value) for one in points)
    }


def _as_grid(points: Sequence[Point]) -> list[Tree]:
    """Return few grids that make up the points, by joining those that differ in one key."""
    grids = [{key: [value] for key, value in point.items()} for point in points]
    for key in reversed(dict.fromkeys(key for point in points for key in point)):
        joined: dict[tuple[bool, str], Tree] = {}
        for grid in grids:
            first = joined.setdefault((key in grid, same({k: v for k, v in grid.items() if k != key})), grid)
            if first is not grid and key in grid:
                first[key] += grid[key]
        grids = list(joined.values())
    return grids


def _respelled(point: Point, run: Run) -> Point:
    """Return a point with its numbers spelled as the run's command line has them, such as 1e-3."""
    line = " ".join(run.argv or ())

    def spelled(key: str, value: Any) -> Any:
        if not line or type(plain := tree.plain(value)) not in (int, float, bool):
            return value
        for start in re.finditer(rf"(?<![\w.]){re.escape(key)}[=: ]", line):
            if (text := _NUMBER.match(line, start.end())) and _means(text[0], plain):
                return tree.written(plain, text[0])
        return value

    return {key: spelled(key, value) for key, value in point.items()}


def _means(text: str, value: float) -> bool:
    if isinstance(value, bool) or text.isalpha():
        return text.lower() == str(value).lower()
    return float(text) == value and isinstance(value, int) == text.lstrip("+-").isdecimal()
