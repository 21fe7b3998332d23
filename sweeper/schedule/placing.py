"""Chooses the machine and GPUs for each run that can start now."""

from collections.abc import Sequence
from dataclasses import dataclass

from sweeper.model import GIB
from sweeper.schedule.capacity import MOST, PerGpu
from sweeper.schedule.hosts import Host, SharedGpu
from sweeper.schedule.outlook import Outlook
from sweeper.schedule.waiting import Job


@dataclass(frozen=True)
class Placement:
    host: Host
    gpus: tuple[SharedGpu, ...]


class Placer:
    """Places runs for one decision. The first that lacks memory or GPUs reserves some against later runs."""

    def __init__(self, now: float, hosts: Sequence[Host], per_gpu: PerGpu, outlook: Outlook) -> None:
        self._now, self._hosts, self._per_gpu, self._outlook = now, hosts, per_gpu, outlook
        self._auto = per_gpu == "auto"
        self.blocked: Job | None = None
        self._held: Sequence[SharedGpu] = ()
        self._held_host: Host | None = None

    def find(self, job: Job, only_empty: bool = False) -> Placement | None:
        hosts = [host for host in self._hosts if len(host.gpus) >= (job.run.gpus or 0)]
        admitting = [host for host in hosts if host is not self._held_host and host.admits(job, self._auto)]
        with_gpus = [host for host in admitting if host.gpus and job.run.gpus != 0]
        if job.gpus > 1:
            placement = self._whole_gpus(job, with_gpus)
        else:
            placement = self._one_gpu(job, with_gpus, only_empty) or self._cores(
                job, [host for host in admitting if host not in with_gpus], only_empty
            )
        if placement is None and self.blocked is None and hosts and not admitting:
            self.blocked, self._held_host = job, min(hosts, key=lambda host: len(host.attempts))
        return placement

    def _cores(self, job: Job, hosts: list[Host], only_empty: bool) -> Placement | None:
        def has_room(host: Host) -> bool:
            if only_empty and host.attempts:
                return False
            if isinstance(self._per_gpu, int):
                return sum(not attempt.gpus for attempt in host.attempts) < self._per_gpu
            return host.has_core_each(job)

        roomy = [host for host in hosts if has_room(host)]
        return Placement(min(roomy, key=lambda h: len(h.attempts) / h.machine.cores), ()) if roomy else None

    def _whole_gpus(self, job: Job, hosts: list[Host]) -> Placement | None:
        choices = []
        for host in hosts:
            gpus = [
                gpu
                for gpu in host.gpus
                if gpu not in self._held and (gpu.attempts or gpu.has_memory(job, self._auto))
            ]
            if len(gpus) >= job.gpus:
                choices.append(sorted(gpus, key=SharedGpu.drained_in)[: job.gpus])
        if not choices:
            return None
        gpus = min(choices, key=lambda gpus: gpus[-1].drained_in())
        if not any(gpu.attempts for gpu in gpus):
            return Placement(gpus[0].host, tuple(gpu for gpu in gpus[0].host.gpus if gpu in gpus))
        if self.blocked is None:
            self.blocked, self._held = job, gpus
        return None

    def _one_gpu(self, job: Job, hosts: list[Host], only_empty: bool) -> Placement | None:
        gpus = [gpu for host in hosts for gpu in host.gpus if not (only_empty and gpu.attempts)]
        urgent = self._auto and self._outlook.urgent(job, gpus)
        gpus = [gpu for gpu in gpus if self._wants(gpu, job, urgent)]
        fitting = [
            gpu
            for gpu in gpus
            if gpu.has_memory(job, self._auto)
            and (gpu not in self._held or (self.blocked and gpu.may_pass(job, self.blocked)))
        ]
        if fitting:
            gpu = min(fitting, key=self._fullness)
            return Placement(gpu.host, (gpu,))
        if self.blocked is None and (busy := [gpu for gpu in gpus if gpu.attempts]):
            self.blocked, self._held = job, [min(busy, key=SharedGpu.drained_in)]
        return None

    def _fullness(self, gpu: SharedGpu) -> tuple[float, int, int]:
        return (
            self._outlook.load(gpu) if self._auto else 0,
            len(gpu.attempts),
            int(gpu.foreign_bytes // GIB),
        )

    def _wants(self, gpu: SharedGpu, job: Job, urgent: bool) -> bool:
        """Return whether this GPU should take the run, if its memory allows."""
        attempts, outlook = gpu.attempts, self._outlook
        if not attempts:
            return True
        if attempts[0].job.gpus > 1:
            return False
        if isinstance(self._per_gpu, int):
            return len(attempts) < self._per_gpu
        if len(attempts) >= MOST or any(attempt.pausing for attempt in attempts):
            return False
        return (
            (
                len(attempts) < gpu.sharing.limit
                or (urgent and gpu.sharing.full and not gpu.sharing.making_way)
            )
            and outlook.ends_in_time(job, gpu)
            and not outlook.stretches(gpu, job)
            and gpu.host.has_cores(self._now, job, gpu)
        )
