"""Finds the config that the command line names: a file here, a bundled one, or a Hydra app's own."""

import os
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from sweeper.config import files
from sweeper.config.importers import Origin, bundle_root, inline, wandb_file
from sweeper.config.tree import suggest
from sweeper.errors import SweeperError
from sweeper.project.user_code import UserCode
from sweeper.store.folder import shown


def from_file(config: str, has_code: bool) -> Origin:
    path, bundled = Path(os.path.expanduser(config)), False
    if not os.path.exists(path):
        offered = {one.relative_to(bundle_root()): one for one in (bundle_root() / "conf").glob("*.yaml")}
        if path not in offered:
            nearby = [
                str(one) for one in (*path.parent.glob("*.y*ml"), *Path().glob("conf*/*.y*ml"), *offered)
            ]
            fix = suggest(config, nearby) or suggest(f"{config}.yml", nearby, "Name a YAML config.")
            if shutil.which(config) and not os.path.exists(f"{config}.yaml"):
                fix = f"A command goes after --, as in: sweeper run -- {config} ..."
            raise SweeperError(f"There is no file {config}. {fix}")
        path, bundled = offered[path], True
    if not path.is_file():
        raise SweeperError(f"{config} is not a file. Name a YAML config, such as conf/ddd.yaml.")
    if path.suffix in (".py", ".sh"):
        program = "python" if path.suffix == ".py" else "bash"
        raise SweeperError(
            f"{config} is a script, not a config. Write: sweeper run -- {program} {config} ..."
        )
    file = files.read(path)
    if wandb_file.is_one(file.data):
        return wandb_file.read(path, file, has_code)
    origin = Origin(config if bundled else file.name, path.stem, path, file, bundled=bundled)
    if bundled:
        origin.notes.append(
            f"There is no {config} here, so this is the bundled copy. To edit it: sweeper init"
        )
    return origin


def apps_own(entry: str | None, command: Sequence[str] | None) -> tuple[str, list[str], list[str]] | None:
    """Return a Hydra app's config file, its command and the overrides typed after that, or None for other code."""
    code = UserCode(Path.cwd(), entry, command)
    if not (code.main and (main := code.hydra_main)):
        return None
    start = inline.own_arguments(command or [])
    rest, words = [], iter((command or [])[start:])
    for word in words:
        flag, _, value = word.partition("=")
        if flag in ("-cn", "--config-name"):
            main = replace(main, name=value or next(words, None))
        elif flag in ("-cp", "--config-path"):
            main = replace(main, folder=code.main.parent / (value or next(words, "")))
        else:
            rest.append(word)
    path = Path(f"{main.config}.yaml")
    if not (main.config and path.is_file()) or any(word.startswith("-") for word in rest):
        return None
    return shown(path), list((command or [])[:start]), rest


def for_one_job(command: Sequence[str]) -> list[str]:
    """Drop -m from a Hydra app's command. With it, the app would leave the run's folder for one of its own."""
    start = inline.own_arguments(command)
    return [*command[:start], *(word for word in command[start:] if word not in ("-m", "--multirun"))]
