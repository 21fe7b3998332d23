"""Starts an actor's warm server (`trial/fork_server.py`), and asks it for processes."""

import json
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from sweeper import programs

# MKL and OpenBLAS follow the first. Their own variables would outrank the value that a program gives it.
THREAD_VARIABLES = ("OMP_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")
_OUTRANKING = {"MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"}


@dataclass(frozen=True)
class Exit:
    status: int  # negative for a signal
    cpu_seconds: float
    peak_bytes: int


class Child:
    """Refers to a process that has been asked for. Its `pid` is known once the server has warmed up and forked."""

    def __init__(self, reply: socket.socket, output: int) -> None:
        self.reply, self.output = reply, output
        self.pid: int | None = None
        self.exit: Exit | None = None  # stays None if the server died
        self.over = False
        self._received = b""

    def receive(self) -> None:
        try:
            data = self.reply.recv(256)
        except OSError:
            data = b""
        self._received += data
        lines = self._received.split(b"\n")[:-1]
        if lines:
            self.pid = int(lines[0])
        if len(lines) > 1:
            self.exit = Exit(*json.loads(lines[1]))
        self.over = not data or self.exit is not None

    def signal(self, number: int) -> None:
        if self.pid:
            with suppress(ProcessLookupError, PermissionError):
                try:
                    os.killpg(self.pid, number)
                except ProcessLookupError:
                    if not self.over:
                        os.kill(self.pid, number)  # it has not made its group yet

    def close(self) -> None:
        self.reply.close()
        os.close(self.output)


class Server:
    def __init__(self, preload: Sequence[str], env: Mapping[str, str], python: str = sys.executable) -> None:
        self._preload, self._python = preload, python
        one_thread = dict.fromkeys((*THREAD_VARIABLES, *(_OUTRANKING & env.keys())), "1")
        self._env = {**env, **one_thread, "PYTHONUNBUFFERED": "1"}
        self._env["OBJC_DISABLE_INITIALIZE_FORK_SAFETY"] = "YES"  # macOS would abort a fork that uses ObjC
        self._env["PYTHONPATH"] = programs.with_site(env.get("PYTHONPATH"))
        self._env.pop("SWEEPER_GPUS", None)  # that of a run which has started this sweep
        self._lock = threading.Lock()
        self._start()

    def _start(self) -> None:
        self._control, theirs = socket.socketpair()
        with theirs:
            # It gets its own session, so that it is still there to clean up when Ray kills the actor's group.
            self._process = subprocess.Popen(
                programs.command_in(self._python, "fork-server", theirs.fileno(), *self._preload),
                pass_fds=[theirs.fileno()],
                env=self._env,
                stdin=subprocess.DEVNULL,
                start_new_session=True,
            )

    def spawn(self, env: Mapping[str, str], cwd: str, argv: Sequence[str] | None) -> Child:
        """Run `argv`, or without one the entry that `env` describes."""
        if "CUDA_VISIBLE_DEVICES" in env:
            env = {**env, "SWEEPER_GPUS": env["CUDA_VISIBLE_DEVICES"]}  # for trial/devices.py
        mine, theirs = socket.socketpair()
        output, into = os.pipe()
        with self._lock, theirs:
            try:
                if not self._hand_over([theirs.fileno(), into]):
                    self._control.close()
                    self._process.wait()
                    self._start()
                    self._hand_over([theirs.fileno(), into])
            finally:
                os.close(into)
        with suppress(OSError):  # a dead server shows when the reply is read
            mine.sendall(json.dumps({"env": env, "cwd": cwd, "argv": argv}).encode() + b"\n")
        return Child(mine, output)

    def _hand_over(self, descriptors: list[int]) -> bool:
        """Send the descriptors and wait for the receipt. macOS can lose one that is closed on its way."""
        try:
            socket.send_fds(self._control, [b"."], descriptors)
            return bool(self._control.recv(1))
        except OSError:
            return False
