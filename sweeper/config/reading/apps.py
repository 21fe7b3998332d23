"""Finds the config of a Hydra app that a command line names no file for."""

import os
import re
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from sweeper import processes
from sweeper.config.importers import Origin, hydra_command, inline
from sweeper.config.importers.hydra_command import MULTIRUN, Line, Place
from sweeper.config.reading import files, locate
from sweeper.errors import SweeperError
from sweeper.project import interpreter
from sweeper.project.interpreter import Interpreter
from sweeper.project.user_code import UserCode
from sweeper.store.folder import shown


class Unknown(Exception):
    """The code looks like a Hydra app, and its config cannot be found. The message says why."""


@dataclass(frozen=True)
class App:
    origin: Origin
    command: list[str] | None  # without Hydra's arguments
    overrides: list[str]
    asked: bool = False  # its source did not tell
    is_optional: bool = False  # its config counts only if that adds runs to those that were typed


def find(entry: str | None, command: Sequence[str] | None, python: Interpreter) -> App | None:
    """Return the app that an entry or a command starts, or None for other code. It may raise `Unknown`."""
    code = UserCode(Path.cwd(), entry, command, python)
    line = _line(command, code) if command else Line([], [], {}, [], False)
    if line is None:
        if command and code.hydra_main and without_multirun(command) != list(command):
            raise Unknown("the command has arguments that are not Hydra's")
        return None
    written = _as_written(code, line)
    if written and _is_certain(code, line):
        return _from_source(written, line)
    is_optional = not (code.hydra_main or (command and _looks_like_one(code, line)))
    if is_optional and not (command and _is_console_script(command[0], code)):
        return None
    if any("," in value for value in line.given.values()):
        raise Unknown("the config's name or folder is an axis")
    asking = (
        hydra_command.calling(entry, code.main, python.executable)
        if entry and code.main
        else [*line.program, *line.flags]
    )
    try:
        place = hydra_command.ask(asking, None if python.is_ours else python.executable)
    except processes.Failed as error:
        if written and "--config-dir" not in line.given:
            return _from_source(written, line)
        raise Unknown(f"asking it with --info failed: {str(error).rstrip('.')}") from None
    if entry and not place.name:
        return None
    name = written.stem if written else entry.partition(":")[0] if entry else inline.name(command or [])
    return App(_origin(place, name, line.flags), line.program or None, line.overrides, True, is_optional)


def without_multirun(command: Sequence[str]) -> list[str]:
    """Drop -m from a Hydra app's command. With it, the app would leave the run's folder for one of its own."""
    start = inline.own_arguments(command)
    return [*command[:start], *(word for word in command[start:] if word not in MULTIRUN)]


def _line(command: Sequence[str], code: UserCode) -> Line | None:
    if code.main:
        return hydra_command.split(command, inline.own_arguments(command))
    # A shell script or an installed program. Hydra's arguments are the longest tail that reads as such.
    line = next(filter(None, (hydra_command.split(command, start) for start in range(1, len(command) + 1))))
    return None if any("," in word for word in line.program) else line


def _as_written(code: UserCode, line: Line) -> Path | None:
    """Return the config file that the decorator and the flags spell out."""
    if not (code.main and (main := code.hydra_main)):
        return None
    main = replace(main, name=line.given.get("--config-name", main.name))
    if "--config-path" in line.given:
        main = replace(main, folder=code.main.parent / line.given["--config-path"])
    path = Path(f"{main.config}.yaml")
    return path if main.config and path.is_file() else None


def _from_source(config: Path, line: Line) -> App:
    origin = replace(locate.from_file(shown(config), has_code=True), primary=True)
    return App(origin, line.program or None, line.overrides)


def _is_certain(code: UserCode, line: Line) -> bool:
    """Return whether the written config's own folder is all that the app searches."""
    assert code.hydra_main
    name = line.given.get("--config-name", code.hydra_main.name or "")
    return not ("--config-dir" in line.given or "/" in name or code.hydra_main.others)


def _looks_like_one(code: UserCode, line: Line) -> bool:
    """Return whether a command is so likely a Hydra app that starting it will not start a training."""
    if code.main and re.search(r"hydra[._]main\(", code.sources.get(code.main, "")):
        return True
    return line.multirun and bool(line.overrides or line.flags or "hydra" in code.text)


def _is_console_script(program: str, code: UserCode) -> bool:
    """Return whether an installed program calls a function that `hydra.main` decorates."""
    env = interpreter.activated(os.environ, None if code.python.is_ours else code.python.executable)
    if code.main or not (path := shutil.which(program, path=env.get("PATH"))):
        return False
    with suppress(OSError, SweeperError), open(path, errors="replace") as file:
        head = file.read(1000)
        called = re.findall(r"(?m)^from (\w[\w.]*) import (\w+)", head) if head.startswith("#!") else []
        return any(UserCode(code.root, ":".join(one), None, code.python).hydra_main for one in called)
    return False


def _origin(place: Place, name: str, flags: list[str]) -> Origin:
    if path := place.file:
        file = files.read(path)
    else:  # it has no config, or a structured one
        path, file = Path(*place.folders[:1], "<no file>"), files.File(inline.SOURCE, "", {}, 0)
    return Origin(file.name, name, path, file, primary=True, place=place, flags=flags)


def unknown_note(command: Sequence[str], reason: str) -> str:
    """Return what to say of an app whose config is unknown, or raise if the command needs that config."""
    lead = f"This looks like a Hydra app, and sweeper cannot read its config: {reason}."
    fix = "Name the config, as in: sweeper run conf/app.yaml key=1,2 -- python app.py"
    if glob := next((word for word in command if "=glob(" in word), None):
        raise SweeperError(f"{lead}\nSo it cannot expand {glob}. List the options instead. {fix}")
    return f"{lead} Only the axes typed here are swept, and not those in hydra.sweeper.params. {fix}"
