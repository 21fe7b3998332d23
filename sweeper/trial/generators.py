"""Captures and restores the global random generators. Libraries are used only if already imported."""

import random
import sys
from typing import Any


def capture() -> dict[str, Any]:
    saved: dict[str, Any] = {"python": random.getstate()}
    if numpy := sys.modules.get("numpy.random"):
        saved["numpy"] = numpy.get_state()
    if torch := sys.modules.get("torch"):
        saved["torch"] = torch.get_rng_state()
        if torch.cuda.is_initialized():
            saved["cuda"] = torch.cuda.get_rng_state()
        if torch.backends.mps.is_available() and torch.mps.current_allocated_memory():
            saved["mps"] = torch.mps.get_rng_state()
    return saved


def restore(saved: dict[str, Any]) -> None:
    random.setstate(saved["python"])
    if "numpy" in saved:
        import numpy

        numpy.random.set_state(saved["numpy"])
    if "torch" in saved:
        import torch

        torch.set_rng_state(saved["torch"])
        if "cuda" in saved and torch.cuda.is_available():
            torch.cuda.set_rng_state(saved["cuda"])
        if "mps" in saved and torch.backends.mps.is_available():
            torch.mps.set_rng_state(saved["mps"])
