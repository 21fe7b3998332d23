"""Puts sweeper's own clients for Lambda, RunPod and Vast in the place of SkyPilot's. Set-up and jobs stay SkyPilot's.

SkyPilot's launcher for Vast drops every filter and takes any machine at any price. Its launcher for RunPod uses an
API that is being retired. All three learn a machine's id only after it has booted, and find it again by its name.

On RunPod and Vast an instance type is a leased offer's, which no catalog need list. So a server without this
module refuses a launch on Vast before it can rent anything.
"""

from typing import Any

from sky import authentication
from sky.catalog import runpod_catalog, vast_catalog
from sky.provision.common import ClusterInfo, InstanceInfo, ProvisionRecord
from sky.utils import registry
from sky.utils.status_lib import ClusterStatus

from sweeper.backends.cloud.providers import direct, skypilot
from sweeper.backends.cloud.providers.rest import InstanceStatus
from sweeper.backends.cloud.providers.skypilot import cluster_record
from sweeper.backends.cloud.providers.skypilot.cluster_record import Cluster
from sweeper.store import leases
from sweeper.store.remote.lease import Lease

_COLUMNS = {
    "InstanceType": "instance",
    "AcceleratorName": "card",
    "AcceleratorCount": "gpus",
    "vCPUs": "cores",
    "MemoryGiB": "memory_gib",
    "Price": "usd_per_hour",
    "SpotPrice": "usd_per_hour",
}
_STATUSES = {
    InstanceStatus.BOOTING: ClusterStatus.INIT,
    InstanceStatus.SILENT: ClusterStatus.INIT,
    InstanceStatus.RUNNING: ClusterStatus.UP,
    InstanceStatus.STOPPED: ClusterStatus.STOPPED,
}


class _LeasedOffers:
    """Takes the place of a catalog's data frame, and lists the offers of the open leases."""

    def __init__(self, cloud: str) -> None:
        self._cloud = cloud

    def __getattr__(self, name: str) -> Any:
        return getattr(self._frame(), name)

    def __getitem__(self, key: Any) -> Any:
        return self._frame()[key]

    def _frame(self) -> Any:
        import pandas

        offers = {
            one.offer.instance: one.offer for one in leases.open_of_user() if one.offer.cloud == self._cloud
        }
        columns = {name: [getattr(offer, key) for offer in offers.values()] for name, key in _COLUMNS.items()}
        places = ("Region", "AvailabilityZone") if self._cloud == "runpod" else ("Region",)
        return pandas.DataFrame(columns | {name: [skypilot.ANY_REGION] * len(offers) for name in places})


def replace_clients() -> None:
    """Stop SkyPilot from calling these providers itself. sweeper has checked the key, and adds the SSH key."""
    vars(vast_catalog)["_df"], vars(runpod_catalog)["_df"] = _LeasedOffers("vast"), _LeasedOffers("runpod")
    for cloud in direct.APIS:
        kind: Any = type(registry.CLOUD_REGISTRY.from_str(cloud))
        kind._check_compute_credentials = classmethod(lambda _: (True, None))
        vars(authentication)[f"setup_{cloud}_authentication"] = authentication.configure_ssh_info


def run_instances(region: str, cluster_name: str, cluster_name_on_cloud: str, config: Any) -> ProvisionRecord:
    """Return the machines that sweeper has rented. SkyPilot rents none on these clouds."""
    lease, cluster = leases.get(cluster_name), Cluster.of(cluster_name)
    if not cluster.booted or cluster.head or cluster.name != cluster_name_on_cloud:
        raise RuntimeError(f"No new machine is called {cluster_name_on_cloud}.")
    zone = config.provider_config.get("availability_zone")
    return ProvisionRecord(lease.offer.cloud, region, zone, cluster.name, cluster.ids[0], [], cluster.ids)


def get_cluster_info(region: str, cluster_name_on_cloud: str, provider_config: Any = None) -> ClusterInfo:
    """Answer from the record, so that no rate limit can fail a set-up."""
    lease = lease_of(cluster_name_on_cloud)
    machines = {
        one["id"]: [InstanceInfo(one["id"], one["private"], one["host"], {}, one["port"])]
        for one in Cluster.of(lease.id).booted
    }
    # In a RunPod container, SkyPilot's Ray would count all of the host's cores and start a worker for each.
    ray = {"num-cpus": str(int(lease.offer.cores))} if lease.offer.cloud == "runpod" else None
    head = next(iter(machines), None)
    return ClusterInfo(machines, head, lease.offer.cloud, provider_config, custom_ray_options=ray)


def query_instances(cluster_name: str, *args: Any, **kwargs: Any) -> dict[str, tuple[ClusterStatus, None]]:
    lease = leases.get(cluster_name)
    machines = map(cluster_record.api_of(lease).instance, Cluster.of(lease.id).ids)
    return {
        one.id: (_STATUSES[one.status], None) for one in machines if one.status is not InstanceStatus.GONE
    }


def terminate_instances(cluster_name_on_cloud: str, *args: Any, **kwargs: Any) -> None:
    lease = lease_of(cluster_name_on_cloud)
    direct.terminate(
        cluster_record.api_of(lease), cluster_name_on_cloud, Cluster.of(lease.id).ids, all_known=True
    )


def lease_of(cluster_name_on_cloud: str) -> Lease:
    return next(lease for lease in leases.open_of_user() if cluster_name_on_cloud.startswith(lease.id))
