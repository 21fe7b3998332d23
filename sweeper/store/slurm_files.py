"""Keeps the scripts, logs and endings of a sweep's Slurm jobs. Which jobs are in the queue, only Slurm knows."""

import hashlib
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from sweeper.errors import SweeperError
from sweeper.store.folder import Folder, next_name, numbered
from sweeper.store.jsonl import read_json, swap_in, write_json
from sweeper.store.storage import Disk

_LEAVING_S = 20.0


def job_name(folder: Folder) -> str:
    """Return the name of a folder's jobs, by which they are found. A copy of the folder has another."""
    path = folder.path.resolve()
    plain = re.sub(r"[^A-Za-z0-9_.-]", "_", path.name)[:40]
    return f"sweeper-{plain}-{hashlib.sha256(os.fsencode(path)).hexdigest()[:8]}"


def job_names(folder: Folder) -> list[str]:
    """Return every name that a folder's jobs may have. It had others before it was moved."""
    scripts = (path.read_text(errors="replace") for path in folder.slurm.glob("*/*.sh"))
    earlier = (name for text in scripts for name in re.findall(r"(?m)^#SBATCH --job-name=([\w.-]+)$", text))
    return list(dict.fromkeys([job_name(folder), *earlier]))


def margin_s(stop_grace_s: float) -> float:
    """Return how long before its time limit a job begins to save."""
    return stop_grace_s + _LEAVING_S


@dataclass(frozen=True)
class Submitted:
    """Holds the files of the jobs that one `run` submitted, and of those that were added while they were queued."""

    folder: Folder
    name: str

    @classmethod
    def new(cls, folder: Folder, start: str) -> "Submitted":
        made = cls(folder, next_name(numbered(folder.slurm, "")))
        write_json(made.path / "start.json", {"start": start}, durable=True)
        return made

    @classmethod
    def newest(cls, folder: Folder) -> "Submitted | None":
        found = numbered(folder.slurm, "")
        return cls(folder, found[-1].name) if found else None

    @property
    def path(self) -> Path:
        return self.folder.slurm / self.name

    @cached_property
    def start(self) -> str:
        """Return the name of the start that the jobs' workers share."""
        start = (read_json(path := self.path / "start.json") or {}).get("start")
        if not isinstance(start, str) or not re.fullmatch(r"[\w-]{1,64}", start):
            raise SweeperError(f"{path} is damaged. Run this again after: sweeper stop {self.folder.name}")
        return start

    def scripts(self) -> list[Path]:
        return numbered(self.path, ".sh")

    def save_script(self, text: str) -> Path:
        """Store a script, unless it is the newest already, and return its path."""
        scripts = self.scripts()
        if scripts and scripts[-1].read_bytes() == os.fsencode(text):
            return scripts[-1]
        swap_in(path := self.path / f"{next_name(scripts)}.sh", os.fsencode(text), durable=True)
        return path

    def log(self, job_id: str) -> Path:
        return self.path / f"{job_id}.log"

    def begun(self) -> list[str]:
        """Return the ids of the jobs that Slurm has started."""
        return sorted((path.stem for path in self.path.glob("*.log") if path.stem.isdigit()), key=int)

    def trouble(self, job_id: str) -> str | None:
        """Return why a job left work undone: nothing if all was well, and None if it could not say."""
        record = read_json(self.path / f"{job_id}.json")
        return None if record is None or record.get("trouble") is None else str(record["trouble"])

    def set_trouble(self, job_id: str, text: str | None) -> None:
        with suppress(OSError):  # the job's log says it too
            write_json(self.path / f"{job_id}.json", {"trouble": text})

    def nodes_reach_wandb(self) -> bool | None:
        """Say whether the first job to start could reach W&B. It is None until one has tried."""
        record = read_json(self.path / "wandb.json")
        return None if record is None else bool(record.get("reachable"))

    def settle_wandb(self, reachable: bool) -> bool:
        """Record whether W&B can be reached, unless another job has, and return the answer that counts."""
        with suppress(OSError):
            Disk(self.path).create("wandb.json", {"reachable": reachable})
        settled = self.nodes_reach_wandb()
        return reachable if settled is None else settled
