"""Starts attempts, follows them, and ends the sweep."""

import math
import queue
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Protocol

from sweeper import clock
from sweeper.engine import disks
from sweeper.engine import pool as events
from sweeper.engine.agenda import Agenda
from sweeper.engine.clashes import SPOILT
from sweeper.engine.heartbeat import Heartbeat
from sweeper.engine.inventory import Inventory
from sweeper.engine.ledger import HALT_AFTER, Ledger
from sweeper.engine.messages import Assignment, Ending, Status
from sweeper.engine.others import Others
from sweeper.engine.pool import Actor, Node, Pool
from sweeper.engine.silence import Silence
from sweeper.engine.stalls import Stalls
from sweeper.errors import SweeperError
from sweeper.formatting import duration, gib
from sweeper.model import NEXT_STATE, Guide, Machine, Outcome, Reason, Run, State, Sweep
from sweeper.schedule.measurements import in_mode
from sweeper.schedule.policy import RunStart, Scheduler, threads
from sweeper.schedule.stacking import StackScheduler, proposals_at_once
from sweeper.store import restarts, resuming
from sweeper.store.journal import History
from sweeper.store.results import Results
from sweeper.store.series.curves import plain_name

# These follow `stop_grace`: for an actor that does not answer, and for another machine's last checkpoints.
_KILL_PATIENCE_S, _COPY_PATIENCE_S = 10, 120
_HURRIED_GRACE_S, _HURRIED_PATIENCE_S = 3.0, 1.5


class FleetRole(Protocol):
    """Makes the choices that a machine has only as one of a fleet."""

    doing: str | None  # why it stays although it has no run
    money_until: float | None  # when the fleet's money would be spent at today's rate

    def review(self, running: Collection[str]) -> None:
        """Take in how the fleet stands. Call it often."""

    def wants(self, run: Run) -> bool: ...

    def may_leave(self, waiting: Collection[Run]) -> bool: ...


@dataclass(frozen=True)
class Limits:
    """Holds how long a controller may run, and how much of a machine it may use."""

    deadline: float | None = None  # when to have saved, in Unix time
    idle_s: float = math.inf  # the sweep stops when it has got nowhere for this long
    cores: float = math.inf
    memory_bytes: float = math.inf
    workers: int = 1  # how many were started to share the sweep
    runs: float = math.inf  # at once

    def share_of(self, machine: Machine, held_bytes: int) -> Machine:
        """Return as much of a machine as may be used. The runs hold `held_bytes` of that."""
        return replace(
            machine,
            cores=min(machine.cores, self.cores),
            memory_bytes=int(min(machine.memory_bytes, self.memory_bytes)),
            available_bytes=int(min(machine.available_bytes, max(0, self.memory_bytes - held_bytes))),
        )


@dataclass(frozen=True)
class Hooks:
    """Holds the controller's calls to the process that it runs in."""

    stop_requested: Callable[[], bool]
    in_a_hurry: Callable[[], bool] = lambda: False  # every process has had SIGTERM, and SIGKILL comes soon
    environment: Callable[[Run], dict[str, str]] = lambda run: {}
    on_beat: Callable[[], None] = lambda: None
    # This lets a lone controller become one of several workers. It is told whether a machine has been set up.
    cooperate: Callable[[bool], None] = lambda ready: None


@dataclass
class _Active:
    assignment: Assignment
    actor: Actor
    status: Status
    stack: Assignment  # that of its process, which is its own unless it is a further member of a stack
    grace_s: float | None = None  # the least time that it has been given to stop in
    why: str = ""  # it is being pruned, and this is the reason to record


class Controller:
    def __init__(
        self,
        sweep: Sweep,
        pool: Pool,
        ledger: Ledger,
        code: str,
        hooks: Hooks,
        limits: Limits,
        new_guide: Callable[[Sweep], Guide | None] = lambda sweep: None,
        scheduler: Scheduler | None = None,
        fleet: FleetRole | None = None,
    ) -> None:
        """`new_guide` is called again whenever the user has steered the sweep."""
        assert ledger.clashes
        self._sweep, self._pool, self._ledger, self._hooks = sweep, pool, ledger, hooks
        self._limits, self._new_guide, self._fleet = limits, new_guide, fleet
        self._guide = None if ledger.claims else new_guide(sweep)  # a worker's is made as it begins
        # Stopping starts early enough for the slowest save to be over by the deadline.
        self._stop_at = limits.deadline and limits.deadline - sweep.settings.stop_grace
        results = Results(ledger.folder)
        self._threads: dict[str, int] = {}
        self._scheduler = scheduler or _scheduler(sweep, results, ledger)
        self._agenda = Agenda(sweep, results, ledger, self._scheduler, code)
        fail = partial(self._stop, Outcome.ERROR)
        self._inventory = Inventory(pool, ledger, sweep.source, self._agenda.waiting, fail, self._limited)
        self._stalls = Stalls(sweep.settings, limits.idle_s, ledger.warn, time.monotonic())
        self._heartbeat = Heartbeat(ledger, self._scheduler, self._stop_at)
        self._code = code  # the digest of the project as it was when the sweep was started
        self._clashes, self._silence = ledger.clashes, Silence()
        self._clashes.recall(code, self._agenda.runs)
        self._active: dict[str, _Active] = {}
        self._end: tuple[Outcome, str] | None = None  # the outcome and its message, once stopping
        self._give_up_at = math.inf
        self._others: Others | None = None
        self._scheduler.claim = self._claim
        if fleet:
            self._scheduler.wanted = fleet.wants

    def run(self) -> tuple[Outcome, str]:
        """Run the sweep, and return its outcome and a message for the user."""
        while True:
            now = clock.now()
            stop_at = self._stop_at and clock.deadline(self._stop_at)
            if self._hooks.stop_requested() or self._agenda.is_stopped():
                self._stop(Outcome.STOPPED, "")
            elif self._ledger.write_error:
                self._stop_for_disk(self._ledger.write_error)
            elif stop_at and now >= stop_at:
                whose = "This worker's time" if self._ledger.claims else "The time that the budget pays for"
                self._stop(Outcome.DEADLINE, f"{whose} is over.")
            if self._end and self._hooks.in_a_hurry():
                self._stop_attempts(
                    min(self._sweep.settings.stop_grace, _HURRIED_GRACE_S), _HURRIED_PATIENCE_S
                )
            machines = self._inventory.usable(now)
            if now >= self._heartbeat.due_at or not self._active:
                self._hooks.cooperate(bool(self._inventory.ready_at))
                self._steer(machines)
            if self._ledger.claims:
                self._follow_others()
            enough = self._guide and self._guide.enough()
            if enough and not self._active:
                return self._end or (Outcome.FINISHED, enough)
            exhausted = (
                self._decide(now, machines, stop_at) if machines and not self._end and not enough else False
            )
            for run_id in () if self._end else self._scheduler.regroup(exhausted):
                self._stop_attempt(self._active[run_id], Reason.PAUSED, math.inf)
            if not self._active and (self._end or self._is_done(exhausted)):
                return self._end or (Outcome.FINISHED, "")
            is_busy = bool(self._active or (self._fleet and self._fleet.doing))
            if why := self._stalls.check(time.monotonic(), is_busy, bool(self._inventory.ready_at)):
                self._stop(Outcome.STALLED, f"{why} {self._why_idle(machines) or ''}".strip())
            if self._end and time.monotonic() > self._give_up_at:
                if self._others and self._hooks.in_a_hurry():
                    self._ledger.recover()  # now, since ending a Ray that is half dead may take too long
                return self._end
            if now >= self._heartbeat.due_at:
                self._beat(now, machines)
            with suppress(queue.Empty):
                self._handle(self._pool.events.get(timeout=0.1))
                while True:
                    self._handle(self._pool.events.get_nowait())

    def _limited(self, machine: Machine) -> Machine:
        processes = (one for one in self._active.values() if one.stack is one.assignment)
        return self._limits.share_of(machine, sum(one.status.usage.host_bytes for one in processes))

    def _is_done(self, exhausted: bool) -> bool:
        """Say whether a controller that has no run going can end."""
        if not (exhausted and not self._scheduler.waiting) and not self._scheduler.leaves_the_rest():
            return False
        if self._others and not self._others.may_leave(self._guide):
            return False
        return not self._fleet or self._fleet.may_leave(self._agenda.waiting)

    def _claim(self, run: Run) -> bool:
        if not (claimed := self._agenda.claim(run)) and self._others:
            self._others.doubt()
        return claimed

    def _follow_others(self) -> None:
        """Act on what the sweep's other workers have done."""
        if not self._others:
            self._others = Others(self._ledger, self._agenda)
            self._guide = self._new_guide(self._agenda.sweep)
        self._others.follow(self._active, self._guide)
        for run_id in self._others.superseded():
            if (active := self._active.get(run_id)) and active.grace_s != 0:
                text = "was taken over by another worker, which took this one for dead. It is ended here."
                self._ledger.warn_of_run("taken over", active.assignment.run, text)
                self._stop_attempt(active, Reason.NODE_LOST, 0)
        if self._fleet and not self._end:
            self._fleet.review(self._active)

    def _steer(self, machines: list[Machine]) -> None:
        """Act on a changed grid or settings and on the user's requests, if the folder has any that are new."""
        if self._end or self._sweep.bench or not self._agenda.has_news():
            return
        self._agenda.update(self._active, machines)
        if self._agenda.is_stopped():
            self._stop(Outcome.STOPPED, "")
        self._heartbeat.check_budget_again()
        sweep = self._agenda.sweep
        self._ledger.retries, self._scheduler.per_gpu = (
            sweep.settings.retries,
            sweep.settings.resources.per_gpu,
        )
        self._guide = self._new_guide(sweep)
        if sweep.space:  # the new guide has given its proposals the new settings
            self._agenda.update(self._active, machines)
        for run_id, active in self._active.items():
            if why := self._agenda.why_unwanted(run_id):
                self._prune(active, why, self._sweep.settings.stop_grace)

    def _prune(self, active: _Active, why: str, grace_s: float) -> None:
        if not active.why:
            active.why = why
            self._ledger.note(f"Ending run {active.assignment.run.label}: {why}.")
            self._stop_attempt(active, Reason.PRUNED, grace_s)

    def _decide(self, now: float, machines: list[Machine], stop_at: float | None) -> bool:
        """Start what should start. Return True if there is no search, or it has nothing more to propose."""
        stop_at = self._fleet.money_until if self._fleet else stop_at
        self._scheduler.most_at_once = self._most_at_once()
        self._scheduler.workers = max(self._limits.workers, self._others.workers if self._others else 1)
        while True:
            decision = self._scheduler.decide(now, machines, stop_at)
            for start in decision.starts:
                self._start(start, next(machine for machine in machines if machine.id == start.machine))
            for run_id in decision.pauses:
                self._stop_attempt(self._active[run_id], Reason.PAUSED, math.inf)  # however long its step
            guide = self._guide
            if guide is None:
                return True
            if self._scheduler.waiting or (self._active and not self._scheduler.has_room(now, machines)):
                return False
            for run, record in islice(iter(guide.propose, None), proposals_at_once(self._agenda.sweep)):
                self._ledger.proposed(run, record)
                self._agenda.add(run)
            if not self._scheduler.waiting:
                return True

    def _most_at_once(self) -> float:
        """Return how many runs may be going here: what `-j` allows, unless they would read each other's files."""
        if not (why := self._clashes.why_one_at_a_time()):
            return self._limits.runs
        self._ledger.warn_once(why)
        # Each machine of a fleet has its own disk.
        claims = None if self._fleet else self._ledger.claims
        return 0 if claims and claims.elsewhere else 1

    def _start(self, start: RunStart, machine: Machine) -> None:
        runs = [self._agenda.take(run_id) for run_id in (start.run_id, *start.others)]
        run, node = runs[0], self._pool.nodes[start.machine]
        owners = (one for one in node.actors if one.machine.gpus and one.machine.gpus[0].id in start.gpus[:1])
        actor = next(owners, node.actors[0])
        # A run keeps its thread count, or its sums would round differently after a resume.
        size = len(self._agenda.runs) if self._agenda.sweep.space is None else 2**20
        size = int(min(size, self._limits.runs))
        counts = (one.threads for one in reversed(self._ledger.history.attempts.get(run.id, [])))
        kept = next(filter(None, counts), self._threads.get(run.id))
        count = kept or start.threads or threads(run, size, self._scheduler.per_gpu, machine)
        first, *others = (self._begin(member, start, node, count) for member in runs)
        added = (self._agenda.added_with(member.id) for member in runs if self._sweep.settings.prepare)
        unprepared = {one.id: one for each in added for one in each}
        stack = replace(first, others=others, unprepared=list(unprepared.values()))
        for member in stack.members:
            self._active[member.run.id] = _Active(member, actor, Status(member.name), stack)
        self._pool.launch(actor, stack)

    def _begin(self, run: Run, start: RunStart, node: Node, threads: int) -> Assignment:
        self._threads[run.id] = threads
        placement = {"machine": node.id, "gpus": start.gpus, "code": self._code, "threads": threads}
        stacked = {"stacked": 1 + len(start.others)} if start.others else {}
        name, earlier = self._ledger.begin(run, node.remote, **placement, **stacked)
        self._clashes.begin(run, name, node.id if node.remote else None)
        self._silence.start(time.monotonic(), run.id)
        env, gpus = self._hooks.environment(run), list(start.gpus)
        return Assignment(run, name, earlier, gpus, threads, env, self._code, start.mps, self._sweep.name)

    def _stop(self, outcome: Outcome, message: str) -> None:
        if self._end is None:
            self._end, self._heartbeat.due_at = (outcome, message), 0
            # Saving into a folder that was deleted would only bring half of it back.
            grace_s = self._sweep.settings.stop_grace if self._ledger.folder.exists() else 0
            remote = any(active.actor.node.remote for active in self._active.values())
            self._stop_attempts(grace_s, _COPY_PATIENCE_S if remote else _KILL_PATIENCE_S)

    def _stop_attempts(self, grace_s: float, patience_s: float) -> None:
        self._give_up_at = min(self._give_up_at, time.monotonic() + grace_s + patience_s)
        for active in self._active.values():
            self._stop_attempt(active, Reason.STOPPED, grace_s)

    def _stop_for_disk(self, error: str) -> None:
        self._stop(Outcome.DISK_FULL, disks.explain(self._ledger.folder, error))

    def _stop_attempt(self, active: _Active, reason: Reason, grace_s: float) -> None:
        if active.grace_s is None or grace_s < active.grace_s:
            active.grace_s = grace_s
            if reason is Reason.PRUNED:
                self._scheduler.pruned(active.assignment.run.id, is_urgent=bool(active.why and grace_s))
                self._silence.end(time.monotonic(), active.assignment.run.id, finished=False)
            self._pool.stop(active.actor, active.assignment, reason, grace_s)

    def _handle(self, event: events.Event) -> None:
        self._inventory.handle(event)
        match event:
            case events.Ended(assignment, ending):
                self._process_ended(assignment, ending)
            case events.Read(_, reading):
                for run_id, status in reading.attempts.items():
                    if (active := self._active.get(run_id)) and active.assignment.name == status.name:
                        self._observe(active, status)
                        self._listen(
                            active, reading.machine, len(reading.attempts) - len(active.stack.others)
                        )
            case events.Preparing(actor, activity) if actor.node.alive:
                self._stalls.preparing(time.monotonic(), actor.node.id, actor.info.host, activity)
            case events.Up(Actor(node)) | events.Gone(node) | events.Unusable(node):
                self._stalls.forget(node.id)
            case SweeperError():
                self._stop(Outcome.ERROR, str(event))
            case BaseException():
                raise event

    def _observe(self, active: _Active, status: Status) -> None:
        advanced, active.status = status.step != active.status.step, status
        run_id, guide = active.assignment.run.id, self._guide
        self._scheduler.observe(clock.now(), run_id, status.usage)
        self._warn_of(active.assignment, status)
        # Before its first step it may be filling a cache, which the next run would find half written.
        if status.step is not None and self._clashes.is_doomed(run_id, status.name):
            self._stop_attempt(active, Reason.PAUSED, 0)
        if why := _diverged(self._sweep, status):
            self._prune(active, why, 0)
        if not guide or not advanced or active.grace_s is not None or status.step is None:
            return
        if run_id not in self._agenda.runs:  # it has left the grid, and is left to finish
            return
        last_step = status.step + 1 == status.usage.total_steps  # pruning now would save no time
        if not guide.keep(run_id, status.step) and not last_step:
            grace_s = self._sweep.settings.stop_grace if status.usage.resumable else 0  # it may come back
            self._stop_attempt(active, Reason.PRUNED, grace_s)

    def _listen(self, active: _Active, machine: Machine, on_actor: int) -> None:
        gpus = machine.gpus if active.assignment.gpus else ()
        use = max((gpu.use or 0.0 for gpu in gpus), default=0.0)
        self._silence.observe(time.monotonic(), active.assignment.run.id, active.status, use, on_actor > 1)

    def _warn_of(self, assignment: Assignment, status: Status) -> None:
        run, usage = assignment.run, status.usage
        if status.warning:
            self._ledger.warn_once(status.warning)
        if clash := self._clashes.check(run, assignment.name):
            self._ledger.warn(clash)
        if usage.old_schedule:
            text = f"is extended, but {usage.old_schedule}. It will differ from a fresh run of this length."
            self._ledger.warn_of_run("old schedule", run, text)

    def _process_ended(self, stack: Assignment, ending: Ending | Reason) -> None:
        if isinstance(ending, Reason):
            endings = [self._ledger.ending_from_log(one.run.id, one.name, ending) for one in stack.members]
        else:
            unstarted = (replace(ending, status=Status(one.name)) for one in stack.others)
            endings = [ending, *(ending.others or unstarted)]
        # The first member that was not pruned speaks for the process.
        pairs = sorted(
            zip(stack.members, endings, strict=True), key=lambda pair: pair[1].reason is Reason.PRUNED
        )
        for number, (member, own) in enumerate(pairs):
            self._ended(self._active.pop(member.run.id), own, is_first=number == 0)

    def _ended(self, active: _Active, ending: Ending, is_first: bool) -> None:
        run, is_stacked = active.assignment.run, bool(active.stack.others)
        self._silence.end(time.monotonic(), run.id, ending.reason is Reason.DONE)
        if self._hooks.in_a_hurry() and ending.reason not in (Reason.DONE, Reason.PRUNED):
            ending = replace(ending, reason=Reason.STOPPED, message="", gpu_fault=False)  # the signal did it
        if active.why and ending.reason not in (Reason.DONE, Reason.DISK_FULL):  # it is not to be tried again
            ending = replace(ending, reason=Reason.PRUNED, message=active.why, gpu_fault=False)
        if ending.gpu_fault:
            ending = replace(ending, reason=Reason.NODE_LOST)
        if ending.leaves_mps:
            self._scheduler.keep_from_mps(run.id)
            if ending.reason is Reason.NODE_LOST:
                text = "was ended by a fault under MPS, which may be another run's. That spends no retry."
                self._ledger.warn_of_run("mps", run, text)
        if is_first:
            self._inventory.attempt_ended(active.actor, active.assignment.gpus, ending)
        if ending.reason is Reason.OUT_OF_MEMORY and not is_stacked:
            ending = self._if_crowded(run, ending)
        usage = ending.status.usage
        self._warn_of(active.assignment, ending.status)
        try:
            ending = self._clashes.end(run.id, ending)
        except OSError as error:  # a spoilt attempt's files could not be moved
            ending = replace(ending, reason=Reason.DISK_FULL, message=str(error))
        if ending.reason is Reason.DONE:
            with self._ledger.noting_errors():
                self._clashes.copy_files(run.id, active.assignment.name)
        if is_spoilt := ending.message.startswith(SPOILT):
            self._ledger.warn_of_run(
                "spoilt", run, f"{ending.message}. It starts afresh, and spends no retry."
            )
        if measurement := self._scheduler.ended(clock.now(), run.id, ending.reason, usage):
            self._ledger.write("measured", **vars(measurement))
        if is_stacked and NEXT_STATE[ending.reason] is State.FAILED:
            ending = self._excused(active.stack, ending, is_first)
        if again := self._agenda.goes_on(run, self._ledger.end(run, ending)):
            self._agenda.add(again, (usage.saved_step or 0) / (usage.total_steps or 1))
            lost_work = usage.step and usage.saved_step is None and not is_spoilt
            if lost_work and resuming.starts_over(
                self._sweep, self._ledger.folder, run, self._ledger.names(run.id)
            ):
                text = restarts.outlook(self._sweep, self._ledger.folder, run, self._ledger.names(run.id))
                self._ledger.warn_of_run("starts over", run, text)
        elif self._guide and run.id in self._agenda.runs:
            self._guide.ended(run.id)
            self._agenda.revive(self._guide.returning(run.id))
        if ending.reason is Reason.DISK_FULL:
            self._stop_for_disk(ending.message)
        if not self._end and (len(self._agenda.runs) > HALT_AFTER or self._sweep.space):
            furthest = max((other.status.usage.step or 0 for other in self._active.values()), default=0)
            if why := self._ledger.halt(furthest):
                self._stop(Outcome.HALTED, why)

    def _if_crowded(self, run: Run, ending: Ending) -> Ending:
        """Return the ending of a run that ran out of memory, changed if it may get more."""
        if self._scheduler.crowded(run.id, ending.host_memory):
            self._ledger.note(f"Run {run.label} ran out of memory while sharing. It gets more room.")
        elif (gpu := ending.gpu) and not ending.host_memory and self._scheduler.wait_for_others(run.id, gpu):
            self._ledger.warn(
                f"Run {run.label} ran out of memory while other processes held {gib(gpu.used_bytes)} of GPU "
                f"{gpu.id}. It waits for more room."
            )
        else:
            return ending
        return replace(ending, reason=Reason.CROWDED)

    def _excused(self, stack: Assignment, ending: Ending, is_first: bool) -> Ending:
        """Return the ending of a member whose stack has failed. It may be another's fault, and spends no retry."""
        is_full = ending.reason is Reason.OUT_OF_MEMORY
        if is_first:
            what = "ran out of memory, and is halved" if is_full else "failed, and its members go on singly"
            text = f"and {len(stack.others)} more were in a stack that {what}: {ending.message}"
            self._ledger.warn_of_run(f"stack {what}", stack.run, text)
        reason = Reason.CROWDED if is_full else Reason.PAUSED
        return replace(ending, reason=reason, message=f"its stack failed: {ending.message}")

    def _beat(self, now: float, machines: list[Machine]) -> None:
        self._hooks.on_beat()
        doing = self._why_idle(machines) if self._inventory.ready_at else "Starting"
        doing = "Saving and stopping" if self._end else self._stalls.describe(time.monotonic()) or doing
        running = {run_id: active.status for run_id, active in self._active.items()}
        silent = self._silence.silent(time.monotonic())
        for run_id, seconds in silent.items():
            text = (
                f"has shown no output, metric or GPU use for {duration(seconds)}. "
                f"To end it: sweeper stop {self._ledger.folder.name} {run_id}"
            )
            self._ledger.warn_of_run("silent", self._active[run_id].assignment.run, text)
        for active in map(self._active.__getitem__, self._silence.hung()):
            if not active.assignment.run.timeout_s:  # with one, the user has said how long it may wait
                self._stop_attempt(active, Reason.TIMEOUT, self._sweep.settings.stop_grace)
        self._heartbeat.write(now, machines, running, silent, doing=doing, stopping=self._end is not None)

    def _why_idle(self, machines: list[Machine]) -> str | None:
        """Return why nothing is running, once a machine has been set up."""
        if self._active or not self._inventory.ready_at:
            return None
        if self._fleet and self._fleet.doing:
            return self._fleet.doing
        if self._others and machines and not self._scheduler.waiting:
            return "Waiting to hear from the other workers"
        return self._scheduler.why_waiting(machines) if machines else "Waiting for a machine"


def _diverged(sweep: Sweep, status: Status) -> str | None:
    """Return why `metric.nan` prunes a run, if it does."""
    metric = sweep.settings.metric
    if not metric or metric.nan != "prune":
        return None
    name = metric.name if metric.name in status.metrics else plain_name(metric.name)
    if isinstance(value := status.metrics.get(name), float) and not math.isfinite(value):
        return f"{name} is {'NaN' if math.isnan(value) else 'infinite'} at step {status.step}"
    return None


def _scheduler(sweep: Sweep, results: Results, ledger: Ledger) -> Scheduler:
    """Return a scheduler that knows what earlier sessions and benches have measured."""
    histories = (*map(History, results.folder.benches()), results.history)
    measured = [one for history in histories for one in history.measurements.values()]
    measured = in_mode(measured, sweep.settings.resources.sharing)
    others = [result.run for result in results.runs if result.state is not State.WAITING]
    settings = sweep.settings
    usual = settings.resources.per_gpu, measured, others, settings.resources.sharing
    most = None if settings.stack_size == "auto" else settings.stack_size
    return (
        StackScheduler(*usual, settings.stack, most, ledger.checkpoint)
        if settings.stack
        else Scheduler(*usual)
    )
