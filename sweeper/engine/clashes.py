"""Notices when several runs write the same file."""

import os
from itertools import pairwise
from pathlib import Path

from sweeper.model import ROOT, Run, Sweep
from sweeper.nested import flatten
from sweeper.store import jsonl
from sweeper.store.folder import AttemptDir

_MOST_FILES = 10_000
_FIX = "${sweeper:run_dir}"


class Clashes:
    def __init__(self, sweep: Sweep) -> None:
        self._root = sweep.root.resolve()
        self._writers: dict[str, Run] = {}  # the first, by path
        self._over = sweep.bench is not None  # a bench runs copies of one run

    def check(self, run: Run, attempt: AttemptDir) -> str | None:
        """Return a warning for the first file that this attempt and another run have both written."""
        for record in () if self._over else jsonl.read(attempt.written):
            if isinstance(path := record.get("path"), str):
                first = self._writers.setdefault(path, run)
                self._over = first.id != run.id or len(self._writers) > _MOST_FILES
                if first.id != run.id:
                    return (
                        f"Runs {first.label} and {run.label} both write {path}, so one overwrites the other's, "
                        f"and may read it back. {self.fix(run, self._root / path)}"
                    )
        return None

    def fix(self, run: Run, path: Path) -> str:
        """Name the argument that leads to the file, if there is one."""
        named = {key: value for key, value in flatten(run.config).items() if isinstance(value, str)}
        for before, word in pairwise(run.argv or ()):
            flag, _, value = word.rpartition("=")
            if flag or before.startswith("-"):
                named[flag or before] = value
        places = {
            (self._root / os.path.expanduser(value.replace(ROOT, "."))).resolve(): name
            for name, value in named.items()
            if value and "\0" not in value and len(value) < 256
        }
        for place in (path, *path.parents):
            if place in places and place != self._root:
                return f"Set {places[place]} to {_FIX}{f'/{path.name}' if place == path else ''}."
        return f"Give the program {_FIX} as its output folder, or have it write under sweeper.run_dir()."
