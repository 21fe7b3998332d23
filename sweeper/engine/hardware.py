"""Reads this machine's GPUs through NVML, and its cores and memory within any cgroup limit."""

import os
import platform
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import pynvml

from sweeper.errors import SweeperError
from sweeper.model import UNMONITORED, Gpu, Machine

APPLE = "mps"
MPS_CONTROL = "nvidia-cuda-mps-control"
# AMD's runtime obeys CUDA_VISIBLE_DEVICES only without these.
AMD_VISIBLE = ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")
VISIBLE = ("CUDA_VISIBLE_DEVICES", *AMD_VISIBLE)
# There is a GPU, so running without one would surprise. The first follows a driver update with no reboot.
_BROKEN = (pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH, pynvml.NVML_ERROR_GPU_IS_LOST)


def _ask(question: Callable[..., Any], *args: Any) -> Any:
    """Call NVML, and return None if it fails. Drivers, GPUs and containers each leave out some figures."""
    try:
        return question(*args)
    except pynvml.NVMLError:
        return None


def _handle(gpu: str) -> Any:
    if gpu.isdigit():
        return _ask(pynvml.nvmlDeviceGetHandleByIndex, int(gpu))
    return _ask(pynvml.nvmlDeviceGetHandleByUUID, gpu)


def _first_slice(handle: Any) -> Any:
    """Return the slice that CUDA uses of a GPU that MIG has split. NVML tells only root about the whole."""
    places = range(_ask(pynvml.nvmlDeviceGetMaxMigDeviceCount, handle) or 0)
    return next(
        filter(None, (_ask(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, i) for i in places)), None
    )


def _has_driver() -> bool:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        if error.value in _BROKEN:
            raise SweeperError(
                f"NVIDIA's driver is installed but does not work: {error}. Reboot, and check that nvidia-smi "
                "lists your GPUs. To go on without them, set CUDA_VISIBLE_DEVICES to -1."
            ) from None
        return False
    return True


def job_gpus(env: Mapping[str, str]) -> list[str]:
    """Return the GPUs, of any make, that Slurm has given to this job. Outside a job there are none."""
    # Where cgroups hide the other GPUs, SLURM_JOB_GPUS does not have the numbers that the job sees.
    listed = next((env[name] for name in (*VISIBLE, "SLURM_JOB_GPUS") if name in env), "")
    return listed.split(",") if "SLURM_JOB_ID" in env and listed not in ("", "-1", "NoDevFiles") else []


def visible_gpus() -> list[str]:
    """Return the GPUs that the user allows, numbered as `nvidia-smi` numbers them.

    A Slurm job's GPUs count even without NVML, so that its runs never fall back to the CPU.
    """
    given = job_gpus(os.environ)
    allowed = ",".join(given) or os.environ.get("CUDA_VISIBLE_DEVICES")
    if allowed in ("", "-1") or not _has_driver():
        return given
    indices = [str(index) for index in range(_ask(pynvml.nvmlDeviceGetCount) or 0)]
    gpus = indices if allowed is None else _chosen(allowed, indices)
    if given and not gpus:
        raise SweeperError(
            f"Slurm gave this job GPU {allowed}, which NVIDIA's driver on {platform.node()} does not list. "
            "Check nvidia-smi there, or leave out that node with sbatch's --exclude."
        )
    if gpus:  # Ray opens GPU 0 when it starts, whether or not that is used
        _require_answer("0", "every GPU", rest=[])
    for gpu in sorted(set(gpus) & set(indices) - {"0"}):
        _require_answer(gpu, "it", rest=[other for other in gpus if other != gpu])
    return gpus


def _require_answer(index: str, left_out: str, rest: list[str]) -> None:
    """Raise if a GPU cannot be opened, since NVML counts such GPUs too."""
    try:
        pynvml.nvmlDeviceGetHandleByIndex(int(index))
    except pynvml.NVMLError as error:
        raise SweeperError(
            f"GPU {index} does not answer: {error}. Reboot, and check that nvidia-smi lists it. "
            f"To leave out {left_out}, set CUDA_VISIBLE_DEVICES to {','.join(rest) or -1}."
        ) from None


def _chosen(allowed: str, indices: list[str]) -> list[str]:
    found: list[str] = []
    for word in (word.strip() for word in allowed.split(",")):
        matches = [word] if word in indices or (word.startswith("MIG-") and _handle(word)) else []
        if word.startswith("GPU-"):
            matches = [
                i for i in indices if (_ask(pynvml.nvmlDeviceGetUUID, _handle(i)) or "").startswith(word)
            ]
        if len(matches) != 1 or matches[0] in found:
            break  # as CUDA does: the list ends at its first bad entry, which is how -1 hides them all
        found += matches
    return found


def has_apple_gpu() -> bool:
    return sys.platform == "darwin" and platform.machine() == "arm64"


def has_mps(env: Mapping[str, str]) -> bool:
    return shutil.which(MPS_CONTROL, path=env.get("PATH")) is not None


class Device:
    def __init__(self, gpu: str) -> None:
        self.id = gpu
        self._memory: tuple[int, int] | None = None  # total and free, when it last said
        _ask(pynvml.nvmlInit)
        named = None if gpu == APPLE else _handle(gpu)
        self._handle = named and (_first_slice(named) or named)
        whole = named and (_ask(pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle, named) or named)
        unnamed = "Apple GPU" if gpu == APPLE else "GPU" if named else UNMONITORED
        self.name: str = self._get(pynvml.nvmlDeviceGetName) or unnamed
        self.capability: tuple[int, int] | None = whole and _ask(
            pynvml.nvmlDeviceGetCudaComputeCapability, whole
        )
        self.uuid: str | None = self._get(pynvml.nvmlDeviceGetUUID)
        self.exclusive = (
            self._get(pynvml.nvmlDeviceGetComputeMode) == pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS
        )
        self.driver: str | None = _ask(pynvml.nvmlSystemGetDriverVersion)
        self.driver_cuda: int | None = _ask(pynvml.nvmlSystemGetCudaDriverVersion)  # 12040 is 12.4

    def _get(self, question: Callable[..., Any]) -> Any:
        return _ask(question, self._handle) if self._handle else None

    def is_lost(self) -> bool:
        """Say whether the GPU has fallen off the bus."""
        try:
            if self._handle:
                pynvml.nvmlDeviceGetMemoryInfo(self._handle)
        except pynvml.NVMLError as error:
            return bool(error.value == pynvml.NVML_ERROR_GPU_IS_LOST)
        return False

    def read(self) -> Gpu:
        # A GPU that reports no memory of its own (Apple's, a Jetson's) shares the machine's.
        memory = self._get(pynvml.nvmlDeviceGetMemoryInfo)
        self._memory = (memory.total, memory.free) if memory else self._memory
        total, free = self._memory or _memory()
        rates = self._get(pynvml.nvmlDeviceGetUtilizationRates)
        milliwatts = self._get(pynvml.nvmlDeviceGetPowerUsage)
        use, watts = rates and rates.gpu / 100, None if milliwatts is None else milliwatts / 1000
        return Gpu(self.id, self.name, total, total - free, use, watts)

    def processes(self) -> dict[int, int]:
        """Return bytes by process id. In a container the ids may be the host's, and the bytes missing."""
        running = self._get(pynvml.nvmlDeviceGetComputeRunningProcesses) or []
        return {process.pid: process.usedGpuMemory or 0 for process in running}


def read_machine(name: str, gpus: Sequence[Gpu] = (), has_mps: bool = False) -> Machine:
    total, available = _memory()
    return Machine(name, cores(), total, available, tuple(gpus), has_mps)


def cores() -> float:
    count: float = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in _cgroups("cpu"):
        quota = _numbers(group / "cpu.max") or [
            *_numbers(group / "cpu.cfs_quota_us"),
            *_numbers(group / "cpu.cfs_period_us"),
        ]
        if len(quota) == 2 and quota[0] > 0:
            count = min(count, quota[0] / quota[1])
    return count


def _memory() -> tuple[int, int]:
    memory = psutil.virtual_memory()
    total, available = memory.total, memory.available
    for group in _cgroups("memory"):
        limit = _numbers(group / "memory.max") or _numbers(group / "memory.limit_in_bytes")
        used = _numbers(group / "memory.current") or _numbers(group / "memory.usage_in_bytes")
        if limit and used and limit[0] < memory.total:
            stat = _table(group / "memory.stat")
            cache = sum(
                stat.get(f"total_{key}", stat.get(key, 0)) for key in ("inactive_file", "active_file")
            )
            total, available = min(total, limit[0]), min(available, max(0, limit[0] - used[0] + cache))
    return total, available


def oom_kills(vmstat: Path = Path("/proc/vmstat")) -> int | None:
    """Return how often the kernel has killed a process for memory, or None where it does not say."""
    return _table(vmstat).get("oom_kill")


CGROUPS, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def _cgroups(controller: str) -> Iterator[Path]:
    """Yield this process's cgroup and those above it, in either version. Each may hold a limit."""
    with suppress(OSError):
        for line in MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                group = Path(path.lstrip("/"))
                yield from (CGROUPS / controllers / level for level in (group, *group.parents))


def _numbers(path: Path) -> list[int]:
    try:
        return [int(word) for word in path.read_text().split()]
    except (OSError, ValueError):  # "max" is no limit
        return []


def _table(path: Path) -> dict[str, int]:
    try:
        return {key: int(value) for key, value in map(str.split, path.read_text().splitlines())}
    except (OSError, ValueError):
        return {}
