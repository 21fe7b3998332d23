"""Keeps held-back files out of what a script gives to `wandb.save` or an artifact, and so out of the sweep folder."""

import os
import sys
from pathlib import Path
from typing import Any

import wandb

from sweeper.store.attempt_context import AttemptContext
from sweeper.store.folder import Folder
from sweeper.store.holding import Held, HoldingRule
from sweeper.store.key_contents import known_secrets

_originals: dict[str, str] = {}  # by the path of the copy that an artifact has staged


def note_originals() -> None:
    """Have artifacts note where their files come from. A staged copy has neither the name nor the mode."""
    add = getattr(wandb.Artifact, "_add_local_file", None)
    if add is None:
        return

    def add_and_note(artifact: Any, name: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        entry = add(artifact, name, path, *args, **kwargs)
        _originals[str(entry.local_path)] = os.path.abspath(path)
        return entry

    wandb.Artifact._add_local_file = add_and_note  # type: ignore[method-assign, assignment]


class Filter:
    def __init__(self, context: AttemptContext) -> None:
        self._root, self._started = Path(context.root).resolve(), context.started
        self._sweep = Folder.of_run_dir(context.run_dir).path.resolve()
        self._rule = HoldingRule(self._root, known_secrets(context.secrets))

    def allows(self, given: str | os.PathLike[str], name: str = "") -> bool:
        """Return whether a file may go to W&B, and tell the user if not. `name` is the one it has in an artifact."""
        # An artifact that was filled before `wandb.init` has noted nothing, but as a rule keeps the file's name.
        places = (_originals.get(os.fspath(given), name), given)
        path = Path(next(filter(os.path.isfile, places), given))
        path = path.parent.resolve() / path.name
        reason = self._rule.reason(path.relative_to(self._root) if path.is_relative_to(self._root) else path)
        # Libraries such as safetensors write files of mode 600. What the run made is no secret for that.
        if reason is Held.PRIVATE and (
            path.is_relative_to(self._sweep) or path.stat().st_mtime >= self._started
        ):
            return True
        if reason:
            print(f"sweeper: {path} is not sent to W&B: it {reason.value}.", file=sys.stderr)
        return reason is None
