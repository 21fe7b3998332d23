"""An offer is a cluster that we could rent."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Host:
    """What a marketplace says of the one machine behind a live offer."""

    machine_id: int
    reliability: float
    download_mbps: float
    dlperf: float  # Vast's speed score, for each card
    cuda: float  # the newest CUDA that its driver runs
    nvlink: bool
    free_disk_gib: float
    hours_left: float  # until its owner may take it back
    usd_per_gb_in: float
    speed: float = 1.0  # against the usual host of its card
    bid_usd_per_hour: float | None = None  # without the disk; None when it is rented on demand


@dataclass(frozen=True)
class Offer:
    cloud: str  # SkyPilot's name, in lower case
    region: str
    instance: str  # the catalog's instance type, or the id of a live offer
    card: str | None  # its name in `cards`; None on a machine without GPUs
    gpus: int  # on each machine
    machines: int
    gpu_memory_gib: float  # of each card, as sold: the driver reports up to 7% less
    cores: float  # cores, memory and disk are each machine's
    memory_gib: float
    disk_gib: int
    spot: bool
    usd_per_hour: float  # for the whole cluster, with its disks
    usd_per_gb_out: float = 0.0
    usd_to_start: float = 0.0  # for the downloads of its set-up, where those are billed
    est_hours: float | None = None
    est_usd: float | None = None
    basis: str = "unknown"  # or measured, scaled, spec
    zone: str | None = None  # set where the price holds in one zone only
    accelerator: str | None = None  # the catalog's own name for the card, which GCP needs beside `instance`
    arm: bool = False
    host: Host | None = None

    @property
    def shape(self) -> str:
        """`2×A10`, `3 × 8×H100` for three machines, or `16 cores`."""
        one = f"{self.gpus}×{self.card}" if self.card else f"{self.cores:g} cores"
        return one if self.machines == 1 else f"{self.machines} × {one}"


@dataclass(frozen=True)
class Rejection:
    offer: Offer
    reason: str


@dataclass(frozen=True)
class Ranked:
    offers: list[Offer] = field(default_factory=list)  # best first, on clouds with or without an account
    rejected: list[Rejection] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    set_up: frozenset[str] = frozenset()
    price_age_s: dict[str, float] = field(default_factory=dict)  # by cloud; 0 for live prices

    @property
    def rentable(self) -> list[Offer]:
        """The offers that `run` may try, in order. Vast's catalog rows are prices, not machines."""
        return [
            offer
            for offer in self.offers
            if offer.cloud in self.set_up and (offer.cloud != "vast" or offer.host)
        ]
