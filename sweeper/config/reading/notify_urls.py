"""Reads `sweeper.notify` apart from the rest of a config, so that its URLs reach nothing that is stored."""

import hashlib
import json
import os
import re
from collections.abc import Sequence
from dataclasses import replace

from pydantic import SecretStr

from sweeper import notify
from sweeper.config import tree
from sweeper.config.expanding.axes import as_hydra
from sweeper.config.reading.variables import Environment
from sweeper.config.resolve import Resolver, file_of
from sweeper.config.tree import Tree
from sweeper.errors import SweeperError
from sweeper.model import Sweep
from sweeper.store.key_contents import has_notify_url
from sweeper.text import decode

KEY = "sweeper.notify"
_OVERRIDE = re.compile(r"(\+*sweeper\.notify(?:\.\d+)?=)(.+)", re.DOTALL)
_SECTION = re.compile(r"\+*sweeper=.*notify", re.DOTALL)


class _Unhidden(Environment):
    def getenv(self, name: str) -> str | None:
        return os.environ.get(name)


def quoted(override: str) -> str:
    """Quote a URL that is given on the command line, as Hydra's grammar refuses the = and , in many."""
    match = _OVERRIDE.fullmatch(override)
    return match[1] + as_hydra(match[2]) if match and re.match(r"\w+://", match[2]) else override


def hidden(text: str, overrides: Sequence[str]) -> str:
    """Take the URLs in these overrides out of an error's message."""
    for match in filter(None, map(_OVERRIDE.fullmatch, overrides)):
        if "://" in match[2]:
            text = text.replace(match[2], "URL").replace(repr(match[2])[1:-1], "URL")
    return text


def is_given(word: str) -> bool:
    """Say whether a typed word sets `sweeper.notify`, and so may not be stored."""
    return bool(_OVERRIDE.match(word) or _SECTION.match(word))


def with_urls(sweep: Sweep, base: Tree) -> Sweep:
    """Return the sweep with the URLs in `base`, which are left out whenever its settings are stored."""
    sweep = replace(sweep, overrides=tuple(one for one in sweep.overrides if not is_given(one)))
    for name in sweep.app_configs:
        if has_notify_url(decode((sweep.root / name).read_bytes())):
            raise SweeperError(
                f"{name}: {KEY} is a secret, and your Hydra app reads this file, so copies of it are kept in the "
                "sweep folder. Put the URL in a variable, and write notify: ${oc.env:NOTIFY_URL}."
            )
    if base["sweeper"].get("notify") is None:
        return sweep
    where = f"{file_of(base, KEY, sweep.source)}: {KEY}"
    value = tree.plain(Resolver(base, _Unhidden(sweep.source, str(sweep.root))).value(("sweeper", "notify")))
    urls = [one for one in (value if isinstance(value, list) else [value]) if one not in (None, "")]
    stored = json.dumps([sweep.settings.model_dump(mode="json"), sweep.recipe, *map(vars, sweep.runs[:1])])
    for number, url in enumerate(urls, 1):
        which = f"URL {number}" if urls[1:] else "it"
        if not isinstance(url, str) or not url.isprintable() or not notify.is_usable(url):
            raise SweeperError(
                f"{where}: Apprise cannot use {which}. Give it one URL or a list, such as ntfys://TOPIC or "
                "slack://TOKEN/TOKEN/TOKEN. To see what is wrong with one: apprise -vv --dry-run -b test URL"
            )
        if json.dumps(url)[1:-1] in stored:
            raise SweeperError(
                f"{where}: {which} is a secret, and another key holds it too, which would put it in the sweep "
                f"folder. Keep it in {KEY} alone, as in notify: ${{oc.env:NOTIFY_URL}}."
            )
    settings = sweep.settings.model_copy(update={"notify": list(map(SecretStr, urls))})
    mark = hashlib.sha256(json.dumps(urls).encode()).hexdigest()[:2] if urls else ""
    return replace(sweep, settings=settings, notify_mark=mark)
