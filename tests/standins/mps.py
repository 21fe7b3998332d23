"""Builds the stand-ins for MPS's control program and for the CUDA driver, and lets a run launch work on them."""

import ctypes
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

HERE = Path(__file__).parent
# These are the CUDA runtime's own words.
ERRORS = {
    100: "no CUDA-capable device is detected",
    700: "an illegal memory access was encountered",
    805: "MPS client failed to connect to the MPS control daemon or the MPS server",
    806: "the remote procedural call between the MPS server and the MPS client failed",
    807: "MPS server is not ready to accept new MPS client requests",
    808: "the hardware resources required to create MPS client have been exhausted",
    810: "the MPS client has been terminated by the server",
}


def build(folder):
    """Add them to a folder that `nvml.build` has made, and return the variable that finds the program."""
    subprocess.run(["cc", "-shared", "-fPIC", "-o", folder / "libcuda.so.1", HERE / "mps_cuda.c"], check=True)
    program = folder / "nvidia-cuda-mps-control"
    program.write_text(f'#!/bin/sh\nexec "{sys.executable}" -IS "{HERE / "mps_control.py"}" "$@"\n')
    program.chmod(0o755)
    return {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}"}


def _check(status):
    if status:
        raise RuntimeError(f"CUDA error: {ERRORS[status]}")


@cache
def _driver():
    cuda, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    _check(cuda.cuInit(0) or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0))
    cuda.cuCtxSetCurrent(context)
    return cuda


def launch(faulty=False):
    """Queue work on the GPU, where it stays until the process synchronizes. Fail as torch does."""
    _check(_driver().cuLaunchKernel(int(faulty)))
