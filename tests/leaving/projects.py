"""Makes small projects."""

import subprocess

from sweeper.model import Sweep
from sweeper.project.selection import select
from sweeper.settings import Settings

HEX = "3f9a1c7e" * 5


def write(root, files):
    for name, text in files.items() if isinstance(files, dict) else dict.fromkeys(files.split(), "").items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def git(where, *arguments):
    subprocess.run(["git", "-c", "user.name=a", "-c", "user.email=a@b", *arguments], cwd=where, check=True)


def sent_files(root):
    """Return the files that another machine gets of a project, without the secret ones."""
    return select(Sweep("s", "s.yaml", root, Settings(), (), ())).files
