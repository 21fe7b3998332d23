"""Reads metrics from a run's output, for code that logs them nowhere else."""

import re
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from sweeper.nested import flatten
from sweeper.store.jsonl import Appender

_MOST_NAMES = 50
_LONGEST_LINE = 4096
COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_PAIR = re.compile(
    r"""
    (?<![\w./\\@-])
    (?:(?P<set>(?i:train|training|val|valid|validation|dev|test|testing|eval|best))[ ])?
    (?P<name>[A-Za-z_][\w./@-]{0,79}) ['"]? [ ]?
    (?: = | :(?![0-9]+(?![.e\d])) )         # cuda:0 and localhost:8080 are not metrics
    [ \t]{0,20} (?:tensor\(|np\.float\d\d\()?
    (?P<number> [-+]? (?: (?:[1-9]\d{0,2}(?:,\d{3})+ | \d+)(?:\.\d*)?(?:[eE][-+]?\d+)? | \.\d+(?:[eE][-+]?\d+)?
                          | (?i:nan|inf) ))
    (?! \w | [.,:/-]\d | %\|                # 3s, 1.2.3, 0,31, 12:30, 3/10, a date, a progress bar
      | \.?[ ][KMBG]\b(?![ ]?\w*[:=]) )     # 122 K
    """,
    re.VERBOSE | re.ASCII,
)
_NOT_METRICS = re.compile(
    r"""
    \b[A-Z]\w{0,60}\(\w+[=,].*              # Linear(in_features=64, ...)
    | ^\s*File[ ]".*
    | `[^`]{0,200}`                         # `max_epochs=3` reached
    | ^[│ ]{0,200}[├└│](?!.*│).*             # a config drawn as a tree, but not a box
    # What Lightning, Transformers and model summaries say of the machine, the model and the job
    | \b[A-Z]PU[ ]available:.* | \[rank:[ ]\d+\] | \b(?:LOCAL|GLOBAL)_RANK:.* | \bv_num[=:][ ]?[\d.]+
    | \b(?i:total|trainable|all)[ ](?i:params|parameters|FLOPs|mult-adds)[^:]{0,20}:[ ]*[\d.,]+
    | \bModules[ ]in[ ]\w+[ ]mode:.* | \btrainable%.* | \benvironment[ ]variable[ ]\w+=\S*
    | \b(?:Num|Number[ ]of|Total|Instantaneous|Gradient[ ]Accumulation)[ ][\w ().,&]{1,80}[ ]=[ ][\d,]+$
    """,
    re.VERBOSE,
)
_LAST_NAME = re.compile(r"(?<!\S)(?:[A-Za-z]{1,10} )?[A-Za-z_][\w./@-]{0,79}:$")
_WRAPPED = re.compile(r" {8,}[-+.\d]")  # Rich breaks a bar's metrics over lines, even after a name
_TABLE_ROW = re.compile(r"\s*[|│]\s*([A-Za-z_][\w./@-]*)\s*[|│]\s*(\S+)\s*[|│]\s*")  # │ test/acc │ 0.97 │


class Printed:
    """Turns output into rows in the format of store/curves.py. A step ends when a name is printed again."""

    def __init__(
        self, path: Path, started: float, patterns: Sequence[str] | None, config: dict[str, Any]
    ) -> None:
        """Write rows to `path`. A value that only echoes the run's `config` is not taken for a metric."""
        self._path, self._started = path, started
        self._patterns = None if patterns is None else [re.compile(pattern) for pattern in patterns]
        self._echoes = {
            (name, value)
            for key, value in (flatten(config) if patterns is None else {}).items()
            for name in (key, key.rpartition(".")[2], key.replace("-", "_"))
            if type(value) in (int, float)
        }
        self._log: Appender | None = None
        self._rest = b""
        self._step, self._in_step, self._names = 0, set[str](), set[str]()
        self._in_traceback = False
        self._last_name = ""  # that the line before ended with
        self.wanted = patterns != []

    def feed(self, data: bytes) -> None:
        if not self.wanted:
            return
        *lines, rest = (self._rest + data).split(b"\n")
        self._rest = _last_drawn(rest)[:_LONGEST_LINE] + (b"\r" if rest.endswith(b"\r") else b"")
        for line in lines:
            self._read(_last_drawn(line))

    def close(self) -> None:
        try:
            self.feed(b"\n")
        finally:
            if self._log:
                self._log.close()

    def _read(self, line: bytes) -> None:
        if len(line) >= _LONGEST_LINE:
            return  # cutting it short might cut a number short
        text = COLOUR.sub("", line.decode(errors="replace"))
        values = dict(self._pairs(text) if self._patterns is None else self._groups(text, self._patterns))
        self._names.update(list(values)[: max(0, _MOST_NAMES - len(self._names))])
        if not (values := {name: value for name, value in values.items() if name in self._names}):
            return
        if self._in_step & values.keys():
            self._step, self._in_step = self._step + 1, set()
        self._in_step |= values.keys()
        self._log = self._log or Appender(self._path)
        self._log.append({"t": round(time.time() - self._started, 4), "step": self._step, "values": values})

    def _pairs(self, text: str) -> Iterator[tuple[str, float]]:
        if self._in_traceback or "Traceback (most recent call last)" in text:
            self._in_traceback = text.startswith(" ") or "Traceback (" in text
            return
        if _WRAPPED.match(text):
            text = f"{self._last_name} {text.lstrip()}"
        self._last_name = found[0] if (found := _LAST_NAME.search(text.rstrip()[-100:])) else ""
        if row := _TABLE_ROW.fullmatch(text):
            text = f"{row[1]}={row[2]}"
        if (":" not in text and "=" not in text) or "Warning: " in text:
            return
        seen: list[str] = []
        for match in _PAIR.finditer(_NOT_METRICS.sub("", text)):
            name = f"{match['set']}_{match['name']}" if match["set"] else match["name"]
            value = _number(match["number"])
            if name not in self._names and (name, value) in self._echoes:
                continue
            seen.append(name)
            yield name if seen.count(name) == 1 else f"{name}_{seen.count(name)}", value

    def _groups(self, text: str, patterns: list[re.Pattern[str]]) -> Iterator[tuple[str, float]]:
        for match in filter(None, (pattern.search(text) for pattern in patterns)):
            for name, found in match.groupdict().items():
                with suppress(ValueError):
                    yield name, _number((found or "").strip().rstrip("%,"))


def _last_drawn(line: bytes) -> bytes:
    """Return what follows the last carriage return, which is a progress bar's latest drawing."""
    return line.rstrip(b"\r").rpartition(b"\r")[2]


def _number(text: str) -> float:
    text = re.sub(r"(?<=\d),(?=\d{3}(?!\d))", "", text) if not text.lstrip("+-").startswith("0") else text
    return int(text) if text.lstrip("+-").isdecimal() and len(text) < 19 else float(text)
