"""Runs a bench's small sweep on one or several machines at once, none of which outlasts the call."""

import queue
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from functools import partial

from sweeper.app import driver
from sweeper.app.bench_plan import Bench, new_folder
from sweeper.backends import registry
from sweeper.backends.base import Backend, Launch
from sweeper.backends.cloud import lease_guard
from sweeper.backends.cloud.backend import CloudBackend
from sweeper.backends.cloud.rental import Rental
from sweeper.backends.remote.follow import CannotPull
from sweeper.backends.remote.release import StillBilling
from sweeper.bench import workspace
from sweeper.bench.candidates import MachineBench
from sweeper.errors import SweeperError
from sweeper.formatting import listed
from sweeper.store import grids, leases

Watch = Callable[[MachineBench, list[str]], None]  # called often, with what there is to say


class _Machine:
    """Runs the bench on one machine, in a thread that prints nothing. It is its back end's listener."""

    backend: Backend
    start: Callable[[], object]

    def __init__(self, benched: MachineBench) -> None:
        self.benched = benched
        self._messages: queue.SimpleQueue[str] = queue.SimpleQueue()

    def say(self, text: str) -> None:
        self._messages.put(text)

    warn = reassure = say

    def alarm(self, text: str) -> None:
        self.benched.alarm = text

    def take_messages(self) -> list[str]:
        return [self._messages.get() for _ in range(self._messages.qsize())]

    def run(self, stop: threading.Event) -> None:
        benched = self.benched
        try:
            benched.stopped = driver.run_owned(self.backend, self.start, stop.is_set)
        except StillBilling as error:
            benched.alarm = str(error)
        except CannotPull:  # its own words would say that it is still billing
            benched.trouble = "It could not be reached for some minutes."
        except (SweeperError, OSError) as error:
            if not benched.candidate:
                raise
            benched.trouble = str(error)
        left = ", ".join(lease.title for lease in leases.unsettled(benched.folder) if not lease.released)
        benched.alarm = left and (benched.alarm or f"{left} may still be billing. Run: sweeper down --all")


def run(bench: Bench, stop: threading.Event, watch: Watch) -> list[MachineBench]:
    with ExitStack() as stack:
        machines = list(_rented(bench) if bench.choice else _here(bench, stack))
        pool = stack.enter_context(ThreadPoolExecutor(len(machines)))
        running = [pool.submit(machine.run, stop) for machine in machines]
        try:
            is_over = False
            while not is_over:
                is_over = not wait(running, driver.TICK_S).not_done
                for machine in machines:
                    watch(machine.benched, machine.take_messages())
        except BaseException:
            stop.set()
            raise
    if bench.trials and (left := lease_guard.billing(bench.trials.folders())):
        machines[
            0
        ].benched.alarm += f"\nAfter a trial, {left[0].title} may still be billing. Run: sweeper down --all"
    for one in running:
        one.result()
    return [machine.benched for machine in machines]


def trials_usd(bench: Bench) -> float:
    return sum(leases.spent_usd(one, time.time()) for one in bench.trials.folders()) if bench.trials else 0.0


def _here(bench: Bench, stack: ExitStack) -> Iterator[_Machine]:
    machine = _Machine(MachineBench(folder := new_folder(bench.plan, "local")))
    small, linked = stack.enter_context(workspace.in_a_copy(bench.small))
    if linked:
        names = listed(sorted(map(str, linked)))
        machine.say(f"Too large for the bench's copy of the project, and used in place: {names}.")
    launch = Launch(small, folder, owned=True, apple=bench.plan.launch.apple)
    machine.backend = registry.load(registry.HERE)(folder, machine)
    machine.start = partial(machine.backend.propose(launch).start, launch)
    yield machine


def _rented(bench: Bench) -> Iterator[_Machine]:
    assert bench.choice and bench.checked and bench.trials
    for candidate in bench.choice.candidates:
        offer = candidate.offers[0]
        folder = new_folder(bench.plan, f"{offer.cloud}-{offer.card or 'cpu'}")
        grids.save(folder, bench.small)
        machine = _Machine(MachineBench(folder, candidate))
        machine.backend = cloud = CloudBackend(folder, machine)
        rental = Rental(*bench.checked, folder, candidate.offers, candidate.budget_usd, partial=True)
        machine.start = partial(
            cloud.renting.start, rental, bench.trials, Launch(bench.small, folder, owned=True)
        )
        yield machine
