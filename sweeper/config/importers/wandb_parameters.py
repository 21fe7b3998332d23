"""Reads one parameter of a W&B sweep file as an axis."""

import json
import math
from collections.abc import Collection
from dataclasses import replace
from decimal import Decimal
from typing import Any

from sweeper.config import tree
from sweeper.config.expanding.axes import MAX_BOUND, MAX_RUNS, Axis
from sweeper.config.tree import Tree
from sweeper.errors import SweeperError
from sweeper.model import map_text
from sweeper.settings.search import Distribution

_BOUNDED = ("min", "max")
_KEYS = {
    "constant": ("value",),
    "categorical": ("values", "probabilities"),
    "categorical_w_probabilities": ("values", "probabilities"),
    "int_uniform": _BOUNDED,
    "inv_log_uniform": _BOUNDED,
    "inv_log_uniform_values": _BOUNDED,
    **dict.fromkeys(("uniform", "log_uniform", "log_uniform_values"), _BOUNDED),
    **dict.fromkeys(("q_uniform", "q_log_uniform", "q_log_uniform_values"), (*_BOUNDED, "q")),
    **dict.fromkeys(("normal", "log_normal"), ("mu", "sigma")),
    **dict.fromkeys(("q_normal", "q_log_normal"), ("mu", "sigma", "q")),
    "beta": ("a", "b"),
    "q_beta": ("a", "b", "q"),
}


def check_keys(form: Tree, known: Collection[str], where: str) -> None:
    for key in form:
        if key not in known:
            hint = tree.suggest(key, known, f"Remove it; the keys here are {', '.join(known)}.")
            raise SweeperError(f"{where}{key} is not a key that W&B reads here. {hint}")


def number(form: Tree, key: str, where: str, default: float | None = None) -> float:
    value = form.get(key, default)
    if value is None:
        raise SweeperError(f"{where}{key} is missing. Give it a number.")
    try:
        value = float(value) if isinstance(value, str) else value
        if type(value) in (int, float) and abs(value) <= MAX_BOUND:
            return value
    except (ValueError, OverflowError):
        pass
    raise SweeperError(f"{where}{key} is {value!r:.40}. Give it a number.")


def axis(key: str, form: Any, grid: bool, where: str, notes: list[str]) -> Axis:
    if not isinstance(form, dict):
        word = "values" if isinstance(form, list) else "value"
        raise SweeperError(f"{where} is a bare {word[:5]}. Write {{{word}: {json.dumps(form)}}}.")
    check_keys(form, sorted({"distribution", *(one for keys in _KEYS.values() for one in keys)}), f"{where}.")
    name = _distribution(form, where)
    for unused in sorted(form.keys() - {"distribution", *_KEYS[name]}):
        notes.append(f"{where}.{unused} is not used: the distribution {name} does not read it.")
    base = Axis(key, [], where.partition(": ")[0] + ": parameters", swept=True, in_file=True)
    if name == "constant":
        if "value" not in form:
            raise SweeperError(f"{where}.value is missing. Add it.")
        return replace(base, values=[map_text(form["value"], tree.literal)], swept=False)
    if name.startswith("categorical"):
        return _categorical(base, form, grid, where)
    law = _law(name, form, where, notes)
    if not grid:
        return replace(base, law=law)
    if name not in ("int_uniform", "q_uniform"):
        raise SweeperError(
            f"{where} is {name}, which a grid cannot list. Give it values, or change the method to random or bayes."
        )
    # A grid steps from min, and leaves max out unless the numbers are whole and there is no q.
    start, stop, q = (Decimal(repr(one)) for one in (law.a, law.b + (name == "int_uniform"), law.q or 1))
    if (count := math.ceil((stop - start) / q)) > MAX_RUNS:
        raise SweeperError(f"{where} has {count:,} values, over the limit of {MAX_RUNS:,} runs. Narrow it.")
    kind = int if all(isinstance(one, int) for one in (law.a, law.b, law.q or 1)) else float
    return replace(base, values=[kind(start + index * q) for index in range(count)])


def _distribution(form: Tree, where: str) -> str:
    if "distribution" in form:
        name = str(form["distribution"])
        if name not in _KEYS:
            hint = tree.suggest(name, _KEYS, f"Choose from {', '.join(_KEYS)}.")
            raise SweeperError(f"{where}.distribution is {name}, which does not exist. {hint}")
        return name
    if "values" in form or "value" in form:
        return "categorical" if "values" in form else "constant"
    if "min" in form or "max" in form:
        return "int_uniform" if all(type(form.get(key)) is int for key in _BOUNDED) else "uniform"
    raise SweeperError(f"{where} says nothing of its values. Give it value, values, or min and max.")


def _categorical(base: Axis, form: Tree, grid: bool, where: str) -> Axis:
    values, weights = form.get("values"), form.get("probabilities")
    if not isinstance(values, list) or not values:
        raise SweeperError(f"{where}.values is empty, or not a list. Write values: [1, 2].")
    values = map_text(values, tree.literal)
    if weights is None:
        return replace(base, values=values)
    if grid:
        raise SweeperError(
            f"{where}.probabilities has no meaning in a grid. Remove it, or use method: random."
        )
    listed = weights if isinstance(weights, list) else []
    weights = [number({"probabilities": one}, "probabilities", f"{where}.") for one in listed]
    if len(weights) != len(values) or min(weights) < 0 or not math.isclose(sum(weights), 1, abs_tol=1e-6):
        raise SweeperError(f"{where}.probabilities must hold one number for each value, and add up to 1.")
    return replace(base, values=values, law=Distribution("choice", weights=weights))


def _law(name: str, form: Tree, where: str, notes: list[str]) -> Distribution:
    def read(key: str, default: float | None = None, positive: bool = False) -> float:
        value = number(form, key, f"{where}.", default)
        if positive and value <= 0:
            raise SweeperError(f"{where}.{key} is {value}. Give it a number above 0.")
        return value

    q = read("q", 1.0, positive=True) if name.startswith("q_") else None
    name = name.removeprefix("q_")
    if name in ("normal", "log_normal"):
        return Distribution(
            "normal" if name == "normal" else "log_normal", read("mu", 0), read("sigma", 1, True), q
        )
    if name == "beta":
        return Distribution("beta", read("a", 1, True), read("b", 1, True), q)
    low, high = read("min", positive=name.endswith("_values")), read("max")
    if low >= high:
        raise SweeperError(
            f"{where} has min {low} and max {high}. min must be below max; or write value: {low}."
        )
    if name == "int_uniform":
        if low != int(low) or high != int(high):
            raise SweeperError(f"{where} is int_uniform, and needs whole numbers for min and max.")
        return Distribution("int", int(low), int(high))
    if name in ("log_uniform", "inv_log_uniform"):
        if max(-low, high) > 700:
            raise SweeperError(f"{where} is {name}, whose bounds are exponents of e. Write {name}_values.")
        suspect = 0 < low < high <= 1
        low, high = sorted(math.exp(one if name == "log_uniform" else -one) for one in (low, high))
        if suspect:
            notes.append(
                f"{where} is {name}, whose bounds are exponents of e, so it draws from {low:.4g} to {high:.4g}. "
                f"If min and max are the values, write {name}_values."
            )
    return Distribution("uniform" if name == "uniform" else "log_uniform", low, high, q)
