"""Is the back end for rented machines. It loads what renting takes only when a command rents or watches."""

import threading
import time
from collections.abc import Iterable
from contextlib import AbstractContextManager, suppress
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from sweeper.backends.base import Backend, BackendStatus, Job, JobResult, Launch, Preview, Proposal
from sweeper.backends.cloud import billing
from sweeper.backends.remote.backend import RemoteBackend, record
from sweeper.backends.remote.provider import Provider
from sweeper.errors import SweeperError, Unfinished
from sweeper.formatting import dollars
from sweeper.store import leases, steering
from sweeper.store.journal import History
from sweeper.store.jsonl import Record, write_json
from sweeper.store.placeholders import error_text
from sweeper.store.remote.job import ReleaseReason
from sweeper.store.remote.lease import Lease
from sweeper.store.results import Results

if TYPE_CHECKING:
    from sweeper.backends.cloud.renting import Renting


@cache
def clouds() -> Provider[Lease]:
    from sweeper.backends.cloud.providers.skypilot import SkyPilot

    return SkyPilot()


class CloudBackend(RemoteBackend[Lease]):
    kind = Lease
    _is_watching = False

    @classmethod
    def is_set_up(cls) -> bool:
        from sweeper.backends.cloud.providers.accounts import set_up_clouds

        return bool(set_up_clouds())

    def provider(self, gives_up: bool = False) -> Provider[Lease]:
        return clouds()

    def place(self, lease: Lease) -> str:
        return "a fleet" if lease.fleet else lease.title

    def dashboard(self) -> AbstractContextManager[tuple[str, str]] | None:
        if self._of_fleet():
            raise SweeperError(
                f"A fleet has no dashboard. To see its machines: sweeper status {self.folder.name}"
            )
        return super().dashboard()

    @cached_property
    def renting(self) -> "Renting":
        from sweeper.backends.cloud.renting import Renting

        self._is_watching = True
        return Renting(self, self.listener)

    def preview(self, launch: Launch) -> Preview:
        return Preview("`run` would rent a cluster, after asking.")

    def propose(self, launch: Launch) -> Proposal:
        return self.renting.propose(launch)

    def attach(self, launch: Launch, may_start: bool) -> None:
        self.renting.attach(launch, may_start)

    def poll(self, results: Results) -> Job | None:
        return self.renting.poll(results)

    def footer(self, results: Results) -> str:
        return billing.footer(results)

    def close(self) -> None:
        if self._is_watching:
            self.renting.close()

    def finish(self, results: Results) -> JobResult:
        if not (last := self.renting.last_lease()):
            return JobResult(None)
        if not last.released:
            raise Unfinished(
                f"{last.title} may still be billing. Release it: sweeper down {self.folder.name}"
            )
        results = Results(self.folder, since=results)
        session = results.session if last.fleet else results.history.session
        is_ours = session and (session.start == last.fleet.start if last.fleet else session.lease == last.id)
        self.point_to_logs(last, ours := session if is_ours else None)
        was_lost = self.renting.was_only_lost(last) and not self.renting.may_rent
        return JobResult(ours, was_lost, bool(last.machine.why))

    def leave(self) -> None:
        open_ones = [lease for lease in self.unsettled() if not lease.released]
        open_ones += [lease for lease in leases.of_trials(self.folder) if not lease.released]
        working = [
            lease
            for lease in open_ones
            if (lease.ready or lease.machine.heard) and not lease.cancelled and lease.folder == self.folder
        ]
        if working:
            self.listener.warn(f"Detached. {billing.total_line(working)}")
            self.listener.say(f"Watch: sweeper run {self.folder.name}   {self.how_to_go_on}")
        for lease in (lease for lease in open_ones if lease not in working):
            self.listener.alarm(
                f"{lease.title} may still be billing. Release it: sweeper down {lease.folder.name}"
            )
        if not open_ones:
            self.listener.say("Interrupted. Nothing is billing.")

    def status(self) -> BackendStatus:
        ours, now = self.all_jobs(), time.time()
        records = [
            record(lease, vars(lease.offer), lease.usd(now), billing.ssh_command(lease))
            | ({"fleet": lease.fleet.start, "spot": lease.offer.spot} if lease.fleet else {})
            for lease in ours
        ]
        open_ones = [lease for lease in ours if not lease.released]
        return BackendStatus(
            billing.status_lines(open_ones) if open_ones else [], records={"leases": records}
        )

    def push(self, path: Path, record: Record, needs: Iterable[str] = ()) -> None:
        if not (lease := self._of_fleet()):
            return super().push(path, record, needs)
        Backend.push(self, path, record)
        try:
            _publish(lease, needs)
        except Unfinished:
            path.unlink()
            raise
        return None

    def stop(self, save: bool = True) -> bool:
        """Stop a fleet as a whole first, so that no machine takes up another's runs and none is replaced."""
        if (lease := self._of_fleet()) and lease.fleet:
            from sweeper.worker import workers

            with suppress(OSError, SweeperError):  # each machine is told over SSH too
                if self.folder.exists() and not workers.is_stopped(self.folder, lease.fleet.start):
                    write_json(*steering.draft(self.folder, "stop_sweep", (), History(self.folder).sessions))
                threading.Thread(target=_publish_quietly, args=[lease], daemon=True).start()
        return super().stop(save)

    def _of_fleet(self) -> Lease | None:
        return next((lease for lease in reversed(self.unsettled()) if lease.fleet), None)

    def announce_release(self, lease: Lease) -> None:
        for text in filter(None, [*lease.machine.warnings, lease.machine.why]):
            self.listener.warn(text)
        if lease.vanished:
            kept = "What it had mirrored is kept" if lease.machine.heard else "It sent no results"
            self.listener.warn(f"{lease.title} went away before the sweep was over. {kept}.")
        cost = f"{'' if lease.exact or lease.machine.left else 'at most about '}{dollars(lease.usd(time.time()))}"
        name = f"{lease.id} ({lease.title})" if lease.fleet else lease.id
        ending = f"Released {name}, as {lease.offer.cloud} confirms."
        if lease.reason == ReleaseReason.FOREIGN:
            ending = f"{name} was rented from elsewhere, and is past its time limit. Check there that it is released."
        self.listener.say(f"{ending} It cost {cost}.")

    def describe_open(self, lease: Lease) -> str:
        return billing.billing_line(lease)

    def describe_ending(self, lease: Lease, save: bool) -> str:
        return f"{'Saving and releasing' if save else 'Releasing'} {lease.title}, of {self.folder.name}."


def _publish(lease: Lease, needs: Iterable[str] = ()) -> None:
    """Send the folder's requests and grids to a fleet's machines through the bucket, after the files `needs`."""
    from sweeper.sync.fleet import FleetBucket

    try:
        FleetBucket.of(lease).publish(needs)
    except Exception as error:  # each kind of bucket raises errors of its own
        raise Unfinished(
            f"{lease.results} cannot be reached ({error_text(error)}), so nothing has changed."
        ) from None


def _publish_quietly(lease: Lease) -> None:
    with suppress(Unfinished):
        _publish(lease)
