"""Chooses where a lease's results go while it runs: a bucket, or W&B artifacts."""

import json
import tempfile
from collections.abc import Callable
from pathlib import Path

from sweeper.store.folder import Folder
from sweeper.store.journal import History
from sweeper.store.jsonl import write_json
from sweeper.store.remote.job import LAPTOP, WANDB
from sweeper.store.remote.lease import Lease
from sweeper.sync import mirror
from sweeper.sync.mirror import Changes, Destination, Index, Stamp
from sweeper.tracking import artifacts

_INDEX = ".index.json"
_TRANSFER_S = 1800.0


def of(lease: Lease, history: History | None = None) -> Destination | None:
    """Return a lease's destination, or None if its results wait for the laptop. A machine gives its `history`."""
    if lease.fleet:
        from sweeper.sync.fleet import MachineCopy

        return MachineCopy(lease, history or History(lease.folder))
    if lease.results == LAPTOP:
        return None
    if lease.results == WANDB:
        return Artifact(lease)
    from sweeper.sync.bucket import Bucket

    return Bucket(lease.results, lease.folder)


class Artifact(Destination):
    """Keeps a whole copy as one version of an artifact. W&B uploads only the files that it lacks."""

    every_s = 300.0

    def __init__(self, lease: Lease) -> None:
        self._folder, self._name = lease.folder, lease.id
        self._copy = Folder(lease.folder.path / ".artifact")
        self._have: Index = {}

    def have(self) -> Index:
        return self._have

    def push(self, changes: Changes, is_growing: Callable[[str], bool] = lambda name: False) -> None:
        done = mirror.copy(self._folder, self._copy, mirror.for_upload(self._folder, changes, self._have))
        have = {
            name: stamp
            for name, stamp in (self._have | done.files).items()
            if (self._copy.path / name).exists()
        }
        write_json(self._copy.path / _INDEX, have)
        files = {name: self._copy.path / name for name in (*have, _INDEX)}
        artifacts.put(self._folder, self._name, files, _TRANSFER_S, keep=1)
        self._have = have

    def pull(self) -> None:
        with tempfile.TemporaryDirectory(prefix=".pull-", dir=self._folder.path) as scratch:
            if artifacts.get(self._folder, self._name, Path(scratch), _TRANSFER_S):
                index = {
                    name: Stamp(*stamp)
                    for name, stamp in json.loads(Path(scratch, _INDEX).read_text()).items()
                }
                mirror.adopt(Folder(Path(scratch)), self._folder, mirror.missing(self._folder, index))
