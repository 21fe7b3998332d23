"""Copies into a sweep's folder the files that its runs take from another sweep's, so that they travel with it."""

import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from sweeper.errors import SweeperError
from sweeper.model import State, Sweep
from sweeper.store.folder import Folder, shown
from sweeper.store.journal import History


def needed(sweep: Sweep, folder: Folder) -> dict[str, Path]:
    """Return where each source lies that an unfinished run needs, by its name under `from/`."""
    if not sweep.sources:
        return {}
    history = History(folder)
    unfinished = (run for run in sweep.runs if history.state(run) not in (State.DONE, State.PRUNED))
    names = {name for run in unfinished for name in run.sources or ()}
    return {name: Path(path) for name, path in sweep.sources.items() if name in names}


def copy_in(folder: Folder, sweep: Sweep) -> None:
    """Copy what is needed and not there yet. A copy, unlike a link, lets no run change the other sweep's results."""
    for name, origin in needed(sweep, folder).items():
        if (copy := folder.sources / name).exists():
            continue
        partial = copy.with_name(f".{copy.name}.{os.urandom(3).hex()}.partial")
        try:
            partial.parent.mkdir(parents=True, exist_ok=True)
            if origin.is_dir():
                shutil.copytree(origin, partial, ignore_dangling_symlinks=True)
            else:
                shutil.copy2(origin, partial)
            partial.rename(copy)
        except OSError as error:
            shutil.rmtree(partial, ignore_errors=True)
            if copy.exists():  # another worker was at it too
                continue
            raise SweeperError(
                f"Cannot copy {shown(origin)} into {shown(folder.sources)}: {error.strerror or error}. "
                "Mend that, and run this again."
            ) from None


def files(folder: Folder, names: Iterable[str]) -> list[str]:
    """Return the files of these copies, by their paths within the sweep folder."""
    copies = [folder.sources / name for name in sorted(names)]
    paths = (path for copy in copies for path in (copy, *copy.rglob("*")) if path.is_file())
    return [path.relative_to(folder.path).as_posix() for path in paths]


def drop(folder: Folder) -> None:
    """Delete the copies. The next start makes those again that it needs."""
    shutil.rmtree(folder.sources, ignore_errors=True)
