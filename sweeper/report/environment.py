"""Reads what each attempt ran on: code, packages, GPU and driver. Any of it may be missing from the folder."""

import json
from collections import Counter
from dataclasses import dataclass

from sweeper.model import State
from sweeper.project import code_version
from sweeper.store.jsonl import Record, read_json
from sweeper.store.results import Results


@dataclass(frozen=True)
class Environments:
    attempts: list[Record]  # `code` and `packages` are keys of the next two
    code: dict[str, Record]
    packages: dict[str, Record]
    runs_by_code: Counter[str]  # how many runs have results that each version of the code had a part in

    @property
    def mixed(self) -> bool:
        return code_version.are_mixed([self.code[digest] for digest in self.runs_by_code])

    def changed_files(self) -> list[str]:
        """Return the files that differ between the versions of the code."""
        return code_version.changed_files(self.code[digest] for digest in self.runs_by_code)

    def json(self) -> bytes:
        whole = {"attempts": self.attempts, "code": self.code, "packages": self.packages}
        return json.dumps(whole, indent=1).encode()


def read_environments(results: Results) -> Environments:
    attempts: list[Record] = []
    runs_by_code: Counter[str] = Counter()
    for run in results.runs:
        used = {}
        for attempt in run.attempts:
            record = {"run_id": run.id, "attempt": attempt.name, "code": attempt.code}
            record |= read_json(results.attempt_dir(attempt).environment) or {}
            attempts.append(record)
            # Code that crashed before it saved anything, and was then fixed, shaped no result.
            kept = attempt.kept_s or attempt.state in (State.DONE, State.PRUNED, State.RUNNING)
            if record["code"] and kept:
                used[record["code"]] = 1
        runs_by_code.update(used)
    code, packages = (
        {
            digest: read_json(path(digest)) or {}
            for digest in dict.fromkeys(a.get(kind) for a in attempts)
            if digest
        }
        for kind, path in (("code", results.folder.code), ("packages", results.folder.packages))
    )
    return Environments(attempts, code, packages, runs_by_code)
