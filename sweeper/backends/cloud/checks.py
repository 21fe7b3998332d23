"""Checks everything that can be found wrong before renting. Nothing here rents or writes to the sweep folder."""

import os
import site
import tempfile
from pathlib import Path

from sweeper import processes, programs, tracking
from sweeper.backends.cloud.providers.skypilot.task import TaskFile
from sweeper.backends.remote import preflight
from sweeper.backends.remote.payload import names_a_key_file
from sweeper.backends.remote.preflight import CHECK_S, Upload
from sweeper.config import bundle_root
from sweeper.errors import SweeperError
from sweeper.model import Sweep
from sweeper.settings.cloud import Cloud
from sweeper.store.placeholders import Redactor
from sweeper.store.remote.job import LAPTOP, WANDB
from sweeper.text import decode
from sweeper.tracking import account

_NO_CREDENTIALS = (
    "PATH",
    "LANG",
    "PYTHONPATH",
    "REQUESTS_CA_BUNDLE",
    "SSL_CERT_FILE",
    "HTTPS_PROXY",
    "NO_PROXY",
)


def check(sweep: Sweep, results: str | None = None) -> tuple[Upload, TaskFile]:
    """Check the sweep, and return what to send. `results` overrides the config's."""
    cloud = sweep.settings.cloud or Cloud()
    results = results or _results(sweep, cloud)
    if unset := [name for name in cloud.results_env if not os.environ.get(name)]:
        raise SweeperError(
            f"{sweep.source}: sweeper.cloud.results_env names {', '.join(unset)}, which is not set here."
        )
    variables = preflight.variables_for(sweep, cloud.results_env, results)
    if withheld := [name for name in sweep.secrets if name not in variables]:
        raise SweeperError(
            f"{sweep.source}: the config reads {', '.join(withheld)}, and a rented machine gets no secret unless it is "
            "named. Add it to sweeper.cloud.results_env."
        )
    _refuse_expiring_login(sweep, results, variables)
    task = task_of(sweep)
    upload = preflight.check(sweep, results, variables, task.setup, list(task.local_mounts))
    if results not in (LAPTOP, WANDB):
        _try_the_bucket(sweep, results, variables)
    return upload, task


def _results(sweep: Sweep, cloud: Cloud) -> str:
    if cloud.results:
        return cloud.results
    if tracking.api_key() and account.wanted_mode(vars(sweep.settings.wandb)) in ("auto", "online"):
        return WANDB
    raise SweeperError(
        f"{sweep.source}: results must leave a rented machine before it goes, and have nowhere to go. Choose one:\n"
        "  sweeper.cloud.results=s3://BUCKET/PATH   a bucket; name its keys' variables in sweeper.cloud.results_env\n"
        "  sweeper.cloud.results=wandb              W&B artifacts; the default after `wandb login`\n"
        "  sweeper.cloud.results=laptop             the machine waits, billing, until you pull or the budget ends"
    )


def _refuse_expiring_login(sweep: Sweep, results: str, variables: dict[str, str]) -> None:
    """Raise if the bucket's login can end before the sweep does. The machine would then wait, billing."""
    google = "GOOGLE_APPLICATION_CREDENTIALS"
    if results.startswith("s3") and "AWS_SESSION_TOKEN" in variables:
        what, fix = "AWS_SESSION_TOKEN", "an IAM user's access key"
    elif (
        results.startswith(("gs:", "gcs:"))
        and names_a_key_file(google, variables.get(google, ""))
        and '"service_account"' not in decode(Path(variables[google]).read_bytes())
    ):
        what, fix = f"{google}, a login", "a service account's key file"
    else:
        return
    raise SweeperError(
        f"{sweep.source}: sweeper.cloud.results_env names {what}, which can expire before the results are saved. "
        f"Use {fix} that is limited to the bucket."
    )


def task_of(sweep: Sweep) -> TaskFile:
    cloud = sweep.settings.cloud or Cloud()
    name = Path(cloud.task or f"tasks/{'gpu' if sweep.takes_gpus else 'cpu'}.yaml").expanduser()
    own, bundled = sweep.root / name, bundle_root() / name
    is_bundled = not own.exists() and bundled.is_file() and name.parts[0] == "tasks"
    return TaskFile.read(bundled if is_bundled else own, sweep.root)


def _check_bucket(url: str, variables: dict[str, str], *flags: str) -> str | None:
    """Try the bucket with only the machine's variables, and return what failed. A key in ~/.aws would not be there."""
    env = {name: os.environ[name] for name in _NO_CREDENTIALS if name in os.environ}
    env |= {"PYTHONUSERBASE": site.getuserbase(), "AWS_EC2_METADATA_DISABLED": "true", "NO_GCE_CHECK": "true"}
    env |= {
        name: os.path.abspath(value) if names_a_key_file(name, value) else value
        for name, value in variables.items()
    }
    try:
        with tempfile.TemporaryDirectory() as home:
            command = programs.command("bucket-check", url, *flags)
            processes.output(command, CHECK_S, cwd=home, env=env | {"HOME": home})
    except processes.Failed as error:
        return Redactor((), variables).text(str(error))
    return None


def why_no_fleet(upload: Upload) -> str | None:
    """Race several writers for one name in the bucket, and return what to tell the user unless just one won."""
    if why := _check_bucket(upload.results, upload.variables, "--race"):
        return (
            f"A fleet needs a bucket with conditional writes, and in {upload.results} they do not work: "
            f"{why.removeprefix('OSError: ').rstrip('.')}. So only single leases are offered."
        )
    return None


def _try_the_bucket(sweep: Sweep, url: str, variables: dict[str, str]) -> None:
    if why := _check_bucket(url, variables):
        named = ", ".join((sweep.settings.cloud or Cloud()).results_env) or "none"
        raise SweeperError(
            f"{sweep.source}: sweeper.cloud.results: cannot write to {url}: {why}\n"
            f"The machine has only the variables named in sweeper.cloud.results_env (now: {named}). For S3 those are "
            "AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and, away from AWS, AWS_ENDPOINT_URL. The bucket must exist."
        )
