"""Reads what a job was given from its variables. Not every cluster enforces that, so the worker keeps to it itself."""

from collections.abc import Mapping
from dataclasses import dataclass

from sweeper.engine.hardware import job_gpus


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
        gpus = job_gpus(env)
        mib = (
            number("SLURM_MEM_PER_NODE")
            or number("SLURM_MEM_PER_GPU") * len(gpus)
            or number("SLURM_MEM_PER_CPU") * cores
        )
        return cls(
            env["SLURM_JOB_ID"], number("SLURM_RESTART_COUNT"), cores, mib << 20 or None, ",".join(gpus)
        )
