"""Runs a bench's small sweep: here, or on several rented machines at once, none of which outlasts the call."""

import signal
import threading
from collections.abc import Callable
from dataclasses import replace

from sweeper.app.bench_plan import Bench, new_folder
from sweeper.backends.cloud import lease_guard
from sweeper.backends.cloud.rental import Rental
from sweeper.backends.local import controllers as local
from sweeper.backends.remote import follow
from sweeper.backends.remote.preflight import Upload
from sweeper.backends.remote.provider import Provider
from sweeper.backends.remote.release import StillBilling
from sweeper.backends.remote.slots import Driver, Slot
from sweeper.bench import workspace
from sweeper.bench.candidates import MachineBench
from sweeper.errors import SweeperError, Unfinished
from sweeper.formatting import listed
from sweeper.model import State, Sweep
from sweeper.store import grids, leases

_TICK_S = 0.25
PATIENCE_S = 300.0  # for a machine that cannot be reached


Watch = Callable[[MachineBench, list[str]], None]  # called often, with what there is to say


def here(bench: Bench, stop: threading.Event, watch: Watch) -> MachineBench:
    benched = MachineBench(new_folder(bench.plan, "local"))
    with workspace.in_a_copy(bench.small) as (small, linked):
        if linked:
            names = listed(sorted(map(str, linked)))
            watch(benched, [f"Too large for the bench's copy of the project, and used in place: {names}."])
        _run_here(bench, small, benched, stop, watch)
    watch(benched, [])
    return benched


def _run_here(bench: Bench, small: Sweep, benched: MachineBench, stop: threading.Event, watch: Watch) -> None:
    states = {run.id: State.WAITING for run in small.runs}
    plan = replace(bench.plan, sweep=small, folder=benched.folder, states=states)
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


def rented(
    bench: Bench, upload: Upload, provider: Provider, stop: threading.Event, watch: Watch
) -> list[MachineBench]:
    assert bench.choice
    driver, benches = Driver(provider, PATIENCE_S), {}
    for candidate in bench.choice.candidates:
        offer = candidate.offers[0]
        folder = new_folder(bench.plan, f"{offer.cloud}-{offer.card or 'cpu'}")
        grids.save(folder, bench.small)
        rental = Rental(upload, folder, candidate.offers, candidate.budget_usd, partial=True)
        benches[driver.add(rental.start, offer.cloud)] = MachineBench(folder, candidate)
    with lease_guard.guarding([benched.folder for benched in benches.values()]):
        _attend(driver, benches, provider, stop, watch)
        for slot, benched in benches.items():
            left = ", ".join(lease.title for lease in lease_guard.billing([benched.folder]))
            alarm = slot.alarm or (str(slot.error) if isinstance(slot.error, StillBilling) else "")
            benched.alarm = left and (alarm or f"{left} may still be billing. Run: sweeper down --all")
    for slot, benched in benches.items():
        if slot.error and not isinstance(slot.error, SweeperError | OSError):
            raise slot.error
        watch(benched, slot.take_messages())
    return list(benches.values())


def _attend(
    driver: Driver, benches: dict[Slot, MachineBench], provider: Provider, stop: threading.Event, watch: Watch
) -> None:
    ending: dict[Slot, threading.Thread] = {}

    def end(slot: Slot) -> None:
        benched = benches[slot]
        driver.close([slot], lambda lease: follow.end(lease, provider, slot.say, discard=True))
        if slot.ident:
            slot.join()
        if slot.lease and isinstance(slot.error, Unfinished) and not isinstance(slot.error, StillBilling):
            # Its own words would say that it is still billing.
            benched.trouble = f"It could not be reached for {PATIENCE_S / 60:g} minutes."
        elif slot.error and not isinstance(slot.error, StillBilling):
            benched.trouble = str(slot.error)
        if leases.of_sweep(benched.folder) and not leases.unsettled(benched.folder):
            slot.say("Released.")

    def begin_to_end(slots: list[Slot]) -> None:
        for slot in slots:
            if slot not in ending:
                ending[slot] = threading.Thread(target=end, args=[slot])
                ending[slot].start()

    try:
        while driver.step() and not stop.wait(_TICK_S):
            begin_to_end([slot for slot in benches if slot.is_over])
            for slot, benched in benches.items():
                if slot.ident:
                    watch(benched, slot.take_messages())
    finally:
        for slot, benched in benches.items():
            benched.stopped = not slot.is_over
        begin_to_end(list(benches))
        try:
            watch(next(iter(benches.values())), [])
        finally:
            for thread in ending.values():
                thread.join()
