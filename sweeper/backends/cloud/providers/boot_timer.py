"""The timer that a machine starts as it boots. It releases the machine if sweeper never logs in.

A cloud supplies only the shell command with which a machine ends itself before it has any of sweeper's files.
"""

import shlex
from typing import Any

import yaml

# It looks for the watchdog's process, whose home it does not know and which may be in a Docker container.
# The first pause lets cron start the watchdog again after a restart.
_TIMER = (
    "while sleep 20; ! grep -qsa 'watchdog[.]sh.wait' /proc/[0-9]*/cmdline; "
    "do [ $(date +%s) -lt {until:.0f} ] || {{ {release}; }}; done"
)
_TOKEN = """sed 's/.*"access_token": *"\\([^"]*\\).*/Authorization: Bearer \\1/'"""
_DELETE = "curl -sf -m 30 -X DELETE -H @-"
_GCP = (
    "ask() { curl -sf -m 30 -H Metadata-Flavor:Google "
    "http://metadata.google.internal/computeMetadata/v1/instance/$1; }; "
    f"ask service-accounts/default/token | {_TOKEN} | "
    f"{_DELETE} https://compute.googleapis.com/compute/v1/$(ask zone)/instances/$(ask name)"
)
_AZURE = (
    'ask() { curl -sf -m 30 -H Metadata:true "http://169.254.169.254/metadata/$1&api-version=2021-02-01"; }; '
    f"ask 'identity/oauth2/token?resource=https://management.azure.com/' | {_TOKEN} | {_DELETE} "
    "\"https://management.azure.com$(ask 'instance/compute/resourceId?format=text')?api-version=2024-07-01\""
)


def command(until: float, release: str) -> str:
    """Return a command that starts the timer. From `until` on it repeats `release`, unless the watchdog has started."""
    timer = _TIMER.format(until=until, release=release)
    return f"setsid -f bash -c {shlex.quote(timer)} >/dev/null 2>&1 </dev/null"


def add_to(node_config: dict[str, Any], cloud: str, until: float) -> None:
    """Add the timer to what SkyPilot is about to ask AWS, GCP or Azure for."""
    if cloud == "aws":
        node_config["InstanceInitiatedShutdownBehavior"] = "terminate"
        node_config["UserData"] = _run_first(node_config["UserData"], command(until, "shutdown -h now"))
    elif cloud == "gcp":
        script = f"#!/bin/bash\n{command(until, _GCP)}\n"
        node_config["metadata"]["items"].append({"key": "startup-script", "value": script})
    elif cloud == "azure":
        machine, key = node_config["azure_arm_parameters"], "cloudInitSetupCommands"
        machine[key] = _run_first(machine[key], command(until, _AZURE))


def _run_first(cloud_config: str, first: str) -> str:
    config = yaml.safe_load(cloud_config)
    return "#cloud-config\n" + yaml.safe_dump(config | {"runcmd": [first, *config.get("runcmd", [])]})
