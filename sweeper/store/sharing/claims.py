"""Lets workers agree on the order of events, through numbered records that only one of them can create."""

from sweeper.store.folder import claim_name, once_name
from sweeper.store.jsonl import Record
from sweeper.store.storage import Storage


class Series:
    """Follows the records `claims/KEY/1`, `claims/KEY/2` and so on.

    A worker can add the next one only if it has read all that came before, however stale its view of the disk is.
    """

    def __init__(self, storage: Storage, key: str) -> None:
        self._storage, self._key = storage, key
        self.count = 0

    def read(self) -> list[Record]:
        """Return the records that have come into view since the last call. A damaged one is left out.

        A call that fails halfway counts none as read.
        """
        found: list[Record] = []
        while (record := self._storage.read(claim_name(self._key, self.count + len(found) + 1))) is not None:
            found.append(record)
        self.count += len(found)
        return [record for record in found if isinstance(record.get("session"), str)]

    def skip_to_last(self) -> None:
        """Leave only the newest record in view to be read, where each holds all that the earlier ones did."""
        listed = self._storage.list(claim_name(self._key, 0).rpartition("/")[0])
        self.count = max([self.count, *(int(name) - 1 for name in listed if name.isdigit())])

    def append(self, record: Record) -> bool:
        """Add the next record, which names its `session`. Return False if another worker has added one first."""
        added = self._storage.create(claim_name(self._key, self.count + 1), record)
        self.count += added
        return added


def once(storage: Storage, key: str, session: str) -> bool:
    """Return True to the first worker that asks with this key, and False to all others."""
    return storage.create(once_name(key), {"session": session})
