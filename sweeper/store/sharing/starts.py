"""Saves what one `sweeper run` gives all the workers that it starts, however much later they begin."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from sweeper.errors import SweeperError
from sweeper.store import steering
from sweeper.store.folder import STARTS, Folder, start_name
from sweeper.store.journal import History, Session
from sweeper.store.steering import Steering
from sweeper.store.storage import Disk
from sweeper.waiting import wait_until

_PATIENCE_S = 90.0  # NFS may show a folder as it was a minute ago


@dataclass(frozen=True)
class SweepStart:
    name: str
    code: str | None  # the digest of the frozen code
    requests: list[str]  # those made before it. A later `stop` ends it, and a later `redo` waits for the next

    def is_stopped(self, requests: Steering) -> bool:
        return not requests.sweep_stops.keys() <= set(self.requests)


def new(history: History, code: str | None) -> SweepStart:
    """Return a start. Commands that are typed at once on several machines get the same one."""
    requests = sorted(history.steering.names)
    over = sorted(name for name, session in history.sessions.items() if session.outcome)
    return SweepStart(hashlib.sha256(repr((code, requests, over)).encode()).hexdigest()[:12], code, requests)


def of_lone(history: History, session: Session) -> SweepStart:
    """Return the start of a controller that began alone, which its workers come to share."""
    origin = session.continues or session.name
    return SweepStart(origin, session.code, history.steering.made_before(origin))


def save(folder: Folder, start: SweepStart) -> None:
    """Save a start. From then on every controller of the folder claims its runs."""
    Disk(folder.path).create(start_name(start.name), vars(start) | {"retry": {}})  # the format requires it
    folder.share()


def read(folder: Folder, name: str) -> SweepStart | None:
    record = Disk(folder.path).read(start_name(name))
    if record is None:
        return None
    code, requests = record.get("code"), record.get("requests")
    whole = isinstance(requests, list) and all(isinstance(one, str) for one in requests)
    if not whole or not isinstance(code, str | None):
        raise SweeperError(
            f"{folder.path / start_name(name)} is damaged. Delete it, and run the sweep again."
        )
    return SweepStart(name, code, record["requests"])


def stops_in_force(history: History) -> list[str]:
    """Return the names of the requests to stop the whole sweep after which nobody has started it again."""
    folder, stops = history.folder, history.steering.sweep_stops
    saved = (read(folder, Path(name).stem) for name in Disk(folder.path).list(STARTS))
    overruled = {name for start in saved if start for name in start.requests}
    return [
        name for name, known in stops.items() if name not in overruled and set(history.unshared) <= set(known)
    ]


def load(folder: Folder, name: str) -> SweepStart:
    """Return a start once it and its requests can be seen from this machine."""
    if not (start := wait_until(lambda: read(folder, name), _PATIENCE_S)):
        raise SweeperError(
            f"There is no {folder.path / start_name(name)}. Does this machine share that disk?"
        )
    wait_until(lambda: set(start.requests) <= {path.stem for path in steering.paths(folder)}, _PATIENCE_S)
    return start
