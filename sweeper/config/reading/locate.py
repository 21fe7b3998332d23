"""Finds the config that the command line names: a file here, or a bundled one."""

import os
import shutil
from pathlib import Path

from sweeper.config.importers import Origin, bundle_root, inline, wandb_file
from sweeper.config.reading import files
from sweeper.config.tree import suggest
from sweeper.errors import SweeperError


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
    if inline.is_in_file(file.data):
        return inline.from_file(path, file)
    if wandb_file.is_one(file.data):
        return wandb_file.read(path, file, has_code)
    origin = Origin(config if bundled else file.name, path.stem, path, file, bundled=bundled)
    if bundled:
        origin.notes.append(
            f"There is no {config} here, so this is the bundled copy. To edit it: sweeper init"
        )
    return origin
