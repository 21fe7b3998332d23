"""Tells what kind of object a piece of a run's state is, and how to read and overwrite each kind."""

import copyreg
import functools
import inspect
import sys
from collections import deque
from collections.abc import Iterator
from enum import Enum, auto
from types import MemberDescriptorType, SimpleNamespace
from typing import Any

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
_ACCESSORS = (
    ("state_dict", "load_state_dict"),
    ("getstate", "setstate"),  # random.Random
    ("get_state", "set_state"),  # torch.Generator, numpy.random.RandomState
)


class Kind(Enum):
    VALUE = auto()  # it cannot change, so a copy is as good
    TUPLE = auto()
    ARRAY = auto()
    CONTAINER = auto()  # a dict, list, deque, set or bytearray
    PLAIN = auto()  # its attributes are all its state
    PICKLED = auto()  # it has a `__setstate__`
    STATEFUL = auto()  # it has its own methods for getting and setting its state
    UNKNOWN = auto()


def kind_of(thing: Any) -> Kind:
    if type(thing) in ATOMS or is_code(thing):
        return Kind.VALUE
    if _accessors(thing) or _has(thing, "bit_generator"):
        return Kind.STATEFUL
    if isinstance(thing, tuple):
        return Kind.TUPLE
    if isinstance(thing, dict | list | deque | set | bytearray):
        return Kind.CONTAINER
    if _has(thing, "shape") and _has(thing, "__setitem__") and not _has(thing, "iloc"):
        writeable = getattr(getattr(thing, "flags", None), "writeable", True)
        return Kind.ARRAY if writeable and not type(thing).__module__.startswith("jax") else Kind.VALUE
    return _kind_by_pickling(thing)


def is_code(thing: Any) -> bool:
    """Say whether pickle saves the object by name, so that loading gives the very same one."""
    logger = getattr(sys.modules.get("logging"), "Logger", Enum)
    return isinstance(thing, (type, Enum, logger)) or inspect.isfunction(thing) or inspect.ismodule(thing)


def _kind_by_pickling(thing: Any) -> Kind:
    try:
        recipe = thing.__reduce_ex__(4)
    except Exception:  # an open file, a lock, a generator
        return Kind.UNKNOWN
    if isinstance(recipe, str) or isinstance(thing, functools.partial):
        return Kind.VALUE
    cls: Any = type(thing)
    blank = recipe[0] in (vars(copyreg)["__newobj__"], cls) and recipe[1] in ((), (cls,))
    if blank and hasattr(cls, "__setstate__"):
        return Kind.PICKLED
    if isinstance(thing, SimpleNamespace) or (blank and cls.__reduce__ is object.__reduce__):
        return Kind.PLAIN
    hashed_by_value = cls.__hash__ not in (None, object.__hash__)
    return Kind.VALUE if hashed_by_value else Kind.UNKNOWN


def _has(thing: Any, name: str) -> bool:
    try:
        return getattr(thing, name, None) is not None and not (
            isinstance(thing, dict) and name not in dir(thing)
        )
    except KeyError:  # a dict whose keys are its attributes
        return False


def _accessors(thing: Any) -> tuple[str, str] | None:
    return next((pair for pair in _ACCESSORS if all(_has(thing, name) for name in pair)), None)


def get_state(thing: Any) -> Any:
    pair = _accessors(thing)
    return getattr(thing, pair[0])() if pair else thing.bit_generator.state


def set_state(thing: Any, state: Any) -> None:
    if pair := _accessors(thing):
        getattr(thing, pair[1])(state)
    else:
        thing.bit_generator.state = state


def attributes(thing: Any) -> dict[str, Any]:
    slots = {
        name: getattr(thing, name)
        for base in type(thing).__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, MemberDescriptorType) and hasattr(thing, name)
    }
    own = getattr(thing, "__dict__", {})
    return slots if own is thing else {**own, **slots}


def set_attributes(thing: Any, values: dict[str, Any]) -> None:
    for name in attributes(thing).keys() - values.keys():
        object.__delattr__(thing, name)
    for name, value in values.items():
        if isinstance(getattr(type(thing), name, None), MemberDescriptorType):
            object.__setattr__(thing, name, value)
        else:
            vars(thing)[name] = value


def parts(thing: Any) -> Iterator[tuple[str, Any]]:
    """Yield the items and attributes that are not plain values, each with a name such as `[0]` or `.best`."""
    items: Any = thing.items() if isinstance(thing, dict) else ()
    if isinstance(thing, list | tuple | deque | set):
        items = enumerate(thing)
    for position, (key, item) in enumerate(items):
        if type(item) not in ATOMS:
            yield f"[{key!r}]" if type(key) in ATOMS else f"[#{position}]", item
    yield from ((f".{name}", item) for name, item in attributes(thing).items() if type(item) not in ATOMS)


def set_items(container: Any, items: list[Any]) -> None:
    """Replace a container's items. Those of a dict are pairs."""
    container.clear()
    if isinstance(container, dict):
        for key, item in items:  # not `update`, which a Counter takes for adding
            container[key] = item
    elif isinstance(container, set):
        container.update(items)
    else:
        container.extend(items)


def set_array(array: Any, saved: Any) -> None:
    torch = sys.modules.get("torch")
    if array.shape != saved.shape:
        raise ValueError(f"An array of shape {tuple(array.shape)} was saved with shape {tuple(saved.shape)}.")
    if not torch or not isinstance(array, torch.Tensor):
        array[...] = saved
    elif array.is_sparse or 0 in array.stride():
        array.data = saved.data.to(array.device)
    else:
        array.data.copy_(saved.data)
