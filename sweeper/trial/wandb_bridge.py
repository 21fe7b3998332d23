"""Waits for the user's code to import wandb, and then has `wandb.init` return the attempt's own run.

Every Python process of a `command` loads this file, whatever its version: keep it light and plain.
"""

from __future__ import annotations

import os
import sys
from importlib.util import find_spec

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from typing import Any


def install() -> None:
    if "SWEEPER_BRIEF" not in os.environ or any(hasattr(finder, "awaits_wandb") for finder in sys.meta_path):
        return
    # Processes that the run starts need the bridge too.
    site = os.path.join(os.path.dirname(os.path.abspath(__file__)), "site")
    path = os.environ.get("PYTHONPATH", "")
    if site not in path.split(os.pathsep):
        os.environ["PYTHONPATH"] = site + os.pathsep + path if path else site
    sys.meta_path.insert(0, _Finder())
    if "wandb" in sys.modules:
        _patch(sys.modules["wandb"])


class _Finder:
    awaits_wandb = True

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != "wandb" or not self.awaits_wandb:
            return None
        self.awaits_wandb = False  # while the other finders are asked
        try:
            spec = find_spec(name)
        finally:
            self.awaits_wandb = True
        if spec and spec.loader and spec.origin:  # a project's wandb/ folder of logs has no origin
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, real: Any) -> None:
        self._real = real

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def exec_module(self, module: Any) -> None:
        self._real.exec_module(module)
        _patch(module)


def _patch(wandb: Any) -> None:
    wandb.init, wandb.login = _init, _login


def _init(*args: Any, **kwargs: Any) -> Any:
    if tuple(sys.version_info) < (3, 10):  # going on would train every run with the script's defaults
        raise RuntimeError(
            f"sweeper needs Python 3.10 or newer to serve wandb.init, and {sys.executable} is older."
        )
    from sweeper.trial.wandb_run import init

    return init(*args, **kwargs)


def _login(*args: Any, key: str | None = None, **kwargs: Any) -> bool:
    """Do without logging in, as the attempt sends nothing itself. A given key still serves `wandb.Api`."""
    if key:
        os.environ.setdefault("WANDB_API_KEY", key)
    return True
