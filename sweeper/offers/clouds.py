"""Lists what the catalogs leave unsaid about each cloud. docs/offers.md says where the figures come from."""

from dataclasses import dataclass

HOURS_A_MONTH = 730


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


TERMS = {
    "lambda": Terms("Lambda", ("~/.lambda_cloud/lambda_keys",), fixed_disk_gib=512),
    "runpod": Terms(
        "RunPod", ("~/.runpod/config.toml",), several_machines=False, disk_usd_per_gib_month=0.10
    ),
    "vast": Terms("Vast", ("~/.config/vastai/vast_api_key",), spot=True, several_machines=False),
    "aws": Terms(
        "AWS",
        ("~/.aws/credentials", "~/.aws/config"),
        "awscli",
        spot=True,
        disk_usd_per_gib_month=0.08,
        usd_per_gb_out=0.09,
    ),
    "gcp": Terms(
        "GCP",
        ("~/.config/gcloud/application_default_credentials.json",),
        "googleapiclient",
        spot=True,
        disk_usd_per_gib_month=0.10,
        usd_per_gb_out=0.12,
    ),
    "azure": Terms(
        "Azure",
        ("~/.azure/msal_token_cache.json",),
        "msrestazure",
        spot=True,
        disk_usd_per_gib_month=0.154,
        usd_per_gb_out=0.0875,
    ),
    "nebius": Terms(
        "Nebius",
        ("~/.nebius/credentials.json", "~/.nebius/NEBIUS_IAM_TOKEN.txt"),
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
