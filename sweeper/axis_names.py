"""Tells from a config key's name whether it is a seed, a run's length or a batch's size."""

import re
from collections.abc import Iterable

_SEED = re.compile(r"(?i)(^|[._-])(seed|seed[_-]everything|random[_-]state)_*$|(?-i:[a-z]Seed$)")
_LENGTH = re.compile(
    r"(?i)(^|\.)((max|num|n|total|train|training)[_-])*(epochs?|steps|iters?|iterations|timesteps|updates)$"
)
_BATCH = re.compile(r"(?i)batch|accum|(^|[._-])(b|bs|bsz|devices|gpus|nproc|envs)($|[._-])")


def repeats(setting: str | None, axes: Iterable[str]) -> tuple[str, ...]:
    """Return the axes that are averaged over. `seed`, the default of `sweeper.repeat`, stands for any seed."""
    axes = tuple(axes)
    if setting in axes:
        return (str(setting),)
    return tuple(filter(_SEED.search, axes)) if setting == "seed" else ()


def is_length(key: str) -> bool:
    return bool(_LENGTH.search(key))


def is_batch(key: str) -> bool:
    return bool(_BATCH.search(key))
