"""Which run starts where, and when. The caller brings the time and the readings, and carries out the result."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from sweeper.model import GIB, Machine, Measurement, Reason, Run, Usage, label
from sweeper.schedule.attempt import Attempt
from sweeper.schedule.demands import never_fits, threads
from sweeper.schedule.knowledge import Knowledge
from sweeper.schedule.outlook import WORTH_S, Outlook
from sweeper.schedule.places import Host, SharedGpu
from sweeper.schedule.placing import PerGpu, Placing, Spot
from sweeper.schedule.sharing import SATURATED, Probes
from sweeper.schedule.waiting import Job, Waiting

__all__ = ["Decision", "Scheduler", "Start", "never_fits", "threads"]

_MOST_PAUSES = 3
_MORE_ROOM = 1.25


@dataclass(frozen=True)
class Start:
    run_id: str
    machine: str
    gpus: tuple[str, ...]
    threads: int | None = None  # None: as `threads` has it


@dataclass(frozen=True)
class Decision:
    starts: list[Start]
    pauses: list[str]  # runs to be asked to save and end; each comes back through `ended` and `add`


class Scheduler:
    """`known` are the sweep's other runs, whose measurements serve as neighbours."""

    def __init__(
        self, per_gpu: PerGpu, measurements: Iterable[Measurement] = (), known: Iterable[Run] = ()
    ) -> None:
        self._per_gpu = per_gpu
        self._knowledge = Knowledge(measurements, known)
        self._waiting = Waiting(self._knowledge.forecast)
        self._running: dict[str, Attempt] = {}
        self._unfinished: dict[str, Job] = {}
        self._hosts: dict[str, Host] = {}
        self._probes = Probes()
        self._short_of_host: set[str] = set()
        self._typical = Run("", {}, {})
        self._resumable = False
        self._now = -math.inf

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def add(self, run: Run, progress: float = 0.0) -> None:
        """The run is waiting, or waiting again. `progress` is the share of it that is already saved."""
        job = self._unfinished.setdefault(run.id, self._waiting.job(run))
        job.run, job.progress = run, progress if 0 < progress < 1 else 0.0  # 1 means it has been extended
        self._typical = run
        self._knowledge.meet(run)
        self._waiting.put(job)

    def decide(self, now: float, machines: Sequence[Machine], deadline: float | None = None) -> Decision:
        """The starts are taken as made. At `deadline`, on the clock of `now`, the money runs out."""
        hosts = self._read(now, machines)
        cards = [card for host in hosts for card in host.cards]
        useless = [attempt for card in cards for attempt in card.sharing.review(now)]
        if self._knowledge.take_news():
            self._waiting.outdate()
            for attempt in self._running.values():
                if attempt.job.time is None and (time := self._knowledge.forecast.time(attempt.job.run)):
                    attempt.job.time = time.times(1 - attempt.job.progress)
        self._waiting.refresh()
        outlook = self._outlook(hosts, math.inf if deadline is None else deadline - now)
        pauses = self._pause(cards, useless, outlook) if self._per_gpu == "auto" else []
        starts = []
        while self._waiting and outlook.money_s > 0 and (start := self._start_one(now, hosts, outlook)):
            starts.append(start)
        return Decision(starts, pauses)

    def _read(self, now: float, machines: Sequence[Machine]) -> list[Host]:
        self._now = now
        for machine in machines:
            if machine.id not in self._hosts:
                self._hosts[machine.id] = Host(machine, self._probes)
            self._hosts[machine.id].read(now, machine)
            for card in {gpu.card for gpu in machine.gpus} or (None,):
                self._knowledge.see(card)
        return [self._hosts[machine.id] for machine in machines]

    def _outlook(self, hosts: Sequence[Host], money_s: float = math.inf) -> Outlook:
        cards = sum(len(host.cards) for host in hosts) if self._typical.gpus != 0 else 0
        return Outlook(self._waiting, self._running.values(), cards, money_s)

    def _start_one(self, now: float, hosts: list[Host], outlook: Outlook) -> Start | None:
        placing = Placing(now, hosts, self._per_gpu, outlook)
        jobs = self._waiting.next_up(outlook.money_s)
        if jobs:
            self._waiting.renew(jobs[0])
        tried = set()
        for job in jobs:
            kind = job.key[:2], job.run.gpus, job.run.cpus, round(math.log1p(job.gpu_bytes) * 5)
            if kind in tried or not outlook.ends_in_time(job):
                continue
            if job.card_company == job.machine_company == math.inf:
                tried.add(kind)
            self._waiting.renew(job)
            if spot := placing.find(job):
                return self._start(now, job, spot, jumped=placing.blocked is not None)
        # A card that is paid for and would stand empty may as well take a run as far as it gets.
        if self._resumable or not self._running:
            for job in reversed(jobs):
                if not outlook.ends_in_time(job) and (spot := placing.find(job, only_empty=True)):
                    return self._start(now, job, spot, jumped=True)
        return None

    def _start(self, now: float, job: Job, spot: Spot, jumped: bool) -> Start:
        self._waiting.take(job)
        gpus = tuple(card.gpu.id for card in spot.cards)
        attempt = Attempt(job, now, spot.host.machine.id, gpus, spot.cards[0].gpu.card if gpus else None)
        attempt.jumped = jumped
        self._knowledge.see(attempt.card)
        self._running[job.run.id] = attempt
        spot.host.attempts.append(attempt)
        for card in spot.cards:
            card.sharing.join(now, attempt)
        return Start(job.run.id, attempt.machine, gpus)

    def _pause(self, cards: list[SharedGpu], useless: list[Attempt], outlook: Outlook) -> list[str]:
        def movable(attempt: Attempt) -> bool:
            left = attempt.left()
            long = left is not None and left.alone_s > WORTH_S
            return long and attempt.usage.resumable and attempt.job.pauses < _MOST_PAUSES

        chosen = [
            attempt
            for attempt in filter(movable, useless)
            if outlook.can_wait(attempt) or not self._cards(attempt)[0].sharing.full
        ]
        for card in cards:
            if any(attempt.pausing or attempt in chosen for attempt in card.attempts):
                continue
            if others := list(filter(movable, outlook.in_the_way(card))):
                chosen.append(max(others, key=lambda attempt: attempt.load or 0.0))
                card.sharing.cap(len(card.attempts) - 1)
                card.sharing.making_way = True
        for attempt in chosen:
            attempt.pausing = True
            attempt.job.pauses += 1
        return [attempt.job.run.id for attempt in chosen]

    def observe(self, now: float, run_id: str, usage: Usage) -> None:
        attempt = self._running.get(run_id)
        if attempt is None:
            return
        self._now = now
        self._resumable = self._resumable or usage.resumable
        cards = self._cards(attempt)
        if cards:
            attempt.observe(now, usage, cards[0].sharing.steady, len(cards[0].attempts))
        else:
            attempt.observe(now, usage, attempt.stepped, 1)
        self._knowledge.watch(attempt)

    def _cards(self, attempt: Attempt) -> list[SharedGpu]:
        return self._hosts[attempt.machine].cards_of(attempt)

    def _company(self, attempt: Attempt, host: bool) -> int:
        places: Sequence[Host | SharedGpu] = [self._hosts[attempt.machine]] if host else self._cards(attempt)
        return max((p.crowd.around(self._now, attempt, len(p.attempts)) for p in places), default=1)

    def crowded(self, run_id: str, host: bool) -> bool:
        """Was a run that ran out of memory sharing it with our other runs? Ask before `ended`.

        Each yes cuts its company by a third or more, so that it soon runs alone, and then the answer is no.
        """
        attempt = self._running.get(run_id)
        if attempt is None:
            return False
        if host:
            self._short_of_host.add(run_id)
        return self._company(attempt, host) > 1

    def ended(self, now: float, run_id: str, reason: Reason, usage: Usage) -> Measurement | None:
        """Returns what to keep of the attempt, if anything was learned."""
        attempt = self._running.get(run_id)
        if attempt is None:
            return None
        self._now = now
        attempt.finish(now, usage)
        if reason is Reason.CROWDED:
            self._make_room(attempt, host=run_id in self._short_of_host or not attempt.gpus)
        self._short_of_host.discard(run_id)
        del self._running[run_id]
        host = self._hosts[attempt.machine]
        host.crowd.leaving(now, len(host.attempts))
        host.attempts.remove(attempt)
        for card in self._cards(attempt):
            card.leave(now, attempt)
        if reason in (Reason.DONE, Reason.PRUNED):
            del self._unfinished[run_id]
        return self._knowledge.close(attempt, reason)

    def _make_room(self, attempt: Attempt, host: bool) -> None:
        job, company = attempt.job, self._company(attempt, host)
        if host:
            job.machine_company = max(min(company, job.machine_company) * 2 // 3, 1)
            return
        job.card_company = max(min(company, job.card_company) * 2 // 3, 1)
        card = self._cards(attempt)[0]
        job.crowdings += 1
        had = max(
            attempt.peak_gpu_bytes * _MORE_ROOM, card.room_for(attempt) if attempt.peak_gpu_bytes else 0
        )
        job.least_gpu_bytes = max(job.least_gpu_bytes, had)
        if not attempt.peak_gpu_bytes:
            card.sharing.cap(
                min(company - 1, card.sharing.limit)
            )  # with no figures, only the count can be cut

    def measurements(self) -> list[Measurement]:
        """Of the running attempts."""
        return [self._knowledge.of(attempt) for attempt in self._running.values() if attempt.sure]

    def has_room(self, now: float, machines: Sequence[Machine]) -> bool:
        """Would one more run, like the last one added, start now?"""
        if self._waiting:
            return False
        hosts = self._read(now, machines)
        job = Job(replace(self._typical, id=""), 0)
        self._waiting.renew(job)
        return Placing(now, hosts, self._per_gpu, self._outlook(hosts)).find(job) is not None

    def seconds_left(self, now: float, machines: Sequence[Machine]) -> float | None:
        """An estimate, or None until something has been timed."""
        hosts = [self._hosts[machine.id] for machine in machines if machine.id in self._hosts]
        if not hosts:
            return None
        at_once = sum(attempt.job.cards for attempt in self._running.values())
        if self._per_gpu == "auto":
            # A card that a few heavy runs fill will take many light ones later.
            for host in hosts:
                full = [card for card in host.cards if card.sharing.load >= SATURATED]
                at_once += sum(
                    max(int(host.machine.cores / len(host.cards)) - len(c.attempts), 0) for c in full
                )
        return self._outlook(hosts).seconds_left(at_once or len(hosts))

    def why_waiting(self, machines: Sequence[Machine]) -> str | None:
        """A sentence, when runs wait and nothing is running."""
        if self._running or not self._waiting:
            return None
        if not machines:
            return "No machine is available. The sweep goes on when one joins."
        job = self._waiting.next_up()[0]
        if never := never_fits(job.run, machines):
            return never
        cards = [card for m in machines if m.id in self._hosts for card in self._hosts[m.id].cards]
        taken = [card for card in cards if not card.has_memory(job, self._per_gpu == "auto")]
        if not taken or job.run.gpus == 0 or len(cards) - len(taken) >= job.cards:
            return None
        card = min(taken, key=lambda card: card.foreign_bytes)
        return (
            f"Waiting for GPU memory: other processes hold {card.foreign_bytes / GIB:.1f} of "
            f"{card.gpu.memory_bytes / GIB:.1f} GiB on GPU {card.gpu.id} ({card.gpu.card}), which leaves too "
            f"little for run {label(job.run.params) or job.run.id}. nvidia-smi lists them."
        )
