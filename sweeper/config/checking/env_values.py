"""Checks the values of `sweeper.env`, which are kept in the sweep folder and reach the runs through no shell."""

import re
from collections.abc import Iterator, Mapping

from sweeper.config.reading.variables import is_credential, is_secret, typed_secrets, without_password
from sweeper.errors import SweeperError
from sweeper.store import key_contents
from sweeper.store.literals import LATER

_SECRET = re.compile(r"<secret:[^>]+>")
_PATH = re.compile(r"(~|\.\.?)?/.*|<(sweeper|env):.*|.*\.[a-z]{2,5}")
_LEAST_KEY = 6  # so that a switch is none, nor the EMPTY that a local server takes for a key


def check(where: str, name: str, value: str, written: object) -> None:
    """Raise if a variable's resolved value cannot be given to a run, or if it or what was `written` is a key."""
    if LATER in value:
        raise SweeperError(
            f"{where} can be resolved only inside the training process, which is too late. Give it a plain value."
        )
    if _holds_key(name, value) or key_contents.in_text(str(written), ""):
        own = name if is_secret(name) else f"{name}_SECRET"
        raise SweeperError(
            f"{where} looks like a key or a password, and its value would be kept in the sweep folder. Export it as "
            f"{own} in your shell, and write {name}: ${{oc.env:{own}}}."
        )


def _holds_key(name: str, value: str) -> bool:
    plain = _SECRET.sub("", value)
    if typed_secrets(plain) or without_password(plain) != plain or key_contents.in_text(plain, ""):
        return True
    if plain != value or len(value) < _LEAST_KEY:
        return False
    is_path = _PATH.fullmatch(value) or name.endswith(("_PATH", "_FILE", "_DIR"))
    return is_credential(name, value) or (is_secret(name) and not is_path)


def notes(variables: Mapping[str, str | None]) -> Iterator[str]:
    """Point out a value that is written as for a shell."""
    for name, value in variables.items():
        if found := re.search(r"\$([A-Z_]{2}\w*)", value or ""):
            yield f"sweeper.env.{name} has {found[0]}, which no shell fills in. Write ${{oc.env:{found[1]}}}."
        elif (value or "").startswith("~/"):
            yield f"sweeper.env.{name} starts with ~, which no shell fills in. Write ${{oc.env:HOME}}."
