"""Journals what happens to attempts, and decides what each ending means for its run."""

import errno
import re
import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from sweeper import clock
from sweeper.engine import disks
from sweeper.engine.claiming import Member, Proposals, RunClaims
from sweeper.engine.clashes import Clashes
from sweeper.engine.device.endings import usage_of
from sweeper.engine.messages import Ending, Status
from sweeper.engine.provenance import Provenance
from sweeper.model import GIB, NEXT_STATE, Outcome, Reason, Run, State, Sweep
from sweeper.store import checkpoints, damage, schema
from sweeper.store.folder import Folder
from sweeper.store.grids import run_record
from sweeper.store.journal import Attempt, History, Journal
from sweeper.store.jsonl import Record, write_json
from sweeper.store.series import curves
from sweeper.store.sharing import presence
from sweeper.store.sharing.starts import SweepStart

HALT_AFTER = 5  # runs that fail the same way, when they are the first to start
_MOST_LOSSES = 10  # deaths of a run's actor or machine with no new checkpoint, before the run is blamed
_MOST_TRACEBACKS = _MOST_NAMED = 3
_RESERVE_BYTES = 256 << 10
_STARTING: Record = {"t": 0.0, "doing": "Starting", "stopping": False, "gpus": [], "attempts": {}}
_STARTING |= {"seconds_left": None, "seconds_left_range": None}


class Ledger:
    def __init__(self, folder: Folder, sweep: str, retries: int, of: Sweep | None = None) -> None:
        """`sweep` is its name. With the sweep itself, as `of`, the ledger also observes what attempts use."""
        self._provenance = of and Provenance(of, folder, self.warn_of_run)
        # Each running attempt's code, and if it is remote.
        self._placed: dict[str, tuple[str | None, bool]] = {}
        self.folder, self._sweep, self.retries = folder, sweep, retries
        self.history = History(folder)  # as it was at the start, until `recover` reads on
        self._journal = Journal(folder)
        self.session = self._journal.session
        self.clashes = Clashes(of, self.history, self.session) if of else None
        self.started = clock.now()
        ahead_s = self.started - folder.journal(self.session).stat().st_mtime
        self._clock_ahead_s = round(ahead_s, 1) if abs(ahead_s) > 2 else 0.0  # some disks count in 2 s
        self.write_error = ""  # why the folder could not be written
        self._backlog: list[tuple[str, dict[str, Any]]] = []
        self.start: SweepStart | None = (
            None  # these three are set once the sweep is shared with other workers
        )
        self.claims: RunClaims | None = None
        self.proposals: Proposals | None = None
        self._claimed: dict[str, Record] = {}  # `attempt` events that are about to be journaled
        self._live, self._live_lock, self._unsynced = dict(_STARTING), threading.RLock(), False
        self._names: dict[str, list[str]] = {}
        self._failures: Counter[str] = Counter()
        self._errors: dict[str, set[str]] = {}  # by run: how its attempts failed after making a step
        self._losses: Counter[str] = Counter()
        self._first: dict[str, str | None] = {}  # the first runs to start, and how each failed
        self._halted: list[str] = []
        self._shown: set[str] = set()
        self._warned: dict[str, set[str]] = {}  # run ids, by the kind of warning
        self._code_works = False  # a run has got past the point where the first ones failed
        self._failed_by = 0  # the last step that any of those reached
        self._crashed_before = {
            one.run_id for one in self.history.all_attempts() if one.reason is Reason.CRASHED
        }
        for run_id in self.history.attempts:
            self._recall(run_id)
        with suppress(OSError):
            folder.reserve.write_bytes(bytes(_RESERVE_BYTES))

    def _recall(self, run_id: str) -> None:
        """Take a run's attempts, and the retries that they have spent, from the history."""
        attempts = self.history.attempts.get(run_id, [])
        self._names[run_id], self._failures[run_id] = [one.name for one in attempts], 0
        for attempt in attempts:
            if attempt.retried or attempt.state in (State.DONE, State.FAILED):
                self._failures[run_id] = 0
            elif attempt.reason and NEXT_STATE[attempt.reason] is State.FAILED:
                self._failures[run_id] += 1

    def share(self, member: Member, start: SweepStart) -> None:
        """Claim each run from now on, beginning with those that are running."""
        self.start, self.proposals = start, Proposals(member)
        self.claims = RunClaims(member, start.requests, self._end_of)
        self.history.refresh()
        for attempt in self._open_attempts():
            self.claims.keep(attempt)
        self.record({"event": "sharing", "start": start.name})

    def _open_attempts(self) -> list[Attempt]:
        every = (one for run_id in self._names for one in self.history.every(run_id))
        return [one for one in every if one.ended is None and one.session == self.session]

    def claim(self, run: Run) -> bool:
        """Say whether this worker may begin an attempt at a run. If so, it must."""
        if not self.claims:
            return True
        with self.noting_errors():
            if not self.write_error and (event := self.claims.take(run, clock.now())):
                self._claimed[run.id] = event
                self._recall(run.id)
        return run.id in self._claimed

    def record(self, event: Record) -> None:
        """Journal an event and read it back, for the claims to go by. It raises if the disk takes nothing."""
        self.write(**event)
        if self._backlog:
            raise OSError(errno.EIO, self.write_error)

    def open(self, restarted: bool, **about: Any) -> None:
        """Journal the session's start. `restarted` says that it continues this process's last one."""
        here = presence.this_process()
        sessions = sorted(self.history.sessions.items())
        earlier = [one for _, one in sessions if (one.pid, one.pid_space) == (here["pid"], here["pid_space"])]
        if restarted and earlier:
            about["continues"] = earlier[-1].continues or earlier[-1].name
        about |= {"clock_ahead_s": self._clock_ahead_s, "protocol": schema.PROTOCOL}
        self.write("start", t=self.started, **here, **about)

    def write(self, event: str, **values: Any) -> None:
        self._backlog.append((event, {"t": clock.now(), **values}))
        self._flush()
        if self.claims:
            self._unsynced = True
            self.history.read(self.session)

    def _flush(self, durable: bool = False) -> None:
        with self.noting_errors():
            while self._backlog:
                self._journal.write(self._backlog[0][0], durable, **self._backlog[0][1])
                del self._backlog[0]

    def write_live(self, **heartbeat: Any) -> None:
        with self._live_lock, self.noting_errors():
            self._live = heartbeat
            if self.folder.exists():
                write_json(self.folder.live(self.session), heartbeat)
            else:
                self.write_error = "it is gone"

    def keep_alive(self, every_s: float) -> None:
        """Show other workers what was journaled, and repeat the heartbeat if it is late. Any thread may call it."""
        try:
            if self._unsynced:
                self._unsynced = False
                self._journal.sync()
            with self._live_lock:
                if clock.now() - self._live["t"] >= every_s:
                    self.write_live(**self._live | {"t": clock.now()})
        except OSError as error:  # others will take it for dead, so it must stop its runs
            self.write_error = error.strerror or str(error)

    @contextmanager
    def noting_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not disks.is_unwritable(error):
                raise
            self.write_error = error.strerror or str(error)

    def note(self, text: str, level: str = "info") -> None:
        self.write("note", text=text, level=level)

    def warn(self, text: str) -> None:
        self.note(text, "warning")

    def warn_once(self, text: str) -> None:
        if text not in self._warned:
            self._warned[text] = set()
            self.warn(text)

    def warn_of_run(self, kind: str, run: Run, text: str) -> None:
        """Warn about a run once, unless enough others have had this kind of warning."""
        named = self._warned.setdefault(kind, set())
        if run.id not in named and len(named) < _MOST_NAMED:
            named.add(run.id)
            self.warn(f"Run {run.label} {text}")

    def names(self, run_id: str) -> list[str]:
        """Return the names of the run's attempts, oldest first."""
        return self._names.get(run_id, [])

    def checkpoint(self, run_id: str) -> int:
        """Return the step of the run's newest checkpoint in this folder, or 0."""
        names = dict.fromkeys(
            [*(one.name for one in self.history.attempts.get(run_id, ())), *self.names(run_id)]
        )
        saved = checkpoints.committed([self.folder.attempt(run_id, name) for name in names])
        return saved[0].step if saved else 0

    def proposed(self, run: Run, search: dict[str, Any]) -> None:
        self.write("proposed", run=run_record(run), search=search)

    def finish(self, outcome: Outcome, message: str = "") -> None:
        # Or the next start would halt on them again, and never reach the rest. But other workers may have them.
        for run_id in () if self.claims else self._halted:
            failure = {"reason": Reason.CRASHED, "state": State.FAILED, "message": self._first[run_id]}
            self.write("end", run_id=run_id, name=self._names[run_id][-1], **failure)
        with self.noting_errors():
            self.folder.reserve.unlink(missing_ok=True)
            if not self.claims:  # a worker beats until it has left, since it may have the report to write
                self.folder.live(self.session).unlink(missing_ok=True)
        self._backlog.append(("finish", {"outcome": outcome, "message": message}))
        self._flush(durable=True)

    def recover(self) -> None:
        """End the attempts whose controller was killed. One that had returned is done."""
        self.history.refresh()
        if self.claims:
            for attempt in self._open_attempts():
                self._write_end(self._end_of(attempt))
        elif not self.folder.is_shared() or self._is_lone_on_lease():
            for attempt in self.history.all_attempts():
                if attempt.ended is None and not self._backlog:
                    self._write_end(self._end_of(attempt))
        # Otherwise a worker has only just joined. Whoever claims a run next ends its open attempts.

    def _is_lone_on_lease(self) -> bool:
        session = self.history.sessions[self.session]
        return bool(session.lease and not session.start)

    def _end_of(self, attempt: Attempt) -> Record:
        """Return the `end` event of an attempt that nobody is following."""
        session = self.history.sessions[attempt.session]
        self.history.read_heartbeat(session)
        ending = self.ending_from_log(attempt.run_id, attempt.name, Reason.NODE_LOST)
        own = self.history.sessions.get(self.session)
        if own and own.start and session.start == own.start and session.lease != own.lease:
            # Its log may have left that machine without its files.
            ending = replace(ending, reason=Reason.NODE_LOST)
        if self.clashes:
            ending = self.clashes.end_unwatched(attempt, ending)
        state = NEXT_STATE[ending.reason]
        event = self._end_event(attempt.run_id, ending, state, session.last_seen, ending.message)
        return event | self._observed(attempt.run_id, attempt.name, attempt.code, bool(session.lease))

    def _observed(self, run_id: str, name: str, code: str | None, is_remote: bool) -> Record:
        with self.noting_errors():
            return self._provenance.observe(run_id, name, code, is_remote) if self._provenance else {}
        return {}

    def ending_from_log(self, run_id: str, name: str, reason: Reason) -> Ending:
        """Work out how an attempt ended from its metrics log, when its actor cannot report."""
        progress = curves.progress(self.folder.attempt(run_id, name))
        if progress.returned:
            checkpoints.prune([self.folder.attempt(run_id, one) for one in self.names(run_id)])
        status = Status(name, usage_of(progress), progress.step, progress.latest)
        return Ending(Reason.DONE if progress.returned else reason, status, kept_s=progress.saved_at)

    def begin(self, run: Run, is_remote: bool = False, **placement: Any) -> tuple[str, list[str]]:
        """Journal a new attempt, and return its name and those of the run's earlier attempts."""
        if not (earlier := self.names(run.id)):
            with self.noting_errors():
                self.history.steering.put_away(run.id)
        self._placed[run.id] = placement.get("code"), is_remote
        if self._provenance:
            last = self.history.find(run.id, earlier[-1]) if self.claims and earlier else None
            with self.noting_errors():
                self._provenance.begin(
                    run, earlier, takes_over=bool(last and last.reason is Reason.NODE_LOST)
                )
        name = f"{len(earlier) + 1}-{self.session.partition('-')[2]}"
        self._names[run.id] = [*earlier, name]
        # A run that has failed before says nothing about the runs that have not been tried.
        if len(self._first) < HALT_AFTER and run.id not in self._crashed_before:
            self._first.setdefault(run.id, None)
        claim = schema.only(("claim", "redos"), self._claimed.pop(run.id, {}))
        self.write("attempt", run_id=run.id, name=name, extent=run.extent, **claim, **placement)
        return name, earlier

    def end(self, run: Run, ending: Ending) -> State:
        """Journal an attempt's end, and return the state that it leaves the run in."""
        state, message = NEXT_STATE[ending.reason], ending.message
        if ending.reason is Reason.NODE_LOST:
            self._losses[run.id] = 0 if ending.kept_s else self._losses[run.id] + 1
            if self._losses[run.id] >= _MOST_LOSSES:
                state = State.FAILED
                message = f"its actor, GPU or machine died {_MOST_LOSSES} times in a row"
        elif ending.reason is Reason.OUT_OF_MEMORY:
            message = _out_of_memory(ending)  # it would happen again, so there is no retry
        elif state is State.FAILED:
            self._failures[run.id] += 1
            if self._failed_to_resume(run, ending) or self._failures[run.id] <= self.retries:
                state = State.WAITING
        if state is State.FAILED:  # only `--retry-failed` starts it again, with all its retries
            self._failures[run.id] = self._losses[run.id] = 0
        event = self._end_event(run.id, ending, state, clock.now(), message)
        event |= self._observed(run.id, ending.status.name, *self._placed.pop(run.id, (None, False)))
        if self._provenance and self._has(run.id, ending.status.name):
            with self.noting_errors():
                self._provenance.set_aside_old_files(run, self.names(run.id), event)
        if not self._write_end(event):
            return State.WAITING
        if self._provenance:
            self._provenance.tell_of_code(run, event)
        if state in (State.DONE, State.PRUNED):
            self._code_works, self._halted = True, [other for other in self._halted if other != run.id]
        if ending.reason is Reason.CRASHED and run.id in self._first:
            self._first[run.id] = message
            self._failed_by = max(self._failed_by, ending.status.usage.step or 0)
        if state is State.FAILED or NEXT_STATE[ending.reason] is State.FAILED:
            self._tell_failure(run, ending, message, state)
        return state

    def _has(self, run_id: str, name: str) -> bool:
        """Say whether an attempt still has its run, and so whether the run's files are ours to move."""
        return not self.folder.attempt(run_id, name).superseded.exists()

    def _failed_to_resume(self, run: Run, ending: Ending) -> bool:
        errors = self._errors.setdefault(run.id, set())
        errors.update(one.message for one in self.history.attempts.get(run.id, ()) if one.step is not None)
        errors.update([ending.message] * (ending.status.step is not None))
        with self.noting_errors():
            if self._provenance and self._has(run.id, ending.status.name):
                return self._provenance.failed_to_resume(run, self.names(run.id), ending, errors)
        return False

    def forget_failures(self, run_ids: Iterable[str]) -> None:
        """Keep these runs' failures so far from halting the sweep."""
        self._first |= dict.fromkeys(self._first.keys() & run_ids)

    def halt(self, furthest: int) -> str | None:
        """If the first runs all failed the same way, fail them for good and say why.

        `furthest` is the most steps that a run which is still going has finished.
        """
        failures = [failure for failure in self._first.values() if failure]
        if self._code_works or len(failures) < HALT_AFTER or len(set(map(_kind, failures))) > 1:
            return None
        if furthest > self._failed_by:
            self._code_works = True
            return None
        self._halted = list(self._first)
        return (
            f"The first {HALT_AFTER} runs all failed the same way, so the rest were not started: "
            f"{failures[0]}\nMend that, then run again with --retry-failed."
        )

    def _write_end(self, event: Record) -> bool:
        """Journal an attempt's end, or return False if it does not count because the run is no longer ours."""
        if not self.claims:
            self.write(**event)
            return True
        with self.noting_errors():
            return self.claims.release(event)
        return False

    def _end_event(self, run_id: str, ending: Ending, state: State, at: float, message: str = "") -> Record:
        usage = ending.status.usage
        return {
            "event": "end",
            "run_id": run_id,
            "name": ending.status.name,
            "ended": at,
            "reason": ending.reason,
            "state": state,
            "message": message,
            "step": ending.status.step,
            "metrics": ending.status.metrics,
            "kept_s": ending.kept_s,
            "progress": (usage.saved_step or 0) / (usage.total_steps or 1),
            "peak_gpu_bytes": usage.peak_gpu_bytes,
            "peak_host_bytes": usage.peak_host_bytes,
            "cpu_seconds": round(usage.cpu_seconds, 3),
            "gpu_use": ending.gpu_use,
            "old_schedule": usage.old_schedule,
            "log": damage.fingerprint(self.folder.attempt(run_id, ending.status.name).metrics),
        }

    def _tell_failure(self, run: Run, ending: Ending, message: str, state: State) -> None:
        kind = _kind(message)
        first = kind not in self._shown and len(self._shown) < _MOST_TRACEBACKS
        if not first and state is not State.FAILED:
            return
        again = "" if state is State.FAILED else " and will be tried again"
        text = f"Run {run.label} failed{again}: {message}"
        if first:
            self._shown.add(kind)
            last_lines = ending.output.rstrip().splitlines()[-30:] if ending.reason is Reason.CRASHED else []
            text = "\n".join(
                [text, *(f"  {line}" for line in last_lines), f"Log: sweeper logs {self._sweep} {run.id}"]
            )
        self.note(text, "error")


def _kind(message: str) -> str:
    return re.sub(r"\d+", "#", message)


def _out_of_memory(ending: Ending) -> str:
    usage = ending.status.usage
    if ending.host_memory or not ending.gpu:
        peak = f" (last seen at {usage.peak_host_bytes / GIB:.1f} GiB)" if usage.peak_host_bytes else ""
        return (
            f"it ran out of the machine's memory alone{peak}. Use fewer data loader workers or less data "
            f"in memory, or a machine with more. {ending.message}"
        )
    gpu = ending.gpu
    others = f", while others hold {gpu.used_bytes / GIB:.1f}" if gpu.used_bytes > GIB else ""
    held = f"it held {usage.peak_gpu_bytes / GIB:.1f} of" if usage.peak_gpu_bytes else "the GPU has"
    return (
        f"it ran out of memory alone on {gpu.card} ({held} {gpu.memory_bytes / GIB:.1f} GiB{others}). "
        f"Lower the batch size or the model's size, or use a larger GPU. {ending.message}"
    )
