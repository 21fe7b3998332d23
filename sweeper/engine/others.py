"""Keeps a worker's queue in step with what the other workers of its sweep do."""

import math
import time
from collections.abc import Collection

from sweeper.engine.agenda import Agenda
from sweeper.engine.ledger import Ledger
from sweeper.model import Guide

_CHECK_EVERY_S = 2.0  # that its own claims still hold
# A look reads every worker's journal, so the more workers there are, the more seldom a busy one looks.
_PAUSE_FOR_EACH_S, _LONGEST_PAUSE_S = 0.5, 30.0
_IDLE_PAUSE_S = 0.2
_IDLE_REST, _FREED_REST = 5, 50  # multiples of the time that the last look took


def idle_pause_s(look_s: float) -> float:
    """Return how long a worker with nothing to do waits after a look that took `look_s`."""
    return min(max(_IDLE_PAUSE_S, _IDLE_REST * look_s), _LONGEST_PAUSE_S)


class Others:
    def __init__(self, ledger: Ledger, agenda: Agenda) -> None:
        assert ledger.claims and ledger.proposals
        self._ledger, self._claims, self._proposals = ledger, ledger.claims, ledger.proposals
        self._agenda = agenda
        self._looked_at = self._checked_at = -math.inf
        self._look_s, self.workers, self._most_running = 0.0, 1, 0
        self._busy_at = time.monotonic()
        self._is_sure = False  # no run that another worker has is in doubt

    def superseded(self) -> set[str]:
        """Return the running runs that another worker has taken over, if it is time to check."""
        if time.monotonic() >= self._checked_at + _CHECK_EVERY_S:
            self._checked_at = time.monotonic()
            with self._ledger.noting_errors():
                return self._claims.superseded()
        return set()

    def follow(self, running: Collection[str], guide: Guide | None) -> None:
        """Read the other workers' journals, if that is due. Call it before each decision."""
        began, self._is_sure = time.monotonic(), False
        self._most_running = max(self._most_running, len(running))
        if running:
            self._busy_at = began
        if began < self._looked_at + self._pause_s(len(running)):
            return
        with self._ledger.noting_errors():
            self._ledger.history.refresh(heartbeats=False)
            self._proposals.settle()
            changed = self._claims.review()
            self._agenda.follow(guide.follow() if guide else [], changed, running, self._claims.elsewhere)
            self._is_sure = not running and self._claims.all_owners_alive(self._busy_at)
        self.workers, self._most_running = 1 + len(set(self._claims.elsewhere.values())), len(running)
        self._looked_at = time.monotonic()
        self._look_s = self._looked_at - began

    def _pause_s(self, running: int) -> float:
        if not running:
            return idle_pause_s(self._look_s)
        usual_s = min(_PAUSE_FOR_EACH_S * self.workers, _LONGEST_PAUSE_S)
        return min(usual_s, _FREED_REST * self._look_s) if running < self._most_running else usual_s

    def doubt(self) -> None:
        """Stay until the next look, because a claim has just been refused."""
        self._is_sure = False

    def may_leave(self, guide: Guide | None) -> bool:
        """Say whether a worker with an empty queue is sure that nothing is coming for it to claim."""
        awaits_results = guide and (
            guide.is_behind() or (self._claims.elsewhere and guide.may_propose_more())
        )
        return self._is_sure and not awaits_results and not self._proposals.unconfirmed
