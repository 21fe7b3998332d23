"""Works out why an attempt ended, from what it left behind."""

import re
import signal
from dataclasses import dataclass

from sweeper.model import Reason, Usage
from sweeper.store.series.curves import Progress

_GPU_FULL = re.compile(
    r"(CUDA|HIP|MPS backend)(( driver)? error:)? out of memory|Triton Error \[\w+\]: out of memory|OutOfMemoryError"
    r"|CU[A-Z]+(_STATUS)?_ALLOC_FAILED|DEVICE_ALLOCATION_FAILED|cudaErrorMemoryAllocation|CUDA_ERROR_OUT_OF_MEMORY"
    # These are JAX's and TensorFlow's. The third is a copy to the GPU that found no room.
    r"|RESOURCE_EXHAUSTED|ResourceExhaustedError|Dst tensor is not initialized|Status: out of memory"
)
_TENSORFLOW_ON_HOST = re.compile(r"OOM when allocating .* on \S*device:CPU")
_GPU_FAULT = re.compile(
    r"No CUDA GPUs are available|CUDA unknown error|CUDA driver initialization failed|uncorrectable ECC"
    r"|CUDA error: (unknown error|no CUDA-capable device)"
)
_HOST_FULL = re.compile(
    r"\b_?(Array)?MemoryError\b|DefaultCPUAllocator: (can't|not enough)|std::bad_alloc|HOST_ALLOCATION_FAILED"
)
_GRAPH_ERROR = "Graph execution error"
_KILLED = re.compile(r"signal: Killed|SIGKILL|\bKilled\b")
_DISK_FULL = re.compile(r"No space left on device|Disk quota exceeded|PytorchStreamWriter failed writing")
_SHARED_MEMORY = re.compile(r"/torch_|/dev/shm|shared memory")
_ERROR_LINE = re.compile(r"^(?:\[rank\d+\]: )?([\w.]*(?:Error|Exception)\b.*)$", re.MULTILINE)


@dataclass(frozen=True)
class Verdict:
    reason: Reason
    message: str = ""
    host_memory: bool = False


def judge(
    status: int | None, progress: Progress, asked: Reason | None, output: str, oom_kill: bool | None
) -> Verdict:
    """Return why an attempt ended.

    `status` is None if the warm server died. `asked` is why we told it to stop, if we did. `oom_kill` says
    whether the kernel has just killed something for memory, and is None where the kernel does not say.
    """
    if progress.returned:
        return Verdict(Reason.DONE)
    error = _error(progress, output)
    if _DISK_FULL.search(error) and not _SHARED_MEMORY.search(error):
        return Verdict(Reason.DISK_FULL, error)
    if asked:
        return Verdict(asked)
    if status is None:
        return Verdict(Reason.NODE_LOST, "its warm server died")
    # TensorFlow gives the cause of a graph's error last, below a stack trace.
    cause = error + (output.rpartition(_GRAPH_ERROR)[2] if _GRAPH_ERROR in error else "")
    if _GPU_FULL.search(cause):
        return Verdict(Reason.OUT_OF_MEMORY, error, host_memory=bool(_TENSORFLOW_ON_HOST.search(cause)))
    killed = status in (-signal.SIGKILL, 128 + signal.SIGKILL)
    # macOS keeps no count, and kills for memory with the same signal.
    if (killed and oom_kill is not False) or (oom_kill and _KILLED.search(output)):
        return Verdict(Reason.OUT_OF_MEMORY, "the system killed it for memory", host_memory=True)
    if _HOST_FULL.search(error):
        return Verdict(Reason.OUT_OF_MEMORY, error, host_memory=True)
    if status < 0:
        return Verdict(Reason.CRASHED, f"died of {_signal_name(-status)}")
    if status == 0:
        return Verdict(Reason.CRASHED, "exited before its function returned")
    return Verdict(Reason.CRASHED, error or f"exited with status {status}")


def blames_gpu(message: str) -> bool:
    return bool(_GPU_FAULT.search(message))


def _error(progress: Progress, output: str) -> str:
    if progress.raised:
        text = " ".join(progress.raised["text"].split())
        return f"{progress.raised['kind']}: {text}".removesuffix(": ")[:500]
    # torchrun ends with an error of its own, which says only that a child failed.
    errors = [line for line in _ERROR_LINE.findall(output) if "ChildFailedError" not in line]
    if errors:
        return str(errors[-1].strip()[:500])
    last = output.strip().rpartition("\n")[2][:500]
    return last if any(pattern.search(last) for pattern in (_GPU_FULL, _HOST_FULL, _DISK_FULL)) else ""


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def usage_of(progress: Progress) -> Usage:
    return Usage(
        step=progress.finished,
        total_steps=progress.total_steps,
        step_at=progress.finished_at,
        first_step=progress.first_step,
        saved_step=progress.saved_step,
        resumable=progress.resumable,
        old_schedule=progress.old_schedule,
    )
