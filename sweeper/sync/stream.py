"""Mirrors a folder over one SSH connection. The machine's end is this module, run as a program.

The laptop sends a line for each round. The machine answers with JSON lines, some followed by raw bytes.
"""

import json
import sys
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from sweeper.store.folder import Folder
from sweeper.store.journal import History
from sweeper.sync import mirror
from sweeper.sync.mirror import Stamp

_HELLO = b"sweeper-mirror-1\n"  # a login script may print before it


def serve(folder: Folder, lease_id: str, requests: IO[bytes], replies: IO[bytes]) -> None:
    replies.write(b"\n" + _HELLO)
    replies.flush()
    have = {name: Stamp(*stamp) for name, stamp in json.loads(requests.readline()).items()}
    history = History(folder)
    for line in requests:
        changes = mirror.changes(history, lease_id, have, json.loads(line)["heavy"])
        skipped = set()
        for name, stamp in changes.files.items():
            offset = have[name].size if name in have and mirror.is_log(name) else 0
            _say(replies, file=name, stamp=stamp, offset=offset)
            try:
                for chunk in mirror.read(folder, name, stamp, offset):
                    _say(replies, size=len(chunk))
                    replies.write(chunk)
            except mirror.Changed:
                _say(replies, size=None)
                skipped.add(mirror.state_of(name))
            else:
                _say(replies, size=0)
                have[name] = stamp
        gone = [name for name in changes.gone if mirror.state_of(name) not in skipped]
        for name in gone:
            del have[name]
        _say(replies, gone=gone)
        replies.flush()


class Receiver:
    """Raises EOFError once the connection is lost."""

    def __init__(self, folder: Folder, requests: IO[bytes], replies: IO[bytes]) -> None:
        self._folder, self._requests, self._replies = folder, requests, replies
        if _HELLO not in replies:
            raise EOFError
        self._ask(mirror.index(folder))

    def pull(self, heavy: bool, may_be_older: bool = False) -> None:
        """Take one round. From a copy that `may_be_older` than ours, nothing newer is replaced, and nothing deleted."""
        self._ask({"heavy": heavy})
        while "file" in (reply := self._hear()):
            if not mirror.is_mirrored(reply["file"]):
                raise EOFError(f"the machine sent {reply['file']!r}, which is no part of a sweep folder")
            name, stamp = reply["file"], Stamp(*reply["stamp"])
            try:
                if may_be_older and self._has_newer(name, stamp):
                    deque(self._chunks(), maxlen=0)
                else:
                    mirror.write(self._folder, name, stamp, self._chunks(), reply["offset"])
            except mirror.Changed:
                continue
        for name in () if may_be_older else reply["gone"]:
            if mirror.is_mirrored(name) and mirror.state_of(name):
                (self._folder.path / name).unlink(missing_ok=True)

    def _has_newer(self, name: str, stamp: Stamp) -> bool:
        ours = mirror.stamps(self._folder.path, name).get(name)
        return not mirror.is_log(name) and ours is not None and ours.changed_ms > stamp.changed_ms

    def _chunks(self) -> Iterator[bytes]:
        while size := self._hear()["size"]:
            if len(chunk := self._replies.read(size)) < size:
                raise EOFError
            yield chunk
        if size is None:
            raise mirror.Changed

    def _ask(self, request: object) -> None:
        try:
            self._requests.write(json.dumps(request).encode() + b"\n")
            self._requests.flush()
        except BrokenPipeError:
            raise EOFError from None

    def _hear(self) -> Any:
        if not (line := self._replies.readline()).endswith(b"\n"):
            raise EOFError
        return json.loads(line)


def _say(replies: IO[bytes], **values: object) -> None:
    replies.write(json.dumps(values).encode() + b"\n")


if __name__ == "__main__":
    serve(Folder(Path(sys.argv[1])), sys.argv[2], sys.stdin.buffer, sys.stdout.buffer)
