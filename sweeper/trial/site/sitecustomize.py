"""Python runs this as each process of a run starts, because the engine puts this folder on PYTHONPATH.

The interpreter may be any that the user has, old and without sweeper installed.
"""

import _signal  # type: ignore[import-not-found]
import faulthandler
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec, spec_from_file_location
from types import ModuleType

_HERE = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = os.path.dirname(os.path.dirname(_HERE))
_PYTHON = tuple(sys.version_info[:2])


class _Lent:
    """Finds sweeper, and the few libraries that the engine lends to an environment without them."""

    def __init__(self) -> None:
        pairs = (pair.partition("=") for pair in os.environ.get("SWEEPER_LENT", "").splitlines())
        self._folders = {name: folder for name, _, folder in pairs}

    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        if name in self._folders:
            return PathFinder.find_spec(name, [self._folders[name]])
        if name != "sweeper" or _PYTHON < (3, 10) or _is_the_users_own(PathFinder.find_spec(name)):
            return None
        if _PYTHON == (3, 10):
            _load_the_model_without_str_enum()
        return PathFinder.find_spec(name, [os.path.dirname(_PACKAGE)])


def _is_the_users_own(found: "ModuleSpec | None") -> bool:
    """Say whether a module named sweeper is something else. Another release of ours would not know this engine."""
    origin = found and found.origin
    return bool(origin) and not os.path.isdir(os.path.join(os.path.dirname(str(origin)), "trial", "site"))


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
        sys.meta_path.insert(0, _Lent())  # type: ignore[arg-type]
        # They are loaded by path, because looking for `sweeper` this early could find a folder of the user's.
        _used = _load("_sweeper_used", "trial", "used.py")
        _fence = _load("_sweeper_fence", "store", "fence.py")
        _load("_sweeper_frozen", "trial", "frozen.py").install(_used)
        _used.install(_fence)
        if '"prepare": false' in os.environ.get("SWEEPER_BRIEF", ""):
            _load("_sweeper_wandb_bridge", "trial", "wandb_bridge.py").install()
            _load("_sweeper_writes", "trial", "writes.py").install()
        # The engine asks a hung run for its stacks with this signal, which other programs ignore.
        faulthandler.register(_signal.SIGURG, file=2)
        if "SWEEPER_GPUS" in os.environ:
            _load("_sweeper_devices", "trial", "devices.py").install()
        if "SWEEPER_TITLE" in os.environ:
            _load("_sweeper_title", "trial", "title.py").set_short_name()
        if "SWEEPER_MPS_FAULT_FILE" in os.environ:
            _load("_sweeper_mps_client", "trial", "mps_client.py").install()
    _run_shadowed_sitecustomize()
    if "SWEEPER_ASK_HYDRA" in os.environ:
        _load("_sweeper_hydra_probe", "trial", "hydra_probe.py").install(os.environ["SWEEPER_ASK_HYDRA"])
