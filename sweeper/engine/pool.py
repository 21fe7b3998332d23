"""Defines the interface between the controller and its machines. `ray_pool.py` implements it.

A pool decides nothing. It puts events on a queue, and the controller's one thread acts on them. An actor's
events come in this order: `Joined`, `Preparing` while its machine runs `prepare`, `Up`, `Read` repeatedly,
and `Down` if it dies, after which a new actor takes its place.
"""

import queue
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from sweeper.engine.messages import Activity, ActorInfo, Assignment, Ending, Reading
from sweeper.model import Machine, Reason


@dataclass(eq=False)
class Node:
    """Describes one machine of the pool. Only the controller changes `actors` and `broken`."""

    id: str
    cores: float
    gpu_count: int
    remote: bool = False  # it shares no disk with the controller
    late: bool = False  # it joined after the sweep had started
    alive: bool = True
    actors: list["Actor"] = field(default_factory=list)  # those that are up
    broken: set[str] = field(default_factory=set)  # GPUs that are no longer used

    @property
    def works(self) -> bool:
        return self.alive and len(self.broken) < max(1, self.gpu_count)

    def machine(self) -> Machine:
        gpus = sorted((gpu for actor in self.actors for gpu in actor.machine.gpus), key=lambda gpu: gpu.id)
        latest = self.actors[0].machine
        usable = tuple(gpu for gpu in gpus if gpu.id not in self.broken)
        return replace(latest, id=self.id, cores=min(latest.cores, self.cores), gpus=usable)

    def when_all_are_up(self) -> Machine:
        """Return the machine with all its GPUs. One that someone else still holds is taken to be like the first."""
        machine = self.machine()
        missing = self.gpu_count - len(self.broken) - len(machine.gpus)
        return replace(machine, gpus=machine.gpus + machine.gpus[:1] * missing)


@dataclass(eq=False)
class Actor:
    """Refers to the actor of one GPU, or of a machine without GPUs. It is replaced when the actor restarts."""

    node: Node
    handle: Any  # for the pool's own use
    info: ActorInfo
    machine: Machine


@dataclass(frozen=True)
class Joined:
    actor: Actor


@dataclass(frozen=True)
class Preparing:
    actor: Actor
    activity: Activity


@dataclass(frozen=True)
class Up:
    actor: Actor


@dataclass(frozen=True)
class Down:
    actor: Actor


@dataclass(frozen=True)
class Read:
    actor: Actor
    reading: Reading


@dataclass(frozen=True)
class Gone:
    node: Node


@dataclass(frozen=True)
class Unusable:
    node: Node
    why: str


@dataclass(frozen=True)
class Ended:
    assignment: Assignment
    ending: Ending | Reason  # a bare reason when the actor could not report


Event = Joined | Preparing | Up | Down | Read | Gone | Unusable | Ended | BaseException


class Pool(Protocol):
    events: queue.SimpleQueue[Event]
    nodes: dict[str, Node]

    def launch(self, actor: Actor, assignment: Assignment) -> None:
        """Start an attempt. One `Ended` follows, once all that the attempt wrote is in the sweep folder.

        A stack's members end together, with their process.
        """

    def stop(self, actor: Actor, assignment: Assignment, reason: Reason, grace_s: float) -> None:
        """Ask an attempt to save and end, and kill it after `grace_s`. A stack goes on without a pruned member."""

    def close(self) -> list[str]:
        """End the actors and their attempts, and return any warnings for the user."""
