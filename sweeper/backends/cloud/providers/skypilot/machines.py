"""Asks a provider about a lease's machines through SkyPilot's clients, on the clouds where sweeper has none.

SkyPilot's records are not consulted. They say UP after a failed install, and nothing after a cancelled launch.
"""

import json
import os
import sys
import time
from typing import Any

from sky import provision
from sky.utils.status_lib import ClusterStatus

from sweeper.backends.cloud.providers import direct
from sweeper.backends.cloud.providers.skypilot import credentials
from sweeper.backends.cloud.providers.skypilot.cluster_record import Cluster
from sweeper.store import leases

_PATIENCE_S = 90


class SkyPilotCluster:
    def __init__(self, lease_id: str) -> None:
        self._lease, self._cluster = leases.get(lease_id), Cluster.of(lease_id)
        self._cloud = self._lease.offer.cloud
        # Another account would list none of its machines, which would pass for a release.
        os.environ.pop("AWS_PROFILE", None)
        if profile := self._cluster.aws_profile:
            os.environ["AWS_PROFILE"] = profile

    def _listed(self) -> dict[str, Any]:
        """Return each machine's status, None if it has ended. Stopped ones are there too: their disks are billed."""
        name, settings = self._cluster.name, self._cluster.provider
        found = provision.query_instances(
            self._cloud, self._lease.id, name, settings, non_terminated_only=False
        )
        return {machine: status for machine, (status, _) in found.items()}

    def _existing(self) -> dict[str, Any]:
        """Return the machines that have not ended, and make sure of an empty answer.

        Some clients answer an error with an empty list. That is believed only if the cloud accepts the key just
        afterwards, and a second listing is empty too. It also gives a request that was cut off time to take effect.
        """
        if not (listed := self._listed()):
            if why := credentials.refusal(self._cloud):
                sys.exit(f"{self._cloud} lists no machine, and does not accept the key: {why}")
            time.sleep(direct.LATE_S)
            listed = self._listed()
        return {machine: status for machine, status in listed.items() if status is not None}

    def alive(self) -> bool:
        return self._has_head(self._existing())

    def deleted(self) -> bool:
        return not self._existing()

    def _has_head(self, machines: dict[str, Any]) -> bool:
        running = [name for name, status in machines.items() if status is not ClusterStatus.STOPPED]
        head = self._cluster.head if self._lease.offer.machines > 1 else None
        return head in running if head else bool(running)

    def _end(self) -> None:
        if self._cloud == "aws":
            from botocore.exceptions import ClientError
            from sky.adaptors import aws

            client = aws.client("ec2", region_name=self._cluster.provider["region"])
            for instance_id in self._cluster.ids:
                try:
                    client.terminate_instances(InstanceIds=[instance_id])
                except ClientError as error:
                    if error.response["Error"]["Code"] != "InvalidInstanceID.NotFound":
                        raise
        provision.terminate_instances(self._cloud, self._cluster.name, self._cluster.provider)

    def terminate(self) -> bool:
        try:
            found = self.alive()
        finally:
            self._end()  # whatever the listing said, and also if it could not be read
        give_up = time.monotonic() + _PATIENCE_S
        while left := self._existing():
            if time.monotonic() > give_up:
                sys.exit(f"{self._cloud} still lists {', '.join(left)}")
            time.sleep(1)
            self._end()
        return found


if __name__ == "__main__":
    print(f"\n{json.dumps(getattr(SkyPilotCluster(sys.argv[1]), sys.argv[2])())}")
