"""Reads what each attempt ran on: code, packages, GPU and driver. Any of it may be missing from the folder."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from sweeper.report.ranking.source import code_differences
from sweeper.store.jsonl import Record, read_json
from sweeper.store.results import Results
from sweeper.store.versions import Differences


@dataclass(frozen=True)
class Environments:
    attempts: list[Record]  # `code` and `used` are keys of the next, and `packages` of the one after
    code: dict[str, Record]
    packages: dict[str, Record]
    differences: Differences  # between the runs' code

    @property
    def mixed(self) -> bool:
        return bool(self.differences.files)

    def json(self) -> bytes:
        whole = {"attempts": self.attempts, "code": self.code, "packages": self.packages}
        return json.dumps(whole, indent=1).encode()


def read_environments(results: Results) -> Environments:
    attempts: list[Record] = []
    for attempt in (one for run in results.runs for one in run.attempts):
        record = {
            "run_id": attempt.run_id,
            "attempt": attempt.name,
            "code": attempt.code,
            "used": attempt.used,
        }
        attempts.append(record | (read_json(results.attempt_dir(attempt).environment) or {}))

    def records(path: Callable[[str], Path], *keys: str) -> dict[str, Record]:
        digests = dict.fromkeys(attempt.get(key) for key in keys for attempt in attempts)
        return {digest: read_json(path(digest)) or {} for digest in digests if digest}

    code = records(results.folder.code, "code", "used")
    for version in code.values():
        version.pop("diff", None)  # the report is passed around, so it holds no source text
    return Environments(
        attempts, code, records(results.folder.packages, "packages"), code_differences(results)
    )
