"""Keeps a copy of a sweep folder in a bucket, with an index that is written last.

Run as a program, it tries a write to the URL that it is given, or with `--race` its conditional writes.
"""

import json
import os
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import fsspec

from sweeper import programs
from sweeper.errors import SweeperError
from sweeper.store import grids
from sweeper.store.folder import Folder
from sweeper.sync import bucket_storage, mirror
from sweeper.sync.mirror import Changes, Destination, Index, Stamp

_INDEX = ".index.json"
_BATCH = 32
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


def place(url: str, folder: Folder) -> tuple[Any, str]:
    """Return a bucket's file system, and the sweep's path in it."""
    fs, base = fsspec.core.url_to_fs(url, use_listings_cache=False)
    return fs, f"{base.rstrip('/')}/{grids.newest(folder)['name']}-{folder.header().get('salt')}"


class Bucket(Destination):
    every_s = 60.0

    def __init__(self, url: str, folder: Folder) -> None:
        self._folder = folder
        self._fs, self._base = place(url, folder)
        self._have: Index | None = None

    def have(self) -> Index:
        if self._have is None:
            try:
                self._have = self._read_index()
            except FileNotFoundError:
                self._have = {}
        return self._have

    def _read_index(self) -> Index:
        listed = json.loads(self._fs.cat_file(f"{self._base}/{_INDEX}"))
        return {name: Stamp(*stamp) for name, stamp in listed.items()}

    def _write_index(self, have: Index) -> None:
        self._fs.pipe_file(f"{self._base}/{_INDEX}", json.dumps(have).encode())

    def push(self, changes: Changes) -> None:
        changes = mirror.for_upload(self._folder, changes, self.have())
        have, names = dict(self.have()), list(changes.files)
        gone = set(changes.gone)
        # The journals one by one and last, for someone who copies the files without reading the index.
        others = [name for name in names if not mirror.is_journal(name)]
        batches = [others[start : start + _BATCH] for start in range(0, len(others), _BATCH)]
        for batch in [*batches, *([name] for name in names if mirror.is_journal(name))]:
            with tempfile.TemporaryDirectory(prefix=".push-", dir=self._folder.path) as scratch:
                part = Changes({name: changes.files[name] for name in batch}, changes.gone)
                staged = mirror.copy(self._folder, Folder(Path(scratch)), part)
                gone &= set(staged.gone)
                if staged.files:
                    self._fs.put(
                        [f"{scratch}/{name}" for name in staged.files],
                        [f"{self._base}/{name}" for name in staged.files],
                    )
            have |= staged.files
        have = {name: stamp for name, stamp in have.items() if name not in gone}
        self._write_index(have)
        self._have = have
        for name in gone:
            with suppress(FileNotFoundError):
                self._fs.rm_file(f"{self._base}/{name}")

    def pull(self) -> None:
        changes = mirror.missing(self._folder, self.have())
        with tempfile.TemporaryDirectory(prefix=".pull-", dir=self._folder.path) as scratch:
            if changes.files:
                for name in changes.files:
                    Path(scratch, name).parent.mkdir(parents=True, exist_ok=True)
                self._fs.get(
                    [f"{self._base}/{name}" for name in changes.files],
                    [f"{scratch}/{name}" for name in changes.files],
                )
            mirror.adopt(Folder(Path(scratch)), self._folder, changes)


def _try_a_write(url: str) -> None:
    fs, base = fsspec.core.url_to_fs(url)
    path = f"{base.rstrip('/')}/.sweeper-{os.urandom(4).hex()}"
    fs.pipe_file(path, b"sweeper")
    if fs.cat_file(path) != b"sweeper":
        raise OSError("it gave back something other than what was written")
    fs.rm_file(path)
    # A key that may not list the bucket is told "forbidden" here, as it would be for the first index.
    with suppress(FileNotFoundError):
        fs.cat_file(path)


if __name__ == "__main__":
    try:
        (bucket_storage.race if "--race" in sys.argv else _try_a_write)(sys.argv[1])
    except Exception as error:
        sys.exit(f"{type(error).__name__}: {error}")
