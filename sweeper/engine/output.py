"""An attempt's output, on its way from a pipe to its log file."""

from pathlib import Path

from sweeper.metrics.printed import Printed
from sweeper.store.placeholders import Redactor

_TAIL_BYTES = 16_384


class Output:
    def __init__(self, path: Path, redactor: Redactor, printed: Printed) -> None:
        self._file = open(path, "ab", buffering=0)  # noqa: SIM115  (closed by `close`)
        self._redactor = redactor
        self.printed = printed
        self._tail = b""
        self.error: OSError | None = None

    def write(self, chunk: bytes) -> None:
        data = self._redactor.stream(chunk)
        self._tail = (self._tail + data)[-_TAIL_BYTES:]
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
