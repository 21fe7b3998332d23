"""Reaches one SSH host with the user's own `ssh`, and so with their config, keys, jump hosts and known host keys."""

import os
import shlex
import subprocess
from dataclasses import dataclass
from pathlib import Path

from sweeper import processes
from sweeper.backends.remote import node_paths
from sweeper.backends.remote.connection import Remote, Unreachable
from sweeper.store.remote.hosts import HostSet

SCRIPT = Path(__file__).parent / "host" / "host.sh"
_OPTIONS = {
    "BatchMode": "yes",  # nobody may be there to answer a question
    "ConnectTimeout": "15",
    "ServerAliveInterval": "5",
    "ServerAliveCountMax": "4",
    "ControlMaster": "no",  # the user's master is used, but ending our ssh must not end their other sessions
    "RemoteCommand": "none",
    "ForwardX11": "no",
}
SSH = ["ssh", "-T", *(f"-o{name}={value}" for name, value in _OPTIONS.items())]
_MARK = "<sweeper>\n"
_FIXES = {
    "IDENTIFICATION HAS CHANGED": "Its key has changed. Find out why, and see what this says: ssh {}",
    "Host key verification failed": "Check its key, and accept it, with: ssh {}",
    "Permission denied (": "It must ask for no password. Use ssh-add, a ControlMaster, or: ssh-copy-id {}",
}


class Refused(Unreachable):
    """The host answers, and ssh does not trust it or is not let in. To try again could get the user banned."""


def call(name: str, *words: str, timeout_s: float | None = 90) -> str:
    """Run `backends/ssh/host/host.sh` on a host with these arguments, and return what it prints. Raises Unreachable."""
    script = SCRIPT.read_text()
    try:
        said = processes.output([*SSH, name, shlex.join(["bash", "-s", "--", *words])], timeout_s, script)
    except processes.Failed as error:
        raise _explained(name, error.stderr, str(error)) from None
    except FileNotFoundError:
        raise Refused("this computer has no ssh. Install OpenSSH's client") from None
    if _MARK not in said:
        raise Unreachable("it lets you in, and does not run commands")
    return said.partition(_MARK)[2].strip()


def _explained(name: str, stderr: str, why: str) -> Unreachable:
    fix = next((fix for sign, fix in _FIXES.items() if sign in stderr), None)
    return Refused(f"{why.strip().rstrip('.')}. {fix.format(name)}") if fix else Unreachable(why.strip())


def _in_bash(script: str) -> str:
    return f"bash -c {shlex.quote(script)}"  # the user's shell may be fish or tcsh


@dataclass(frozen=True)
class HostRemote(Remote):
    home: str
    is_head: bool

    def _on_ours(self, script: str) -> str:
        mark = node_paths.mark(self.lease_id)
        return _in_bash(f"cd && cd {shlex.quote(self.home)} && test -e {mark} && {script}")

    def _start_mirror(self) -> str:
        program = f"sweeper.programs host-mirror {self.lease_id} {'head' if self.is_head else 'copy'}"
        return f'exec env SWEEPER_HOST="$(pwd -P)" {node_paths.PYTHON} -P -m {program}'


class Connection:
    """Reaches one of a lease's hosts. Its methods raise Unreachable."""

    def __init__(self, lease: HostSet, name: str) -> None:
        self._lease, self.name = lease, name
        self._dir = next(host["dir"] for host in lease.hosts if host["name"] == name)
        # Each host has a folder of its own, since they may share a disk.
        self.home = os.path.join(self._dir, lease.directory, name)

    def call(self, verb: str, *words: str, timeout_s: float | None = 90) -> str:
        return call(self.name, verb, self._dir, self.home, self._lease.id, *words, timeout_s=timeout_s)

    def look(self) -> dict[str, int]:
        """Return what `look` in host.sh prints. It is empty if the host has nothing of this lease."""
        said = self.call("look", "" if self.name == self._lease.head else self._lease.link)
        return {key: int(value) for key, _, value in (line.partition("=") for line in said.splitlines())}

    def upload(self, path: Path) -> None:
        home, name = shlex.quote(self.home), shlex.quote(path.name)
        script = f"cd && umask 077 && mkdir -p {home} && cd {home} && cat >partial && mv partial {name}"
        with open(path, "rb") as file:
            done = subprocess.run(
                [*SSH, self.name, _in_bash(script)],
                stdin=file,
                capture_output=True,
                text=True,
                errors="replace",
            )
        if done.returncode:
            why = done.stderr.strip().rpartition("\n")[2] or "it did not take the upload"
            raise _explained(self.name, done.stderr, why)

    def remote(self) -> Remote:
        return HostRemote(SSH, [self.name], self._lease.id, self.home, self.name == self._lease.head)
