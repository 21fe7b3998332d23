"""Sees or ends this machine's cluster by the calls that SkyPilot's autodown makes: `terminate.py see|end`.

It runs as a lone file in SkyPilot's own Python, on the clouds that have no direct call.
"""

import contextlib
import os
import subprocess
import sys


def main(action: str) -> None:
    # As in autodown, AWS and GCP are asked as the instance, whatever keys the user has put on the machine.
    for name in (
        "AWS_ACCESS_KEY_ID",
        "AWS_SECRET_ACCESS_KEY",
        "AWS_SESSION_TOKEN",
        "AWS_PROFILE",
        "GOOGLE_APPLICATION_CREDENTIALS",
    ):
        os.environ.pop(name, None)
    os.environ["AWS_SHARED_CREDENTIALS_FILE"] = os.environ["AWS_CONFIG_FILE"] = os.devnull

    from sky import provision
    from sky.utils import cluster_utils, yaml_utils

    config = yaml_utils.read_yaml(os.path.expanduser(cluster_utils.SKY_CLUSTER_YAML_REMOTE_PATH))
    cloud, name, settings = (
        cluster_utils.get_provider_name(config),
        config["cluster_name"],
        config["provider"],
    )
    if cloud == "azure":  # SkyPilot's client asks `az` for its tokens, here and in autodown
        subprocess.run(["az", "login", "--identity", "--output", "none"], check=action == "see")
    if action == "see":
        if not any(status for status, _ in provision.query_instances(cloud, name, name, settings).values()):
            sys.exit("the provider's list of machines does not have it")
        print("role" if cloud in ("aws", "gcp", "azure") else "account-key")
        return
    if config["max_workers"]:
        with contextlib.suppress(Exception):  # there may be none left
            provision.terminate_instances(cloud, name, settings, worker_only=True)
    # The head may be waiting with results, and has a watchdog of its own.
    if not os.path.exists(os.path.expanduser("~/.sweeper/node/worker")):
        provision.terminate_instances(cloud, name, settings)


if __name__ == "__main__":
    main(sys.argv[1])
