"""Shares a sweep's runs, trial numbers and tasks among workers. It has no clock or disk of its own.

A run's claims are its `attempt` and `end` events. A worker adds each to the run's series, which only one can do, and
journals it only if that worked. So a worker that was taken for dead cannot end an attempt that another has ended for
it. tests/workers/simulator.py runs this code under kills, pauses and stale reads.
"""

from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from sweeper.model import Run, State
from sweeper.store.journal import Attempt, History
from sweeper.store.jsonl import Record
from sweeper.store.sharing.claims import Series
from sweeper.store.sharing.presence import Presence
from sweeper.store.storage import Storage


@dataclass(frozen=True)
class Member:
    """Holds one worker's view of the sweep. `write` journals an event and folds it into `history`.

    `fetch` is set where each worker has a disk of its own, and downloads what a run resumes from. There, a worker's
    journal reaches the others after the files that it names, but its claims reach them at once.
    """

    session: str
    storage: Storage
    history: History
    presence: Presence
    write: Callable[[Record], None]
    fetch: Callable[[str], None] | None = None

    def awaits(self, other: str) -> bool:
        """Say whether this is another worker, which can be left to finish what it began."""
        return other != self.session and self.presence.is_alive(other)


@dataclass
class _Claims:
    series: Series
    unconfirmed: list[Record] = field(default_factory=list)  # read from the series, and in no journal so far


class RunClaims:
    """Claims and releases runs. `seen` names the requests from before this worker's start.

    `end_of` returns the `end` event of an attempt whose worker is dead.
    """

    def __init__(self, member: Member, seen: Collection[str], end_of: Callable[[Attempt], Record]) -> None:
        self._member, self._history, self._seen, self._end_of = member, member.history, set(seen), end_of
        self._runs: dict[str, _Claims] = {}
        self._lost: set[str] = set()
        self._changes = 0
        self.held: set[str] = set()
        self.elsewhere: dict[str, str | None] = {}  # runs, with the worker that has each if that is known

    def take(self, run: Run, t: float) -> Record | None:
        """Claim a run if it is waiting, and return the `attempt` event to journal."""
        if run.id in self._lost:
            return None
        self._read(run.id)
        if holder := self.lone_controller() or self._settle(run.id):
            self.elsewhere[run.id] = holder
            return None
        if self._history.state(run) is not State.WAITING or self.is_for_next_start(run.id):
            return None
        number = len(self._history.attempts.get(run.id, ())) + 1
        name = f"{number}-{self._member.session.partition('-')[2]}"
        event = self._begin({"started": t, "run_id": run.id, "name": name, "extent": run.extent})
        if event and number > 1 and self._member.fetch:
            self._member.fetch(run.id)
        return event

    def keep(self, attempt: Attempt) -> None:
        """Claim an attempt that this worker began while it was alone."""
        begun = {"started": attempt.started, "run_id": attempt.run_id, "name": attempt.name}
        if event := self._begin(begun | {"extent": attempt.extent}):
            self._member.write(event)
        else:
            self._lost.add(attempt.run_id)
            self._member.write(self._end_of(attempt) | {"reason": "node_lost", "state": State.WAITING})

    def _begin(self, event: Record) -> Record | None:
        run_id, series = event["run_id"], self._claims(event["run_id"]).series
        redos = sum(redo.name in self._seen for redo in self._history.steering.redos.get(run_id, ()))
        event |= {
            "event": "attempt",
            "session": self._member.session,
            "claim": series.count + 1,
            "redos": redos,
        }
        if not series.append(event):
            self.elsewhere[run_id] = None
            return None
        self.held.add(run_id)
        self.elsewhere.pop(run_id, None)
        return event

    def release(self, end: Record) -> bool:
        """End this worker's attempt and journal that, or return False if another worker has taken the run over."""
        run_id, end = end["run_id"], end | {"session": self._member.session}
        if released := run_id in self.held and self._claims(run_id).series.append(end):
            self._member.write(end)
        else:
            self.elsewhere[run_id] = None
        self.held.discard(run_id)
        self._lost.discard(run_id)
        return released

    def superseded(self) -> set[str]:
        """Return the runs that another worker has taken over. Each is to be killed, and then released."""
        self._lost |= {run_id for run_id in sorted(self.held) if self._read(run_id)}
        self.held -= self._lost
        return set(self._lost)

    def is_for_next_start(self, run_id: str) -> bool:
        """Say whether a run was set aside after this worker's start, and so must not get its code."""
        redos = self._history.steering.redos.get(run_id, ())
        unknown = any((one.redos or 0) > len(redos) for one in self._history.attempts.get(run_id, ()))
        return unknown or any(redo.name not in self._seen for redo in redos)

    def review(self) -> list[str]:
        """End the attempts of dead workers, and return the runs whose state may have changed since the last call."""
        changed = self._history.changed[self._changes :]
        self._changes += len(changed)
        runs = [
            one for one in dict.fromkeys([*changed, *self.elsewhere]) if one not in self.held | self._lost
        ]
        self.elsewhere = {run_id: holder for run_id in runs if (holder := self._settle(run_id))}
        return runs

    def all_owners_alive(self, since: float) -> bool:
        """Say whether each run that is elsewhere has a worker that has beaten after this time."""
        presence = self._member.presence
        return all(holder and presence.carries_on(holder, since) for holder in self.elsewhere.values())

    def _settle(self, run_id: str) -> str | None:
        """Journal what dead workers have left undone of a run. Return the worker that has it, if one does."""
        while True:
            missing = self._unconfirmed(run_id)
            begun = [one for one in self._history.every(run_id) if one.ended is None]
            workers = [missing[0]["session"]] if missing else [one.session for one in begun]
            if not workers or (alive := next(filter(self._member.awaits, workers), None)):
                return alive if workers else None
            if missing:
                # A worker that died between claiming a result and uploading it has taken the result with it.
                if not (_is_own_end(event := missing.pop(0)) and self._member.fetch):
                    self._member.write(event)
            elif not self._read(run_id):
                end = self._end_of(begun[0]) | {"session": self._member.session}
                if not self._claims(run_id).series.append(end):
                    return str(workers[0])  # another worker was first, which will come into view
                self._member.write(end)

    def _unconfirmed(self, run_id: str) -> list[Record]:
        def is_journaled(event: Record) -> bool:
            attempt = self._history.find(run_id, event["name"])
            return attempt is not None and (event["event"] == "attempt" or attempt.ended is not None)

        if claims := self._runs.get(run_id):
            claims.unconfirmed = [event for event in claims.unconfirmed if not is_journaled(event)]
        return claims.unconfirmed if claims else []

    def lone_controller(self) -> str | None:
        """Return a controller that does not yet claim its runs. Until it does, no run can be told to be free."""
        lone = (name for name in self._history.unshared if not self._history.sessions[name].outcome)
        return next(filter(self._member.awaits, lone), None)

    def _read(self, run_id: str) -> bool:
        claims = self._claims(run_id)
        before = claims.series.count
        claims.unconfirmed += (event for event in claims.series.read() if _is_about(event, run_id))
        return claims.series.count > before

    def _claims(self, run_id: str) -> _Claims:
        if run_id not in self._runs:
            self._runs[run_id] = _Claims(Series(self._member.storage, run_id))
        return self._runs[run_id]


def _is_own_end(event: Record) -> bool:
    """Say whether this is the end of an attempt as the worker that ran it gave it."""
    return bool(event["event"] == "end" and event["name"].endswith(event["session"].partition("-")[2]))


def _is_about(event: Record, run_id: str) -> bool:
    """Say whether a claim is whole. One that is not is passed over, and the journals then decide."""
    is_named = event.get("run_id") == run_id and isinstance(event.get("name"), str)
    return is_named and event.get("event") in ("attempt", "end")


class Proposals:
    """Numbers the runs of a search, so that all the workers together make as many as one would."""

    def __init__(self, member: Member) -> None:
        self.member = member
        self._series: dict[str, Series] = {}
        self._events: dict[str, list[Record]] = defaultdict(list)
        self.unconfirmed: list[Record] = []  # read here, and in no journal so far

    def read(self, space: str) -> list[Record]:
        """Return the `proposed` events of a search so far, in order."""
        series = self._series.setdefault(space, Series(self.member.storage, f"search-{space}"))
        new = [event for event in series.read() if event.keys() >= {"event", "run", "search"}]
        self._events[space] += new
        self.unconfirmed += new
        return self._events[space]

    def claim(self, run: Record, search: Record) -> bool:
        """Give a run the next number, which the caller then journals. If that is taken, `read` and try again."""
        event = {"event": "proposed", "session": self.member.session, "run": run, "search": search}
        if added := self._series[search["space"]].append(event):
            self._events[search["space"]].append(event)
        return added

    def settle(self) -> None:
        """Journal the proposals that dead workers only claimed."""
        member, waiting = self.member, []
        for event in self.unconfirmed:
            if event["run"]["id"] in member.history.proposed:
                continue
            if member.awaits(event["session"]):
                waiting.append(event)
            else:
                member.write(event)
        self.unconfirmed = waiting


class ExclusiveTask:
    """Gives a job, such as writing the report, to one worker at a time."""

    def __init__(self, member: Member, key: str) -> None:
        self._member, self._series = member, Series(member.storage, key)
        self._last: Record = {}

    @property
    def was_done(self) -> bool:
        """Say whether the last worker that `take` saw with the task carried it out."""
        return bool(self._last.get("done"))

    def take(self, unless_done: bool = False) -> bool:
        """Take the task if it is free, and return whether this worker has it now."""
        self._last = [self._last, *self._series.read()][-1]
        holder = self._last["session"] if self._last.get("held") else None
        if holder == self._member.session:
            return True
        if (holder and self._member.awaits(holder)) or (unless_done and self.was_done):
            return False
        return self._append(held=True)

    def release(self, done: bool = False) -> None:
        if self._last.get("held") and self._last["session"] == self._member.session:
            self._append(held=False, done=done)

    def _append(self, **state: bool) -> bool:
        record = {"session": self._member.session, **state}
        if added := self._series.append(record):
            self._last = record
        return added


class Roster:
    """Puts the machines' decisions to leave a fleet in order, so that no two each leave a run to the other."""

    def __init__(self, storage: Storage, session: str, lease_id: str) -> None:
        self._series, self._record = Series(storage, "roster"), {"session": session, "lease": lease_id}
        self._gone: set[str] = set()

    def gone(self) -> set[str]:
        """Return the ids of the other leases that have chosen to leave."""
        self._gone.update(str(record.get("lease")) for record in self._series.read())
        return self._gone - {self._record["lease"]}

    def leave(self) -> bool:
        """Say that this machine leaves. Return False if another has done so since the last call of `gone`."""
        return self._series.append(self._record)


class Leaving:
    """Puts the workers' exits in order, so that the last to leave knows of all that the others did."""

    def __init__(self, member: Member) -> None:
        self._member, self._series = member, Series(member.storage, "left")
        self._earlier: list[str] = []
        self._has_left = False

    def has_caught_up(self) -> bool:
        """Take this worker's place in the order, and say whether the journals of all before it are whole."""
        if not self._has_left:
            self._earlier += [record["session"] for record in self._series.read()]
            self._has_left = self._series.append({"session": self._member.session})
        sessions = self._member.history.sessions
        unfinished = (name for name in self._earlier if name not in sessions or not sessions[name].outcome)
        return self._has_left and not any(map(self._member.awaits, unfinished))
