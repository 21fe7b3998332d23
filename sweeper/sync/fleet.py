"""Carries files among the machines of a fleet and the laptop, through the fleet's part of the bucket.

Each writer has a copy and an index of its own there, so no object has two writers. A machine that was taken for
dead can then overwrite nothing of its successor's. The index ranks its attempts, and a reader takes a run's own
files from the highest.

Under `PATH/NAME-SALT/fleet-START/` lie `copies/LEASE/` and `copies/laptop/`, their lists as gzipped JSON in
`indexes/`, the `claims/`, and the heartbeats in `journal/`. Among the claims, `funds` is the table of money, and
`roster` the order in which the machines chose to leave.
"""

import gzip
import json
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple

from filelock import FileLock

from sweeper.model import State
from sweeper.store import cleaned, grids, leases
from sweeper.store.folder import Folder
from sweeper.store.funds import Funds
from sweeper.store.journal import Attempt, History
from sweeper.store.jsonl import write_json
from sweeper.store.remote.job import LAPTOP
from sweeper.store.remote.lease import FleetTerms, Lease
from sweeper.sync import bucket, mirror
from sweeper.sync.bucket import Bucket, Copy
from sweeper.sync.bucket_storage import BucketStorage
from sweeper.sync.mirror import Changes, Index, Stamp
from sweeper.waiting import retry

_ROUNDS_IN_TIMEOUT, _ROUNDS_FOR_LOGS = 4, 2


class _Turn(NamedTuple):
    """Ranks a machine's last attempt at a run among those of the other machines."""

    redos: int
    number: int
    is_over: bool

    @classmethod
    def of(cls, attempt: Attempt, history: History) -> "_Turn":
        redos = (
            len(history.steering.redos.get(attempt.run_id, ())) if attempt.redos is None else attempt.redos
        )
        return cls(
            redos, int(attempt.name.partition("-")[0]), attempt.state not in (State.RUNNING, State.WAITING)
        )


class _Listing(NamedTuple):
    copy: Copy
    turns: dict[str, _Turn]  # by run id

    @property
    def files(self) -> Index:
        return self.copy.files


class FleetBucket:
    """Reads and writes a fleet's files in the bucket, for one copy of the sweep folder, with a client of its own."""

    def __init__(self, url: str, folder: Folder, fleet: FleetTerms) -> None:
        self.url, self.folder, self.fleet = url, folder, fleet
        self.client = bucket.connect(url, folder, f"fleet-{fleet.start}")
        self._listings: dict[str, tuple[str | None, _Listing]] = {}  # by writer, each with its version

    @classmethod
    def of(cls, lease: Lease) -> "FleetBucket":
        assert lease.fleet
        return cls(lease.results, lease.folder, lease.fleet)

    def storage(self, **patience: Any) -> BucketStorage:
        return BucketStorage(self.client, **patience)

    def funds(self, patience_s: float = 0.0) -> Funds:
        return Funds(self.storage(patience_s=patience_s), self.fleet.usd)

    def note_funds(self, funds: Funds) -> None:
        """Keep a copy of the funds in the folder, from which readers know how long each lease can have billed."""
        before = time.time()
        write_json(self.folder.funds(self.fleet.start), {"t": before, "held": funds.held()})

    def listing(self, writer: str, version: str | None = None) -> _Listing:
        """Return a writer's index. One whose `version` has been read before takes no request."""
        if version is None or writer not in self._listings or self._listings[writer][0] != version:
            listed = json.loads(gzip.decompress(self.client.read(f"indexes/{writer}")))
            turns = {run_id: _Turn(*turn) for run_id, turn in listed["turns"].items()}
            self._listings[writer] = version, _Listing(Copy.parse(_under(writer), listed["files"]), turns)
        return self._listings[writer][1]

    def publish(self, names: Iterable[str] = ()) -> None:
        """Send the laptop's requests, grids and lease journals to the machines, along with these other files."""
        path, ours = self.folder.path, leases.of_fleet(self.folder, self.fleet)
        parts = [self.folder.requests, self.folder.grids, *(self.folder.lease(one.id) for one in ours)]
        leases.user_dir().mkdir(mode=0o700, exist_ok=True)
        with FileLock(leases.user_dir() / "publish.lock"):  # its index has one writer at a time
            copy = _WriterCopy(self, LAPTOP)
            files = mirror.stamps(path, *names, *(str(part.relative_to(path)) for part in parts))
            due = {name: one for name, one in files.items() if mirror.differs(name, one, copy.have())}
            if runs := set(filter(None, map(mirror.run_of, due))):
                history = History(self.folder)
                turns = {run_id: _Turn.of(history.attempts[run_id][-1], history) for run_id in runs}
                copy.turns |= {run_id: turn._replace(is_over=False) for run_id, turn in turns.items()}
            if due:
                copy.push(Changes(due, []))

    def pull(self, history: History, reader: str, wanted: Callable[[str], bool] = lambda name: True) -> None:
        """Download the `wanted` files that the other writers have, and this folder lacks."""

        def once() -> None:
            versions = {name: one for name, one in self.client.versions("indexes").items() if name != reader}
            with ThreadPoolExecutor(bucket.AT_ONCE) as pool:
                listings = dict(
                    zip(versions, pool.map(self.listing, versions, versions.values()), strict=True)
                )
            history.refresh(heartbeats=False)
            changes, writers = _choose(listings, history, wanted)
            bucket.download(self.client, self.folder, changes, lambda name: listings[writers[name]].copy)

        retry(once, FileNotFoundError, pauses_s=(0, 0))  # a newer checkpoint may have just taken one's place


def _under(writer: str) -> str:
    return f"copies/{writer}/"


def _choose(
    listings: dict[str, _Listing], history: History, wanted: Callable[[str], bool]
) -> tuple[Changes, dict[str, str]]:
    """Return what to download and delete, and the writer to take each file from."""
    folder, steering = history.folder, history.steering
    chosen: dict[str, str] = {}
    moving: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))  # by run id and writer
    for writer, listing in listings.items():
        for name in filter(wanted, listing.files):
            if not (mirror.is_inside if writer == LAPTOP else mirror.is_mirrored)(name):
                continue
            if mirror.is_set_aside(name, steering, lambda run_id: False):
                continue
            if mirror.moves_with_run(name):
                moving[mirror.run_of(name) or ""][writer].append(name)
            else:
                chosen.setdefault(name, writer)
    superseded: set[str] = set()
    ahead = {run_id for run_id in moving if _is_ahead(run_id, listings, history)}
    for run_id, by_writer in moving.items():
        holders = _holders(run_id, listings, history)
        own = {name: writer for writer in holders for name in by_writer[writer]}
        if holders and listings[holders[-1]].turns[run_id].is_over and run_id not in ahead:
            own = dict.fromkeys(by_writer[holders[-1]], holders[-1])
            superseded |= {name for writer in holders for name in by_writer[writer]} - own.keys()
            if any(map(mirror.checkpoint_of, own)):
                superseded |= {
                    *filter(mirror.checkpoint_of, mirror.index(folder, folder.run(run_id)))
                } - own.keys()
        chosen |= own
    have = {name: Stamp(*stamp) for name, stamp in cleaned.deleted(folder).items()}
    have |= mirror.stamps(folder.path, *chosen) if chosen else {}

    def is_due(name: str, stamp: Stamp) -> bool:
        is_newer = name not in have or stamp.changed_ms > have[name].changed_ms
        outranks = mirror.moves_with_run(name) and mirror.run_of(name) not in ahead
        return mirror.differs(name, stamp, have) and (is_newer or outranks or mirror.is_log(name))

    files = {name: listings[writer].files[name] for name, writer in chosen.items()}
    return Changes(
        {name: one for name, one in files.items() if is_due(name, one)}, sorted(superseded)
    ), chosen


def _is_ahead(run_id: str, listings: dict[str, _Listing], history: History) -> bool:
    """Say whether this folder has had more from a run's last machine, over SSH, than that machine has uploaded."""
    for attempt in history.attempts.get(run_id, [])[-1:]:
        name = history.folder.journal(attempt.session).relative_to(history.folder.path).as_posix()
        listing = listings.get(history.sessions[attempt.session].lease or "")
        if listing and (ours := mirror.stamps(history.folder.path, name).get(name)):
            return mirror.differs(name, ours, listing.files)
    return False


def _holders(run_id: str, listings: dict[str, _Listing], history: History) -> list[str]:
    """Return the writers that have a run's own files, oldest first, less those whose files this folder has outgrown."""
    here = history.attempts.get(run_id, [])
    least = _Turn(len(history.steering.redos.get(run_id, ())), 0, False)
    turns = {writer: one.turns[run_id] for writer, one in listings.items() if run_id in one.turns}
    for attempt in here:
        # The files of an attempt at another machine of the fleet are here only if they were downloaded.
        if history.sessions[attempt.session].lease not in listings and attempt.session in history.begun:
            least = max(least, _Turn.of(attempt, history)._replace(is_over=False))
    return sorted((writer for writer, turn in turns.items() if turn >= least), key=turns.__getitem__)


class _WriterCopy(Bucket):
    tail_bytes = 4 << 10  # every other machine downloads the index

    def __init__(self, fleet_bucket: FleetBucket, writer: str) -> None:
        super().__init__(fleet_bucket.url, fleet_bucket.folder, fleet_bucket.client)
        self._bucket, self._writer = fleet_bucket, writer
        self.turns: dict[str, _Turn] = {}

    def _read_index(self) -> Copy:
        with suppress(FileNotFoundError):
            copy, turns = self._bucket.listing(self._writer)
            self.turns = turns | self.turns
            return copy
        return Copy(_under(self._writer))

    def _write_index(self, copy: Copy) -> None:
        listed = json.dumps({"files": copy.listed(), "turns": self.turns}).encode()
        self._client.write(f"indexes/{self._writer}", gzip.compress(listed))


class MachineCopy(_WriterCopy):
    """Is the destination of one machine's results. `history` is the one by which its uploads are chosen."""

    def __init__(self, lease: Lease, history: History) -> None:
        super().__init__(FleetBucket.of(lease), lease.id)
        self._history = history
        self.every_s = timeout_s(lease.folder) / _ROUNDS_IN_TIMEOUT
        self._logs_at = 0.0

    def thinned(self, changes: Changes) -> Changes:
        """Leave the running runs' files out of every other round. Nobody waits for them."""
        if time.time() >= self._logs_at:
            self._logs_at = time.time() + (_ROUNDS_FOR_LOGS - 0.5) * self.every_s
            return changes
        running = mirror.running(self._history, self._writer)
        files = {name: stamp for name, stamp in changes.files.items() if mirror.run_of(name) not in running}
        return Changes(files, changes.gone)

    def push(self, changes: Changes, is_growing: Callable[[str], bool] = lambda name: False) -> None:
        history = self._history
        own = (one for one in history.all_attempts() if history.sessions[one.session].lease == self._writer)
        self.turns = {one.run_id: _Turn.of(one, history) for one in own}
        super().push(changes, is_growing)

    def pull(self) -> None:
        self._bucket.pull(self._history, LAPTOP)
        self._bucket.note_funds(self._bucket.funds())


def timeout_s(folder: Folder) -> float:
    """Return `sweeper.heartbeat_timeout`, which sets the pace of everything that a fleet's machines exchange."""
    return float(grids.newest(folder)["settings"]["heartbeat_timeout"].removesuffix("s"))
