"""Turns files and overrides into a validated sweep whose runs have ids. Nothing here writes to the disk."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from sweeper.config import identity
from sweeper.config.checking.late_values import check_late_values
from sweeper.config.checking.pinning import check_pinning
from sweeper.config.expanding.axes import as_hydra
from sweeper.config.expanding.searches import SearchSpace
from sweeper.config.expanding.sources import Sources
from sweeper.config.expanding.top import Top, joined
from sweeper.config.identity import keep_ids
from sweeper.config.importers import Origin, bundle_root, hydra_app, inline
from sweeper.config.load import Past, load
from sweeper.config.reading import apps, locate, notify_urls, variables
from sweeper.config.reading.section import validated
from sweeper.errors import SweeperError
from sweeper.model import Run, Sweep, map_text
from sweeper.project import interpreter
from sweeper.project.user_code import UserCode
from sweeper.store.literals import escape
from sweeper.store.placeholders import Redactor

__all__ = [
    "Past",
    "SearchSpace",
    "Sources",
    "Top",
    "as_override",
    "bundle_root",
    "check_continuity",
    "check_late_values",
    "check_pinning",
    "joined",
    "keep_ids",
    "load_sweep",
]


def load_sweep(
    config: str | None,
    overrides: Sequence[str],
    *,
    rehearse: bool = False,
    entry: str | None = None,
    command: Sequence[str] | None = None,
    count: int | None = None,
    past: Past | None = None,
    slurm: bool = False,
) -> Sweep:
    """Return the sweep that a command line names. `entry` is --entry, `command` follows `--`, `count` is --count."""
    if config and ("=" in config or config.startswith("~sweeper")) and not os.path.exists(config):
        overrides, config = [config, *overrides], None
    if config is None and (late := [one for one in overrides if "=" not in one and os.path.isfile(one)]):
        raise SweeperError(f"The config comes before the overrides. Write: sweeper run {late[0]} key=value")
    try:
        return _load(config, overrides, rehearse, entry, command or None, count, past or Past(), slurm)
    except SweeperError as error:
        raise type(error)(_hidden(notify_urls.hidden(str(error), [*overrides, *(command or ())]))) from None


def _load(
    config: str | None,
    overrides: Sequence[str],
    rehearse: bool,
    entry: str | None,
    command: Sequence[str] | None,
    count: int | None,
    past: Past,
    slurm: bool,
) -> Sweep:
    if entry and command:
        raise SweeperError("Both --entry and a command after -- say what to run. Keep one.")
    entry = validated({"entry": entry}, lambda key: "--entry").entry
    overrides = [variables.by_name(notify_urls.quoted(one)) for one in overrides]
    typed = command
    if command and UserCode(Path.cwd(), None, command).hydra_main:
        command = apps.without_multirun(command)

    def loaded(origin: Origin, given: Sequence[str], command: Sequence[str] | None) -> Sweep:
        return load(origin, given, entry, command, rehearse, count, past, slurm)

    def as_typed(*notes: str, in_command: Sequence[str] = ()) -> Sweep:
        if command:
            origin = inline.read(command)
        else:
            origin = Origin(inline.SOURCE, str(entry).partition(":")[0], raw={"hydra": {}}, passing="inline")
        return loaded(replace(origin, notes=[*notes, *origin.notes]), _without(overrides, in_command), None)

    if config is not None:
        origin = locate.from_file(config, has_code=bool(entry or command))
        if command and typed and len(command) < len(typed):
            origin.notes.append(
                f"The app gets no -m: the axes are those of {config} and of the overrides before --."
            )
        return loaded(origin, overrides, command)
    if not (entry or command):
        raise SweeperError(
            "Name a config, as in: sweeper run conf/ddd.yaml\n"
            "or a command, as in: sweeper run -- python train.py --lr=1e-3,1e-4"
        )
    named = [one.partition("=")[2] for one in overrides if one.lstrip("+").startswith("sweeper.python=")]
    python = interpreter.chosen(
        named[-1].strip("'\"") if named and named[-1] != "null" else None, Path.cwd(), inline.SOURCE
    )
    try:
        app = apps.find(entry, typed, python)
    except apps.Unknown as unknown:
        return as_typed(apps.unknown_note(command or (), _hidden(str(unknown))))
    if app is None:
        return as_typed()
    may_be_typed = app.asked and bool(command or (app.origin.place and not app.origin.place.file))
    # A sweep that is run by its name has the app's overrides among its own already, before any that replace them.
    its_own = [variables.by_name(one) for one in app.overrides]
    try:
        sweep = loaded(app.origin, [*overrides, *_without(its_own, overrides)], app.command)
    except SweeperError as error:
        is_final = isinstance(error, hydra_app.UnsupportedSweeper) and not app.is_optional
        if is_final or not may_be_typed or past.top:
            raise
        # The app may still compose it, with resolvers or structured configs that only its own process has.
        reason = _hidden(str(error)).partition("\n")[0].rstrip(".")
        return as_typed(apps.unknown_note(command or (), reason), in_command=its_own)
    if may_be_typed:
        with suppress(SweeperError):
            plain = as_typed(in_command=its_own)
            if app.is_optional and len(plain.runs) == len(sweep.runs):
                return plain
            sweep = identity.with_typed_ids(sweep, plain)
    return sweep


def _without(words: Sequence[str], others: Sequence[str]) -> list[str]:
    """Return the words, less the first occurrence of each of the others."""
    left = list(words)
    for word in others:
        if word in left:
            left.remove(word)
    return left


def as_override(key: str, value: str | int) -> str:
    """Return the override that gives a key exactly this value."""
    return f"{key}={as_hydra(map_text(value, escape))}"


def _hidden(text: str) -> str:
    return Redactor(variables.typed_secrets(text), os.environ).text(text)


def check_continuity(sweep: Sweep, earlier: Sequence[Run], before: Mapping[str, Any] | None = None) -> None:
    """Raise if an edit that may mean nothing would give new ids to all the finished runs, `earlier`.

    `before` holds the settings that the folder last ran with.
    """
    runs = list(sweep.runs)
    if sweep.recipe:
        runs += filter(None, map(SearchSpace(sweep).like, earlier))
    identity.check(sweep, runs, earlier, before or {})
