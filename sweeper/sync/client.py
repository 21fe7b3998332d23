"""Makes every request to a bucket, and counts what a rented machine's requests cost."""

import math
import os
from contextlib import suppress
from pathlib import Path

import fsspec

from sweeper.offer import READ_USD, WRITE_USD

# In reads. Each write is counted with the read by which the laptop fetches it.
_READ, _WRITE = 1, math.ceil(WRITE_USD / READ_USD) + 1
_PART_BYTES = 50 << 20  # s3fs moves a large file in parts of this size


class Client:
    """Has connections of its own, so that no other client's transfers can keep it waiting. Names are under `base`.

    If the file `meter` exists, it gains a byte for each `READ_USD` spent. Several processes can add to it at once.
    """

    def __init__(self, url: str, under: str = "", meter: Path | None = None) -> None:
        self._fs, base = fsspec.core.url_to_fs(url, use_listings_cache=False, skip_instance_cache=True)
        self._base, self._meter = f"{base.rstrip('/')}/{under}".rstrip("/"), meter

    def read(self, name: str, start: int = 0, end: int | None = None) -> bytes:
        """Return an object that is not empty, or a part of it."""
        self._count(_READ)
        # Without a start, s3fs first asks for the size, and lists the folder if there is no such object.
        return bytes(self._fs.cat_file(self._path(name), start=start, end=end))

    def write(self, name: str, content: bytes, only_if_new: bool = False) -> None:
        self._count(_WRITE, len(content))
        self._fs.pipe_file(self._path(name), content, **({"mode": "create"} if only_if_new else {}))

    def upload(self, files: dict[str, Path]) -> None:
        for path in files.values():
            self._count(_WRITE, path.stat().st_size)
        if files:
            self._fs.put([str(path) for path in files.values()], [self._path(name) for name in files])

    def download(self, name: str, path: Path) -> None:
        self._fs.get_file(self._path(name), str(path))
        self._count(_READ, path.stat().st_size)

    def versions(self, folder: str) -> dict[str, str | None]:
        """Return the names in a folder, each with a tag that changes with its content, if the bucket has such tags."""
        self._count(_WRITE)
        try:
            found = self._fs.ls(self._path(folder), detail=True)
        except FileNotFoundError:
            return {}
        return {one["name"].rpartition("/")[2]: one.get("ETag") or one.get("etag") for one in found}

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._fs.rm_file(self._path(name))

    def discard(self, names: list[str]) -> None:
        """Try to delete objects that nothing refers to, in one request. No name may have a wildcard."""
        if names:
            with suppress(Exception):  # not every bucket can
                self._fs.rm([self._path(name) for name in names])

    def _path(self, name: str) -> str:
        return f"{self._base}/{name}"

    def _count(self, reads: int, size: int = 0) -> None:
        requests = 1 if size <= _PART_BYTES else size // _PART_BYTES + 3
        if self._meter:
            with suppress(OSError), open(os.open(self._meter, os.O_WRONLY | os.O_APPEND), "wb") as file:
                file.write(bytes(reads * requests))
