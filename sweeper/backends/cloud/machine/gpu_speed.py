"""Checks that a Vast host is not far slower than promised, as it is when its GPU is throttled or shared."""

import json
import sys
import time
from pathlib import Path

from sweeper.offers.gpu_specs import GPU_SPECS

# A large product reaches about half of the peak or more on a sound GPU, even one held to its power limit.
_LEAST_SHARE = 0.25


def tflops(device: str, bf16: bool, size: int = 8192, seconds: float = 1.0) -> float:
    """Return the speed of the fastest matrix product within `seconds`. The first ones include the warm-up."""
    import torch

    matrix = torch.randn(size, size, device=device, dtype=torch.bfloat16 if bf16 else torch.float32)
    times: list[float] = []
    while len(times) < 3 or sum(times[1:]) < seconds:
        began = time.perf_counter()
        (matrix @ matrix)[0, 0].item()  # reading a value waits for the GPU
        times.append(time.perf_counter() - began)
    return 2 * size**3 / min(times) / 1e12


def fault(card: str, speed: float, measured_tflops: float) -> str | None:
    promised = GPU_SPECS[card].peak_tflops * speed
    if measured_tflops >= _LEAST_SHARE * promised:
        return None
    return f"it is far slower than promised: {measured_tflops:.3g} TFLOPS of a peak of {promised:.3g}"


if __name__ == "__main__":
    offer = json.loads(Path(sys.argv[1]).read_text())
    if offer["host"]:
        slowest = min(
            tflops(f"cuda:{index}", GPU_SPECS[offer["card"]].bf16) for index in range(offer["gpus"])
        )
        sys.exit(fault(offer["card"], offer["host"]["speed"], slowest))
