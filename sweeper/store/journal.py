"""Writes and reads what controllers did. Each start of a controller is a session, with a journal of its own."""

import re
from bisect import insort
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from sweeper import clock
from sweeper.model import Gpu, Measurement, Outcome, Reason, Run, State
from sweeper.store import damage, leases, schema
from sweeper.store.folder import Folder, next_name, numbered
from sweeper.store.jsonl import Appender, Follower, Record, read_json
from sweeper.store.steering import Steering

# Before proposals had `points`, this note was the only record that a search had used up its space.
_USED_UP = re.compile(r"The search has tried all (\d+) points")
_Measured = tuple[str, str | None, str]  # a run id, a GPU model and a sharing mode


@dataclass
class Attempt:
    run_id: str
    name: str
    session: str
    machine: str
    gpus: list[str]
    started: float
    code: str | None = None  # the digest of the project's code
    extent: float | None = None
    threads: int | None = None
    # The rest is known once it has ended.
    ended: float | None = None
    reason: Reason | None = None
    state: State = State.RUNNING  # of the run, after this attempt
    retried: bool = False  # it had failed for good, and the user asked for another try
    message: str = ""
    step: int | None = None
    metrics: dict[str, Any] = field(default_factory=dict)  # the latest value of each
    kept_s: float = 0.0  # seconds into the attempt at which its last checkpoint was taken
    progress: float = 0.0  # the share of the run that is saved
    peak_gpu_bytes: int = 0
    peak_host_bytes: int = 0
    cpu_seconds: float = 0.0
    gpu_use: float | None = None  # mean use of its GPUs, 0 to 1, by all that shared them
    old_schedule: str = ""  # as in `Usage`
    log: list[int] | None = None  # the size and CRC-32 of its metrics log


@dataclass
class MachineSpan:
    """A span is one machine's time in one session."""

    machine: str
    host: str
    cores: float
    memory_bytes: int
    gpus: list[Gpu]
    joined: float
    ready: float | None = None  # set-up is over
    left: float | None = None


@dataclass
class Session:
    name: str
    started: float
    last_seen: float  # its end, if it is over
    usd_per_hour: float = 0.0  # for each machine
    lease: str | None = None  # set on a rented machine
    cloud: str | None = None
    continues: str | None = None  # after a restart: the session that the user's command began
    spans: list[MachineSpan] = field(default_factory=list)
    outcome: Outcome | None = None  # docs/folder.md lists them; None if killed
    message: str = ""
    live: Record = field(default_factory=dict)  # the newest heartbeat of an unfinished session
    measurements: dict[_Measured, Measurement] = field(default_factory=dict)  # made in it
    est_hours: float | None = None  # on the user's own machine; a lease holds its own estimate
    taken: set[str] = field(default_factory=set)  # the names of the grid and requests that it has acted on
    code: str | None = None  # the digest of the code that it began with


@dataclass(frozen=True)
class Note:
    t: float
    session: str
    text: str
    level: str = "info"  # or warning, error
    kind: str = ""  # "budget" if it says that the money will run out


class History:
    """Holds what all the journals of a folder say. `refresh` reads only what is new."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.sessions: dict[str, Session] = {}
        self.attempts: dict[str, list[Attempt]] = {}  # by run id, oldest first
        self.set_aside: dict[str, list[Attempt]] = {}  # likewise; these count for nothing but the bill
        self.steering = Steering(folder)
        self.measurements: dict[_Measured, Measurement] = {}
        self.notes: list[Note] = []
        self.rounds: list[Record] = []  # of a bench
        self.proposed: dict[str, tuple[Run, Record]] = {}  # runs that a search made, with its own record
        self._last_proposal: dict[str, Record] = {}  # by session
        self._followers: dict[str, Follower] = {}
        self.damaged: Counter[str] = Counter()  # lines that could not be read, by session
        self.recovered: list[Attempt] = []  # those that no journal begins, found by their folders
        self._stray: list[tuple[str, Record]] = []  # events about attempts that no journal begins
        on_disk = list(damage.attempts_on_disk(folder))  # first, as an attempt is journaled before it starts
        self.refresh()
        self._recover(on_disk)

    def refresh(self) -> None:
        if self.steering.refresh():
            for run_id in self.steering.redos:
                for attempt in self.attempts.pop(run_id, []):
                    self._home(run_id, attempt.name).setdefault(run_id, []).append(attempt)
        for path in numbered(self.folder.journals, ".jsonl"):
            follower = self._followers.setdefault(path.stem, Follower(path))
            skipped = follower.damaged
            for event in follower.read():
                try:
                    self._fold(path.stem, event)
                except (LookupError, TypeError, ValueError, StopIteration):  # it is JSON, but not as written
                    self.damaged[path.stem] += 1
            if follower.damaged > skipped:
                self.damaged[path.stem] += follower.damaged - skipped
        for session in self.sessions.values():
            if session.outcome is None:
                session.live = read_json(self.folder.live(session.name)) or session.live
                session.last_seen = max(session.last_seen, session.live.get("t", 0))
        for run_id in self.steering.stopped & self.attempts.keys():
            if self.attempts[run_id][-1].state is State.WAITING:
                self.attempts[run_id][-1].state = State.PRUNED

    def _home(self, run_id: str, name: str) -> dict[str, list[Attempt]]:
        """Return where an attempt belongs: among those that count, or those that were set aside."""
        return self.set_aside if self.steering.sets_aside(run_id, name) else self.attempts

    def _recover(self, on_disk: list[tuple[str, str]]) -> None:
        """Add the attempts that the journals have lost. Each is then judged by its own log, as after a kill."""
        known = {(attempt.run_id, attempt.name) for attempt in self.all_attempts()}
        if not (lost := [one for one in on_disk if one not in known and not self.steering.sets_aside(*one)]):
            return
        # A copy of a rented machine's folder gets its journal last, so there it may only be late.
        arriving = any(not lease.collected for lease in leases.of_sweep(self.folder))
        key, sessions = damage.extend_key(self.folder), {name[5:]: one for name, one in self.sessions.items()}
        for run_id, name in lost:
            directory, suffix = self.folder.attempt(run_id, name), name.partition("-")[2]
            session = sessions.get(suffix)
            whole = session is None or session.name not in self.damaged
            if (whole and (arriving or (session and session.lease))) or not directory.config.exists():
                continue
            began = directory.config.stat().st_mtime
            if session is None:
                session = sessions[suffix] = Session(f"0000-{suffix}", began, began)
                self.sessions[session.name] = session
            attempt = Attempt(run_id, name, session.name, "", [], began, extent=damage.extent(directory, key))
            self.recovered.append(attempt)
            insort(self.attempts.setdefault(run_id, []), attempt, key=lambda one: int(one.name.split("-")[0]))
        for journal, event in self._stray[:]:
            with suppress(LookupError, TypeError, ValueError):
                self._fold(journal, event)

    @property
    def session(self) -> Session | None:
        """Return the newest session."""
        return self.sessions[max(self.sessions)] if self.sessions else None

    def origin(self, session: Session) -> Session:
        """Return the session that the user's command began. It is an earlier one if the controller restarted."""
        return self.sessions.get(session.continues or "", session)

    def elapsed(self, session: Session) -> float:
        """Return the seconds since the user's command began, through any restarts."""
        return max(0.0, session.last_seen - self.origin(session).started)

    def seconds(self, attempt: Attempt) -> float:
        """Return how long an attempt has run."""
        return max(0.0, (attempt.ended or self.sessions[attempt.session].last_seen) - attempt.started)

    def all_attempts(self) -> Iterator[Attempt]:
        for attempts in self.attempts.values():
            yield from attempts

    def standing(self, run: Run) -> list[Attempt]:
        """Return the run's attempts, without those of an extension that is no longer asked for."""
        attempts = self.attempts.get(run.id, [])
        for index in reversed(range(len(attempts))):
            if attempts[index].state is State.DONE and attempts[index].extent == run.extent:
                return attempts[: index + 1]
        for index in reversed(range(len(attempts))):
            if attempts[index].state is State.DONE:
                enough = (run.extent or 0) <= (attempts[index].extent or 0)
                return attempts[: index + 1] if enough else attempts
        return attempts

    def state(self, run: Run) -> State:
        """Return the run's state. RUNNING means only that no end is recorded: its controller may have been killed."""
        attempts = self.standing(run)
        if not attempts:
            return self.unfinished(run)
        last = attempts[-1]
        if last.state is State.DONE and (run.extent or 0) > (last.extent or 0):
            return self.unfinished(run)
        return last.state

    def unfinished(self, run: Run) -> State:
        """Return the state of a run that has work left and is not running."""
        return State.PRUNED if run.id in self.steering.stopped else State.WAITING

    def _fold(self, name: str, record: Record) -> None:
        kind, t = record.get("event", ""), record.get("t", 0.0)
        event = schema.only(schema.JOURNAL.get(kind, ()), record)
        if kind == "start":
            where = event["usd_per_hour"], event["lease"], event["cloud"]
            self.sessions[name] = Session(name, t, t, *where, continues=event.get("continues"))
        session = self.sessions.setdefault(name, Session(name, t, t))
        session.last_seen = max(session.last_seen, t)
        if kind == "machine":
            gpus = [schema.known(Gpu, gpu, schema.GPU) for gpu in event.pop("gpus")]
            session.spans.append(MachineSpan(gpus=gpus, **event))
        elif kind == "gpu":
            span = next(span for span in reversed(session.spans) if span.machine == event["machine"])
            span.gpus.append(schema.known(Gpu, event["gpu"], schema.GPU))
        elif kind in ("ready", "left"):
            for span in session.spans:
                if span.machine == event["machine"] and span.left is None:
                    setattr(span, kind, t)
        elif kind == "attempt":
            begun = Attempt(session=name, started=t, **event)
            home = self._home(begun.run_id, begun.name)
            # It may have been recovered before it was journaled.
            others = [one for one in home.get(begun.run_id, []) if one.name != begun.name]
            home[begun.run_id] = [*others, begun]
        elif kind == "end":
            home = self._home(event["run_id"], event["name"])
            ended = [one for one in home.get(event["run_id"], []) if one.name == event["name"]]
            for attempt in ended:
                vars(attempt).update(event, reason=Reason(event["reason"]), state=State(event["state"]))
            self._stray += [] if ended else [(name, record)]
        elif kind == "retry":
            for run_id in event["runs"]:
                for attempt in self.attempts.get(run_id, [])[-1:]:
                    attempt.state, attempt.retried = State.WAITING, True
        elif kind == "steered":
            session.taken = {event["grid"], *event["requests"]}
            session.code = event.get("code")
        elif kind == "measured":
            seen = Measurement(**event)
            key = seen.run_id, seen.card, seen.sharing_mode
            self.measurements[key] = session.measurements[key] = seen
        elif kind == "proposed":
            self.proposed[event["run"]["id"]] = (schema.run_from(event["run"]), event["search"])
            self._last_proposal[name] = event["search"]
        elif kind == "estimate":
            session.est_hours = event["hours"]
        elif kind == "round":
            self.rounds.append(event)
        elif kind == "note":
            self.notes.append(Note(t, name, **event))
            if found := _USED_UP.match(event["text"]):
                self._last_proposal.get(name, {}).setdefault("points", int(found[1]))
        elif kind == "finish":
            session.outcome, session.message, session.live = Outcome(event["outcome"]), event["message"], {}


class Journal:
    """Writes the events of one session."""

    def __init__(self, folder: Folder) -> None:
        self.session = next_name(numbered(folder.journals, ".jsonl"))
        self._file = Appender(folder.journal(self.session))

    def write(self, event: str, durable: bool = False, **values: Any) -> None:
        self._file.append({"event": event, "t": clock.now(), **values}, durable)

    def close(self) -> None:
        self._file.close()
