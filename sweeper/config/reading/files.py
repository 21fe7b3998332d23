"""Reads one YAML file, however it was saved, within limits on its size."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from omegaconf._utils import get_yaml_loader

from sweeper.config.tree import written
from sweeper.errors import SweeperError
from sweeper.store.folder import shown
from sweeper.text import decode

# These bounds make a slip fail in a moment, where it would otherwise fill the memory.
MAX_FILE_BYTES = 2**20
MAX_NESTING = 32  # of dicts and lists, and of interpolations within one value
MAX_VALUES = 50_000  # in a file with its aliases expanded, and in a run's resolved config
MAX_TEXT = 4 * 2**20  # characters, likewise
MAX_EXPRESSION = 4_000  # characters in a value that interpolates, or in one override

_Parser: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_OMEGACONF = get_yaml_loader()
_TAG = "tag:yaml.org,2002:"
_SPACES = "\u00a0\u2007\u202f\u3000"


@dataclass(frozen=True)
class File:
    name: str  # as the user would type it
    text: str
    data: Any  # with scalars as `tree.written` makes them
    values: int


def read(path: Path) -> File:
    name = shown(path)
    text = _read_text(name, path)
    try:
        values = _measure(name, text)
        data = yaml.load(text, _YamlLoader)
    except yaml.MarkedYAMLError as error:
        raise SweeperError(_explain(name, text, error)) from None
    except (yaml.YAMLError, ValueError, KeyError, AttributeError, TypeError) as error:
        raise SweeperError(f"{name} is not valid YAML: {str(error).splitlines()[0][:200]}.") from None
    return File(name, text, {} if data is None else data, values)


def _read_text(name: str, path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise SweeperError(f"Cannot read {name}: {error.strerror}.") from None
    if len(data) > MAX_FILE_BYTES:
        raise SweeperError(
            f"{name} is over the limit of 1 MiB. Keep data in a file of its own, and name that."
        )
    # Bytes of an older encoding do no harm in a comment, and `_measure` refuses them in a value.
    text = decode(data).lstrip("\ufeff").rstrip("\x1a")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _measure(name: str, text: str) -> int:
    """Count the values that the file expands to, before any is built."""
    values = characters = 0
    open_nodes: list[list[Any]] = []  # anchor, values and characters before it, and the depth reached in it
    anchors: dict[str, tuple[int, int, int]] = {}
    for event in yaml.parse(text, _Parser):
        problem, depth = None, len(open_nodes)
        if isinstance(event, yaml.CollectionStartEvent):
            open_nodes.append([event.anchor, values, characters, depth := depth + 1])
            values += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, values_before, characters_before, depth = open_nodes.pop()
            anchors[anchor] = (
                values - values_before,
                characters - characters_before,
                depth - len(open_nodes),
            )
        elif isinstance(event, yaml.ScalarEvent):
            values, characters = values + 1, characters + len(event.value)
            anchors[event.anchor or ""] = (1, len(event.value), 0)
            problem = _scalar_problem(event)
        elif isinstance(event, yaml.AliasEvent):
            if any(event.anchor == node[0] for node in open_nodes):
                problem = f"the alias *{event.anchor} is inside what it names. Write the value out"
            more_values, more_characters, deeper = anchors.get(event.anchor or "", (0, 0, 0))
            values, characters, depth = values + more_values, characters + more_characters, depth + deeper
        if open_nodes:
            open_nodes[-1][3] = max(open_nodes[-1][3], depth)
        if depth > MAX_NESTING:
            problem = f"values are nested deeper than the limit of {MAX_NESTING}. Flatten them"
        if values > MAX_VALUES or characters > MAX_TEXT:
            problem = (
                f"with its aliases expanded, the file passes the limit of {MAX_VALUES:,} values "
                "or 4 MiB of text. Write a long axis as range(...), and keep data in a file of its own"
            )
        if problem:
            assert event.start_mark
            raise SweeperError(f"{name}, line {event.start_mark.line + 1}: {problem}.")
    return values


def _scalar_problem(event: yaml.ScalarEvent) -> str | None:
    text = event.value
    if "\ufffd" in text or "\0" in text:
        return "this is not UTF-8 or UTF-16 text. Save the file as UTF-8"
    if not event.style and text and (text[0] in _SPACES or any(f":{space}" in text for space in _SPACES)):
        return "there is a no-break space here, as in text copied from a web page. Type a plain space"
    if "${" in text:
        if len(text) > MAX_EXPRESSION:
            return f"a value that interpolates is over the limit of {MAX_EXPRESSION:,} characters. Split it"
        if too_nested(text):
            return f"interpolations are nested deeper than the limit of {MAX_NESTING}. Split the value"
    return None


def too_nested(text: str) -> bool:
    depth = 0
    for character in text:
        depth = max(0, depth + (character in "[{(") - (character in ")}]"))
        if depth > MAX_NESTING:
            return True
    return False


class _YamlLoader(_Parser):  # type: ignore[misc]
    """Reads scalars as OmegaConf does, remembers their spelling, and refuses a key given twice."""

    yaml_implicit_resolvers = _OMEGACONF.yaml_implicit_resolvers
    yaml_constructors = {  # noqa: RUF012
        tag: make
        for tag, make in _OMEGACONF.yaml_constructors.items()
        if tag not in (f"{_TAG}set", f"{_TAG}timestamp")
    }

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        if node.tag == f"{_TAG}value":  # a bare =
            return node.value
        value = super().construct_object(node, deep)
        if isinstance(value, float) and math.isinf(value) and "inf" not in node.value.lower():
            return node.value  # 12e3456 is an id, not infinity
        return written(value, node.value) if isinstance(value, int | float) else value

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        own = [key for key, _ in node.value if key.tag != f"{_TAG}merge"]
        lines: dict[Any, int] = {}
        for key_node in [] if hasattr(node, "checked") else own:
            key = self._key(key_node)
            if key in lines:
                problem = f"duplicate key {key_node.value}, first set on line {lines[key]}. Keep one of them"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key_node.start_mark)
            lines[key] = key_node.start_mark.line + 1
        self.flatten_mapping(node)
        return {self._key(key): self.construct_object(value, deep) for key, value in node.value}

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        if any(key.tag == f"{_TAG}merge" for key, _ in node.value):
            vars(node)["checked"] = True  # merged keys may repeat its own
        super().flatten_mapping(node)

    def _key(self, node: yaml.Node) -> Any:
        key = super().construct_object(node) if isinstance(node, yaml.ScalarNode) else None
        if not isinstance(key, str | int | float):
            problem = "a key must be a word or a number. Quote it, or the value that holds it"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
        return key


def _explain(name: str, text: str, error: yaml.MarkedYAMLError) -> str:
    number = error.problem_mark.line if error.problem_mark else 0
    line = "".join(text.split("\n")[number : number + 1])
    problem = ", ".join(filter(None, (error.context, error.problem)))
    if error.context and error.context_mark and error.context_mark.line != number:
        problem = f"{error.context} that starts on line {error.context_mark.line + 1}, {error.problem}"
    if "nesting depth" in problem:  # libyaml's own bound, met as it looks ahead
        problem = f"values are nested deeper than the limit of {MAX_NESTING}. Flatten them"
    elif line.startswith("```"):
        problem = "this is a Markdown fence, not YAML. Remove the lines of backticks"
    elif "':'" in problem and any(f":{space}" in text for space in _SPACES):
        problem += ". A colon in this file has a no-break space after it: type a plain space"
    elif "\t" in line:
        problem += ". Indent with spaces, not tabs"
    elif "${" in line and "flow" in problem:
        problem += '. Inside [...] or {...}, quote an interpolation: "${key}"'
    elif type(error) is not yaml.MarkedYAMLError:
        problem += ". Check the indentation, brackets and quotes of the YAML there"
    return f"{name}, line {number + 1}: {problem}."
