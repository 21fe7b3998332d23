"""Ends this machine's cluster by the calls that SkyPilot's autodown makes. Runs in SkyPilot's own Python."""

import contextlib
import os


def main() -> None:
    from sky import provision
    from sky.utils import cluster_utils, yaml_utils

    config = yaml_utils.read_yaml(os.path.expanduser(cluster_utils.SKY_CLUSTER_YAML_REMOTE_PATH))
    cluster = (cluster_utils.get_provider_name(config), config["cluster_name"], config["provider"])
    if config["max_workers"]:
        with contextlib.suppress(Exception):  # there may be none left
            provision.terminate_instances(*cluster, worker_only=True)
    # The head may be waiting with results, and has a fuse of its own.
    if not os.path.exists(os.path.expanduser("~/.sweeper/node/worker")):
        provision.terminate_instances(*cluster)


if __name__ == "__main__":
    main()
