"""Holds what rented machines and SSH hosts have in common: a launch, a mirror and a release."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from sweeper.store.folder import Folder
from sweeper.store.jsonl import Record

LAPTOP, WANDB = "laptop", "wandb"  # the places for results that are not buckets


class ReleaseReason(StrEnum):
    """Why a lease was released, where it was not a failed launch. The values are part of the folder's format."""

    FINISHED = "finished"
    STOPPED = "stopped"
    DISCARDED = "discarded"
    INTERRUPTED = "interrupted"
    GONE = "it was gone"
    OVERDUE = "it was overdue"
    SETUP_FAILED = "its set-up failed"
    CUT_SHORT = "its launch was cut short"
    KILLED = "sweeper was killed during the launch"
    ABANDONED = "its bench was killed"
    FOREIGN = "it was rented from elsewhere"
    NOT_NEEDED = "the sweep was over before it was ready"


class Usage(NamedTuple):
    """Holds what a machine has used so far that is billed besides its time."""

    bytes_out: int = 0
    bytes_in: int = 0  # since it booted, so with its set-up
    requests_usd: float = 0.0  # to the bucket, at S3's list prices


@dataclass
class MachineReport:
    """Holds what the machine has written in its journal, as far as that has been mirrored."""

    heard: float | None = None
    usage: Usage = field(default_factory=Usage)
    ended: bool = False  # its controller is over
    why: str = ""  # if the controller did not end by itself
    waiting: str = ""  # why it waits to be pulled
    left: float | None = None  # its results were safe, and it began to release itself
    warnings: list[str] = field(default_factory=list)
    halting: str = ""  # why a fleet's job has asked the controller to stop
    halting_as: str = ""  # and the outcome to record for that
    joined: list[str] = field(default_factory=list)  # the other SSH hosts that a head has in its Ray

    def add(self, event: Record) -> None:
        self.heard = event["t"]
        if "bytes_out" in event:
            self.usage = Usage(event["bytes_out"], event.get("bytes_in", 0), event.get("requests_usd", 0.0))
        match event["event"]:
            case "beat":
                self.joined = event.get("joined", [])
            case "ended":
                self.ended, self.why = True, event["why"]
            case "waiting":
                self.waiting = event["why"]
            case "left":
                self.left, self.waiting = event["t"], ""
            case "halting":
                self.halting, self.halting_as = event["why"], event["outcome"]
            case "rejoined":
                self.halting = self.halting_as = self.waiting = ""
            case "warning":
                self.warnings.append(event["text"])


@dataclass(kw_only=True)
class RemoteJob(ABC):
    id: str  # also a cluster's name at its provider
    folder: Folder
    ordered: float
    results: str  # LAPTOP, WANDB or a bucket URL
    checkpoints_every_s: float
    launched: float | None = None  # its set-up was submitted
    ready: float | None = None  # it was seen to be set up, and from here on needs no laptop
    cancelled: bool = False  # its release has begun
    released: float | None = None  # the provider confirmed that it is gone
    exact: bool = False  # it was there until then. Otherwise nobody saw it go, and its end is an estimate
    reason: str = ""  # a ReleaseReason, or in words why its launch failed
    collected: bool = False  # all that can be had of its results is in the sweep folder
    machine: MachineReport = field(default_factory=MachineReport)

    @property
    @abstractmethod
    def title(self) -> str: ...

    @property
    def name(self) -> str:
        """Return what to call the machine that holds its results."""
        return self.id

    def is_working(self, now: float) -> bool:
        return not (self.released or self.cancelled or self.machine.ended)

    def is_past_limit(self, now: float) -> bool:
        """Say whether its money is spent."""
        return False

    def is_past_boot_time(self, now: float) -> bool:
        return False

    def add(self, event: Record) -> None:
        """Take in an event of the laptop's journal."""
        match event["event"]:
            case "launched":
                self.launched = event["t"]
            case "ready":
                self.ready = event["t"]
            case "cancelled":
                self.cancelled = True
            case "released" if not self.released:
                self.released, self.exact, self.reason = event["t"], event["exact"], event["reason"]
            case "collected":
                self.collected = True
