"""Finds what tells apart the runs of several versions of a sweep, so that nothing averages over it."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from sweeper.model import Run
from sweeper.nested import flatten

Values = dict[str, Any]
_SWITCH = re.compile(r"--?([A-Za-z][\w.-]*)")


def with_differences(
    runs: list[Run], axes: list[str], versions: Sequence[Sequence[Run]], settings: Mapping[str, Values]
) -> list[Run]:
    """Return the runs with the same keys in their `params`: the axes, and whatever else differs between them.

    `settings` are those of each run's grid, by its id.
    """
    flat = [_values(run) for run in runs]
    switches = [_switches(run, values) for run, values in zip(runs, flat, strict=True)]
    off = dict.fromkeys((name for names in switches for name in names), False)
    flat = [off | values | dict.fromkeys(on, True) for values, on in zip(flat, switches, strict=True)]
    swept = list(dict.fromkeys([*axes, *(key for run in runs for key in run.params)]))
    # A key that varies within one grid is worked out from an axis. Any other was edited.
    derived = {key for version in versions for key in _differing([_values(run) for run in version])}
    edited = [
        key
        for key in _differing(flat)
        if key not in swept and not (key in derived and any(_follows(key, axis, flat) for axis in swept))
    ]
    params = [{key: values.get(key) for key in (*swept, *edited)} for values in flat]
    outside = [_outside_config(run, settings.get(run.id, {})) for run in runs]
    for key in _differing(outside):
        both = [one | values for one, values in zip(params, outside, strict=True)]
        # The files may simply be those that an axis names.
        if not (key.endswith("files") and any(_decides(axis, key, both) for axis in swept)):
            params = [one | {key: values.get(key)} for one, values in zip(params, outside, strict=True)]
    if any(words := _other_words(runs, params)):
        params = [one | {"arguments": text} for one, text in zip(params, words, strict=True)]
    return [replace(run, params=one) for run, one in zip(runs, params, strict=True)]


def _values(run: Run) -> Values:
    return flatten(run.config_and_env) | run.params


def _outside_config(run: Run, settings: Values) -> Values:
    """Return what else is in a run's id, but for its command."""
    version = str((settings.get("identity") or {}).get("version", 1))
    files = " ".join(run.identity.get("files", {}).values()) or None
    return {
        "sweeper.entry": settings.get("entry"),
        "sweeper.identity.version": int(version) if re.fullmatch(r"[1-9][0-9]{0,8}", version) else version,
        "sweeper.identity.files": files,
    }


def _switches(run: Run, values: Values) -> list[str]:
    """Return the options of the run's command that have no key in its config, such as `amp` for `--amp`."""
    names = (match[1] for match in map(_SWITCH.fullmatch, run.argv or ()) if match)
    return [name for name in names if name not in values and name.removeprefix("no-") not in values]


def _differing(runs: list[Values]) -> list[str]:
    keys = dict.fromkeys(key for values in runs for key in values)
    return [key for key in keys if len({repr(values.get(key)) for values in runs}) > 1]


def _follows(key: str, axis: str, runs: list[Values]) -> bool:
    return _decides(axis, key, runs) and len({repr(values.get(axis)) for values in runs}) < len(runs)


def _decides(axis: str, key: str, runs: list[Values]) -> bool:
    pairs = {(repr(values.get(axis)), repr(values.get(key))) for values in runs}
    return len(pairs) == len({value for value, _ in pairs})


def _other_words(runs: list[Run], params: list[Values]) -> list[str]:
    """Return each command's words that another run with the same `params` lacks, such as a positional argument."""
    commands = defaultdict(list)
    for run, one in zip(runs, params, strict=True):
        commands[repr(one)].append(run.argv or ())
    unshared = {
        word
        for alike in commands.values()
        for argv in alike
        for word in argv
        if not all(word in one for one in alike)
    }
    return [" ".join(word for word in run.argv or () if word in unshared) for run in runs]
