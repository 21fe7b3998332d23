"""Saves what one `sweeper run` gives all the workers that it starts, however much later they begin."""

import hashlib
import time
from dataclasses import dataclass, field

from sweeper.errors import SweeperError
from sweeper.store import steering
from sweeper.store.folder import Folder, start_name
from sweeper.store.journal import History, Session
from sweeper.store.steering import Steering
from sweeper.store.storage import Disk

_PATIENCE_S = 90.0  # NFS may show a folder as it was a minute ago


@dataclass(frozen=True)
class Start:
    name: str
    code: str | None  # the digest of the frozen code
    requests: list[str]  # those made before it. A later `stop` ends it, and a later `redo` waits for the next
    retry: dict[str, str] = field(default_factory=dict)  # the failed attempts to try again, by run id

    def is_stopped(self, requests: Steering) -> bool:
        return not requests.sweep_stops.keys() <= set(self.requests)


def new(history: History, code: str | None, requests: list[str], retry: dict[str, str]) -> Start:
    """Return a start. Commands that are typed at once on several machines get the same one."""
    over = sorted(name for name, session in history.sessions.items() if session.outcome)
    name = hashlib.sha256(repr((code, requests, sorted(retry.items()), over)).encode()).hexdigest()[:12]
    return Start(name, code, requests, retry)


def of_lone(history: History, session: Session) -> Start:
    """Return the start of a controller that began alone, which its workers come to share."""
    origin = session.continues or session.name
    return Start(origin, session.code, history.steering.made_before(origin))


def save(folder: Folder, start: Start) -> None:
    """Save a start. From then on every controller of the folder claims its runs."""
    Disk(folder.path).create(start_name(start.name), vars(start))
    folder.share()


def read(folder: Folder, name: str) -> Start | None:
    record = Disk(folder.path).read(start_name(name))
    if record is None:
        return None
    code, requests, retry = (record.get(key) for key in ("code", "requests", "retry"))
    whole = isinstance(requests, list) and isinstance(retry, dict) and isinstance(code, str | None)
    if not whole or not all(isinstance(one, str) for one in (*record["requests"], *record["retry"].values())):
        raise SweeperError(
            f"{folder.path / start_name(name)} is damaged. Delete it, and run the sweep again."
        )
    return Start(name, code, record["requests"], record["retry"])


def load(folder: Folder, name: str) -> Start:
    """Return a start once it and its requests can be seen from this machine."""
    give_up = time.monotonic() + _PATIENCE_S
    while True:
        start, late = read(folder, name), time.monotonic() > give_up
        if start and (late or set(start.requests) <= {path.stem for path in steering.paths(folder)}):
            return start
        if late:
            raise SweeperError(
                f"There is no {folder.path / start_name(name)}. Does this machine share that disk?"
            )
        time.sleep(0.2)
