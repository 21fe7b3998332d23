"""Implements the pool on a Ray cluster. Each actor has a thread here, which keeps it alive and polls it."""

import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, cast

import ray
from ray.exceptions import RayActorError, RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from sweeper.engine import pool
from sweeper.engine.device.actor import Worker
from sweeper.engine.device.runner import prepare_failure
from sweeper.engine.messages import ActorInfo, Assignment, Ending, Setup
from sweeper.engine.pool import Actor, Node
from sweeper.engine.ray import transfer
from sweeper.errors import SweeperError
from sweeper.model import Reason, Sweep, label
from sweeper.schedule.capacity import MOST
from sweeper.store.folder import Folder
from sweeper.store.jsonl import is_disk_full
from sweeper.sync.mirror import Index

_POLL_S = 0.4
_PULL_S = 2.0
_CLOSE_S = 3.0
_TIDY_S = 30.0
_MOST_FAILED_STARTS = 5


@dataclass
class _NodeState:
    """Holds what the pool has set up on one machine."""

    ray_id: str
    setup: Setup
    scratch: Path | None = None  # our own folder on a remote machine
    prepared: bool = False
    project_files: Index | None = None  # on a remote machine, as they were before its first run
    lock: threading.Lock = field(default_factory=threading.Lock)


def _ask(method: Any, *args: object, timeout_s: float | None = None) -> Any:
    """Call an actor's method and return its result. The dashboard is not told, as polls would bury the attempts."""
    return ray.get(method.options(enable_task_events=False).remote(*args), timeout=timeout_s)


def _disk(handle: Any, timeout_s: float | None = None) -> transfer.RemoteDisk:
    """Return the disk of an actor's machine."""

    class Remote:
        def __getattr__(self, method: str) -> Callable[..., Any]:
            return partial(_ask, handle.disk, method, timeout_s=timeout_s)

    return cast(transfer.RemoteDisk, Remote())


class RayPool:
    def __init__(
        self, sweep: Sweep, folder: Folder, setup: Setup, own_cluster: bool, send_project: bool
    ) -> None:
        """Start the actors. Without `send_project`, each machine has the project at our path or its own."""
        self.events: queue.SimpleQueue[pool.Event] = queue.SimpleQueue()
        self.nodes: dict[str, Node] = {}
        self._states: dict[str, _NodeState] = {}
        self._sweep, self._folder, self._setup = sweep, folder, setup
        self._wants_gpus = sweep.takes_gpus
        self._worker: Any = ray.remote(Worker)
        self._here = ray.get_runtime_context().get_node_id()
        self._archive: Any = ray.put(transfer.pack(sweep)) if send_project else None
        self._closed = threading.Event()
        self._handles: list[Any] = []
        self._with_mps: set[Actor] = set()
        self._threads: list[threading.Thread] = []
        self._discover(late=False)
        if not self.nodes:
            raise SweeperError("No machine of the Ray cluster has a CPU or a GPU to run on.")
        if not own_cluster:
            self._thread(self._keep_discovering)

    def _thread(self, work: Callable[..., None], *args: object) -> None:
        def guarded() -> None:
            try:
                work(*args)
            except BaseException as error:
                self.events.put(error)

        thread = threading.Thread(target=guarded, daemon=True)
        thread.start()
        self._threads.append(thread)

    def _keep_discovering(self) -> None:
        while not self._closed.wait(1):
            self._discover(late=True)

    def _discover(self, late: bool) -> None:
        alive = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}  # type: ignore[no-untyped-call]
        for node in self.nodes.values():
            if node.alive and self._states[node.id].ray_id not in alive:
                node.alive = False
                self.events.put(pool.Gone(node))
        # Once there are GPUs, a machine without any (often the head) is no place for a run that takes one.
        on_gpus = self._wants_gpus and (
            any(has.get("GPU") for has in alive.values())
            or any(node.gpu_count for node in self.nodes.values())
        )
        for ray_id, has in alive.items():
            gpus, remote = int(has.get("GPU", 0)) if on_gpus else 0, ray_id != self._here
            if ray_id[:8] not in self.nodes and (gpus if on_gpus else has.get("CPU")):
                node = Node(ray_id[:8], has.get("CPU") or 1, gpus, remote, late=late and remote)
                self._states[node.id] = _NodeState(ray_id, self._setup)
                self.nodes = self.nodes | {node.id: node}  # a new dict, as others may be reading the old
                for _ in range(gpus or 1):
                    self._thread(self._keep_actor_up, node)

    def _keep_actor_up(self, node: Node) -> None:
        failures, per_gpu = 0, self._sweep.settings.resources.per_gpu
        most_attempts = max(
            MOST, 0 if per_gpu == "auto" else per_gpu, 0 if node.gpu_count else int(node.cores)
        )
        while node.alive and not self._closed.is_set():
            actor = None
            handle = self._worker.options(
                num_cpus=0,
                num_gpus=min(1, node.gpu_count),
                max_concurrency=2 * most_attempts + 4,  # a thread for each attempt, and one for its copying
                scheduling_strategy=NodeAffinitySchedulingStrategy(self._states[node.id].ray_id, soft=False),
            ).remote(self._sweep.name, self._setup.apple)
            self._handles.append(handle)
            try:
                actor = self._set_up(node, handle)
                self.events.put(pool.Up(actor))
                failures = 0
                while not self._closed.is_set():
                    self.events.put(pool.Read(actor, _ask(handle.poll)))
                    self._closed.wait(_POLL_S)
            except SweeperError as error:
                self.events.put(pool.Unusable(node, str(error)))
                return
            except RayError as error:
                if isinstance(error, RayTaskError) and not isinstance(error.cause, OSError):
                    raise
                if actor:
                    self.events.put(pool.Down(actor))
                if self._closed.is_set():
                    return
                ray.kill(handle)  # if it was only out of reach, its runs must not carry on
                if (failures := failures + 1) == _MOST_FAILED_STARTS and node.alive:
                    why = f"An actor keeps failing on machine {node.id}. Is sweeper installed there?\n{error}"
                    self.events.put(pool.Unusable(node, why))
                    return
                self._closed.wait(failures - 1)

    def _set_up(self, node: Node, handle: Any) -> Actor:
        state = self._states[node.id]
        ray.get(handle.__ray_ready__.remote())  # outside the lock, as someone else may be holding this GPU
        with state.lock:
            if node.remote and not state.scratch:
                self._make_scratch(state, handle, f"{self._folder.header().get('salt')}-{node.id}")
        info: ActorInfo = ray.get(handle.join.remote(state.setup))
        if info.version != (ours := version("sweeper")):
            raise SweeperError(f"{info.host} has sweeper {info.version}, not {ours}. Install the same one.")
        if info.problem:
            raise SweeperError(info.problem)
        actor = Actor(node, handle, info, info.machine)
        self.events.put(pool.Joined(actor))
        if "torch" in self._setup.preload and (problem := ray.get(handle.check_torch.remote())):
            raise SweeperError(problem)
        with state.lock:
            if not state.prepared:
                if self._sweep.settings.prepare:
                    self._prepare(actor)
                if node.remote:
                    state.project_files = _disk(handle).stamps(Path(state.setup.root))
                state.prepared = True
        return actor

    def _make_scratch(self, state: _NodeState, handle: Any, name: str) -> None:
        """Give a remote machine a sweep folder of its own, and the project if that is to be sent."""
        scratch = _disk(handle).new_scratch(name)
        setup = replace(self._setup, env=None, folder=f"{scratch}/sweep", signals=f"{scratch}/signals")
        if self._archive is not None:
            _disk(handle).unpack(self._archive, scratch / "project")
            setup = replace(setup, root=f"{scratch}/project")
        elif own := _disk(handle).places():
            setup = replace(setup, root=own["root"], python=setup.python and own["python"])
        if setup.snapshot:
            _disk(handle).write(scratch / "snapshot.zip", 0, Path(setup.snapshot).read_bytes())
            setup = replace(setup, snapshot=f"{scratch}/snapshot.zip")
        state.setup, state.scratch = setup, scratch

    def _prepare(self, actor: Actor) -> None:
        call = actor.handle.prepare.remote([run.config for run in self._sweep.runs])
        while not ray.wait([call], timeout=_POLL_S)[0]:
            self.events.put(pool.Preparing(actor, _ask(actor.handle.prepare_activity)))
        ending: Ending = ray.get(call)
        if ending.reason is Reason.NODE_LOST:
            raise RayActorError
        if ending.reason is not Reason.DONE:
            raise SweeperError(prepare_failure(self._sweep, actor.info.host, ending))

    def launch(self, actor: Actor, assignment: Assignment) -> None:
        if assignment.mps:
            self._with_mps.add(actor)
        if actor.node.remote:
            self._thread(self._report_end, actor, assignment, lambda: self._run_remotely(actor, assignment))
        else:
            future = self._call(actor, assignment).future()
            future.add_done_callback(lambda done: self._report_end(actor, assignment, done.result))

    def _call(self, actor: Actor, assignment: Assignment) -> Any:
        name = f"{label(assignment.run.params)} [{assignment.run.id[:6]}]".lstrip()
        name += f" and {len(assignment.others)} more" * bool(assignment.others)
        return actor.handle.attempt.options(name=name).remote(assignment)

    def _run_remotely(self, actor: Actor, assignment: Assignment) -> Ending:
        there = Folder(Path(self._states[actor.node.id].setup.folder))
        runs = [
            transfer.RunFiles(_disk(actor.handle), self._folder, there, one.run.id, [*one.earlier, one.name])
            for one in assignment.members
        ]
        for files, member in zip(runs, assignment.members, strict=True):
            files.push()
            files.push_sources(member.run.sources or ())
        call = self._call(actor, assignment)
        while not ray.wait([call], timeout=_PULL_S)[0]:
            for files in runs:
                files.pull()
        ending: Ending = ray.get(call)
        for files in runs:
            files.pull()
            files.clear()
        return ending

    def _report_end(self, actor: Actor, assignment: Assignment, result: Callable[[], Ending]) -> None:
        try:
            self.events.put(pool.Ended(assignment, result()))
        except Exception as error:
            full = is_disk_full(getattr(error, "cause", error))
            if not full and (isinstance(error, RayTaskError) or not isinstance(error, RayError)):
                self.events.put(error)
            elif not self._closed.is_set():  # on a thread, as Ray's callbacks may not call Ray
                self._thread(self._give_up, actor, assignment, Reason.DISK_FULL if full else Reason.NODE_LOST)

    def _give_up(self, actor: Actor, assignment: Assignment, reason: Reason) -> None:
        """End an attempt whose call failed. If only the connection broke, the attempt is still running."""
        if reason is Reason.DISK_FULL:
            self.stop(actor, assignment, Reason.NODE_LOST, 0)
        else:
            ray.kill(actor.handle)
        self._closed.wait(1)  # a dead actor's server ends the run before it is started anywhere else
        self.events.put(pool.Ended(assignment, reason))

    def stop(self, actor: Actor, assignment: Assignment, reason: Reason, grace_s: float) -> None:
        actor.handle.stop.remote(assignment.run.id, assignment.name, reason, grace_s)

    def close(self) -> list[str]:
        self._closed.set()
        if quits := [actor.handle.end_mps.remote() for actor in self._with_mps]:
            ray.wait(quits, num_returns=len(quits), timeout=_CLOSE_S)  # one that is late dies with its actor
        warnings = []
        for node in self.nodes.values():
            state = self._states[node.id]
            if node.alive and node.actors and state.scratch and state.project_files is not None:
                with suppress(RayError, OSError):
                    disk = _disk(node.actors[0].handle, _TIDY_S)
                    root, name = Path(state.setup.root), f"{node.actors[0].info.host}-{node.id}"
                    if warning := transfer.collect_strays(
                        disk, root, state.project_files, self._folder, name
                    ):
                        warnings.append(warning)
                    disk.remove(state.scratch)
        # A thread that is in a call while Ray shuts down ends the whole process.
        for handle in list(self._handles):
            self._thread(ray.kill, handle)  # it blocks for a minute if Ray is dying
        give_up = time.monotonic() + _CLOSE_S
        for thread in self._threads:
            thread.join(max(0, give_up - time.monotonic()))
        return warnings
