"""Copying out a working project."""

import shutil
from pathlib import Path

from sweeper.config import bundle_root
from sweeper.errors import SweeperError


def copy_project(directory: Path) -> tuple[list[Path], list[Path]]:
    """Copy the bundled project. Return the files that were written, and those that differed and were kept."""
    written, kept, root = [], [], bundle_root()
    sources = (path for name in ("conf", "train", "tasks") for path in sorted((root / name).rglob("*")))
    try:
        for source in (path for path in sources if path.is_file() and "__pycache__" not in path.parts):
            target = directory / source.relative_to(root)
            if not target.exists():
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source, target)
                written.append(target)
            elif target.read_bytes() != source.read_bytes():
                kept.append(target)
        if not (ignore := directory / ".gitignore").exists():
            ignore.write_text("sweeps/\n__pycache__/\n.venv/\n")
    except OSError as error:
        raise SweeperError(f"Cannot write {error.filename}: {error.strerror}. Name another folder.") from None
    return written, kept
