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

    Use it in place of `range(n)` in your outer loop, as in
    `steps(cfg.epochs, model=model, optimizer=optimizer)`. It saves every `checkpoint_every`, and when you
    stop the sweep. Without state, a run restarts at 0.

    State is anything with `state_dict` and `load_state_dict`; a dict, list, deque or set; a tensor or array;
    or a `random`, NumPy or torch generator. Containers may also hold numbers, text and objects such as
    dataclasses, so keep counters in a dict. All of it is restored in place, at any depth, and the global
    generators are saved too. What cannot be restored in place, such as an open file or an iterator, is
    refused before the first step.

    - Two checkpoints are kept. A finished run keeps only its last, unless `identity.extend` is set.
    - A resumed loop runs at least once, so the code after it can rely on the loop's variables.
    - Loops may follow one another, and their step numbers carry on. They cannot nest. `break` and `tqdm` are
      fine.
    - Only the first loop with state has checkpoints, so a resume repeats the later ones. Your code may skip a
      stage whose output is in `run_dir`, since loops are told apart by the lines that lead to them.
    - Under `torchrun`, every rank must go through the loop, after `init_process_group`. Rank 0 writes the
      metrics, and each rank resumes with its own state.
    - With `stack`, each state is a list with an item for each member, or a dict of arrays whose first axis is
      the member.
    """
    from sweeper.trial.loop import steps

    return steps(n, state)


def log(values: Mapping[str, object] | None = None, /, **named: object) -> None:
    """Record metrics at the current step, as in `log(loss=0.3)` or `log({"val/loss": 0.3})`.

    A value may be a number, text, a tensor, or an array of up to 10,000 elements. Nested dicts get dotted
    names, and calls within one step merge. Outside `steps`, a logged `step`, `iter` or `epoch` gives the
    step, and otherwise each call is the next one. With `stack`, each metric has a value for each member.

    What the entry returns is recorded too: a dict as final metrics, and a number under `metric.name`, or as
    `result` if there is none or the run logs that name itself. An entry that calls `exit`, even with 0, has
    failed.
    """
    from sweeper.trial import recorder

    recorder.log({**(values or {}), **named})


def run_dir(member: int | None = None) -> Path:
    """Return the folder for this run's own files, or for those of a stack's member. It is kept with the results.

    It is the same for all the run's attempts, on any machine. It is also `$SWEEPER_RUN_DIR`, and
    `${sweeper:run_dir}` in a config. Outside a sweep it is a new folder under `outputs/`.
    """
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

    `config` is a file, or a sweep's name or folder, which stands for what the sweep was last run with.

    It runs on this machine whatever the config says, unless you pass `slurm=True`, `hosts=["lab1", "lab2:0,1"]` or
    `cloud=True`. Only the last rents, and it agrees to spend up to `sweeper.cloud.budget_usd`.

    An interrupt saves and stops the runs, releases a machine that this call rented, and raises KeyboardInterrupt.
    On Slurm and on hosts they go on, and the same call watches them again. Bad input, a sweep that cannot finish
    and one whose runs all fail raise a SweeperError. If only some fail it returns, with those marked `failed`.

    The training code must be in a file. `quiet` hides the progress.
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
