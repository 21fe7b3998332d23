"""Keeps every rank's state in one checkpoint, which is still rank 0's own to `torch.load`.

torch writes a zip file with an entry for each tensor. Another rank's file is kept within rank 0's, as only the
entries in which it differs. So the weights of plain DDP are there once, and shards are all there.
"""

import io
import json
import zipfile
from pathlib import Path
from typing import IO

Listing = dict[str, tuple[int, int]]  # each entry's size and CRC-32
Part = dict[str, bytes | None]  # each entry's content, or None where that is the same as rank 0's


def listing(data: bytes) -> Listing:
    return {one.filename: (one.file_size, one.CRC) for one in zipfile.ZipFile(io.BytesIO(data)).infolist()}


def part(data: bytes, first: Listing) -> Part:
    """Return a rank's file without what rank 0's, which `first` lists, has too."""
    archive = zipfile.ZipFile(io.BytesIO(data))
    return {
        name: None if first.get(name) == one else archive.read(name) for name, one in listing(data).items()
    }


def joined(data: bytes, parts: list[Part]) -> bytes:
    """Return rank 0's file with the parts of the other ranks added."""
    buffer = io.BytesIO(data)
    with zipfile.ZipFile(buffer, "a") as archive:
        for rank, entries in enumerate(parts, 1):
            if own := {name: content for name, content in entries.items() if content is not None}:
                archive.writestr(_index(archive, rank), json.dumps(list(entries)), zipfile.ZIP_DEFLATED)
            for name, content in own.items():
                archive.writestr(f"{_folder(archive, rank)}/{name}", content)
    return buffer.getvalue()


def file_of(path: Path, rank: int) -> IO[bytes]:
    """Open a rank's own file. It is rank 0's if the checkpoint has nothing else for it."""
    if rank and zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if _index(archive, rank) in (stored := set(archive.namelist())):
                buffer = io.BytesIO()
                with zipfile.ZipFile(buffer, "w") as rebuilt:
                    for name in json.loads(archive.read(_index(archive, rank))):
                        own = f"{_folder(archive, rank)}/{name}"
                        rebuilt.writestr(name, archive.read(own if own in stored else name))
                buffer.seek(0)
                return buffer
    return open(path, "rb")


def _folder(archive: zipfile.ZipFile, rank: int) -> str:
    """Return where a rank's entries are. torch wants every entry under the folder of the first."""
    return f"{archive.infolist()[0].filename.partition('/')[0]}/ranks/{rank}"


def _index(archive: zipfile.ZipFile, rank: int) -> str:
    return f"{_folder(archive, rank)}.json"
