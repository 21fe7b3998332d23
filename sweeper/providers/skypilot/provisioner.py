"""Vast inside SkyPilot. Its own launcher drops every filter and takes any machine at any price.

Here an instance type is the id of a leased offer. No catalog lists those, so a server without this module
refuses the launch before it can rent anything.
"""

import os
import time
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

from sky import provision
from sky.provision.common import ProvisionRecord
from sky.utils.status_lib import ClusterStatus

from sweeper.lease import bad_hosts
from sweeper.providers import skypilot
from sweeper.providers.vast import api, rental
from sweeper.providers.vast.api import Vast
from sweeper.store import jsonl, leases

_BOOT_SHARE = 0.7  # of the time left to boot; the rest is for SkyPilot's runtime
_COLUMNS = ["InstanceType", "AcceleratorName", "AcceleratorCount", "vCPUs", "MemoryGiB", "Price", "SpotPrice"]


class _LeasedOffers:
    """Stands where SkyPilot keeps the data frame of Vast's catalog."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._frame(), name)

    def __getitem__(self, key: Any) -> Any:
        return self._frame()[key]

    def _frame(self) -> Any:
        import pandas

        fields = ("instance", "card", "gpus", "cores", "memory_gib", "usd_per_hour", "usd_per_hour")
        offers = {one.offer.instance: one.offer for one in leases.open_of_user() if one.offer.host}
        rows = [[*(getattr(offer, field) for field in fields), rental.REGION] for offer in offers.values()]
        return pandas.DataFrame(rows, columns=[*_COLUMNS, "Region"])


def take_over() -> dict[str, Any]:
    """Returns the calls that now stand in for SkyPilot's. Set-up, jobs, teardown and autodown stay its own."""
    from sky.catalog import vast_catalog

    vars(vast_catalog)["_df"] = _LeasedOffers()
    with suppress(api.VastError):
        # SkyPilot's teardown would prefer the user's variable, and look for the instance in that account.
        os.environ["VAST_API_KEY"] = api.key()
    calls = {"run_instances": run_instances, "query_instances": query_instances}
    provision.register_provisioner("vast", SimpleNamespace(**calls))
    return calls


def run_instances(region: str, cluster_name: str, cluster_name_on_cloud: str, config: Any) -> ProvisionRecord:
    lease = leases.get(cluster_name)
    host = lease.offer.host
    assert host
    try:
        instance = rental.rent(
            Vast(),
            lease.offer,
            label=_label(cluster_name_on_cloud),
            boot_s=(lease.boot_by - time.time()) * _BOOT_SHARE,
            public_key=config.node_config["PublicKey"],
            image=config.node_config["ImageId"],
            unclaimed_s=max(0.0, lease.boot_by - time.time()),
        )
    except rental.NotRented as error:
        if error.avoid_days:
            bad_hosts.remember(host.machine_id, error.reason, error.avoid_days)
        failure = {"why": error.reason, "cloud": error.of_account}
        jsonl.write_json(leases.private_dir(lease.id) / skypilot.FAILURE, failure)
        raise RuntimeError(error.reason) from None
    return ProvisionRecord("vast", region, None, cluster_name_on_cloud, str(instance), [], [str(instance)])


def query_instances(
    cluster_name: str, cluster_name_on_cloud: str, *args: Any, **kwargs: Any
) -> dict[str, tuple[ClusterStatus, None]]:
    """SkyPilot's own raises on a new or an offline instance, which could then never be released."""
    statuses = {"running": ClusterStatus.UP} | dict.fromkeys(rental.DEAD, ClusterStatus.STOPPED)
    return {
        str(row["id"]): (statuses.get(row.get("actual_status") or "", ClusterStatus.INIT), None)
        for row in Vast().instances(_label(cluster_name_on_cloud))
    }


def _label(cluster_name_on_cloud: str) -> str:
    """What SkyPilot's teardown and autodown look for."""
    return f"{cluster_name_on_cloud}-head"
