"""Does a client's part under NVIDIA's MPS, through the CUDA driver, whatever library the run trains with.

Run as a program, it is the test client of the engine's probe. Like `sitecustomize`, it must work in an old Python.
"""

import atexit
import ctypes
import os
import signal
import sys
from contextlib import suppress

_DRIVER = "libcuda.so.1"
_PATIENCE_S = 60
_TERMINATED = 810  # CUDA_ERROR_MPS_CLIENT_TERMINATED


def install() -> None:
    """Under MPS, wait at exit for this process's GPU work. Leaving with some in flight can corrupt other clients."""
    if "SWEEPER_MPS_FAULT_FILE" in os.environ:
        atexit.register(_wait_for_gpu, os.environ["SWEEPER_MPS_FAULT_FILE"])


def _wait_for_gpu(fault_file: str) -> None:
    try:
        cuda = ctypes.CDLL(_DRIVER, os.RTLD_NOLOAD)
    except OSError:  # it never used CUDA
        return
    flags, active = ctypes.c_uint(), ctypes.c_int()
    if cuda.cuDevicePrimaryCtxGetState(0, ctypes.byref(flags), ctypes.byref(active)) or not active.value:
        return
    # If a kernel never ends, the process dies of this signal, and the engine restarts the server.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(_PATIENCE_S)
    status = _synchronize(cuda)
    signal.alarm(0)
    if status not in (0, _TERMINATED):  # the run may have caught the error, or met it under another name
        with suppress(OSError):
            open(fault_file, "w").close()


def _synchronize(cuda: ctypes.CDLL) -> int:
    """Wait for the GPU's primary context, creating it if need be. Return CUDA's status."""
    context = ctypes.c_void_p()
    return int(
        cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
        or cuda.cuCtxSetCurrent(context)
        or cuda.cuCtxSynchronize()
    )


def _probe() -> None:
    try:
        cuda = ctypes.CDLL(_DRIVER)
    except OSError as error:
        sys.exit(str(error))
    status = cuda.cuInit(0) or _synchronize(cuda)
    print(f"CUDA error {status}" if status else "ready", flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    _probe()
