"""Reads metrics from the tables that a run writes.

`TableFiles` finds the run's own new rows, and keeps them in the attempt's folder. `FileMetrics` decides which
tables hold metrics, and gets the same rows whether the run is live or is being read again.
"""

import json
import os
import re
import shutil
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from itertools import islice
from pathlib import Path, PurePosixPath

from sweeper.metrics import names
from sweeper.metrics.gaps import Gaps
from sweeper.metrics.rows import RowLog, Subject, Values, position
from sweeper.metrics.tables import TableFile, TableRow
from sweeper.store.folder import AttemptDir
from sweeper.store.jsonl import Appender, Follower, Record, lines_with

_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson")
_OTHERS_FOLDERS = {"wandb", "mlruns", "mlartifacts", "site-packages", "node_modules", "__pycache__"}
_TEMPORARY = re.compile(r"tmp\w{8}")  # as Python names them
_SNAPSHOT = re.compile(
    r"(^|/)checkpoint[-_]\d+/"
)  # its history ends where it was saved, and the run's may not
_NOT_METRICS = names.words(
    "config cfg args arguments hparams hyperparameters params options settings vocab tokenizer "
    "pred preds prediction predictions submission samples generations annotations"
)
_OF_A_SAMPLE = {
    "id",
    "idx",
    "label",
    "target",
    "pred",
    "prediction",
    "y_true",
    "y_pred",
    "image_id",
    "sample_id",
}
_MOST_FILES = 500
_MOST_ENTRIES = 5000  # that are looked at in one folder
_MOST_NUMBERS = 300  # in a row of metrics
# This many rows are read and kept of a table that shows no metrics, and of all such tables.
_MOST_UNUSED, _MOST_UNUSED_IN_ALL = 1000, 10_000


@dataclass
class _Writer:
    name: str
    keys: list[int] = field(default_factory=list)  # of the rows that were written


@dataclass
class _Table:
    """Holds what is known of one file's rows."""

    name: str
    counts: bool = False
    held: list[Record] = field(default_factory=list)  # its rows, while they may be needed again
    taken: int = 0  # how many of them its writer has
    writer: _Writer | None = None  # it is another file's, while this one only repeats or continues that


class FileMetrics:
    def __init__(self, subject: Subject) -> None:
        self._log, self._globs = RowLog(subject.into.from_files, subject), subject.settings.metric_files
        self._metric, self._told_to_resume = subject.metric, subject.told_to_resume
        self._echoes = {echo for echo in subject.echoes if not names.counter_kind(echo[0])}
        self._tables: dict[str, _Table] = {}
        self._latest: dict[str, tuple[str, float]] = {}  # by name: the writer and its value
        self._own: set[tuple[str, str]] = set()  # each writer's names
        self._gaps: defaultdict[str, Gaps] = defaultdict(Gaps)  # by writer

    def is_named(self, name: str) -> bool:
        """Return whether `metric_files` has a glob for the file's path, or for the end of it."""
        globs = (glob.removeprefix("<sweeper:run_dir>/").removeprefix("./") for glob in self._globs or ())
        return any(fnmatchcase(f"/{name}", f"*/{glob.lstrip('/').replace('**/', '*')}") for glob in globs)

    def is_table(self, name: str) -> bool:
        return name.lower().endswith(_SUFFIXES) or self.is_named(name)

    def counts(self, name: str) -> bool:
        return name in self._tables and self._tables[name].counts

    def take(self, record: Record) -> None:
        """Take a row: its `file`, `values` and `t`, and perhaps `text`, `blanks`, `whole` and `anew`."""
        table = self._tables.setdefault(record["file"], _Table(record["file"]))
        table.held.append(record)
        table.counts = table.counts or self._shows_metrics(record, alone=False)
        if table.counts:
            self._release(table)

    def give_up(self, name: str) -> None:
        self._tables.pop(name, None)

    def close(self, finished: bool) -> None:
        try:
            for table in self._tables.values():
                if (
                    not table.counts
                    and len(table.held) == 1
                    and self._shows_metrics(table.held[0], alone=True)
                ):
                    table.counts = True
                    self._release(table)
            for writer, gaps in self._gaps.items() if finished else ():
                overdue = gaps.overdue()
                row = {
                    n: one for n, one in overdue.items() if names.counter_kind(n) or (writer, n) in self._own
                }
                if not all(map(names.counter_kind, row)):
                    self._log.add(row, position(row), writer)
            # An attempt that found its work done leaves the files, and so their metrics, as they were.
            if finished and self._told_to_resume and not self._log.tags:
                self._log.keep_earlier()
        finally:
            self._log.close()

    def _shows_metrics(self, record: Record, alone: bool) -> bool:
        """Return whether this row shows that its file holds metrics, and not predictions, data or settings."""
        if self._globs is not None:
            return self.is_named(record["file"])
        values, path = record["values"], PurePosixPath(record["file"])
        title = names.words(path.name)
        if title & _NOT_METRICS or len(values) > _MOST_NUMBERS or _SNAPSHOT.search(record["file"]):
            return False
        own = [name for name, value in values.items() if (name, value) not in self._echoes]
        results = [name for name in own if names.is_result(name) or name == self._metric]
        says_so = bool(own and title & {"metrics", "results"})
        is_held_out = any(names.split_rank(name) > 0 for name in results)
        if alone or record.get("whole"):
            # One such name among many others is chance, as with the features f0, f1 and f2.
            unknown = [name for name in own if name not in results and not names.is_bookkeeping(name)]
            return says_so or is_held_out or self._metric in results or len(results) >= max(1, len(unknown))
        if any(name.lower() in _OF_A_SAMPLE for name in values):
            return False
        return bool((results or says_so) and position(values)) or (is_held_out and not record.get("text"))

    def _release(self, table: _Table) -> None:
        """Write a table's new rows, unless they are a copy of another's, as each checkpoint may hold one."""
        if not table.writer:
            first = [] if table.held[0].get("whole") else [_key(table.held[0]["values"])]
            others = (one.writer for one in self._tables.values() if one.writer and first)
            table.writer = next((one for one in others if one.keys[:1] == first), _Writer(table.name))
        writer, is_copy = table.writer, table.writer.name != table.name
        for record in table.held[table.taken if is_copy else 0 :]:
            key = _key(record["values"])
            if writer.keys[table.taken : table.taken + 1] != [key]:
                if is_copy and table.taken < len(writer.keys):
                    table.writer, table.taken = _Writer(table.name), 0
                    return self._release(table)
                writer.keys.append(key)
                self._write(writer.name, record)
            table.taken += 1
        if not is_copy:
            table.held = []
        return None

    def _write(self, writer: str, record: Record) -> None:
        values: Values = dict(record["values"])
        if "fold" in values:
            writer = f"{writer}/fold{values.pop('fold'):g}"
        at, whole = position(values), bool(record.get("whole"))
        self._gaps[writer].take(dict(values), bool(record.get("blanks")))
        for name, value in list(values.items()):
            first, latest = self._latest.get(name, (writer, None))
            # A summary often repeats the config, or the last row of another file.
            is_repeat = whole and first != writer and latest == value and (writer, name) not in self._own
            if is_repeat or ((name, value) in self._echoes and latest is None):
                del values[name]
            else:
                self._latest[name] = writer, value
                self._own.add((writer, name))
        if not all(map(names.counter_kind, values)):
            self._log.add(
                values, at, writer, record["t"], whole, goes_on=not record.get("anew"), file=record["file"]
            )


def _key(values: Values) -> int:
    """Return what two spellings of a row have in common. A rewritten file's last digits may differ."""
    return hash(frozenset((name, f"{value:.12g}") for name, value in values.items()))


class _Followed:
    """Returns each of a file's rows once, however often the file is rewritten."""

    def __init__(self, path: Path, name: str) -> None:
        self.name, self.file = name, TableFile(path, name)
        self.anew = False  # it has replaced what an earlier attempt wrote
        self.stale: tuple[int, int] | None = None  # its stamp, as that attempt left it
        self.unused, self._t = 0, 0.0
        self._given: Counter[int] = Counter()
        self._met: Counter[int] = Counter()  # in its present content
        self._theirs: set[int] = set()

    def exclude(self, theirs: list[TableRow], ours: list[TableRow]) -> None:
        self._theirs |= set(_marks(theirs)) - set(_marks(ours))

    def skip(self) -> None:
        """Pass over what an earlier attempt wrote."""
        self.file.skip()
        self.stale = self.file.stamp

    def times(self, count: int, now: float) -> list[float]:
        """Return times for rows that arrive together: they are spread over the time since the row before them."""
        since, self._t = self._t, now if count else self._t
        return [round(since + (now - since) * (at + 1) / count, 4) for at in range(count)]

    def new(self, rows: list[TableRow], is_start: bool) -> Iterator[TableRow]:
        if is_start:
            self._met, self.anew = Counter(), self.stale is not None
        for row in rows:
            if row.whole:
                own = {name: one for name, one in row.values.items() if _key({name: one}) not in self._theirs}
                is_new = _key(own) not in self._given
                self._given = Counter([_key(own)])
                if (own or row.has_blanks) and is_new:
                    yield replace(row, values=own)
            elif (key := _key(row.values)) not in self._theirs:
                self._met[key] += 1
                if self._met[key] > self._given[key]:
                    self._given[key] += 1
                    yield row


def _marks(rows: list[TableRow]) -> Iterator[int]:
    for row in rows:
        yield _key(row.values)
        yield from (_key({name: value}) for name, value in row.values.items() if row.whole)


class TableFiles:
    """Follows the tables in `run_dir`, and the copies that trial/table_copies.py makes of those elsewhere."""

    def __init__(self, subject: Subject, run_dir: Path | None) -> None:
        self._subject, self._run_dir = subject, run_dir
        self._metrics = FileMetrics(subject)
        self._followed: dict[str, _Followed] = {}
        self._ignored: set[str] = set()
        self._unused = 0
        self._kept: Appender | None = None
        self._announced: Follower | None = None
        self._root = ""

    def follow(self, copies: Path, root: str) -> None:
        """Get ready for an attempt that is about to start, and whose copies will be in this folder."""
        copies.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._announced, self._root = Follower(copies / "index"), os.path.realpath(root) + os.sep
        self._find()
        for followed in self._followed.values():
            followed.skip()

    def replay(self, lineage: Sequence[AttemptDir]) -> None:
        """Take the rows that the last of these attempts kept. Only files that none of them kept whole are read."""
        cut = {line["file"] for one in lineage for _, line in lines_with("cut", one.file_rows, 0, None)}
        for attempt in lineage:
            for _, record in lines_with("values", attempt.file_rows, 0, None):
                if record["file"] not in cut:
                    self._ignored.add(record["file"])
                    if attempt is lineage[-1]:
                        self._metrics.take(record)

    def poll(self) -> None:
        self._read(to_the_end=False, finished=False)

    def close(self, finished: bool) -> None:
        try:
            self._read(to_the_end=True, finished=finished)
            self._metrics.close(finished)
        finally:
            if self._kept:
                self._kept.close()
            if self._announced:
                shutil.rmtree(self._announced.path.parent, ignore_errors=True)

    def _find(self) -> None:
        found = list(self._walk(self._run_dir, "")) if self._run_dir else []
        for line in self._announced.read() if self._announced else ():
            assert self._announced
            name = line["path"].removeprefix(self._root)
            if not any(map(_is_others, PurePosixPath(name).parts)) or self._metrics.is_named(name):
                found.append((self._announced.path.with_name(line["copy"]), os.path.join(".", name)))
        for path, name in found:
            has_room = len(self._followed) < _MOST_FILES or self._metrics.is_named(name)
            if name not in self._followed and name not in self._ignored and has_room:
                self._followed[name] = _Followed(path, name)

    def _walk(self, folder: Path, prefix: str) -> Iterator[tuple[Path, str]]:
        """Yield the tables under a folder, with their names. What a link leads to is not the run's own."""
        try:
            with os.scandir(folder) as listing:
                entries = sorted(islice(listing, _MOST_ENTRIES), key=lambda one: (len(one.name), one.name))
        except OSError:
            return
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                if not _is_others(entry.name):
                    yield from self._walk(Path(entry.path), f"{prefix}{entry.name}/")
            elif self._metrics.is_table(prefix + entry.name) and entry.is_file(follow_symlinks=False):
                yield Path(entry.path), prefix + entry.name

    def _read(self, to_the_end: bool, finished: bool) -> None:
        self._find()
        summaries: list[tuple[_Followed, TableRow]] = []
        for followed in self._followed.values():
            file = followed.file
            stamp = file.current_stamp()
            if stamp in (None, followed.stale) or (stamp == file.stamp and not (finished and file.is_torn)):
                continue
            while followed.name not in self._ignored:
                rows = list(self._own_rows(followed, finished))
                for row, t in zip(rows, followed.times(len(rows), self._subject.clock()), strict=True):
                    if row.whole:
                        summaries.append((followed, row))
                    else:
                        self._take(followed, row, t)
                if file.stamp or not to_the_end:
                    break
        for followed, row in summaries:  # last, as they may repeat the others
            self._take(followed, row, self._subject.clock())

    def _own_rows(self, followed: _Followed, finished: bool) -> Iterator[TableRow]:
        rows, is_start = followed.file.read(finished)
        path = followed.file.path
        # These are written before the file is, so they are looked for after it has been read.
        for theirs in path.parent.glob(f"{path.name}.*.theirs") if _is_outside(followed.name) else ():
            versions = [theirs, theirs.with_suffix(".ours")]
            followed.exclude(*(TableFile(one, followed.name).read_all() for one in versions))
            for one in versions:
                one.unlink(missing_ok=True)
        return followed.new(rows, is_start)

    def _take(self, followed: _Followed, row: TableRow, t: float) -> None:
        name = followed.name
        if name in self._ignored:
            return
        marks = {"text": row.has_text, "whole": row.whole, "anew": followed.anew and not row.whole}
        marks["blanks"] = row.has_blanks
        record = {"t": t, "file": name, "values": row.values}
        record |= {mark: True for mark, holds in marks.items() if holds}
        if self._subject.has_secret(json.dumps(record).encode()):
            return
        self._metrics.take(record)
        if not self._metrics.counts(name):
            followed.unused, self._unused = followed.unused + 1, self._unused + 1
            is_long = followed.unused > (_MOST_UNUSED if self._unused < _MOST_UNUSED_IN_ALL else 10)
            if is_long or len(row.values) > _MOST_NUMBERS:
                self._ignored.add(name)
                self._metrics.give_up(name)
                record = {"t": record["t"], "file": name, "cut": True}
                if _is_outside(name):
                    followed.file.path.with_suffix(".unwanted").touch()
        if self._announced:
            self._kept = self._kept or Appender(self._subject.attempt.file_rows)
            self._kept.append(record)


def _is_outside(name: str) -> bool:
    """Return whether a file lies outside `run_dir`. Its name then starts with `./` for the project, or with `/`."""
    return name.startswith(("./", "/"))


def _is_others(folder: str) -> bool:
    return folder.startswith(".") or folder in _OTHERS_FOLDERS or bool(_TEMPORARY.fullmatch(folder))
