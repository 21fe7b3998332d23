"""What sweeper changes in its own SkyPilot server.

Only the rented cloud's key goes to the machine; the fuse is lit before anything is installed; the lease is
written down at the instant of renting; and the server ends when it is no longer used.
"""

import fcntl
import os
import re
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import psutil
import sky
from sky import provision
from sky.server import daemons, plugins
from sky.utils import registry

from sweeper.lease import budget, node_paths
from sweeper.providers import skypilot
from sweeper.providers.skypilot import provisioner
from sweeper.settings.cloud import CLOUDS
from sweeper.store import jsonl, leases

_IDLE_S = 120
_BOOT_GRACE_S = 30  # a laptop that is there gives up first


class Plugin(plugins.BasePlugin):
    def install(self, extension_context: plugins.ExtensionContext) -> None:
        for cloud in CLOUDS:
            # SkyPilot looks the template up under the cloud's name, and the calls under its module's.
            module = "lambda_cloud" if cloud == "lambda" else cloud
            own = provisioner.take_over() if cloud == "vast" else {}
            run_instances = own.get("run_instances", getattr(provision, module).run_instances)
            calls = SimpleNamespace(**own | {"run_instances": _recorded(cloud, run_instances)})
            for name in {cloud, module}:
                provision.register_provisioner(name, calls, template_override=_template)
        # Each would take a process, and seconds of every launch, to refresh records that sweeper never reads.
        daemons.INTERNAL_REQUEST_DAEMONS.clear()
        if extension_context.context is plugins.PluginContext.MAIN:
            threading.Thread(target=_end_when_idle, daemon=True).start()


def key_files(cloud: str) -> dict[str, str]:
    """The files that a machine needs to release itself, by their paths there."""
    known = registry.CLOUD_REGISTRY.from_str(cloud)
    assert known
    mounts = known.get_credential_file_mounts()
    paths = {there: Path(here).expanduser() for there, here in mounts.items()}
    # Nebius would add the whole of ~/.aws, for its buckets.
    foreign = "~/.aws/" if cloud != "aws" else "\0"
    return {
        there: str(here.resolve())
        for there, here in paths.items()
        if here.exists() and not there.startswith(foreign)
    }


def template(cloud: str, first_command: str) -> str:
    """SkyPilot's own, less the SSH key that opens all of the user's clusters, and with a command put first."""
    text = (Path(sky.__file__).parent / "templates" / f"{cloud}-ray.yml.j2").read_text()
    text = re.sub(r'^ *"~/.ssh/sky-cluster-key":.*\n', "", text, flags=re.MULTILINE)
    before, after = text.split("\nsetup_commands:\n")
    return f"{before}\nsetup_commands:\n  - {first_command}\n{after}"


def _template(task: Any, to_provision: Any, *, _extra_launch_context: dict[str, Any], **_: Any) -> Any:
    lease = leases.get(_extra_launch_context["lease"])
    cloud = lease.offer.cloud
    keys, cutoff = key_files(cloud), budget.cutoff(lease.limit, lease.usd_per_hour)
    private = " ".join(["~/.sky", "~/.sweeper", *(key.replace(" ", "\\ ") for key in keys)])
    times = f"{lease.boot_by + _BOOT_GRACE_S:.0f} {cutoff:.0f}"
    light = f"bash ~/{node_paths.BASE}/fuse.sh light {times} {cloud} {lease.id}"
    path = leases.private_dir(lease.id) / "cluster.yml.j2"
    path.write_text(template(cloud, f"chmod go-rwx {private}; touch ~/{node_paths.mark(lease.id)}; {light}"))
    scripts = {
        f"~/{node_paths.BASE}/{name}": str(node_paths.SCRIPTS / name) for name in node_paths.SCRIPT_NAMES
    }
    return provision.TemplateSpec(str(path), {"credentials": keys | scripts})


def _recorded(cloud: str, run_instances: Callable[..., Any]) -> Callable[..., Any]:
    def run(region: str, cluster_name: str, cluster_name_on_cloud: str, config: Any) -> Any:
        private = leases.private_dir(cluster_name)
        with skypilot.locked(private / skypilot.RENTING):
            if (lease := leases.get(cluster_name)).cancelled:
                raise RuntimeError(f"{cluster_name} was cancelled.")
            cluster = {"name": cluster_name_on_cloud, "provider": config.provider_config}
            cluster["aws_profile"] = os.environ.get("AWS_PROFILE")
            jsonl.write_json(private / skypilot.CLUSTER, cluster, durable=True)
            leases.write(lease, "rented")
            try:
                record = run_instances(region, cluster_name, cluster_name_on_cloud, config)
            except Exception as error:
                if not provision.query_instances(
                    cloud, cluster_name, cluster_name_on_cloud, config.provider_config
                ):
                    leases.write(
                        lease,
                        "refused",
                        why=skypilot.plain(error).strip().partition("\n")[0][:200] or "refused",
                    )
                raise
            jsonl.write_json(private / skypilot.CLUSTER, cluster | {"head": record.head_instance_id})
            return record

    return run


def _end_when_idle() -> None:
    """The server takes over a gigabyte, and is needed only for launches."""
    in_use, used = skypilot.server_dir() / skypilot.SERVER_IN_USE, time.monotonic()
    while True:
        time.sleep(1)
        try:
            with skypilot.locked(in_use, fcntl.LOCK_EX | fcntl.LOCK_NB):
                if time.monotonic() - used > _IDLE_S:
                    for child in psutil.Process().children(recursive=True):
                        with suppress(psutil.Error):
                            child.kill()
                    os._exit(0)  # holding the lock, so that the next launch waits and starts afresh
        except BlockingIOError:
            used = time.monotonic()
