"""Reads and writes axes in Hydra's override grammar."""

import json
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from decimal import Decimal
from functools import cache
from typing import Any

from hydra._internal.grammar import grammar_functions
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import (
    ChoiceSweep,
    Glob,
    IntervalSweep,
    Override,
    Quote,
    QuotedString,
    RangeSweep,
)
from hydra.errors import HydraException

from sweeper.config.reading.files import MAX_EXPRESSION, MAX_NESTING, too_nested
from sweeper.config.tree import plain, spelling, written
from sweeper.errors import SweeperError
from sweeper.settings.search import Distribution
from sweeper.store.literals import pack, unpack

MAX_RUNS = 100_000
MAX_AXIS_VALUES = 500_000  # in all axes together, which are listed before their product is known
MAX_BOUND = 1e300  # of an interval, so that its width is finite

_PREFIX = re.compile(r"(\+\+|\+|~)?(.*)", re.DOTALL)


@dataclass(frozen=True)
class Axis:
    """An axis is one key and the values that it takes. A plain override is an axis with one value."""

    key: str
    values: list[Any]  # empty for an interval
    where: str  # "conf/a.yaml: sweeper.grid", for messages
    prefix: str = ""  # +, ++ or ~
    swept: bool = False  # it is one of the runs' params
    law: Distribution | None = None  # how a search draws it; None is an even choice
    group: bool = False
    in_file: bool = False
    glob: list[list[str]] = field(default_factory=list)  # patterns to include and to exclude, until expanded
    stop: float | None = None  # of a range whose last step lands on it

    def override(self, value: Any) -> str:
        bare = self.prefix == "~" and value is None
        return f"{self.prefix}{self.key}" + ("" if bare else f"={as_hydra(value)}")


def split_prefix(key: str) -> tuple[str, str]:
    match = _PREFIX.fullmatch(key)
    assert match
    return match[1] or "", match[2]


@cache
def _parser() -> OverridesParser:
    parser = OverridesParser.create()
    parser.functions.functions["sort"] = _sort
    return parser


def _sort(*args: Any, **named: Any) -> Any:
    """Sort as Hydra's `sort` should. Hydra 1.3 reverses range(1,10,4) into 6, 2, -2."""
    found = named.get("sweep", args[0] if len(args) == 1 else None)
    if isinstance(found, RangeSweep):
        values = _range(Axis("", [], "sort"), found, "the range").values
        return ChoiceSweep(list=sorted(values, reverse=bool(named.get("reverse"))))
    return grammar_functions.sort(*args, **named)


def parse(text: str, where: str) -> Axis:
    """Read one override, such as `+model.width=2,4`."""
    if len(text) > MAX_EXPRESSION or too_nested(text):
        raise SweeperError(
            f"{where}: {text[:40]}... is past the limit of {MAX_EXPRESSION:,} characters or "
            f"{MAX_NESTING} levels for an override. Put it in the file as a list, or use range(...)."
        )
    try:
        override = _parser().parse_override(text)
    except (HydraException, ValueError) as error:
        raise SweeperError(f"{where}: {_unreadable(text, str(error))}.") from None
    prefix, key = split_prefix(override.get_key_element())
    axis = Axis(key, [], where, prefix, swept=override.is_sweep_override())
    found: Any = override._value
    if isinstance(found, Glob):
        return replace(axis, glob=[found.include, found.exclude])
    if isinstance(found, IntervalSweep):
        return replace(axis, law=_interval(found, f"{where}: {text}"))
    if isinstance(found, RangeSweep):
        return _range(axis, found, text)
    items = found.list if isinstance(found, ChoiceSweep) else [found]
    return replace(axis, values=_spelled([pack(Override._convert_value(item)) for item in items], text))


def _unreadable(text: str, error: str) -> str:
    key, equals, value = text.partition("=")
    if "evaluating" in error:
        reason = error.splitlines()[0].partition("': ")[2] or error.splitlines()[0]
        return (
            f"cannot work out {value} ({reason}). Correct it, or quote it twice for the text: \"'{value}'\""
        )
    if not (equals and key):
        fix = "Write key=value, with no spaces around the ="
    elif value.endswith(","):
        fix = "Write the values with no space after a comma, and no comma last"
    elif sum(map(value.count, "([{")) != sum(map(value.count, ")]}")):
        fix = "Close its brackets, and quote the whole override if it has spaces"
    else:
        fix = f"To pass it as text, quote it twice: \"{key}='{value}'\""
    return f"cannot read {text!r} as an override. {fix}"


def parse_value(key: str, value: str, where: str) -> Axis:
    """Read a sweep expression for a key that Hydra's grammar need not allow."""
    name = key if re.fullmatch(r"[A-Za-z_]\w*(\.\w+)*", key, re.ASCII) else "key"
    return replace(parse(f"{name}={value}", where), key=key)


def from_file(key: str, value: Any, where: str) -> Axis:
    """Read one entry of a grid: a list, a sweep expression, or a single value."""
    prefix, name = split_prefix(str(unpack(key)))
    if isinstance(value, str) and spelling(value) is None:
        axis = parse_value(name, value, f"{where}.{name}")
    elif isinstance(value, dict):
        raise SweeperError(f"{where}.{name} is a dict, and an axis is a list. {_instead(name, plain(value))}")
    else:
        axis = Axis(name, [] if value is None else value if isinstance(value, list) else [value], where)
        if not axis.values:
            raise SweeperError(f"{where}.{name} is empty. Give it a list of values, or remove it.")
    return replace(axis, key=name, prefix=prefix, where=where, swept=True, in_file=True)


def _instead(name: str, value: dict[str, Any]) -> str:
    """Return what to write in place of a dict, which holds nested keys or is in the style of a W&B sweep."""
    if list(value) == ["values"] and isinstance(value["values"], list):
        return f"Write {name}: {json.dumps(value['values'], ensure_ascii=False)}."
    if all(type(value.get(end)) in (int, float) for end in ("min", "max")):
        return f"To sample it, write {name}: interval({value['min']}, {value['max']}) and set sweeper.search."
    return f"Write a dotted key, such as {name}.{next(iter(value), 'key')}: [1, 2]."


def bounded(axes: Iterable[Axis]) -> list[Axis]:
    """Return the axes as a list, refusing too many values. Pass them lazily, or they fill the memory first."""
    found, total = [], 0
    for axis in axes:
        found.append(axis)
        if (total := total + len(axis.values)) > MAX_AXIS_VALUES:
            raise SweeperError(
                f"{axis.where}: with {axis.key}, the axes pass the limit of {MAX_AXIS_VALUES:,} values "
                "together. Shorten them, or search an interval(...) with sweeper.search."
            )
    return found


def _spelled(values: list[Any], text: str) -> list[Any]:
    words = text.partition("=")[2].strip().removeprefix("choice(").removesuffix(")").split(",")
    if len(words) != len(values) or any("(" in word for word in words):
        return values
    return [
        written(value, word.strip()) if isinstance(value, int | float) else value
        for value, word in zip(values, words, strict=True)
    ]


def _interval(found: IntervalSweep, where: str) -> Distribution:
    low, high, log = found.start or 0, found.end or 0, "log" in found.tags
    if not -MAX_BOUND <= low < high <= MAX_BOUND or (log and low <= 0):
        raise SweeperError(f"{where} needs finite bounds, the lower first{', and above 0' if log else ''}.")
    if isinstance(found.start, int) and isinstance(found.end, int):
        return Distribution("log_int" if log else "int", low, high)
    return Distribution("log_uniform" if log else "uniform", low, high)


def _range(axis: Axis, found: RangeSweep, text: str) -> Axis:
    # In decimal, so that range(0.1,0.4,0.1) has three values and none is 0.30000000000000004.
    bounds = (found.start, found.stop, found.step)
    start, stop, stride = (Decimal(repr(number)) for number in bounds)
    if not (stride and start.is_finite() and stop.is_finite() and stride.is_finite()):
        raise SweeperError(
            f"{axis.where}: {text} never ends. Give it finite bounds, and a step other than 0."
        )
    count = math.ceil((stop - start) / stride)
    if count <= 0:
        raise SweeperError(f"{axis.where}: {text} is empty. A range stops before its second number.")
    if count > MAX_RUNS:
        raise SweeperError(
            f"{axis.where}: {text} has {count:,} values, over the limit of {MAX_RUNS:,} runs. "
            "Narrow it, or search an interval(...) with sweeper.search."
        )
    kind = int if all(isinstance(number, int) for number in bounds) else float
    values = [kind(start + index * stride) for index in range(count)]
    lands = start + count * stride == stop
    return replace(axis, values=values, law=Distribution("ordered"), stop=kind(stop) if lands else None)


def as_hydra(value: Any) -> str:
    """Write a value so that Hydra's grammar reads it back unchanged."""
    if (text := spelling(value)) is not None:
        same = re.fullmatch(r"[-+]?(0|[1-9]\d*)(\.\d*)?([eE][-+]?\d+)?|(?i:true|false)", text)
        return text if same else as_hydra(plain(value))
    if isinstance(value, dict):
        items = (f"{_dict_key(unpack(key))}:{as_hydra(item)}" for key, item in value.items())
        return "{" + ",".join(items) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(as_hydra, value)) + "]"
    if isinstance(value, str):
        bare = re.fullmatch(r"(?!(?i:null|true|false|inf|nan)$)[A-Za-z_/][A-Za-z0-9_./-]*", value)
        return value if bare else QuotedString(value, Quote.single).with_quotes()
    return repr(value) if isinstance(value, float) else json.dumps(value)


def expression(axis: Axis) -> str:
    """Write an axis that has a distribution as the `interval` or the `range` that it was read from."""
    assert axis.law
    if axis.values:
        first, second, last = (Decimal(repr(one)) for one in (*(axis.values * 2)[:2], axis.values[-1]))
        stride = second - first or Decimal(1)
        return f"range({first:f}, {last + stride:f}, {stride:f})"
    whole = axis.law.kind.endswith("int")
    text = f"interval({axis.law.a!r}, {axis.law.b!r})"
    text = f"int({text})" if whole else text
    return f"tag(log, {text})" if axis.law.kind.startswith("log") else text


def _dict_key(key: Any) -> str:
    return re.sub(r"([\\()\[\]{}:=, \t])", r"\\\1", key) if isinstance(key, str) else as_hydra(key)
