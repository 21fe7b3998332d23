"""Reading the machine, judging endings, and checking torch against a GPU."""

import json
import os
import re
import signal
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

from sweeper.engine import hardware
from sweeper.engine.device.attempt_env import base_environment
from sweeper.engine.device.endings import judge
from sweeper.engine.support import TorchBuild, unsupported
from sweeper.model import GIB, Reason, Sweep
from sweeper.offers import gpu_specs
from sweeper.project import interpreter
from sweeper.project.imports import heavy_imports
from sweeper.settings import Settings
from sweeper.store.series.curves import Progress
from tests.standins import nvml


def test_cuda_visible_devices_is_read_as_cuda_reads_it(tmp_path):
    cases = {"2,0": ["2", "0"], "": [], "-1": [], "1,7,0": ["1"], " 1, 2": ["1", "2"], "GPU-00000002": ["2"]}
    script = (
        "import json, os, sys; from sweeper.engine.hardware import visible_gpus as seen\n"
        "print(json.dumps([seen(), {v: os.environ.update(CUDA_VISIBLE_DEVICES=v) or seen() for v in sys.argv[1:]}]))"
    )
    env = os.environ | nvml.build(tmp_path, [nvml.A100] * 3)
    env.pop("CUDA_VISIBLE_DEVICES", None)
    output = subprocess.check_output([sys.executable, "-c", script, *cases], env=env)
    assert json.loads(output) == [["0", "1", "2"], cases]


def test_a_broken_driver_is_an_error_and_a_missing_one_is_no_gpu(tmp_path):
    script = "from sweeper.engine.hardware import visible_gpus; print(visible_gpus())"
    env = os.environ | nvml.build(tmp_path) | {"CUDA_VISIBLE_DEVICES": "0"}
    mismatch, not_loaded = (
        subprocess.run(
            [sys.executable, "-c", script], env=env | {"STANDIN_NVML_ERROR": code}, capture_output=True
        )
        for code in ("18", "9")
    )
    assert b"SweeperError: NVIDIA's driver is installed but does not work" in mismatch.stderr
    assert not_loaded.stdout == b"[]\n"


@pytest.mark.parametrize(
    ("lost", "allowed", "said"),
    [
        ("1", "0,1,2", "GPU 1 does not answer: GPU is lost. .* CUDA_VISIBLE_DEVICES to 0,2[.]"),
        ("1", "0,2", r"\['0', '2'\]"),
        ("0", "2", "GPU 0 does not answer: GPU is lost. .* CUDA_VISIBLE_DEVICES to -1[.]"),
    ],
)
def test_a_gpu_that_is_counted_but_does_not_open_is_named(tmp_path, lost, allowed, said):
    script = "from sweeper.engine.hardware import visible_gpus; print(visible_gpus())"
    env = nvml.build(tmp_path, [nvml.A100] * 3) | {"CUDA_VISIBLE_DEVICES": allowed, "STANDIN_NVML_LOST": lost}
    done = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | env, capture_output=True, text=True
    )
    assert re.search(said, done.stdout + done.stderr)


@pytest.mark.parametrize("allowed", ["1", "MIG-00000001-aaaa"])
def test_a_split_gpu_has_the_name_and_memory_of_its_slice(tmp_path, allowed):
    script = (
        "import json; from sweeper.engine.hardware import Device, visible_gpus\n"
        "[gpu] = map(Device, visible_gpus())\n"
        "print(json.dumps([gpu.name, gpu.capability, gpu.read().memory_bytes]))"
    )
    env = os.environ | nvml.build(tmp_path) | {"CUDA_VISIBLE_DEVICES": allowed}
    (tmp_path / "split").touch()
    name, capability, size = json.loads(subprocess.check_output([sys.executable, "-c", script], env=env))
    assert (name, capability, size) == ("NVIDIA A100-SXM4-40GB MIG 2g.10gb", [8, 0], 10 * GIB)
    assert gpu_specs.find(name) is None  # or a slice's speed would price whole GPUs


V2 = {"box/cpu.max": "50000 100000", "box/job/cpu.max": "max 100000", "box/job/memory.max": "max"}
V2 |= {"box/memory.max": GIB, "box/memory.current": GIB // 2, "box/memory.stat": f"inactive_file {GIB // 4}"}
V1 = {"cpu,cpuacct/cpu.cfs_quota_us": 50000, "cpu,cpuacct/cpu.cfs_period_us": 100000}
V1 |= {"memory/memory.limit_in_bytes": GIB, "memory/memory.usage_in_bytes": GIB // 4}


@pytest.mark.parametrize(
    ("membership", "files"), [("0::/box/job", V2), ("3:cpu,cpuacct:/d/1\n2:memory:/d/1", V1)]
)
def test_cgroup_limits_are_respected(tmp_path, monkeypatch, membership, files):
    for name, content in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(hardware, "CGROUPS", tmp_path)
    monkeypatch.setattr(hardware, "MEMBERSHIP", tmp_path / "membership")
    machine = hardware.read_machine("m")
    assert (machine.cores, machine.memory_bytes, machine.available_bytes) == (0.5, GIB, GIB * 3 // 4)


def test_a_system_without_proc_or_affinity_is_still_read(tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "MEMBERSHIP", tmp_path / "none")
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    assert hardware.cores() == os.cpu_count()
    assert hardware.oom_kills(tmp_path / "none") is None
    apple = hardware.Device(hardware.APPLE).read()
    assert (apple.card, apple.memory_bytes) == ("Apple GPU", hardware.read_machine("m").memory_bytes)


@pytest.mark.parametrize(
    ("status", "output", "oom_kill", "reason", "host"),
    [
        (1, "torch.OutOfMemoryError: CUDA out of memory. Tried\n", False, Reason.OUT_OF_MEMORY, False),
        (
            1,
            "[rank1]: RuntimeError: CUDA error: out of memory\nChildFailedError: \n",
            False,
            Reason.OUT_OF_MEMORY,
            False,
        ),
        (1, "RuntimeError: CUDA out of memory\nrecovered\nKeyError: 3\n", False, Reason.CRASHED, False),
        (-signal.SIGKILL, "", True, Reason.OUT_OF_MEMORY, True),
        (-signal.SIGKILL, "", None, Reason.OUT_OF_MEMORY, True),
        (-signal.SIGKILL, "", False, Reason.CRASHED, False),
        (
            1,
            "RuntimeError: DataLoader worker (pid 5) is killed by signal: Killed.\n",
            True,
            Reason.OUT_OF_MEMORY,
            True,
        ),
        (1, "MemoryError\n", False, Reason.OUT_OF_MEMORY, True),
        (1, "OSError: [Errno 28] No space left on device\n", False, Reason.DISK_FULL, False),
        (
            1,
            "RuntimeError: unable to write to file </torch_1>: No space left on device\n",
            False,
            Reason.CRASHED,
            False,
        ),
    ],
)
def test_endings(status, output, oom_kill, reason, host):
    verdict = judge(status, Progress(), None, output, oom_kill)
    assert (verdict.reason, verdict.host_memory) == (reason, host)


_TF = "tensorflow.python.framework.errors_impl"
_GRAPH = (
    "Graph execution error:\n\nDetected at node conv defined at (most recent call last):\n"
    + "  File x\n" * 99
)
_TF_OOM = (
    "OOM when allocating tensor with shape[32,64] and type float on /job:localhost/replica:0/task:0/device"
)


@pytest.mark.parametrize(
    ("error", "short_of"),
    [
        ("RuntimeError: cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", "gpu"),
        ("RuntimeError: cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED", "host"),
        ("RuntimeError: cuDNN error: CUDNN_STATUS_INTERNAL_ERROR", None),
        ("RuntimeError: cuFFT error: CUFFT_ALLOC_FAILED", "gpu"),
        ("RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", "gpu"),
        ("RuntimeError: Triton Error [CUDA]: out of memory", "gpu"),
        ("torch._inductor.exc.InductorError: RuntimeError: Triton Error [CUDA]: out of memory", "gpu"),
        ("RuntimeError: Triton Error [CUDA]: invalid argument", None),
        ("RuntimeError: CUDA driver error: out of memory", "gpu"),
        (
            "jax.errors.JaxRuntimeError: RESOURCE_EXHAUSTED: Out of memory while trying to allocate 9 bytes.",
            "gpu",
        ),
        (f"{_TF}.ResourceExhaustedError: {_TF_OOM}:GPU:0 by allocator GPU_0_bfc", "gpu"),
        (f"{_TF}.ResourceExhaustedError: {_GRAPH}{_TF_OOM}:GPU:0 by allocator GPU_0_bfc", "gpu"),
        (f"{_TF}.ResourceExhaustedError: {_GRAPH}{_TF_OOM}:CPU:0 by allocator cpu", "host"),
        (f"{_TF}.InternalError: {_GRAPH}Dst tensor is not initialized.", "gpu"),
        (f"{_TF}.InvalidArgumentError: {_GRAPH}Incompatible shapes", None),
    ],
    ids=lambda value: str(value)[-40:],
)
def test_each_librarys_words_for_running_out_of_memory(error, short_of):
    kind, _, text = error.partition(": ")
    for progress in (Progress(), Progress(raised={"kind": kind.rpartition(".")[2], "text": text})):
        verdict = judge(1, progress, None, f"Traceback (most recent call last):\n{error}\n", False)
        assert verdict.reason is (Reason.OUT_OF_MEMORY if short_of else Reason.CRASHED)
        assert verdict.host_memory == (short_of == "host")


@pytest.mark.parametrize(
    ("users", "jax", "tensorflow"),
    [
        ({}, "false", "true"),
        ({"XLA_PYTHON_CLIENT_PREALLOCATE": "true", "TF_FORCE_GPU_ALLOW_GROWTH": "false"}, "true", "false"),
        ({"XLA_PYTHON_CLIENT_MEM_FRACTION": ".2"}, None, "true"),
    ],
)
def test_preallocation_is_off_unless_the_user_set_it(users, jax, tensorflow):
    env = base_environment(
        users,
        SimpleNamespace(
            folder="",
            signals="",
            secrets={},
            read_only=False,
            snapshot=None,
            python=None,
            settings={"command": None},
        ),
    )
    assert (env.get("XLA_PYTHON_CLIENT_PREALLOCATE"), env["TF_FORCE_GPU_ALLOW_GROWTH"]) == (jax, tensorflow)


BUILD = TorchBuild("2.14.1", "13.0", "sm_75 sm_80 sm_86 sm_90 sm_100 sm_120")


@pytest.mark.parametrize(
    ("build", "capability", "driver_cuda", "bf16", "problem"),
    [
        (BUILD, (8, 9), 13000, True, None),
        (BUILD, None, None, True, None),
        (BUILD, (7, 0), 13000, False, "built for an older CUDA"),
        (BUILD, (13, 0), 13000, False, "built for a newer CUDA"),
        (replace(BUILD, architectures="sm_90 compute_90"), (13, 0), 13000, False, None),
        (BUILD, (8, 0), 12040, False, "Upgrade the driver to 580 or newer"),
        (BUILD, (7, 5), 13000, True, "sweeper.resources.bf16=false"),
        (replace(BUILD, cuda=None), (8, 0), 13000, False, "built without CUDA"),
    ],
)
def test_torch_support(build, capability, driver_cuda, bf16, problem):
    gpu = SimpleNamespace(
        id="0", name="A GPU", capability=capability, driver="550.1", driver_cuda=driver_cuda
    )
    found = unsupported(build, gpu, bf16)
    assert found is None if problem is None else problem in found


def test_preloading_follows_the_projects_own_imports(project):
    (project.path / "pack").mkdir()
    project.code("from pack import model\nimport os, pandas", "job.py")
    project.code("from . import data\nimport torch.nn as nn", "pack/model.py")
    project.code("def load():\n    from sklearn.datasets import load_digits", "pack/data.py")
    project.code("", "pandas.py")
    project.code("import matplotlib", "unrelated.py")
    sweep = Sweep("s", "s.yaml", project.path, Settings(entry="job:main"), (), ())
    assert heavy_imports(sweep, interpreter.ours()) == ["sklearn.datasets", "torch", "torch._dynamo"]
