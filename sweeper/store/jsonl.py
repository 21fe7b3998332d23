"""Reads and writes JSON files that survive a writer dying between any two bytes."""

import errno
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

Record = dict[str, Any]
_BATCH_BYTES = 1 << 20


def is_disk_full(error: BaseException) -> bool:
    return getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)


class Appender:
    """Appends whole lines. A write that fails, say on a full disk, leaves no partial line behind.

    If an earlier writer died in the middle of a line, that line is ended and not cut off, because copies of
    the file and checkpoints refer to its bytes by offset. Readers skip the damaged line.
    """

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)
        self._torn = os.pread(self._fd, 1, max(0, self.size - 1)) not in (b"", b"\n")

    def append(self, record: Record, durable: bool = False) -> None:
        self.append_lines(json.dumps(record, separators=(",", ":")) + "\n", durable)

    def append_lines(self, text: str, durable: bool = False) -> None:
        line = b"\n" * self._torn + text.encode()
        written = 0
        try:
            while written < len(line):
                written += os.write(self._fd, line[written:])
        except OSError:
            os.ftruncate(self._fd, self.size - written)
            raise
        self._torn = False
        if durable:
            os.fsync(self._fd)

    def sync(self) -> None:
        """Put what was appended on the disk, where other machines can see it."""
        os.fsync(self._fd)

    @property
    def size(self) -> int:
        return os.fstat(self._fd).st_size

    def close(self) -> None:
        os.close(self._fd)


class Follower:
    """Reads what has been appended since the last call. A torn or damaged line is skipped."""

    def __init__(self, path: Path, offset: int = 0) -> None:
        self.path = path
        self.damaged = 0  # how many whole lines were skipped
        self._offset = offset

    def read(self, up_to: int | None = None) -> list[Record]:
        return [record for batch in self.batches(up_to) for record in batch]

    def batches(self, up_to: int | None = None) -> Iterator[list[Record]]:
        """Yield the new records about a megabyte at a time, so that a long file is never in memory whole."""
        with suppress(FileNotFoundError), open(self.path, "rb", buffering=0) as file:
            end = os.fstat(file.fileno()).st_size if up_to is None else up_to
            file.seek(self._offset)
            data = b""
            while block := file.read(max(0, min(_BATCH_BYTES, end - file.tell()))):
                whole, newline, data = (data + block).rpartition(b"\n")
                if newline:
                    self._offset += len(whole) + 1
                    yield self._records(whole.split(b"\n"))

    def _records(self, lines: list[bytes]) -> list[Record]:
        try:
            parsed = json.loads(b"[" + b",".join(lines) + b"]")  # one call is three times faster
        except (ValueError, RecursionError):
            parsed = [_parse(line) for line in lines if line.strip()]
        records = [record for record in parsed if isinstance(record, dict)]
        self.damaged += len(parsed) - len(records)
        return records


def _parse(line: bytes) -> object:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None


def read(path: Path, up_to: int | None = None) -> list[Record]:
    return Follower(path).read(up_to)


def lines_with(field: str, path: Path, offset: int, up_to: int | None) -> Iterator[tuple[int, Record]]:
    """Yield the whole lines that have `field`, each with the offset of its end. Only those are parsed."""
    mark = f'"{field}":'.encode()
    with suppress(FileNotFoundError), open(path, "rb") as file:
        file.seek(offset)
        for text in file:
            offset += len(text)
            if mark not in text:
                continue
            if (up_to is not None and offset > up_to) or not text.endswith(b"\n"):
                return
            if isinstance(line := _parse(text), dict) and field in line:
                yield offset, line


def swap_in(path: Path, data: bytes, durable: bool = False) -> None:
    """Replace a file so that a reader sees the old content or the new, never a mixture."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.urandom(6).hex()}.partial")
    try:
        with open(partial, "wb") as file:
            file.write(data)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: object, durable: bool = False) -> None:
    swap_in(path, json.dumps(value).encode(), durable)


def read_json(path: Path, damaged: Record | None = None) -> Record | None:
    """Return the file's object, or None if it is missing, or `damaged` if it is that."""
    try:
        value = _parse(path.read_bytes())
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ESTALE):  # on NFS, another machine has just replaced it
            return None
        raise
    return value if isinstance(value, dict) else damaged
