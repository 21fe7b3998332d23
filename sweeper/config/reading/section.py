"""Applies overrides to the `sweeper:` section, validates it, and explains its mistakes."""

import re
from collections.abc import Callable, Sequence
from typing import Any, get_args

from pydantic import BaseModel, ValidationError

from sweeper.config import tree
from sweeper.config.expanding.axes import Axis, as_hydra, split_prefix
from sweeper.config.tree import ABSENT, Tree
from sweeper.errors import SweeperError
from sweeper.metrics import names
from sweeper.settings import Settings

# What a value should be, by the first word of pydantic's name for the problem.
_KINDS = {
    "dict": "a dict",
    "list": "a list",
    "int": "a whole number",
    "float": "a number",
    "bool": "true or false",
}


def is_ours(axis: Axis) -> bool:
    return axis.key.partition(".")[0] == "sweeper"


def edited(raw: Tree, edits: Sequence[Axis], source: str) -> Tree:
    """Apply `sweeper.*` overrides. They need no +, and are never axes."""
    section = {} if raw.get("sweeper") is None else raw["sweeper"]
    if not isinstance(section, dict):
        raise SweeperError(f"{source}: sweeper must hold settings, such as entry: train:main.")
    raw = raw | {"sweeper": section}
    for edit in edits:
        path: tuple[str, ...] = tuple(tree.split(edit.key))
        value = edit.values[0] if edit.values else None
        if path[1:2] == ("grid",) and path[2:]:  # the rest is one dotted key
            grid, depth = raw["sweeper"].get("grid"), 2
            if isinstance(grid, list):
                if tree.step(grid, path[2]) is None:
                    raise SweeperError(
                        f"{edit.where}: sweeper.grid is a list of {len(grid)}. Say which one, from 0, as in "
                        f"sweeper.grid.0.{path[-1]}."
                    )
                grid, depth = grid[int(path[2])], 3
            if name := ".".join(path[depth:]):
                keys = grid if isinstance(grid, dict) else {}
                path = (*path[:depth], next((key for key in keys if split_prefix(key)[1] == name), name))
            value = edit.values if edit.swept else value
        elif edit.swept and path[1:2] == ("env",):
            raise SweeperError(
                f"{edit.where}: {edit.key} cannot be an axis. To vary it, vary a key of the config, and set it to "
                f"${{KEY}}. Quote a value that has commas, as in \"{edit.key}='a,b'\""
            )
        elif edit.swept:
            raise SweeperError(
                f"{edit.where}: {edit.key} is a setting of the whole sweep, and cannot be an axis. "
                f"Give it one value, or a list: {edit.key}={as_hydra(edit.values[:5])}."
            )
        if path == ("sweeper", "metric", "name") and _leaves_its_goal(raw, str(value), edits):
            raw = tree.put(raw, ("sweeper", "metric", "goal"), ABSENT)
        if edit.prefix != "~":
            raw = tree.put(raw, path, tree.merge(tree.at(raw, path), value))
        elif tree.at(raw, path) is not ABSENT:
            raw = tree.put(raw, path, ABSENT)
        elif edit.key not in tree.keys({"sweeper": dict.fromkeys(Settings.model_fields)}):
            hint = tree.suggest(edit.key, tree.keys({"sweeper": raw["sweeper"]}), "Remove that override.")
            raise SweeperError(f"{edit.where}: cannot delete {edit.key}, which is not set. {hint}")
    return raw if isinstance(raw.get("sweeper"), dict) else raw | {"sweeper": {}}


def _leaves_its_goal(raw: Tree, name: str, edits: Sequence[Axis]) -> bool:
    """Say whether the file's goal was for another metric than this one, whose name implies its own."""
    metric = raw["sweeper"].get("metric")
    if not isinstance(metric, dict) or "goal" not in metric or metric.get("name") in (None, name):
        return False
    return bool(names.goal(name)) and not any(
        edit.key in ("sweeper.metric", "sweeper.metric.goal") for edit in edits
    )


def validated(section: Tree, file_of: Callable[[str], str]) -> Settings:
    # `grid:` with nothing under it is null, and means the default.
    empty = [
        key
        for key, field in Settings.model_fields.items()
        if section.get(key, ABSENT) is None and isinstance(field.default, dict | list | BaseModel)
    ]
    try:
        return Settings.model_validate({key: value for key, value in section.items() if key not in empty})
    except ValidationError as error:
        found: dict[str, list[Any]] = {}
        for problem in error.errors():
            found.setdefault(_key(problem["loc"]), []).append(problem)
        unknown = {key: one for key, one in found.items() if one[0]["type"] == "extra_forbidden"}
        lines = [
            f"{file_of(key)}: {key}{_sentence(key, one)}{_hint(key, one[0])}"
            for key, one in (unknown or found).items()
        ]
        raise SweeperError("\n".join(lines[:10])) from None


def _model(annotation: Any) -> type[BaseModel] | None:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_model, get_args(annotation))), None)


def _key(location: Sequence[Any]) -> str:
    """Return an error's location as a dotted key, without the names that pydantic gives to a union's members."""
    parts = ["sweeper"]
    model: type[BaseModel] | None = Settings
    for part in location:
        if model or isinstance(part, int):
            parts.append(str(part))
        if model and isinstance(part, str):
            model = _model(model.model_fields[part].annotation) if part in model.model_fields else None
    return ".".join(parts)


def known_keys(model: type[BaseModel] = Settings, prefix: str = "sweeper") -> list[str]:
    keys = []
    for name, field in model.model_fields.items():
        inner = _model(field.annotation)
        keys += [f"{prefix}.{name}", *(known_keys(inner, f"{prefix}.{name}") if inner else [])]
    return keys


def _sentence(key: str, problems: list[Any]) -> str:
    first = problems[0]
    if first["type"] == "extra_forbidden":
        parent, _, name = key.rpartition(".")
        siblings = [one.rpartition(".")[2] for one in known_keys() if one.rpartition(".")[0] == parent]
        elsewhere = [one for one in known_keys() if one.endswith(f".{name}")]
        close = tree.closest(name, siblings)
        if match := elsewhere[0] if elsewhere else close and f"{parent}.{close}":
            return f" is not a setting. Did you mean {match}?"
        return f" is not a setting. {parent} takes: {', '.join(siblings)}."
    if first["type"] == "missing":
        return " is missing. Add it."
    if first["type"] == "value_error":
        return f": {str(first['ctx']['error']).rstrip('.')}."
    if first["type"] == "model_type":
        inner = [one.rpartition(".")[2] for one in known_keys() if one.rpartition(".")[0] == key]
        return f" is {first['input']!r:.60}, and should hold keys: {', '.join(inner)}."
    wanted = " or ".join(dict.fromkeys(map(_wanted, problems))).replace(" or be ", " or ")
    return f" is {first['input']!r:.60}, and should {wanted}."


def _wanted(problem: Any) -> str:
    if problem["type"] == "string_type":
        return "be text"
    kind = _KINDS.get(problem["type"].partition("_")[0])
    return f"be {kind}" if kind else str(problem["msg"].rpartition("should ")[2].partition(", unable")[0])


def _hint(key: str, problem: Any) -> str:
    """Return a further sentence if the value shows what was meant, or else nothing."""
    value = problem["input"]
    text = value if isinstance(value, str) else ""
    if problem["type"] == "extra_forbidden":
        is_axis = key.count(".") == 1 and (isinstance(value, list) or text.endswith(")"))
        return " If it is an axis, indent it under sweeper.grid." if is_axis else ""
    if problem["type"] in ("dict_type", "model_type") and re.match(r"[\w.]+:[^\s/]", text):
        return " In YAML, a colon needs a space after it."
    if key == "sweeper.resources.gpus" and problem["type"] == "int_from_float":
        return " Runs share a GPU by themselves. To say how many, set sweeper.resources.per_gpu."
    return ""
