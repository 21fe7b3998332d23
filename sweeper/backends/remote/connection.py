"""Reaches a launched lease's machines by SSH."""

import io
import shlex
import socket
import subprocess
import tarfile
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import PurePosixPath

from sweeper import processes
from sweeper.backends.remote import node_paths
from sweeper.store.folder import Folder
from sweeper.store.remote.job import RemoteJob
from sweeper.sync.stream import Receiver
from sweeper.waiting import wait_until

_MARK = "<sweeper>"  # a login script may print before the command does
_TIMEOUT_S = 60


class Unreachable(Exception):
    pass


@dataclass(frozen=True)
class Remote:
    ssh: list[str]  # the command, up to the host
    hosts: list[str]  # the head first
    lease_id: str

    def _on_ours(self, script: str) -> str:
        """Make a script run only on this lease's machine. Another of the user's may have its address by now."""
        return f"cd && test -e {node_paths.mark(self.lease_id)} && {script}"

    def run(self, script: str, machine: int = 0) -> str:
        argv = [*self.ssh, self.hosts[machine], self._on_ours(f"echo {shlex.quote(_MARK)} && {script}")]
        try:
            return processes.output(argv, _TIMEOUT_S).partition(f"{_MARK}\n")[2]
        except processes.Failed as error:
            silent = not (error.stderr.strip() or error.timed_out)
            raise Unreachable("another machine has its address" if silent else str(error)) from None

    def read(self, path: str, machine: int = 0) -> str:
        """Return a file's text, which is empty if there is no such file."""
        return self.run(f"{{ cat {shlex.quote(path)} 2>/dev/null || true; }}", machine)

    def clock_error_s(self) -> float:
        """Return the least by which its clock differs from ours."""
        before, there = time.time(), float(self.run("date +%s"))
        return max(0.0, there - time.time(), before - there - 1)

    def ask_to_stop(self) -> None:
        self.run(f"touch {node_paths.STOP}")

    def send(self, folder: Folder, before: Iterable[str], name: str, content: bytes) -> None:
        """Copy the files `before` into the machine's sweep folder, and then swap in a new one, which appears whole."""
        partial = PurePosixPath(name).with_name(f".{PurePosixPath(name).name}.partial")
        entry = tarfile.TarInfo(str(partial))
        entry.size, entry.mtime = len(content), int(time.time())
        script = f"cd {node_paths.SWEEP} && tar xf - && mv {shlex.quote(entry.name)} {shlex.quote(name)}"
        with self._open([self.hosts[0], self._on_ours(script)]) as process:
            assert process.stdin
            with (
                suppress(BrokenPipeError),
                process.stdin,
                tarfile.open(fileobj=process.stdin, mode="w|", dereference=True) as tar,
            ):
                for one in before:
                    tar.add(folder.path / one, one)
                tar.addfile(entry, io.BytesIO(content))
            with suppress(subprocess.TimeoutExpired):
                process.wait(_TIMEOUT_S)
            if process.returncode != 0:
                raise Unreachable("it did not take the file")

    @contextmanager
    def mirror(self, lease: RemoteJob) -> Iterator[Receiver]:
        """Open the mirror's connection. Raises EOFError when the connection is lost or the machine is not set up."""
        with self._open([self.hosts[0], self._on_ours(self._start_mirror())]) as process:
            assert process.stdin and process.stdout
            yield Receiver(lease.folder, process.stdin, process.stdout)

    def _start_mirror(self) -> str:
        return (
            f"exec {node_paths.PYTHON} -P -m sweeper.programs node-mirror {node_paths.SWEEP} {self.lease_id}"
        )

    @contextmanager
    def tunnel(self, here: int, there: int) -> Iterator["subprocess.Popen[bytes]"]:
        """Forward a port of this computer's loopback to one of the head's. It closes however we end."""
        forward = ["-o", "ExitOnForwardFailure=yes", "-L", f"127.0.0.1:{here}:127.0.0.1:{there}"]
        with self._open([*forward, self.hosts[0], "cat"]) as process:
            wait_until(lambda: _listens(here) or process.poll() is not None)
            if process.poll() is not None:
                raise Unreachable("the tunnel did not open")
            yield process

    @contextmanager
    def _open(self, words: list[str]) -> Iterator["subprocess.Popen[bytes]"]:
        pipe = subprocess.PIPE
        argv = [*self.ssh, *words]
        process = subprocess.Popen(
            argv, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, start_new_session=True
        )
        try:
            yield process
        finally:
            process.kill()
            with suppress(OSError), process:
                pass


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
