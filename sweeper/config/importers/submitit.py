"""Reads the settings of Hydra's submitit launcher as a `sweeper.slurm` section."""

import re
from typing import Any

from sweeper.config import tree
from sweeper.config.reading import section
from sweeper.config.resolve import Resolver, file_of
from sweeper.config.tree import Tree
from sweeper.errors import SweeperError
from sweeper.model import map_text
from sweeper.settings.slurm import NAMES, RESERVED, Slurm

# The plugin need not be installed. A launcher file that builds on one of its configs is known by this target.
STAND_INS = {
    f"hydra/launcher/submitit_{kind}": {
        "_target_": f"hydra_plugins.hydra_submitit_launcher.submitit_launcher.{kind.capitalize()}Launcher"
    }
    for kind in ("slurm", "local")
}
# sweeper names, logs, starts and requeues its jobs itself.
_OURS = (
    "submitit_folder",
    "name",
    "stderr_to_stdout",
    "signal_delay_s",
    "max_num_timeout",
    "srun_args",
    "python",
)
_PLUGINS_PARALLELISM = 256
_MEMORY_GIB = {"K": 2**-20, "M": 2**-10, "": 2**-10, "G": 1, "T": 2**10}


def as_typed(data: Any, config_path: str, text: str) -> Any:
    """Return a config file's data with the launcher's words for sbatch as they were typed."""
    is_launcher = config_path.startswith("hydra/launcher/") or re.search(r"@package\s+hydra.launcher", text)
    for path in (("hydra", "launcher"), *([()] if is_launcher else [])):
        if isinstance(launcher := tree.at(data, path), dict):
            data = tree.put(data, path, tree.as_typed(launcher, (*NAMES, "comment", "additional_parameters")))
    return data


def _launcher(raw: Tree) -> str:
    """Return the launcher's option and class together. Either may be a project's own."""
    chosen = tree.get(raw, "hydra.runtime.choices.hydra/launcher")
    return f"{chosen} {tree.get(raw, 'hydra.launcher._target_')}".lower()


def environment(raw: Tree, run_id: str) -> dict[str, str]:
    """Return the variables with which `submitit.JobEnvironment()` describes a job of one task."""
    if "submitit" not in _launcher(raw):
        return {}
    return {"SUBMITIT_EXECUTOR": "local", "SUBMITIT_LOCAL_JOB_ID": str(int(run_id, 16))}


def settings(raw: Tree, resolver: Resolver, source: str, notes: list[str], on_slurm: bool) -> Tree:
    """Return the settings that Hydra's launcher amounts to, and note those that are not used.

    The launcher alone does not send a sweep to Slurm. What `sweeper.slurm` says is laid over the result.
    """
    name = tree.get(raw, "hydra.runtime.choices.hydra/launcher") or "basic"
    keys = [key for key in tree.get(raw, "hydra.launcher") or {} if key != "_target_"]
    if re.search(r"^submitit_slurm |slurm\w*$", _launcher(raw)):
        if on_slurm:
            return {"slurm": _section(raw, keys, resolver, source, notes)}
        notes.append(f"Hydra's {name} launcher is not used. To submit jobs with its settings, add --slurm.")
    elif on_slurm and keys:
        notes.append(
            f"Hydra's {name} launcher is not submitit_slurm, so these are not used: {', '.join(keys)}. "
            "Put what the jobs need in sweeper.slurm."
        )
    elif name != "basic":
        notes.append(f"Hydra's {name} launcher is not used: sweeper starts the runs itself.")
    return {}


def _section(raw: Tree, keys: list[str], resolver: Resolver, source: str, notes: list[str]) -> Tree:
    where = f"{file_of(raw, 'hydra.launcher', source)}: hydra.launcher"
    given = {key: resolver.value(("hydra", "launcher", key)) for key in keys if key not in _OURS}
    unused = [key for key in keys if key in _OURS and raw["hydra"]["launcher"][key]]
    try:
        more = given.pop("additional_parameters", None) or {}
        given |= {key.replace("-", "_"): value for key, value in more.items()}
        found = _translated({key: value for key, value in given.items() if value is not None}, unused)
    except (AttributeError, TypeError, ValueError) as error:
        raise SweeperError(f"{where} has a value that sweeper cannot read ({error}). Correct it.") from None
    slurm = (
        section.validated({"slurm": found}, lambda key: f"{where}, read as sweeper.slurm").slurm or Slurm()
    )
    notes.append("Slurm jobs take their settings from Hydra's submitit launcher. Each job does many runs.")
    if unused:
        notes.append(
            f"Of hydra.launcher, these are not used: {', '.join(unused)}. A run is one process on one node, and "
            "sweeper names, logs and requeues its jobs itself."
        )
    if tree.get(raw, "sweeper.resources.gpus") is None and not slurm.shares_a_gpu:
        count = int(found.setdefault("gpus", "0").rpartition(":")[2])
        if count > 1:
            notes.append(
                f"A run gets one of its job's {count} GPUs. For all, set sweeper.resources.gpus={count}."
            )
        elif not count and tree.get(raw, "sweeper.slurm.gpus") is None:
            notes.append(
                "The launcher asks for no GPU, so runs may train on the CPU. Where whole nodes come with their "
                "GPUs, add: sweeper.slurm.gpus=1 sweeper.slurm.options.gres=false"
            )
    escaped: Tree = map_text(found, tree.literal)  # the section is resolved once more
    return escaped


def _translated(given: dict[str, Any], unused: list[str]) -> Tree:
    """Return the section for the launcher's settings, and add to `unused` the names of those that it leaves out."""

    def first(*keys: str) -> tuple[str, Any]:
        """Take out settings that mean the same, and return the first one that is given."""
        taken = [(key, given.pop(key)) for key in keys if key in given]
        unused.extend(f"{key} (for {taken[0][0]})" for key, value in taken[1:] if value)
        return taken[0] if taken else ("", None)

    found: Tree = {key: given.pop(key) for key in (*NAMES, "setup") if key in given}
    tasks = int(first("ntasks_per_node", "tasks_per_node")[1] or 1)
    unused += ["tasks_per_node"] * (tasks > 1) + ["nodes"] * (int(given.pop("nodes", 1)) > 1)
    found["time"] = _duration(str(first("time", "timeout_min")[1] or 60))  # the plugin's default
    if (jobs := given.pop("array_parallelism", _PLUGINS_PARALLELISM)) != _PLUGINS_PARALLELISM:
        found["jobs"] = jobs

    gres = [one for one in str(given.pop("gres", "")).split(",") if one]
    if gpus_in_gres := [one for one in gres if re.match(r"gpu(:|$)", one)]:
        given["gres"] = gpus_in_gres[0][len("gpu:") :] or 1
        gres.remove(gpus_in_gres[0])
    asking = ("gres", "gpus_per_node", "gpus", "gpus_per_task")
    given = {key: value for key, value in given.items() if key not in asking or str(value) != "0"}
    key, asked = first(*asking)
    gpus = 0
    if key:
        kind, _, number = str(asked if re.search(r"(^|:)\d+$", str(asked)) else f"{asked}:1").rpartition(":")
        gpus = int(number) * (tasks if key == "gpus_per_task" else 1)
        found["gpus"] = f"{kind}:{gpus}".removeprefix(":")
    if gres:
        given["gres"] = ",".join(gres)

    key, cpus = first("cpus_per_task", "cpus_per_gpu")
    if cpus:
        found["cpus"] = int(cpus) * (tasks if key == "cpus_per_task" else max(1, gpus))
    key, memory = first("mem", "mem_gb")
    if key:
        found["memory_gib"] = _gib(str(memory)) if key == "mem" else memory

    options = {key.replace("_", "-"): value for key, value in given.items()}
    unused += [name for name in options if name in RESERVED]
    # An empty value is how a launcher file writes a switch, and how it clears an inherited one of these.
    cleared = ("comment", "exclude", "nodelist", "dependency", "reservation")
    kept = (name for name in options if name not in RESERVED and (options[name] != "" or name not in cleared))
    return found | {"options": {name: True if options[name] == "" else options[name] for name in kept}}


def _duration(text: str) -> str:
    """Turn one of Slurm's forms of a time, from MINUTES to DAYS-HOURS:MINUTES:SECONDS, into one of ours."""
    days, dash, clock = text.rpartition("-")
    parts = clock.split(":")
    units = "hms" if dash or len(parts) > 2 else "ms"
    return "".join(
        f"{float(part or 0):g}{unit}" for part, unit in zip([days, *parts], f"d{units}", strict=False)
    )


def _gib(text: str) -> float:
    if not (found := re.fullmatch(r"(\d+)([KMGT]?)B?", text.upper())):
        raise ValueError(f"mem is {text}")
    return int(found[1]) * _MEMORY_GIB[found[2]]
