"""An SSH host's job. It needs no laptop, and when it ends the host is left running with none of our processes.

On the head it runs Ray and the controller, and starts both again if either dies. On the other hosts it keeps
a Ray joined to the head's. `host.sh` starts it in the lease's home, holding `job.lock`.
"""

import argparse
import json
import math
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

from sweeper.backends.cloud.machine.job import controller_command
from sweeper.backends.remote import node_paths
from sweeper.backends.remote.ray_cluster import NotStarted, SharedHostRay
from sweeper.backends.ssh.host import link as host_link
from sweeper.engine.ray import cleanup, restart, transfer
from sweeper.model import Outcome
from sweeper.store import grids, jsonl, leases
from sweeper.store.folder import Folder
from sweeper.store.journal import History
from sweeper.sync import mirror

_TICK_S = 0.2
_BEAT_S = 60.0
_BALLAST_BYTES = 1 << 20
_EXIT_S = 180.0  # after `stop_grace`: for the other hosts' last checkpoints, the report and W&B
_LAST_COPY_S = 300.0
_ALONE_S = 120.0  # a host that has not reached the head for this long ends its runs
_GIVE_UP_S = 600.0  # and after this long, its job


class Job:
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


class Head(Job):
    def __init__(self, home: Path, lease_id: str, address: str | None) -> None:
        """Without an address, the controller has a Ray of its own that stays on loopback."""
        super().__init__(home, lease_id)
        self._address, self._sweep = address, grids.load(self._folder)
        self._link = host_link.Server(address, self._token, self._folder, lease_id) if address else None
        self._beat: tuple[float, list[str]] = (-math.inf, [])

    def run(self, retry_failed: bool) -> None:
        ballast = self._home / node_paths.BALLAST
        ballast.write_bytes(bytes(_BALLAST_BYTES))
        self._tick()
        link = self._link.address if self._link else ""
        self._set_state(f"leading {link}")
        for tries_left in reversed(range(restart.MOST + 1)):
            why = self._session(retry_failed and not self._sessions())
            if not why or self._is_to_stop() or not tries_left:
                break
            self._report(
                "warning", text=f"{why} It is being started again, and runs resume from their checkpoints."
            )
        if self._signalled.is_set():
            why = "Something on the controller's host ended the sweep, as a shutdown does."
        ballast.unlink()
        if warning := self._collect_strays():
            self._report("warning", text=warning)
        self._report("ended", why=why)
        self._report("waiting", why="the sweep is over")
        self._set_state(f"over {link}")
        if self._link and not self._signalled.is_set():
            waiting = threading.Thread(target=self._link.wait_for_copy, args=[_LAST_COPY_S], daemon=True)
            waiting.start()
            while waiting.is_alive() and not self._signalled.is_set():
                waiting.join(_TICK_S)

    def _session(self, retry_failed: bool) -> str:
        """Run Ray and the controller, and return what went wrong if another try may do better."""
        command = controller_command(self._home, self._sweep, self._lease_id, leases.SSH, retry_failed)
        if not (self._address and self._link):
            return self._supervise(command, None)
        try:
            ray = SharedHostRay(self._address, self._home, dashboard=self._sweep.settings.dashboard)
        except NotStarted as error:
            return f"Ray did not start: {error}"
        try:
            self._link.ray = ray.address
            return self._supervise([*command, f"--address={ray.address}"], ray)
        finally:
            self._link.ray = None
            ray.end()

    def _supervise(self, command: list[str], ray: SharedHostRay | None) -> str:
        if self._is_to_stop():
            return ""
        earlier, kill_at = self._sessions(), math.inf
        with (
            open(self._folder.lease_log(self._lease_id, "controller"), "ab") as log,
            subprocess.Popen(
                [*command, "--follow-parent"],
                cwd=self._home / node_paths.BASE,
                env=os.environ | (ray.variables if ray else {}),
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            ) as controller,
        ):
            while controller.poll() is None:
                self._tick()
                if kill_at == math.inf and self._is_to_stop():
                    controller.terminate()
                    kill_at = time.monotonic() + self._sweep.settings.stop_grace + _EXIT_S
                if time.monotonic() > kill_at or (ray and ray.died()):
                    controller.kill()
        outcomes = [
            one.outcome for name, one in History(self._folder).sessions.items() if name not in earlier
        ]
        if Outcome.FINISHED in outcomes or self._is_to_stop():
            return ""
        if ray and ray.died():
            return "Ray died on the controller's host."
        return "" if any(outcomes) else f"The controller died, with status {controller.returncode}."

    def _sessions(self) -> set[str]:
        return {name for name, one in History(self._folder).sessions.items() if one.lease == self._lease_id}

    def _is_to_stop(self) -> bool:
        return self._signalled.is_set() or (self._home / node_paths.STOP).exists()

    def _collect_strays(self) -> str | None:
        """Keep what runs wrote into this host's copy of the project. The controller has seen to the others'."""
        sessions = [one for one in History(self._folder).sessions.values() if one.lease == self._lease_id]
        here = [span for one in sessions for span in one.spans if span.host == os.uname().nodename]
        if not (readies := [span.ready for span in here if span.ready]):
            return None
        # The files' clock lags by a tick.
        root, since_ms = self._home / node_paths.PROJECT, min(readies) * 1000 - 20
        before = {name: one for name, one in mirror.stamps(root).items() if one.changed_ms < since_ms}
        name = f"{here[0].host}-{here[0].machine}"
        return transfer.collect_strays(transfer.Disk(), root, before, self._folder, name)

    def _tick(self) -> None:
        joined = self._link.joined if self._link else []
        if time.monotonic() - self._beat[0] > _BEAT_S or joined != self._beat[1]:
            self._beat = time.monotonic(), joined
            self._report("beat", joined=joined)
        time.sleep(_TICK_S)

    def _report(self, event: str, **values: object) -> None:
        leases.report(self._folder, self._lease_id, event, **values)


class Member(Job):
    def run(self, head: str, name: str, address: str | None) -> None:
        link = host_link.Client(head, self._token, name)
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

    def _copy(self, link: host_link.Client) -> None:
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
    parser.add_argument("--retry-failed", action="store_true")
    options, home = parser.parse_args(), Path.cwd()
    (home / node_paths.JOB_PID).write_text(f"{os.getpid()}\n")
    _keep_to(home)
    if options.head:
        Member(home, options.lease).run(options.head, options.name, options.address)
    else:
        Head(home, options.lease, options.address).run(options.retry_failed)


if __name__ == "__main__":
    main()
