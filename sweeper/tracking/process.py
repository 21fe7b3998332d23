"""Starts the follower process, reads its messages, and ends it on time.

The follower writes JSON lines: `{"say": TEXT}`, `{"left": RUNS}`, `{"trouble": TEXT, "refused": BOOL}` and
`{"complete": true}`. A line on its input asks it to finish; the end of its input means that we are gone.
"""

import json
import os
import queue
import shutil
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from shlex import quote
from typing import IO, Any

from sweeper import programs
from sweeper.errors import SweeperError, Unfinished
from sweeper.formatting import count
from sweeper.store import grids
from sweeper.store.folder import SWEEPS, Folder
from sweeper.store.journal import History
from sweeper.tracking import account

_SYNC_SILENCE_S = 300  # a sync that gets nowhere for this long is given up
_UNNOTICED_S = 5.0  # a longer wait is explained
_NO_KEY = "no key"


class FollowerProcess:
    """Gives the controller a handle to the follower. Nothing here raises or waits because of W&B."""

    def __init__(self, folder: Folder, mode: str) -> None:
        """`mode` is online, offline or sync, or else says why there is no process: disabled, or no key."""
        self._folder, self._mode = folder, mode
        self._is_missed = mode == _NO_KEY and _is_asked_for(folder)
        self._messages: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._status: dict[str, Any] = {}
        self._last_heard = time.monotonic()
        self._process: subprocess.Popen[bytes] | None = None
        self._scratch: Path | None = None
        self._listener = threading.Thread()

    def messages(self) -> list[str]:
        """Return the messages for the user that have come since the last call."""
        return [self._messages.get() for _ in range(self._messages.qsize())]

    def finish(self, patience_s: float, say: Callable[[str], None] = lambda _: None) -> list[str]:
        """Let it catch up for at most `patience_s`. Returns the last messages, and what is left to send."""
        if self._is_missed or (self._mode == _NO_KEY and _is_used_by_runs(self._folder)):
            self._messages.put(
                f"Nothing was sent to W&B, as there is no key. {account.HOW_TO_LOG_IN}. Then: {self._sync_command}"
            )
        if self._process is None:
            return self.messages()
        assert self._process.stdin
        with suppress(OSError):
            self._process.stdin.write(b"finish\n")
        self._listener.join(min(patience_s, _UNNOTICED_S))
        if self._listener.is_alive() and (left_s := patience_s - _UNNOTICED_S) > 0:
            say(f"The results are saved. Waiting up to {left_s:.0f} s for W&B's client to catch up.")
            self._listener.join(left_s)
        self._end()
        if self._mode == "offline":
            lack = "" if self._status.get("complete") else f", and its files lack {self._lacking}"
            self._messages.put(f"W&B is offline{lack}. To send this sweep: {self._sync_command}")
        elif not self._status.get("complete"):
            self._messages.put(f"W&B still lacks {self._lacking}. To send the rest: {self._sync_command}")
        return self.messages()

    @property
    def _lacking(self) -> str:
        left = self._status.get("left")
        if left is None:
            return "part of this sweep"
        return count(left, "run") if left else "the summary run"

    @property
    def _sync_command(self) -> str:
        path = self._folder.path
        return f"sweeper sync {quote(path.name if path.parent == SWEEPS.absolute() else str(path))}"

    def _start(self) -> None:
        self._scratch = Path(tempfile.mkdtemp(prefix="sweeper-wandb-"))
        self._folder.wandb.mkdir(exist_ok=True)
        with open(self._folder.wandb / "follower.log", "ab") as log:
            self._process = subprocess.Popen(
                programs.command("wandb-follower", self._mode, self._folder.path.absolute()),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                bufsize=0,
                cwd=self._scratch,  # the client reads settings and config defaults from where it runs
                env=account.client_environment(self._scratch),
                start_new_session=True,  # a Ctrl-C is for the controller, which then calls `finish`
            )
        self._listener = threading.Thread(target=self._listen, args=[self._process.stdout], daemon=True)
        self._listener.start()

    def _listen(self, lines: IO[bytes]) -> None:
        with lines:
            for line in lines:
                with suppress(ValueError):  # killed in the middle of a line
                    event = json.loads(line)
                    self._last_heard = time.monotonic()
                    self._status |= event
                    if "say" in event:
                        self._messages.put(event["say"])

    def _end(self) -> None:
        process, self._process = self._process, None
        if process:
            assert process.stdin
            process.kill()  # wandb-core watches its parent, and goes too
            process.wait()
            process.stdin.close()
            self._listener.join(1)
        if self._scratch:
            shutil.rmtree(self._scratch, ignore_errors=True)


def is_online(folder: Folder) -> bool:
    """Say whether the sweep is to be sent to W&B, and there is a key to do it with."""
    wanted = account.wanted_mode(grids.newest(folder)["settings"]["wandb"])
    return wanted in ("auto", "online") and account.api_key() is not None


def _is_asked_for(folder: Folder) -> bool:
    """Say whether the settings, the environment or the folder's past show that the user expects curves in W&B."""
    settings = grids.newest(folder)["settings"]["wandb"]
    is_named = any(settings[key] or os.environ.get(f"WANDB_{key.upper()}") for key in ("project", "entity"))
    return is_named or settings["mode"] == "online" or folder.wandb.exists()


def _is_used_by_runs(folder: Folder) -> bool:
    """Say whether the code of some run has called `wandb.init`."""
    history = History(folder)
    with suppress(OSError, SweeperError):  # the controller reports a folder that is lost or damaged
        history.refresh()
    return any(folder.attempt(one.run_id, one.name).wandb.exists() for one in history.all_attempts())


@contextmanager
def follow(folder: Folder) -> Iterator[FollowerProcess]:
    """Send the folder's runs to W&B as they happen, until `finish` or the end of the block.

    Without a key nothing is started, unless offline files were asked for: `sync` needs only the folder.
    """
    mode = account.wanted_mode(grids.newest(folder)["settings"]["wandb"])
    if mode in ("auto", "online"):
        mode = "online" if is_online(folder) else _NO_KEY
    following = FollowerProcess(folder, mode)
    if following._is_missed:
        following._messages.put(f"W&B is off, as there is no key. {account.HOW_TO_LOG_IN}, for live curves.")
    try:
        try:
            if mode in ("online", "offline"):
                following._start()
        except OSError as error:
            following._messages.put(
                f"W&B is off: {error}. Training goes on. Later: {following._sync_command}"
            )
        yield following
    finally:
        following._end()


def sync(folder: Folder, say: Callable[[str], None]) -> None:
    """Ask W&B what it has of this folder, and send the rest."""
    grids.newest(folder)  # This raises the user's error for a folder that was never started.
    following = FollowerProcess(folder, "sync")
    if account.api_key() is None:
        raise SweeperError(f"There is no W&B key. {account.HOW_TO_LOG_IN}. Then: {following._sync_command}")
    try:
        following._start()
        while following._listener.is_alive() and time.monotonic() - following._last_heard < _SYNC_SILENCE_S:
            following._listener.join(0.2)
            for message in following.messages():
                say(message)
    except OSError as error:
        raise SweeperError(f"Cannot write to {error.filename or folder.wandb}: {error.strerror}.") from None
    finally:
        following._end()
    for message in following.messages():
        say(message)
    status = following._status
    if not status.get("complete"):
        trouble = status.get("trouble", "W&B stopped answering.")
        kind = SweeperError if status.get("refused") else Unfinished
        raise kind(f"{trouble} Nothing is lost. To send the rest: {following._sync_command}")
