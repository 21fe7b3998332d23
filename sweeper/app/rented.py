"""Refreshes, pulls and releases the leases of a sweep that is on rented machines or SSH hosts."""

import json
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Protocol
from urllib.parse import urlsplit

from sweeper.backends.cloud.providers.skypilot import SkyPilot
from sweeper.backends.cloud.providers.skypilot import ssh_command as ssh_command
from sweeper.backends.remote import follow, node_paths
from sweeper.backends.remote.connection import Unreachable
from sweeper.backends.remote.provider import Provider
from sweeper.backends.remote.slots import side_by_side
from sweeper.errors import SweeperError, Unfinished
from sweeper.store import grids, leases, steering
from sweeper.store.folder import Folder
from sweeper.store.journal import History
from sweeper.store.jsonl import write_json
from sweeper.store.leases import Lease
from sweeper.store.placeholders import error_text
from sweeper.store.results import Results
from sweeper.worker import workers

provider: Provider = SkyPilot()


def provider_of(lease: Lease, gives_up: bool = False) -> Provider:
    """Return a lease's provider. With `gives_up`, it may take an SSH host that does not answer for dead."""
    if not lease.is_free:
        return provider
    from sweeper.backends.ssh.provider import Hosts

    return Hosts(gives_up)


class Listener(Protocol):
    """Is told what happens to leases, in order to show it."""

    def say(self, text: str) -> None: ...

    def warn(self, text: str) -> None: ...

    def alarm(self, text: str) -> None:
        """Report that a machine may still be billing, or that its results are not home."""

    def billing(self, lease: Lease) -> None: ...

    def released(self, lease: Lease) -> None: ...


def wind_up(lease: Lease, listener: Listener) -> None:
    """Announce a released lease, and write the report again now that the bill is known."""
    listener.released(lease)
    if lease.heard:
        write_report(lease.folder)


def write_report(folder: Folder) -> None:
    if grids.paths(folder):
        from sweeper.report import write

        write.write_report(Results(folder))


def _wind_up_all(released: list[Lease], listener: Listener) -> None:
    """Do as `wind_up` does for each, with one report for each folder."""
    last = {lease.folder: lease for lease in released if lease.heard}
    for lease in released:
        if lease not in last.values():
            listener.released(lease)
    for lease in last.values():
        wind_up(lease, listener)


def refresh(folder: Folder, listener: Listener, keep_up: bool = False) -> None:
    """Bring the folder up to date with its leases, for a command that reads it. `keep_up` goes on doing so."""

    def look(lease: Lease) -> tuple[Lease, bool] | None:
        try:
            return follow.refresh(lease, provider_of(lease))
        except Unfinished as error:
            listener.alarm(str(error))
            return None

    found = list(filter(None, side_by_side(look, leases.unsettled(folder))))
    for lease, fresh in found:
        if not fresh:
            listener.warn(
                f"{lease.name} cannot be reached, so this may be out of date.{_if_it_is_down(lease)}"
            )
        if keep_up and not lease.released:
            follow.Follower(lease, provider_of(lease), listener.say).start()
    _wind_up_all([lease for lease, _ in found if lease.released], listener)


def _if_it_is_down(lease: Lease) -> str:
    if not lease.is_free:
        return ""
    if lease.borrowed[1:]:
        return " If it is down, the command that started the sweep resumes it on the other hosts."
    return f" To go on without its newest results: sweeper down {lease.folder.name} --discard"


def pull(folder: Folder, listener: Listener) -> bool:
    """Fetch a rented sweep's results, and release a machine that was waiting for that. Return whether all came."""
    unsettled, whole = leases.unsettled(folder), True
    found = side_by_side(lambda lease: follow.refresh(lease, provider_of(lease), pull=True), unsettled)
    for lease, fresh in found:
        if not fresh and lease.is_free:
            listener.warn(f"{lease.name} cannot be reached.{_if_it_is_down(lease)}")
            whole = False
        elif not fresh:
            listener.warn(f"{lease.id} cannot be reached; fetching what it has sent to {lease.results}.")
            follow.fetch(lease)
            whole = False
        if not lease.released:
            listener.billing(lease)
    _wind_up_all([lease for lease, _ in found if lease.released], listener)
    if not unsettled:
        follow.fetch(max(leases.of_sweep(folder), key=lambda one: (bool(one.start), one.ordered)))
    return whole


def send(lease: Lease, needs: Iterable[str], name: str, content: bytes) -> None:
    """Add a file to the sweep folder of a lease's machine, after the files of our copy that it `needs`."""
    if lease.released:
        raise Unfinished(
            f"The results of {lease.id} are not home yet. First: sweeper pull {lease.folder.name}"
        )
    if not lease.heard:
        raise Unfinished(f"{lease.title} is still being set up. Try again once the sweep runs there.")
    try:
        provider_of(lease).remote(lease).send(lease.folder, needs, name, content)
    except Unreachable as error:
        raise Unfinished(f"{lease.name} cannot be reached ({error}), so nothing has changed.") from None


def publish(lease: Lease, needs: Iterable[str] = ()) -> None:
    """Send the folder's requests and grids to a fleet's machines through the bucket, after the files `needs`."""
    from sweeper.sync.fleet import Meeting

    try:
        Meeting.of(lease).publish(needs)
    except Exception as error:  # each kind of bucket raises errors of its own
        raise Unfinished(
            f"{lease.results} cannot be reached ({error_text(error)}), so nothing has changed."
        ) from None


def _stop_fleets(chosen: list[Lease]) -> None:
    """Stop these leases' fleets as a whole, so that no machine takes up another's runs and none is replaced."""
    for lease in {lease.fleet: lease for lease in chosen if lease.fleet and lease.folder.exists()}.values():
        with suppress(OSError, SweeperError):  # each machine is told over SSH too
            if lease.fleet and not workers.is_stopped(lease.folder, lease.fleet.start):
                write_json(*steering.draft(lease.folder, "stop_sweep", (), History(lease.folder).sessions))
            threading.Thread(target=_publish_quietly, args=[lease], daemon=True).start()


def _publish_quietly(lease: Lease) -> None:
    with suppress(Unfinished):
        publish(lease)


def unsettled_with_benches(folder: Folder) -> list[Lease]:
    return [lease for one in (folder, *folder.benches()) for lease in leases.unsettled(one)]


def end(chosen: list[Lease], listener: Listener, discard: bool = False) -> bool:
    """Save, pull and release these leases, and return whether all went. One's trouble does not hold up the rest."""
    _stop_fleets(chosen)

    def end_one(lease: Lease) -> Lease | None:
        if lease.is_free:
            listener.say(
                f"{'Ending' if discard else 'Saving and ending'} {lease.folder.name} on {lease.title}."
            )
        else:
            listener.say(
                f"{'Releasing' if discard else 'Saving and releasing'} {lease.title}, of {lease.folder.name}."
            )
        try:
            return follow.end(lease, provider_of(lease, gives_up=True), listener.say, discard)
        except SweeperError as error:
            listener.alarm(str(error))
        except OSError as error:
            listener.alarm(
                f"{error}. {lease.name} may still be {'running' if lease.is_free else 'billing'}; see --discard."
            )
        return None

    ended = list(filter(None, side_by_side(end_one, chosen)))
    _wind_up_all(ended, listener)
    return len(ended) == len(chosen)


def end_leftovers(folder: Folder, listener: Listener) -> None:
    """Try again on the SSH hosts that did not answer when a lease was released."""
    for lease in leases.of_sweep(folder):
        if lease.not_ended and leases.is_ours(lease):
            from sweeper.backends.ssh.provider import end_processes

            end_processes(lease, lease.not_ended)
            for name in (lease := leases.get(lease.id, folder)).not_ended:
                listener.warn(f"{name} {lease.troubles[name]}")


@contextmanager
def dashboard(lease: Lease) -> Iterator[tuple[str, str]]:
    """Open a tunnel to a rented machine's dashboard, and yield its address and token. Leaving waits for it to close."""
    from sweeper.engine.ray.cluster import free_port

    if lease.fleet:
        raise SweeperError(
            f"A fleet has no dashboard. To see its machines: sweeper status {lease.folder.name}"
        )
    if lease.is_free and not lease.launched:
        raise SweeperError(f"{lease.folder.name} has no dashboard yet: its hosts are being set up.")
    remote, port = provider_of(lease).remote(lease), free_port()
    try:
        there = Folder(Path(node_paths.SWEEP)).dashboard
        if not lease.launched or not (text := remote.read(str(there))):
            raise SweeperError(
                f"{lease.folder.name} has no dashboard: it is starting or over, or sweeper.dashboard is false."
            )
        board = json.loads(text)
        with remote.tunnel(port, urlsplit(board["url"]).port or 80) as tunnel:
            yield f"http://127.0.0.1:{port}", remote.read(board["token_file"]).strip()
            tunnel.wait()
    except Unreachable as error:
        raise Unfinished(f"{lease.name} cannot be reached: {error}") from None
