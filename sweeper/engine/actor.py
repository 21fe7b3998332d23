"""The Ray actor that owns one GPU, or one machine without GPUs, and starts every attempt on it."""

import hashlib
import json
import os
import platform
import shutil
import socket
import sys
import tempfile
import threading
import time
from collections import defaultdict
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil
import ray

from sweeper.engine import hardware, launch, transfer
from sweeper.engine.attempt import Running
from sweeper.engine.cluster import without_ray
from sweeper.engine.endings import blames_card
from sweeper.engine.messages import Ending, Hello, Look, Order, Reading, Setup
from sweeper.engine.output import Output
from sweeper.engine.support import TorchBuild, unsupported
from sweeper.engine.warm import Server
from sweeper.metrics.printed import Printed
from sweeper.model import Reason, Run, Usage
from sweeper.store import checkpoints
from sweeper.store.attempt_context import AttemptContext
from sweeper.store.folder import AttemptDir, Folder
from sweeper.store.jsonl import is_disk_full, write_json
from sweeper.store.placeholders import Redactor


class Worker(transfer.Depot):
    def __init__(self, sweep: str, apple: bool) -> None:
        gpus = [hardware.APPLE] if apple else [str(gpu) for gpu in ray.get_gpu_ids()]
        self._card = hardware.Device(gpus[0]) if gpus else None
        self._host = socket.gethostname()
        self._title = f"{sweep}: {f'GPU {gpus[0]}' if gpus else 'CPUs'} on {self._host}"
        self._running: dict[str, Running] = {}
        self._stops: dict[tuple[str, str], tuple[Reason, float]] = {}
        self._idle_bytes = 0  # what others held on the card when we last had nothing on it
        threading.Thread(target=_exit_with, args=(os.getppid(),), daemon=True).start()

    def __repr__(self) -> str:
        return self._title  # what Ray's dashboard shows

    def join(self, setup: Setup) -> Hello:
        self._setup, self._folder = setup, Folder(Path(setup.folder))
        self._env = launch.base_environment(setup.env or without_ray(os.environ), setup)
        self._signals = Path(setup.signals)
        self._signals.mkdir(parents=True, exist_ok=True)
        forks = setup.settings["fork"] and setup.settings["entry"] and not setup.apple
        self._server = Server(setup.preload if forks else [], self._env)
        self._packages = installed_packages()
        self._version = version("sweeper")
        return Hello(self._host, self._version, self.poll().machine, self._packages)

    def check_torch(self) -> str | None:
        if not self._card or self._card.id == hardware.APPLE or not self._uses_our_python():
            return None
        ending = self._errand("sweeper.trial.probe:torch_build", {}, prepare=False)
        if ending.reason is not Reason.DONE:
            return f"torch does not import on {self._host}: {ending.message}. Install it again."
        bf16 = self._setup.settings["resources"]["bf16"]
        return unsupported(TorchBuild(**ending.look.metrics), self._card, bf16)

    def _uses_our_python(self) -> bool:
        """A command may run in another environment, whose torch we cannot ask."""
        words = [word for word in self._setup.settings["command"] or [] if Path(word).name != "env"]
        program = shutil.which(words[0], path=self._env["PATH"]) if words else sys.executable
        return program is not None and Path(program).parent == Path(sys.executable).parent

    def prepare(self, configs: list[dict[str, Any]]) -> Ending:
        return self._errand(self._setup.settings["prepare"], configs, prepare=True)

    def _errand(self, entry: str, config: Any, prepare: bool) -> Ending:
        """Run a function as an attempt is run, in a folder that is thrown away."""
        scratch = Path(tempfile.mkdtemp(dir=self._signals))
        try:
            order = Order(Run("", {}, config), scratch.name, threads=max(1, int(hardware.cores())))
            context = self._brief(order, AttemptDir(scratch), scratch)
            return self._run(order, replace(context, entry=entry, prepare=prepare))
        finally:
            shutil.rmtree(scratch, ignore_errors=True)

    def attempt(self, order: Order) -> Ending:
        directory = self._folder.attempt(order.run.id, order.name)
        context = self._brief(order, directory, self._folder.run_dir(order.run.id))
        try:
            write_json(directory.environment, self._environment(order))
            ending = self._run(order, context)
        except OSError as error:
            reason = Reason.DISK_FULL if is_disk_full(error) else Reason.CRASHED
            return Ending(reason, Look(order.name, Usage(), None, {}), f"could not start: {error}")
        if ending.reason is Reason.DONE:
            checkpoints.prune(context.lineage, keep=1 if order.run.extent is None else checkpoints.KEPT)
        if not self._card:
            return ending
        fault = ending.reason is Reason.CRASHED and (self._card.is_lost() or blames_card(ending.message))
        return replace(ending, gpu=self._card.read(), card_fault=fault and bool(order.gpus))

    def _run(self, order: Order, context: AttemptContext) -> Ending:
        write_json(context.attempt.config, order.run.config)
        Path(context.run_dir).mkdir(parents=True, exist_ok=True)
        patterns = self._setup.settings["patterns"] if order.run.id else []  # an errand has no metrics
        printed = Printed(context.attempt.printed, context.started, patterns, order.run.config)
        output = Output(context.attempt.output, Redactor(context.secrets, self._env), printed)
        running = Running(order, context, output)
        self._running[order.run.id] = running
        try:
            if early := self._stops.pop((order.run.id, order.name), None):
                running.stop(*early)
            argv = launch.command_line(order, context, self._setup.settings["fork"])
            child = self._server.spawn(launch.environment(self._env, order, context), context.root, argv)
            return running.watch(child, self._seconds("stop_grace"))
        finally:
            del self._running[order.run.id]

    def stop(self, run_id: str, name: str, reason: Reason, grace_s: float) -> None:
        self._stops[run_id, name] = (reason, grace_s)  # calls run on threads, so this may overtake `attempt`
        if (running := self._running.get(run_id)) and running.order.name == name:
            self._stops.pop((run_id, name), None)
            running.stop(reason, grace_s)

    def poll(self) -> Reading:
        running = [attempt for run_id, attempt in list(self._running.items()) if run_id]
        children = _process_tree() if running else {}
        for attempt in running:
            attempt.measure_host(_family(attempt.child.pid if attempt.child else None, children))
        gpus = [self._card.read()] if self._card else []
        if self._card:
            on_card = [attempt for attempt in running if attempt.order.gpus]
            self._measure_card(on_card, self._card.processes(), gpus[0].used_bytes)
            for attempt in on_card:
                attempt.gpu_uses += [] if gpus[0].use is None else [gpus[0].use]
        looks = {attempt.order.run.id: attempt.look() for attempt in running}
        return Reading(hardware.read_machine(self._host, gpus), looks)

    def _measure_card(self, running: list[Running], by_pid: dict[int, int], used_bytes: int) -> None:
        if not running:
            self._idle_bytes = used_bytes
        held = [attempt.own_gpu_bytes(by_pid) for attempt in running]
        # Where the driver's process ids mean nothing here, share out what nobody has accounted for.
        blind = not by_pid or not all(size and psutil.pid_exists(pid) for pid, size in by_pid.items())
        spare = max(0, used_bytes - self._idle_bytes - sum(held)) if blind else 0
        for attempt, own in zip(running, held, strict=True):
            attempt.measure_gpu(own or spare // held.count(0))

    def _brief(self, order: Order, directory: AttemptDir, run_dir: Path) -> AttemptContext:
        settings = self._setup.settings
        return AttemptContext(
            attempt_dir=str(directory.path),
            run_dir=str(run_dir),
            root=self._setup.root,
            entry=settings["entry"],
            earlier=order.earlier,
            started=time.time(),
            checkpoint_every_s=self._seconds("checkpoint_every"),
            stop_file=str(self._signals / f"{order.run.id}-{order.name}.stop"),
            metric=settings["metric"] and settings["metric"]["name"],
            secrets=list(self._setup.secrets),
            device=launch.device(order.gpus),
        )

    def _seconds(self, key: str) -> float:
        return float(self._setup.settings[key].removesuffix("s"))

    def _environment(self, order: Order) -> dict[str, Any]:
        card = self._card if order.gpus else None
        return {
            "host": self._host,
            "platform": f"{platform.system()} {platform.release()} {platform.machine()}",
            "python": platform.python_version(),
            "sweeper": self._version,
            "card": card and card.name,
            "driver": card and card.driver,
            "gpus": order.gpus,
            "threads": order.threads,
            "code": order.code,
            "packages": packages_digest(self._packages),
        }


def _exit_with(raylet: int) -> None:
    """An actor that has lost its Ray would otherwise wait for its attempts to finish, for nobody."""
    while os.getppid() == raylet:
        time.sleep(0.2)
    os._exit(1)


def installed_packages() -> dict[str, str]:
    """From the folders' names: reading every package's metadata takes a second."""
    found = (path.stem.partition("-") for place in sys.path[::-1] for path in Path(place).glob("*.dist-info"))
    return dict(sorted({name.replace("_", "-").lower(): number for name, _, number in found}.items()))


def packages_digest(packages: dict[str, str]) -> str:
    return hashlib.sha256(json.dumps(packages).encode()).hexdigest()[:12]


def _process_tree() -> dict[int, list[psutil.Process]]:
    children = defaultdict(list)
    for process in psutil.process_iter(["ppid"]):
        children[process.info["ppid"]].append(process)
    return children


def _family(pid: int | None, children: dict[int, list[psutil.Process]]) -> list[psutil.Process]:
    try:
        family = [psutil.Process(pid)] if pid else []
    except psutil.Error:
        return []
    for process in family:
        family += children.get(process.pid, [])
    return family
