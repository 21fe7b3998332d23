"""Runs sbatch, squeue, scancel and scontrol. None of this needs Slurm's accounting, which some clusters lack."""

import itertools
import math
import os
import re
import shlex
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from sweeper import processes
from sweeper.engine.hardware import VISIBLE
from sweeper.errors import Unfinished

_PATIENCE_S, _BRIEFLY_S = 60.0, 5.0
_ENDED = ("COMPLETED", "CANCELLED", "FAILED", "TIMEOUT", "NODE_FAIL", "PREEMPTED", "OUT_OF_MEMORY")
_FIELDS = (
    "JobID",
    "State",
    "Reason",
    "RestartCnt",
    "PreemptTime",
    "TimeLeft",
    "StartTime",
    "NodeList",
    "Command",
)
# These say how to reach the cluster. The other SLURM_ variables describe the job that we may be in.
_OF_THE_CLUSTER = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")
# With these, squeue would hide jobs of ours, scancel would spare them, and sbatch would block or make an array.
_IN_THE_WAY = (
    "SLURM_",
    "SLURMD_",
    "SQUEUE_",
    "SCANCEL_",
    "SBATCH_WAIT",
    "SBATCH_ARRAY_INX",
    "SBATCH_CLUSTERS",
)


class SlurmUnreachable(Unfinished):
    """Slurm could not be asked, so nothing is known about the jobs."""


class JobRefused(Exception):
    """sbatch did not take a job. The message is all that it said."""


@dataclass(frozen=True)
class QueueEntry:
    id: str
    state: str  # Slurm's word, such as PENDING or RUNNING
    reason: str = ""  # why it is pending, in Slurm's words
    restarts: int = 0
    preempted: bool = False
    seconds_left: float = math.inf
    starts_at: str = ""  # when Slurm expects a pending job to start
    node: str = ""
    script: Path = Path()

    @property
    def is_pending(self) -> bool:
        return self.state in (
            "PENDING",
            "REQUEUED",
            "REQUEUE_HOLD",
            "REQUEUE_FED",
            "RESV_DEL_HOLD",
            "SPECIAL_EXIT",
        )


def is_installed() -> bool:
    return shutil.which("sbatch") is not None


def submit(script: Path, env: Mapping[str, str]) -> str:
    """Submit a script, and return its job's id. The job gets `env`."""
    # Directives yield to SBATCH_ variables, which many sites set. The command line does not.
    head = itertools.takewhile(lambda line: line.startswith("#"), script.read_text().splitlines())
    options = [word for line in head if line.startswith("#SBATCH ") for word in shlex.split(line)[1:]]
    own = {name: value for name, value in _clean(env).items() if name not in VISIBLE}
    try:
        output = processes.output(["sbatch", "--parsable", *options, str(script)], _PATIENCE_S, env=own)
    except (processes.Failed, OSError) as error:
        raise JobRefused(getattr(error, "stderr", "").strip() or f"sbatch: {error}") from None
    # A site's wrapper may print more than the id.
    if not (ids := re.findall(r"^(?:Submitted batch job )?(\d+)(?:;.*)?$", output, re.MULTILINE)):
        raise JobRefused(output.strip() or "sbatch printed no job id")
    return str(ids[-1])


def named(name: str) -> list[QueueEntry]:
    """Return this user's jobs of that name that are in the queue."""
    return sorted(
        _squeue([f"--name={name}", f"--user={os.getuid()}"], _PATIENCE_S), key=lambda job: int(job.id)
    )


def find(job_id: str, patience_s: float = _PATIENCE_S) -> QueueEntry | None:
    """Return a job, or None if it has left the queue."""
    try:
        return next(iter(_squeue([f"--jobs={job_id}"], patience_s)), None)
    except SlurmUnreachable as error:
        if "Invalid job id" in str(error):
            return None
        raise


def cancel(name: str, jobs: Sequence[QueueEntry], only_pending: bool = False) -> None:
    """Cancel those of the jobs that have this name and are this user's. One that has just ended is no error."""

    def ids(among: Sequence[QueueEntry]) -> set[str]:  # scancel fails on a job that is ending already
        return {job.id for job in among if (job.is_pending if only_pending else job.state != "COMPLETING")}

    if not ids(jobs):
        return
    filters = [f"--name={name}", f"--user={os.getuid()}", *(["--state=PENDING"] if only_pending else [])]
    try:
        _ask(["scancel", *filters, *sorted(ids(jobs))])
    except SlurmUnreachable:
        if ids(jobs) & ids(named(name)):
            raise


def requeue(job_id: str) -> None:
    _ask(["scontrol", "requeue", job_id])


def label(job_id: str) -> str:
    """Return what a worker's journal calls a job of this cluster. Several clusters may share a disk."""
    return f"slurm:{_cluster_name()}:{job_id}"


def id_of(label: str) -> str:
    return label.rpartition(":")[2]


def is_over(job_label: str, restarts: int) -> bool:
    """Say whether Slurm is sure that a job has ended, or has been requeued since it had this many restarts."""
    job_id = id_of(job_label)
    try:
        if not (job_id.isdigit() and is_installed() and job_label == label(job_id)):
            return False
        job = find(job_id, _BRIEFLY_S)
    except SlurmUnreachable:
        return False
    # While it is completing, its runs may still be saving.
    return job is None or job.state in _ENDED or (job.restarts > restarts and job.state != "COMPLETING")


@cache
def _cluster_name() -> str:
    if name := os.environ.get("SLURM_CLUSTER_NAME"):
        return name
    found = re.search(
        r"^ClusterName\s*=\s*(\S+)", _ask(["scontrol", "show", "config"], _BRIEFLY_S), re.MULTILINE
    )
    return found[1] if found else ""


def _clean(env: Mapping[str, str]) -> dict[str, str]:
    return {name: env[name] for name in env if name in _OF_THE_CLUSTER or not name.startswith(_IN_THE_WAY)}


def _ask(argv: list[str], patience_s: float = _PATIENCE_S) -> str:
    try:
        return processes.output(argv, patience_s, env=_clean(os.environ), start_new_session=True)
    except (processes.Failed, OSError) as error:
        raise SlurmUnreachable(
            f"{argv[0]} failed: {error}. Check that Slurm answers, and try again."
        ) from None


def _squeue(filters: list[str], patience_s: float) -> list[QueueEntry]:
    columns = ":|,".join(_FIELDS) + ":"
    output = _ask(["squeue", "--all", "--noheader", f"--Format={columns}", *filters], patience_s)
    rows = (line.split("|", len(_FIELDS) - 1) for line in output.splitlines())
    return [_job(*row) for row in rows if len(row) == len(_FIELDS) and row[0].isdigit()]


def _job(*row: str) -> QueueEntry:
    job_id, state, reason, restarts, preempted, left, starts_at, node, script = row
    return QueueEntry(
        job_id,
        state,
        "" if reason == "None" else reason,
        int(restarts),
        preempted[:1].isdigit(),
        seconds(left),
        starts_at if starts_at[:1].isdigit() else "",
        node,
        Path(script),
    )


def seconds(text: str) -> float:
    """Read a time that squeue printed. It calls a negative one INVALID."""
    if not (found := re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", text)):
        return 0.0 if text == "INVALID" else math.inf
    return float(
        sum(int(part or 0) * unit for part, unit in zip(found.groups(), (86400, 3600, 60, 1), strict=True))
    )
