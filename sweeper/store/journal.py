"""Writes and reads what controllers did. Each start of a controller is a session, with a journal of its own."""

import re
from bisect import insort
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from sweeper import clock
from sweeper.model import Gpu, Measurement, Outcome, Reason, Run, State
from sweeper.store import damage, leases, schema
from sweeper.store.folder import Folder, next_name, numbered, numbered_names
from sweeper.store.jsonl import Appender, Follower, Record, read_json
from sweeper.store.steering import Steering

# Before proposals had `points`, this note was the only record that a search had used up its space.
_USED_UP = re.compile(r"The search has tried all (\d+) points")
_Measured = tuple[str, str | None, str]  # a run id, a GPU model and a sharing mode
_Key = tuple[str, str]  # a run id and an attempt's name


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
    stacked: int = 1  # how many runs its process trained
    claim: int | None = None  # its number, where workers share the sweep
    redos: int | None = None  # and how many times the run had been set aside before its worker's start
    # The rest is known once it has ended.
    ended: float | None = None
    reason: Reason | None = None
    state: State = State.RUNNING  # of the run, after this attempt
    retried: bool = False  # it had failed or been pruned for good, and got another try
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
    used: str | None = None  # the digest of the files that it was seen to use; earlier releases did not look
    resumed: bool | None = None  # it went on from an earlier attempt's work
    old_files: list[str] = field(default_factory=list)  # in `run_dir`: from attempts that it may not build on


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
    host: str | None = None  # this and the next four are unknown in the sessions of earlier releases
    pid: int | None = None
    pid_space: str | None = None
    timeout_s: float | None = None  # it counts as dead once its heartbeat has stood still for this long
    clock_ahead_s: float = 0.0  # of the clock of the folder's disk
    start: str | None = None  # set once it claims its runs: the start that it shares with other workers
    joined: bool = False  # it claimed them from the first, and takes no lock
    job: str | None = None  # the scheduler's job that it runs in
    job_restarts: int = 0
    protocol: int | None = None  # its `schema.PROTOCOL`
    spans: list[MachineSpan] = field(default_factory=list)
    outcome: Outcome | None = None  # None if it was killed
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
        self.changed: list[str] = []  # a run's id for each thing that has happened to it, as it was read
        self.begun: set[str] = set()  # the sessions whose own journal has been seen
        self.unshared: list[str] = []  # those of them that claim no runs
        self.replaced: set[str] = set()  # those whose process or job has begun another since
        self._stray: dict[_Key, list[tuple[str, Record]]] = {}  # ends of attempts that no journal begins
        self._ended_by_other: set[_Key] = set()
        self._by_start: dict[str, list[str]] = {}  # the names of each start's sessions, in order
        self._lives: dict[str, Session] = {}  # the newest session of each job and of each process
        self._retried: set[_Key] = set()
        self._closed: set[str] = set()  # the sessions whose journals will not grow
        is_shared = folder.is_shared()
        # This is listed first, as an attempt is journaled before it starts.
        on_disk = [] if is_shared else list(damage.attempts_on_disk(folder))
        self.refresh()
        self._recover(list(damage.attempts_on_disk(folder)) if is_shared and self.damaged else on_disk)

    def refresh(self, heartbeats: bool = True) -> None:
        if self.steering.refresh():
            self.apply_redos()
        for run_id, attempt in self.steering.retries - self._retried:
            self.revive({run_id: attempt})
        for name in numbered_names(self.folder.journals, ".jsonl"):
            if name not in self._closed:
                session = self.sessions.get(name)
                if session and session.start and session.outcome and not self.folder.live(name).exists():
                    self._closed.add(name)
                self.read(name)
        for session in self.sessions.values() if heartbeats else ():
            self.read_heartbeat(session)
        for run_id in self.steering.stopped & self.attempts.keys():
            if self.attempts[run_id][-1].state is State.WAITING:
                self.attempts[run_id][-1].state = State.PRUNED

    def apply_redos(self) -> None:
        for run_id in self.steering.redos:
            self.changed.append(run_id)
            for attempt in self.attempts.pop(run_id, []):
                self._place(attempt)

    def read(self, session: str) -> None:
        """Read what is new in one journal."""
        if session not in self._followers:
            self._followers[session] = Follower(self.folder.journal(session))
        follower = self._followers[session]
        skipped = follower.damaged
        for event in follower.read():
            self._fold_if_whole(session, event)
        if follower.damaged > skipped:
            self.damaged[session] += follower.damaged - skipped

    def read_heartbeat(self, session: Session) -> None:
        if session.outcome is None:
            session.live = read_json(self.folder.live(session.name)) or session.live
            session.last_seen = max(session.last_seen, session.live.get("t", 0))

    def _fold_if_whole(self, session: str, event: Record) -> None:
        try:
            self.fold(session, event)
        except (LookupError, TypeError, ValueError, StopIteration):  # it is JSON, but not as written
            self.damaged[session] += 1

    def _place(self, attempt: Attempt) -> None:
        """Put an attempt among those that count, or those that were set aside.

        Journals are read in no useful order once several workers write them, so claimed attempts are sorted.
        """
        redos = len(self.steering.redos.get(attempt.run_id, ()))
        # A `redo` also covers a worker that it did not know of, such as a job that was still pending.
        is_old = attempt.redos is not None and attempt.redos < redos
        is_aside = is_old or self.steering.sets_aside(attempt.run_id, attempt.name)
        home = self.set_aside if is_aside else self.attempts
        placed = [*home.get(attempt.run_id, []), attempt]
        if any(one.claim for one in placed):
            placed.sort(
                key=lambda one: (redos if one.redos is None else one.redos, _number(one), one.claim or 0)
            )
        home[attempt.run_id] = placed

    def every(self, run_id: str) -> list[Attempt]:
        """Return a run's attempts, including those that were set aside."""
        return [*self.set_aside.get(run_id, ()), *self.attempts.get(run_id, ())]

    def find(self, run_id: str, name: str) -> Attempt | None:
        return next((one for one in self.every(run_id) if one.name == name), None)

    def _recover(self, on_disk: list[tuple[str, str]]) -> None:
        """Add the attempts that the journals have lost. Each is then judged by its own log, as after a kill."""
        if not (
            lost := [one for one in on_disk if not self.find(*one) and not self.steering.sets_aside(*one)]
        ):
            return
        # A copy of a rented machine's folder gets its journal last, so there it may only be late.
        # So may another worker's, and if that is lost the claims hold what it said.
        arriving = self.folder.is_shared() or any(
            not lease.collected for lease in leases.remote_jobs(self.folder)
        )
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
            insort(self.attempts.setdefault(run_id, []), attempt, key=_number)
            self._apply_strays(attempt)

    @property
    def session(self) -> Session | None:
        """Return the newest session."""
        return self.sessions[max(self.sessions)] if self.sessions else None

    def origin(self, session: Session) -> Session:
        """Return the session that the user's command began: an earlier one after a restart, or the first worker."""
        first = self.sessions[self._by_start[session.start][0]] if session.start else session
        return self.sessions.get(first.continues or "", first)

    def workers(self, session: Session) -> list[Session]:
        """Return the sessions that share a start with this one, itself included, oldest first."""
        if not session.start:
            return [session]
        return [self.sessions[name] for name in self._by_start[session.start]]

    def span(self, session: Session) -> tuple[float, float]:
        """Return when the user's command began and was last seen at work, by this session's clock."""
        sessions = [self.origin(session), *self.workers(session)]
        shifts = [
            (one, session.clock_ahead_s - one.clock_ahead_s if session.start else 0.0) for one in sessions
        ]
        return min(one.started + by for one, by in shifts), max(one.last_seen + by for one, by in shifts[1:])

    def elapsed(self, session: Session) -> float:
        """Return the seconds since the user's command began, through any restarts and for all its workers."""
        began, last_seen = self.span(session)
        return max(0.0, last_seen - began)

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

    def fold(self, name: str, record: Record) -> None:
        """Take in the next event of a session's journal."""
        kind, t = record.get("event", ""), record.get("t", 0.0)
        event = schema.only(schema.JOURNAL.get(kind, ()), record)
        if kind == "start":
            self._begin(Session(name, t, t, joined=bool(event.get("start")), **event))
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
            self._attempt(name, t, event)
        elif kind == "end":
            self._end(name, event)
        elif kind == "retry":
            last = (
                (run_id, one.name) for run_id in event["runs"] for one in self.attempts.get(run_id, [])[-1:]
            )
            self.revive(dict(event.get("attempts") or last))
        elif kind == "sharing":
            self._share(session, event["start"])
        elif kind == "steered":
            session.taken = {event["grid"], *event["requests"]}
            session.code = event.get("code")
        elif kind == "measured":
            seen = Measurement(**event)
            key = seen.run_id, seen.card, seen.sharing_mode
            self.measurements[key] = session.measurements[key] = seen
        elif kind == "proposed":
            earlier = self.proposed.get(event["run"]["id"], (None, {}))[1]
            if "points" in earlier and earlier["space"] == event["search"].get("space"):
                event["search"].setdefault("points", earlier["points"])  # the amendment was read first
            self.proposed[event["run"]["id"]] = (schema.run_from(event["run"]), event["search"])
            self._last_proposal[name] = event["search"]
            self.changed.append(event["run"]["id"])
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

    def _begin(self, session: Session) -> None:
        self.sessions[session.name] = session
        self.begun.add(session.name)
        if session.start:
            self._share(session, session.start)
        else:
            self.unshared.append(session.name)
        machine = session.lease if session.start else None  # of a fleet, which has one controller at a time
        for life in filter(None, (session.job, machine, session.continues or session.name)):
            other = self._lives.get(life, session)
            old, self._lives[life] = sorted([other, session], key=lambda one: (one.job_restarts, one.name))
            if old is not self._lives[life]:
                self.replaced.add(old.name)

    def _share(self, session: Session, start: str) -> None:
        session.start = start
        if session.name not in (names := self._by_start.setdefault(start, [])):
            insort(names, session.name)
        if session.name in self.unshared:
            self.unshared.remove(session.name)

    def _attempt(self, journal: str, t: float, event: Record) -> None:
        """Take in an `attempt` event. A worker also journals those that a dead one had only claimed."""
        defaults: Record = {"session": journal, "started": t, "machine": "", "gpus": []}
        begun = Attempt(**defaults | event)
        self.sessions.setdefault(begun.session, Session(begun.session, begun.started, begun.started))
        if known := self.find(begun.run_id, begun.name):
            for home in (self.attempts, self.set_aside):
                if known in home.get(begun.run_id, ()):
                    home[begun.run_id] = [one for one in home[begun.run_id] if one is not known]
            if begun.claim or known.claim:
                begun = replace(known, **event)
        self._place(begun)
        self._apply_strays(begun)
        self.changed.append(begun.run_id)

    def _apply_strays(self, attempt: Attempt) -> None:
        for journal, event in self._stray.pop((attempt.run_id, attempt.name), ()):
            with suppress(LookupError, TypeError, ValueError):
                self._end(journal, event)

    def _end(self, journal: str, event: Record) -> None:
        key = event["run_id"], event["name"]
        if (attempt := self.find(*key)) is None:
            self._stray.setdefault(key, []).append((journal, event))
            return
        if event.get("session", journal) != attempt.session:
            self._ended_by_other.add(key)
        elif key in self._ended_by_other:  # it had been taken for dead, so what it says does not count
            return
        ending = {
            "reason": Reason(event["reason"]),
            "state": State(event["state"]),
            "session": attempt.session,
        }
        vars(attempt).update(event, **ending)
        self.changed.append(attempt.run_id)
        if key in self._retried:
            self._retry(*key)

    def revive(self, attempts: Mapping[str, str]) -> None:
        """Let runs wait again after these attempts, given by run id, had ended them for good."""
        for key in attempts.items():
            if key not in self._retried:
                self._retried.add(key)
                self._retry(*key)

    def _retry(self, run_id: str, name: str) -> None:
        if (attempt := self.find(run_id, name)) and attempt.ended is not None:
            attempt.state, attempt.retried = State.WAITING, True
            self.changed.append(run_id)


def _number(attempt: Attempt) -> int:
    return int(attempt.name.partition("-")[0])


class Journal:
    """Writes the events of one session."""

    def __init__(self, folder: Folder) -> None:
        self.session = next_name(numbered(folder.journals, ".jsonl"))
        self._file = Appender(folder.journal(self.session))

    def write(self, event: str, durable: bool = False, **values: Any) -> None:
        self._file.append({"event": event, "t": clock.now(), **values}, durable)

    def sync(self) -> None:
        self._file.sync()

    def close(self) -> None:
        self._file.close()
