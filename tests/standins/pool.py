"""A pool without Ray, for testing the controller's decisions. tests/engine/test_pools.py holds both to one contract.

Its actors are the product's own `Runner`, on threads of this process. Attempts are real processes.
"""

import math
import queue
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import chdir
from functools import partial
from pathlib import Path

import psutil

from sweeper.app.earlier_runs import with_earlier_runs
from sweeper.config import load_sweep
from sweeper.engine import pool
from sweeper.engine.controller import Controller, Hooks, Limits
from sweeper.engine.device.runner import Runner, prepare_failure
from sweeper.engine.ledger import Ledger
from sweeper.model import GIB, Gpu, Reason
from sweeper.project import code_version
from sweeper.store import grids, lock, schema, sources
from sweeper.store.journal import History
from sweeper.worker.searching import with_known_runs
from sweeper.worker.session import machine_setup, new_guide_of
from tests.standins import nvml

POLL_S = 0.2


class ClaimedGpu:
    """Takes the place of `hardware.Device` for an A100, on which runs hold memory with `nvml.claim`."""

    name, driver, capability, exclusive = nvml.A100[0], "580.65", nvml.A100[2], False

    def __init__(self, index, state):
        self.id, self._claims = str(index), Path(state, "claims")
        self.uuid = f"GPU-{index:08}-aaaa-bbbb-cccc-000000000000"

    def processes(self):
        claims = map(str.split, self._claims.read_text().splitlines())
        return {
            int(pid): int(size) for gpu, pid, size in claims if gpu == self.id and psutil.pid_exists(int(pid))
        }

    def read(self):
        return Gpu(self.id, self.name, nvml.A100[1] * GIB, sum(self.processes().values()))

    def is_lost(self):
        return False


class ThreadPool:
    def __init__(self, sweep, setup, gpus=()):
        self.events, self._sweep, self._setup = queue.SimpleQueue(), sweep, setup
        self._node = pool.Node("threads", psutil.cpu_count(), len(gpus))
        self.nodes = {self._node.id: self._node}
        self._closed, self._preparing, self._prepared = threading.Event(), threading.Lock(), False
        self._actors, self._dead, self._threads = [], set(), ThreadPoolExecutor(64)
        for gpu in gpus or [None]:
            self._thread(self._keep_actor_up, gpu)

    def _thread(self, work, *args):
        done = self._threads.submit(work, *args)
        done.add_done_callback(lambda _: done.exception() and self.events.put(done.exception()))

    def _keep_actor_up(self, gpu):
        while not self._closed.is_set():
            runner = Runner(gpu)
            info = runner.join(self._setup)
            self._actors.append(actor := pool.Actor(self._node, runner, info, info.machine))
            self.events.put(pool.Joined(actor))
            with self._preparing:
                if self._sweep.settings.prepare and not self._prepared and not self._prepare(actor):
                    return
            self.events.put(pool.Up(actor))
            while actor not in self._dead and not self._closed.wait(POLL_S):
                self.events.put(pool.Read(actor, runner.poll()))
            self.kill(actor)
            self.events.put(pool.Down(actor))

    def _prepare(self, actor):
        call = self._threads.submit(actor.handle.prepare, [run.config for run in self._sweep.runs])
        while not wait([call], POLL_S).done:
            self.events.put(pool.Preparing(actor, actor.handle.prepare_activity()))
        self._prepared = call.result().reason is Reason.DONE
        if not self._prepared:
            why = prepare_failure(self._sweep, actor.info.host, call.result())
            self.events.put(pool.Unusable(self._node, why))
        return self._prepared

    def launch(self, actor, assignment):
        def attempt():
            ending = None if actor in self._dead else actor.handle.attempt(assignment)
            self.events.put(pool.Ended(assignment, Reason.NODE_LOST if actor in self._dead else ending))

        self._thread(attempt)

    def stop(self, actor, assignment, reason, grace_s):
        actor.handle.stop(assignment.run.id, assignment.name, reason, grace_s)

    def kill(self, actor):
        """Do what the death of an actor's process does, which is to close its end of the warm server's socket."""
        self._dead.add(actor)
        actor.handle._server._control.close()

    def close(self):
        for actor in self._actors:
            actor.handle.end_mps()
        self._closed.set()
        for actor in self._actors:
            self.kill(actor)
        self._threads.shutdown()
        for actor in self._actors:
            self.kill(actor)  # an attempt that was just starting may have started a new server
            actor.handle._server._process.wait()
        return []


def planned(project):
    """Save the project's sweep in its folder, and return it with the `Setup` of this machine."""
    with chdir(project.path):
        sweep = load_sweep("s.yaml", [])
        sweep = with_known_runs(with_earlier_runs(sweep, project.folder)) if sweep.recipe else sweep
    project.folder.create()
    grids.save(project.folder, sweep)
    sources.copy_in(project.folder, sweep)
    return sweep, machine_setup(sweep, project.folder, project.env, project.path.parent, apple=False)


def control(
    project,
    gpus=0,
    stop_when=lambda: False,
    deadline=None,
    idle_limit_s=math.inf,
    **hooks,
):
    """Run the project's sweep under the real controller, and return its outcome and all that it told the user."""
    sweep, setup = planned(project)
    ledger = Ledger(project.folder, "s", sweep.settings.retries, sweep)
    code = code_version.take(sweep, project.folder)
    private = Path(tempfile.mkdtemp(dir=project.path.parent))
    setup = machine_setup(sweep, project.folder, project.env, private, False, code * sweep.settings.freeze)
    threads = ThreadPool(sweep, setup, [ClaimedGpu(n, project.env["STANDIN_NVML"]) for n in range(gpus)])
    with lock.held(project.folder):
        ledger.write(
            "start", t=ledger.started, usd_per_hour=sweep.settings.usd_per_hour, protocol=schema.PROTOCOL
        )
        try:
            hooks, limits = Hooks(stop_when, **hooks), Limits(deadline, idle_limit_s)
            outcome, message = Controller(
                sweep, threads, ledger, code, hooks, limits, partial(new_guide_of, ledger)
            ).run()
        finally:
            threads.close()
        ledger.recover()
        ledger.finish(outcome, message)
    return outcome, "\n".join([*(note.text for note in History(project.folder).notes), message])
