"""Splits what a stack's entry logs, saves and returns among its members, each of which is an ordinary run."""

import copy
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from sweeper.trial import objects
from sweeper.trial.objects import Kind, kind_of
from sweeper.trial.state import TrainingState


def split(value: Any, size: int, name: str) -> list[Any]:
    """Return each member's part of a list, an array or a dict of those, or raise if it has another length."""
    if isinstance(value, Mapping):
        parts = {key: split(part, size, f"{name}.{key}" if name else str(key)) for key, part in value.items()}
        return [{key: part[member] for key, part in parts.items()} for member in range(size)]
    _check_length(value, size, name)
    if len(getattr(value, "shape", ())) == 1 and hasattr(value, "tolist"):
        return list(value.tolist())  # one copy from the GPU, and not one for each member
    return list(value)


def _check_length(value: Any, size: int, name: str) -> None:
    shape = (len(value),) if isinstance(value, list | tuple) else tuple(getattr(value, "shape", ()))
    if shape[:1] != (size,):
        has = f"has {shape[0]}" if shape else f"is a single {type(value).__name__}"
        raise ValueError(
            f"With sweeper.stack, {name} needs a value for each member. This stack has {size}, and {name} {has}. "
            "Give a list, or an array whose first axis is the member."
        )


def states(state: dict[str, Any], size: int) -> list[TrainingState]:
    """Return the state of each member. Its checkpoints are those of a run that has only that state."""
    for name, thing in state.items():
        if isinstance(thing, list):
            _check_length(thing, size, name)
        elif kind_of(thing) not in (Kind.CONTAINER, Kind.ARRAY):
            raise TypeError(
                f"With sweeper.stack, steps() cannot give each member its part of {name}, a {type(thing).__name__}. "
                "Pass a list with an item for each member, or a dict of arrays whose first axis is the member."
            )
    lists = {name: thing for name, thing in state.items() if isinstance(thing, list)}
    arrays = _Arrays({name: thing for name, thing in state.items() if name not in lists}, size)
    return [_MemberState(lists, arrays, member) for member in range(size)]


class _Arrays(TrainingState):
    """Holds the state that the members have in common arrays. It is cut up to be saved, and joined to be restored."""

    def __init__(self, state: dict[str, Any], size: int) -> None:
        super().__init__(state)
        self.size, self._saved = size, list[dict[str, Any]]()
        self.part(0)  # refuses what cannot be cut

    def part(self, member: int) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return a member's part of the state and of the named objects. What is one object here is one there."""
        parts: dict[int, Any] = {}

        def cut(tree: Any, name: str) -> Any:
            if id(tree) not in parts:
                parts[id(tree)] = first_cut(tree, name)
            return parts[id(tree)]

        def first_cut(tree: Any, name: str) -> Any:
            if isinstance(tree, dict | list | tuple):
                return _like(tree, [cut(tree[key], f"{name}[{key!r}]") for key in _keys(tree)])
            if tree is None:
                return None
            if not hasattr(tree, "shape"):
                raise TypeError(
                    "With sweeper.stack, a dict that steps() is given may hold only arrays whose first axis is the "
                    f"member, and {name} is a {type(tree).__name__}. Pass a list with an item for each member instead."
                )
            _check_length(tree, self.size, name)
            if hasattr(tree, "detach"):  # torch saves all of a view's base
                return tree.detach()[member].clone().requires_grad_(tree.requires_grad)
            return tree[member, ...]

        state = {name: cut(thing, name) for name, thing in self._state.items()}
        named = {name: cut(thing, name) for name, thing in self._named.items()}
        parts.clear()  # the two functions would hold the copies until the next garbage collection
        return state, named

    def take(self, saved: dict[str, Any]) -> None:
        """Take the objects of the next member's checkpoint, and restore the state once it has them all."""
        self._saved.append(saved)
        if len(self._saved) == self.size:
            each, self._saved, joined = self._saved, [], dict[tuple[int, ...], Any]()
            names = (name for name in self._named if all(name in one for one in each))
            whole = {name: _join([one[name] for one in each], joined) for name in names}
            self.restore({"state": {}, "objects": whole, "stateful": []})


def _join(parts: list[Any], joined: dict[tuple[int, ...], Any]) -> Any:
    """Return the members' trees as one. `joined` holds what has been made so far, by the ids of its parts."""
    first, key = parts[0], tuple(map(id, parts))
    if key in joined:
        return joined[key]
    if len({None if one is None else frozenset(_keys(one)) for one in parts}) > 1:
        raise ValueError("The members' checkpoints hold different things.")
    if isinstance(first, dict | list | tuple):
        whole = _like(first, [_join([one[at] for one in parts], joined) for at in _keys(first)])
    elif first is None:
        whole = None
    elif hasattr(first, "detach"):
        whole = sys.modules["torch"].stack(parts).detach().requires_grad_(first.requires_grad)
    else:
        whole = sys.modules["jax.numpy" if hasattr(first, "at") else "numpy"].stack(parts)
    return joined.setdefault(key, whole)


def _keys(tree: Any) -> list[Any]:
    return list(
        tree if isinstance(tree, dict) else range(len(tree)) if isinstance(tree, list | tuple) else ()
    )


def _like(tree: Any, items: list[Any]) -> Any:
    """Return a dict, a list or a tuple of the same type and with the same keys, holding these items."""
    if isinstance(tree, tuple):
        return tuple.__new__(type(tree), items)
    new = copy.copy(tree)
    objects.set_items(new, list(zip(tree, items, strict=True)) if isinstance(tree, dict) else items)
    return new


class _MemberState(TrainingState):
    """Is one member's items of the lists, which the run may replace as it goes, and its part of the arrays."""

    def __init__(self, lists: dict[str, list[Any]], arrays: _Arrays, member: int) -> None:
        self._lists, self._arrays, self._member = lists, arrays, member
        super().__init__(self._items(), may_replace=True)
        self._state = {}  # or an item that has been replaced would be held, and saved, for ever

    def _items(self) -> dict[str, Any]:
        for name, items in self._lists.items():
            _check_length(items, self._arrays.size, name)
        return {name: items[self._member] for name, items in self._lists.items()}

    def forget_unused(self) -> None:
        super().forget_unused()
        self._arrays.forget_unused()

    def dumps(self, states: dict[str, Any], **more: Any) -> bytes:
        state, named = self._arrays.part(self._member)
        return super().dumps(states, **more, state=self._items() | state, objects=self._named | named)

    def load(self, path: Path, rank: int = 0, trusted: bool = True) -> dict[str, Any]:
        alone = TrainingState(self._items() | self._arrays.part(self._member)[0], may_replace=True)
        return alone.load(path, rank, trusted)

    def restore(self, snapshot: dict[str, Any]) -> Callable[[Any], Any]:
        if missing := sorted(self._lists.keys() - snapshot["state"].keys()):
            raise ValueError(f"The checkpoint has no {missing[0]}.")
        own = super().restore(snapshot)
        for name, items in self._lists.items():
            items[self._member] = own(snapshot["state"][name])
        self._arrays.take(snapshot["objects"])
        return own
