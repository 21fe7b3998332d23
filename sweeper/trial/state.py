"""Saves what was passed to `steps`, and restores it in place, because the run may refer to any part of it.

Each object that can change is named by where it is as the loop starts, as in `nets['a']`. A checkpoint holds the
state, and under `objects` each of these by name. Pickle keeps one copy of an object however often it is referred
to, so the checkpoint also tells where each has moved to. Objects that the state gains later are saved whole.
"""

import functools
import io
import pickle
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, MutableMapping
from pathlib import Path
from types import MethodType, SimpleNamespace
from typing import IO, Any

from sweeper.trial import objects, ranks, untrusted
from sweeper.trial.objects import Kind, kind_of

_BOXED = "<state>"  # the key of a state that is not itself a dict


class TrainingState:
    def __init__(self, state: dict[str, Any], may_replace: bool = False) -> None:
        """Name the objects in `state`. Unless the caller `may_replace` them, they must be restorable in place."""
        for name, thing in state.items():
            if not may_replace and not _can_be_passed(thing):
                raise TypeError(
                    f"steps() cannot restore {name}, a {type(thing).__name__}, in place. Keep such values in a "
                    f"dict: steps(n, progress={{{name!r}: ...}})"
                )
        self._state = state
        self._named = dict(_walk(state))

    def stateful(self) -> dict[str, Any]:
        return {name: thing for name, thing in self._named.items() if kind_of(thing) is Kind.STATEFUL}

    def forget_unused(self) -> None:
        """Let go of the objects that the run has dropped, such as the first of a tensor that each step replaces."""
        probe = {"": object()}
        for name in list(self._named):
            if sys.getrefcount(self._named[name]) == sys.getrefcount(probe[""]):
                del self._named[name]

    def get_states(self) -> dict[str, Any]:
        """Return the state of each stateful object, by name."""
        self.forget_unused()
        return {name: objects.get_state(thing) for name, thing in self.stateful().items()}

    def dumps(self, states: dict[str, Any], **more: Any) -> bytes:
        """Return a checkpoint's content, with `more` beside the state."""
        snapshot = {"state": self._state, "objects": self._named, "stateful": list(states), **more}
        by_id = {id(self._named[name]): state for name, state in states.items()}
        pickler, buffer = _pickler(by_id), io.BytesIO()
        if torch := sys.modules.get("torch"):
            # Protocol 5 spares two copies of a NumPy array. Without one, torch's own keeps `weights_only` working.
            numpy = any(type(thing).__module__ == "numpy" for thing in snapshot["objects"].values())
            module = SimpleNamespace(__name__="pickle", Pickler=pickler)
            torch.save(snapshot, buffer, pickle_module=module, pickle_protocol=5 if numpy else 2)
        else:
            pickler(buffer, protocol=5).dump(snapshot)
        by_id.clear()  # the pickler's class holds it until the next garbage collection
        return buffer.getvalue()

    def load(self, path: Path, rank: int = 0, trusted: bool = True) -> dict[str, Any]:
        """Return a rank's part of a checkpoint, for `restore`. Unless it is `trusted`, it can run no code."""
        unpickler = pickle.Unpickler if trusted else untrusted.unpickler(list(self._named.values()))
        with ranks.file_of(path, rank) as file:
            snapshot: dict[str, Any] = _read(file, unpickler)
        if borrowed := snapshot.get("from_rank_0"):
            first = self.load(path, trusted=trusted)["objects"]
            for name in first.keys() & borrowed:
                snapshot["objects"][name].clear()
                snapshot["objects"][name].update(first[name])
        if "objects" not in snapshot:
            names = {id(thing): name for name, thing in self._named.items()}
            snapshot["objects"] = {}
            _match_by_place(dict(self._state), snapshot["state"], names, snapshot["objects"])
            snapshot["stateful"] = [name for name in self.stateful() if name in snapshot["objects"]]
        return snapshot

    def restore(self, snapshot: dict[str, Any]) -> Callable[[Any], Any]:
        """Overwrite the run's objects, and return a function that gives the run's own for a part of the snapshot."""
        # In a stack, what was passed under a name may have been replaced since.
        passed = {name: copy for name, copy in snapshot["state"].items() if name in self._state}
        saved, stateful = snapshot["objects"] | passed, set(snapshot["stateful"])
        pairs = {
            name: (thing, saved[name])
            for name, thing in self._named.items()
            if name in saved
            and (kind_of(thing) is Kind.STATEFUL if name in stateful else _is_alike(thing, saved[name]))
        }
        if missing := [name for name in self._state if name in self._named and name not in pairs]:
            raise ValueError(f"The checkpoint has no {missing[0]} of the kind that was passed to steps().")
        links = _Links(
            {id(copy): thing for thing, copy in pairs.values()},
            {id(saved[name]): name for name in stateful - pairs.keys()},
        )
        # An object's own method comes last, as it may read the rest.
        for name in sorted(pairs, key=stateful.__contains__):
            links.overwrite(*pairs[name])
        return links.link


def hollow(states: dict[str, Any]) -> set[str]:
    """Return the names of the states that hold nothing, as a model's does where it is gathered on rank 0 alone."""

    def is_hollow(state: Any) -> bool:
        return state is None or (isinstance(state, dict) and all(map(is_hollow, state.values())))

    return {name for name, state in states.items() if is_hollow(state)}


def saved_state(copy: Any) -> Any:
    """Return the state of a stateful object from what a checkpoint holds for it."""
    return copy.get(_BOXED, copy)


def _can_be_passed(thing: Any) -> bool:
    kind = kind_of(thing)
    if kind is Kind.TUPLE:
        return all(map(_can_be_passed, thing))
    restorable = kind in (Kind.ARRAY, Kind.CONTAINER, Kind.STATEFUL) or isinstance(thing, MutableMapping)
    return thing is None or restorable


def _walk(state: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield each object that can change once, under its shortest name."""
    seen, queue = set(), deque((name, state[name], False) for name in sorted(state))
    while queue:
        name, thing, in_set = queue.popleft()
        if id(thing) in seen or (kind := kind_of(thing)) is Kind.VALUE:
            continue
        seen.add(id(thing))
        if kind is Kind.UNKNOWN or (in_set and kind is not Kind.TUPLE):  # a set's order differs on a resume
            fix = (
                "Use a list for the set"
                if in_set
                else "Give it state_dict and load_state_dict, or leave it out"
            )
            raise TypeError(f"steps() cannot restore {name}, a {type(thing).__name__}, in place. {fix}.")
        if kind is not Kind.TUPLE:
            yield name, thing
        if kind in (Kind.TUPLE, Kind.CONTAINER, Kind.PLAIN):
            in_set = in_set or isinstance(thing, set)
            queue.extend((name + key, part, in_set) for key, part in objects.parts(thing))


def _is_alike(thing: Any, saved: Any) -> bool:
    families = (dict, list | deque, set, bytearray)
    return (
        type(thing).__qualname__ == type(saved).__qualname__
        or kind_of(thing) is kind_of(saved) is Kind.ARRAY
        or any(isinstance(thing, family) and isinstance(saved, family) for family in families)
    )


def _pickler(stateful: dict[int, Any]) -> type[pickle.Pickler]:
    """Return a pickler that writes the states in `stateful` in place of the objects with those ids."""

    class Pickler(pickle.Pickler):
        def reducer_override(self, thing: Any) -> Any:
            if isinstance(thing, MethodType) and id(thing.__self__) in stateful:
                return functools.partial, (thing.__func__, thing.__self__)
            if id(thing) not in stateful:
                return NotImplemented
            state = stateful[id(thing)]
            if type(state) not in (dict, OrderedDict):
                state = {_BOXED: state}
            return OrderedDict, (), getattr(state, "__dict__", None) or None, None, iter(state.items())

    return Pickler


class _Links:
    """Makes what was loaded refer to the run's own objects, in place of the checkpoint's copies of them."""

    def __init__(self, own: dict[int, Any], absent: dict[int, str]) -> None:
        self._own, self._absent = own, absent
        self._linked: dict[int, tuple[Any, Any]] = {}  # holds each copy too, so that its id is not used again

    def overwrite(self, thing: Any, copy: Any) -> None:
        kind = kind_of(thing)
        if kind is Kind.ARRAY:
            objects.set_array(thing, copy)
        elif kind is Kind.STATEFUL:
            self._link_parts(copy, copy)
            objects.set_state(thing, saved_state(copy))
        elif kind is Kind.PICKLED:
            self._link_parts(copy, copy)
            if (state := copy.__reduce_ex__(4)[2:3]) and state[0] is not None:
                thing.__setstate__(state[0])
        else:
            self._link_parts(copy, thing)

    def link(self, copy: Any) -> Any:
        if type(copy) in objects.ATOMS or objects.is_code(copy):
            return copy
        if id(copy) in self._own:
            return self._own[id(copy)]
        if id(copy) in self._absent:
            raise ValueError(f"The checkpoint has {self._absent[id(copy)]}, which steps() was not given.")
        if id(copy) not in self._linked:
            self._linked[id(copy)] = copy, copy
            if isinstance(copy, tuple):
                items = [self.link(item) for item in copy]
                if any(new is not old for new, old in zip(items, copy, strict=True)):
                    self._linked[id(copy)] = copy, tuple.__new__(type(copy), items)
            elif isinstance(copy, functools.partial):
                arguments, named = self.link(copy.args), self.link(copy.keywords)
                self._linked[id(copy)] = copy, functools.partial(copy.func, *arguments, **named)
            elif isinstance(copy, MethodType):
                self._linked[id(copy)] = copy, MethodType(copy.__func__, self.link(copy.__self__))
            else:
                self._link_parts(copy, copy)
        return self._linked[id(copy)][1]

    def _link_parts(self, copy: Any, into: Any) -> None:
        """Give `into` the items and attributes of `copy`, which may be the same object."""
        if isinstance(copy, dict | list | deque | set | bytearray):
            old = [*copy, *copy.values()] if isinstance(copy, dict) else list(copy)
            new = [self.link(item) for item in old]
            if into is not copy or any(a is not b for a, b in zip(new, old, strict=True)):
                size = len(copy)
                objects.set_items(
                    into, list(zip(new[:size], new[size:], strict=True)) if isinstance(copy, dict) else new
                )
        if values := objects.attributes(copy):
            values = {name: self.link(value) for name, value in values.items()}
        if values or type(into) is type(copy):
            objects.set_attributes(into, values)


def _match_by_place(thing: Any, saved: Any, names: dict[int, str], found: dict[str, Any]) -> Any:
    """Fill in `objects` for a checkpoint that lacks it, taking each to be still where it began. Return `saved`."""
    name = names.get(id(thing))
    if name and kind_of(thing) is Kind.STATEFUL:
        return found.setdefault(name, {_BOXED: saved})
    if isinstance(thing, list) and isinstance(saved, dict):  # how a list of stateful objects was written
        saved = list(saved.values())
    if name in found or not _is_alike(thing, saved):
        return saved
    if name:
        if kind_of(thing) is Kind.ARRAY and (thing.shape, thing.dtype) != (saved.shape, saved.dtype):
            return saved
        found[name] = saved
    if isinstance(thing, dict | list):
        common = (
            thing.keys() & saved.keys() if isinstance(thing, dict) else range(min(len(thing), len(saved)))
        )
        for key in sorted(common, key=str):
            saved[key] = _match_by_place(thing[key], saved[key], names, found)
    return saved


def _read(file: IO[bytes], unpickler: type[pickle.Unpickler]) -> Any:
    is_torchs = file.read(4) == b"PK\x03\x04"  # it writes a zip file
    file.seek(0)
    if not is_torchs:
        return unpickler(file).load()
    import torch

    reader: Any = torch._C.PyTorchFileReader(file)
    if reader.has_record("constants.pkl"):
        raise pickle.UnpicklingError("it is a TorchScript program, which torch.load would run")
    file.seek(0)

    def place(storage: Any, location: str) -> Any:
        if not location.startswith("cuda"):
            return None
        if not torch.cuda.is_available():
            return storage
        return storage.cuda() if location == "cuda:0" else None  # each rank's own GPU, not rank 0's

    module = SimpleNamespace(__name__="pickle", Unpickler=unpickler)
    return torch.load(file, map_location=place, pickle_module=module, weights_only=False)
