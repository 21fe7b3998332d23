"""Keeps a file that is still growing in a bucket, where nothing can be appended to an object.

Its newest bytes, the tail, are in the index, so that one request a round carries the gains of all the files. A tail
that has become long is moved to a part, which is an object that never changes.

An index lists each file as `[size, changed_ms]`, and a growing one with three more entries: `key`, `ends` and `tail`.
Its bytes are the objects `.parts/KEY-START-END`, each compressed with zlib, and then the tail, which is also in
base64. The file is uploaded under its own name when its run stops, and the journals when the machine finishes.
"""

import base64
import os
import zlib
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from sweeper.sync.client import Client


class Pieces(NamedTuple):
    key: str  # sets its parts apart from those of any other file, or of an earlier version
    ends: list[int]  # the offset at which each part ends
    tail: str  # compressed, in base64

    @classmethod
    def empty(cls) -> "Pieces":
        return cls(os.urandom(6).hex(), [], "")

    @property
    def tail_start(self) -> int:
        return self.ends[-1] if self.ends else 0

    def parts(self, under: str) -> dict[str, tuple[int, int]]:
        """Return each part's name, with the offsets at which it starts and ends."""
        return {f"{under}.parts/{self.key}-{span[0]}-{span[1]}": span for span in pairwise([0, *self.ends])}

    def with_tail(self, content: bytes, most_bytes: int, client: Client, under: str) -> "Pieces":
        """Return the pieces with this content from `tail_start` on. More than `most_bytes` is uploaded as a part."""
        if len(packed := zlib.compress(content)) <= most_bytes:
            return self._replace(tail=base64.b64encode(packed).decode())
        longer = Pieces(self.key, [*self.ends, self.tail_start + len(content)], "")
        client.write([*longer.parts(under)][-1], packed)
        return longer

    def read(self, client: Client, under: str, offset: int = 0) -> Iterator[bytes]:
        for name, (start, end) in self.parts(under).items():
            if end > offset:
                yield zlib.decompress(client.read(name))[max(0, offset - start) :]
        if self.tail:
            yield zlib.decompress(base64.b64decode(self.tail))[max(0, offset - self.tail_start) :]
