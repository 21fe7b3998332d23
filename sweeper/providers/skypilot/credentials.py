"""Asks a cloud whether it takes our key, with no server: `python -m sweeper.providers.skypilot.credentials CLOUD`."""

import sys

from sweeper.providers import skypilot
from sweeper.providers.vast.api import Vast


def refusal(name: str) -> str | None:
    try:
        if name == "vast":  # SkyPilot only looks for its key file
            Vast(tries=1).instances("")
            return None
        from sky.clouds.cloud import CloudCapability
        from sky.utils import registry

        cloud = registry.CLOUD_REGISTRY.from_str(name)
        assert cloud
        accepted, why = cloud.check_credentials(CloudCapability.COMPUTE)
    except Exception as error:  # each cloud's client raises errors of its own
        accepted, why = False, str(error) or type(error).__name__
    return None if accepted else " ".join(skypilot.plain(why).split())[:400]


if __name__ == "__main__":
    sys.exit(refusal(sys.argv[1]))
