"""Plays a fleet on a simulated clock, through lost machines, pauses, outages and a laptop that comes and goes.

The product's own code is each machine's job, with its supervisor, uploader, heartbeats and instalments, and the
laptop's `FleetManager`. It also does the funds, the claims, and every choice of what to take or hand over. The
bucket, the provider, the copying of files, the training, and the controller's loop are simulated. So is the watchdog,
as a shell script cannot run on this clock: tests/cloud/test_node.py holds it and watchdog.sh to one contract. A fault
can strike before or after any call to the bucket.
"""

import heapq
import json
import math
import random
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from types import SimpleNamespace

from greenlet import GreenletExit, getcurrent, greenlet

from sweeper.backends.cloud import rent
from sweeper.backends.cloud.fleet import FleetManager
from sweeper.backends.cloud.machine.job import CloudJob
from sweeper.engine.claiming import Member, Roster, RunClaims
from sweeper.errors import Unfinished
from sweeper.model import Run, State
from sweeper.offer import Offer
from sweeper.offers import budget
from sweeper.offers.work import peak_tflops
from sweeper.schedule.forecast import spec_time
from sweeper.schedule.membership import Membership
from sweeper.settings.cloud import Cloud
from sweeper.store import leases
from sweeper.store.folder import Folder
from sweeper.store.funds import Funds
from sweeper.store.remaining import Remaining, RunResult
from sweeper.store.remote.job import Usage
from sweeper.store.remote.lease import FleetTerms, Lease
from sweeper.store.sharing.presence import FleetPresence
from sweeper.worker.fleet_view import FleetView
from tests.cloud.folder_provider import offer
from tests.workers.simulator import SimulatedHistory

TIMEOUT_S, ROUND_S = 120.0, 15.0
SETTING_UP_S, SETUP_S = 2700.0, 420.0
MOST_UNUSED_S = 2400.0  # without a controller at work: it may hang, and the bucket then be away
MOST_SILENT_S = 360.0  # after its job's last sign of life
SAVE_EVERY_S, MIRROR_EVERY_S, TRANSFER_S = 300.0, 1800.0, 15.0
PROVIDER_S = 30.0  # from a machine's request to its end
FAULTS = {"lose": 4, "pause": 2, "cut off": 4, "outage": 2}  # and how likely each is
FAULTS |= dict.fromkeys(["controller dies", "controller hangs", "job dies", "job hangs"], 1)
NOWHERE = Folder(Path("/nonexistent"))


class Actor:
    """Is a process, which has its own connection to the bucket."""

    trouble = ""

    def __init__(self, world, host, main, patience_s=0.0):
        self.world, self.host, self.patience_s, self.is_killed = world, host, patience_s, False
        self.spawn(main)

    def spawn(self, task):
        """Start a thread."""
        thread = greenlet(lambda: (self.sleep(0), task()), self.world.loop)
        self.world.wake(thread, 0)
        return SimpleNamespace(is_alive=lambda: not thread.dead)

    def sleep(self, seconds):
        while seconds >= 0:
            self.world.wake(getcurrent(), seconds)
            self.world.loop.switch()
            if self.is_killed or self.host.is_off:
                raise GreenletExit
            seconds = self.host.paused_until - self.world.now or -1

    def call(self, act):
        """Do something in the bucket. The answer may be lost after it was done."""
        began = self.world.now
        while True:
            self.world.maybe_strike(self)
            if self.host.reaches_bucket():
                result = act()
                self.world.maybe_strike(self)
                if self.host.reaches_bucket():
                    return result
            if self.world.now - began >= self.patience_s or self.host.halting:
                raise OSError("the bucket is away")
            self.sleep(ROUND_S)

    def create(self, name, record):
        content = (json.dumps(record),)
        return self.call(lambda: self.world.objects.setdefault(name, content) is content)

    def read(self, name):
        return self.call(lambda: json.loads(self.world.objects.get(name, ["null"])[0]))

    def replace(self, name, record):
        self.call(lambda: self.world.objects.update({name: (json.dumps(record),)}))

    def list(self, folder):
        return self.call(
            lambda: [one.rpartition("/")[2] for one in self.world.objects if one.startswith(folder)]
        )


class Reader:
    """Is a copy of the sweep folder: the laptop's, or a machine's."""

    is_off, paused_until, cut_off_until, halting, last_view = False, 0.0, 0.0, False, None

    def __init__(self, world):
        self.world, self.history, self.offsets, self.leases = world, SimulatedHistory(NOWHERE), Counter(), {}

    def now(self):
        return self.world.now

    monotonic = now

    def reaches_bucket(self):
        return self.world.now >= max(self.cut_off_until, self.world.away_until)

    def pull(self):
        for name, copy in self.world.copies.items():
            if copy.machine is not self:
                for session, event in copy.machine.journal[self.offsets[name] : copy.events]:
                    self.history.fold(session, json.loads(event))
                if copy.live:
                    self.history.sessions[copy.live[0]].live = copy.live[1]
                self.offsets[name], self.leases[name] = copy.events, copy.lease
        self.take_in(self.world.published)

    def take_in(self, laptops_leases):
        for name, known in laptops_leases.items():
            heard = self.leases.get(name, known)
            is_news = (heard.ready, heard.released) != (known.ready, known.released)
            self.leases[name] = (
                replace(heard, ready=known.ready, released=known.released) if is_news else heard
            )

    def results(self):
        """Return what `Results` would give the product."""
        history, now = self.history, self.world.now
        working = leases.working(list(self.leases.values()), now, self.world.timeout_s)
        newest = {one.lease: one for _, one in sorted(history.sessions.items())}
        present = [newest[lease.id] for lease in working if lease.id in newest]
        runs = [RunResult(run, history.state(run), history.standing(run)) for run in self.world.runs]
        results = SimpleNamespace(history=history, leases=self.leases.values(), runs=runs, working=working)
        results.present, results.settings = present, {"resources": {"bf16": True}}
        results.remaining = lambda: Remaining(runs, 0, None)
        return results

    def view(self):
        keeper = self.world if self.world.shares_times else self
        keeper.last_view = FleetView(self.results(), self.world.terms, self.world.now, since=keeper.last_view)
        return keeper.last_view


@dataclass
class Training:
    name: str
    began: float
    first: float  # the share of the run that it resumed with
    whole_s: float
    is_timed: bool = False

    def share(self, now):
        return min(1.0, self.first + max(0.0, now - self.began) / self.whole_s)

    def saved(self, now):
        return self.share(now - (now - self.began) % SAVE_EVERY_S)


class Watchdog:
    """Stands for watchdog.sh. Once it has fired, nothing holds it back."""

    def __init__(self, now, deadline, limit):
        self._now, self._deadline, self._limit = now, deadline, limit

    @property
    def fires_at(self):
        return min(self._deadline, self._limit - budget.RELEASE_S)

    def release_at(self, t):
        if self._now() < self.fires_at:
            self._deadline = max(t, self._now())

    @property
    def limit(self):
        return self._limit

    @limit.setter
    def limit(self, t):
        if self._now() < self.fires_at:
            self._limit = t


class Machine(Reader):
    """Is what the product's job has for a `RentedMachine`, and for its `FleetBucket` and `ControllerProcess`."""

    sweep, destination = SimpleNamespace(name="simulated"), SimpleNamespace(every_s=2 * ROUND_S)

    def __init__(self, world, lease, slowness):
        super().__init__(world)
        self.lease, self.slowness, self.began, self.ended = lease, slowness, world.now, None
        self.settings = SimpleNamespace(stop_grace=30.0, heartbeat_timeout=world.timeout_s)
        self.sent, self.fetched = [], []  # the run of each checkpoint that it has uploaded, and downloaded
        self.watchdog = Watchdog(self.now, world.now + SETTING_UP_S, lease.paid_until)
        self.journal, self.live, self.running, self.saved, self.finished = [], None, {}, {}, set()
        self.session = self.controller = self.ready_at = None
        self.was_asked, self.busy_s, self.status, self.beat_at = False, 0.0, 0, world.now
        self.job = Actor(world, self, self.set_up)

    @property
    def is_off(self):
        if self.ended is None and self.world.now >= self.watchdog.fires_at + PROVIDER_S:
            self.power_off(self.watchdog.fires_at + PROVIDER_S)
            self.world.counts["released by the watchdog"] += bool(self.lease.machine.left) is False
        return self.ended is not None

    def power_off(self, t):
        self.ended = t
        self.end_runs(t)

    def end_runs(self, t):
        self.busy_s += sum(max(0.0, t - one.began) for one in self.running.values())
        self.running = {}

    def check_use(self, t):
        assert t - self.beat_at < MOST_UNUSED_S, "a machine is left billing without a controller"
        assert t - (self.lease.machine.heard or t) < MOST_SILENT_S, "a machine is left billing without a job"

    def usd(self, until):
        minutes = math.ceil((until - self.began) / 60 - 1e-9)
        return self.lease.offer.usd_to_start + minutes / 60 * self.lease.usd_per_hour

    def set_up(self):
        self.job.sleep(self.world.setup_s())
        self.ready_at = self.beat_at = self.world.now
        self.run_job()

    def run_job(self, earlier_job=""):
        CloudJob(self).run(earlier_job)
        self.job.is_killed = True

    def ask_to_stop(self):
        self.was_asked = True

    def strike(self, fault):
        if fault == "lose":
            self.power_off(self.world.now)
        elif fault == "controller dies":
            self.kill()
        elif fault == "controller hangs":
            self.controller.is_killed = True
        else:
            self.job.is_killed = True
            if fault == "job dies":
                self.job = Actor(self.world, self, lambda: self.run_job("The job died."))

    # The rented machine.

    def sleep(self, seconds):
        """Oversleep, since the job's own pace would make the simulation slow."""
        self.job.sleep(max(seconds, self.world.round_s if self.running else ROUND_S / 3))

    def wait_until(self, condition, timeout_s):
        give_up = self.world.now + timeout_s
        while not (result := condition()) and self.world.now < give_up:
            self.sleep(0)
        return result

    def in_background(self, task):
        return self.job.spawn(task)

    def release_at(self, t):
        self.watchdog.release_at(t)

    @property
    def limit(self):
        return self.watchdog.limit

    @limit.setter
    def limit(self, t):
        self.watchdog.limit = t
        self.world.check_cap()

    def is_asked_to_stop(self):
        return self.was_asked

    def report(self, event, **values):
        self.leases[self.lease.id] = self.lease = replace(self.lease, machine=replace(self.lease.machine))
        self.lease.machine.add({"event": event, "t": self.world.now, **values})
        if event in ("halting", "rejoined", "ended"):
            self.world.counts[f"{event}: {values['why']}" if values.get("why") else event] += 1

    def upload(self, heavy):
        if heavy:
            self.sent += self.running
            self.saved |= {run_id: one.saved(self.world.now) for run_id, one in self.running.items()}
            self.job.sleep(0 if self.lease.machine.left else TRANSFER_S)
        files = {"saved": dict(self.saved), "finished": set(self.finished), "live": self.live}
        sent = SimpleNamespace(machine=self, events=len(self.journal), lease=self.lease, **files)
        self.job.call(lambda: self.world.copies.update({self.lease.id: sent}))

    def new_history(self):
        return self.history

    def ballast(self, size_bytes):
        return nullcontext()

    def nothing(self, *_):
        return 0

    notify = unsent_bytes = collect_strays = nothing
    usage = staticmethod(Usage)

    def fleet_bucket(self):
        job = self.job
        return SimpleNamespace(
            storage=lambda: job,
            funds=lambda: Funds(job, self.world.terms.usd),
            pull=lambda *_: job.call(self.pull),
            note_funds=self.nothing,
        )

    def start_controller(self, variables, **options):
        self.halting, self.status = False, None
        self.controller = Actor(self.world, self, self.control, 2 * self.world.timeout_s)
        return self

    def leftover_controller(self):
        return self if self.status is None else None

    # Its controller.

    def poll(self):
        return self.status

    def send_signal(self, number):
        self.halting = True

    def kill(self):
        self.controller.is_killed, self.status = True, -9 if self.status is None else self.status
        self.end_runs(self.world.now)

    def last_heartbeat(self):
        return self.beat_at

    def write(self, event):
        self.journal.append((self.session, json.dumps({"t": self.world.now} | event)))
        self.history.fold(self.session, json.loads(self.journal[-1][1]))

    def control(self):
        world, me = self.world, self.controller
        self.session = f"{len(self.history.sessions) + 1:04d}-{next(world.numbers):06x}"
        self.write({"event": "start", "lease": self.lease.id, "start": "fleet", "timeout_s": world.timeout_s})
        where = {
            "machine": self.lease.id,
            "host": "",
            "cores": 1,
            "memory_bytes": 0,
            "gpus": [],
            "joined": world.now,
        }
        self.write({"event": "machine", **where})
        self.write({"event": "ready", "machine": self.lease.id})
        presence = FleetPresence(me, self.history, "fleet", lambda: world.now)
        member = Member(self.session, me, self.history, presence, self.write, self.fetch)
        self.claims, self.roster = RunClaims(member, [], self.end_of), Roster(me, self.session, self.lease.id)
        self.membership = Membership(self.lease.id)
        with suppress(OSError):
            self.work()
            for run_id in list(self.running):
                self.end(run_id, "stopped")
        self.write({"event": "finish", "outcome": "stopped" if self.halting else "finished", "message": ""})
        self.end_runs(world.now)
        self.status = 0

    def work(self):
        world, busy_at = self.world, self.world.now
        while not self.halting:
            self.beat_at = world.now
            for run_id in self.claims.superseded():
                world.counts["takeovers of a live machine"] += 1
                self.end(run_id, "node_lost")
            for run_id, training in list(self.running.items()):
                if training.share(world.now) == 1:
                    self.end(run_id, "done")
                elif not training.is_timed and world.now > training.began + 60:
                    training.is_timed, times = (
                        True,
                        {"seconds": training.whole_s, "card": self.lease.offer.card},
                    )
                    self.write({"event": "measured", "run_id": run_id, **times})
            self.claims.review()
            has_room = len(self.running) < world.lanes(self.lease.offer)
            waiting = self.fill() if has_room else []
            attempts = {
                run_id: {"total": 1e6, "finished": 1e6 * one.share(world.now), "resumable": True}
                for run_id, one in self.running.items()
            }
            self.live = self.session, {"attempts": attempts}
            self.history.sessions[self.session].live = self.live[1]
            if self.running:
                busy_at = world.now
            elif (
                self.claims.all_owners_alive(busy_at)
                and self.membership.may_leave(waiting)
                and self.roster.leave()
            ):
                return
            ends = [
                one.began + (1 - one.first) * one.whole_s - world.now + 0.01 for one in self.running.values()
            ]
            self.controller.sleep(max(0.01, min([world.round_s if self.running else ROUND_S / 3, *ends])))

    def fill(self):
        """Start the longest runs that this machine wants, and return the ids of those that it left waiting."""
        world = self.world
        gone, view = self.roster.gone(), self.view()
        peers = [peer for peer in view.peers if peer.id not in gone]
        self.membership.review(world.now, peers, view.waiting, True, view.is_unsettled(gone))
        free = (run for run in world.runs if self.history.state(run) is State.WAITING)
        waiting = [run for run in free if run.id not in self.claims.elsewhere and run.id not in self.running]
        for run in sorted(
            waiting, key=lambda run: -world.seconds(run, self.lease.offer) * view.waiting.get(run.id, 1)
        ):
            has_room = len(self.running) < world.lanes(self.lease.offer)
            if has_room and self.membership.wants(run.id) and (event := self.claims.take(run, world.now)):
                self.write(event | {"machine": self.lease.id, "gpus": []})
                whole_s = world.seconds(run, self.lease.offer) * self.slowness
                self.running[run.id] = Training(
                    event["name"], world.now, self.saved.get(run.id, 0.0), whole_s
                )
        return [run.id for run in waiting]

    def fetch(self, run_id):
        copies = self.controller.call(lambda: list(self.world.copies.values()))
        self.saved[run_id] = max(one.saved.get(run_id, 0.0) for one in [*copies, self])
        self.fetched.append(run_id)
        self.world.counts["resumed elsewhere"] += self.saved[run_id] > 0
        self.controller.sleep(TRANSFER_S)

    def end(self, run_id, reason):
        training, now = self.running.pop(run_id), self.world.now
        self.busy_s += now - training.began
        self.sent.append(run_id)
        if reason == "done":
            self.finished.add((run_id, training.name))
        elif reason != "node_lost":
            self.saved[run_id] = min(training.share(now), 0.999)
        self.claims.release(self.ending(run_id, training.name, reason))
        self.world.maybe_strike(self.controller, 30)  # when the claim is ahead of the files

    def end_of(self, attempt):
        is_done = (attempt.run_id, attempt.name) in self.finished
        return self.ending(attempt.run_id, attempt.name, "done" if is_done else "node_lost")

    def ending(self, run_id, name, reason):
        state = {"reason": reason, "state": "done" if reason == "done" else "waiting"}
        saved = {"progress": self.saved.get(run_id, 0.0), "ended": self.world.now}
        return {"event": "end", "run_id": run_id, "name": name, **state, **saved}


@dataclass(eq=False)
class Slot:
    laptop: "Laptop"
    machine: Machine | None = None
    error: Exception | None = None
    provider = SimpleNamespace(is_cancelled=False)

    def leases(self):
        return [self.laptop.leases[self.machine.lease.id]] if self.machine else []


class Laptop(Reader):
    """Is what the product's `FleetManager` has for a `Laptop`, and for its `Machines` and `Listener`."""

    def __init__(self, world):
        super().__init__(world)
        self.command = Actor(world, self, self.attend, 20.0)
        self.provider, self.slots, self.own = self, [], {}  # its own leases have only what it wrote itself

    @property
    def is_off(self):
        return self.world.now > self.world.laptop_until

    def attend(self):
        world, command = self.world, self.command
        bucket = SimpleNamespace(
            url="bucket", fleet=world.terms, funds=lambda _: Funds(command, world.terms.usd)
        )
        bucket.publish = lambda: command.call(lambda: world.published.update(self.own))
        order = rent.Order(NOWHERE, world.cap_usd, True, "bucket", 900.0, 1800.0, MIRROR_EVERY_S, None, None)
        sweep = SimpleNamespace(settings=SimpleNamespace(cloud=world.limits))
        manager = FleetManager(sweep, bucket, self, self, lambda: order, laptop=self)
        manager.rent(SimpleNamespace(leases=world.planned), world.spares)
        while self.slots:
            with suppress(OSError):
                command.call(self.pull)
            ended = [slot for slot in self.slots if self.is_over(slot)]
            self.slots = [slot for slot in self.slots if slot not in ended]
            self.take_in(self.own)
            manager.step(ended)
            command.sleep(world.look_s)

    def is_over(self, slot):
        if machine := slot.machine:
            released = self.world.now if machine.is_off else None
            self.own[machine.lease.id] = replace(
                self.own[machine.lease.id], ready=machine.ready_at, released=released
            )
        return not machine or machine.is_off

    # The laptop.

    def new_id(self):
        return f"lease-{next(self.world.numbers)}"

    def write_down(self, name, offer, left_usd, order, fleet, paid_until):
        now = self.world.now
        lease = Lease(
            id=name,
            folder=NOWHERE,
            offer=offer,
            results=order.results,
            checkpoints_every_s=order.checkpoints_every_s,
            limit=now + budget.seconds(left_usd - offer.usd_to_start, offer.usd_per_hour),
            boot_by=now + order.boot_s,
            setup_s=order.setup_s,
            fleet=self.world.terms,
            paid_until=paid_until,
            **dict.fromkeys(["ordered", "rented", "launched"], now),
        )
        self.own[name] = self.leases[name] = lease
        return lease

    def fleet_leases(self):
        return list(self.leases.values())

    def is_stopped(self, results):
        return False

    def spares(self):
        return self.world.spares

    # Its machines.

    @property
    def is_renting(self):
        return any(not slot.machine or not slot.machine.ready_at for slot in self.slots)

    def rent(self, offers, order):
        world, slot = self.world, Slot(self)
        self.slots.append(slot)
        taken = [one.lease.offer.host for one in world.machines if one.lease.offer.host and not one.is_off]
        try:
            tries = (order.funding.write_down(one, order) for one in offers[:3] if one.host not in taken)
            if not (lease := next(filter(None, tries), None)):
                raise Unfinished("No machine could be had.")
        except Unfinished as error:
            slot.error = error
        else:
            slot.machine = Machine(world, lease, world.slowness(lease.offer))
            world.machines.append(slot.machine)
            world.check_cap()
        return slot

    def give_back(self, reason):
        for machine in self.world.machines:
            if not machine.ready_at and not machine.is_off:
                machine.power_off(self.world.now)

    def remote(self, lease):
        return next(one for one in self.world.machines if one.lease.id == lease.id)

    # Its listener.

    def say(self, text):
        self.world.counts["added" if text.startswith("Adding") else "replaced as slow"] += 1

    def warn(self, text):
        self.world.counts["warnings"] += 1


@dataclass
class World:
    """Is one fleet's life. A host's `slowness` is hidden from the product, and `losses` are spot machines' an hour."""

    seed: int
    runs: list
    planned: list
    cap_usd: float
    limits: Cloud
    spares: list = field(default_factory=list)
    slowness: Callable[[Offer], float] = lambda offer: 1.0
    losses: float = 0.0
    laptop_until: float = 60.0
    faults: list = field(default_factory=list)
    fault_rate: float = 0.0
    round_s: float = 2 * ROUND_S
    look_s: float = 120.0  # between the laptop's looks
    timeout_s: float = TIMEOUT_S
    shares_times: bool = False  # the machines work out the runs' times once for all, which is quicker
    longest_s: float = 1e6
    last_view = None

    def __post_init__(self):
        self.chance, self.counts, self.numbers = random.Random(self.seed), Counter(), count(1)
        self.now, self.loop, self._queue, self.away_until = 1.0, getcurrent(), [], 0.0
        self.objects, self.copies, self.published, self.machines, self.outbid = {}, {}, {}, [], []
        self.terms = FleetTerms("fleet", self.cap_usd, sum(one.usd_per_hour for one in self.planned), 0.0)
        self._seconds = {}

    def lanes(self, offer):
        return offer.gpus * offer.machines

    def seconds(self, run: Run, offer: Offer) -> float:
        """Return how long a run takes on a machine that is as fast as it claims."""
        if (key := (run.id, offer.card)) not in self._seconds:
            self._seconds[key] = spec_time(run, peak_tflops(offer.card, True))[0].alone_s
        return self._seconds[key] / (offer.host.speed if offer.host else 1.0)

    def setup_s(self):
        return SETUP_S * self.chance.uniform(0.7, 1.3)

    def wake(self, thread, after_s):
        heapq.heappush(self._queue, (self.now + after_s, next(self.numbers), thread))

    def maybe_strike(self, actor, weight=1):
        if not self.faults or self.chance.random() >= self.fault_rate * weight:
            return
        fault, host, seconds = self.faults.pop(), actor.host, self.chance.choice([20, 150, 400, 3000])
        self.counts[fault] += 1
        if fault == "outage":
            self.away_until = self.now + seconds
        elif fault == "cut off":
            host.cut_off_until = self.now + seconds
        elif fault == "pause":
            host.paused_until = self.now + seconds
        elif isinstance(host, Laptop):
            self.laptop_until = 0
        else:
            host.strike(fault if host.controller else "lose")
        actor.sleep(0)

    def check_cap(self):
        """Fail unless the bill would be within the cap if nothing but the watchdogs acted from now on."""
        most = sum(one.usd(one.ended or one.limit - budget.RELEASE_S + PROVIDER_S) for one in self.machines)
        assert most <= self.cap_usd + 1e-9, "the cap can be passed"

    def play(self) -> "World":
        Laptop(self)
        looked_at = self.now
        while self._queue:
            self.now, _, thread = heapq.heappop(self._queue)
            assert self.now < self.longest_s, "a machine is left billing"
            if self.now > looked_at + 60:
                for machine in (one for one in self.machines if not one.is_off):
                    machine.check_use(self.now)
                    is_at_risk = self.losses and machine.lease.offer.spot
                    if is_at_risk and self.chance.random() < self.losses * (self.now - looked_at) / 3600:
                        self.outbid.append(machine)
                        machine.power_off(self.now)
                looked_at = self.now
            thread.switch()
        self.now += SETTING_UP_S + PROVIDER_S
        assert all(one.is_off for one in self.machines), "a machine is left billing"
        for machine in self.machines:
            machine.check_use(machine.ended)
        assert self.usd <= self.cap_usd, "the cap was passed"
        (reader := Reader(self)).pull()
        done = [one for one in reader.history.all_attempts() if one.state is State.DONE]
        uploaded = {one for copy in self.copies.values() for one in copy.finished}
        assert all((one.run_id, one.name) in uploaded for one in done), (
            "a run counts as done without its files"
        )
        self.is_finished = all(reader.history.state(run) is State.DONE for run in self.runs)
        return self

    @property
    def usd(self):
        return sum(one.usd(one.ended) for one in self.machines)

    @property
    def hours(self):
        return max(one.ended for one in self.machines) / 3600

    @property
    def idle_usd(self):
        """Return what was paid for GPUs that had no run, from the end of each machine's set-up."""
        total = 0.0
        for one in (one for one in self.machines if one.ready_at):
            idle_s = one.ended - one.ready_at - one.busy_s / self.lanes(one.lease.offer)
            total += max(0.0, idle_s) / 3600 * one.lease.usd_per_hour
        return total


def schedule(seed: int) -> World:
    """Play a small fleet through this seed's faults, and return what happened."""
    chance = random.Random(seed)
    sizes = [chance.choice([2e4, 6e4, 2e5]) for _ in range(chance.randint(2, 8))]
    runs = [Run(f"run-{number}", {}, {}, tflop=size, min_seconds=120.0) for number, size in enumerate(sizes)]

    def machine(number):
        card, price = chance.choice([("A10", 0.4), ("RTX4090", 0.5), ("H100", 2.0)])
        shape = {
            "card": card,
            "gpus": (gpus := chance.choice([1, 1, 2])),
            "usd_to_start": chance.choice([0, 0.02]),
        }
        return offer(instance=str(number), usd_per_hour=price * gpus, spot=number % 2 == 1, **shape)

    offers = [machine(number) for number in range(10)]
    planned, is_short = offers[: chance.randint(2, 5)], chance.random() < 0.4
    hours = chance.uniform(0.1, 0.8) if is_short else 30
    faults = chance.choices(list(FAULTS), FAULTS.values(), k=chance.choice([0, 1, 2, 5]))
    world = World(
        seed,
        runs,
        planned,
        hours * sum(one.usd_per_hour for one in planned),
        Cloud(max_leases=5, finish_within=chance.choice([None, "30m"])),
        offers[len(planned) :],
        lambda offer: 4.0 if offer.instance == str(seed % 6) else 1.0,
        laptop_until=chance.choice([60, 60, 900, math.inf]),
        faults=list(faults),
        fault_rate=chance.choice([0.002, 0.01]),
    ).play()
    assert world.is_finished or faults or is_short, "nothing went wrong, and the sweep is not finished"
    world.counts.update(
        {"finished": world.is_finished, "with faults": bool(faults), "with too little money": is_short}
    )
    return world
