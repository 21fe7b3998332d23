"""Shares a fleet's money among its leases, so that together they can never bill more than the cap.

A lease may run only for as long as the money that it holds lasts. Every change is a numbered record that has the whole
table, and only one writer can make the next. So nothing is handed out twice, whoever is paused, lost or cut off.
"""

from sweeper.store.jsonl import Record
from sweeper.store.sharing.claims import Series
from sweeper.store.storage import Storage

_KEY = "funds"


class Funds:
    def __init__(self, storage: Storage, cap_usd: float) -> None:
        self._series, self._cap_usd = Series(storage, _KEY), cap_usd
        self._table: Record = {"held": {}, "closed": []}

    def held(self) -> dict[str, float]:
        """Return what each lease has spent or may still spend, by its id."""
        if not self._series.count:
            self._series.skip_to_last()
        self._table = [self._table, *self._series.read()][-1]
        return dict(self._table["held"])

    def hold(self, lease_id: str, usd: float) -> float:
        """Have a lease hold this much in all, or as much of it as is free. Return what it holds now."""
        while True:
            held = self.held()
            had = held.get(lease_id, 0.0)
            granted = min(usd, max(had, self._cap_usd - sum(held.values()) + had))
            if lease_id in self._table["closed"] or abs(granted - had) < 1e-9:
                return had
            if self._append(lease_id, held | {lease_id: granted}, self._table["closed"]):
                return granted

    def close(self, lease_id: str, usd: float) -> None:
        """Free what a released lease holds beyond `usd`, which is the most that it can have billed."""
        while lease_id in (held := self.held()) and lease_id not in self._table["closed"]:
            last = min(held[lease_id], usd)
            self._append(lease_id, held | {lease_id: last}, [*self._table["closed"], lease_id])

    def _append(self, lease_id: str, held: dict[str, float], closed: list[str]) -> bool:
        table = {"session": lease_id, "held": held, "closed": closed}
        if added := self._series.append(table):
            self._table = table
        return added
