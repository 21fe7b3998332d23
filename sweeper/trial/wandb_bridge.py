"""Waits for the user's code to import wandb, MLflow or a TensorBoard writer, and then ties them to the attempt.

`wandb.init` returns the attempt's own run, and event files get a mark by which metrics/tensorboard.py finds them.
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
    sys.meta_path.insert(0, _WandbFinder())
    for name, patch in _PATCHES.items():
        if name in sys.modules:
            patch(sys.modules[name])


class _WandbFinder:
    awaits_wandb = True

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in _PATCHES or not self.awaits_wandb:
            return None
        self.awaits_wandb = False  # while the other finders are asked
        try:
            spec = find_spec(name)
        finally:
            self.awaits_wandb = True
        if spec and spec.loader and spec.origin:  # a project's wandb/ folder of logs has no origin
            spec.loader = _WandbLoader(spec.loader)  # type: ignore[assignment]
        return spec


class _WandbLoader:
    def __init__(self, real: Any) -> None:
        self._real = real

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def exec_module(self, module: Any) -> None:
        self._real.exec_module(module)
        _PATCHES[module.__name__](module)


def _patch_wandb(wandb: Any) -> None:
    wandb.init, wandb.login = _init, _login


def _patch_event_writer(module: Any) -> None:
    """Mark each event file's name. Without that, tensorboardX gives two runs that start together the same file."""
    plain = module.EventFileWriter.__init__

    def marked(
        self: Any,
        logdir: Any,
        max_queue_size: int = 10,
        flush_secs: float = 120,
        filename_suffix: str = "",
        **more: Any,
    ) -> None:
        import json

        mark = "." + os.urandom(4).hex()
        plain(self, logdir, max_queue_size, min(flush_secs, _FLUSH_S), mark + (filename_suffix or ""), **more)
        attempt = os.environ.get("SWEEPER_ATTEMPT_DIR")
        if attempt and os.environ.get("RANK", "0") == os.environ.get("LOCAL_RANK", "0") == "0":
            with open(os.path.join(attempt, "event_writers.jsonl"), "a") as log:
                log.write(json.dumps({"folder": os.path.abspath(logdir), "mark": mark}) + "\n")

    module.EventFileWriter.__init__ = marked


def _patch_mlflow(module: Any) -> None:
    try:
        from sweeper.trial.mlflow_calls import patch
    except (ImportError, SyntaxError):  # sweeper is not lent to a Python before 3.10
        return
    patch(module)


_FLUSH_S = 5  # so that a run is seen in time to be pruned, and a killed one loses little
_PATCHES = {
    "wandb": _patch_wandb,
    "mlflow.tracking._tracking_service.client": _patch_mlflow,
    "tensorboardX.event_file_writer": _patch_event_writer,
    "tensorboard.summary.writer.event_file_writer": _patch_event_writer,  # torch's writer uses this one
}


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
