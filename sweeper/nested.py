"""Flattens nested dicts, such as a config or a row of metrics. Standard library only."""

from collections.abc import Iterator, Mapping
from typing import Any


def leaves(node: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Yield each value with the keys that lead to it. Lists and empty dicts count as values."""
    if isinstance(node, Mapping) and (node or not path):
        for key, value in node.items():
            yield from leaves(value, (*path, key))
    else:
        yield path, node


def flatten(node: Mapping[Any, Any]) -> dict[str, Any]:
    """Return nested dicts as one dict with dotted keys."""
    return {".".join(map(str, path)): value for path, value in leaves(node)}
