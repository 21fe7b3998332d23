"""A provider whose machines are folders, for quick tests of the lease logic. It remembers what is billing."""

import json
import shutil
import time
from collections import deque
from contextlib import contextmanager
from dataclasses import asdict
from types import SimpleNamespace

from sweeper.backends.cloud.rent import Order
from sweeper.backends.remote import node_paths
from sweeper.backends.remote.connection import Unreachable
from sweeper.backends.remote.follow import collect
from sweeper.backends.remote.provider import NoAnswer, NotLaunched
from sweeper.model import Run, Sweep
from sweeper.offer import Offer
from sweeper.settings import Settings
from sweeper.store import grids, leases, schema, steering
from sweeper.store.folder import Folder
from sweeper.store.journal import History, Journal
from sweeper.store.jsonl import Appender, swap_in
from sweeper.sync import mirror


def offer(region="east", usd_per_hour=1.0, cloud="lambda", instance="one", **more):
    shape = {
        "card": "A10",
        "gpus": 1,
        "machines": 1,
        "gpu_memory_gib": 24,
        "cores": 8,
        "memory_gib": 32,
        "spot": False,
    }
    return Offer(cloud, region, instance, disk_gib=64, usd_per_hour=usd_per_hour, **shape | more)


def new_sweep(path, ids=("a", "b"), **settings):
    folder = Folder(path)
    folder.create()
    runs = tuple(Run(run_id, {"x": run_id}, {"x": run_id}) for run_id in ids)
    schema = Settings.model_validate({"entry": "train:main", **settings})
    grids.save(folder, Sweep(path.name, "s.yaml", path.parent, schema, ("x",), runs))
    return folder


def order(folder, budget_usd=5.0, partial=False, results="laptop", setup_s=600.0):
    return Order(folder, budget_usd, partial, results, 600.0, setup_s, 1800.0, lambda lease: {}, collect)


def ordered(folder, name="sweeper-1", results="laptop", lasts_s=3600.0, every_s=1800.0, **more):
    now = time.time()
    times = {"limit": now + lasts_s, "boot_by": now + 600, "setup_s": 600.0, "checkpoints_every_s": every_s}
    return leases.order(name, folder, offer=asdict(offer(**more)), results=results, **times)


class Work:
    """Writes what a lease's controller would."""

    def __init__(self, folder, lease_id):
        self.folder, self.journal = folder, Journal(folder)
        self.journal.write(
            "start", usd_per_hour=1.0, lease=lease_id, cloud="lambda", protocol=schema.PROTOCOL
        )
        self.name = f"1-{self.journal.session[5:]}"
        self.take_requests()

    def take_requests(self):
        names = [path.stem for path in steering.paths(self.folder)]
        code = next((path.stem for path in self.folder.path.glob("code/*.json")), None)
        self.journal.write("steered", grid=grids.paths(self.folder)[-1].stem, requests=names, code=code)

    def start(self, run_id):
        self.journal.write("attempt", run_id=run_id, name=self.name, machine="m", gpus=[])
        self.folder.run_dir(run_id).mkdir(parents=True, exist_ok=True)

    def log(self, run_id, **line):
        log = Appender(self.folder.attempt(run_id, self.name).metrics)
        log.append({"t": 0, **line})
        log.close()

    def save(self, run_id, step):
        path = self.folder.attempt(run_id, self.name).checkpoint(step)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"weights at %d" % step)
        self.log(run_id, checkpoint=step, offset=0, crc32=0, latest={}, last=False)

    def finish(self, run_id):
        self.log(run_id, step=0, values={"loss": 0.5})
        (self.folder.run_dir(run_id) / "model.txt").write_text("model")
        ending = {"reason": "done", "state": "done", "step": 0, "metrics": {"loss": 0.5}}
        self.journal.write("end", ended=time.time(), run_id=run_id, name=self.name, **ending)


class FolderProvider:
    def __init__(self, path):
        self.path, self.billing, self.rented = path, {}, []
        self.fates = deque()  # of the next launches: an exception, "sold out", or a failed stage
        self.setup_log, self.note, self.clock_error_s = "", "", 0.0
        self.reachable, self.failing_terminations = True, 0
        self.finishes = True  # a machine does its whole sweep at once, and then waits to be pulled
        self.releases_itself, self.stopped = True, False
        self.step = lambda name: None  # called around everything that touches the outside

    def launch(self, lease, task):
        self.step("launch")
        fate = self.fates.popleft() if self.fates else "ready"
        lease = leases.write(lease, "rented")
        if fate == "sold out":
            leases.write(lease, "refused", why=fate)
            raise NotLaunched(fate)
        there = Folder(self.path / lease.id)
        self.billing[lease.id] = SimpleNamespace(folder=there, stage=fate, work=None)
        self.rented.append(lease.offer.region)
        self.step("boot")
        if isinstance(fate, BaseException):
            raise fate
        shutil.copytree(lease.folder.path, there.path)
        if fate == "ready":
            leases.report(there, lease.id, "beat")
            self.billing[lease.id].work = self.work(there, lease)
        leases.write(lease, "launched")

    def work(self, there, lease):
        work = Work(there, lease.id)
        work.start("a")
        work.finish("a")
        work.start("b")
        work.save("b", 3)
        if self.finishes:
            work.finish("b")
            self.stop(lease.id)
        return work

    def pulled(self, lease):
        """Is called after each round of the mirror."""

    def stop(self, lease_id):
        leases.report(self.billing[lease_id].folder, lease_id, "ended", why="")
        leases.report(self.billing[lease_id].folder, lease_id, "waiting", why="its results are to be pulled")

    def is_alive(self, lease):
        self.step("is_alive")
        return lease.id in self.billing and not self.stopped

    def is_deleted(self, lease):
        return lease.id not in self.billing

    def terminate(self, lease):
        self.step("terminate")
        if self.failing_terminations:
            self.failing_terminations -= 1
            raise NoAnswer("500 Internal Server Error")
        found = self.billing.pop(lease.id, None) is not None
        self.step("terminated")
        return found

    def remote(self, lease):
        return _Remote(self, lease.id)


class _Remote:
    hosts = ("head",)

    def __init__(self, provider, lease_id):
        self._provider, self._id = provider, lease_id

    def _machine(self, error=Unreachable):
        self._provider.step("ssh")
        if self._id not in self._provider.billing or not self._provider.reachable:
            raise error
        return self._provider.billing[self._id]

    def read(self, path, machine=0):
        files = {node_paths.STAGE: self._machine().stage, node_paths.SETUP_LOG: self._provider.setup_log}
        gpus = [{"name": "NVIDIA A10", "bytes": 23028 << 20}]
        files[node_paths.FOUND] = json.dumps({"cuda": 12080, "gpus": gpus})
        return (files | {node_paths.PROOF: "own-key\n", node_paths.NOTE: self._provider.note})[path]

    def run(self, script):
        assert script == f"touch {node_paths.RELEASE_NOW}"
        if self._provider.releases_itself:
            del self._provider.billing[self._id]
        self._provider.stopped = True

    def send(self, folder, before, name, content):
        there = self._machine().folder
        mirror.copy(folder, there, mirror.Changes(mirror.stamps(folder.path, *before) if before else {}, []))
        swap_in(there.path / name, content)
        self._machine().work.take_requests()

    def clock_error_s(self):
        return self._provider.clock_error_s

    def ask_to_stop(self):
        if self._machine().work:
            self._provider.stop(self._id)

    @contextmanager
    def mirror(self, lease):
        def pull(heavy):
            if not (machine := self._machine(EOFError)).work:
                raise EOFError
            changes = mirror.changes(History(machine.folder), lease.id, mirror.index(lease.folder), heavy)
            mirror.copy(machine.folder, lease.folder, changes)
            self._provider.pulled(lease)

        yield SimpleNamespace(pull=pull)
