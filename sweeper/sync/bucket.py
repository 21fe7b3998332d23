"""Keeps a copy of a sweep folder in a bucket, with an index that is written last.

A file that is still growing is kept in pieces, and becomes an object under its own name once it is complete.

Run as a program, it tries a write to the URL that it is given, or with `--race` its conditional writes.
"""

import hashlib
import json
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any

import fsspec

from sweeper import programs
from sweeper.errors import SweeperError
from sweeper.store import grids
from sweeper.store.folder import Folder
from sweeper.sync import bucket_storage, mirror
from sweeper.sync.client import Client
from sweeper.sync.mirror import Changes, Destination, Index, Stamp
from sweeper.sync.pieces import Pieces
from sweeper.waiting import retry

_INDEX = ".index.json"
_BATCH = 32
AT_ONCE = 16
_RANGE_BYTES = 8 << 20
_REWRITTEN_BYTES = 64 << 10  # a larger file that is rewritten is not worth keeping in pieces
# A copy in one of these would go down with the machine.
_NOT_BUCKETS = ("file", "local", "memory")
_PACKAGES = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "az": "adlfs", "abfs": "adlfs"}


def module_for(url: str) -> str:
    """Return the module that fsspec needs for this URL, or raise if it is not installed."""
    protocol = url.partition("://")[0]
    if protocol in _NOT_BUCKETS:
        raise SweeperError(
            f"sweeper.cloud.results: {url} would be on the rented machine itself. Name a bucket, wandb or laptop."
        )
    try:
        return str(fsspec.get_filesystem_class(protocol).__module__).partition(".")[0]
    except ValueError:
        raise SweeperError(
            f"sweeper.cloud.results: {protocol}:// is not a kind of bucket. Try s3://, gs:// or az://."
        ) from None
    except ImportError as error:
        # With boto3 named too, pip picks a botocore that suits both.
        package = _PACKAGES.get(protocol, "").replace("s3fs", '"s3fs>=2024.6" boto3')
        fix = f"{programs.pip()} install {package}" if package else str(error)
        raise SweeperError(f"sweeper.cloud.results: {protocol}:// needs another package: {fix}") from None


def connect(url: str, folder: Folder, under: str = "") -> Client:
    """Return a new client for the sweep's part of a bucket."""
    sweep = f"{grids.newest(folder)['name']}-{folder.header().get('salt')}"
    return Client(url, f"{sweep}/{under}", folder.request_meter)


@dataclass
class Copy:
    """Holds what an index says of the files whose names in the bucket begin with `under`."""

    under: str = ""
    files: Index = field(default_factory=dict)
    pieces: dict[str, Pieces] = field(default_factory=dict)  # of those that are not objects yet

    @classmethod
    def parse(cls, under: str, listed: dict[str, list[Any]]) -> "Copy":
        files = {name: Stamp(*entry[:2]) for name, entry in listed.items()}
        return cls(under, files, {name: Pieces(*entry[2:]) for name, entry in listed.items() if entry[2:]})

    def listed(self) -> dict[str, list[Any]]:
        return {name: [*stamp, *self.pieces.get(name, ())] for name, stamp in self.files.items()}

    def parts(self) -> set[str]:
        return {name for one in self.pieces.values() for name in one.parts(self.under)}

    def read(self, client: Client, name: str, offset: int = 0) -> Iterator[bytes]:
        """Yield a file up to its size in the index, as an upload may have overtaken that."""
        if name in self.pieces:
            yield from self.pieces[name].read(client, self.under, offset)
            return
        for at in range(offset, size := self.files[name].size, _RANGE_BYTES):
            yield client.read(self.under + name, at, min(at + _RANGE_BYTES, size))


def download(client: Client, folder: Folder, changes: Changes, copy_with: Callable[[str], Copy]) -> None:
    """Make the changes in the folder, each file from the copy that has it."""

    def stage(name: str) -> tuple[bool, ...]:
        steers = name.startswith(("requests/", "grids/"))  # these go after the files that they need
        return steers, mirror.is_log(name), mirror.is_journal(name), name.endswith("/metrics.jsonl")

    def fetch(name: str) -> None:
        copy, stamp = copy_with(name), changes.files[name]
        if mirror.is_log(name) or name in copy.pieces:
            have = mirror.stamps(folder.path, name) if mirror.is_log(name) else {}
            offset = have.get(name, Stamp(0, 0)).size
            mirror.write(folder, name, stamp, copy.read(client, name, offset), offset)
            return
        (path := Path(scratch, name)).parent.mkdir(parents=True, exist_ok=True)
        client.download(copy.under + name, path)
        mirror.adopt(Folder(Path(scratch)), folder, Changes({name: stamp}, []))

    with (
        tempfile.TemporaryDirectory(prefix=".pull-", dir=folder.path) as scratch,
        ThreadPoolExecutor(AT_ONCE) as pool,
    ):
        for _, names in groupby(sorted(changes.files, key=stage), stage):
            list(pool.map(fetch, names))
    for name in changes.gone:
        (folder.path / name).unlink(missing_ok=True)


class Bucket(Destination):
    every_s = 60.0
    tail_bytes = 64 << 10  # the most of one file, compressed, that the index carries

    def __init__(self, url: str, folder: Folder, client: Client | None = None) -> None:
        self._folder, self._client = folder, client or connect(url, folder)
        self._copy: Copy | None = None
        self._digests: dict[str, tuple[Stamp, bytes]] = {}  # of the growing files that are not known as logs

    def have(self) -> Index:
        return self._current().files

    def _current(self) -> Copy:
        if self._copy is None:
            self._copy = self._read_index()
        return self._copy

    def _read_index(self) -> Copy:
        with suppress(FileNotFoundError):
            return Copy.parse("", json.loads(self._client.read(_INDEX)))
        return Copy()

    def _write_index(self, copy: Copy) -> None:
        self._client.write(_INDEX, json.dumps(copy.listed()).encode())

    def push(self, changes: Changes, is_growing: Callable[[str], bool] = lambda name: False) -> None:
        old = self._current()
        changes = mirror.for_upload(self._folder, changes, old.files)
        new, gone = Copy(old.under, dict(old.files), dict(old.pieces)), set(changes.gone)
        complete = {name: old.files[name] for name in old.pieces.keys() - gone if not is_growing(name)}
        whole, digests = complete | changes.files, dict[str, tuple[Stamp, bytes]]()
        # A run has changed or deleted these since, or they are from a machine that vanished.
        only_there = {
            name
            for name in complete.keys() - changes.files.keys()
            if mirror.differs(name, complete[name], mirror.stamps(self._folder.path, name))
        }
        for name in filter(is_growing, changes.files):
            if not mirror.is_log(name):  # one that a run keeps adding to has changed since it was listed
                whole |= mirror.stamps(self._folder.path, name)
            with suppress(mirror.Changed):  # the copying below finds that too
                if pieces := self._extended(name, whole[name], digests):
                    new.files[name], new.pieces[name] = whole.pop(name), pieces
        # The journals one by one and last, for someone who copies the files without reading the index.
        others = [name for name in whole if not mirror.is_journal(name)]
        batches = [others[start : start + _BATCH] for start in range(0, len(others), _BATCH)]
        for batch in [*batches, *([name] for name in sorted(whole) if mirror.is_journal(name))]:
            with tempfile.TemporaryDirectory(prefix=".push-", dir=self._folder.path) as scratch:
                stage, sent = (
                    Folder(Path(scratch)),
                    {name: whole[name] for name in batch if name in only_there},
                )
                for name, stamp in sent.items():
                    mirror.write(stage, name, stamp, old.read(self._client, name))
                here = {name: whole[name] for name in batch if name not in only_there}
                staged = mirror.copy(self._folder, stage, Changes(here, changes.gone))
                gone &= set(staged.gone)
                sent |= staged.files
                self._client.upload({old.under + name: stage.path / name for name in sent})
            new.files |= sent
            new.pieces = {name: one for name, one in new.pieces.items() if name not in sent}
        for name in gone:
            new.files.pop(name, None)
            new.pieces.pop(name, None)
        self._write_index(new)
        self._copy = new
        self._digests |= digests
        for name in gone:
            self._client.delete(old.under + name)
        self._client.discard(sorted(old.parts() - new.parts()))

    def _extended(self, name: str, stamp: Stamp, digests: dict[str, tuple[Stamp, bytes]]) -> Pieces | None:
        """Return a file's pieces with what it has gained, or None if it is better sent whole."""
        old = self._current()
        pieces = old.pieces.get(name) or Pieces.empty()
        if mirror.is_log(name):
            while (start := pieces.tail_start) + _RANGE_BYTES < stamp.size:  # to bound the memory
                content = b"".join(mirror.read(self._folder, name, Stamp(start + _RANGE_BYTES, 0), start))
                pieces = pieces.with_tail(content, 0, self._client, old.under)
            content = b"".join(mirror.read(self._folder, name, stamp, pieces.tail_start))
            return pieces.with_tail(content, self.tail_bytes, self._client, old.under)
        if stamp.size > mirror.HEAVY_BYTES or mirror.checkpoint_of(name):
            return None
        # Any other file may be written once, or rewritten, or be a log of the run's own.
        content = b"".join(mirror.read(self._folder, name, stamp))
        digests[name] = stamp, hashlib.sha256(content).digest()
        if name not in old.files:
            return None
        before = old.files[name]
        if self._digests.get(name) != (before, hashlib.sha256(content[: before.size]).digest()):
            if stamp.size > _REWRITTEN_BYTES:
                return None
            pieces = Pieces.empty()
        return pieces.with_tail(content[pieces.tail_start :], self.tail_bytes, self._client, old.under)

    def pull(self) -> None:
        def once() -> None:
            copy = self._read_index()
            download(self._client, self._folder, mirror.missing(self._folder, copy.files), lambda name: copy)

        retry(once, FileNotFoundError, pauses_s=(0, 0))  # an upload may have just replaced a file's pieces


def _try_a_write(url: str) -> None:
    client, name = Client(url), f".sweeper-{os.urandom(4).hex()}"
    client.write(name, b"sweeper")
    if client.read(name) != b"sweeper":
        raise OSError("it gave back something other than what was written")
    client.delete(name)
    # A key that may not list the bucket is told "forbidden" here, as it would be for the first index.
    with suppress(FileNotFoundError):
        client.read(name)


if __name__ == "__main__":
    try:
        (bucket_storage.race if "--race" in sys.argv else _try_a_write)(sys.argv[1])
    except Exception as error:
        sys.exit(f"{type(error).__name__}: {error}")
