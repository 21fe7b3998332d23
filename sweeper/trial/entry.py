"""Finds the user's function and calls it with its config."""

import dataclasses
import importlib
import inspect
import os
import sys
import typing
from collections.abc import Callable
from contextlib import suppress
from functools import reduce
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from sweeper.model import map_text
from sweeper.store.literals import ARITHMETIC, LATER, escape, unpack


def call(entry: str, config: dict[str, Any], root: str) -> object:
    function = find(entry, root)
    cfg = as_dictconfig(config)
    if hydra_config := os.environ.get("SWEEPER_HYDRA"):
        from sweeper.trial import hydra_job

        cfg = _typed(cfg, function)
        hydra_job.start(hydra_config, cfg, function, root)
    try:
        takes_config = bool(inspect.signature(function, follow_wrapped=False).parameters)
    except ValueError:  # compiled, with no signature
        takes_config = True
    return function(cfg) if takes_config else function()  # one written for wandb.agent reads wandb.config


def find(entry: str, root: str) -> Callable[..., object]:
    module, _, name = entry.partition(":")
    top = module.partition(".")[0]
    if Path(root, f"{top}.py").exists():
        sys.modules.pop(top, None)  # the project's profile.py, not the one that torch imported
    *package, last = module.split(".")
    if package and Path(root, *package, f"{last}.py").exists():
        sys.path.append(str(Path(root, *package)))  # as `python src/train.py` finds src/utils.py
    function: Any = reduce(getattr, name.split("."), importlib.import_module(module))
    return function  # type: ignore[no-any-return]


def as_dictconfig(config: dict[str, Any]) -> DictConfig:
    """Wrap a resolved config. Text that looks like an interpolation stays text, unless it is marked LATER."""
    result = DictConfig(unpack(map_text(config, _literal)))
    OmegaConf.set_struct(result, True)  # as Hydra does, so that a misspelt key raises
    return result


def _literal(text: str) -> str:
    if not text.startswith(LATER):
        return escape(text)
    if not OmegaConf.has_resolver("sweeper"):
        from hydra.core.utils import setup_globals

        setup_globals()
        OmegaConf.register_new_resolver("sweeper", lambda _: os.environ["SWEEPER_RUN_DIR"])
        for name, function in ARITHMETIC.items():
            OmegaConf.register_new_resolver(f"sweeper.{name}", function)
    return text.removeprefix(LATER)


def _typed(cfg: DictConfig, function: Callable[..., object]) -> DictConfig:
    """Restore the enums and classes of a structured config, which JSON lost, from the function's annotation."""
    with suppress(NameError, TypeError, OmegaConfBaseException):
        hints = typing.get_type_hints(inspect.unwrap(function))
        schema = next((hint for name, hint in hints.items() if name != "return"), None)
        if dataclasses.is_dataclass(schema):
            typed = OmegaConf.merge(OmegaConf.structured(schema), cfg)
            if isinstance(typed, DictConfig) and typed.keys() == cfg.keys():
                return typed
    return cfg
