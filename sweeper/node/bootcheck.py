"""Whether a machine is what its offer promised. It runs there before anything is installed: standard library only."""

import json
import sys
from pathlib import Path
from typing import Any

from sweeper.offers import gpu_specs

_LEAST_MEMORY = 0.88  # of the size as sold: error correction and the driver take up to 9%
_LEAST_FREE = 0.85


def fault(promised: dict[str, Any], found: dict[str, Any]) -> str | None:
    if "error" in found:
        return f"CUDA does not work on it: {found['error']}"
    if len(found["cards"]) < promised["gpus"]:
        return f"it has {len(found['cards'])} of the {promised['gpus']} cards"
    for card in found["cards"]:
        gib = card["bytes"] / 2**30
        if not gpu_specs.same_model(card["name"], promised["card"]):
            return f"its card is {card['name']}, not {promised['card']}"
        if gib < _LEAST_MEMORY * promised["gpu_memory_gib"]:
            return f"its card has {gib:.1f} GiB, not {promised['gpu_memory_gib']:g}"
        if card["free_bytes"] < _LEAST_FREE * card["bytes"]:
            return f"something else holds {gib - card['free_bytes'] / 2**30:.1f} of its card's {gib:.1f} GiB"
    if found["cuda"] // 1000 < promised["cuda"]:
        has = f"{found['cuda'] // 1000}.{found['cuda'] % 1000 // 10}"
        return (
            f"its driver stops at CUDA {has}, and torch needs CUDA {promised['cuda']}; "
            "an older torch on this computer, or a newer image in the task file, would mend that"
        )
    return None


if __name__ == "__main__":
    sys.exit(fault(json.loads(Path(sys.argv[1]).read_text()), json.load(sys.stdin)))
