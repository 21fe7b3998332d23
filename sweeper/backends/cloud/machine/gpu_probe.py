"""Prints this machine's GPUs as JSON, after writing and reading memory on each. It needs only the driver.

With the argument `torch`, it runs a small convolution through the installed torch instead.
"""

import ctypes
import json
import sys
from typing import Any

_WORDS, _PATTERN = 1 << 20, 0x5EEDBEEF


def _call(cuda: ctypes.CDLL, name: str, *args: Any) -> None:
    if status := getattr(cuda, name)(*args):
        raise RuntimeError(f"{name} gave CUDA error {status}")


def _try_gpu(cuda: ctypes.CDLL, index: int) -> dict[str, Any]:
    device, total, free = ctypes.c_int(), ctypes.c_size_t(), ctypes.c_size_t()
    name, context, memory = ctypes.create_string_buffer(256), ctypes.c_void_p(), ctypes.c_uint64()
    words = (ctypes.c_uint32 * _WORDS)()
    size = ctypes.c_size_t(ctypes.sizeof(words))
    _call(cuda, "cuDeviceGet", ctypes.byref(device), index)
    _call(cuda, "cuDeviceGetName", name, len(name), device)
    _call(cuda, "cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    _call(cuda, "cuCtxSetCurrent", context)
    _call(cuda, "cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
    _call(cuda, "cuMemAlloc_v2", ctypes.byref(memory), size)
    _call(cuda, "cuMemsetD32_v2", memory, ctypes.c_uint32(_PATTERN), ctypes.c_size_t(_WORDS))
    _call(cuda, "cuMemcpyDtoH_v2", words, memory, size)
    if set(words) != {_PATTERN}:
        raise RuntimeError(f"GPU {index} did not give back what was written to it")
    return {"name": name.value.decode(), "bytes": total.value, "free_bytes": free.value}


def found() -> dict[str, Any]:
    try:
        cuda, version, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_int()
        _call(cuda, "cuInit", 0)
        _call(cuda, "cuDriverGetVersion", ctypes.byref(version))
        _call(cuda, "cuDeviceGetCount", ctypes.byref(count))
        return {"cuda": version.value, "gpus": [_try_gpu(cuda, index) for index in range(count.value)]}
    except (OSError, AttributeError, RuntimeError) as error:
        return {"error": str(error)}


def try_torch() -> None:
    import torch

    for index in range(torch.cuda.device_count() or 1):
        ones = torch.ones(1, 8, 8, 8, device=f"cuda:{index}")
        if torch.nn.functional.conv2d(ones @ ones, ones).item() != 8**4:
            sys.exit(f"torch got a sum wrong on GPU {index}")


if __name__ == "__main__":
    if sys.argv[1:] == ["torch"]:
        try_torch()
    else:
        print(json.dumps(found()))
