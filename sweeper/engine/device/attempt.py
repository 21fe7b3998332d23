"""Watches one attempt's process from its actor: measures it, stops it on request, and says why it ended."""

import os
import selectors
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil

from sweeper import process_tree
from sweeper.engine import hardware
from sweeper.engine.device.endings import Verdict, judge, usage_of
from sweeper.engine.device.warm import Child
from sweeper.engine.messages import Activity, Assignment, Ending, Status
from sweeper.metrics.printed import COLOUR
from sweeper.metrics.readers import Readers
from sweeper.model import Reason, SharingMode
from sweeper.store.attempt_context import AttemptContext
from sweeper.store.jsonl import Appender
from sweeper.store.placeholders import Redactor
from sweeper.store.series.adding import MetricSettings
from sweeper.store.series.curves import Logs, Progress

# This is what a process holds on a GPU besides its allocator's blocks, estimated at 0.3 to 0.6 GiB.
_CUDA_CONTEXT_BYTES = 600 << 20
_TAIL_BYTES = 16_384
_TRICKLE_BYTES, _GATHER_S = 2048, 0.02  # so the pipe has room for what comes meanwhile
_PRINT_S = 0.3
HUNG = (
    "hung, with no output, metric or work. Its log shows where. If it is meant to wait, set sweeper.timeout"
)
EXIT_S = 300.0  # for a run that has returned: a thread that it left behind may never end


class Output:
    """Writes a process's output to the log file of each of its attempts, with secrets hidden."""

    def __init__(self, paths: Sequence[Path], redactor: Redactor) -> None:
        self._files = [open(path, "ab", buffering=0) for path in paths]  # noqa: SIM115  (closed by `close`)
        self.redactor = redactor
        self._tail, self.size = b"", 0
        self.error: OSError | None = None

    def write(self, chunk: bytes) -> None:
        data = self.redactor.stream(chunk)
        self._tail, self.size = (self._tail + data)[-_TAIL_BYTES:], self.size + len(chunk)
        try:
            for file in self._files:
                left = data
                while left:
                    left = left[file.write(left) :]
        except OSError as error:
            self.error = error

    def close(self) -> None:
        self.write(b"")
        for file in self._files:
            file.close()

    @property
    def tail(self) -> str:
        return self._tail.decode(errors="replace")

    @property
    def last_line(self) -> str:
        """Return the last line that has any text, or the latest drawing of a progress bar."""
        return (COLOUR.sub("", self.tail).strip().splitlines() or [""])[-1].strip()[:200]


class RunningAttempt:
    def __init__(
        self,
        assignment: Assignment,
        context: AttemptContext,
        output: Output,
        reading: MetricSettings | None = None,
    ) -> None:
        """Without `reading`, only what the run logs or returns is read."""
        self.assignment, self.context, self._output = assignment, context, output
        self.child: Child | None = None
        self.family: list[psutil.Process] = []
        self.gpu_uses: list[float] = []
        self.sharing_mode: SharingMode = "time"
        self.warning = ""
        self.before_signal: Callable[[int, Reason | None], None] = lambda number, reason: None
        self._logs, self._progress = Logs(context.attempt, reading or MetricSettings()), Progress()
        self._readers = reading and Readers(context, reading, assignment.run.config, output.redactor.finds)
        self._lock = threading.Lock()
        self._asked: Reason | None = None
        self._kill_at = float("inf")
        self._stop_sent = self._signalled = self._trickles = False
        # Only the last few counts are kept, because a kill long ago has nothing to do with this ending.
        self._oom_kills = deque([hardware.oom_kills()], maxlen=30)
        self._gpu_bytes = self._peak_gpu_bytes = self._host_bytes = self._peak_host_bytes = 0
        self._cpu_seconds, self._io_bytes = 0.0, 0

    def stop_run(self, run_id: str, reason: Reason, grace_s: float) -> None:
        self.stop(reason, grace_s)

    def statuses(self) -> dict[str, Status]:
        """Return the status of each run that the process trains, by id."""
        return {self.assignment.run.id: self.status()}

    def for_each_run(self, ending: Ending) -> Ending:
        """Return the process's ending as that of its runs."""
        return ending

    def stop(self, reason: Reason, grace_s: float) -> None:
        self._asked = self._asked or reason
        self._kill_at = min(self._kill_at, time.monotonic() + grace_s)

    def watch(self, child: Child, grace_s: float) -> Ending:
        """Block until the attempt's process has ended."""
        self.child = child
        began, open_pipe = None, [child.output]
        while not child.over:
            if self._trickles:  # waking for each line would cost more than reading it
                self._trickles = False
                _readable([child.reply.fileno()], _GATHER_S)
            ready = _readable([child.reply.fileno(), *open_pipe], 0.1)
            if child.output in ready and not self._copy_output(child):
                open_pipe = []
            if child.reply.fileno() in ready:
                child.receive()
            if child.pid and not child.over:
                began = began or time.monotonic()
                limit = sum(one.run.timeout_s or 0 for one in self.assignment.members)
                if limit and time.monotonic() - began > limit:
                    self.stop(Reason.TIMEOUT, grace_s)
                self._read(lambda readers: readers.poll(self.family))
                if self._output.error:
                    self.stop(Reason.DISK_FULL, grace_s)
                if self._progress.returned:
                    self._kill_at = min(self._kill_at, time.monotonic() + EXIT_S)
                if self._asked or time.monotonic() >= self._kill_at:
                    self._ask_to_stop(child)
        if child.exit is None:
            self._kill_family(child)
        while open_pipe and _readable(open_pipe, 0) and self._copy_output(child):
            pass
        child.close()
        self._output.close()
        self._read(lambda readers: readers.close(finished=bool(child.exit and child.exit.status == 0)))
        ending = self._ending(child)
        self.record()
        return ending

    def record(self) -> None:
        """Write down where the ended attempt's metrics came from."""
        self._read(lambda readers: readers.record(self._progress))

    def _read(self, action: Callable[[Readers], None]) -> None:
        try:
            if self._readers:
                action(self._readers)
        except OSError as error:
            self._output.error = error

    def _copy_output(self, child: Child) -> bool:
        if chunk := os.read(child.output, 1 << 16):
            self._output.write(chunk)
        self._trickles = 0 < len(chunk) < _TRICKLE_BYTES
        return bool(chunk)

    def _ask_to_stop(self, child: Child) -> None:
        """Ask a run that can save to do so, and send any other SIGTERM. Send SIGKILL once the grace is over."""
        if time.monotonic() >= self._kill_at:
            self._signalled = True
            self.before_signal(signal.SIGKILL, self._asked)
            child.signal(signal.SIGKILL)
        elif not self._stop_sent:
            self._stop_sent = True
            if self._asked is Reason.TIMEOUT:  # trial/site/sitecustomize.py has each Python print its stacks
                for process in self.family:
                    with suppress(psutil.Error):
                        process.send_signal(signal.SIGURG)
                time.sleep(_PRINT_S)
            self._signalled = not (self.progress().resumable and _touch(self.context.stop_file))
            if self._signalled:
                _touch(f"{self.context.stop_file}.signalled")
                self.before_signal(signal.SIGTERM, self._asked)
                child.signal(signal.SIGTERM)

    def _kill_family(self, child: Child) -> None:
        child.signal(signal.SIGKILL)
        process_tree.kill(self.family)

    def progress(self) -> Progress:
        with self._lock:
            self._progress = self._logs.progress()
            if self._readers:
                self._readers.learn(self._logs.names)
            return self._progress

    def measure_host(self, family: list[psutil.Process]) -> None:
        self.family, host_bytes, cpu_seconds, io_bytes = family, 0, 0.0, 0
        for process in family:
            with suppress(psutil.Error, AttributeError):  # macOS does not count a process's I/O
                cpu_seconds += sum(process.cpu_times()[:4])
                # Forks share most of their pages: count each page once, where the system can.
                memory = process.memory_full_info() if psutil.LINUX else process.memory_info()
                host_bytes += getattr(memory, "pss", memory.rss)
                counters = process.io_counters()
                io_bytes += counters.read_chars + counters.write_chars
        self._host_bytes, self._peak_host_bytes = host_bytes, max(host_bytes, self._peak_host_bytes)
        self._cpu_seconds, self._io_bytes = max(cpu_seconds, self._cpu_seconds), io_bytes
        if family:
            self._oom_kills.append(hardware.oom_kills())

    def own_gpu_bytes(self, by_pid: dict[int, int]) -> int:
        """Return the attempt's GPU memory as the driver reports it, or else as torch does. It is 0 if unknown."""
        reported = self.progress().gpu_bytes
        held = sum(by_pid.get(process.pid, 0) for process in self.family)
        return held or (reported and reported + _CUDA_CONTEXT_BYTES)

    def measure_gpu(self, gpu_bytes: int) -> None:
        self._gpu_bytes, self._peak_gpu_bytes = gpu_bytes, max(gpu_bytes, self._peak_gpu_bytes)

    def status(self) -> Status:
        return self._status(self.assignment.name, self.progress())

    def _status(self, name: str, progress: Progress) -> Status:
        reported = progress.peak_gpu_bytes and progress.peak_gpu_bytes + _CUDA_CONTEXT_BYTES
        usage = replace(
            usage_of(progress),
            gpu_bytes=self._gpu_bytes,
            peak_gpu_bytes=max(self._peak_gpu_bytes, reported),
            host_bytes=self._host_bytes,
            peak_host_bytes=self._peak_host_bytes,
            cpu_seconds=self._cpu_seconds,
            sharing_mode=self.sharing_mode,
        )
        return Status(
            name, usage, progress.step, progress.latest, self.warning, self._output.size, self._io_bytes
        )

    def activity(self) -> Activity:
        output = self._output
        return Activity(
            output.last_line, output.size, self._io_bytes, self._peak_host_bytes, self._cpu_seconds
        )

    def _ending(self, child: Child) -> Ending:
        status = child.exit.status if child.exit else None
        if child.exit:
            self._cpu_seconds = max(self._cpu_seconds, child.exit.cpu_seconds)
            self._peak_host_bytes = self._peak_host_bytes or child.exit.peak_bytes
        for path in (self.context.stop_file, f"{self.context.stop_file}.signalled"):
            Path(path).unlink(missing_ok=True)
        try:
            # A command cannot say that it has finished. One that we signalled may exit with 0 halfway.
            if (
                self.assignment.run.argv
                and status == 0
                and not self._signalled
                and not self.progress().stopped
            ):
                log = Appender(self.context.attempt.metrics)
                log.append({"t": self.context.elapsed(), "returned": {}}, durable=True)
                log.close()
            kills = hardware.oom_kills()
            oom_kill = None if kills is None else kills != self._oom_kills[0]
            verdict = judge(status, self.progress(), self._asked, self._output.tail, oom_kill)
        except OSError as error:
            verdict = Verdict(Reason.DISK_FULL, str(error))
        if verdict.reason is Reason.TIMEOUT:
            limit = self.assignment.run.timeout_s
            verdict = replace(verdict, message=f"ran past sweeper.timeout ({limit:g}s)" if limit else HUNG)
        return Ending(
            verdict.reason,
            self.status(),
            verdict.message,
            "" if verdict.reason is Reason.DONE else self._output.tail,
            verdict.host_memory,
            self.progress().saved_at,
            sum(self.gpu_uses) / len(self.gpu_uses) if self.gpu_uses else None,
        )


def _readable(descriptors: list[int], seconds: float) -> list[int]:
    """Return the descriptors that can be read. Plain `select` would fail on one above 1023."""
    with selectors.DefaultSelector() as selector:
        for descriptor in descriptors:
            selector.register(descriptor, selectors.EVENT_READ)
        return [key.fd for key, _ in selector.select(seconds)]


def _touch(path: str) -> bool:
    try:
        Path(path).touch()
    except OSError:
        return False
    return True
