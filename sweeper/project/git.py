"""Asks git about a project."""

import os
import subprocess
from pathlib import Path

_TIMEOUT_S = 120
# A git hook that starts sweeper has set these for its own repository.
_OTHER_REPOSITORY = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")


def output(folder: str | Path, *arguments: str) -> bytes:
    """Return what git prints, or nothing if it fails."""
    env = {name: value for name, value in os.environ.items() if name not in _OTHER_REPOSITORY}
    command = ["git", "--no-optional-locks", *arguments]
    try:
        return subprocess.run(
            command, cwd=folder, env=env, capture_output=True, timeout=_TIMEOUT_S, check=True
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return b""


def paths(folder: str | Path, command: str, *arguments: str) -> list[str]:
    """Return the paths that a command lists. Names that are not UTF-8 come through whole."""
    return os.fsdecode(output(folder, command, "-z", *arguments)).split("\0")[:-1]
