"""Reads the settings of Hydra's submitit launcher as a `sweeper.slurm` section."""

import re
from typing import Any

from sweeper.config import tree
from sweeper.config.reading import section
from sweeper.config.resolve import Resolver, file_of
from sweeper.config.tree import Tree
from sweeper.errors import SweeperError
from sweeper.settings.slurm import RESERVED

# sweeper names, logs and requeues its jobs itself.
_OURS = ("_target_", "submitit_folder", "name", "stderr_to_stdout", "signal_delay_s", "max_num_timeout")
_SAME = ("partition", "account", "qos", "constraint", "setup")
_DEFAULTS = {"timeout_min": 60}  # the plugin's, which need not be installed
_PLUGINS_PARALLELISM = 256
_MEMORY_GIB = {"K": 2**-20, "M": 2**-10, "": 2**-10, "G": 1, "T": 2**10}


def is_used(raw: Tree) -> bool:
    target = str(tree.get(raw, "hydra.launcher._target_"))
    chosen = tree.get(raw, "hydra.runtime.choices.hydra/launcher")
    return chosen == "submitit_slurm" or target.endswith("submitit_launcher.SlurmLauncher")


def settings(raw: Tree, resolver: Resolver, source: str, notes: list[str], asked: bool) -> Tree:
    """Return the settings that the launcher amounts to, if `--slurm` was `asked` for or there is a `slurm:` section.

    The launcher alone does not send a sweep to Slurm. What `sweeper.slurm` says is laid over the result.
    """
    if not is_used(raw):
        return {}
    if asked or raw["sweeper"].get("slurm") is not None:
        return {"slurm": _section(raw, resolver, source, notes)}
    notes.append(
        "Hydra's submitit_slurm launcher is not used. To submit jobs with its settings, add --slurm."
    )
    return {}


def _section(raw: Tree, resolver: Resolver, source: str, notes: list[str]) -> Tree:
    where = f"{file_of(raw, 'hydra.launcher', source)}: hydra.launcher"
    keys = [key for key in tree.get(raw, "hydra.launcher") or {} if key not in _OURS]
    given: dict[str, Any] = _DEFAULTS | {key: resolver.value(("hydra", "launcher", key)) for key in keys}
    try:
        given |= {
            key.replace("-", "_"): one
            for key, one in (given.pop("additional_parameters", None) or {}).items()
        }
        given = {key: tree.plain(value) for key, value in given.items() if value is not None}
        found = _translated(given, notes)
    except (AttributeError, TypeError, ValueError) as error:
        raise SweeperError(f"{where} has a value that sweeper cannot read ({error}). Correct it.") from None
    section.validated({"slurm": found}, lambda key: f"{where}, read as sweeper.slurm")
    notes.append("Slurm jobs take their settings from Hydra's submitit launcher. Each job does many runs.")
    if tree.get(raw, "sweeper.resources.gpus") is None:
        found.setdefault("gpus", "0")
        if (count := int(found["gpus"].rpartition(":")[2])) > 1:
            notes.append(
                f"A run gets one of its job's {count} GPUs. For all, set sweeper.resources.gpus={count}."
            )
    return found


def _translated(given: dict[str, Any], notes: list[str]) -> Tree:
    found: Tree = {key: given.pop(key) for key in _SAME if key in given}
    tasks = int(given.pop("tasks_per_node", 1))
    if int(given.pop("nodes", 1)) > 1 or tasks > 1:
        notes.append(
            "hydra.launcher.nodes and tasks_per_node are not used: a run is one process, on one node."
        )
    found["time"] = _duration(str(given.pop("time", given.pop("timeout_min", 60))))
    if (jobs := given.pop("array_parallelism", _PLUGINS_PARALLELISM)) != _PLUGINS_PARALLELISM:
        found["jobs"] = jobs

    gres = str(given.pop("gres", "")).split(",")
    asked = [one.removeprefix("gpu").removeprefix(":") or "1" for one in gres if re.match(r"gpu(:|$)", one)]
    asked += [str(given.pop(key)) for key in ("gpus_per_node", "gpus") if key in given]
    if "gpus_per_task" in given:
        asked.append(str(int(given.pop("gpus_per_task")) * tasks))
    if asked:
        found["gpus"] = asked[0] if re.search(r"(^|:)\d+$", asked[0]) else f"{asked[0]}:1"
    given["gres"] = ",".join(one for one in gres if not re.match(r"gpu(:|$)", one))

    gpus = int(found.get("gpus", "0").rpartition(":")[2])
    per_task, per_gpu = int(given.pop("cpus_per_task", 0)) * tasks, int(given.pop("cpus_per_gpu", 0)) * gpus
    if per_task or per_gpu:
        found["cpus"] = per_task or per_gpu
    if memory := given.pop("mem_gb", None) or _gib(str(given.get("mem", 0))):
        found["memory_gib"] = memory
    given.pop("mem", None)

    options = {key.replace("_", "-"): value for key, value in given.items() if value != ""}
    if unused := [name for name in options if name in RESERVED]:
        notes.append(f"Of hydra.launcher, these are not used, as sweeper decides them: {', '.join(unused)}.")
    return found | {"options": {name: value for name, value in options.items() if name not in RESERVED}}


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
