"""Works out what a sweep runs, where, and how that program is given its config."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

from sweeper.config import tree
from sweeper.config.expanding.builder import Recipe
from sweeper.config.importers import hydra_app
from sweeper.config.reading.layers import Layers
from sweeper.config.reading.variables import Environment
from sweeper.config.resolve import Resolver
from sweeper.config.tree import Tree
from sweeper.errors import SweeperError
from sweeper.project import interpreter
from sweeper.project.user_code import UserCode
from sweeper.settings import Settings


@dataclass(frozen=True)
class Program:
    settings: Settings  # only `root`, `python`, `entry`, `command` and `args` are set
    code: UserCode
    world: Environment  # as seen from the project's root
    is_typed: bool = False  # the entry stands in for a command that starts its module


def find_program(layers: Layers, base: Tree, world: Environment) -> Program:
    """Return the entry or command that the config and the command line name."""
    own, source = base["sweeper"], layers.source
    layers.validated({key: own[key] for key in own if key not in Settings.model_fields}, base)
    part = {
        key: Resolver(base, world).value(("sweeper", key))
        for key in ("root", "python", "entry", "args")
        if key in own
    }
    command = own.get("command")
    if isinstance(command, list):
        command = [word if isinstance(word, dict | list) else str(tree.plain(word)) for word in command]
    settings = layers.validated(part | {"command": command}, base)
    if bool(settings.entry) == bool(settings.command):
        raise SweeperError(
            f"{source}: sweeper.entry and sweeper.command are both set. Keep one."
            if settings.entry
            else f"{source} does not say what to run. Set sweeper.entry (such as train:main) or "
            "sweeper.command, or pass --entry train:main, or end the line with -- python train.py."
        )
    if settings.root:
        root = Path(os.path.expanduser(settings.root)).resolve()
        if not root.is_dir():
            raise SweeperError(
                f"{source}: sweeper.root is {settings.root}, which is not a folder. Correct it."
            )
        world = replace(world, root=str(root), env={})
    python = interpreter.chosen(settings.python, Path(world.root), source)
    return Program(settings, UserCode(Path(world.root), settings.entry, settings.command, python), world)


def for_optuna(layers: Layers, program: Program, base: Tree, notes: list[str]) -> tuple[Layers, Program]:
    """Call a Hydra app's function in place of its command, since what it returns is the Optuna sweeper's objective."""
    main, script, root = program.code.hydra_main, program.code.main, program.code.root
    if main and not main.others and script and script.is_relative_to(root):
        entry = f"{script.relative_to(root)}:{main.function}"
        settings = layers.validated({"entry": entry}, base)
        notes.append(f"The search goes by what {settings.entry} returns.")
        return replace(layers, entry=entry), replace(program, settings=settings, is_typed=True)
    if not base["sweeper"].get("metric"):
        raise SweeperError(
            f"{layers.source}: the Optuna sweeper's objective is what the function returns, which a command "
            "does not show. Use --entry module:function, or set sweeper.metric.name to a metric that it logs."
        )
    return layers, program


def choose_passing(layers: Layers, program: Program, base: Tree, recipe: Recipe) -> tuple[Layers, Recipe]:
    """Return the layers and the recipe, completed with how the program is given a run's config."""
    code, origin = program.code, layers.origin
    main = bool(code.hydra_main or origin.place)
    if code.main and re.search(r"(import|from) hydra|\.hydra import", code.text):
        recipe = replace(recipe, hydra_job=code.main.stem)
    if program.is_typed:
        recipe = replace(recipe, as_script=True)
    if program.settings.entry:
        return layers, recipe if layers.composer else replace(recipe, passing="inline")
    if recipe.passing == "wandb" and layers.command and "${args" not in " ".join(layers.command):
        layers = replace(layers, command=[*layers.command, "${args}"])
    style = base["sweeper"].get("args") or ("hydra" if main else "flags")
    if origin.path and origin.file and style == "hydra":
        layers = replace(layers, implied=layers.implied | {"args": "hydra"})
        its_own = hydra_app.composes(origin.path, code)
        if its_own or origin.primary or "defaults" in origin.file.data or (layers.command and not main):
            lead = [] if its_own or not main else hydra_app.config_flags(origin.path, code.root)
            lead = origin.flags if origin.place else lead
            tail = ["~sweeper"] if "sweeper" in origin.file.data else []
            recipe = replace(recipe, passing="overrides", lead=lead, tail=tail)
    if main and (style == "hydra" or recipe.passing == "wandb"):
        multirun = "MULTIRUN" in str(tree.get(base, "hydra.mode")).upper()
        recipe = replace(recipe, tail=[*recipe.tail, *hydra_app.one_job(multirun)])
    return layers, recipe
