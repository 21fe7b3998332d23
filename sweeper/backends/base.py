"""Defines what the commands need from a place where sweeps run.

A back end gets machines and carries files. It decides nothing about runs.

To add one, make a folder beside this file with a subclass of `Backend`, and add a line to `registry.py`. Only a
proposal's `start` may write or spend.

- If its machines share the sweep folder, call `workers.prepare`, and have each job run a worker, whose command line
  is `WorkerOptions`. Steering and results then need nothing more. `slurm/` is the example.
- If they have disks of their own, subclass `RemoteBackend` and write a `Provider`, which launches and ends a machine
  and opens a shell on it. Its record is a `RemoteJob`, which `store/leases.py` must learn to read. Mirroring, `pull`
  and steering come with that. `ssh/` is the example.
- Inside a job, give `worker/supervisor.py` a `JobEnvironment`, which says when to stop and what comes next.

Users select it with a flag in `cli/commands/running.py` and `app/request.py`, or a section in `settings/`, of the same
name. Add it to `tests/backends/places.py`, and `test_contract.py` holds it to what the others do. No back end may
import another, and the commands import one only for what is about clouds by its nature, such as prices.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal, Protocol

from sweeper.errors import SweeperError
from sweeper.model import Sweep
from sweeper.settings.hosts import SshHost
from sweeper.store.folder import Folder
from sweeper.store.journal import History, Session
from sweeper.store.jsonl import Record, write_json
from sweeper.store.remaining import Remaining, remaining
from sweeper.store.results import Results


class Listener(Protocol):
    """Shows the user what a back end has to say."""

    def say(self, text: str) -> None: ...

    def warn(self, text: str) -> None: ...

    def reassure(self, text: str) -> None:
        """Say that the sweep no longer needs this computer."""

    def alarm(self, text: str) -> None:
        """Report that a machine may still be billing, or that its results are not home."""


@dataclass(frozen=True)
class Launch:
    """Holds a sweep, and how the user wants it started."""

    sweep: Sweep
    folder: Folder
    retry_failed: bool = False  # the failed runs count as work. The driver asks for their retry
    detach: bool = False
    partial: bool = False  # an offer may be taken although its estimate is above what is left
    owned: bool = False  # nothing of it may outlast the command
    address: str | None = None
    join: bool = False
    apple: bool = False
    hosts: tuple[SshHost, ...] = ()
    jobs: int | None = None  # the most runs at once on this machine

    @cached_property
    def code(self) -> str:
        """Store the code and return its digest. It is taken once, so a replacement machine gets the same."""
        from sweeper.project import code_version

        return code_version.store(self.sweep, self.folder)

    def remaining(self) -> Remaining:
        return remaining(self.sweep, History(self.folder), self.retry_failed)


class Phase(Enum):
    STARTING = auto()  # it is not yet known to work, so `--detach` waits
    WORKING = auto()  # or queued
    REPORTING = auto()  # the results are final, and only the report and W&B are left
    ENDING = auto()  # it takes no more work


@dataclass(frozen=True)
class Job:
    """Says how a back end's work on one sweep stands, be that a process, Slurm's jobs, a fleet or some hosts."""

    phase: Phase
    place: str = ""  # for messages; nothing means this machine
    owned: bool = False  # Ctrl-C stops it, where otherwise it would only detach
    start: str | None = None  # the start of workers that may have yet to begin


@dataclass(frozen=True)
class Proposal:
    """Holds what a back end would start. With a `question` it costs money, and the user must agree."""

    start: Callable[[Launch], object]
    warnings: Sequence[str] = ()
    terms: Sequence[tuple[str, str]] = ()  # labels and their texts
    question: str = ""


@dataclass(frozen=True)
class Preview:
    """Holds what `plan` shows of a back end."""

    verdict: str  # what `run` would do
    lines: Sequence[tuple[Literal["note", "warning"], str]] = ()
    fields: dict[str, Any] = field(default_factory=dict)  # for `--json`
    has_estimate: bool = False


@dataclass(frozen=True)
class BackendStatus:
    """Holds what `status` shows of a back end."""

    lines: Sequence[str] = ()
    warnings: Sequence[str] = ()
    records: dict[str, list[dict[str, Any]]] = field(default_factory=dict)  # for `--json`
    is_queued: bool = False  # it has jobs, and work for them

    def state(self, results: Results) -> str:
        """Return the sweep's state, which is `queued` while it only waits for a scheduler."""
        return "queued" if self.is_queued and not results.running else results.state


@dataclass(frozen=True)
class JobResult:
    """Says how a job that was watched has ended."""

    session: Session | None  # the one that speaks for it, if any began
    was_lost: bool = False  # its machine went away, and the back end had no right to replace it
    was_cut_short: bool = False  # by something that its session knows nothing of


@dataclass(frozen=True)
class Finding:
    """Is one line of `doctor`."""

    subject: str
    level: Literal["ok", "note", "fault"]
    text: str
    fix: str = ""


class Backend(ABC):
    """Runs the sweep of one folder somewhere. An instance serves one command."""

    is_remote: ClassVar[bool] = False  # its machines have disks of their own

    def __init__(self, folder: Folder, listener: Listener) -> None:
        self.folder, self.listener = folder, listener

    # Starting and watching, in the order in which app/driver.py calls them.

    @abstractmethod
    def find(self) -> Job | None:
        """Return the sweep's job here, whoever started it. It changes nothing, and declares nothing lost."""

    def joins(self, launch: Launch) -> bool:
        """Say whether this launch adds workers to a sweep that is running, instead of attaching to it."""
        return False

    @abstractmethod
    def propose(self, launch: Launch) -> Proposal:
        """Work out how to start what is left, or raise. Nothing is written or rented until its `start` is called."""

    @abstractmethod
    def attach(self, launch: Launch, may_start: bool) -> None:
        """Take up the job that `find` returned. Without `may_start`, no machine is added or replaced."""

    @abstractmethod
    def poll(self, results: Results) -> Job | None:
        """Keep the job going, and return it, or None once it is over. It is called many times a second."""

    def footer(self, results: Results) -> str:
        """Return lines for the foot of the live view."""
        return ""

    def interrupt(self, at_once: bool) -> None:  # noqa: B027
        """Begin to stop a job that is owned. Unless `at_once`, its runs may save first."""

    def close(self) -> None:  # noqa: B027
        """End what cannot go on without this command, such as a launch. It is called however the command ends."""

    @abstractmethod
    def finish(self, results: Results) -> JobResult:
        """Tell the user of any trouble with the job that is over, and return how it ended."""

    @abstractmethod
    def leave(self) -> None:
        """Tell the user what goes on without this command."""

    # The other commands.

    @abstractmethod
    def preview(self, launch: Launch) -> Preview:
        """Return what `plan` shows. It writes and spends nothing."""

    def status(self) -> BackendStatus:
        return BackendStatus()

    @abstractmethod
    def stop(self, save: bool = True) -> bool:
        """End the sweep here and wait for that, or raise. Return whether there was anything to end."""

    @classmethod
    def examine(cls, named: str | Sweep) -> Iterator[Finding]:
        """Yield `doctor`'s findings on the machines that a flag or a sweep names."""
        yield from ()

    @classmethod
    def is_set_up(cls) -> bool:
        """Say whether a config's section is enough to select this back end on this computer."""
        return True

    @classmethod
    def has_ended(cls, session: Session) -> bool:
        """Say whether the provider knows for certain that a worker's job is over."""
        return False

    # Only a remote back end has more to do in these.

    def refresh(self, keep_up: bool = False) -> None:  # noqa: B027
        """Bring the folder's journals and metrics up to date. `keep_up` goes on doing so."""

    def pull(self) -> bool:
        """Bring everything home, checkpoints too, and return whether all of it came."""
        return True

    def push(self, path: Path, record: Record, needs: Iterable[str] = ()) -> None:
        """Add a file to every copy of the sweep folder, after the files that it `needs`, or to none."""
        try:
            write_json(path, record, durable=True)
        except OSError as error:
            raise SweeperError(f"Cannot write to {path.parent}: {error.strerror}.") from None

    def dashboard(self) -> AbstractContextManager[tuple[str, str]] | None:
        """Return a tunnel that yields the address and token of Ray's dashboard, if one is needed."""
        return None

    @property
    def how_to_go_on(self) -> str:
        return f"Look: sweeper status {self.folder.name}   End it: sweeper stop {self.folder.name}"
