"""Defines the little that workers need of the place where they meet, and implements it on a shared disk."""

import errno
import json
import os
from pathlib import Path
from typing import Protocol

from sweeper.errors import SweeperError
from sweeper.store.jsonl import Record, read_json, write_json

_NO_LINKS = (errno.EPERM, errno.ENOTSUP, errno.ENOSYS)


class Storage(Protocol):
    """Holds records by name. Only `create` is exact: `read` and `list` may lag behind what others have written."""

    def create(self, name: str, record: Record) -> bool:
        """Add a record unless the name is taken, and return whether this call did. Of many at once, one does."""

    def read(self, name: str) -> Record | None:
        """Return a record, which is empty if it is damaged, or None if it cannot be seen."""

    def list(self, folder: str) -> list[str]:
        """Return the names in a folder, without the folder's own."""

    def replace(self, name: str, record: Record) -> None:
        """Write a record, in place of any other."""


class NoLinks(SweeperError):
    pass


class Disk:
    """Keeps each record in a JSON file. It takes no lock, since network file systems often have none that work."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def create(self, name: str, record: Record) -> bool:
        path = self._root / name
        whole = path.with_name(f".{path.name}.{os.urandom(6).hex()}.partial")
        try:
            try:
                whole.write_text(json.dumps(record))
            except FileNotFoundError:
                self._make_folders(name)
                whole.write_text(json.dumps(record))
            return self._link(whole, path)
        finally:
            whole.unlink(missing_ok=True)

    def _make_folders(self, name: str) -> None:
        """Make the folders above a record, but not the root, which the user may have deleted."""
        for parent in reversed(Path(name).parents[:-1]):
            (self._root / parent).mkdir(exist_ok=True)

    def _link(self, whole: Path, path: Path) -> bool:
        try:
            os.link(whole, path)
        except FileExistsError:
            # NFS sends a request again if the reply was lost, and the second then fails because the first worked.
            return whole.stat().st_nlink == 2
        except OSError as error:
            if error.errno not in _NO_LINKS:
                raise
            raise NoLinks(
                f"The disk of {self._root} has no hard links, which workers need in order to share it. "
                "Name a folder on another disk with --dir."
            ) from None
        return True

    def read(self, name: str) -> Record | None:
        return read_json(self._root / name, damaged={})

    def list(self, folder: str) -> list[str]:
        try:
            return [name for name in os.listdir(self._root / folder) if not name.startswith(".")]
        except FileNotFoundError:
            return []

    def replace(self, name: str, record: Record) -> None:
        write_json(self._root / name, record)
