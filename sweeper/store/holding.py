"""Says which files are held back: those that look like keys, or are more private than the rest of their project.

A training process asks too, so this needs only the standard library.
"""

import json
import os
import stat
from enum import Enum
from pathlib import Path

from sweeper.store import key_contents, key_names, permissions
from sweeper.store.placeholders import Redactor

# In a project's copy on another machine, this file lists what was `sent`, and which `secrets` came with it.
MANIFEST = ".sweeper-upload.json"


class Held(Enum):
    NAME = "is a key file"
    CONTENT = "holds a key"
    PRIVATE = "is more private than the rest of the project"


class HoldingRule:
    def __init__(self, root: Path, secrets: Redactor | None = None) -> None:
        """`secrets` finds the values that no file may hold. By default, those of plainly secret variables."""
        self._root, self._secrets = root.resolve(), secrets or key_contents.known_secrets()
        self._usual = permissions.usual_readers(root)
        # What set them apart at home may be gone here: a variable is not set, or all files are private.
        self._sent_as_secrets = manifest(root, "secrets")
        self._private_folders: dict[str, bool] = {"": False}

    def reason(self, file: Path) -> Held | None:
        """Return why a file is held back, if it is. Its path is relative to the root, or else outside of it."""
        name, path = str(file), os.path.join(self._root, file)
        if key_names.is_key_path(file) or name in self._sent_as_secrets:
            return Held.NAME
        try:
            found = os.lstat(path)
            if stat.S_ISLNK(found.st_mode):
                target = Path(path).resolve(strict=True)
                inside = target.is_relative_to(self._root)
                return self.reason(target.relative_to(self._root) if inside else target)
            if key_contents.in_file(path, found.st_size, self._secrets):
                return Held.CONTENT
            if not name.startswith("/") and (
                self._shuts_out(found) or self._is_private(name.rpartition("/")[0])
            ):
                return Held.PRIVATE
        except (OSError, RuntimeError):  # it cannot be read, or is a loop of links
            return Held.PRIVATE
        return None

    def _shuts_out(self, found: os.stat_result) -> bool:
        return bool(self._usual & ~permissions.readers(found.st_mode))

    def _is_private(self, folder: str) -> bool:
        if folder not in self._private_folders:
            private = self._shuts_out(os.stat(self._root / folder)) or self._is_private(
                os.path.dirname(folder)
            )
            self._private_folders[folder] = private
        return self._private_folders[folder]


def manifest(root: Path, part: str) -> frozenset[str]:
    """Return the names in one part of the `MANIFEST`. There are none unless `root` is an uploaded copy."""
    try:
        return frozenset(json.loads((root / MANIFEST).read_bytes())[part])
    except (OSError, ValueError, LookupError, TypeError):
        return frozenset()
