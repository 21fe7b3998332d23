"""Tells which runs got different code. Two runs differ only in a file that both of them used."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from sweeper.model import State
from sweeper.store.folder import Folder
from sweeper.store.journal import Attempt
from sweeper.store.jsonl import read_json

MISSING = "missing"  # the hash of a file that was not there
Pairs = frozenset[tuple[str, str]]  # files' names, each with a hash that it had


@dataclass(frozen=True, eq=False)
class Version:
    """Holds the files that an attempt used."""

    files: Pairs
    own: frozenset[str] = frozenset()  # those that changed while its own programs were at work
    wrote: frozenset[str] = frozenset()


class Versions:
    """Reads the versions that a folder has stored, each of them once."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._known: dict[str, Version] = {}

    def of(self, attempts: Sequence[Attempt]) -> list[tuple[float, Version]]:
        """Return the start and the version of each attempt that had a part in a run's result.

        One that was not observed, as under earlier releases, is taken to have used the whole project.
        """
        digests = ((one.started, one.used or one.code) for one in contributing(attempts))
        return [(started, self.read(digest)) for started, digest in digests if digest]

    def read(self, digest: str) -> Version:
        if digest not in self._known:
            record = read_json(self._folder.code(digest))
            if record is None:  # lost, or still on its way here
                return Version(frozenset([("code that has no record", digest)]))
            pairs = [(name, one) for name, hashes in record.get("used", {}).items() for one in hashes]
            pairs += (record.get("files", {}) | record.get("inputs", {})).items()
            own, wrote = (frozenset(record.get(key, ())) for key in ("own", "wrote"))
            self._known[digest] = Version(frozenset(pairs), own, wrote)
        return self._known[digest]


def contributing(attempts: Sequence[Attempt]) -> list[Attempt]:
    """Return a run's last attempt, and the earlier ones whose work it may have taken over."""
    found: list[Attempt] = []
    for attempt in reversed(attempts):
        worked = attempt.state in (State.DONE, State.PRUNED) or attempt.kept_s
        worked = worked or (attempt.resumed is not None and attempt.step is not None)
        if worked or not found:
            found.append(attempt)
        if worked and attempt.resumed is False:
            break
    return found[::-1]


@dataclass(frozen=True)
class Differences:
    """Says how the code of some runs differs."""

    inputs: frozenset[str] = frozenset()  # every file that counts as their code
    newest: Mapping[str, str] = field(default_factory=dict)  # the last hash of each file that differs
    by_run: Mapping[str, Pairs] = field(default_factory=dict)  # what each run had of those files

    @property
    def files(self) -> list[str]:
        return sorted(self.newest)

    def is_older(self, run_id: str) -> bool:
        return any(self.newest[name] != digest for name, digest in self.by_run.get(run_id, ()))

    def agree(self, run_ids: Iterable[str]) -> bool:
        """Say whether these runs all had the same version of each file."""
        pairs = {pair for run_id in run_ids for pair in self.by_run.get(run_id, ())}
        return len(pairs) == len(dict(pairs))


def differences(runs: Mapping[str, Sequence[tuple[float, Version]]]) -> Differences:
    """Compare runs, given by id as `Versions.of` returns them.

    A file is no code if a run wrote it, or if every run that read it had had it made by its own programs.
    """
    last_used: dict[Version, float] = {}
    for started, version in (one for used in runs.values() for one in used):
        last_used[version] = max(started, last_used.get(version, started))
    hashes: defaultdict[str, dict[str, float]] = defaultdict(dict)
    inputs: set[str] = set()
    for version in sorted(last_used, key=last_used.__getitem__):
        for name, digest in version.files:
            hashes[name][digest] = last_used[version]
        inputs.update(name for name, _ in version.files if name not in version.own)
    inputs.difference_update(*(version.wrote for version in last_used))
    newest = {
        name: max(hashes[name], key=lambda digest: (hashes[name][digest], digest))
        for name in inputs
        if len(hashes[name]) > 1
    }
    if not newest:
        return Differences(frozenset(inputs))
    parts = {version: {pair for pair in version.files if pair[0] in newest} for version in last_used}
    by_run = {
        run_id: frozenset(pair for _, version in used for pair in parts[version])
        for run_id, used in runs.items()
    }
    return Differences(frozenset(inputs), newest, by_run)
