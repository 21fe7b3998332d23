"""Is the back end for this machine, and for a Ray cluster or a shared folder that it belongs to."""

import signal
import socket
import subprocess
from contextlib import suppress

from sweeper.backends.base import Backend, Job, JobResult, Launch, Listener, Phase, Preview, Proposal
from sweeper.errors import SweeperError
from sweeper.model import Outcome, State
from sweeper.store import grids, lock
from sweeper.store.folder import Folder
from sweeper.store.journal import History, Session
from sweeper.store.results import Results
from sweeper.worker import stopping, workers


class LocalBackend(Backend):
    def __init__(self, folder: Folder, listener: Listener) -> None:
        super().__init__(folder, listener)
        self._controller: subprocess.Popen[bytes] | None = None  # unless it has only attached
        self._is_interrupted = False
        self._waits = False  # for a controller that is ending or has yet to begin, and so cannot be steered
        self._heard: dict[str, float] = {}  # when each controller on another machine had last been heard from

    def find(self) -> Job | None:
        if not stopping.is_running(self.folder):
            return None
        with suppress(SweeperError):  # a first start has the lock before it has saved a grid
            if _takes_work(Results(self.folder)):
                return Job(Phase.WORKING)
        return Job(Phase.ENDING)

    def joins(self, launch: Launch) -> bool:
        return launch.join

    def preview(self, launch: Launch) -> Preview:
        where = f"on the Ray cluster at {launch.address}" if launch.address else "here"
        most = f", at most {launch.jobs:,} at once" if launch.jobs else ""
        return Preview(f"`run` would train them {where}{most}.")

    def propose(self, launch: Launch) -> Proposal:
        from sweeper.backends.local import starting

        starting.check(launch)
        return Proposal(self._start)

    def _start(self, launch: Launch) -> None:
        from sweeper.backends.local import starting

        self._launch, self._earlier = launch, set(History(self.folder).sessions)
        self._controller = starting.join(launch) if launch.join else starting.start(launch)
        self._salt = self.folder.header().get("salt")

    def attach(self, launch: Launch, may_start: bool) -> None:
        if not grids.paths(self.folder):
            raise lock.AlreadyRunning
        self._waits = not _takes_work(results := Results(self.folder))
        if launch.jobs not in (None, (results.grid.get("invocation") or {}).get("jobs")) and not self._waits:
            self.listener.warn(
                "It keeps any -j that it was started with. To change that, run this again after: "
                f"sweeper stop {self.folder.name}"
            )
        if not lock.holder(self.folder):
            self._heard = {one.name: one.last_seen for one in stopping.present(self.folder)}

    def poll(self, results: Results) -> Job | None:
        if not self._controller:
            if not (results.present or lock.holder(self.folder)) or (self._waits and _takes_work(results)):
                return None
            return Job(Phase.ENDING if self._waits else Phase.WORKING)
        own = self._own_session(results)
        if self._controller.poll() is not None:
            return Job(Phase.WORKING) if own and self._has_more_to_see(results, own) else None
        if own and own.outcome is Outcome.FINISHED and not own.start and results.state == "finished":
            return Job(Phase.REPORTING, owned=True)
        return Job(Phase.WORKING if own and own.live.get("attempts") else Phase.STARTING, owned=True)

    def _own_session(self, results: Results) -> Session | None:
        assert self._controller
        new = (one for name, one in sorted(results.history.sessions.items()) if name not in self._earlier)
        own = [one for one in new if (one.pid, one.host) == (self._controller.pid, socket.gethostname())]
        return own[-1] if own else None

    def _has_more_to_see(self, results: Results, own: Session) -> bool:
        """Say whether to watch the other workers after ours has left, as is worth while if they are about to end."""
        assert self._controller
        if self._is_interrupted or self._launch.detach or self._controller.returncode < 0:
            return False
        if not own.start or not results.present:
            return False
        if own in results.alive:  # the last look was before it left
            return True
        if own.outcome is Outcome.STOPPED:
            return workers.is_stopped(self.folder, own.start)
        is_ending = all(run.state not in (State.WAITING, State.RUNNING) for run in results.runs)
        return is_ending or (not self._launch.join and own.outcome is Outcome.FINISHED)

    def interrupt(self, at_once: bool) -> None:
        if not (controller := self._controller):
            return
        if at_once and controller.stdin:
            controller.stdin.close()
        else:
            controller.send_signal(signal.SIGINT)
        if not self._is_interrupted:
            grace_s = self._launch.sweep.settings.stop_grace
            self.listener.warn(f"Stopping, within {grace_s:g}s. Ctrl-C again ends at once.")
        self._is_interrupted = True

    def close(self) -> None:
        if not (controller := self._controller):
            return
        from sweeper.backends.local import starting

        # After an error in this command, say. Left alone, the controller would end with us and save nothing.
        if not self._launch.detach and controller.poll() is None:
            controller.send_signal(signal.SIGINT)
            controller.wait()
        if controller.stdin:
            controller.stdin.close()
        starting.check_folder(self.folder, self._salt)

    def finish(self, results: Results) -> JobResult:
        if not self._controller:
            session = results.session
            if session and not session.outcome and session.last_seen == self._heard.get(session.name):
                self.listener.say(f"Its controller on {session.host} has not been heard from.")
                return JobResult(session, was_lost=True)
            return JobResult(session)
        from sweeper.backends.local import starting

        session = self._own_session(results)
        if not self._is_interrupted and not (session and session.outcome):
            with suppress(OSError):
                lines = starting.log(self._launch).read_text(errors="replace").splitlines()
                self.listener.say("\n".join(lines[-15:]))
            self.listener.warn(
                f"The controller ended unexpectedly, with status {self._controller.returncode}."
            )
        return JobResult(session)

    def leave(self) -> None:
        if stopping.is_running(self.folder):
            self.listener.say(f"It goes on in the background. {self.how_to_go_on}")

    def stop(self, save: bool = True) -> bool:
        return stopping.stop(self.folder)


def _takes_work(results: Results) -> bool:
    return results.running and not results.live.get("stopping")
