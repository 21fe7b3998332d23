"""Saves and loads each version of a sweep that was started. A controller needs nothing but the newest."""

import json
import os
from pathlib import Path

from sweeper.errors import SweeperError
from sweeper.model import Run, Sweep
from sweeper.store import schema
from sweeper.store.folder import Folder, next_name, numbered
from sweeper.store.jsonl import Record, read_json, write_json


def run_record(run: Run) -> Record:
    return {key: value for key, value in vars(run).items() if value is not None}


def save(folder: Folder, sweep: Sweep) -> None:
    if new := draft(folder, sweep):
        write_json(*new, durable=True)


def draft(folder: Folder, sweep: Sweep) -> tuple[Path, Record] | None:
    """Return the path and the content of the sweep's file, or None if it is the newest one already."""
    record = vars(sweep) | {
        "root": str(sweep.root),
        "root_from_folder": os.path.relpath(sweep.root.resolve(), folder.path.resolve()),
        "settings": sweep.settings.model_dump(mode="json"),
        "runs": [run_record(run) for run in sweep.runs],
    }
    if sweep.invocation:
        record["cwd_from_folder"] = os.path.relpath(sweep.invocation["cwd"], folder.path.resolve())
    existing = paths(folder)
    if existing and existing[-1].read_text() == json.dumps(record):
        return None
    return folder.grids / f"{next_name(existing)}.json", record


def paths(folder: Folder) -> list[Path]:
    return numbered(folder.grids, ".json")


def read(path: Path) -> Record:
    record = read_json(path)
    if record is None:
        raise SweeperError(f"{path} is damaged. Delete it and run the sweep again; no result is kept in it.")
    return record


def newest(folder: Folder) -> Record:
    existing = paths(folder)
    if not existing:
        raise SweeperError(f"{folder.path} was never started. Start it with: sweeper run CONFIG")
    return read(existing[-1])


def load(folder: Folder, path: Path | None = None) -> Sweep:
    """Return the newest sweep, or the one at `path`, as it was saved."""
    from sweeper.settings import Settings  # pydantic is slow to import, and readers do without it

    record = read(path) if path else newest(folder)
    values: Record = {name: tuple(one) if isinstance(one, list) else one for name, one in record.items()}
    values["root"] = Path(record["root"])
    values["settings"] = Settings.from_stored(record["settings"])
    values["runs"] = tuple(map(schema.run_from, record["runs"]))
    values["bench"] = record.get("bench") and schema.only(schema.BENCH, record["bench"])
    return schema.known(Sweep, values, schema.GRID)
