"""Reads a W&B sweep file."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sweeper.config import tree
from sweeper.config.expanding.arguments import WANDB_MACROS, WANDB_VARIABLE
from sweeper.config.expanding.axes import Axis, bounded
from sweeper.config.importers import Origin, wandb_parameters
from sweeper.config.importers.wandb_parameters import check_keys, number
from sweeper.config.reading.files import File
from sweeper.config.tree import KeyPath, Tree
from sweeper.errors import SweeperError
from sweeper.store.literals import escape, pack

_METHODS = {"grid": None, "random": "random", "bayes": "tpe"}
_READ = ("method", "parameters", "program", "command", "metric", "early_terminate", "run_cap", "name")
_ALSO_READ = ("project", "entity", "description", "apiVersion", "kind", "sweeper")
_NOT_USED = {
    "controller": "sweeper is the controller",
    "job": "sweeper runs the program in this project, not a W&B Launch job",
    "image_uri": "name an image in the SkyPilot task file at sweeper.cloud.task",
    "scheduler": "sweeper schedules the runs itself",
    "metrics": "a search has one goal, which is metric",
}


def is_one(data: Any) -> bool:
    """Return whether this is a W&B sweep. A training config may have the same keys, but not W&B's forms in them."""
    if not isinstance(data, dict) or "defaults" in data:
        return False
    parameters, forms = data.get("parameters"), {"value", "values", "min", "distribution", "parameters"}
    shaped = isinstance(parameters, dict) and any(
        isinstance(one, dict) and forms & set(one) for one in parameters.values()
    )
    if shaped and ("sweeper" not in data or "method" in data):
        return True
    if {"program", "method", "parameters"} <= data.keys() and "sweeper" not in data:
        return True
    return data.get("method") in (*_METHODS, "custom") and bool({"program", "command"} & set(data))


def read(path: Path, file: File, has_code: bool) -> Origin:
    """Translate a W&B sweep file. `has_code` says that the command line names what to run."""
    source, data = file.name, pack(tree.plain(file.data))
    origin = Origin(source, path.stem, path, passing="wandb")
    check_keys(data, (*_READ, *_ALSO_READ, *_NOT_USED), f"{source}: ")
    origin.notes += [f"{source}: {key} is not used: {why}." for key, why in _NOT_USED.items() if key in data]
    method = data.get("method")
    if not isinstance(method, str) or method not in _METHODS:
        hint = tree.suggest(str(method), _METHODS, "Write grid, random or bayes.")
        raise SweeperError(f"{source}: method is {method or 'missing'}, which sweeper cannot run. {hint}")

    origin.axes = bounded(_parameters(data.get("parameters"), (), method == "grid", origin))

    section: Tree = {"wandb": {key: escape(str(data[key])) for key in ("project", "entity") if data.get(key)}}
    if name := re.sub(r"[/\\\x00-\x1f]", "-", str(data.get("name") or "").strip()).lstrip(".-")[:100]:
        section["name"] = escape(name)
    own = file.data.get("sweeper") or {}
    if not (has_code or (isinstance(own, dict) and own.keys() & {"entry", "command"})):
        section["command"] = _command(file.data, origin)
    if data.get("metric") is not None:
        section["metric"] = _metric(data["metric"], origin)
    if data.get("early_terminate") is not None:
        section["early_stop"] = _hyperband(data["early_terminate"], f"{source}: early_terminate")
    if data.get("run_cap") is not None:
        origin.cap = _count(data, "run_cap", f"{source}: ")
    if search := _METHODS[method]:
        section["search"], origin.cap = {"method": search, "runs": origin.cap}, None
    if method == "bayes":
        origin.notes.append(f"{source}: method bayes runs as Optuna's TPE, not as W&B's Gaussian process.")
    origin.raw |= {"sweeper": tree.merge(section, pack(own)), "hydra": {}}
    return origin


def _parameters(found: Any, path: KeyPath, grid: bool, origin: Origin) -> Iterator[Axis]:
    """Yield the parameters that vary, and put each parameter's first value into the origin's config."""
    where = f"{origin.source}: " + ".".join(["parameters", *(f"{part}.parameters" for part in path)])
    if not isinstance(found, dict) or not found:
        raise SweeperError(
            f"{where} is missing, or holds no names. Write each as in lr: {{values: [0.1, 0.01]}}."
        )
    for name, form in sorted(found.items()):
        if not path and name in ("sweeper", "hydra"):
            raise SweeperError(f"{where}.{name} has a name that is reserved. Rename it, or use dotted names.")
        if isinstance(form, dict) and "parameters" in form:
            check_keys(form, ("parameters",), f"{where}.{name}.")
            yield from _parameters(form["parameters"], (*path, name), grid, origin)
        else:
            key = tree.dotted((*path, name))
            axis = wandb_parameters.axis(key, form, grid, f"{where}.{name}", origin.notes)
            origin.raw = tree.put(origin.raw, (*path, name), axis.values[0] if axis.values else None)
            if axis.swept:
                yield axis


def _command(data: Tree, origin: Origin) -> list[str]:
    source = origin.source
    items = data.get("command") or ["${env}", "${interpreter}", "${program}", "${args}"]
    if not isinstance(items, list):
        raise SweeperError(f"{source}: command must be a list, with one item for each word.")
    if "${program}" in items and not data.get("program"):
        raise SweeperError(
            f"{source}: program is missing. Add program: train.py, or name the code with --entry or after --."
        )
    fixed = {"${env}": "/usr/bin/env", "${interpreter}": "python", "${program}": str(data.get("program"))}
    words = [fixed.get(word, word) for word in map(_word, items)]
    for word in words:
        if "${" not in WANDB_VARIABLE.sub("", word) or word in (f"${{{one}}}" for one in WANDB_MACROS):
            continue
        if word.startswith("${") and word.endswith("}"):
            known = [*fixed, *(f"${{{name}}}" for name in WANDB_MACROS)]
            hint = tree.suggest(word, known, "For a variable, write ${envvar:NAME}.")
            raise SweeperError(f"{source}: command has {word}, which is not a macro. {hint}")
        origin.notes.append(
            f"{source}: {word} is passed as it stands, as W&B does. For a variable, write ${{envvar:NAME}}."
        )
    return [escape(word) for word in words]


def _word(item: Any) -> str:
    """Return an item of `command` as W&B's agent would pass it, except that a number keeps its spelling."""
    value = tree.plain(item)
    return (tree.spelling(item) if type(value) in (int, float) else None) or str(value)


def _metric(metric: Any, origin: Origin) -> Tree:
    where = f"{origin.source}: metric"
    if not isinstance(metric, dict) or not metric.get("name"):
        raise SweeperError(f"{where} needs a name, as in metric: {{name: val_loss, goal: minimize}}.")
    check_keys(metric, ("name", "goal", "target", "impute", "impute_while_running"), f"{where}.")
    goal = metric.get("goal", "minimize")
    if goal not in ("minimize", "maximize"):
        hint = tree.suggest(str(goal), ("minimize", "maximize"), "Write minimize or maximize.")
        raise SweeperError(f"{where}.goal is {goal}. {hint}")
    for key in ("impute", "impute_while_running"):
        if metric.get(key, "worst") != "worst":
            origin.notes.append(f"{where}.{key} is not used: a run with no result counts as the worst.")
    target = None if metric.get("target") is None else number(metric, "target", f"{where}.")
    return {"name": escape(str(metric["name"])), "target": target} | (
        {"goal": goal} if "goal" in metric else {}
    )


def _hyperband(rule: Any, where: str) -> Tree:
    if not isinstance(rule, dict) or rule.get("type") != "hyperband":
        raise SweeperError(f"{where} needs type: hyperband, the only kind there is.")
    check_keys(rule, ("type", "min_iter", "max_iter", "s", "eta", "strict"), f"{where}.")
    eta = number(rule, "eta", f"{where}.") if "eta" in rule else 3
    if eta <= 1:
        raise SweeperError(f"{where}.eta is {eta}. Give it a number above 1.")
    section = {"eta": eta, "unit": "values", "compare": "latest" if rule.get("strict", True) else "best"}
    if "max_iter" not in rule and "min_iter" in rule:
        return section | {"min_steps": _count(rule, "min_iter", f"{where}.")}
    if "max_iter" not in rule or "s" not in rule:
        raise SweeperError(f"{where} has no rungs. Give it min_iter, or max_iter and s.")
    rung: float = _count(rule, "max_iter", f"{where}.")
    rungs = set()
    for _ in range(min(_count(rule, "s", f"{where}."), 1000)):
        rung /= eta
        rungs.add(math.floor(rung))
    if not rungs - {0}:
        raise SweeperError(f"{where} has no rungs, because max_iter is below eta. Raise max_iter.")
    return section | {"rungs": sorted(rungs - {0})}


def _count(form: Tree, key: str, where: str) -> int:
    value = number(form, key, where)
    if value < 1 or value != int(value):
        raise SweeperError(f"{where}{key} is {value}. Give it a whole number above 0.")
    return int(value)
