"""A rented machine's job. It needs no laptop.

It runs the controller and ends it on time, uploads the results, and then lets the watchdog release the machine.
In a fleet it also stops the controller while the bucket is out of reach, and starts another when that is over.
If the job dies or hangs, nobody moves the watchdog's deadline any more, and the machine is released all the same.
"""

import argparse
import json
import math
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from sweeper import notify, programs
from sweeper.backends.cloud import budget
from sweeper.backends.cloud.machine.uploader import Uploader
from sweeper.backends.remote import node_paths, ray_cluster
from sweeper.engine.ray.cluster import without_ray
from sweeper.model import Outcome, Sweep
from sweeper.store import grids, leases, lock
from sweeper.store.folder import SWEEPS, Folder
from sweeper.store.leases import Lease

TICK_S = 0.5
SILENCE_S = 600.0  # a controller that has written no heartbeat for this long is hung
IDLE_S = 600.0  # one that has had no run for this long is waiting for something that will not come
_WATCHDOG_S = 300.0
_BEAT_S = 15.0
LINGER_S = 25.0  # a machine is taken to bill for a little longer than this after its last word
OVERDUE_S = 180.0  # one that is still here this long after its job has failed to release itself
_BALLAST_BYTES = 64 << 20
_EXIT_S = 30.0  # after `stop_grace`, for the report and W&B
_SPENT = "The budget is spent."
_CUT_OFF = "It could not reach the bucket, so it stopped its runs."
_OUTCOMES = {_SPENT: Outcome.DEADLINE, _CUT_OFF: Outcome.STALLED}


class Supervisor:
    def __init__(self, lease: Lease, home: Path) -> None:
        self._lease, self._home, self._folder = lease, home, lease.folder
        self._uploader = Uploader(lease, home)
        self._stop_s = grids.load(lease.folder).settings.stop_grace + _EXIT_S
        self._sent_before, self._beat_at = _bytes_sent() - lease.bytes_out, 0.0
        self._exchange = None
        if lease.fleet:
            from sweeper.backends.cloud.machine.exchange import Exchange

            self._exchange = Exchange(lease, home, self._uploader, self._ahead_s)
            # The last worker to leave waits for the others' journals.
            self._stop_s += self._exchange.timeout_s / 2

    def run(self, command: list[str] | str) -> None:
        """Run the controller and save its results. Given why an earlier job is gone, only save what it left."""
        self._tick()
        self._uploader.start()
        if self._exchange:
            self._exchange.start()
        with suppress(OSError):
            (self._home / node_paths.BALLAST).write_bytes(bytes(_BALLAST_BYTES))
        why = self._end_leftover(command) if isinstance(command, str) else self._work(command)
        (self._home / node_paths.BALLAST).unlink(missing_ok=True)
        self._report("ended", why=why)
        self._uploader.finish()
        while self._uploader.is_alive():
            self._tick()
        if self._uploader.saved:
            if self._exchange:
                self._exchange.leave()
            move_deadline(self._home, 0)
            return
        while time.time() < self._cutoff():  # the laptop pulls, and releases the machine
            self._tick()

    def linger(self) -> None:
        """Keep reporting after the job has ended, since a machine that is still here is still billing."""
        tell_at = time.monotonic() + OVERDUE_S
        while True:
            time.sleep(LINGER_S)
            if time.monotonic() > tell_at:
                tell_at, lease = math.inf, self._lease
                notify.send(
                    f"{grids.newest(self._folder)['name']}: a machine is still billing",
                    f"{lease.title} has not managed to release itself, and bills ${lease.usd_per_hour:.2f} an hour. "
                    f"It keeps trying.\nRun `sweeper down --all`, or end {lease.id} in the provider's console.",
                )
            self._report("beat")
            self._uploader.push(heavy=True)

    def _work(self, command: list[str]) -> str:
        """Run a controller, and in a fleet another after each time that the bucket was away. Return why it ended."""
        if not (exchange := self._exchange):
            return self._supervise(command)
        was_cut_off = False
        while True:
            while exchange.is_cut_off or not exchange.has_pulled:
                if (self._home / node_paths.STOP).exists() or self._ahead_s() < 0:
                    return _CUT_OFF if exchange.is_cut_off else ""
                self._tick()
            if was_cut_off:
                self._report("rejoined")
            why = self._supervise(command)
            if not (was_cut_off := why == _CUT_OFF):
                return why
            name = grids.newest(self._folder)["name"]
            notify.send(
                f"{name}: a machine cannot reach the bucket",
                f"{self._lease.title} has stopped its runs: {exchange.trouble}\nIt goes on if the bucket is back "
                f"within about {max(1, self._ahead_s() / 60):.0f} minutes, and otherwise releases itself.",
            )

    def _supervise(self, command: list[str]) -> str:
        """Run the controller to its end, and return why it had to be ended, if it had to."""
        deadline, exchange = budget.deadline(self._cutoff()), self._exchange
        with open(self._folder.lease_log(self._lease.id, "controller"), "ab") as log:
            controller = subprocess.Popen(
                [*command, *[f"--deadline={deadline}"] * (not exchange), f"--idle-limit={IDLE_S}"],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        began, kill_at, why = time.time(), None, ""
        while controller.poll() is None:
            self._tick()
            now, with_traffic = time.time(), budget.deadline(self._cutoff(), self._uploader.unsent_bytes)
            deadline = budget.deadline(self._cutoff()) if exchange else deadline
            # Traffic brings the deadline forward, and instalments move it, which the controller cannot know.
            short = (exchange or with_traffic < deadline - 1) and now > with_traffic - self._stop_s
            halt = _CUT_OFF if exchange and exchange.is_cut_off else _SPENT if short else ""
            if kill_at is None and (halt or (self._home / node_paths.STOP).exists()):
                kill_at, why = now + self._stop_s, halt
                if halt and exchange:
                    self._report("halting", why=halt, outcome=_OUTCOMES[halt])
                # A worker takes SIGTERM to mean that it has only seconds left.
                controller.send_signal(signal.SIGINT if exchange else signal.SIGTERM)
            hung = now - max(began, self._last_heartbeat()) > SILENCE_S
            if hung or now > min(kill_at or deadline, deadline):
                _kill(controller.pid)
                controller.wait()
                return why if why == _CUT_OFF else "The controller hung, and was ended."
        died = controller.returncode < 0 and kill_at is None
        return f"The controller died, of signal {-controller.returncode}." if died else why

    def _end_leftover(self, why: str) -> str:
        if pid := lock.holder(self._folder):
            os.kill(pid, signal.SIGTERM)
            give_up = time.time() + self._stop_s
            while lock.holder(self._folder) and time.time() < give_up:
                self._tick()
            if lock.holder(self._folder):
                _kill(pid)
        return self._lease.why if self._lease.ended else why

    def _tick(self) -> None:
        move_deadline(self._home, min(time.time() + _WATCHDOG_S, self._cutoff()))
        if time.time() - self._beat_at > _BEAT_S:
            self._beat_at = time.time()
            self._report("beat")
        time.sleep(TICK_S)

    def _report(self, event: str, **values: object) -> None:
        leases.report(self._folder, self._lease.id, event, bytes_out=self._bytes_out(), **values)

    def _bytes_out(self) -> int:
        return _bytes_sent() - self._sent_before

    def _cutoff(self) -> float:
        gb = (self._bytes_out() + self._uploader.unsent_bytes) / 1e9
        limit = self._exchange.watchdog.limit if self._exchange else self._lease.limit
        return budget.cutoff(limit, self._lease.usd_per_hour, gb * self._lease.offer.usd_per_gb_out)

    def _ahead_s(self) -> float:
        """Return how long the runs can go on before they must be stopped."""
        return budget.deadline(self._cutoff(), self._uploader.unsent_bytes) - self._stop_s - time.time()

    def _last_heartbeat(self) -> float:
        if self._exchange:  # the other machines' heartbeats arrive in the same folder
            return session.last_seen if (session := self._exchange.session()) else 0.0
        with suppress(OSError):
            return self._folder.journals.stat().st_mtime  # each heartbeat is swapped in
        return 0.0


def move_deadline(home: Path, to: float) -> None:
    os.utime(home / node_paths.DEADLINE, (to, to))


def _bytes_sent() -> int:
    """Return all outgoing traffic, which is never less than the provider counts."""
    interfaces = psutil.net_io_counters(pernic=True)
    return sum(
        one.bytes_sent for name, one in interfaces.items() if not name.startswith(("lo", "docker", "veth"))
    )


def _kill(pid: int) -> None:
    with suppress(psutil.Error):
        for process in [*psutil.Process(pid).children(recursive=True), psutil.Process(pid)]:
            with suppress(psutil.Error):
                process.kill()


def _reset_environment(home: Path) -> None:
    """Replace the settings of SkyPilot's Ray worker, which started this process, with the user's."""
    env = without_ray(os.environ) | json.loads((home / node_paths.SECRETS).read_text())
    env |= {path.name: str(path) for path in (home / node_paths.KEYS).glob("*")}
    env.pop("CUDA_VISIBLE_DEVICES", None)
    env["VIRTUAL_ENV"] = sys.prefix
    env["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), env.get("PATH", os.defpath)])
    os.environ.clear()
    os.environ.update(env)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])


def controller_command(home: Path, sweep: Sweep, lease_id: str, cloud: str, retry_failed: bool) -> list[str]:
    """Return the command line of a lease's controller, which is to be started in `node_paths.BASE`."""
    # Under sweeps/, so that the commands which the controller suggests name it as the user does.
    named = home / node_paths.BASE / SWEEPS / sweep.name
    named.parent.mkdir(exist_ok=True)
    if not named.exists():
        named.symlink_to(home / node_paths.SWEEP)
    command = programs.command("controller", SWEEPS / sweep.name, f"--root={home / node_paths.PROJECT}")
    command += [f"--lease={lease_id}", f"--cloud={cloud}", *["--retry-failed"] * retry_failed]
    return command + [f"--python={home / node_paths.PROJECT_PYTHON}"] * bool(sweep.settings.python)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lease")
    parser.add_argument("--retry-failed", action="store_true")
    parser.add_argument("--linger", action="store_true")
    parser.add_argument("--restarted", action="store_true")
    options, home = parser.parse_args(), Path.home()
    _reset_environment(home)
    lease = leases.get(options.lease, Folder(home / node_paths.SWEEP))
    if options.restarted:
        if not lease.ended:  # the notifier went down with the controller
            notify.start("notifier", lease.folder.path, env=os.environ)
        Supervisor(lease, home).run(
            "The machine was restarted, which ended the sweep. Any time for which it was stopped is counted as billed."
        )
    if options.linger or options.restarted:
        Supervisor(leases.get(lease.id, lease.folder), home).linger()
    rank, addresses = int(os.environ["SKYPILOT_NODE_RANK"]), os.environ["SKYPILOT_NODE_IPS"].split()
    if rank:
        move_deadline(home, time.time() + _WATCHDOG_S)
        ray_cluster.join(addresses[0], addresses[rank], home)
        while ray_cluster.is_up(addresses[0]):
            move_deadline(home, time.time() + _WATCHDOG_S)
            time.sleep(5)
        move_deadline(home, 0)
        return
    supervisor = Supervisor(lease, home)
    if lease.heard:
        supervisor.run("The machine's job died, and ended the sweep.")
        return
    if note := (home / node_paths.NOTE).read_text():
        leases.report(lease.folder, lease.id, "warning", text=note)
    sweep = grids.load(lease.folder)
    os.chdir(home / node_paths.BASE)
    command = controller_command(home, sweep, lease.id, lease.offer.cloud, options.retry_failed)
    command.append(f"--usd-per-hour={lease.usd_per_hour / len(addresses)}")
    if lease.fleet:
        command.append(f"--join={lease.fleet.start}")
    if len(addresses) > 1:
        move_deadline(home, time.time() + _WATCHDOG_S)
        command.append(f"--address={ray_cluster.lead(addresses[0], home, sweep.settings.dashboard)}")
    supervisor.run(command)


if __name__ == "__main__":
    main()
