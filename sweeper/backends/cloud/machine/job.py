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
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from sweeper import notify
from sweeper.backends.cloud.machine.fleet_link import FleetLink
from sweeper.backends.cloud.machine.rented_machine import RentedMachine, move_deadline
from sweeper.backends.cloud.machine.uploader import Uploader
from sweeper.backends.remote import node_paths, ray_cluster
from sweeper.backends.remote.ray_cluster import NotStarted, SharedHostRay
from sweeper.engine.ray import restart
from sweeper.engine.ray.cluster import without_ray
from sweeper.model import Outcome
from sweeper.offers import budget
from sweeper.store import leases
from sweeper.store.folder import Folder
from sweeper.worker import supervisor
from sweeper.worker.supervisor import ControllerExit, ControllerProcess, Next, Stop

TICK_S = 0.5
IDLE_S = 600.0  # a controller that has had no run for this long is waiting for something that will not come
_WATCHDOG_S = 300.0
_BEAT_S = 15.0
LINGER_S = 25.0  # a machine is taken to bill for a little longer than this after its last word
OVERDUE_S = 180.0  # one that is still here this long after its job has failed to release itself
_BALLAST_BYTES = 64 << 20
_EXIT_S = 30.0  # after `stop_grace`, for the report and W&B
_SPENT = "The budget is spent."
_CUT_OFF = "It could not reach the bucket, so it stopped its runs."
_OUTCOMES = {_SPENT: Outcome.DEADLINE, _CUT_OFF: Outcome.STALLED}


class CloudJob:
    """Is the supervisor's environment on a rented machine. The head of several machines has `start_ray`."""

    def __init__(self, machine: RentedMachine, start_ray: Callable[[], SharedHostRay] | None = None) -> None:
        self._machine, self._lease, self._start_ray = machine, machine.lease, start_ray
        self._ray: SharedHostRay | None = None
        self._ray_deaths = 0
        self._uploader = Uploader(machine)
        self._fleet = FleetLink(machine, self._uploader, self._ahead_s) if self._lease.fleet else None
        self._stop_s = machine.settings.stop_grace + _EXIT_S
        if self._fleet:  # the last worker to leave waits for the others' journals
            self._stop_s += machine.settings.heartbeat_timeout / 2
        self._beat_at, self._deadline = 0.0, math.inf
        self._is_stopping, self._why = False, ""  # why the controller did not end by itself

    def run(self, earlier_job: str = "") -> None:
        """Run the controller and save its results. Given why an `earlier_job` is gone, only save what it left."""
        machine = self._machine
        self.tick()
        uploading = machine.in_background(self._uploader.run)
        if self._fleet:
            self._fleet.start()
        with machine.ballast(_BALLAST_BYTES):
            if earlier_job:
                self._is_stopping = True
                if leftover := machine.leftover_controller():
                    supervisor.watch(leftover, self, machine.monotonic)
                self._why = self._lease.machine.why if self._lease.machine.ended else earlier_job
            else:
                supervisor.supervise(self, machine.monotonic)
        self._report("ended", why=self._why)
        self._uploader.is_to_finish = True
        while uploading.is_alive():
            self.tick()
        if self._uploader.saved:
            if self._fleet:
                self._fleet.leave()
            machine.release_at(0)
            return
        while machine.now() < self._cutoff():  # the laptop pulls, and releases the machine
            self.tick()

    def linger(self) -> None:
        """Keep reporting after the job has ended, since a machine that is still here is still billing."""
        machine, lease, tell_at = self._machine, self._lease, self._machine.monotonic() + OVERDUE_S
        while True:
            machine.sleep(LINGER_S)
            if machine.monotonic() > tell_at:
                tell_at = math.inf
                machine.notify(
                    "a machine is still billing",
                    f"{lease.title} has not managed to release itself, and bills ${lease.usd_per_hour:.2f} an hour. "
                    f"It keeps trying.\nRun `sweeper down --all`, or end {lease.id} in the provider's console.",
                )
            self._report("beat")
            self._uploader.push(heavy=True)

    def start(self) -> ControllerProcess | None:
        while self._fleet and (self._fleet.is_cut_off or not self._fleet.has_pulled):
            if self._machine.is_asked_to_stop() or self._ahead_s() < 0:
                self._why = _CUT_OFF if self._fleet.is_cut_off else ""
                return None
            self.tick()
        if self._why == _CUT_OFF:
            self._report("rejoined")
        self._is_stopping, self._why, self._deadline = False, "", budget.deadline(self._cutoff())
        lease, self._ray = self._lease, self._start_ray() if self._start_ray else None
        return self._machine.start_controller(
            self._ray.variables if self._ray else {},
            cloud=lease.offer.cloud,
            usd_per_hour=lease.usd_per_hour / lease.offer.machines,
            address=self._ray and self._ray.address,
            join=lease.fleet and lease.fleet.start,
            deadline=None if lease.fleet else self._deadline,
            idle_limit=IDLE_S,
        )

    def should_stop(self) -> Stop | None:
        if self._fleet:
            self._deadline = budget.deadline(self._cutoff())
        if self._machine.now() > self._deadline or (self._ray and self._ray.died()):
            return supervisor.KILL
        if not self._is_stopping:
            self._why = self._why_to_halt()
            self._is_stopping = bool(self._why) or self._machine.is_asked_to_stop()
            if self._why and self._fleet:
                self._report("halting", why=self._why, outcome=_OUTCOMES[self._why])
        # A worker takes SIGTERM to mean that it has only seconds left.
        stop = Stop(signal.SIGINT if self._fleet else signal.SIGTERM, self._stop_s)
        return stop if self._is_stopping else None

    def _why_to_halt(self) -> str:
        if self._fleet and self._fleet.is_cut_off:
            return _CUT_OFF
        # A lone controller stops by itself, unless traffic has brought forward the deadline that it was given.
        is_sooner = budget.deadline(self._cutoff(), self._uploader.unsent_bytes) < self._deadline - 1
        return _SPENT if (self._fleet or is_sooner) and self._ahead_s() < 0 else ""

    def after(self, exit: ControllerExit) -> Next:
        """Start another controller only after an outage or Ray's death. One that died or hung may do so again."""
        has_ray_died = self._ray and self._ray.died()
        if self._ray:
            self._ray.end()  # the other machines then release themselves, unless another Ray starts
        if has_ray_died and not self._is_stopping:
            self._why, self._ray_deaths = "Ray died on the head machine.", self._ray_deaths + 1
            if self._ray_deaths > restart.MOST or self._ahead_s() < 0:
                return "done"
            self._machine.report("warning", text=f"{self._why} Runs resume from their checkpoints.")
            self.tick()
            return "again"
        if self._fleet and self._why == _CUT_OFF:
            self._machine.notify(
                "a machine cannot reach the bucket",
                f"{self._lease.title} has stopped its runs: {self._fleet.trouble}\nIt goes on if the bucket is "
                f"back within about {max(1, self._ahead_s() / 60):.0f} minutes, and otherwise releases itself.",
            )
            return "again"
        if exit.was_killed:
            self._why = "The controller hung, and was ended."
        elif exit.status < 0 and not self._is_stopping:
            self._why = f"The controller died, of signal {-exit.status}."
        return "done"

    def tick(self) -> None:
        now = self._machine.now()
        self._machine.release_at(min(now + _WATCHDOG_S, self._cutoff()))
        if now - self._beat_at > _BEAT_S:
            self._beat_at = now
            self._report("beat")
        self._machine.sleep(TICK_S)

    def _report(self, event: str, **values: object) -> None:
        self._machine.report(event, **self._machine.usage()._asdict(), **values)

    def _cutoff(self) -> float:
        usage = self._machine.usage()
        usage = usage._replace(bytes_out=usage.bytes_out + self._uploader.unsent_bytes)
        return budget.cutoff(self._machine.limit, self._lease.usd_per_hour, self._lease.metered_usd(usage))

    def _ahead_s(self) -> float:
        """Return how long the runs can go on before they must be stopped."""
        return (
            budget.deadline(self._cutoff(), self._uploader.unsent_bytes) - self._stop_s - self._machine.now()
        )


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


def serve_head(head: str, address: str, home: Path) -> None:
    """Keep this machine in the head's Ray. Release it once that is gone, or if its own part keeps dying."""
    for _ in range(1 + restart.MOST):
        move_deadline(home, time.time() + _WATCHDOG_S)
        if not ray_cluster.is_up(head):
            break
        with suppress(NotStarted):
            ray = SharedHostRay(address, home, f"{head}:{ray_cluster.PORT}")
            while not ray.died() and ray_cluster.is_up(head):
                move_deadline(home, time.time() + _WATCHDOG_S)
                time.sleep(10 * TICK_S)
            ray.end()
    move_deadline(home, 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lease")
    parser.add_argument("--linger", action="store_true")
    parser.add_argument("--restarted", action="store_true")
    options, home = parser.parse_args(), Path.home()
    _reset_environment(home)
    lease = leases.get(options.lease, Folder(home / node_paths.SWEEP))
    if options.restarted:
        if not lease.machine.ended:  # the notifier went down with the controller
            notify.start("notifier", lease.folder.path, env=os.environ)
        CloudJob(RentedMachine(lease, home)).run(
            "The machine was restarted, which ended the sweep. Any time for which it was stopped is counted as billed."
        )
    if options.linger or options.restarted:
        CloudJob(RentedMachine(leases.reread(lease), home)).linger()
    rank, addresses = int(os.environ["SKYPILOT_NODE_RANK"]), os.environ["SKYPILOT_NODE_IPS"].split()
    if rank:
        serve_head(addresses[0], addresses[rank], home)
        return
    machine = RentedMachine(lease, home)
    if lease.machine.heard:
        CloudJob(machine).run("The machine's job died, and ended the sweep.")
        return
    if note := (home / node_paths.NOTE).read_text():
        machine.report("warning", text=note)
    os.chdir(home / node_paths.BASE)
    start_ray = partial(SharedHostRay, addresses[0], home, None, machine.settings.dashboard, ray_cluster.PORT)
    CloudJob(machine, start_ray if addresses[1:] else None).run()


if __name__ == "__main__":
    main()
