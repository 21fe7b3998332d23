"""Reads the command line of a Hydra app, and asks the app where its config is."""

import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from sweeper import processes, programs
from sweeper.project import interpreter

MULTIRUN = ("-m", "--multirun")
_FLAGS = {"-cn": "--config-name", "-cp": "--config-path", "-cd": "--config-dir"}
_OVERRIDE = re.compile(r"(\+\+?)?[\w$@][\w$./@-]*=.*|~[\w$@][\w$./@-]*(=.*)?", re.DOTALL)
_MARKER = "sweeper-hydra:"
_PATIENCE_S = 120


@dataclass(frozen=True)
class Line:
    """Holds a command, split as Hydra's argument parser would."""

    program: list[str]
    flags: list[str]  # --config-name and the like, as typed
    given: dict[str, str]  # their values, by long name
    overrides: list[str]
    multirun: bool


@dataclass(frozen=True)
class Place:
    """Says where an app looks for its configs, and which one it composes."""

    folders: list[Path]
    name: str | None

    @property
    def file(self) -> Path | None:
        name = f"{self.name.removesuffix('.yaml')}.yaml" if self.name else None
        return next((one / name for one in self.folders if name and (one / name).is_file()), None)


def split(command: Sequence[str], start: int) -> Line | None:
    """Split a command whose arguments begin at `start`, or return None if Hydra would not take them."""
    flags, given, overrides, multirun = [], {}, [], False
    words = iter(command[start:])
    for word in words:
        flag, equals, value = word.partition("=")
        if word in MULTIRUN:
            multirun = True
        elif (name := _FLAGS.get(flag, flag)) in _FLAGS.values():
            given[name] = value if equals else next(words, "")
            flags += [word] if equals else [word, given[name]]
        elif _OVERRIDE.fullmatch(word):
            overrides.append(word)
        else:
            return None
    return Line(list(command[:start]), flags, given, overrides, multirun)


def ask(command: Sequence[str], python: str | None) -> Place:
    """Start an app as far as its `hydra.main`, and return where it looks. It may raise `processes.Failed`.

    With --info Hydra calls no function, so nothing trains even where a wrapper keeps our hook from loading.
    """
    env = interpreter.activated(os.environ, python) | {
        "SWEEPER_ASK_HYDRA": _MARKER,
        "PYTHONDONTWRITEBYTECODE": "1",
    }
    env["PYTHONPATH"] = programs.with_site(os.getcwd(), env.get("PYTHONPATH"))
    try:
        said = processes.output([*command, "--info", "searchpath"], _PATIENCE_S, env=env)
    except OSError as error:
        raise processes.Failed(f"{command[0]}: {error.strerror}") from None
    if not (found := re.search(rf"(?m)^{_MARKER}(.*)", said)):
        raise processes.Failed("it ended without an answer")
    answer = json.loads(found[1])
    return Place([Path(one).resolve() for one in answer["folders"] if os.path.isdir(one)], answer["name"])


def calling(entry: str, script: Path, python: str) -> list[str]:
    """Return a command that calls an entry as its script would."""
    module, _, name = entry.partition(":")
    path = f"sys.path.append({str(script.parent)!r})"
    return [
        python,
        "-c",
        f"import importlib, sys; {path}; importlib.import_module({module!r}).{name}()",
    ]
