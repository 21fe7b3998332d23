"""Takes a sweep's points from the best runs of another sweep, which are its sources."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sweeper.config import tree
from sweeper.config.expanding import axes, points, unions
from sweeper.config.expanding.axes import Axis
from sweeper.config.expanding.points import SOURCE, Point
from sweeper.config.reading import section
from sweeper.config.reading.layers import Layers
from sweeper.config.tree import ABSENT, Tree
from sweeper.errors import SweeperError
from sweeper.model import Run, Sweep, map_text

_GRID_SETTINGS = ("search", "early_stop", "zip", "exclude", "include")


@dataclass(frozen=True)
class Sources:
    """Holds what a sweep takes from another one."""

    runs: dict[str, Run]  # by a name that changes when a run is trained further or again
    config: Path  # the other sweep's config file
    overrides: Sequence[str]  # that the other sweep was run with
    repeat: str | None
    axes: Sequence[str] = ()  # the other sweep's, of which a run of a search over several grids has only some

    @property
    def labels(self) -> list[str]:
        return list(dict.fromkeys([*next(iter(self.runs.values())).params, *self.axes]))


@dataclass(frozen=True)
class Own:
    """Holds a sweep's own config and axes, before they become points."""

    layers: Layers
    base: Tree
    shared: list[Axis]
    grids: list[list[Axis]]
    typed: list[Axis]

    def without(self, *settings: str) -> "Own":
        edits = [Axis(f"sweeper.{name}", [None], self.layers.source) for name in settings]
        layers = replace(self.layers, edits=[*self.layers.edits, *edits])
        return replace(self, layers=layers, base=section.edited(self.base, edits, layers.source))

    @property
    def written(self) -> list[Axis]:
        """Return the axes that were not typed as overrides, with a list of grids as one."""
        return points.overridden([*self.shared, *unions.together([a for one in self.grids for a in one])])


def taken(own: Own, sources: Sources) -> tuple[Own, list[Axis], dict[str, Point]]:
    """Return what is left of the sweep's own axes, the axes that the sources set, and each source's point."""
    origin, inherited = own.layers.origin, []
    if origin.path and origin.path.resolve() == sources.config:
        # The config's own grid is the one that the sources came from.
        earlier = (axes.parse(text, f"{origin.source}: the first sweep") for text in sources.overrides)
        first = [own.layers.placed(axis) for axis in earlier if not section.is_ours(axis)]
        every = points.overridden([*own.written, *first])
        inherited = [axis for axis in every if axis.key in sources.labels]
        left = [axis for axis in every if axis.key not in sources.labels]
        own = replace(own.without(*_GRID_SETTINGS), shared=left, grids=[[]])
    elif own.base["sweeper"].get("search") is not None:
        raise SweeperError(
            f"{origin.source}: a sweep that takes its points from another cannot be a search. List its own "
            "axes' values, and drop the search with ~sweeper.search."
        )
    elif not origin.path and not origin.holes and own.layers.entry:
        own = _with_their_config(own, sources)
    settled = {*(axis.key for axis in (*own.written, *own.typed)), *origin.holes.values()}
    known = {axis.key: axis for axis in inherited}
    for key in sources.labels:
        axis = own.layers.placed(
            Axis(key, [run.params.get(key) for run in sources.runs.values()], origin.source)
        )
        in_option = any(one.group and key.startswith(f"{one.key}.") for one in known.values())
        if key not in known and (has(own.base, axis) or in_option):
            known[key] = axis
    inherited = [replace(axis, swept=False) for key, axis in known.items() if key not in settled]
    if not origin.path:
        inherited = []  # a typed command has only the values that were typed
    return own, inherited, {name: pins(run, inherited) | {SOURCE: name} for name, run in sources.runs.items()}


def crossed(source: str, starts: dict[str, Point], own: list[Point]) -> list[Point]:
    """Return each of the sweep's own points once for each source, or as they are if it has none."""
    if len(starts) * len(own) > axes.MAX_RUNS:
        raise SweeperError(
            f"{source}: {len(own):,} points for each of {len(starts):,} runs are over the limit of "
            f"{axes.MAX_RUNS:,} runs. Lower --top, or shorten an axis."
        )
    return [start | point for start in starts.values() for point in own] if starts else own


def _with_their_config(own: Own, sources: Sources) -> Own:
    """Give an entry that has no config of its own that of its source."""
    first, *others = (run.config for run in sources.runs.values())
    shared = [
        key
        for key in first
        if all(key in one for one in others) and tree.FROM_SOURCE.fullmatch(f"${{from:{key}}}")
    ]
    raw = {key: f"${{from:{key}}}" for key in shared}
    layers = replace(own.layers, origin=replace(own.layers.origin, raw=raw | own.layers.origin.raw))
    return replace(own, layers=layers, base=raw | own.base)


def has(base: Tree, axis: Axis) -> bool:
    """Return whether the config has the axis's key, or has chosen an option of its group."""
    if axis.group:
        return axis.key in base["hydra"].get("runtime", {}).get("choices", {})
    return tree.locate(base, axis.key) is not None


def pins(run: Run, among: Sequence[Axis]) -> Point:
    """Return the point that gives these axes the values that they had in a run, spelled as the axes spell them."""
    point: Point = {}
    for axis in (axis for axis in among if axis.key in run.params):
        value = run.params.get(axis.key)
        if value is not None if axis.group else tree.locate(run.config, axis.key) is not None:
            own = (one for one in axis.values if points.same(one) == points.same(value))
            point[axis.key] = next(own, map_text(value, tree.literal))
    return point


def labelled(sweep: Sweep, sources: Sources, groups: set[str], states_repeat: bool) -> Sweep:
    """Return the sweep with its sources' labels. One for a key to which it gives its own value is `from.KEY`."""

    def theirs(run: Run) -> dict[str, Any]:
        return sources.runs[run.identity["from"]].params

    def differs(key: str) -> bool:
        own = ((tree.get(run.config, key, ABSENT), theirs(run).get(key)) for run in sweep.runs)
        return key not in groups and any(
            one is not ABSENT and other is not None and points.same(one) != points.same(other)
            for one, other in own
        )

    fixed = [key for key in sources.labels if key not in sweep.axes and differs(key)]
    names = {key: f"from.{key}" if key in (*sweep.axes, *fixed) else key for key in sources.labels}
    runs = [
        replace(
            run,
            params={names[key]: value for key, value in theirs(run).items()}
            | {key: tree.get(run.config, key) for key in fixed}
            | run.params,
        )
        for run in sweep.runs
    ]
    settings = sweep.settings
    varies_repeat = len({points.same(run.params.get(settings.repeat or "")) for run in sweep.runs}) > 1
    if sources.repeat in names and not states_repeat and not varies_repeat:
        settings = settings.model_copy(update={"repeat": names[sources.repeat]})
    return replace(
        sweep,
        runs=tuple(runs),
        axes=tuple(dict.fromkeys(key for run in runs for key in run.params)),
        settings=settings,
    )
