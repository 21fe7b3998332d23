"""Chooses the machine and GPUs for each run that can start now."""

from collections.abc import Sequence
from dataclasses import dataclass

from sweeper.model import GIB, UNMONITORED
from sweeper.schedule.capacity import MOST, PerGpu
from sweeper.schedule.hosts import SharedGpu, SharedMachine
from sweeper.schedule.lookahead import Lookahead
from sweeper.schedule.waiting import Task


@dataclass(frozen=True)
class Placement:
    host: SharedMachine
    gpus: tuple[SharedGpu, ...]


class Placer:
    """Places runs for one decision. The first that lacks memory or GPUs reserves some against later runs."""

    def __init__(
        self, now: float, hosts: Sequence[SharedMachine], per_gpu: PerGpu, lookahead: Lookahead
    ) -> None:
        self._now, self._hosts, self._per_gpu, self._lookahead = now, hosts, per_gpu, lookahead
        self._auto = per_gpu == "auto"
        self.blocked: Task | None = None
        self._held: Sequence[SharedGpu] = ()
        self._held_host: SharedMachine | None = None

    def find(self, task: Task, only_empty: bool = False) -> Placement | None:
        hosts = [host for host in self._hosts if len(host.gpus) >= (task.run.gpus or 0)]
        admitting = [host for host in hosts if host is not self._held_host and host.admits(task, self._auto)]
        with_gpus = [host for host in admitting if host.gpus and task.run.gpus != 0]
        if task.gpus > 1:
            placement = self._whole_gpus(task, with_gpus)
        else:
            placement = self._one_gpu(task, with_gpus, only_empty) or self._cores(
                task, [host for host in admitting if host not in with_gpus], only_empty
            )
        if placement is None and self.blocked is None and hosts and not admitting:
            self.blocked, self._held_host = task, min(hosts, key=lambda host: len(host.attempts))
        return placement

    def _cores(self, task: Task, hosts: list[SharedMachine], only_empty: bool) -> Placement | None:
        def has_room(host: SharedMachine) -> bool:
            if only_empty and host.attempts:
                return False
            if isinstance(self._per_gpu, int):
                return sum(not attempt.gpus for attempt in host.attempts) < self._per_gpu
            return host.has_core_each(task)

        roomy = [host for host in hosts if has_room(host)]
        return Placement(min(roomy, key=lambda h: len(h.attempts) / h.machine.cores), ()) if roomy else None

    def _whole_gpus(self, task: Task, hosts: list[SharedMachine]) -> Placement | None:
        choices = []
        for host in hosts:
            gpus = [
                gpu
                for gpu in host.gpus
                if gpu not in self._held and (gpu.attempts or gpu.has_memory(task, self._auto))
            ]
            if len(gpus) >= task.gpus:
                choices.append(sorted(gpus, key=SharedGpu.drained_in)[: task.gpus])
        if not choices:
            return None
        gpus = min(choices, key=lambda gpus: gpus[-1].drained_in())
        if not any(gpu.attempts for gpu in gpus):
            return Placement(gpus[0].host, tuple(gpu for gpu in gpus[0].host.gpus if gpu in gpus))
        if self.blocked is None:
            self.blocked, self._held = task, gpus
        return None

    def _one_gpu(self, task: Task, hosts: list[SharedMachine], only_empty: bool) -> Placement | None:
        gpus = [gpu for host in hosts for gpu in host.gpus if not (only_empty and gpu.attempts)]
        urgent = self._auto and self._lookahead.urgent(task, gpus)
        gpus = [gpu for gpu in gpus if self._wants(gpu, task, urgent)]
        fitting = [
            gpu
            for gpu in gpus
            if gpu.has_memory(task, self._auto)
            and (gpu not in self._held or (self.blocked and gpu.may_pass(task, self.blocked)))
        ]
        if fitting:
            gpu = min(fitting, key=self._fullness)
            return Placement(gpu.host, (gpu,))
        if self.blocked is None and (busy := [gpu for gpu in gpus if gpu.attempts]):
            self.blocked, self._held = task, [min(busy, key=SharedGpu.drained_in)]
        return None

    def _fullness(self, gpu: SharedGpu) -> tuple[float, int, int]:
        return (
            self._lookahead.load(gpu) if self._auto else 0,
            len(gpu.attempts),
            int(gpu.foreign_bytes // GIB),
        )

    def _wants(self, gpu: SharedGpu, task: Task, urgent: bool) -> bool:
        """Return whether this GPU should take the run, if its memory allows."""
        attempts, lookahead = gpu.attempts, self._lookahead
        if not attempts:
            return True
        if attempts[0].task.gpus > 1:
            return False
        if isinstance(self._per_gpu, int):
            return len(attempts) < self._per_gpu
        if (
            len(attempts) >= MOST
            or gpu.device.card == UNMONITORED
            or any(attempt.pausing for attempt in attempts)
        ):
            return False
        return (
            (gpu.sharing.has_room or (urgent and gpu.sharing.full and not gpu.sharing.making_way))
            and lookahead.ends_in_time(task, gpu)
            and not lookahead.stretches(gpu, task)
            and gpu.host.has_cores(self._now, task, gpu)
        )
