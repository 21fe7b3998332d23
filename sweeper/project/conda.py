"""Activates a conda environment, and keeps `conda run` from holding a run's output back."""

import json
import os
import shlex
import shutil
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

from sweeper import processes

_PATIENCE_S = 120
_PRINT_VARIABLES = "import json, os; print(json.dumps(dict(os.environ)))"
_OF_THE_SHELL = ("_", "SHLVL", "PWD", "OLDPWD")


def activated(env: Mapping[str, str], python: str) -> dict[str, str]:
    """Return the variables as `conda activate` leaves them for a Python's environment. It may raise `Failed`."""
    active = env.get("CONDA_PREFIX")
    if active and Path(active).resolve() == Path(python).parents[1].resolve():
        return dict(env)
    found = _activate(frozenset(env.items()), python)
    kept = {name: env[name] for name in _OF_THE_SHELL if name in env}
    return {name: value for name, value in found.items() if name not in _OF_THE_SHELL} | kept


@cache
def _activate(variables: frozenset[tuple[str, str]], python: str) -> dict[str, str]:
    env, prefix = dict(variables), Path(python).parents[1]
    try:
        script = _script_from_conda(env, prefix) or _script_without_conda(prefix)
        # As under conda, a script that fails does not stop the others. Packages write theirs for bash.
        report = shlex.join([python, "-I", "-S", "-c", _PRINT_VARIABLES])
        shell = [shutil.which("bash") or "/bin/sh", "-c", f"{{\n{script}\n}} >&2\nexec {report}"]
        return dict(json.loads(processes.output(shell, _PATIENCE_S, env=env)))
    except (processes.Failed, OSError, ValueError) as error:
        raise processes.Failed(f"activating {prefix} failed: {error}") from None


def _script_from_conda(env: dict[str, str], prefix: Path) -> str | None:
    """Return the shell code that `conda activate` runs, or None without a conda that works on this machine."""
    conda = shutil.which(env.get("CONDA_EXE") or "conda", path=env.get("PATH", os.defpath))
    try:
        return conda and processes.output(
            [conda, "shell.posix", "activate", str(prefix)], _PATIENCE_S, env=env
        )
    except (processes.Failed, OSError):
        return None


def _script_without_conda(prefix: Path) -> str:
    """Return shell code that sets an environment's variables and runs its scripts, as for one of mamba or pixi."""
    variables: dict[str, object] = {}
    for path in sorted(prefix.glob("etc/conda/env_vars.d/*")):
        variables |= json.loads(path.read_bytes())
    if (state := prefix / "conda-meta" / "state").is_file():
        variables |= json.loads(state.read_bytes()).get("env_vars", {})
    variables |= {"CONDA_PREFIX": prefix, "CONDA_DEFAULT_ENV": prefix}
    exports = [f"{name}={value}" for name, value in variables.items() if value != "***unset***"]
    return "\n".join(
        [
            *(f"export {shlex.quote(one)}" for one in exports),
            f'export PATH={shlex.quote(str(prefix / "bin"))}:"$PATH"',
            *(f". {shlex.quote(str(path))}" for path in sorted(prefix.glob("etc/conda/activate.d/*.sh"))),
        ]
    )


def unbuffered(argv: Sequence[str]) -> list[str]:
    """Return a command in which `conda run` passes output on as it comes, and not when the run has ended."""
    for index in range(1, len(argv)):
        if argv[index] == "run" and Path(argv[index - 1]).name == "conda":
            return [*argv[: index + 1], "--no-capture-output", *argv[index + 1 :]]
    return list(argv)
