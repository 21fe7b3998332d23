"""An SSH host's job. It needs no laptop, and when it ends the host is left running with none of our processes.

On the head it runs Ray and the controller, and starts both again if either fails. On the other hosts it keeps
a Ray joined to the head's. `host.sh` starts it in the lease's home, holding `job.lock`.
"""

import argparse
import json
import math
import os
import shutil
import signal
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

from sweeper.backends.remote import node_paths
from sweeper.backends.remote.lease_home import LeaseHome, sessions_of
from sweeper.backends.remote.ray_cluster import NotStarted, SharedHostRay
from sweeper.backends.ssh.host import link as host_link
from sweeper.engine.ray import cleanup, restart, transfer
from sweeper.model import Outcome
from sweeper.store import jsonl
from sweeper.store.folder import Folder
from sweeper.store.journal import History, Session
from sweeper.store.remote.hosts import SSH
from sweeper.sync import stray_files
from sweeper.waiting import wait_until
from sweeper.worker import supervisor
from sweeper.worker.supervisor import ControllerExit, ControllerProcess, Next, Stop

_TICK_S = 0.2
_BEAT_S = 60.0
_BALLAST_BYTES = 1 << 20
_EXIT_S = 180.0  # after `stop_grace`: for the other hosts' last checkpoints, the report and W&B
_LAST_COPY_S = 300.0
_ALONE_S = 120.0  # a host that has not reached the head for this long ends its runs
_GIVE_UP_S = 600.0  # and after this long, its job


class _HostJob:
    def __init__(self, home: Path, lease_id: str) -> None:
        self._home, self._lease_id = home, lease_id
        self._folder = Folder(home / node_paths.SWEEP)
        self._token = (home / node_paths.RAY_TOKEN).read_bytes()
        self._signalled, self._state = threading.Event(), ""
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda *_: self._signalled.set())

    def _set_state(self, text: str) -> None:
        with suppress(OSError):
            if text != self._state:
                jsonl.swap_in(self._home / node_paths.STATE, f"{text}\n".encode())
                self._state = text


class HeadJob(_HostJob):
    """Is the supervisor's environment on the head. Without an address, the controller has a Ray of its own."""

    def __init__(self, home: Path, lease_id: str, address: str | None) -> None:
        super().__init__(home, lease_id)
        self._address, self._host = address, LeaseHome(home, lease_id)
        self._link = host_link.LinkServer(address, self._token, self._folder, lease_id) if address else None
        self._ray: SharedHostRay | None = None
        self._beat: tuple[float, list[str]] = (-math.inf, [])
        self._earlier_sessions, self._restarts, self._why = 0, 0, ""

    def run(self) -> None:
        link = self._link.address if self._link else ""
        with self._host.ballast(_BALLAST_BYTES):
            self.tick()
            self._set_state(f"leading {link}")
            supervisor.supervise(self)
        if self._signalled.is_set():
            self._why = "Something on the controller's host ended the sweep, as a shutdown does."
        if warning := self._collect_strays():
            self._host.report("warning", text=warning)
        self._host.report("ended", why=self._why)
        self._host.report("waiting", why="the sweep is over")
        self._set_state(f"over {link}")
        if server := self._link:
            wait_until(lambda: self._signalled.is_set() or server.stop_copying(), _LAST_COPY_S)

    def start(self) -> ControllerProcess | None:
        while self._address and self._link and not self._ray and not self._is_to_stop():
            try:
                self._ray = SharedHostRay(
                    self._address, self._home, None, self._host.sweep.settings.dashboard
                )
                self._link.ray = self._ray.address
            except NotStarted as error:
                if self._after_trouble(f"Ray did not start: {error}") == "done":
                    return None
        self._earlier_sessions, self._why = len(self._sessions()), ""
        if self._is_to_stop():
            self._end_ray()
            return None
        variables, address = (self._ray.variables, self._ray.address) if self._ray else ({}, None)
        return self._host.start_controller(variables, cloud=SSH, address=address, follow_parent=True)

    def should_stop(self) -> Stop | None:
        if self._ray and self._ray.died():
            return supervisor.KILL
        grace_s = self._host.sweep.settings.stop_grace + _EXIT_S
        return Stop(signal.SIGTERM, grace_s) if self._is_to_stop() else None

    def tick(self) -> None:
        joined = self._link.joined if self._link else []
        if time.monotonic() - self._beat[0] > _BEAT_S or joined != self._beat[1]:
            self._beat = time.monotonic(), joined
            self._host.report("beat", joined=joined)
        time.sleep(_TICK_S)

    def after(self, exit: ControllerExit) -> Next:
        outcomes = [session.outcome for session in self._sessions()[self._earlier_sessions :]]
        has_ray_died = self._ray and self._ray.died()
        self._end_ray()
        if Outcome.FINISHED in outcomes or self._is_to_stop():
            return "done"
        if has_ray_died:
            return self._after_trouble("Ray died on the controller's host.")
        if any(outcomes):
            return "done"
        fate = "hung, and was ended" if exit.was_hung else f"died, with status {exit.status}"
        return self._after_trouble(f"The controller {fate}.")

    def _after_trouble(self, why: str) -> Next:
        self._why, self._restarts = why, self._restarts + 1
        if self._restarts > restart.MOST or self._is_to_stop():
            return "done"
        self._host.report(
            "warning", text=f"{why} It is being started again, and runs resume from their checkpoints."
        )
        return "again"

    def _end_ray(self) -> None:
        if self._link and self._ray:
            self._link.ray = None
            self._ray.end()
            self._ray = None

    def _sessions(self) -> list[Session]:
        return sessions_of(History(self._folder), self._lease_id)

    def _is_to_stop(self) -> bool:
        return self._signalled.is_set() or self._host.is_asked_to_stop()

    def _collect_strays(self) -> str | None:
        """Keep what runs wrote into this host's copy of the project. The controller has seen to the others'."""
        here = [span for one in self._sessions() for span in one.spans if span.host == os.uname().nodename]
        if not (readies := [span.ready for span in here if span.ready]):
            return None
        since, name = (
            min(readies) - 0.02,
            f"{here[0].host}-{here[0].machine}",
        )  # the files' clock lags by a tick
        return stray_files.collect_here(self._home / node_paths.PROJECT, since, self._folder, name)


class WorkerHostJob(_HostJob):
    """Keeps this host's Ray joined to the head's, and a copy of the sweep folder if the head wants one."""

    def run(self, head: str, name: str, address: str | None) -> None:
        link = host_link.LinkClient(head, self._token, name)
        ray: SharedHostRay | None = None
        copier, heard_at, failures = threading.Thread(), time.monotonic(), 0
        try:
            while not self._signalled.is_set() and time.monotonic() - heard_at < _GIVE_UP_S:
                try:
                    answer = link.ask(ray.address if ray and not ray.died() else None)
                except ConnectionRefusedError as error:
                    self._set_state(f"over {error.strerror}")
                    return
                except host_link.BROKEN as error:
                    self._set_state(f"apart {getattr(error, 'strerror', None) or error}")
                    if ray and time.monotonic() - heard_at > _ALONE_S:
                        ray.end()
                        ray = None
                    self._signalled.wait(host_link.ROUND_S)
                    continue
                if answer.wants_copy and not copier.is_alive():
                    copier = threading.Thread(target=self._copy, args=[link], daemon=True)
                    copier.start()
                if ray and (ray.address != answer.ray or ray.died()):
                    ray.end()
                    ray = None
                if answer.ray and not ray:
                    try:
                        ray, failures = (
                            SharedHostRay(address or answer.own_address, self._home, answer.ray),
                            0,
                        )
                    except NotStarted as error:
                        failures += 1
                        self._set_state(f"failed Ray did not start: {error}")
                        self._signalled.wait(min(60, 2**failures))
                    else:
                        (self._home / node_paths.JOINED).touch()
                if ray:
                    self._set_state("joined")
                heard_at = time.monotonic()
                self._signalled.wait(host_link.ROUND_S)
        finally:
            if ray:
                ray.end()

    def _copy(self, link: host_link.LinkClient) -> None:
        try:
            link.copy(self._folder, self._lease_id)
        except host_link.BROKEN as error:
            print(f"The copy of the sweep was cut off: {error!r}", flush=True)
            time.sleep(5 * host_link.ROUND_S)  # another host may do better


def _keep_to(home: Path) -> None:
    """Have Ray and the libraries write under the lease's home, and give this process the sweep's secrets."""
    temp, cache = home / node_paths.TEMP, home / node_paths.BASE / "cache"
    shutil.rmtree(temp, ignore_errors=True)
    temp.mkdir()
    cleanup.start(temp)
    # Ray's sockets need a short path, and this one is short however deep the folder lies.
    short = tempfile.tempdir = f"/proc/{os.getpid()}/fd/{os.open(temp, os.O_RDONLY)}"
    places = {
        "root": home / node_paths.PROJECT,
        "python": home / node_paths.PROJECT_PYTHON,
        "scratch": temp / "runs",
    }
    os.environ.update(
        TMPDIR=short,
        RAY_TMPDIR=short,
        VIRTUAL_ENV=sys.prefix,
        PATH=os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)]),
    )
    os.environ[transfer.PLACES] = json.dumps(places, default=str)
    for name in ("MPLCONFIGDIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        os.environ.setdefault(name, str(cache / name.lower()))
    with suppress(FileNotFoundError):
        os.environ.update(json.loads((home / node_paths.SECRETS).read_text()))
        (home / node_paths.SECRETS).unlink()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lease")
    parser.add_argument("--address", help="this host's, as the others reach it")
    parser.add_argument("--head", help="where the head's job listens, unless this is the head")
    parser.add_argument("--name", help="what the user calls this host")
    options, home = parser.parse_args(), Path.cwd()
    (home / node_paths.JOB_PID).write_text(f"{os.getpid()}\n")
    _keep_to(home)
    if options.head:
        WorkerHostJob(home, options.lease).run(options.head, options.name, options.address)
    else:
        HeadJob(home, options.lease, options.address).run()


if __name__ == "__main__":
    main()
