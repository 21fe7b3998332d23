"""Finds this machine's device and cache. Neither is in the config, so neither is in a run's id."""

import os
from pathlib import Path

import torch


def device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda")
    given = os.environ.get("SWEEPER_DEVICE")  # unset outside a sweep
    if given == "cuda":
        raise RuntimeError(  # on the CPU it would take months, beside a GPU that is being paid for
            f"This run was given a GPU that torch {torch.__version__} cannot use. "
            "Install a build of torch that suits the driver that nvidia-smi shows."
        )
    return torch.device("mps" if given in (None, "mps") and torch.backends.mps.is_available() else "cpu")


def cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "sweeper")


def synchronize(device: torch.device) -> None:
    """Wait until the device has done all that was queued."""
    getattr(torch, device.type).synchronize()
