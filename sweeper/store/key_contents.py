"""Recognises keys in what a file holds.

A false alarm has a cost too, since such a file is not frozen and has to travel as a secret.
"""

import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

from sweeper.store.placeholders import Redactor
from sweeper.text import decode

SMALL_BYTES = 1 << 20

# Each pattern begins with plain text, which lets the search skip ahead. One pattern for all is many times slower.
_SHAPES = [
    re.compile(pattern)
    for pattern in (
        r"PRIVATE KEY(?: BLOCK)?-----[\s\S]{1,200}?([A-Za-z0-9+/]{40})",
        r"PuTTY-User-Key-File-\d: (\S+)",
        r"hf_(?<!\w...)((?=[a-z]*[A-Z0-9])[A-Za-z0-9]{30,})\b",
        r"gh(?<!\w..)(?:[pousr]_)([A-Za-z0-9]{36,})",
        r"github_pat_(\w{40,})",
        r"glpat-([\w-]{20,})",
        r"sk-(?<![\w-]...)((?:[\w-]{1,20}-)?(?=[\w-]*\d)(?=[\w-]*[A-Z])[\w-]{32,}|[0-9a-f]{32,})",
        r"AKIA(?<![\w+/=]....)([A-Z0-9]{16})(?![\w+/])",
        r"AIza(?<![\w+/]....)([\w-]{35})(?![\w+/-])",
        r"xox[abpr]-(\d+-[\w-]{16,})",
        r"wandb login (?:--\w+ )*([0-9a-f]{40})\b",
        r"wandb_v1_(\w{40,})",
        r"rpa_(?<!\w....)([A-Za-z0-9]{40,})",
        r"pypi-AgE([\w-]{50,})",
        r"hooks\.slack\.com/services/T\w+/B\w+/(\w{20,})",
        r"/api/webhooks/\d+/([\w-]{60,})",
    )
]
_LOGIN_IN_URL = re.compile(r"://[\w.%-]*:([^\s/@,:'\"]{8,})@\w")
_VALUE = (
    r"""(?:\\?["']?\]?[ \t]*(?:(?::[ \t]*str[ \t]*)?:?=(?:[ ]\(\s*)?|:(?=[ \t"']))"""  # name = value, name: value
    r"""|(?P<argument>["'],)(?:\s*type=str,)?\s*(?:default=)?|(?P<flag>[ ]))"""  # f("name", value), --name value
    r"""[ \t]*(?:b?\\?(?P<quote>["']))?(?P<value>[^\s"'\\,;]{6,4000})(?(quote)\\?(?P=quote)|(?![^\s,;"'\\]))"""
)
_ASSIGNMENTS = [re.compile(word + _VALUE) for word in ("key", "token", "secret", "passw(?:or)?d")]
_NAME_SO_FAR = re.compile(r"[\w.-]*\Z")
_NAMES_A_KEY = re.compile(r"(api|access|secret|private|auth|account|license|wandb)[_.-]?key$|token$|secret$")
_PLACEHOLDER = re.compile(
    r"(?i)your|example|sample|dummy|placeholder|change.?me|insert|replace|redacted|x{5}|\*{3}|\.{3}"
)
_NO_LITERAL = re.compile(r"^[$%<~./@:-]|[{}()\[\]<>|`]|://|\$[A-Z_]{3}|\.[A-Za-z]{2,6}$")
_UNQUOTED_IS_CODE = (".py", ".pyi", ".pyx", ".ipynb", ".c", ".cc", ".cpp", ".cu", ".h", ".hpp", ".jl", ".js")
_OUR_SECTION = re.compile(r"(?m)^sweeper:.*(\n([ \t\r#].*)?$)*")
_NOTIFY_URL = re.compile(r"(?m)^[^#\n]*\bnotify:\s*[^#\n]*(\n\s*(#.*\n\s*)*-[^#\n]*)*://")
_READ_WHOLE = (*_UNQUOTED_IS_CODE, ".sh", ".R", ".yaml", ".yml")
# A data set has very many of these, so they are not even opened.
_NO_TEXT = (
    ".jpg",
    ".jpeg",
    ".png",
    ".webp",
    ".tif",
    ".wav",
    ".flac",
    ".mp3",
    ".mp4",
    ".npy",
    ".npz",
    ".pt",
    ".gz",
)
_HEAD_BYTES = 4096


def known_secrets(named: Iterable[str] = (), env: Mapping[str, str] = os.environ) -> Redactor:
    """Return what finds the values of secret variables. The path in one such as HF_TOKEN_PATH is no secret."""
    return Redactor(named, {name: value for name, value in env.items() if not os.path.exists(value)})


def in_file(name: str, size: int, secrets: Redactor) -> bool:
    """Return whether a source file or a small text file holds a key. It may raise OSError."""
    if name.lower().endswith(_NO_TEXT) or (size > SMALL_BYTES and not name.endswith(_READ_WHOLE)):
        return False
    with open(name, "rb", buffering=0) as file:
        head = file.read(_HEAD_BYTES)
        if "\0" in decode(head):
            return False
        text = decode(head + file.readall())
    return secrets.finds(text.encode()) or in_text(text, name)


def in_text(text: str, name: str) -> bool:
    """Return whether the text of a file with this name spells out a key, a password or a notify URL."""
    return (
        any(not _PLACEHOLDER.search(match[1]) for shape in _SHAPES for match in shape.finditer(text))
        or any(_is_key(match[1], 8, 1) for match in _LOGIN_IN_URL.finditer(text))
        or _assigns_key(text, name.endswith(_UNQUOTED_IS_CODE))
        or has_notify_url(text)
    )


def hidden(value: Any, name: str = "") -> Any:
    """Return a config, or the value of its key `name`, without the keys that are spelt out in it."""
    if isinstance(value, dict):
        return {key: hidden(item, str(key)) for key, item in value.items()}
    if isinstance(value, list):
        return [hidden(item, name) for item in value]
    return "<hidden>" if isinstance(value, str) and in_text(f'{name}: "{value}"', "") else value


def has_notify_url(text: str) -> bool:
    """Return whether a config spells out a URL in `sweeper.notify`. It is a secret even if it is overridden."""
    return "notify:" in text and any(_NOTIFY_URL.search(one[0]) for one in _OUR_SECTION.finditer(text))


def _assigns_key(text: str, needs_quotes: bool) -> bool:
    lower = text.encode("ascii", "replace").decode().lower()  # `text.lower()` may have another length
    for match in (match for pattern in _ASSIGNMENTS for match in pattern.finditer(lower)):
        before = lower[max(0, match.start() - 60) : match.start()]
        prefix = _NAME_SO_FAR.findall(before)[0]
        name = prefix + re.split(r"\W", match[0])[0]
        value = text[match.start("value") : match.end("value")]
        is_first_argument = before.removesuffix(prefix)[:-1].rstrip().endswith("(")
        if (match["flag"] and not name.startswith("--")) or (match["argument"] and not is_first_argument):
            continue
        if "public" in name or (needs_quotes and not match["quote"] and not name.startswith("--")):
            continue
        if name.endswith(("password", "passwd")):
            found = _is_key(value, 6, 1) or ("pass" not in value.lower() and _is_phrase(value))
        elif _NAMES_A_KEY.search(name):
            found = _is_key(value, 16 if name.endswith("token") else 12, 2)
        elif before.endswith("login(") or text.startswith("KEY", match.start()):
            found = _is_key(value, 20, 6)
        else:
            found = False
        if found:
            return True
    return False


def _is_key(value: str, least_length: int, least_digits: int) -> bool:
    """Return whether a value is made like a key, and is no word, path, expression or placeholder."""
    changes_of_case = len(re.findall("[a-z][A-Z]", value))
    is_random = sum(map(str.isdigit, value)) >= least_digits or changes_of_case > max(4, len(value) / 6)
    return len(value) >= least_length and is_random and _is_literal(value)


def _is_phrase(value: str) -> bool:
    return len(value) >= 12 and bool(re.search(r"[a-z][-!#&*?][a-z]", value)) and _is_literal(value)


def _is_literal(value: str) -> bool:
    has_letters = value.isascii() and any(map(str.isalpha, value))
    return has_letters and not (_NO_LITERAL.search(value) or _PLACEHOLDER.search(value))
