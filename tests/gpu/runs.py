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
