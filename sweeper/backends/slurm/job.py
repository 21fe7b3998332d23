"""Is all that a Slurm job runs: `python -m sweeper.programs slurm-job FOLDER SUBMITTED GPUS`.

It starts one worker within the allocation, has it save before the time limit, and then requeues the job or lets
it end. So nothing has to stay alive on the login node.
"""

import math
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from contextlib import suppress
from dataclasses import replace
from functools import cache
from http.client import HTTPException
from pathlib import Path

import psutil

from sweeper import notify, process_tree, tracking
from sweeper.backends.slurm import commands
from sweeper.backends.slurm.allocation import Allocation
from sweeper.engine import hardware
from sweeper.errors import SweeperError
from sweeper.formatting import count
from sweeper.store import grids
from sweeper.store.folder import Folder
from sweeper.store.journal import History
from sweeper.store.results import Results
from sweeper.store.sharing import starts
from sweeper.store.slurm_files import Submitted, margin_s
from sweeper.tracking import account
from sweeper.trial import reaping
from sweeper.worker import supervisor, workers
from sweeper.worker.options import WorkerOptions
from sweeper.worker.supervisor import ControllerExit, ControllerProcess, Next, Stop

_ASK_EVERY_S = 600.0  # A time limit can be changed, and stands still while the job is suspended.
_ASK_AGAIN_S = 15.0
_CLEAN_UP_S = 5.0
_SAVE = Stop(signal.SIGUSR1, math.inf)  # Slurm sees to the rest, at the time limit
_HURRY = Stop(
    signal.SIGTERM, 12.0
)  # it has reached Ray too, which a worker whose runs have saved may wait long for
_GAVE_UP = "gave up:"


class SlurmJob:
    """Is the supervisor's environment in a Slurm job. Only Slurm starts another worker, by requeueing the job."""

    def __init__(self, submitted: Submitted, allocation: Allocation) -> None:
        self._submitted, self._folder, self._allocation = submitted, submitted.folder, allocation
        self._id, self._label = allocation.job_id, commands.label(allocation.job_id)
        self._why_terminated = cache(self._after_sigterm)
        self._terminated = self._is_hurrying = self._out_of_time = False
        self._ask_at, self._save_at = 0.0, math.inf
        self._margin_s: float | None = None
        self._step: subprocess.Popen[bytes] | None = None
        self._is_preempted = False
        self.trouble = ""

    def start(self) -> ControllerProcess:
        signal.signal(signal.SIGTERM, self._on_sigterm)
        reaping.adopt_orphans()
        allocation = self._allocation
        self._submitted.set_trouble(self._id, None)
        _log(f"began on {socket.gethostname()}, after {count(allocation.restarts, 'requeue')}")
        start = starts.load(self._folder, self._submitted.start)
        options = WorkerOptions(
            self._folder.path,
            join=start.name,
            code=start.code,
            job=self._label,
            workers=int(os.environ.get("SLURM_ARRAY_TASK_COUNT", 1)),
            job_restarts=allocation.restarts,
            cores=allocation.cores,
            memory_bytes=allocation.memory_bytes or math.inf,
            no_wandb=not self._worker_sees_to_wandb(),
        )
        worker = ControllerProcess.start(options, {"CUDA_VISIBLE_DEVICES": allocation.gpus})
        self._step = self._idle_step()
        return worker

    def _idle_step(self) -> "subprocess.Popen[bytes] | None":
        """Start a job step that ends as a preemption's grace time begins, of which Slurm tells only steps."""
        command = grids.newest(self._folder)["settings"]["command"] or [""]
        if Path(command[0]).name != "srun":  # before Slurm 22.05, the runs' own steps would wait for this one
            with suppress(OSError):
                return subprocess.Popen(
                    ["srun", "--overlap", "--ntasks=1", "sleep", "infinity"],
                    stdin=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                )
        return None

    def _on_sigterm(self, *_: object) -> None:
        self._terminated = True

    def should_stop(self) -> Stop | None:
        if self._terminated:
            self._is_hurrying = True
            return _HURRY
        if not self._out_of_time and self._is_time_to_save():
            self._out_of_time = True
            _log(f"is {'preempted' if self._is_preempted else 'near its time limit'}; its runs are saving")
        return _SAVE if self._out_of_time else None

    def _is_time_to_save(self) -> bool:
        """Ask Slurm now and then, and once more before saving. Only lengths of time are compared."""
        if self._step and self._step.poll() is not None:
            self._step, self._ask_at = None, 0.0
        if time.monotonic() < min(self._ask_at, self._save_at):
            return False
        self._ask_at = time.monotonic() + _ASK_AGAIN_S
        with suppress(commands.SlurmUnreachable):
            if job := commands.find(self._id, _ASK_AGAIN_S):
                if self._margin_s is None:
                    grace = grids.newest(self._folder)["settings"]["stop_grace"]
                    self._margin_s = min(margin_s(float(grace.removesuffix("s"))), job.seconds_left / 2)
                self._ask_at = time.monotonic() + _ASK_EVERY_S
                self._save_at = time.monotonic() + job.seconds_left - self._margin_s
                self._is_preempted = job.preempted
        return self._is_preempted or self._save_at - time.monotonic() < 1

    def tick(self) -> None:
        if self._is_hurrying:
            self._why_terminated()
        time.sleep(0.1)

    def after(self, exit: ControllerExit) -> Next:
        if self._step:
            self._step.terminate()
        trouble, requeue = self._verdict(exit)
        if requeue and not self._terminated:
            _end_descendants()  # Slurm ends a job as it requeues it
            if self._terminated:  # it may have been cancelled meanwhile
                requeue = self._why_terminated() is None
        if requeue:
            self._submitted.set_trouble(self._id, "")
            trouble = self._requeue()
        self.trouble = trouble
        self._submitted.set_trouble(self._id, trouble)
        _log(trouble or "has done its part")
        if trouble and not trouble.startswith(_GAVE_UP):  # a worker tells of its own troubles
            notify.send(f"{self._folder.path.name}: a Slurm job has ended early", f"Job {self._id} {trouble}")
        is_ended = exit.status in (workers.WorkerExit.HALTED, workers.WorkerExit.STOPPED)
        if is_ended or Results(self._folder).remaining().is_over:
            self._cancel_pending()
        _end_descendants()
        return "done"

    def _after_sigterm(self) -> str | None:
        """Return why Slurm is ending the job: nothing if it is to come back, and None for its time limit.

        A preempted job is requeued at once, since SIGKILL may follow at any moment.
        """
        job = None
        with suppress(commands.SlurmUnreachable):
            job = commands.find(self._id, _ASK_AGAIN_S)
        if job is None:
            return "was ended by Slurm, which did not say why."
        if job.restarts > self._allocation.restarts:  # Slurm has requeued it
            return ""
        if job.preempted:
            return self._requeue()
        self._out_of_time = job.seconds_left <= 0
        return None if self._out_of_time else "was cancelled."

    def _worker_sees_to_wandb(self) -> bool:
        """Say whether this job may send to W&B. All the jobs agree, so that there is only one sender."""
        if not tracking.is_online(self._folder):
            return True
        settled = self._submitted.nodes_reach_wandb()
        return self._submitted.settle_wandb(_answers(account.base_url())) if settled is None else settled

    def _verdict(self, exit: ControllerExit) -> tuple[str, bool]:
        """Return why the job leaves work undone, if it does, and whether it is to be requeued."""
        status = exit.status
        if status in (workers.WorkerExit.NOTHING_LEFT, workers.WorkerExit.STOPPED):
            return "", False
        if workers.is_stopped(self._folder, self._submitted.start):
            return "", False
        if self._terminated and (why := self._why_terminated()) is not None:
            return why, False
        if status in (workers.WorkerExit.HALTED, workers.WorkerExit.ERROR, workers.WorkerExit.BROKEN):
            return self._failure(), False
        if self._is_preempted or workers.made_progress(self._folder, self._label, self._allocation.restarts):
            return "", True
        if self._out_of_time:
            return (
                "reached its time limit with no run finished and no checkpoint saved, so it was not requeued. "
                "Raise sweeper.slurm.time, or have the runs save with sweeper.steps."
            ), False
        if exit.was_hung:
            return "had a worker that hung before any work was saved.", False
        hint = (
            " If it ran out of memory, raise sweeper.slurm.memory_gib." if status == -signal.SIGKILL else ""
        )
        return f"lost its worker, with status {status}, before any work was saved.{hint}", False

    def _failure(self) -> str:
        life = self._label, self._allocation.restarts
        sessions = History(self._folder).sessions.values()
        said = [one.message for one in sessions if (one.job, one.job_restarts) == life and one.message]
        return f"{_GAVE_UP} {said[-1]}" if said else f"failed. Log: {self._submitted.log(self._id)}"

    def _cancel_pending(self) -> None:
        name = os.environ["SLURM_JOB_NAME"]
        with suppress(commands.SlurmUnreachable):  # then they start, find nothing to do, and end
            ours = [job for job in commands.named(name) if job.script.parent.name == self._submitted.name]
            commands.cancel(name, [job for job in ours if job.is_pending], only_pending=True)

    def _requeue(self) -> str:
        """Requeue the job, or submit a new one where the cluster does not allow that. Return any trouble."""
        _log("is being requeued")
        try:
            commands.requeue(self._id)
        except commands.SlurmUnreachable as error:
            _log(f"could not be requeued, so another is being submitted: {error}")
            try:
                commands.submit(self._submitted.scripts()[-1], os.environ)
            except commands.JobRefused as refusal:
                return f"could be neither requeued nor submitted again: {refusal}"
        return ""


def _answers(url: str) -> bool:
    """Say whether a server answers, through the user's proxy if there is one. It is sent no key."""
    try:
        urllib.request.urlopen(urllib.request.Request(url, method="HEAD"), timeout=5).close()
    except urllib.error.HTTPError:
        return True
    except (OSError, ValueError, HTTPException):
        return False
    return True


def _end_descendants() -> None:
    """Give the worker's helpers time to send their messages and clean up, and then kill whatever is left."""
    patience_s = notify.PATIENCE_S if notify.among(os.environ) else _CLEAN_UP_S
    process_tree.end(process_tree.descendants(psutil.Process()), patience_s)
    with suppress(ChildProcessError):
        reaping.end_orphans(spare=())


def _log(text: str) -> None:
    with suppress(OSError):
        print(f"{time.strftime('%F %T')} This job {text}", file=sys.stderr, flush=True)


def with_gpus(allocation: Allocation, wanted: int) -> Allocation:
    """Return the allocation with the node's GPUs, if it is to have some and Slurm names none. Raise if it has none."""
    if allocation.gpus or not wanted:
        return allocation
    if not (gpus := hardware.visible_gpus()):
        raise SweeperError(
            f"This job was to have {count(wanted, 'GPU')}, and neither Slurm nor NVML names one on "
            f"{socket.gethostname()}. Choose a sweeper.slurm.partition with GPUs. If they are not NVIDIA's, "
            "list them in sweeper.slurm.setup, as in: export CUDA_VISIBLE_DEVICES=0,1"
        )
    return replace(allocation, gpus=",".join(gpus))


def main() -> int:
    folder, name, wanted = Folder(Path(sys.argv[1])), sys.argv[2], int("".join(sys.argv[3:]) or 0)
    try:
        job = SlurmJob(Submitted(folder, name), with_gpus(Allocation.of(os.environ), wanted))
        supervisor.supervise(job)
        return 1 if job.trouble else 0
    except SweeperError as error:
        print(error, file=sys.stderr)
        return error.exit_status


if __name__ == "__main__":
    sys.exit(main())
