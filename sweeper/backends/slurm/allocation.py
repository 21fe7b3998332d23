"""Reads what a job was given from its variables. Not every cluster enforces that, so the worker keeps to it itself."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Allocation:
    job_id: str
    restarts: int
    cores: int
    memory_bytes: int | None  # None: all of the node's, or Slurm does not count it
    gpus: str  # as CUDA_VISIBLE_DEVICES lists them

    @classmethod
    def of(cls, env: Mapping[str, str]) -> "Allocation":
        def number(name: str) -> int:
            return int(env[name]) if env.get(name, "").isdigit() else 0

        cores = number("SLURM_CPUS_ON_NODE") or number("SLURM_CPUS_PER_TASK") or 1
        # Where cgroups hide the other GPUs, only CUDA_VISIBLE_DEVICES has the numbers that the job sees.
        gpus = env.get("CUDA_VISIBLE_DEVICES", env.get("SLURM_JOB_GPUS", "")).replace("NoDevFiles", "")
        mib = (
            number("SLURM_MEM_PER_NODE")
            or number("SLURM_MEM_PER_GPU") * len(list(filter(None, gpus.split(","))))
            or number("SLURM_MEM_PER_CPU") * cores
        )
        return cls(env["SLURM_JOB_ID"], number("SLURM_RESTART_COUNT"), cores, mib << 20 or None, gpus)
