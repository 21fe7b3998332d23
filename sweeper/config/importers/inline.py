"""Reads a sweep that has no file, such as `sweeper run -- python train.py --lr=1e-3,1e-4`."""

import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from sweeper.config import tree
from sweeper.config.expanding import axes
from sweeper.config.expanding.axes import Axis
from sweeper.config.importers import Origin
from sweeper.config.reading import variables
from sweeper.config.reading.files import File
from sweeper.config.tree import Tree
from sweeper.errors import SweeperError
from sweeper.model import RUN_DIR
from sweeper.store.literals import pack

SOURCE = "The command line"
_NAME = r"[A-Za-z_][\w./@-]*"
_SWEEP = re.compile(r"(range|choice|interval|tag|int|float|sort|shuffle)\(.*\)")
_NUMBER = re.compile(r"[-+]?((0|[1-9]\d{0,17})(\.\d*)?|\.\d+)([eE][-+]?\d{1,2})?", re.ASCII)
_TOKEN = re.compile(r"""(?:^|(?<=[,\[{(:]))(?:'[^']*'|"[^"]*")|\\,|,\s|.""", re.DOTALL)
_LABELLED = re.compile(rf"{_NAME}[:=](?!//)")
_MARK = re.compile(rf"<choice:({_NAME})>")
_REFERENCE = re.compile(rf"(?<!\\)((?:\\\\)*)\$\{{({_NAME})\}}")
_FILE = re.compile(r"/|\.(py|sh|ya?ml|json|toml|conf|cfg|txt|csv)$")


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
    for index, word in enumerate(command):
        key, lead, text = _option(command, start, index)
        marks = list(_marks(text))
        if key and not (marks and _is_partly_marked(text, marks[0])):
            axis = _axis(_unused(key, origin), text, quotes_stay=bool(lead) and not lead.startswith("-"))
            words[index] = lead
            _add(origin, str(index), axis)
            if (
                axis.swept
                and not lead
                and _NUMBER.fullmatch(after := "".join(command[index + 1 : index + 2]))
            ):
                origin.notes.append(
                    f"{axis.key} is only the first value after {command[index - 1]}. The {after} that follows it "
                    "is the same in every run."
                )
            continue
        unmarked, end = lead, 0
        for begin, stop, items in marks:
            own = _unused(_mark_key(command[start:index], key, text[end:begin]), origin)
            unmarked, end = f"{unmarked}{text[end:begin]}<choice:{own}>", stop
            _add(origin, f"{index}<choice:{own}>", replace(_listed(own, items, False), swept=True))
        words[index] = unmarked + text[end:]
        if not _is_python_code(command, index) and len(_split(words[index])) > 1:
            origin.notes.append(
                f"{variables.by_name(word)} has a comma that does not split it, since it is not an option's "
                "value. For a run with each value, write choice(a,b) in their place, and quote the word."
            )
    origin.raw |= {"sweeper": {"command": [literal(word) for word in words]}, "hydra": {}}
    return origin


def as_settings(command: Sequence[str]) -> Tree:
    """Return the settings that put a command, as `read` left it, into a file."""
    words = filled(command, lambda key, _: f"\0{key}\0")
    return {"command": [re.sub(r"(\\*)\0(.*?)\0", r"\1\1${\2}", word) for word in words], "args": "inline"}


def is_in_file(data: Any) -> bool:
    return isinstance(data, dict) and tree.get(data, "sweeper.args") == "inline"


def from_file(path: Path, file: File) -> Origin:
    """Read a file with `args: inline`. Each `${key}` in its command is a value as if typed there, with the same ids."""
    raw = pack(file.data)
    command = raw["sweeper"].get("command")
    if not isinstance(command, list) or not command or any(isinstance(one, dict | list) for one in command):
        raise SweeperError(
            f"{file.name}: sweeper.args is inline, which needs sweeper.command as a list of words, such as "
            '[python, train.py, "--lr=${lr}"].'
        )
    command = [tree.spelling(word) or str(word) for word in command]
    origin, start, words = Origin(file.name, path.stem, path, passing="inline"), own_arguments(command), []
    for index, word in enumerate(command):
        option, lead, text = _option(command, start, index)
        if option and (whole := _REFERENCE.fullmatch(text)) and not whole[1]:
            origin.holes[str(index)] = whole[2]
            words.append(lead)
        else:
            origin.holes |= {f"{index}<choice:{key}>": key for _, key in _REFERENCE.findall(word)}
            words.append(_REFERENCE.sub(lambda match: f"{match[1][::2]}<choice:{match[2]}>", word))
    if missing := next((key for key in origin.holes.values() if key not in raw), None):
        hint = tree.suggest(missing, raw, f"Add {missing}: VALUE at the top of the file.")
        raise SweeperError(
            f"{file.name}: sweeper.command refers to ${{{missing}}}, which the config does not have. {hint}"
        )
    section = {key: value for key, value in raw["sweeper"].items() if key != "args"} | {"command": words}
    origin.raw = raw | {"sweeper": section, "hydra": {}}
    return origin


def holes(command: Sequence[str]) -> dict[str, str]:
    """Return the key of each place for a value in a command that is as `read` left it."""
    start, found = own_arguments(command), Origin(SOURCE, "")
    for index, word in enumerate(command):
        key, _, text = _option(command, start, index)
        if key and not text:
            found.holes[str(index)] = _unused(key, found)
        found.holes |= {f"{index}{mark[0]}": mark[1] for mark in _MARK.finditer(word)}
    return found.holes


def filled(command: Sequence[str], text: Callable[[str, bool], str]) -> list[str]:
    """Put a text into each of such a command's places. `text` is given the key, and whether it was a `choice`."""
    words = list(command)
    for hole, key in holes(command).items():
        position, bracket, rest = hole.partition("<")
        word = words[int(position)]
        words[int(position)] = (
            word.replace(bracket + rest, text(key, True)) if rest else word + text(key, False)
        )
    return words


def passed(command: Sequence[str], argv: Sequence[str]) -> dict[str, str]:
    """Return the text that a run of such a command was given for each key."""
    found: dict[str, str] = {}
    for template, word in zip(filled(command, lambda key, _: f"<choice:{key}>"), argv, strict=False):
        parts = _MARK.split(template)
        if match := re.fullmatch("(.*?)".join(map(re.escape, parts[::2])), word, re.DOTALL):
            found |= zip(parts[1::2], match.groups(), strict=True)
    return found


def as_typed(value: Any) -> str:
    """Return a value as it is typed among others."""
    text = tree.spelling(value) or (value if isinstance(value, str) else axes.as_hydra(value))
    return "\\,".join(_split(text.replace(RUN_DIR, "${sweeper:run_dir}")))


def with_lists(command: Sequence[str], holes: Mapping[str, str], config: Tree, swept: Sequence[str]) -> Tree:
    """Return a run's config with `--hidden 64 32` as a list. `command` is as `read` left it.

    Only numbers are gathered, since other words may be positional arguments. An axis keeps its own values.
    """
    lists = {}
    for hole, key in holes.items():
        if hole.isdecimal() and not command[int(hole)] and key not in swept:
            more = itertools.takewhile(_NUMBER.fullmatch, command[int(hole) + 1 :])
            lists[key] = [config.get(key), *(tree.plain(_value(word, False)) for word in more)]
    lists = {key: items for key, items in lists.items() if items[1:] and type(items[0]) in (int, float)}
    return config | lists if lists else config


def _add(origin: Origin, hole: str, axis: Axis) -> None:
    origin.holes[hole], origin.raw[axis.key] = axis.key, axis.values[0] if axis.values else None
    if axis.swept:
        origin.axes.append(axis)
    labelled = [_LABELLED.match(str(value)) for value in axis.values]
    if labelled and labelled[0] and not all(labelled):
        origin.notes.append(
            f"The values of {axis.key} are {', '.join(map(str, axis.values))}. If each is meant to start with "
            f"{labelled[0][0]}, write {labelled[0][0]}choice(a,b), and quote the word."
        )


def _unused(key: str, origin: Origin) -> str:
    while key in origin.holes.values() or key in ("sweeper", "hydra"):
        key += "_"
    return key


def _option(command: Sequence[str], start: int, index: int) -> tuple[str | None, str, str]:
    """Return a word as the option that it is the value of, if any, the text before that value, and the value."""
    word = command[index]
    if index >= start and (match := re.fullmatch(rf"((?:--?|\+\+?)?({_NAME})=)(.*)", word, re.DOTALL)):
        return match[2], match[1], match[3]
    flag = index > start and re.fullmatch(rf"--?({_NAME})", command[index - 1])
    return flag[1] if flag and not re.match(r"-[-A-Za-z_]", word) else None, "", word


def _is_python_code(command: Sequence[str], index: int) -> bool:
    return index > 1 and command[index - 1] == "-c" and Path(command[index - 2]).name.startswith("python")


def _marks(text: str) -> Iterator[tuple[int, int, list[str]]]:
    """Yield where each `choice(a,b)` in a text begins and ends, and its items.

    `random.choice(a,b)` is none, and nor is `choice(items)` in a piece of code.
    """
    end = 0
    for match in re.finditer(r"(?<![\w.])choice\(", text):
        depth, at = 1, match.end()
        for token in _TOKEN.finditer(text, at) if match.start() >= end else ():
            depth += (token[0] == "(") - (token[0] == ")")
            if not depth:
                items = [item.strip() for item in _split(text[at : token.start()], at_spaces=True)]
                if len(items) > 1 or (items[0] and " " not in text):
                    yield match.start(), (end := token.end()), items
                break


def _is_partly_marked(text: str, first: tuple[int, int, list[str]]) -> bool:
    """Return whether a value has `choice(a,b)` among other text, and is not one expression of Hydra's."""
    if text.startswith("choice("):
        return first[0] == 0 and first[1] < len(text)
    return not _SWEEP.fullmatch(text)


def _mark_key(earlier: Sequence[str], option: str | None, before: str) -> str:
    """Return the key of a `choice(a,b)`: the name just before it, its option, or the nearest name before its word."""
    if match := re.search(rf"""({_NAME})(["']?\s*[:=]\s*["']?|\s+)$""", before):
        return match[1]
    words = itertools.dropwhile(_NUMBER.fullmatch, reversed(earlier))
    named = re.fullmatch(rf"-{{0,2}}({_NAME})", next(words, ""))
    return option or (named[1] if named and not _FILE.search(named[1]) else "arg")


def _axis(key: str, text: str, quotes_stay: bool) -> Axis:
    if _SWEEP.fullmatch(text):
        return replace(axes.parse_value(key, text, f"{SOURCE}: {key}"), where=SOURCE, in_file=True)
    return _listed(key, list(_with_labels(_split(text))), quotes_stay)


def _with_labels(items: list[str]) -> Iterator[str]:
    """Give a bare number or boolean the label of the item before it, so that `lr:0.1,0.2` ends in `lr:0.2`."""
    label = ""
    for item in items:
        if _NUMBER.fullmatch(item) or item.lower() in ("true", "false"):
            yield label + item
        else:
            label = match[0] if (match := _LABELLED.match(item)) else label
            yield item


def _listed(key: str, items: list[str], quotes_stay: bool) -> Axis:
    if len(items) > 1 and "" in items:
        raise SweeperError(
            f"{SOURCE}: {key} has an empty value between its commas. Put no space after a comma, and write \\, for "
            "a comma that is text."
        )
    values = [_value(item, quotes_stay) for item in items]
    if len({tree.canonical(tree.plain(value)) for value in values}) < len(set(items)):
        values = [literal(item) for item in items]  # 1.1 and 1.10 are two versions
    return Axis(key, values, SOURCE, swept=len(values) > 1, in_file=True)


def _split(text: str, at_spaces: bool = False) -> list[str]:
    """Split at commas, except those in brackets or quotes, after a backslash or, unless told to, before a space."""
    items, depth = [""], 0
    for token in _TOKEN.findall(text):
        depth = max(0, depth + (token in "[{(") - (token in ")}]"))
        if (token.rstrip() if at_spaces else token) == "," and not depth:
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
