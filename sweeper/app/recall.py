"""Finds the sweep that a name stands for, and what it was last run with."""

import os
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from sweeper.config import bundle_root
from sweeper.config.expanding import axes
from sweeper.config.expanding.builder import Recipe
from sweeper.config.importers import inline
from sweeper.errors import SweeperError
from sweeper.model import Invocation, Sweep
from sweeper.store import grids, schema
from sweeper.store.folder import SWEEPS, Folder, shown
from sweeper.store.jsonl import Record

REHEARSAL = "-rehearsal"


@dataclass(frozen=True)
class Recalled:
    folder: Folder
    grid: Record  # its newest
    cwd: Path  # where it was typed, as that folder is called now
    invocation: Invocation
    is_renamed: bool = False  # an override now gives it another name, and so another folder

    @property
    def follow_up(self) -> tuple[int | None, list[str]]:
        """Return the `--top` that it was last run with, and the overrides that went with that."""
        top = self.grid.get("top") or {}
        return top.get("count"), top.get("overrides", [])

    @property
    def lacks_config(self) -> bool:
        return self.invocation.config is not None and not _has_config(self.cwd, self.invocation.config)


def named(word: str) -> Folder | None:
    """Return the sweep that the first word of `run` names, or None if it is for a config.

    A file comes first, unless it is a program, which a typed sweep is named after.
    """
    if os.path.isfile(path := os.path.expanduser(word)) and not os.access(path, os.X_OK):
        return None
    if folder := Folder.look_up(word):
        return folder
    if rehearsal := Folder.look_up(f"{word}{REHEARSAL}"):
        raise SweeperError(
            f"{word} has only been rehearsed. To go on with that: sweeper run {rehearsal.name}\n"
            "For the real sweep, give its config or its command once."
        )
    return None


def recall(folder: Folder) -> Recalled:
    """Return what a folder records. For one of an earlier release, that is the first of its `guesses`."""
    grid = grids.newest(folder)
    if grid.get("bench"):
        raise SweeperError(f"{folder.name} belongs to a bench. Name the sweep that it was made for.")
    if record := grid.get("invocation"):
        invocation = schema.known(Invocation, record, schema.INVOCATION)
    else:
        invocation = next(guesses(folder))
    way = grid.get("cwd_from_folder") or (None if grid.get("bundled") else grid.get("root_from_folder"))
    return Recalled(folder, grid, _project(folder, invocation, way), invocation)


def _project(folder: Folder, invocation: Invocation, way: str | None) -> Path:
    """Return the directory that the sweep was run from. It may have been moved or copied, with the folder or alone."""
    place, then = folder.path.resolve(), Path(invocation.cwd)
    beside = Path(os.path.normpath(place / (way or "../..")))
    places = [beside, then] if place.is_relative_to(beside) else [then, beside]
    command = invocation.command or [""]
    script = command[: inline.own_arguments(command)][-1]
    module = invocation.entry and f"{invocation.entry.partition(':')[0].replace('.', '/')}.py"
    for name in filter(None, (invocation.config, script, module)):
        if not os.path.isabs(name):
            for one in (*places, Path.cwd()):
                if os.path.isfile(one / name):
                    return one
    if found := next(filter(os.path.isdir, (then, beside)), None):
        return found
    raise SweeperError(f"The project of {folder.name} is no longer in {then}. Run this where it is now.")


def _has_config(cwd: Path, config: str) -> bool:
    return os.path.isfile(cwd / config) or os.path.isfile(bundle_root() / config)


def missing_config(recalled: Recalled) -> SweeperError:
    name, config = shlex.quote(recalled.folder.name), shown(recalled.cwd / str(recalled.invocation.config))
    return SweeperError(
        f"{recalled.folder.name} was run with {config}, which is gone.\n"
        f"If it has moved, name it once: sweeper run CONFIG --dir {shlex.quote(shown(recalled.folder.path))}\n"
        f"To write it again from the folder: sweeper export {name} > {shlex.quote(config)}"
    )


def check_still_its_own(recalled: Recalled, sweep: Sweep) -> None:
    """Raise if the config has since been given another name and run under it, as for the next experiment."""
    then, name = recalled.grid["name"].removesuffix(REHEARSAL), shlex.quote(recalled.folder.name)
    other = Folder(recalled.cwd / SWEEPS / sweep.name)
    is_other = other.exists() and other.path.resolve() != recalled.folder.path.resolve()
    if is_other and sweep.name.removesuffix(REHEARSAL) != then:
        raise SweeperError(
            f"{sweep.source} now describes {sweep.name}, which is another sweep.\n"
            f"To go on with {name} as it was, run the file from: sweeper export {name} > FILE\n"
            f"To give it today's config: sweeper run {name} {shlex.quote(f'sweeper.name={then}')}"
        )


def merged(earlier: Sequence[str], added: Sequence[str], command: Sequence[str]) -> list[str]:
    """Return the earlier overrides with the added ones, which win. Those that a Hydra app's `command` has must stay."""
    found = list(earlier)
    for text in added:
        related = [at for at, one in enumerate(found) if _overlap(one, text)]
        last = found[related[-1]] if related else ""
        is_merged = "={" in text  # as dicts are
        is_replaced = last.partition("=")[0] == text.partition("=")[0] and not is_merged
        if last == text or (is_replaced and last not in command):
            found[related[-1]] = text
        else:
            found.append(text)
    return found


def beside(overrides: Sequence[str], command: Sequence[str]) -> list[str]:
    """Return the overrides to type before a Hydra app's command. Its own would come last, and undo any later one."""

    def is_followed(at: int) -> bool:
        later = (one for one in overrides[at + 1 :] if one not in command)
        return any(_overlap(overrides[at], one) for one in later)

    return [one for at, one in enumerate(overrides) if one not in command or is_followed(at)]


def _overlap(first: str, second: str) -> bool:
    return sets(first, _key(second)) or sets(second, _key(first))


def settings_in(overrides: Sequence[str]) -> list[str]:
    return [one for one in overrides if sets(one, "sweeper")]


def sets(override: str, key: str) -> bool:
    """Say whether an override is of this key, or of one within it."""
    return f"{_key(override)}.".startswith(f"{key}.")


def _key(override: str) -> str:
    return axes.split_prefix(override.partition("=")[0])[1]


def before_follow_ups(folder: Folder) -> Record:
    """Return the newest grid that `--top` has not added to."""
    saved = map(grids.read, reversed(grids.paths(folder)))
    return next((grid for grid in saved if not grid.get("top")), None) or grids.newest(folder)


def guesses(folder: Folder) -> Iterator[Invocation]:
    """Yield what a sweep may have been run with, if its release did not record that. Only its ids can tell which."""
    grid = before_follow_ups(folder)
    settings, bare = grid["settings"], Invocation(grid["root"])
    capped = any(note.startswith("Only the first") for note in grid.get("notes", ()))
    count = len(grid["runs"]) if capped else (settings.get("search") or {}).get("runs")
    for guess in (replace(bare, count=one) for one in dict.fromkeys([None, count])):
        if grid["source"] == inline.SOURCE:
            yield replace(guess, entry=settings["entry"], command=settings["command"] and _typed(grid))
        else:
            yield (in_file := replace(guess, config=grid["source"]))
            yield replace(in_file, entry=settings["entry"], command=settings["command"])


def _typed(grid: Record) -> list[str]:
    """Return a typed command with its values put back, as its runs or its search have them."""
    command = grid["settings"]["command"]
    holes = inline.holes(command)
    if grid.get("recipe"):
        recipe = Recipe.restore(grid["recipe"]["recipe"])
        values = {axis.key: [axes.expression(axis)] for axis in recipe.axes if axis.law}
        values |= {axis.key: list(map(inline.as_typed, axis.values)) for axis in recipe.axes if not axis.law}
        raw = next(iter(recipe.composed.values()))
        values = {key: [inline.as_typed(raw.get(key))] for key in holes.values()} | values
    else:
        passed = [inline.passed(command, run["argv"]) for run in grid["runs"]]
        texts = {key: dict.fromkeys(one.get(key, "") for one in passed) for key in holes.values()}
        values = {key: list(map(inline.as_typed, own)) for key, own in texts.items()}
    return inline.filled(
        command, lambda key, is_marked: ("choice({})" if is_marked else "{}").format(",".join(values[key]))
    )
