"""The training code of the sweeps in test_engine.py."""

import sys
import time
from pathlib import Path

import sweeper

PRELOADED = "torch" in sys.modules


def identify(cfg):
    import torch

    started, poisoned = time.time(), torch.cuda._is_in_bad_fork()
    weight = torch.ones(64, 64, device="cuda", requires_grad=True)
    (weight @ weight).sum().backward()
    time.sleep(2)  # long enough for two runs on one GPU to overlap
    return {
        "gpu": str(torch.cuda.get_device_properties(0).uuid),
        "visible": torch.cuda.device_count(),
        "preloaded": int(PRELOADED),
        "poisoned": int(poisoned),
        "gradient": weight.grad.mean(),
        "started": started,
        "ended": time.time(),
    }


def grow(cfg):
    """Small at first; from step 5 on it holds `cfg.bytes`."""
    import torch

    total, held = torch.zeros((), device="cuda"), None
    for step in sweeper.steps(10, total=total):
        if step == 5:
            _meet(cfg, "ready")
        if step >= 5 and held is None:
            try:
                held = torch.empty(cfg.bytes, dtype=torch.uint8, device="cuda")
            finally:
                _meet(cfg, "tried")  # the winner keeps its memory until the other has asked
        total += step
        sweeper.log(total=total)


def _meet(cfg, point):
    place = Path(cfg.meeting)
    (place / f"{point}-{cfg.index}").touch()
    deadline = time.monotonic() + 120
    while len(list(place.glob(f"{point}-*"))) < cfg.runs:
        if time.monotonic() > deadline:
            raise TimeoutError("the runs never shared the GPU")
        time.sleep(0.05)


def busy(cfg):
    """Multiply matrices until the runs have met. Run 0 then ends as `cfg.ending` says, with work in flight."""
    import os

    import torch

    place, ones = Path(cfg.meeting), torch.ones(1024, 1024, device="cuda")
    again = (place / f"ready-{cfg.index}").exists()
    _meet(cfg, "ready")
    if cfg.index == 0:
        for _ in range(200):
            ones @ ones
        if cfg.ending == "fault":
            ones[torch.tensor([2048], device="cuda")].sum().item()
        while cfg.ending == "hang":
            ones @ ones
        raise ValueError("as planned")
    deadline = time.monotonic() + (0 if again else cfg.seconds)
    while time.monotonic() < deadline:
        assert (ones @ ones).mean().item() == 1024
    return {"sharing": os.environ.get("SWEEPER_SHARING", "time")}
