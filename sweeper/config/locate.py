"""Finding what the command line names: a file here, a bundled one, or a Hydra app's own."""

import os
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from sweeper.config import files
from sweeper.config.code import Code
from sweeper.config.importers import inline, wandb_file
from sweeper.config.origin import Origin
from sweeper.config.tree import suggest
from sweeper.errors import SweeperError


def bundle_root() -> Path:
    """Where conf/, train/ and tasks/ lie: inside the package in a wheel, and beside it in a checkout."""
    package = Path(__file__).resolve().parent.parent
    return package / "bundle" if (package / "bundle").is_dir() else package.parent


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
    """If the code is a Hydra app: its config file, the command that starts it, and the overrides typed after."""
    code = Code(Path.cwd(), entry, command)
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
    return files.shown(path), list((command or [])[:start]), rest


def for_one_job(command: Sequence[str]) -> list[str]:
    """A Hydra app's command without -m, with which it would leave the run's folder for one of its own."""
    start = inline.own_arguments(command)
    return [*command[:start], *(word for word in command[start:] if word not in ("-m", "--multirun"))]
