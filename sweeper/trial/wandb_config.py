"""Decides whose value a script's `wandb.config` holds where the script and the sweep both give one.

A script may hand W&B what it parsed from its command line, or only defaults that it expects a sweep to replace.
The first stands, and the second does not. For a W&B sweep file the sweep's values always win, as under an agent.
"""

import argparse
import gc
import inspect
import numbers
import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from sweeper.store.attempt_context import AttemptContext

_PARSERS = (
    b"absl|argh|chz|clize|click|cyclopts|defopt|docopt|draccus|fire|hydra|jsonargparse|pyrallis|sacred"
    b"|simple_parsing|typer|tyro"
)
_READS_ARGUMENTS = re.compile(
    rb"(?m)\b(argv|parse_\w*args\w*|LightningCLI|from_cli)\b|^[ \t]*(from |import ([\w. ]+, *)*)(%b)\b"
    % _PARSERS
)
# As code from a notebook does.
_PARSES_NOTHING = re.compile(rb"""parse_\w*args\((args ?= ?)?(\[\]|""|'')\)""")


class CommandLine:
    """Tells which of a script's values it has parsed from the command line of this process."""

    def __init__(self, context: AttemptContext) -> None:
        self._root = context.root
        ignored = context.entry or "SWEEPER_AS_WANDB_AGENT" in os.environ
        self._keys = set() if ignored else {re.split("[=:]", word.lstrip("-+"))[0] for word in sys.argv[1:]}

    def merged(
        self, sweeps: Mapping[str, Any], scripts: Mapping[str, Any], section: str = ""
    ) -> dict[str, Any]:
        """Return the sweep's values with those that the script parsed, and its defaults in the gaps of sections."""
        merged = dict(sweeps)
        for key in sweeps.keys() & scripts.keys():
            given, own = sweeps[key], scripts[key]
            if isinstance(given, dict) and isinstance(own, dict):
                merged[key] = own | self.merged(given, own, f"{section}{key}.")
            elif self.is_parsed(f"{section}{key}", own, given):
                merged[key] = own
        return merged

    def is_parsed(self, key: str, own: Any, given: Any) -> bool:
        """Return whether the script's value for a key comes from its argument, for which the sweep has `given`."""
        if key not in self._keys or not _READS_ARGUMENTS.search(self._source):
            return False
        if _kind(own) is _kind(given) and own == given:
            return True
        # Other parsers leave no trace. Another type is then their doing, and another number or text a default.
        retyped = own is not None and _kind(own) is not _kind(given) and b"parse_known" not in self._source
        return retyped or _is_from_argparse(key, own)

    @cached_property
    def _source(self) -> bytes:
        return _PARSES_NOTHING.sub(b"", b"\n".join(_sources(self._root)))


def _kind(value: Any) -> type:
    kinds = (bool, numbers.Real, str, dict)
    return (
        list if isinstance(value, list | tuple) else next((k for k in kinds if isinstance(value, k)), object)
    )


def _is_from_argparse(key: str, value: Any) -> bool:
    """Return whether a result of argparse holds this very value. Scripts often pass `vars(args)`, or a part of it."""
    results = (vars(one) for one in gc.get_objects() if issubclass(type(one), argparse.Namespace))
    return any(key in result and result[key] is value for result in results)


def _sources(root: str) -> Iterator[bytes]:
    """Yield the source of the main module, and of the loaded modules in its folder and in the project."""
    main = sys.modules["__main__"]
    folders = [Path(getattr(main, "__file__", "script")).absolute().parent, Path(root)]
    for name, module in list(sys.modules.items()):
        file = inspect.getattr_static(module, "__file__", None)  # a lazy module must not be loaded by this
        if not (isinstance(file, str) and (file.endswith(".py") or module is main)):
            continue
        inside = (file.removeprefix(f"{folder}/") for folder in folders if file.startswith(f"{folder}/"))
        if module is main or (
            name.partition(".")[0] != "sweeper" and any("lib/python" not in one for one in inside)
        ):
            with suppress(OSError):
                yield Path(file).read_bytes()
