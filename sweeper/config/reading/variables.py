"""Reads the environment variables that a config refers to, and keeps secrets out of it."""

import os
import re
from dataclasses import dataclass, field
from datetime import datetime

from sweeper.model import ROOT, secret_placeholder

# Whole words or endings only: TOKENIZER and MAX_TOKENS change a run's result, and must reach its id.
_NAME = re.compile(
    r"(TOKEN|SECRETS?|PASSWORD|PASSWD|PASSPHRASE|CREDENTIALS?|(API|ACCESS|PRIVATE|SECRET)KEY)(\d*$|_)"
    r"|(^|_)(KEY|PASS|PAT|AUTH|DSN|WEBHOOK|COOKIE)(\d*$|_)|_PWD$",
    re.IGNORECASE,
)
_LOGIN_IN_URL = re.compile(r"://[^/@\s]*:[^/@\s]+@")
_CREDENTIAL = re.compile(r"(?i)((API|ACCESS|PRIVATE|SECRET)_?KEY(_ID)?|SECRET|PASS(WORD|WD|PHRASE))\d*$")
_TOKEN = re.compile(r"(?i)TOKEN\d*=[\w.+/=-]{20,}$")  # PAD_TOKEN=[PAD] is none


@dataclass
class Environment:
    """Holds what interpolations see outside the config. It is stored, so that a search sees the same later."""

    source: str
    root: str
    now: str = field(default_factory=lambda: datetime.now().isoformat())
    env: dict[str, str | None] = field(default_factory=dict)  # secrets as their placeholders
    theirs: dict[str, bool] = field(default_factory=dict)  # resolvers and $VARIABLES that the code supplies
    files: dict[str, str] = field(default_factory=dict)  # the hashes of `sweeper.identity.files`
    fingerprints: dict[str, str] = field(default_factory=dict)  # see `late_values.py`
    node_variables: list[str] = field(default_factory=list)  # globs of those that a Slurm job sets

    @property
    def secrets(self) -> list[str]:
        return sorted(name for name, value in self.env.items() if value == secret_placeholder(name))

    def getenv(self, name: str) -> str | None:
        if name not in self.env:
            value = os.environ.get(name)
            if value is not None and is_secret(name):
                value = secret_placeholder(name)
            elif value is not None and f"{value}/".startswith(f"{self.root}/"):
                value = ROOT + value.removeprefix(self.root)
            self.env[name] = value
        return self.env[name]


def is_secret(name: str) -> bool:
    return bool(_NAME.search(name) or _LOGIN_IN_URL.search(os.environ.get(name, "")))


def is_credential(name: str, value: str) -> bool:
    """Say whether a secret plainly only grants access. One such as SORT_KEY may be a setting."""
    return bool(_CREDENTIAL.search(name) or _TOKEN.search(f"{name}={value}"))


def without_password(value: str) -> str:
    return _LOGIN_IN_URL.sub("://", value)


def typed_secrets(text: str) -> dict[str, str]:
    """Return the secrets that a shell has put into `text`, by name. Short values could match by chance."""
    found = {name: value for name, value in os.environ.items() if len(value) >= 12 and value in text}
    return {name: value for name, value in found.items() if is_secret(name) and not os.path.exists(value)}


def by_name(text: str) -> str:
    """Replace secrets with references, so that `token=hf_abc...` becomes `token=${oc.env:HF_TOKEN}`."""
    for name, value in sorted(typed_secrets(text).items(), key=lambda item: -len(item[1])):
        text = text.replace(value, f"${{oc.env:{name}}}")
    return text
