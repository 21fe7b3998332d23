"""Supports a project written for Hydra: its `hydra:` section, its sweepers and its command line."""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from sweeper.config import tree
from sweeper.config.expanding import axes
from sweeper.config.expanding.axes import Axis
from sweeper.config.resolve import Resolver, file_of
from sweeper.config.tree import Tree
from sweeper.errors import SweeperError
from sweeper.model import ROOT, RUN_DIR
from sweeper.project.user_code import UserCode
from sweeper.store.literals import escape

THIS_FILE = (
    "hydra_file"  # as `sweeper.args`: the command starts an app, which is to compose the file that says so
)
_SAMPLERS = {"TPESampler": "tpe", "RandomSampler": "random", "GridSampler": "grid"}
_AS_TPE = ("nsgaii", "NSGAIISampler", "motpe", "MOTPESampler")  # for several objectives, which TPE takes too
_NOT_USED = {
    "storage": "the sweep folder holds the search",
    "study_name": "sweeper.name names the sweep",
    "n_jobs": "sweeper runs as many at once as fit, or sweeper.resources.per_gpu",
    "max_failure_rate": "a failed run fails alone",
    "max_batch_size": "sweeper runs as many at once as fit",
}


class UnsupportedSweeper(SweeperError):
    """The app's multirun would choose its runs in a way that sweeper cannot."""


def for_job(hydra: Tree, overrides: list[str], number: int, name: str | None) -> Tree:
    style = hydra["job"]["config"]["override_dirname"]
    kept = [one for one in overrides if one.partition("=")[0].lstrip("+~") not in style["exclude_keys"]]
    dirname = style["item_sep"].join(sorted(kept)).replace("=", style["kv_sep"])
    job = hydra["job"] | {"num": number, "id": str(number), "override_dirname": escape(dirname)}
    job["name"] = (
        job["name"] if job["name"] not in (None, "???", "UNKNOWN_NAME") else name or job["config_name"]
    )
    task = [escape(one) for one in overrides]
    runtime = hydra["runtime"] | {"cwd": ROOT, "output_dir": RUN_DIR}
    return hydra | {"job": job, "overrides": {"hydra": [], "task": task}, "runtime": runtime}


def environment(hydra: Tree, resolver: Resolver, asked: bool) -> dict[str, str]:
    """Return `hydra.job.env_set`, plus what `HydraConfig.get()` is to say if the code may ask for it."""
    env = {}
    if hydra["job"]["env_set"]:
        env = {name: str(value) for name, value in resolver.value(("hydra", "job", "env_set")).items()}
        if env.get("CUDA_VISIBLE_DEVICES", "")[:1] not in (
            "",
            "-",
        ):  # it may hide the run's GPUs, and not choose
            del env["CUDA_VISIBLE_DEVICES"]
    if asked:
        job = {
            key: hydra["job"][key]
            for key in ("name", "config_name", "override_dirname", "num", "id", "chdir")
        }
        choices = {
            key: one for key, one in hydra["runtime"]["choices"].items() if not key.startswith("hydra/")
        }
        told = {"job": job, "overrides": hydra["overrides"], "runtime": {"choices": choices}}
        env["SWEEPER_HYDRA"] = json.dumps(told)
    return env


def is_for_the_app(axis: Axis) -> bool:
    """Return whether the app gets this override. It gets none about launching or sweeping."""
    return not axis.key.replace("/", ".").startswith(("hydra.launcher", "hydra.sweep", "hydra.mode"))


def composes(path: Path, code: UserCode) -> bool:
    return bool(code.hydra_main and code.hydra_main.config == path.resolve().with_suffix(""))


def config_flags(path: Path, root: Path) -> list[str]:
    """Return the flags that point a Hydra app at a file other than its own."""
    folder = path.resolve().parent
    place = f"{ROOT}/{folder.relative_to(root)}" if folder.is_relative_to(root) else folder
    return [f"--config-path={place}", f"--config-name={path.name}"]


def one_job(multirun: bool) -> list[str]:
    """Return overrides that keep an app in its run's folder. Runs would otherwise share outputs/DATE/TIME."""
    return [f"hydra.run.dir='{RUN_DIR}'", *(["hydra.mode=RUN"] if multirun else [])]


def uses_optuna(raw: Tree) -> bool:
    target = str(tree.get(raw, "hydra.sweeper._target_"))
    return tree.get(raw, "hydra.runtime.choices.hydra/sweeper") == "optuna" or "optuna" in target.lower()


def numbered(tail: list[str], number: int) -> list[str]:
    """Return the overrides that give an app the job number that a multirun would, if `tail` shows it to be one."""
    return [f"hydra.job.num={number}", f"hydra.job.id={number}"] if one_job(False)[0] in tail else []


def _check_sweeper(raw: Tree, source: str) -> None:
    chosen = tree.get(raw, "hydra.runtime.choices.hydra/sweeper") or "basic"
    target = str(tree.get(raw, "hydra.sweeper._target_") or "BasicSweeper").rpartition(".")[2]
    if uses_optuna(raw) or (chosen, target) == ("basic", "BasicSweeper"):
        return
    params = tree.get(raw, "hydra.sweeper.params")
    unread = isinstance(params, dict) and any(isinstance(one, dict | list) for one in params.values())
    if unread or not tree.get(raw, "sweeper.search"):
        name = target if chosen == "basic" else str(chosen).capitalize()
        raise UnsupportedSweeper(
            f"{source}: {name} is not supported: of Hydra's sweepers, sweeper reads only basic and optuna. "
            "Move the axes from hydra.sweeper to sweeper.grid, and add sweeper.search: {method: tpe, runs: 50}."
        )


def sweeper_axes(raw: Tree, source: str) -> Iterator[Axis]:
    _check_sweeper(raw, source)
    where = f"{file_of(raw, 'hydra.sweeper.params', source)}: hydra.sweeper.params"
    params = tree.get(raw, "hydra.sweeper.params") or {}
    if not isinstance(params, dict):
        raise SweeperError(f"{where} must hold a key for each axis, such as lr: 0.1,0.01.")
    for key, value in params.items():
        if isinstance(value, list):
            raise SweeperError(
                f"{where}.{key} is a YAML list, which Hydra does not sweep. "
                f"Write {key}: {axes.as_hydra(value)[1:-1]}, or move it to sweeper.grid."
            )
        axis = axes.from_file(key, "null" if value is None else value, where)
        if uses_optuna(raw) and axis.stop is not None and _sampler(raw, source) != "grid":
            axis = replace(axis, values=[*axis.values, axis.stop])  # as the plugin does
        yield replace(axis, swept=len(axis.values) != 1)


def _named_sampler(raw: Tree) -> str:
    target = str(tree.get(raw, "hydra.sweeper.sampler._target_") or "").rpartition(".")[2]
    chosen = tree.get(raw, "hydra.runtime.choices.hydra/sweeper/sampler") or "tpe"
    return str(_SAMPLERS.get(target, target) or chosen)


def _sampler(raw: Tree, source: str) -> str:
    name = "tpe" if _named_sampler(raw) in _AS_TPE else _named_sampler(raw)
    if name not in _SAMPLERS.values():
        raise UnsupportedSweeper(
            f"{source}: hydra.sweeper.sampler is {name}, and sweeper has tpe, random and grid. Choose one of those."
        )
    return name


def as_settings(raw: Tree, resolver: Resolver, source: str, notes: list[str]) -> tuple[Tree, int | None]:
    """Return the `sweeper:` section that Hydra's sweeper amounts to, and its cap on a grid."""
    if not uses_optuna(raw):
        return {}, None
    given: dict[str, Any] = {
        key: resolver.value(("hydra", "sweeper", key)) for key in raw["hydra"]["sweeper"] if key != "params"
    }
    for key in ("search_space", "custom_search_space"):
        if given.get(key):
            raise SweeperError(
                f"{source}: hydra.sweeper.{key} is not read. Write the space in hydra.sweeper.params."
            )
    direction = given.get("direction", "minimize")
    goals = [str(goal).lower() for goal in (direction if isinstance(direction, list) else [direction])]
    if not goals or not set(goals) <= {"minimize", "maximize"}:
        raise SweeperError(
            f"{source}: hydra.sweeper.direction is {direction}. Write minimize or maximize, or a list of them."
        )
    if _named_sampler(raw) in _AS_TPE:
        notes.append(f"hydra.sweeper.sampler is {_named_sampler(raw)}, and the search uses TPE in its place.")
    method, runs, sampler = _sampler(raw, source), given.get("n_trials", 20), given.get("sampler") or {}
    unused = {key: _NOT_USED.get(key, "sweeper has no such setting") for key in given}
    unused |= {f"sampler.{key}": "the sampler keeps Optuna's defaults" for key in sampler}
    used = ("_target_", "direction", "n_trials", "sampler", "sampler._target_", "sampler.seed")
    for key, reason in unused.items():
        if key not in (*used, "sampler.n_startup_trials") and tree.get(given, key) is not None:
            notes.append(f"hydra.sweeper.{key} is not used: {reason}.")
    # The objective is what the function returns, which is kept as `result`, or as `result_0` and so on.
    objectives = [
        {"name": f"result_{at}" if goals[1:] else "result", "goal": goal} for at, goal in enumerate(goals)
    ]
    section: Tree = {"metric": objectives[0]}
    if method == "grid":
        return section, runs if type(runs) is int else None
    startup = sampler.get("n_startup_trials", 10)
    search = {"method": method, "runs": runs, "seed": sampler.get("seed") or 0, "startup_runs": startup}
    return section | {"search": search | ({"objectives": objectives} if goals[1:] else {})}, None
