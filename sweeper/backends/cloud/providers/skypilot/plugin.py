"""What sweeper changes in its own SkyPilot server.

Only the rented cloud's key goes to the machine, and the watchdog starts before anything is installed. The lease is
written down at the instant of renting, and the server ends when it is no longer used.
"""

import fcntl
import os
import re
import threading
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import psutil
import sky
from sky import provision
from sky.provision import instance_setup
from sky.server import daemons, plugins
from sky.utils import registry

from sweeper import process_tree
from sweeper.backends.cloud.providers import boot_timer, direct, skypilot
from sweeper.backends.cloud.providers.skypilot import provisioner
from sweeper.backends.cloud.providers.skypilot.cluster_record import FOR_MACHINE, Cluster
from sweeper.backends.remote import node_paths
from sweeper.offers import budget
from sweeper.offers.clouds import TERMS
from sweeper.settings.cloud import CLOUDS
from sweeper.store import jsonl, leases

_REPLACED = ("get_cluster_info", "query_instances", "terminate_instances")
_IDLE_S = 120
_BOOT_GRACE_S = 30  # a laptop that is there gives up first


class Plugin(plugins.BasePlugin):
    def install(self, extension_context: plugins.ExtensionContext) -> None:
        provisioner.replace_clients()
        instance_setup.internal_file_mounts = _with_provider_files(instance_setup.internal_file_mounts)
        for cloud in CLOUDS:
            # SkyPilot looks the template up under the cloud's name, and the calls under its module's.
            module = "lambda_cloud" if cloud == "lambda" else cloud
            source = provisioner if cloud in direct.APIS else getattr(provision, module)
            calls = {name: getattr(source, name) for name in _REPLACED if source is provisioner}
            calls["run_instances"] = _recorded(cloud, source.run_instances)
            for name in {cloud, module}:
                provision.register_provisioner(name, SimpleNamespace(**calls), template_override=_template)
        # Each would take a process, and seconds of every launch, to refresh records that sweeper never reads.
        daemons.INTERNAL_REQUEST_DAEMONS.clear()
        if extension_context.context is plugins.PluginContext.MAIN:
            threading.Thread(target=_end_when_idle, daemon=True).start()


def key_files(cloud: str) -> dict[str, str]:
    """Return the key files that SkyPilot's autodown needs on a machine, by their paths there."""
    if TERMS[cloud].identity:
        return {}
    known = registry.CLOUD_REGISTRY.from_str(cloud)
    assert known
    paths = {there: Path(here).expanduser() for there, here in known.get_credential_file_mounts().items()}
    # Nebius would add the whole of ~/.aws, for its buckets, and would prefer a token that expires to the key.
    return {
        there: str(here.resolve())
        for there, here in paths.items()
        if here.exists() and not there.startswith("~/.aws/") and not there.endswith("IAM_TOKEN.txt")
    }


def template(cloud: str, first_command: str) -> str:
    """Return SkyPilot's template with a command put first, and without the SSH key to all of the user's clusters."""
    text = (Path(sky.__file__).parent / "templates" / f"{cloud}-ray.yml.j2").read_text()
    text = re.sub(r'^ *"~/.ssh/sky-cluster-key":.*\n', "", text, flags=re.MULTILINE)
    before, after = text.split("\nsetup_commands:\n")
    return f"{before}\nsetup_commands:\n  - {first_command}\n{after}"


def _template(task: Any, to_provision: Any, *, _extra_launch_context: dict[str, Any], **_: Any) -> Any:
    lease = leases.get(_extra_launch_context["lease"])
    cloud, private = lease.offer.cloud, leases.private_dir(lease.id)
    keys, cutoff = key_files(cloud), budget.cutoff(lease.paid_until, lease.usd_per_hour)
    secret = " ".join(["~/.sky", "~/.sweeper", *(key.replace(" ", "\\ ") for key in keys)])
    watchdog = f"bash ~/{node_paths.BASE}/watchdog.sh start {lease.boot_by + _BOOT_GRACE_S:.0f} {cutoff:.0f} {lease.id}"
    path = private / "cluster.yml.j2"
    path.write_text(
        template(cloud, f"chmod go-rwx {secret}; touch ~/{node_paths.mark(lease.id)}; {watchdog}")
    )
    jsonl.swap_in(private / FOR_MACHINE / "cloud", cloud.encode())
    scripts = {
        f"~/{node_paths.BASE}/{name}": str(node_paths.SCRIPTS / name) for name in node_paths.SCRIPT_NAMES
    }
    return provision.TemplateSpec(str(path), {"credentials": keys | scripts})


def _with_provider_files(send: Callable[..., None]) -> Callable[..., None]:
    """Wrap the call that sends SkyPilot's files. The template's are copied before the machines' ids are known."""

    def send_all(cluster_name_on_cloud: str, mounts: dict[str, str], *args: Any, **kwargs: Any) -> None:
        folder = leases.private_dir(provisioner.lease_of(cluster_name_on_cloud).id) / FOR_MACHINE
        send(cluster_name_on_cloud, {f"~/{node_paths.PROVIDER}": str(folder)} | mounts, *args, **kwargs)

    return send_all


def _recorded(cloud: str, run_instances: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap the call that rents, so that the lease is written down around it and a cancelled one rents nothing."""

    def run(region: str, cluster_name: str, cluster_name_on_cloud: str, config: Any) -> Any:
        with skypilot.locked(leases.private_dir(cluster_name) / skypilot.RENTING):
            if (lease := leases.get(cluster_name)).cancelled:
                raise RuntimeError(f"{cluster_name} was cancelled.")
            # Elsewhere SkyPilot tries one zone after another.
            if not lease.rented or cloud not in direct.APIS:
                Cluster(cluster_name_on_cloud, config.provider_config, os.environ.get("AWS_PROFILE")).save(
                    lease.id
                )
            boot_timer.add_to(config.node_config, cloud, lease.boot_by + _BOOT_GRACE_S)
            leases.write(lease, "rented")
            try:
                record = run_instances(region, cluster_name, cluster_name_on_cloud, config)
            except Exception as error:
                if not Cluster.of(lease.id).ids and not provision.query_instances(
                    cloud, cluster_name, cluster_name_on_cloud, config.provider_config
                ):
                    why = skypilot.plain(error).strip().partition("\n")[0][:200]
                    leases.write(lease, "refused", why=why or "refused")
                raise
            cluster = Cluster.of(lease.id)
            cluster.head = record.head_instance_id
            cluster.ids = list(dict.fromkeys([record.head_instance_id, *record.created_instance_ids]))
            cluster.save(lease.id)
            return record

    return run


def _end_when_idle() -> None:
    """End the server soon after the last launch, as it takes over a gigabyte."""
    in_use, used = skypilot.server_dir() / skypilot.SERVER_IN_USE, time.monotonic()
    while True:
        time.sleep(1)
        try:
            with skypilot.locked(in_use, fcntl.LOCK_EX | fcntl.LOCK_NB):
                if time.monotonic() - used > _IDLE_S:
                    process_tree.kill(process_tree.descendants(psutil.Process()))
                    os._exit(0)  # holding the lock, so that the next launch waits and starts afresh
        except BlockingIOError:
            used = time.monotonic()
