"""Reads a sweep that has no file, such as `sweeper run -- python train.py --lr=1e-3,1e-4`."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from sweeper.config import axes, tree, variables
from sweeper.config.axes import Axis
from sweeper.config.importers import Origin
from sweeper.errors import SweeperError
from sweeper.model import RUN_DIR

SOURCE = "The command line"
_NAME = r"[A-Za-z_][\w./@-]*"
_SWEEP = re.compile(r"(range|choice|interval|tag|int|float|sort|shuffle)\(.*\)")
_NUMBER = re.compile(r"[-+]?((0|[1-9]\d{0,17})(\.\d*)?|\.\d+)([eE][-+]?\d{1,2})?", re.ASCII)


def literal(word: str) -> str:
    """Return a typed word as a config value, with no secret in it and no interpolation but sweeper's own."""
    parts = tree.FROM_SOURCE.split(word.replace("${sweeper:run_dir}", RUN_DIR))
    return variables.by_name("".join(one if at % 2 else tree.literal(one) for at, one in enumerate(parts)))


def own_arguments(command: Sequence[str]) -> int:
    """Return the index of the script's first argument. What comes before is for python, torchrun or env."""
    for index, word in enumerate(command):
        launcher = index and re.fullmatch(r"python[\d.]*|torchrun|-\w|--\w.*", Path(command[index - 1]).name)
        if word in ("-m", "-c") and (launcher or Path(command[0]).name in ("sh", "bash")):
            return index + 2
        if word.endswith(".py"):
            return index + 1
    return 1


def name(command: Sequence[str]) -> str:
    """Return the name of a command's sweep, which is that of its script."""
    script = Path(command[min(own_arguments(command), len(command)) - 1]).name
    script = script.removesuffix(".py").removesuffix(".sh")
    return script if re.fullmatch(r"\w[\w.-]{0,99}", script) else "command"


def read(command: Sequence[str]) -> Origin:
    start, origin = own_arguments(command), Origin(SOURCE, name(command), passing="inline")
    words = list(command)
    for index, key, lead, text in _options(command, start):
        while key in origin.holes.values() or key in ("sweeper", "hydra"):
            key += "_"
        axis = _axis(key, text, quotes_stay=bool(lead) and not lead.startswith("-"))
        words[index], origin.holes[str(index)] = lead, key
        origin.raw[key] = axis.values[0] if axis.values else None
        if axis.swept:
            origin.axes.append(axis)
    origin.raw |= {"sweeper": {"command": [literal(word) for word in words]}, "hydra": {}}
    return origin


def _options(command: Sequence[str], start: int) -> Iterator[tuple[int, str, str, str]]:
    """Yield each value that has a name, as its position, its key, the text before it in its word, and itself."""
    for index in range(start, len(command)):
        word = command[index]
        if match := re.fullmatch(rf"((?:--?|\+\+?)?({_NAME})=)(.*)", word, re.DOTALL):
            yield index, match[2], match[1], match[3]
        elif index > start and not re.match(r"-[-A-Za-z_]", word):
            yield from ((index, key, "", word) for key in re.findall(rf"^--?({_NAME})$", command[index - 1]))


def _axis(key: str, text: str, quotes_stay: bool) -> Axis:
    if _SWEEP.fullmatch(text):
        return replace(axes.parse_value(key, text, f"{SOURCE}: {key}"), where=SOURCE, in_file=True)
    items = _split(text)
    if len(items) > 1 and "" in items:
        raise SweeperError(
            f"{SOURCE}: {key} has an empty value between its commas. Put no space after a comma, and write \\, for "
            "a comma that is text."
        )
    values = [_value(item, quotes_stay) for item in items]
    if len({tree.canonical(tree.plain(value)) for value in values}) < len(set(items)):
        values = [literal(item) for item in items]  # 1.1 and 1.10 are two versions
    return Axis(key, values, SOURCE, swept=len(values) > 1, in_file=True)


def _split(text: str) -> list[str]:
    """Split at commas, except those in brackets or quotes, after a backslash, or before a space."""
    items, depth = [""], 0
    for token in re.findall(r"""(?:^|(?<=[,\[{(:]))(?:'[^']*'|"[^"]*")|\\,|,\s|.""", text, re.DOTALL):
        depth = max(0, depth + (token in "[{(") - (token in ")}]"))
        if token == "," and not depth:
            items.append("")
        else:
            items[-1] += token
    return items


def _value(text: str, quotes_stay: bool) -> Any:
    if _NUMBER.fullmatch(text):
        return tree.written(int(text) if text.lstrip("+-").isdecimal() else float(text), text)
    if text.lower() in ("true", "false"):
        return tree.written(text.lower() == "true", text)
    if quotes_stay:  # a Hydra app reads them itself
        return literal(text)
    if "," in text and re.fullmatch(r"""'[^']*'|"[^"]*\"""", text):
        return literal(text[1:-1])
    return literal(text.replace("\\,", ","))
