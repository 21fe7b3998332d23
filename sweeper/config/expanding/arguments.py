"""Writes a run's config as the arguments of a command."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from decimal import Decimal
from typing import Any

from sweeper.config import tree
from sweeper.config.expanding.axes import as_hydra
from sweeper.config.reading.variables import Environment
from sweeper.config.tree import Tree
from sweeper.errors import SweeperError
from sweeper.model import CONFIG_FILE, map_text
from sweeper.nested import leaves
from sweeper.settings import Flags
from sweeper.store.literals import escape, unpack

_REFERENCE = re.compile(r"\$\{(\w[\w.]*)\}")
_LIKE_A_FLAG = re.compile(r"-(?!\d+$|\d*\.\d+$).+", re.DOTALL)  # to argparse
WANDB_MACROS: dict[str, Callable[[dict[str, Any]], list[str]]] = {
    "args": lambda config: [f"--{key}={value}" for key, value in config.items()],
    "args_no_hyphens": lambda config: [f"{key}={value}" for key, value in config.items()],
    "args_no_boolean_flags": lambda config: [
        f"--{key}" if value is True else f"--{key}={value}"
        for key, value in config.items()
        if value is not False
    ],
    "args_no_equals": lambda config: [
        word for key, value in config.items() for word in (f"--{key}", str(value))
    ],
    "args_append_hydra": lambda config: [f"+{key}={value}" for key, value in config.items()],
    "args_override_hydra": lambda config: [f"++{key}={value}" for key, value in config.items()],
    "args_json": lambda config: [json.dumps(config)],
    "args_json_file": lambda config: [CONFIG_FILE],
}
WANDB_VARIABLE = re.compile(r"\$\{envvar:([A-Z0-9_]+)\}")


def as_written(value: Any, raw: Any) -> str:
    """Return a value as an argument, spelled as in `raw`, the same value before it was resolved."""
    if isinstance(value, str):
        return str(unpack(value))
    return tree.spelling(raw) or (repr(value) if isinstance(value, float) else json.dumps(unpack(value)))


def _source(raw: Tree, path: tree.KeyPath | None) -> Any:
    """Return a value as it was before it was resolved, following any plain reference."""
    value = tree.at(raw, path)
    if isinstance(value, str) and (match := _REFERENCE.fullmatch(value)):
        return _source(raw, tree.locate(raw, match[1]))  # it has been resolved, so there is no loop
    return value


def respelled(words: list[str], raw: Tree) -> list[str]:
    """Restore the spelling of numbers in a command. Resolving `--version=${version}` turns 1.10 into 1.1."""
    sources = raw["sweeper"]["command"]
    if not isinstance(sources, list):
        return words
    return [_respelled(word, source, raw) for word, source in zip(words, sources, strict=True)]


def _respelled(word: str, source: Any, raw: Tree) -> str:
    if not isinstance(source, str) or "${" not in source or "\\" in source:
        return word
    start = 0
    for text, key in re.findall(rf"(?s)(.*?){_REFERENCE.pattern}", source):
        value = _source(raw, tree.locate(raw, key))
        if "${" in text or "${" in str(value) or not isinstance(value, str | int | float):
            break  # from here on, the pieces of the word cannot be told apart
        start += len(text)
        shown = str(tree.plain(value))
        if word[start : start + len(shown)].lower() != shown.lower():
            break
        if spelling := tree.spelling(value):
            word = word[:start] + spelling + word[start + len(shown) :]
        start += len(spelling or shown)
    return word


def flags(config: Tree, raw: Tree, style: Flags) -> Iterator[str]:
    for path, value in leaves(config):
        name, source = tree.dotted(path), _source(raw, path)
        flag = name if name.startswith("-") else f"--{name}"
        if isinstance(value, bool) and style.booleans in ("switch", "negate"):
            if value or style.booleans == "negate":
                yield flag if value else f"--no-{name}"
        elif value is None and style.nulls == "omit":
            continue
        elif isinstance(value, list) and style.separator == " ":  # argparse's nargs
            yield flag
            yield from (_alone(as_written(item, tree.at(source, (at,)))) for at, item in enumerate(value))
        else:
            python = style.nulls == "python" if value is None else style.booleans == "python"
            text = str(value) if python and isinstance(value, bool | None) else as_written(value, source)
            joined = style.separator == "=" or _LIKE_A_FLAG.fullmatch(text)
            yield from [f"{flag}={text}"] if joined else [flag, text]


def _alone(text: str) -> str:
    """Return a value for a word of its own. There, argparse takes -1e-3 for a flag, and -0.001 for a number."""
    return format(Decimal(text), "f") if re.fullmatch(r"-(\d+\.?\d*|\.\d+)[eE][-+]?\d{1,3}", text) else text


def hydra(config: Tree, raw: Tree, prefixes: Mapping[str, str]) -> Iterator[str]:
    for path, value in leaves(config):
        name, source = tree.dotted(path), _source(raw, path)
        prefix = next((one for key, one in prefixes.items() if f"{name}.".startswith(f"{key}.")), "")
        yield f"{prefix}{name}={as_hydra(source if tree.spelling(source) else map_text(value, _for_hydra))}"


def _for_hydra(text: str) -> str:
    """Escape text for a Hydra app, which is left to read any secret from its own environment."""
    return re.sub(r"<secret:([^>]+)>", r"${oc.env:\1}", escape(text))


def inline(command: list[str], holes: Mapping[str, str], config: Tree, raw: Tree, style: Flags) -> list[str]:
    """Put each value back where it was typed, and add keys from elsewhere as flags."""
    argv = list(command)
    for hole, key in holes.items():
        position = hole.partition("<")[0]  # what follows it is the text that stands for a choice(a,b)
        word, mark = argv[int(position)], hole.removeprefix(position)
        text = as_written(config.get(key, ""), raw.get(key))
        argv[int(position)] = (
            _alone(text) if word == mark else word.replace(mark, text) if mark else word + text
        )
    rest = {key: value for key, value in config.items() if key not in holes.values()}
    return [*argv, *flags(rest, raw, style)]


def wandb(command: list[str], config: Tree, world: Environment) -> list[str]:
    """Expand the macros in a W&B sweep's `command`."""

    def variable(match: re.Match[str]) -> str:
        value = world.getenv(match[1])
        if value is None:
            raise SweeperError(f"{world.source}: command reads ${match[1]}, which is not set. Export it.")
        return value

    argv = []
    for word in command:
        macro = WANDB_MACROS.get(word[2:-1]) if word.startswith("${") and word.endswith("}") else None
        argv += macro(unpack(config)) if macro else [WANDB_VARIABLE.sub(variable, word)]
    return argv
