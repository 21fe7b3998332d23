"""Keeps track of which of the pool's machines and GPUs can take runs, and journals them as they come and go."""

from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress

from sweeper import clock
from sweeper.engine import pool
from sweeper.engine.device.runner import packages_digest
from sweeper.engine.ledger import Ledger
from sweeper.engine.messages import Ending
from sweeper.engine.pool import Actor, Pool
from sweeper.model import Machine, Reason, Run
from sweeper.schedule.policy import never_fits
from sweeper.store.jsonl import write_json

_GPUS_PATIENCE_S = 20  # for all of a machine's actors, before its other GPUs are used without them
_MOST_FAULTS = 3  # in a row; a broken GPU comes free at once, and so would fail every run that waits


class Inventory:
    def __init__(
        self,
        pool: Pool,
        ledger: Ledger,
        source: str,
        waiting: Iterable[Run],
        fail: Callable[[str], None],
        limited: Callable[[Machine], Machine] = lambda machine: machine,
    ) -> None:
        """Follow `pool`, and call `fail` with the reason if the `waiting` runs cannot be done on it.

        `limited` returns the part of a machine that a scheduler's job was given.
        """
        self._limited = limited
        self._pool, self._ledger, self._source, self._fail = pool, ledger, source, fail
        self._demands = {(run.gpus, run.cpus, run.gpu_memory_gib): run for run in waiting}.values()
        self._fit_checked = False
        self._faults: Counter[tuple[str, str]] = Counter()  # by machine and GPU
        self._journaled: dict[str, set[str]] = {}  # each machine's GPUs
        self._names: dict[str, str] = {}  # each machine's host name and id, for the user
        self.ready_at: dict[str, float] = {}  # by machine

    def usable(self, now: float) -> list[Machine]:
        nodes = [node for node in self._pool.nodes.values() if node.works]
        up = [
            node
            for node in nodes
            if node.actors
            and (len(node.actors) >= node.gpu_count or now - self.ready_at[node.id] > _GPUS_PATIENCE_S)
        ]
        machines = [
            machine for node in up if (machine := self._limited(node.machine())).gpus or not node.gpu_count
        ]
        if not self._fit_checked and machines and len(machines) == len(nodes):
            self._fit_checked = True
            for run in self._demands:
                if problem := never_fits(run, [self._limited(node.when_all_are_up()) for node in nodes]):
                    self._fail(f"{self._source}: {problem}")
        return machines

    def handle(self, event: pool.Event) -> None:
        match event:
            case pool.Joined(actor):
                self._journal(actor)
            case pool.Up(actor):
                actor.node.actors.append(actor)
                if actor.node.id not in self.ready_at:
                    self.ready_at[actor.node.id] = clock.now()
                    self._ledger.write("ready", machine=actor.node.id)
            case pool.Read(actor, reading):
                actor.machine = reading.machine
            case pool.Down(actor):
                actor.node.actors.remove(actor)
            case pool.Gone(node):
                self._ledger.write("left", machine=node.id)
                self._ledger.warn(
                    f"Machine {self._names.get(node.id, node.id)} is gone. Its runs move elsewhere."
                )
            case pool.Unusable(node, why) if node.alive:
                node.alive = False
                if any(other.alive for other in self._pool.nodes.values()):
                    self._ledger.note(f"{why}\nGoing on without machine {node.id}.", "error")
                else:
                    self._fail(why)

    def _journal(self, actor: Actor) -> None:
        node, info = actor.node, actor.info
        if node.id not in self._journaled:
            self._journaled[node.id], self._names[node.id] = set(), f"{node.id} ({info.host})"
            ours = self._limited(info.machine)
            self._ledger.write(
                "machine",
                machine=node.id,
                host=info.host,
                cores=min(ours.cores, node.cores),
                memory_bytes=ours.memory_bytes,
                gpus=[],
                # The machines that were there from the start have been costing money since then.
                joined=clock.now() if node.late else self._ledger.started,
            )
            with suppress(OSError):
                write_json(self._ledger.folder.packages(packages_digest(info.packages)), info.packages)
        for gpu in info.machine.gpus:
            if gpu.id not in self._journaled[node.id]:
                self._journaled[node.id].add(gpu.id)
                self._ledger.write("gpu", machine=node.id, gpu=vars(gpu))

    def attempt_ended(self, actor: Actor, gpus: list[str], ending: Ending) -> None:
        """Stop using any of the attempt's GPUs that has now failed too often."""
        node, usage = actor.node, ending.status.usage
        worked = ending.reason is Reason.DONE or (usage.step or 0) > usage.first_step
        for gpu in gpus:
            self._faults[node.id, gpu] = 0 if worked else self._faults[node.id, gpu] + ending.gpu_fault
            if self._faults[node.id, gpu] < _MOST_FAULTS or gpu in node.broken:
                continue
            node.broken.add(gpu)
            self._fit_checked = False  # the waiting runs may no longer fit
            why = f"GPU {gpu} on {actor.info.host} does not work: {ending.message}"
            if any(other.works for other in self._pool.nodes.values()):
                self._ledger.note(f"{why}\nGoing on without it.", "error")
            else:
                self._fail(f"{why}\nCheck it with nvidia-smi. The same command resumes the sweep.")
