"""Finds the config that the command line names: a file here, or a bundled one."""

import os
import shutil
from dataclasses import replace
from pathlib import Path

from sweeper.config import tree
from sweeper.config.importers import Origin, bundle_root, hydra_app, inline, wandb_file
from sweeper.config.importers.hydra_command import Place
from sweeper.config.reading import files
from sweeper.config.tree import suggest
from sweeper.errors import SweeperError
from sweeper.formatting import listed
from sweeper.store.folder import Folder


def from_file(config: str, has_code: bool) -> Origin:
    path, bundled = Path(os.path.expanduser(config)), False
    if not os.path.exists(path):
        offered = {one.relative_to(bundle_root()): one for one in (bundle_root() / "conf").glob("*.yaml")}
        if path not in offered:
            nearby = [
                str(one) for one in (*path.parent.glob("*.y*ml"), *Path().glob("conf*/*.y*ml"), *offered)
            ]
            sweeps = [folder.name for folder in Folder.here()]
            others = f", or one of the sweeps here: {listed(sweeps, 10)}" if sweeps else ""
            fix = suggest(config, [*nearby, *sweeps])
            fix = fix or suggest(f"{config}.yml", nearby, f"Name a YAML config{others}.")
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
    if tree.get(file.data, "sweeper.args") == hydra_app.THIS_FILE:
        file = replace(file, data=tree.put(file.data, ("sweeper", "args"), "hydra"))
        place, flags = Place([path.resolve().parent], path.stem), hydra_app.config_flags(path, Path.cwd())
        return Origin(file.name, path.stem, path, file, primary=True, place=place, flags=flags)
    origin = Origin(config if bundled else file.name, path.stem, path, file, bundled=bundled)
    if bundled:
        origin.notes.append(
            f"There is no {config} here, so this is the bundled copy. To edit it: sweeper init"
        )
    return origin
