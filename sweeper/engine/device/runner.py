"""Starts and measures every attempt on one GPU, or on one machine without GPUs. It runs inside an actor."""

import fcntl
import hashlib
import json
import os
import platform
import shutil
import socket
import sys
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil

from sweeper import processes
from sweeper.engine import disks, hardware
from sweeper.engine.device import attempt_env
from sweeper.engine.device.attempt import Output, RunningAttempt
from sweeper.engine.device.endings import blames_gpu
from sweeper.engine.device.mps import Mps
from sweeper.engine.device.stack import RunningStack
from sweeper.engine.device.warm import Server
from sweeper.engine.messages import Activity, ActorInfo, Assignment, Ending, Reading, Setup, Status
from sweeper.engine.ray.cluster import without_ray
from sweeper.engine.support import TorchBuild, not_found, unsupported
from sweeper.model import UNMONITORED, Reason, Run, Sweep
from sweeper.project import interpreter, snapshot, used
from sweeper.store import checkpoints
from sweeper.store.attempt_context import AttemptContext
from sweeper.store.folder import AttemptDir, Folder
from sweeper.store.jsonl import is_disk_full, write_json
from sweeper.store.placeholders import Redactor, UnsetVariable
from sweeper.store.series.adding import MetricSettings

_HELPER = ""  # the run id under which `prepare` and the torch check run


class Runner:
    def __init__(self, gpu: hardware.Device | None) -> None:
        self._gpu, self._host = gpu, socket.gethostname()
        self._running: dict[str, RunningAttempt] = {}
        self._stops: dict[tuple[str, str], tuple[Reason, float]] = {}
        self._idle_bytes = 0  # what others held on the GPU when we last had nothing on it

    def join(self, setup: Setup) -> ActorInfo:
        self._setup, self._folder = setup, Folder(Path(setup.folder))
        self._version = version("sweeper")
        try:
            self._env = attempt_env.base_environment(setup.env or without_ray(os.environ), setup)
            self._helper_env = attempt_env.for_helpers(self._env, setup)
        except processes.Failed as error:
            return self._unusable(
                f"sweeper.python, {setup.python}, does not start on {self._host}: {error}. Install it there."
            )
        except UnsetVariable as error:
            return self._unusable(f"{self._host}: {error}")
        self._signals = Path(setup.signals)
        self._signals.mkdir(parents=True, exist_ok=True)
        if setup.snapshot:
            snapshot.unpack(Path(setup.snapshot), attempt_env.frozen_copy(setup), setup.app_configs)
        forks = setup.settings["fork"] and setup.settings["entry"] and sys.platform != "darwin"
        self._server = Server(
            setup.preload if forks else [], self._helper_env, setup.python or sys.executable
        )
        self._mps = Mps(self._gpu, self._server, self._env, self._signals, self._host)
        self._has_mps = hardware.has_mps(self._env)
        self._python = self._runs_python()
        self._packages = self._python.packages() if self._python else {}
        return ActorInfo(self._host, self._version, self.poll().machine, self._packages)

    def _unusable(self, problem: str) -> ActorInfo:
        return ActorInfo(self._host, self._version, hardware.read_machine(self._host, []), {}, problem)

    def _runs_python(self) -> interpreter.Interpreter | None:
        """Return the Python that runs train with, if it is known. A command may start any."""
        setup, command = self._setup, self._setup.settings["command"]
        python: str | None = setup.python or sys.executable
        if command and not (setup.python and command[0] in ("python", "python3")):
            python = interpreter.of_command(command, Path(setup.root), self._helper_env)
        with suppress(processes.Failed):
            return interpreter.at(python) if python else None
        return None

    def check_torch(self) -> str | None:
        """Return why the installed torch cannot use this GPU, or None if it can."""
        if not self._gpu or self._gpu.id == hardware.APPLE or not self._uses_the_servers_python():
            return None
        gpus = [self._gpu.id] if self._gpu.name == UNMONITORED else []  # only torch can tell of such a GPU
        probe = "torch_finds_gpu" if gpus else "torch_build"
        ending = self._call(f"sweeper.trial.probe:{probe}", {}, prepare=False, gpus=gpus)
        if ending.reason is not Reason.DONE:
            return f"torch does not import on {self._host}: {ending.message}. Install it again."
        if gpus:
            return None if ending.status.metrics["found"] else not_found(self._gpu, self._host)
        bf16 = self._setup.settings["resources"]["bf16"]
        return unsupported(TorchBuild(**ending.status.metrics), self._gpu, bf16)

    def _uses_the_servers_python(self) -> bool:
        """Say whether runs use the warm server's environment. The torch of another cannot be checked."""
        server, command = Path(self._setup.python or sys.executable), self._setup.settings["command"]
        if command and not self._setup.python:  # a shell script, say, may activate another
            program = shutil.which(interpreter.program_words(command)[0], path=self._helper_env.get("PATH"))
            return program is not None and Path(program).parent == server.parent
        return self._python is not None and Path(self._python.executable).parent == server.parent

    def prepare(self, configs: list[dict[str, Any]]) -> Ending:
        return self._call(self._setup.settings["prepare"] or "", configs, prepare=True)

    def _prepare_added(self, assignment: Assignment) -> Ending | None:
        """Run `prepare` for points that were added to the sweep, and return the attempt's ending if that fails."""
        if not assignment.unprepared:
            return None
        with open(self._signals / "prepared", "a+") as prepared:  # all of a machine's actors share it
            fcntl.flock(prepared, fcntl.LOCK_EX)
            prepared.seek(0)
            if assignment.run.id in prepared.read().split():
                return None
            ending = self.prepare([run.config for run in assignment.unprepared])
            if ending.reason is Reason.DONE:
                prepared.writelines(f"{run.id}\n" for run in assignment.unprepared)
                return None
        return replace(ending, status=Status(assignment.name), message=f"sweeper.prepare: {ending.message}")

    def prepare_activity(self) -> Activity:
        if not (running := self._running.get(_HELPER)):
            return Activity()
        _measure_hosts([running])
        return running.activity()

    def _call(self, entry: str, config: Any, prepare: bool, gpus: Sequence[str] = ()) -> Ending:
        """Run a function as an attempt is run, in a folder that is thrown away."""
        scratch = Path(tempfile.mkdtemp(dir=self._signals))
        try:
            threads = max(1, int(hardware.cores()))
            assignment = Assignment(Run(_HELPER, {}, config), scratch.name, gpus=list(gpus), threads=threads)
            context = attempt_env.context(self._setup, assignment, AttemptDir(scratch), scratch)
            return self._run(assignment, replace(context, entry=entry, prepare=prepare))
        finally:
            shutil.rmtree(scratch, ignore_errors=True)

    def attempt(self, assignment: Assignment) -> Ending:
        directory = self._folder.attempt(assignment.run.id, assignment.name)
        context = attempt_env.context(
            self._setup, assignment, directory, self._folder.run_dir(assignment.run.id)
        )
        try:
            for member in context.members:
                write_json(member.attempt.environment, self._environment(assignment))
            if failure := self._prepare_added(assignment):
                directory.output.write_text(failure.output)
                return failure
            ending = self._run(assignment, context)
        except UnsetVariable as error:
            return Ending(Reason.CRASHED, Status(assignment.name), f"could not start: {error}")
        except OSError as error:
            ours = is_disk_full(error) or (
                disks.is_unwritable(error) and str(self._folder.path) in str(error)
            )
            reason = Reason.DISK_FULL if ours else Reason.CRASHED
            return Ending(reason, Status(assignment.name), f"could not start: {error}")
        for member, own in zip(context.members, (ending, *ending.others), strict=True):
            if own.reason is Reason.DONE:
                checkpoints.prune(
                    member.lineage, keep=1 if assignment.run.extent is None else checkpoints.KEPT
                )
        return ending

    def _diagnosed(self, assignment: Assignment, ending: Ending) -> Ending:
        """Return a process's ending, with what the state of the machine adds to it."""
        if ending.reason is Reason.CRASHED and not self._setup.python:
            hint = interpreter.suggestion(ending.message, Path(self._setup.root))
            ending = replace(ending, message=ending.message + hint)
        if assignment.run.id == _HELPER:
            return ending
        ending = disks.blamed(ending, self._folder)
        if not self._gpu:
            return ending
        fault = ending.reason is Reason.CRASHED and (self._gpu.is_lost() or blames_gpu(ending.message))
        return replace(ending, gpu=self._gpu.read(), gpu_fault=fault and bool(assignment.gpus))

    def _run(self, assignment: Assignment, context: AttemptContext) -> Ending:
        for member, its in zip(assignment.members, context.members, strict=True):
            write_json(its.attempt.config, member.run.config)
            Path(its.run_dir).mkdir(parents=True, exist_ok=True)
        output = Output([one.attempt.output for one in context.members], Redactor(context.secrets, self._env))
        reading = MetricSettings.of(self._setup.settings)
        running = (
            RunningStack(assignment, context, output, reading)
            if assignment.others
            else RunningAttempt(
                assignment, context, output, reading if assignment.run.id != _HELPER else None
            )
        )
        self._running[assignment.run.id] = running
        try:
            for member in assignment.members:
                if early := self._stops.pop((member.run.id, member.name), None):
                    running.stop_run(member.run.id, *early)
            argv = attempt_env.command_line(assignment, context, self._setup.settings, self._setup.python)
            if assignment.run.argv:
                write_json(context.attempt.command, {"argv": argv, "cwd": context.root})
            argv = argv and attempt_env.titled(argv, assignment)
            base = self._helper_env if assignment.run.id == _HELPER else self._env
            env = attempt_env.environment(base, assignment, context)
            grace_s = attempt_env.seconds(self._setup.settings["stop_grace"])
            ending = self._mps.run(
                running,
                lambda more: running.watch(self._server.spawn(env | more, context.root, argv), grace_s),
            )
            return running.for_each_run(self._diagnosed(assignment, ending))
        finally:
            used.end_programs(
                context.attempt, self._folder.thawed(self._setup.code) if self._setup.snapshot else None
            )
            del self._running[assignment.run.id]

    def stop(self, run_id: str, name: str, reason: Reason, grace_s: float) -> None:
        self._stops[run_id, name] = (reason, grace_s)  # calls run on threads, so this may overtake `attempt`
        for running in list(self._running.values()):
            if any((one.run.id, one.name) == (run_id, name) for one in running.assignment.members):
                self._stops.pop((run_id, name), None)
                running.stop_run(run_id, reason, grace_s)

    def stop_all(self, reason: Reason, grace_s: float) -> None:
        """Stop whatever is running just now, `prepare` included."""
        for running in list(self._running.values()):
            running.stop(reason, grace_s)

    def end_mps(self) -> None:
        self._mps.end()

    def poll(self) -> Reading:
        running = [attempt for run_id, attempt in list(self._running.items()) if run_id]
        _measure_hosts(running)
        gpus = [self._gpu.read()] if self._gpu else []
        if self._gpu:
            on_gpu = [attempt for attempt in running if attempt.assignment.gpus]
            self._measure_gpu(on_gpu, self._gpu.processes(), gpus[0].used_bytes)
            for attempt in on_gpu:
                attempt.gpu_uses += [] if gpus[0].use is None else [gpus[0].use]
        statuses = {run_id: one for attempt in running for run_id, one in attempt.statuses().items()}
        return Reading(hardware.read_machine(self._host, gpus, self._has_mps), statuses)

    def _measure_gpu(self, running: list[RunningAttempt], by_pid: dict[int, int], used_bytes: int) -> None:
        if not running:
            self._idle_bytes = used_bytes
        held = [attempt.own_gpu_bytes(by_pid) for attempt in running]
        # In a container the driver's process ids may mean nothing. Memory that has no owner is then shared out.
        blind = not by_pid or not all(size and psutil.pid_exists(pid) for pid, size in by_pid.items())
        blind = blind or any(attempt.sharing_mode == "mps" for attempt in running)  # it credits MPS's server
        spare = max(0, used_bytes - self._idle_bytes - sum(held)) if blind else 0
        for attempt, own in zip(running, held, strict=True):
            attempt.measure_gpu(own or spare // held.count(0))

    def _environment(self, assignment: Assignment) -> dict[str, Any]:
        gpu = self._gpu if assignment.gpus else None
        return {
            "host": self._host,
            "platform": f"{platform.system()} {platform.release()} {platform.machine()}",
            "python": self._python and self._python.version,
            "sweeper": self._version,
            "card": gpu and gpu.name,
            "driver": gpu and gpu.driver,
            "gpus": assignment.gpus,
            "threads": assignment.threads,
            "code": assignment.code,
            "packages": packages_digest(self._packages),
        }


def prepare_failure(sweep: Sweep, host: str, ending: Ending) -> str:
    return (
        f"{ending.output.rstrip()}\n{sweep.source}: sweeper.prepare ({sweep.settings.prepare}) failed on "
        f"{host}: {ending.message}".lstrip()
    )


def packages_digest(packages: dict[str, str]) -> str:
    return hashlib.sha256(json.dumps(packages).encode()).hexdigest()[:12]


def _measure_hosts(running: list[RunningAttempt]) -> None:
    """Have each attempt measure its process and all of that one's descendants."""
    children = defaultdict(list)
    for process in psutil.process_iter(["ppid"]) if running else ():
        children[process.info["ppid"]].append(process)
    for attempt in running:
        family = []
        with suppress(psutil.Error):
            family = [psutil.Process(attempt.child.pid)] if attempt.child and attempt.child.pid else []
        for process in family:
            family += children[process.pid]
        attempt.measure_host(family)
