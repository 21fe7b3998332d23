"""Keeps a run on the GPUs that it was given, whatever its code or a script around it sets CUDA_VISIBLE_DEVICES to.

Every Python process of a run loads this file, whatever its version: keep it light and plain.
"""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

VISIBLE = "CUDA_VISIBLE_DEVICES"
GIVEN = "SWEEPER_GPUS"  # what the engine set VISIBLE to


def pinned(asked: str, given: str, local_rank: str | None) -> str:
    """Return the run's own GPUs that stand for those which it asks for."""
    own, wanted = given.split(","), [word.strip() for word in asked.split(",") if word.strip()]
    if not wanted or not (wanted[0].isdigit() or wanted[0].startswith(("GPU-", "MIG-"))):
        return asked  # "" and -1 hide every GPU, as does any word that names none
    are_places = all(word.isdigit() and int(word) < len(own) for word in wanted)
    if set(wanted) <= set(own) and not (are_places and wanted == [local_rank]):
        return ",".join(wanted)
    return ",".join([own[int(word)] for word in wanted] if are_places else own[: len(wanted)])


def install() -> None:
    if GIVEN not in os.environ:
        return
    given = os.environ[GIVEN]
    putenv, unsetenv, set_item = os.putenv, os.unsetenv, os._Environ.__setitem__

    def allowed(name: Any, value: Any) -> Any:
        if name not in (VISIBLE, VISIBLE.encode()) or not isinstance(value, (str, bytes)):
            return value
        text = pinned(os.fsdecode(value), given, os.environ.get("LOCAL_RANK"))
        return text if isinstance(value, str) else os.fsencode(text)

    def put_allowed(name: Any, value: Any) -> None:
        putenv(name, allowed(name, value))

    def unset_others(name: Any) -> None:
        if os.fsdecode(name) == VISIBLE:
            putenv(name, given)
        else:
            unsetenv(name)

    def set_allowed(environ: Any, name: Any, value: Any) -> None:
        set_item(environ, name, allowed(name, value))

    os.environ[VISIBLE] = allowed(VISIBLE, os.environ.get(VISIBLE, given))
    vars(os).update(putenv=put_allowed, unsetenv=unset_others)
    os._Environ.__setitem__ = set_allowed  # type: ignore[method-assign]
