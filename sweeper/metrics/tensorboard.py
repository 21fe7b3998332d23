"""Reads the scalars of the TensorBoard event files that an attempt writes.

Runs often share a log folder, so only two kinds of file count: those that trial/wandb_bridge.py had the writer
mark as this attempt's, and those that its processes hold open for writing, as TensorFlow's do.
"""

import glob
import struct
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from sweeper.metrics.names import SPLITS, split_rank
from sweeper.metrics.rows import RowLog, Subject
from sweeper.store.jsonl import Follower

_LARGEST_EVENT = 1 << 16  # larger ones hold images or graphs
_MOST_AT_ONCE = 20_000  # events from one file
_FLOAT_FORMATS = {1: "<f", 2: "<d"}  # by TensorFlow's number for the type


@dataclass
class _File:
    path: Path
    offset: int = 0

    def records(self) -> Iterator[bytes]:
        """Yield the new whole records. Each is a length, a checksum, the data and another checksum.

        TensorBoard's own reader would check every byte in Python, images included, or else import TensorFlow.
        """
        with suppress(OSError), open(self.path, "rb") as file:
            size = file.seek(0, 2)
            for _ in range(_MOST_AT_ONCE):
                file.seek(self.offset)
                length = int.from_bytes(file.read(12)[:8], "little")
                if self.offset + length + 16 > size:
                    return
                self.offset += length + 16
                if length <= _LARGEST_EVENT:
                    yield file.read(length)


class Events:
    def __init__(self, subject: Subject) -> None:
        self._log = RowLog(subject.into.tensorboard, subject)
        self._announced = Follower(subject.attempt.event_writers)
        self._patterns: list[str] = []
        self._files: dict[Path, _File] = {}
        self._folders: list[Path] = []  # in the order in which their writers were made
        self._names: dict[tuple[Path, str], str] = {}

    def search(self, family: Sequence[psutil.Process]) -> None:
        """Follow the event files that these processes are writing."""
        for process in family:
            with suppress(psutil.Error, OSError):
                for file in process.open_files():
                    if ".tfevents." in Path(file.path).name and getattr(file, "mode", "r") != "r":
                        self._add(file.path)

    def poll(self) -> None:
        self._read()

    def close(self, finished: bool) -> None:
        try:
            while self._read():
                pass
        finally:
            self._log.close()

    def _add(self, name: str) -> None:
        path = Path(name).resolve()
        self._files.setdefault(path, _File(path))

    def _read(self) -> bool:
        """Write the new scalars in the order in which they were logged. Return whether any file had more."""
        for line in self._announced.read():
            self._folders.append(Path(line["folder"]).resolve())
            self._patterns.append(f"{glob.escape(line['folder'])}/*.tfevents.*{line['mark']}*")
        for pattern in list(self._patterns):
            for name in glob.glob(pattern)[:1]:
                self._patterns.remove(pattern)
                self._add(name)
        before = sum(file.offset for file in self._files.values())
        events = [(event, file.path.parent) for file in self._files.values() for event in _events(file)]
        for event, folder in sorted(events, key=lambda pair: pair[0].wall_time):
            values = {self._name(folder, tag): value for tag, value in _scalars(event)}
            self._log.add_at(event.step, values, str(folder), event.wall_time)
        return sum(file.offset for file in self._files.values()) > before

    def _name(self, folder: Path, tag: str) -> str:
        """Return a tag's name as a metric. A second writer's tags get its folder's name, if that is a split's."""
        if (folder, tag) not in self._names:
            if folder not in self._folders:
                self._folders.append(folder)
            outer = next((one for one in self._folders if one in folder.parents), None)
            inner = folder.relative_to(outer).as_posix() if outer else ""
            is_split = folder != self._folders[0] and folder.name in SPLITS and not split_rank(tag)
            if inner.replace("/", "_").startswith(f"{tag.replace('/', '_')}_"):  # from `add_scalars`
                name = inner
            else:
                name = f"{folder.name}/{tag}" if is_split else tag
            self._names[folder, tag] = name
        return self._names[folder, tag]


def _events(file: _File) -> Iterator[Any]:
    # These are imported late, so that a sweep without event files does not pay for them.
    from google.protobuf.message import DecodeError
    from tensorboard.compat.proto.event_pb2 import Event

    for record in file.records():
        with suppress(DecodeError):
            yield Event.FromString(record)


def _scalars(event: Any) -> Iterator[tuple[str, float]]:
    for value in event.summary.value:
        tensor, form = value.tensor, _FLOAT_FORMATS.get(value.tensor.dtype)
        if value.HasField("simple_value"):
            found = [value.simple_value]
        elif form and len(tensor.tensor_content) == struct.calcsize(form):
            found = list(struct.unpack(form, tensor.tensor_content))
        else:
            found = [*tensor.float_val, *tensor.double_val]
        # Lightning writes an hp_metric of -1 as a placeholder.
        if len(found) == 1 and (value.tag, found[0]) != ("hp_metric", -1):
            yield value.tag, found[0] if form == "<d" else _shortest(found[0])


def _shortest(single: float) -> float:
    """Return 0.1 for the 0.10000000149 that single precision makes of it."""
    short = float(f"{single:.7g}")
    return short if abs(short) < 1e38 and struct.pack("f", short) == struct.pack("f", single) else single
