"""Fills in placeholders as an attempt starts, and turns secrets back into placeholders in what it writes."""

import json
import os
import re
import shlex
from collections.abc import Iterable, Mapping
from typing import Any

from sweeper.errors import SweeperError
from sweeper.model import FROM, NOTIFY_VARIABLE, ROOT, RUN_DIR, map_text, secret_placeholder
from sweeper.store.folder import Folder
from sweeper.store.literals import escape

_QUOTED_OVERRIDE = re.compile(r"[+~]*\w[\w.@/-]*=('.*'|[\[{].*'.*[\]}])", re.DOTALL)
_ALWAYS_SECRET = re.compile(r"(^|_)(API_?KEY|ACCESS_KEY|TOKEN|SECRET|PASSWORD|PASSWD)($|_)", re.IGNORECASE)
_OF_THE_MACHINE = re.compile(r"<env:(\w+)(?:,([^>]*))?>")
ASIDE = "SWEEPER_JOB_"  # followed by the name of a Slurm job's variable, which runs do not get


class UnsetVariable(SweeperError):
    pass


def with_variables(env: Mapping[str, str], variables: Mapping[str, str | None], root: str) -> dict[str, str]:
    """Return a machine's environment with those of `sweeper.env` set or unset."""

    def read(match: re.Match[str]) -> str:
        if (value := env.get(match[1], env.get(ASIDE + match[1], match[2]))) is None:
            raise UnsetVariable(
                f"sweeper.env reads ${match[1]}, which is not set here. Write ${{oc.env:{match[1]},DEFAULT}}."
            )
        return value

    found = {name: value for name, value in env.items() if variables.get(name, "") is not None}
    for name, value in variables.items():
        if value is not None:
            found[name] = _OF_THE_MACHINE.sub(read, value.replace(ROOT, root))
        if value and name in (
            "PATH",
            "PYTHONPATH",
            "LD_LIBRARY_PATH",
        ):  # the warm server starts in another folder
            folders = filter(None, found[name].split(os.pathsep))
            found[name] = os.pathsep.join(os.path.join(root, folder) for folder in folders)
    return found


def for_shell(variables: Mapping[str, str | None]) -> list[str]:
    """Return the words that give a command these variables in a shell, which fills in secrets by their names."""
    unset = [word for name, value in variables.items() if value is None for word in ("-u", name)]
    words = ["env", *unset] if unset else []
    for name, value in variables.items():
        if value is not None:
            pieces = enumerate(re.split(r"<(?:secret|env):(\w+)(?:,[^>]*)?>", value))
            words.append(
                f"{name}="
                + "".join(f'"${text}"' if at % 2 else shlex.quote(text) for at, text in pieces if text)
            )
    return words


def fill(value: Any, run_dir: str, root: str, secrets: Iterable[str], env: Mapping[str, str]) -> Any:
    table = {RUN_DIR: run_dir, ROOT: root, FROM: str(Folder.of_run_dir(run_dir).sources)}
    table |= {secret_placeholder(name): env.get(name, "") for name in secrets}
    pattern = re.compile("|".join(map(re.escape, table)))
    return map_text(value, lambda text: pattern.sub(lambda match: table[match[0]], text))


def fill_arguments(argv: Iterable[str], run_dir: str, root: str) -> list[str]:
    """Fill in a command line. Within the quotes of a Hydra override, a path is escaped as Hydra reads it."""
    quoted = [re.sub(r"(\\*)'", r"\1\1\\'", escape(path)) for path in (run_dir, root)]
    places = {True: (quoted[0], quoted[1]), False: (run_dir, root)}
    return [fill(word, *places[bool(_QUOTED_OVERRIDE.fullmatch(word))], (), {}) for word in argv]


class Redactor:
    """Hides the values of the `named` variables, and of any other that is plainly a key or a password."""

    def __init__(self, named: Iterable[str], env: Mapping[str, str]) -> None:
        # Hiding a value as short as "1" or "true" would shred the log and protect nothing.
        names = [name for name in named if len(env.get(name, "")) > 4]
        names += [name for name, value in env.items() if len(value) >= 12 and _ALWAYS_SECRET.search(name)]
        names += [name for name in env if name.startswith(NOTIFY_VARIABLE) and env[name]]
        self._table = {
            spelling.encode(errors="surrogateescape"): secret_placeholder(name).encode()
            for name in reversed(names)
            for spelling in (env[name], repr(env[name])[1:-1], json.dumps(env[name])[1:-1])
        }
        longest_first = sorted(self._table, key=len, reverse=True)
        self._pattern = re.compile(b"|".join(map(re.escape, longest_first))) if self._table else None
        self._held = b""

    def value(self, value: Any) -> Any:
        return map_text(value, self.text) if self._pattern else value

    def text(self, text: str) -> str:
        return self._replace(text.encode(errors="replace")).decode(errors="replace")

    def finds(self, data: bytes) -> bool:
        return bool(self._pattern and self._pattern.search(data))

    def stream(self, chunk: bytes) -> bytes:
        """Redact the next piece of a stream; an empty one ends it. A secret may straddle two pieces."""
        data = self._replace(self._held + chunk)
        hold = max((_overlap(data, secret) for secret in self._table), default=0) if chunk else 0
        self._held = data[len(data) - hold :]
        return data[: len(data) - hold]

    def _replace(self, data: bytes) -> bytes:
        return self._pattern.sub(lambda match: self._table[match[0]], data) if self._pattern else data


def _overlap(data: bytes, secret: bytes) -> int:
    return next((n for n in range(min(len(secret) - 1, len(data)), 0, -1) if data.endswith(secret[:n])), 0)


def error_text(error: Exception, most: int | None = 300) -> str:
    """Return the start of a bucket's or a server's error, without the secrets of this process."""
    return Redactor((), os.environ).text(str(error) or type(error).__name__)[:most]
