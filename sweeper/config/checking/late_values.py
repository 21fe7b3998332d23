"""Notices a change in what a run's config is made of and its id is not.

Those are secrets, variables that the code sets, and the code's own resolvers. Each has a name as in an
interpolation, such as `oc.env:SORT_KEY` or `my_resolver`, and a fingerprint that is kept with the run.
"""

import hmac
import os
import re
import secrets
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from sweeper.config import identity
from sweeper.config.reading.variables import Environment, is_credential, is_secret, without_password
from sweeper.errors import SweeperError
from sweeper.model import Run, Sweep, secret_placeholder
from sweeper.project.user_code import UserCode
from sweeper.store import leases
from sweeper.store.literals import LATER

VARIABLE = "oc.env:"


def take(world: Environment, code: UserCode) -> None:
    """Add to `world.fingerprints` those of the names that interpolations have met since the last call."""
    supplied = [name.replace("$", VARIABLE, 1) for name, theirs in world.theirs.items() if theirs]
    named = [VARIABLE + name for name, value in world.env.items() if _is_hidden(name, value)]
    for name in (*supplied, *named):
        if name not in world.fingerprints:
            world.fingerprints[name] = _fingerprint(name, code)


def _is_hidden(name: str, value: str | None) -> bool:
    return value == secret_placeholder(name) or (value is None and is_secret(name))


def _fingerprint(name: str, code: UserCode) -> str:
    """Return "" for a credential, and else the id of the key that was used, if any, a colon and a hash."""
    if not name.startswith(VARIABLE):
        return f":{identity.digest(code.definition(name))}"
    variable = name.removeprefix(VARIABLE)
    value = os.environ.get(variable, code.in_dotenv(variable))
    if is_credential(variable, value or ""):
        return ""
    sets = "" if variable in os.environ else code.definition(f"${variable}")
    key, text = _private_key(), repr([value and without_password(value), sets])
    return ":".join(hmac.new(key, one.encode(), "sha256").hexdigest()[:12] for one in ("", text))


def _private_key() -> bytes:
    """Return this user's key for fingerprints. Without it, a guess at a value cannot be tested."""
    path = leases.user_dir() / "fingerprint.key"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError), open(path, "x", opener=partial(os.open, mode=0o600)) as file:
            file.write(secrets.token_hex(32))
        return path.read_bytes() or secrets.token_bytes(32)
    except OSError:  # a key that is not kept gives fingerprints that are compared with none
        return secrets.token_bytes(32)


def noted(run: Run, world: Environment) -> Run:
    """Return the run with the fingerprints of what its config uses, outside the keys that its id leaves out."""
    if not any(world.fingerprints.values()):
        return run
    text = repr([identity.view_of(run), run.argv, run.env])
    used = {name: mark for name, mark in world.fingerprints.items() if mark and _uses(text, name)}
    return replace(run, identity=run.identity | {"late": used}) if used else run


def _uses(text: str, name: str) -> bool:
    later = LATER in text and re.search(rf"\$\{{\s*{re.escape(name)}\s*[:,}}]", text)
    return bool(later) or secret_placeholder(name.removeprefix(VARIABLE)) in text


def of_search(sweep: Sweep) -> dict[str, str]:
    """Return the fingerprints that a search's runs are drawn with."""
    return dict(sweep.recipe["recipe"]["world"].get("fingerprints", {})) if sweep.recipe else {}


def check_late_values(sweep: Sweep, started: Sequence[Run]) -> list[str]:
    """Raise if a run that has `started` had other values than it would get now. Return notes on what is unknown."""
    now = {run.id: run.identity.get("late", {}) for run in sweep.runs}
    searched = of_search(sweep)
    programs, rules = {run.identity.get("of") for run in sweep.runs}, sweep.settings.identity
    changed, unknown = set[str](), set[str]()
    for run in started:
        marks = now.get(run.id, searched if run.identity.get("of") in programs else {})
        for name, before in run.identity.get("late", {}).items():
            if marks.get(name) not in (None, "", before) and name not in rules.ignore:
                same_key = marks[name].partition(":")[0] == before.partition(":")[0]
                (changed if same_key else unknown).add(name)
    if changed:
        ignore = ",".join([*rules.ignore, *sorted(changed)])
        raise SweeperError(
            f"{sweep.source}: {_in_words(changed)} changed since this sweep's runs were made, and is no part of their "
            f"ids.\nIf that changes results, put it back. {identity.afresh(sweep)}\n"
            "If it cannot, as with a new API key, keep the runs, here or in the file: "
            f"'sweeper.identity.ignore=[{ignore}]'"
        )
    if not unknown:
        return []
    return [
        f"This sweep's runs were planned under another account or home folder, so sweeper cannot tell whether "
        f"{_in_words(unknown)} was the same for them."
    ]


def _in_words(names: set[str]) -> str:
    return " and ".join(map(described, sorted(names)))


def described(name: str) -> str:
    return name.replace(VARIABLE, "$") if name.startswith(VARIABLE) else f"the resolver {name}"
