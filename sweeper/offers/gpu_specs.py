"""Lists the GPUs that sweeper knows, and matches their many names. To add a GPU, add a line.

The catalogs disagree. Their memory field is per GPU on AWS and Lambda, per machine on Vast, in GiB on RunPod and 0 on
Nebius, and `RTX6000` is a 24 GB GPU on Lambda and a 96 GB GPU on Nebius. So the figures come from elsewhere:

- A data-centre GPU's throughput is NVIDIA's, as quoted in Lightning's `fabric/utilities/throughput.py` and other
  public tables. The A10G, M60, K80 and Pascal GPUs were not checked against those.
- A GeForce's is twice its fp32 figure, and a workstation GPU's four times. That was checked against those tables for
  the 3070 to 3090 Ti, 4080, 4090, 5090 and A4000 to A6000.
- Usable memory is the driver's figure in Vast's and AWS's catalog rows, or else that of the nearest such GPU.
"""

import difflib
import math
import re
from dataclasses import dataclass

from sweeper.errors import SweeperError

_ARCHITECTURES = {30: "Kepler", 50: "Maxwell", 60: "Pascal", 70: "Volta", 75: "Turing", 80: "Ampere"} | {
    89: "Ada",
    90: "Hopper",
    100: "Blackwell",
}
_FILLED_TFLOPS = 312.0  # an A100's. Above it, throughput is taken to grow as the peak to the power 0.75
_UNFILLED = 0.25


@dataclass(frozen=True)
class GpuSpec:
    name: str
    capability: int  # CUDA's compute capability: 86 is sm_86
    memory_gib: float  # as sold
    usable_gib: float  # as the driver reports it, with error correction on where that is the default
    peak_tflops: float  # dense bf16 with fp32 sums; fp32 on a GPU without bf16

    @property
    def bf16(self) -> bool:
        return self.capability >= 80

    @property
    def architecture(self) -> str:
        return _ARCHITECTURES[max(first for first in _ARCHITECTURES if first <= self.capability)]

    def tflops(self, bf16: bool) -> float:
        """Return the peak throughput. Without bf16, PyTorch's convolutions use TF32, at half the rate."""
        return self.peak_tflops / 2 if self.bf16 and not bf16 else self.peak_tflops

    def training_tflops(self, bf16: bool) -> float:
        """Return the throughput that estimates go by. Few runs fill the largest GPUs, so their peak counts for less."""
        return self.tflops(bf16) * math.pow(min(_FILLED_TFLOPS / self.peak_tflops, 1.0), _UNFILLED)


GPU_SPECS = {
    spec.name: spec
    for spec in (
        GpuSpec("K80", 37, 12, 11.2, 4.4),
        GpuSpec("M60", 52, 8, 7.5, 4.8),
        GpuSpec("P4", 61, 8, 7.5, 5.5),
        GpuSpec("P40", 61, 24, 22.5, 12),
        GpuSpec("P100", 60, 16, 16, 9.3),
        GpuSpec("V100", 70, 16, 16, 15.7),
        GpuSpec("V100-32GB", 70, 32, 32, 15.7),
        GpuSpec("T4", 75, 16, 15, 8.1),
        GpuSpec("RTX2080Ti", 75, 11, 11, 14.2),
        GpuSpec("RTX6000", 75, 24, 22.5, 16.3),
        GpuSpec("RTX8000", 75, 48, 45, 16.3),
        GpuSpec("A30", 80, 24, 24, 165),
        GpuSpec("A100", 80, 40, 40, 312),
        GpuSpec("A100-80GB", 80, 80, 80, 312),
        GpuSpec("A10", 86, 24, 22.5, 125),
        GpuSpec("A10G", 86, 24, 22.5, 70),
        GpuSpec("A40", 86, 48, 45, 150),
        GpuSpec("A4000", 86, 16, 16, 77),
        GpuSpec("A4500", 86, 20, 20, 95),
        GpuSpec("A5000", 86, 24, 24, 111),
        GpuSpec("A6000", 86, 48, 48, 155),
        GpuSpec("RTX3060", 86, 12, 12, 25.5),
        GpuSpec("RTX3070", 86, 8, 8, 40.6),
        GpuSpec("RTX3080", 86, 10, 10, 59.5),
        GpuSpec("RTX3080Ti", 86, 12, 12, 68.2),
        GpuSpec("RTX3090", 86, 24, 24, 71),
        GpuSpec("RTX3090Ti", 86, 24, 24, 80),
        GpuSpec("L4", 89, 24, 22.5, 121),
        GpuSpec("L40", 89, 48, 45, 181),
        GpuSpec("L40S", 89, 48, 45, 362),
        GpuSpec("RTX2000-Ada", 89, 16, 16, 48),
        GpuSpec("RTX4000-Ada", 89, 20, 20, 107),
        GpuSpec("RTX5000-Ada", 89, 32, 32, 261),
        GpuSpec("RTX6000-Ada", 89, 48, 48, 364),
        GpuSpec("RTX4060Ti", 89, 16, 16, 44.1),
        GpuSpec("RTX4070", 89, 12, 12, 58.3),
        GpuSpec("RTX4070Ti", 89, 12, 12, 80.2),
        GpuSpec("RTX4080", 89, 16, 16, 97.5),
        GpuSpec("RTX4080S", 89, 16, 16, 104.4),
        GpuSpec("RTX4090", 89, 24, 24, 165.2),
        GpuSpec("H100", 90, 80, 79.6, 989),
        GpuSpec("H100-PCIe", 90, 80, 79.6, 756),
        GpuSpec("H100-NVL", 90, 94, 93.6, 835),
        GpuSpec("H200", 90, 141, 140.4, 989),
        GpuSpec("H200-NVL", 90, 141, 140.4, 835),
        GpuSpec("GH200", 90, 96, 95.6, 989),
        GpuSpec("B200", 100, 180, 179, 2250),
        GpuSpec("RTX5060Ti", 120, 16, 15.9, 47.4),
        GpuSpec("RTX5070", 120, 12, 11.9, 61.7),
        GpuSpec("RTX5070Ti", 120, 16, 15.9, 87.9),
        GpuSpec("RTX5080", 120, 16, 15.9, 112.6),
        GpuSpec("RTX5090", 120, 32, 31.8, 209.5),
        GpuSpec("RTXPRO6000", 120, 96, 95.6, 504),
    )
}

# Words that name a maker or an edition, and words that name a form or a size. Neither names the model.
_NOISE = re.compile(
    r"NVIDIA|GEFORCE|TESLA|QUADRO|Q|GENERATION|BLACKWELL|SERVER|WORKSTATION|EDITION|MAX|WK|WS"
)
_VARIANT = re.compile(r"SXM\d?|PCIE|NVL|NVLINK|MEGA|HBM\dE?|\d+GB?")
_SAME = {"PRO6000S": "PRO6000", "PRO6000WS": "PRO6000", "4080SUPER": "4080S"}


def _words(name: str) -> list[str]:
    return re.findall(r"[A-Z0-9]+", name.upper())


def _model(name: str) -> str:
    words = (word for word in _words(name) if not (_NOISE.fullmatch(word) or _VARIANT.fullmatch(word)))
    model = "".join(words).removeprefix("RTX")
    return _SAME.get(model, model)


# The forms of each model, the usual one first.
_FORMS = {
    model: [spec for spec in GPU_SPECS.values() if _model(spec.name) == model]
    for model in map(_model, GPU_SPECS)
}


def find(name: str, memory_gib: float | None = None, hint: str = "") -> GpuSpec | None:
    """Return the GPU that a catalog, Vast or NVML means. Its memory and the words of `hint` tell forms apart."""
    forms = _FORMS.get(_model(name))
    if not forms:
        return None
    words = set(_words(f"{name} {hint}"))
    for spec in forms[1:]:
        if _words(spec.name)[-1] in words:
            return spec
    return min(forms, key=lambda spec: abs(spec.memory_gib - memory_gib)) if memory_gib else forms[0]


def same_model(first: str, second: str) -> bool:
    """Return whether two names differ at most in form and size, as `H100` and `NVIDIA H100 PCIe` do."""
    return _model(first) == _model(second)


def named(text: str) -> list[GpuSpec]:
    """Return the GPUs that a user means: `A100` is either size, and `A100-40GB` only one."""
    spec = find(text)
    if spec is None:
        close = difflib.get_close_matches(_model(text), _FORMS, 1)
        hint = f"Did you mean {_FORMS[close[0]][0].name}?" if close else f"It knows {', '.join(GPU_SPECS)}."
        raise SweeperError(f"{text} is not a GPU that sweeper knows. {hint}")
    forms = _FORMS[_model(text)]
    for word in _words(text):
        if re.fullmatch(r"\d+GB?", word):
            forms = [form for form in forms if form.memory_gib == int(word.rstrip("GB"))] or forms
        elif word in ("PCIE", "NVL"):
            forms = [form for form in forms if word in _words(form.name)] or forms
        elif word.startswith("SXM"):
            forms = [form for form in forms if not {"PCIE", "NVL"} & set(_words(form.name))]
    return forms


def memory_as_sold(spec: GpuSpec, reported_gib: float | None) -> float:
    """Return the table's memory size, unless the seller's differs: some RTX 4090s are rebuilt with 48 GB."""
    if reported_gib and abs(reported_gib - spec.memory_gib) > 0.15 * spec.memory_gib:
        return round(reported_gib)
    return spec.memory_gib
