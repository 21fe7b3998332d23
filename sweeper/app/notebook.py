"""Runs a sweep for `sweeper.run`.

The command itself does the work, in a process of its own. So the caller's signal handlers, plotting backend,
Hydra state and imported modules stay as they are, and code that was edited since an earlier call is read afresh.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from sweeper.errors import RunsFailed, SweeperError, Unfinished
from sweeper.model import Outcome, State
from sweeper.store import leases
from sweeper.store.folder import Folder
from sweeper.store.results import Results

_INTERRUPTED = 130
_LAST_LINES = 20
_LOCAL, _CLOUD = "--local", "--cloud"


def place(cloud: object, slurm: object, hosts: object) -> str:
    """Return the flag that says where the sweep runs."""
    for name, value in (("cloud", cloud), ("slurm", slurm)):
        if not isinstance(value, bool):
            raise TypeError(f"{name} is {value!r}, and should be True or False.")
    names: Sequence[Any] = hosts if isinstance(hosts, list | tuple) else [] if hosts is None else [hosts]
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"hosts is {hosts!r}, and should name them, as in hosts=['lab1', 'lab2:0,1'].")
    flags = {_CLOUD: cloud, "--slurm": slurm, f"--hosts={','.join(names)}": hosts is not None}
    first, *others = [flag for flag, is_given in flags.items() if is_given] or [_LOCAL]
    if others:
        raise SweeperError("Give sweeper.run only one of cloud=True, slurm=True and hosts=.")
    return first


def run(
    config: str | os.PathLike[str],
    overrides: Sequence[str],
    options: Mapping[str, Any],
    where: str,
    quiet: bool,
) -> Folder:
    """Run the sweep to its end, and return its folder. `options` are the command's, and `where` is from `place`."""
    _check(config, overrides)
    cloud = where == _CLOUD
    flags = [
        flag if value is True else f"{flag}={os.fspath(value) if isinstance(value, os.PathLike) else value}"
        for flag, value in options.items()
        if value is not None and value is not False
    ]
    flags += [where, "--yes"] if cloud else [where]
    named = os.fspath(config)
    billing = {lease.id for lease in leases.open_of_user()}
    command = _Command(["run", f"./{named}" if named.startswith("-") else named, *overrides, *flags], quiet)
    command.forwards = range(1, 2 if cloud else sys.maxsize)  # a second could keep it from naming its folder
    status, document = command.finish("--json")
    folder = document.get("dir") and Folder(Path(document["dir"]))
    if command.interrupts or status == _INTERRUPTED:
        # The command leaves a rented machine working. Nobody may be watching a notebook's.
        if cloud and folder and any(lease.id not in billing for lease in leases.unsettled(folder)):
            _Command(["stop", str(folder.path)], quiet=False).finish()
        if quiet and where not in (_LOCAL, _CLOUD):
            print(command.last_lines, end="")  # they say what goes on, and how to stop it
        if command.interrupts:
            raise KeyboardInterrupt
    if "error" in document:
        raise (Unfinished if status == Unfinished.exit_status else SweeperError)(document["error"])
    if not isinstance(folder, Folder):
        raise RuntimeError(f"sweeper ended unexpectedly, with status {status}:\n{command.last_lines}")
    raise_unless_usable(Results(folder), status)
    return folder


def _check(config: object, overrides: Sequence[object]) -> None:
    if not isinstance(config, str | os.PathLike):
        raise TypeError(
            f"sweeper.run needs a config's path or a sweep's name, not a {type(config).__name__}."
        )
    for one in overrides:
        if not isinstance(one, str):
            raise TypeError(
                f"Each override is an argument of its own, such as 'lr=0.1,0.01', and not {one!r}."
            )
        if one.startswith("-"):
            raise SweeperError(
                f"{one} is not an override. Options are keywords, as in sweeper.run(config, top=3)."
            )
    if "SWEEPER_RUN_DIR" in os.environ:
        raise SweeperError(
            "sweeper.run was called from within one of a sweep's runs. In a file that the runs import, put the "
            'call under if __name__ == "__main__":'
        )


def raise_unless_usable(results: Results, status: int) -> None:
    """Raise if the sweep is unfinished, has halted or has no finished run. `status` is the command's."""
    session, name = results.session, results.folder.name
    failed = [run for run in results.runs if run.state is State.FAILED]
    if status == 1 and failed:
        is_halted = session is not None and session.outcome is Outcome.HALTED and results.state != "finished"
        if is_halted or not any(run.state is State.DONE for run in results.runs):
            raise RunsFailed(
                f"{name} has no usable result: run {failed[0].label} failed: {failed[0].attempts[-1].message}\n"
                f"Log: sweeper logs {name} {failed[0].id}\nMend that, then call this with retry_failed=True."
            )
    elif status:
        why = f" {session.message}" if session and session.message else ""
        raise Unfinished(f"{name} is not finished.{why} The same call resumes it.")


class _Command:
    """Runs one `sweeper` command, shows what it says, and passes interrupts on to it."""

    def __init__(self, words: list[str], quiet: bool) -> None:
        self._words, self._quiet = words, quiet
        self._said: list[str] = []
        self.interrupts = 0
        self.forwards = range(2, sys.maxsize)  # which interrupts are passed on, counting from 1

    @property
    def last_lines(self) -> str:
        return "".join(self._said)

    def finish(self, *flags: str) -> tuple[int, dict[str, Any]]:
        """Return the exit status, and with `--json` the document."""
        with tempfile.TemporaryFile() as document:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "sweeper", *self._words, *flags],
                stdin=subprocess.DEVNULL,
                stdout=document if flags else subprocess.PIPE,
                stderr=subprocess.PIPE if flags else subprocess.STDOUT,
                env=os.environ | {"PYTHONIOENCODING": "utf-8", "PYTHONUNBUFFERED": "1", "NO_COLOR": "1"},
                encoding="utf-8",
                errors="replace",
                start_new_session=True,  # or a terminal's Ctrl-C would reach it twice, which means "at once"
            )
            said = process.stderr or process.stdout
            assert said
            with said:
                self._follow(process, said)
            document.seek(0)
            try:
                return process.returncode, json.load(document)
            except ValueError:
                return process.returncode, {}

    def _follow(self, process: "subprocess.Popen[str]", said: IO[str]) -> None:
        while process.returncode is None:
            try:
                for line in said:
                    self._said = [*self._said[1 - _LAST_LINES :], line]
                    if not self._quiet:
                        print(line, end="", flush=True)
                process.wait()
            except KeyboardInterrupt:
                self.interrupts += 1
                if self.interrupts in self.forwards:
                    process.send_signal(signal.SIGINT)
            except BaseException:  # as when the caller's own signal handler exits
                process.send_signal(signal.SIGINT)
                raise
