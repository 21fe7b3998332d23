"""Keeps named sets of files as W&B artifacts in a sweep's project. A name belongs to one sweep folder.

Each call runs the client in a process of its own, which takes a second or two and ends within `timeout_s`.
A failure raises `Unfinished`, or `SweeperError` if the key is missing or refused.
"""

import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sweeper import processes, programs
from sweeper.errors import SweeperError, Unfinished
from sweeper.store.folder import Folder
from sweeper.tracking import account


def put(
    folder: Folder, name: str, files: Mapping[str, Path], timeout_s: float, keep: int | None = None
) -> str:
    """Store `files`, by their paths in the set, as its next version, and return that (`v3`) once W&B has it.

    A file whose content W&B holds already is not uploaded again. With `keep`, only that many versions stay.
    """
    paths = {inside: str(path.absolute()) for inside, path in files.items()}
    return str(_call(folder, timeout_s, "put", name=name, files=paths, keep=keep))


def get(folder: Folder, name: str, into: Path, timeout_s: float, version: str = "latest") -> list[str] | None:
    """Download a version, and return its files' paths within `into`. None if there is no such set."""
    found: list[str] | None = _call(
        folder, timeout_s, "get", name=name, into=str(into.absolute()), version=version
    )
    return found


def versions(folder: Folder, name: str, timeout_s: float) -> list[str]:
    """Return the set's versions, oldest first. The list is empty if there is no such set."""
    return list(_call(folder, timeout_s, "versions", name=name))


def delete(folder: Folder, name: str, timeout_s: float, keep: int = 0) -> None:
    """Delete all but the newest `keep` versions. It is safe to call twice."""
    _call(folder, timeout_s, "delete", name=name, keep=keep)


def _call(folder: Folder, timeout_s: float, action: str, **arguments: object) -> Any:
    if account.api_key() is None:
        raise SweeperError(f"Keeping results in W&B needs a key. {account.HOW_TO_LOG_IN}.")
    request = {
        "folder": str(folder.path.absolute()),
        "timeout_s": timeout_s,
        "action": action,
        "with": arguments,
    }
    failed = f"W&B artifact {arguments['name']}:"
    with tempfile.TemporaryDirectory(prefix="sweeper-wandb-", ignore_cleanup_errors=True) as scratch:
        try:
            output = processes.output(
                programs.command("wandb-artifact"),
                timeout_s,
                json.dumps(request),
                cwd=scratch,
                env=account.client_environment(Path(scratch)),
                start_new_session=True,
            )
        except processes.Failed as error:
            why = f"W&B did not finish within {timeout_s:g} s" if error.timed_out else "the client died"
            raise Unfinished(f"{failed} {why}.") from None
    reply = json.loads(output)
    if "trouble" in reply:
        raise (SweeperError if reply.get("refused") else Unfinished)(f"{failed} {reply['trouble']}")
    return reply["result"]
