"""Writes and reads the user's requests to stop the sweep or some runs, to set their results aside, or to retry.

A request is a file that is written once. Every reader applies it, so it holds whether or not a controller is running,
and in every copy of the folder that has the file.
"""

import os
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal, get_args

from sweeper.errors import SweeperError
from sweeper.model import State
from sweeper.store.folder import Folder, next_name, numbered, shown
from sweeper.store.jsonl import Record, read_json

if TYPE_CHECKING:
    from sweeper.store.remaining import Remaining
    from sweeper.store.results import Results

Kind = Literal["stop", "redo", "retry", "stop_sweep"]


@dataclass(frozen=True)
class Redo:
    """Sets aside what some runs did in the sessions that the folder had when it was asked for."""

    name: str
    sessions: frozenset[str]  # the random part of each name, which the names of its attempts end in too

    def covers(self, name: str) -> bool:
        """Say whether a session, or an attempt, of this name is among those set aside."""
        return name.partition("-")[2] in self.sessions


class Steering:
    """Holds what all the requests of a folder add up to. `refresh` reads only the new ones."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self.names: set[str] = set()
        self.stopped: set[str] = set()  # run ids
        self.redos: dict[str, list[Redo]] = {}  # by run id, oldest first
        self.sweep_stops: dict[str, list[str]] = {}  # by name: the sessions that each knew of
        self.retries: set[tuple[str, str]] = set()  # run ids, each with the attempt that had failed
        self._records: dict[str, Record] = {}
        self.refresh()

    def refresh(self) -> bool:
        """Read the new requests, and return whether there were any."""
        if not (new := [path for path in paths(self._folder) if path.stem not in self.names]):
            return False
        self.add({path.stem: _read(path) for path in new})
        return True

    def add(self, records: dict[str, Record]) -> None:
        self._records |= records
        self.names, self.stopped, self.redos = set(self._records), set(), {}
        for name, record in sorted(self._records.items()):  # a copy may get them in any order
            if record["kind"] == "stop":
                self.stopped.update(record["runs"])
            elif record["kind"] == "stop_sweep":
                self.sweep_stops[name] = record["sessions"]
            elif record["kind"] == "retry":
                self.retries.update(record["attempts"].items())
            elif record["kind"] == "redo":
                redo = Redo(name, frozenset(one.partition("-")[2] for one in record["sessions"]))
                self.stopped.difference_update(record["runs"])
                for run_id in record["runs"]:
                    self.redos.setdefault(run_id, []).append(redo)

    @property
    def paths(self) -> list[Path]:
        return [self._folder.request(name) for name in sorted(self.names)]

    def made_before(self, session: str) -> list[str]:
        """Return the names of the requests that knew nothing of a session."""
        return sorted(name for name, one in self._records.items() if session not in one.get("sessions", ()))

    def sets_aside(self, run_id: str, name: str) -> bool:
        """Say whether what a run did in the session or the attempt of this name has been set aside."""
        return run_id in self.redos and any(redo.covers(name) for redo in self.redos[run_id])

    def put_away(self, run_id: str) -> None:
        """Move the folder of a run that was set aside, and has had no attempt since, out of the next one's way."""
        if run_id not in self.redos or not self._folder.run(run_id).exists():
            return
        target = self._folder.set_aside(self.redos[run_id][-1].name) / run_id
        if target.exists():  # a copy that was under way has brought some of it back
            target = target.with_name(f"{run_id}-{os.urandom(3).hex()}")
        target.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileNotFoundError):  # the controller and the command may both be at it
            os.rename(self._folder.run(run_id), target)


def paths(folder: Folder) -> list[Path]:
    return numbered(folder.requests, ".json")


def draft(folder: Folder, kind: Kind, run_ids: Iterable[str], sessions: Iterable[str]) -> tuple[Path, Record]:
    """Return the path and the content of a new request."""
    record = {"kind": kind, "t": time.time(), "runs": list(run_ids), "sessions": sorted(sessions)}
    return folder.request(next_name(paths(folder))), record


def draft_retry(results: "Results", left: "Remaining | None" = None) -> tuple[Path, Record] | None:
    """Return a request that gives the failed runs their retries again, or None if none of them is to run.

    For a sweep that the folder has yet to save, pass its `remaining(..., retry_failed=True)` as `left`.
    """
    to_do = (left or results.remaining(retry_failed=True)).to_do
    if not (failed := {run.id: run.attempts[-1].name for run in to_do if run.state is State.FAILED}):
        return None
    path, record = draft(results.folder, "retry", failed, results.history.sessions)
    return path, record | {"attempts": failed}


def _read(path: Path) -> Record:
    """Return a request. A damaged one raises, since without it a result that was set aside would pass for current."""
    record = read_json(path) or {}
    lists = [record.get("runs"), record.get("sessions")] if record.get("kind") in get_args(Kind) else []
    if record.get("kind") == "retry":
        attempts = record.get("attempts")
        lists.append(list(attempts.values()) if isinstance(attempts, dict) else None)
    whole = all(isinstance(one, list) and all(isinstance(item, str) for item in one) for one in lists)
    if "kind" not in record or not whole:
        raise SweeperError(f"{shown(path)} is damaged. Delete it, and repeat the command that wrote it.")
    return record
