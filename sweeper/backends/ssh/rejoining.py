"""Takes a lease's hosts back when they return from a restart, or answer for the first time.

It runs in the background on the user's computer, because only that has the keys, and ends with the sweep.
"""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress

from filelock import Timeout

from sweeper import programs
from sweeper.backends.remote.connection import Unreachable
from sweeper.backends.remote.provider import NotLaunched
from sweeper.backends.ssh import provider, survey
from sweeper.backends.ssh.connection import Connection, Refused
from sweeper.settings.hosts import SshHost
from sweeper.store import leases
from sweeper.store.remote.hosts import HostSet

_PAUSES_S = 2.0, 60.0  # between tries: the first, and the longest


def start(lease: HostSet, names: list[str]) -> None:
    """Start a keeper for these hosts, unless the lease has one."""
    if names and not leases.reread(lease).cancelled:
        process = subprocess.Popen(
            programs.command("hosts-keeper", lease.id, *names),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd="/",
            start_new_session=True,
        )
        threading.Thread(target=process.wait, daemon=True).start()


def _keep(lease: HostSet, host: SshHost) -> None:
    pause_s = _PAUSES_S[0]
    while True:
        began = time.monotonic()
        try:
            state, trouble = provider.join(lease, host.name)
            if state == "unset":
                _set_up(lease, host)
                state, trouble = provider.join(lease, host.name)
            provider.record(lease, host.name, trouble)
            if state == "over":
                return
            Connection(lease, host.name).call("wait_for_job", timeout_s=None)
        except (NotLaunched, Refused) as error:
            provider.record(lease, host.name, f"{'cannot be reached: ' * isinstance(error, Refused)}{error}")
            return
        except Unreachable as error:
            if not leases.reread(lease).troubles.get(host.name):
                provider.record(lease, host.name, f"cannot be reached: {error}")
        pause_s = (
            _PAUSES_S[0] if time.monotonic() - began > _PAUSES_S[1] else min(1.5 * pause_s, _PAUSES_S[1])
        )
        time.sleep(pause_s)


def _set_up(lease: HostSet, host: SshHost) -> None:
    found = survey.survey(host, takes_gpus=lease.takes_gpus)
    if (found := survey.needing_a_gpu(found) if lease.takes_gpus else found).problem:
        raise Unreachable(found.problem) if found.may_return else NotLaunched(found.problem)
    provider.set_up(lease, found)


def _watch_head(lease: HostSet) -> None:
    """Return once the head's job is over, since a host that never answers would keep this process for ever."""
    while True:
        try:
            Connection(lease, lease.head).call("wait_for_job", timeout_s=None)
            return
        except Unreachable as error:
            if isinstance(error, Refused):
                return
        time.sleep(_PAUSES_S[1])


def main(lease_id: str, *names: str) -> None:
    lease = leases.get_as(HostSet, lease_id)
    with suppress(Timeout), provider.keeper_lock(lease).acquire(timeout=0):
        for host in lease.hosts:
            if host["name"] in names:
                threading.Thread(target=_keep, args=[lease, SshHost.from_stored(host)], daemon=True).start()
        head = threading.Thread(target=_watch_head, args=[lease], daemon=True)
        head.start()
        while head.is_alive() and lease.folder.exists() and leases.reread(lease).is_working(time.time()):
            head.join(0.5)
        os.killpg(os.getpid(), signal.SIGKILL)  # with its ssh processes


if __name__ == "__main__":
    main(*sys.argv[1:])
