"""Runs a bench's small sweep: here, or on several rented machines at once, none of which outlasts the call."""

import queue
import signal
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from sweeper.app import lease_guard
from sweeper.app import run as local
from sweeper.app.bench_plan import Bench, new_folder
from sweeper.app.preflight import Upload
from sweeper.app.rental import Rental
from sweeper.bench.candidates import MachineBench
from sweeper.errors import SweeperError, Unfinished
from sweeper.lease import follow
from sweeper.lease.provider import Provider
from sweeper.lease.release import StillBilling
from sweeper.lease.remote import Remote
from sweeper.model import State
from sweeper.store import grids, leases
from sweeper.store.leases import Lease

_TICK_S = 0.25
PATIENCE_S = 300.0  # for a machine that cannot be reached


Watch = Callable[[MachineBench, list[str]], None]  # called often, with what there is to say


def here(bench: Bench, stop: threading.Event, watch: Watch) -> MachineBench:
    benched = MachineBench(new_folder(bench.plan, "local"))
    states = {run.id: State.WAITING for run in bench.small.runs}
    plan = replace(bench.plan, sweep=bench.small, folder=benched.folder, states=states)
    controller = local.start(plan, address=None, retry_failed=False, detach=False)
    assert controller
    with controller:  # leaving closes its input, which ends it
        while controller.poll() is None and not stop.wait(_TICK_S):
            watch(benched, [])
        if controller.poll() is None:
            benched.stopped = True
            controller.send_signal(signal.SIGINT)
            watch(benched, [])
            controller.wait()
    watch(benched, [])
    return benched


def rented(
    bench: Bench, upload: Upload, provider: Provider, stop: threading.Event, watch: Watch
) -> list[MachineBench]:
    assert bench.choice
    gate, workers = _Gate(provider), []
    for candidate in bench.choice.candidates:
        offer = candidate.offers[0]
        folder = new_folder(bench.plan, f"{offer.cloud}-{offer.card or 'cpu'}")
        grids.save(folder, bench.small)
        workers.append(_Worker(MachineBench(folder, candidate), upload, gate))
    with lease_guard.guarding([worker.benched.folder for worker in workers]):
        _attend(workers, gate, stop, watch)
        for benched in (worker.benched for worker in workers):
            left = ", ".join(lease.title for lease in lease_guard.billing([benched.folder]))
            benched.alarm = left and (
                benched.alarm or f"{left} may still be billing. Run: sweeper down --all"
            )
    for worker in workers:
        watch(worker.benched, worker.take_messages())
    return [worker.benched for worker in workers]


def _attend(workers: list["_Worker"], gate: "_Gate", stop: threading.Event, watch: Watch) -> None:
    waiting, begun = list(workers), list[_Worker]()
    try:
        while (waiting or any(worker.is_alive() for worker in begun)) and not stop.wait(_TICK_S):
            # One after another up to the renting: first launches start a server and register an SSH key.
            if waiting and all(worker.has_asked() for worker in begun):
                begun.append(waiting.pop(0))
                begun[-1].start()
            for worker in begun:
                watch(worker.benched, worker.take_messages())
    finally:
        gate.closed = True
        for worker in workers:
            worker.benched.stopped = worker.is_alive() or worker not in begun
        releasing = [threading.Thread(target=worker.release) for worker in begun]
        for thread in releasing:
            thread.start()
        try:
            watch(workers[0].benched, [])
        finally:
            for thread in (*releasing, *begun):
                thread.join()


class _Gate:
    """A provider that launches nothing once the bench is over.

    A lease is written down before its launch, so each one is either refused here or found by the last release.
    """

    def __init__(self, provider: Provider) -> None:
        self._provider = provider
        self.closed = False

    def launch(self, lease: Lease, task: dict[str, Any]) -> None:
        if self.closed:
            raise Unfinished("interrupted")
        self._provider.launch(lease, task)

    def is_alive(self, lease: Lease) -> bool:
        return self._provider.is_alive(lease)

    def is_deleted(self, lease: Lease) -> bool:
        return self._provider.is_deleted(lease)

    def terminate(self, lease: Lease) -> bool:
        return self._provider.terminate(lease)

    def remote(self, lease: Lease) -> Remote:
        return self._provider.remote(lease)


class _Worker(threading.Thread):
    """Rents and follows one machine. It prints nothing, so that a stuck terminal cannot hold up a release."""

    def __init__(self, benched: MachineBench, upload: Upload, provider: _Gate) -> None:
        super().__init__()
        self.benched, self._upload, self._provider = benched, upload, provider
        self._messages: queue.SimpleQueue[str] = queue.SimpleQueue()

    def run(self) -> None:
        folder, candidate, say = self.benched.folder, self.benched.candidate, self._messages.put
        assert candidate
        try:
            rental = Rental(self._upload, folder, candidate.offers, candidate.budget_usd, partial=True)
            lease = rental.start(self._provider, say)
            try:
                follow.follow(lease, self._provider, say, PATIENCE_S)
            except StillBilling:
                raise
            except Unfinished:  # its own words would say that it is still billing
                self.benched.trouble = f"It could not be reached for {PATIENCE_S / 60:g} minutes."
        except StillBilling as error:
            self.benched.alarm = str(error)
        except (SweeperError, OSError) as error:
            self.benched.trouble = str(error)
        finally:
            self.release()
            if leases.of_sweep(folder) and not leases.unsettled(folder):
                say("Released.")

    def release(self) -> None:
        for lease in leases.unsettled(self.benched.folder):
            try:
                follow.end(lease, self._provider, self._messages.put, discard=True)
            except (SweeperError, OSError) as error:
                self.benched.alarm = str(error)

    def has_asked(self) -> bool:
        return not self.is_alive() or any(lease.rented for lease in leases.of_sweep(self.benched.folder))

    def take_messages(self) -> list[str]:
        return [self._messages.get() for _ in range(self._messages.qsize())]
