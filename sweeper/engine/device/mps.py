"""Runs a GPU's attempts as clients of NVIDIA's MPS, so that their kernels overlap.

Clients share their faults. NVIDIA's manual ("When to Use MPS") sets the rules: a busy client may be killed only
after `terminate_client`; if one dies otherwise, the server and all its clients must be restarted; and a fatal
GPU fault reaches every client, without saying whose it was.
"""

import re
import signal
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import psutil

from sweeper.engine import hardware
from sweeper.engine.device.attempt import RunningAttempt
from sweeper.engine.device.mps_daemon import Daemon
from sweeper.engine.device.warm import Server
from sweeper.engine.messages import Ending
from sweeper.model import Reason
from sweeper.processes import Failed

_VOLTA = (7, 0)
# These are the CUDA runtime's words for the errors that end a context, and for a server that has gone.
_FATAL = re.compile(
    r"illegal (memory access|instruction)|device-side assert|unspecified launch failure|misaligned address"
    r"|hardware stack error|invalid program counter|global/shared address space"
    r"|CUDA_ERROR_(ILLEGAL_|LAUNCH_FAILED|ASSERT|MISALIGNED)"
)
_NOT_SERVED = re.compile(r"\bMPS (client|server)\b|CUDA_ERROR_MPS_|cudaErrorMps")
_UNASKED = (Reason.CRASHED, Reason.OUT_OF_MEMORY, Reason.NODE_LOST)


@dataclass(eq=False)
class _Client:
    attempt: RunningAttempt
    daemon: Daemon
    fault_file: Path  # it appears if the attempt finds its context broken as it exits
    had_company: bool = False
    safe_to_kill: bool = False
    cut_short: Reason | None = None  # why its GPU work was ended before it had returned
    interrupted: bool = False  # its daemon was ended under it

    def before_signal(self, number: int, reason: Reason | None) -> None:
        """Terminate the GPU work of each of its processes that the signal would kill.

        One that catches SIGTERM keeps its GPU, as it may be about to save.
        """
        child = self.attempt.child
        if self.interrupted or self.safe_to_kill or not child or not child.pid:
            return
        with suppress(Failed, psutil.Error):
            first = psutil.Process(child.pid)
            ours = self.daemon.clients() & {one.pid for one in (first, *first.children(recursive=True))}
            doomed = {pid for pid in ours if number == signal.SIGKILL or not _survives(pid, number)}
            if doomed and not self.attempt.progress().returned:
                self.cut_short = reason
            for pid in doomed:
                self.daemon.terminate(pid)
            self.safe_to_kill = doomed == ours

    def died_busy(self, ending: Ending) -> bool:
        """Say whether a signal ended it while it may have had work on the GPU."""
        ended = self.attempt.child and self.attempt.child.exit
        by_shell = ending.reason in _UNASKED and bool(ended and 128 < ended.status < 160)
        return not self.safe_to_kill and (not ended or ended.status < 0 or by_shell)


class Mps:
    """Keeps one GPU's daemon. It is started for the first attempt that wants it, and again after a fault."""

    def __init__(
        self, gpu: hardware.Device | None, warm: Server, env: Mapping[str, str], folder: Path, host: str
    ) -> None:
        self._gpu, self._warm, self._env, self._folder, self._host = gpu, warm, env, folder, host
        self._daemon: Daemon | None = None
        self._clients: list[_Client] = []
        self._refusal = ""
        self._holds_gpu = False  # the GPU admits one process, which is now MPS's server
        self._lock = threading.Lock()

    def run(self, attempt: RunningAttempt, watch: Callable[[dict[str, str]], Ending]) -> Ending:
        """Call `watch`, which runs the attempt with some more variables, under MPS if that is wanted and works."""
        wanted = attempt.assignment.mps or (self._holds_gpu and len(attempt.assignment.gpus) == 1)
        if not wanted or not (client := self._admit(attempt)):
            return watch({})
        try:
            ending = watch(client.daemon.variables | {"SWEEPER_MPS_FAULT_FILE": str(client.fault_file)})
        finally:
            with self._lock:
                self._clients.remove(client)
        with self._lock:
            return self._judge(client, ending)

    def end(self) -> None:
        """End the daemon, and any attempts that still use it."""
        with self._lock:
            self._end()

    def _admit(self, attempt: RunningAttempt) -> _Client | None:
        with self._lock:
            if self._daemon and (health := self._health(self._daemon)) != "sound":
                self._end(after_fault=health == "fault")
            if not self._daemon and not self._refusal:
                self._start()
            if not self._daemon:
                attempt.warning = self._refusal
                return None
            self._clients.append(
                client := _Client(attempt, self._daemon, Path(f"{attempt.context.stop_file}.fault"))
            )
            for one in self._clients if len(self._clients) > 1 else ():
                one.had_company = True
            attempt.sharing_mode, attempt.before_signal = "mps", client.before_signal
            return client

    def _start(self) -> None:
        gpu = self._gpu
        try:
            if not gpu or not gpu.uuid or (gpu.capability or _VOLTA) < _VOLTA:
                raise Failed("it needs an NVIDIA GPU of compute capability 7.0 or more")
            if not hardware.has_mps(self._env):
                raise Failed(f"{hardware.MPS_CONTROL}, which comes with NVIDIA's driver, is not on PATH")
            self._daemon = Daemon(gpu.uuid, self._warm, self._env, self._folder)
            self._daemon.probe()
            self._holds_gpu = gpu.exclusive
        except (Failed, OSError) as error:
            self._end()
            self._refusal = f"MPS does not work on {self._host}: {error}. Runs take turns on the GPU instead."

    def _end(self, after_fault: bool = False) -> None:
        for client in self._clients:
            # It may not save, as what it holds on the GPU can no longer be trusted.
            if not client.interrupted and (after_fault or not client.attempt.progress().returned):
                client.cut_short = client.cut_short or Reason.NODE_LOST
            client.interrupted = True
            client.attempt.stop(Reason.NODE_LOST, 0)
        if daemon := self._daemon:
            self._daemon = None
            daemon.end()

    @staticmethod
    def _health(daemon: Daemon) -> Literal["sound", "fault", "gone"]:
        try:
            return "fault" if daemon.has_fault() else "sound"
        except Failed:
            return "gone"

    def _judge(self, client: _Client, ending: Ending) -> Ending:
        """Restart the daemon if this ending calls for it, and clear a run that may have died of another's fault."""
        health = "gone" if client.interrupted else self._health(client.daemon)
        said = f"{ending.message}\n{ending.output}" if ending.reason is Reason.CRASHED else ""
        fatal = health == "fault" or client.fault_file.exists() or bool(_FATAL.search(said))
        client.fault_file.unlink(missing_ok=True)
        died_busy = client.died_busy(ending)
        if client.daemon is self._daemon and (health != "sound" or fatal or died_busy):
            self._end(after_fault=fatal)
        # Code that catches the error may return as if it had finished.
        if ending.reason is Reason.DONE and (client.cut_short or (fatal and client.had_company)):
            ending = replace(ending, reason=client.cut_short or Reason.NODE_LOST)
        not_its_own = health == "gone" or (fatal and client.had_company) or bool(_NOT_SERVED.search(said))
        if not_its_own and ending.reason in _UNASKED:
            return replace(ending, reason=Reason.NODE_LOST, leaves_mps=True)
        return replace(ending, leaves_mps=fatal or died_busy)


def _survives(pid: int, number: int) -> bool:
    """Say whether a process catches or ignores a signal."""
    with suppress(OSError):
        masks = re.findall(r"^Sig(?:Cgt|Ign):\s*(\w+)", Path(f"/proc/{pid}/status").read_text(), re.MULTILINE)
        return any(int(mask, 16) >> (number - 1) & 1 for mask in masks)
    return False
