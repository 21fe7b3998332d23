"""Parses a CSV, TSV, JSON or JSON Lines file into rows of numbers, while it grows or is rewritten."""

import csv
import io
import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sweeper.metrics.names import SPLITS, counter_kind, is_result, split_rank, words
from sweeper.metrics.rows import Values
from sweeper.nested import flatten
from sweeper.text import decode

_HEAD_BYTES = 1 << 16
_MOST_AT_ONCE = 1 << 20
_LARGEST_DOCUMENT = 32 << 20
_MARK_BYTES = 512
_WRAPPED = re.compile(r"(?:tensor|np\.float\d\d)\(([^,()]+)(?:, \w+=.*)?\)")
_SETTINGS = {"config", "cfg", "args", "params", "hparams", "hyperparameters", "settings", "options"}


@dataclass(frozen=True)
class TableRow:
    values: Values
    has_text: bool = False  # such as the name of a sample, a class or a model
    whole: bool = False  # it is all that its file holds
    has_blanks: bool = False  # nulls or empty cells

    def __bool__(self) -> bool:
        return bool(self.values) or self.has_blanks


class TableFile:
    def __init__(self, path: Path, name: str) -> None:
        self.path, self._name = path, name.lower()
        self.stamp: tuple[int, int] | None = None  # as of the last read that reached the end
        self.restart()

    def restart(self) -> None:
        self.stamp, self.offset, self._marks = None, 0, (b"", b"")
        self._header: list[str] = []
        self._delimiter, self._was_document = ",", False

    def current_stamp(self) -> tuple[int, int] | None:
        with suppress(OSError):
            stat = os.stat(self.path)
            return stat.st_size, stat.st_mtime_ns
        return None

    @property
    def is_torn(self) -> bool:
        """Return whether the file may end in a line that has not been read."""
        return bool(self.stamp and self.offset < self.stamp[0] and (self.offset or not self._was_document))

    def skip(self) -> None:
        """Go to the end of the file, having learnt its header."""
        stamp = self.current_stamp()
        if not self._name.endswith(".json") or (stamp and stamp[0] < _MOST_AT_ONCE):
            self.read()
        with suppress(OSError), open(self.path, "rb") as file:
            if (
                stamp
                and (self.offset or not self._is_document(file.read(_HEAD_BYTES)))
                and b"\0" not in _marks(file, 4)[0]
            ):
                self.offset, self._marks = stamp[0], _marks(file, stamp[0])
        self.stamp = stamp

    def read_all(self) -> list[TableRow]:
        rows: list[TableRow] = []
        while not self.stamp and self.current_stamp():
            rows += self.read(finished=True)[0]
        return rows

    def read(self, finished: bool = False) -> tuple[list[TableRow], bool]:
        """Return some new rows, and whether they are the file's first, as they are again after it is rewritten.

        A last line with no line break counts only once the run has `finished`.
        """
        stamp = self.current_stamp()
        try:
            with open(self.path, "rb") as file:
                if self.offset and self._marks != _marks(file, self.offset):
                    self.restart()
                is_start = not self.offset
                file.seek(self.offset)
                data = file.read(_HEAD_BYTES if is_start else _MOST_AT_ONCE)
                # UTF-16 and a JSON document can only be read whole.
                if is_start and (b"\0" in data[:4] or self._is_document(data)):
                    data += file.read(_LARGEST_DOCUMENT) if stamp and stamp[0] <= _LARGEST_DOCUMENT else b""
                    self.stamp, text = stamp, decode(data)
                    self._header = []
                    self._was_document = self._is_document(text[:_HEAD_BYTES].encode())
                    if self._was_document:
                        return _document(text), True
                    return self._lines(text if finished else text[: text.rfind("\n") + 1]), True
                data += b"" if data.endswith(b"\n") else file.readline(_MOST_AT_ONCE)
                at_end = not file.read(1)
                data = data if finished or not at_end else data[: max(map(data.rfind, (b"\n", b"\r"))) + 1]
                self.offset += len(data)
                self.stamp, self._marks = stamp if at_end else None, _marks(file, self.offset)
        except OSError:
            self.stamp = stamp or (0, 0)
            return [], False
        return self._lines(decode(data)), is_start

    def _is_document(self, head: bytes) -> bool:
        """Tell a JSON document from JSON Lines, which some programs also call `.json`."""
        return self._name.endswith(".json") and not re.match(rb"[^\n]*\}\s*\n\s*\{", head)

    def _lines(self, text: str) -> list[TableRow]:
        is_json = self._name.endswith(("json", "jsonl")) or (
            not self._header and text.lstrip().startswith("{")
        )
        records = map(_json, re.split("[\r\n]", text)) if is_json else self._cells(text)
        return [row for record in records if isinstance(record, dict) and (row := _row(record))]

    def _cells(self, text: str) -> Iterator[dict[str, Any]]:
        if not self._header:
            self._delimiter = max(",\t;", key=text[:4096].count)
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=self._delimiter, skipinitialspace=True)
        with suppress(csv.Error):
            for cells in reader:
                values = [_cell(cell.strip()) for cell in cells]
                if not cells or cells[0].startswith("#") or values.count("") == len(values):
                    continue
                if all(isinstance(value, str) for value in values):  # a program may repeat it when it resumes
                    if len(values) > len(self._header) or any(map(_is_heading, values)):
                        self._header = [str(value) for value in values]
                # Any other row was torn, or belongs to another header, so its numbers could get the wrong names.
                elif not any(cells[len(self._header) :]) and len(cells) >= len(self._header):
                    yield {name: value for name, value in zip(self._header, values, strict=False) if name}


def _is_heading(text: Any) -> bool:
    return bool(counter_kind(text) or is_result(text))


def _marks(file: io.BufferedReader, offset: int) -> tuple[bytes, bytes]:
    """Return the first and the last bytes that were read. If they change, the file was rewritten."""
    size = min(offset, _MARK_BYTES)
    return os.pread(file.fileno(), size, 0), os.pread(file.fileno(), size, offset - size)


def _cell(text: str) -> float | str:
    text = wrapped[1] if (wrapped := _WRAPPED.fullmatch(text)) else text
    if "_" not in text:  # Python would read 20240102_1200 as a number
        for kind in (int, float):
            with suppress(ValueError):
                return kind(text)
    return "" if text in ("NA", "N/A", "None", "null") else text


def _json(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return None


def _document(text: str) -> list[TableRow]:
    """Return the rows of a list of records, of lists with a value for each epoch, or of one summary."""
    found = _json(text)
    if isinstance(found, list):
        return [row for one in found if isinstance(one, dict) and (row := _row(one))]
    if not isinstance(found, dict):
        return []
    lists = {name: one for name, one in _flat(found).items() if isinstance(one, list) and one}
    histories = ([_row(one) for one in items if isinstance(one, dict)] for items in lists.values())
    rows = next((rows for rows in histories if any(map(counter_kind, rows[0].values if rows else ()))), [])
    if not rows:
        curves = {name: items for name, items in lists.items() if _is_heading(name) and _is_curve(items)}
        for at in range(max(map(len, curves.values()), default=0)):
            values = {name: items[at] for name, items in curves.items() if at < len(items)}
            rows.append(replace(_row(values), has_text=not any(split_rank(name) > 0 for name in curves)))
    summary = _row(found)
    if not rows:
        return [replace(summary, has_text=False, whole=True)] if summary else []
    results = {name: value for name, value in summary.values.items() if is_result(name)}
    return [*rows, TableRow(results)] if results else rows


def _is_number(item: Any) -> bool:
    return type(item) is float or (type(item) is int and abs(item) < 2**63)


def _is_curve(items: list[Any]) -> bool:
    return all(item is None or _is_number(item) for item in items)


def _flat(record: Mapping[str, Any]) -> dict[str, Any]:
    """Return a record with dotted names, and without a copy of the config."""
    own = {
        name: one for name, one in record.items() if name.lower() not in _SETTINGS or type(one) is not dict
    }
    with suppress(RecursionError):
        return flatten(own)
    return {}


def _row(record: Mapping[str, Any]) -> TableRow:
    """Return a record's numbers. If a cell says `train` or `val`, the results' names say so too."""
    flat: dict[str, Any] = {
        name: _cell(one) if isinstance(one, str) else one for name, one in _flat(record).items()
    }
    texts = {name: one.lower() for name, one in flat.items() if isinstance(one, str) and one}
    split = next((one for name, one in texts.items() if one in SPLITS and _tells_split(name)), "")
    values = {
        f"{split}_{name}" if split and is_result(name) and not split_rank(name) else name: one
        for name, one in flat.items()
        if _is_number(one)
    }
    return TableRow(
        values, has_text=len(texts) > bool(split), has_blanks=any(one in (None, "") for one in flat.values())
    )


def _tells_split(name: str) -> bool:
    return bool(
        words(name) & {"split", "mode", "phase", "stage", "set", "subset", "dataset", "type", "prefix"}
    )
