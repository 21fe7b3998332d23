"""Makes a controller one of several workers, from its start or from when another joins it.

It sees to what only one worker may do at a time: `prepare`, W&B, the report and the last message. Until the folder is
shared it does only what a lone controller does.
"""

import hashlib
import os
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Self

from sweeper import notify, tracking
from sweeper.backends import registry
from sweeper.engine.claiming import ExclusiveTask, Leaving, Member
from sweeper.engine.ledger import Ledger
from sweeper.engine.others import idle_pause_s
from sweeper.model import Outcome, State, Sweep
from sweeper.store.journal import Session
from sweeper.store.remaining import remaining
from sweeper.store.results import Results
from sweeper.store.sharing import claims, presence, starts
from sweeper.store.sharing.starts import SweepStart
from sweeper.store.storage import Disk
from sweeper.worker import workers

if TYPE_CHECKING:
    from sweeper.worker.fleet_member import FleetMember

_BEAT_S, _SYNC_S, _CHECK_EVERY_S = 0.6, 0.2, 2.0
_MESSAGE_PATIENCE_S = 20.0  # a scheduler ends every process of a job with its worker
_TROUBLES = (Outcome.HALTED, Outcome.ERROR, Outcome.BUG, Outcome.STALLED, Outcome.DISK_FULL)


class Cooperation:
    """`start` is that of a worker that joins. `hurry` is set once there is no time to wait for anything.

    A worker of a `fleet` sees the others through that, and its machine's job writes its heartbeat.
    """

    def __init__(
        self,
        ledger: Ledger,
        sweep: Sweep,
        start: SweepStart | None,
        sends_to_wandb: bool,
        hurry: threading.Event,
        fleet: "FleetMember | None" = None,
    ) -> None:
        self.fleet = fleet
        self._ledger, self._folder, self._history, self._sweep = ledger, ledger.folder, ledger.history, sweep
        self._start, self._sends_to_wandb, self._hurry = start, sends_to_wandb, hurry
        self._member: Member | None = None
        self._following: tracking.FollowerProcess | None = None
        self._follower, self._left = ExitStack(), threading.Event()
        self._beating = threading.Thread(target=self._beat, daemon=True)
        self._check_due_at = 0.0
        self.is_over = True  # as far as other workers go, no run needs the folder's copies of files any more

    def __enter__(self) -> Self:
        self._history.refresh()
        self._session = self._history.sessions.get(self._ledger.session)
        if self._start or self._is_asked():
            self._share()
        else:
            self._follow()
        return self

    def __exit__(self, *_: object) -> None:
        self._follower.close()
        if self._member:
            with suppress(OSError):
                self._reporting.release()
                self._preparing.release()
            self._left.set()
            if not self.fleet:
                self._beating.join()
            with suppress(OSError):
                self._folder.live(self._ledger.session).unlink()

    def _is_asked(self) -> bool:
        return bool(self._session and not self._session.lease and self._folder.is_shared())

    def _share(self) -> None:
        ledger = self._ledger
        self._history.refresh()
        session = self._history.sessions.get(ledger.session) or Session(ledger.session, 0, 0)
        self._start = start = self._start or starts.of_lone(self._history, session)
        self._member = member = self.fleet.member if self.fleet else self._on_shared_disk()
        self._reporting, self._preparing = (
            ExclusiveTask(member, "reporting"),
            ExclusiveTask(member, f"prepare-{start.name}"),
        )
        if not self.fleet:
            self._beating.start()
        with ledger.noting_errors():
            if self._following:  # it has begun both, and those who join wait for it to share
                self._reporting.take()
                self._preparing.take()
            ledger.share(member, start)
            if not session.joined:
                starts.save(self._folder, start)

    def _on_shared_disk(self) -> Member:
        storage = Disk(self._folder.path)
        watch = presence.Presence(storage, self._history, self._gone_check())
        return Member(self._ledger.session, storage, self._history, watch, self._ledger.record)

    def _gone_check(self) -> Callable[[Session], bool]:
        """Return a check for workers whose job is over, or whose heartbeat was old before this one began."""
        readers = presence.ReaderPresence(self._history)
        unfinished = [one for one in self._history.sessions.values() if not one.outcome]
        old = {one.name: one.live.get("t") for one in unfinished if not readers.is_alive(one.name)}

        def is_gone(session: Session) -> bool:
            self._history.read_heartbeat(session)
            if session.name in old and old[session.name] == session.live.get("t"):
                return True
            return bool(session.job) and any(one.has_ended(session) for one in registry.used_by(self._folder))

        return is_gone

    def _beat(self) -> None:
        """Keep the heartbeat going while the controller's own thread starts Ray or writes the report."""
        while True:
            self._ledger.keep_alive(_BEAT_S)
            if self._left.wait(_SYNC_S):
                return

    def _follow(self) -> None:
        if self._sends_to_wandb and not self._following:
            self._following = self._follower.enter_context(tracking.follow(self._folder))

    def note_messages(self) -> None:
        """Journal what the sender to W&B has to tell the user."""
        for text in self._following.messages() if self._following else ():
            self._ledger.note(text)

    def finish_tracking(self, patience_s: float) -> list[str]:
        return self._following.finish(patience_s, self._ledger.note) if self._following else []

    def was_stopped(self) -> bool:
        """Read what is new in the folder, and say whether `sweeper stop` has ended this worker's start."""
        self._history.refresh(heartbeats=False)
        return bool(self._start and self._start.is_stopped(self._history.steering))

    def wait_for_work(self, stopping: Callable[[], bool]) -> Outcome | None:
        """Return None once there may be a run to claim, or else how this worker ends without starting Ray."""
        ledger, began = self._ledger, time.monotonic()
        if self.fleet:  # it may be of use although every run is taken
            return Outcome.FINISHED if remaining(self._sweep, self._history).is_over else None
        while self._member and ledger.claims and not ledger.write_error:
            looked_at = time.monotonic()
            if self.was_stopped() or stopping():
                return Outcome.STOPPED
            with ledger.noting_errors():
                ledger.claims.review()
                left, theirs = remaining(self._sweep, self._history), ledger.claims
                free = (one for one in left.to_do if one.id not in theirs.elsewhere)
                may_draw = left.undrawn != 0 and left.reached is None
                if not may_draw and all(theirs.is_for_next_start(one.id) for one in free):
                    if left.reached is not None or theirs.all_owners_alive(began):
                        return Outcome.FINISHED
                elif not theirs.lone_controller() and self._may_prepare():
                    return None
            time.sleep(idle_pause_s(time.monotonic() - looked_at))
        return None

    def _may_prepare(self) -> bool:
        """Let one worker run `prepare` first, since the others may find what it downloads on the same disk."""
        task = self._preparing
        return not self._sweep.settings.prepare or task.take(unless_done=True) or task.was_done

    def check(self, is_prepared: bool) -> None:
        """Begin to share if a worker has joined, and take up W&B if its worker has left. Call it often."""
        if not self._member and self._is_asked():
            self._share()
        if not self._member or time.monotonic() < self._check_due_at:
            return
        self._check_due_at = time.monotonic() + _CHECK_EVERY_S
        with self._ledger.noting_errors():
            if is_prepared:
                self._preparing.release(done=True)
            if self._sends_to_wandb and self._reporting.take():
                self._follow()
            else:
                self._follower.close()
                self._following = None

    def wrap_up_as(self, outcome: Outcome) -> Outcome | None:
        """Return the outcome to write the report and finish W&B for, or None if that is left to another worker."""
        if not self._member:
            return outcome
        with suppress(OSError):
            self._preparing.release()
            if results := self._wait_to_be_last(self._member, outcome):
                self.is_over = results.remaining().is_over
                self._tell(results, results.session)
                self._wait(self._reporting.take)
                self._follow()
                return Outcome.FINISHED if self.is_over else outcome
            if outcome in _TROUBLES and self._once(outcome):
                self._tell(Results(self._folder), self._session)
        return None

    def _wait_to_be_last(self, member: Member, outcome: Outcome) -> Results | None:
        """Return the sweep's results if this is the last worker to leave, and no other has wrapped them up."""
        if not self._wait(Leaving(member).has_caught_up):
            return None
        results = Results(self._folder)
        is_over = results.remaining().is_over and not any(run.state is State.RUNNING for run in results.runs)
        is_job = bool(self._session and self._session.job)
        comes_back = (
            is_job and workers.exit_status(outcome, self.was_stopped()) is workers.WorkerExit.WORK_LEFT
        )
        if not is_over and (results.running or comes_back):
            return None
        state = [results.grid_file.stem, *((run.id, run.state, len(run.attempts)) for run in results.runs)]
        return results if self._once(hashlib.sha256(repr(state).encode()).hexdigest()[:12]) else None

    def _once(self, key: str) -> bool:
        assert self._member and self._start
        return claims.once(self._member.storage, f"{self._start.name}-{key}", self._ledger.session)

    def _wait(self, condition: Callable[[], bool]) -> bool:
        while not condition():
            if self._hurry.wait(idle_pause_s(0)):
                return False
            self._history.refresh(heartbeats=False)
        return True

    def _tell(self, results: Results, session: Session | None) -> None:
        if notify.among(os.environ):
            from sweeper.worker.notifier import ending

            notify.send(*ending(results, session), wait_s=_MESSAGE_PATIENCE_S)
