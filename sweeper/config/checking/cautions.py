"""Notes what a loaded sweep will do that its author may not expect."""

import os
import re
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from sweeper import programs
from sweeper.config import tree
from sweeper.config.checking import env_values
from sweeper.config.expanding import axes
from sweeper.config.expanding.builder import RunBuilder
from sweeper.config.reading import apps
from sweeper.config.tree import Tree
from sweeper.errors import SweeperError
from sweeper.formatting import listed
from sweeper.model import Sweep
from sweeper.nested import flatten
from sweeper.project.user_code import UserCode
from sweeper.store.folder import shown

_DEVICE_IN_CODE = re.compile(r"""["']cuda:(\d+)["']|cuda\.set_device\((\d+)\)|\.cuda\((\d+)\)""")
_SPACED_NUMBERS = re.compile(r"[-+]?\.?\d[\d.eE+-]*( +[-+]?\.?\d[\d.eE+-]*)+")


def notes(sweep: Sweep, builder: RunBuilder, code: UserCode, base: Tree) -> Iterator[str]:
    if builder.missing:
        yield (
            f"Still ???: {listed(sorted(builder.missing))}. That is fine where the code fills it in or never "
            "reads it. Otherwise the runs fail: set it, as in KEY=VALUE."
        )
    if callbacks := tree.get(base, "hydra.callbacks"):
        yield (
            f"Hydra's callbacks ({listed(list(callbacks))}) get no on_multirun_start or on_multirun_end. "
            + (
                "Each run calls their other methods."
                if sweep.settings.command
                else "An entry calls none of them."
            )
        )
    if sweep.secrets:
        yield (
            f"Taken for a secret: {', '.join(sweep.secrets)}. Such a variable's value is hidden and is no part of "
            "a run's id. If it is a plain setting, rename it, and each value gets its own runs."
        )
    yield from env_values.notes(sweep.settings.env)
    command = sweep.settings.command
    if command and code.hydra_main and apps.without_multirun(command) != command:
        _refuse_inner_sweep(sweep.source, command)
        yield "sweeper.command has -m, so each run starts a multirun of its own, and counts as one. Remove the -m."
    if command and not sweep.settings.python:
        yield from _other_python(command[0])
    yield from _unswept(sweep.source, sweep.settings.include, base)
    if not builder.recipe.holes:  # a typed command has no file to differ from
        yield from _not_numbers(sweep, base)
    if (repeat := sweep.settings.repeat or "").isdigit() and repeat not in sweep.axes:
        yield (
            f"sweeper.repeat is {repeat}, which repeats nothing: it names the axis that reports average over. "
            f"To repeat each config, add an axis such as seed: range({repeat}) to sweeper.grid."
        )
    if sweep.takes_gpus:
        yield from _devices(sweep, code)


def _refuse_inner_sweep(source: str, command: Sequence[str]) -> None:
    for word in command:
        key, equals, value = word.partition("=")
        if equals and not key.startswith("-") and _looks_swept(key, value, None):
            raise SweeperError(
                f"{source}: sweeper.command has -m and {word}, so the results of several jobs would count as one "
                "run's. Remove the -m, and move that axis to sweeper.grid."
            )


def _other_python(program: str) -> Iterator[str]:
    """Say so if the command's program is sweeper's own, and not the one that the user's shell would start."""
    typed, used = (
        shutil.which(program),
        shutil.which(program, path=programs.activated(os.environ, None)["PATH"]),
    )
    if typed and used and not Path(typed).parent.samefile(Path(used).parent):
        yield (
            f"`{program}` is {used}, from sweeper's own environment, and not {typed}, which is first on PATH. "
            "To choose, set sweeper.python."
        )


def _unswept(source: str, include: Sequence[dict[str, Any]], base: Tree) -> Iterator[str]:
    for text, value in (item for point in include for item in point.items()):
        key = axes.split_prefix(text)[1]
        if _looks_swept(key, value, tree.get(base, key)):
            yield (
                f"{source}: sweeper.include gives {key} the one value {tree.plain(value)}, and does not sweep it. "
                "For a run with each value, make sweeper.grid a list of grids."
            )


def _not_numbers(sweep: Sweep, base: Tree) -> Iterator[str]:
    """Point out a key that is a number in the file, and has become a list or text by a likely slip."""
    for key, first in (flatten(sweep.runs[0].config) if sweep.runs else {}).items():
        if type(tree.plain(tree.get(base, key))) not in (int, float):
            continue
        values = [run.params.get(key, first) for run in sweep.runs] if key in sweep.axes else [first]
        if isinstance(first, list) and first[1:] and all(value == first for value in values):
            typed = ",".join(map(axes.as_hydra, first))
            yield f"{key} is one list, {first}, in every run. For a run with each value, write {key}={typed}."
        for text in dict.fromkeys(value for value in values if isinstance(value, str)):
            if not text:
                yield f"{key} is empty, where the config has a number. Give it a value."
            elif _SPACED_NUMBERS.fullmatch(text):
                yield f"{key} is the text {text!r}. For a run with each value, put commas between them."


def _looks_swept(key: str, value: Any, default: Any) -> bool:
    if isinstance(value, list):
        return not isinstance(default, list)
    try:
        return isinstance(value, str) and axes.parse_value(key, value, "").swept
    except SweeperError:
        return False


def _devices(sweep: Sweep, code: UserCode) -> Iterator[str]:
    """Point out a GPU that is named by its number. A run sees only its own GPUs, numbered from 0."""
    gpus = max((run.gpus or 1 for run in sweep.runs), default=sweep.settings.resources.gpus or 1)
    fix = 'Each run sees only its own GPUs, numbered from 0, so write "cuda".'
    varied = {
        key: value for run in sweep.runs for key, value in run.params.items() if _is_beyond(value, gpus)
    }
    for key, value in ((flatten(sweep.runs[0].config) if sweep.runs else {}) | varied).items():
        if _is_beyond(value, gpus):
            yield f"{key} is {value}. {fix}"
    for path, text in code.sources.items():
        for number, line in enumerate(text.splitlines() if "cuda" in text.lower() else (), 1):
            line = line.partition("#")[0]
            if (found := _DEVICE_IN_CODE.search(line)) and int(found[found.lastindex or 1]) >= gpus:
                yield f"{shown(path)}, line {number}, names GPU {found[found.lastindex or 1]}. {fix}"
                break


def _is_beyond(value: Any, gpus: int) -> bool:
    return (
        isinstance(value, str)
        and bool(re.fullmatch(r"cuda:\d{1,3}", value, re.ASCII))
        and int(value[5:]) >= gpus
    )
