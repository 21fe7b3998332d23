"""Defines the SSH hosts that one start of a sweep has borrowed. Their release ends only processes."""

from dataclasses import dataclass, field

from sweeper.store.jsonl import Record
from sweeper.store.remote.job import RemoteJob

SSH = "ssh"  # what the journals have in place of a cloud
NOT_ENDED = "could not be told to end sweeper's processes"
HEAD_DIED = "The controller's host was restarted, or sweeper's job there was killed."


@dataclass(kw_only=True)
class HostSet(RemoteJob):
    hosts: list[Record]  # as in `sweeper.hosts`
    directory: str  # the name of the sweep's folder on each
    takes_gpus: bool
    borrowed: list[str] = field(default_factory=list)  # the names of those on which anything was started
    head: str = ""  # the name of the one that runs the controller
    link: str = ""  # the address and port at which the others reach it
    lost: bool = False  # its head was found to be dead
    troubles: dict[str, str] = field(default_factory=dict)  # what the laptop last found wrong, by host

    @property
    def not_ended(self) -> list[str]:
        """Return the hosts that did not answer when it was released."""
        return [name for name, trouble in self.troubles.items() if trouble.startswith(NOT_ENDED)]

    @property
    def name(self) -> str:
        return self.head or self.id

    @property
    def title(self) -> str:
        names = [host["name"] for host in self.hosts]
        return ", ".join([name for name in names if name in self.borrowed] or names)

    def add(self, event: Record) -> None:
        super().add(event)
        match event["event"]:
            case "launched":
                self.head, self.link = event["head"], event["link"]
            case "borrowed" if event["name"] not in self.borrowed:
                self.borrowed.append(event["name"])
            case "lost":
                self.lost = True
            case "host":
                self.troubles[event["name"]] = event["trouble"]
