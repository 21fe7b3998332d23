"""Applies overrides to the best configs of a sweep only, and joins the runs that this gives to its others."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from sweeper.config import identity, tree
from sweeper.config.expanding import axes, points, sources
from sweeper.config.expanding.axes import MAX_RUNS, Axis
from sweeper.config.expanding.builder import RunBuilder
from sweeper.config.expanding.points import Point, Space, same
from sweeper.config.expanding.sources import Own
from sweeper.errors import SweeperError
from sweeper.model import Run, Sweep
from sweeper.nested import flatten


@dataclass(frozen=True)
class Top:
    """Holds the runs of a sweep's best configs, and how the sweep was run."""

    runs: Sequence[Run]
    overrides: Sequence[str]  # the sweep's own, which still hold
    edited: Sequence[str] = ()  # those of its axes that are there only because the config was edited
    seeds: int | None = None  # how many of the repeat axis's values a config is meant to get; None is all
    axes: Sequence[str] = ()  # the sweep's, of which a run of a search over several grids has only some

    def new(self, overrides: Sequence[str], where: str) -> list[str]:
        """Return the overrides, without the sweep's own if they were typed again."""

        def meaning(text: str) -> tuple[Any, ...]:
            axis = axes.parse(text, where)
            return axis.prefix == "~", axis.key, same(axis.values), axis.law, axis.glob

        own = [meaning(text) for text in self.overrides]
        return [text for text in overrides if meaning(text) not in own]


class Around:
    """Lists the points that `new` overrides make of the best runs. `own.typed` holds only the sweep's own."""

    def __init__(self, top: Top, own: Own, new: Sequence[Axis], of_sources: dict[str, Point]) -> None:
        self._top, self._source, self._new = top, own.layers.source, [axis.key for axis in new]
        labels = dict.fromkeys([*top.runs[0].params, *(top.axes if len(own.grids) > 1 else ())])
        held = [key for key in labels if key not in top.edited]
        before = points.overridden([*own.written, *own.typed])
        before += filter(None, (_axis(own, key, top.runs) for key in held if key not in _keys(before)))
        merged = points.overridden([*before, *new])
        self.free = [axis for axis in merged if axis.key in self._new or axis.key not in held]
        self.axes = [replace(axis, swept=axis.swept or axis.key in self._new) for axis in merged]

        pinned = [axis for axis in before if axis.key in held and axis.prefix != "~"]
        first = {axis.key: axis.values[0] for axis in before if axis.values and axis.key not in held}
        self._unchanged = [
            first | self._from(run, of_sources) | sources.pins(run, pinned) for run in top.runs
        ]
        self._parents: list[Run] = []
        self.points = self._listed(own, before, pinned)

    def _from(self, run: Run, of_sources: dict[str, Point]) -> Point:
        if (name := run.identity.get("from")) is None:
            return {}
        if name not in of_sources:
            raise SweeperError(
                f"{self._source}: run {run.label} began from a run that is no longer among its sweep's best, "
                "or has been trained further. Run this sweep without --top first."
            )
        return of_sources[name]

    def _listed(self, own: Own, before: list[Axis], pinned: list[Axis]) -> list[Point]:
        section = own.base["sweeper"]
        shape = own.layers.validated({key: section.get(key) for key in ("zip", "exclude")}, own.base)
        space = Space(self._source, self.free, before, {"zip": shape.zip, "exclude": shape.exclude})
        repeat = next((axis for axis in pinned if axis.key == section.get("repeat", "seed")), None)
        seeds = (
            [{repeat.key: one} for one in repeat.values[: self._top.seeds]] if repeat and repeat.swept else []
        )
        starts: dict[str, tuple[Run, Point]] = {}
        for seed, (run, point) in itertools.product(
            [{}, *seeds], zip(self._top.runs, self._unchanged, strict=True)
        ):
            kept = {key: value for key, value in (point | seed).items() if key not in _keys(self.free)}
            starts.setdefault(same(kept), (run, kept))
        changes = space.points()
        if len(starts) * len(changes) > MAX_RUNS:
            raise SweeperError(
                f"{self._source}: these overrides make over {MAX_RUNS:,} runs. Shorten an axis."
            )
        listed = []
        for (run, start), change in itertools.product(starts.values(), changes):
            if not points.excluded(start | change, space.exclusions):
                listed.append(start | change)
                self._parents.append(run)
        if not listed:
            raise SweeperError(
                f"{self._source}: sweeper.exclude drops every point that these overrides make."
            )
        return listed

    def finished(self, sweep: Sweep, builder: RunBuilder, overrides: Sequence[str]) -> Sweep:
        """Return the sweep of these points, with what `joined` needs in its `top`."""
        runs: dict[str, Run] = {}
        shown = [key for key in _keys(self.free) if key in builder.recipe.params]
        for number, (parent, point) in enumerate(zip(self._parents, self.points, strict=True)):
            run = builder.run(point, number)
            own = {key: value for key, value in run.params.items() if key in parent.params or key in shown}
            held = {key: value for key, value in parent.params.items() if key not in self._top.edited}
            runs.setdefault(run.id, replace(run, params=held | own))
        edited: dict[str, str] = {}
        for old, point in zip(self._top.runs, self._unchanged, strict=True):
            again = builder.run(point, 0)
            edited |= self._edits(old, again, builder.raw(point), sweep.settings.identity.extend)
        # The other runs had the config's own choice of each group that is an axis only now.
        options = {axis.key: again.params[axis.key] for axis in self.axes if axis.group and axis.key in shown}
        keys = [key for key in (*self._top.edited, *edited) if key not in self._new]
        notes = [
            f"Changed since the best runs were made, and taken as an override: {'; '.join(edited.values())}."
        ]
        record = {"overrides": list(overrides), "edited": list(dict.fromkeys(keys)), "options": options}
        metric = sweep.settings.metric and sweep.settings.metric.model_copy(update={"target": None})
        return replace(
            sweep,
            settings=sweep.settings.model_copy(update={"metric": metric}),
            runs=tuple(runs.values()),
            top=record,
            notes=(*sweep.notes, *(notes if edited else ())),
        )

    def _edits(self, old: Run, again: Run, raw: tree.Tree, extend: str | None) -> dict[str, str]:
        """Return the keys in which the config now differs from what it was for a run, each with both values."""
        if again.identity["of"] != old.identity.get("of"):
            raise SweeperError(
                f"{self._source}: the best runs were made with another command, entry, identity.version or "
                "identity.files, so new ones could not be ranked with them. Put that back, and give what is to "
                "change as key=value before any --. Or run the whole sweep again, without --top."
            )
        then, now = flatten(identity.view_of(old)), flatten(identity.view_of(again))
        if extend and (again.extent or 0) > (old.extent or 0):
            then[extend], now[extend] = old.extent, again.extent
        keys = [key for key in then | now if same(then.get(key)) != same(now.get(key))]
        written = [key for key in keys if "${" not in str(tree.get(raw, key))]
        return {
            key: f"{key} is {now.get(key)}, and was {then.get(key)}"
            for key in written or keys
            if key not in _keys(self.free)
        }


def _keys(among: Sequence[Axis]) -> list[str]:
    return [axis.key for axis in among]


def _axis(own: Own, key: str, runs: Sequence[Run]) -> Axis | None:
    """Return an axis for a label that the grid lacks, such as one from `include`. It is None if it sets nothing."""
    axis = own.layers.placed(Axis(key, [run.params.get(key) for run in runs], own.layers.source))
    if not axis.group and not any(tree.locate(run.config, key) for run in runs):
        return None
    return replace(axis, values=[], prefix="" if sources.has(own.base, axis) else "+" if axis.group else "++")


def joined(sweep: Sweep, others: Sequence[Run]) -> Sweep:
    """Return the sweep with the folder's other runs in it too, and an axis for whatever tells any two apart."""
    assert sweep.top
    record, rules = dict(sweep.top), sweep.settings.identity
    options = record.pop("options")
    runs = {run.id: run for run in others}
    for run in sweep.runs:
        if run.id not in runs or (run.extent or 0) >= (runs[run.id].extent or 0):
            runs[run.id] = run
    old = list(dict.fromkeys(key for run in others for key in run.params))
    new = [
        *(key for run in sweep.runs for key in run.params),
        *record["edited"],
        *filter(None, [rules.extend]),
    ]

    def value(run: Run, key: str) -> Any:
        if key in run.params and key != rules.extend:
            return run.params[key]
        return options[key] if key in options else tree.get(run.config_and_env, key)

    def tells_apart(key: str) -> bool:
        is_ignored = any(f"{key}.".startswith(f"{one}.") for one in rules.ignore)
        return not is_ignored and len({same(value(run, key)) for run in runs.values()}) > 1

    keys = list(dict.fromkeys([*old, *filter(tells_apart, dict.fromkeys(new))]))
    everywhere = {key for key in keys if all(key in run.params for run in others) or key not in old}
    shown = (
        replace(run, params={key: value(run, key) for key in keys if key in everywhere or key in run.params})
        for run in runs.values()
    )
    return replace(sweep, runs=tuple(shown), axes=tuple(keys), top=record)
