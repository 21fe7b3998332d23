"""Captures and restores what was passed to `steps`. Libraries are used only if already imported."""

import io
import pickle
import random
import sys
from collections.abc import MutableMapping
from pathlib import Path
from typing import Any

Layout = dict[Any, "Layout"]


def check(state: dict[str, Any]) -> None:
    for name, thing in state.items():
        if not (
            thing is None
            or _is_stateful(thing)
            or isinstance(thing, MutableMapping | list)
            or _is_array(thing)
        ):
            raise TypeError(
                f"steps() cannot restore {name}, a {type(thing).__name__}, in place. Keep such values in a dict: "
                f"steps(n, progress={{{name!r}: ...}})"
            )


def _is_stateful(thing: Any) -> bool:
    """Say whether an object has its own methods for getting and setting its state."""
    return any(
        all(hasattr(thing, name) for name in names)
        for names in (
            ("state_dict", "load_state_dict"),
            ("getstate", "setstate"),  # random.Random
            ("get_state", "set_state"),  # torch.Generator, numpy.random.RandomState
            ("bit_generator",),  # numpy.random.Generator
        )
    )


def _is_array(thing: Any) -> bool:
    return hasattr(thing, "shape") and hasattr(thing, "__setitem__")


def layout(thing: Any) -> Layout:
    """Return where a container holds stateful objects as the loop starts. Those that it gains later are saved whole."""
    if not isinstance(thing, MutableMapping | list):
        return {}
    return {key: layout(item) for key, item in _items(thing) if _holds_stateful(item)}


def capture(thing: Any, nested: Layout) -> Any:
    for getter in ("state_dict", "getstate", "get_state"):
        if hasattr(thing, getter) and _is_stateful(thing):
            return getattr(thing, getter)()
    if hasattr(thing, "bit_generator"):
        return thing.bit_generator.state
    if nested:
        return {key: capture(item, nested[key]) if key in nested else item for key, item in _items(thing)}
    return thing


def restore(thing: Any, saved: Any, nested: Layout) -> None:
    for setter in ("load_state_dict", "setstate", "set_state"):
        if hasattr(thing, setter) and _is_stateful(thing):
            getattr(thing, setter)(saved)
            return
    if hasattr(thing, "bit_generator"):
        thing.bit_generator.state = saved
    elif nested:
        for key in nested.keys() & saved.keys():
            restore(thing[key], saved[key], nested[key])
        merged = {key: thing[key] if key in nested else item for key, item in saved.items()}
        restore(thing, list(merged.values()) if isinstance(thing, list) else merged, {})
    elif isinstance(thing, MutableMapping):
        thing.clear()
        for key, item in saved.items():  # not `update`, which a Counter takes for adding
            thing[key] = item
    elif isinstance(thing, list):
        thing[:] = saved
    elif thing is not None:
        (thing.detach() if hasattr(thing, "detach") else thing)[...] = saved


def _items(container: Any) -> Any:
    return enumerate(container) if isinstance(container, list) else container.items()


def _holds_stateful(thing: Any) -> bool:
    """Say whether other code may refer to it or its parts, so that it must be restored and not replaced."""
    if isinstance(thing, MutableMapping | list):
        return any(_holds_stateful(item) for _, item in _items(thing))
    return _is_stateful(thing) or bool(getattr(thing, "requires_grad", False) and thing.is_leaf)


def capture_generators() -> dict[str, Any]:
    saved: dict[str, Any] = {"python": random.getstate()}
    if numpy := sys.modules.get("numpy.random"):
        saved["numpy"] = numpy.get_state()
    if torch := sys.modules.get("torch"):
        saved["torch"] = torch.get_rng_state()
        if torch.cuda.is_initialized():
            saved["cuda"] = torch.cuda.get_rng_state()
        if torch.backends.mps.is_available() and torch.mps.current_allocated_memory():
            saved["mps"] = torch.mps.get_rng_state()
    return saved


def restore_generators(saved: dict[str, Any]) -> None:
    random.setstate(saved["python"])
    if "numpy" in saved:
        import numpy

        numpy.random.set_state(saved["numpy"])
    if "torch" in saved:
        import torch

        torch.set_rng_state(saved["torch"])
        if "cuda" in saved and torch.cuda.is_available():
            torch.cuda.set_rng_state(saved["cuda"])
        if "mps" in saved and torch.backends.mps.is_available():
            torch.mps.set_rng_state(saved["mps"])


def dumps(snapshot: Any) -> bytes:
    buffer = io.BytesIO()
    if torch := sys.modules.get("torch"):
        torch.save(snapshot, buffer)
    else:
        pickle.dump(snapshot, buffer)
    return buffer.getvalue()


def load(path: Path) -> Any:
    with open(path, "rb") as file:
        if file.read(2) != b"PK":  # torch writes a zip file
            file.seek(0)
            return pickle.load(file)
    import torch

    def place(storage: Any, location: str) -> Any:
        if not location.startswith("cuda"):
            return None
        if not torch.cuda.is_available():
            return storage
        return storage.cuda() if location == "cuda:0" else None  # each rank's own GPU, not rank 0's

    return torch.load(path, map_location=place, weights_only=False)
