"""Checks whether the installed torch can use a GPU."""

import re
from dataclasses import dataclass

from sweeper.engine.hardware import Device

_WHERE = "https://pytorch.org/get-started/locally/"
_DRIVER_FOR_CUDA = {11: 450, 12: 525, 13: 580}


@dataclass(frozen=True)
class TorchBuild:
    version: str
    cuda: str | None
    architectures: str  # "sm_75 sm_80 compute_120"


def unsupported(build: TorchBuild, gpu: Device, bf16: bool) -> str | None:
    """Return what is wrong and how to mend it, or None."""
    torch, where = f"torch {build.version}", f"GPU {gpu.id} ({gpu.name})"
    if not build.cuda:
        return f"{torch} is built without CUDA and cannot use {where}. Install a CUDA build: {_WHERE}"
    major = int(build.cuda.partition(".")[0])
    if gpu.driver_cuda and gpu.driver_cuda // 1000 < major:
        has = f"{gpu.driver_cuda // 1000}.{gpu.driver_cuda % 1000 // 10}"
        newer = f"to {_DRIVER_FOR_CUDA[major]} or newer" if major in _DRIVER_FOR_CUDA else f"for CUDA {major}"
        return (
            f"{torch} needs CUDA {major}, and the driver of {where}, {gpu.driver}, stops at CUDA {has}. "
            f"Upgrade the driver {newer}, or install a torch built for CUDA {has}: {_WHERE}"
        )
    if not gpu.capability:
        return None
    level = gpu.capability[0] * 10 + gpu.capability[1]
    built = [(kind, int(n)) for kind, n in re.findall(r"(sm|compute)_(\d+)", build.architectures)]
    # Machine code runs on later GPUs of its own generation; `compute_` code on any later GPU.
    if built and not any(n <= level and (kind == "compute" or n // 10 == level // 10) for kind, n in built):
        age = "an older" if level < min(n for _, n in built) else "a newer"
        return (
            f"{torch} has no code for {where}, which is sm_{level}; it has {build.architectures}. "
            f"Install a torch built for {age} CUDA ({_WHERE}), or hide the GPU with CUDA_VISIBLE_DEVICES."
        )
    if bf16 and level < 80:
        return (
            f"sweeper.resources.bf16 asks for bf16, which {where} lacks. "
            "Train in another precision and set sweeper.resources.bf16=false, or use a newer GPU."
        )
    return None


def not_found(gpu: Device, host: str) -> str:
    return (
        f"Neither torch nor NVML finds GPU {gpu.id} on {host}, so runs would train on the CPU. Install a torch "
        f"built for that GPU, such as ROCm's for AMD ({_WHERE}), or give a container the GPU, as with --nv."
    )
