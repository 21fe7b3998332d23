"""Writes an attempt's output to its log file, with secrets hidden."""

from pathlib import Path

from sweeper.metrics.printed import COLOUR, Printed
from sweeper.store.placeholders import Redactor

_TAIL_BYTES = 16_384


class Output:
    def __init__(self, path: Path, redactor: Redactor, printed: Printed) -> None:
        self._file = open(path, "ab", buffering=0)  # noqa: SIM115  (closed by `close`)
        self._redactor = redactor
        self.printed = printed
        self._tail, self.size = b"", 0
        self.error: OSError | None = None

    def write(self, chunk: bytes) -> None:
        data = self._redactor.stream(chunk)
        self._tail, self.size = (self._tail + data)[-_TAIL_BYTES:], self.size + len(chunk)
        try:
            self.printed.feed(data)
            while data:
                data = data[self._file.write(data) :]
        except OSError as error:
            self.error = error

    def close(self) -> None:
        self.write(b"")
        self._file.close()
        try:
            self.printed.close()
        except OSError as error:
            self.error = error

    @property
    def tail(self) -> str:
        return self._tail.decode(errors="replace")

    @property
    def last_line(self) -> str:
        """Return the last line that has any text, or the latest drawing of a progress bar."""
        return (COLOUR.sub("", self.tail).strip().splitlines() or [""])[-1].strip()[:200]
