"""Spells as text what a stored config holds and JSON cannot. config/ writes it, and an attempt reads it back."""

import base64
import json
import math
import re
from collections.abc import Callable
from pathlib import Path, PurePath
from typing import Any

# Starts an interpolation that only the training process can resolve, such as one of the project's resolvers.
LATER = "<sweeper:later>"

_PACKED = re.compile(r"<(key|bytes|path):(.*)>", re.DOTALL)


def pack(value: Any) -> Any:
    """Spell keys that are not strings, bytes and paths as text."""
    if isinstance(value, dict):
        return {pack_key(key): pack(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [pack(item) for item in value]
    if isinstance(value, bytes):
        return f"<bytes:{base64.b64encode(value).decode()}>"
    return f"<path:{value}>" if isinstance(value, PurePath) else value


def pack_key(key: Any) -> str:
    return key if isinstance(key, str) else f"<key:{json.dumps(key)}>"


def unpack(value: Any) -> Any:
    if isinstance(value, dict):
        return {unpack(key): unpack(item) for key, item in value.items()}
    if isinstance(value, list):
        return [unpack(item) for item in value]
    if isinstance(value, str) and (match := _PACKED.fullmatch(value)):
        read: dict[str, Callable[[str], Any]] = {"key": json.loads, "bytes": base64.b64decode, "path": Path}
        try:
            return read[match[1]](match[2])
        except ValueError:
            pass  # the user's own text
    return value


def escape(text: str) -> str:
    """Make OmegaConf read `${` as text."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text) if "${" in text else text


def _power(base: float, exponent: float) -> float:
    approximate = math.pow(base, exponent)  # overflows before an exact power can fill the memory
    exact = isinstance(base, int) and isinstance(exponent, int) and exponent >= 0
    return base**exponent if exact else approximate


ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": lambda first, *rest: sum(rest, first),
    "sub": lambda left, right: left - right,
    "mul": lambda first, *rest: math.prod(rest, start=first),
    "div": lambda left, right: left / right,
    "floordiv": lambda left, right: left // right,
    "mod": lambda left, right: left % right,
    "pow": _power,
    "min": lambda *numbers: min(numbers),
    "max": lambda *numbers: max(numbers),
    "sqrt": math.sqrt,
    "int": lambda number: int(number),
    "ceil": math.ceil,
    "round": round,
}
