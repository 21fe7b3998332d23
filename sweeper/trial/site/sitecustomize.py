"""Python runs this as a `command` starts, because the engine puts this folder on PYTHONPATH.

The interpreter may be any that the user has, old and without sweeper installed.
"""

import os
import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec, spec_from_file_location
from types import ModuleType

_HERE = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = os.path.dirname(os.path.dirname(_HERE))
_PYTHON = tuple(sys.version_info[:2])


class _OwnCopy:
    """Finds sweeper, and nothing else that is installed beside it, when no other finder has."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        if name != "sweeper" or _PYTHON < (3, 10):
            return None
        if _PYTHON == (3, 10):
            _load_the_model_without_str_enum()
        return PathFinder.find_spec(name, [os.path.dirname(_PACKAGE)])


def _load(name: str, *parts: str) -> ModuleType:
    spec = spec_from_file_location(name, os.path.join(_PACKAGE, *parts))
    assert spec and spec.loader
    sys.modules[name] = module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _load_the_model_without_str_enum() -> None:
    """Import the model on Python 3.10 with a temporary StrEnum, which other libraries must not find."""
    import enum

    vars(enum)["StrEnum"] = enum.Enum("StrEnum", {}, type=str)
    try:
        _load("sweeper.model", "model.py")
    finally:
        del vars(enum)["StrEnum"]


def _run_shadowed_sitecustomize() -> None:
    others = [entry for entry in sys.path if os.path.realpath(entry) != os.path.realpath(_HERE)]
    spec = PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        sys.modules["sitecustomize"] = module = module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    if _PYTHON >= (3, 7):
        sys.meta_path.append(_OwnCopy())  # type: ignore[arg-type]
        # It is loaded by path, because looking for `sweeper` this early could find a folder of the user's.
        _load("_sweeper_wandb_bridge", "trial", "wandb_bridge.py").install()
        _load("_sweeper_writes", "trial", "writes.py").install()
        if "SWEEPER_MPS_FAULT_FILE" in os.environ:
            _load("_sweeper_mps_client", "trial", "mps_client.py").install()
    _run_shadowed_sitecustomize()
    if "SWEEPER_ASK_HYDRA" in os.environ:
        _load("_sweeper_hydra_probe", "trial", "hydra_probe.py").install(os.environ["SWEEPER_ASK_HYDRA"])
