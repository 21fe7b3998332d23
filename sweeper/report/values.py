"""Compares and shows config values and metrics, which may be anything that JSON holds."""

import json
import math
from collections.abc import Iterable, Mapping
from typing import Any

from sweeper.model import label

Key = tuple[bool, float | str]


def is_number(value: Any) -> bool:
    """Return whether a config value has a place on a number line."""
    return type(value) in (int, float) and abs(value) < 1e300


def measure(value: Any) -> float | None:
    """Return a logged value as a float, or None for text, lists and null."""
    if not isinstance(value, int | float):
        return None
    try:
        return float(value)
    except OverflowError:
        return math.inf if value > 0 else -math.inf


def key(value: Any) -> Key:
    """Return a hashable key that is equal for equal config values: 1 is 1.0, but not true or "1"."""
    return (False, value) if is_number(value) else (True, json.dumps(value, sort_keys=True))


def distinct(values: Iterable[Any]) -> list[Any]:
    """Return each value once, sorted if all are numbers and otherwise in the order of the grid."""
    found = list({key(value): value for value in values}.values())
    return sorted(found) if all(map(is_number, found)) else found


def show(value: Any) -> str:
    """Spell a config value as in YAML."""
    if isinstance(value, str):
        return value or '""'
    if not isinstance(value, float):
        return json.dumps(value, ensure_ascii=False)
    # A number that someone typed stays whole; one that a search drew is rounded.
    return typed if len(typed := f"{value:.12g}") <= 12 else f"{value:.6g}"


def show_params(params: Mapping[str, Any]) -> str:
    return label({name: show(value) for name, value in params.items()})


def show_number(value: float | None, digits: int = 4) -> str:
    if value is None:
        return "–"
    if math.isnan(value):
        return "NaN"
    return f"{value:,.0f}" if min(1000, 10**digits) <= abs(value) < 1e12 else f"{value:.{digits}g}"


def decimal_places(value: float, significant: int) -> int:
    """Return the decimal places that show so many digits. Rounding comes first, since 0.0996 is shown as 0.10."""
    return max(0, significant - 1 - int(f"{value:.{significant - 1}e}".partition("e")[2]))


def shorten(text: str, limit: int) -> str:
    """Return one printable line. It is cut in the middle, since paths and labels often differ only at an end."""
    text = "".join(letter if letter.isprintable() else " " for letter in text)
    return text if len(text) <= limit else f"{text[: limit // 2]}…{text[-((limit - 1) // 2) :]}"
