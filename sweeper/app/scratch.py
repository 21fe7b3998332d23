"""Sets up one run on this machine, in a sweep folder that is thrown away. `debug` and `check` start from it."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from sweeper import tracking
from sweeper.engine import hardware
from sweeper.engine.messages import Assignment, Setup
from sweeper.model import Run, Sweep
from sweeper.store import grids, sources
from sweeper.store.folder import Folder
from sweeper.worker.session import machine_setup


@dataclass(frozen=True)
class Scratch:
    folder: Folder
    setup: Setup
    assignment: Assignment  # of the run's first attempt


@contextmanager
def scratch(sweep: Sweep, run: Run, say: Callable[[str], None], apple: bool = False) -> Iterator[Scratch]:
    """Yield a sweep of this run alone, with today's code and this machine's first GPUs."""
    gpus = [hardware.APPLE] if apple else hardware.visible_gpus() if sweep.takes_gpus else []
    gpus = gpus[: 1 if run.gpus is None else run.gpus]
    if (run.gpus or 0) > len(gpus):
        gets = f"gets {len(gpus)}" if gpus else "there is none. Trying the CPU"
        say(f"It asks for {run.gpus} of this machine's GPUs, and {gets}.")
    if missing := [name for name in sweep.secrets if name not in os.environ]:
        say(f"{', '.join(missing)} is not set here, and `sweeper run` will need it.")
    # One run gains nothing from a warm server.
    settings = sweep.settings.model_copy(update={"fork": False, "env": run.variables})
    alone = replace(sweep, runs=(run,), settings=settings)
    with tempfile.TemporaryDirectory(prefix="sweeper-scratch-", ignore_cleanup_errors=True) as private:
        folder = Folder(Path(private, "sweep"))
        folder.create()
        grids.save(folder, alone)
        sources.copy_in(folder, alone)
        setup = machine_setup(alone, folder, dict(os.environ), Path(private), apple)
        env, threads = tracking.run_environment(folder, sweep, run), max(1, int(hardware.cores()))
        yield Scratch(folder, setup, Assignment(run, "1", [], gpus, threads, env, sweep=sweep.name))
