"""The one loop that starts attempts, hears how they do, and ends the sweep."""

import math
import queue
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

from sweeper.engine import pool as events
from sweeper.engine.actor import packages_digest
from sweeper.engine.faults import Faults
from sweeper.engine.ledger import HALT_AFTER, Ledger
from sweeper.engine.messages import Ending, Look, Order
from sweeper.engine.pool import Node, Pool, Seat
from sweeper.errors import SweeperError
from sweeper.model import Guide, Machine, Reason, Run, State, Sweep, Usage
from sweeper.project.code_version import Code
from sweeper.schedule.policy import Scheduler, Start, never_fits, threads
from sweeper.store.journal import History
from sweeper.store.jsonl import is_disk_full, write_json
from sweeper.store.results import Results

_BEAT_S = 0.5
_MOST_NAMED = 10
_MEASUREMENTS_EVERY_S = 30
# After `stop_grace`: for an actor that does not answer, and for another machine's last checkpoints.
_KILL_PATIENCE_S, _COPY_PATIENCE_S = 10, 120
_GPUS_PATIENCE_S = 20  # for all of a machine's actors, before its other cards are used without them


@dataclass
class Hooks:
    """What the rest of the product adds to a sweep."""

    stop_requested: Callable[[], bool]
    environment: Callable[[Run], dict[str, str]]
    messages: Callable[[], list[str]]
    guide: Guide | None = None
    scheduler: Scheduler | None = None  # in place of the usual one
    on_beat: Callable[[], None] = lambda: None
    idle_limit_s: float = math.inf  # once set up, the sweep stops when nothing has run for this long


@dataclass
class Active:
    order: Order
    seat: Seat
    look: Look
    grace_s: float | None = None  # the least that it has been given to stop in


class Controller:
    def __init__(
        self, sweep: Sweep, pool: Pool, ledger: Ledger, code: Code, hooks: Hooks, deadline: float | None
    ) -> None:
        self._sweep, self._pool, self._ledger, self._code, self._hooks = sweep, pool, ledger, code, hooks
        self._settings = sweep.settings
        # Stopping starts early enough for the slowest save to be over by the deadline.
        self._stop_at = deadline and deadline - self._settings.stop_grace
        results = Results(ledger.folder)
        self._runs = {result.id: result.run for result in results.runs}
        self._threads = {one.run_id: one.threads for one in results.history.all_attempts()}
        benched = map(History, ledger.folder.benches())
        self._scheduler = hooks.scheduler or Scheduler(
            self._settings.resources.per_gpu,
            [seen for history in (*benched, results.history) for seen in history.measurements.values()],
            [result.run for result in results.runs if result.state is not State.WAITING],
        )
        self._demands = {}  # a run for each kind of request
        for result in results.runs:
            if result.state is State.WAITING:
                run = result.run
                self._scheduler.add(run, result.attempts[-1].progress if result.attempts else 0.0)
                self._demands[run.gpus, run.cpus, run.gpu_memory_gib] = run
        self._active: dict[str, Active] = {}
        self._end: tuple[str, str] | None = None  # the outcome and its message, once stopping
        self._give_up_at = math.inf
        self._faults = Faults()
        self._joined: dict[str, set[str]] = {}  # by machine: its cards
        self._ready: dict[str, float] = {}  # by machine: since when
        self._checked = self._said_short = False
        self._first_code = self._last_code = code.digest()
        self._on_new_code = 0
        self._beat_at = self._measured_at = time.time()
        self._busy_at = time.monotonic()

    def run(self) -> tuple[str, str]:
        """The outcome, and a message for the user."""
        while True:
            now = time.time()
            if self._hooks.stop_requested():
                self._stop("stopped", "")
            elif self._ledger.disk_full:
                self._stop_for_disk("")
            elif self._stop_at and now >= self._stop_at:
                self._stop("deadline", "The time that the budget pays for is over.")
            machines = self._machines(now)
            enough = self._hooks.guide and self._hooks.guide.enough()
            if enough and not self._active:
                return self._end or ("finished", enough)
            exhausted = self._decide(now, machines) if machines and not self._end and not enough else False
            if not self._active and (self._end or (not self._scheduler.waiting and exhausted)):
                return self._end or ("finished", "")
            self._stop_if_idle(machines)
            if self._end and time.monotonic() > self._give_up_at:
                return self._end
            if now >= self._beat_at:
                self._beat(now, machines)
            with suppress(queue.Empty):
                self._handle(self._pool.events.get(timeout=0.1))
                while True:
                    self._handle(self._pool.events.get_nowait())

    def _machines(self, now: float) -> list[Machine]:
        nodes = [node for node in self._pool.nodes.values() if node.works]
        usable = [
            node
            for node in nodes
            if node.seats
            and (len(node.seats) >= node.gpu_count or now - self._ready[node.id] > _GPUS_PATIENCE_S)
        ]
        machines = [machine for node in usable if (machine := node.machine()).gpus or not node.gpu_count]
        if not self._checked and machines and len(machines) == len(nodes):
            self._checked = True
            for run in self._demands.values():
                if problem := never_fits(run, [node.when_all_are_up() for node in nodes]):
                    self._stop("error", f"{self._sweep.source}: {problem}")
        return machines

    def _decide(self, now: float, machines: list[Machine]) -> bool:
        """Start what should start. True when a search has nothing more to propose, or there is none."""
        while True:
            decision = self._scheduler.decide(now, machines, self._stop_at)
            for start in decision.starts:
                self._start(start, next(machine for machine in machines if machine.id == start.machine))
            for run_id in decision.pauses:
                self._stop_attempt(self._active[run_id], Reason.PAUSED, math.inf)  # however long its step
            guide = self._hooks.guide
            if guide is None:
                return True
            if self._scheduler.waiting or (self._active and not self._scheduler.has_room(now, machines)):
                return False
            if (proposal := guide.propose()) is None:
                return True
            run, record = proposal
            self._ledger.proposed(run, record)
            self._runs[run.id] = run
            self._scheduler.add(run)

    def _start(self, start: Start, machine: Machine) -> None:
        run, node = self._runs[start.run_id], self._pool.nodes[start.machine]
        on_first_gpu = (
            seat for seat in node.seats if (seat.machine.gpus and seat.machine.gpus[0].id in start.gpus[:1])
        )
        seat = next(on_first_gpu, node.seats[0])
        # A run keeps its thread count, or its sums would round differently after a resume.
        per_gpu = self._settings.resources.per_gpu
        size = len(self._runs) if self._sweep.space is None else 2**20
        count = self._threads.get(run.id) or start.threads or threads(run, size, per_gpu, machine)
        self._threads[run.id] = count
        code = self._code_for(run, node)
        name, earlier = self._ledger.begin(run, machine=node.id, gpus=start.gpus, code=code, threads=count)
        order = Order(run, name, earlier, list(start.gpus), count, self._hooks.environment(run), code)
        self._active[run.id] = Active(order, seat, Look(name, Usage(), None, {}))
        self._pool.launch(seat, order)

    def _code_for(self, run: Run, node: Node) -> str:
        if node.remote:
            return self._first_code  # what was shipped
        code = self._code.digest()
        if code != self._last_code:
            self._last_code, self._on_new_code = code, 0
            self._ledger.note("The code has changed. Runs that have started keep the old code.", "warning")
        if code != self._first_code and (count := self._on_new_code + 1) <= _MOST_NAMED:
            self._on_new_code = count
            rest = " So does every later one; the report lists them." if count == _MOST_NAMED else ""
            self._ledger.note(f"Run {run.label} gets the new code ({code[:6]}).{rest}", "warning")
        return code

    def _stop(self, outcome: str, message: str) -> None:
        if self._end is None:
            self._end, self._beat_at = (outcome, message), 0
            remote = any(active.seat.node.remote for active in self._active.values())
            spare = _COPY_PATIENCE_S if remote else _KILL_PATIENCE_S
            self._give_up_at = time.monotonic() + self._settings.stop_grace + spare
            for active in self._active.values():
                self._stop_attempt(active, Reason.STOPPED, self._settings.stop_grace)

    def _stop_if_idle(self, machines: list[Machine]) -> None:
        if self._active or not self._ready:
            self._busy_at = time.monotonic()
        elif time.monotonic() - self._busy_at > (limit := self._hooks.idle_limit_s):
            why = self._doing(machines) or ""
            self._stop("stalled", f"No run could start for {limit:g} s, so the sweep stopped. {why}".strip())

    def _stop_for_disk(self, detail: str) -> None:
        self._stop(
            "disk_full",
            f"The disk is full{detail and f' ({detail})'}. Finished runs and checkpoints are safe in "
            f"{self._ledger.folder.path}. Free some space, and the same command resumes.",
        )

    def _stop_attempt(self, active: Active, reason: Reason, grace_s: float) -> None:
        if active.grace_s is None or grace_s < active.grace_s:
            active.grace_s = grace_s
            self._pool.stop(active.seat, active.order, reason, grace_s)

    def _handle(self, event: events.Event) -> None:
        match event:
            case events.Ended(order, ending):
                self._ended(self._active.pop(order.run.id), ending)
            case events.Read(seat, reading):
                seat.machine = reading.machine
                for run_id, look in reading.attempts.items():
                    if (active := self._active.get(run_id)) and active.order.name == look.name:
                        self._observe(active, look)
            case events.Joined(seat):
                self._record_joining(seat)
            case events.Up(seat):
                seat.node.seats.append(seat)
                if seat.node.id not in self._ready:
                    self._ready[seat.node.id] = time.time()
                    self._ledger.write("ready", machine=seat.node.id)
            case events.Down(seat):
                seat.node.seats.remove(seat)
            case events.Gone(node):
                self._ledger.write("left", machine=node.id)
                self._ledger.note(f"Machine {node.id} is gone. Its runs resume elsewhere.", "warning")
            case events.Unusable(node, why) if node.alive:
                node.alive = False
                if any(other.alive for other in self._pool.nodes.values()):
                    self._ledger.note(f"{why}\nGoing on without machine {node.id}.", "error")
                else:
                    self._stop("error", why)
            case SweeperError():
                self._stop("error", str(event))
            case BaseException():
                raise event

    def _record_joining(self, seat: Seat) -> None:
        node, machine = seat.node, seat.hello.machine
        if node.id not in self._joined:
            # The machines that were there from the start have been costing money since then.
            late = node.remote and node.id not in self._pool.first_nodes
            self._joined[node.id] = set()
            self._ledger.write(
                "machine",
                machine=node.id,
                host=seat.hello.host,
                cores=min(machine.cores, node.cores),
                memory_bytes=machine.memory_bytes,
                gpus=[],
                joined=time.time() if late else self._ledger.started,
            )
            with suppress(OSError):
                write_json(
                    self._ledger.folder.packages(packages_digest(seat.hello.packages)), seat.hello.packages
                )
        for gpu in machine.gpus:
            if gpu.id not in self._joined[node.id]:
                self._joined[node.id].add(gpu.id)
                self._ledger.write("gpu", machine=node.id, gpu=vars(gpu))

    def _observe(self, active: Active, look: Look) -> None:
        advanced, active.look = look.step != active.look.step, look
        self._scheduler.observe(time.time(), active.order.run.id, look.usage)
        guide = self._hooks.guide
        if not guide or not advanced or active.grace_s is not None or look.step is None:
            return
        last_step = look.step + 1 == look.usage.total_steps  # there is nothing left to save
        if not guide.keep(active.order.run.id, look.step) and not last_step:
            self._stop_attempt(active, Reason.PRUNED, 0)

    def _ended(self, active: Active, ending: Ending | Reason) -> None:
        run = active.order.run
        if isinstance(ending, Reason):
            ending = self._ledger.unattended(run.id, active.order.name, ending)
        if ending.card_fault:
            ending = replace(ending, reason=Reason.NODE_LOST)
        self._check_cards(active, ending)
        if ending.reason is Reason.OUT_OF_MEMORY and self._scheduler.crowded(run.id, ending.host_memory):
            ending = replace(ending, reason=Reason.CROWDED)
            self._ledger.note(f"Run {run.label} ran out of memory while sharing. It gets more room.")
        usage = ending.look.usage
        if measurement := self._scheduler.ended(time.time(), run.id, ending.reason, usage):
            self._ledger.write("measured", **vars(measurement))
        state = self._ledger.end(run, ending)
        if state is State.WAITING:
            self._scheduler.add(run, (usage.saved_step or 0) / (usage.total_steps or 1))
        elif self._hooks.guide:
            self._hooks.guide.ended(run.id)
        if ending.reason is Reason.DISK_FULL:
            self._stop_for_disk(ending.message)
        if not self._end and (len(self._runs) > HALT_AFTER or self._sweep.space):
            furthest = max((other.look.usage.step or 0 for other in self._active.values()), default=0)
            if why := self._ledger.halt(furthest):
                self._stop("halted", why)

    def _check_cards(self, active: Active, ending: Ending) -> None:
        node = active.seat.node
        for gpu in set(self._faults.condemned(node.id, active.order.gpus, ending)) - node.broken:
            node.broken.add(gpu)
            self._checked = False  # what waits may no longer fit
            why = f"GPU {gpu} on {active.seat.hello.host} does not work: {ending.message}"
            if any(other.works for other in self._pool.nodes.values()):
                self._ledger.note(f"{why}\nGoing on without it.", "error")
            else:
                self._stop("error", f"{why}\nCheck it with nvidia-smi. The same command resumes the sweep.")

    def _beat(self, now: float, machines: list[Machine]) -> None:
        """Tell the folder's readers how things stand."""
        self._beat_at = now + _BEAT_S
        self._hooks.on_beat()
        for message in self._hooks.messages():
            self._ledger.note(message)
        if now - self._measured_at > _MEASUREMENTS_EVERY_S:
            self._measured_at = now
            for measurement in self._scheduler.measurements():
                self._ledger.write("measured", **vars(measurement))
        seconds_left = self._scheduler.seconds_left(now, machines) if machines else None
        if self._stop_at and seconds_left and now + seconds_left > self._stop_at and not self._said_short:
            self._said_short = True
            self._ledger.note(
                f"At the measured speed the sweep needs {seconds_left / 3600:.2f} h more, and the budget covers "
                f"{(self._stop_at - now) / 3600:.2f} h. Runs that cannot finish will not be started.",
                "warning",
            )
        live = {
            "t": now,
            "doing": self._doing(machines),
            "stopping": self._end is not None,
            "seconds_left": seconds_left,
            "gpus": [{"machine": machine.id, **vars(gpu)} for machine in machines for gpu in machine.gpus],
            "attempts": {
                run_id: {
                    "name": active.look.name,
                    "step": active.look.step,
                    "metrics": active.look.metrics,
                    "finished": active.look.usage.step,
                    "total": active.look.usage.total_steps,
                }
                for run_id, active in self._active.items()
            },
        }
        try:
            write_json(self._ledger.folder.live(self._ledger.session), live)
        except OSError as error:
            if not is_disk_full(error):
                raise
            self._ledger.disk_full = True

    def _doing(self, machines: list[Machine]) -> str | None:
        if self._end:
            return "Saving and stopping"
        if not machines:
            if self._ready:
                return "Waiting for a machine"
            return (
                f"Preparing ({self._settings.prepare})"
                if self._settings.prepare and self._joined
                else "Starting"
            )
        return None if self._active else self._scheduler.why_waiting(machines)
