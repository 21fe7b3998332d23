"""Turns files and overrides into a validated sweep whose runs have ids. Nothing here writes to the disk."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from sweeper.config import identity, locate, variables
from sweeper.config.importers import Origin, bundle_root, inline
from sweeper.config.load import load
from sweeper.config.searches import SearchSpace
from sweeper.config.section import validated
from sweeper.errors import SweeperError
from sweeper.model import Run, Sweep
from sweeper.project.user_code import UserCode
from sweeper.store.placeholders import Redactor

__all__ = ["SearchSpace", "bundle_root", "check_continuity", "load_sweep"]


def load_sweep(
    config: str | None,
    overrides: Sequence[str],
    *,
    rehearse: bool = False,
    entry: str | None = None,
    command: Sequence[str] | None = None,
    count: int | None = None,
) -> Sweep:
    """Return the sweep that a command line names. `entry` is --entry, `command` follows `--`, `count` is --count."""
    if config and ("=" in config or config.startswith("~sweeper")) and not os.path.exists(config):
        overrides, config = [config, *overrides], None
    if config is None and (late := [one for one in overrides if "=" not in one and os.path.isfile(one)]):
        raise SweeperError(f"The config comes before the overrides. Write: sweeper run {late[0]} key=value")
    try:
        return _load(config, overrides, rehearse, entry, command or None, count)
    except SweeperError as error:
        hidden = Redactor(variables.typed_secrets(str(error)), os.environ)
        raise SweeperError(hidden.text(str(error))) from None


def _load(
    config: str | None,
    overrides: Sequence[str],
    rehearse: bool,
    entry: str | None,
    command: Sequence[str] | None,
    count: int | None,
) -> Sweep:
    if entry and command:
        raise SweeperError("Both --entry and a command after -- say what to run. Keep one.")
    entry = validated({"entry": entry}, lambda key: "--entry").entry
    if command and UserCode(Path.cwd(), None, command).hydra_main:
        command = locate.for_one_job(command)
    if config is not None:
        origin = locate.from_file(config, has_code=bool(entry or command))
    elif found := locate.apps_own(entry, command):
        origin = replace(locate.from_file(found[0], has_code=True), primary=True)
        command, overrides = found[1] or None, [*overrides, *found[2]]
    elif command:
        origin, command = inline.read(command), None
    elif entry:
        origin = Origin(inline.SOURCE, entry.partition(":")[0], raw={"hydra": {}}, passing="inline")
    else:
        raise SweeperError(
            "Name a config, as in: sweeper run conf/ddd.yaml\n"
            "or a command, as in: sweeper run -- python train.py --lr=1e-3,1e-4"
        )
    return load(origin, [variables.by_name(one) for one in overrides], entry, command, rehearse, count)


def check_continuity(sweep: Sweep, earlier: Sequence[Run], before: Mapping[str, Any] | None = None) -> None:
    """Raise if an edit that may mean nothing would give new ids to all the finished runs, `earlier`.

    `before` holds the settings that the folder last ran with.
    """
    runs = list(sweep.runs)
    if sweep.recipe:
        runs += filter(None, map(SearchSpace(sweep).like, earlier))
    identity.check(sweep, runs, earlier, before or {})
