"""Lists what the catalogs leave unsaid about each cloud.

Traffic prices are those in SkyPilot 0.14's source. RunPod's disk price is from its docs. The other disk prices are US
list prices that were not checked against the clouds' own pages. Hyperbolic, Prime Intellect, Verda and Yotta are left
out, because their machines cannot release themselves.
"""

from dataclasses import dataclass
from typing import NamedTuple

from sweeper.offer import Offer

HOURS_A_MONTH = 730
_OWN_KEY = "a key for that machine alone"


@dataclass(frozen=True)
class Terms:
    title: str
    key_files: tuple[str, ...]  # any one of them means that there is an account
    module: str | None = None  # what its extra installs, if a plain install lacks it
    spot: bool = False
    several_machines: bool = True
    disk_usd_per_gib_month: float = 0.0  # 0: included in the price, or not known
    fixed_disk_gib: int | None = None  # where no size can be asked for, the least that a machine has
    usd_per_gb_out: float = 0.0
    more_boot_s: float = 0.0  # on top of the default `boot_timeout`, 70% of which is the provider's
    identity: str | None = None  # what the provider gives each machine, with which it can end itself


TERMS = {
    "lambda": Terms("Lambda", ("~/.lambda_cloud/lambda_keys",), fixed_disk_gib=512, more_boot_s=1800),
    "runpod": Terms(
        "RunPod",
        ("~/.runpod/config.toml",),
        several_machines=False,
        disk_usd_per_gib_month=0.10,
        more_boot_s=900,
        identity=_OWN_KEY,
    ),
    "vast": Terms(
        "Vast", ("~/.config/vastai/vast_api_key",), spot=True, several_machines=False, identity=_OWN_KEY
    ),
    "aws": Terms(
        "AWS",
        ("~/.aws/credentials", "~/.aws/config"),
        "awscli",
        spot=True,
        disk_usd_per_gib_month=0.08,
        usd_per_gb_out=0.09,
        identity="the instance's role",
    ),
    "gcp": Terms(
        "GCP",
        ("~/.config/gcloud/application_default_credentials.json",),
        "googleapiclient",
        spot=True,
        disk_usd_per_gib_month=0.10,
        usd_per_gb_out=0.12,
        identity="the instance's service account",
    ),
    "azure": Terms(
        "Azure",
        ("~/.azure/msal_token_cache.json",),
        "msrestazure",
        spot=True,
        disk_usd_per_gib_month=0.154,
        usd_per_gb_out=0.0875,
        identity="the machine's managed identity",
    ),
    "nebius": Terms(
        "Nebius",
        ("~/.nebius/credentials.json",),
        "nebius",
        spot=True,
        disk_usd_per_gib_month=0.071,
    ),
    "oci": Terms("OCI", ("~/.oci/config",), "oci", spot=True),
    "do": Terms(
        "DigitalOcean",
        ("~/.config/doctl/config.yaml", "~/Library/Application Support/doctl/config.yaml"),
        "pydo",
    ),
    "paperspace": Terms("Paperspace", ("~/.paperspace/config.json",)),
    "fluidstack": Terms("Fluidstack", ("~/.fluidstack/api_key",)),
    "cudo": Terms("Cudo", ("~/.config/cudo/cudo.yml",), "cudo_compute"),
}


def is_marketplace(offer: Offer) -> bool:
    """Return whether the machine belongs to a third party, who can read its disk."""
    return offer.cloud == "vast" or (offer.cloud == "runpod" and offer.instance.endswith("_COMMUNITY"))


class Tier(NamedTuple):
    """Is a cloud's own machines, or those of its marketplace. Each has a trial of its own."""

    cloud: str
    is_marketplace: bool

    @classmethod
    def of(cls, offer: Offer) -> "Tier":
        return cls(offer.cloud, is_marketplace(offer))


def is_datacenter(offer: Offer) -> bool:
    return offer.host.datacenter if offer.host else not is_marketplace(offer)


def gets_account_key(offer: Offer) -> bool:
    """Return whether the machine needs the account's key to release itself.

    RunPod does not say what a pod's own key may do, so in its own data centres the account's is the fallback.
    """
    return not is_marketplace(offer) and (offer.cloud == "runpod" or not TERMS[offer.cloud].identity)
