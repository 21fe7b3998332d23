"""Decides which runs share one call of the entry, and when a stack is formed anew.

To the rest of the scheduler a stack is one attempt: that of its first run, with the time of them all.
"""

import hashlib
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

from sweeper import axis_names
from sweeper.formatting import listed
from sweeper.model import GIB, Machine, Measurement, Reason, Run, SharingMode, Sweep, Usage
from sweeper.nested import flatten
from sweeper.schedule.capacity import HEADROOM, PerGpu
from sweeper.schedule.forecast import declared_time
from sweeper.schedule.hosts import SharedMachine
from sweeper.schedule.placing import Placement
from sweeper.schedule.policy import Decision, RunStart, Scheduler
from sweeper.schedule.running import TrackedAttempt
from sweeper.schedule.waiting import Task

MOST_STACKED = 64  # unless `stack_size` says more
_SAME = 1.05  # a smaller stack must be this much quicker for each member to be preferred
_RESTARTS_WORTH = 3  # forming a stack anew must save this many times what it took to start
_LEAST_START_S = 1.0
_MOST_PROPOSED, _LEAST_BATCHES = 8, 8


def kind(run: Run, keys: Sequence[str]) -> Hashable:
    """Return what is equal for runs that may be stacked, if they are at the same checkpoint."""
    env = {name: value for name, value in run.env.items() if name != "SWEEPER_HYDRA"}  # it numbers the jobs
    alone = run.id if (run.gpus or 1) > 1 else None
    shared = _unstacked(run.params, keys), _unstacked(flatten(run.config), keys), env
    return hashlib.sha256(
        repr((shared, run.identity.get("of"), run.extent, run.gpus, run.cpus, alone)).encode()
    ).digest()


def _unstacked(values: Mapping[str, Any], keys: Sequence[str]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if not is_stacked(key, keys)}


def notes(sweep: Sweep) -> list[str]:
    """Name the values that follow from a `stack` key without being one, and so keep runs apart."""
    if not (keys := sweep.settings.stack) or not sweep.runs:
        return []
    point, values = _unstacked(sweep.runs[0].params, keys), _unstacked(flatten(sweep.runs[0].config), keys)
    alike = list(islice((run for run in sweep.runs if _unstacked(run.params, keys) == point), MOST_STACKED))
    configs = [flatten(run.config) for run in alike]
    derived = [
        key for key, value in values.items() if any(repr(one.get(key)) != repr(value) for one in configs)
    ]
    fix = "If your entry reads that from each member's own config, add it to sweeper.stack."
    variables = [
        f"sweeper.env.{name}"
        for name, value in sweep.runs[0].variables.items()
        if any(run.variables.get(name) != value for run in alike)
    ]
    fixes = {fix: derived, "A stack is one process, with one value for each variable.": variables}
    return [
        f"Runs that differ in {listed(names)} share no stack. {text}"
        for text, names in fixes.items()
        if names
    ]


def is_stacked(axis: str, keys: Sequence[str]) -> bool:
    """Say whether members may differ on an axis. They go through one loop, so their length is no such axis."""
    return any(f"{axis}.".startswith(f"{key}.") for key in keys) and not axis_names.is_length(axis)


def proposals_at_once(sweep: Sweep) -> int:
    """Return how many runs a search is to propose for a free slot. Those of one batch learn nothing from each other."""
    settings = sweep.settings
    searched = set(sweep.axes) - set(axis_names.repeats(settings.repeat, sweep.axes))
    if not settings.search or not any(is_stacked(axis, settings.stack) for axis in searched):
        return 1
    if settings.stack_size != "auto":
        return settings.stack_size
    return max(1, min(_MOST_PROPOSED, (settings.search.runs or 2**20) // _LEAST_BATCHES))


@dataclass(eq=False)
class _Stack:
    attempt: TrackedAttempt
    members: list[Task]
    kept: list[str]  # the ids of the members that have not been pruned
    start_s: float | None = None  # how long its first step was in coming
    is_urgent: bool = False  # the user is waiting for a member to end
    is_over: bool = False
    measurement: Measurement | None = None


@dataclass
class _Kind:
    """Holds what is known of stacks of one kind of run."""

    seconds: dict[int, float] = field(default_factory=dict)  # for each member, by the stack's size
    sizes: set[int] = field(default_factory=set)  # that have been started, timed or not
    most: float = math.inf  # a larger one has run out of memory

    def best_size(self, waiting: int) -> float:
        """Return the size that has been quickest. While it is the smallest yet, a long queue tries half of it."""
        if not self.seconds:
            return self.most
        least = min(self.seconds.values())
        best = max(size for size, seconds in self.seconds.items() if seconds <= least * _SAME)
        if best == min(self.sizes) and 1 < best <= waiting / 2:
            return min(best // 2, self.most)
        return self.most if best == max(self.seconds) else min(best, self.most)


class StackScheduler(Scheduler):
    def __init__(
        self,
        per_gpu: PerGpu,
        measurements: Iterable[Measurement],
        known: Iterable[Run],
        mode: SharingMode,
        keys: Sequence[str],
        most: int | None,
        checkpoint: Callable[[str], int] = lambda run_id: 0,
    ) -> None:
        """`most` is the user's limit on a stack. `checkpoint` returns the step at which a run would resume."""
        super().__init__(per_gpu, measurements, known, mode)
        self._keys, self._most, self._checkpoint = keys, most or MOST_STACKED, checkpoint
        self._kinds: defaultdict[Hashable, _Kind] = defaultdict(_Kind)
        self._alike: defaultdict[Hashable, dict[str, Task]] = defaultdict(dict)  # waiting, by kind and step
        self._place: dict[str, Hashable] = {}  # each waiting run's key in that
        self._declared_s = 0.0  # of all that are waiting
        self._most_for: dict[str, int] = {}  # by run: the largest stack that it may be in
        self._stacks: dict[str, _Stack] = {}  # by each member's id
        self._machines: Sequence[Machine] = ()  # this and the next are those of the last decision
        self._budget_s = math.inf

    @property
    def _runs_going(self) -> int:
        return len(self._stacks)

    def add(self, run: Run, progress: float = 0.0) -> None:
        super().add(run, progress)
        task = self._unfinished[run.id]
        task.stacked = 1
        self._place[run.id] = kind(run, self._keys), self._checkpoint(run.id), task.progress
        self._alike[self._place[run.id]][run.id] = task
        self._declared_s += _declared_s(task)

    def remove(self, run_id: str) -> None:
        self._leave_queue(self._unfinished[run_id])
        super().remove(run_id)

    def _leave_queue(self, task: Task) -> None:
        place = self._place.pop(task.run.id)
        del self._alike[place][task.run.id]
        self._declared_s -= _declared_s(task)

    def decide(self, now: float, machines: Sequence[Machine], deadline: float | None = None) -> Decision:
        self._budget_s = math.inf if deadline is None else deadline - now
        self._machines = machines
        decision = super().decide(now, machines, deadline)
        return replace(decision, pauses=[self._stacks[run_id].kept[0] for run_id in decision.pauses])

    def _start(self, now: float, task: Task, placement: Placement, jumped: bool) -> RunStart:
        alike, most = self._alike[self._place[task.run.id]], self._size(task, placement)
        members = [task]
        for other in list(alike.values()):
            if len(members) >= most:
                break
            if other is task or self._most_for.get(other.run.id, most) < most or not self.wanted(other.run):
                continue
            if self.claim(other.run):
                members.append(other)
                self._waiting.take(other)
            else:
                self.remove(other.run.id)
        for member in members:
            self._leave_queue(member)
        start, ids = super()._start(now, task, placement, jumped), [member.run.id for member in members]
        task.stacked, task.time = len(members), task.time and task.time.times(len(members))
        self._kinds[kind(task.run, self._keys)].sizes.add(len(members))
        self._stacks |= dict.fromkeys(ids, _Stack(self._running[task.run.id], members, ids))
        return replace(start, others=tuple(ids[1:]))

    def _size(self, task: Task, placement: Placement) -> int:
        """Return how many runs to stack with this one: as many as pays, and as leaves no device without work."""
        waiting = len(self._alike[self._place[task.run.id]])
        limits = [
            waiting,
            self._most,
            self._most_for.get(task.run.id, math.inf),
            self._kinds[kind(task.run, self._keys)].best_size(waiting),
            self.most_at_once - self._runs_going,
            self._budget_s / task.time.alone_s if task.time and task.time.alone_s else math.inf,
        ]
        if self.most_at_once < math.inf:  # the runs that may go at once are spread over the devices
            limits.append(math.ceil(self.most_at_once * self.workers / self._slots(task)))
        if task.run.gpu_memory_gib and placement.gpus:
            limits.append(placement.gpus[0].device.memory_bytes * HEADROOM / (task.run.gpu_memory_gib * GIB))
        # With only these runs left, one too few would leave that one to start after all the others.
        share = self._runs_for_each_slot(task)
        limits.append(math.ceil(share - 1e-6) if waiting == len(self._waiting) else share + 1e-6)
        return max(int(min(limits)), 1)

    def _runs_for_each_slot(self, task: Task) -> float:
        """Return how many runs like this one take as long as an even share of the work, if stacking gains nothing."""
        work = self._lookahead(self._hosts_in_use()).work
        if work and task.time and task.time.alone_s:
            return work.alone_s / task.time.alone_s / self._slots(task)
        running = sum(_declared_s(one.task) * one.task.stacked for one in self._running.values())
        return (self._declared_s + running) / _declared_s(task) / self._slots(task)

    def _hosts_in_use(self) -> list[SharedMachine]:
        return [self._hosts[machine.id] for machine in self._machines]

    def _slots(self, task: Task) -> float:
        """Return how many such runs can go at once without slowing each other, on all the sweep's workers."""
        slots = 0.0
        for machine in self._machines:
            gpus = len(machine.gpus) if task.run.gpus != 0 else 0
            if isinstance(self.per_gpu, int):
                slots += self.per_gpu * (gpus or 1)
            else:
                slots += gpus or max(machine.cores // (task.run.cpus or 1), 1)
        return slots * self.workers

    def observe(self, now: float, run_id: str, usage: Usage) -> None:
        if (stack := self._stacks.get(run_id)) and run_id == stack.kept[0]:
            super().observe(now, stack.attempt.task.run.id, usage)
            if stack.start_s is None and stack.attempt.stepped:
                stack.start_s = now - stack.attempt.started
            self._learn(stack.attempt.task.run, stack.attempt.learned)

    def _learn(self, run: Run, seen: Measurement | None) -> None:
        if seen and seen.alone_seconds:  # it may be an earlier session's
            known = self._kinds[kind(run, self._keys)]
            known.sizes.add(seen.stacked)
            known.seconds[seen.stacked] = seen.alone_seconds

    def pruned(self, run_id: str, is_urgent: bool) -> None:
        if (stack := self._stacks.get(run_id)) and len(stack.kept) > 1:
            stack.kept = [other for other in stack.kept if other != run_id]
            stack.is_urgent |= is_urgent

    def regroup(self, is_all_started: bool) -> list[str]:
        stacks = [
            stack
            for stack in dict.fromkeys(self._stacks.values())
            if len(stack.members) > 1 and stack.attempt.usage.resumable and not stack.attempt.pausing
        ]
        chosen = [
            stack
            for stack in stacks
            if stack.is_urgent or _pays(stack, 1 - len(stack.kept) / len(stack.members))
        ]
        is_settled = not chosen and not any(attempt.pausing for attempt in self._running.values())
        if stacks and is_settled and is_all_started and not self._waiting:
            last = max(self._running.values(), key=_seconds_left)
            stack = self._stacks[last.task.run.id]
            if stack in stacks and len(stack.kept) > 1 and self._has_idle_slot(last) and _pays(stack, 0.5):
                self._most_for |= dict.fromkeys(stack.kept, math.ceil(len(stack.kept) / 2))
                chosen.append(stack)
        for stack in chosen:
            stack.attempt.pausing = True
        return [stack.kept[0] for stack in chosen]

    def _has_idle_slot(self, attempt: TrackedAttempt) -> bool:
        if attempt.gpus:
            return any(not gpu.attempts for host in self._hosts_in_use() for gpu in host.gpus)
        return self.has_room(self._now, self._machines)

    def ended(self, now: float, run_id: str, reason: Reason, usage: Usage) -> Measurement | None:
        """Take in a member's end. Those of a stack come together, and one that was not pruned must be the first."""
        stack = self._stacks.pop(run_id)
        first, size = stack.members[0].run, len(stack.members)
        if size > 1 and reason is Reason.OUT_OF_MEMORY:
            alike = self._kinds[kind(first, self._keys)]
            alike.most = min(alike.most, size // 2)
        elif size > 1 and reason in (Reason.CRASHED, Reason.TIMEOUT):
            self._most_for[run_id] = 1
        if not stack.is_over:
            stack.is_over, task = True, stack.attempt.task
            stack.measurement = super().ended(now, first.id, reason, usage)
            self._unfinished[first.id] = task
            self._learn(first, stack.measurement)
        if reason in (Reason.DONE, Reason.PRUNED):
            del self._unfinished[run_id]
        return stack.measurement and replace(stack.measurement, run_id=run_id)


def _declared_s(task: Task) -> float:
    """Return what the config says of the time that a run still takes. Runs that say nothing count as equal."""
    time = declared_time(task.run)
    return ((time.alone_s if time else task.run.min_seconds) or 1.0) * (1 - task.progress)


def _seconds_left(attempt: TrackedAttempt) -> float:
    return left.alone_s if (left := attempt.left()) else 0.0


def _pays(stack: _Stack, share: float) -> bool:
    """Say whether saving this share of a stack's time is worth starting it again."""
    start_s = max(stack.start_s or math.inf, _LEAST_START_S)
    return _seconds_left(stack.attempt) * share > _RESTARTS_WORTH * start_s
