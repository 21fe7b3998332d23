"""Decides, for one machine of a fleet, which runs it takes, and when it goes. It has no clock."""

import math
from collections.abc import Collection, Mapping, Sequence

from sweeper.schedule.fleet import Outlook, Peer

_PATIENCE_S = 360.0  # for a run that is expected to come free


class Membership:
    def __init__(self, name: str) -> None:
        self._name = name
        self._me: Peer | None = None
        # It ignores booting machines if counting them would leave this one idle.
        self.outlook: Outlook | None = None
        self._unsettled_since = math.inf
        self._are_known = False
        self.doing: str | None = None

    def review(
        self,
        now: float,
        peers: Sequence[Peer],
        waiting: Mapping[str, float],
        are_known: bool,
        is_unsettled: bool,
    ) -> None:
        """Take in how the fleet stands.

        `are_known` is said of the runs' times. `is_unsettled` says that a run may be about to return to the queue.
        """
        self._unsettled_since = min(self._unsettled_since, now) if is_unsettled else math.inf
        self._me = me = next((peer for peer in peers if peer.id == self._name), None)
        self._are_known, self.doing = are_known, None
        if me is None or me.ready_in_s:
            self.outlook = None
            return
        ready = [peer for peer in peers if not peer.ready_in_s]
        self.outlook = Outlook(ready, waiting)
        if len(ready) < len(peers):
            whole = Outlook(peers, waiting)
            if me.running or not all(whole.leaves_to_another(me, run_id) for run_id in waiting):
                self.outlook = whole
        if is_unsettled and now < self._unsettled_since + _PATIENCE_S:
            self.doing = "Waiting to hear from the other machines"

    def wants(self, run_id: str) -> bool:
        return not (
            self._are_known and self._me and self.outlook and self.outlook.leaves_to_another(self._me, run_id)
        )

    def may_leave(self, waiting: Collection[str]) -> bool:
        """Say whether nothing keeps this machine, which has no run, as of the last review."""
        return not self.doing and not any(map(self.wants, waiting))
