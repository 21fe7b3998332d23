"""Putting a checked sweep on a rented machine. The caller holds the folder's lock, and has saved the sweep."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sweeper.app.preflight import Shipment
from sweeper.errors import SweeperError, Unfinished
from sweeper.lease import payload
from sweeper.lease.follow import collect
from sweeper.lease.provider import Provider
from sweeper.lease.rent import Order, Say, rent
from sweeper.offer import Offer
from sweeper.store.folder import Folder
from sweeper.store.leases import WANDB, Lease
from sweeper.store.results import Results
from sweeper.tracking import artifacts

_SLOW_UPLINK_BYTES_PER_S = 250e3
_WANDB_CHECK_S = 90


def try_wandb(shipment: Shipment, folder: Folder) -> None:
    """Apart from the other checks, because an artifact is named after its sweep folder."""
    if shipment.results == WANDB:
        with tempfile.NamedTemporaryFile() as probe:
            try:
                artifacts.put(folder, "write-check", {"empty": Path(probe.name)}, _WANDB_CHECK_S, keep=1)
            except Unfinished as error:
                raise SweeperError(
                    f"{error}\nResults could not be kept in W&B, so nothing was rented."
                ) from None


def start(
    shipment: Shipment,
    folder: Folder,
    offers: Sequence[Offer],
    budget_usd: float,
    provider: Provider,
    say: Say,
    partial: bool = False,
    retry_failed: bool = False,
) -> Lease:
    cloud = shipment.cloud
    with tempfile.TemporaryDirectory(prefix="sweeper-") as scratch:
        archive = Path(scratch, "sweep.tar")
        try:
            payload.pack_sweep(
                archive,
                shipment.sweep.root,
                shipment.files,
                Results(folder),
                retry_failed,
                shipment.needs,
                shipment.task.setup,
            )
        except OSError as error:
            raise SweeperError(f"Cannot pack the upload: {error}. Nothing was rented.") from None

        def task(lease: Lease) -> dict[str, Any]:
            own = payload.pack_lease(lease, shipment.variables, shipment.needs.torch)
            return shipment.task.for_lease(lease, [archive, own], retry_failed)

        boot_s = (
            cloud.boot_timeout + max(shipment.upload_bytes, archive.stat().st_size) / _SLOW_UPLINK_BYTES_PER_S
        )
        order = Order(
            folder,
            budget_usd,
            partial,
            shipment.results,
            boot_s,
            cloud.setup_timeout,
            cloud.mirror_checkpoints_every,
            task,
            collect,
        )
        return rent(offers, order, provider, say)
