"""Asks a cloud whether it accepts the user's key, with no SkyPilot server. As a program, it exits with the refusal."""

import sys

from sweeper.backends.cloud.providers import direct, skypilot


def refusal(name: str) -> str | None:
    try:
        if name in direct.APIS:
            direct.APIS[name](patience_s=20).check_key()
            return None
        from sky.clouds.cloud import CloudCapability
        from sky.utils import registry

        cloud = registry.CLOUD_REGISTRY.from_str(name)
        assert cloud
        accepted, why = cloud.check_credentials(CloudCapability.COMPUTE)
    except Exception as error:  # each cloud's client raises errors of its own
        accepted, why = False, str(error) or type(error).__name__
    return None if accepted else " ".join(skypilot.plain(why).split())[:600]


if __name__ == "__main__":
    sys.exit(refusal(sys.argv[1]))
