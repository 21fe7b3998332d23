"""Decides whether an offer can run the sweep at all, and if not, says why."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from sweeper.errors import SweeperError
from sweeper.model import GIB
from sweeper.offer import Host, Offer
from sweeper.offers import gpu_specs
from sweeper.offers.clouds import is_datacenter
from sweeper.offers.torch_builds import Build
from sweeper.offers.work import Work, usable_gib
from sweeper.settings.cloud import Cloud

_HEADROOM = 0.9  # the share of a memory that a measured peak may fill: it was measured on another machine
_LEAST_CORES = 2  # one for a run, and one for SkyPilot, Ray and the controller
_LEAST_MEMORY_GIB = 7.5  # what an "8 GB" machine lists
_OVERHEAD_GIB = 4  # SkyPilot's Ray, ours and the controller
_BURSTABLE = re.compile(r"t[234][ag]?\..*|e2-(micro|small|medium)|[fg]1-.*|Standard_B\d.*")
_HAS_NVLINK = {"V100", "V100-32GB", "A100", "A100-80GB", "H100", "H200", "B200"}


@dataclass(frozen=True)
class Needs:
    limits: Cloud
    build: Build
    bf16: bool
    gpus: int  # the most that one run takes; 0 for a sweep without GPUs
    cards: frozenset[str]  # empty: any
    peak_gpu_gib: float  # of the largest run, measured or declared; 0 if neither
    gpu_headroom: float
    least_gpu_gib: float  # `min_gpu_memory_gib`, until measurements can take its place
    cores: float
    memory_gib: float
    disk_gib: int

    @classmethod
    def of(cls, work: Work, build: Build, disk_gib: int) -> "Needs":
        settings = work.sweep.settings
        limits = settings.cloud or Cloud()
        try:
            wanted = frozenset(spec.name for text in limits.cards for spec in gpu_specs.named(text))
        except SweeperError as error:
            raise SweeperError(f"{work.sweep.source}: sweeper.cloud.cards: {error}") from None
        declared = [run.gpu_memory_gib for run in work.runs] or [settings.resources.gpu_memory_gib]
        declared_gib = max(gib or 0 for gib in declared)
        peak_gib = (work.estimator.peak_gpu_bytes or 0) / GIB or declared_gib
        host_gib = (work.estimator.peak_host_bytes or 0) / GIB
        return cls(
            limits,
            build,
            settings.resources.bf16,
            max(work.gpus_each),
            wanted,
            peak_gib,
            # A declared size is the room that the user wants, with their own margin in it.
            gpu_headroom=1.0 if abs(peak_gib - declared_gib) < 0.01 else _HEADROOM,
            least_gpu_gib=0 if work.memory_is_measured else limits.min_gpu_memory_gib or 0,
            cores=max(_LEAST_CORES, *(run.cpus or 0 for run in work.runs), settings.resources.cpus or 0),
            memory_gib=max(_LEAST_MEMORY_GIB, host_gib / _HEADROOM + _OVERHEAD_GIB),
            disk_gib=disk_gib,
        )

    def objection(self, offer: Offer) -> str | None:
        """Return the first reason why the offer will not do, if there is one."""
        return next(self._objections(offer), None)

    def _objections(self, offer: Offer) -> Iterator[str]:
        if self.gpus:
            yield from self._to_gpu(offer)
        yield from self._to_machine(offer)
        yield from self._by_limits(offer)
        if offer.host:
            yield from self._to_host(offer.host, gpu_specs.GPU_SPECS[offer.card or ""].capability)

    def _to_gpu(self, offer: Offer) -> Iterator[str]:
        spec = gpu_specs.GPU_SPECS.get(offer.card or "")
        if self.cards and offer.card not in self.cards:
            yield "not among sweeper.cloud.cards"
        if spec is None:
            yield "not in sweeper's table of NVIDIA GPUs"
            return
        if not self.build.runs_on(spec.capability):
            yield f"torch {self.build.torch} is not built for {spec.architecture} (sm_{spec.capability})"
        if self.bf16 and not spec.bf16:
            yield f"no bf16 on {spec.architecture}"
        if offer.gpus == 0:
            yield "only a slice of a GPU"
        if offer.gpus < self.gpus:
            yield f"too few GPUs: a run needs {self.gpus} on one machine"
        if self.peak_gpu_gib > usable_gib(offer) * self.gpu_headroom:
            margin = " and headroom" if self.gpu_headroom < 1 else ""
            yield f"too little GPU memory: a run needs {self.peak_gpu_gib:.1f} GiB{margin}"
        if offer.gpu_memory_gib < self.least_gpu_gib:
            yield f"too little GPU memory: min_gpu_memory_gib is {self.least_gpu_gib:g}"
        if self.limits.nvlink and not _has_nvlink(offer):
            yield "not known to have NVLink"

    def _to_machine(self, offer: Offer) -> Iterator[str]:
        if offer.arm and not (self.build.arm and offer.card in self.cards):
            way = (
                f" (to try it, name {offer.card} in sweeper.cloud.cards)"
                if offer.card and self.build.arm
                else ""
            )
            yield f"an Arm host, not x86-64{way}"
        if _BURSTABLE.fullmatch(offer.instance):
            yield "burstable cores, which are throttled under steady load"
        if offer.cores < self.cores:
            yield f"too few cores: {self.cores:g} are needed"
        if offer.memory_gib < self.memory_gib:
            yield f"too little memory: {self.memory_gib:.1f} GiB is needed"
        if (offer.host.free_disk_gib if offer.host else offer.disk_gib) < self.disk_gib:
            yield f"too little disk: {self.disk_gib} GiB is needed"

    def _by_limits(self, offer: Offer) -> Iterator[str]:
        limits = self.limits
        if limits.regions and not any(_lies_in(offer.region, wanted) for wanted in limits.regions):
            yield "outside sweeper.cloud.regions"
        if limits.datacenter_only and not is_datacenter(offer):
            yield "not in a data centre (datacenter_only)"
        if limits.max_gpus and offer.gpus * offer.machines > limits.max_gpus:
            yield f"more GPUs than max_gpus ({limits.max_gpus})"
        if limits.max_usd_per_hour and round(offer.usd_per_hour, 6) > limits.max_usd_per_hour:
            yield f"dearer than max_usd_per_hour (${limits.max_usd_per_hour:g})"

    def _to_host(self, host: Host, capability: int) -> Iterator[str]:
        limits = self.limits
        if host.cuda < (cuda := self.build.least_cuda(capability)):
            yield f"its driver is too old for CUDA {cuda}"
        if host.reliability < limits.min_reliability:
            yield f"less reliable than min_reliability ({limits.min_reliability:g})"
        if host.download_mbps < limits.min_download_mbps:
            yield f"downloads slower than min_download_mbps ({limits.min_download_mbps:g})"
        if limits.min_dlperf and host.dlperf < limits.min_dlperf:
            yield f"slower than min_dlperf ({limits.min_dlperf:g} a GPU)"


def _lies_in(region: str, wanted: str) -> bool:
    """Return whether a region lies in another: `us` holds `us-east-1` and `Utah, US`, and `us-1` not `us-12`."""
    wanted = wanted.lower()
    within = re.escape(wanted) + (r"(-.*)?" if wanted[-1].isdigit() else r"([-\d].*)?")
    return any(re.fullmatch(within, part.strip()) for part in (region.lower(), *region.lower().split(",")))


def _has_nvlink(offer: Offer) -> bool:
    if offer.host:
        return offer.gpus > 1 and offer.host.nvlink
    on_a_board = "SXM" in f"{offer.instance} {offer.accelerator}".upper() or (
        offer.cloud in ("aws", "gcp", "azure") and offer.gpus >= 8
    )
    return offer.gpus > 1 and offer.card in _HAS_NVLINK and on_a_board
