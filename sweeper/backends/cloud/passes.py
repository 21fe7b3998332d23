"""Remembers the accounts whose machines have been seen to delete themselves."""

import hashlib
import os
import time
from contextlib import closing, suppress
from pathlib import Path

from sweeper.backends.cloud.providers import accounts
from sweeper.offer import Offer
from sweeper.offers.clouds import is_marketplace
from sweeper.store import jsonl, leases


def path() -> Path:
    return leases.user_dir() / "trials.jsonl"


def key_hash(cloud: str) -> str:
    """Return a hash that changes with the key that would rent on this cloud."""
    # Azure's tokens change at each renewal, and its list of subscriptions does not.
    file = Path.home() / ".azure/azureProfile.json" if cloud == "azure" else accounts.key_file(cloud)
    digest = hashlib.sha256()
    with suppress(OSError):
        digest.update(file.read_bytes() if file else b"")
    if cloud == "aws":  # with an endpoint, the variables are a bucket's
        names = ["AWS_PROFILE"] + ["AWS_ACCESS_KEY_ID"] * ("AWS_ENDPOINT_URL" not in os.environ)
        digest.update(" ".join(os.environ.get(name, "") for name in names).strip().encode())
    return digest.hexdigest()


def record(cloud: str, key: str, passed: bool = True, marketplace: bool = True) -> None:
    """Save a trial's verdict. `key` is the `key_hash` with which it rented."""
    leases.user_dir().mkdir(mode=0o700, exist_ok=True)
    with closing(jsonl.Appender(path())) as file:
        file.append(
            {"t": time.time(), "cloud": cloud, "key": key, "marketplace": marketplace, "passed": passed}
        )


def covers(offer: Offer) -> bool:
    """Say whether this account's last trial shows that the offer's machine can delete itself.

    A pod in RunPod's own data centres may have used the account's key, which a marketplace host never gets. So its
    pass says nothing of those.
    """
    ours = offer.cloud, key_hash(offer.cloud)
    passed = {
        line.get("marketplace") is True: line.get("passed") is True
        for line in jsonl.read(path())
        if (line.get("cloud"), line.get("key")) == ours
    }
    return passed.get(is_marketplace(offer), passed.get(True, False))
