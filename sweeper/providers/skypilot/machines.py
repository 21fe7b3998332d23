"""Asks the provider itself, with no server: `python -m sweeper.providers.skypilot.machines LEASE alive|terminate`.

SkyPilot's records are not consulted. They say UP after a failed install, and nothing after a cancelled launch.
"""

import json
import os
import sys
import time
from typing import Any

from sky import provision
from sky.utils.status_lib import ClusterStatus

from sweeper.providers import skypilot
from sweeper.providers.skypilot import provisioner
from sweeper.store import jsonl, leases

_PATIENCE_S = 90
_LATE_S = 5  # a request to rent that was cut off may still take effect
_ENDED = ("EXITED", "DEAD", "TERMINATED")  # RunPod's words, as for a spot pod that was taken away


class Cluster:
    def __init__(self, lease_id: str) -> None:
        self._lease = leases.get(lease_id)
        path = leases.private_dir(lease_id) / skypilot.CLUSTER
        self._record = jsonl.read_json(path) or sys.exit(f"{path} is missing or damaged")
        self._cloud, self._name, self._config = (
            self._lease.offer.cloud,
            self._record["name"],
            self._record["provider"],
        )
        if self._cloud == "vast":
            provisioner.take_over()
        # Another account would list none of its machines, which would pass for a release.
        os.environ.pop("AWS_PROFILE", None)
        if profile := self._record.get("aws_profile"):
            os.environ["AWS_PROFILE"] = profile

    def _machines(self) -> dict[str, Any]:
        """Stopped ones too: their disks are billed."""
        try:
            found = provision.query_instances(self._cloud, self._lease.id, self._name, self._config)
        except KeyError as error:  # SkyPilot's tables lack some statuses
            if error.args[0] not in _ENDED:
                raise
            return {f"a machine that is {error.args[0]}": ClusterStatus.STOPPED}
        return {name: status for name, (status, _) in found.items() if status is not None}

    def alive(self) -> bool:
        return self._has_head(self._machines())

    def _has_head(self, machines: dict[str, Any]) -> bool:
        running = [name for name, status in machines.items() if status is not ClusterStatus.STOPPED]
        head = self._record.get("head") if self._lease.offer.machines > 1 else None
        return head in running if head else bool(running)

    def _left(self) -> dict[str, Any]:
        try:
            return self._machines()
        except Exception:
            # A machine whose status cannot be read can be ended all the same. The next try then finds none.
            provision.terminate_instances(self._cloud, self._name, self._config)
            raise

    def terminate(self) -> bool:
        found, began = False, time.monotonic()
        while (left := self._left()) or ("head" not in self._record and time.monotonic() < began + _LATE_S):
            if time.monotonic() > began + _PATIENCE_S:
                sys.exit(f"{self._cloud} still lists {', '.join(left)}")
            if left:
                found |= self._has_head(left)
                provision.terminate_instances(self._cloud, self._name, self._config)
            time.sleep(1)
        return found


if __name__ == "__main__":
    print(f"\n{json.dumps(getattr(Cluster(sys.argv[1]), sys.argv[2])())}")
