"""Makes one request through SkyPilot's SDK: `prepare` before a cloud's first launch, or `launch`.

A launch would carry on in the server without its client. This process cancels it when the lease is cancelled.
"""

import fcntl
import os
import re
import sys
import threading
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any

from sweeper.backends.cloud.providers import direct, skypilot
from sweeper.store import jsonl, leases
from sweeper.store.remote.lease import Lease

_CANCEL_S = 20


class _Launch(threading.Thread):
    def __init__(self, lease: Lease, step: str) -> None:
        super().__init__(daemon=True)
        self._lease, self._private = lease, leases.private_dir(lease.id)
        self._step = {"prepare": self._prepare, "launch": self._launch}[step]
        self._request: Any = None

    def run(self) -> None:
        try:
            from sweeper.backends.cloud.providers.skypilot import provisioner

            provisioner.replace_clients()  # the client, too, looks an instance type up
            self._step(self._lease.offer.cloud, jsonl.read_json(self._private / skypilot.TASK) or {})
        except Exception as error:
            traceback.print_exc()
            self._fail(_explain(error, leases.get(self._lease.id)))

    def _prepare(self, cloud: str, config: dict[str, Any]) -> None:
        """Start the server and try the account and the task, before anything bills. Save what renting needs."""
        import sky
        from sky.backends import wheel_utils
        from sky.client import sdk
        from sky.utils import auth_utils, common_utils

        enabled = sdk.stream_and_get(sdk.check((cloud,), False))
        if not any(name.lower() == cloud for clouds in enabled.values() for name in clouds):
            self._fail(f"SkyPilot cannot use the account. See: sky check {cloud}", cloud=True)
            return
        if cloud in direct.APIS:  # there a machine bills by the time that SkyPilot does these
            sky.Task.from_yaml_config(config)
            wheel_utils.build_sky_wheel()
        name = common_utils.make_cluster_name_on_cloud(self._lease.id, max_length=None)
        public_key = Path(auth_utils.get_or_generate_keys()[1]).read_text()
        found = {"suffix": name.removeprefix(self._lease.id), "public_key": public_key}
        jsonl.write_json(self._private / skypilot.PREPARED, found)

    def _launch(self, cloud: str, config: dict[str, Any]) -> None:
        import sky
        from sky.client import sdk

        if cloud == "aws" and (zone := self._lease.offer.zone):
            name = _aws_zone_name(self._lease.offer.region, zone)
            config["resources"]["infra"] = f"aws/{self._lease.offer.region}/{name}"
        task = sky.Task.from_yaml_config(config)
        self._request = sdk.launch(
            task, cluster_name=self._lease.id, _extra_launch_context={"lease": self._lease.id}
        )
        sdk.stream_and_get(self._request)
        [record] = sdk.get(sdk.status([self._lease.id], _include_credentials=True))
        self._write_ssh_config(record["handle"], record["credentials"])
        leases.write(self._lease, "launched")

    def _write_ssh_config(self, handle: Any, credentials: dict[str, Any]) -> None:
        from sky.utils.cluster_utils import SSHConfigHelper

        # Into the lease's own folder, which goes with the lease, and not into the user's ~/.ssh/config.
        SSHConfigHelper.ssh_conf_path = str(self._private / "ssh-includes")
        SSHConfigHelper.ssh_cluster_path = str(self._private / "{}")
        SSHConfigHelper.ssh_cluster_key_path = str(self._private / "{}.key")
        SSHConfigHelper.add_cluster(
            handle.cluster_name,
            handle.cluster_name_on_cloud,
            handle.cached_external_ips,
            credentials,
            handle.cached_external_ssh_ports,
            handle.docker_user,
            handle.ssh_user,
        )
        text = (self._private / self._lease.id).read_text()
        (self._private / skypilot.SSH_CONFIG).write_text(re.sub(r"(IdentityFile) (.*)", r'\1 "\2"', text))

    def _fail(self, why: str, cloud: bool = False) -> None:
        if self._private.exists():
            jsonl.write_json(self._private / skypilot.FAILURE, {"why": why, "cloud": cloud})

    def cancel(self) -> None:
        def ask() -> None:
            from sky.client import sdk

            with suppress(Exception):  # the server ends by itself once nobody uses it
                sdk.get(sdk.api_cancel([self._request], silent=True))

        if self._request:
            asking = threading.Thread(target=ask, daemon=True)
            asking.start()
            asking.join(_CANCEL_S)


def _aws_zone_name(region: str, zone: str) -> str:
    """Return this account's name for a zone, such as us-east-1b. Prices are listed by its id, such as use1-az4."""
    from sky.adaptors import aws

    zones = aws.client("ec2", region_name=region).describe_availability_zones()["AvailabilityZones"]
    return next((str(one["ZoneName"]) for one in zones if one["ZoneId"] == zone), zone)


def _explain(error: Exception, lease: Lease) -> str:
    cause = lease.refused or skypilot.plain(error).strip().partition("\n")[0][:200]
    return f"SkyPilot could not set it up ({cause})" if lease.start else cause or type(error).__name__


def main(lease_id: str, step: str) -> None:
    with (
        skypilot.locked(leases.private_dir(lease_id) / skypilot.LAUNCHING),
        skypilot.locked(skypilot.server_dir() / skypilot.SERVER_IN_USE, fcntl.LOCK_SH),
    ):
        launch = _Launch(leases.get(lease_id), step)
        launch.start()
        while launch.is_alive() and not leases.get(lease_id).cancelled:
            launch.join(0.3)
        if launch.is_alive():
            launch.cancel()


if __name__ == "__main__":
    main(*sys.argv[1:])
    os._exit(0)  # the SDK may still be waiting in its thread
