"""Follows a sweep's jobs from the login node."""

import time
from contextlib import ExitStack, suppress

import filelock

from sweeper import tracking
from sweeper.backends.base import Listener
from sweeper.backends.slurm import commands, reasons, squeue
from sweeper.backends.slurm.commands import Job
from sweeper.store.results import Results
from sweeper.store.slurm_files import Submitted

# Every question loads a controller that the whole cluster shares, so they slow down while nothing changes.
_SOONEST_S, _LATEST_S = 1.0, 30.0
_WANDB_PATIENCE_S = 60.0


class QueueWatcher:
    """Keeps track of the queue for a command that watches, and sends to W&B if the jobs cannot."""

    def __init__(self, submitted: Submitted, listener: Listener, stack: ExitStack) -> None:
        self._submitted, self._folder = submitted, submitted.folder
        self._listener, self._stack = listener, stack
        self.jobs: list[Job] | None = None  # None while Slurm does not answer
        self._seen: object = None
        self._asked_at, self._pause_s = 0.0, 0.0
        self._said: set[str] = set()
        self._wandb: tracking.FollowerProcess | None = None

    def is_over(self, results: Results) -> bool:
        """Say whether the queue is empty and no worker is left. It may be asked as often as one likes."""
        if (at_work := {session.name for session in results.alive}) != self._seen:
            self._seen, self._pause_s = at_work, min(self._pause_s, _SOONEST_S)
        if time.monotonic() >= self._asked_at + self._pause_s:
            self._ask(results)
            self._send_to_wandb()
        for text in self._wandb.messages() if self._wandb else ():
            self._listener.say(text)
        return self.jobs == [] and not results.present

    def _ask(self, results: Results) -> None:
        """Ask Slurm about the jobs, and tell the user what is new."""
        before, self._pause_s = self.jobs, min(max(1.5 * self._pause_s, _SOONEST_S), _LATEST_S)
        try:
            self.jobs = squeue.queued(self._folder)
            squeue.bury(results, self.jobs)
            # `results` may be from before another command gave the sweep a larger grid.
            unneeded = results.state == "finished" and any(job.is_pending for job in self.jobs)
            if unneeded and Results(self._folder).remaining().is_over:
                squeue.cancel_pending(self._folder)
        except commands.NoAnswer as error:
            self.jobs = None
            if str(error) not in self._said:
                self._said.add(str(error))
                self._listener.warn(str(error))
        self._asked_at = time.monotonic()
        if self.jobs is None:
            return
        if before is None or squeue.tally(before) != squeue.tally(self.jobs):
            self._pause_s = _SOONEST_S
        for reason in {job.reason for job in self.jobs if job.is_pending and job.reason} - self._said:
            self._said.add(reason)
            tell = self._listener.warn if reasons.never_starts(reason) else self._listener.say
            tell(" ".join(squeue.describe([job for job in self.jobs if job.reason == reason])))

    def _send_to_wandb(self) -> None:
        if (
            self._wandb
            or self._submitted.nodes_reach_wandb() is not False
            or not tracking.is_online(self._folder)
        ):
            return
        try:  # Another terminal may be watching too. Not every shared disk has locks.
            with suppress(NotImplementedError):
                self._stack.enter_context(filelock.FileLock(self._submitted.path / ".wandb.lock", timeout=0))
        except OSError:
            return
        self._listener.say("The compute nodes cannot reach W&B, so this command sends the curves.")
        self._wandb = self._stack.enter_context(tracking.follow(self._folder))

    def finish(self) -> None:
        self._send_to_wandb()
        for text in self._wandb.finish(_WANDB_PATIENCE_S) if self._wandb else ():
            self._listener.say(text)
