"""Checks a loaded sweep for mistakes that would otherwise show only once it runs."""

import itertools
import json
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from sweeper.config import tree
from sweeper.config.expanding.axes import Axis, split_prefix
from sweeper.config.expanding.builder import RunBuilder
from sweeper.config.importers import Origin
from sweeper.config.tree import Tree, suggest
from sweeper.errors import SweeperError
from sweeper.model import ROOT, Run, Sweep
from sweeper.project import interpreter
from sweeper.project.user_code import UserCode, defined_names, find_module
from sweeper.settings import Settings
from sweeper.settings.search import Search
from sweeper.store.folder import shown
from sweeper.store.placeholders import UnsetVariable, with_variables


def settings_agree(origin: Origin, settings: Settings, merged: list[Axis]) -> None:
    """Raise if the settings contradict one another or the axes."""
    rules = settings.identity
    varied = [axis for axis in merged if len(axis.values) != 1]
    for setting, key in (("extend", rules.extend), *(("ignore", one) for one in rules.ignore)):
        in_extras = setting == "extend" and any(key in point for point in settings.include)
        if (in_extras and settings.search) or any(f"{axis.key}.".startswith(f"{key}.") for axis in varied):
            raise not_in_ids(origin.source, setting, str(key))
    keys = [axis.key for axis in merged]
    if settings.repeat not in (None, "seed", *keys) and (
        near := tree.closest(str(settings.repeat), keys, 0.75)
    ):
        raise SweeperError(
            f"{origin.source}: sweeper.repeat is {settings.repeat}, which is not an axis. Did you mean {near}?"
        )
    needs = "early_stop" if settings.early_stop else "search"
    judges = settings.search and (settings.search.method == "tpe" or settings.search.repeats > 1)
    if not settings.metric and (settings.early_stop or judges):
        key = "metric" if origin.passing == "wandb" else "sweeper.metric"
        raise SweeperError(
            f"{origin.source}: {'early stopping' if needs == 'early_stop' else 'this search'} needs a metric to "
            f"go by. Add {key}: {{name: val_loss, goal: minimize}}."
        )
    if settings.search:
        _search_agrees(origin, settings, settings.search)


def not_in_ids(source: str, setting: str, key: str) -> SweeperError:
    return SweeperError(
        f"{source}: sweeper.identity.{setting} leaves {key} out of a run's id, and it is an axis, "
        f"so its points would be one run. Give it one value, or remove it from sweeper.identity.{setting}."
    )


def _search_agrees(origin: Origin, settings: Settings, search: Search) -> None:
    metric, where = settings.metric, f"{origin.source}: sweeper.search"
    if not (search.runs or search.time or search.usd or (metric and metric.target is not None)):
        others = "run_cap: 50 or metric.target"
        if origin.passing != "wandb":
            others = "sweeper.search.runs: 50, sweeper.search.time: 8h or sweeper.metric.target"
        raise SweeperError(f"{origin.source}: this search has no end. Pass --count 50, or set {others}.")
    if search.learn_from and search.method == "random":
        raise SweeperError(f"{where}.learn_from is set, and a random search learns nothing. Use method: tpe.")
    if search.constraints and not metric:
        raise SweeperError(
            f"{where}.constraints needs a metric to rank by. Add sweeper.metric: {{name: val_loss}}."
        )
    objectives = [(one.name, one.goal) for one in search.objectives]
    if objectives and not (metric and (metric.name, metric.goal) in objectives):
        raise SweeperError(
            f"{where}.objectives does not have sweeper.metric, with its goal. Add it there, or remove sweeper.metric."
        )
    if settings.early_stop and (objectives[1:] or search.constraints):
        raise SweeperError(
            f"{where} has {'several objectives' if objectives[1:] else 'constraints'}, and early stopping goes by one "
            "metric alone, so it could end the best runs. Remove sweeper.early_stop."
        )


def identity_keys_exist(origin: Origin, builder: RunBuilder, run: Run, typed: list[Axis]) -> None:
    """Raise if `sweeper.identity` names a key that none of the runs built so far has."""
    if any(axis.group or axis.prefix == "~" for axis in typed):
        return  # the key may be in an option that this command does not choose
    rules = builder.settings.identity
    for setting, keys in (("ignore", rules.ignore), ("added", rules.added)):
        for key in (key for key in keys if key not in builder.ignored):
            hint = tree.suggest(key, tree.keys(run.config_and_env), "Remove it.")
            raise SweeperError(
                f"{origin.source}: sweeper.identity.{setting} names {key}, which the config does not have. {hint}"
            )


def stack_can_work(sweep: Sweep) -> None:
    """Raise if `sweeper.stack` is set for a command, or names a key that no run has."""
    settings, runs = sweep.settings, sweep.runs
    if settings.stack and not settings.entry:
        raise SweeperError(
            f"{sweep.source}: sweeper.stack hands a list of configs to a function, which a command cannot take. "
            "Use sweeper.entry, or remove sweeper.stack."
        )
    if settings.stack_size != "auto" and not settings.stack:
        raise SweeperError(
            f"{sweep.source}: sweeper.stack_size does nothing alone. Set sweeper.stack too, as in stack: [seed]."
        )
    for key in settings.stack:
        if key not in sweep.axes and not any(tree.locate(run.config, key) for run in runs):
            hint = suggest(key, [*sweep.axes, *tree.keys(runs[0].config)], "Remove it.")
            raise SweeperError(
                f"{sweep.source}: sweeper.stack names {key}, which the config does not have. {hint}"
            )


def options_bring_no_axes(source: str, base: Tree, composed: Mapping[str, Tree], typed: list[Axis]) -> None:
    """Raise if the options of a swept config group have axes of their own, since only those of `base` are read."""
    replaced = {axis.key for axis in typed}

    def axes_in(raw: Tree, key: str) -> str:
        found = tree.plain(tree.get(raw, key)) or {}
        if isinstance(found, dict):
            found = {name: one for name, one in found.items() if split_prefix(name)[1] not in replaced}
        return tree.canonical(found)

    for key in ("hydra.sweeper.params", "sweeper.grid", "sweeper.zip", "sweeper.include", "sweeper.exclude"):
        for groups, raw in composed.items():
            if axes_in(raw, key) != axes_in(base, key):
                raise SweeperError(
                    f"{source}: with {' '.join(json.loads(groups))}, {key} is not the same as for the rest of the "
                    "sweep, and a sweep reads it only once. Choose one option at a time on the command line, or "
                    "move the options' axes into a list of grids in sweeper.grid."
                )


def code_exists(origin: Origin, code: UserCode, settings: Settings, run: Run) -> None:
    """Raise if the entry, `prepare` or the command's program cannot be found."""
    paths = {name: value for name, value in run.variables.items() if name in ("PATH", "PYTHONPATH")}
    for key, entry in (("entry", settings.entry), ("prepare", settings.prepare)):
        if entry:
            _check_function(f"{origin.source}: sweeper.{key}", entry, code, paths.get("PYTHONPATH") or "")
    if run.argv:
        where = origin.source if origin.passing == "inline" else f"{origin.source}: the command"
        env = interpreter.activated(os.environ, settings.python and code.python.executable)
        with suppress(UnsetVariable):  # only a job has it
            found = with_variables(env, paths, str(code.root)).get("PATH", os.defpath)
            _check_command(where, run.argv, code.root, found)


def _check_function(where: str, entry: str, code: UserCode, python_path: str) -> None:
    (module, _, name), root = entry.partition(":"), code.root
    bases = [root / folder for folder in ["", *python_path.replace(ROOT, str(root)).split(os.pathsep)]]
    path = next(filter(None, (find_module(module, base, code.python) for base in dict.fromkeys(bases))), None)
    if path is None:
        *package, last = module.split(".")
        nearby = [".".join([*package, one.stem]) for one in root.joinpath(*package).glob("*.py")]
        hint = suggest(module, nearby, "Run sweeper from the project's folder, or set sweeper.root.")
        wanted = Path(*package, f"{last}.py")
        other = interpreter.suggestion("No module named", root) if code.python.is_ours else ""
        raise SweeperError(
            f"{where} is {entry}, and there is no {wanted} in {root}, nor such a package{other}. {hint}"
        )
    names = defined_names(path)
    if not names & {name.partition(".")[0], "*", "__getattr__"}:
        hint = suggest(name, names, f"Add def {name}(cfg) there, or name another function.")
        raise SweeperError(f"{where} is {entry}, and {shown(path)} defines no {name}. {hint}")


def _check_command(where: str, argv: Sequence[str], root: Path, path: str) -> None:
    words = [word.replace(ROOT, str(root)) for word in argv]
    if os.path.basename(words[0]) == "env" and len(words) > 1 and not words[1].startswith("-"):
        words = list(itertools.dropwhile(lambda word: "=" in word, words[1:])) or words
    program = words[0]
    if not shutil.which(root / program if "/" in program else program, path=path):
        if os.path.isfile(root / program):
            fix = f"Start it with python, or write ./{program.removeprefix('./')} and make it executable."
        elif re.match(r"\w+=", program):
            fix = f"There is no shell, so set a variable with: env {program} ..."
        else:
            fix = "Write each word as its own item." if " " in program else "Install it, or correct the name."
            if (python := interpreter.beside(root)) and python.with_name(Path(program).name).exists():
                fix = f"The project's environment has it: set sweeper.python={python.relative_to(root)}."
        raise SweeperError(f"{where} starts {program}, which is not a program here. {fix}")
    script = words[1] if len(words) > 1 and re.fullmatch(r"python[\d.]*", os.path.basename(program)) else ""
    if script.endswith(".py") and not os.path.exists(root / script):
        nearby = [
            os.path.join(os.path.dirname(script), one.name) for one in (root / script).parent.glob("*.py")
        ]
        hint = suggest(script, nearby, "Run sweeper from the project's folder, or set sweeper.root.")
        raise SweeperError(f"{where} runs {script}, which is not in {root}. {hint}")
