"""Checks that a machine's GPUs are what its offer promised. It runs before the install: standard library only."""

import json
import sys
from pathlib import Path
from typing import Any

from sweeper.offers import gpu_specs

_LEAST_MEMORY = 0.88  # of the size as sold: error correction and the driver take up to 9%
_LEAST_FREE = 0.85


def fault(promised: dict[str, Any], found: dict[str, Any]) -> str | None:
    """Return what is wrong with the GPUs that the probe found, if anything is."""
    if "error" in found:
        return f"CUDA does not work on it: {found['error']}"
    if len(found["gpus"]) < promised["gpus"]:
        return f"it has {len(found['gpus'])} of the {promised['gpus']} GPUs"
    for gpu in found["gpus"]:
        gib = gpu["bytes"] / 2**30
        if not gpu_specs.same_model(gpu["name"], promised["card"]):
            return f"its GPU is {gpu['name']}, not {promised['card']}"
        if gib < _LEAST_MEMORY * promised["gpu_memory_gib"]:
            return f"its GPU has {gib:.1f} GiB, not {promised['gpu_memory_gib']:g}"
        if gpu["free_bytes"] < _LEAST_FREE * gpu["bytes"]:
            return f"something else holds {gib - gpu['free_bytes'] / 2**30:.1f} of its GPU's {gib:.1f} GiB"
    return None


if __name__ == "__main__":
    sys.exit(fault(json.loads(Path(sys.argv[1]).read_text()), json.loads(Path(sys.argv[2]).read_text())))
