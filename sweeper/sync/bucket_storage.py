"""Keeps a fleet's claims and heartbeats in a bucket, whose conditional writes take the place of a disk's hard links."""

import errno
import json
import math
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

from sweeper.store.jsonl import Record
from sweeper.store.placeholders import error_text
from sweeper.sync.client import Client

RETRY_S = 1.0
_RACERS, _RACES = 8, 5
_T = TypeVar("_T")


class BucketStorage:
    """Keeps each record in an object. A read may be answered from one that was made within `stale_s`.

    A call is repeated until the bucket has been failing for `patience_s`, or `gives_up`. It then raises an OSError.
    """

    def __init__(
        self,
        client: Client,
        patience_s: float = 0.0,
        stale_s: float = 0.0,
        gives_up: Callable[[], bool] = lambda: False,
    ) -> None:
        self._client = client
        self._patience_s, self._stale_s, self._gives_up = patience_s, stale_s, gives_up
        self._seen: dict[str, tuple[float, Record | None]] = {}
        self._failing_since = math.inf
        self.trouble = ""  # why a call was given up

    def create(self, name: str, record: Record) -> bool:
        # A write that is sent again may collide with its own success. The second line tells that from a rival's.
        content = f"{json.dumps(record)}\n{os.urandom(8).hex()}".encode()

        def write() -> bool:
            try:
                self._client.write(name, content, only_if_new=True)
            except Exception:  # each kind of bucket has its own way to say that the name is taken
                if (found := self._get(name)) is None:
                    raise
                return found == content
            return True

        self._seen.pop(name, None)
        return self.patiently(write)

    def read(self, name: str) -> Record | None:
        read_at, record = self._seen.get(name, (-math.inf, None))
        if (now := time.monotonic()) - read_at < self._stale_s:
            return record
        content = self.patiently(lambda: self._get(name))
        try:
            record = (
                None
                if content is None or content == b"null"
                else dict(json.loads(content.partition(b"\n")[0]))
            )
        except (ValueError, TypeError):
            record = {}
        self._seen[name] = now, record
        return record

    def list(self, folder: str) -> list[str]:
        return [*self.patiently(lambda: self._client.versions(folder))]

    def replace(self, name: str, record: Record | None) -> None:
        self._seen.pop(name, None)
        self.patiently(lambda: self._client.write(name, json.dumps(record).encode()))

    def _get(self, name: str) -> bytes | None:
        with suppress(FileNotFoundError):
            return self._client.read(name)
        return None

    def patiently(self, call: Callable[[], _T]) -> _T:
        """Make any call to the bucket, with this storage's patience."""
        while True:
            began = time.monotonic()
            try:
                result = call()
            except Exception as error:
                self._failing_since = min(self._failing_since, began)
                if time.monotonic() - self._failing_since >= self._patience_s or self._gives_up():
                    self.trouble = error_text(error)
                    raise OSError(errno.EIO, self.trouble) from None
                time.sleep(RETRY_S)
            else:
                self._failing_since = math.inf
                return result


def race(url: str) -> None:
    """Raise unless, of several writers that create one name at once, exactly one succeeds and is the one kept."""
    client, together = Client(url, f".sweeper-{os.urandom(4).hex()}"), threading.Barrier(_RACERS)

    def create(name: str, racer: int) -> bool:
        together.wait()
        return BucketStorage(client, patience_s=3 * RETRY_S).create(name, {"racer": racer})

    for name in map(str, range(_RACES)):
        try:
            with ThreadPoolExecutor(_RACERS) as pool:
                won = list(pool.map(create, [name] * _RACERS, range(_RACERS)))
            if sum(won) != 1:
                raise OSError(
                    f"{sum(won)} of {_RACERS} writers were each told that they had created one file"
                )
            if BucketStorage(client).read(name) != {"racer": won.index(True)}:
                raise OSError("a writer that was refused has replaced the file all the same")
        finally:
            with suppress(Exception):
                client.delete(name)
