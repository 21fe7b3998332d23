"""Reads metrics from a run's output, for code that records them nowhere else."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

from sweeper.metrics.headed import HeadedTable
from sweeper.metrics.lines import Layout, Pair, ParsedLine, Parser, number
from sweeper.metrics.names import PARTIAL, SPLITS, counter_kind, is_result, is_setting, split_rank
from sweeper.metrics.repeats import Form, form_of
from sweeper.metrics.rows import RowLog, Subject, Values, position
from sweeper.store.series.numbering import Counters

MOST_AT_ONCE = 1 << 16  # bytes
_LONGEST_LINE = 1 << 18
_LONGEST_WARNING = 12  # lines
_LEAST_REPEATS = 8  # after this many rows from lines of one form, the next are read in bulk
_LEAST_DUMP = 5  # this many lines of one number each, before any result, are taken for a config
COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_HAS_NUMBER = re.compile(r"[0-9]|nan|inf|NaN|Inf|NAN|INF")
_LIBRARY = re.compile(r"Warning: |\.(?:cc|cpp|cu):\d+\]|\bNCCL (?:INFO|WARN)\b")
_WARNING = re.compile(
    r"\bWARN(?:ING)?\b|\[ERROR\b|\bERROR(?::[A-Za-z_]| -|\s+[A-Za-z\[|])|^\[?[WEF]\d{3,4} \d"
)
_LAST_NAME = re.compile(r"(?<!\S)(?:[A-Za-z]{1,10} )?[A-Za-z_][\w./@-]{0,79}:$")
_WRAPPED = re.compile(r" {8,}[-+.\d]")  # Rich breaks a bar's metrics over lines, even after a name
_CONFIG = re.compile(r"(?:Config|Arguments) ?[{(]$")
_TABLE_ROW = re.compile(r"\s*[|│]\s*([A-Za-z_][\w./@-]*)\s*[|│]\s*(\S*)\s*[|│]\s*")  # │ test/acc │ 0.97 │
_BAR = re.compile(r"\s*(\d+)/(\d+) (?:━|\[[=>.]+\])")  # Keras's, which is drawn on a new line after a message


class Printed:
    """Turns output into rows. A row's step is the one that was printed, or else counts how often its names came."""

    def __init__(self, subject: Subject) -> None:
        self._metric, self._output = subject.metric, subject.attempt.output
        self._log = RowLog(subject.into.printed, subject)
        patterns = subject.settings.patterns
        self._patterns = None if patterns is None else [re.compile(pattern) for pattern in patterns]
        self._noise, self._namer = _Noise(), _Namer(self._metric, subject.echoes, self._rename)
        self._parser, self._table = Parser(self._metric), HeadedTable(self._metric)
        self.offset, self._rest = 0, b""
        self._heading: tuple[Values, Counters] = ({}, {})  # from a line such as "Epoch 3/10"
        # These lines may be a config. Each has its heading's counters. It is None once results have come.
        self._opening: list[tuple[Values, Counters]] | None = []
        self._pass: tuple[ParsedLine, Values] | None = None  # the latest line of a pass over the data
        self._in_training: list[tuple[int, float]] = []  # the metric, if only training lines have it
        self._box: list[Pair] = []  # the rows so far of a table of two columns
        self._section = ""  # of that table
        self._bars_have_headings = self._awaits_bar = False
        self._written: tuple[Values, Counters] | None = None  # the last row that the current line led to
        self._layout: Layout | None = None  # of the last line
        self._repeats = 0
        self._form: Form | None = None
        self.wanted = patterns != []

    def poll(self, most_bytes: int = MOST_AT_ONCE) -> None:
        with suppress(FileNotFoundError), open(self._output, "rb", buffering=0) as file:
            file.seek(self.offset)
            data = file.read(most_bytes) if self.wanted else b""
            self.offset += len(data)
            self.feed(data)

    def feed(self, data: bytes) -> None:
        if not self.wanted:
            return
        *lines, rest = (self._rest + data).split(b"\n")
        self._rest = _last_drawn(rest)[:_LONGEST_LINE] + (b"\r" if rest.endswith(b"\r") else b"")
        at = 0
        while at < len(lines):
            rows, counts = self._form.read(lines, at) if self._form else ([], None)
            if self._form and rows:
                self._log.repeat(self._form.values, self._form.at, rows, counts)
            else:
                self._written = None
                self._look_for_form(lines[at], self._read(_last_drawn(lines[at])))
            at += len(rows) or 1

    def _look_for_form(self, data: bytes, read: tuple[str, ParsedLine] | None) -> None:
        before, self._form = self._layout, None
        self._layout = read[1].layout if read and self._written else None
        self._repeats = self._repeats + 1 if self._layout and self._layout is before else 0
        if self._repeats == _LEAST_REPEATS and read and self._written:
            (text, line), (values, at) = read, self._written
            is_plain = values.keys() <= self._log.tags and self._namer.metric_in_training not in values
            is_plain &= len({pair.name for pair in line.pairs}) == len(line.pairs)
            if is_plain and text.encode() == data.removesuffix(b"\r") and not all(map(counter_kind, values)):
                self._form = form_of(text, line, self._namer.free_names(line), values, at)

    def close(self, finished: bool = True) -> None:
        try:
            before = -1
            while self.offset > before:
                before = self.offset
                self.poll()
            self.feed(b"\n\n")
            self._end_pass()
            self._end_opening(None)
            if self._metric and self._metric not in self._log.tags:
                for step, value in self._in_training:
                    self._log.add_plain(step, {self._metric: value})
        finally:
            self._log.close()

    def _read(self, data: bytes) -> tuple[str, ParsedLine] | None:
        """Read a line. If nothing but its form and its numbers decides how, return it, as text and parsed."""
        if len(data) >= _LONGEST_LINE:
            data = data[:_LONGEST_LINE].rpartition(b" ")[0]  # so that no number is cut short
        text = COLOUR.sub("", data.decode(errors="replace")).replace("\xa0", " ")
        if self._patterns is not None:
            values = dict(_groups(text, self._patterns))
            self._write(values, position(values))
            return None
        text = self._noise.remove(text)
        if row := _TABLE_ROW.fullmatch(text):
            self._add_to_box(row[1], row[2])
            return None
        if self._box:
            line = ParsedLine(self._box, position({pair.name: pair.value for pair in self._box}))
            self._box, self._section = [], ""
            self._take(line, self._namer.values(line))
        tabled, bar = self._table.row(text), _BAR.match(text)
        if not _HAS_NUMBER.search(text) or (bar and bar[1] != bar[2]):
            return None
        line = tabled or self._parser.parse(text)
        if bar:
            line = self._after_bar(line)
        if not (line.pairs or line.at):
            return None
        if line.pairs and _WARNING.search(text[:200]):
            values = self._namer.values(line, is_warning=True)
            if self._metric and self._metric in values:
                self._take(line, {self._metric: values[self._metric]})
            return None
        self._take(line, self._namer.values(line))
        return None if bar else (text, line)

    def _rename(self, old: str, new: str) -> None:
        self._end_pass()
        self._log.rename(old, new)

    def _add_to_box(self, name: str, cell: str) -> None:
        """Gather a table's rows, as its step may come in any of them. A row such as `eval/` heads a section."""
        if not cell:
            self._section = name[:-1] if name[:-1] in SPLITS else ""
        for pair in self._parser.parse(f"{name}={cell}").pairs[: len(self._box) < 1000]:
            self._box.append(pair if name == self._metric else pair._replace(split=self._section))

    def _after_bar(self, line: ParsedLine) -> ParsedLine:
        """Set apart the results of a bar that follows the epochs' bars and is no epoch's."""
        is_epoch, self._awaits_bar = self._awaits_bar, False
        self._bars_have_headings |= is_epoch
        if is_epoch or not self._bars_have_headings:
            return line
        return replace(
            line,
            pairs=[pair if pair.name == self._metric else pair._replace(split="test") for pair in line.pairs],
        )

    def _take(self, line: ParsedLine, values: Values) -> None:
        names = [name for name in values if not counter_kind(name) or name == self._metric]
        if not names:
            if line.at and (values or not line.pairs):
                self._end_pass()
                self._awaits_bar = True
                self._heading = (values, self._heading[1] | line.at if "step" in line.at else line.at)
            return
        if self._opening is not None:
            has_metric = self._metric in names or self._namer.metric_in_training in names
            has_result = line.at or has_metric or any(map(is_result, names))
            if not has_result and values.keys() not in [
                one.keys() for one, _ in self._opening[-_LEAST_DUMP:]
            ]:
                self._opening.append((values, self._heading[1]))
                del self._opening[:-1000]
                return
            if not self._namer.are_settings(values):
                self._end_opening(values)
        if self._namer.are_settings(values):
            return
        # A running mean is a result only at the end of its pass.
        if line.batch and any(pair.bracketed is not None for pair in line.pairs):
            before = self._pass[0] if self._pass else line
            if before.label != line.label or line.batch <= (before.batch or (0, 0)):
                self._end_pass()
            self._pass = (line, values)
            if line.batch[0] >= line.batch[1]:
                self._end_pass()
        else:
            if any(map(is_result, names)) and not (self._pass and split_rank(self._pass[0].label) > 0):
                self._end_pass()
            self._write_under_heading(values, line.at)

    def _end_pass(self) -> None:
        ended, self._pass = self._pass, None
        if not ended:
            return
        line, values = ended
        if line.batch and line.batch[0] + 1 < line.batch[1] and split_rank(line.label) > 0:
            values = {self._partial(name, line.label): value for name, value in values.items()}
        self._write_under_heading(values, line.at)

    def _partial(self, name: str, label: str) -> str:
        """Return the name for a held-out result whose last batches were never printed."""
        partial = f"{PARTIAL}{name}" if split_rank(name) else f"{PARTIAL}{label}_{name}"
        return partial if is_result(name) and name != self._metric else name

    def _end_opening(self, first: Values | None) -> None:
        """Write the lines that came before the `first` results, unless they look like a config."""
        lines, self._opening = self._opening or [], None
        is_config = first is not None and (len(lines) >= _LEAST_DUMP or any(len(one) > 1 for one, _ in lines))
        for values, at in lines:
            goes_on = first is not None and values.keys() <= first.keys()
            if goes_on or not (is_config or all(map(is_setting, values))):
                self._write(values, at)

    def _write_under_heading(self, values: Values, at: Counters) -> None:
        more, heading = self._heading
        epoch = {"epoch": heading["epoch"]} if "epoch" in heading and "epoch" not in at else {}
        self._heading = ({}, epoch)
        if any(at.get(kind, count) != count for kind, count in heading.items()):
            more = {}  # it was a message, such as one about resuming
        self._write(more | values, epoch | at if at else heading)

    def _write(self, values: Values, at: Counters) -> None:
        step, self._written = self._log.add(values, at), (values, at)
        name = self._namer.metric_in_training
        if step is not None and name in values and self._metric not in self._log.tags:
            self._in_training.append((step, values[name]))


class _Noise:
    """Blanks the lines that are not the script's own results: tracebacks, libraries' warnings and config blocks."""

    def __init__(self) -> None:
        self._in_block = self._in_arguments = self._after_warning = False
        self._warning_lines = 0  # how many more lines may belong to a warning
        self._last_name = ""  # that the line before ended with

    def remove(self, text: str) -> str:
        is_source, self._after_warning = self._after_warning and text.startswith("  "), False
        if self._warning_lines:  # it ends with the indented line of source that caused it
            self._warning_lines = 0 if text.startswith("  ") else self._warning_lines - 1
            return ""
        # Its message begins on the next line.
        if "Warning:" in text and re.search(r":\d+: \w*Warning: *$", text[-200:]):
            self._warning_lines = _LONGEST_WARNING
            return ""
        if self._in_arguments and re.match(r"\w+=", text):
            return ""
        self._in_arguments = text.endswith("Arguments(")
        # A list that is spread over lines holds the results of several epochs, in any order.
        if "Traceback (most recent call last)" in text or text == "[" or _CONFIG.search(text[-20:]):
            self._in_block = True
            return ""
        if self._in_block:
            self._in_block = text.startswith(" ")
            return ""
        if is_source or _LIBRARY.search(text[:1000]):
            self._after_warning = re.search(r":\d+: \w*Warning: ", text[:1000]) is not None
            return ""
        if _WRAPPED.match(text):
            text = f"{self._last_name} {text.lstrip()}"
        end = text.rstrip()[-100:]
        self._last_name = found[0] if end.endswith(":") and (found := _LAST_NAME.search(end)) else ""
        return text


class _Namer:
    """Names a line's numbers so that those from training, validation and testing stay apart."""

    def __init__(
        self, metric: str | None, echoes: set[tuple[str, float]], rename: Callable[[str, str], None]
    ) -> None:
        self._metric, self._rename = metric, rename
        self._labels: dict[str, list[str]] = {}  # the words that have come before a result's name
        self.metric_in_training = ""  # what training lines call the metric
        self._echoes = echoes
        self._keys = {name for name, _ in self._echoes}
        self._owners: dict[str, str] = {}  # the split whose results go by this bare name
        self._has_mean: dict[str, bool] = {}
        self._first: Values = {}  # of each setting
        self._varying: set[str] = set()

    def values(self, line: ParsedLine, is_warning: bool = False) -> Values:
        found: dict[str, list[tuple[Pair, float]]] = {}
        for pair in line.pairs:
            name, value = self._name(pair), self._value(pair, line)
            if (name, value) in self._echoes and name not in self._first:
                continue
            if self._is_setting(name) and self._first.setdefault(name, value) != value:
                self._varying.add(name)
            found.setdefault(name, []).append((pair, value))
        values: Values = {}
        for name, each in found.items():
            if len(each) == 1 or counter_kind(name):
                values[name if is_warning else self._labelled(name, each[0][0].label)] = each[0][1]
            else:
                values |= self._told_apart(name, each)
        return values

    def free_names(self, line: ParsedLine) -> list[str | None]:
        """Return the name of each of a line's pairs, or None for a setting that has not been seen to change."""
        names = [self._name(pair) for pair in line.pairs]
        return [
            self._labelled(name, pair.label) if name in self._varying or not self._is_setting(name) else None
            for name, pair in zip(names, line.pairs, strict=True)
        ]

    def _is_setting(self, name: str) -> bool:
        return is_setting(name) or name in self._keys

    def _labelled(self, name: str, label: str) -> str:
        """Keep apart two lines' results that share only a last word, as `mean loss` and `baseline loss` do."""
        if not is_result(name) or name in (self._metric, self.metric_in_training):
            return name
        label = "" if split_rank(label) or (label.isupper() and len(label) > 3) else label  # INFO is no label
        labels = self._labels.setdefault(name, [label])
        if label not in labels:
            if len(labels) == 1 and labels[0] and f"{labels[0]}_{name}" != self._metric:
                self._rename(name, f"{labels[0]}_{name}")
            labels.append(label)
        full = f"{label}_{name}"
        return full if label and (len(labels) > 1 or full == self._metric) else name

    def _told_apart(self, name: str, each: list[tuple[Pair, float]]) -> Values:
        """Name a quantity that a line gives several times by the words before it, or else by its place."""
        labels = Counter(pair.label for pair, _ in each)
        values = {}
        for place, (pair, value) in enumerate(each, 1):
            label = pair.label
            values[f"{label}_{name}" if label and labels[label] == 1 else f"{name}_{place}"] = value
            if self._metric == (name if place == 1 else f"{name}_{place}"):  # the user has asked for this one
                values[self._metric] = value
        return values

    def are_settings(self, values: Values) -> bool:
        """Return whether a line has nothing but settings that have never changed."""
        return all(is_setting(name) and name not in self._varying and name != self._metric for name in values)

    def _name(self, pair: Pair) -> str:
        name, split = pair.name, pair.split
        if not (is_result(name) or name == self._metric) or split_rank(name):
            return name
        if not split:
            return name if self._owners.setdefault(name, "") == "" else f"{name}_2"
        full = f"{split}_{name}"
        if name == self._metric and split_rank(split) < 0:
            self.metric_in_training = full
        may_be_bare = split == "test" or (name == self._metric and split_rank(split) > 0)
        is_bare = may_be_bare and full != self._metric and self._owners.setdefault(name, split) == split
        return name if is_bare else full

    def _value(self, pair: Pair, line: ParsedLine) -> float:
        """Return the running mean, if that is what the brackets hold. In `acc: 0.91 (0.02)` they do not."""
        if pair.bracketed is None:
            return pair.value
        starts_as_mean = self._has_mean.setdefault(pair.name, pair.value == pair.bracketed)
        return pair.bracketed if line.batch or "step" in line.at or starts_as_mean else pair.value


def _groups(text: str, patterns: list[re.Pattern[str]]) -> Iterator[tuple[str, float]]:
    for match in filter(None, (pattern.search(text) for pattern in patterns)):
        for name, found in match.groupdict().items():
            with suppress(ValueError):
                yield name, number((found or "").strip().rstrip("%,"))


def _last_drawn(line: bytes) -> bytes:
    """Return what follows the last carriage return, which is a progress bar's latest drawing."""
    return line.rstrip(b"\r").rpartition(b"\r")[2]
