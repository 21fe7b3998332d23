"""Checks everything that can be found wrong before renting. Nothing here rents or writes to the sweep folder."""

import json
import os
import site
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from sweeper import notify, processes, programs, tracking
from sweeper.backends.cloud.providers.skypilot.task import TaskFile
from sweeper.backends.remote.payload import names_a_key_file
from sweeper.config import bundle_root
from sweeper.errors import SweeperError
from sweeper.model import ROOT, Sweep, map_text
from sweeper.nested import flatten
from sweeper.project import interpreter, requirements, snapshot
from sweeper.project.imports import outside_imports
from sweeper.project.interpreter import Interpreter
from sweeper.project.selection import Selection, select
from sweeper.settings.cloud import Cloud
from sweeper.store.folder import Folder
from sweeper.store.leases import LAPTOP, WANDB
from sweeper.store.placeholders import Redactor
from sweeper.tracking import account

_CHECK_S = 300
_WANDB_SETTINGS = ("WANDB_ENTITY", "WANDB_PROJECT", "WANDB_MODE", "WANDB_TAGS", "WANDB_NOTES")
_NO_CREDENTIALS = (
    "PATH",
    "LANG",
    "PYTHONPATH",
    "REQUESTS_CA_BUNDLE",
    "SSL_CERT_FILE",
    "HTTPS_PROXY",
    "NO_PROXY",
)
_PACKAGING = ("pyproject.toml", "uv.lock", "uv.toml", "setup.py", "setup.cfg")
_TRY_IMPORT = """
import json, sys
from sweeper.trial.entry import find
for entry in sys.argv[1:]:
    find(entry, ".")
files = [getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())]
print("\\n" + json.dumps(files, default=str))
"""


@dataclass(frozen=True)
class Upload:
    """What a machine gets."""

    sweep: Sweep
    project: Selection
    upload_bytes: int
    needs: requirements.Needs
    task: TaskFile
    results: str
    variables: dict[str, str]  # with their values: never to be printed
    warnings: list[str]

    @property
    def cloud(self) -> Cloud:
        return self.sweep.settings.cloud or Cloud()

    @property
    def files(self) -> list[Path]:
        return self.project.files

    @property
    def credentials(self) -> list[str]:
        """Return the names of the secret variables and files that a machine gets besides its provider's key."""
        secret = ("WANDB_API_KEY", *self.cloud.results_env, *self.sweep.secrets)
        named = [name for name in self.variables if name in secret]
        return named + ["sweeper.notify"] * bool(self.sweep.settings.notify) + self.project.secret_names


def check(sweep: Sweep, results: str | None = None, free: bool = False) -> Upload:
    """Check the sweep, and return what to send. `results` overrides the config's.

    With `free` it is for SSH hosts, to which `sweeper.cloud` does not apply. They get the config's secrets.
    """
    cloud = sweep.settings.cloud or Cloud()
    if free:
        cloud = Cloud(results=LAPTOP, results_env=[name for name in sweep.secrets if os.environ.get(name)])
    results = results or _results(sweep, cloud)
    variables = _variables(sweep, cloud, results, free)
    task = TaskFile({}, "") if free else TaskFile.read(_task_path(sweep, cloud), sweep.root)
    imported = [name.partition(".")[0] for name in (*outside_imports(sweep), *_targets(sweep))]
    modules = ["optuna"] if sweep.settings.search or sweep.settings.early_stop else []
    if results == WANDB or account.wanted_mode(vars(sweep.settings.wandb)) != "disabled":
        modules += ["wandb", "wandb_workspaces"]
    modules += ["apprise"] if sweep.settings.notify else []
    if results not in (LAPTOP, WANDB):
        from sweeper.sync.bucket import module_for

        modules.append(module_for(results))
        _try_the_bucket(sweep, results, variables)
    python = interpreter.of(sweep)
    loaded = _try_the_entry(sweep, python, free)
    installed_from = _PACKAGING if sweep.settings.python else ()
    project = select(sweep, [task.setup, *map(str, loaded), *installed_from], partial(is_sent, sweep))
    files = [*project.files, *project.secrets]
    if missing := sorted(set(loaded) - set(files)):
        raise SweeperError(
            f"{sweep.source}: the entry imports {missing[0]}, which git or .skyignore leaves out. "
            f"To send it, add to .skyignore: !{missing[0]}"
        )
    if sweep.settings.python:
        needs = requirements.apart(sweep.root, modules, python, imported, Path("uv.lock") in files)
    else:
        needs = requirements.needs(sweep.root, [*imported, *modules])
    taken = {sweep.sources.get(name, "") for run in sweep.runs for name in run.sources or ()} - {""}
    size = sum(map(_size, [*(sweep.root / file for file in files), *map(Path, [*task.local_mounts, *taken])]))
    warnings = [*needs.notes, *_left_out(sweep, files, task, free), *project.notes]
    return Upload(sweep, project, size, needs, task, results, variables, warnings)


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


def _variables(sweep: Sweep, cloud: Cloud, results: str, free: bool) -> dict[str, str]:
    if unset := [name for name in cloud.results_env if not os.environ.get(name)]:
        raise SweeperError(
            f"{sweep.source}: sweeper.cloud.results_env names {', '.join(unset)}, which is not set here."
        )
    variables = {name: os.environ[name] for name in cloud.results_env}
    variables |= {name: os.environ[name] for name in _WANDB_SETTINGS if name in os.environ}
    variables |= notify.variables(sweep.settings)
    key = tracking.api_key()
    if results == WANDB and not key:
        raise SweeperError(
            f"{sweep.source}: sweeper.cloud.results is wandb, which needs a key. {account.HOW_TO_LOG_IN}."
        )
    if key and (results == WANDB or account.wanted_mode(vars(sweep.settings.wandb)) in ("auto", "online")):
        variables |= {"WANDB_API_KEY": key, "WANDB_BASE_URL": account.base_url()}
    if not free and (withheld := [name for name in sweep.secrets if name not in variables]):
        raise SweeperError(
            f"{sweep.source}: the config reads {', '.join(withheld)}, and a rented machine gets no secret unless it is "
            "named. Add it to sweeper.cloud.results_env."
        )
    return variables


def _task_path(sweep: Sweep, cloud: Cloud) -> Path:
    name = Path(cloud.task or f"tasks/{'gpu' if sweep.takes_gpus else 'cpu'}.yaml").expanduser()
    own, bundled = sweep.root / name, bundle_root() / name
    return bundled if not own.exists() and bundled.is_file() and name.parts[0] == "tasks" else own


def is_sent(sweep: Sweep, file: Path) -> bool:
    """Say whether a file is the project's. In a checkout, the bundle's root is the whole repository."""
    in_bundle = sweep.bundled or sweep.root == bundle_root()
    # A copy of sweeper would hide the one that we send.
    return not in_bundle or file.parts[0] not in ("sweeper", "tests", "docs", "benchmarks")


def frozen_files(upload: Upload, folder: Folder, code: str) -> dict[str, bytes]:
    """Return the contents that a machine gets of the files in a stored version of the code.

    An earlier release may have stored a file that is held back.
    """
    sweep, held = upload.sweep, {*upload.project.secrets, *upload.project.held_back}
    stored = snapshot.read(folder.snapshot(code)) if sweep.settings.freeze else {}
    return {
        name: content
        for name, content in stored.items()
        if is_sent(sweep, Path(name)) and Path(name) not in held
    }


def _targets(sweep: Sweep) -> Iterator[str]:
    """Yield the modules that Hydra's `instantiate` will import, and a command that is a package's program."""
    for run in sweep.runs:
        yield from (str(value) for key, value in flatten(run.config).items() if key.endswith("_target_"))
    yield from (word.replace("torchrun", "torch") for word in (sweep.settings.command or [])[:1])


def _size(path: Path) -> int:
    try:
        return (
            sum(map(_size, path.iterdir()))
            if path.is_dir() and not path.is_symlink()
            else path.stat().st_size
        )
    except OSError:
        return 0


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
            processes.output(command, _CHECK_S, cwd=home, env=env | {"HOME": home})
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


def _try_the_entry(sweep: Sweep, python: Interpreter, free: bool) -> list[Path]:
    """Import the entry and `prepare`, and return the project's files that this loads."""
    if not (entries := [name for name in (sweep.settings.entry, sweep.settings.prepare) if name]):
        return []
    env = dict(os.environ, PYTHONDONTWRITEBYTECODE="1", SWEEPER_LENT=python.lent())
    env["PYTHONPATH"] = programs.with_site(env.get("PYTHONPATH"))
    try:
        said = processes.output(
            [python.executable, "-c", _TRY_IMPORT, *entries], _CHECK_S, cwd=sweep.root, env=env
        )
        if not said.rstrip().endswith("]"):
            raise processes.Failed("The import ended the program.")
    except processes.Failed as error:
        last = "\n".join(error.stderr.strip().splitlines()[-6:]) or str(error)
        hint = interpreter.suggestion(last, sweep.root) if python.is_ours else ""
        raise SweeperError(
            f"{last}\n{sweep.source}: {' or '.join(entries)} cannot be imported{hint}. "
            f"Nothing was {'started' if free else 'rented'}."
        ) from None
    ours = [
        Path(sys.prefix),
        Path(sys.base_prefix),
        Path(__file__).parents[2],
        Path(python.executable).parents[1],
    ]
    paths = (Path(name) for name in json.loads(said.splitlines()[-1]) if name)
    return [
        path.relative_to(sweep.root)
        for path in paths
        if path.is_relative_to(sweep.root) and not any(path.is_relative_to(place) for place in ours)
    ]


def _left_out(sweep: Sweep, files: list[Path], task: TaskFile, free: bool) -> Iterator[str]:
    texts: dict[str, None] = {}
    for run in sweep.runs:
        map_text([run.config, run.argv or []], lambda text: texts.setdefault(text) or text)
    sent = {*files, *(parent for file in files for parent in file.parents)}
    for text in texts:
        named = text.replace(ROOT, str(sweep.root))
        with suppress(OSError, ValueError, RuntimeError):  # most text is no path
            path = Path(os.path.normpath(sweep.root / Path(named).expanduser()))
            if not path.exists() or str(path) in task.local_mounts or str(path) in ("/", "/tmp"):
                continue
            if not path.is_relative_to(sweep.root) or (Path(text).is_absolute()):
                lacks = "each host must have already" if free else "the machine will not have"
                yield f"The config names {named}, which {lacks}: only the project goes there."
            elif path.relative_to(sweep.root) not in sent:
                yield (
                    f"The config names {named}, which is left out of the upload. "
                    f"Fetch it in sweeper.prepare{'' if free else ', or mount it in the task file'}."
                )
