"""Keeps a worker's queue in step with what the other workers of its sweep do."""

import time
from collections.abc import Collection

from sweeper.engine.agenda import Agenda
from sweeper.engine.ledger import Ledger
from sweeper.model import Guide

_BUSY_S, _IDLE_S, _LONGEST_S = 1.0, 0.2, 10.0  # between two looks
_BUSY_REST, _IDLE_REST = 200, 5  # A busy worker spends about a 200th of its time on looking.


def pause_s(look_s: float, busy: bool) -> float:
    """Return how long to wait after a look that took `look_s`."""
    least, rest = (_BUSY_S, _BUSY_REST) if busy else (_IDLE_S, _IDLE_REST)
    return min(max(least, rest * look_s), _LONGEST_S)


class Others:
    def __init__(self, ledger: Ledger, agenda: Agenda) -> None:
        assert ledger.claims and ledger.proposals
        self._ledger, self._claims, self._proposals = ledger, ledger.claims, ledger.proposals
        self._agenda = agenda
        self._looked_at, self._look_s = -_LONGEST_S, 0.0
        self._busy_at = time.monotonic()
        self._is_sure = False  # no run that another worker has is in doubt

    def follow(self, running: Collection[str], guide: Guide | None) -> set[str]:
        """Read the other workers' journals if that is due. Return the running runs that one has taken over."""
        began = time.monotonic()
        if running:
            self._busy_at = began
        self._is_sure = False
        if began < self._looked_at + pause_s(self._look_s, bool(running)):
            return set()
        lost: set[str] = set()
        with self._ledger.noting_errors():
            self._ledger.history.refresh(heartbeats=False)
            lost = self._claims.superseded()
            self._proposals.settle()
            changed = self._claims.review()
            proposed = guide.follow() if guide else []
            self._agenda.follow(proposed, changed, running, self._claims.elsewhere)
            self._is_sure = not running and self._claims.are_in_good_hands(self._busy_at)
        self._looked_at = time.monotonic()
        self._look_s = self._looked_at - began
        return lost

    def doubt(self) -> None:
        """Stay until the next look, because a claim has just been refused."""
        self._is_sure = False

    def may_leave(self, guide: Guide | None) -> bool:
        """Say whether a worker with an empty queue is sure that nothing is coming for it to claim."""
        awaits_results = guide and (
            guide.is_behind() or (self._claims.elsewhere and guide.may_propose_more())
        )
        return self._is_sure and not awaits_results and not self._proposals.unconfirmed
