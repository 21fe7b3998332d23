"""Finds the small files that a sweep's command or config names. They shape results as code does."""

import os
import re
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from sweeper.model import ROOT, Sweep
from sweeper.project.scan import holds_keys

MAX_BYTES = 2**20
# A file under such a name is what runs write, and so it changes with every run.
_OUTPUT = re.compile(
    r"(?i)(^|[\W_])(o|out|outputs?|outfile|logs?|logfile|save|results?|dump|write|report|ckpt|checkpoint|resume)"
    r"([\W_](file|filename|name|path|to|json|csv|txt))*$"
)


def named_files(sweep: Sweep) -> list[str]:
    """Return the input files that exist now: relative to the project's root if they are in it, else absolute."""
    texts: set[tuple[str, str]] = set()
    for config in _configs(sweep):
        _collect(config, "", texts)
    for argv in (sweep.settings.command or (), *(run.argv or () for run in sweep.runs)):
        for before, word in zip(("", *argv), argv, strict=False):
            key, equals, value = word.partition("=")
            flag = before if before.startswith("-") else ""
            texts.add((key, value) if equals else (flag, word))
    texts |= {("", "Makefile")} if "make" in (sweep.settings.command or ()) else set()
    ignored = sweep.settings.identity.ignore
    not_inputs = {
        text
        for key, text in texts
        if _OUTPUT.search(key) or any(f"{key}.".startswith(f"{one}.") for one in ignored)
    }
    found = {_small_file(sweep.root, text) for text in {text for _, text in texts} - not_inputs}
    declared = {name for run in sweep.runs for name in run.identity.get("files", ())}
    return sorted({name for name in found if name} | declared)


def locate(root: Path, text: str) -> str:
    """Return the one name that a file has among a sweep's inputs, however its path was written."""
    path = Path(os.path.normpath(root / os.path.expanduser(text.replace(ROOT, str(root)))))
    return str(path.relative_to(root) if path.is_relative_to(root) else path)


def _configs(sweep: Sweep) -> Iterator[Any]:
    yield from (run.config for run in sweep.runs)
    if sweep.recipe:  # a search has not drawn its runs yet
        recipe = sweep.recipe["recipe"]
        yield {axis["key"]: axis["values"] for axis in recipe["axes"]}
        for config in recipe["composed"].values():
            yield {key: value for key, value in config.items() if key not in ("hydra", "sweeper")}


def _collect(node: Any, key: str, texts: set[tuple[str, str]]) -> None:
    if isinstance(node, str):
        texts.add((key, node))
    elif isinstance(node, dict):
        for name, item in node.items():
            if isinstance(item, str | dict | list):
                _collect(item, f"{key}.{name}" if key else name, texts)
    elif isinstance(node, list):
        for item in node:
            _collect(item, key, texts)


def _small_file(root: Path, text: str) -> str | None:
    with suppress(OSError, ValueError):  # most text is no path
        name = locate(root, text.removeprefix("@"))  # argparse reads arguments from @FILE
        found = (root / name).stat()
        if stat.S_ISREG(found.st_mode) and found.st_size <= MAX_BYTES and not holds_keys(Path(name)):
            return name
    return None
