"""Finds the user's function and calls it with its config."""

import ast
import dataclasses
import importlib
import inspect
import os
import sys
import typing
from collections.abc import Callable
from contextlib import suppress
from functools import reduce, wraps
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from sweeper.model import map_text
from sweeper.store.attempt_context import AttemptContext
from sweeper.store.literals import ARITHMETIC, LATER, escape, unpack

_IS_MAIN = ("__name__ == '__main__'", "'__main__' == __name__")
_run_dirs: dict[int, str] = {}  # by the id of a run's config


def call(context: AttemptContext, configs: list[dict[str, Any]]) -> object:
    """Call the entry with a run's config, or with the list of a stack's."""
    assert context.entry
    function = find(context.entry, context.root)
    if os.environ.get("SWEEPER_AS_SCRIPT"):
        return _through_main_block(context.entry, lambda: _call(function, context, configs))
    return _call(function, context, configs)


def _through_main_block(entry: str, run: Callable[[], object]) -> object:
    """Run the `__main__` block of the entry's module, in which a call of the entry stands for `run`."""
    module_name, _, name = entry.partition(":")
    module, results = sys.modules[module_name], []
    blocks: list[ast.stmt] = [
        statement
        for node in ast.parse(inspect.getsource(module)).body
        if isinstance(node, ast.If) and ast.unparse(node.test) in _IS_MAIN
        for statement in node.body
    ]
    function = getattr(module, name)

    @wraps(function)
    def stand_in() -> object:
        setattr(module, name, function)
        results.append(run())
        return results[-1]

    setattr(module, name, stand_in)
    try:
        exec(compile(ast.Module(blocks, []), str(module.__file__), "exec"), vars(module))
    except SystemExit:  # as in `sys.exit(main())`
        if not results:
            raise
    return results[-1] if results else stand_in()


def _call(function: Callable[..., object], context: AttemptContext, configs: list[dict[str, Any]]) -> object:
    cfgs = list(map(as_dictconfig, configs))
    if hydra_config := os.environ.get("SWEEPER_HYDRA"):
        from sweeper.trial import hydra_job

        cfgs = [_typed(cfg, function) for cfg in cfgs]
        hydra_job.start(hydra_config, cfgs[0], function, context.root)
    _run_dirs.update((id(cfg), member.run_dir) for cfg, member in zip(cfgs, context.members, strict=True))
    if context.stack:
        return function(cfgs)
    try:
        takes_config = bool(inspect.signature(function, follow_wrapped=False).parameters)
    except ValueError:  # compiled, with no signature
        takes_config = True
    return function(cfgs[0]) if takes_config else function()  # one written for wandb.agent reads wandb.config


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
        OmegaConf.register_new_resolver("sweeper", _run_dir)
        for name, function in ARITHMETIC.items():
            OmegaConf.register_new_resolver(f"sweeper.{name}", function)
    return text.removeprefix(LATER)


def _run_dir(_: str, *, _root_: object) -> str:
    return _run_dirs.get(id(_root_), os.environ["SWEEPER_RUN_DIR"])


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
