"""Packs a checked sweep for rented machines."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sweeper.backends.cloud.providers.skypilot.task import TaskFile
from sweeper.backends.cloud.rent import Order
from sweeper.backends.remote import payload, preflight
from sweeper.backends.remote.follow import collect
from sweeper.backends.remote.preflight import Upload
from sweeper.errors import SweeperError, Unfinished
from sweeper.offer import Offer
from sweeper.settings.cloud import BOOT_TIMEOUT_S, Cloud
from sweeper.store import grids, leases, lock, sources
from sweeper.store.folder import Folder
from sweeper.store.remote.job import WANDB
from sweeper.store.remote.lease import Lease
from sweeper.store.results import Results
from sweeper.tracking import artifacts

_SLOW_UPLINK_BYTES_PER_S = 250e3
_WANDB_CHECK_S = 90


@dataclass(frozen=True)
class Rental:
    """What the user has agreed to."""

    upload: Upload
    task: TaskFile
    folder: Folder
    offers: Sequence[Offer]  # to be tried in this order
    budget_usd: float  # for all of the folder's leases together
    partial: bool = False  # an offer may be taken although its estimate is above what is left
    spares: Sequence[Offer] = ()  # to take the place of a fleet's machines

    def save(self) -> None:
        """Save the sweep in its folder, whose lock the caller holds."""
        if leases.unsettled(self.folder):
            raise lock.AlreadyRunning(f"Another command has just rented a machine for {self.folder.name}.")
        grids.save(self.folder, self.upload.sweep)
        sources.copy_in(self.folder, self.upload.sweep)

    def try_wandb(self) -> None:
        """Write an artifact. This comes after the other checks, because an artifact is named after its folder."""
        if self.upload.results == WANDB:
            with tempfile.NamedTemporaryFile() as probe:
                try:
                    artifacts.put(
                        self.folder, "write-check", {"empty": Path(probe.name)}, _WANDB_CHECK_S, keep=1
                    )
                except Unfinished as error:
                    raise SweeperError(
                        f"{error}\nResults could not be kept in W&B, so nothing was rented."
                    ) from None

    def order(self, archive: Path, code: str) -> Order:
        """Pack the sweep and this version of its code into `archive`, and return what any machine is rented with."""
        upload, cloud, results = (
            self.upload,
            self.upload.sweep.settings.cloud or Cloud(),
            Results(self.folder),
        )
        try:
            payload.pack_sweep(
                archive,
                upload.sweep.root,
                upload.files,
                results,
                upload.needs,
                upload.setup,
                preflight.frozen_files(upload, self.folder, code),
            )
        except OSError as error:
            raise SweeperError(f"Cannot pack the upload: {error}. Nothing was rented.") from None
        sources.drop(self.folder)  # they are in the archive

        def task(lease: Lease) -> dict[str, Any]:
            own = payload.pack_lease(lease, upload.variables)
            try:
                payload.add_secret_files(own, upload.sweep.root, upload.project)
            except OSError as error:
                raise SweeperError(f"Cannot pack the upload: {error}. Nothing was rented.") from None
            return self.task.for_lease(lease, [archive, own])

        sending_s = max(upload.upload_bytes, archive.stat().st_size) / _SLOW_UPLINK_BYTES_PER_S
        return Order(
            self.folder,
            self.budget_usd,
            self.partial,
            upload.results,
            cloud.boot_timeout + sending_s,
            cloud.setup_timeout,
            cloud.mirror_checkpoints_every,
            task,
            collect,
            allows_slow_boots=cloud.boot_timeout == BOOT_TIMEOUT_S,
        )
