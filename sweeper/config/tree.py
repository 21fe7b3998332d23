"""Reads and edits a config as plain dicts and lists, before its interpolations are resolved."""

import difflib
import json
import re
from collections.abc import Iterable
from decimal import Decimal
from typing import Any

from sweeper.model import map_text
from sweeper.nested import leaves
from sweeper.store.literals import escape, pack_key, unpack

Tree = dict[str, Any]
KeyPath = tuple[str | int, ...]
ABSENT: Any = object()
_CANONICAL = json.JSONEncoder(sort_keys=True, separators=(",", ":"))

# A command gets `1e-3` and `1.10` as they were written. Such a scalar travels as a string that holds both its
# value and its spelling, because OmegaConf carries nothing but built-in types.
WRITTEN = "\0"
# An interpolation that refers to the run of another sweep that this one begins from.
FROM_SOURCE = re.compile(r"(\$\{(?:sweeper:from_(?:dir|checkpoint)|from:[A-Za-z_][\w./@-]*)\})")


def written(value: Any, text: str) -> Any:
    return value if json.dumps(value) == text else f"{WRITTEN}{json.dumps(value)}{WRITTEN}{text}"


def literal(text: str) -> str:
    """Escape text so that it is never read as an interpolation or a missing value."""
    return str(written(text, text)) if text == "???" else escape(text)


def plain(value: Any) -> Any:
    """Return a value without the record of how its scalars were spelled."""
    return map_text(value, lambda text: json.loads(text.split(WRITTEN)[1]) if text[:1] == WRITTEN else text)


def spelling(value: Any) -> str | None:
    return value.split(WRITTEN)[2] if isinstance(value, str) and value[:1] == WRITTEN else None


def as_typed(node: Any, keys: Iterable[str]) -> Any:
    """Return a section in which the numbers under these keys are text, as typed. YAML reads 16:00 as 960."""

    def typed(text: str) -> str:
        return str(spelling(text)) if type(plain(text)) in (int, float) else text

    if not isinstance(node, dict):
        return node
    return node | {key: map_text(node[key], typed) for key in keys if key in node}


def step(node: Any, part: str | int) -> str | int | None:
    """Return the key or index of `node` that one part of a dotted key means."""
    if isinstance(node, dict):
        if part in node:
            return part
        return packed if (packed := f"<key:{part}>") in node else None
    if isinstance(node, list) and str(part).removeprefix("-").isdecimal():
        return int(part) % len(node) if -len(node) <= int(part) < len(node) else None
    return None


def split(key: str) -> list[str]:
    return key.replace("[", ".").replace("]", "").split(".")


def locate(node: Any, key: str) -> KeyPath | None:
    """Return the path of a dotted key, or None. A name may itself hold dots, as in a W&B sweep."""
    parts, path = split(key), []
    inner = node
    for part in parts:  # the commonest case first, as a large plan comes here millions of times
        if type(inner) is not dict or part not in inner:
            break
        inner = inner[part]
    else:
        return tuple(parts)
    while parts:
        for length in range(1, len(parts) + 1):
            found = step(node, ".".join(parts[:length]))
            if found is not None and (length == len(parts) or isinstance(node[found], dict | list)):
                break
        else:
            return None
        path.append(found)
        node, parts = node[found], parts[length:]
    return tuple(path)


def at(node: Any, path: KeyPath | None) -> Any:
    if path is None:
        return ABSENT
    for part in path:
        if (found := step(node, part)) is None:
            return ABSENT
        node = node[found]
    return node


def get(node: Any, key: str, default: Any = None) -> Any:
    value = at(node, locate(node, key))
    return default if value is ABSENT else value


def put(node: Any, path: KeyPath, value: Any) -> Any:
    """Return a copy with `value` at `path`, or without that key if it is ABSENT. What is unchanged is shared."""
    if not path:
        return value
    found = step(node, path[0])
    if found is None:
        return (node if isinstance(node, dict) else {}) | {path[0]: put(None, path[1:], value)}
    copy = node.copy()
    if len(path) == 1 and value is ABSENT:
        del copy[found]
    else:
        copy[found] = put(node[found], path[1:], value)
    return copy


def merge(old: Any, new: Any) -> Any:
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {pack_key(key): merge(old.get(key), value) for key, value in new.items()}
    return new


def dotted(path: KeyPath) -> str:
    return ".".join(str(unpack(part)) for part in path)


def keys(node: Tree) -> list[str]:
    """Return every dotted key, including those of dicts."""
    return list({dotted(path[: n + 1]): 0 for path, _ in leaves(node) for n in range(len(path))})


def closest(word: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    known = [key for key in known if key != word]
    same_end = [key for key in known if key.rpartition(".")[2] == word.rpartition(".")[2]]
    close = [key for key in known if key.lower() == word.lower()]
    close = close or difflib.get_close_matches(word, known, 1, cutoff)
    return next(iter(same_end if "." not in word and same_end else close or same_end), None)


def suggest(word: str, known: Iterable[str], otherwise: str = "") -> str:
    match = closest(word, known)
    return f"Did you mean {match}?" if match else otherwise


def canonical(value: Any) -> str:
    """Return JSON that is equal for equal values, whatever the key order or spelling. `true` is not 1."""
    return _CANONICAL.encode(_whole(value))


def _whole(value: Any) -> Any:
    kind = type(value)
    if kind is dict:
        return {key: _whole(item) for key, item in value.items()}
    if kind is list:
        return [_whole(item) for item in value]
    if kind is float and value.is_integer():
        # By its shortest spelling: 1e23 is 10**23, which the nearest float is not.
        return int(value) if abs(value) < 2**53 else int(Decimal(repr(value)))
    return value
