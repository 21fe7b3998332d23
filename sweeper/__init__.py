"""What training code and notebooks may call. All of it is optional, and works in a plain script."""

from __future__ import annotations

from sweeper.errors import SweeperError

TYPE_CHECKING = False  # `sweeper --help` imports this file, and `typing` is not free
if TYPE_CHECKING:
    import os
    from collections.abc import Iterator, Mapping, Sequence
    from pathlib import Path

    from sweeper.report.loaded import Loaded

__all__ = ["SweeperError", "load", "log", "run", "run_dir", "steps"]


def steps(n: int, /, **state: object) -> Iterator[int]:
    """Yield 0..n-1, saving `state` between steps. A resumed run starts at its first unfinished step.

    State is anything with `state_dict` and `load_state_dict`, a dict or list, a tensor or array, or a random
    generator. All of it is restored in place, at any depth. The global generators are saved too. Without state,
    a run restarts at 0.

    With `sweeper.stack`, each state is a list with an item for each member, or a dict of arrays whose first axis
    is the member.
    """
    from sweeper.trial.loop import steps

    return steps(n, state)


def log(values: Mapping[str, object] | None = None, /, **named: object) -> None:
    """Record metrics at the current step. Outside `steps`, each call is the next step.

    With `sweeper.stack`, each metric has a value for each member.
    """
    from sweeper.trial import recorder

    recorder.log({**(values or {}), **named})


def run_dir(member: int | None = None) -> Path:
    """The folder for this run's own files, or for those of a stack's member. It is kept with the results."""
    from sweeper.trial import recorder

    return recorder.run_dir(member)


def load(folder: str | os.PathLike[str], all: bool = False) -> Loaded:
    """Read a sweep's results, by folder or name. `all` adds the points that have left the grid."""
    from sweeper.report.loaded import Loaded
    from sweeper.store.results import Results

    return Loaded(Results.open(folder, all))


def run(
    config: str | os.PathLike[str],
    /,
    *overrides: str,
    top: int | None = None,
    from_sweep: str | os.PathLike[str] | None = None,
    entry: str | None = None,
    count: int | None = None,
    jobs: int | None = None,
    dir: str | os.PathLike[str] | None = None,
    rehearse: bool = False,
    retry_failed: bool = False,
    cloud: bool = False,
    slurm: bool = False,
    hosts: str | Sequence[str] | None = None,
    quiet: bool = False,
) -> Loaded:
    """Do what `sweeper run` does, print its progress, and return what `load` does. The keywords are its flags.

    It runs on this machine whatever the config says, unless you pass `slurm=True`, `hosts=["lab1", "lab2:0,1"]` or
    `cloud=True`. Only the last rents, and it agrees to spend up to `sweeper.cloud.budget_usd`.

    An interrupt saves and stops the runs, and then raises KeyboardInterrupt. On Slurm and on hosts they go on, and the
    same call watches them again. Bad input, a sweep that cannot finish and one whose runs all fail raise a
    SweeperError.
    """
    from sweeper.app import notebook

    options = {
        "--top": top,
        "--from": from_sweep,
        "--entry": entry,
        "--count": count,
        "--jobs": jobs,
        "--dir": dir,
        "--rehearse": bool(rehearse),
        "--retry-failed": bool(retry_failed),
    }
    return load(notebook.run(config, overrides, options, notebook.place(cloud, slurm, hosts), quiet).path)
