"""Notices when a sweep is getting nowhere. The caller brings the time.

Only a rented machine has an idle limit. Without one a quiet `prepare` gets a warning, and nothing is cut off.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from sweeper.engine.messages import Activity
from sweeper.formatting import duration
from sweeper.settings import Settings
from sweeper.settings.cloud import Cloud

_WARN_AFTER_S = 60.0
_SHOW_EVERY_S = 5.0  # each new description is another line when the live view is piped
_BUSY_SHARE = 0.05  # of one core; a process that only waits still wakes now and then


@dataclass
class _Prepare:
    """Follows the `prepare` of one machine."""

    host: str
    began: float
    progress_at: float
    seen_at: float
    activity: Activity
    warned: bool = False

    def last_words(self) -> str:
        line = self.activity.last_line
        return f"Its last output: {line}" if line else "It has printed nothing."


class Stalls:
    def __init__(
        self, settings: Settings, idle_limit_s: float, warn: Callable[[str], None], now: float
    ) -> None:
        self._name, self._idle_limit_s, self._warn = settings.prepare, idle_limit_s, warn
        self._timeout_s = (settings.cloud or Cloud()).setup_timeout if idle_limit_s < math.inf else math.inf
        self._preparing: dict[str, _Prepare] = {}  # by machine
        self._busy_at, self._was_ready = now, False
        self._shown = (-math.inf, "")

    def preparing(self, now: float, machine: str, host: str, activity: Activity) -> None:
        """Take in the latest signs of life of a machine's `prepare`."""
        one = self._preparing.setdefault(machine, _Prepare(host, now, now, now, activity))
        computed = activity.cpu_seconds - one.activity.cpu_seconds > _BUSY_SHARE * (now - one.seen_at)
        if computed or replace(activity, cpu_seconds=0) != replace(one.activity, cpu_seconds=0):
            one.progress_at, one.warned = now, False
        one.seen_at, one.activity = now, activity

    def forget(self, machine: str) -> None:
        """Stop following a machine's `prepare`, because it is over."""
        self._preparing.pop(machine, None)

    def check(self, now: float, running: bool, ready: bool) -> str | None:
        """Return why the sweep must stop, if it must. `ready` says that some machine has been set up."""
        if running or ready != self._was_ready or (self._preparing and not ready):
            self._busy_at, self._was_ready = now, ready
        for one in self._preparing.values():
            what, quiet_s = f"sweeper.prepare ({self._name})", now - one.progress_at
            if quiet_s > self._idle_limit_s:
                return (
                    f"{what} made no progress for {self._idle_limit_s:g} s on {one.host}, so the sweep stopped. "
                    f"Check that what it waits for can be reached from there. {one.last_words()}"
                )
            if now - one.began > self._timeout_s:
                return (
                    f"{what} was still running after {self._timeout_s:g} s on {one.host}, so the sweep stopped. "
                    f"If it needs longer, raise sweeper.cloud.setup_timeout. {one.last_words()}"
                )
            if quiet_s > min(_WARN_AFTER_S, self._idle_limit_s / 2) and not one.warned:
                one.warned = True
                self._warn(
                    f"{what} has shown no output, CPU use or I/O for {quiet_s:.0f} s on {one.host}. "
                    f"{one.last_words()}"
                )
        if ready and now - self._busy_at > self._idle_limit_s:
            return f"No run could start for {self._idle_limit_s:g} s, so the sweep stopped."
        if not ready and now - self._busy_at > self._timeout_s:
            return (
                f"No machine was ready after {self._timeout_s:g} s, so the sweep stopped. "
                "If it needs longer, raise sweeper.cloud.setup_timeout."
            )
        return None

    def describe(self, now: float) -> str | None:
        """Return a line for the live view about the `prepare` that has run longest, if one is running."""
        if not (one := next(iter(self._preparing.values()), None)):
            return None
        if now - self._shown[0] >= _SHOW_EVERY_S:
            text = f"Preparing ({self._name}) for {duration(now - one.began)}: {one.activity.last_line}"
            self._shown = now, text.removesuffix(": ")
        return self._shown[1]
