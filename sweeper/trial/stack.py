"""Splits what a stack's entry logs, saves and returns among its members, each of which is an ordinary run."""

from collections.abc import Mapping
from typing import Any

from sweeper.trial import objects
from sweeper.trial.objects import Kind, kind_of
from sweeper.trial.state import TrainingState, can_be_passed

_BOXED = "<item>"  # the key under which an item that cannot be restored in place is saved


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
    return [_MemberState(state, member, size) for member in range(size)]


class _MemberState(TrainingState):
    """Takes one member's part out of the stack's state before each save, and puts it back after a restore."""

    def __init__(self, whole: dict[str, Any], member: int, size: int) -> None:
        self._whole, self._member, self._size = whole, member, size
        self._boxed = {
            name
            for name, items in whole.items()
            if isinstance(items, list) and (items[member] is None or not can_be_passed(items[member]))
        }
        super().__init__({name: self._part(name) for name in whole})

    def _part(self, name: str) -> Any:
        thing = self._whole[name]
        if not isinstance(thing, list):
            return self._slice(thing, name)
        _check_length(thing, self._size, name)
        return {_BOXED: thing[self._member]} if name in self._boxed else thing[self._member]

    def _slice(self, tree: Any, name: str) -> Any:
        if isinstance(tree, dict):
            return {key: self._slice(part, f"{name}[{key!r}]") for key, part in tree.items()}
        if isinstance(tree, list | tuple):
            return _like(tree, [self._slice(part, f"{name}[{at}]") for at, part in enumerate(tree)])
        if tree is None:
            return None
        if not hasattr(tree, "shape"):
            raise TypeError(
                f"With sweeper.stack, a dict that steps() is given may hold only arrays whose first axis is the "
                f"member, and {name} is a {type(tree).__name__}. Pass a list with an item for each member instead."
            )
        _check_length(tree, self._size, name)
        part = tree[self._member, ...]
        return part.detach().clone() if hasattr(part, "detach") else part  # torch saves all of a view's base

    def get_states(self) -> dict[str, Any]:
        for name in self._whole:
            if (part := self._part(name)) is not self._state[name]:
                self.replace(name, part)
        return super().get_states()

    def restore(self, snapshot: dict[str, Any]) -> None:
        super().restore(snapshot)
        for name, thing in self._whole.items():
            part = self._state[name]
            if isinstance(thing, list):
                thing[self._member] = part[_BOXED] if name in self._boxed else part
            else:
                self._put(thing, part)

    def _put(self, tree: Any, part: Any) -> Any:
        """Write the member's part into a tree of arrays, in place where that can be done, and return the tree."""
        if isinstance(tree, dict | list):
            for key in list(tree) if isinstance(tree, dict) else range(len(tree)):
                tree[key] = self._put(tree[key], part[key])
        elif isinstance(tree, tuple):
            return _like(tree, [self._put(*pair) for pair in zip(tree, part, strict=True)])
        elif hasattr(tree, "at"):  # JAX's arrays cannot change
            return tree.at[self._member].set(part)
        elif tree is not None:
            objects.set_array(tree[self._member, ...], part)
        return tree


def _like(sequence: Any, items: list[Any]) -> Any:
    return tuple.__new__(type(sequence), items) if isinstance(sequence, tuple) else items
