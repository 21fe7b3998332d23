"""Builds the environment and command line that an attempt starts with."""

import re
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sweeper import programs
from sweeper.engine.device.warm import THREAD_VARIABLES
from sweeper.engine.hardware import AMD_VISIBLE, APPLE, job_gpus
from sweeper.engine.messages import Assignment, Setup
from sweeper.engine.ray.cluster import free_port
from sweeper.model import CONFIG_FILE, FROM, RUN_DIR
from sweeper.project import conda, interpreter
from sweeper.store.attempt_context import AttemptContext
from sweeper.store.folder import AttemptDir, Folder
from sweeper.store.placeholders import ASIDE, fill, fill_arguments, with_variables
from sweeper.store.resuming import resume_args
from sweeper.store.schema import StoredSettings

_PYTHON = re.compile(r"python(3[\d.]*)?")
_OF_A_SLURM_JOB = re.compile(r"SLURMD?_(?!(CONF|CONF_SERVER|TMPDIR)$).*")
_MOST_TITLE = 200
_JAX_SHARES = ("XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION")  # how much it is to preallocate


def for_helpers(base: Mapping[str, str], setup: Setup) -> dict[str, str]:
    """Return the environment of the warm server and of `prepare`, which serve all runs."""
    variables = fill(_warm_variables(setup.settings), setup.signals, setup.root, setup.secrets, base)
    return with_variables(base, variables, setup.root)


def _warm_variables(settings: Mapping[str, Any]) -> dict[str, str | None]:
    """Return the first run's `sweeper.env`, without what names a folder of that run's."""
    variables = settings.get("env", {})  # absent from older folders
    return {
        name: value
        for name, value in variables.items()
        if RUN_DIR not in str(value) and FROM not in str(value)
    }


def base_environment(env: Mapping[str, str], setup: Setup) -> dict[str, str]:
    base = {**env, **setup.secrets, "PYTHONUNBUFFERED": "1", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    for name in ("RANK", *(AMD_VISIBLE if job_gpus(env) else ())):
        base.pop(name, None)
    # A library that saw these would take the job for the run's own. Lightning, for one, would requeue it.
    if Path((setup.settings["command"] or [""])[0]).name != "srun":
        base = {ASIDE + name if _OF_A_SLURM_JOB.fullmatch(name) else name: base[name] for name in base}
    # Otherwise JAX takes 75% of a GPU as it starts, and TensorFlow nearly all, and no second run would fit.
    if {*base, *_warm_variables(setup.settings)}.isdisjoint(_JAX_SHARES):
        base.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    base.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    # JAX keeps no compiled code unless it is told where, and each run would compile the same functions again.
    base.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(setup.signals, "jax")))
    if any(word.startswith("${args") for word in setup.settings["command"] or ()):  # that of a W&B sweep file
        base["SWEEPER_AS_WANDB_AGENT"] = "1"
    if setup.read_only:
        base["PYTHONDONTWRITEBYTECODE"] = "1"
    base["SWEEPER_FOLDER"] = setup.folder
    if setup.snapshot:
        base["SWEEPER_FROZEN"] = str(frozen_copy(setup))
        base["SWEEPER_THAWED"] = str(Folder(Path(setup.folder)).thawed(setup.code))
    if setup.python:
        base["SWEEPER_LENT"] = interpreter.at(setup.python).lent()
    return interpreter.activated(base, setup.python)


def frozen_copy(setup: Setup) -> Path:
    return Path(setup.signals, "frozen")


def device(gpus: list[str]) -> str:
    return "cpu" if not gpus else "mps" if gpus == [APPLE] else "cuda"


def seconds(setting: str) -> float:
    return float(setting.removesuffix("s"))


def context(setup: Setup, assignment: Assignment, directory: AttemptDir, run_dir: Path) -> AttemptContext:
    settings, folder = setup.settings, Folder(Path(setup.folder))
    stack = [
        {
            "attempt_dir": str(folder.attempt(one.run.id, one.name).path),
            "run_dir": str(folder.run_dir(one.run.id)),
            "earlier": one.earlier,
        }
        for one in assignment.members
        if settings.get("stack") and assignment.sweep
    ]
    return AttemptContext(
        attempt_dir=str(directory.path),
        run_dir=str(run_dir),
        root=setup.root,
        entry=settings["entry"],
        earlier=assignment.earlier,
        started=time.time(),
        checkpoint_every_s=seconds(settings["checkpoint_every"]),
        stop_file=str(Path(setup.signals, f"{assignment.run.id}-{assignment.name}.stop")),
        metric=settings["metric"] and settings["metric"]["name"],
        secrets=list(setup.secrets),
        device=device(assignment.gpus),
        told_to_resume=bool(
            assignment.earlier
            and resume_args(assignment.run, settings["resume_args"], settings["resume_if"], run_dir)
        ),
        stack=stack,
    )


def title(assignment: Assignment) -> str:
    """Return the name that an attempt has in `ps`. It is empty for sweeper's own helpers."""
    text = f"sweeper {assignment.sweep} [{assignment.run.id[:8]}] {assignment.run.label}"[:_MOST_TITLE]
    text += f" and {len(assignment.others)} more" * bool(assignment.others)
    return "".join(one if one.isprintable() else "?" for one in text) if assignment.sweep else ""


def titled(argv: list[str], assignment: Assignment) -> list[str]:
    """Add the attempt's title to a command line that starts Python, which ignores an -X option that is not its own."""
    if title(assignment) and _PYTHON.fullmatch(Path(argv[0]).name):
        return [argv[0], "-X", title(assignment), *argv[1:]]
    return argv


def environment(base: Mapping[str, str], assignment: Assignment, context: AttemptContext) -> dict[str, str]:
    env = dict.fromkeys(THREAD_VARIABLES, str(assignment.threads)) | dict(base)
    read = re.findall(r"oc\.env:\s*(\w+)", str(assignment.run.config))  # of the job's, a config gets these
    env |= {name: base[ASIDE + name] for name in read if ASIDE + name in base}
    port = str(free_port())
    env |= {
        "CUDA_VISIBLE_DEVICES": ",".join(assignment.gpus) if context.device == "cuda" else "",
        # Runs that share a machine must not meet at torch's default port. torchrun reads the PET_ names.
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
        "PET_RDZV_ENDPOINT": f"127.0.0.1:{port}",
        "PET_NPROC_PER_NODE": str(max(1, len(assignment.gpus))),
    }
    if assignment.sweep:
        env["SWEEPER_TITLE"] = title(assignment)
    if assignment.run.argv:
        env["SWEEPER_LENT"] = ""
    extra = fill(assignment.env | assignment.run.env, context.run_dir, context.root, context.secrets, base)
    own = {name: extra.pop(name) for name in assignment.run.variables}
    first = extra.pop("PYTHONPATH", context.root)
    env = with_variables(env | extra, own, context.root)
    env["PYTHONPATH"] = programs.with_site(first, env.get("PYTHONPATH"))
    return env | context.environment()


def command_line(
    assignment: Assignment, context: AttemptContext, settings: StoredSettings, python: str | None = None
) -> list[str] | None:
    if assignment.run.argv:
        argv = [word.replace(CONFIG_FILE, str(context.attempt.config)) for word in assignment.run.argv]
        if assignment.earlier:
            argv += resume_args(
                assignment.run, settings["resume_args"], settings["resume_if"], Path(context.run_dir)
            )
        # A name such as /usr/bin/python3.12 is not the `python` of its folder.
        if python and argv[0] in ("python", "python3"):
            argv[0] = python
        if Path(argv[0]).name == "env":
            argv = [
                re.sub("^PYTHONPATH=(.*)", lambda m: f"PYTHONPATH={programs.with_site(m[1])}", word)
                for word in argv
            ]
        return fill_arguments(conda.unbuffered(argv), context.run_dir, context.root)
    # On macOS a fork crashes in Metal, and in the system's libraries that urllib calls.
    forks = settings["fork"] and context.device != "mps" and sys.platform != "darwin"
    # The loader, Python and any library may read a variable as they start, so a fork cannot be given others.
    if assignment.sweep and assignment.run.variables != _warm_variables(settings):
        forks = False
    return None if forks else programs.command_in(python or sys.executable, "attempt")
