"""Journals what happens to attempts, and decides what each ending means for its run."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from sweeper import clock
from sweeper.engine import disks
from sweeper.engine.endings import usage_of
from sweeper.engine.messages import Ending, Status
from sweeper.model import GIB, NEXT_STATE, Outcome, Reason, Run, State
from sweeper.store import checkpoints, cleaned, curves, damage
from sweeper.store.folder import Folder
from sweeper.store.grids import run_record
from sweeper.store.journal import History, Journal
from sweeper.store.jsonl import write_json

HALT_AFTER = 5  # runs that fail the same way, when they are the first to start
_MOST_LOSSES = 10  # deaths of a run's actor or machine with no new checkpoint, before the run is blamed
_MOST_TRACEBACKS = _MOST_NAMED = 3
_RESERVE_BYTES = 256 << 10


class Ledger:
    def __init__(self, folder: Folder, sweep: str, retries: int) -> None:
        self.folder, self._sweep, self._retries = folder, sweep, retries
        self.history = History(folder)  # as it was at the start, until `recover` reads on
        self._journal = Journal(folder)
        self.session = self._journal.session
        self.started = clock.now()
        self.write_error = ""  # why the folder could not be written
        self._backlog: list[tuple[str, dict[str, Any]]] = []
        self._names = {run: [one.name for one in tries] for run, tries in self.history.attempts.items()}
        self._failures: Counter[str] = Counter()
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
        for attempt in self.history.all_attempts():
            if attempt.retried or attempt.state in (State.DONE, State.FAILED):
                self._failures[attempt.run_id] = 0
            elif attempt.reason and NEXT_STATE[attempt.reason] is State.FAILED:
                self._failures[attempt.run_id] += 1
        with suppress(OSError):
            folder.reserve.write_bytes(bytes(_RESERVE_BYTES))

    def write(self, event: str, **values: Any) -> None:
        self._backlog.append((event, {"t": clock.now(), **values}))
        self._flush()

    def _flush(self, durable: bool = False) -> None:
        with self._noting_errors():
            while self._backlog:
                self._journal.write(self._backlog[0][0], durable, **self._backlog[0][1])
                del self._backlog[0]

    def write_live(self, **heartbeat: Any) -> None:
        with self._noting_errors():
            if self.folder.exists():
                write_json(self.folder.live(self.session), heartbeat)
            else:
                self.write_error = "it is gone"

    @contextmanager
    def _noting_errors(self) -> Iterator[None]:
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

    def proposed(self, run: Run, search: dict[str, Any]) -> None:
        self.write("proposed", run=run_record(run), search=search)

    def finish(self, outcome: Outcome, message: str = "") -> None:
        for run_id in self._halted:  # or the next start would halt on them again, and never reach the rest
            failure = {"reason": Reason.CRASHED, "state": State.FAILED, "message": self._first[run_id]}
            self.write("end", run_id=run_id, name=self._names[run_id][-1], **failure)
        with self._noting_errors():
            self.folder.reserve.unlink(missing_ok=True)
            self.folder.live(self.session).unlink(missing_ok=True)
        self._backlog.append(("finish", {"outcome": outcome, "message": message}))
        self._flush(durable=True)

    def recover(self) -> None:
        """End the attempts whose controller was killed. One that had returned is done."""
        self.history.refresh()
        for attempt in self.history.all_attempts():
            if attempt.ended is None and not self._backlog:
                ending = self.ending_from_log(attempt.run_id, attempt.name, Reason.NODE_LOST)
                at = self.history.sessions[attempt.session].last_seen
                self._write_end(attempt.run_id, ending, NEXT_STATE[ending.reason], at)

    def ending_from_log(self, run_id: str, name: str, reason: Reason) -> Ending:
        """Work out how an attempt ended from its metrics log, when its actor cannot report."""
        progress = curves.progress(self.folder.attempt(run_id, name))
        if progress.returned:
            checkpoints.prune([self.folder.attempt(run_id, one) for one in self._names[run_id]])
        status = Status(name, usage_of(progress), progress.step, progress.latest)
        return Ending(Reason.DONE if progress.returned else reason, status, kept_s=progress.saved_at)

    def begin(self, run: Run, **placement: Any) -> tuple[str, list[str]]:
        """Journal a new attempt, and return its name and those of the run's earlier attempts."""
        if not (earlier := self.names(run.id)):
            with self._noting_errors():
                self.history.steering.put_away(run.id)
        with self._noting_errors():
            cleaned.start_afresh(self.folder, run.id, earlier)
        name = f"{len(earlier) + 1}-{self.session.partition('-')[2]}"
        self._names[run.id] = [*earlier, name]
        # A run that has failed before says nothing about the runs that have not been tried.
        if len(self._first) < HALT_AFTER and run.id not in self._crashed_before:
            self._first.setdefault(run.id, None)
        self.write("attempt", run_id=run.id, name=name, extent=run.extent, **placement)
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
            if self._failures[run.id] <= self._retries:
                state = State.WAITING
        self._write_end(run.id, ending, state, clock.now(), message)
        if state in (State.DONE, State.PRUNED):
            self._code_works, self._halted = True, [other for other in self._halted if other != run.id]
        if ending.reason is Reason.CRASHED and run.id in self._first:
            self._first[run.id] = message
            self._failed_by = max(self._failed_by, ending.status.usage.step or 0)
        if state is State.FAILED or NEXT_STATE[ending.reason] is State.FAILED:
            self._tell_failure(run, ending, message, state)
        return state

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

    def _write_end(self, run_id: str, ending: Ending, state: State, at: float, message: str = "") -> None:
        usage = ending.status.usage
        self.write(
            "end",
            run_id=run_id,
            name=ending.status.name,
            ended=at,
            reason=ending.reason,
            state=state,
            message=message,
            step=ending.status.step,
            metrics=ending.status.metrics,
            kept_s=ending.kept_s,
            progress=(usage.saved_step or 0) / (usage.total_steps or 1),
            peak_gpu_bytes=usage.peak_gpu_bytes,
            peak_host_bytes=usage.peak_host_bytes,
            cpu_seconds=round(usage.cpu_seconds, 3),
            gpu_use=ending.gpu_use,
            old_schedule=usage.old_schedule,
            log=damage.fingerprint(self.folder.attempt(run_id, ending.status.name).metrics),
        )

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
