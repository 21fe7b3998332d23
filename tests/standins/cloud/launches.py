"""Measures the laptop's memory while 24 machines are launched, and their release after sweeper is killed.

    python -m tests.standins.cloud.launches

It runs the real SkyPilot against the stand-in for Vast's API, in a home folder of its own, for about six minutes.
No machine is behind the API, so each set-up stays at SkyPilot's wait for SSH. Linux only.
"""

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from sweeper.backends.cloud import rent
from sweeper.backends.cloud.pricing import rank
from sweeper.backends.cloud.providers.skypilot import SkyPilot
from sweeper.backends.cloud.providers.skypilot.task import TaskFile
from sweeper.waiting import side_by_side, wait_until
from tests.cloud.folder_provider import new_sweep, order
from tests.cloud.markets import put, sweep_of
from tests.standins.cloud import vast_api
from tests.standins.cloud.web import on_loopback

MACHINES = 24


def launch():
    folder, provider = new_sweep(Path.home() / "s"), SkyPilot()
    offers = rank(sweep_of(Path.home(), cloud={"clouds": ["vast"]}), folder, to_rent=True).rentable
    ordered = [rent.write_down(rent.new_id(), offer, 5.0, order(folder)) for offer in offers]
    side_by_side(lambda lease: provider.launch(lease, TaskFile({}, "").for_lease(lease, [])), ordered)


def processes_of(home):
    """SkyPilot's workers overwrite their environment with a title, so children count too."""
    found = set()
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get("HOME") == home:
                found |= {process, *process.children(recursive=True)}
    return found


def memory_mb(home):
    """Return the resident memory of each kind of process. Shared pages count in each, so the sum is too high."""
    found = Counter()
    for process in processes_of(home):
        with suppress(psutil.Error):
            words = process.cmdline()
            kind = next(
                (one for one in ("--launch", "cloud-launch", "lease-guard") if one in words), "server"
            )
            found[kind] += process.memory_info().rss >> 20
    return found


def main():
    api = vast_api.VastApi(vast_api.ask(number, 0.3) for number in range(1, MACHINES + 1))
    api.boot_s, shown = 30, api._shown
    api._shown = lambda instance: (
        shown(instance) | {"ssh_host": "127.0.0.1", "ssh_port": ssh.getsockname()[1]}
    )
    with (
        tempfile.TemporaryDirectory() as home,
        on_loopback(api.answer, os.devnull) as url,
        socket.socket() as ssh,
    ):
        ssh.bind(("127.0.0.1", 0))  # it never listens
        for path, text in api.files().items():
            put(Path(home, path), text.encode())
        command = [sys.executable, "-m", "tests.standins.cloud.launches", "--launch"]
        sweeper = subprocess.Popen(command, env=os.environ | {"HOME": home, "VAST_URL": url})
        began, peak = time.monotonic(), Counter()
        try:
            while len(api.attached) < MACHINES and sweeper.poll() is None and time.monotonic() < began + 400:
                peak = max(peak, memory_mb(home), key=Counter.total)
                time.sleep(3)
            print(
                f"{len(api.attached)} booted of {len(api.orders)} rented, in {time.monotonic() - began:.0f} s"
            )
            print(f"Peak: {peak.total()} MiB, {dict(peak)}")
            sweeper.kill()
            began = time.monotonic()
            wait_until(lambda: not list(Path(home).glob(".sweeper/open/*")), 300, 1)
            print(f"{len(api.instances)} left {time.monotonic() - began:.0f} s after the kill")
            print(
                f"429s: {sum(status == 429 for _, status, _ in api.exchanges)} of {len(api.exchanges)} requests"
            )
        finally:
            for process in processes_of(home):
                with suppress(psutil.Error):
                    process.kill()


if __name__ == "__main__":
    launch() if sys.argv[1:] else main()
