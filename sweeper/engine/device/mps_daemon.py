"""Starts, probes and ends a private MPS daemon for one GPU, through `nvidia-cuda-mps-control`.

The daemon runs in the foreground, as a child of the warm server. So it ends with the actor as an attempt does,
with all its descendants, however the actor ends.
"""

import os
import selectors
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from sweeper import processes, programs
from sweeper.engine.device.warm import Server
from sweeper.engine.hardware import MPS_CONTROL
from sweeper.engine.ray.cluster import temp_dir
from sweeper.processes import Failed

_ANSWER_S = 8.0
_START_S = 60.0  # without NVIDIA's persistence daemon, a GPU is slow to wake
_QUIT_S = 2
_LONGEST_PARENT = 64  # a socket's whole path may have 107 bytes


class Daemon:
    """Refers to a running daemon. Each method that asks it something raises `Failed` if it does not answer."""

    def __init__(self, uuid: str, warm: Server, env: Mapping[str, str], parent: Path) -> None:
        short = len(os.fsencode(parent)) <= _LONGEST_PARENT
        self._folder = Path(tempfile.mkdtemp(prefix="mps-", dir=parent if short else temp_dir()))
        # The daemon renumbers the GPUs that it sees, so only a UUID means the same to it and to its clients.
        self.variables = {
            "CUDA_VISIBLE_DEVICES": uuid,
            "CUDA_MPS_PIPE_DIRECTORY": str(self._folder),
            "CUDA_MPS_LOG_DIRECTORY": str(self._folder),
            "SWEEPER_SHARING": "mps",
        }
        self._env = {**env, **self.variables}
        # Its output goes to a file, because nobody reads the pipe.
        argv = ["/bin/sh", "-c", f"exec {MPS_CONTROL} -f >output.log 2>&1"]
        self._child = warm.spawn(self._env, str(self._folder), argv)
        self._server = ""  # the id of the server's process, which the first client brings up

    def probe(self) -> None:
        """Check that a client is really served and can be terminated. CUDA silently does without MPS otherwise."""
        self._wait_until_it_listens()
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with subprocess.Popen(programs.command("mps-probe"), env=self._env, text=True, **pipes) as client:  # type: ignore[call-overload]
            try:
                if not _is_readable(client.stdout.fileno(), _START_S):
                    raise Failed(f"a test client got no answer within {_START_S:g} s")
                if (said := client.stdout.readline().strip()) != "ready":
                    raise Failed(f"a test client failed: {said or 'it died'}")
                self._server = next(iter(self._ask("get_server_list").split()), "")
                if not self._server or client.pid not in self.clients():
                    raise Failed("its server did not list a test client")
                self.terminate(client.pid)
            finally:
                client.kill()

    def _wait_until_it_listens(self) -> None:
        give_up = time.monotonic() + _START_S
        while not self._has_ended(0.05):
            with suppress(Failed):
                self._ask("get_server_list")
                return
            if time.monotonic() > give_up:
                raise Failed(f"its daemon did not answer within {_START_S:g} s")
        log = self._folder / "output.log"
        said = log.read_text(errors="replace").strip().rpartition("\n")[2] if log.exists() else ""
        raise Failed(f"its daemon ended at once{said and ': '}{said}")

    def _has_ended(self, wait_s: float) -> bool:
        while not self._child.over and _is_readable(self._child.reply.fileno(), wait_s):
            self._child.receive()
        return self._child.over

    def _ask(self, command: str) -> str:
        try:
            return processes.output([MPS_CONTROL], _ANSWER_S, f"{command}\n", env=self._env).strip()
        except OSError as error:
            raise Failed(str(error)) from None

    def clients(self) -> set[int]:
        return {int(word) for word in self._ask(f"get_client_list {self._server}").split() if word.isdigit()}

    def has_fault(self) -> bool:
        """Say whether a client has caused a fatal fault. Older daemons reject the question, which counts as no."""
        if self._server not in self._ask("get_server_list").split():
            raise Failed("its server is gone")
        return "FAULT" in self._ask(f"get_server_status {self._server}").split()

    def terminate(self, pid: int) -> None:
        """End a client's GPU work, after which it is safe to kill."""
        if (said := self._ask(f"terminate_client {self._server} {pid}")) != "0":
            raise Failed(f"terminate_client answered {said!r}")

    def end(self) -> None:
        with suppress(Failed):
            self._ask(f"quit -t {_QUIT_S}")
        if not self._has_ended(0):
            self._child.signal(signal.SIGKILL)
            self._has_ended(_ANSWER_S)
        self._child.close()
        shutil.rmtree(self._folder, ignore_errors=True)


def _is_readable(descriptor: int, seconds: float) -> bool:
    with selectors.DefaultSelector() as selector:
        selector.register(descriptor, selectors.EVENT_READ)
        return bool(selector.select(seconds))
