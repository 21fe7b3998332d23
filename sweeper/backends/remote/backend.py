"""Refreshes, pulls, steers and ends a sweep whose machines have disks of their own."""

import json
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, Generic
from urllib.parse import urlsplit

from sweeper.backends.base import Backend, Job, Phase
from sweeper.backends.remote import follow, node_paths
from sweeper.backends.remote.connection import Unreachable
from sweeper.backends.remote.provider import J, Provider
from sweeper.backends.remote.slots import Slot
from sweeper.errors import SweeperError, Unfinished
from sweeper.store import grids, leases
from sweeper.store.folder import Folder
from sweeper.store.journal import Session
from sweeper.store.jsonl import Record
from sweeper.store.remote.job import LAPTOP, ReleaseReason, RemoteJob
from sweeper.store.results import Results
from sweeper.waiting import side_by_side


class RemoteBackend(Backend, Generic[J]):
    is_remote = True
    kind: type[J]  # its records among those in the folder's leases/

    @abstractmethod
    def provider(self, gives_up: bool = False) -> Provider[J]:
        """Return the provider. With `gives_up`, it may take a machine that does not answer for dead."""

    @abstractmethod
    def announce_release(self, lease: J) -> None: ...

    @abstractmethod
    def describe_open(self, lease: J) -> str:
        """Return a line that says what is still going on."""

    @abstractmethod
    def describe_ending(self, lease: J, save: bool) -> str: ...

    def if_it_is_down(self, lease: J) -> str:
        """Return advice for a machine that cannot be reached."""
        return ""

    def unsettled(self) -> list[J]:
        return [job for job in leases.unsettled(self.folder) if isinstance(job, self.kind)]

    def all_jobs(self) -> list[J]:
        return [job for job in leases.remote_jobs(self.folder) if isinstance(job, self.kind)]

    def place(self, lease: J) -> str:
        return lease.title

    def find(self) -> Job | None:
        if not (unsettled := self.unsettled()):
            return None
        return Job(Phase.ENDING if are_over(unsettled) else Phase.WORKING, self.place(unsettled[-1]))

    def wind_up(self, released: Sequence[J]) -> None:
        """Announce these leases, and write the report again now that the bill is known."""
        for lease in released:
            self.announce_release(lease)
        if any(lease.machine.heard for lease in released):
            self.write_report()

    def write_report(self) -> None:
        if grids.paths(self.folder):
            from sweeper.report.write import write_report

            write_report(Results(self.folder))

    def point_to_logs(self, lease: J, session: Session | None) -> None:
        if lease.reason != ReleaseReason.STOPPED and not (session and session.outcome):
            self.listener.say(f"The machine's logs, as far as they arrived, are in {self.folder.leases}.")

    def refresh(self, keep_up: bool = False) -> None:
        def look(lease: J) -> tuple[J, bool] | None:
            try:
                return follow.refresh(lease, self.provider())
            except Unfinished as error:
                self.listener.alarm(str(error))
                return None

        found = list(filter(None, side_by_side(look, self.unsettled())))
        for lease, fresh in found:
            if not fresh:
                self.listener.warn(
                    f"{lease.name} cannot be reached, so this may be out of date.{self.if_it_is_down(lease)}"
                )
            if keep_up and not lease.released:
                Slot(self.provider(), lease).start()
        self.wind_up([lease for lease, _ in found if lease.released])

    def pull(self) -> bool:
        """Fetch the results, and release a machine that was waiting for that."""
        found = side_by_side(
            lambda lease: follow.refresh(lease, self.provider(), pull=True), self.unsettled()
        )
        for lease, fresh in found:
            if not fresh and lease.results == LAPTOP:
                self.listener.warn(f"{lease.name} cannot be reached.{self.if_it_is_down(lease)}")
            elif not fresh:
                self.listener.warn(
                    f"{lease.name} cannot be reached; fetching what it has sent to {lease.results}."
                )
                follow.fetch(lease)
            if not lease.released:
                self.listener.say(self.describe_open(lease))
        self.wind_up([lease for lease, _ in found if lease.released])
        if not found and (earlier := self.all_jobs()):
            follow.fetch(max(earlier, key=lambda one: (bool(one.launched), one.ordered)))
        return all(fresh for _, fresh in found)

    def push(self, path: Path, record: Record, needs: Iterable[str] = ()) -> None:
        name = path.relative_to(self.folder.path).as_posix()
        for lease in self.unsettled():
            if lease.released:
                raise Unfinished(
                    f"The results of {lease.id} are not home yet. First: sweeper pull {self.folder.name}"
                )
            if not lease.machine.heard:
                raise Unfinished(f"{lease.title} is still being set up. Try again once the sweep runs there.")
            try:
                self.provider().remote(lease).send(self.folder, needs, name, json.dumps(record).encode())
            except Unreachable as error:
                raise Unfinished(
                    f"{lease.name} cannot be reached ({error}), so nothing has changed."
                ) from None
        super().push(path, record)

    def stop(self, save: bool = True) -> bool:
        """Save, pull and release every machine. One's trouble does not hold up the rest."""
        troubles: list[str] = []

        def end(lease: J) -> J | None:
            self.listener.say(self.describe_ending(lease, save))
            try:
                return follow.end(lease, self.provider(gives_up=True), self.listener.say, discard=not save)
            except SweeperError as error:
                troubles.append(str(error))
            except OSError as error:
                troubles.append(
                    f"{error}. {self.describe_open(lease)}\n"
                    f"To end it without its newest results: sweeper down {self.folder.name} --discard"
                )
            return None

        chosen = self.unsettled()
        ended = list(filter(None, side_by_side(end, chosen)))
        try:
            self.wind_up(ended)
        except OSError as error:
            troubles.append(f"The report could not be written: {error}")
        if troubles:
            raise Unfinished("\n".join(troubles))
        return bool(chosen)

    def dashboard(self) -> AbstractContextManager[tuple[str, str]] | None:
        return self._tunnel(unsettled[-1]) if (unsettled := self.unsettled()) else None

    @contextmanager
    def _tunnel(self, lease: J) -> Iterator[tuple[str, str]]:
        """Yield the dashboard's address and token. Leaving waits for the tunnel to close."""
        from sweeper.engine.ray.cluster import free_port

        name = self.folder.name
        if not lease.launched:
            raise SweeperError(f"{name} has no dashboard yet: its machines are being set up.")
        remote, port = self.provider().remote(lease), free_port()
        try:
            if not (text := remote.read(str(Folder(Path(node_paths.SWEEP)).dashboard))):
                raise SweeperError(
                    f"{name} has no dashboard: it is starting or over, or sweeper.dashboard is false."
                )
            board = json.loads(text)
            with remote.tunnel(port, urlsplit(board["url"]).port or 80) as tunnel:
                yield f"http://127.0.0.1:{port}", remote.read(board["token_file"]).strip()
                tunnel.wait()
        except Unreachable as error:
            raise Unfinished(f"{lease.name} cannot be reached: {error}") from None


def are_over(group: Sequence[RemoteJob]) -> bool:
    return all(lease.machine.ended or lease.released for lease in group)


def record(lease: RemoteJob, offer: dict[str, Any], spent_usd: float, ssh: str) -> dict[str, object]:
    """Return a lease as `status --json` gives it."""
    return {
        "id": lease.id,
        **{key: offer[key] for key in ("cloud", "region", "instance", "usd_per_hour")},
        "released": bool(lease.released),
        "spent_usd": spent_usd,
        "ssh": ssh if lease.launched and not lease.released else None,
    }
