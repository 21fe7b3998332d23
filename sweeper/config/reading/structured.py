"""Fills Hydra's ConfigStore with the structured configs that the user's code stores as it is imported."""

import contextlib
import importlib
import json
import os
import re
import sys

from hydra.core.config_store import ConfigStore

from sweeper import processes
from sweeper.errors import SweeperError
from sweeper.project import interpreter
from sweeper.project.user_code import UserCode
from sweeper.store.folder import shown

_PATIENCE_S = 300
_EXPORT = """
import importlib, json, sys
sys.path[:1] = sys.argv[2:]
from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf
def nodes(repo):
    for one in repo.values():
        yield from nodes(one) if isinstance(one, dict) else [one]
importlib.import_module(sys.argv[1])
stored = [
    dict(name=one.name, group=one.group, package=one.package, node=OmegaConf.to_container(one.node, enum_to_str=True))
    for one in nodes(ConfigStore.instance().repo) if one.provider != "hydra" and not str(one.group).startswith("hydra")
]
print("\\n" + json.dumps(stored, default=str))
"""


def store(code: UserCode, entry: str | None) -> bool:
    """Import the code if it has structured configs, and return whether it has."""
    if code.main is None or not re.search("ConfigStore|hydra_zen", code.text):
        return False
    module = entry.partition(":")[0] if entry else code.main.stem
    folders = [str(code.root), str(code.main.parent)]
    try:
        if code.python.is_ours:
            _import_here(module, folders)
        else:
            _import_there(module, folders, code.python.executable)
    except (Exception, SystemExit) as error:
        said = str(error) if isinstance(error, processes.Failed) else repr(error)
        hint = interpreter.suggestion(said, code.root) if code.python.is_ours else ""
        raise SweeperError(
            f"Importing {shown(code.main)} for its structured configs raised {said}{hint}. Correct that."
        ) from None
    return True


def _import_here(module: str, folders: list[str]) -> None:
    before = sys.path[:], sys.dont_write_bytecode
    sys.path[:0], sys.dont_write_bytecode = folders, True
    try:
        with contextlib.redirect_stdout(sys.stderr):
            importlib.import_module(module)
    finally:
        sys.path[:], sys.dont_write_bytecode = before


def _import_there(module: str, folders: list[str], python: str) -> None:
    """Import the code in its own environment. Its classes cannot come here, so only their values do."""
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
    said = processes.output([python, "-c", _EXPORT, module, *folders], _PATIENCE_S, env=env)
    for stored in json.loads(said.splitlines()[-1]):
        ConfigStore.instance().store(**stored)
