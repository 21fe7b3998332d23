"""Works out what a remote machine gets of the project, and what would be wrong there. It writes nothing."""

import json
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from sweeper import notify, processes, programs, tracking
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
from sweeper.store.placeholders import fill, with_variables
from sweeper.store.remote.job import LAPTOP, WANDB
from sweeper.tracking import account

CHECK_S = 300
_WANDB_SETTINGS = ("WANDB_ENTITY", "WANDB_PROJECT", "WANDB_MODE", "WANDB_TAGS", "WANDB_NOTES")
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
    needs: requirements.Requirements
    setup: str
    results: str
    variables: dict[str, str]  # with their values: never to be printed
    warnings: list[str]

    @property
    def files(self) -> list[Path]:
        return self.project.files

    @property
    def credentials(self) -> list[str]:
        """Return the names of the secret variables and files that a machine gets besides its provider's key."""
        cloud = self.sweep.settings.cloud or Cloud()
        secret = ("WANDB_API_KEY", *cloud.results_env, *self.sweep.secrets)
        named = [name for name in self.variables if name in secret]
        return named + ["sweeper.notify"] * bool(self.sweep.settings.notify) + self.project.secret_names


def check(
    sweep: Sweep, results: str, variables: dict[str, str], setup: str = "", mounts: Sequence[str] = ()
) -> Upload:
    """Check the project, and return what to send. `mounts` are the other local paths that a machine gets."""
    imported = [name.partition(".")[0] for name in (*outside_imports(sweep), *_targets(sweep))]
    modules = ["optuna"] if sweep.settings.search or sweep.settings.early_stop else []
    if results == WANDB or account.wanted_mode(vars(sweep.settings.wandb)) != "disabled":
        modules += ["wandb", "wandb_workspaces"]
    modules += ["apprise"] if sweep.settings.notify else []
    if results not in (LAPTOP, WANDB):
        from sweeper.sync.bucket import module_for

        modules.append(module_for(results))
    python = interpreter.of(sweep)
    loaded = _try_the_entry(sweep, python)
    installed_from = _PACKAGING if sweep.settings.python else ()
    project = select(sweep, [setup, *map(str, loaded), *installed_from], partial(is_sent, sweep))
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
    size = sum(map(_size, [*(sweep.root / file for file in files), *map(Path, [*mounts, *taken])]))
    warnings = [*needs.notes, *_left_out(sweep, files, mounts), *project.notes]
    return Upload(sweep, project, size, needs, setup, results, variables, warnings)


def variables_for(sweep: Sweep, named: Sequence[str], results: str) -> dict[str, str]:
    """Return the variables that a machine gets: those `named`, and what W&B and the messages need."""
    variables = {name: os.environ[name] for name in named}
    variables |= {name: os.environ[name] for name in _WANDB_SETTINGS if name in os.environ}
    variables |= notify.variables(sweep.settings)
    key = tracking.api_key()
    if results == WANDB and not key:
        raise SweeperError(
            f"{sweep.source}: sweeper.cloud.results is wandb, which needs a key. {account.HOW_TO_LOG_IN}."
        )
    if key and (results == WANDB or account.wanted_mode(vars(sweep.settings.wandb)) in ("auto", "online")):
        variables |= {"WANDB_API_KEY": key, "WANDB_BASE_URL": account.base_url()}
    return variables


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


def _try_the_entry(sweep: Sweep, python: Interpreter) -> list[Path]:
    """Import the entry and `prepare`, and return the project's files that this loads."""
    if not (entries := [name for name in (sweep.settings.entry, sweep.settings.prepare) if name]):
        return []
    try:
        with tempfile.TemporaryDirectory() as run_dir:
            variables = fill(sweep.settings.env, run_dir, str(sweep.root), sweep.secrets, os.environ)
            env = with_variables(os.environ, variables, str(sweep.root))
            env |= {"PYTHONDONTWRITEBYTECODE": "1", "SWEEPER_LENT": python.lent()}
            env["PYTHONPATH"] = programs.with_site(env.get("PYTHONPATH"))
            said = processes.output(
                [python.executable, "-c", _TRY_IMPORT, *entries], CHECK_S, cwd=sweep.root, env=env
            )
        if not said.rstrip().endswith("]"):
            raise processes.Failed("The import ended the program.")
    except processes.Failed as error:
        last = "\n".join(error.stderr.strip().splitlines()[-6:]) or str(error)
        hint = interpreter.suggestion(last, sweep.root) if python.is_ours else ""
        raise SweeperError(
            f"{last}\n{sweep.source}: {' or '.join(entries)} cannot be imported{hint}. Nothing was started."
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


def _left_out(sweep: Sweep, files: list[Path], mounts: Sequence[str]) -> Iterator[str]:
    texts: dict[str, None] = {}
    for run in sweep.runs:
        map_text([run.config, run.argv or []], lambda text: texts.setdefault(text) or text)
    sent = {*files, *(parent for file in files for parent in file.parents)}
    for text in texts:
        named = text.replace(ROOT, str(sweep.root))
        with suppress(OSError, ValueError, RuntimeError):  # most text is no path
            path = Path(os.path.normpath(sweep.root / Path(named).expanduser()))
            if not path.exists() or str(path) in mounts or str(path) in ("/", "/tmp"):
                continue
            if not path.is_relative_to(sweep.root) or (Path(text).is_absolute()):
                yield f"The config names {named}, which another machine may not have: only the project goes there."
            elif path.relative_to(sweep.root) not in sent:
                yield (
                    f"The config names {named}, which is left out of the upload. "
                    "Fetch it in sweeper.prepare, or on a cloud mount it in the task file."
                )
